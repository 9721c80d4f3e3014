"""Putting two loop nests on the same axes, so that each point of one is a point of the other.

The nests meet at a buffer. If one reads its element `768 * i0 + i1` and the other its element
`196608 * j0 + 768 * j1 + j2`, then `i0` must be `256 * j0 + j1` and `i1` must be `j2`. Splitting axes
like this sees through reshapes, and matching them by stride sees through transposes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from compiler_lab.fuse.steps import Group
from compiler_lab.ir import sizes
from compiler_lab.ir.loops import average_step, axis, dot, extent, stride_along
from compiler_lab.ir.sizes import Atom, Size, hint
from compiler_lab.ir.strides import row_major
from compiler_lab.prims.structure import scan


@dataclass
class _Piece:
    """A new axis, and the old axis of each nest that it is part of."""

    size: Size
    owners: tuple[Atom | None, Atom | None]


def align(a: Group, b: Group, in_a: Size, in_b: Size) -> tuple[Group, Group] | str:
    """Both groups on common axes, such that the indices `in_a` and `in_b` run in step. Or else why not."""
    (used_a, rest_a), (used_b, rest_b) = _by_stride(a, in_a), _by_stride(b, in_b)
    if not rest_a or not rest_b:
        rest = [_Piece(extent(x), (x, None)) for x in rest_a] + [_Piece(extent(x), (None, x)) for x in rest_b]
    else:
        rest = _refine(rest_a, rest_b)  # type: ignore[assignment]
    used = _refine(used_a, used_b)
    if used is None or rest is None:
        return f"their loops do not line up: {describe(a)} against {describe(b)}"
    pieces = used + rest
    reduced_in = [[piece.owners[side] in group.reduced for piece in pieces] for side, group in enumerate((a, b))]
    if a.reduced and b.reduced and reduced_in[0] != reduced_in[1]:
        return f"they reduce along different axes: {describe(a)} against {describe(b)}"
    reduced = reduced_in[0] if a.reduced else reduced_in[1]
    for side in (0, 1):
        missing = [piece.owners[side] is None for piece in pieces]
        if any(missing) and missing != reduced:
            return f"one would be repeated across the other's loops: {describe(a)} against {describe(b)}"

    outer: list[Atom] = []
    inner: list[Atom] = []
    named = []
    for piece, is_reduced in zip(pieces, reduced, strict=True):
        family, letter = (inner, "r") if is_reduced else (outer, "i")
        family.append(axis(f"{letter}{len(family)}", piece.size))
        named.append(family[-1])

    def moved(side: int, group: Group) -> Group:
        values = {}
        for old in (*group.outer, *group.reduced):
            parts = [new for new, piece in zip(named, pieces, strict=True) if piece.owners[side] == old]
            values[old] = _joined(parts)
        return group.renumbered(outer, inner, values)

    return moved(0, a), moved(1, b)


def forwards(group: Group, index: Size) -> Group:
    """The same pointwise work, in an order in which `index` never falls. It then can follow a flipped value's maker."""
    falling = (x for x in group.outer if hint(stride_along(index, x) or 0) < 0)
    return group.renumbered(group.outer, [], {x: extent(x) - 1 - x.expr for x in falling})


def describe(group: Group) -> str:
    outer, reduced = (" x ".join(str(extent(x)) for x in family) for family in (group.outer, group.reduced))
    return f"[{outer or 1}] reducing [{reduced}]" if reduced else f"[{outer or 1}]"


def _joined(parts: Sequence[Atom]) -> Size:
    return dot([part.expr for part in parts], row_major([extent(part) for part in parts]))


def _by_stride(group: Group, index: Size) -> tuple[list[Atom], list[Atom]]:
    """The axes that `index` moves along, slowest first, and then the others."""
    every, used = [*group.outer, *group.reduced], sizes.symbols_of(index)
    return sorted((x for x in every if x in used), key=lambda x: -average_step(index, x)), [
        x for x in every if x not in used
    ]


def _refine(a: Sequence[Atom], b: Sequence[Atom]) -> list[_Piece] | None:
    """The fewest axes of which each axis in `a`, and each in `b`, is a run."""
    left, right = ([[x, extent(x)] for x in family] for family in (a, b))
    pieces: list[_Piece] = []
    while left and right:
        size = min(left[-1][1], right[-1][1], key=hint)  # type: ignore[arg-type]
        pieces.insert(0, _Piece(size, (left[-1][0], right[-1][0])))  # type: ignore[arg-type]
        for side in (left, right):
            remaining = sizes.exact_quotient(side[-1][1], size)  # type: ignore[arg-type]
            if remaining is None:
                return None
            side[-1][1] = remaining
            if remaining == 1:
                side.pop()
    return None if left or right else pieces


def without_divisions(group: Group) -> Group:
    """Split each axis that an index divides, as after a reshape: `i // 64` and `i % 64` become two axes."""
    while group.members[0].node.op is not scan and (found := next(_divided_axes(group), None)):
        old, size = found
        values: dict[Atom, Size] = {}
        renamed: dict[str, list[Atom]] = {"i": [], "r": []}
        for (letter, new), family in zip(renamed.items(), (group.outer, group.reduced), strict=True):
            for x in family:
                lengths = [extent(x) // size, size] if x == old else [extent(x)]
                parts = [axis(f"{letter}{len(new) + n}", length) for n, length in enumerate(lengths)]
                values[x] = _joined(parts)
                new.extend(parts)
        group = group.renumbered(renamed["i"], renamed["r"], values)
    return group


def _divided_axes(group: Group) -> Iterator[tuple[Atom, Size]]:
    every = {*group.outer, *group.reduced}
    indices = sorted({index for indices in (*group.elements.values(), group.walks) for index in indices}, key=repr)
    for division in (atom for index in indices for atom in sizes.atoms_in(index) if atom.kind in ("//", "%")):
        dividend, divisor = division.args
        for monomial, coefficient in sizes.terms_of(dividend).items():
            size = sizes.exact_quotient(divisor, coefficient) if len(monomial) == 1 and monomial[0] in every else None
            if size and hint(size) > 1 and sizes.exact_quotient(extent(monomial[0]), size) not in (None, 1):
                yield monomial[0], size
