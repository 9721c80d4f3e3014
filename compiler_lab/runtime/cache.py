"""The disk cache. It holds code that gets executed, so it is private to its user, and it is disposable."""

from __future__ import annotations

import atexit
import hashlib
import os
import shutil
import sys
import tempfile
import warnings
from functools import cache
from pathlib import Path

_DIGEST_BYTES = 32


def directory(name: str) -> Path:
    """A writable folder for one kind of entry. Where the cache is unusable, it lasts only as long as the process."""
    root = Path(os.environ.get("COMPILER_LAB_CACHE_DIR") or _default_root())
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        if problem := _why_unsafe(root):
            raise PermissionError(problem)
        (root / name).mkdir(mode=0o700, exist_ok=True)
        if not os.access(root / name, os.W_OK):
            raise PermissionError("it is read-only")
    except OSError as error:
        root = _temporary_root(root, str(error))
        (root / name).mkdir(exist_ok=True)
    return root / name


def key_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def write(path: Path, content: bytes) -> None:
    """Store an entry whole or not at all, followed by a checksum. A full disk costs only the entry."""
    partial = path.with_name(f"{path.name}.{os.urandom(6).hex()}.partial")
    try:
        partial.write_bytes(content + _checksum(path, content))
        partial.replace(path)
    except OSError:
        partial.unlink(missing_ok=True)


def read(path: Path) -> bytes | None:
    """An entry's content, or None if it is missing, damaged or was written under another name."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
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


def _why_unsafe(root: Path) -> str | None:
    if sys.platform == "win32":
        return None
    status = root.stat()
    if status.st_uid != os.getuid():
        return "it belongs to another user"
    return "other users can write to it" if status.st_mode & 0o022 else None


@cache
def _temporary_root(refused: Path, reason: str) -> Path:
    warnings.warn(f"Compiler Lab is not using the cache folder {refused}: {reason}.", stacklevel=2)
    root, owner = Path(tempfile.mkdtemp(prefix="compiler-lab-")), os.getpid()
    atexit.register(lambda: shutil.rmtree(root, ignore_errors=True) if os.getpid() == owner else None)
    return root
