"""Reductions along the axis that a product contracts, as nests inside that product's kernel.

for i reducing r:  top[i] = max(s(i, r))                 for i, j:  top = inner(max, k0, s(i, k0))
for i, j:  contract(k0, exp(s(i, k0) - top[i]), v)   ->             contract(k0, exp(s(i, k0) - top), v)
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from compiler_lab.fuse.inline import CONTRACTED, Member
from compiler_lab.fuse.steps import Group
from compiler_lab.ir.loops import average_step, axis, dot, extent, unflatten, volume
from compiler_lab.ir.sizes import Atom, Size, hint, symbols_of
from compiler_lab.ir.strides import row_major
from compiler_lab.prims import structure as s
from compiler_lab.prims.products import WIDEST

REASON = "it reduces along the axis that the product contracts, so it becomes a loop of the same kernel"


def absorbed(rows: Group, product: Group) -> Group | None:
    """One group that does the work of both, if `product` reads what `rows` finds for each of its rows."""
    passed = [buffer for buffer in rows.writes if buffer in product.elements]
    if not passed or len(rows.reduced) != 1 or product.reduced or not set(product.writes).isdisjoint(rows.reads):
        return None
    (reduced,), shapes = rows.reduced, [node.type.shape[-2:] for node in product.products]
    depths = [node.args[-1].shape[-2] for node in product.products]
    if not any(x == extent(reduced) and min(map(hint, y)) <= WIDEST for x, y in zip(depths, shapes, strict=True)):
        return None
    written = {x.buffer and dot(x.at, row_major(x.buffer.type.shape)) for x in rows.members}
    read = {element for buffer in passed for element in product.elements[buffer]}
    if written != {_in_order(rows.outer)} or len(read) != 1 or not all(map(_is_for_a_row, rows.members)):
        return None
    (element,) = read
    used = sorted(symbols_of(element).intersection(product.outer), key=lambda x: -average_step(element, x))
    if element != _in_order(used) or volume(used) != volume(rows.outer):  # Otherwise some row would never be reduced.
        return None
    if volume(product.outer) not in (volume(used) * side for shape in shapes for side in shape):
        return None  # Each of a batch would reduce the rows again.
    values = dict(zip(rows.outer, unflatten(element, list(map(extent, rows.outer))), strict=True))
    moved = rows.renumbered(product.outer, [], values | {reduced: axis(f"{CONTRACTED}0", extent(reduced)).expr})
    inner = [replace(x, role="inner") if x.index != x.at else x for x in moved.members]
    return replace(moved, members=inner).followed_by(product)


def _in_order(axes: Sequence[Atom]) -> Size:
    return dot([x.expr for x in axes], row_major([extent(x) for x in axes]))


def _is_for_a_row(member: Member) -> bool:
    return member.role == "compute" and member.node.op is not s.scan
