"""The table of lowerings, and the small steps that many of them share."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from compiler_lab.ir.graph import TensorType
from compiler_lab.ir.sizes import Expr, Size, hint, product
from compiler_lab.prims import elementwise as e
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Value

aten = torch.ops.aten

Lowering = TypeVar("Lowering", bound=Callable[..., Any])

_TABLE: dict[Any, Callable[..., Any]] = {}


class NoLowering(Exception):
    """The operator has to run eagerly."""


def lowers(*ops: Any, table: dict[Any, Callable[..., Any]] = _TABLE) -> Callable[[Lowering], Lowering]:
    """File a lowering under some overloads, or under whole operators."""

    def register(lowering: Lowering) -> Lowering:
        table.update(dict.fromkeys(ops, lowering))
        return lowering

    return register


def find(op: Any) -> Callable[..., Any] | None:
    return _TABLE.get(op) or _TABLE.get(getattr(op, "overloadpacket", None))


def settle(result: Any, type_: Any) -> Any:
    """Give a lowering's result the dtype and shape that its operator promised."""
    if isinstance(type_, tuple):
        return tuple(settle(part, wanted) for part, wanted in zip(result, type_, strict=True))
    if type_ is None:
        return None
    if result is None or type_.numel == 0:
        return s.full(0, type_.shape, type_.dtype, type_.device)
    if result.dtype == torch.float32 and type_.dtype in (torch.float16, torch.bfloat16):
        result = s.narrow(result, type_.dtype)
    result = to(result, type_.dtype)
    if hint(result.type.numel) == hint(type_.numel) and result.ndim != len(type_.shape):
        return s.reshape_to(result, type_.shape)
    return s.broadcast_to(result, type_.shape)


def to(x: Any, dtype: torch.dtype) -> Any:
    """A tensor converted to `dtype`. Numbers pass through."""
    if isinstance(x, complex):
        raise NoLowering
    return s.cast(x, dtype) if isinstance(x, Value) and x.dtype != dtype else x


def as_number(x: Any, out: TensorType) -> Any:
    """Eager reads a fill value out of its tensor, and refuses one that the result's dtype cannot hold.

    One on the host is not checked for a result on a GPU, where that would keep the graph from being recorded.
    """
    if isinstance(x, Value) and x.dtype not in (out.dtype, torch.bool) and out.dtype != torch.bool:
        own, room = ((torch.finfo if t.is_floating_point else torch.iinfo)(t) for t in (x.dtype, out.dtype))
        if (own.max > room.max or own.min < room.min) and x.device == out.device:
            number = to(x, torch.float64)
            fits = (number >= float(room.min or -room.max)) & (number <= float(room.max))  # Unsigned ones wrap.
            if out.dtype.is_floating_point:
                fits = fits | is_nan(number - number)
            s.check(fits, "a fill value cannot be converted to the tensor's dtype without overflow")
    return to(x, out.dtype)


def wide(x: Any, dtype: torch.dtype | None = None) -> Any:
    """`x` in the dtype that arithmetic on `dtype`, or on its own, is done in."""
    return to(x, e.computed_in(dtype or x.dtype)) if isinstance(x, Value) else x


def as_tensor(x: Any, dtype: torch.dtype, device: torch.device) -> Value:
    """A tensor, or a number as a tensor of no dimensions, converted to `dtype`."""
    return to(x, dtype) if isinstance(x, Value) else s.full(e.as_dtype(to(x, dtype), dtype), (), dtype, device)  # type: ignore[no-any-return]


def filled(value: Any, type_: TensorType) -> Value:
    return s.broadcast_to(as_tensor(value, type_.dtype, type_.device), type_.shape)


def select(condition: Value, a: Any, b: Any, dtype: torch.dtype | None = None) -> Value:
    """`where`, also between two numbers, which then need a `dtype`."""
    if not isinstance(a, Value) and not isinstance(b, Value):
        assert dtype is not None
        b = as_tensor(b, dtype, condition.device)
    return e.where(condition, a, b)


