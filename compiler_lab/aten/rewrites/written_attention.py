"""Attention that the program writes out, run as one call that never stores the scores.

    (q @ k.transpose(-2, -1) * scale + bias).softmax(-1) @ v   ->   scaled_dot_product_attention(q, k, v, bias)

It is found in the FX graph, before autograd sees it, so that the backward is the library's too. A mask that is
applied by `masked_fill` is left alone: that hides a NaN in a key, and an added mask does not.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from compiler_lab.aten.rewrites import cpu_attention, gpu_attention, masked_attention
from compiler_lab.ir.sizes import hint
from compiler_lab.ir.symbolic import size_of
from compiler_lab.ir.target import Target

RULE = "written-attention"
REASON = "The two products and the softmax between them are one call of attention, which never stores the scores."

_LEAST_SCORES = 1 << 16  # Below this many they stay in the cache, and nothing is gained.
_HOMES = ("torch", "torch.functional", "torch.nn.functional", "_operator")
CASTS = ("to", "type", "type_as", "float", "half", "bfloat16", "contiguous")


@dataclass
class Written:
    scores: fx.Node  # The first product.
    value: fx.Node
    bias: fx.Node | None
    scale: float

    @property
    def read_early(self) -> list[Any]:
        """What the call would read later than the program does."""
        return [*self.scores.args, self.bias]

    def steps(self, last: fx.Node) -> list[fx.Node]:
        """From the first product to the last. Each has one user."""
        steps = [self.scores]
        while steps[-1] is not last:
            steps += steps[-1].users
        return steps


def name_of(node: Any) -> str:
    """Of its method, or of its function if that is Python's or PyTorch's own."""
    if node.op == "call_function" and str(node.target.__module__) in _HOMES:
        return str(node.target.__name__)
    return str(node.target) if node.op == "call_method" else ""


def _example(node: Any) -> Any:
    return node.meta["example_value"] if isinstance(node, fx.Node) else node


def _is_product(node: Any) -> bool:
    return name_of(node) in ("matmul", "bmm") and len(node.args) == 2 and not node.kwargs


def _argument(node: fx.Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def _changes_nothing(node: Any) -> bool:
    """But for the precision, which the call keeps at least as high as the products'."""
    if name_of(node) == "dropout" and node.target is F.dropout:
        return _argument(node, 1, "p", 0.5) == 0 or _argument(node, 2, "training", True) is False
    if name_of(node) not in CASTS:
        return False
    result, operand = _example(node), _example(node.args[0])
    return bool(result.is_floating_point() and result.device == operand.device)


def find(last: fx.Node) -> Written | None:
    """The attention that ends in this product, if nothing else uses any of its steps."""
    if not _is_product(last):
        return None
    node: Any = last.args[0]
    dtype, bias, scale, normalised = _example(last).dtype, None, 1.0, False
    while isinstance(node, fx.Node) and len(node.users) == 1 and node.args:
        arguments: Any = node.args
        name, (inner, *others) = name_of(node), arguments
        if name == "mul" and not isinstance(inner, fx.Node):
            inner, others = others[0], [inner]
        if not isinstance(result := _example(node), Tensor) or torch.promote_types(result.dtype, dtype) != result.dtype:
            return None  # The program has asked for a rounding.
        if _is_product(node) and normalised:
            is_plain = result.dtype == dtype and 0 < scale < math.inf and _keeps_the_modes(node, last)
            return Written(node, last.args[1], bias, scale) if is_plain else None  # type: ignore[arg-type]
        if name == "softmax" and not normalised and _argument(node, 1, "dim") in (-1, result.ndim - 1):
            normalised = True
        elif normalised and not node.kwargs and len(others) == 1 and not _changes_nothing(node):
            if name in ("mul", "imul") and type(others[0]) in (int, float):
                scale *= others[0]
            elif name in ("truediv", "itruediv", "div") and type(others[0]) in (int, float) and others[0]:
                scale /= others[0]
            elif node.target in (operator.add, operator.iadd, torch.add) and bias is None and scale == 1.0:
                bias = others[0]
            else:
                return None
        elif not _changes_nothing(node):
            return None
        node = inner
    return None


def _keeps_the_modes(first: fx.Node, last: fx.Node) -> bool:
    """A node that switches the grad mode or autocast has no result."""
    while first is not last and _example(first) is not None:
        first = first.next
    return first is last


def attend(written: Written, value_of: Callable[[Any], Any], result: Tensor, generates: bool) -> Tensor | None:
    """The call that takes the place of `result`, or None where no kernel that is faster takes these operands."""
    q, keys, v, bias = map(value_of, (*written.scores.args, written.value, written.bias))
    if not (q.ndim == keys.ndim == v.ndim and q.ndim in (3, 4) and q.shape[:-2] == keys.shape[:-2] == v.shape[:-2]):
        return None
    scores = (*q.shape[:-1], keys.shape[-1])
    if hint(size_of(math.prod(scores))) < _LEAST_SCORES or v.shape[-1] != q.shape[-1] or result.numel() == 0:
        return None
    if bias is not None:
        is_fit = isinstance(bias, Tensor) and bias.dtype == result.dtype and bias.device == q.device
        if not is_fit or bias.requires_grad or not 2 <= bias.ndim <= q.ndim or bias.shape[-1] != scores[-1]:
            return None
        if any(size != 1 and size != wanted for size, wanted in zip(bias.shape[::-1], scores[::-1], strict=False)):
            return None
        bias = bias[(None,) * (4 - bias.ndim)]
    operands = [x.to(result.dtype)[(None,) * (4 - x.ndim)] for x in (q, keys.transpose(-2, -1), v)]
    q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in operands)
    out = None
    if _is_on_a_gpu(q):
        is_ours = generates and Target.of(q.device).our_products and masked_attention.is_small(q, k)
        out = None if is_ours else gpu_attention.attend(q, k, v, bias, written.scale)
    elif q.device.type == "cpu":
        out = cpu_attention.attend(q, k, v, bias, written.scale)
    return None if out is None else out.reshape(result.shape).contiguous()


def _is_on_a_gpu(x: Tensor) -> bool:
    return x.device.type == "cuda"
