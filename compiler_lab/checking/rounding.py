"""Whether two values differ by more than rounding.

No fixed tolerance can say. The gradient of a bias that feeds a batch norm is zero, so all that is computed of it is
rounding error, and an `argmax` of a near tie may go either way. So where values are not plainly close, the earlier
stage runs again with each of its floats shaken in the last bits. What that moves, rounding may move too.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compiler_lab.ir.boundary import ALIAS, INPUT, RESULT, SAVE, memory_of
from compiler_lab.ir.graph import Node

# Relative to the largest value in the tensor, since a reordered sum errs by its terms and not by its result.
_PLAINLY_CLOSE = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 2e-2}
_MARGIN = 8  # Times what shaking moved a value.
TRIALS = 3


class Distance(NamedTuple):
    norm: float = 0.0  # Over the elements that are finite in both.
    others: int = 0  # The number of the rest that differ.


class Noise:
    """`trials` runs a stage shaken, and gives each value's distance from the unshaken one. It is called if needed."""

    def __init__(self, trials: Callable[[], Mapping[str, Distance]]) -> None:
        self._trials = trials
        self._found: Mapping[str, Distance] | None = None

    def difference(self, key: str, got: Any, expected: Any) -> str | None:
        """How `got` differs, in words that go on from its name. None if rounding explains it."""
        if not (isinstance(got, Tensor) and isinstance(expected, Tensor)):
            return None if type(got) is type(expected) and repr(got) == repr(expected) else "is another value"
        if (got.shape, got.dtype) != (expected.shape, expected.dtype):
            return f"is {got.dtype} {list(got.shape)}, not {expected.dtype} {list(expected.shape)}"
        tolerance = _PLAINLY_CLOSE.get(expected.dtype.to_real() if expected.is_complex() else expected.dtype, 0.0)
        got, expected = _comparable(got), _comparable(expected)
        wrong = got != expected
        if tolerance and wrong.any():
            scale = float(expected.nan_to_num(0, 0, 0).abs().max())
            wrong = ~torch.isclose(got, expected, rtol=0, atol=tolerance * scale, equal_nan=True)
        if not wrong.any():
            return None
        if self._found is None:
            self._found = self._trials()
        apart, noise = distance(got, expected), self._found.get(key, Distance())
        if any(noise) and apart.norm <= _MARGIN * noise.norm and apart.others <= _MARGIN * noise.others:
            return None
        count, is_new_nan = int(wrong.sum()), bool((got.isnan() & ~expected.isnan()).any())
        return f"{'has NaN, and ' * is_new_nan}differs in {count:,} of its {wrong.numel():,} values"


def distance(a: Tensor, b: Tensor) -> Distance:
    a, b = _comparable(a).double(), _comparable(b).double()
    finite = a.isfinite() & b.isfinite()
    same = (a == b) | (a.isnan() & b.isnan())
    return Distance(float((a - b)[finite].norm()), int((~finite & ~same).sum()))


def shaken(node: Node, value: Any, generator: torch.Generator) -> Any:
    """What leaves the graph is left alone, since it must stay the same memory."""
    is_float = isinstance(value, Tensor) and value.dtype in _PLAINLY_CLOSE
    if not is_float or node.op in (ALIAS, RESULT, SAVE):
        return value
    if node.op is INPUT:  # Later views rely on its strides, so it is the memory beneath that is shaken.
        memory = memory_of(value)
        return _shaken(memory, generator).as_strided(value.shape, value.stride())
    return _shaken(value, generator)


def _shaken(value: Tensor, generator: torch.Generator) -> Tensor:
    # Sums are reordered in float32 or wider. A 16-bit value may only be rounded at another moment.
    size = torch.finfo(value.dtype).eps * (4 if value.element_size() > 2 else 1)
    steps = torch.rand(value.shape, generator=generator, dtype=torch.float64, device="cpu").to(value.device) * 2 - 1
    return (value * (1 + size * steps)).to(value.dtype)


def _comparable(x: Tensor) -> Tensor:
    x = x.detach().to_dense()
    x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    return x.float() if x.is_floating_point() and x.element_size() < 4 else x
