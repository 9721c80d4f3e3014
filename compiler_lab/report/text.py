"""A report in a few lines of plain text, for a terminal."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from compiler_lab.report.comparison import figure_text
from compiler_lab.report.document import Comparison, Document
from compiler_lab.report.verdict import duration, leading, plural

_MOST = 5  # Of each kind.
_MOST_LINES = 20


def summary(document: Document) -> str:
    lines = [f"Compiler Lab: {document.verdict.headline}", document.verdict.detail]
    sections = (
        ("advice", leading(document)),
        ("error", document.errors),
        ("break", [f"{document.label(b.filename, b.line)}: {b.reason} {b.hint}" for b in document.breaks]),
        ("recompile", [f"{r.function}: {r.reason}" for r in document.recompiles]),
        ("note", document.notes),
        ("fallback", sorted({name for graph in document.graphs for name in graph.fallbacks})),
        ("kernel", list(_kernels(document))),
    )
    for kind, items in sections:
        lines += (f"  {kind:<10}{' '.join(item.split())}" for item in islice(items, _MOST))
        if len(items) > _MOST:
            lines.append(f"  {'':<10}and {len(items) - _MOST} more")
    if document.comparison and document.comparison.kind == "engines":
        lines += comparison(document.comparison)
    return printable(lines)


def comparison(compared: Comparison) -> list[str]:
    """The figures, then each source line at which the two sides differ."""
    first, second = (*compared.labels, "", "")[:2]
    lines = [compared.headline, f"  {'':<17}{first:>14}{second:>15}"]
    for figure in compared.figures:
        values = f"{figure_text(figure, figure.first):>14}{figure_text(figure, figure.second):>15}"
        lines.append(f"  {figure.name:<17}{values}{'  within the noise' * (figure.change == 'noise')}")
    by_engine = compared.kind == "engines"
    listed = [line for line in compared.lines if by_engine or any(i.change for side in line.sides for i in side.items)]
    for line in listed[:_MOST_LINES]:
        lines.append(f"  {line.label}: {line.text}")
        for label, side in zip((first, second), line.sides, strict=False):
            for item in (item for item in side.items if by_engine or item.change):
                what = f"{item.kind} " * (item.kind != "eager") + item.text
                what += f" ({item.operations})" * bool(item.operations)
                lines.append(f"    {label if by_engine else item.change:<{15 if by_engine else 6}}{what}")
    if len(listed) > _MOST_LINES:
        lines.append(f"  and {plural(len(listed) - _MOST_LINES, 'more line')}")
    return lines + [f"  {note}" for note in compared.notes]


def printable(lines: list[str]) -> str:
    """Control characters in the user's text must not reach the terminal as commands."""
    return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines if line)


def _kernels(document: Document) -> Iterator[str]:
    times = {(m.segment, m.id): m.median_us for m in document.timing.measurements}
    for index, segment in enumerate(document.segments):
        for kernel in segment.graph.kernels if segment.graph else ():
            facts = [kernel.language, kernel.target]
            if not kernel.runs:
                facts.append("not run")
            elif all((index, group) in times for group in kernel.groups):
                facts.append(duration(sum(times[index, group] for group in kernel.groups) / 1e6))
            if len(kernel.groups) > 1:
                facts.append(plural(len(kernel.groups), "call"))
            yield f"{kernel.name} ({', '.join(facts)})"
