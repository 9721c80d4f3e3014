"""Attention at lengths that vary, kept away from cuDNN, which takes tens of milliseconds to plan for each new one."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from compiler_lab.aten.rewrites.attention import by_name, chosen_kernel
from compiler_lab.ir.sizes import hint
from compiler_lab.ir.strides import ALIGNMENT
from compiler_lab.ir.symbolic import size_of

RULE = "varying-attention"
REASON = "Its length varies, and cuDNN would make a plan for each, so another of the library's kernels computes it."

_MASK_ALIGNMENT = 16  # Of a mask's rows. The library pads any others, and asking whether it must would be a guard.


def applies(call: fx.Node) -> bool:
    """Not to a single query, which generated kernels take."""
    named = by_name(call.args, call.kwargs)
    query, key = (named[name].meta["example_value"] for name in ("query", "key"))
    if not query.is_cuda or query.ndim != 4 or named.get("dropout_p") or call.meta["example_value"].requires_grad:
        return False
    return size_of(query.shape[2]) != 1 and not all(isinstance(size_of(x.shape[2]), int) for x in (query, key))


def attend(named: dict[str, Any]) -> Tensor | None:
    """None unless PyTorch would choose cuDNN, and another kernel that is switched on can do the work."""
    if chosen_kernel(**named) != SDPBackend.CUDNN_ATTENTION:
        return None
    cuda = torch.backends.cuda
    others = [SDPBackend.FLASH_ATTENTION] * cuda.flash_sdp_enabled()
    others += [SDPBackend.EFFICIENT_ATTENTION] * cuda.mem_efficient_sdp_enabled()
    with sdpa_kernel([*others, SDPBackend.MATH]):
        if chosen_kernel(**named) not in others:
            return None
        if (mask := named.get("attn_mask")) is not None:
            named = named | {"attn_mask": _added_and_aligned(mask, named["query"].dtype, named["key"].shape[2])}
        odd = (x for x in ("query", "key", "value") if _has_odd_strides(named[x]))
        copies = {x: named[x].new_empty(named[x].shape).copy_(named[x]) for x in odd}  # Only cuDNN takes such strides.
        return F.scaled_dot_product_attention(**named | copies)


def _has_odd_strides(x: Tensor) -> bool:
    return any(hint(size_of(n)) % ALIGNMENT for n in x.stride()[:-1])


def _added_and_aligned(mask: Tensor, dtype: torch.dtype, keys: int) -> Tensor:
    if mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -torch.inf).to(dtype)
    rows = mask.new_zeros(*mask.shape[:-1], (keys + _MASK_ALIGNMENT - 1) // _MASK_ALIGNMENT * _MASK_ALIGNMENT)
    return rows[..., :keys].copy_(mask)
