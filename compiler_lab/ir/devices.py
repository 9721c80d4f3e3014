"""The same graph on another device. No tensor moves: only what the nodes say of theirs."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from compiler_lab.ir.graph import Graph, Node, TensorType, map_arguments

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


def moved(graph: Graph, old: torch.device, new: torch.device) -> Graph:
    copies: dict[Node, Node] = {}
    for node in graph.nodes:
        copies[node] = _copy(node, copies, old, new)
    inputs, outputs = _moved((graph.inputs, graph.outputs), copies, old, new)
    return replace(graph, nodes=list(copies.values()), inputs=inputs, outputs=outputs)


def moved_alone(node: Node, old: torch.device, new: torch.device) -> Node:
    """Of its operands, only the types are kept."""
    operands = {x: _copy(replace(x, args=(), kwargs={}), {}, old, new) for x in node.inputs}
    return _copy(node, operands, old, new)


def devices_of(*nodes: Node) -> set[torch.device]:
    types: list[Any] = []
    map_arguments(types.append, [node.type for node in nodes])
    return {type_.device for type_ in types if isinstance(type_, TensorType)}


def _copy(node: Node, copies: dict[Node, Node], old: torch.device, new: torch.device) -> Node:
    args, kwargs, type_ = _moved((node.args, node.kwargs, node.type), copies, old, new)
    return replace(node, args=args, kwargs=kwargs, type=type_)


def _moved(values: Any, copies: dict[Node, Node], old: torch.device, new: torch.device) -> Any:
    def convert(value: Any) -> Any:
        if isinstance(value, TensorType):
            return replace(value, device=convert(value.device))
        if isinstance(value, Graph):
            return moved(value, old, new)
        if isinstance(value, torch.device):
            return new if value == old else value
        return copies[value] if isinstance(value, Node) else value

    return map_arguments(convert, values)
