"""What the kinds of reduction have in common: how terms combine, and from what they start."""

from __future__ import annotations

import math

import torch

from compiler_lab.ir import sizes
from compiler_lab.ir.graph import Node
from compiler_lab.prims import elementwise as e

MOST_UNROLLED = 9  # A reduction of no more elements, such as a 3 x 3 pool, is written out and needs no loop.
COMBINE = {"sum": e.add, "prod": e.mul, "max": e.maximum, "min": e.minimum}


def is_unrolled(node: Node) -> bool:
    count = sizes.product(node.args[0].shape[dim] for dim in node.args[2])
    return isinstance(count, int) and count <= MOST_UNROLLED


def identity(kind: str, dtype: torch.dtype) -> int | float:
    """What a reduction of this kind starts from."""
    if kind in ("sum", "prod"):
        return e.as_dtype(kind == "prod", dtype)  # type: ignore[no-any-return]
    if dtype.is_floating_point:
        return -math.inf if kind == "max" else math.inf
    return torch.iinfo(dtype).min if kind == "max" else torch.iinfo(dtype).max
