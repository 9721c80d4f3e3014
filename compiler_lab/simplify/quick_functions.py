"""The values that eager rounds to 16 bits before anything can see their last bits."""

from __future__ import annotations

import torch

from compiler_lab.ir.graph import Graph, Node
from compiler_lab.prims import structure as s
from compiler_lab.prims.elementwise import Elementwise

RULE = "quick-functions"
REASON = "Its result is rounded to 16 bits, so a quicker form that is accurate to 1 part in 2^15 takes its place."


def soon_rounded(graph: Graph) -> set[Node]:
    """The 16-bit results of operators, and the float32 steps inside those operators that lead only to them.

    It is decided for the whole graph, so that two kernels that recompute a value agree on it.
    """
    users, found = graph.users(), set[Node]()
    for node in reversed(graph.nodes):
        dtype = getattr(node.type, "dtype", None)
        if dtype in (torch.float16, torch.bfloat16) or (
            dtype == torch.float32 and all(user in found and _is_gentle(user) for user in users[node])
        ):
            found.add(node)
    return found


def _is_gentle(user: Node) -> bool:
    """Whether a small change in an operand makes a small change in it. A `cast` is the program's own, and is not."""
    if isinstance(user.op, Elementwise):
        return not user.op.jumps
    return user.op in (*s.VIEWS, s.narrow) or (user.op is s.reduce and user.args[1] == "sum")
