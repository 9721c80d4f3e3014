"""Arithmetic, comparisons, logic and the functions of one number."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from compiler_lab.ir.boundary import SEND
from compiler_lab.ir.graph import TensorType
from compiler_lab.ir.sizes import Expr
from compiler_lab.prims import elementwise as e
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Value
from compiler_lab.prims.lowerings.helpers import (
    NoLowering,
    as_number,
    as_tensor,
    aten,
    filled,
    is_nan,
    lowers,
    promoted,
    rounded,
    select,
    to,
    truth,
    wide,
)
from compiler_lab.prims.quick import QUICK


def _in_result_dtype(compute: Callable[..., Value]) -> Callable[..., Value]:
    def lowering(out: TensorType, *operands: Any) -> Value:
        if not any(isinstance(x, Value) for x in operands):
            operands = (as_tensor(operands[0], out.dtype, out.device), *operands[1:])
        return compute(*(to(x, out.dtype) for x in operands))

    return lowering


def _scaling(compute: Callable[..., Value]) -> Callable[..., Value]:
    """A tensor of no dimensions scales 16-bit floats as a number does, without being rounded to them first."""

    def lowering(out: TensorType, a: Any, b: Any) -> Value:
        if any(isinstance(x, Value) and x.ndim == 0 and x.dtype != out.dtype for x in (a, b)):
            out = replace(out, dtype=e.computed_in(out.dtype))
        return _in_result_dtype(compute)(out, a, b)

    return lowering


def _multiply(a: Any, b: Any) -> Value:
    return e.and_(a, b) if _dtype(a, b) == torch.bool else e.mul(a, b)


def _dtype(*operands: Any) -> torch.dtype:
    return next(x.dtype for x in operands if isinstance(x, Value))


def larger(a: Any, b: Any) -> Value:
    return e.or_(a, b) if _dtype(a, b) == torch.bool else e.maximum(a, b)


def smaller(a: Any, b: Any) -> Value:
    return e.and_(a, b) if _dtype(a, b) == torch.bool else e.minimum(a, b)


_SAME_NAME = (
    *(e.neg, e.sqrt, e.rsqrt, e.exp, e.exp2, e.expm1, e.log, e.log2, e.log10, e.log1p, e.erf, e.erfc, e.lgamma),
    *(e.sin, e.cos, e.tan, e.asin, e.acos, e.atan, e.atan2, e.sinh, e.cosh, e.tanh, e.asinh, e.acosh, e.atanh),
    *(e.hypot, e.copysign),
)
_DIRECT: dict[Any, Callable[..., Value]] = {
    **{getattr(aten, prim.name): prim for prim in _SAME_NAME},
    aten.abs: lambda x: x if x.dtype in (torch.uint8, torch.bool) else e.abs_(x),
    aten.frac: lambda x: x - e.trunc(x),
    aten.angle: lambda x: e.where(is_nan(x), x, select(x < 0, math.pi, 0, x.dtype)),
    aten.reciprocal: lambda x: 1 / x,
    aten.maximum: larger,
    aten.minimum: smaller,
    aten.fmax: lambda a, b: e.where(is_nan(b) | (a >= b), a, b),
    aten.fmin: lambda a, b: e.where(is_nan(b) | (a <= b), a, b),
    aten.bitwise_and: e.and_,
    aten.bitwise_or: e.or_,
    aten.bitwise_xor: e.xor,
    aten.bitwise_not: e.not_,
}
for _op, _compute in _DIRECT.items():
    lowers(_op)(_in_result_dtype(_compute))
lowers(aten.mul)(_scaling(_multiply))

for _op, _prim in {aten.floor: e.floor, aten.ceil: e.ceil, aten.trunc: e.trunc, aten.round.default: e.round_}.items():
    lowers(_op)(lambda out, x, prim=_prim: prim(x) if x.dtype.is_floating_point else x)

_COMPARISONS = {
    aten.eq: e.eq,
    aten.ne: e.ne,
    aten.lt: e.lt,
    aten.le: e.le,
    aten.gt: lambda a, b: e.lt(b, a),
    aten.ge: lambda a, b: e.le(b, a),
}
for _op, _compare in _COMPARISONS.items():
    lowers(_op)(lambda out, a, b, compare=_compare: compare(*promoted(a, b)))

for _op, _prim in {aten.logical_and: e.and_, aten.logical_or: e.or_, aten.logical_xor: e.xor}.items():
    lowers(_op)(lambda out, a, b, prim=_prim: prim(truth(a), truth(b)))

lowers(aten.logical_not)(lambda out, x: ~truth(x))
lowers(aten.isnan)(lambda out, x: is_nan(x))


@lowers(aten.round.decimals)
def round_to(out: TensorType, x: Value, decimals: int) -> Value:
    x, scale = wide(x), 10.0 ** abs(decimals)
    return e.round_(x * scale) / scale if decimals >= 0 else e.round_(x / scale) * scale


@lowers(aten.nextafter)
def nextafter(out: TensorType, a: Value, b: Value) -> Value:
    if out.dtype.itemsize < 4:  # Kernels would step to the next float32.
        raise NoLowering
    return e.nextafter(to(a, out.dtype), to(b, out.dtype))


@lowers(aten.isinf)
def isinf(out: TensorType, x: Value) -> Value:
    return e.eq(e.abs_(x), math.inf) if x.dtype.is_floating_point else filled(False, out)


@lowers(aten.signbit)
def signbit(out: TensorType, x: Value) -> Value:
    if x.dtype == torch.bool:
        return filled(False, out)
    return (e.copysign(1, x) if x.dtype.is_floating_point else x) < 0


@lowers(aten.sign, aten.sgn)
def sign(out: TensorType, x: Value) -> Value:
    return x if x.dtype == torch.bool else to(x > 0, x.dtype) - to(x < 0, x.dtype)  # type: ignore[no-any-return]


def _scaled(out: TensorType, x: Any, factor: Any) -> Any:
    if factor == 1:
        return to(x, out.dtype)
    return _multiply(as_tensor(x, out.dtype, out.device), factor)


@lowers(aten.add)
def add(out: TensorType, a: Any, b: Any, alpha: Any = 1) -> Value:
    combine = e.or_ if out.dtype == torch.bool else e.add
    return combine(as_tensor(a, out.dtype, out.device), _scaled(out, b, alpha))


@lowers(aten.sub)
def sub(out: TensorType, a: Any, b: Any, alpha: Any = 1) -> Value:
    subtracted = _scaled(out, b, alpha)
    return e.sub(to(a, out.dtype) if isinstance(subtracted, Value) else as_tensor(a, out.dtype, out.device), subtracted)


lowers(aten.rsub)(lambda out, a, b, alpha=1: sub(out, b, a, alpha))


def _divisible(out: TensorType, a: Any, b: Any) -> tuple[Value, Value]:
    """Both operands as tensors. Dividing an integer by zero is an error on the CPU alone."""
    known = isinstance(b, int) and e.as_dtype(b, out.dtype) != 0
    a, b = as_tensor(a, out.dtype, out.device), as_tensor(b, out.dtype, out.device)
    if not out.dtype.is_floating_point and out.device.type == "cpu" and not known:
        s.check(e.ne(b, 0), "ZeroDivisionError")
    return a, b


def _dividing(out: TensorType, a: Any, b: Any) -> tuple[Value, Value]:
    """Eager divides 16-bit floats by a lone number in float32, and rounds neither the number nor the quotient."""
    is_lone = not isinstance(b, Value) or (b.type.numel == 1 and (b.device.type == "cpu" or b.op is SEND))
    if not is_lone or out.dtype == e.computed_in(out.dtype):
        return _divisible(out, a, b)
    b = rounded(b) if isinstance(b, Value) else b
    return wide(rounded(as_tensor(a, out.dtype, out.device))), as_tensor(b, torch.float32, out.device)


def _signs_differ(rest: Value, divisor: Value) -> Value:
    return e.ne(rest, 0) & e.xor(rest < 0, divisor < 0)


@lowers(aten.div, aten.true_divide)
def div(out: TensorType, a: Any, b: Any, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return floor_divide(out, a, b)
    if rounding_mode is None:
        return _scaling(e.div)(out, a, b)
    a, b = _dividing(out, a, b)
    return e.trunc(a / b) if out.dtype.is_floating_point else e.quotient(a, b)


@lowers(aten.floor_divide)
def floor_divide(out: TensorType, a: Any, b: Any) -> Value:
    a, b = (wide(rounded(x)) for x in _dividing(out, a, b))
    rest = e.rem(a, b)
    if not out.dtype.is_floating_point:
        return e.quotient(a, b) - to(_signs_differ(rest, b), out.dtype)  # type: ignore[no-any-return]
    # As Python does it: dividing first could round up to a whole number.
    whole = e.round_((a - rest) / b - to(_signs_differ(rest, b), a.dtype))
    return e.where(e.eq(b, 0), a / b, e.where(e.eq(whole, 0), e.copysign(0, a / b), whole))


@lowers(aten.fmod)
def fmod(out: TensorType, a: Any, b: Any) -> Value:
    return e.rem(*_divisible(out, a, b))


@lowers(aten.remainder)
def remainder(out: TensorType, a: Any, b: Any) -> Value:
    a, b = _divisible(out, a, b)
    rest = e.rem(a, b)
    return e.where(_signs_differ(rest, b), rest + rounded(b), rest)


def _by_squaring(x: Value, exponent: int) -> Value:
    if exponent == 1:
        return x
    half = _by_squaring(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


@lowers(aten.pow)
def power(out: TensorType, base: Any, exponent: Any) -> Value:
    if out.dtype == torch.bool or isinstance(base, complex) or isinstance(exponent, complex):
        raise NoLowering
    floating = out.dtype.is_floating_point
    if isinstance(exponent, Value | Expr):
        base, exponent = as_tensor(base, out.dtype, out.device), as_tensor(exponent, out.dtype, out.device)
        return e.pow_(base, exponent) if floating else _integer_power(base, exponent)
    x = to(base, out.dtype)
    if exponent == 0:
        return filled(1, out)
    if exponent in (1, 2, 3, 4) or not floating:
        return _by_squaring(x, int(exponent))
    if exponent in (-1, -2):
        return 1 / _by_squaring(x, -int(exponent))
    if abs(exponent) in (1.5, 2.5):
        return _half_power(wide(x), exponent)
    return e.sqrt(x) if exponent == 0.5 else e.rsqrt(x) if exponent == -0.5 else e.pow_(x, exponent)


def _half_power(x: Value, exponent: float) -> Value:
    """From a square root, which is far quicker than `pow`. Unlike a root, a power of -inf or -0 is not negative."""
    x = e.where(e.eq(x, -math.inf), math.inf, x)
    result = e.sqrt(x) if exponent > 0 else e.rsqrt(x)
    for _ in range(int(abs(exponent))):
        result = result * x if exponent > 0 else QUICK[e.div](result, x)
    return e.abs_(result)


def _integer_power(base: Value, exponent: Value) -> Value:
    """An odd base repeats only after 2**62 steps, so every bit of the exponent counts."""
    odd = e.ne(exponent & 1, 0)
    result, square = e.where(odd, base, 1), base
    for bit in range(1, base.dtype.itemsize * 8 - base.dtype.is_signed):
        square = square * square
        result = e.where(e.ne(e.shift_right(exponent, bit) & 1, 0), result * square, result)
    return e.where((exponent < 0) & e.ne(base * base, 1), 0, result)


def _shift(out: TensorType, x: Any, amount: Any, left: bool) -> Value:
    """Eager shifts everything out where the amount is negative or not less than the width."""
    x, amount = as_tensor(x, out.dtype, out.device), as_tensor(amount, out.dtype, out.device)
    last = out.dtype.itemsize * 8 - 1
    fits = (amount >= 0) & (amount <= last)
    shifted = (e.shift_left if left else e.shift_right)(x, e.where(fits, amount, last))
    return e.where(fits, shifted, 0) if left or not out.dtype.is_signed else shifted


lowers(aten.bitwise_left_shift, aten.__lshift__)(lambda out, x, amount: _shift(out, x, amount, left=True))
lowers(aten.bitwise_right_shift, aten.__rshift__)(lambda out, x, amount: _shift(out, x, amount, left=False))


@lowers(aten.clamp, aten.clamp_min)
def clamp(out: TensorType, x: Value, min: Any = None, max: Any = None) -> Value:
    x = to(x, out.dtype)
    x = x if min is None else larger(x, to(min, out.dtype))
    return x if max is None else smaller(x, to(max, out.dtype))


lowers(aten.clamp_max)(lambda out, x, max: clamp(out, x, None, max))


@lowers(aten.where.self)
def where(out: TensorType, condition: Value, a: Any, b: Any) -> Value:
    return select(truth(condition), to(a, out.dtype), to(b, out.dtype), out.dtype)


lowers(aten.masked_fill)(lambda out, x, mask, value: where(out, mask, as_number(value, out), x))


@lowers(aten.addcmul)
def addcmul(out: TensorType, x: Value, a: Value, b: Value, value: Any = 1) -> Value:
    return add(out, x, _scaled(out, a, value) * to(b, out.dtype))


@lowers(aten.addcdiv)
def addcdiv(out: TensorType, x: Value, a: Value, b: Value, value: Any = 1) -> Value:
    return add(out, x, _scaled(out, a, value) / to(b, out.dtype))


@lowers(aten.lerp)
def lerp(out: TensorType, start: Value, end: Value, weight: Any) -> Value:
    start, end, weight = wide(start, out.dtype), wide(end, out.dtype), wide(weight, out.dtype)
    if isinstance(weight, Value):
        return e.where(e.abs_(weight) < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight))
    return start + weight * (end - start) if abs(weight) < 0.5 else end - (end - start) * (1 - weight)  # type: ignore[no-any-return]


@lowers(aten.nan_to_num)
def nan_to_num(out: TensorType, x: Value, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Value:
    if not x.dtype.is_floating_point:
        return x
    limits = torch.finfo(x.dtype)
    finite = e.where(e.eq(x, math.inf), limits.max if posinf is None else posinf, x)
    finite = e.where(e.eq(x, -math.inf), limits.min if neginf is None else neginf, finite)
    return e.where(is_nan(x), nan or 0.0, finite)


@lowers(aten._assert_async)
def assert_async(out: None, condition: Value, assert_msg: str = "") -> None:
    s.check(truth(condition), "an assertion failed")
