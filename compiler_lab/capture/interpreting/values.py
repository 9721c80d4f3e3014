"""The few kinds of value that the interpreter holds beside real Python objects.

A list is a list and a module is that module. A tensor is a `Proxy`, and a size that varies is a
`torch.SymInt`. What is left is here.
"""

from __future__ import annotations

import enum
import re
import struct
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from compiler_lab.capture.breaks import Unsupported
    from compiler_lab.capture.guarding.sources import Source


class Marker(enum.Enum):
    NULL = "an empty place on the stack, or an unbound variable"
    MISSING = "no such key or attribute"
    DONE = "the end of an iteration"
    UNHANDLED = "a handler's answer to arguments that it does not cover"

    def __repr__(self) -> str:
        return self.name


NULL, MISSING, DONE, UNHANDLED = Marker


@dataclass(slots=True, eq=False)
class Unread:
    """A variable that nothing has looked at yet. Passing it along needs no guard."""

    value: Any
    source: Source


@dataclass(slots=True, eq=False)
class Varying:
    """An int, float, string or real number of NumPy's that changes between calls, so that no guard fixes its value.

    Arithmetic on it extends its source, which is evaluated afresh in every call.
    """

    value: Any
    source: Source


@dataclass(slots=True, eq=False)
class Later:
    """The result of a call on a tensor's values, such as `loss.item()` or `f"{loss}"`, which is made after the graph.

    It can be printed, stored or returned, and a number can be computed with. If the program does more with it,
    such as branch on it, that call is a break after all.
    """

    function: Any
    args: tuple[Any, ...]
    sample: Any  # What the call gives for a tensor of ones.
    otherwise: Unsupported
    depth: int = 0  # Of the arithmetic that it is made by.
    size: Any = None  # The same number as the graph knows it, once the graph has needed it.
    tensor: Any = None  # In float64,
    whole: Any = None  # and in int64.


class Raised(BaseException):
    """An exception of the interpreted program. The wrapper keeps it apart from faults of our own."""

    def __init__(self, exception: BaseException) -> None:
        self.exception = exception


SYMBOLIC = (Varying, torch.SymInt)

_numpy = sys.modules.get("numpy")  # PyTorch imports it if it is installed.
NUMPY_SCALARS = frozenset(
    kind
    for kind in (_numpy.sctypeDict.values() if _numpy else ())
    if _numpy and issubclass(kind, _numpy.number | _numpy.bool_)
)
CALLABLE_ALIAS: Any = type(Callable[[], None])  # As in the annotations of an inner function.
NUMPY_REALS = frozenset(kind for kind in NUMPY_SCALARS if kind(0).dtype.kind in "iuf" and kind(0).itemsize <= 8)
# Immutable, and equal ones are interchangeable.
LITERALS = set(NUMPY_SCALARS).union(
    [type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented), Marker],
    [torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo],
    [types.UnionType, types.GenericAlias, CALLABLE_ALIAS, re.Pattern],
)
BUILTINS = (types.BuiltinFunctionType, type(re.compile("").match))
C_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)
C_FIELDS = (types.GetSetDescriptorType, types.MemberDescriptorType)
_BY_IDENTITY = (type, types.ModuleType, enum.Enum, types.CodeType, *C_METHODS, *C_FIELDS)


def is_literal(value: Any) -> bool:
    """Whether `value` is immutable data with no identity worth keeping, such as 3, "a" or torch.float32."""
    return type(value) in LITERALS


def is_static(value: Any) -> bool:
    """Whether `value` is part of the program's text, as a class is, so that compiled code may hold on to it."""
    kind = type(value)
    if kind is types.FunctionType:
        return "<" not in value.__code__.co_qualname  # A lambda or an inner function may be a new one in each call.
    if kind is types.BuiltinFunctionType:
        return value.__self__ is None or issubclass(type(value.__self__), _BY_IDENTITY) or _is_pybind(value)
    return issubclass(kind, _BY_IDENTITY) or "__entries" in kind.__dict__  # The mark of a pybind11 enum.


def _is_pybind(function: Any) -> bool:
    return type(function.__self__).__name__.startswith(("PyCapsule", "pybind11"))


def is_constant(value: Any) -> bool:
    """Whether `value` is a literal, is static, or is a tuple of such."""
    kind = type(value)
    if kind is tuple or kind is torch.Size or kind is frozenset:
        return all(map(is_constant, value))
    if kind is slice:
        return is_constant((value.start, value.stop, value.step))
    return is_literal(value) or is_static(value)


def same(a: Any, b: Any) -> bool:
    """Whether two constants are interchangeable. 1, 1.0 and True are not, nor are 0.0 and -0.0; two NaNs are."""
    kind = type(a)
    if kind is not type(b):
        return False
    if kind is int or kind is str:
        return bool(a == b)
    if kind is tuple:
        return len(a) == len(b) and all(map(same, a, b))
    if kind is float:
        return struct.pack("d", a) == struct.pack("d", b)
    if kind is frozenset:
        return same(tuple(a), tuple(b))
    return a is b or bool(a == b and repr(a) == repr(b))


def as_builtin(value: Any) -> Any:
    """An instance of a subclass of str, int or float, such as `torch.__version__`, as code in C sees it."""
    kind = type(value)
    if is_literal(value) or not issubclass(kind, str | int | float):
        return value
    return str.__str__(value) if issubclass(kind, str) else (int if issubclass(kind, int) else float).__pos__(value)


def is_immutable_type(cls: type) -> bool:
    """Whether the class's attributes can never be reassigned, as with most classes written in C."""
    return bool(cls.__flags__ & (1 << 8))


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())
