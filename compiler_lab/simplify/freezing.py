"""Folding weights into the code, which only `options={"freeze": True}` allows.

    scale = weight * rsqrt(running_var + eps)   ->   scale = constant(...)

Capture guards each frozen weight's identity and version, so only a write through `.data` goes unnoticed.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import torch

from compiler_lab.ir import boundary
from compiler_lab.ir.decisions import Decision
from compiler_lab.ir.evaluate import evaluate
from compiler_lab.ir.graph import Graph, Node, TensorType, ancestry, map_arguments, nodes_in
from compiler_lab.ir.sizes import Expr, hint
from compiler_lab.ir.strides import row_major
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Builder, Prim, Value

RULE = "freeze"
_MOST_GROWTH = 2  # A value that is many times larger than the weights it comes from is quicker made than read.


def freeze(prims: Graph, weights: Mapping[int, torch.Tensor], decisions: list[Decision]) -> Graph:
    """`weights` go by their position among the inputs."""
    users = prims.users()
    handed_back = {*nodes_in(prims.outputs), *(node.args[0] for node in prims.nodes if node.op is boundary.ALIAS)}
    frozen = {prims.inputs[n]: weight.detach() for n, weight in weights.items() if prims.inputs[n] not in handed_back}
    known = _known(prims, frozen)
    # Views cost nothing where they are used, so what is folded is the value under them.
    needed = [node for node in prims.nodes if node in known and not known.keys() >= set(users[node])]
    folded = list(dict.fromkeys(base for base in map(_viewed, needed) if known[base]))
    live = ancestry(prims.nodes, folded)
    nodes = [node for node in prims.nodes if node in live]
    given = [node for node in frozen if node in live]
    results = dict(
        zip(folded, evaluate(Graph(RULE, prims.env, nodes, given, folded), *map(frozen.get, given)), strict=True)
    )
    if ids := tuple(node.id for node in folded if node not in frozen):
        reason = f"{len(ids)} values depend on the weights alone, so they are computed once, now."
        decisions.append(Decision("rewritten", RULE, ids, reason))

    values: dict[Node, Value] = {}
    with Builder(RULE, prims.env) as builder:
        for node in prims.nodes:
            builder.at(node)
            args, kwargs = map_arguments(lambda x: values[x] if isinstance(x, Node) else x, (node.args, node.kwargs))
            values[node] = builder.emit(node.op, args, kwargs, node.type, share=False)
            builder.adopt(values[node], node.label)
            if node.op is boundary.INPUT:
                builder.graph.inputs.append(values[node])
            if node in results:
                strides = node.type.strides or row_major(node.type.shape)
                tensor = boundary.with_strides(results[node], strides)  # type: ignore[arg-type]
                values[node] = builder.emit(boundary.CONSTANT, (tensor,), {}, replace(node.type, strides=strides))
                builder.adopt(values[node], node.label)
    builder.graph.outputs = map_arguments(lambda x: values[x] if isinstance(x, Node) else x, prims.outputs)
    return builder.finish()


def _known(prims: Graph, frozen: Mapping[Node, torch.Tensor]) -> dict[Node, int]:
    """The nodes that are the same in every call, each with the elements of the weights that it comes from."""
    known = {node: weight.numel() for node, weight in frozen.items()}
    for node in prims.nodes:
        if isinstance(node.op, Prim) and isinstance(node.type, TensorType) and all(x in known for x in node.inputs):
            numbers: list[object] = []
            map_arguments(numbers.append, (node.args, node.type.shape))
            sources = sum(known[operand] for operand in node.inputs)
            if not any(isinstance(number, Expr) for number in numbers) and (
                node.op in s.VIEWS or not sources or hint(node.type.numel) <= _MOST_GROWTH * sources
            ):
                known[node] = sources
    return known


def _viewed(node: Node) -> Node:
    while node.op in s.VIEWS:
        node = node.args[0]
    return node
