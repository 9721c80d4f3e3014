"""Users' own rewrites: wherever the ATen graph computes a pattern, it calls a replacement instead.

They are applied after differentiation, so gradients are those of the original.

@register_pattern(lambda x: x * torch.sigmoid(x), torch.ones(4))
def silu(x):
    return torch.nn.functional.silu(x)
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch

from compiler_lab import internals
from compiler_lab.aten.libraries import is_pure
from compiler_lab.aten.tracer import Tracer
from compiler_lab.ir.boundary import CALL, INPUT
from compiler_lab.ir.graph import Graph, Node, TensorType, Unsupported
from compiler_lab.ir.origin import Origin
from compiler_lab.ir.symbolic import SizeEnv

aten = internals.aten

Function = Callable[..., torch.Tensor]

_TAKE_A_SHAPE = (aten.view.default, aten._unsafe_view.default, aten.expand.default)


@dataclass(frozen=True)
class Pattern:
    graph: Graph
    replacement: Function


REGISTERED: dict[str, Pattern] = {}  # By the pattern's text, so that running a cell again replaces its pattern.


def traced(fn: Function, types: Sequence[TensorType], env: SizeEnv, origin: Origin) -> Graph:
    tracer = Tracer(env, origin, ("pattern",))
    inputs = [tracer.add_input("x", type_) for type_ in types]
    with tracer, torch.no_grad(), internals.DisableAutocast():
        result = fn(*inputs)
    if not isinstance(result, torch.Tensor) or any(map(tracer.has_written, inputs)):
        raise ValueError("it must return one tensor, and write to none of its inputs")
    tracer.graph.outputs = [tracer.value_of(result)]
    return tracer.graph.finish(is_pure)


def apply_patterns(graph: Graph, announce: Callable[[Node, str], object]) -> Graph:
    """A copy of `graph` in which each match is a call of its replacement, or else `graph` itself."""
    calls: dict[Node, tuple[Graph, list[Node]]] = {}
    matched: set[Node] = set()
    for node, pattern in product(graph.nodes, REGISTERED.values()):
        bound: dict[Node, Node] = {}
        if node not in calls and _matches(pattern.graph.outputs[0], node, bound):
            operands = [bound[wildcard] for wildcard in pattern.graph.inputs]
            calls[node] = _replacement(pattern, operands, node, graph.env), operands
            matched.update(found for wanted, found in bound.items() if wanted.op is not INPUT)
            announce(node, f"{node.name} matches a registered pattern, and {_name(pattern)} takes its place.")
    if not calls:
        return graph
    copy = graph.copy("patterns")
    copies = dict(zip(graph.nodes, copy.nodes, strict=True))
    for node, new in copies.items():
        new.parents = (node.id,)
        if node in calls:
            body, operands = calls[node]
            new.op, new.args, new.kwargs = CALL, (body, *map(copies.get, operands)), {}
    replaced = {copies[node] for node in matched}
    return copy.finish(lambda node: node in replaced or is_pure(node))


def _matches(wanted: Any, found: Any, bound: dict[Node, Node]) -> bool:
    if isinstance(wanted, list | tuple) and isinstance(found, list | tuple):
        return len(wanted) == len(found) and all(_matches(a, b, bound) for a, b in zip(wanted, found, strict=True))
    if not isinstance(wanted, Node) or not isinstance(found, Node):
        return isinstance(found, int | float | str | torch.dtype | None) and wanted == found
    if wanted in bound or wanted.op is INPUT:
        return bound.setdefault(wanted, found) is found
    if wanted.op is not found.op or wanted.kwargs.keys() != found.kwargs.keys():
        return False
    bound[wanted] = found
    count = 1 if wanted.op in _TAKE_A_SHAPE else None  # The shape follows from the sizes, which may be any.
    return _matches([wanted.args[:count], *wanted.kwargs.values()], [found.args[:count], *found.kwargs.values()], bound)


def _replacement(pattern: Pattern, operands: list[Node], root: Node, env: SizeEnv) -> Graph:
    try:
        graph = traced(pattern.replacement, [operand.type for operand in operands], env, root.origin)
    except Exception as error:
        raise Unsupported(f"the replacement {_name(pattern)} raised {type(error).__name__}: {error}") from error
    if replace(graph.outputs[0].type, strides=None) != replace(root.type, strides=None):
        raise Unsupported(f"the replacement {_name(pattern)} gives another shape or dtype than its pattern")
    return graph


def _name(pattern: Pattern) -> str:
    return getattr(pattern.replacement, "__name__", "its replacement")
