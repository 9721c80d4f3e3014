"""A CPU's innermost loop in pieces. Its middle is whole vectors, and far from any padding or window's border.

    x[max(i - 1, 0)] + x[min(i + 1, 99)]    for 1 <= i < 99   ->   x[i - 1] + x[i + 1]

A clamped address is loaded an element at a time, and a plain one a vector at a time.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from compiler_lab.ir import sizes
from compiler_lab.ir.loops import Loop, Scalar, axis, extent, stride_along
from compiler_lab.ir.sizes import Atom, Size, hint, surely_nonnegative
from compiler_lab.ir.tiles import For
from compiler_lab.tile.schedule import Schedule

_SHORTEST = 8
_LEAST_SHARE = 2 / 3


@dataclass(frozen=True)
class Middle:
    along: Atom
    start: int
    end: int

    @property
    def counter(self) -> Atom:
        return axis("_middle", self.end - self.start)

    def counted(self, index: Size) -> Size:
        return sizes.substitute(index, {self.along: self.start + self.counter.expr})

    def simplified(self, index: Size) -> Size:
        """An index that is the same here."""
        return sizes.substitute(self.counted(index), {self.counter: self.along.expr - self.start})

    def tested(self, index: Size) -> Size:
        """One that has the same sign here."""
        counted = self.counted(index)
        return 0 if surely_nonnegative(counted) else -1 if surely_nonnegative(-1 - counted) else self.simplified(index)


class Piece(NamedTuple):
    range: For
    is_whole: bool  # Whether it is a number of whole vectors.
    middle: Middle | None = None
    is_single: bool = False  # Whether it is one element, which needs no vector.


def pieces_of(loop: Loop, schedule: Schedule, whole: For) -> list[Piece]:
    """Of the innermost loop, or of a block of it."""
    along, length, lanes = whole.counter, extent(whole.counter), schedule.lanes or 1
    if not schedule.peels:
        return [Piece(whole, length % lanes == 0)]
    middle, is_a_block = middle_of(loop, along) if can_have_borders(loop, schedule) else None, whole.start != 0
    start: Size = middle.start if middle else 0
    end = middle.end if middle else length
    if is_a_block:  # Its vectors must not reach into the next.
        start = sizes.minimum(sizes.ceil_divide(start, lanes) * lanes, end)

    def inside(place: Size) -> Size:
        if place in (0, length):
            return whole.start if place == 0 else whole.end
        return sizes.maximum(sizes.minimum(place, whole.end), whole.start)

    # A row's running results are one vector, which is slow to read just after one of its lanes was written.
    may_be_single = lanes > 1 and bool(middle or schedule.blocks[0] or not loop.reduced)

    def border(first: Size, last: Size) -> Piece:
        count = last - first
        return Piece(
            For(along, inside(first), inside(last)), count % lanes == 0, is_single=count == 1 and may_be_single
        )

    end = start + (end - start) // lanes * lanes
    pieces = [border(0, start), Piece(For(along, inside(start), inside(end)), True, middle), border(end, length)]
    return [x for x in pieces if x.range.start != x.range.end]


def can_have_borders(loop: Loop, schedule: Schedule) -> bool:
    """Not where each lane has its own place in an array, which a masked lane at a border would spoil for the next."""
    return schedule.loads != "transposed" and not (loop.reduced and schedule.blocks[0])


def middle_of(loop: Loop, along: Atom) -> Middle | None:
    """None if the loop has no borders, or little else."""
    if not isinstance(length := extent(along), int) or length < _SHORTEST:
        return None
    whole = middle = Middle(along, 0, length)
    least = max(_SHORTEST, _LEAST_SHARE * length)
    while narrower := next((x for x in _sides(loop, middle) if x.end - x.start >= least and x != middle), None):
        middle = narrower
    return None if middle == whole else middle


def _sides(loop: Loop, middle: Middle) -> Iterator[Middle]:
    """For each choice that an index makes, the parts of the range that go only one way."""
    for item in loop.indexed():
        index = middle.counted(item.index)
        for choice in _choices(index, isinstance(item, Scalar) and item.kind == "test"):
            if not isinstance(step := stride_along(choice, middle.counter), int) or not step:
                continue
            rest = (choice if step > 0 else -1 - choice) - abs(step) * middle.counter.expr
            least, most = sizes.lower_bound(rest), sizes.upper_bound(rest)
            if least is not None and isinstance(most, int):
                below, above = (middle.start + hint(sizes.ceil_divide(-x, abs(step))) for x in (most, least))
                yield Middle(middle.along, middle.start, min(below, middle.end))
                yield Middle(middle.along, max(above, middle.start), middle.end)


def _choices(index: Size, is_tested: bool) -> Iterator[Size]:
    """The numbers whose signs it depends on."""
    yield from [index] * is_tested
    for atom in sizes.atoms_in(index):
        if atom.kind in ("min", "max"):
            yield atom.args[0] - atom.args[1]
        elif atom.kind == "%":
            yield from (atom.args[0], atom.args[0] - atom.args[1])
