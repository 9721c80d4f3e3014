"""Measurements added up over the real run: each counts as often as it ran, and every share is of one total."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass

from compiler_lab.report.document import Document


@dataclass(frozen=True)
class Cost:
    """Every launch of one kernel, or every call of one library operation."""

    name: str
    microseconds: float
    costliest: int  # An index into the measurements.


def total_microseconds(document: Document) -> float:
    """A graph takes longer than its steps, by what happens between them. On a GPU, steps timed alone may be slower."""
    steps, wholes = Counter[int](), Counter[int]()
    for found in document.timing.measurements:
        if found.id != "eager":
            (wholes if found.kind == "graph" else steps)[found.segment] += found.median_us * document.calls_of(found)  # type: ignore[assignment]
    return sum((steps | wholes).values())


def costs(document: Document) -> list[Cost]:
    """The costliest first. Kernels of two graphs may have one name and different code."""
    groups: dict[tuple[str, int | None], list[tuple[float, int]]] = defaultdict(list)
    for index, step in enumerate(document.timing.measurements):
        if step.kind != "graph":
            key = (step.name, step.segment if step.kind == "kernel" else None)
            groups[key].append((step.median_us * document.calls_of(step), index))
    found = [Cost(name, sum(time for time, _ in steps), max(steps)[1]) for (name, _), steps in groups.items()]
    return sorted(found, key=lambda cost: -cost.microseconds)
