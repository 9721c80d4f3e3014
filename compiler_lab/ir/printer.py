"""Graphs as text that reads as Python. The same graph always prints the same."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch

from compiler_lab.ir.boundary import INPUT
from compiler_lab.ir.graph import Graph, Node, TensorType, nodes_in
from compiler_lab.ir.listing import Line, Listing, elements_of, operator_name

_SHORT_DTYPES = {"bfloat": "bf", "float": "f", "uint": "u", "int": "i", "complex": "c"}


def print_graph(graph: Graph) -> Listing:
    lines = [Line(f"# {atom.name} is {name}") for atom, name in graph.env.names.items()]
    first_backward = next((node for node in graph.nodes if node.origin.backward), None)
    for node in graph.nodes:
        if node is first_backward:
            lines.append(Line("# The backward."))
        inputs = tuple(dict.fromkeys(operand.id for operand in node.inputs))
        lines += [Line(text, origins=(node.origin,)) for text in _bodies(node)]
        about = operator_name(node.op), elements_of(getattr(node.type, "shape", None))
        lines.append(Line(node_text(node), node.id, inputs, node.parents, (node.origin,), *about))
    returned = tuple(node.id for node in nodes_in(graph.outputs))
    lines.append(Line(f"return {', '.join(map(argument_text, graph.outputs))}".rstrip(), inputs=returned))
    return Listing("python", tuple(lines))


def _bodies(node: Node) -> Iterator[str]:
    """Each graph that `node` holds, as a function that is defined just before it."""
    for body in node.subgraphs:
        yield f"def {_name_of(body, node)}({', '.join(f'{x.name}: {type_text(x.type)}' for x in body.inputs)}):"
        for inner in (x for x in body.nodes if x.op is not INPUT):
            yield from (f"    {text}" for text in (*_bodies(inner), node_text(inner)))
        yield f"    return {', '.join(map(argument_text, body.outputs))}"


def _name_of(body: Graph, holder: Node) -> str:
    return f"{holder.name}_body{holder.subgraphs.index(body) or ''}"


def node_text(node: Node) -> str:
    positional = (_name_of(x, node) if isinstance(x, Graph) else argument_text(x) for x in node.args)
    arguments = [*positional, *(f"{k}={argument_text(v)}" for k, v in node.kwargs.items())]
    call = f"{op_name(node.op)}({', '.join(arguments)})"
    if node.type is None:
        return call
    if node.op is INPUT and not isinstance(node.type, TensorType):
        return f"{node.name}: int = {call}  # {node.type}"
    return f"{node.name}: {type_text(node.type)} = {call}"


def op_name(op: Any) -> str:
    return str(op).removesuffix(".default")


def type_text(type_: Any) -> str:
    if isinstance(type_, TensorType):
        return f"{dtype_text(type_.dtype)}[{', '.join(map(repr, type_.shape)) or '()'}]"
    return f"({', '.join(map(type_text, type_))})" if isinstance(type_, tuple | list) else "None"


@cache
def dtype_text(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    return next((name.replace(long, short) for long, short in _SHORT_DTYPES.items() if name.startswith(long)), name)


def argument_text(value: Any) -> str:
    if isinstance(value, Node | int):
        return repr(value)
    if isinstance(value, list):
        return f"[{', '.join(map(argument_text, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(argument_text, value))}{',' if len(value) == 1 else ''})"
    if isinstance(value, torch.dtype):
        return dtype_text(value)
    if isinstance(value, torch.device):
        return repr(str(value))
    if isinstance(value, torch.Tensor | torch.Generator):
        return "..."  # Listings end up in saved reports, which hold no tensor values.
    return repr(value)


def bytes_text(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} GB"
