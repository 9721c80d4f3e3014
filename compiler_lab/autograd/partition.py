"""The pass that splits a joint graph into a forward and a backward.

    forward:   inputs                    ->  outputs, size symbols, saved values
    backward:  size symbols, saved values, tangents  ->  gradients

A node that is recomputed is in both, under one id.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_
from typing import Any

from compiler_lab.aten.libraries import is_pure
from compiler_lab.autograd.checkpoints import with_recomputation
from compiler_lab.autograd.joint import Joint
from compiler_lab.autograd.old_values import read_old_values
from compiler_lab.autograd.regions import members
from compiler_lab.autograd.saving import choose_saved, is_computed_forward, is_view
from compiler_lab.ir import boundary
from compiler_lab.ir.decisions import Decision
from compiler_lab.ir.evaluate import symbol_sources
from compiler_lab.ir.graph import Graph, Node, TensorType, ancestry, map_arguments, nodes_in
from compiler_lab.ir.listing import Line, Listing
from compiler_lab.ir.printer import bytes_text, type_text
from compiler_lab.ir.strides import row_major
from compiler_lab.ir.target import Target
from compiler_lab.prims.builder import Prim
from compiler_lab.prims.products import generated_on, never_saved
from compiler_lab.prims.structure import check


@dataclass
class Partition:
    joint: Joint
    forward: Graph
    backward: Graph
    symbols: int
    choices: list[tuple[Node, Decision]]
    overwritten: list[int]  # The written inputs whose old value some gradient depends on.
    readers: list[int]  # For each saved value, a bit for each region whose backward reads it.

    def listing(self) -> Listing:
        saved = sum(node.type.bytes for node, choice in self.choices if choice.outcome == "saved")
        lines = [Line(f"# The forward keeps {bytes_text(saved)} for the backward.")]
        for node, choice in self.choices:
            size = f"{type_text(node.type)}, {bytes_text(node.type.bytes)}"
            text = f"{choice.outcome}({node.name})  # {size}. {choice.reason}"
            lines.append(Line(text, f"partition:{node.name}", (), (node.id,), (node.origin,)))
        return Listing("python", tuple(lines))


def partition(
    graph: Graph, joint: Joint, target_of: Callable[[Any], Target], budget: float, generates_products: bool
) -> Partition:
    graph, repeated = with_recomputation(graph)
    tangents, gradients = graph.inputs[joint.inputs :], graph.outputs[joint.outputs :]
    effects = [node for node in graph.nodes if not is_pure(node)]
    returned = [*graph.inputs[: joint.inputs], *nodes_in(graph.outputs[: joint.outputs])]
    forward = ancestry(graph.nodes, [*returned, *(node for node in effects if not node.origin.backward)])
    late = {*tangents, *repeated, *(node for node in effects if node.origin.backward)}
    for node in graph.nodes:
        if not late.isdisjoint(node.inputs):
            late.add(node)

    # Where eager keeps an input or an output, so may we. Anything else of the caller's may be overwritten.
    written = [node.args[0] for node in graph.nodes if node.op is boundary.WRITE_BACK]
    written += [graph.inputs[position] for position in joint.updates]
    carriers: dict[Node, Node] = {}
    keepers: dict[Node, int] = defaultdict(int)
    for number, region in enumerate(joint.regions):
        kept = {graph.inputs[position]: graph.inputs[position] for position in region.saved_inputs}
        results = (graph.outputs[position] for position in region.saved_outputs)
        kept |= {node.args[0]: node for node in results if node.op is boundary.RESULT and node.args[0] not in written}
        carriers |= kept
        for node in kept:
            keepers[node] |= 1 << number

    def ordered(nodes: Any) -> list[Node]:
        return [node for node in graph.nodes if node in nodes]

    needed = ancestry(graph.nodes, late)
    passing = never_saved(graph, generated_on(graph, target_of)) if generates_products else ()
    chosen = choose_saved(ordered(forward), ordered(needed - late), ordered(late), carriers, target_of, budget, passing)
    saved = ordered(chosen)
    readers = _readers(graph, joint, late, chosen)
    for node in chosen.intersection(carriers):  # Unless each backward that reads it runs one for which eager keeps it.
        if not all(joint.regions[number].reach & keepers[node] for number in members(readers[node])):
            del carriers[node]
    symbols = [atom.expr for atom in (*symbol_sources(graph.inputs[: joint.inputs]), *graph.env.data_dependent)]

    sizes = [_input(graph.inputs[0], symbol, f"{symbol}_value") for symbol in symbols]
    stand_ins = {node: _input(node, node.type, node.name) for node in saved}
    recomputed = ancestry(graph.nodes, late, chosen) - late - chosen
    given = [*sizes, *stand_ins.values()]
    second = copied(graph, [*given, *_when_needed(ordered(late), chosen)], [*given, *tangents], gradients, stand_ins)
    standing_for = dict(zip(second.inputs[len(sizes) :], saved, strict=False))
    copies = read_old_values(second, (x for x, node in standing_for.items() if node in carriers))
    second.inputs[len(given) : len(given)] = copies.values()
    twice = [standing_for[x] for x in copies]
    read_by = [readers[node] for node in saved + twice]
    if twice:  # A region that reads only the copy must not mind if the original is overwritten.
        direct = _readers(graph, joint, late, chosen | set(filter(is_computed_forward, needed)))
        read_by[: len(saved)] = [direct.get(node, 0) if node in twice else readers[node] for node in saved]

    savers = [*(carriers.get(node) or _saver(node) for node in saved), *map(_copier, twice)]
    early = ordered(ancestry(graph.nodes, [*forward, *saved]))
    new = [saver for saver in savers if saver not in forward]
    last = [node for node in early if node.op in (boundary.WRITE_BACK, boundary.ALIAS)]
    outputs = [*graph.outputs[: joint.outputs], *symbols, *savers]
    # Results claim their buffers before anything is saved in them.
    first = Graph(
        graph.stage, graph.env, [x for x in early if x not in last] + new + last, graph.inputs[: joint.inputs], outputs
    )

    choices = [(node, _why_saved(node, node in carriers)) for node in saved]
    choices += [(node, _why_copied(node)) for node in twice]
    choices += [(x, _why_recomputed(x, x in passing)) for x in ordered(recomputed & forward) if _is_worth_listing(x)]
    choices += [(node, _why_checkpointed(node)) for node in repeated if _is_worth_listing(node)]
    position_of = {node: n for n, node in enumerate(graph.nodes)}
    choices.sort(key=lambda choice: position_of[choice[0]])
    matter = [graph.inputs.index(node) for node in written if node in needed]
    return Partition(joint, first, second, len(symbols), choices, matter, read_by)


def _readers(graph: Graph, joint: Joint, late: set[Node], saved: set[Node]) -> dict[Node, int]:
    """For each node that the backward needs, a bit for each region that needs it."""
    tangents = graph.inputs[joint.inputs :]
    gradients = dict(zip(joint.gradients, graph.outputs[joint.outputs :], strict=True))
    flowing = {tangents[n]: 1 << number for number, region in enumerate(joint.regions) for n in region.tangents}
    needing = {gradients[n]: 1 << number for number, region in enumerate(joint.regions) for n in region.inputs}
    for node in graph.nodes:
        if node.op is boundary.CROSSING:
            crossing = joint.crossings[node.args[1]]
            flowing[node], needing[node] = 1 << crossing.target, 1 << crossing.source
        elif node in late and node not in flowing:
            flowing[node] = reduce(or_, (flowing.get(operand, 0) for operand in node.inputs), 0)
    for effect, guarded in companions(graph, {node for node, bits in flowing.items() if bits}).items():
        flowing[effect] = flowing[guarded]
    for node in reversed(graph.nodes):
        if node in late and node.op is not boundary.CROSSING:
            needing[node] = flowing[node] or needing.get(node) or (1 << len(joint.regions)) - 1
        for operand in node.inputs if node in needing and node not in saved else ():
            if operand.op is not boundary.CROSSING:
                needing[operand] = needing.get(operand, 0) | needing[node]
    return needing


def companions(graph: Graph, flowing: Container[Node]) -> dict[Node, Node]:
    """A backward's check of its indices depends on no gradient. It runs with the step that follows, which uses them."""
    found, following = {}, None
    for node in reversed(graph.nodes):
        if node in flowing:
            following = node
        elif node.op is check and following and node.origin == following.origin:
            found[node] = following
    return found


