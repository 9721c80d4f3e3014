"""A `cumprod` whose gradient takes a few scans. Traced, that of older versions of PyTorch takes one for each element.

Up to the first zero, a factor's gradient is the sum of the later results' terms, divided by the factor. The zero's own
is that sum with a 1 in its place, and what follows it has none.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

RULE = "cumprod-gradient"
REASON = "Its gradient is written out as a few scans, whatever its length."


def applies(node: fx.Node) -> bool:
    return node.target in (torch.cumprod, "cumprod") and node.meta["example_value"].requires_grad


def cumprod(input: Tensor, dim: Any = None, **others: Any) -> Tensor | None:
    if others or not isinstance(dim, int) or not input.ndim or not input.dtype.is_floating_point:
        return None
    if torch.is_autocast_enabled(input.device.type):  # It would widen the operand.
        input = input.to(input.cumprod(dim).dtype)
    return _RunningProduct.apply(input, dim)  # type: ignore[no-any-return]


class _RunningProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, dim: int) -> Tensor:
        context.dim = dim
        context.save_for_backward(x, result := x.cumprod(dim))
        return result

    @staticmethod
    def backward(context: Any, given: Tensor) -> Any:
        dim, wide = context.dim, torch.promote_types(given.dtype, torch.float32)
        gradient, x, result = (each.to(wide) for each in (given, *context.saved_tensors))
        zeros = (x == 0).cumsum(dim, dtype=torch.int32)
        is_first = (x == 0) & (zeros == 1)
        early = torch.where(zeros == 0, gradient * result, 0).flip(dim).cumsum(dim).flip(dim) / x
        of_zero = torch.where(zeros == 1, gradient * torch.where(is_first, 1, x).cumprod(dim), 0).sum(dim, True)
        return torch.where(zeros == 0, early, torch.where(is_first, of_zero, 0)).to(given.dtype), None
