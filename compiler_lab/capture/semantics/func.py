"""`torch.func` and forward-mode differentiation. Their Python is inlined, and its few steps into C++ become nodes.

torch.vmap(f)(x)    ->    enter_vmap(8, "error"); add_batch_dim(x, 0); ...f...; remove_batch_dim; leave_transform
"""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

import torch

from compiler_lab import internals
from compiler_lab.aten import derivatives
from compiler_lab.aten.modes import has_saved_tensor_hooks
from compiler_lab.capture.breaks import Unsupported
from compiler_lab.capture.guarding.guards import IS
from compiler_lab.capture.guarding.sources import Source
from compiler_lab.capture.interpreting.values import UNHANDLED
from compiler_lab.capture.recording import transforms
from compiler_lab.capture.recording.transforms import DUAL_LEVELS, FORWARD_GRAD, Transforms
from compiler_lab.capture.semantics.registry import always, handles, means
from compiler_lab.capture.semantics.tensors import call_operator, operand
from compiler_lab.internals import functorch

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter

_STEPS, _TRANSFORMS = "torch._functorch.predispatch", "torch._functorch.eager_transforms"
_MOVE_IT_OUT = "Move that out of the function that is transformed."


def _step(name: str) -> tuple[Any, Any]:
    """Some versions call PyTorch's C++ directly, and some by way of a function of the same name."""
    return getattr(functorch, name), (_STEPS, name)


def _record(vm: Interpreter, step: Any, *args: Any) -> None:
    vm.ambient.before_operator()
    vm.graph.mode.call(step, args, {})
    vm.graph.add(step, args, {})


def _enter(vm: Interpreter, name: str, step: Any, *args: Any) -> int:
    state = Transforms.of(vm)
    state.enter(vm.break_here(f"So the whole call of {name} runs eagerly.", _MOVE_IT_OUT))
    _record(vm, step, *args)
    return len(state.layers)


@handles(*_step("_vmap_increment_nesting"))
def _enter_vmap(vm: Interpreter, size: Any, randomness: Any) -> int:
    return _enter(vm, "vmap", derivatives.enter_vmap, operand(vm, size), vm.sizes.fix(randomness))


def _enter_derivative(vm: Interpreter, name: str, step: Any) -> int:
    vm.ambient.get(FORWARD_GRAD)
    vm.ambient.guard_operators()
    if torch.is_inference_mode_enabled():
        reason = f"torch.func's {name} is called in inference mode, which it has to switch off."
        raise Unsupported(reason, "Use torch.no_grad in place of torch.inference_mode.")
    return _enter(vm, name, step)


handles(*_step("_grad_increment_nesting"))(lambda vm: _enter_derivative(vm, "grad or vjp", derivatives.enter_grad))
handles(*_step("_jvp_increment_nesting"))(lambda vm: _enter_derivative(vm, "jvp", derivatives.enter_jvp))


@handles(*_step("_vmap_decrement_nesting"), *_step("_grad_decrement_nesting"), *_step("_jvp_decrement_nesting"))
@handles(derivatives.leave_transform)
def _leave(vm: Interpreter) -> None:
    _record(vm, derivatives.leave_transform)
    Transforms.of(vm).entered_at.pop()


def _at_level(vm: Interpreter, level: Any, step: Any, *args: Any) -> Any:
    return call_operator(vm, step, args, {}) if level == len(Transforms.of(vm).layers) > 0 else UNHANDLED


handles(*_step("_add_batch_dim"))(lambda vm, x, dim, level: _at_level(vm, level, derivatives.add_batch_dim, x, dim))
handles(*_step("_remove_batch_dim"))(
    lambda vm, x, level, size, dim: _at_level(vm, level, derivatives.remove_batch_dim, x, size, dim)
)
handles(*_step("_wrap_for_grad"))(lambda vm, x, level: _at_level(vm, level, derivatives.wrap_for_grad, x))
handles(*_step("_unwrap_for_grad"))(lambda vm, x, level: _at_level(vm, level, derivatives.unwrap_for_grad, x))
handles((_TRANSFORMS, "_set_tensor_requires_grad"))(lambda vm, x: call_operator(vm, derivatives.require_grad, (x,), {}))
handles(functorch.is_batchedtensor)(lambda vm, x: functorch.is_batchedtensor(Transforms.of(vm).shells.wrapper(x)))

# A graph's own nodes are captured again when a change is tried on it.
handles(derivatives.transforms_entered)(lambda vm: len(Transforms.of(vm).layers))
handles(derivatives.enter_vmap)(_enter_vmap)
handles(derivatives.gradients)(lambda vm, *given: vm.dispatch(torch.autograd.grad, *given[:5], allow_unused=given[5]))
handles(derivatives.require_grad)(lambda vm, x: call_operator(vm, derivatives.require_grad, (x,), {}))

