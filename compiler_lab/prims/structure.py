"""The prims that make, convert, rearrange and reduce tensors.

Each is one function: its arguments, then a check that gives the type of the result, then the reference
implementation. None has a spelling, since each becomes index arithmetic or a loop in `fuse.inline`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from compiler_lab.ir.effects import NONE, Effects
from compiler_lab.ir.graph import TensorType
from compiler_lab.ir.sizes import Size, hint, product
from compiler_lab.prims.builder import Prim, Value

Shape: TypeAlias = Sequence[Size]
# For each dimension of the indexed tensor: a tensor of positions, or the dimension of the result that it follows.
Coordinates: TypeAlias = Sequence[Value | int]


def prim(reference: Callable[..., Any], effects: Effects = NONE) -> Callable[[Callable[..., Any]], Prim]:
    """Make a prim of its type rule, which also gives it its name and summary."""
    return lambda rule: Prim(rule.__name__.rstrip("_"), reference, rule, summary=rule.__doc__ or "", effects=effects)


def _like(x: Value, shape: Shape | None = None, dtype: torch.dtype | None = None) -> TensorType:
    return TensorType(x.shape if shape is None else tuple(shape), dtype or x.dtype, x.device)


def _with(shape: Shape, dim: int, size: Size) -> tuple[Size, ...]:
    return (*shape[:dim], size, *shape[dim + 1 :])


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise TypeError(problem)


# Making and converting.


def _full(value: Any, shape: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    return (
        torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None).to(device, dtype).expand(shape)
    )


@prim(_full)
def full(value: Any, shape: Shape, dtype: torch.dtype, device: torch.device) -> TensorType:
    """The same number, or size, everywhere."""
    return TensorType(tuple(shape), dtype, device)


@prim(lambda count, device: torch.arange(count, device=device))
def iota(count: Size, device: torch.device) -> TensorType:
    """0, 1, 2 and so on, as int64."""
    return TensorType((count,), torch.int64, device)


@prim(Tensor.to)
def cast(x: Value, dtype: torch.dtype) -> TensorType:
    """Convert to another dtype. It always rounds."""
    return _like(x, dtype=dtype)


@prim(Tensor.to)
def narrow(x: Value, dtype: torch.dtype) -> TensorType:
    """Convert float32 to a 16-bit float, rounding only if the value has to be stored."""
    _require(x.dtype == torch.float32 and dtype in (torch.float16, torch.bfloat16), "narrow makes 16-bit floats")
    return _like(x, dtype=dtype)


# Views.


@prim(Tensor.expand)
def broadcast(x: Value, shape: Shape) -> TensorType:
    """Repeat along new leading dimensions, and along those of size 1."""
    pairs = zip(x.shape[::-1], shape[::-1], strict=False)
    _require(len(shape) >= x.ndim and all(old == 1 or hint(old) == hint(new) for old, new in pairs), "bad broadcast")
    return _like(x, shape)


@prim(torch.reshape)
def reshape(x: Value, shape: Shape) -> TensorType:
    """The same elements, in row-major order, in another shape."""
    _require(hint(product(shape)) == hint(x.type.numel), "reshape changes the number of elements")
    return _like(x, shape)


@prim(torch.permute)
def permute(x: Value, dims: Sequence[int]) -> TensorType:
    """Reorder the dimensions."""
    _require(sorted(dims) == list(range(x.ndim)), "not a permutation")
    return _like(x, [x.shape[dim] for dim in dims])


@prim(lambda x, dim, start, count, step: x.index_select(dim, start + step * torch.arange(count, device=x.device)))
def slice_(x: Value, dim: int, start: Size, count: Size, step: Size) -> TensorType:
    """`count` elements along `dim`, `step` apart. The step may be negative."""
    ends = (start, start + (count - 1) * step)
    _require(hint(count) == 0 or all(0 <= hint(end) < hint(x.shape[dim]) for end in ends), "slice out of range")
    return _like(x, _with(x.shape, dim, count))


def _windows(x: Tensor, dim: int, count: int, step: int, size: int, gap: int) -> Tensor:
    return x.unfold(dim, (size - 1) * gap + 1, step).narrow(dim, 0, count)[..., ::gap]


@prim(_windows)
def windows(x: Value, dim: int, count: Size, step: Size, size: Size, gap: Size) -> TensorType:
    """`count` windows along `dim`, `step` apart. A new last dimension has each one's `size` elements, `gap` apart."""
    _require(hint((count - 1) * step + (size - 1) * gap) < hint(x.shape[dim]), "windows out of range")
    return _like(x, (*_with(x.shape, dim, count), size))


