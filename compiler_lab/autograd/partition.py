"""The pass that splits a joint graph into a forward and a backward.

    forward:   inputs                    ->  outputs, size symbols, saved values
    backward:  size symbols, saved values, tangents  ->  gradients

A node that is recomputed is in both, under one id.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from compiler_lab.autograd.joint import Joint
from compiler_lab.autograd.saving import choose_saved, is_view
from compiler_lab.autograd.tracer import is_surely_pure
from compiler_lab.fuse.decisions import Decision
from compiler_lab.ir import boundary
from compiler_lab.ir.evaluate import symbol_sources
from compiler_lab.ir.graph import Graph, Node, TensorType, ancestry, map_arguments, nodes_in
from compiler_lab.ir.listing import Line, Listing
from compiler_lab.ir.loops import row_major
from compiler_lab.ir.printer import bytes_text, type_text
from compiler_lab.ir.target import Target
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Prim, Value


@dataclass
class Partition:
    joint: Joint
    forward: Graph
    backward: Graph
    symbols: int
    choices: list[tuple[Node, Decision]]
    overwritten: list[int]  # The written inputs whose old value some gradient depends on.

    def listing(self) -> Listing:
        saved = sum(node.type.bytes for node, choice in self.choices if choice.outcome == "saved")
        lines = [Line(f"# The forward keeps {bytes_text(saved)} for the backward.")]
        for node, choice in self.choices:
            size = f"{type_text(node.type)}, {bytes_text(node.type.bytes)}"
            text = f"{choice.outcome}({node.name})  # {size}. {choice.reason}"
            lines.append(Line(text, f"partition:{node.name}", (), (node.id,), (node.origin,)))
        return Listing("python", tuple(lines))


def partition(graph: Graph, joint: Joint, target_of: Callable[[Any], Target], budget: float) -> Partition:
    tangents, gradients = graph.inputs[joint.inputs :], graph.outputs[joint.outputs :]
    effects = [node for node in graph.nodes if not is_surely_pure(node.op)]
    returned = [*graph.inputs[: joint.inputs], *nodes_in(graph.outputs[: joint.outputs])]
    forward = ancestry(graph.nodes, [*returned, *(node for node in effects if not node.origin.backward)])
    late = {*tangents, *(node for node in effects if node.origin.backward)}
    for node in graph.nodes:
        if not late.isdisjoint(node.inputs):
            late.add(node)

    # Where eager keeps an input or an output, so may we. Anything else of the caller's may be overwritten.
    written = [node.args[0] for node in graph.nodes if node.op is boundary.WRITE_BACK]
    written += [graph.inputs[position] for position in joint.updates]
    carriers = {graph.inputs[position]: graph.inputs[position] for position in joint.saved_inputs}
    kept = (graph.outputs[position] for position in joint.saved_outputs)
    carriers |= {node.args[0]: node for node in kept if node.op is boundary.RESULT and node.args[0] not in written}

    def ordered(nodes: Any) -> list[Node]:
        return [node for node in graph.nodes if node in nodes]

    needed = ancestry(graph.nodes, late)
    chosen = choose_saved(ordered(forward), ordered(needed - late), ordered(late), carriers, target_of, budget)
    saved = ordered(chosen)
    symbols = [atom.expr for atom in (*symbol_sources(graph.inputs[: joint.inputs]), *graph.env.found)]

    savers = {node: carriers.get(node) or _saver(node) for node in saved}
    early = ordered(ancestry(graph.nodes, [*forward, *saved]))
    new = [saver for saver in savers.values() if saver not in forward]
    last = [node for node in early if node.op in (boundary.WRITE_BACK, boundary.ALIAS)]
    outputs = [*graph.outputs[: joint.outputs], *symbols, *savers.values()]
    # Results claim their buffers before anything is saved in them.
    first = Graph(
        graph.stage, graph.env, [x for x in early if x not in last] + new + last, graph.inputs[: joint.inputs], outputs
    )

    sizes = [_input(graph.inputs[0], symbol, f"{symbol}_value") for symbol in symbols]
    stand_ins = {node: _input(node, node.type, node.name) for node in saved}
    recomputed = ancestry(graph.nodes, late, chosen) - late - chosen
    inputs = [*sizes, *stand_ins.values(), *tangents]
    second = _copied(
        graph, [*sizes, *stand_ins.values(), *_when_needed(ordered(late), chosen)], inputs, gradients, stand_ins
    )

    choices = [(node, _why_saved(node, node in carriers)) for node in saved]
    choices += [(node, _why_recomputed(node)) for node in ordered(recomputed & forward) if _is_worth_listing(node)]
    position_of = {node: n for n, node in enumerate(graph.nodes)}
    choices.sort(key=lambda choice: position_of[choice[0]])
    matter = [graph.inputs.index(node) for node in written if node in needed]
    return Partition(joint, first, second, len(symbols), choices, matter)


def _saver(node: Node) -> Node:
    if node.op is boundary.INPUT:  # The caller may overwrite it, so it is copied.
        strides = row_major(node.type.shape)
        return replace(node, op=boundary.RESULT, args=(node, strides), type=replace(node.type, strides=strides))
    return replace(node, op=boundary.SAVE, args=(node,), kwargs={})


def _input(node: Node, type_: Any, name: str) -> Node:
    return replace(
        node, op=boundary.INPUT, args=(), kwargs={}, type=type_, name=name, origin=replace(node.origin, backward=False)
    )


def _when_needed(late: list[Node], saved: set[Node]) -> list[Node]:
    """The backward's nodes, each recomputation just before its first use and each gradient just after its value."""
    results: dict[Node, list[Node]] = {}
    for node in late:
        if node.op is boundary.RESULT:
            results.setdefault(node.args[0], []).append(node)
    placed: dict[Node, None] = {}
    for root in late:
        pending = [root]
        while pending:
            if missing := [x for x in pending[-1].inputs if x not in placed and x not in saved]:
                pending += reversed(missing)
            else:
                placed[pending.pop()] = None
        placed.update(dict.fromkeys(results.get(root, ())))
    return list(placed)


