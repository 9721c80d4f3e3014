"""Functions that a compiler has wrapped: ours or torch.compile's, compiled or disabled.

A compiled one is unwrapped and inlined. A disabled one is a break, and nothing beneath it is captured.
They are known by their code, since `functools.wraps` copies their attributes to whatever wraps them in turn.
"""

from __future__ import annotations

import sys
from types import FunctionType
from typing import TYPE_CHECKING, Any

from compiler_lab.capture.breaks import Unsupported, is_library
from compiler_lab.capture.interpreting.values import UNHANDLED
from compiler_lab.capture.semantics.checkpoints import CHECKPOINT
from compiler_lab.capture.semantics.registry import handles

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter

_OUR_WRAPPERS = "compiler_lab.capture.callables"
# What a checkpoint runs again in the backward pass must save the same tensors as it did the first time.
_AUTOGRAD = ("torch.autograd", "torch.autograd.graph", "torch.utils.checkpoint")
_TRANSFORMS = ("torch._functorch.apis", "torch._functorch.eager_transforms")  # They must see each operator.
_ENABLE_IT = "Remove the disable decorator to capture it."
_NOTE = "{} is wrapped by torch.compile. It was unwrapped, and captured with its caller."


def _is_dynamos(function: FunctionType) -> bool:
    home = function.__globals__.get("__name__") or ""
    return home.startswith("torch._dynamo") or home == "torch._compile"


def _is_ours(function: FunctionType) -> bool:
    return function.__globals__.get("__name__") == _OUR_WRAPPERS and function.__code__.co_name in (
        "compiled",
        "disabled",
    )


def is_compiled(function: FunctionType) -> bool:
    return function.__code__.co_name == "compiled" and _is_ours(function)


def stops_the_hook(function: FunctionType) -> bool:
    """Whether the frame hook must leave alone all that `function` calls."""
    is_an_operator = function.__code__.co_name in ("__torch_dispatch__", "__torch_function__")
    return is_an_operator or is_wrapper(function) or function.__globals__.get("__name__") in _AUTOGRAD + _TRANSFORMS


def name_of_region(function: FunctionType) -> str | None:
    """If it is a checkpoint or a transformed function, in which the frame hook leaves the user's modules eager."""
    if function.__module__ == CHECKPOINT[0] and function.__name__.startswith(CHECKPOINT[1]):
        return function.__name__
    outer, is_made, _ = function.__code__.co_qualname.partition(".<locals>")
    return outer if is_made and function.__globals__.get("__name__") in _TRANSFORMS else None


def disabled_alone(function: FunctionType) -> Any:
    """The code that `torch.compiler.disable(..., recursive=False)` was given, if `function` is its wrapper."""
    if function.__code__.co_name != "nonrecursive_disable_wrapper" or not _is_dynamos(function):
        return None
    return getattr(vars(function).get("__wrapped__"), "__code__", None)


def is_wrapper(function: FunctionType) -> bool:
    return _is_ours(function) or _is_dynamos(function)


def unwrap_torch_compile(target: Any) -> Any:
    """What `torch.compile` was given, if it made `target`."""
    if type(target).__module__.startswith("torch._dynamo") and "_orig_mod" in getattr(target, "_modules", ()):
        return unwrap_torch_compile(target._orig_mod)
    if type(target) is FunctionType and _is_dynamos(target) and not _is_disabled(target):
        return unwrap_torch_compile(inner) if (inner := vars(target).get("_torchdynamo_orig_callable")) else target
    return target


def _is_disabled(function: FunctionType) -> bool:
    if _is_ours(function):
        return function.__code__.co_name == "disabled"
    by_name = "disable" in function.__code__.co_qualname.lower() and "<locals>" in function.__code__.co_qualname
    return by_name and _is_dynamos(function)


def call_wrapper(vm: Interpreter, function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not is_wrapper(function):
        return UNHANDLED
    vm.call(getattr, function, "__code__")
    home = function.__module__ or ""  # That of what it wraps.
    if _is_disabled(function) and (home, function.__qualname__) == CHECKPOINT:
        return vm.dispatch(vm.call(getattr, function, "__wrapped__"), *args, **kwargs)
    if _is_disabled(function) and is_library(getattr(sys.modules.get(home), "__file__", None) or ""):
        raise Unsupported(f"{home.partition('.')[0]} has disabled compilation for its {function.__name__}.")
    if _is_disabled(function):
        raise Unsupported(f"Compilation is disabled for {function.__name__}.", _ENABLE_IT)
    if _is_ours(function):
        return vm.dispatch(vm.call(getattr, function, "__wrapped__"), *args, **kwargs)
    if "_torchdynamo_orig_callable" not in vars(function):
        return UNHANDLED
    vm.notes.append(_NOTE.format(function.__name__))
    return vm.dispatch(vm.call(getattr, function, "_torchdynamo_orig_callable"), *args, **kwargs)


@handles(("torch._dynamo.eval_frame", "OptimizedModule.__call__"))
def _call_optimised_module(vm: Interpreter, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    module = vm.call(getattr, wrapper, "_orig_mod")
    if vm.type_of(vm.call(getattr, wrapper, "dynamo_ctx")).__name__ == "DisableContext":
        raise Unsupported(f"Compilation is disabled for this {type(module).__name__}.", _ENABLE_IT)
    vm.notes.append(_NOTE.format(type(module).__name__))
    return vm.dispatch(module, *args, **kwargs)
