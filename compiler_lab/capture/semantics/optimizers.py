"""The optimizers of `torch.optim`. Capture interprets their own code, in its plain form of one parameter at a time.

Three things make that one graph, which a schedule does not compile again:

- CPython makes any missing state first, so the first step is like the rest.
- Every float that the step reads is an input from the start.
- Step counts stay on the host (see `counters`), and so does the arithmetic on them and on the learning rate.
"""

from __future__ import annotations

import inspect
import weakref
from types import FunctionType
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import SGD, Optimizer

from compiler_lab.capture.breaks import Unsupported
from compiler_lab.capture.interpreting import calls
from compiler_lab.capture.interpreting.values import UNHANDLED, Raised
from compiler_lab.capture.semantics import wrappers
from compiler_lab.capture.semantics.registry import always, handles
from compiler_lab.proxy import Proxy

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter

_HOME = "torch.optim.optimizer"
_DECORATED = _HOME, "_use_grad_for_differentiable.<locals>._use_grad"
_prepared: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def _is_pytorchs(function: Any) -> bool:
    return type(function) is FunctionType and function.__globals__.get("__name__", "").startswith("torch.optim.")


def is_step(function: FunctionType) -> bool:
    """One decorator is on the `step` of most of PyTorch's optimizers, and a user may put it on their own."""
    is_decorator = (function.__globals__.get("__name__"), function.__code__.co_qualname) == _DECORATED
    return is_decorator or (function.__code__.co_name == "step" and _is_pytorchs(function))


def call_step(vm: Interpreter, function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if vm.counters.in_a_step:
        return _call_within_step(vm, function, args, kwargs)
    if not is_step(function) or not args:
        return UNHANDLED
    vm.outside.fix_identity(function)
    if function.__code__.co_name != "step":
        step = vm.outside.adopt(inspect.getclosurevars(function).nonlocals["func"])
        return vm.dispatch(_in_its_grad_mode, step, *args, **kwargs)
    has_the_usual_form = isinstance(args[0], Optimizer) and hasattr(type(args[0]), "_init_group")
    return vm.dispatch(_step, function, *args, **kwargs) if has_the_usual_form else UNHANDLED


def _in_its_grad_mode(step: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    with torch.set_grad_enabled(optimizer.defaults["differentiable"]):
        return step(optimizer, *args, **kwargs)


def _step(step: Any, optimizer: Any, /, closure: Any = None) -> Any:
    with torch.enable_grad():
        loss = None if closure is None else closure()
    _make_state(optimizer)
    _update(step, optimizer)
    return loss


def _make_state(optimizer: Any) -> None:
    groups, state = optimizer.param_groups, optimizer.state
    if optimizer in _prepared and len(state) >= sum([len(group["params"]) for group in groups]):
        return
    if not _is_pytorchs(gather := inspect.unwrap(type(optimizer)._init_group)) or "_init_group" in vars(optimizer):
        return  # The program's own may do anything, so it is called only in its turn.
    for group in groups:
        is_stateless = isinstance(optimizer, SGD) and not group["momentum"]
        new = [] if is_stateless else [p for p in group["params"] if p.grad is not None and not state.get(p)]
        if new or optimizer not in _prepared:
            gather(optimizer, group, *([] for _ in range(gather.__code__.co_argcount - 2)))
        for param in new if isinstance(optimizer, SGD) and not group["differentiable"] else ():
            if not param.grad.is_sparse:
                state[param]["momentum_buffer"] = _first_momentum(param, group)
    _prepared.add(optimizer)


def _first_momentum(param: Any, group: dict[str, Any]) -> Any:
    """SGD starts from the whole gradient. This is the buffer from which any later step would come to the same."""
    if not group["dampening"]:
        return torch.zeros_like(param.grad)
    gradient = (-param.grad if group["maximize"] else param.grad) + param * group["weight_decay"]
    return gradient * (group["dampening"] / group["momentum"])


@handles(_make_state)
def _between_graphs(vm: Interpreter, optimizer: Any) -> Any:
    raise Unsupported("The optimizer makes its state.", "", "quiet", vm.step)


def _update(step: Any, optimizer: Any) -> None:
    step(optimizer)


@handles(_update)
def _capture_update(vm: Interpreter, step: Any, optimizer: Any) -> None:
    """It is captured whole, or else CPython runs it whole."""
    eagerly = vm.between_graphs(f"{type(optimizer).__name__}.step", "{}")
    eagerly.keeps_guards = True
    try:
        with vm.counters.step():
            vm.finish(calls.inline(vm, step, (optimizer,), {}))
    except (Unsupported, Raised) as stop:
        cause = stop.reason.rstrip(".") if isinstance(stop, Unsupported) else "it raises an exception"
        eagerly.reason = eagerly.reason.replace("{}", cause[0].lower() + cause[1:])
        raise eagerly from None


def _call_within_step(vm: Interpreter, function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if wrappers.is_wrapper(function) and _is_pytorchs(vars(function).get("__wrapped__")):  # Dynamo has patched it.
        return vm.dispatch(vm.call(getattr, function, "__wrapped__"), *args, **kwargs)
    if "foreach" not in kwargs or not _is_pytorchs(function):
        return UNHANDLED
    # The update of one group, which chooses among PyTorch's implementations.
    params, counts = (vm.outside.contents(args[position]) if args else list[Any]() for position in (0, -1))
    if kwargs.get("differentiable"):
        raise Unsupported("It is differentiable.")
    if kwargs.get("fused") and (kwargs.get("grad_scale") is not None or kwargs.get("found_inf") is not None):
        raise Unsupported("Its fused kernel also undoes a gradient scaler's work.")
    if kwargs.get("fused") and not all(param.is_cpu and param.element_size() >= 4 for param in params):
        raise Unsupported("On a GPU and for 16-bit floats, PyTorch's fused kernel is the faster or the more exact.")
    changed = dict.fromkeys(kwargs.keys() & {"foreach", "fused"}, False)
    if "capturable" in kwargs and any(type(count) is Proxy and not count.is_cpu for count in counts):
        changed["capturable"] = True  # It then reads no value back from the device.
    vm.counters.begin_group(on_the_host=not (kwargs | changed).get("capturable"))
    return calls.inline(vm, function, args, kwargs | changed)


@handles((_HOME, "_to_scalar"))
def _read_setting(vm: Interpreter, x: Any) -> Any:
    """A learning rate may be a tensor."""
    return vm.counters.read(x, anywhere=True)


always(None, *[(_HOME, f"Optimizer._{kind}_graph_capture_health_check") for kind in ("cuda", "accelerator")])
