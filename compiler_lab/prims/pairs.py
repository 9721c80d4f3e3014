"""Complex numbers as pairs of reals, which is all that a kernel knows.

    z * w   ->   as_real(z), as_real(w), four products and two sums, concat, as_complex

A complex value stays a `Pair` for as long as prims compute it. It is complex again only where a call or the caller
needs it. Neither step copies: each is another view of the same memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from compiler_lab.ir.boundary import AS_COMPLEX, AS_REAL
from compiler_lab.ir.graph import TensorType
from compiler_lab.ir.sizes import Size
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Value, current

DTYPES = (torch.complex64, torch.complex128)


@dataclass(frozen=True)
class Pair:
    """Each part is a real tensor, or in an operand of arithmetic a number."""

    real: Any
    imag: Any

    def __add__(self, other: Pair) -> Pair:
        return Pair(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Pair) -> Pair:
        return Pair(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: Pair) -> Pair:
        return Pair(self.real * other.real - self.imag * other.imag, self.real * other.imag + self.imag * other.real)


def real_type(type_: TensorType) -> TensorType:
    """That of either part."""
    return replace(type_, dtype=type_.dtype.to_real()) if type_.dtype.is_complex else type_


def from_last_dimension(x: Value) -> Pair:
    return Pair(*(s.reshape_to(s.slice_(x, x.ndim - 1, part, 1, 1), x.shape[:-1]) for part in (0, 1)))


def in_last_dimension(z: Pair) -> Value:
    shape = (*z.real.shape, 1)
    return _interleaved(z.real, z.imag) or s.concat([s.reshape_to(x, shape) for x in (z.real, z.imag)], z.real.ndim)


def _interleaved(real: Value, imag: Value) -> Value | None:
    """The tensor that has both in its last dimension, if they are the same views of one that has."""
    if real.op is not imag.op or real.op not in (s.reshape, s.permute, s.broadcast, s.slice_):
        return None
    whole, last = real.args[0], real.ndim - 1
    if (real.args, imag.args) == ((whole, last, 0, 1, 1), (whole, last, 1, 1, 1)) and whole.shape[-1] == 2:
        return s.reshape_to(whole, (*real.shape, 2))
    if real.args[1:] != imag.args[1:] or (both := _interleaved(real.args[0], imag.args[0])) is None:
        return None
    if real.op is s.slice_:
        return s.slice_(both, *real.args[1:])
    if real.op is s.permute:
        return s.permute_to(both, (*real.args[1], real.ndim))
    return (s.reshape_to if real.op is s.reshape else s.broadcast_to)(both, (*real.shape, 2))


def split(value: Any) -> Any:
    """A complex tensor as a pair. Anything else stays as it is."""
    if not isinstance(value, Value) or not isinstance(value.type, TensorType) or value.dtype not in DTYPES:
        return value
    type_ = TensorType((*value.shape, 2), value.dtype.to_real(), value.device)
    return from_last_dimension(current().emit(AS_REAL, (value,), {}, type_))


def joined(z: Pair, strides: Sequence[Size]) -> Value:
    type_ = TensorType(z.real.shape, z.real.dtype.to_complex(), z.real.device, tuple(strides))
    return current().emit(AS_COMPLEX, (in_last_dimension(z), tuple(strides)), {}, type_)
