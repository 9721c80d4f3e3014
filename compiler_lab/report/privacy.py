"""What is taken out of a report before it leaves the process: home paths and the environment's values."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path

from compiler_lab.report.codec import Censor
from compiler_lab.report.document import Document

# These quote what capture saw at run time, and a guard may have read `os.environ`.
_QUOTES_VALUES = frozenset({"guards", "reason", "hint", "live", "notes", "errors", "detail"})
_SHORTEST_SECRET = 8  # Shorter values, such as "1" or "cuda", are ordinary words.


def censor_for(document: Document) -> Censor:
    filenames = _short_names([file.name for each in (document, document.other) if each for file in each.files])
    home = os.path.expanduser("~").rstrip("/\\")
    homes = {home, home.replace("\\", "\\\\"), home.replace("\\", "/")} if len(home) > 3 else set()
    in_home = re.compile(f"(?<![\\w.])(?:{'|'.join(map(re.escape, homes))})(?![\\w.-])") if homes else None
    values = sorted({value for value in os.environ.values() if len(value) >= _SHORTEST_SECRET}, key=len, reverse=True)
    # Advice and comparisons repeat reasons and notes, under the same key as source, which is kept as it is.
    sides = [side for line in document.comparison.lines for side in line.sides] if document.comparison else []
    retold = {item.text for side in sides for item in side.items if item.kind == "break"}
    retold |= {advice.text for each in (document, document.other) if each for advice in each.verdict.advice}

    def censor(key: str, text: str) -> str:
        if key in ("name", "filename") and text in filenames:
            return filenames[text]
        if key in _QUOTES_VALUES or text in retold:
            if "environ" in text or "getenv" in text:
                text = re.sub(r"""(?<![\[(])(['"])[^'"]*\1(?![\])])""", "<hidden>", text)
            for value in values:
                text = text.replace(value, "<hidden>")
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
