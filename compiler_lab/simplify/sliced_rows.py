"""Work of which a slice keeps only some rows, done for those rows alone.

    f(x @ w)[:, -1]   ->   f(x[:, -1] @ w)

The slice moves up through whatever works on each row apart and has no other reader, such as a transformer's last layer
from its attention on. It stops at a value that a backward needs.
"""

from __future__ import annotations

from contextlib import suppress
from functools import cache
from typing import Any

from compiler_lab.ir.decisions import Decision
from compiler_lab.ir.graph import Graph, Node, TensorType, nodes_in
from compiler_lab.ir.sizes import hint, product
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Value
from compiler_lab.simplify.by_rows import ByRows, Misfit, is_a_product

RULE = "sliced-rows"

_LEAST_WORK = 1 << 18  # Multiplications. Less does not repay a copy of the rows.


def rewrite(prims: Graph, decisions: list[Decision]) -> Graph:
    """`prims` itself if no product is spared."""
    if prims.env.data_dependent or not any(map(_drops_most, prims.nodes)):
        return prims
    return _Rewriter(prims).rewritten(decisions)


def _drops_most(node: Any) -> bool:
    if node.op is not s.slice_ or node.origin.backward:
        return False
    x, dim, _, count, _ = node.args
    return 0 < 2 * hint(count) <= hint(x.shape[dim])


class _Rewriter(ByRows):
    def __init__(self, prims: Graph) -> None:
        super().__init__("slices", prims)
        self.users, self.outputs = prims.users(), set(nodes_in(prims.outputs))

    def rewritten(self, decisions: list[Decision]) -> Graph:
        ways = ((x, n + 1) for x in filter(_drops_most, self.prims.nodes) for n in range(x.args[1], len(x.type.shape)))
        sparing = {cut: (leading, found) for cut, leading in ways if (found := self._only_for(cut, leading))}
        if not sparing:
            return self.prims
        with self.builder:
            for node in self.prims.nodes:
                if node in sparing:
                    with suppress(Misfit):
                        decisions.append(self._move_up(node, *sparing[node]))
                if node not in self.values:
                    self._copy(node, self._whole)
        return self._finish()

    def _only_for(self, cut: Any, leading: int) -> set[Node]:
        """What is made row by row and only for this slice, if a large product is among it."""
        self._choose(cut, leading)
        found, waiting = {cut}, [cut.args[0]]
        while waiting:
            node = waiting.pop()
            if node not in found and node not in self.outputs and found.issuperset(self.users[node]):
                with suppress(Misfit):
                    if self._is_row_by_row(node):
                        found.add(node)
                        waiting += node.args[:-1] if is_a_product(node) else node.inputs
        work = (hint(x.type.numel * x.args[-1].shape[0]) for x in found if is_a_product(x))
        return found - {cut} if max(work, default=0) >= _LEAST_WORK else set()

    def _is_row_by_row(self, node: Any) -> bool:
        if not isinstance(node.type, TensorType) or node.op is s.scatter:
            return False
        leading = self._leading(node)
        return leading == 1 if is_a_product(node) else node.op is s.broadcast or self._keeps_the_rows(node, leading)

    def _choose(self, cut: Any, leading: int) -> None:
        """The rows are the first `leading` dimensions of the slice's operand."""
        x, self.dim, *self.kept = cut.args
        self.shape = x.shape[:leading]
        self.rows, self.count = product(self.shape), product(cut.shape[:leading])

    def _move_up(self, cut: Any, leading: int, remade: set[Node]) -> Decision:
        self._choose(cut, leading)
        self.remade, self.part = remade, cache(self._part)
        in_order = [x for x in self.prims.nodes if x in remade]
        for node in in_order:  # From the top, or a deep network would pass Python's limit on recursion.
            self.builder.at(node)
            self.part(node)
        self.builder.at(cut)
        self.values[cut] = s.reshape_to(self.part(cut.args[0]), cut.shape)
        self.builder.adopt(self.values[cut], cut.label)
        products = [*filter(is_a_product, in_order)]
        reason = f"`{cut.name}` keeps {self.count} of {self.rows} rows, so the products before it compute only those."
        return Decision("rewritten", RULE, (cut.id, *(x.id for x in products)), reason)

    def _is_remade(self, node: Any, leading: int) -> bool:
        return node in self.remade and node.op is not s.broadcast

    def _cut(self, rows: Value) -> Value:
        apart = s.reshape_to(rows, (*self.shape, *rows.shape[1:]))
        return s.reshape_to(s.slice_of(apart, self.dim, *self.kept), (self.count, *rows.shape[1:]))

    def _whole(self, node: Any) -> Value:
        return self.values[node]  # type: ignore[no-any-return]
