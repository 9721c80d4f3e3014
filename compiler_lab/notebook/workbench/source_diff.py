"""Kernels' source with the lines that have changed marked, for the explorer to show."""

from __future__ import annotations

from collections.abc import Sequence
from difflib import SequenceMatcher

from compiler_lab.codegen.kernel import Kernel
from compiler_lab.report.colours import colour_line


def changed_lines(old: Sequence[Kernel], new: Sequence[Kernel]) -> list[dict[str, str]]:
    """Without the helpers that stand before them."""
    before, after = ("\n".join(kernel.body for kernel in kernels).splitlines() for kernels in (old, new))
    language = next((kernel.language for kernel in (*new, *old)), "")
    marked: list[tuple[str, str]] = []
    for change, *ends in SequenceMatcher(None, before, after, autojunk=False).get_opcodes():
        marked += [(text, "removed") for text in before[ends[0] : ends[1]] if change != "equal"]
        marked += [(text, "" if change == "equal" else "added") for text in after[ends[2] : ends[3]]]
    return [{"text": text, "mark": mark, "colours": colour_line(text, language)} for text, mark in marked]