# The nodes above see to these.
always(None, (_STEPS, "lazy_load_decompositions"), ("torch._functorch.vmap", "lazy_load_decompositions"))
always(False, functorch.get_inplace_requires_grad_allowed, functorch.set_inplace_requires_grad_allowed)


@handles(internals.are_functorch_transforms_active)
def _is_transformed(vm: Interpreter) -> bool:
    vm.ambient.guard_operators()
    return vm.graph.mode.transforms is not None and bool(vm.graph.mode.transforms.layers)


@handles(torch.autograd.graph.disable_saved_tensors_hooks)
def _without_hooks(vm: Interpreter, message: Any) -> Any:
    """No hook can be added inside a graph, so all that it does there is to raise if there is one already."""
    if not vm.frames[-1].globals.get("__name__", "").startswith("torch._functorch"):
        return UNHANDLED
    vm.guards.add(IS, Source.call(has_saved_tensor_hooks), vm.has_saved_tensor_hooks)
    if vm.has_saved_tensor_hooks:
        raise Unsupported("torch.func's derivatives do not work under hooks on saved tensors.", "", "fails")
    return vm.dispatch(contextlib.nullcontext)


def _gradients_or_zeros(
    outputs: Any, inputs: Any, grad_outputs: Any = None, retain_graph: bool = False, create_graph: bool = True
) -> Any:
    """The derivative that `grad` and `vjp` take. PyTorch's own function would import Dynamo."""
    tracked = [position for position, output in enumerate(outputs) if output.requires_grad]
    found: Any = [None] * len(inputs)
    if tracked:
        tangents = None if grad_outputs is None else [grad_outputs[position] for position in tracked]
        outputs = [outputs[position] for position in tracked]
        found = torch.autograd.grad(outputs, inputs, tangents, retain_graph, create_graph, allow_unused=True)
    return tuple([torch.zeros_like(inputs[n]) if found[n] is None else found[n] for n in range(len(inputs))])


means((_TRANSFORMS, "_autograd_grad"), _gradients_or_zeros)


@handles(("torch.nn.utils.stateless", "_functional_call"))
def _functional_call(vm: Interpreter, /, *args: Any, **kwargs: Any) -> Any:
    vm.outside.undoes_writes = True
    return UNHANDLED


@handles((_TRANSFORMS, "linearize"))
def _linearize(vm: Interpreter, /, *args: Any, **kwargs: Any) -> Any:
    raise Unsupported("torch.func.linearize traces the function for itself.", "Use torch.func.jvp.")


@handles(functorch._func_increment_nesting)
def _functionalize(vm: Interpreter, /, *args: Any) -> Any:
    raise Unsupported("torch.func.functionalize is not captured.", "Leave it out: compiled graphs are functional.")


# Forward mode.

handles(FORWARD_GRAD.get)(lambda vm: vm.ambient.get(FORWARD_GRAD))
handles(FORWARD_GRAD.set)(lambda vm, value: vm.ambient.set(FORWARD_GRAD, vm.truth(value)))


def _set_dual_levels(vm: Interpreter, count: int) -> None:
    vm.outside.undoes_writes = True  # PyTorch counts the levels in a global.
    vm.ambient.set(DUAL_LEVELS, count)
    vm.ambient.before_operator()  # Leaving one drops its tangents, even if the next is entered at once.


@handles(internals.enter_dual_level, (_STEPS, "_enter_dual_level"))
def _enter_dual_level(vm: Interpreter) -> int:
    why = vm.break_here("So all that is differentiated in forward mode runs eagerly.", "Move that out of dual_level.")
    Transforms.of(vm).enter(why)
    _set_dual_levels(vm, vm.ambient.get(DUAL_LEVELS) + 1)
    return transforms.dual_levels() - 1


@handles(internals.exit_dual_level, (_STEPS, "_exit_dual_level"))
def _exit_dual_level(vm: Interpreter, *, level: Any) -> Any:
    if vm.sizes.fix(level) != vm.ambient.get(DUAL_LEVELS) - 1:
        return UNHANDLED
    _set_dual_levels(vm, level)
    Transforms.of(vm).entered_at.pop()
    return None


@handles(transforms.set_dual_levels)
def _go_to_dual_level(vm: Interpreter, count: int) -> None:
    """A graph's own node, which goes one level in or out."""
    _enter_dual_level(vm) if count > vm.ambient.get(DUAL_LEVELS) else _exit_dual_level(vm, level=count)


handles((_STEPS, "_make_dual"))(lambda vm, /, *args, **kwargs: vm.dispatch(internals.make_dual, *args, **kwargs))
handles((_STEPS, "_unpack_dual"))(lambda vm, /, *args, **kwargs: vm.dispatch(internals.unpack_dual, *args, **kwargs))
handles(("torch.autograd.forward_ad", "_maybe_load_decompositions"))(lambda vm: internals.load_jvp_decompositions())
