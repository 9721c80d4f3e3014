"""A maximum or a minimum is one of its operand's elements, and programs rely on that: `x - x.amin()` is never negative.

Kernels keep 16-bit values wide until they are stored. So where a selection is not the only reader of such a value, the
value is rounded for all of them.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

from compiler_lab.ir.graph import Graph, Node
from compiler_lab.ir.target import Target
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Prim, Value
from compiler_lab.prims.elementwise import computed_in

RULE = "round-before-selection"
REASON = "Its maximum or minimum is taken and it is also used elsewhere, so it is rounded to 16 bits for both."


def selected_and_shared(graph: Graph) -> set[Node]:
    reads = Counter(s.viewed(x) for node in graph.nodes if node.op not in s.VIEWS for x in set(node.inputs))
    selected = (s.viewed(x.args[0]) for x in graph.nodes if x.op is s.reduce and x.args[1] in ("max", "min"))
    return {x for x in selected if reads[x] > 1 and computed_in(x.type.dtype) != x.type.dtype}


def rounded(op: Prim, target: Target, *operands: Any) -> Value:
    value = op(*operands)
    return s.cast(value, value.dtype)
