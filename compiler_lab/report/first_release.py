"""The first release saved a node only as its printed line. Its operator and size are read from that."""

from __future__ import annotations

import re
from dataclasses import replace

from compiler_lab.ir.listing import elements_of, operator_name
from compiler_lab.report.document import Graph, Line


def with_operators(graph: Graph) -> Graph:
    if any(line.operator for stage in graph.stages for line in stage.lines):
        return graph
    return replace(graph, stages=[replace(stage, lines=[*map(_read, stage.lines)]) for stage in graph.stages])


def _read(line: Line) -> Line:
    """Such as "y: f32[8] = aten.add.Tensor(x, 1)"."""
    call = re.match(r"\s*(?:\w+(?:: [^=]*)? = )?([A-Za-z_][\w.]*)\(", line.text)
    typed = re.match(r"\w+: \w+\[\(?(.*?)\)?\] =", line.text)
    shape = [int(size) if size.isdigit() else size for size in typed[1].split(", ") if size] if typed else None
    return replace(line, operator=operator_name(call[1]) if call else "", elements=elements_of(shape))
