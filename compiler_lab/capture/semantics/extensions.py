"""The ways in which users extend PyTorch: custom operators and `autograd.Function`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch._library.custom_ops import CustomOpDef

from compiler_lab.capture import ambient
from compiler_lab.capture.graph import identifier
from compiler_lab.capture.semantics import attributes, data
from compiler_lab.capture.semantics.registry import handles
from compiler_lab.proxy import NoMetadata, Proxy

if TYPE_CHECKING:
    from compiler_lab.capture.interpreter import Interpreter


@handles(CustomOpDef.__call__)
def _call_custom_operator(vm: Interpreter, definition: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A `triton_op` is inlined, so that its kernels are seen, unless its registered backward is needed."""
    is_triton = definition._init_fn.__qualname__.startswith("triton_op.")
    inline = is_triton and not (any(_need_gradients(vm, args, kwargs)) and vm.ambient.get(ambient.GRAD))
    return vm.dispatch(vm.call(getattr, definition, "_abstract_fn" if inline else "_opoverload"), *args, **kwargs)


handles(("torch._library.triton", "wrap_triton"))(lambda vm, kernel: kernel)


def _need_gradients(vm: Interpreter, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[bool, ...]:
    return tuple(issubclass(vm.type_of(arg), torch.Tensor) and arg.requires_grad for arg in (*args, *kwargs.values()))


class Context:
    """The `ctx` of an `autograd.Function` during capture."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad, self.marked = needs_input_grad, False
        self.saved_tensors: tuple[Any, ...] = ()

    def ignore(self, *values: Any) -> None:
        pass

    def mark(self, *values: Any) -> None:
        self.marked = True

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors

    save_for_forward = set_materialize_grads = ignore
    mark_dirty = mark_non_differentiable = mark


def _without_grad(forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with torch.no_grad():
        return forward(*args, **kwargs)


@handles(("torch.autograd.function", "Function.apply"))  # Where it is written in C, `calls` sends it here.
def apply_function(vm: Interpreter, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    """With no gradient to record, its forward is inlined. Otherwise it is one node, so that its backward is used."""
    needs = _need_gradients(vm, args, kwargs)
    context, forward = vm.call(Context, needs), vm.call(getattr, cls, "forward")
    plain = attributes.lookup(vm, cls, "setup_context") is attributes.lookup(
        vm, torch.autograd.Function, "setup_context"
    )
    call = _without_grad, forward, (context, *args) if plain else args, kwargs
    if not any(needs) or not vm.ambient.get(ambient.GRAD):
        return vm.dispatch(*call)
    why = vm.break_here(
        f"{cls.__name__} is an autograd.Function that does more than compute new tensors.",
        "Define it with torch.library.custom_op and register_autograd.",
    )
    if kwargs or not all(type(arg) is Proxy or data.is_plain(vm, arg) for arg in args):
        raise why
    vm.ambient.before_operator()
    earlier, activity, launches = set(vm.graph.memories()), _activity(vm), len(vm.user_kernels)
    with vm.graph.muted():  # The node runs the real methods. Interpreting them gives their guards, and the shapes.
        result = vm.call(*call)
        results = result if type(result) is tuple else (result,)
        if context.marked or not all(type(each) is Proxy for each in results):
            raise why
        if not plain:
            vm.call(vm.call(getattr, cls, "setup_context"), context, args, result)
        gradients = tuple(vm.call(torch.empty_like, each) for each in results)
        vm.call(_without_grad, vm.call(getattr, cls, "backward"), (context, *gradients), {})
    if activity[1:] != _activity(vm)[1:] or any(memory in earlier for memory in vm.graph.mode.writes - activity[0]):
        raise why
    results = tuple(vm.inputs.differentiable(each) for each in results)
    result = results if type(result) is tuple else results[0]
    operands = tuple(arg if type(arg) is Proxy else data.plain(vm, arg) for arg in args)
    vm.graph.count += 1
    vm.graph.add(_as_node(cls, traceable=len(vm.user_kernels) == launches), operands, {}, result)
    return result


def _activity(vm: Interpreter) -> tuple[Any, ...]:
    """Counts that move when code writes to a tensor, has an effect, or reads what an effect has yet to write."""
    return vm.graph.mode.writes.copy(), len(vm.outside.effects), vm.outside.overlay_reads


def _as_node(cls: Any, traceable: bool) -> Any:
    def apply(*args: Any) -> Any:
        if not traceable and Proxy in map(type, args):
            raise NoMetadata(f"{cls.__name__}, which launches Triton kernels")
        return cls.apply(*args)

    apply.__name__ = apply.__qualname__ = identifier(cls.__name__)
    apply.__module__ = "autograd"
    return apply
