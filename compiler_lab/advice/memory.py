"""What is alive when memory is at its peak, by the line and the module that made it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from compiler_lab.advice.facts import Facts
from compiler_lab.advice.operations import Graph
from compiler_lab.advice.syntax import own_span
from compiler_lab.fuse.work import bytes_of
from compiler_lab.ir.loops import Buffer
from compiler_lab.report.document import Alive, ModuleCost
from compiler_lab.report.memory import buffers_in_use
from compiler_lab.timing import symbols_in


def at_the_peak(facts: Facts, graphs: dict[Graph, Sequence[Any]], modules: list[ModuleCost]) -> list[Alive]:
    """Of the graph that needs the most, with its inputs. Each module is given its part."""
    peaks = (_peak(graph, inputs) for graph, inputs in graphs.items())
    given, made = max(peaks, key=lambda peak: sum(sum(part.values()) for part in peak), default=({}, {}))
    rows = {role: Alive(role, size) for role, size in given.items() if size}
    for buffer, size in made.items():
        origin = buffer.node.origin
        role = "gradient" if origin.backward else {"saved": "saved", "escaping": "result"}.get(buffer.role, "temporary")
        place = facts.syntax.place(own_span(origin.stack))
        rows.setdefault(f"{role} {place}", Alive(role, 0, *place)).bytes += size
        for module in modules:
            module.alive += size * f"{origin.module}.".startswith(f"{module.module}.")
    return sorted(rows.values(), key=lambda row: -row.bytes)


def _peak(graph: Graph, inputs: Sequence[Any]) -> tuple[dict[str, int], dict[Buffer, int]]:
    compiled = graph.segment.compiled
    if compiled is None or compiled.executable is None:
        return {}, {}
    symbols, peak, most = symbols_in(compiled.executable, inputs), dict[Buffer, int](), 0
    sizes: dict[Buffer, int] = {}
    for _, buffers in buffers_in_use(compiled, graph.backwards > 0):
        sizes |= {buffer: bytes_of(buffer, symbols) for buffer in buffers if buffer not in sizes}
        if (total := sum(sizes[buffer] for buffer in buffers)) > most:
            peak, most = {buffer: sizes[buffer] for buffer in buffers}, total
    given = {"weight": 0, "input": 0}
    for x in (x for x in inputs if isinstance(x, Tensor)):
        given["weight" if isinstance(x, Parameter) else "input"] += x.numel() * x.element_size()
    return given, peak