@prim(
    lambda x, shape, strides, offset: x.clone(memory_format=torch.contiguous_format).as_strided(shape, strides, offset)
)
def strided(x: Value, shape: Shape, strides: Shape, offset: Size) -> TensorType:
    """Any affine view of a vector."""
    _require(x.ndim == 1, "strided takes a vector")
    return _like(x, shape)


VIEWS = (broadcast, reshape, permute, slice_, windows, strided)


def viewed(node: Any) -> Any:
    """The value that `node` is a view of, or else `node`."""
    while node.op in VIEWS:
        node = node.args[0]
    return node


# Joining.


@prim(torch.cat)
def concat(parts: Sequence[Value], dim: int) -> TensorType:
    """Join along `dim`. Padding is a `concat` with `full`."""
    _require(len({(part.dtype, part.ndim) for part in parts}) == 1, "the parts of a concat differ")
    return _like(parts[0], _with(parts[0].shape, dim, sum(part.shape[dim] for part in parts)))


# Indexing. Positions are clamped into range, so that no kernel touches foreign memory. `check` reports them.


def _positions(x: Tensor, coordinates: Sequence[Any], shape: Sequence[int]) -> tuple[Tensor, ...]:
    def positions(coordinate: Any, size: int) -> Tensor:
        if isinstance(coordinate, Tensor):
            return coordinate.clamp(0, size - 1)
        along = [-1 if dim == coordinate else 1 for dim in range(len(shape))]
        return torch.arange(shape[coordinate], device=x.device).view(along).expand(shape)

    return tuple(map(positions, coordinates, x.shape))


def _index_shape(x: Value, coordinates: Coordinates) -> Shape:
    tensors = [coordinate for coordinate in coordinates if isinstance(coordinate, Value)]
    _require(len(coordinates) == x.ndim and {tensor.dtype for tensor in tensors} == {torch.int64}, "bad coordinates")
    return tensors[0].shape


@prim(lambda x, at: x[_positions(x, at, next(c.shape for c in at if isinstance(c, Tensor)))])
def gather(x: Value, coordinates: Coordinates) -> TensorType:
    """The elements of `x` at the given coordinates."""
    return _like(x, _index_shape(x, coordinates))


def _scatter(x: Tensor, coordinates: Sequence[Any], values: Tensor, combine: str) -> Tensor:
    at = _positions(x, coordinates, values.shape)
    if combine not in ("max", "min"):
        return x.index_put(at, values, accumulate=combine == "sum")
    flat = torch.arange(x.numel(), device=x.device).view(x.shape)[at].flatten()
    return x.flatten().scatter_reduce(0, flat, values.flatten(), f"a{combine}").view(x.shape)


@prim(_scatter)
def scatter(x: Value, coordinates: Coordinates, values: Value, combine: str) -> TensorType:
    """`x`, with `values` stored at the coordinates, or combined with what is there by "sum", "max" or "min"."""
    _require(len(_index_shape(x, coordinates)) == values.ndim and values.dtype == x.dtype, "bad values to scatter")
    _require(combine in ("", "sum", "max", "min"), "an unknown way to combine")
    return _like(x)


