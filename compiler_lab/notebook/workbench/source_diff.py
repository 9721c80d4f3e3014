"""A kernel's source with the lines that differ from another's marked, for the explorer to show."""

from __future__ import annotations

from difflib import SequenceMatcher

from compiler_lab.codegen.kernel import Kernel
from compiler_lab.report.colours import colour_line


def changed_lines(old: Kernel, new: Kernel) -> list[dict[str, str]]:
    """Without the helpers that stand before them."""
    before, after = old.body.splitlines(), new.body.splitlines()
    marked: list[tuple[str, str]] = []
    for change, *ends in SequenceMatcher(None, before, after, autojunk=False).get_opcodes():
        marked += [(text, "removed") for text in before[ends[0] : ends[1]] if change != "equal"]
        marked += [(text, "" if change == "equal" else "added") for text in after[ends[2] : ends[3]]]
    return [{"text": text, "mark": mark, "colours": colour_line(text, new.language)} for text, mark in marked]
