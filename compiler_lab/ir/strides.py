"""The layouts of tensors in memory."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from compiler_lab.ir.sizes import Size, hint

ALIGNMENT = 8  # In elements. Wide loads and the tensor cores need rows that start on 16 bytes, even in 16 bits.


def row_major(shape: Sequence[Size], order: Sequence[int] | None = None) -> tuple[Size, ...]:
    """Strides with no gaps. `order` lists the dimensions outermost first."""
    strides: list[Size] = [1] * len(shape)
    step: Size = 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim], step = step, step * (shape[dim] or 1)
    return tuple(strides)


Strides = tuple[Size, ...]


def same_layout(shape: Sequence[Size], a: Strides, b: Strides) -> bool:
    return all(size == 1 or p == q for size, p, q in zip(shape, a, b, strict=True))


def channels_last(shape: Sequence[Size]) -> Strides:
    return row_major(shape, (0, *range(2, len(shape)), 1))


def reach(shape: Sequence[Any], strides: Sequence[Any]) -> Any:
    """The number of elements of memory from a tensor's first element to its last, if it has any.

    There may be gaps among them, and overlaps. Sizes may be ours or PyTorch's.
    """
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def is_dense(
    shape: Sequence[Any],
    strides: Sequence[Any],
    innermost_first: Sequence[int] | None = None,
    differ: Callable[[Any, Any], bool] = operator.ne,
) -> bool:
    """Whether the elements fill their memory with no gap or overlap, in this order of dimensions or else in any.

    By default two symbolic sizes differ unless they are written alike. `differ` may decide by their values instead.
    """
    if innermost_first is None:
        innermost_first = sorted(range(len(shape)), key=lambda dim: hint(strides[dim]))
    step: Any = 1
    for dim in innermost_first:
        if differ(shape[dim], 1):
            if differ(strides[dim], step):
                return any(size == 0 for size in shape)
            step = step * shape[dim]
    return True


def of_pairs(strides: Sequence[Size]) -> tuple[Any, ...]:
    """Those of a complex tensor, as a real one whose last dimension holds the two parts."""
    return (*(2 * stride for stride in strides), 1)
