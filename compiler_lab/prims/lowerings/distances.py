"""Distances between every two rows."""

from __future__ import annotations

import math

import torch

from compiler_lab.ir.graph import TensorType
from compiler_lab.prims import elementwise as e
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Value
from compiler_lab.prims.lowerings.helpers import (
    along,
    aten,
    filled,
    is_nan,
    lowers,
    to,
    wide,
)
from compiler_lab.prims.lowerings.reductions import norm


@lowers(aten._cdist_forward)
def cdist(out: TensorType, a: Value, b: Value, p: float, compute_mode: int | None) -> Value:
    if a.shape[-1] == 0:
        return filled(0, out)
    rows = s.reshape_to(wide(a), (*a.shape[:-1], 1, a.shape[-1]))
    columns = s.reshape_to(wide(b), (*b.shape[:-2], 1, *b.shape[-2:]))
    differences = rows - columns
    if p == math.inf:  # Eager's maximum passes over a NaN.
        differences = e.where(is_nan(differences), 0, differences)
    return norm(differences, p, [differences.ndim - 1])


@lowers(aten._pdist_forward)
def pdist(out: TensorType, x: Value, p: float = 2) -> Value:
    """Counted from the end, the pairs come in runs of 1, 2, 3 and so on, each of which shares its first row."""
    if x.shape[1] == 0:
        return filled(0, out)
    from_end = out.shape[0] - 1 - s.iota(out.shape[0], x.device)
    run = to((e.sqrt(to(from_end * 8 + 1, torch.float64)) - 1) / 2, torch.int64)
    first, second = x.shape[0] - 2 - run, x.shape[0] - 1 - (from_end - e.quotient(run * (run + 1), 2))
    shape = (out.shape[0], x.shape[1])
    a, b = (wide(s.gather(x, [s.broadcast_to(along(row, 0, 2), shape), 1])) for row in (first, second))
    return norm(a - b, p, [1])
