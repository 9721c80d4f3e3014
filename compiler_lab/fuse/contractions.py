"""How a loop nest with matrix products lies on a tile of rows and columns.

    for b < 12, i < 512, j < 64:  contract(k0 < 512, load(p, b, i, k0), load(v, b, k0, j))

The tensor cores need one operand that is the same in every column, and one that is the same in every row. So `i` gives
the rows and `j` the columns. An axis that both operands use, as `b`, is a batch: each program takes one place on it.
A product inside an operand lies on that operand's tile in the same way.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import combinations, product
from typing import NamedTuple, TypeAlias

from compiler_lab.fuse.access import is_wide
from compiler_lab.fuse.inline import CONTRACTED
from compiler_lab.fuse.phases import Phases
from compiler_lab.ir.loops import COLUMNS, Loop, Scalar, volume
from compiler_lab.ir.sizes import Atom, hint, symbols_of
from compiler_lab.prims.products import WIDEST, of_windows

Axes: TypeAlias = frozenset[Atom]


class Placement(NamedTuple):
    batch: tuple[Atom, ...]
    rows: tuple[Atom, ...]
    columns: tuple[Atom, ...]  # The reduced axes, if there are any.


class Contractions:
    def __init__(self, loop: Loop) -> None:
        self.loop, self.all = loop, [scalar for scalar in loop.scalars if scalar.is_a_nest]
        self.inner = frozenset(x.contracted for x in self.all)
        axes = frozenset((*loop.outer, *loop.reduced, *self.inner))
        self.axes: dict[Scalar, Axes] = {}  # Those along which each scalar varies.
        self.running: dict[Scalar, list[Scalar]] = {}  # The running maxima that each is in terms of.
        self.by_rows: set[Scalar] = set()  # What is made from an inner reduction, which is held for each row of a tile.
        for scalar in loop.scalars:
            self.by_rows.update([scalar] * (scalar.kind == "inner" or not self.by_rows.isdisjoint(scalar.uses)))
            inherited = () if scalar.is_a_nest else (x for operand in scalar.uses for x in self.running[operand])
            self.running[scalar] = [scalar] if scalar.kind == "running" else list(dict.fromkeys(inherited))
            found = (symbols_of(scalar.index) & axes).union(*(self.axes[x] for x in scalar.uses))
            if scalar.kind == "reduce":
                found = frozenset(loop.outer)
            self.axes[scalar] = found - {scalar.contracted} if scalar.is_a_nest else found

    def level(self, scalar: Scalar) -> Atom | None:
        """The innermost contracted axis that it varies along. It is computed inside the loop over that one."""
        return max(self.axes[scalar] & self.inner, key=depth_of, default=None)

    def inside(self, operands: Sequence[Scalar], along: Atom) -> list[Scalar]:
        """What has to be computed for these at each step along a contracted axis."""
        needed = set(operands)
        for scalar in reversed(self.loop.scalars):
            if scalar in needed and (level := self.level(scalar)) and depth_of(level) >= depth_of(along):
                needed.update(scalar.uses)
        return [x for x in self.loop.scalars if x in needed and self.level(x) == along]

    def in_order(self, scalars: Sequence[Scalar]) -> list[list[Scalar]]:
        """Scalars of one level: each plain one alone, and nests that can share a loop together.

        What no nest needs comes last, so that it holds no registers while the loops run.
        """
        here, needed = set(scalars), {x for x in scalars if x.is_a_nest}
        for scalar in reversed(self.loop.scalars):
            needed.update(scalar.uses if scalar in needed else ())
        waits: dict[Scalar, int] = {}  # For how many loops, one after the other.
        for scalar in self.loop.scalars:
            waits[scalar] = max(map(waits.__getitem__, scalar.uses), default=0) + (scalar.is_a_nest and scalar in here)
        steps: dict[object, list[Scalar]] = {}
        for x in sorted(scalars, key=lambda x: (x not in needed, waits[x] * (x in needed), not x.is_a_nest)):
            steps.setdefault((waits[x], x.index) if x.is_a_nest else x, []).append(x)
        return list(steps.values())

    def only_for(self, choice: Scalar) -> set[Scalar]:
        """What nothing needs but the second operand of a `rarely`."""
        needed = {x for store in self.loop.stores for x in store.uses}
        for scalar in reversed(self.loop.scalars):
            if scalar in needed:
                needed.update(scalar.operands[::2] if scalar is choice else scalar.uses)
        return set(self.loop.scalars) - needed

    def left_and_right(self, scalar: Scalar, rows: Axes, columns: Axes) -> tuple[Scalar, Scalar] | None:
        """Of a product."""
        for left, right in (scalar.operands, scalar.operands[::-1]):
            is_by_rows = self.running[right] or right in self.by_rows
            if self.axes[left].isdisjoint(columns) and self.axes[right].isdisjoint(rows) and not is_by_rows:
                return left, right
        return None

    def placement(self) -> Placement | None:
        """The one with the largest sides, if there is any."""
        outermost = [x for x in self.all if self.level(x) is None]
        for rows, columns in sorted(self._candidates(outermost), key=lambda x: -hint(volume((*x[0], *x[1])))):
            is_filled = not columns or all(self.axes[x] & {*columns} for x in outermost if x.kind == "contract")
            if is_filled and self._fit(outermost, frozenset(rows), frozenset(columns)):
                return Placement(tuple(x for x in self.loop.outer if x not in (*rows, *columns)), rows, columns)
        return None

    def _candidates(self, nests: list[Scalar]) -> Iterator[tuple[tuple[Atom, ...], tuple[Atom, ...]]]:
        if (first := next((x for x in nests if x.kind == "contract"), None)) is None:
            return
        a, b = (self.axes[x] for x in first.operands)
        families = [[x for x in self.loop.outer if x in own and x not in other] for own, other in ((a, b), (b, a))]
        # The tensor cores take only their left operand from registers. Otherwise columns run along the result's memory.
        computed = [x.kind != "load" for x in first.operands]
        swaps = computed[1] if computed[0] != computed[1] else not set(self.loop.outer[-1:]).isdisjoint(families[0])
        if first.node.op is of_windows() and not any(x.kind == "load" and is_wide(x) for x in self._behind(first)):
            swaps = hint(volume(families[0])) > hint(volume(families[1]))  # Threads lie along the columns: the pixels.
        if swaps:
            families.reverse()
        for rows, columns in (families, families[::-1]):
            yield from product(_subsets(rows), [tuple(self.loop.reduced)] if self.loop.reduced else _subsets(columns))

    def _behind(self, nest: Scalar) -> list[Scalar]:
        """What its operand with the most elements is computed from."""
        return self.inside([max(nest.operands, key=lambda x: hint(volume(self.axes[x])))], nest.contracted)

    def _fit(self, scalars: Sequence[Scalar], rows: Axes, columns: Axes) -> bool:
        """An inner reduction lies as a left operand does."""
        for scalar in (x for x in scalars if x.is_a_nest):
            is_product = scalar.kind == "contract"
            operands = self.left_and_right(scalar, rows, columns) if is_product else scalar.operands
            if not operands or not self.axes[operands[0]].isdisjoint(columns):
                return False
            along = frozenset([scalar.contracted])
            for operand, tile in zip(operands, ((rows, along), (along, columns)), strict=False):
                if not self._fit(self.inside([operand], scalar.contracted), *tile):
                    return False
        return True


def obstacle(loop: Loop) -> str | None:
    """Why a loop nest with products cannot be one kernel."""
    if any(x.kind == "scan" for x in loop.scalars) or any(x.combine == COLUMNS for x in loop.stores):
        return "a tile of a product holds no scan, and no sum down columns beside one along rows"
    if any(store.positions for store in loop.stores):
        return "a tile of a product cannot scatter"
    if Contractions(loop).placement() is None:
        return "the loops do not fall into a product's rows and columns"
    if not holds_whole_rows(loop):
        phases = Phases(loop)
        swept = [x for phase in phases.phases for x in phases.sweep(phase) if x.kind == "contract"]
        if len(swept) > len(set(swept)):
            return f"rows of over {WIDEST} elements would be multiplied again for each sweep over them"
    return None


def holds_whole_rows(loop: Loop) -> bool:
    return isinstance(length := volume(loop.reduced), int) and length <= WIDEST


def depth_of(along: Atom) -> int:
    """How many products lie around the one that contracts it."""
    return int(along.name.removeprefix(CONTRACTED).partition("_")[0])


def _subsets(axes: Sequence[Atom]) -> list[tuple[Atom, ...]]:
    return [subset for count in range(len(axes), -1, -1) for subset in combinations(axes, count)]
