"""Home paths are taken out of a report before it leaves the process. `strings.py` takes out its data."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path

from compiler_lab.report.codec import Censor
from compiler_lab.report.document import Document


def censor_for(document: Document) -> Censor:
    filenames = _short_names([file.name for each in (document, document.other) if each for file in each.files])
    home = os.path.expanduser("~").rstrip("/\\")
    homes = {home, home.replace("\\", "\\\\"), home.replace("\\", "/")} if len(home) > 3 else set()
    in_home = re.compile(f"(?<![\\w.])(?:{'|'.join(map(re.escape, homes))})(?![\\w.-])") if homes else None

    def censor(key: str, text: str) -> str:
        if key in ("name", "filename") and text in filenames:
            return filenames[text]
        return in_home.sub("~", text) if in_home and home[-3:] in text else text

    return censor


def short_name(filename: str) -> str:
    """The path as an import would find it, or else the file's own name."""
    path = Path(filename)
    roots = [Path(os.path.abspath(root)) for root in sys.path if isinstance(root, str)]
    relative = [path.relative_to(root).as_posix() for root in roots if root.name and path.is_relative_to(root)]
    return min(relative, key=len, default=path.name if path.is_absolute() else filename)


def _short_names(filenames: list[str]) -> dict[str, str]:
    names: dict[str, str] = {}
    for filename in dict.fromkeys(filenames):
        name = short_name(filename)
        names[filename] = f"{name} ({len(names)})" if name in names.values() else name
    return names
