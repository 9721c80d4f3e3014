"""Ways to refill a program's floats with extreme numbers. Shapes and strides stay, so one compile serves them all."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.utils import _pytree as pytree

from tests.operators.accuracy import FLOORS
from tests.operators.compare import assert_matches, attempt, brief, copies, gradients, tensors_in
from tests.operators.float64 import in_float64


class Fill(NamedTuple):
    name: str
    change: Callable  # Takes a tensor's values as float64, and gives others.
    scale: float = 1.0  # The size of the terms that may cancel.
    only: int | None = None  # Which of the floats it changes, counted from 0, if not all. -1 is the incoming gradient.


def _chance(x):
    return torch.rand(x.shape, dtype=torch.float64, device="cpu").to(x.device)


def _sprinkled(*numbers):
    def change(x):
        for number in numbers:
            luck = _chance(x)
            x = x.masked_fill((luck < min(0.15, 3 / x.numel())) | (luck == luck.min()), number)
        return x

    return change


def _masked(number):
    """The first row altogether, and part of each other."""

    def change(x):
        is_first_row = torch.arange(x.numel(), device=x.device).view(x.shape) < (x.shape[-1] if x.ndim else 1)
        return x + torch.where(is_first_row | (_chance(x) < 0.3), torch.tensor(number, dtype=torch.float64), 0)

    return change


def fills(dtype):
    limits = torch.finfo(dtype)
    powers = {torch.float16: (-6, -3, 2, 3), torch.float64: (-100, -30, 30, 100)}.get(dtype, (-30, -20, 10, 18, 20, 30))
    found = [Fill(f"times 1e{n}", lambda x, n=n: x * 10.0**n, min(10.0**n, 1)) for n in powers]
    found += [
        Fill("times 20", lambda x: x * 20),
        Fill("of every magnitude", lambda x: x * 10 ** (powers[0] + _chance(x) * (powers[-1] - powers[0]))),
        Fill("far from zero", lambda x: x + 1000),
        Fill("all alike", lambda x: torch.full_like(x, 0.7 * 10.0 ** powers[-1])),
        Fill("with signed zeros", lambda x: torch.where(_chance(x) < 0.5, x, x * 0)),
        Fill("all zeros", lambda x: x * 0),
    ]
    special = {"NaN": [math.nan], "inf": [math.inf], "-inf": [-math.inf], "both infinities": [math.inf, -math.inf]}
    for only in (0, 1, -1):
        found += [Fill(f"{name} in float {only}", _sprinkled(*x), only=only) for name, x in special.items()]
        found += [
            Fill(f"float {only} times 1e{n}", lambda x, n=n: x * 10.0**n, only=only) for n in powers[:: len(powers) - 1]
        ]
    masks = (max(limits.min, -1e150), -1e4 if dtype == torch.float16 else -1e9, -math.inf)
    return found + [Fill(f"masked by {number:.3g}", _masked(number), only=0) for number in masks]


def _refill(x, fill):
    """In place. Elements that share memory are left as they are."""
    if x.numel() and x.layout == torch.strided and torch._debug_has_internal_overlap(x) != 1:
        x.detach().copy_(fill.change(x.detach().double()))
    return x


def faults(fast, fn, arguments, dtype, differentiated=False, after=lambda returned: returned):
    """For each fill under which `fast` does not match `fn`, by its name: how they differ."""
    found = {fill.name: _fault(fast, fn, arguments, dtype, fill, differentiated, after) for fill in fills(dtype)}
    return {name: fault for name, fault in found.items() if fault}


def _fault(fast, fn, arguments, dtype, fill, differentiated, after):
    torch.manual_seed(0)
    given = copies(arguments)
    floats = [x for x in tensors_in(given) if x.is_floating_point()]
    if (fill.only == -1 and not differentiated) or (fill.only or 0) >= len(floats):
        return None
    for x in floats if fill.only is None else floats[fill.only : fill.only + 1] * (fill.only >= 0):
        _refill(x, fill)

    def incoming(gradient):
        """Beside `finfo.min` it is made small, or the order of a sum would decide whether it overflows."""
        return _refill(gradient, fill) if fill.only == -1 else gradient / 1024 if "masked" in fill.name else gradient

    def observe(each, given=given):
        returned = each(*(mine := copies(given)))
        torch.manual_seed(0)
        return gradients(after(returned), mine, incoming) if differentiated else (returned, tensors_in(mine))

    if any(x.is_cuda for x in floats) and isinstance(attempt(observe, fn, _on_the_cpu(given)), Exception):
        return None  # A check that fails in a GPU's kernel ends the process.
    # Float64 has no wider run to show how much these numbers magnify rounding, so it gets float32's floor.
    limits = {"scale": fill.scale, "floor": FLOORS[torch.float32] if dtype == torch.float64 else None}
    try:
        assert_matches(attempt(observe, fast), attempt(observe, fn), lambda: in_float64(observe, fn), **limits)
    except AssertionError as error:
        return brief(error)
    return None


def _on_the_cpu(tree):
    return pytree.tree_map_only(torch.Tensor, lambda x: x.detach().cpu().requires_grad_(x.requires_grad), tree)
