"""Tensor operations on a float that is not a constant: one that keeps changing, or one that comes out of a tensor.

    weight.add_(step, alpha=-rate)   ->   weight.add_(step * rate_as_a_tensor)

The operation is recorded in a form that takes a tensor of no dimensions in the float's place. Where it has none,
`settings` may write it out. Otherwise a float that changes is fixed by a guard, and one that comes out of a
tensor is a graph break.
"""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from compiler_lab import internals
from compiler_lab.capture.interpreting.values import NUMPY_REALS, UNHANDLED, Later, Varying, words
from compiler_lab.capture.recording.counters import is_of_a_count
from compiler_lab.capture.semantics import numbers
from compiler_lab.proxy import Proxy

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_HOMES = ("torch", "torch.nn.functional", "_operator")
_ARITHMETIC = words("add sub mul div truediv true_divide subtract multiply divide")
_COMPARISONS = words("lt le gt ge eq ne")
_PLACING = words("clamp clamp_min clamp_max clip masked_fill fill where")  # The number itself ends up in the result.
_HALVES = (torch.float16, torch.bfloat16)
_FITS_EVERY_FLOAT = 6e4  # Given a number, PyTorch refuses to place one that the dtype cannot hold.


def is_unfixed(vm: Interpreter, value: Any) -> bool:
    if type(value) is Varying and type(value.value) is float:
        may_vary = vm.options.dynamic is not False or vm.counters.in_a_step
        return may_vary and vm.outside.varies(value.value, value.source)
    return type(value) is Later and type(value.sample) is float


def from_numpy(vm: Interpreter, value: Any) -> Any:
    """One of NumPy's numbers that keeps changing, as the int or the float that PyTorch takes it for."""
    if type(value) is not Varying or type(value.value) not in NUMPY_REALS:
        return value
    return vm.call(float if value.value.dtype.kind == "f" else int, value)


def call(vm: Interpreter, target: Any, name: str, args: Args, kwargs: Kwargs) -> Any:
    """`target` is a function, or the name of a method. UNHANDLED if no tensor can stand for its floats."""
    function = getattr(Tensor, target) if isinstance(target, str) else target
    if not isinstance(target, str) and target.__module__ not in _HOMES:  # A custom operator may have any name.
        return UNHANDLED
    if name.startswith("_foreach_"):
        return _for_each(vm, name.removeprefix("_foreach_"), args, kwargs)
    floats = [value for value in (*args, *kwargs.values()) if is_unfixed(vm, value)]
    is_augmented = function in numbers.IN_PLACE
    plain = name[1:] if is_augmented else name.strip("_")
    in_place = is_augmented or name == f"{plain}_" or kwargs.get("inplace") is True
    if plain in _FILLED:
        return _filled(vm, plain, floats[0], args, kwargs)
    tensors = [value for value in args[plain == "where" :] if type(value) is Proxy]
    if not tensors or tensors[0].device.type not in ("cpu", "cuda") or "out" in kwargs:
        return UNHANDLED
    with vm.graph.spelling_out(name):
        return _on_tensors(vm, function, plain, in_place, args, kwargs, tensors)


def _on_tensors(
    vm: Interpreter, function: Any, plain: str, in_place: bool, args: Args, kwargs: Kwargs, tensors: list[Proxy]
) -> Any:
    like = tensors[0]
    if plain in _COMPARISONS | _ARITHMETIC and len(args) == 2 and not kwargs:
        if like.is_complex() and (plain in _COMPARISONS or like.dtype is torch.complex32):
            return UNHANDLED
        if in_place and not (like.is_floating_point() or like.is_complex()):
            return UNHANDLED
    elif plain in _PLACING and set(kwargs) <= {"min", "max", "value", "other"}:
        given = [*args, *kwargs.values()]
        if not like.is_floating_point() or not all(_may_place(vm, value, like.dtype) for value in given):
            return UNHANDLED
    elif rewritten := _rewritten(vm, plain, args, kwargs, tensors):
        if in_place and plain == "pow":  # Its gradient needs the old value.
            return UNHANDLED
        result = _with_tensors(vm, *rewritten, {}, like, widens=like.element_size() < 4)
        return vm.call(Tensor.copy_, like, result) if in_place else result
    else:
        return UNHANDLED
    if plain in _ARITHMETIC and like.is_floating_point() and like.element_size() < 4:
        result = _with_tensors(vm, getattr(torch, plain.replace("truediv", "div")), args, {}, like, widens=True)
        return vm.call(Tensor.copy_, like, result) if in_place else result
    return _with_tensors(vm, function, args, kwargs, like, widens=False)


def _for_each(vm: Interpreter, name: str, args: Args, kwargs: Kwargs) -> Any:
    """An operation on lists of tensors, as the method of that name on each."""
    lists = [vm.outside.contents(arg) for arg in args if type(arg) in (list, tuple)]
    if name.removesuffix("_") not in {*_ARITHMETIC, *_FORMS} or len(set(map(len, lists))) != 1 or not lists[0]:
        return UNHANDLED
    if any(type(x) is not Proxy or (x.requires_grad and vm.call(torch.is_grad_enabled)) for x in lists[0]):
        return UNHANDLED
    rest = args[len(lists) :]
    if name.startswith("addc") and len(rest) == 1:  # The methods take it only by name.
        kwargs, rest = {"value": args[-1], **kwargs}, ()
    results = tuple(vm.call(getattr(Tensor, name), *tensors, *rest, **kwargs) for tensors in zip(*lists, strict=True))
    return args[0] if name.endswith("_") else results


