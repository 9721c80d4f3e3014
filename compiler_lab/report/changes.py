"""`diff(a, b)`: what came and went between two reports."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

from compiler_lab.report import text
from compiler_lab.report.comparison import changed_breaks, changed_kernels, compare
from compiler_lab.report.digest import Digest, digests
from compiler_lab.report.document import Break, Figure
from compiler_lab.report.report import Kernel, Report, load


class Diff:
    """It is true if a graph break or a kernel came or went. In a notebook it shows in the explorer."""

    def __init__(self, a: Report, b: Report) -> None:
        before, after = digests(a._document, b._document)
        self._comparison = compare(before, after)
        self._report = Report(replace(b._document, comparison=self._comparison, other=None, show=("compare",)))
        self._report._compared = (before, after)
        self.breaks_removed: list[Break] = changed_breaks(before, after)
        self.breaks_added: list[Break] = changed_breaks(after, before)
        self.kernels_removed: list[Kernel] = _kernels(a, before, after)
        self.kernels_added: list[Kernel] = _kernels(b, after, before)
        self.figures: dict[str, Figure] = {figure.name: figure for figure in self._comparison.figures}

    def __bool__(self) -> bool:
        return bool(self.breaks_removed or self.breaks_added or self.kernels_removed or self.kernels_added)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the second report with this comparison in it, as `.json` or `.html`."""
        self._report.save(path)

    def __repr__(self) -> str:
        return text.printable(text.comparison(self._report._concealer.comparison(self._comparison)))

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return self._report._repr_mimebundle_() | {"text/plain": repr(self)}


def diff(a: Report | str | os.PathLike[str], b: Report | str | os.PathLike[str]) -> Diff:
    """What changed from `a` to `b`. Each is a report, or the path of a saved one. Nothing is run or measured."""
    for given in (a, b):
        if not isinstance(given, Report | str | os.PathLike):
            raise TypeError(f"diff takes two reports, or the paths of saved ones, not {type(given).__name__}.")
    return Diff(*(given if isinstance(given, Report) else load(given) for given in (a, b)))


def _kernels(report: Report, digest: Digest, other: Digest) -> list[Kernel]:
    segments = enumerate(report._document.segments)
    keys = ((index, kernel) for index, segment in segments if segment.graph for kernel in segment.graph.kernels)
    pairs = sorted(zip(keys, report.kernels, strict=True), key=lambda pair: pair[1].runs)
    by_step = {(index, group): public for (index, kernel), public in pairs for group in kernel.groups}
    return [by_step[step.segment, step.id] for step in changed_kernels(digest, other)]
