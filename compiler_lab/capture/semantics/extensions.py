"""The ways in which users extend PyTorch: custom operators and `autograd.Function`."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from compiler_lab.capture.breaks import Unsupported
from compiler_lab.capture.interpreting.values import Raised
from compiler_lab.capture.recording import ambient, transforms
from compiler_lab.capture.recording.graph import identifier
from compiler_lab.capture.semantics import attributes, backward_reads, data, floats, tensors
from compiler_lab.capture.semantics.backward_reads import Changeable
from compiler_lab.capture.semantics.registry import calls, handles
from compiler_lab.internals import CustomOpDef, OpOverload, OpOverloadPacket, fill_defaults
from compiler_lab.proxy import NoMetadata, Proxy
from compiler_lab.proxy.tensor import tensors_in

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class Context:
    """The `ctx` of an `autograd.Function` during capture."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad, self._marked, self._materialises = needs_input_grad, False, True
        self.saved_tensors: tuple[Any, ...] = ()

    def save_for_forward(self, *tensors: Any) -> None:
        pass

    def set_materialize_grads(self, value: bool) -> None:
        self._materialises = value

    def mark_dirty(self, *tensors: Any) -> None:
        self._marked = True

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors

    mark_non_differentiable = mark_dirty


def _without_grad(function: Any, args: Args, kwargs: Kwargs) -> Any:
    with torch.no_grad():
        return function(*args, **kwargs)


def _need_gradients(vm: Interpreter, args: Args, kwargs: Kwargs) -> tuple[bool, ...]:
    return tuple(issubclass(vm.type_of(arg), torch.Tensor) and arg.requires_grad for arg in (*args, *kwargs.values()))


@contextmanager
def _noting(why: Unsupported) -> Iterator[None]:
    """`why` has a hole for what is read."""
    try:
        yield
    except Changeable as read:
        why.reason = why.reason.replace("{}", read.args[0])
        raise why from None


def _interpret_backward(
    vm: Interpreter, name: str, backward: Any, context: Context, given: Args, gradients: Args
) -> None:
    """This guards what it calls, and checks that tracing it now gives what running it later would."""
    reads = vm.between_graphs(name, "its backward reads {}, which may change before then. Keep a copy on ctx instead")
    draws = vm.between_graphs(name, "its backward draws random numbers")
    fails = vm.between_graphs(name, "its backward raises an exception")
    may_be_absent = vm.between_graphs(name, "its backward may be given None")
    assert vm.graph.mode.data_dependent is not None
    log = vm.graph.mode.data_dependent.sampler.log
    start, is_changeable = len(log), backward_reads.in_a_backward(vm, given, context.saved_tensors)
    try:
        with _noting(reads), backward_reads.watching(vm, is_changeable, context):
            vm.call(_without_grad, backward, (context, *gradients), {})
            for absent in range(len(gradients)) if len(gradients) > 1 and not context._materialises else ():
                some = (*gradients[:absent], None, *gradients[absent + 1 :])
                fails = may_be_absent
                vm.call(_without_grad, backward, (context, *some), {})
    except Raised:
        raise fails from None
    if any(torch.Tag.nondeterministic_seeded in ran.op.tags for ran in log[start:]):
        raise draws


def _activity(vm: Interpreter) -> tuple[Any, ...]:
    """Counts that move when code writes to a tensor, has an effect, or reads what an effect has yet to write."""
    return vm.graph.mode.writes.copy(), len(vm.outside.effects), vm.outside.overlay_reads


def _has_done_more(vm: Interpreter, before: tuple[Any, ...]) -> bool:
    """Muted operations leave no nodes, so the graph still knows only the tensors that were there before."""
    written = vm.graph.mode.writes - before[0]
    return before[1:] != _activity(vm)[1:] or (bool(written) and not written.keys().isdisjoint(vm.graph.memories()))


# `autograd.Function`.


