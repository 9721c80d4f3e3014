"""A huge value between matrix products, such as the logits of a large vocabulary, made a chunk of rows at a time.

    for rows in chunks:
        logits = x[rows] @ w.T;  losses[rows] = f(logits);  d = derivative_of_f(logits)
        into_x[rows] = d @ w;  into_w += d.T @ x[rows]

The gradient that arrives is one number, and the backward is linear in it. So the forward can work the gradients out for
a number of 1 while it has each chunk, and the backward only scales them. Nothing is computed twice.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from typing import Any

import torch

from compiler_lab.ir import boundary
from compiler_lab.ir.decisions import Decision
from compiler_lab.ir.graph import Graph, Node, TensorType, ancestry, map_arguments, nodes_in
from compiler_lab.ir.printer import bytes_text
from compiler_lab.ir.sizes import hint
from compiler_lab.ir.strides import row_major
from compiler_lab.ir.symbolic import Condition
from compiler_lab.ir.target import Target
from compiler_lab.prims import elementwise as e
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Prim, Value
from compiler_lab.prims.calls import extern
from compiler_lab.prims.lowerings.helpers import to, wide
from compiler_lab.simplify.by_rows import ADDMM, MM, ByRows, Misfit, is_a_product, require
from compiler_lab.simplify.one_hot import is_zero
from compiler_lab.simplify.products import product_of

RULE = "row-chunks"

_CHUNKS = 4  # With more, the roundings of a 16-bit sum over them could pass twice eager's error.
_KEEPING = (s.cast, s.narrow, s.reshape, s.permute, s.broadcast, e.neg)


def rewrite(prims: Graph, target_of: Callable[[Any], Target], decisions: list[Decision]) -> Graph:
    """`prims` itself if it has no such value. Of several, the last that fits is taken."""
    for node in reversed(prims.nodes):
        if _is_huge(node, target_of) and not prims.env.last_data_dependent(node.type.shape[0]):
            with suppress(Misfit):
                graph = _Rewriter(prims, node).rewritten()
                reason = (
                    f"`{node.name}` would take {bytes_text(node.type.bytes)}. The forward makes it in {_CHUNKS} chunks "
                    "of rows, and finds the gradients that need each at once."
                )
                decisions.append(Decision("rewritten", RULE, (node.id,), reason))
                return graph
    return prims


def _is_huge(node: Any, target_of: Callable[[Any], Target]) -> bool:
    """Not in float16, whose gradients rely on a scale that is not known in the forward."""
    if not is_a_product(node) or node.origin.backward:
        return False
    least = max(target_of(node.device).huge_bytes, 2 * sum(x.type.bytes for x in node.inputs))
    return (
        node.type.bytes >= least
        and node.dtype in (torch.bfloat16, torch.float32)
        and hint(node.shape[0]) >= 4 * _CHUNKS
    )


class _Rewriter(ByRows):
    def __init__(self, prims: Graph, first: Any) -> None:
        super().__init__("chunks", prims)
        self.first, self.rows = first, first.shape[0]
        self.after, self.later = self._made_from([first]), set(prims.nodes[prims.nodes.index(first) :])
        huge = {
            x for x in prims.nodes if isinstance(x.type, TensorType) and hint(x.type.numel) >= hint(first.type.numel)
        }
        inside = huge & self.after
        require(inside.isdisjoint(nodes_in(prims.outputs)))
        self.ends = [x for x in prims.nodes if x not in inside and not inside.isdisjoint(x.inputs)]
        require(all(isinstance(x.type, TensorType) for x in self.ends))
        late = self._made_from(x for x in prims.inputs if x.origin.backward)
        numbers = {x for x in late if isinstance(x.type, TensorType) and x.type.numel == 1} - {*self.ends}
        flowing = late & ancestry(prims.nodes, self.ends, stop=numbers)
        while len(flowing & numbers) > 1:  # A loss of several terms. Go back to the number that they all come from.
            last = max(flowing & numbers, key=prims.nodes.index)
            require(last.op is not boundary.INPUT)
            numbers.remove(last)
            flowing = late & ancestry(prims.nodes, self.ends, stop=numbers)
        require(flowing & numbers)
        (self.gradient,), self.scaled = flowing & numbers, flowing - numbers
        require(all(_is_linear(x, flowing) for x in self.scaled))
        self.inside = inside

    def _made_from(self, sources: Iterable[Node]) -> set[Node]:
        found = set(sources)
        for node in self.prims.nodes:
            found.update([node] * (not found.isdisjoint(node.inputs)))
        return found

    def rewritten(self) -> Graph:
        totals: dict[Node, Value] = {}
        with self.builder:
            for node in self.prims.nodes:
                if node is self.first:
                    totals = self._in_chunks()
                elif node in totals:
                    self.builder.at(node)
                    self.values[node] = self._scale(totals[node]) if node in self.scaled else totals[node]
                elif node not in self.values and node not in self.inside:
                    self._copy(node, self.values.__getitem__)
        require(self.prims.env.decide(Condition(self.rows - 4 * _CHUNKS, ">=")))
        return self._finish()

    def _scale(self, x: Value) -> Value:
        """What no gradient reaches stays zero, though a mean over no rows at all makes the number infinite."""
        factor = s.reshape_to(to(self.values[self.gradient], torch.float32), ())
        return to(e.where(e.eq(x, 0), 0, wide(x) * factor), x.dtype)  # type: ignore[no-any-return]

    def _in_chunks(self) -> dict[Node, Value]:
        parts: dict[Node, list[Value]] = {node: [] for node in self.ends}
        sums: dict[Node, Value] = {}
        length = self.rows // _CHUNKS
        for number in range(_CHUNKS):
            self.start, self.count = number * length, length if number < _CHUNKS - 1 else self.rows - number * length
            self.part = cache(self._part)
            for node in self.ends:
                if total := self._summed(node, sums.get(node)):
                    sums[node] = total
                else:
                    parts[node].append(self.part(node))
        return sums | {x: s.reshape_to(s.concat(each, 0), x.type.shape) for x, each in parts.items() if each}

    def _whole(self, node: Any) -> Value:
        """What does not depend on the huge value, and is the same for every chunk."""
        if node is self.gradient:
            return s.full(1, node.type.shape, node.type.dtype, node.type.device)
        require(node not in self.after and (node not in self.scaled or isinstance(node.op, Prim)))
        if node in self.scaled:
            return node.op(*map_arguments(lambda x: self._whole(x) if isinstance(x, Node) else x, node.args))  # type: ignore[no-any-return]
        if node not in self.values:
            require(node.op is boundary.CONSTANT or isinstance(node.op, Prim))
            self._copy(node, self._whole)
        return self.values[node]  # type: ignore[no-any-return]

    def _is_remade(self, node: Any, leading: int) -> bool:
        return node in self.after or (node in self.later and self._keeps_the_rows(node, leading))

    def _cut(self, rows: Value) -> Value:
        return s.slice_of(rows, 0, self.start, self.count)

    def _summed(self, node: Any, so_far: Value | None) -> Value | None:
        """If it adds up over the rows: its total with this chunk's share."""
        if node.op is s.reduce and node.args[2][:1] == (0,):
            x, kind, dims = node.args
            leading = self._leading(x)
            require(kind == "sum" and dims[:leading] == tuple(range(leading)))
            share = s.reduce(self.part(x), "sum", (0, *(dim - leading + 1 for dim in dims[leading:])))
            return so_far + share if so_far else share
        if getattr(node.op, "target", None) is not MM or node.args[0].op is not s.permute:
            return None
        a, b = node.args
        operands = s.permute_to(self.part(a.args[0]), (1, 0)), self.part(b)
        self.builder.at(node)
        if so_far is None:
            return product_of(node.op, *operands)
        return product_of(extern(ADDMM, (row_major(node.shape), *node.op.operand_strides)), so_far, *operands)


def _is_linear(node: Any, flowing: set[Node]) -> bool:
    """In those of its operands that are among `flowing`."""
    count = sum(x in flowing for x in node.inputs)
    if node.op in (e.add, e.sub, e.where):
        terms = node.args[-2:]
        return count == sum(x in flowing for x in terms) and all(x in flowing or is_zero(x) for x in terms)
    if node.op is s.scatter:
        return count == 1 and node.args[2] in flowing and is_zero(node.args[0]) and node.args[3] in ("", "sum")
    if node.op is e.mul or getattr(node.op, "target", None) is MM:
        return count == 1
    is_in_the_first = node.op in (*_KEEPING, e.div, s.gather) or (node.op is s.reduce and node.args[1] == "sum")
    return is_in_the_first and count == 1 and node.args[0] in flowing and node.dtype.is_floating_point
