"""One ATen operator in terms of others, by tracing PyTorch's public decomposition of it."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._ops import OpOverload

from compiler_lab.autograd.tracer import Tracer, place_of
from compiler_lab.ir.graph import Graph, Node, map_arguments
from compiler_lab.ir.sizes import Expr
from compiler_lab.ir.symbolic import SizeEnv
from compiler_lab.proxy.tensor import tensors_in


def decompose(node: Node, env: SizeEnv) -> Graph | None:
    """A graph with an input for each tensor operand of `node`, and its results as the one output."""
    if (decomposition := _find(node.op)) is None:
        return None
    tracer = Tracer(env, node.origin, node.parents)
    inputs = []

    def proxy(value: Any) -> Any:
        if isinstance(value, Node):
            inputs.append(tracer.add_input(value.name, value.type))
            return inputs[-1]
        return env.wrap(value) if isinstance(value, Expr) else value

    args, kwargs = map_arguments(proxy, (node.args, node.kwargs))
    try:
        with tracer, torch.no_grad(), torch._C._DisableAutocast():
            results = decomposition(*args, **kwargs)
    except Exception:  # It covers only some arguments, or needs values. The operator itself still works.
        return None
    writes = any(place_of(tensor).memory.value is not place_of(tensor).memory.source for tensor in inputs)
    if results is NotImplemented or writes or not tensors_in(results):
        return None
    tracer.graph.outputs = [map_arguments(tracer.value_of, results)]
    return tracer.graph.finish(lambda op: not isinstance(op, OpOverload) or bool(op._schema.returns))


@cache
def _find(op: Any) -> Callable[..., Any] | None:
    if not isinstance(op, OpOverload) or torch.Tag.nondeterministic_seeded in op.tags:
        return None
    return decomposition_table.get(op)
