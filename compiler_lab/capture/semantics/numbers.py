"""Python's arithmetic on numbers that come out of tensors, such as `count.item() + 1`.

The result is another `Later`, worked out by Python after the graph. Only if it reaches a tensor operation does the
graph work it out too: an int as a data-dependent size, and a float as a float64 tensor of no dimensions.
An int on its way to a float is worked out in int64, since float64 would lose the difference of two timestamps.
"""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING, Any

import torch

from compiler_lab.capture.interpreting.values import Later, Varying, words
from compiler_lab.capture.recording import assertions
from compiler_lab.proxy import Proxy

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter

_DEEPEST = 64  # Operations in one number. Each is a nested call when the code is written.
_SURELY_FITS, _SMALL_FACTOR = 0.999 * 2.0**63, 1 << 24  # For an int that float64 has estimated.
IN_PLACE = {getattr(operator, f"i{name}"): getattr(operator, name) for name in words("add sub mul truediv pow mod")}
IN_PLACE[operator.ifloordiv] = operator.floordiv
_KEEP_THE_TYPE = (operator.add, operator.sub, operator.mul, operator.neg, operator.abs, abs, min, max)
_GIVE_FLOATS = (operator.truediv, float, math.sqrt, math.log, math.exp, operator.pow, pow)
_ROUND = {int: torch.trunc, math.floor: torch.floor, math.ceil: torch.ceil, round: torch.round}
_ON_TENSORS: dict[Any, Any] = {
    **_ROUND,
    **{math.sqrt: torch.sqrt, math.log: torch.log, math.exp: torch.exp, pow: torch.pow, float: torch.clone},
    min: lambda a, b: torch.where(b < a, b, a),  # As Python's, which keeps the first when either is NaN.
    max: lambda a, b: torch.where(b > a, b, a),
}


def is_number(value: Any) -> bool:
    return type(value) is Later and type(value.sample) in (bool, int, float)


def compute(vm: Interpreter, function: Any, args: tuple[Any, ...]) -> Later | None:
    """None if `function` is not one that can wait. One that could raise has the graph check that it does not."""
    function = IN_PLACE.get(function, function)
    kinds = [type(arg.sample) if type(arg) is Later else vm.type_of(arg) for arg in args]
    if not set(kinds) <= {bool, int, float} or (kind := _type_of_result(function, args, kinds)) is None:
        return None
    why = max((vm.sizes.break_for(arg) for arg in args if vm.sizes.is_unknown(arg)), key=lambda why: why.step or 0)
    depth = 1 + max(arg.depth if type(arg) is Later else 0 for arg in args)
    if depth > _DEEPEST:
        raise why
    result = Later(function, args, kind(1), why, depth)
    if _may_raise(function, args, kinds):
        with vm.graph.spelling_out(function):
            assertions.check(vm, vm.call(operator.lt, vm.call(abs, as_tensor(vm, result)), _limit(kind)), True)
    return result


def _type_of_result(function: Any, args: tuple[Any, ...], kinds: list[type]) -> type | None:
    is_unary = function in (operator.neg, operator.abs, abs, float, math.sqrt, math.log, math.exp, *_ROUND)
    if len(args) != (1 if is_unary else 2):
        return None
    if function in (min, max) and (kinds[0] is not kinds[1] or bool in kinds):
        return None  # Either may be what it returns.
    if function in (operator.floordiv, operator.mod):
        return int if float not in kinds and type(args[1]) is int and args[1] else None
    if function in (operator.pow, pow) and float not in kinds:
        return None
    if function in _KEEP_THE_TYPE:
        return float if float in kinds else int
    return float if function in _GIVE_FLOATS else int if function in _ROUND else None


def _may_raise(function: Any, args: tuple[Any, ...], kinds: list[type]) -> bool:
    if function is operator.truediv:
        return type(args[1]) not in (int, float) or not args[1]
    return float in kinds if function in _ROUND else function in _GIVE_FLOATS and function is not float


def _limit(kind: type) -> float:
    """Where Python raises, a tensor holds an infinity or NaN, and neither is below this."""
    return 2.0**53 if kind is int else math.inf


def as_size(vm: Interpreter, value: Any) -> Any:
    """An int as the graph knows it."""
    if type(value) is not Later:
        return vm.sizes.as_size(int(value) if type(value) is bool else value)
    if value.size is None:
        if value.function is torch.Tensor.item or (value.function in _ROUND and _is_float(vm, value.args[0])):
            tensor = value.args[0] if value.function is torch.Tensor.item else as_tensor(vm, value)
            if tensor.dtype is torch.uint64:
                raise value.otherwise
            with vm.graph.spelling_out(value.function):
                value.size = vm.graph.item(vm.call(torch.Tensor.long, tensor), value.otherwise)
        elif value.function in _ROUND:
            value.size = as_size(vm, value.args[0])
        else:
            function = {min: torch.sym_min, max: torch.sym_max}.get(value.function, value.function)
            value.size = function(*(as_size(vm, arg) for arg in value.args))
    return value.size


