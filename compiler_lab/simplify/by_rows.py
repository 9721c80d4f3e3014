"""Making a value again for only some of its rows, from the same rows of its operands."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch

from compiler_lab.ir import boundary
from compiler_lab.ir.graph import Graph, Node, map_arguments
from compiler_lab.ir.sizes import Size, product
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Builder, Prim, Value
from compiler_lab.prims.products import is_pointwise
from compiler_lab.simplify.products import product_of

MM, ADDMM = torch.ops.aten.mm.default, torch.ops.aten.addmm.default
_REDUCING = (s.reduce, s.deviation)


class Misfit(Exception):
    pass


def require(holds: object) -> None:
    if not holds:
        raise Misfit


def is_a_product(node: Node) -> bool:
    return getattr(node.op, "target", None) in (MM, ADDMM) and not node.kwargs


class ByRows(ABC):
    """Copies a graph. A value's first dimensions make up its `rows`, of which `part` makes `count`."""

    rows: Size
    count: Size
    part: Callable[[Node], Value]  # `_part`, with a cache that lasts while the same rows are chosen.

    def __init__(self, stage: str, prims: Graph) -> None:
        self.prims, self.builder, self.values = prims, Builder(stage, prims.env), dict[Node, Any]()

    @abstractmethod
    def _is_remade(self, node: Any, leading: int) -> bool:
        """Otherwise its rows are cut from the whole."""

    @abstractmethod
    def _cut(self, rows: Value) -> Value: ...

    @abstractmethod
    def _whole(self, node: Any) -> Value: ...

    def _copy(self, node: Node, value_of: Callable[[Node], Value]) -> None:
        args, kwargs = map_arguments(lambda x: value_of(x) if isinstance(x, Node) else x, (node.args, node.kwargs))
        self.builder.at(node)
        self.values[node] = self.builder.emit(node.op, args, kwargs, node.type, share=node.op is not boundary.INPUT)
        self.builder.adopt(self.values[node], node.label)

    def _finish(self) -> Graph:
        graph = self.builder.graph
        graph.inputs = [self.values[node] for node in self.prims.inputs]
        graph.outputs = map_arguments(lambda x: self.values[x] if isinstance(x, Node) else x, self.prims.outputs)
        return self.builder.finish()

    def _leading(self, node: Any) -> int:
        """How many of its dimensions make up the rows."""
        found = next((n for n in range(1, node.ndim + 1) if product(node.shape[:n]) == self.rows), 0)
        require(found)
        return found

    def _part(self, node: Any) -> Value:
        """Its chosen rows, as one dimension."""
        leading = self._leading(node)
        shape: tuple[Size, ...] = (self.count, *node.shape[leading:])
        if node.op is s.broadcast:
            source = node.args[0]
            aligned = (1,) * (node.ndim - source.ndim) + source.shape
            if product(aligned[:leading]) == 1:
                return s.broadcast_to(s.reshape_to(self._whole(source), aligned[leading:]), shape)
            if aligned[:leading] == node.shape[:leading]:
                return s.broadcast_to(s.reshape_to(self.part(source), (self.count, *aligned[leading:])), shape)
        if not self._is_remade(node, leading):
            return self._cut(s.reshape_to(self._whole(node), (self.rows, *shape[1:])))
        args = self._operands(node, leading, shape)
        self.builder.at(node)
        made = node.op(*args) if isinstance(node.op, Prim) else product_of(node.op, *args)
        self.builder.adopt(made, node.label)
        return made

    def _keeps_the_rows(self, node: Any, leading: int) -> bool:
        if node.op is s.reshape:
            return any(product(node.args[0].shape[:n]) == self.rows for n in range(1, node.args[0].ndim + 1))
        if node.op is s.scatter:
            return [*node.args[1][:leading]] == [*range(leading)]
        return is_pointwise(node) or (node.op in _REDUCING and min(node.args[-1]) >= leading)

    def _operands(self, node: Any, leading: int, shape: tuple[Size, ...]) -> list[Any]:
        if is_pointwise(node):
            return [self.part(x) if isinstance(x, Node) else x for x in node.args]
        if node.op is s.reshape:
            return [self.part(node.args[0]), shape]
        if node.op in _REDUCING:
            x, *kind, dims = node.args
            require(min(dims) >= leading == self._leading(x))
            return [self.part(x), *kind, tuple(dim - leading + 1 for dim in dims)]
        if node.op in (s.gather, s.scatter):
            x, given, *more = node.args
            rows, others = given[:leading], given[leading:]
            require([*rows] == [*range(self._leading(x))] and all(isinstance(at, Node) for at in others))
            return [self.part(x), [0, *map(self.part, others)], *map(self.part, more[:1]), *more[1:]]
        require(is_a_product(node) and leading == 1)
        *added, a, b = node.args
        return [
            *(self.part(x) if x.shape == node.shape else self._whole_row(x) for x in added),
            self.part(a),
            self._whole(b),
        ]

    def _whole_row(self, node: Any) -> Value:
        require(node.type.numel == node.shape[-1] if node.ndim else True)
        return self._whole(node)
