"""Special functions that C and CUDA do not both have, from their series. They are computed in float64."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from compiler_lab.ir.graph import TensorType
from compiler_lab.prims import elementwise as e
from compiler_lab.prims.builder import Value
from compiler_lab.prims.lowerings.helpers import (
    as_tensor,
    aten,
    is_nan,
    lowers,
    to,
    wide,
)

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # B2, B4 and so on.
_ROOT_PI, _ROOT_2 = math.sqrt(math.pi), math.sqrt(2)


def special(*ops: Any) -> Callable[[Callable[[Value], Value]], Callable[[Value], Value]]:
    def register(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
        lowers(*ops)(lambda out, x: function(to(x, torch.float64)))
        return function

    return register


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total


@special(aten.digamma)
def digamma(x: Value) -> Value:
    """Reflected to the positive side, and stepped up by 10 to where the asymptotic series is exact enough."""
    y = e.where(x < 0, 1 - x, x)
    far = y + 10
    series = polynomial(1 / (far * far), [0, *(b / (2 * n) for n, b in enumerate(_BERNOULLI, 1))])
    result = e.log(far) - 0.5 / far - series
    for step in range(10):
        result = result - 1 / (y + step if step else y)
    fraction = x - e.trunc(x)
    return e.where(x < 0, e.where(e.eq(fraction, 0), math.nan, result - math.pi / e.tan(math.pi * fraction)), result)


@special(aten.special_erfcx)
def erfcx(x: Value) -> Value:
    """`exp(x * x) * erfc(x)`, whose factors leave the range of floats long before it does."""
    asymptotic = polynomial(1 / (x * x), [(-0.5) ** n * math.prod(range(1, 2 * n, 2)) for n in range(10)])
    return e.where(x < 15, e.exp(x * x) * e.erfc(x), asymptotic / (x * _ROOT_PI))


@special(aten.special_log_ndtr)
def log_ndtr(x: Value) -> Value:
    t = x / _ROOT_2
    return e.where(x < -1, e.log(erfcx(-t) / 2) - t * t, e.log1p(-e.erfc(t) / 2))


def _inverse_erf(y: Value, rest: Value) -> Value:
    """The x with `erf(x) == y`, for y in [0, 1]. `rest` is `1 - y`, which is the more precise of the two near 1.

    Winitzki's formula is within 0.4%, and each step of Halley's method then triples the correct digits.
    """
    log = e.where(y < 0.5, e.log1p(-y * y), e.log(rest * (1 + y)))
    b = 2 / (math.pi * 0.147) + log / 2
    x = e.sqrt(e.maximum(e.sqrt(b * b - log / 0.147) - b, 0))
    for _ in range(3):
        step = e.where(y < 0.5, e.erf(x) - y, rest - e.erfc(x)) * (_ROOT_PI / 2) * e.exp(x * x)
        x = x - step / (1 + x * step)
    return e.where(e.eq(rest, 0), math.inf, x)


@special(aten.erfinv)
def erfinv(y: Value) -> Value:
    return e.copysign(_inverse_erf(e.abs_(y), 1 - e.abs_(y)), y)


@special(aten.special_ndtri)
def ndtri(p: Value) -> Value:
    return e.copysign(_inverse_erf(e.abs_(2 * p - 1), 2 * e.minimum(p, 1 - p)), p - 0.5) * _ROOT_2


def _scaled_bessel(x: Value, order: int) -> Value:
    """The modified Bessel function of the first kind, of order 0 or 1, over `exp(|x|)`."""
    a = e.abs_(x)
    power = polynomial(a * a / 4, [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(36)])
    terms = [math.prod(((2 * j - 1) ** 2 - 4 * order) / (8 * j) for j in range(1, k + 1)) for k in range(18)]
    near, far = power * e.exp(-a), polynomial(1 / a, terms) * (e.rsqrt(a) / (_ROOT_2 * _ROOT_PI))
    size = e.where(a < 18, near * a / 2 if order else near, far)
    return e.where(x < 0, -size, size) if order else size


def _bessel(out: TensorType, x: Value, order: int) -> Value:
    growth = e.exp(e.abs_(wide(x, out.dtype)))  # It overflows where eager's does.
    return to(growth, torch.float64) * _scaled_bessel(to(x, torch.float64), order)


special(aten.special_i0e)(lambda x: _scaled_bessel(x, 0))
special(aten.special_i1e)(lambda x: _scaled_bessel(x, 1))
lowers(aten.i0, aten.special_modified_bessel_i0)(lambda out, x: _bessel(out, x, 0))
lowers(aten.special_i1, aten.special_modified_bessel_i1)(lambda out, x: _bessel(out, x, 1))


@lowers(aten.xlogy)
def xlogy(out: TensorType, x: Any, y: Any) -> Value:
    x, y = (as_tensor(operand, e.computed_in(out.dtype), out.device) for operand in (x, y))
    return e.where(e.eq(x, 0) & ~is_nan(y), 0, x * e.log(y))


@lowers(aten.logaddexp)
def logaddexp(out: TensorType, a: Value, b: Value) -> Value:
    a, b = wide(a, out.dtype), wide(b, out.dtype)
    distance = e.where(e.eq(a, b), 0, e.abs_(a - b))  # Equal infinities are no distance apart.
    return e.maximum(a, b) + e.log1p(e.exp(-distance))
