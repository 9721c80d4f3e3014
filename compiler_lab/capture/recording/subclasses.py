"""How a tensor of a subclass enters a graph, and leaves one, as its parts. See `aten.subclasses`."""

from __future__ import annotations

from functools import reduce
from typing import TYPE_CHECKING, Any

from torch import Tensor

from compiler_lab import internals
from compiler_lab.aten.subclasses import Form, Passage, form_of_gradient, is_wrapper, takes_gradients
from compiler_lab.capture.guarding.guards import IS, SHAPE
from compiler_lab.capture.guarding.sources import Source
from compiler_lab.capture.interpreting.values import MISSING, is_constant
from compiler_lab.capture.recording.graph import identifier
from compiler_lab.capture.recording.transforms import Transforms
from compiler_lab.proxy import Proxy
from compiler_lab.proxy.tensor import tensors_in

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter


def admit(vm: Interpreter, tensor: Tensor, source: Source) -> Proxy:
    """Its shell. The node that puts it together is added when it is first used."""
    form = Form.of(tensor)
    passage = Passage(form, tensor.requires_grad, is_entrance=True)
    vm.guards.add(IS, source.attribute("requires_grad"), tensor.requires_grad)
    vm.guards.add(IS, source.attribute("dtype"), tensor.dtype)
    vm.guards.add(SHAPE, source.attribute("shape"), form.shape)
    vm.guards.add(IS, source.passed_to(form.fits, f"has_the_same_settings({source})"), True)
    vm.guards.add(IS, Source.call(internals.is_torch_function_enabled), internals.is_torch_function_enabled())
    sources = [reduce(Source.attribute, path, source) for path in form.paths()]
    if passage.needs_gradient:
        apart = source.passed_to(passage.take_apart, f"parts({source})")
        sources = [apart.within("{0}[{1}]", named.label, n) for n, named in enumerate(sources)]
    with vm.inputs.with_fixed_sizes():
        parts = tuple(map(vm.outside.read, passage.take_apart(tensor), sources))
    node = passage.as_node(passage.put_together, identifier(form.kind.__name__))
    shell: Proxy = Transforms.of(vm).call_outside(node, parts)
    vm.graph.postponed[id(shell)] = node, parts
    return shell


def leave(vm: Interpreter, shell: Proxy) -> tuple[Any, tuple[Proxy, ...]]:
    """The function that makes it again after the graph, and the graph's results that it takes."""
    state = Transforms.of(vm)
    wrapper, otherwise = state.shells.fillings[id(shell)]
    form = Form.of(wrapper)
    if wrapper.requires_grad and not takes_gradients(form.kind):
        otherwise.reason = f"This makes a {form.kind.__name__} that needs a gradient, and that outlives the graph."
    elif is_wrapper(wrapper._base) and vm.outside.record(state.shells.around(wrapper._base, None)):
        otherwise.reason = f"This makes a view of a {form.kind.__name__} from outside, and that outlives the graph."
    elif not is_constant((form.shape, form.strides)):
        raise state.with_fixed_sizes(otherwise)
    else:
        passage = Passage(form, wrapper.requires_grad, is_entrance=False, of_gradient=form_of_gradient(wrapper))
        node = passage.as_node(passage.take_apart, "parts")
        parts = state.call_outside(node, (shell,))
        if all(type(part) is Proxy for part in parts):
            vm.graph.add(node, (shell,), {}, parts)
            return passage.put_together, parts
    raise otherwise


def wrapper_in(vm: Interpreter, shell: Proxy) -> Tensor:
    """The instance that the program has, or would have."""
    record = vm.outside.record(shell)
    return record.value if record else Transforms.of(vm).shells.wrapper(shell)  # type: ignore[no-any-return]


def attribute(vm: Interpreter, shell: Proxy, name: str) -> Any:
    """One of the instance's own, or MISSING."""
    state = Transforms.of(vm)
    wrapper, otherwise = state.shells.fillings[id(shell)]
    try:
        value = object.__getattribute__(wrapper, name)
    except AttributeError:
        return MISSING
    if isinstance(value, Tensor):
        vm.graph.add(getattr, (shell, name), {}, value := state.call_outside(getattr, (shell, name)))
    elif tensors_in(value):
        raise otherwise
    return value if isinstance(value, Tensor) or is_constant(value) else vm.outside.adopt(value, name)
