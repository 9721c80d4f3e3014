"""Lowerings of operators that take or give complex numbers. Each complex operand and result is a `Pair`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from compiler_lab.aten.views import STRIDED, STRIDED_SCATTER
from compiler_lab.ir.graph import TensorType, map_arguments
from compiler_lab.prims import elementwise as e
from compiler_lab.prims import pairs
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Value
from compiler_lab.prims.lowerings import helpers
from compiler_lab.prims.lowerings.helpers import NoLowering, as_tensor, aten, filled, is_nan, settle, to
from compiler_lab.prims.lowerings.reductions import vector_norm
from compiler_lab.prims.pairs import Pair, real_type


def _packets(names: str) -> list[Any]:
    return [getattr(aten, name) for name in names.split()]


# These only move or add up numbers, so the lowering for reals serves for each part.
_PART_BY_PART = {
    *_packets("view _unsafe_view reshape _reshape_alias squeeze unsqueeze alias detach lift_fresh expand permute t"),
    *_packets("transpose slice select flip unfold diagonal diagonal_scatter slice_scatter select_scatter cat stack"),
    *_packets("repeat roll tril triu pixel_shuffle clone lift_fresh_copy _to_copy copy constant_pad_nd where"),
    *_packets("masked_fill fill full full_like new_full scalar_tensor zeros zeros_like new_zeros zero empty"),
    *_packets("empty_like empty_strided empty_permuted new_empty new_empty_strided _efficientzerotensor neg sum mean"),
    *_packets("cumsum gather index_select index _unsafe_index take index_put _unsafe_index_put put masked_scatter"),
    *_packets("masked_scatter_backward scatter_add index_copy index_add index_fill slice_backward select_backward"),
    *(aten.scatter.src, aten.scatter.value, STRIDED, STRIDED_SCATTER),
}
_NUMBERS = {
    "self",
    "other",
    "src",
    "source",
    "tensors",
    "value",
    "values",
    "fill_value",
    "s",
}  # Not positions or masks.
_REFUSE_TO_DROP = (aten.masked_fill.Tensor, aten.index_put.default)  # An imaginary part that a real tensor is given.
_REAL_VALUED = _packets("ones ones_like new_ones eye")
_FAR = 64.0  # Past this, an exponential may overflow where its product with a cosine would not.
_FLAT = 20.0  # Past this, tanh is 1 to the last bit.

_TABLE: dict[Any, Callable[..., Any]] = {}


def find(op: Any) -> Callable[..., Any] | None:
    packet = getattr(op, "overloadpacket", None)
    if (real := helpers.find(op)) and (op in _PART_BY_PART or packet in _PART_BY_PART):
        return partial(_part_by_part, op, real)
    if real and packet in _REAL_VALUED:
        return lambda out, *args, **kwargs: real(real_type(out), *args, **kwargs)
    return _TABLE.get(op) or _TABLE.get(packet)


def settled(result: Any, type_: Any) -> Any:
    if isinstance(type_, tuple):
        return tuple(settled(part, wanted) for part, wanted in zip(result, type_, strict=True))
    if type_ is None or not type_.dtype.is_complex:
        return settle(result, type_)
    parts = (None, None) if result is None else vars(_operand(type_, pairs.split(result))).values()
    real = real_type(type_)
    return Pair(*(settle(x if x is None else as_tensor(x, real.dtype, real.device), real) for x in parts))


def _lowers(*ops: Any) -> Callable[[helpers.Lowering], helpers.Lowering]:
    return helpers.lowers(*ops, table=_TABLE)


def _part(x: Any, is_imaginary: bool) -> Any:
    if isinstance(x, Pair | complex):
        return x.imag if is_imaginary else x.real
    if not is_imaginary or x is None:
        return x
    return filled(0, x.type) if isinstance(x, Value) else 0


def _part_by_part(op: Any, lowering: Callable[..., Value], out: TensorType, *args: Any, **kwargs: Any) -> Any:
    names = [argument.name for argument in op._schema.arguments] if hasattr(op, "_schema") else [""] * len(args)

    def lowered(is_imaginary: bool) -> Value:
        def part(name: str, given: Any) -> Any:
            is_split = name in _NUMBERS or isinstance(given, Pair)
            return map_arguments(lambda x: _part(x, is_imaginary), given) if is_split else given

        return lowering(real_type(out), *map(part, names, args), **{name: part(name, x) for name, x in kwargs.items()})

    if out.dtype == torch.bool and op.overloadpacket in (aten._to_copy, aten.copy):
        return lowered(False) | lowered(True)
    if out.dtype == torch.bool or (not out.dtype.is_complex and op in _REFUSE_TO_DROP):
        raise NoLowering
    return Pair(lowered(False), lowered(True)) if out.dtype.is_complex else lowered(False)


def _operand(out: TensorType, x: Any) -> Pair:
    """A tensor or a number, real or complex, in the dtype of the result."""
    dtype = real_type(out).dtype
    return Pair(to(x.real, dtype), to(x.imag, dtype)) if isinstance(x, Pair | complex) else Pair(to(x, dtype), 0.0)


def _tensor(out: TensorType, x: Any) -> Pair:
    return Pair(*(as_tensor(part, real_type(out).dtype, out.device) for part in vars(_operand(out, x)).values()))


def _scaled(out: TensorType, x: Any, factor: Any) -> Pair:
    return _tensor(out, x) if factor == 1 else _tensor(out, x) * _operand(out, factor)


_lowers(aten.view_as_real)(lambda out, z: pairs.in_last_dimension(z))
_lowers(aten.view_as_complex)(lambda out, x: pairs.from_last_dimension(x))
_lowers(aten.complex)(lambda out, real, imag: Pair(real, imag))
_lowers(aten.polar)(lambda out, length, angle: Pair(length * e.cos(angle), length * e.sin(angle)))
_lowers(aten.conj_physical, aten._conj_physical)(lambda out, z: Pair(z.real, -z.imag))
_lowers(aten.abs)(lambda out, z: e.hypot(z.real, z.imag))
_lowers(aten.angle)(lambda out, z: e.atan2(z.imag, z.real))
_lowers(aten.log)(lambda out, z: Pair(e.log(e.hypot(z.real, z.imag)), e.atan2(z.imag, z.real)))
_lowers(aten.isnan)(lambda out, z: is_nan(z.real) | is_nan(z.imag))
_lowers(aten.add)(lambda out, a, b, alpha=1: _tensor(out, a) + _scaled(out, b, alpha))
_lowers(aten.sub)(lambda out, a, b, alpha=1: _tensor(out, a) - _scaled(out, b, alpha))
_lowers(aten.rsub)(lambda out, a, b, alpha=1: _tensor(out, b) - _scaled(out, a, alpha))
_lowers(aten.mul)(lambda out, a, b: _tensor(out, a) * _operand(out, b))
_lowers(aten.addcmul)(lambda out, x, a, b, value=1: _tensor(out, x) + _scaled(out, a, value) * _tensor(out, b))
_lowers(aten.div.Tensor, aten.div.Scalar)(lambda out, a, b: divide(out, a, b))
_lowers(aten.addcdiv)(lambda out, x, a, b, value=1: _tensor(out, x) + divide(out, _scaled(out, a, value), b))
_lowers(aten.reciprocal)(lambda out, z: divide(out, 1, z))
_lowers(aten.linalg_vector_norm)(
    lambda out, z, *args, **kwargs: vector_norm(out, e.hypot(to(z.real, out.dtype), to(z.imag, out.dtype)), *args)
)


def divide(out: TensorType, above: Any, below: Any) -> Pair:
    """Smith's method, as in eager: it scales by the larger part of the divisor, whose square might overflow."""
    z, w = _tensor(out, above), _tensor(out, below)
    is_flat = e.abs_(w.real) >= e.abs_(w.imag)
    large, small = e.where(is_flat, w.real, w.imag), e.where(is_flat, w.imag, w.real)
    ratio = e.where(e.eq(large, 0), 0, small / large)
    length = e.where(e.eq(large, 0), 0, large + small * ratio)
    real = e.where(is_flat, z.real + z.imag * ratio, z.real * ratio + z.imag)
    imag = e.where(is_flat, z.imag - z.real * ratio, z.imag * ratio - z.real)
    return Pair(real / length, imag / length)


