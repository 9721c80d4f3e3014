"""The order of work in a kernel that reduces. A softmax takes three sweeps over each row:

    sweep: top = max(x)
    sweep: total = sum(exp(x - top))
    scale = 1 / total; sweep: out = exp(x - top) * scale

What does not vary along the row is computed once, between sweeps.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from compiler_lab.ir.loops import Loop, Scalar, Store
from compiler_lab.ir.sizes import Atom, symbols_of


@dataclass
class Phase:
    before: list[Scalar]  # Once for each row.
    reductions: list[Scalar]  # What the sweep accumulates.
    stores: list[Store]  # What the sweep writes.


def used_by(items: Iterable[Scalar | Store]) -> list[Scalar]:
    return [scalar for item in items for scalar in item.uses]


def varying_along(loop: Loop, axes: Collection[Atom]) -> set[Scalar]:
    """The scalars that change along `axes`, which are outer ones. A reduction is taken to."""
    varying: set[Scalar] = set()
    for scalar in loop.scalars:
        is_own = scalar.kind in ("reduce", "scan") or not symbols_of(scalar.index).isdisjoint(axes)
        if is_own or not varying.isdisjoint(scalar.uses):
            varying.add(scalar)
    return varying


class Phases:
    """The last phase may have no sweep. `row_stores` come after it."""

    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self.varying: set[Scalar] = set()
        level: dict[Scalar, int] = {}
        for scalar in loop.scalars:
            level[scalar] = max((level[x] for x in scalar.uses), default=0) + (scalar.kind == "reduce")
            if scalar.kind == "scan" or (scalar.kind != "reduce" and self._varies(scalar)):
                self.varying.add(scalar)
        self.row_stores = [store for store in loop.stores if not self._varies(store)]
        swept = {store: max(level[x] for x in store.uses) for store in loop.stores if self._varies(store)}
        self.phases = [
            Phase(
                [x for x in loop.scalars if level[x] == n and x not in self.varying and x.kind != "reduce"],
                [x for x in loop.scalars if level[x] == n + 1 and x.kind == "reduce"],
                [store for store, when in swept.items() if when == n],
            )
            for n in range(max(level.values(), default=0) + 1)
        ]

    def _varies(self, item: Scalar | Store) -> bool:
        return not symbols_of(item.index).isdisjoint(self.loop.reduced) or not self.varying.isdisjoint(item.uses)

    def sweep(self, phase: Phase, kept: Collection[Scalar] = ()) -> list[Scalar]:
        """What a phase computes for each element, given that `kept` are remembered from earlier sweeps."""
        return self.needed(used_by([*phase.reductions, *phase.stores]), kept)

    def needed(self, results: Iterable[Scalar], kept: Collection[Scalar] = ()) -> list[Scalar]:
        wanted = set(results)
        for scalar in reversed(self.loop.scalars):
            if scalar in wanted and scalar in self.varying and scalar not in kept:
                wanted.update(scalar.uses)
        return [x for x in self.loop.scalars if x in wanted and x in self.varying and x not in kept]
