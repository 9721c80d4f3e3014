"""Operators. On tensors they are nodes, on numbers they are computed, and on anything else they call its methods."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

import torch

from compiler_lab.capture.breaks import Unsupported
from compiler_lab.capture.bytecode.decode import OPERATORS
from compiler_lab.capture.guarding.guards import IS
from compiler_lab.capture.guarding.sources import Source
from compiler_lab.capture.interpreting import polyfills
from compiler_lab.capture.interpreting.values import MISSING, NUMPY_SCALARS, SYMBOLIC, UNHANDLED, Later, Raised
from compiler_lab.capture.recording import transforms
from compiler_lab.capture.semantics import attributes, data, floats, tensors
from compiler_lab.capture.semantics.registry import handles
from compiler_lab.proxy import Proxy

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter

_MIRRORED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le", "eq": "eq", "ne": "ne"}
_IN_PLACE = {
    function: OPERATORS[symbol[:-1]] for symbol, function in OPERATORS.items() if function.__name__.startswith("i")
}


def _name(function: Any) -> str:
    return str(function.__name__).strip("_")


def binary(vm: Interpreter, function: Any, left: Any, right: Any) -> Any:
    if data.is_scalar(left) and data.is_scalar(right):
        return data.compute(vm, function, left, right)
    if Proxy in (type(left), type(right)) and function is not operator.matmul:
        left, right = (_as_operand(floats.from_numpy(vm, each)) for each in (left, right))
    if tensors.is_arithmetic(vm, left, right):
        pure = function if type(left) is Proxy else _IN_PLACE.get(function, function)
        return tensors.call_operator(vm, pure, (left, right), {})
    for owner, name, other in _candidates(vm, function, left, right):
        method = attributes.special(vm, owner, name)
        if method is not MISSING and (result := vm.call(method, other)) is not NotImplemented:
            return result
    if function is operator.eq or function is operator.ne:
        return identical(vm, left, right) is (function is operator.eq)
    kinds = f"a {vm.type_of(left).__name__} and a {vm.type_of(right).__name__}"
    raise Unsupported(f"The operator {_name(function)} is not defined for {kinds}.", "", "fails")


def _as_operand(value: Any) -> Any:
    """A NumPy number leaves arithmetic to the tensor, which takes any but an integer for a float or a complex."""
    if type(value) not in NUMPY_SCALARS:
        return value
    return {"i": int, "u": int, "c": complex}.get(value.dtype.kind, float)(value)


def _candidates(vm: Interpreter, function: Any, left: Any, right: Any) -> list[tuple[Any, str, Any]]:
    """The methods that Python tries, in order. A subclass on the right that has its own goes first."""
    name = _name(_IN_PLACE.get(function, function))
    first, second = vm.type_of(left), vm.type_of(right)
    reflected = f"__{_MIRRORED[name]}__" if name in _MIRRORED else f"__r{name}__"
    tries = [(left, f"__{name}__", right)]
    if first is not second or name in _MIRRORED:
        overrides = first is not second and first in second.__mro__
        overrides = overrides and (
            name in _MIRRORED or attributes.lookup(vm, first, reflected) is not attributes.lookup(vm, second, reflected)
        )
        tries.insert(0 if overrides else 1, (right, reflected, left))
    return [(left, f"__i{name}__", right), *tries] if function in _IN_PLACE else tries


def _register_binary(function: Any) -> None:
    handles(function)(lambda vm, left, right: binary(vm, function, left, right))


def _register_unary(function: Any) -> None:
    @handles(function)
    def unary(vm: Interpreter, value: Any) -> Any:
        if data.is_scalar(value):
            return data.compute(vm, function, value)
        if type(value) is Proxy and function is not operator.index:
            return tensors.call_operator(vm, function, (value,), {})
        return call_special(vm, value, f"__{_name(function)}__")


for _function in OPERATORS.values():
    _register_binary(_function)
for _function in (operator.neg, operator.pos, operator.invert, operator.abs, operator.index, abs):
    _register_unary(_function)


def call_special(vm: Interpreter, value: Any, name: str, *args: Any) -> Any:
    if (method := attributes.special(vm, value, name)) in (MISSING, None):
        raise Unsupported(f"A {vm.type_of(value).__name__} has no {name} method.", "", "fails")
    return vm.dispatch(method, *args)


# Identity and truth.


@handles(operator.is_)
def identical(vm: Interpreter, left: Any, right: Any) -> bool:
    if Later in (type(left), type(right)) and left is not None and right is not None:
        raise (left if type(left) is Later else right).otherwise
    if type(left) in SYMBOLIC or type(right) in SYMBOLIC:
        return left is right or (vm.type_of(left) is vm.type_of(right) and vm.sizes.fix(left) is vm.sizes.fix(right))
    first, second = vm.outside.records.get(id(left)), vm.outside.records.get(id(right))
    if first is None or second is None or first is second or type(first.value) is not type(second.value):
        return left is right
    if not first.source.is_constant or not second.source.is_constant:
        source = Source.call(operator.is_, first.source, second.source, label=f"({first.source} is {second.source})")
        vm.guards.add(IS, source, first.value is second.value)
    return first.value is second.value


@handles(operator.is_not)
def _different(vm: Interpreter, left: Any, right: Any) -> bool:
    return not identical(vm, left, right)


@handles(polyfills.equal)
def _equal_items(vm: Interpreter, left: Any, right: Any) -> Any:
    """A container asks first whether two items are one object, which would fix a size."""
    if vm.type_of(left) is vm.type_of(right) in (int, str):
        return truth(vm, binary(vm, operator.eq, left, right))
    return UNHANDLED


@handles(object.__eq__)
def _same_object(vm: Interpreter, left: Any, right: Any) -> Any:
    return identical(vm, left, right) or NotImplemented


@handles(object.__ne__)
def _not_equal(vm: Interpreter, left: Any, right: Any) -> Any:
    equal = vm.finish(call_special(vm, left, "__eq__", right))
    return equal if equal is NotImplemented else not vm.truth(equal)


@handles(bool, operator.truth)
def truth(vm: Interpreter, value: Any = False) -> bool:
    if type(value) is bool:
        return value
    if data.is_scalar(value):
        return data.compute(vm, bool, value)  # type: ignore[no-any-return]
    if type(value) is Proxy:
        return tensors.truth(vm, value)
    for name in ("__bool__", "__len__"):
        if (method := attributes.special(vm, value, name)) is not MISSING:
            return truth(vm, vm.call(method))
    return True


@handles(operator.not_)
def _not(vm: Interpreter, value: Any) -> bool:
    return not truth(vm, value)


# Items.


@handles(len)
def _len(vm: Interpreter, value: Any) -> Any:
    return data.compute(vm, len, value) if data.is_scalar(value) else call_special(vm, value, "__len__")


def _select_by_sizes(vm: Interpreter, tensor: Proxy, key: Any) -> tuple[Proxy, Any]:
    """A view, and the rest of the key. PyTorch's own subscript would fix an int that is not a constant."""
    parts = list(key) if type(key) is tuple else [key]
    widths = [_dimensions_taken(vm, part) for part in parts]
    ellipses = [position for position, part in enumerate(parts) if part is ...]
    if min(widths, default=0) < 0 or len(ellipses) > 1 or sum(widths) > tensor.ndim:
        return tensor, key
    for position in ellipses:
        widths[position] = tensor.ndim - sum(widths)
    view = tensor
    for position in reversed(range(len(parts))):
        if type(parts[position]) in (*SYMBOLIC, Later):
            view = tensors.call_operator(vm, "select", (view, sum(widths[:position]), parts.pop(position)), {})
    return view, key if view is tensor else tuple(parts)


