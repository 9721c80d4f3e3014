"""The layouts of tensors in memory."""

from __future__ import annotations

from collections.abc import Sequence

from compiler_lab.ir.sizes import Size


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
