"""`torch.compile(model, backend="compiler_lab")`: Dynamo's graphs through our stages."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from compiler_lab import api
from compiler_lab.pipeline.backends import parse_options


def dynamo_backend(graph: GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    """A graph module is Python too, so our capture reads it, and finds its own sizes and origins."""
    options = parse_options(settings.get("mode"), options=settings.get("options"))
    code = copy.deepcopy(graph.graph)
    numbers = _unwrap_numbers(code, example_inputs)
    # Dynamo's own module writes its `forward` on first use, which would be in the middle of our capture.
    forward = GraphModule(graph, code).forward
    inputs = zip(forward.__code__.co_varnames[1:], example_inputs, strict=False)
    sizes = [name for name, example in inputs if isinstance(example, torch.SymInt)]
    fast: Callable[..., Any] = api.compile_with(forward, options, varying=sizes)
    if not numbers:
        return fast
    return lambda *inputs: fast(*(x.item() if at in numbers else x for at, x in enumerate(inputs)))


def _unwrap_numbers(graph: Graph, example_inputs: Sequence[Any]) -> set[int]:
    """Dynamo passes a float that may change as a tensor, and reads it with `.item()`. That suits arithmetic.

    Where it is a setting, such as `eps`, the read would be a graph break, so we take the float itself.
    """
    positions = set()
    for position, (node, example) in enumerate(zip(graph.find_nodes(op="placeholder"), example_inputs, strict=True)):
        is_number = isinstance(example, torch.Tensor) and example.dim() == 0 and example.is_cpu
        only_read = is_number and all(user.target == "item" for user in node.users)
        if only_read and not all(_is_arithmetic(use) for user in node.users for use in user.users):
            positions.add(position)
            for user in list(node.users):
                user.replace_all_uses_with(node)
                graph.erase_node(user)
    return positions


def _is_arithmetic(node: Node) -> bool:
    name = getattr(node.target, "__name__", str(node.target)).rstrip("_").removeprefix("i")
    return name in ("add", "sub", "mul", "div", "truediv") and isinstance(node.meta.get("example_value"), torch.Tensor)
