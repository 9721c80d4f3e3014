"""`flex_attention`, as attention that is written out. Its score and mask functions are inlined under `vmap`.

From there on it is like any other spelling. As in eager, the mask is its function: the table of blocks is not read.
"""

from __future__ import annotations

import math
import sys
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from compiler_lab.capture.interpreting.values import UNHANDLED
from compiler_lab.capture.recording.transforms import Transforms
from compiler_lab.capture.semantics.registry import always, handles

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter

_INDEXING = "torch._dynamo._trace_wrapped_higher_order_op", "TransformGetItemToIndex"
_MOST_SCORES, _PIECES = 1 << 21, 16  # On a CPU, more scores than that are made a piece at a time.

always(False, ("torch.fx.experimental.symbolic_shapes", "has_free_unbacked_symbols"))  # Those are Dynamo's.


def _is_indexing(vm: Interpreter, mode: Any) -> bool:
    """Under this mode of PyTorch's, `table[i]` is a gather even where `i` has no dimensions."""
    return (vm.type_of(mode).__module__, vm.type_of(mode).__name__) == _INDEXING


@handles(torch.overrides.TorchFunctionMode.__enter__)
def _enter(vm: Interpreter, mode: Any) -> Any:
    if not _is_indexing(vm, mode):
        return UNHANDLED
    hint = "Keep a score or mask function to operations on tensors."
    Transforms.of(vm).enter(vm.break_here("So the whole of that function runs eagerly.", hint))
    Transforms.of(vm).gathering += 1
    return mode


@handles(torch.overrides.TorchFunctionMode.__exit__)
def _exit(vm: Interpreter, mode: Any, /, *exception: Any) -> Any:
    if not _is_indexing(vm, mode) or not Transforms.of(vm).gathering:
        return UNHANDLED
    Transforms.of(vm).entered_at.pop()
    Transforms.of(vm).gathering -= 1
    return None


def _wide(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


class _Product(torch.autograd.Function):
    """`a @ b` of operands that are rounded to `dtype`. Its result and `a`'s gradient are rounded only if they are."""

    @staticmethod
    def forward(context: Any, a: Tensor, b: Tensor, is_wide: bool) -> Tensor:
        context.is_wide, context.had_wide_rows = is_wide, a.dtype != b.dtype
        a = a.to(b.dtype)
        context.save_for_backward(a, b)
        return _wide(a) @ _wide(b) if is_wide else a @ b

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        a, b = context.saved_tensors
        gradient = gradient.to(b.dtype)
        return _wide(gradient) @ _wide(b).mT if context.had_wide_rows else gradient @ b.mT, a.mT @ gradient, None


def _at_every_place(function: Any, takes_a_score: bool) -> Any:
    for side in (3, 2, 1, 0):
        function = torch.vmap(function, (0,) * takes_a_score + tuple([0 if n == side else None for n in range(4)]))
    return function


def _rows(indexing: Any, q: Tensor, k: Tensor, v: Tensor, queries: Tensor, mods: Any, scale: Any) -> Any:
    scores = _Product.apply(q, k.mT, True) * scale
    batch, head, key = [torch.arange(scores.shape[dim], device=q.device) for dim in (0, 1, 3)]
    with indexing():
        seen = _at_every_place(mods[1], False)(batch, head, queries, key)
        changed = _at_every_place(mods[0], True)(scores, batch, head, queries, key)
    scores = torch.where(seen, changed.to(scores.dtype), -math.inf)
    top = scores.detach().amax(-1, keepdim=True)
    weights = (scores - torch.where(top == -math.inf, 0, top)).exp()
    total = weights.sum(-1, keepdim=True)
    total = torch.where(total == 0, 1, total)  # A row that sees nothing gives zeros.
    return _Product.apply(weights / total, v, False), (top + total.log())[..., 0], top[..., 0]


def _attend(indexing: Any, q: Tensor, k: Tensor, v: Tensor, score_mod: Any, mask: Any, scale: Any, *_: Any) -> Any:
    device = q.device.type
    if torch.is_autocast_enabled(device):
        q, k, v = [x if x.dtype == torch.float64 else x.to(torch.get_autocast_dtype(device)) for x in (q, k, v)]
    k, v = [x.repeat_interleave(q.shape[1] // x.shape[1], 1).expand(q.shape[0], -1, -1, -1) for x in (k, v)]
    queries, mods = torch.arange(q.shape[2], device=q.device), (score_mod, mask[-1])
    is_large = device == "cpu" and q.shape[2] >= 2 * _PIECES and math.prod(q.shape[:3]) * k.shape[2] > _MOST_SCORES
    count = _PIECES if is_large else 1
    pieces = [slice(q.shape[2] * n // count, q.shape[2] * (n + 1) // count) for n in range(count)]
    with torch.autocast(device, enabled=False):
        found = [_rows(indexing, q[:, :, piece], k, v, queries[piece], mods, scale) for piece in pieces]
    out, log_total, top = [torch.cat(parts, 2) for parts in zip(*found, strict=True)]
    return _laid_out_as(q, out), log_total / math.log(2), top / math.log(2)


def _laid_out_as(q: Tensor, out: Tensor) -> Tensor:
    """With the last dimension innermost. Of two with one stride, the later is the outer."""
    order = [*sorted((2, 1, 0), key=lambda dim: -q.stride()[dim]), 3]
    laid_out = out.new_empty([out.shape[dim] for dim in order])
    return laid_out.permute([order.index(dim) for dim in range(4)]).copy_(out)


@handles(("torch._higher_order_ops.flex_attention", "FlexAttentionHOP.__call__"))
def _flex_attention(vm: Interpreter, op: Any, q: Any, k: Any, v: Any, /, *args: Any) -> Any:
    if not q.dtype == k.dtype == v.dtype or q.dtype.itemsize < 2 or len(args) != 4:
        return UNHANDLED
    indexing = getattr(sys.modules[_INDEXING[0]], _INDEXING[1])
    return vm.dispatch(_attend, vm.outside.adopt(indexing), q, k, v, *args)