@handles(("torch.autograd.function", "Function.apply"))  # Where it is written in C, `calls` sends it here.
def apply_function(vm: Interpreter, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    """With no gradient to record, its forward is inlined. Otherwise it is one node, so that its backward is used."""
    needs = _need_gradients(vm, args, kwargs)
    context, forward = vm.call(Context, needs), vm.call(getattr, cls, "forward")
    plain = attributes.lookup(vm, cls, "setup_context") is attributes.lookup(
        vm, torch.autograd.Function, "setup_context"
    )
    setup = None if plain else vm.call(getattr, cls, "setup_context")
    is_transformed = transforms.is_inside(vm) and not vm.graph.is_muted
    if is_transformed:
        _check_transformable(vm, cls)
    elif not any(needs) or not vm.ambient.get(ambient.GRAD):
        return vm.dispatch(_run_forward, forward, setup, context, args, kwargs)
    name = cls.__name__
    why = vm.break_here(
        f"{name} is an autograd.Function that does more than compute new tensors.",
        "Define it with torch.library.custom_op and register_autograd.",
    )
    if kwargs or not all(type(arg) is Proxy or data.is_plain(vm, arg) for arg in args):
        raise why
    if any(floats.is_unfixed(vm, arg) for arg in args):
        raise vm.between_graphs(name, "it is given a number that keeps changing. Pass that as a tensor")
    reads = vm.between_graphs(name, "its forward reads {}, which changes. Pass that as a tensor argument")
    vm.ambient.before_operator()
    activity, launches = _activity(vm), len(vm.user_kernels)
    given = tuple(vm.sizes.fix(arg) for arg in args)
    with vm.graph.muted():  # The node runs the real methods. Interpreting them gives their guards, and the shapes.
        with _noting(reads), backward_reads.watching(vm, backward_reads.in_a_forward(vm, given)):
            result = vm.call(_run_forward, forward, setup, context, given, {})
        results = result if type(result) is tuple else (result,)
        if context._marked or not all(type(each) is Proxy for each in results):
            raise why
        gradients = tuple(vm.call(torch.empty_like, each) for each in results)
        defines_vjp = attributes.lookup(vm, cls, "vjp") is not attributes.lookup(vm, torch.autograd.Function, "vjp")
        backward = vm.call(getattr, cls, "vjp" if defines_vjp else "backward")
        _interpret_backward(vm, name, backward, context, given, gradients)
    if _has_done_more(vm, activity):
        raise why
    operands = tuple(arg if type(arg) is Proxy else data.plain(vm, arg) for arg in args)
    node = _as_node(cls, context._materialises, len(vm.user_kernels) == launches)
    if is_transformed or vm.point.keeps_histories or any(transforms.is_shell(vm, x) for x in (*args, *results)):
        result = tensors.run(vm, node, name, operands, {})
    else:
        results = tuple(vm.inputs.differentiable(each) for each in results)
        result = results if type(result) is tuple else results[0]
    vm.graph.count += 1
    vm.graph.add(node, operands, {}, result)
    return result


def _check_transformable(vm: Interpreter, cls: Any) -> None:
    """Capture guards what its forward and its backward read, and no other method."""
    for method in ("jvp",) * bool(transforms.dual_levels()) + ("vmap",):
        if attributes.lookup(vm, cls, method) is not attributes.lookup(vm, torch.autograd.Function, method):
            hint = "Write it with PyTorch's operators" + ", or set generate_vmap_rule" * (method == "vmap")
            raise Unsupported(f"{cls.__name__} is an autograd.Function with a {method} of its own.", f"{hint}.")
    vm.call(getattr, cls, "generate_vmap_rule")


def _run_forward(forward: Any, setup: Any, context: Context, args: Args, kwargs: Kwargs) -> Any:
    with torch.no_grad():
        if setup is None:
            return forward(context, *args, **kwargs)
        bound = inspect.signature(forward).bind(*args, **kwargs)
        bound.apply_defaults()
        result = forward(*bound.args)
        setup(context, bound.args, result)
        return result


def _as_node(cls: Any, materialises: bool, traceable: bool) -> Any:
    def apply(*args: Any) -> Any:
        if not traceable and Proxy in map(type, args):
            raise NoMetadata(f"{cls.__name__}, which launches Triton kernels")
        return cls.apply(*args)

    apply.__name__ = apply.__qualname__ = identifier(cls.__name__)
    apply.__module__ = "autograd"
    vars(apply).update(function=cls, materialises=materialises)
    return apply


# Custom operators.


@handles(CustomOpDef.__call__)
def _call_custom_operator(vm: Interpreter, definition: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A `triton_op` is inlined, so that its kernels are seen, unless its registered backward is needed."""
    is_triton = definition._init_fn.__qualname__.startswith("triton_op.")
    inline = is_triton and not (any(_need_gradients(vm, args, kwargs)) and vm.ambient.get(ambient.GRAD))
    return vm.dispatch(vm.call(getattr, definition, "_abstract_fn" if inline else "_opoverload"), *args, **kwargs)


handles(("torch._library.triton", "wrap_triton"))(lambda vm, kernel: kernel)


@calls(OpOverload, OpOverloadPacket)
def _call_registered(vm: Interpreter, op: Any, args: Args, kwargs: Kwargs) -> Any:
    vm.outside.fix_identity(op)
    if transforms.is_inside(vm) and not str(op).startswith("aten."):
        raise Unsupported(f"{op} is a custom operator, whose rules for transforms are not captured.")
    result = tensors.call_operator(vm, op, args, kwargs)
    for node in {getattr(x, "grad_fn", None) for x in tensors_in(result)}:
        if type(node).__name__.startswith("GeneratedBackwardFor_") and not vm.graph.is_muted:
            _check_registered_backward(vm, op if type(op) is OpOverload else op.default, node, args, kwargs, result)
    return result


def _check_registered_backward(
    vm: Interpreter, op: OpOverload, node: Any, args: Args, kwargs: Kwargs, result: Any
) -> None:
    """`register_autograd` makes an `autograd.Function`, whose methods are all that leads to the user's functions."""
    method = inspect.unwrap(node._forward_cls.backward)
    while "info" not in (around := inspect.getclosurevars(method).nonlocals):
        method = around["orig_backward"]  # It is wrapped again if it takes or gives a list of tensors.
    info = vm.outside.adopt(around["info"], op.name())
    backward, setup = (vm.call(getattr, info, name) for name in ("_backward_fn", "_setup_context_fn"))
    if backward is None:
        return
    why = vm.between_graphs(op.name(), "its backward does more than compute new tensors")
    reads = vm.between_graphs(op.name(), "its setup_context reads {}, which changes")
    parameters = [argument.name for argument in op._schema.arguments if not argument.kwarg_only]
    args += tuple(kwargs[name] for name in parameters[len(args) :] if name in kwargs)
    args, keywords = fill_defaults(op._schema, tensors.operand(vm, args), kwargs)
    named = {"inputs": args, "output": result} | ({"keyword_only_inputs": keywords} if keywords else {})
    activity = _activity(vm)
    with vm.graph.muted():
        try:
            context = vm.call(Context, _need_gradients(vm, args, {}))
            with _noting(reads), backward_reads.watching(vm, backward_reads.in_a_forward(vm, tensors_in(named))):
                vm.call(_without_grad, setup or _ignore, (), {"ctx": context, **named})
            results = result if type(result) is tuple else (result,)
            gradients = tuple(_gradient_for(vm, each) for each in results)
            _interpret_backward(vm, op.name(), backward, context, (), gradients)
        except (Unsupported, Raised) as stop:
            raise (stop if isinstance(stop, Unsupported) and stop.kind == "noted" else why) from None
    if _has_done_more(vm, activity):
        raise why


def _ignore(**named: Any) -> None:
    pass


def _gradient_for(vm: Interpreter, result: Any) -> Any:
    if type(result) is list:
        return [_gradient_for(vm, each) for each in result]
    return vm.call(torch.empty_like, result) if type(result) is Proxy else None
