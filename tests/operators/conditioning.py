"""Whether eager's own result is too much a matter of luck to judge ours by. It is asked only if they differ."""

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from compiler_lab import internals
from compiler_lab.checking.rounding import shaken
from compiler_lab.proxy.mode import is_composite
from tests.operators.compare import attempt

_SUMS = ("mm", "bmm", "addmm", "baddbmm", "mv", "dot", "convolution", "convolution_backward", "sum", "mean", "cumsum")
_WITH_A_BIAS = ("addmm", "baddbmm", "convolution")
_CENTRING = ("_layer_norm", "_group_norm", "_batch_norm")  # A result near 0 is rounded like the largest.
_ATTENTION = "_scaled_dot_product"


class RoundingOtherwise(TorchDispatchMode):
    """Moves the last bits of each result that had to be rounded, and of no other, so that ties stay ties.

    `may_overflow` says whether the terms of some sum or product pass the largest float in one order only.
    """

    def __init__(self, seed):
        super().__init__()
        self.generator, self.may_overflow = torch.Generator().manual_seed(seed), False
        self.is_odd = seed % 2

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if is_composite(op):  # In inference mode nothing has expanded it yet.
            with self:
                return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        result = op(*args, **kwargs)
        if name == "convolution" and self.is_odd and result.ndim < 5:  # Only some of its kernels multiply the padding.
            result.copy_(_channels_last(op, *args).view_as(result))
        is_plain = not any(x.alias_info for x in op._schema.arguments) and "empty" not in name
        if any(_is_float(x) and x._is_zerotensor() for x in pytree.tree_leaves((args, result))):  # It has no memory.
            return result
        if name.startswith(_ATTENTION) and not name.endswith("backward"):
            self._look_for_overflow(_widened(args[0]).abs() @ _widened(args[1][:, :1]).abs().mT, torch.float32)
        elif not is_plain or torch.Tag.nondeterministic_seeded in op.tags:
            return result
        found, lost = pytree.tree_leaves(result), {}
        if name in _SUMS:
            sizes = op(*pytree.tree_map(lambda x: _widened(x).abs() if _is_float(x) else x, args), **_widened(kwargs))
            for size, x in zip(pytree.tree_leaves(sizes), found, strict=True):
                if _is_float(x):
                    self._look_for_overflow(size, x.dtype)
                    lost[id(x)] = x.abs() < size * torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
        if name.endswith(_CENTRING):  # Where a variance overflows, eager gives 0 or NaN by the order of its steps.
            self._look_for_overflow(_widened(args[0]).square(), torch.promote_types(args[0].dtype, torch.float32))
        if name in ("prod", "cumprod") and _is_float(result):
            factors = _widened(args[0]).abs().nan_to_num(1, 1).clamp(min=1)
            largest = op(factors, *args[1:], **_widened(kwargs))
            self.may_overflow |= bool((largest > torch.finfo(result.dtype).max).any())
        if name == "add" and internals.current_graph_task_id() != -1 and all(map(_is_float, args)):
            # Gradients are accumulated in any order, so two that cancel may first have absorbed a third.
            result.copy_(torch.where(result == 0, args[0] * torch.finfo(result.dtype).eps, result))
        precise = pytree.tree_leaves(attempt(lambda: op(*_widened(args), **_widened(kwargs))))
        for x, truth in zip(found, precise, strict=False):
            if _is_float(x) and _is_float(truth) and x.layout == torch.strided and x.shape == truth.shape:
                is_rounded = truth != (x.float() if x.dtype == torch.float64 else x)
                top = x.abs().nan_to_num(0, 0).max() if name.endswith(_CENTRING) and x.numel() else 0
                x.copy_(torch.where(is_rounded, shaken(x + top, self.generator) - top, x))
                if id(x) in lost:  # In another order, what is left of terms that cancel is absorbed by them.
                    bias = _bias_of(name, op, args, kwargs) if self.is_odd else 0
                    x.copy_(torch.where(lost[id(x)], bias, x))
        return result

    def _look_for_overflow(self, size, dtype):
        self.may_overflow |= bool((size.isfinite() & (size > torch.finfo(dtype).max)).any())


def _channels_last(convolve, x, weight, bias, stride, padding, dilation, transposed, extra, groups):
    if x.ndim == 3:
        x, weight = x[:, :, None], weight[:, :, None]
        stride, padding, dilation, extra = [1, *stride], [0, *padding], [1, *dilation], [0, *extra]
    x = x.clone(memory_format=torch.channels_last)
    return convolve(x, weight, bias, stride, padding, dilation, transposed, extra, groups)


def _bias_of(name, op, args, kwargs):
    """What it gives if its products add up to nothing."""
    return op(args[0], torch.zeros_like(args[1]), *args[2:], **kwargs) if name in _WITH_A_BIAS else 0


def _is_float(x):
    return isinstance(x, torch.Tensor) and x.is_floating_point()


def _widened(tree):
    def widen(x):
        return x.double() if _is_float(x) else torch.float64 if getattr(x, "is_floating_point", None) is True else x

    return pytree.tree_map(widen, tree)
