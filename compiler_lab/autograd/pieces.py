"""The part of a backward graph that runs when only some outputs have a gradient, or only some regions have their turn.

A backward is linear in its tangents, so whatever depends on absent ones alone is absent too. Leaving it out, rather
than computing with zeros, keeps a gradient None and keeps 0 * inf out of the others.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from compiler_lab.aten.libraries import is_pure
from compiler_lab.autograd.joint import Joint
from compiler_lab.autograd.partition import Partition, companions, copied
from compiler_lab.ir.boundary import AS_COMPLEX, CROSSING, INPUT, RESULT
from compiler_lab.ir.graph import Graph, Node, TensorType, ancestry
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Value
from compiler_lab.prims.elementwise import add


class Piece(NamedTuple):
    present: tuple[bool, ...]  # For each tracked output, whether it is given a tangent.
    regions: int  # A bit for each that runs.
    given: tuple[int, ...] = ()  # The crossings at which an earlier piece has left a gradient.
    watched: frozenset[int] = frozenset()  # The exposed tensors whose gradients the program sees on their way.

    @classmethod
    def whole(cls, joint: Joint, present: Sequence[bool]) -> Piece:
        """All that these outputs lead to."""
        regions = 0
        for region in joint.regions:
            regions |= region.reach * any(present[number] for number in region.tangents)
        return cls(tuple(present), regions)


def stops_of(joint: Joint, piece: Piece) -> list[int]:
    """The crossings at which the piece leaves a gradient."""
    return _follow(joint, piece)[1]


def specialise(parts: Partition, piece: Piece) -> Graph:
    """It takes the symbols, the saved values, the tangents that are present, and the gradients that are given.

    It returns each input's gradient or None, and then the gradient at each of its stops.
    """
    backward, joint, count = parts.backward, parts.joint, len(piece.present)
    carrying, stops = _follow(joint, piece)
    crossings = {node.args[1]: node for node in backward.nodes if node.op is CROSSING}
    tangents = dict(zip(backward.inputs[len(backward.inputs) - count :], piece.present, strict=True))
    # For each node that depends on a tangent: whether on one that is present.
    flows = tangents | {node: bool(carrying >> count + number & 1) for number, node in crossings.items()}
    for node in backward.nodes:
        if node not in flows and (known := [flows[operand] for operand in node.inputs if operand in flows]):
            flows[node] = any(known)

    swaps = {crossings[n]: replace(crossings[n], op=INPUT, args=()) for n in piece.given}
    results = {crossings[n]: replace(crossings[n], op=RESULT, args=crossings[n].args[::2]) for n in stops}
    inputs = [*(node for node in backward.inputs if tangents.get(node, True)), *swaps.values()]
    running = {n for number, region in enumerate(joint.regions) if piece.regions >> number & 1 for n in region.inputs}
    outputs = [
        output if position in running and (not bits or bits & carrying) else None
        for output, position, bits in zip(backward.outputs, joint.gradients, joint.sources, strict=False)
    ]

    nodes: list[Node] = []
    for node in backward.nodes:
        nodes += [results[node]] if node in results else []
        if node not in swaps and (operand := _passed_on(node, flows)):
            swaps[node] = swaps.get(operand, operand)
            continue
        if not flows.get(node, True) and isinstance(node.type, TensorType) and node.op not in (RESULT, AS_COMPLEX):
            swaps[node] = _zeros(node)
        nodes.append(swaps.get(node, node))
    used = {operand for node in backward.nodes for operand in node.inputs}
    flows |= {check: flows[guarded] for check, guarded in companions(backward, flows).items()}
    effects = [
        node
        for node in backward.nodes
        if node.op not in (RESULT, CROSSING) and not is_pure(node) and flows.get(node, node not in used)
    ]
    graph = copied(backward, nodes, inputs, [*outputs, *results.values(), *effects], swaps)
    live = ancestry(graph.nodes, [*graph.inputs, *filter(None, graph.outputs)])
    graph.outputs = graph.outputs[: len(outputs) + len(stops)]
    graph.nodes = [node for node in graph.nodes if node in live]
    return graph


def _follow(joint: Joint, piece: Piece) -> tuple[int, list[int]]:
    """A bit for each tangent, and then for each crossing, that carries a gradient into the piece. And its stops."""
    count, stops = len(piece.present), []
    carrying = sum(is_present << number for number, is_present in enumerate(piece.present))
    carrying |= sum(1 << count + number for number in piece.given)
    for number, (crossing, bits) in enumerate(zip(joint.crossings, joint.sources[len(joint.gradients) :], strict=True)):
        if piece.regions >> crossing.source & 1 and (not bits or bits & carrying):
            if piece.regions >> crossing.target & 1 and crossing.exposed not in piece.watched:
                carrying |= 1 << count + number
            else:
                stops.append(number)
    return carrying, stops


def _passed_on(node: Node, flows: dict[Node, bool]) -> Node | None:
    """The operand that `node` equals, if it is a crossing that is passed or a sum with something absent."""
    if node.op is CROSSING and isinstance(node, Value) and flows[node]:  # Only ATen's operators mind its strides.
        return node.args[0]  # type: ignore[no-any-return]
    if node.op is add and len(node.inputs) == 2 and len(left := [x for x in node.inputs if flows.get(x, True)]) == 1:
        return left[0]
    return None


def _zeros(node: Node) -> Node:
    shape, dtype, device = node.type.shape, node.type.dtype, node.type.device
    if isinstance(node, Value):
        return replace(
            node, op=s.full, args=(0, shape, dtype, device), kwargs={}, type=replace(node.type, strides=None)
        )
    return replace(node, op=torch.ops.aten.zeros.default, args=(shape,), kwargs={"dtype": dtype, "device": device})