def _is_float(vm: Interpreter, value: Any) -> bool:
    return (type(value.sample) if type(value) is Later else vm.type_of(value)) is float


def as_tensor(vm: Interpreter, value: Later) -> Proxy:
    """A number as the graph knows it, in float64."""
    if value.tensor is None:
        with vm.graph.spelling_out(value.function):
            _work_out(vm, value)
    return value.tensor  # type: ignore[return-value]


def _work_out(vm: Interpreter, value: Later) -> None:
    if value.function is torch.Tensor.item:
        if value.args[0].device.type not in ("cpu", "cuda"):
            raise value.otherwise
        alone = vm.call(torch.reshape, vm.call(torch.detach, value.args[0]), ())
        value.tensor = vm.call(torch.Tensor.double, alone)
    elif value.function not in (*_KEEP_THE_TYPE, *_GIVE_FLOATS, *_ROUND, operator.floordiv, operator.mod):
        raise value.otherwise
    elif value.function in (operator.floordiv, operator.mod):
        value.tensor = constant(vm, as_size(vm, value), torch.device("cpu"))
    elif value.function in _ROUND and not _is_float(vm, value.args[0]):
        value.tensor = _operands(vm, value, as_tensor, torch.float64)[0]
    else:
        operands = _operands(vm, value, as_tensor, torch.float64)
        value.tensor = vm.call(_ON_TENSORS.get(value.function, value.function), *operands)
        if value.function in _KEEP_THE_TYPE and not _is_float(vm, value):
            value.tensor = _exactly(vm, value, value.tensor)


def _operands(vm: Interpreter, value: Later, convert: Any, dtype: torch.dtype) -> list[Proxy]:
    known = [convert(vm, arg) for arg in value.args if type(arg) is Later]
    device = next((x.device for x in known if x.is_cuda), torch.device("cpu"))
    return [convert(vm, arg) if type(arg) is Later else constant(vm, arg, device, dtype) for arg in value.args]


def _exactly(vm: Interpreter, value: Later, estimate: Proxy) -> Proxy:
    """An int64 is right whenever the result fits in one, even if it wrapped on the way. The estimate says whether."""
    fits = vm.call(operator.lt, vm.call(abs, estimate), _SURELY_FITS)
    is_scaled = any(type(arg) is int and abs(arg) < _SMALL_FACTOR for arg in value.args)
    if value.function in (min, max, abs, operator.abs) or (value.function is operator.mul and not is_scaled):
        # These go wrong after a wrap, or are so large that the estimate of a later difference would be worthless.
        for arg in (arg for arg in value.args if type(arg) is Later and arg.function is not torch.Tensor.item):
            assertions.check(vm, vm.call(operator.lt, vm.call(abs, as_tensor(vm, arg)), _SURELY_FITS), True)
        if value.function is operator.mul:
            assertions.check(vm, fits, True)
    return vm.call(torch.where, fits, vm.call(torch.Tensor.double, _as_int64(vm, value)), estimate)  # type: ignore[no-any-return]


def _as_int64(vm: Interpreter, value: Later) -> Proxy:
    if value.whole is not None:
        return value.whole
    if value.function is torch.Tensor.item:
        value.whole = vm.call(torch.Tensor.long, vm.call(torch.reshape, value.args[0], ()))
    elif value.function in (operator.floordiv, operator.mod):
        value.whole = constant(vm, as_size(vm, value), torch.device("cpu"), torch.int64)
    elif value.function in _ROUND and _is_float(vm, value.args[0]):
        value.whole = vm.call(torch.Tensor.long, as_tensor(vm, value))
    else:
        operands = _operands(vm, value, _as_int64, torch.int64)
        function = torch.clone if value.function in _ROUND else _ON_TENSORS.get(value.function, value.function)
        value.whole = vm.call(function, *operands)
    return value.whole  # type: ignore[return-value]


def constant(vm: Interpreter, number: Any, device: torch.device, dtype: torch.dtype = torch.float64) -> Proxy:
    """A tensor even for a literal, since dividing by a plain number may multiply by its reciprocal instead."""
    if type(number) is Varying and type(number.value) is float:
        return (
            vm.counters.as_tensor(number, device, dtype) if vm.counters.in_a_step else vm.inputs.scalar(number, device)
        )
    return vm.call(torch.full, (), number, dtype=dtype, device=device)  # type: ignore[no-any-return]
