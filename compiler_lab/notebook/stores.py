"""When a cell's own variables cost memory traffic.

h = x + residual        In a function, `h` would stay in registers. In a cell it must outlive the kernel.
y = h.relu()
"""

from __future__ import annotations

from collections.abc import Iterator

from compiler_lab.fuse.steps import FusedGraph, Group
from compiler_lab.ir.printer import bytes_text
from compiler_lab.notebook.pieces import Piece, stored_names


def notes_on_stores(piece: Piece) -> list[str]:
    names = set(stored_names(piece.stretch.nodes))
    executables = (segment.compiled and segment.compiled.executable for segment in piece.history.segments)
    costs = {name: size for found in executables if found for name, size in _intermediates(found.plan.fused)}
    return [
        f"`{name}` is a top-level name, which costs a store of {bytes_text(size)}. In a function it would not."
        for name, size in costs.items()
        if name in names
    ]


def _intermediates(fused: FusedGraph) -> Iterator[tuple[str, int]]:
    """The outputs that their own kernel goes on to use, and that no other step reads."""
    read = {buffer for step in fused.steps for buffer in step.reads}
    for group in (step for step in fused.steps if isinstance(step, Group)):
        used = {operand for node in group.nodes for operand in node.inputs}
        for buffer in group.stored:
            if buffer.role == "escaping" and buffer not in read and buffer.node in used:
                yield buffer.node.origin.variable, buffer.type.bytes
