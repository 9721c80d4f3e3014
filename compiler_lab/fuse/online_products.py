"""A softmax between two products in one loop, as in flash attention.

    top = inner(max, s); total = inner(sum, exp(s - top)); out = contract(exp(s - top) / total, v)

Each of the three waits for the one before. But a factor that is fixed along the axis can be taken out of a sum, and so
can the difference between the maximum and the maximum so far. Then none waits:

    e = exp(s - running(s)); total = inner(sum, e) * c; out = contract(e, v) * c / total

`c` is `exp(last running - top)`. It is 1, but in a row that sees nothing, where it makes the NaN that the program does.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch

from compiler_lab.fuse.contractions import Contractions
from compiler_lab.ir.loops import Kind, Loop, Scalar
from compiler_lab.prims import elementwise as e
from compiler_lab.prims.quick import QUICK
from compiler_lab.prims.reductions import PLAIN

_EXPONENTIALS, _DIVISIONS = (e.exp, QUICK[e.exp]), (e.div, QUICK[e.div])


def rewrite(loop: Loop) -> list[Scalar]:
    """Returns the sums that no longer wait for their maximum."""
    tops = [x for x in loop.scalars if x.kind == "inner" and x.detail is PLAIN["max"] and x.dtype == torch.float32]
    joined = [nest for top in tops for nest in _Rewriter(loop, top).rewrite()]
    if joined:
        loop.drop_unused()
    return joined


class _Rewriter:
    def __init__(self, loop: Loop, top: Scalar) -> None:
        self.loop, self.top, self.level = loop, top, Contractions(loop).level
        self.waiting = {top}
        for scalar in loop.scalars:
            self.waiting.update([scalar] * (not self.waiting.isdisjoint(scalar.uses)))
        self.order: list[Scalar] = []
        self.made: dict[Any, Scalar] = {}

    def rewrite(self) -> list[Scalar]:
        joined = []
        for scalar in self.loop.scalars:
            is_sum = scalar.kind == "contract" or (scalar.kind == "inner" and scalar.detail is PLAIN["sum"])
            if is_sum and scalar.index == self.top.index and self._take_out_factors(scalar):
                joined.append(scalar)
            self.order.append(scalar)
        if joined:
            self.loop.scalars = self.order
        return joined

    def _take_out_factors(self, nest: Scalar) -> bool:
        late = [x for x in nest.operands if x in self.waiting]
        factors: list[tuple[e.Elementwise, Scalar]] = []
        if len(late) != 1 or (term := self._without_factors(late[0], factors)) is None:
            return False
        self.order.append(result := replace(nest, operands=tuple(term if x in late else x for x in nest.operands)))
        for prim, factor in factors:
            result = self._make("apply", nest, (result, factor), prim)
        vars(nest).update(vars(self.order.pop()))  # Its users now see the last of these steps.
        return True

    def _without_factors(self, x: Scalar, factors: list[tuple[e.Elementwise, Scalar]]) -> Scalar | None:
        """`x` in terms of the running maximum, if it is one exponential of the scores times other things."""
        if x.kind == "round":
            return self._without_factors(x.operands[0], factors)
        if x.kind != "apply":
            return None
        if x.detail in _EXPONENTIALS and (shifted := x.operands[0]).detail is e.sub:
            scores, shift = shifted.operands
            if scores is not self.top.operands[0] or self.level(shift):
                return None
            factors.append((e.mul, self._exponential(x, self._last_running(), shift)))
            return self._exponential(x, scores, self._make("running", self.top, (scores,), x.detail, self.top.index))
        if x.detail is e.mul or x.detail in _DIVISIONS:
            for rest, factor in (x.operands, x.operands[::-1])[: 1 + (x.detail is e.mul)]:
                is_fixed = self.level(factor) is None
                if rest in self.waiting and self.level(rest) and (is_fixed or factor not in self.waiting):
                    if (term := self._without_factors(rest, factors)) and is_fixed and factor in self.waiting:
                        factors.append((x.detail, factor))
                        return term
                    return term and self._make("apply", x, (term, factor), x.detail)
        return None

    def _exponential(self, like: Scalar, a: Scalar, b: Scalar) -> Scalar:
        return self._make("apply", like, (self._make("apply", like, (a, b), e.sub),), like.detail)

    def _last_running(self) -> Scalar:
        top, lowest, zero = self.top, *(self._make("constant", self.top, (), x) for x in (-math.inf, 0.0))
        sees_nothing = self._make("apply", top, (top, lowest), e.eq)
        return self._make("apply", top, (sees_nothing, zero, top), e.where)

    def _make(self, kind: Kind, like: Scalar, operands: tuple[Scalar, ...], detail: Any, index: Any = 0) -> Scalar:
        if (key := (kind, operands, detail)) not in self.made:
            dtype = torch.bool if detail is e.eq else torch.float32
            self.made[key] = Scalar(kind, dtype, operands, detail, index, None, like.node)
            self.order.append(self.made[key])
        return self.made[key]
