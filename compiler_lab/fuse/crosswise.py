"""Sums down columns, done by a kernel that reduces along rows, so that a norm's backward reads its operands once.

    for chunk:  for row in chunk:  dx[row] = f(sum(g[row] * w));  partial[chunk] += g[row]

The sum is first cut into chunks of a few rows. A small kernel adds up the chunks afterwards.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import torch

from compiler_lab.fuse import reductions
from compiler_lab.fuse.inline import MOST_UNROLLED, Member, is_unrolled
from compiler_lab.fuse.steps import Group
from compiler_lab.ir.graph import Graph
from compiler_lab.ir.loops import extent, volume
from compiler_lab.ir.sizes import Atom, Size, hint, symbols_of
from compiler_lab.ir.target import Target
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Prim, Value
from compiler_lab.prims.lowerings.helpers import count, innermost

RULE = "rows-and-columns"
CHUNKED = "Rows of this shape are reduced too, so it is summed in chunks that a kernel over rows can take in passing."

_WIDEST = 4096  # On a GPU, each sum stays in registers beside the row.
_FEWEST_ROWS, _MOST_ROWS = 16, 128  # In a chunk. With fewer, the partial sums cost what one pass saves.


def reduced_rows(graph: Graph) -> set[tuple[Size, Size]]:
    """For each reduction along memory, the elements of its operand and of one row."""
    found = [(node.args[0], node.args[-1]) for node in graph.nodes if node.op in (s.reduce, s.deviation)]
    return {(x.type.numel, count(x, dims)) for x, dims in found if innermost(x) in dims}


def in_chunks(
    rows: Collection[tuple[Size, Size]], op: Prim, target: Target, x: Value, kind: str, dims: Sequence[int]
) -> Value | None:
    """The rows of a chunk need not be neighbours, so any one dimension that divides evenly will do."""
    across = innermost(x)
    if kind != "sum" or across in dims or (x.type.numel, x.shape[across]) not in rows or not _fits(x.shape[across]):
        return None
    if not reductions.is_split(target, x, dims):
        return None
    height = hint(x.type.numel) // hint(x.shape[across])
    share = height // target.processors  # Four chunks for each processor are best.
    most = min(height // _fewest_chunks(target), _MOST_ROWS)
    for piece in sorted(range(_FEWEST_ROWS, most + 1), key=lambda piece: abs(piece - share / 4)):
        for dim in reversed(dims):
            if isinstance(size := x.shape[dim], int) and size % piece == 0:
                pieces = s.reshape_to(x, (*x.shape[:dim], size // piece, piece, *x.shape[dim + 1 :]))
                return s.reduce(s.reduce(pieces, "sum", (dim + 1,)), "sum", dims)
    return None


def turned(columns: Group, rows: Group, target: Target) -> Group | None:
    """`columns` as loops over rows like those of `rows`, if it sums chunks that can be taken in passing."""
    width, height = volume(rows.reduced), volume(columns.reduced)
    across = [x for x in columns.outer if extent(x) == width and _along_memory(columns) == x.expr]
    if not (_fits(width) and len(across) == 1 and isinstance(height, int) and _FEWEST_ROWS <= height <= _MOST_ROWS):
        return None
    if hint(volume(columns.outer)) < hint(width) * _fewest_chunks(target) or chunk_axes(columns):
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


def _fewest_chunks(target: Target) -> int:
    return target.processors - target.processors // 4


def is_column_sum(group: Group) -> bool:
    along = symbols_of(_along_memory(group))
    return bool(along) and along.isdisjoint(group.reduced)


def _fits(width: Size) -> bool:
    return isinstance(width, int) and MOST_UNROLLED < width <= _WIDEST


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
