"""The choice, for each matrix product, between the library's kernel and our own, which does its neighbours' work too.

A generated kernel at best draws level on the product itself. It wins by what it need not store: an operand that it
computes on the way in, or a result that it uses on the way out. That is known only after fusion. So every product that
could be generated is fused on trial, and goes back to the library unless its kernel is estimated to be clearly faster.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

from compiler_lab.fuse import contractions, online_softmax
from compiler_lab.fuse.body import build_loop
from compiler_lab.fuse.steps import FusedGraph, Group
from compiler_lab.fuse.work import multiplications, traffic
from compiler_lab.ir.decisions import Decision
from compiler_lab.ir.graph import Node
from compiler_lab.ir.loops import Buffer, Loop, volume
from compiler_lab.ir.sizes import hint
from compiler_lab.ir.target import Target
from compiler_lab.prims import structure as s
from compiler_lab.prims.products import RULE, WIDEST

Estimate: TypeAlias = Callable[[Loop, Target], float]  # Microseconds under its best schedule.

_SURELY_FASTER = 0.85
_ROWS_OF_A_PROGRAM = 64


def loop_of(group: Group, homes: Mapping[Node, Buffer], target: Target, off: Collection[str]) -> Loop:
    loop = build_loop(group, homes)
    if online_softmax.RULE not in off:
        online_softmax.rewrite(loop, target)
    return loop


def starves(group: Group, target: Target) -> str | None:
    """A program that reduces a product's rows takes all of its columns."""
    length, programs = volume(group.reduced), -(-hint(volume(group.outer)) // _ROWS_OF_A_PROGRAM)
    if hint(length) > WIDEST and 2 * programs < target.processors:
        return f"reducing inside the product would leave work for only {programs} of {target.processors} processors"
    return None


def verdicts(
    fused: FusedGraph, target_of: Callable[[Any], Target], estimate: Estimate, off: Collection[str]
) -> dict[Group, Decision]:
    """For each kernel that has products. The outcome is "rewritten" if it is to stay."""
    found = {}
    for group in (step for step in fused.steps if isinstance(step, Group) and step.products):
        target, names = target_of(group.device), " and ".join(f"`{node.name}`" for node in group.products)
        loop, ids = loop_of(group, fused.homes, target, off), tuple(node.id for node in group.products)
        if problem := contractions.obstacle(loop):
            found[group] = Decision("not fused", RULE, ids, f"The library computes {names}, because {problem}.")
            continue
        ours, (library, saved) = estimate(loop, target), _with_the_library(group, fused.homes, target)
        figures = f"an estimated {ours:.1f} µs, against {library:.1f} µs for the library and the kernels around it"
        if ours < _SURELY_FASTER * library:
            reason = f"One generated kernel computes {names} in {figures}."
            found[group] = Decision("rewritten", RULE, ids, reason, saved)
        else:
            reason = f"The library computes {names}, since a generated kernel would take {figures}."
            found[group] = Decision("not fused", RULE, ids, reason)
    return found


def _with_the_library(group: Group, homes: Mapping[Node, Buffer], target: Target) -> tuple[float, int]:
    """The microseconds, and the bytes that would be moved besides. The library is taken to be perfect at any size."""
    products, stored = group.products, {buffer.node for buffer in group.stored}
    operands = {s.viewed(x) for node in products for x in node.args[-2:]}
    computed = [x for x in operands if x not in homes and x not in products]
    read_by_others = {s.viewed(x) for node in group.nodes if node not in products for x in node.inputs if _works(node)}
    unstored = [x for x in (*computed, *products) if x not in stored]
    besides = sum(2 * x.type.bytes for x in unstored)
    besides += sum(x.type.bytes for x in products if x in stored and x in read_by_others)
    time, moved = 0.0, 0
    for node in products:
        own = node.type.bytes + sum(s.viewed(x).type.bytes for x in node.inputs)
        rate = target.product_rate if node.type.dtype.itemsize == 2 else 2 * target.operations_rate
        multiplying = 2 * hint(multiplications(node)) / (target.library_products * rate)
        time, moved = time + target.launch_time + max(multiplying, own / target.bytes_rate), moved + own
    kernels = len(computed) + any(member.node not in products for member in group.members)
    around = max(traffic(group) + besides - moved, 0) if kernels else 0
    return time + kernels * target.launch_time + around / target.bytes_rate, besides


def _works(node: Node) -> bool:
    return node.op not in s.VIEWS