def _with_tensors(vm: Interpreter, function: Any, args: Args, kwargs: Kwargs, like: Proxy, widens: bool) -> Any:
    """A number keeps float32's precision beside 16-bit floats, and a tensor would not, so those are widened."""
    dtype = like.dtype.to_real() if like.is_floating_point() or like.is_complex() else torch.get_default_dtype()

    def operand(value: Any) -> Any:
        if type(value) is Proxy or value is None:
            return vm.call(Tensor.float, value) if widens and value is not None else value
        wanted = torch.float32 if widens else dtype
        if vm.counters.in_a_step and type(value) is Varying and type(value.value) is float:
            return vm.counters.as_tensor(value, like.device, wanted)
        number = numbers.as_tensor(vm, value) if type(value) is Later else numbers.constant(vm, value, like.device)
        return vm.call(Tensor.to, number, like.device, wanted)

    result = vm.call(function, *map(operand, args), **{key: operand(value) for key, value in kwargs.items()})
    return vm.call(Tensor.to, result, dtype) if widens else result


def _may_place(vm: Interpreter, value: Any, dtype: torch.dtype) -> bool:
    if type(value) is Later:
        return value.function is Tensor.item and value.args[0].dtype is dtype
    if type(value) is Proxy:
        return value.dtype in (dtype, torch.bool)
    if vm.type_of(value) in (int, float):
        return vm.truth(vm.call(operator.lt, vm.call(abs, value), _FITS_EVERY_FLOAT))
    return value is None


# Operations that take no tensor there, written with ones that do.


def _leaky_relu(x: Tensor, slope: Tensor) -> Tensor:
    return torch.where(x > 0, x, x * slope)


def _lerp_from_the_start(start: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    return start + weight * (end - start)


# By name: how many tensors come first, the name of the float, and the same operation on tensors alone.
_FORMS: dict[str, tuple[int, str, Any]] = {
    "add": (2, "alpha", lambda x, y, alpha: x + y * alpha),
    "sub": (2, "alpha", lambda x, y, alpha: x - y * alpha),
    "addcmul": (3, "value", lambda x, a, b, value: x + value * a * b),
    "addcdiv": (3, "value", lambda x, a, b, value: x + value * a / b),
    "lerp": (2, "weight", torch.lerp),
    "pow": (1, "exponent", torch.pow),
    "leaky_relu": (1, "negative_slope", _leaky_relu),
}


def _rewritten(vm: Interpreter, name: str, args: Args, kwargs: Kwargs, tensors: list[Proxy]) -> tuple[Any, Args] | None:
    count, keyword, function = _FORMS.get(name, (-1, "", None))
    dtype = tensors[0].dtype
    if name == "pow" and len(args) == 2 and args[1] is tensors[0] and not kwargs and dtype.is_floating_point:
        return (torch.pow, args) if dtype.itemsize >= 4 and _may_place(vm, args[0], dtype) else None
    if (
        name in ("add", "sub")
        and len(tensors) == 2
        and dtype is torch.float32
        and tensors[1].dtype in _HALVES
        and tensors[0].ndim
    ):
        tensors = [tensors[0], vm.call(Tensor.float, tensors[1])]
    if len(tensors) != count or not dtype.is_floating_point or any(x.dtype is not dtype for x in tensors):
        return None
    rest = [*args[count:], *(value for key, value in kwargs.items() if key == keyword)]
    if name == "leaky_relu" and rest[1:] == [False]:  # As its module passes `inplace`.
        del rest[1]
    if len(rest) != 1 or not set(kwargs) <= {keyword, "inplace"} or not is_unfixed(vm, number := rest[0]):
        return None
    if dtype.itemsize < 4 and name in ("pow", "addcmul", "addcdiv") and vm.call(internals.is_any_autocast_enabled):
        return None  # Autocast may choose another dtype for these.
    if type(number) is Varying and not _may_place(vm, number, dtype):
        return None
    if name == "pow" and (type(number) is Later or vm.truth(vm.call(operator.eq, vm.call(abs, number), 0.5))):
        return None  # Given the number, PyTorch takes a square root, which differs for -0.0 and -inf.
    if name == "lerp" and vm.counters.in_a_step and type(number) is Varying and not is_of_a_count(number):
        if vm.truth(vm.call(operator.lt, vm.call(abs, number), 0.5)):  # PyTorch's choice, which would cost a launch.
            return _lerp_from_the_start, (*tensors, number)
        return _lerp_from_the_start, (*tensors[::-1], vm.call(operator.sub, 1, number))
    return function, (*tensors, number)


# Operations that make a tensor of the number: how many arguments come before it, and the same without it.
_FILLED: dict[str, tuple[int, Any]] = {
    "full": (1, torch.empty),
    "full_like": (1, torch.empty_like),
    "new_full": (2, Tensor.new_empty),
}


def _filled(vm: Interpreter, name: str, number: Any, args: Args, kwargs: Kwargs) -> Any:
    count, make = _FILLED[name]
    if len(args) != count + 1 or args[count] is not number or not set(kwargs) <= {"dtype", "device"}:
        return UNHANDLED
    return vm.call(Tensor.fill_, vm.call(make, *args[:count], **kwargs), number)
