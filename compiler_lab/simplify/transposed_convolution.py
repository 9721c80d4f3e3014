"""A transposed convolution with a stride, as plain ones whose results are interleaved. The CPU's library is slow at it.

With a stride of 2 and the taps a, b, c, the even places of the result see only a and c, and the odd ones only b:

    out[2 * m] = a * x[m] + c * x[m - 1]        out[2 * m + 1] = b * x[m]

Such a remainder is a phase. Phases with as many taps share a call, as further channels. No tap is made up of zeros,
which would turn an infinity into NaN.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from compiler_lab.ir.sizes import hint
from compiler_lab.ir.target import Target
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Value, current
from compiler_lab.prims.calls import Extern
from compiler_lab.prims.lowerings.helpers import joined, padded
from compiler_lab.simplify.convolution_calls import as_image, as_sequence, convolve, for_each, with_bias

RULE = "transposed-by-phases"
REASON = "Each remainder of its stride sees only some taps, so it runs as plain convolutions that are then interleaved."

_FEWEST_MULTIPLICATIONS = 1 << 24  # With fewer, more calls cost more than they save.


class _Phases(NamedTuple):
    first: int
    count: int  # type: ignore[assignment]
    taps: int


def _phases_of(size: int, step: int) -> list[_Phases]:
    whole, spare = divmod(size, step)
    return [x for x in (_Phases(0, spare, whole + 1), _Phases(spare, step - spare, whole)) if x.count]


def by_phases(op: Extern, target: Target, x: Value, weight: Any, bias: Value | None, *settings: Any) -> Value | None:
    rank, (stride, padding, dilation, transposed, _, groups) = x.ndim - 2, settings
    steps, window = for_each(stride, rank), weight.shape[2:]
    is_plain = transposed and groups == 1 and {*dilation} == {1} and x.dtype == torch.float32
    if not is_plain or not all(isinstance(n, int) for n in (*weight.shape, *steps)) or math.prod(steps) == 1:
        return None
    if hint(x.type.numel) * math.prod(weight.shape[1:]) < _FEWEST_MULTIPLICATIONS:
        return None
    classes = list(map(_phases_of, window, steps))
    lengths = [length + phases[0].taps - 1 for length, phases in zip(x.shape[2:], classes, strict=True)]

    def result_for(chosen: list[_Phases]) -> Value:
        """As [batch, the phases of each side, channels, the places of each side]."""
        if len(chosen) < rank:
            return joined([result_for([*chosen, phases]) for phases in classes[len(chosen)]], 1 + len(chosen))
        counts = [phases.count for phases in chosen]
        if not all(phases.taps for phases in chosen):
            return s.full(0.0, (x.shape[0], *counts, weight.shape[1], *lengths), x.dtype, x.device)
        part = _convolved(x, _filters(weight, chosen, steps))
        for dim, length in enumerate(lengths, 2):
            part = padded(part, dim, 0, length - part.shape[dim], 0)
        return s.reshape_to(part, (x.shape[0], *counts, weight.shape[1], *lengths))

    order = [dim for side in range(rank) for dim in (rank + 2 + side, 1 + side)]
    result = s.permute_to(result_for([]), (0, rank + 1, *order))
    result = s.reshape_to(result, (*result.shape[:2], *(n * step for n, step in zip(lengths, steps, strict=True))))
    wanted = current().replaced_type.shape
    for dim, border in enumerate(for_each(padding, rank), 2):
        result = padded(result, dim, -border, wanted[dim] + border - result.shape[dim], 0)
    return with_bias(result, bias)


def _filters(weight: Value, chosen: list[_Phases], steps: list[int]) -> Value:
    """As [phases and output channels, input channels, taps in reverse]."""
    rank = len(chosen)
    for dim, (phases, step) in enumerate(zip(chosen, steps, strict=True), 2):
        weight = s.slice_of(weight, dim, phases.first, weight.shape[dim] - phases.first)
        weight = s.windows(weight, dim, phases.count, 1, phases.taps, step)
        weight = s.slice_of(weight, weight.ndim - 1, phases.taps - 1, phases.taps, -1)
    weight = s.permute_to(weight, (*range(2, 2 + rank), 1, 0, *range(2 + rank, weight.ndim)))
    return s.reshape_to(weight, (math.prod(weight.shape[: rank + 1]), *weight.shape[rank + 1 :]))  # type: ignore[arg-type]


def _convolved(x: Value, filters: Value) -> Value:
    """Wherever they overlap at all."""
    if x.ndim == 3:
        return as_sequence(_convolved(as_image(x), as_image(filters)))
    ones = [1] * (x.ndim - 2)
    return convolve(x, filters, ones, [taps - 1 for taps in filters.shape[2:]], ones)