def _copied(
    graph: Graph, nodes: Iterable[Node], inputs: Sequence[Node], outputs: Any, swaps: dict[Node, Node]
) -> Graph:
    """A graph of copies of `nodes`, in which each key of `swaps` is replaced by its value, one of `nodes`."""
    copies: dict[Node, Node] = {}

    def copy_of(value: Any) -> Any:
        return copies[swaps.get(value, value)] if isinstance(value, Node) else value

    for node in nodes:
        copies[node] = replace(node, args=map_arguments(copy_of, node.args), kwargs=map_arguments(copy_of, node.kwargs))
    return Graph(
        graph.stage,
        graph.env,
        list(copies.values()),
        list(map(copy_of, inputs)),
        map_arguments(copy_of, outputs),
        "backward",
    )


def specialise(parts: Partition, present: Sequence[bool]) -> Graph:
    """The backward for when only some outputs have a gradient. It takes no tangent for the others.

    A backward is linear in its tangents, so whatever depends on absent ones alone is absent too. Leaving
    it out, rather than computing with zeros, keeps a gradient None and keeps 0 * inf out of the others.
    """
    backward, given = parts.backward, sum(is_present << n for n, is_present in enumerate(present))
    tangents = dict(zip(backward.inputs[len(backward.inputs) - len(present) :], present, strict=True))
    flows = dict(tangents)  # For each node that depends on a tangent: whether on one that is present.
    for node in backward.nodes:
        if known := [flows[operand] for operand in node.inputs if operand in flows]:
            flows[node] = any(known)
    flows |= {x: bool(bits & given) for x, bits in zip(backward.outputs, parts.joint.sources, strict=True) if bits}
    zeros = {
        node: _zeros(node) for node, is_present in flows.items() if not is_present and isinstance(node.type, TensorType)
    }
    outputs = [output if flows.get(output, True) else None for output in backward.outputs]
    inputs = [node for node in backward.inputs if tangents.get(node, True)]
    effects = [node for node in backward.nodes if flows.get(node, True) and not is_surely_pure(node.op)]
    live = ancestry(backward.nodes, [*inputs, *effects], zeros)
    return _copied(backward, [zeros.get(node, node) for node in backward.nodes if node in live], inputs, outputs, zeros)


def _zeros(node: Node) -> Node:
    shape, dtype, device = node.type.shape, node.type.dtype, node.type.device
    if isinstance(node, Value):
        return replace(
            node, op=s.full, args=(0, shape, dtype, device), kwargs={}, type=replace(node.type, strides=None)
        )
    return replace(node, op=torch.ops.aten.zeros.default, args=(shape,), kwargs={"dtype": dtype, "device": device})


def _why_saved(node: Node, by_reference: bool) -> Decision:
    if by_reference:
        reason = "Eager keeps it too, and it is the caller's, so it costs no memory."
    elif node.op is boundary.INPUT:
        reason = "It is copied, because the caller may overwrite it before the backward."
    elif isinstance(node.op, Prim):
        reason = "Recomputing it would move more bytes, or keep more."
    else:
        reason = "It comes from a call that is too costly, or not safe, to repeat."
    return Decision("saved", "partition", (node.id,), reason)


def _why_recomputed(node: Node) -> Decision:
    cheap = "Recomputing it from what is saved costs less than storing and loading it."
    reason = cheap if isinstance(node.op, Prim) else "The memory budget has no room for it."
    return Decision("recomputed", "partition", (node.id,), reason, node.type.bytes)


def _is_worth_listing(node: Node) -> bool:
    return isinstance(node.type, TensorType) and not is_view(node) and bool(node.inputs)
