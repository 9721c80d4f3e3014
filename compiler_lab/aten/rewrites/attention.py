"""Attention masks that depend only on sizes, worked out at compile time.

Libraries build a mask from `arange` even where it hides nothing, or only the future. Without the mask,
PyTorch chooses a faster kernel, forward and backward.
"""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn.attention import SDPBackend

from compiler_lab import internals
from compiler_lab.aten.tape import Tape
from compiler_lab.aten.tracer import Tracer
from compiler_lab.internals import disable_current_modes
from compiler_lab.ir.evaluate import known_value
from compiler_lab.ir.graph import Node
from compiler_lab.ir.sizes import hint

RULE = "known-mask"
REASONS = {
    "open": "Its mask hides nothing, so it is dropped.",
    "causal": "Its mask is causal, so a flag takes its place.",
}

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_MOST_ELEMENTS = 1 << 27


def by_name(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `scaled_dot_product_attention`. Those after these six can only be given by name."""
    return dict(zip(_PARAMETERS, args, strict=False)) | kwargs


def chosen_kernel(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, **settings: Any) -> SDPBackend:
    """PyTorch's choice, by the card, cuDNN's version and the user's order. It reads no values, so proxies will do."""
    device, operands = query.device.type, [query, key, value, attn_mask]
    if torch.is_autocast_enabled(device):
        dtype, eligible = torch.get_autocast_dtype(device), (torch.float32, torch.float16, torch.bfloat16)
        operands = [x.to(dtype) if x is not None and x.dtype in eligible else x for x in operands]
    choose = internals.aten._fused_sdp_choice.default
    return SDPBackend(choose._op_dk(getattr(internals.DispatchKey, device.upper()), *operands, **settings))


def draws_alike(before: dict[str, Any], after: dict[str, Any], tape: Tape) -> bool:
    """Whether two calls drop the same weights. Each kernel draws in an order of its own.

    A library that asks `is_compiling()` builds a mask, or repeats heads, where its eager code does not. So there it is
    the simpler call that draws as eager does.
    """
    if tape.module.meta.get("asked_if_compiling"):
        return True
    if not before.get("dropout_p") or before["query"].is_cpu:  # There only one kernel has dropout.
        return True
    return before["query"].is_cuda and chosen_kernel(**before) == chosen_kernel(**after)


def without_mask(named: dict[str, Any], kind: str, tape: Tape) -> dict[str, Any] | None:
    """The arguments of `scaled_dot_product_attention` without a mask of this kind, if that is the same."""
    if kind == "causal" and named["attn_mask"].shape[-2:] != (named["query"].shape[-2], named["key"].shape[-2]):
        return None
    if named["query"].is_cpu and not tape.module.meta.get("asked_if_compiling"):
        return None  # Under a mask, that kernel spreads a NaN to queries that it does not reach without one.
    simpler = named | {"attn_mask": None, "is_causal": kind == "causal"}
    return simpler if draws_alike(named, simpler, tape) else None


class KnownMasks:
    def __init__(self, tape: Tape) -> None:
        self.tape, self.tracer = tape, tape.tracer
        self._kind = cache(self._classify)  # Layers share their mask.

    def kind(self, call: fx.Node) -> str | None:
        """One of `REASONS`, if the mask of this call of attention is known and of that kind."""
        named, given = by_name(*self.tape.arguments(call)), by_name(call.args, call.kwargs).get("attn_mask")
        mask = named.get("attn_mask")
        if not isinstance(mask, Tensor) or mask.ndim < 2 or named.get("is_causal"):
            return None
        return None if self.tape.was_written([given], since=call) else self._kind(self.tracer.value_of(mask))

    def _classify(self, mask: Node) -> str | None:
        if (values := _values_of(self.tracer, mask)) is None:
            return None
        seen, hidden = (values, ~values) if values.dtype == torch.bool else (values == 0, values == -math.inf)
        past = torch.ones(values.shape[-2:], dtype=torch.bool, device=values.device).tril()
        return "open" if seen.all() else "causal" if torch.where(past, seen, hidden).all() else None


def row_maxima(mask: Any) -> list[float] | None:
    """The distinct ones, if the mask that is being traced is the same in every call."""
    tracer = mask.mode
    node = tracer.value_of(mask)
    with disable_current_modes():
        values = _values_of(tracer, node)
        return None if values is None else values.amax(-1).unique().tolist()


def _values_of(tracer: Tracer, mask: Node) -> Tensor | None:
    return None if hint(mask.type.numel) > _MOST_ELEMENTS else known_value(tracer.graph, mask)
