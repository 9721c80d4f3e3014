"""One ATen operator in terms of others, by tracing a decomposition: the user's own, or PyTorch's public one."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from compiler_lab import internals
from compiler_lab.aten.tracer import Tracer, place_of, type_of
from compiler_lab.internals import OpOverload, decomposition_table
from compiler_lab.ir.devices import CPU, GPU, devices_of, moved, moved_alone
from compiler_lab.ir.graph import Graph, Node, Unsupported, map_arguments
from compiler_lab.ir.printer import op_name, type_text
from compiler_lab.ir.sizes import Expr
from compiler_lab.ir.symbolic import SizeEnv
from compiler_lab.ir.verify import outline
from compiler_lab.proxy.faults import is_our_bug
from compiler_lab.proxy.tensor import tensors_in

Decomposition = Callable[..., Any]

REGISTERED: dict[OpOverload, Decomposition] = {}  # The user's. They come before library calls and lowerings.


def by_pytorch(node: Node, env: SizeEnv) -> Graph | None:
    if (decomposition := _public(node.op)) is None:
        return None
    try:
        return _trace(decomposition, node, env)
    except Exception as error:
        if is_our_bug(error):
            raise
        return None  # It covers only some arguments, or needs values. The operator itself still works.


def by_user(node: Node, env: SizeEnv) -> Graph | None:
    """A decomposition that cannot stand for its operator is not passed over in silence."""
    if (decomposition := REGISTERED.get(node.op)) is None:
        return None
    try:
        return _trace(decomposition, node, env, exact=True)
    except Exception as error:
        problem = str(error) if isinstance(error, _Misfit) else f"raised {type(error).__name__}: {error}"
        raise Unsupported(f"the decomposition that was registered for {op_name(node.op)} {problem}") from error


class _Misfit(Unsupported):
    pass


def _trace(decomposition: Decomposition, node: Node, env: SizeEnv, exact: bool = False) -> Graph | None:
    """A graph with an input for each tensor operand of `node`, and its results as the one output."""
    if GPU in devices_of(node, *node.inputs) and not torch.cuda.is_initialized():  # It is only shown, under `target`.
        graph = _trace(decomposition, moved_alone(node, GPU, CPU), env, exact)
        return graph and moved(graph, CPU, GPU)
    tracer = Tracer(env, node.origin, node.parents)
    inputs = []

    def proxy(value: Any) -> Any:
        if isinstance(value, Node):
            inputs.append(tracer.add_input(value.name, value.type))
            return inputs[-1]
        return env.wrap(value) if isinstance(value, Expr) else value

    args, kwargs = map_arguments(proxy, (node.args, node.kwargs))
    with tracer, torch.no_grad(), internals.DisableAutocast():
        results = decomposition(*args, **kwargs)
    if results is NotImplemented:
        return None
    if any(place_of(tensor).memory.value is not place_of(tensor).memory.source for tensor in inputs):
        raise _Misfit("writes to an argument")
    if not tensors_in(results) or (exact and outline(type_of(results)) != outline(node.type)):
        raise _Misfit(f"returns {type_text(type_of(results))}, where the operator returns {type_text(node.type)}")
    tracer.graph.outputs = [map_arguments(tracer.value_of, results)]
    return tracer.graph.finish(lambda node: not isinstance(node.op, OpOverload) or bool(node.op._schema.returns))


@cache
def _public(op: Any) -> Decomposition | None:
    if not isinstance(op, OpOverload) or torch.Tag.nondeterministic_seeded in op.tags:
        return None
    return decomposition_table.get(op)
