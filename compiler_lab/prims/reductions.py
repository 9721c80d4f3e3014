"""Reductions. Each has a tuple of state, which `init` starts, `combine` advances and `finish` turns into results."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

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


@dataclass(frozen=True, eq=False, repr=False)
class Reduction:
    """`combine` and `finish` are first given a builder of values, as in `tile/builder.py`.

    Terms may be shared among lanes, each with a state of its own, so `finish` joins those with `across`. A term that
    equals the first number of `init` must change nothing, since it stands for what lies past the end of a row.
    """

    name: str
    state: tuple[str, ...]  # What each part is called. There are as many results.
    init: Callable[[torch.dtype], tuple[Any, ...]]
    combine: Callable[[Any, Sequence[Any], Any], Sequence[Any]]
    finish: Callable[[Any, Sequence[Any]], Sequence[Any]]
    kind: str = ""  # The one of `COMBINE` that it is, if it is no more than that.

    def __repr__(self) -> str:
        return self.name


def _plain(kind: str, label: str) -> Reduction:
    return Reduction(
        kind,
        (label,),
        init=lambda dtype: (identity(kind, dtype),),
        combine=lambda build, state, term: (build.apply(COMBINE[kind], state[0], term),),
        finish=lambda build, state: (build.across(kind, state[0], 0),),
        kind=kind,
    )


PLAIN = {
    kind: _plain(kind, label) for kind, label in zip(COMBINE, ("total", "product", "largest", "smallest"), strict=True)
}


@cache
def softmax_statistics(exp: e.Elementwise) -> Reduction:
    """A maximum, and the sum of exponentials about it, in one sweep. The sum is rescaled whenever the maximum grows."""

    def combine(build: Any, state: Sequence[Any], term: Any) -> Sequence[Any]:
        (largest, total), term = state, build.named(term, "value")
        apart = build.apply(exp, build.apply(e.neg, build.apply(e.abs_, build.apply(e.sub, term, largest))))
        ratio = build.named(build.apply(e.where, build.apply(e.eq, term, -math.inf), 0.0, apart), "ratio")
        rescaled, added = build.fma(total, ratio, 1.0), build.apply(e.add, total, ratio)
        return build.apply(e.maximum, largest, term), build.apply(
            e.where, build.apply(e.lt, largest, term), rescaled, added
        )

    def finish(build: Any, state: Sequence[Any]) -> Sequence[Any]:
        largest = build.across("max", state[0], 0)
        scale = build.apply(exp, build.apply(e.sub, state[0], largest))
        return largest, build.across("sum", build.apply(e.mul, state[1], scale), 1)

    return Reduction(f"max_and_sum_{exp.name}", ("largest", "total"), lambda dtype: (-math.inf, 0.0), combine, finish)