def promoted(*operands: Any) -> list[Any]:
    """The operands in the dtype that eager would compare or combine them in."""

    def sample(x: Any) -> Any:
        if isinstance(x, Value):
            return torch.empty([1] * min(x.ndim, 1), dtype=x.dtype, device="meta")
        return hint(x) if isinstance(x, Expr) else x

    dtype = torch.result_type(*map(sample, operands))
    return [to(x, dtype) for x in operands]


def rounded(x: Value) -> Value:
    """`x` as memory would hold it. Inside a kernel, a 16-bit value otherwise keeps the bits of a float32."""
    return x if x.dtype == e.computed_in(x.dtype) else s.cast(x, x.dtype)


def held_below(number: Any, dtype: torch.dtype) -> Any:
    """For a kernel of eager's that compares 16-bit floats with a float32: the largest of them that is not above it."""
    if dtype == e.computed_in(dtype) or not isinstance(number, int | float):
        return number
    exact = torch.tensor(float(number), dtype=torch.float32, device="cpu")
    held = exact.to(dtype)
    return (held if held.float() <= exact else held.nextafter(held.new_tensor(-math.inf))).item()


def is_nan(x: Value) -> Value:
    return e.ne(x, x)


def truth(x: Value) -> Value:
    return to(x, torch.bool)  # type: ignore[no-any-return]


def dim_of(dim: int, x: Value) -> int:
    return dim % max(x.ndim, 1)


def dims_of(dims: int | Sequence[int] | None, x: Value) -> tuple[int, ...]:
    """The dimensions to reduce, in order. None, or none, means all."""
    if isinstance(dims, int):
        dims = [dims]
    return tuple(sorted(dim % x.ndim for dim in dims)) if dims and x.ndim else tuple(range(x.ndim))


def flat(x: Value) -> Value:
    return s.reshape_to(x, (x.type.numel,))


def with_window(x: Value) -> Value:
    """`x` with a new last dimension of size 1."""
    return s.reshape_to(x, (*x.shape, 1))


def count(x: Value, dims: Sequence[int]) -> Size:
    return product(x.shape[dim] for dim in dims)


def along(x: Value, dim: int, rank: int) -> Value:
    """A vector, shaped to broadcast along `dim` of a tensor of the given rank."""
    return s.reshape_to(x, (x.shape[0], *[1] * (rank - dim - 1)))


def positions(shape: Sequence[Size], dim: int, device: torch.device) -> Value:
    """Each element's own coordinate along `dim`, not yet broadcast."""
    return along(s.iota(shape[dim], device), dim, len(shape))


def with_kept(x: Value, dims: Sequence[int], like: Value) -> Value:
    """The result of reducing `like` along `dims`, with those dimensions back as ones."""
    return s.reshape_to(x, [1 if dim in dims else size for dim, size in enumerate(like.shape)])


def reduced(x: Value, kind: str, dims: Sequence[int]) -> Value:
    """`reduce` for any dtype and any dimensions. They are kept, as ones."""
    if count(x, dims) == 1:
        return x
    if x.type.numel == 0:
        shape = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
        return filled(kind == "prod", TensorType(tuple(shape), x.dtype, x.device))
    x = wide(x) if x.dtype.is_floating_point else to(x, torch.int32) if x.dtype.itemsize < 4 else x
    return with_kept(s.reduce(x, kind, tuple(dims)), dims, x)


def mean(x: Value, dims: Sequence[int]) -> Value:
    return wide(reduced(x, "sum", dims)) / count(x, dims)  # type: ignore[no-any-return]


def padded(x: Value, dim: int, before: Size, after: Size, value: Any) -> Value:
    """`x` with `value` before and after it along `dim`. A negative amount trims."""
    trim_start, trim_end = (-amount if hint(amount) < 0 else 0 for amount in (before, after))
    x = s.slice_of(x, dim, trim_start, x.shape[dim] - trim_start - trim_end)

    def border(size: Size) -> Value:
        return filled(value, TensorType((*x.shape[:dim], size, *x.shape[dim + 1 :]), x.dtype, x.device))

    return joined([border(before + trim_start), x, border(after + trim_end)], dim)


def joined(parts: Sequence[Value], dim: int) -> Value:
    kept = [part for part in parts if part.shape[dim] != 0] or [parts[0]]
    return kept[0] if len(kept) == 1 else s.concat(kept, dim)
