"""Whether eager's own float32 convolution rounds its operands to TF32.

The flag only allows that. For few channels cuDNN often picks a kernel in full float32, which is a thousand times as
accurate, and would pick another for another layout. Nothing says which it picks, so the call is tried.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from compiler_lab import internals
from compiler_lab.ir.boundary import memory_of
from compiler_lab.ir.graph import Node, map_arguments
from compiler_lab.ir.sizes import Expr, hint
from compiler_lab.ir.strides import reach
from compiler_lab.prims.calls import Extern
from compiler_lab.proxy.tensor import tensors_in

_UNSEEN = 2.0**-12  # TF32 loses this when it is added to 1.


def is_exact_in_eager(op: Extern, arguments: Sequence[Any]) -> bool:
    """False for 16 bits, with TF32 off, and on a GPU that is not here: another layout then costs no accuracy."""
    first = arguments[0].type
    if first.dtype != torch.float32 or first.device.type != "cuda" or not torch.cuda.is_initialized():
        return False
    if internals.get_fp32_precision_getter("cuda", "conv") != "tf32":
        return False
    layouts = iter(op.operand_strides)

    def example(x: Any) -> Any:
        if not isinstance(x, Node):
            return hint(x) if isinstance(x, Expr) else x
        shape, strides = ([*map(hint, sizes)] for sizes in (x.type.shape, next(layouts)))
        memory = torch.full((reach(shape, strides),), float(len(shape) > 1), dtype=first.dtype, device=first.device)
        return memory.as_strided(shape, strides)

    try:
        with torch.no_grad(), internals.DisableAutocast():
            given = map_arguments(example, arguments)
            before = _totals(op.target(*given))
            memory_of(given[0]).add_(_UNSEEN)
            after = _totals(op.target(*given))
    except torch.OutOfMemoryError:
        return True
    return any(new > old * (1 + _UNSEEN / 2) for old, new in zip(before, after, strict=True))


def _totals(results: Any) -> list[float]:
    """But for a bias's gradient, which is a plain sum."""
    return [x.sum().item() for x in tensors_in([results]) if x.ndim > 1]
