"""Whether two values differ by more than rounding. Every comparison of results goes through `Tolerance`.

Each element is judged on its own, so that a mask of -1e9 hides nothing beside it. But no fixed tolerance can judge an
element. The gradient of a bias that feeds a batch norm is zero, so all that is computed of it is rounding error, and an
`argmax` of a near tie may go either way. So where elements are not plainly close, the reference runs again with its
floats shaken in the last bits. What that moves, rounding may move too.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from compiler_lab.internals import TorchDispatchMode, tree_map
from compiler_lab.ir.boundary import memory_of

_PLAINLY_CLOSE = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 2e-2}  # Relative.
_MARGIN = 8  # Times what shaking moved an element.
_MOST_TRIALS = 16

Note = Callable[[Hashable, Any, Any], None]  # Takes a value's name, then the value shaken, then the value unshaken.
Trial = Callable[[torch.Generator, Note], None]  # Runs the reference once, shaken by the generator.


@dataclass
class _Noise:
    moved: Tensor  # The furthest that any trial has moved each element.
    surprises: list[int] = field(default_factory=list)  # For each trial: the elements that the earlier ones would fail.


class Tolerance:
    """`trial` is called only as often as it is needed, which is never for values that are plainly close."""

    def __init__(self, trial: Trial) -> None:
        self._trial, self._trials, self._generator = trial, 0, torch.Generator()
        self._noise: dict[Hashable, _Noise] = {}

    def difference(self, name: Hashable, got: Any, expected: Any) -> str | None:
        """How `got` differs, in words that go on from its name. None if rounding explains it."""
        if not (isinstance(got, Tensor) and isinstance(expected, Tensor)):
            return None if type(got) is type(expected) and repr(got) == repr(expected) else "is another value"
        if (got.shape, got.dtype) != (expected.shape, expected.dtype):
            return f"is {got.dtype} {list(got.shape)}, not {expected.dtype} {list(expected.shape)}"
        apart, wrong = _compare(got, expected)
        while True:
            noise = self._noise.get(name)
            if noise and noise.moved.shape == apart.shape:
                wrong &= apart > _MARGIN * noise.moved
            if not wrong.any():
                return None
            if self._trials == _MOST_TRIALS:
                break
            self._trials += 1
            self._trial(self._generator, self._note)
        # Where many elements lie near a threshold, each new trial still tips over a few that no other has.
        if noise and int(wrong.sum()) <= sum(noise.surprises[_MOST_TRIALS // 2 :]):
            return None
        is_new_nan = bool((wrong & _comparable(got).isnan()).any())
        return f"{'has NaN, and ' * is_new_nan}differs in {int(wrong.sum()):,} of its {wrong.numel():,} values"

    def _note(self, name: Hashable, value: Any, plain: Any) -> None:
        if isinstance(value, Tensor) and isinstance(plain, Tensor) and value.shape == plain.shape:
            apart, unlike = _compare(value.to(plain.dtype), plain)
            noise = self._noise.setdefault(name, _Noise(torch.zeros_like(apart)))
            noise.surprises.append(int((unlike & (apart > _MARGIN * noise.moved)).sum()))
            noise.moved = torch.maximum(noise.moved, apart)


def _compare(got: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    """How far apart the elements are, and which are not plainly close. A NaN is infinitely far from a number."""
    dtype = expected.dtype.to_real() if expected.is_complex() else expected.dtype
    got, expected = _comparable(got), _comparable(expected)
    unequal = (got != expected) & ~(got.isnan() & expected.isnan())
    if dtype not in _PLAINLY_CLOSE:
        return (got.double() - expected.double()).abs().nan_to_num(torch.inf, torch.inf).clamp(min=1) * unequal, unequal
    apart = torch.where(unequal, (got - expected).abs().nan_to_num(torch.inf, torch.inf), 0)
    if not unequal.any():
        return apart, unequal
    size = expected.abs().nan_to_num(0, 0)
    # Inside one operation, a sum such as `1 + erf(x)` leaves an error of this size however small its result is.
    floor = 8 * torch.finfo(size.dtype).eps * float(torch.where(size <= 1, size, 0).max())
    smallest = torch.finfo(dtype).tiny * torch.finfo(dtype).eps
    return apart, apart > _PLAINLY_CLOSE[dtype] * size + max(floor, smallest)


def _comparable(x: Tensor) -> Tensor:
    x = x.detach().to_dense()
    x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    return x.float() if x.is_floating_point() and x.element_size() < 4 else x


def shaken(value: Any, generator: torch.Generator) -> Any:
    """A float tensor with each element moved in its last bits. Anything else is returned as it is."""
    if not _is_float(value):
        return value
    # Sums are reordered in float32 or wider. A 16-bit value may only be rounded at another moment.
    size = torch.finfo(value.dtype).eps * (4 if value.real.element_size() > 2 else 1)
    steps = torch.rand(value.shape, generator=generator, dtype=torch.float64, device="cpu").to(value.device) * 2 - 1
    moved = (value * (1 + size * steps)).to(value.dtype)
    return torch.where(moved.isfinite(), moved, value)  # A mask is often the largest number that there is.


def shaken_beneath(value: Any, generator: torch.Generator) -> Any:
    """The same with the same strides, for a tensor that a view or a kernel will read by them."""
    if not _is_float(value):
        return value
    return shaken(memory_of(value.resolve_conj()), generator).as_strided(value.shape, value.stride())


def _is_float(value: Any) -> bool:
    is_plain = isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested
    return is_plain and (value.dtype in _PLAINLY_CLOSE or value.dtype in (torch.complex64, torch.complex128))


class ShakingOperands(TorchDispatchMode):
    """Shakes eager code, forward and backward. A view and a write must get the very memory that they were given.

    A run that branches another way says nothing of rounding. So `branches` has the bools that Python reads from
    tensors: a run without a generator shakes nothing and fills it in, and a shaken run is given them in turn.
    """

    def __init__(self, generator: torch.Generator | None, branches: list[bool] | None = None) -> None:
        super().__init__()
        self._generator, self._branches, self._read = generator, [] if branches is None else branches, 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._generator and not any(argument.alias_info for argument in op._schema.arguments):
            args = tree_map(partial(shaken_beneath, generator=self._generator), args)
        result = op(*args, **(kwargs or {}))
        if type(result) is not bool:
            return result
        self._read += 1
        self._branches += [result] * (self._read > len(self._branches))
        return self._branches[self._read - 1]
