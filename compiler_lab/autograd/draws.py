"""Random operators as arithmetic on uniform draws, each a pure function of one seed.

    dropout(x, 0.1)   ->   seed = seed(); u = uniform(seed, 0, x.shape); mask = u >= 0.1; x * mask / 0.9

The seed comes from PyTorch's generator once for each call. Nothing else has state, so a draw fuses into
any kernel, and the backward can recompute a mask instead of storing it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from compiler_lab.ir.graph import Op
from compiler_lab.prims.random import philox

aten = torch.ops.aten

Draw = Callable[[], Tensor]  # Each call gives new float32 values in [0, 1), in the shape of the result.


def stream_offset(stream: int) -> int:
    """What is added to the seed for the graph's nth draw. It changes both of its halves."""
    return (stream * 0x9E3779B97F4A7C15 + (1 << 63)) % (1 << 64) - (1 << 63)


def _uniform(seed: Tensor, stream: int, shape: Sequence[int]) -> Tensor:
    return philox(seed + stream_offset(stream), torch.arange(math.prod(shape), device=seed.device)).view(shape)


SEED = Op("seed", lambda device: torch.randint(-(1 << 63), (1 << 63) - 1, (), device=device), pure=False)
UNIFORM = Op("uniform", _uniform)


def _unit(draw: Draw, dtype: torch.dtype) -> Tensor:
    """Uniform in [0, 1), with as many bits as `dtype` holds, so that rounding to it never gives 1."""
    if dtype == torch.float64:
        return draw().double() + draw().double() * 2.0**-24
    steps = 2 / torch.finfo(dtype).eps
    return draw() if dtype == torch.float32 else (draw() * steps).floor() / steps


def _normal(draw: Draw, dtype: torch.dtype) -> Tensor:
    precise = torch.float64 if dtype == torch.float64 else torch.float32
    return (-2 * (1 - _unit(draw, precise)).log()).sqrt() * (2 * math.pi * _unit(draw, precise)).cos()


def _dropout(draw: Draw, dtype: torch.dtype, input: Tensor, p: float, train: bool | None) -> Any:
    if train is False or not 0 <= p < 1:
        return None
    mask = draw() >= p
    return input * mask * (1 / (1 - p)), mask


def _bernoulli(draw: Draw, dtype: torch.dtype, self: Tensor, p: Any = None, **unused: Any) -> Any:
    chance = self if p is None else p
    if isinstance(chance, Tensor):
        torch._assert_async(((chance >= 0) & (chance <= 1)).all(), "a probability is not between 0 and 1")
    elif not 0 <= chance <= 1:
        return None
    return draw() < chance


def _between(draw: Draw, dtype: torch.dtype, to: float = 1, **named: Any) -> Any:
    low = named.get("from", 0)
    if not (dtype.is_floating_point and math.isfinite(to - low) and low <= to):
        return None
    if (low, to) == (0, 1):
        return _unit(draw, dtype)
    value = (_unit(draw, dtype) * (to - low) + low).to(dtype)
    return value.masked_fill(value == to, low)


def _gaussian(draw: Draw, dtype: torch.dtype, mean: float = 0, std: float = 1, **unused: Any) -> Any:
    if not dtype.is_floating_point or std < 0:
        return None
    return _normal(draw, dtype) if (mean, std) == (0, 1) else _normal(draw, dtype) * std + mean


def _integers(draw: Draw, dtype: torch.dtype, high: Any, low: Any = 0, **unused: Any) -> Any:
    """48 bits spread over at most 2**24 values leave no bias that could be measured."""
    if dtype not in (torch.int32, torch.int64) or not (
        0 < high - low <= 1 << 24 and -(1 << 31) <= low < high < 1 << 31
    ):
        return None
    return (_unit(draw, torch.float64) * (high - low)).long() + low


# Each takes the operator's arguments by name. It returns None for those that eager should draw, or refuse.
_OPERATORS: dict[Callable[..., Any], list[Any]] = {
    _dropout: [aten.native_dropout.default],
    _bernoulli: [aten.bernoulli.default, aten.bernoulli.p, aten.bernoulli.Tensor],
    _between: [aten.rand.default, aten.rand_like.default, aten.uniform.default],
    _gaussian: [aten.randn.default, aten.randn_like.default, aten.normal_functional.default],
    _integers: [aten.randint.default, aten.randint.low, aten.randint_like.default, aten.randint_like.low_dtype],
}
RECIPES = {op: recipe for recipe, ops in _OPERATORS.items() for op in ops}


def drawn(op: Any, named: dict[str, Any], like: Tensor, draw: Draw) -> Any:
    """What `op` returns, before it is given the dtype and strides of `like`. None if eager has to draw it."""
    if op not in RECIPES or named.get("generator") is not None or named.get("pin_memory"):
        return None
    if like.device.type not in ("cpu", "cuda") or like.dtype.is_complex:
        return None
    return RECIPES[op](draw, like.dtype, **{name: value for name, value in named.items() if name != "dtype"})
