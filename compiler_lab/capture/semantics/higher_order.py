"""PyTorch's operators that take functions: `torch.cond`, `associative_scan` and `nested_compile_region`."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

import torch

from compiler_lab.capture.breaks import Unsupported
from compiler_lab.capture.interpreting import polyfills
from compiler_lab.capture.semantics import iteration
from compiler_lab.capture.semantics.registry import handles, means
from compiler_lab.proxy import Proxy

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter

_HINT = "To stay in the graph, both branches must give tensors of the same shapes and types, and do nothing else."

means(("torch._higher_order_ops.associative_scan", "associative_scan"), polyfills.associative_scan)
means(("torch._higher_order_ops.invoke_subgraph", "invoke_subgraph_placeholder"), polyfills.call)


@handles(("torch._higher_order_ops.cond", "cond"))
def _cond(vm: Interpreter, pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    """Where it is harmless to compute both branches, the graph does, and selects between them."""
    if type(pred) is not Proxy:
        return vm.dispatch(polyfills.choose_branch, pred, true_fn, false_fn, operands)
    operands, taken = iteration.items(vm, operands), vm.call(torch.reshape, vm.call(torch.Tensor.bool, pred), ())
    before = _activity(vm)
    first = _run_branch(vm, taken, true_fn, operands)
    second = _run_branch(vm, vm.call(torch.logical_not, taken), false_fn, operands)
    if before != _activity(vm):
        raise Unsupported("A branch of this torch.cond writes, draws random numbers or may fail.", _HINT)
    return _select(vm, taken, first, second)


def _activity(vm: Interpreter) -> tuple[int, ...]:
    mode = vm.graph.mode
    return mode.risks, mode.writes.total(), mode.random_on.total(), len(vm.outside.effects)


def _run_branch(vm: Interpreter, taken: Proxy, branch: Any, operands: list[Any]) -> Any:
    """Gradients leave a branch through a gate. That of the one not taken may be NaN, which times zero is still NaN."""
    outer, earlier, gated = vm.graph.gate, vm.graph.results(), dict[int, Proxy]()

    def gate(value: Any) -> Any:
        if (
            type(value) is not Proxy
            or not value.requires_grad
            or not (id(value) in earlier or vm.outside.record(value))
        ):
            return value
        if id(value) not in gated:
            vm.graph.gate = outer
            gated[id(value)] = vm.call(torch.where, taken, value, vm.call(torch.detach, value))
            vm.graph.gate = gate
        return gated[id(value)]

    vm.graph.gate = gate
    try:
        return vm.call(branch, *operands)
    finally:
        vm.graph.gate = outer


def _select(vm: Interpreter, taken: Proxy, first: Any, second: Any) -> Any:
    if type(first) in (tuple, list) and type(first) is type(second) and len(first) == len(second):
        return type(first)(_select(vm, taken, a, b) for a, b in zip(first, second, strict=True))
    if type(first) is not Proxy or type(second) is not Proxy:
        raise Unsupported("The results of this torch.cond are not all tensors.", _HINT)
    if first.dtype != second.dtype or not vm.call(operator.eq, first.shape, second.shape):
        raise Unsupported("The branches of this torch.cond give different shapes or types.", _HINT)
    return vm.call(torch.where, taken, first, second)
