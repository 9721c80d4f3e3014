"""The values that eager rounds to 16 bits before anything can see their last bits."""

from __future__ import annotations

import torch

from compiler_lab.ir.boundary import RESULT
from compiler_lab.ir.graph import Graph, Node
from compiler_lab.prims import elementwise as e
from compiler_lab.prims import structure as s
from compiler_lab.prims.elementwise import Elementwise
from compiler_lab.prims.products import generable, transient

RULE = "quick-functions"
REASON = "Its result is rounded to 16 bits, so a quicker form that is accurate to 1 part in 2^15 takes its place."

_EDGED = (
    e.sqrt,
    e.rsqrt,
    e.pow_,
    e.log,
    e.log2,
    e.log10,
    e.log1p,
    e.asin,
    e.acos,
    e.acosh,
    e.atanh,
)  # In their domains.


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
    return found - _exact_quotients(graph)


def after_products(graph: Graph) -> set[Node]:
    """Those that are never stored. A quick exponential or quotient errs by about as much as their product has."""
    passing = transient(graph, generable(graph))
    return passing and passing - _exact_quotients(graph)


def _exact_quotients(graph: Graph) -> set[Node]:
    """The divisions that programs rely on to the last bit, since a kernel keeps even a 16-bit result wide.

    A mean of equal numbers must be no distance from them, and `x / x.max()` must not pass 1 on its way to an `acos`.
    """
    users, near_an_edge = graph.users(), set[Node]()
    for node in reversed(graph.nodes):
        if any(
            user.op in _EDGED or _leaves_wide(user) or (user in near_an_edge and _passes_on(user))
            for user in users[node]
        ):
            near_an_edge.add(node)
    return {x for x in graph.nodes if x.op is e.div and (x in near_an_edge or _is_a_reduction(x.args[0]))}


def _leaves_wide(user: Node) -> bool:
    return user.op is RESULT and user.type.dtype.itemsize > 2


def _passes_on(user: Node) -> bool:
    is_selection = user.op is s.reduce and user.args[1] in ("max", "min")
    return (
        isinstance(user.op, Elementwise) or is_selection or user.op in (*s.VIEWS, s.narrow, s.cast, s.concat, s.gather)
    )


def _is_a_reduction(x: object) -> bool:
    return isinstance(x, Node) and s.viewed(x).op is s.reduce


def _is_gentle(user: Node) -> bool:
    """Whether a small change in an operand makes a small change in it. A `cast` is the program's own, and is not."""
    if isinstance(user.op, Elementwise):
        return not user.op.jumps
    return user.op in (*s.VIEWS, s.narrow) or (user.op is s.reduce and user.args[1] == "sum")
