"""A float32 matrix product from float16 halves of its operands, as Ootomo and Yokota compute it (arXiv 2203.03341).

    row = unit * (high + low / 2048)            a @ b = units * (high @ high + (low @ high + high @ low) / 2048)

The halves hold 23 bits of each entry that is within 2^27 of its row's largest. `need` says what else a row has: the
least sum of magnitudes beside which its lost bits do not matter. Where the terms fall short of that, or the result is
NaN, the operands themselves are multiplied in float32. `simplify/split_products.py` makes the parts.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor

from compiler_lab.aten.libraries import PRODUCT
from compiler_lab.ir.graph import Node
from compiler_lab.ir.strides import Strides
from compiler_lab.prims import structure as s
from compiler_lab.prims.calls import Extern

LOW_SCALE = 2048.0


class Halves(NamedTuple):
    """Of a matrix whose last axis is the contracted one."""

    high: Any
    low: Any
    unit: Any  # For each row, a power of two.
    need: Any


def _reference(*operands: Tensor) -> Tensor:
    return operands[-2] @ operands[-1]


@lru_cache(maxsize=256)
def split_product(left: Strides, right: Strides) -> Extern:
    """It takes the halves of `a`, those of `b`'s transpose, and then `a` and `b`. It is given the halves' strides."""
    strides: Any = (left, left, None, None, right, right, None, None, None, None)
    return Extern("split_mm", _reference, _reference, PRODUCT, strides, effects=PRODUCT.effects)


def is_split(node: Node) -> bool:
    return getattr(node.op, "target", None) is _reference


def halves_of(operands: Sequence[Any]) -> tuple[Halves, Halves]:
    return Halves(*operands[:4]), Halves(*operands[4:8])


def made_for(products: Iterable[Node]) -> set[Node]:
    """The halves of those that are split, and all that lies between them and the operands."""
    found: set[Node] = set()
    for node in filter(is_split, products):
        operands, pending = {_behind(x) for x in node.args[-2:]}, list(node.args[:-2])
        while pending:
            if (x := pending.pop()) not in found and _behind(x) not in operands:
                found.add(x)
                pending += x.inputs
    return found


def _behind(x: Node) -> Node:
    """Its views and its padding."""
    x = s.viewed(x)
    return _behind(x.args[0][0]) if x.op is s.concat else x
