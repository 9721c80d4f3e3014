"""The steps of a product's loop that a mask makes pointless.

    contract(k0, exp(where(k0 <= i, s, -inf) - top), v)   ->   only k0 < i + 1 matters

Each comparison of the contracted axis with something that is fixed along it is supposed false, and then true. If every
term is then zero, or -inf in a maximum, the comparison limits the loop. A term that would have been NaN is dropped too,
so a finite result never changes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from compiler_lab.fuse.contractions import Contractions
from compiler_lab.ir.loops import Scalar, stride_along
from compiler_lab.ir.sizes import Atom, Size, symbols_of
from compiler_lab.prims import elementwise as e
from compiler_lab.prims.quick import QUICK

_EXACT = {quick: exact for exact, quick in QUICK.items()}


class Limit(NamedTuple):
    """The axis matters only from `value + offset` on, or only before it."""

    is_end: bool
    value: Scalar | None
    offset: Size

    def opposite(self) -> Limit:
        return self._replace(is_end=not self.is_end)


def limits(products: Contractions, nests: Sequence[Scalar]) -> Iterator[Limit]:
    """Of the loop that `nests` share."""
    along = nests[0].contracted
    body = products.inside([x for nest in nests for x in nest.operands], along)
    for scalar in body:
        if limit := _where_it_holds(products, scalar, along):
            for truth in (False, True):
                known = _consequences(products.loop.scalars, {scalar: truth})
                keeps_its_maxima = all(known.get(x.operands[0]) == -math.inf for x in body if x.kind == "running")
                if keeps_its_maxima and all(_adds_nothing(nest, known) for nest in nests):
                    yield limit.opposite() if truth else limit


def _where_it_holds(products: Contractions, scalar: Scalar, along: Atom) -> Limit | None:
    if scalar.kind == "test" and not scalar.operands and (step := stride_along(scalar.index, along)) in (1, -1):
        rest = scalar.index - step * along.expr
        if symbols_of(rest).isdisjoint(products.inner):
            return Limit(False, None, -rest) if step == 1 else Limit(True, None, rest + 1)
    if scalar.kind == "apply" and scalar.detail in (e.lt, e.le) and scalar.operands[0].dtype == torch.int64:
        for is_end, (place, bound) in ((True, scalar.operands), (False, scalar.operands[::-1])):
            if place.kind == "index" and place.index == along.expr and products.level(bound) is None:
                return Limit(is_end, bound, int(is_end == (scalar.detail is e.le)))
    return None


def _adds_nothing(nest: Scalar, known: dict[Scalar, Any]) -> bool:
    if nest.kind == "contract":
        return any(known.get(x) == 0 for x in nest.operands)
    return bool(known.get(nest.operands[0]) == nest.detail.init(nest.dtype)[0])


def _consequences(scalars: Sequence[Scalar], known: dict[Scalar, Any]) -> dict[Scalar, Any]:
    """The scalars whose value follows, but for NaN. Only truths, zero and -inf are followed through arithmetic."""
    for scalar in (x for x in scalars if x not in known):
        given = [known.get(x) for x in scalar.operands]
        if scalar.kind == "constant":
            known[scalar] = scalar.detail
        elif scalar.kind in ("cast", "round") and given[0] in (0, -math.inf) and scalar.dtype.is_floating_point:
            known[scalar] = given[0]
        elif scalar.kind == "apply":
            known[scalar] = _outcome(_EXACT.get(scalar.detail, scalar.detail), scalar.dtype, *given)
    return known


def _outcome(prim: e.Elementwise, dtype: torch.dtype, first: Any, *others: Any) -> Any:
    given = (first, *others)
    if prim is e.where:
        return others[not first] if first is not None else others[0] if others[0] == others[1] else None
    if prim is e.implied:
        return first
    if dtype == torch.bool:
        deciding = {e.and_: False, e.or_: True}.get(prim)
        if prim is e.not_ or deciding is None:
            return not first if prim is e.not_ and first is not None else None
        return deciding if deciding in given else None if None in given else not deciding
    if (prim is e.mul and 0 in given) or (prim in (e.div, e.neg) and first == 0) or (prim is e.add and given == (0, 0)):
        return 0
    if prim is e.exp:
        return 0 if first == -math.inf else None
    is_scaled = prim in (e.mul, e.div) and first == -math.inf and (others[0] or 0) > 0
    stays = is_scaled or (prim is e.add and -math.inf in given) or (prim is e.sub and first == -math.inf)
    return -math.inf if stays else None
