"""`requires_grad_` and `torch.autograd.grad` inside a graph, as in a physics-informed loss or a gradient penalty.

    x = x.detach().requires_grad_(); (slope,) = torch.autograd.grad(f(x).sum(), x, create_graph=True)

The derivative is one node, which the tracer expands. That is right only if all of the history that matters lies in
this graph, and if the program is left with nothing that shows the difference. Otherwise CPython makes the call
between two graphs, which is a boundary and no break.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from compiler_lab.aten import derivatives
from compiler_lab.capture.breaks import Again, Unsupported
from compiler_lab.capture.guarding.guards import IS
from compiler_lab.capture.interpreting.values import UNHANDLED
from compiler_lab.capture.recording import transforms
from compiler_lab.capture.recording.inputs import is_stand_in
from compiler_lab.capture.recording.transforms import Transforms
from compiler_lab.capture.semantics import iteration, tensors
from compiler_lab.capture.semantics.registry import handles
from compiler_lab.proxy import Proxy

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter


def _boundary(vm: Interpreter, cause: str = "") -> Unsupported:
    """With a cause, the report has a note of it."""
    noted = f"torch.autograd.grad ran between two graphs, because {cause}."
    why = vm.break_here(noted if cause else "Autograd runs between graphs.", "")
    why.kind = "noted" if cause else "quiet"
    return why


@handles(torch.Tensor.requires_grad_)
def require_grad(vm: Interpreter, tensor: Any, requires_grad: Any = True) -> Any:
    if type(tensor) is not Proxy or type(requires_grad) is not bool:
        return UNHANDLED
    if requires_grad is tensor.requires_grad and not transforms.is_inside(vm):
        return tensor
    if vm.outside.record(tensor) or vm.graph.is_muted or vm.graph.gate:
        raise _boundary(vm)
    Transforms.of(vm).leaves[id(tensor)] = _boundary(vm)
    return tensors.call_operator(vm, "requires_grad_", (tensor, requires_grad), {})


@handles(torch.autograd.grad)
def _differentiate(
    vm: Interpreter,
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    retain_graph: Any = None,
    create_graph: Any = False,
    only_inputs: Any = True,
    allow_unused: Any = None,
    is_grads_batched: Any = False,
    materialize_grads: Any = False,
) -> Any:
    state, create_graph = vm.graph.mode.transforms, vm.truth(create_graph)
    if not (create_graph or (state and (state.leaves or state.is_used))):
        raise _boundary(vm)  # A first derivative is the graph's own backward.
    outputs, inputs = _tensors(vm, outputs), _tensors(vm, inputs)
    tangents = [None] * len(outputs) if grad_outputs is None else _tensors(vm, grad_outputs)
    is_usual = only_inputs is True and not (vm.truth(materialize_grads) and allow_unused is False)
    is_usual &= len(tangents) == len(outputs) and bool(inputs) and not (vm.graph.is_muted or vm.graph.gate)
    if not is_usual or any(type(x) is not Proxy for x in (*outputs, *inputs)) or not all(map(_fits, outputs, tangents)):
        raise _boundary(vm)
    if vm.truth(is_grads_batched):
        raise _boundary(vm, "is_grads_batched is set. torch.func.vmap and vjp stay in the graph")
    if any(x.kind is not torch.Tensor and vm.outside.record(x) for x in inputs):
        raise _boundary(vm, "it is taken for a tensor of a subclass")
    state = Transforms.of(vm)
    history = transforms.history_of(map(state.shells.wrapper, outputs))
    _require_whole_history(vm, history, outputs, inputs)

    tangents = [vm.call(torch.ones_like, y) if x is None else x for x, y in zip(tangents, outputs, strict=True)]
    retain_graph = create_graph if retain_graph is None else vm.truth(retain_graph)
    allow_unused = vm.truth(materialize_grads if allow_unused is None else allow_unused)
    found = _record(vm, (outputs, inputs, tangents, retain_graph, create_graph, allow_unused))
    state.is_used = True
    if not retain_graph:
        state.freed |= dict.fromkeys((node for node in history if node.next_functions), _boundary(vm))
    if not vm.truth(materialize_grads):
        return found
    zeros = [vm.call(torch.zeros_like, x) if y is None else None for x, y in zip(inputs, found, strict=True)]
    return tuple(y if x is None else require_grad(vm, x, create_graph) for x, y in zip(zeros, found, strict=True))


def _tensors(vm: Interpreter, given: Any) -> list[Any]:
    if type(given) is not Proxy and (not issubclass(vm.type_of(given), tuple | list) or hasattr(given, "node")):
        raise _boundary(vm)
    return [given] if type(given) is Proxy else iteration.items(vm, given)


def _fits(output: Proxy, tangent: Any) -> bool:
    """If not, PyTorch raises."""
    if tangent is None:
        return output.requires_grad and output.is_floating_point() and bool(output.numel() == 1)
    return type(tangent) is Proxy and (tangent.shape, tangent.is_complex()) == (output.shape, output.is_complex())


def _require_whole_history(vm: Interpreter, history: set[Any], outputs: list[Proxy], inputs: list[Proxy]) -> None:
    """What came before the graph cannot depend on a tensor that the graph makes, but it may on another input."""
    given = list(vm.graph.tensors.values())
    computed = {x.example.grad_fn: x for x in given if not x.value.is_leaf}
    if any(is_stand_in(node) and node not in computed for node in history) and not vm.point.keeps_histories:
        vm.point.keeps_histories = True
        raise Again
    wanted = [vm.graph.tensors[id(x)] for x in inputs if id(x) in vm.graph.tensors]
    if not wanted:
        return
    if any(is_stand_in(node) and (len(wanted) > 1 or node is not wanted[0].example.grad_fn) for node in history):
        raise _boundary(vm, "part of what it differentiates was computed before this graph")
    reached = {id(node.variable) for node in history if hasattr(node, "variable")} | set(map(id, outputs))
    for each in given:
        if id(each.example) in reached and each.value.is_leaf:
            vm.guards.add(IS, each.source.attribute("is_leaf"), True)
    for each in wanted:
        vm.guards.add(IS, each.source.passed_to(is_watched, f"has_hooks({each.source})"), is_watched(each.value))
        if is_watched(each.value):
            raise _boundary(vm, f"{each.source} has a hook, or retains its gradient")


def is_watched(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks) or tensor.retains_grad


def _record(vm: Interpreter, args: tuple[Any, ...]) -> tuple[Any, ...]:
    vm.ambient.before_operator()
    try:
        found: tuple[Any, ...] = tensors.run(vm, derivatives.gradients, "torch.autograd.grad", args, {})
    except Unsupported as why:
        if why.step is not None or transforms.is_inside(vm):
            raise
        raise _boundary(vm, why.reason.rstrip(".").replace("torch.autograd.grad", "it", 1)) from None
    vm.graph.count += len(found)
    vm.graph.add(derivatives.gradients, args, {}, found)
    return found