@_lowers(aten.exp)
def exponential(out: TensorType, z: Pair) -> Pair:
    is_far = z.real > _FAR
    length = e.exp(e.where(is_far, z.real * 0.5, z.real))
    again, angle = e.where(is_far, length, 1), e.where(e.eq(length, 0), 0, z.imag)
    return Pair(length * e.cos(angle) * again, e.where(e.eq(angle, 0), angle, length * e.sin(angle) * again))


def _hyperbolic(x: Value, angle: Value, is_sine: bool) -> Pair:
    """sinh or cosh of `x + angle * 1j`. Far from 0 both are half an exponential, which is applied in two steps."""
    is_far = e.abs_(x) > _FAR
    root = e.where(is_far, e.exp(e.abs_(x) * 0.5), 1)
    odd, even = e.where(is_far, e.copysign(root * 0.5, x), e.sinh(x)), e.where(is_far, root * 0.5, e.cosh(x))
    real, imag = (odd, even) if is_sine else (even, odd)
    return Pair(real * e.cos(angle) * root, e.where(e.eq(angle, 0), angle, imag * e.sin(angle) * root))


def _turned_back(z: Pair) -> Pair:
    return Pair(z.imag, -z.real)


_lowers(aten.sinh)(lambda out, z: _hyperbolic(z.real, z.imag, is_sine=True))
_lowers(aten.cosh)(lambda out, z: _hyperbolic(z.real, z.imag, is_sine=False))
_lowers(aten.sin)(lambda out, z: _turned_back(_hyperbolic(-z.imag, z.real, is_sine=True)))
_lowers(aten.cos)(lambda out, z: _hyperbolic(-z.imag, z.real, is_sine=False))


