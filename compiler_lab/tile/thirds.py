"""A step of a float32 product on the tensor cores, from operands that are split in registers.

    x = high + middle + low            a @ b = (low @ high + high @ low + middle @ middle + ...) + high @ high

Three bfloat16 numbers hold all 24 bits of a float32 one, over the same range, so no operand needs a scale. That suits
values which are never stored, such as attention's weights. The three least of the nine products are under the last bit.
"""

from __future__ import annotations

import torch

from compiler_lab.ir.graph import Node
from compiler_lab.ir.tiles import Value
from compiler_lab.prims import elementwise as e
from compiler_lab.tile.builder import Builder

NAMES = ("high", "middle", "low")

_CORRECTIONS = ((2, 0), (0, 2), (1, 1), (1, 0), (0, 1))  # The least first, since the tensor cores truncate as they add.
_SHRUNK = 1 - 2.0**-9  # So that the largest numbers are not rounded to infinity.


def product(builder: Builder, left: Value, right: Value, is_transposed: bool, node: Node) -> Value:
    """A product and its transpose add their terms in one order, so that a backward finds its forward's very scores."""
    lefts, rights = _thirds(builder, left, node), _thirds(builder, right, node)

    def dot(a: int, b: int, *added: Value) -> Value:
        return Value("dot", torch.float32, (left.shape[0], right.shape[1]), (lefts[a], rights[b], *added))

    small: list[Value] = []
    for a, b in _CORRECTIONS:
        small = [builder.let(dot(b, a, *small) if is_transposed else dot(a, b, *small), "small", node)]
    # What an infinity leaves over is NaN, and the high parts alone then give the right result.
    return dot(0, 0, builder.apply(e.where, builder.apply(e.eq, *small, *small), *small, 0.0))


def _thirds(builder: Builder, x: Value, node: Node) -> list[Value]:
    parts: list[Value] = []
    for name in NAMES:
        x = builder.let(builder.apply(e.sub, x, builder.cast(parts[-1], x.dtype)), "rest", node) if parts else x
        near = x if parts else builder.apply(e.mul, x, _SHRUNK)
        parts.append(builder.let(builder.cast(near, torch.bfloat16), name, node))
    return parts