def _check(condition: Tensor, problem: str) -> None:
    if not condition.all():
        raise RuntimeError(problem)


@prim(_check, Effects(may_fail=True))
def check(condition: Value, problem: str) -> None:
    """Fail unless the condition holds everywhere."""
    _require(condition.dtype == torch.bool, "check takes a condition")


# Reducing. A kind is "sum", "prod", "max" or "min".


def _reduce(x: Tensor, kind: str, dims: Sequence[int]) -> Tensor:
    flat = x.movedim(tuple(dims), tuple(range(len(dims)))).flatten(0, len(dims) - 1)
    return getattr(torch, {"max": "amax", "min": "amin"}.get(kind, kind))(flat, 0).to(x.dtype)  # type: ignore[no-any-return]


def _reduced(x: Value, dims: Sequence[int]) -> TensorType:
    _require(bool(dims) and x.dtype.itemsize >= 4, "a reduction takes dimensions, and a dtype of 32 bits or more")
    return _like(x, [size for dim, size in enumerate(x.shape) if dim not in dims])


@prim(_reduce)
def reduce(x: Value, kind: str, dims: Sequence[int]) -> TensorType:
    """Combine along `dims`, which leave the shape. In "max" and "min", NaN wins."""
    return _reduced(x, dims)


@prim(lambda x, dims: x.var(dims, correction=0))
def deviation(x: Value, dims: Sequence[int]) -> TensorType:
    """The mean of the squared distances from the mean along `dims`."""
    return _reduced(x, dims)


def _scan(x: Tensor, kind: str, dim: int) -> Tensor:
    running = getattr(torch, f"cum{kind}")(x, dim)
    values: Tensor = running.values if kind in ("max", "min") else running
    return values.to(x.dtype)


@prim(_scan)
def scan(x: Value, kind: str, dim: int) -> TensorType:
    """As `reduce` along one dimension, keeping every step."""
    _reduced(x, [dim])
    assert x.shape[dim] != 1, "a scan of one element has no loop of its own, and would repeat in its neighbour's"
    return _like(x)


# The same, adding no node where there is nothing to do.


def scan_of(x: Value, kind: str, dim: int) -> Value:
    return x if x.shape[dim] == 1 else scan(x, kind, dim)


def broadcast_to(x: Value, shape: Shape) -> Value:
    if x.op is full:
        return full(x.args[0], tuple(shape), x.dtype, x.device)
    if x.shape == tuple(shape):
        return x
    while x.op is broadcast or (x.op is reshape and x.shape == (1,) * (x.ndim - x.args[0].ndim) + x.args[0].shape):
        x = x.args[0]
    return broadcast(x, tuple(shape))


def reshape_to(x: Value, shape: Shape) -> Value:
    if x.op is full:
        return full(x.args[0], tuple(shape), x.dtype, x.device)
    source = x.args[0] if x.op is reshape else x
    return source if source.shape == tuple(shape) else reshape(source, tuple(shape))


def permute_to(x: Value, dims: Sequence[int]) -> Value:
    if x.op is permute:
        x, dims = x.args[0], [x.args[1][dim] for dim in dims]
    return x if list(dims) == list(range(x.ndim)) else permute(x, tuple(dims))


def slice_of(x: Value, dim: int, start: Size, count: Size, step: Size = 1) -> Value:
    return x if (start, count, step) == (0, x.shape[dim], 1) else slice_(x, dim, start, count, step)


def common_shape(shapes: Iterable[Shape]) -> tuple[Size, ...]:
    """What the shapes broadcast to. Tracing has already guarded every size that must not be 1."""
    result: list[Size] = []
    for shape in shapes:
        result[:0] = [1] * (len(shape) - len(result))
        for dim in range(-len(shape), 0):
            if result[dim] == 1 or (hint(result[dim]) == 1 and shape[dim] != 1):
                result[dim] = shape[dim]
    return tuple(result)
