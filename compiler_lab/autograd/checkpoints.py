"""What `torch.utils.checkpoint` asks for: a backward that computes a region of the forward again.

    h = relu(mm(x, w)); ... | mul(tangent, h > 0)   ->   ... | h_again = relu(mm(x, w)); mul(tangent, h_again > 0)

The derivatives of a region read copies of its nodes, which must run in the backward. So the cut sees only what the
region takes. A copy that draws random numbers is given the state that the generator had for the original.
"""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch

from compiler_lab.aten.libraries import ATTENTION, RNN, effects_of, library_of
from compiler_lab.aten.mutation import named_arguments
from compiler_lab.aten.random import generator_of, generators_at
from compiler_lab.internals import OpOverload
from compiler_lab.ir.boundary import CONSTANT, GETITEM, INPUT
from compiler_lab.ir.data_dependent import FINDS
from compiler_lab.ir.devices import CPU, devices_of
from compiler_lab.ir.effects import Effects
from compiler_lab.ir.graph import Graph, Node, Op, TensorType, map_arguments
from compiler_lab.ir.printer import op_name
from compiler_lab.prims.builder import Value
from compiler_lab.prims.calls import Extern, preparation

# generator_state(device): as bytes on the CPU. It takes its turn among the draws, and no CUDA graph can hold it.
_STATE = Op("generator_state", lambda device: generator_of(device).get_state(), effects=Effects(draws=True, waits=True))
_STATE_BYTES = {"cpu": torch.default_generator.get_state().numel(), "cuda": 16}


def with_recomputation(graph: Graph) -> tuple[Graph, list[Node]]:
    """The joint graph with those copies, which have their originals' ids, and a list of them."""
    if not any(node.origin.checkpoint for node in graph.nodes):
        return graph, []
    repeatable: set[Node] = set()
    for node in graph.nodes:
        if node.origin.checkpoint and not node.origin.backward and _can_repeat(node):
            repeatable.update([node] * (node.op is not GETITEM or node.args[0] in repeatable))
    position_of = {node: position for position, node in enumerate(graph.nodes)}
    copies: dict[Node, Node] = {}
    states: dict[Node, Node] = {}
    rewired: dict[Node, Node] = {}
    backward: list[Node] = []

    def is_repeated_for(operand: Node, reader: Node) -> bool:
        return operand in repeatable and operand.origin.checkpoint == reader.origin.checkpoint

    def reading_copies(node: Node) -> Node:
        def operand(x: Any) -> Any:
            return x if not isinstance(x, Node) else copies[x] if is_repeated_for(x, node) else rewired.get(x, x)

        return replace(node, args=map_arguments(operand, node.args), kwargs=map_arguments(operand, node.kwargs))

    first = next((n for n, node in enumerate(graph.nodes) if node.origin.backward), len(graph.nodes))
    for node in graph.nodes[first:]:
        missing, pending = set[Node](), [node]
        while pending:
            found = {x for x in pending.pop().inputs if is_repeated_for(x, node) and x not in copies} - missing
            missing |= found
            pending += found
        for original in sorted(missing, key=position_of.__getitem__):
            copies[original] = copy = reading_copies(original)
            copy.name, copy.origin = f"{copy.name}_again", replace(copy.origin, backward=True)
            if _draws(original):
                states[original] = _state_before(original)
                copy.op = _drawing_again(copy.op, states[original].args[0])
                copy.kwargs["state"] = states[original]
            backward.append(copy)
        rewired[node] = node if node.op is INPUT else reading_copies(node)
        backward.append(rewired[node])
    forward = [each for node in graph.nodes[:first] for each in (states.get(node), node) if each]
    outputs = [rewired.get(x, x) if isinstance(x, Node) else x for x in graph.outputs]
    return replace(graph, nodes=forward + backward, outputs=outputs), list(copies.values())


def _can_repeat(node: Node) -> bool:
    """Nothing is known of a custom operator, and a recurrent layer keeps the state of its dropout to itself."""
    effects, is_given = effects_of(node.op), node.op in (INPUT, CONSTANT) or FINDS in node.kwargs
    return not (is_given or effects.writes or effects.communicates or library_of(node.op) is RNN)


def _draws(node: Node) -> bool:
    target = getattr(node.op, "target", node.op)
    if library_of(node.op) is ATTENTION and isinstance(target, OpOverload):
        return bool(named_arguments(target, node.args, node.kwargs).get("dropout_p"))
    return effects_of(node.op).draws and library_of(node.op) is not ATTENTION


def _state_before(node: Node) -> Node:
    device = max(devices_of(node), key=lambda device: device != CPU)
    type_ = TensorType((_STATE_BYTES[device.type],), torch.uint8, CPU, (1,))
    op = preparation(_STATE) if isinstance(node, Value) else _STATE
    return replace(node, op=op, args=(device,), kwargs={}, type=type_, name=f"{node.name}_state", label="state")


@lru_cache(maxsize=1024)
def _drawing_again(op: Any, device: torch.device) -> Op:
    def from_state(run: Any) -> Any:
        def again(*args: Any, state: torch.Tensor, **kwargs: Any) -> Any:
            with generators_at({generator_of(device): state}):
                return run(*args, **kwargs)

        return again

    effects = replace(effects_of(op), draws=False, waits=True)
    if not isinstance(op, Extern):
        return Op(op_name(op), from_state(op.reference if isinstance(op, Op) else op), effects=effects)
    run = {"reference": from_state(op.reference), "target": from_state(op.target)}
    return replace(op, **run, operand_strides=(*op.operand_strides, (1,)), effects=effects)  # type: ignore[arg-type]
