"""Plain data: values that a built-in function can be given as they are, because no user's code hides in them."""

from __future__ import annotations

import operator
from collections import OrderedDict
from types import FunctionType
from typing import TYPE_CHECKING, Any

import torch

from compiler_lab.capture.breaks import Unsupported
from compiler_lab.capture.interpreting.values import SYMBOLIC, UNHANDLED, Later, Raised, is_literal, is_static
from compiler_lab.capture.semantics import attributes, numbers
from compiler_lab.internals import OpOverload, OpOverloadPacket
from compiler_lab.proxy import Proxy

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter

_COLLECTIONS = (tuple, list, torch.Size, set, frozenset)
_MAPPINGS = (dict, OrderedDict)
_DEEPEST = 20  # Also stops at a container that holds itself.


def is_scalar(value: Any) -> bool:
    return type(value) in SYMBOLIC or is_literal(value) or numbers.is_number(value)


def is_plain(vm: Interpreter, value: Any, symbolic: bool = True, depth: int = 0) -> bool:
    """Unless `symbolic`, a number that changes between calls does not count as plain."""
    kind = type(value)
    if kind in _COLLECTIONS:
        parts = vm.outside.contents(value)
    elif kind in _MAPPINGS:
        parts = vm.outside.contents(value).items()
    elif kind is slice:
        parts = (value.start, value.stop, value.step)
    else:
        return symbolic if kind in SYMBOLIC else is_literal(value) or is_static(value)
    return depth < _DEEPEST and all(is_plain(vm, part, symbolic, depth + 1) for part in parts)


def plain(vm: Interpreter, value: Any) -> Any:
    """A copy of a value that `is_plain`, with guards fixing the numbers in it."""
    kind = type(value)
    if kind in _COLLECTIONS and kind is not frozenset:
        return kind([plain(vm, item) for item in vm.outside.contents(value)])
    if kind in _MAPPINGS:
        return kind({key: plain(vm, item) for key, item in vm.outside.contents(value).items()})
    if kind is slice:
        return slice(*plain(vm, (value.start, value.stop, value.step)))
    return vm.sizes.fix(value)


def compute(vm: Interpreter, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The result of a pure function on plain data, or UNHANDLED if an argument is anything else."""
    if all(map(is_scalar, args)) and not kwargs:
        kinds = set(map(type, args))
        changing = Later not in kinds and not kinds.isdisjoint(SYMBOLIC)
        if changing and (result := vm.sizes.compute(function, args)) is not UNHANDLED:
            return result
        if (unknown := next(filter(vm.sizes.is_unknown, args), None)) is not None:
            if (result := numbers.compute(vm, function, args)) is None:
                raise vm.sizes.break_for(unknown)
            return result
        return vm.native(function, *map(vm.sizes.fix, args))
    if not is_plain(vm, args) or not is_plain(vm, kwargs):
        return UNHANDLED
    return vm.native(function, *plain(vm, args), **plain(vm, kwargs))


def as_key(vm: Interpreter, value: Any) -> Any:
    """`value` in a form that a real dictionary or set can hash and compare."""
    kind = type(value)
    if kind is str or is_literal(value) or is_static(value) or kind is frozenset or kind is Proxy:
        return value
    if kind in SYMBOLIC:
        return vm.sizes.fix(value)
    hash_method = attributes.lookup(vm, vm.type_of(value), "__hash__")
    if hash_method is None:
        raise Raised(TypeError(f"unhashable type: {kind.__name__!r}"))
    if hash_method is tuple.__hash__ or kind is torch.Size:
        parts = [as_key(vm, item) for item in value]
        return kind(parts) if kind is torch.Size else tuple.__new__(kind, parts)
    if kind in (FunctionType, OpOverload, OpOverloadPacket) or (
        hash_method is object.__hash__ and attributes.lookup(vm, kind, "__eq__") is object.__eq__
    ):
        vm.outside.compared.add(kind)
        return value
    raise Unsupported(
        f"A {kind.__name__} is used as a key, and has a hash of its own.", "Use a string or a tuple as the key."
    )


def as_index(vm: Interpreter, value: Any) -> Any:
    """`value` as a real int or slice, for use on a list or a tuple."""
    if type(value) is slice:
        return slice(*(None if part is None else as_index(vm, part) for part in (value.start, value.stop, value.step)))
    if type(value) in SYMBOLIC or is_literal(value):
        return vm.sizes.fix(value)
    return vm.sizes.fix(vm.call(operator.index, value))
