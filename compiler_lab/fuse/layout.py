"""The order in memory of each buffer. Inside a graph it is free, and at its edges it is eager's."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from compiler_lab.fuse.inline import Read
from compiler_lab.fuse.steps import View
from compiler_lab.ir.loops import Buffer, average_step, stride_along
from compiler_lab.ir.sizes import Atom, Expr, Size, hint, substitute, symbols_of
from compiler_lab.ir.strides import Strides, channels_last, row_major, same_layout
from compiler_lab.prims import structure as s
from compiler_lab.prims.calls import MATRIX_PRODUCTS

_FEWEST_FOR_WEIGHTS = 1 << 18  # Points, to repay the kernel that copies them.
_FEWEST_TO_TRANSPOSE = 1 << 13  # Elements. Fewer stay in the nearest cache, in any order.


@dataclass(frozen=True)
class Want:
    """What the reader of a tensor asks of its layout: these strides, a matrix's, or none in particular."""

    strides: Strides | None = None
    matrix: bool = False

    def accepts(self, view: View) -> bool:
        if self.strides is not None:
            return same_layout(view.shape, view.strides, self.strides)
        if self.matrix and len(view.shape) >= 2:
            (rows, columns), (down, across) = map(hint, view.shape[-2:]), map(hint, view.strides[-2:])
            by_rows = (across == 1 or columns == 1) and (down >= columns or rows == 1)
            return by_rows or ((down == 1 or rows == 1) and (across >= rows or columns == 1))
        return True


def following_reads(shape: Sequence[Size], at: Sequence[Size], reads: Sequence[Read], want: Want) -> Strides:
    """Lay a result out as its largest operand is, so that both are walked in order."""
    if want.strides is not None:
        return want.strides
    axes = {dim: i.atom for dim, i in enumerate(at) if isinstance(i, Expr) and i.atom}
    for read in sorted(reads, key=lambda read: (-read.buffer.type.bytes, read.buffer.role == "input")):
        steps = {dim: _usual_step(read.address, axis) for dim, axis in axes.items()}
        if read.leaps is not None and 1 in steps.values() and len(read.buffer.strides) == len(shape):
            steps = {dim: step or hint(read.buffer.strides[dim]) for dim, step in steps.items()}
        if all(steps.values()):
            movable = [dim for dim in axes if not want.matrix or dim >= len(shape) - 2]
            ranked = iter(sorted(movable, key=lambda dim: -steps[dim]))
            return row_major(shape, [next(ranked) if dim in movable else dim for dim in range(len(shape))])
    return row_major(shape)


def _usual_step(address: Size, along: Atom) -> float:
    """An axis that joins several, as attention's heads are joined, mostly takes the step of the innermost."""
    average = average_step(address, along)
    if stride_along(address, along) is not None:
        return average
    first, second = (hint(substitute(address, {along: n})) for n in (0, 1))
    return min(average, abs(second - first) or average)


def misfits(reads: Sequence[Read], axes: Sequence[Atom], points: int) -> dict[Buffer, Strides]:
    """The large operands of a nest that lie across the others, each with the strides that would suit those."""
    ways = {read: way_of(read.address, axes) for read in walking(reads, axes, points)}
    votes = Counter[Atom | None]()
    for buffer, way in {read.buffer: way for read, way in ways.items() if way}.items():
        votes[way] += hint(buffer.type.numel) + (buffer.role != "input")
    if len(votes) < 2:
        return {}
    ((best, _),) = votes.most_common(1)
    return _running_along(best, [read for read, way in ways.items() if way not in (None, best)])


def scattered_weights(reads: Sequence[Read], axes: Sequence[Atom], points: int) -> dict[Buffer, Strides]:
    """Likewise the small operands that a large nest reads several times over, with gaps, as a stencil's weights."""
    large = walking(reads, axes, points) if points >= _FEWEST_FOR_WEIGHTS else []
    if not large or not (way := way_of(large[0].address, axes)):
        return {}
    small = (x for x in reads if not is_large(x.buffer, points) and stride_along(x.address, way) not in (None, 0, 1))
    counts = Counter(x.buffer for x in set(small))
    return _running_along(way, [x for x in reads if counts[x.buffer] > 2])


def _running_along(way: Any, reads: Sequence[Read]) -> dict[Buffer, Strides]:
    found = {}
    for read in reads:
        type_, step = read.buffer.type, stride_along(read.address, way)
        if dims := [dim for dim, stride in enumerate(read.buffer.strides) if stride == step and type_.shape[dim] != 1]:
            order = sorted(range(len(type_.shape)), key=lambda dim: (dim == dims[0], -hint(read.buffer.strides[dim])))
            found[read.buffer] = row_major(type_.shape, order)
    return found


def walking(reads: Sequence[Read], axes: Sequence[Atom], points: int) -> list[Read]:
    """Those of large buffers, but for gathers that leap about along their way."""
    return [x for x in reads if is_large(x.buffer, points) and way_of(x.address, axes) not in (x.leaps or ())]


def cross(addresses: Collection[Size], axes: Sequence[Atom]) -> bool:
    """Whether two of them each jump along the axis that the other walks."""
    ways = {(way_of(address, axes), symbols_of(address)) for address in addresses}
    return any(a != b and a in of_b and b in of_a for a, of_a in ways for b, of_b in ways)


def is_large(buffer: Buffer, points: int) -> bool:
    """Whether the order in which a nest of so many points reads it matters."""
    return hint(buffer.type.numel) >= max(points // 16, _FEWEST_TO_TRANSPOSE)


def way_of(address: Size, axes: Sequence[Atom]) -> Atom | None:
    """The axis along which an address walks memory."""
    return next((x for x in axes if stride_along(address, x) in (1, -1)), None)


def before_a_reshape(reshape: Any, want: Want) -> Strides:
    """Strides that make it a view. Matrices that are only put in a batch may stay transposed."""
    x = reshape.args[0]
    order = list(range(x.ndim))
    is_transposed = x.op is s.permute and x.args[1][-2] == x.ndim - 1 and reshape.shape[-2:] == x.shape[-2:]
    return row_major(x.shape, [*order[:-2], *order[:-3:-1]] if want.matrix and is_transposed else order)


def wants_of(call: Any, is_channels_last: bool) -> list[Want]:
    """One for each tensor operand of a call."""
    if is_channels_last:
        return [Want(channels_last(x.shape) if x.ndim > 1 else row_major(x.shape)) for x in call.inputs]
    if call.op.target in MATRIX_PRODUCTS:
        # On the CPU a product with a few columns is several times as quick if each of them lies along memory.
        last, strides = call.inputs[-1], call.op.operand_strides[-1]
        is_thin = last.type.device.type == "cpu" and last.ndim == 2 and 1 < hint(last.shape[1]) < 16
        by_columns = is_thin and strides == (1, last.shape[0])
        return [*[Want()] * (len(call.inputs) - 2), Want(matrix=True), Want(strides if by_columns else None, True)]
    return [Want(strides) for strides in call.op.operand_strides]
