"""The disk cache. It holds code that gets executed, so it is private to its user, and it is disposable."""

from __future__ import annotations

import atexit
import hashlib
import math
import os
import re
import shutil
import sys
import tempfile
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

KINDS = {"cpp": "C++ kernels", "triton": "Triton kernels", "tuning": "Tile sizes", "extensions": "Our own C"}

_DIGEST_BYTES = 32
_DEFAULT_MEGABYTES = 1000
_ENTRY = re.compile(r"[0-9a-f]{32}(\.so)?(\.[0-9a-f]{12}\.partial)?")  # Nothing else is ever deleted.
_unmeasured: dict[Path, float] = {}  # By root: the bytes written since its size was last measured.


class Entry(NamedTuple):
    used: float
    size: int
    path: Path


def root() -> Path:
    return Path(os.environ.get("COMPILER_LAB_CACHE_DIR") or _default_root()).absolute()


def limit() -> float:
    """In bytes."""
    text = os.environ.get("COMPILER_LAB_CACHE_MB") or str(_DEFAULT_MEGABYTES)
    if re.fullmatch(r"[0-9]+(\.[0-9]*)?", text):
        return float(text) * 1e6
    warnings.warn(f"COMPILER_LAB_CACHE_MB is not a number, so {_DEFAULT_MEGABYTES} is used.", stacklevel=2)
    return _DEFAULT_MEGABYTES * 1e6


def directory(name: str) -> Path:
    """The folder for one of the `KINDS` of entry. Where the cache is unusable, it lasts only as long as the process."""
    folder = root() / name
    try:
        for each in (folder.parent, folder):
            each.mkdir(mode=0o700, parents=True, exist_ok=True)
            if problem := why_unsafe(each):
                raise PermissionError(problem)
    except OSError as error:
        folder = _temporary_root(folder.parent, str(error)) / name
        folder.mkdir(exist_ok=True)
    return folder


def key_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def write(path: Path, content: bytes) -> None:
    """Store an entry whole or not at all, followed by a checksum. A full or read-only disk costs only the entry."""
    partial = path.with_name(f"{path.name}.{os.urandom(6).hex()}.partial")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(content + _checksum(path, content))
        partial.replace(path)
    except OSError:
        with suppress(OSError):
            partial.unlink()
    home = path.parents[1]
    _unmeasured[home] = _unmeasured.get(home, math.inf) + len(content)
    if _unmeasured[home] > limit() / 10:
        _unmeasured[home] = 0
        evict(home, down_to=0.9 * limit())


def entries(home: Path) -> list[Entry]:
    found = []
    for path in (path for kind in KINDS for path in (home / kind).glob("*") if _ENTRY.fullmatch(path.name)):
        with suppress(OSError):  # Another process may have removed it.
            status = path.lstat()
            found.append(Entry(status.st_mtime, status.st_size, path))
    return found


def evict(home: Path, down_to: float) -> int:
    """Remove the entries that have gone unused the longest. Returns the bytes that are left."""
    oldest_first = sorted(entries(home))
    total = sum(entry.size for entry in oldest_first)
    for entry in oldest_first:
        if total > down_to or not down_to:
            with suppress(OSError):
                entry.path.unlink(missing_ok=True)
                total -= entry.size
    return total


def read(path: Path) -> bytes | None:
    """An entry's content, or None if it is missing, damaged or was written under another name."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    with suppress(OSError):
        os.utime(path)
    content = stored[:-_DIGEST_BYTES]
    return content if stored[-_DIGEST_BYTES:] == _checksum(path, content) else None


def _checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


def _default_root() -> Path:
    if sys.platform == "win32":
        return Path(os.environ.get("LOCALAPPDATA") or Path.home()) / "compiler-lab"
    if sys.platform == "darwin":
        return Path.home() / "Library" / "Caches" / "compiler-lab"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "compiler-lab"


def why_unsafe(folder: Path) -> str | None:
    if sys.platform == "win32":
        return None
    status = folder.stat()
    if status.st_uid != os.getuid():
        return "it belongs to another user"
    return "other users can write to it" if status.st_mode & 0o022 else None


@cache
def _temporary_root(refused: Path, reason: str) -> Path:
    warnings.warn(f"Compiler Lab is not using the cache folder {refused}: {reason}.", stacklevel=2)
    folder, owner = Path(tempfile.mkdtemp(prefix="compiler-lab-")), os.getpid()
    atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == owner else None)
    return folder
