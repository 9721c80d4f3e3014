"""Functions and methods that are written in C and have no handler of their own.

A pure one is computed, and a question about PyTorch's state is asked again by the guards. Any other is a break.
"""

from __future__ import annotations

import itertools
import re
from collections import OrderedDict
from types import GenericAlias, MethodWrapperType, UnionType
from typing import TYPE_CHECKING, Any

import torch

from compiler_lab import internals
from compiler_lab.capture.breaks import MOVE_IT, Unsupported
from compiler_lab.capture.history import Cause
from compiler_lab.capture.interpreting import polyfills
from compiler_lab.capture.interpreting.values import (
    C_METHODS,
    SYMBOLIC,
    UNHANDLED,
    as_builtin,
    is_constant,
    is_literal,
    is_static,
)
from compiler_lab.capture.semantics import attributes, containers, data, iteration, tensors
from compiler_lab.capture.semantics.registry import calls

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_PURE_MODULES = ("math", "cmath", "_bisect", "_struct", "unicodedata", "_string", "_codecs")
_NUMBERS = (int, float, complex, bool)
_PURE_CLASSES = (*_NUMBERS, str, bytes, range, slice, type(None), re.Pattern, re.Match, GenericAlias, UnionType)
_PURE_CLASSES += (torch.dtype, torch.device, torch.finfo, torch.iinfo, torch.layout, torch.memory_format)  # type: ignore[assignment]
_CONTAINERS = (*containers.SEQUENCES, *containers.MAPPINGS, *containers.SETS, *containers.VIEWS)
_QUESTION = re.compile(r"_?(cuda_|xpu_|mps_|accelerator_|jit_)?(is|has|get|are|len|can)[_A-Z]")
_BUILTIN_QUESTIONS = ("getpid", "get_ident", "getrecursionlimit", "gettrace", "getprofile")
_BINARY_METHOD = re.compile(
    r"__(r?(add|sub|mul|truediv|floordiv|mod|pow|matmul|and|or|xor|[lr]shift)|eq|ne|[lg][te])__"
)

_HINTS = {
    "numpy": "Use the torch function of the same name, so that the values stay in the graph.",
    "_random": "Draw random numbers with torch, or draw them outside the compiled function and pass them in.",
    "time": "Time the compiled function from outside.",
}


def refuse(function: Any) -> Unsupported:
    owner = getattr(function, "__objclass__", None) or getattr(function, "__self__", None)
    owner = owner if isinstance(owner, type) else None
    module = (owner or function).__module__ or ""
    name = f"{owner.__name__ if owner else module}.{function.__name__}".removeprefix("builtins.").lstrip(".")
    reason = f"This calls {name}, which is written in C, so capture cannot see what it does with these arguments."
    cause = cause_in_numpy(function) if module == "numpy" or function is torch.from_numpy else "other"
    return Unsupported(reason, _HINTS.get(module.partition(".")[0], MOVE_IT), cause=cause)


def cause_in_numpy(function: Any) -> Cause:
    """All of NumPy only computes, but for what writes a file or calls a function back."""
    does_more = function.__name__.startswith(("save", "tofile", "dump", "apply_", "piecewise", "fromfunction", "pad"))
    return "other" if does_more or function.__name__.endswith("(vectorized)") else "value"


def call_builtin(vm: Interpreter, function: Any, args: Args, kwargs: Kwargs) -> Any:
    result, module, name = UNHANDLED, function.__module__ or "", function.__name__
    if not is_static(function):
        raise refuse(function)
    is_question = (module.startswith("torch") and _QUESTION.match(name)) or name in _BUILTIN_QUESTIONS
    if module in _PURE_MODULES or function.__self__ in _PURE_CLASSES or name == "__class_getitem__":
        result = data.compute(vm, function, *args, **kwargs)
    elif name == "fromkeys" and function.__self__ in (dict, OrderedDict):
        result = function([data.as_key(vm, key) for key in iteration.items(vm, args[0])], *args[1:], **kwargs)
    elif name == "from_iterable" and function.__self__ is itertools.chain:
        result = vm.dispatch(polyfills.flatten, *args)
    elif is_question and not kwargs and is_constant(args) and is_constant(vm.native(function, *args)):
        result = vm.sizes.fix(vm.outside.query(function, *args))
    if result is UNHANDLED:
        raise refuse(function)
    return result


@calls(*C_METHODS)
def _call_method(vm: Interpreter, method: Any, args: Args, kwargs: Kwargs) -> Any:
    result = _try_method(vm, method, args, kwargs) if args else UNHANDLED
    if result is UNHANDLED:
        is_class = args and issubclass(type(args[0]), type) and method.__name__ == "__call__"
        raise Unsupported(f"This makes a {args[0].__name__}, which is written in C.") if is_class else refuse(method)
    return result


@calls(MethodWrapperType)
def _call_wrapper(vm: Interpreter, method: Any, args: Args, kwargs: Kwargs) -> Any:
    raise refuse(method)


def _try_method(vm: Interpreter, method: Any, args: Args, kwargs: Kwargs) -> Any:
    home, name, target = method.__objclass__, method.__name__, args[0]
    if name == "__getattribute__":
        return attributes.getattribute(vm, method, *args)
    if name in ("__setattr__", "__delattr__"):
        return attributes.write(vm, method, *args)
    if home is internals.TensorBase:
        return tensors.call_method(vm, method, name, args, kwargs)
    if home in _CONTAINERS:
        return containers.call_method(vm, method, *args, **kwargs)
    if name == "__next__":
        return iteration.advance_builtin(vm, target)
    if name == "__iter__" and hasattr(home, "__next__"):
        return target
    if name == "__get__":
        return attributes.bind(vm, target, args[1], vm.type_of(args[1])) if args[1] is not None else UNHANDLED
    if issubclass(home, BaseException):
        return _call_on_exception(vm, method, args, kwargs)
    if _BINARY_METHOD.fullmatch(name) and name != "__mod__" and (home is object or not _is_simple(args[-1])):
        return NotImplemented if home in _PURE_CLASSES or home in (object, type) else UNHANDLED
    if home is re.Match and vm.outside.record(target) is None and is_constant(args[1:]):
        return vm.native(method, *args, **kwargs)
    if home in _PURE_CLASSES or home.__module__ == "numpy" or (is_static(target) and name in _ON_STATICS):
        return data.compute(vm, method, *map(_as_builtin, args), **kwargs)
    return UNHANDLED


def _as_builtin(value: Any) -> Any:
    return value if is_static(value) else as_builtin(value)


_ON_STATICS = ("__eq__", "__ne__", "__hash__", "__repr__", "__or__", "__ror__", "__subclasscheck__", "mro")


def _is_simple(value: Any) -> bool:
    return is_literal(_as_builtin(value)) or is_static(value) or type(value) in SYMBOLIC


def _call_on_exception(vm: Interpreter, method: Any, args: Args, kwargs: Kwargs) -> Any:
    error, name = args[0], method.__name__
    if name in ("__init__", "add_note") and vm.outside.record(error) is None:
        keeps_them_unseen = method.__objclass__.__basicsize__ == BaseException.__basicsize__
        if keeps_them_unseen or data.is_plain(vm, args[1:], symbolic=False):
            return vm.native(method, *args, **kwargs)
    if name in ("__str__", "__repr__") and type(error).__basicsize__ <= ImportError.__basicsize__:
        parts = vm.call(getattr, error, "args")
        if data.is_plain(vm, parts) and not isinstance(error, OSError | SyntaxError | UnicodeError):
            return vm.native(method, method.__objclass__.__new__(type(error), *data.plain(vm, parts)))
    return UNHANDLED
