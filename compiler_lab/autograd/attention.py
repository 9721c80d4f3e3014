"""Attention masks that depend only on sizes, worked out at compile time.

Libraries build a mask from `arange` even where it hides nothing, or only the future. Without the mask,
PyTorch chooses a faster kernel, forward and backward.
"""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor

from compiler_lab.autograd.tracer import Tracer
from compiler_lab.ir.boundary import INPUT
from compiler_lab.ir.evaluate import evaluate
from compiler_lab.ir.graph import Graph, Node, Op, ancestry, map_arguments
from compiler_lab.ir.sizes import Expr

RULE = "known-mask"

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_MOST_ELEMENTS = 1 << 27


def by_name(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `scaled_dot_product_attention`. Those after these six can only be given by name."""
    return dict(zip(_PARAMETERS, args, strict=False)) | kwargs


class MaskSimplifier:
    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self._kind = cache(self._classify)

    def simplified(self, named: dict[str, Any]) -> tuple[dict[str, Any], str] | None:
        """The arguments of `scaled_dot_product_attention` without their mask, and why that is the same."""
        mask = named.get("attn_mask")
        if not isinstance(mask, Tensor) or mask.ndim < 2 or named.get("is_causal"):
            return None
        kind = self._kind(self.tracer.value_of(mask))
        if kind == "open":
            return named | {"attn_mask": None}, "Its mask hides nothing, so it is dropped."
        if kind == "causal" and mask.shape[-2:] == (named["query"].shape[-2], named["key"].shape[-2]):
            return named | {"attn_mask": None, "is_causal": True}, "Its mask is causal, so a flag takes its place."
        return None

    def _classify(self, mask: Node) -> str | None:
        needed = ancestry(self.tracer.graph.nodes, [mask])
        if not all(map(_is_known, needed)) or mask.type.numel > _MOST_ELEMENTS:
            return None
        nodes = [node for node in self.tracer.graph.nodes if node in needed]
        (values,) = evaluate(Graph("aten", self.tracer.env, nodes, [], [mask]))
        seen, hidden = (values, ~values) if values.dtype == torch.bool else (values == 0, values == -math.inf)
        past = torch.ones(values.shape[-2:], dtype=torch.bool, device=values.device).tril()
        return "open" if seen.all() else "causal" if torch.where(past, seen, hidden).all() else None


def _is_known(node: Node) -> bool:
    """Whether, given known operands, it is the same in every call."""
    found: list[Any] = []
    map_arguments(found.append, (node.args, node.kwargs, getattr(node.type, "shape", ())))
    if node.op is INPUT or any(isinstance(value, Expr) for value in found):
        return False
    if isinstance(node.op, Op):
        return node.op.pure
    is_random = torch.Tag.nondeterministic_seeded in node.op.tags
    return node.op.namespace == "aten" and not is_random and "empty" not in node.op.__name__
