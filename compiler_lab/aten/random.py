"""Random operators. They stay calls of PyTorch's own kernels, in the program's order, so they draw eager's numbers.

    noise = torch.empty_like(x).bernoulli_(0.9)   ->   noise = aten.bernoulli_(shape, strides, dtype, device, 0.9)

Many take a tensor only for its layout. Those become fills of new memory, so that nothing need compute it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from compiler_lab.internals import OpOverload
from compiler_lab.ir.effects import Effects
from compiler_lab.ir.graph import Op

aten = torch.ops.aten

States = dict[torch.Generator, torch.Tensor]

_IN_PLACE = {
    aten.bernoulli_.float,
    aten.cauchy_.default,
    aten.exponential_.default,
    aten.geometric_.default,
    aten.log_normal_.default,
    aten.normal_.default,
    aten.random_.default,
    aten.random_.to,
    getattr(aten.random_, "from"),
    aten.uniform_.default,
}
# What each of these does to its new tensor.
_LIKE = {
    aten.bernoulli.p: aten.bernoulli_.float,
    aten.rand_like.default: aten.uniform_.default,
    aten.randn_like.default: aten.normal_.default,
    aten.randint_like.default: aten.random_.to,
    aten.randint_like.low_dtype: getattr(aten.random_, "from"),
}


class Fill(Op):
    """fill(shape, strides, dtype, device, *parameters): a new tensor of random numbers."""


def as_fill(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Fill | None:
    """What stands for `op` if it ignores the values of its first argument. The others are the fill's parameters."""
    in_place = _LIKE.get(op, op)
    if in_place not in _IN_PLACE or kwargs.get("generator") is not None or kwargs.get("pin_memory"):
        return None
    return _fill(in_place)


def dtype_drawn(fill: Fill, dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The CPU tosses the same coins for any dtype, so a dropout's mask need take only a byte for each element."""
    return torch.bool if fill is _fill(aten.bernoulli_.float) and device.type == "cpu" else dtype


def generator_of(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    return getattr(torch, device.type).default_generators[device.index]  # type: ignore[no-any-return]


def _toss(p: Any, shape: Any, strides: Any, dtype: torch.dtype, is_dropout: bool, *, device: Any) -> torch.Tensor:
    """`p` may be in a tensor on the CPU. It is the chance of a true, or else a dropout's chance of a false."""
    like, p = torch.empty_strided(shape, strides, dtype=dtype, device=device), float(p)
    if is_dropout and like.is_cuda:
        return torch.native_dropout(like, p, True)[1]
    drawn = torch.empty_like(like, dtype=torch.bool if like.is_cpu else dtype)
    return drawn.bernoulli_(1 - p if is_dropout else p).bool()


def _describe_toss(p: Any, shape: Any, strides: Any, dtype: torch.dtype, is_dropout: bool, *, device: Any) -> Any:
    return torch.empty_like(torch.empty_strided(shape, strides, dtype=torch.bool, device=device))


_library = torch.library.Library("compiler_lab", "FRAGMENT")
_AFTER_P = "SymInt[] shape, SymInt[] strides, ScalarType dtype, bool is_dropout, *, Device device) -> Tensor"
_library.define(f"coins(Tensor p, {_AFTER_P}", tags=(torch.Tag.nondeterministic_seeded,))
_library.define(f"coins.fixed(float p, {_AFTER_P}", tags=(torch.Tag.nondeterministic_seeded,))
_library.impl("coins.fixed", _toss, "CompositeExplicitAutograd")
_library.impl("coins", _toss, "CPU")
_library.impl("coins", _describe_toss, "Meta")
coins = torch.ops.compiler_lab.coins.default  # What eager would draw, for a probability that changes between calls.
fixed_coins = torch.ops.compiler_lab.coins.fixed


@contextmanager
def generators_at(states: States) -> Iterator[None]:
    """A block that draws from these states. Afterwards their generators are where they were before it."""
    before = {generator: generator.get_state() for generator in states}
    try:
        for generator, state in states.items():
            generator.set_state(state)
        yield
    finally:
        for generator, state in before.items():
            generator.set_state(state)


@cache
def _fill(op: Callable[..., torch.Tensor]) -> Fill:
    def fill(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: Any, *parameters: Any) -> Any:
        return op(torch.empty_strided(shape, strides, dtype=dtype, device=device), *parameters)

    return Fill(str(op).rpartition(".")[0], fill, effects=Effects(draws=True, shares_memory=True))
