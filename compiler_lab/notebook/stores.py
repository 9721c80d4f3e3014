"""When a cell's own variables cost memory traffic.

h = x + residual        In a function, `h` would stay in registers. In a cell it must outlive the kernel.
y = h.relu()
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from torch.fx import GraphModule

from compiler_lab.fuse.steps import FusedGraph, Group
from compiler_lab.ir.printer import bytes_text
from compiler_lab.notebook.pieces import Piece, stored_names

_LEAST_SHARE = 0.1  # Of the largest buffer in its kernel. A smaller store costs too little to mention.


def notes_on_stores(piece: Piece, cell: list[ast.stmt]) -> list[str]:
    names, costs = set(stored_names(piece.stretch.nodes)), dict[str, int]()
    for segment in piece.history.segments:
        if segment.fx and segment.compiled and segment.compiled.executable:
            avoidable = names - _needed_outside(segment.fx, cell)
            costs |= {
                name: size for name, size in _intermediates(segment.compiled.executable.plan.fused) if name in avoidable
            }
    return [
        f"`{name}` is a top-level name, which costs a store of {bytes_text(size)}. In a function it would not."
        for name, size in costs.items()
    ]


def _needed_outside(graph: GraphModule, cell: list[ast.stmt]) -> set[str]:
    """A function would have to return a name too, if it is read after the graph or in a loop's next turn."""
    origins = [(node.op, node.meta["origin"]) for node in graph.graph.nodes if node.meta.get("origin")]
    spans = [origin.stack[0] for op, origin in origins if op.startswith("call")]
    lines = {line for span in spans for line in range(span.line, (span.end_line or span.line) + 1)}
    names = (node for statement in cell for node in ast.walk(statement) if isinstance(node, ast.Name))
    later = {node.id for node in names if isinstance(node.ctx, ast.Load) and node.lineno not in lines}
    return later | {origin.variable for op, origin in origins if op == "placeholder"}


def _intermediates(fused: FusedGraph) -> Iterator[tuple[str, int]]:
    """The outputs that their own kernel goes on to use, and that no other step reads."""
    read = {buffer for step in fused.steps for buffer in step.reads}
    for group in (step for step in fused.steps if isinstance(step, Group)):
        used = {operand for node in group.nodes if not node.origin.backward for operand in node.inputs}
        largest = max((buffer.type.bytes for buffer in (*group.reads, *group.stored)), default=0)
        for buffer in (buffer for buffer in group.stored if buffer.type.bytes >= _LEAST_SHARE * largest):
            if buffer.role == "escaping" and buffer not in read and buffer.node in used:
                yield buffer.node.origin.variable, buffer.type.bytes
