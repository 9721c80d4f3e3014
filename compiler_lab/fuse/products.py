"""Rewrites of matrix products."""

from __future__ import annotations

import torch

from compiler_lab.ir.graph import TensorType
from compiler_lab.ir.loops import row_major
from compiler_lab.ir.sizes import hint
from compiler_lab.ir.target import Target
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Value, current
from compiler_lab.prims.calls import Extern
from compiler_lab.prims.lowerings.helpers import padded

_ALIGNMENT = 8  # 16-bit elements. Tensor cores' fast kernels need rows that start on 16 bytes.
_LEAST_SIDE = 384  # Below this, copying the operands costs more than the faster kernel saves.


def pad(op: Extern, target: Target, *operands: Value) -> Value | None:
    """`mm` or `addmm` on operands padded with zeros, where a dimension that runs along memory is misaligned."""
    *added, a, b = operands
    (rows, inner), columns = a.shape, b.shape[1]
    if target.language != "triton" or a.dtype not in (torch.float16, torch.bfloat16):
        return None
    if min(map(hint, (rows, inner, columns))) < _LEAST_SIDE or any(x.shape != (columns,) for x in added):
        return None
    a_by_rows, b_by_rows = (strides[1] == 1 for strides in op.operand_strides[-2:])
    runs_along_memory = (not a_by_rows, a_by_rows or not b_by_rows, True)
    down, deep, across = (
        -size % _ALIGNMENT if matters and isinstance(size, int) else 0
        for size, matters in zip((rows, inner, columns), runs_along_memory, strict=True)
    )
    if not (down or deep or across):
        return None
    shape = (rows + down, columns + across)
    arguments = (*(_grown(x, across) for x in added), _grown(a, down, deep), _grown(b, deep, across))
    product = current().emit(op, arguments, {}, TensorType(shape, a.dtype, a.device, row_major(shape)))
    return s.slice_of(s.slice_of(product, 0, 0, rows), 1, 0, columns)


def _grown(x: Value, *amounts: int) -> Value:
    if x.op is s.permute:  # So that a matrix and its transpose share one padded copy.
        return s.permute_to(_grown(x.args[0], *amounts[::-1]), (1, 0))
    for dim, amount in enumerate(amounts):
        x = padded(x, dim, 0, amount, 0)
    return x
