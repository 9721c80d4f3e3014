"""Attention on the CPU as one operator, with the values and gradients of the program that writes it out.

PyTorch's flash kernel keeps one number of each row of scores, their log-sum-exp, and its backward makes the weights
again as `exp(score - log_sum)`. In a row that is masked by -1e9 or `finfo.min`, rounding loses the logarithm beside
the mask, and each weight comes back as 1. So the kernel does the ordinary rows, and the others are written out.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from compiler_lab import internals

ORDINARY = 64.0  # Up to here, the rounding of a log-sum-exp changes a weight by less than that of a score does.

_FLASH = internals.aten._scaled_dot_product_flash_attention_for_cpu.default
_FLASH_BACKWARD = internals.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def _rows_with(marked: Tensor) -> Tensor:
    """The queries that are marked in any sample or head."""
    return marked.flatten(0, 1).any(0).nonzero()[:, 0]


def _weights(q: Tensor, k: Tensor, bias: Tensor | None, scale: float, rows: Tensor) -> Tensor:
    scores = (q[:, :, rows] @ k.mT).mul_(scale)
    if bias is not None:
        scores += bias if bias.shape[2] == 1 else bias[:, :, rows]
    return scores.softmax(-1)


def _forward(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
    out, log_sums = _FLASH(q, k, v, attn_mask=bias, scale=scale)
    rows = _rows_with(~(log_sums + out.sum(-1)).isfinite())  # Its sum of values may overflow before it divides.
    if len(rows):
        with internals.DisableAutocast():
            out[:, :, rows] = _weights(q, k, bias, scale, rows) @ v
        log_sums[:, :, rows] = math.inf
    return out, log_sums


def _backward(
    gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, out: Tensor, log_sums: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    rows = _rows_with(log_sums.abs() > ORDINARY)
    log_sums = log_sums.index_fill(2, rows, math.inf)  # The kernel then gives those rows no weight.
    into_q, into_k, into_v = _FLASH_BACKWARD(gradient, q, k, v, out, log_sums, 0.0, False, attn_mask=bias, scale=scale)
    if len(rows):
        with internals.DisableAutocast():
            weights, gradient = _weights(q, k, bias, scale, rows), gradient[:, :, rows]
            into_scores = internals.softmax_backward_data(gradient @ v.mT, weights, -1, weights.dtype).mul_(scale)
            into_q[:, :, rows] = into_scores @ k
            into_k += into_scores.mT @ q[:, :, rows]
            into_v += weights.mT @ gradient
    return into_q, into_k, into_v


def _describe_forward(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float) -> Any:
    return _FLASH(q, k, v, attn_mask=bias, scale=scale)


def _describe_backward(gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, *others: Any) -> Any:
    return tuple(x.new_empty(x.transpose(1, 2).shape).transpose(1, 2) for x in (q, k, v))


_OPERANDS = "Tensor q, Tensor k, Tensor v, Tensor? bias, float scale"
_library = torch.library.Library("compiler_lab", "FRAGMENT")
_library.define(f"attention({_OPERANDS}) -> (Tensor, Tensor)")
_library.define(f"attention_backward(Tensor grad, {_OPERANDS}, Tensor out, Tensor sums) -> (Tensor, Tensor, Tensor)")
_library.impl("attention", _forward, "CPU")
_library.impl("attention", _describe_forward, "Meta")
_library.impl("attention_backward", _backward, "CPU")
_library.impl("attention_backward", _describe_backward, "Meta")


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float) -> Tensor:
        out, log_sums = torch.ops.compiler_lab.attention(q, k, v, bias, scale)
        ctx.save_for_backward(q, k, v, bias, out, log_sums)
        ctx.scale = scale
        return out  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        *operands, out, log_sums = ctx.saved_tensors
        return *torch.ops.compiler_lab.attention_backward(gradient, *operands, ctx.scale, out, log_sums), None, None


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float) -> Tensor | None:
    """None where the products are faster, or the user has switched flash attention off."""
    if q.dtype not in (torch.float32, torch.float64) or not torch.backends.cuda.flash_sdp_enabled():  # For CPUs too.
        return None
    # A row whose scores are all -inf is NaN when written out, and zero from the kernel.
    is_lost = q.detach().abs().amax(-1, keepdim=True) == math.inf
    if bias is not None:
        is_lost = is_lost | (bias.amax(-1, keepdim=True) == -math.inf)
    return _Attention.apply(q, k, v, bias, scale) * torch.where(is_lost, math.nan, 1.0)  # type: ignore[no-any-return]
