"""Sums down columns, done by a kernel that reduces along rows, so that a norm's backward reads its operands once.

    for chunk:  for row in chunk:  dx[row] = f(sum(g[row] * w));  partial[chunk] += g[row]

`simplify/column_sums.py` has cut the sum into chunks of a few rows. A small kernel adds those up afterwards.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from compiler_lab.fuse.inline import Member
from compiler_lab.fuse.steps import Group
from compiler_lab.ir.loops import extent, volume
from compiler_lab.ir.sizes import Atom, Size, hint, symbols_of
from compiler_lab.ir.target import Target
from compiler_lab.prims import structure as s
from compiler_lab.prims.layouts import innermost
from compiler_lab.prims.reductions import is_unrolled
from compiler_lab.simplify.column_sums import (
    FEWEST_ROWS,
    MOST_ROWS,
    fewest_chunks,
    fits,
)


def transposed(columns: Group, rows: Group, target: Target) -> Group | None:
    """`columns` as loops over rows like those of `rows`, if it sums chunks that can be taken in passing."""
    width, height = volume(rows.reduced), volume(columns.reduced)
    across = [x for x in columns.outer if extent(x) == width and _along_memory(columns) == x.expr]
    if not (fits(width) and len(across) == 1 and isinstance(height, int) and FEWEST_ROWS <= height <= MOST_ROWS):
        return None
    if hint(volume(columns.outer)) < hint(width) * fewest_chunks(target) or chunk_axes(columns):
        return None
    members = []
    for member in columns.members:
        if _is_float_sum(member) and member.buffer not in columns.elements:
            members.append(replace(member, role="columns"))
        elif (
            member.role in ("compute", "copy") and member.node.op is not s.scan and _axes(member) >= {*columns.reduced}
        ):
            members.append(member)
        else:
            return None
    outer = [x for x in columns.outer if x not in across] + columns.reduced
    return replace(columns, outer=outer, reduced=across, members=members)


def chunk_axes(group: Group) -> set[frozenset[Atom]]:
    """For each of the group's sums down columns, the axes that run through a chunk."""
    return {frozenset(group.outer) - _axes(member) for member in group.members if member.role == "columns"}


def is_column_sum(group: Group) -> bool:
    along = symbols_of(_along_memory(group))
    return bool(along) and along.isdisjoint(group.reduced)


def _axes(member: Member) -> set[Atom]:
    return {atom for coordinate in member.at for atom in symbols_of(coordinate)}


def _is_float_sum(member: Member) -> bool:
    node = member.node
    if member.role != "compute" or node.op is not s.reduce or is_unrolled(node):
        return False
    return node.args[1] == "sum" and node.dtype in (torch.float32, torch.float64)


def _along_memory(group: Group) -> Size:
    """The coordinate of its first sum's operand that runs along memory."""
    operand, index = next(((m.node.args[0], m.index) for m in group.members if _is_float_sum(m)), (None, ()))
    return 0 if operand is None else index[innermost(operand)]