@_lowers(aten.tanh)
def hyperbolic_tangent(out: TensorType, z: Pair) -> Pair:
    """Kahan's form, in which nothing cancels. Far from the imaginary axis, the square of sinh would overflow."""
    is_far, slope, odd = e.abs_(z.real) > _FLAT, e.tan(z.imag), e.sinh(z.real)
    stretch = 1 + slope * slope
    below = 1 + stretch * odd * odd
    real = e.where(is_far, e.tanh(z.real), stretch * e.cosh(z.real) * odd / below)
    return Pair(real, e.where(is_far, 4 * slope / stretch * e.exp(-2 * e.abs_(z.real)), slope / below))


_lowers(aten.sigmoid)(lambda out, z: divide(out, 1, exponential(out, Pair(-z.real, -z.imag)) + Pair(1.0, 0.0)))


@_lowers(aten.sgn)
def direction(out: TensorType, z: Pair) -> Pair:
    length = e.hypot(z.real, z.imag)
    return Pair(*(e.where(e.eq(length, 0), 0, part / length) for part in (z.real, z.imag)))


@_lowers(aten.pow.Tensor_Scalar)
def power(out: TensorType, base: Any, exponent: Any) -> Pair:
    """The exponents for which eager multiplies."""
    if not isinstance(exponent, int | float | complex) or exponent not in (0, 1, 2, 3, -1, -2):
        raise NoLowering
    z, times = _tensor(out, base), int(abs(exponent))
    product = Pair(1.0, 0.0) if times == 0 else z if times == 1 else z * z if times == 2 else z * z * z
    return divide(out, 1, product) if exponent.real < 0 else product


@_lowers(aten.eq)
def equal(out: TensorType, a: Any, b: Any) -> Value:
    real, other = helpers.promoted(_part(a, False), _part(b, False))
    imag, other_imag = helpers.promoted(_part(a, True), _part(b, True))
    if not (isinstance(a, Pair) and real.dtype == a.real.dtype):  # Which dtype they are compared in is not so plain.
        raise NoLowering
    return s.broadcast_to(e.eq(real, other) & e.eq(imag, other_imag), out.shape)


_lowers(aten.ne)(lambda out, a, b: ~equal(out, a, b))
