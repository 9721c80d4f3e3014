"""Operators that make a tensor from numbers, or copy one."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from compiler_lab.ir.graph import TensorType
from compiler_lab.prims import elementwise as e
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Value
from compiler_lab.prims.lowerings.helpers import NoLowering, as_number, aten, filled, lowers, positions, to

_EMPTY = (aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted, aten.new_empty, aten.new_empty_strided)
_ZEROS = (aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero, aten._efficientzerotensor)


def _constant(out: TensorType, value: Any, options: dict[str, Any]) -> Value:
    if options.get("pin_memory"):
        raise NoLowering
    if isinstance(value, float) and out.dtype.itemsize == 2 and out.dtype.is_floating_point:
        value = torch.tensor(value, dtype=torch.float64).to(out.dtype).item()
    return filled(value, out)


lowers(*_EMPTY, *_ZEROS)(lambda out, *args, **options: _constant(out, 0, options))
lowers(aten.ones, aten.ones_like, aten.new_ones)(lambda out, *args, **options: _constant(out, 1, options))
lowers(aten.full, aten.full_like, aten.new_full, aten.scalar_tensor, aten.fill)(
    lambda out, *args, **options: _constant(out, args[-1], options)
)


@lowers(aten.clone, aten.lift_fresh_copy, aten._to_copy)
def copy_of(out: TensorType, x: Value, **options: Any) -> Value:
    """A value has no memory, so a copy of it is itself."""
    if options.get("pin_memory"):
        raise NoLowering
    return to(x, out.dtype)  # type: ignore[no-any-return]


@lowers(aten.copy)
def copy(out: TensorType, target: Value, source: Any, non_blocking: bool = False) -> Value:
    if isinstance(source, Value) and source.ndim > target.ndim:
        source = s.reshape_to(source, source.shape[source.ndim - target.ndim :])
    return filled(source, out)


@lowers(aten.arange)
def arange(out: TensorType, *bounds: Any, **options: Any) -> Value:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    steps = s.iota(out.shape[0], out.device)
    if not out.dtype.is_floating_point:  # Eager drops the fractions first.
        start, step = (int(x) if isinstance(x, float) else x for x in (start, step))
    elif isinstance(start, float) or isinstance(step, float):
        steps = s.cast(steps, torch.float64 if out.device.type == "cpu" else e.computed_in(out.dtype))
    steps = steps if step == 1 else steps * step
    return to(steps if start == 0 else steps + start, out.dtype)  # type: ignore[no-any-return]


@lowers(aten.linspace)
def linspace(out: TensorType, start: Any, end: Any, steps: Any, **options: Any) -> Value:
    """The second half is measured back from the end, so that both ends are exact."""
    exact = torch.float64 if out.device.type == "cpu" else torch.float32
    dtype = e.computed_in(out.dtype) if out.dtype.is_floating_point else exact
    if (count := out.shape[0]) != 0:
        start, end = as_number(start, out), end if count == 1 else as_number(end, out)
    start, end = (to(_constant(replace(out, shape=()), x, options), dtype) for x in (start, end))
    if count == 1:
        return start
    at, step = s.iota(count, out.device), (end - start) / (count - 1)
    return e.where(at < count // 2, start + step * to(at, dtype), end - step * to(count - 1 - at, dtype))


@lowers(aten.eye)
def eye(out: TensorType, *sizes: Any, **options: Any) -> Value:
    return e.eq(positions(out.shape, 0, out.device), positions(out.shape, 1, out.device))