def _dimensions_taken(vm: Interpreter, part: Any) -> int:
    """By one part of a subscript. Negative for a part that is unusual."""
    if type(part) is Proxy:
        return part.ndim if part.dtype in (torch.bool, torch.uint8) else 1
    kind = type(part.sample) if type(part) is Later else vm.type_of(part)
    return 0 if part is None or part is ... else 1 if kind in (int, slice) else -1


@handles(operator.getitem)
def _get_item(vm: Interpreter, container: Any, key: Any) -> Any:
    if type(container) is Proxy and transforms.is_gathering(vm):
        parts = key if type(key) is tuple else (key,)
        if Proxy in map(type, parts) and all(vm.type_of(part) in (int, torch.Tensor) for part in parts):
            indices = [x if type(x) is Proxy else vm.call(torch.tensor, x, device=container.device) for x in parts]
            return tensors.call_operator(vm, torch.ops.aten.index.Tensor, (container, indices), {})
    if type(container) is Proxy:
        view, rest = _select_by_sizes(vm, container, key)
        is_done = view is not container and not rest
        return view if is_done else tensors.call_operator(vm, operator.getitem, (view, rest), {})
    if issubclass(type(container), type) and attributes.lookup(vm, type(container), "__getitem__") is MISSING:
        return vm.dispatch(vm.call(getattr, container, "__class_getitem__"), key)
    return call_special(vm, container, "__getitem__", key)


@handles(operator.setitem)
def _set_item(vm: Interpreter, container: Any, key: Any, value: Any) -> Any:
    if type(container) is Proxy:
        return tensors.call_operator(vm, operator.setitem, (*_select_by_sizes(vm, container, key), value), {})
    vm.finish(call_special(vm, container, "__setitem__", key, value))
    return None


@handles(operator.delitem)
def _delete_item(vm: Interpreter, container: Any, key: Any) -> None:
    vm.finish(call_special(vm, container, "__delitem__", key))


@handles(operator.contains)
def _contains(vm: Interpreter, container: Any, item: Any) -> bool:
    if (method := attributes.special(vm, container, "__contains__")) is not MISSING:
        return truth(vm, vm.call(method, item))
    if all(attributes.lookup(vm, vm.type_of(container), name) is MISSING for name in ("__iter__", "__getitem__")):
        raise Raised(TypeError(f"argument of type {vm.type_of(container).__name__!r} is not iterable"))
    return vm.call(polyfills.contains, container, item)  # type: ignore[no-any-return]


handles(polyfills.is_in)(lambda vm, item, container: _contains(vm, container, item))
handles(polyfills.not_in)(lambda vm, item, container: not _contains(vm, container, item))
handles(polyfills.compare_and_test)(lambda vm, compare, left, right: truth(vm, binary(vm, compare, left, right)))