def _saver(node: Node) -> Node:
    if node.op is boundary.INPUT:  # The caller may overwrite it.
        return _copier(node)
    return replace(node, op=boundary.SAVE, args=(node,), kwargs={})


def _copier(node: Node) -> Node:
    strides = row_major(node.type.shape)
    type_ = replace(node.type, strides=strides)
    return replace(node, op=boundary.RESULT, args=(node, strides), kwargs={}, type=type_)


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


def copied(graph: Graph, nodes: Iterable[Node], inputs: Sequence[Node], outputs: Any, swaps: dict[Node, Node]) -> Graph:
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


def _why_copied(node: Node) -> Decision:
    reason = "It is also copied, so that a write through .data cannot change what is recomputed from it."
    return Decision("saved", "partition", (node.id,), reason)


def _why_recomputed(node: Node, is_transient: bool) -> Decision:
    cheap = "Recomputing it from what is saved costs less than storing and loading it."
    reason = cheap if isinstance(node.op, Prim) or is_transient else "The memory budget has no room for it."
    return Decision("recomputed", "partition", (node.id,), reason, node.type.bytes)


def _why_checkpointed(node: Node) -> Decision:
    return Decision("recomputed", "checkpoint", (node.id,), "The program checkpoints it.", node.type.bytes)


def _is_worth_listing(node: Node) -> bool:
    return isinstance(node.type, TensorType) and not is_view(node) and bool(node.inputs)
