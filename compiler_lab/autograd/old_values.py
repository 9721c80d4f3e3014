"""What a backward recomputes must be what the forward computed, even if the program has since written through `.data`.

    y = mul(x, w); ... | mul(tangent, cos(y)) ... mul(_, w)   ->   ... | y = mul(x_before, w_before); ... mul(_, w)

Such a write leaves no trace. Eager's derivatives see it in the tensors that they read, and not in what was computed
from those. So recomputations read copies, and the derivatives read the caller's own tensors.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from compiler_lab.autograd.saving import is_computed_forward, is_small, is_view
from compiler_lab.ir.graph import Graph, Node, map_arguments


def read_old_values(backward: Graph, callers: Iterable[Node]) -> dict[Node, Node]:
    """Changes `backward`. For those of its inputs in `callers` that it must have a copy of, returns the new input."""
    sources = set(filter(is_small, callers))
    exposed, nodes = set(sources), list[Node]()
    olds: dict[Node, Node] = {}

    def old(x: Any) -> Any:
        if not isinstance(x, Node) or x not in exposed:
            return x
        if x not in olds:
            olds[x] = replace(x, args=map_arguments(old, x.args), name=f"{x.name}_before")
            nodes.append(olds[x])
        return olds[x]

    for node in backward.nodes:
        if is_view(node):
            exposed.update([node] * (node.args[0] in exposed))
        elif is_computed_forward(node):
            node.args, node.kwargs = map_arguments(old, node.args), map_arguments(old, node.kwargs)
        nodes.append(node)
    backward.nodes = nodes
    return {node: copy for node, copy in olds.items() if node in sources}
