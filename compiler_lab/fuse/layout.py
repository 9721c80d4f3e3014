"""The order in memory of each buffer. Inside a graph it is free, and at its edges it is eager's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from compiler_lab.fuse.inline import Read
from compiler_lab.fuse.steps import View
from compiler_lab.ir.loops import average_step
from compiler_lab.ir.sizes import Expr, Size, hint
from compiler_lab.ir.strides import Strides, channels_last, row_major, same_layout
from compiler_lab.prims.calls import MATRIX_PRODUCTS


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
        steps = {dim: average_step(read.address, axis) for dim, axis in axes.items()}
        if all(steps.values()):
            movable = [dim for dim in axes if not want.matrix or dim >= len(shape) - 2]
            ranked = iter(sorted(movable, key=lambda dim: -steps[dim]))
            return row_major(shape, [next(ranked) if dim in movable else dim for dim in range(len(shape))])
    return row_major(shape)


def wants_of(call: Any, is_channels_last: bool) -> list[Want]:
    """One for each tensor operand of a call."""
    if is_channels_last:
        return [Want(channels_last(x.shape) if x.ndim == 4 else row_major(x.shape)) for x in call.inputs]
    if call.op.target in MATRIX_PRODUCTS:
        # On the CPU a product with a few columns is several times as quick if each of them lies along memory.
        last, strides = call.inputs[-1], call.op.operand_strides[-1]
        is_thin = last.type.device.type == "cpu" and last.ndim == 2 and 1 < hint(last.shape[1]) < 16
        by_columns = is_thin and strides == (1, last.shape[0])
        return [*[Want()] * (len(call.inputs) - 2), Want(matrix=True), Want(strides if by_columns else None, True)]
    return [Want(strides) for strides in call.op.operand_strides]
