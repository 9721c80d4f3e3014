"""`scaled_dot_product_attention`, written out so that generated kernels can skip what its mask hides.

The library's kernels read every element of a mask, and compute every block. Here the scores are a float32 product of
16-bit operands, which no kernel stores, and the backward makes the weights again from each row's statistics.
It is also written out where the library has only slow kernels: for float32, for a mask that is learned, is transposed
or has odd rows, for many short sequences, which fill little of the library's tiles, and for very little work.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from compiler_lab.ir.sizes import hint
from compiler_lab.ir.symbolic import size_of
from compiler_lab.ir.target import Target, multiplies_in_tf32

RULE, IN_FLOAT32 = "masked-attention", "float32-attention"
REASONS = {
    RULE: "It is written out as two products and a softmax, which suits its mask, or its small sizes.",
    IN_FLOAT32: "It is written out as two products and a softmax, since generated kernels are faster in float32.",
}

_LEAST_LENGTH = 1024  # A shorter mask has too few blocks to skip.
_LEAST_LEARNED = _SHORT = 64
_WIDEST = 128
_SLIGHT = 1 << 29  # Multiplications in one of its products.


def rule_for(result: Tensor, is_masked: bool) -> str | None:
    """The one that may write out a call with this result."""
    if not Target.of(result.device).our_products or result.ndim != 4:
        return None
    if result.dtype == torch.float32:  # The library's attention never uses TF32, and its products would.
        return IN_FLOAT32 if Target.of(result.device).gains_by_thirds and not multiplies_in_tf32() else None
    return RULE if is_masked or is_small(result, result) else None


def attend(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, **settings: Any) -> Tensor | None:
    """None where the library is the better choice."""
    operands, device = (query, key, value), query.device
    if any(x.ndim != 4 for x in operands) or settings.get("dropout_p") or key.shape[:2] != value.shape[:2]:
        return None
    if not _is_left_to_us():
        return None
    if torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)
        query, key, value = (x if x.dtype == torch.float64 else x.to(dtype) for x in operands)
        if attn_mask is not None and attn_mask.dtype not in (torch.bool, torch.float64):
            attn_mask = attn_mask.to(dtype)
    widths = [size_of(x.shape[3]) for x in operands]
    if not all(isinstance(width, int) and 0 < width <= _WIDEST and width % 8 == 0 for width in widths):
        return None
    if not _gains(query, key, attn_mask) or (attn_mask is not None and settings.get("is_causal")):
        return None
    if settings.get("is_causal"):
        attn_mask = torch.arange(query.shape[2], device=device)[:, None] >= torch.arange(key.shape[2], device=device)
    if settings.get("enable_gqa"):
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    if query.shape[:2] != key.shape[:2]:
        return None
    scale = query.shape[-1] ** -0.5 if settings.get("scale") is None else settings["scale"]
    with torch.autocast(device.type, enabled=False):
        return _Attention.apply(query, key, value, attn_mask, scale)  # type: ignore[no-any-return]


def _is_left_to_us() -> bool:
    """Ours is the written form, rounded as a fused kernel rounds it. So `sdpa_kernel` must allow both kinds."""
    cuda = torch.backends.cuda
    fused = (cuda.flash_sdp_enabled, cuda.mem_efficient_sdp_enabled, cuda.cudnn_sdp_enabled)
    return bool(cuda.math_sdp_enabled()) and any(is_on() for is_on in fused)


def _gains(query: Tensor, key: Tensor, mask: Any) -> bool:
    (batch, heads, queries, width), keys = (hint(size_of(x)) for x in query.shape), hint(size_of(key.shape[2]))
    is_short, shorter = _has_short_sequences(query, key), min(queries, keys)
    fills_the_card = batch * heads * -(-queries // _SHORT) >= Target.of(query.device).processors
    is_learned = mask is not None and mask.requires_grad and torch.is_grad_enabled()
    is_narrow = width <= _WIDEST // 2  # With wider heads, float32 only draws level.
    if query.dtype == torch.float32 and is_narrow and (is_short or (fills_the_card and shorter >= _SHORT)):
        return True
    if _is_slight(query, key) and not is_learned:
        return True
    if query.dtype == torch.float64 or mask is None or mask.ndim < 2 or mask.shape[-2] == 1:
        return is_short and query.dtype.itemsize == 2
    is_awkward = mask.dtype != torch.bool and (size_of(mask.stride(-1)) != 1 or (keys % 8 and fills_the_card))
    if is_awkward or is_learned:
        return is_short or shorter >= _LEAST_LEARNED
    return is_short or (mask.dtype == torch.bool and shorter >= _LEAST_LENGTH)


def is_small(query: Tensor, key: Tensor) -> bool:
    return _has_short_sequences(query, key) or _is_slight(query, key)


def _has_short_sequences(query: Tensor, key: Tensor) -> bool:
    batch, heads, queries, width = (hint(size_of(x)) for x in query.shape)
    is_short = width <= min(queries, keys := hint(size_of(key.shape[2]))) and keys <= _SHORT
    return is_short and batch * heads >= 4 * Target.of(query.device).processors


def _is_slight(query: Tensor, key: Tensor) -> bool:
    """In inference, work that takes the library longer to start than to do. Few queries have a rule of their own."""
    given = [*map(size_of, (*query.shape, key.shape[2]))]
    *_, queries, width, keys = sizes = [*map(hint, given)]
    trains = torch.is_grad_enabled() and (query.requires_grad or key.requires_grad)
    if trains or query.dtype.itemsize != 2 or not all(isinstance(n, int) for n in given):
        return False
    return bool(min(queries, keys) >= max(width, _SHORT // 2) and keys <= _LEAST_LENGTH and math.prod(sizes) <= _SLIGHT)


def _times(a: Tensor, b: Tensor) -> Tensor:
    """Before PyTorch 2.14, `a @ b` would fix the sizes that vary."""
    return torch.bmm(a.flatten(0, 1), b.flatten(0, 1)).view(*a.shape[:3], b.shape[3])


def _scores(q: Tensor, k: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    scores = _times(q.float(), k.float().mT) * scale
    if mask is None:
        return scores
    return torch.where(mask, scores, -math.inf) if mask.dtype == torch.bool else scores + mask


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
        scores = _scores(q, k, mask, scale)
        top = scores.amax(-1, keepdim=True)
        shift = torch.where(top == -math.inf, 0, top)
        weights = (scores - shift).exp()
        total = weights.sum(-1, keepdim=True)
        share = torch.where(total == 0, 0, 1 / total)  # A row that sees nothing gives zeros.
        out = _times((weights * share).to(v.dtype), v)
        context.save_for_backward(q, k, v, mask, out, shift, share)
        context.scale = scale
        return out

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        q, k, v, mask, out, shift, share = context.saved_tensors
        weights = (_scores(q, k, mask, context.scale) - shift).exp() * share
        mean = (gradient.float() * out.float()).sum(-1, keepdim=True)
        into_sum = weights * (_times(gradient.float(), v.float().mT) - mean)
        into_values = _times(weights.to(v.dtype).mT, gradient)
        if not context.needs_input_grad[3]:
            into_scores = (into_sum * context.scale).to(q.dtype)
            return _times(into_scores, k), _times(into_scores.mT, q), into_values, None, None
        stored = into_sum.to(q.dtype)
        into_q, into_k = (x * context.scale for x in (_times(stored, k), _times(stored.mT, q)))
        return into_q, into_k, into_values, stored.sum_to_size(mask.shape).to(mask.dtype), None
