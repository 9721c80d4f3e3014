"""Run a graph one node at a time, with ATen's kernels and the prims' reference implementations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from compiler_lab import internals
from compiler_lab.ir import sizes
from compiler_lab.ir.boundary import INPUT, with_strides
from compiler_lab.ir.data_dependent import FINDS, assumptions, expect, measure
from compiler_lab.ir.graph import Graph, Node, Op, TensorType, ancestry, map_arguments, nodes_in
from compiler_lab.ir.sizes import Atom, Expr, Size
from compiler_lab.ir.symbolic import Condition

Visit = Callable[[Node, Any], Any]


def symbol_sources(inputs: Sequence[Node]) -> dict[Atom, tuple[int, str, int]]:
    """Where each size symbol is read: an input's position, then "size", "stride" or "value", and a dimension."""
    sources: dict[Atom, tuple[int, str, int]] = {}
    for position, node in enumerate(inputs):
        places: list[tuple[str, Sequence[Size]]] = [("value", [node.type])]
        if isinstance(node.type, TensorType):
            places = [("size", node.type.shape), ("stride", node.type.strides or ())]
        for kind, numbers in places:
            for dim, number in enumerate(numbers):
                if isinstance(number, Expr) and number.atom and number.atom.kind == "symbol":
                    sources.setdefault(number.atom, (position, kind, dim))
    return sources


def evaluate(graph: Graph, *inputs: Any, visit: Visit | None = None) -> tuple[Any, ...]:
    """`visit` is shown each node's value, and returns the one to go on with."""
    symbols: dict[Atom, Size] = {
        atom: inputs[position] if kind == "value" else getattr(inputs[position], kind)(dim)
        for atom, (position, kind, dim) in symbol_sources(graph.inputs).items()
    }
    return evaluate_with(graph, symbols, *inputs, visit=visit)


def evaluate_with(graph: Graph, symbols: dict[Atom, Size], *inputs: Any, visit: Visit | None = None) -> tuple[Any, ...]:
    values = dict(zip(graph.inputs, inputs, strict=True))

    def concrete(value: Any) -> Any:
        if isinstance(value, Node):
            return values[value]
        if isinstance(value, Graph):
            return partial(evaluate_with, value, symbols)
        return sizes.substitute(value, symbols) if isinstance(value, Expr) else value

    last_use: dict[Node, Node | None] = {operand: node for node in graph.nodes for operand in node.inputs}
    last_use.update(dict.fromkeys(nodes_in(graph.outputs)))
    with torch.no_grad(), internals.DisableAutocast():
        for node in graph.nodes:
            if node.op is INPUT:
                value = values[node]
            else:
                run = node.op.reference if isinstance(node.op, Op) else node.op
                kwargs = map_arguments(concrete, node.kwargs)
                found = kwargs.pop(FINDS, None)
                value = run(*map_arguments(concrete, node.args), **kwargs)
                if found:
                    symbols[found] = measure(value)
                    for condition, text in assumptions(graph.env, found):
                        expect(Condition(concrete(condition.difference), condition.relation).holds_now(), text)
            if visit:
                value = visit(node, value)
            if isinstance(node.type, TensorType) and node.type.strides is not None and _is_laid_out(node, value):
                value = with_strides(value, map_arguments(concrete, node.type.strides))  # Views rely on them.
            values[node] = value
            for operand in node.inputs:
                if last_use[operand] is node:
                    values.pop(operand, None)
    return tuple(map(concrete, graph.outputs))


def known_value(graph: Graph, node: Node) -> torch.Tensor | None:
    """If it is the same in every call."""
    if not all(map(_is_known, needed := ancestry(graph.nodes, [node]))):
        return None
    nodes = [x for x in graph.nodes if x in needed]
    return evaluate(Graph(graph.stage, graph.env, nodes, [], [node]))[0]  # type: ignore[no-any-return]


def _is_known(node: Node) -> bool:
    """Whether, given known operands, it is the same in every call."""
    found: list[Any] = []
    map_arguments(found.append, (node.args, node.kwargs, getattr(node.type, "shape", ())))
    if node.op is INPUT or any(isinstance(value, Expr) for value in found):
        return False
    if isinstance(node.op, Op):
        return node.op.effects.is_pure
    is_random = torch.Tag.nondeterministic_seeded in node.op.tags
    return node.op.namespace == "aten" and not is_random and "empty" not in node.op.__name__


def _is_laid_out(node: Node, value: Any) -> bool:
    """An input must stay the caller's own tensor, and a library's private results may be unlike our prediction."""
    return value is not None and value.ndim == len(node.type.shape) and (node.op is not INPUT or node.origin.backward)
