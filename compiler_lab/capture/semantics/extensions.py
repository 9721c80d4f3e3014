"""The ways in which users extend PyTorch: custom operators, `autograd.Function` and `torch.cond`."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

import torch
from torch._library.custom_ops import CustomOpDef

from compiler_lab.capture import ambient, polyfills
from compiler_lab.capture.breaks import Unsupported
from compiler_lab.capture.semantics import attributes, iteration, tensors
from compiler_lab.capture.semantics.registry import handles
from compiler_lab.proxy import Proxy

if TYPE_CHECKING:
    from compiler_lab.capture.interpreter import Interpreter


@handles(CustomOpDef.__call__)
def _call_custom_operator(vm: Interpreter, definition: Any, /, *args: Any, **kwargs: Any) -> Any:
    return vm.dispatch(vm.call(getattr, definition, "_opoverload"), *args, **kwargs)


class Context:
    """The `ctx` of an `autograd.Function` when no backward will ever run."""

    def __init__(self, inputs: int) -> None:
        self.needs_input_grad = (False,) * inputs

    def ignore(self, *values: Any) -> None:
        pass

    save_for_backward = save_for_forward = mark_dirty = mark_non_differentiable = set_materialize_grads = ignore


def _apply_without_grad(forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with torch.no_grad():
        return forward(*args, **kwargs)


@handles(("torch.autograd.function", "Function.apply"))  # Where it is written in C, `calls` sends it here.
def apply_function(vm: Interpreter, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    wants_grad = any(isinstance(arg, torch.Tensor) and arg.requires_grad for arg in (*args, *kwargs.values()))
    if wants_grad and vm.ambient.get(ambient.GRAD):
        hint = "Define it with torch.library.custom_op and register_autograd, which stays in the graph."
        raise Unsupported(f"{cls.__name__} is an autograd.Function, and its own backward must be recorded.", hint)
    if attributes.lookup(vm, cls, "setup_context") is attributes.lookup(vm, torch.autograd.Function, "setup_context"):
        args = (vm.call(Context, len(args)), *args)
    return vm.dispatch(_apply_without_grad, vm.call(getattr, cls, "forward"), args, kwargs)


@handles(("torch._higher_order_ops.cond", "cond"))
def _cond(vm: Interpreter, pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    """Where it is harmless to compute both branches, select between them. Otherwise it is a branch like any other."""
    if type(pred) is not Proxy:
        return vm.dispatch(polyfills.choose_branch, pred, true_fn, false_fn, operands)
    mode, operands = vm.graph.mode, iteration.items(vm, operands)
    before = mode.risks, mode.writes.total(), mode.random_on.total(), len(vm.outside.effects)
    results = [vm.call(branch, *operands) for branch in (true_fn, false_fn)]
    if before != (mode.risks, mode.writes.total(), mode.random_on.total(), len(vm.outside.effects)):
        raise Unsupported("A branch of this torch.cond writes, draws random numbers or may fail.", _COND_HINT)
    return _select(
        vm, tensors.call_operator(vm, "reshape", (tensors.call_operator(vm, "bool", (pred,), {}), ()), {}), *results
    )


_COND_HINT = "Both branches must give tensors of the same shapes and types, with no effects, to stay in the graph."


def _select(vm: Interpreter, pred: Proxy, first: Any, second: Any) -> Any:
    if type(first) in (tuple, list) and type(first) is type(second) and len(first) == len(second):
        return type(first)(_select(vm, pred, a, b) for a, b in zip(first, second, strict=True))
    if type(first) is not Proxy or type(second) is not Proxy or first.requires_grad or second.requires_grad:
        raise Unsupported("The results of this torch.cond need gradients, or are not tensors.", _COND_HINT)
    if first.dtype != second.dtype or not vm.call(operator.eq, first.shape, second.shape):
        raise Unsupported("The branches of this torch.cond give different shapes or types.", _COND_HINT)
    return tensors.call_operator(vm, torch.where, (pred, first, second), {})
