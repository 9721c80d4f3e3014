"""Users' own rewrites: wherever the ATen graph computes a pattern, a replacement is lowered in its place.

@register_pattern(lambda x: x * torch.sigmoid(x), torch.ones(4))
def silu(x):
    return torch.nn.functional.silu(x)
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from compiler_lab import internals
from compiler_lab.aten.tracer import Tracer, is_surely_pure
from compiler_lab.ir.boundary import INPUT
from compiler_lab.ir.graph import Graph, Node, TensorType, Unsupported, map_arguments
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
    return tracer.graph.finish(is_surely_pure)


def apply_patterns(graph: Graph, announce: Callable[[Node, str], object]) -> Graph:
    """A copy of `graph` with every match replaced. A new node takes the id of the one that it helps to replace."""
    if not REGISTERED:
        return graph
    copies: dict[Node, Node] = {}
    nodes: list[Node] = []

    def add(node: Node, known: dict[Node, Node], **changes: Any) -> None:
        args, kwargs = map_arguments(lambda x: known[x] if isinstance(x, Node) else x, (node.args, node.kwargs))
        known[node] = replace(node, args=args, kwargs=kwargs, **changes)
        nodes.append(known[node])

    for node in graph.nodes:
        for pattern in REGISTERED.values():
            bound: dict[Node, Node] = {}
            if _matches(pattern.graph.outputs[0], node, bound):
                operands = [bound[wildcard] for wildcard in pattern.graph.inputs]
                new = _replacement(pattern, operands, node, graph.env)
                inner = {given: copies[operand] for given, operand in zip(new.inputs, operands, strict=True)}
                for step in new.nodes[len(new.inputs) :]:
                    add(step, inner, id=node.id, label=node.label)
                copies[node] = inner[new.outputs[0]]
                announce(node, f"{node.name} matches a registered pattern, and {_name(pattern)} takes its place.")
                break
        else:
            add(node, copies)
    inputs, outputs = map_arguments(lambda x: copies[x] if isinstance(x, Node) else x, (graph.inputs, graph.outputs))
    return Graph(graph.stage, graph.env, nodes, inputs, outputs)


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
