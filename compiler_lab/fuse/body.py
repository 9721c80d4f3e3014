"""A fusion group as a `Loop`: its body inlined, its axes ordered by stride, and neighbours joined.

for i0 < 64, i1 < 8, i2 < 16:  out[128 * i0 + i1 + 8 * i2] = ...   ->   for i0 < 8192:  out[i0] = ...
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from compiler_lab.fuse.access import reduces_columns, weighted_accesses
from compiler_lab.fuse.inline import Inliner
from compiler_lab.fuse.steps import Group
from compiler_lab.ir.graph import Node
from compiler_lab.ir.loops import Buffer, Loop, average_step, axis, extent, stride_along, volume
from compiler_lab.ir.sizes import Atom, Size, symbols_of
from compiler_lab.ir.target import Target

_FEWEST_COLUMNS = 16


def build_loop(group: Group, homes: Mapping[Node, Buffer], target: Target) -> Loop:
    body = Inliner(homes)
    stores = []
    for member in group.members:
        store = body.perform(member)
        is_stored = member.buffer is None or member.buffer in group.stored
        if is_stored:
            stores.append(store)
        if member.role in ("compute", "inner") and member.buffer:
            # Readers in this kernel must see what readers of the buffer see.
            dtype = member.buffer.type.dtype
            body.held[member.buffer] = body.rounded(store.value, dtype, member.node) if is_stored else store.value
    loop = Loop(group.outer, group.reduced, body.scalars, stores)
    loop.drop_unused()
    if all(not store.positions for store in stores):  # Of two writes to one place, the later must win.
        loop.outer = _by_stride(loop, loop.outer)
    loop.outer = sorted(loop.outer, key=loop.chunk_axes().__contains__)
    loop.reduced = _by_stride(loop, loop.reduced)
    if target.language == "cpp" and not loop.chunk_axes() and all(not store.positions for store in stores):
        loop.outer = _in_runs(loop)
        _lengthen_the_lanes(loop)
    _join_axes(loop)
    return loop


def _by_stride(loop: Loop, axes: list[Atom]) -> list[Atom]:
    if len(axes) < 2:
        return axes
    accesses = weighted_accesses(loop)
    written = {store.index for store in loop.stores}

    def remoteness(along: Atom) -> float:
        """The mean logarithm of its strides, with stores counting a little more than loads."""
        steps = [(average_step(a, along), weight * (1.5 if a in written else 1)) for a, weight in accesses]
        moving = [(step, weight) for step, weight in steps if step and weight]
        return (
            sum(math.log(step) * weight for step, weight in moving) / sum(w for _, w in moving) if moving else math.inf
        )

    return sorted(axes, key=remoteness, reverse=True)


def _continues(indices: Iterable[Size], outer: Atom, inner: Atom) -> bool:
    """Whether each steps through the two axes as through one."""
    strides = ((stride_along(index, outer), stride_along(index, inner)) for index in indices)
    return all(big is not None and small is not None and big == small * extent(inner) for big, small in strides)


def _indices(loop: Loop) -> set[Size]:
    return {item.index for item in loop.indexed() if not isinstance(item.index, int)}


def _in_runs(loop: Loop) -> list[Atom]:
    """The outer axes, each just before any that it continues. Then an image's sides are one side of a transpose."""
    order, indices = list(loop.outer), _indices(loop)
    for outer in reversed(loop.outer):
        if inner := next((x for x in order if x != outer and _continues(indices, outer, x)), None):
            order.remove(outer)
            order.insert(order.index(inner), outer)
    return order


def _lengthen_the_lanes(loop: Loop) -> None:
    """A few columns, such as a group's channels, join the axis before them. What is done once for each then divides."""
    if len(loop.outer) < 2 or not reduces_columns(loop):
        return
    *others, outer, inner = loop.outer
    swept = [index for index in _indices(loop) if not symbols_of(index).isdisjoint(loop.reduced)]
    if isinstance(count := extent(inner), int) and count < _FEWEST_COLUMNS and _continues(swept, outer, inner):
        joined = axis("joined", extent(outer) * count)
        loop.outer = [*others, joined]
        loop.substitute({outer: joined.expr // count, inner: joined.expr % count})


def _join_axes(loop: Loop) -> None:
    """Two neighbours become one axis where every index steps through them as through one."""
    indices = _indices(loop)
    values: dict[Atom, Size] = {}
    for letter, family in (("i", "outer"), ("r", "reduced")):
        runs: list[list[Atom]] = []
        for old in getattr(loop, family):
            if runs and _continues(indices, runs[-1][-1], old):
                runs[-1].append(old)
            else:
                runs.append([old])
        joined = [axis(f"{letter}{n}" if len(runs) > 1 else letter, volume(run)) for n, run in enumerate(runs)]
        for new, run in zip(joined, runs, strict=True):
            values |= dict.fromkeys(run[:-1], 0) | {run[-1]: new.expr}
        setattr(loop, family, joined)
    loop.substitute(values)
