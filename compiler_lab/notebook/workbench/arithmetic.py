"""The integer arithmetic of a kernel's tiles, run on tensors, to learn where its loads, stores and loops go."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from compiler_lab.fuse.work import Symbols, value_of
from compiler_lab.ir.sizes import Atom, Size, terms_of
from compiler_lab.ir.tiles import Value
from compiler_lab.prims.elementwise import and_

TILE_RANK = 4  # The dimensions of loops come before this many, which are left for a tile's own.
_OF_ATOMS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "//": operator.floordiv,
    "%": operator.mod,
    "min": torch.minimum,
    "max": torch.maximum,
}


class Arithmetic:
    """A value that depends on data is None. A mask of that kind is taken to hold."""

    def __init__(self, symbols: Symbols, program: Tensor) -> None:
        """`program` is its number, or those of many along a dimension before the tile's."""
        self.bound: dict[Atom, Tensor | None] = {}
        self._symbols, self._program = symbols, program
        self._values: dict[Value, Tensor | None] = {}

    def value(self, value: Value) -> Tensor | None:
        if value not in self._values:
            self._values[value] = self._compute(value)
        return self._values[value]

    def _compute(self, value: Value) -> Tensor | None:
        match value.op:
            case "constant":
                return torch.tensor(value.detail, dtype=value.dtype)
            case "program":
                return self._program
            case "lanes":
                return torch.arange(math.prod(value.shape)).view(value.shape)
            case "index" | "test":
                size = self.size(value.index)
                return size >= 0 if size is not None and value.op == "test" else size
            case "extreme":
                if (tile := self.value(value.operands[0])) is None:
                    return None
                extreme = torch.amax if value.detail == "max" else torch.amin
                return extreme(tile[(None,) * (TILE_RANK - tile.ndim)], [*range(-TILE_RANK, 0)], keepdim=True)
            case "apply" | "cast" | "broadcast" | "clamp":
                operands: list[Any] = [*map(self.value, value.operands)]
                if value.detail is and_ and value.dtype == torch.bool:
                    operands = [torch.tensor(True) if x is None else x for x in operands]
                if any(x is None for x in operands):
                    return None
                if value.op == "clamp":
                    return operands[0].clamp(0, value_of(value.index, self._symbols))  # type: ignore[no-any-return]
                return (value.detail.reference(*operands) if value.op == "apply" else operands[0]).to(value.dtype)  # type: ignore[no-any-return]
        return None

    def size(self, size: Size) -> Tensor | None:
        total = torch.tensor(0)
        for monomial, coefficient in terms_of(size).items():
            factors: list[Any] = [*map(self._atom, monomial)]
            if any(factor is None for factor in factors):
                return None
            total = total + math.prod(factors, start=coefficient)
        return total

    def _atom(self, atom: Atom) -> Tensor | None:
        if atom.kind == "symbol":
            return self.bound[atom] if atom in self.bound else torch.tensor(value_of(atom.expr, self._symbols))
        a, b = map(self.size, atom.args)
        return None if a is None or b is None else _OF_ATOMS[atom.kind](a, b)
