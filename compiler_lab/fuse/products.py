"""The choice, for each matrix product, between the library's kernel and our own, which does its neighbours' work too.

A generated kernel at best draws level on the product itself. It wins by what it need not store: an operand that it
computes on the way in, or a result that it uses on the way out. That is known only after fusion. So every product that
could be generated is fused on trial, and goes back to the library unless its kernel is estimated to be clearly faster.
The products of a chain that loses get a second trial, apart.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

from compiler_lab.fuse import contractions, online_softmax
from compiler_lab.fuse.access import is_wide
from compiler_lab.fuse.body import build_loop
from compiler_lab.fuse.loops import structure_of
from compiler_lab.fuse.steps import FusedGraph, Group
from compiler_lab.fuse.work import multiplications, traffic
from compiler_lab.ir.decisions import Decision
from compiler_lab.ir.graph import Node
from compiler_lab.ir.loops import Buffer, Loop
from compiler_lab.ir.sizes import hint
from compiler_lab.ir.strides import ALIGNMENT
from compiler_lab.ir.target import Target
from compiler_lab.prims import structure as s
from compiler_lab.prims.elementwise import HEAVY
from compiler_lab.prims.halves import is_split
from compiler_lab.prims.products import (
    RULE,
    WIDEST,
    chained_in_full,
    of_split_keys,
    of_windows,
    spare_time,
    with_few_rows,
)

Estimate: TypeAlias = Callable[[Loop, Target], float]  # Microseconds under its best schedule.

_SURELY_FASTER = 0.9
_TO_START = 2.3  # Microseconds that the library's kernel takes to fill and to drain, besides its launch.
_OF_A_COPY = 0.9  # The share of a copy's speed that the library, and the kernels around it, reach.
_UNALIGNED = 2  # How much slower the library's kernels are for rows that are not aligned.


def loop_of(group: Group, homes: Mapping[Node, Buffer], target: Target, off: Collection[str]) -> Loop:
    loop = build_loop(group, homes, target)
    if online_softmax.RULE not in off:
        online_softmax.rewrite(loop, target)
    return loop


def remembering(estimate: Estimate) -> Estimate:
    """Repeated layers, and later trials, ask about the same loops."""
    known: dict[Any, float] = {}

    def remembered(loop: Loop, target: Target) -> float:
        if (key := (structure_of(loop), target)) not in known:
            known[key] = estimate(loop, target)
        return known[key]

    return remembered


def too_slow(joined: Group, parts: Sequence[Group], target: Target, time_of: Callable[[Group], float]) -> str | None:
    """Another product takes registers from the tile, and a program that reduces rows has to take all their columns."""
    kept = [x for x in parts if x.products]
    is_heavy = any(getattr(node.op, "cost", 0) >= HEAVY for x in parts if x not in kept for node in x.nodes)
    if is_heavy and not joined.reduced and any(map(is_split, joined.products)):
        return "the tensor cores would wait for its costly functions, which can run while the next operand is split"
    if all(x.op in of_split_keys() for x in joined.products):
        return None
    if len(kept) > 1 and all(_has_a_chunk(x, y, target) for x, y in (kept, kept[::-1])):
        return "each has a huge value of its own, and one kernel would need both in memory at once"
    if len(kept) == 1 and bool(joined.reduced) == bool(kept[0].reduced):
        return None
    if any(len(kept) > 1 or hint(x.args[-1].shape[-2]) > WIDEST for x in filter(is_split, joined.products)):
        return "the totals of a float32 product leave no registers for another, or for a reduction"
    apart = sum(time_of(x) if x.products else target.launch_time + traffic(x) / target.bytes_rate for x in parts)
    if (together := time_of(joined)) > apart:
        return f"one kernel would take an estimated {together:.1f} µs, and the two take {apart:.1f} µs"
    return None


def _has_a_chunk(group: Group, other: Group, target: Target) -> bool:
    """As `row-chunks` makes them, of about a quarter of a huge value."""
    own = {*group.reads, *group.writes}.difference(other.reads, other.writes)
    return any(x.role == "scratch" and 5 * x.type.bytes >= target.huge_bytes for x in own)


def verdicts(
    fused: FusedGraph, target_of: Callable[[Any], Target], estimate: Estimate, off: Collection[str]
) -> dict[Group, Decision]:
    """For each kernel that has products. The outcome is "rewritten" if it is to stay."""
    found, thin, in_thirds = {}, with_few_rows(fused.graph), chained_in_full(fused.graph)
    for group in (x for x in fused.steps if isinstance(x, Group) and x.products and not is_split(x.products[0])):
        target, names = target_of(group.device), " and ".join(f"`{node.name}`" for node in group.products)
        loop, ids = loop_of(group, fused.homes, target, off), tuple(node.id for node in group.products)
        instead = f"{names} are not chained" if chained(group) else f"The library computes {names}"
        if problem := contractions.obstacle(loop):
            found[group] = Decision("not fused", RULE, ids, f"{instead}, because {problem}.")
            continue
        if all(x.op in of_split_keys() or x in thin for x in group.products):
            reason = f"One generated kernel computes {names}, since with so few rows only memory and launches count."
            found[group] = Decision("rewritten", RULE, ids, reason)
            continue
        if in_thirds.issuperset(group.products):  # The library would round them otherwise than other kernels do.
            reason = f"One generated kernel computes {names} in float32, so that their scores need no memory."
            found[group] = Decision("rewritten", RULE, ids, reason)
            continue
        if any(x.op is of_windows() for x in group.products):
            found[group] = Decision("rewritten", RULE, ids, f"One generated kernel computes {names} from its windows.")
            continue
        (library, saved), ours = _with_the_library(group, fused.homes, target), _at_best(group, target)
        library += spare_time(fused.graph, target) + _TO_START * len(group.products) * _starts_sooner(loop)
        ours = estimate(loop, target) if ours < _SURELY_FASTER * library else ours
        figures = f"an estimated {ours:.1f} µs, against {library:.1f} µs for the library and the kernels around it"
        if ours < _SURELY_FASTER * library:
            reason = f"One generated kernel computes {names} in {figures}."
            found[group] = Decision("rewritten", RULE, ids, reason, saved)
        else:
            reason = f"{instead}, since a generated kernel would take {figures}."
            found[group] = Decision("not fused", RULE, ids, reason)
    return found


def _starts_sooner(loop: Loop) -> bool:
    """Not if it waits for narrow loads in each step. Sizes that vary may grow, and then a start counts for nothing."""
    operands = [x for x in loop.needed_for(loop.contractions()) if x.kind == "load"]
    return all(map(is_wide, operands)) and all(isinstance(multiplications(x.node), int) for x in loop.contractions())


def chained(group: Group) -> set[Node]:
    """The products that it computes inside others."""
    return set(group.products) - {member.node for member in group.members} if len(group.products) > 1 else set()


def _at_best(group: Group, target: Target) -> float:
    """Most products lose even so, and need no schedule."""
    multiplying = 2 * hint(sum(map(multiplications, group.products))) / (target.our_products * target.product_rate)
    return target.launch_time + max(multiplying, traffic(group) / target.bytes_rate)


def _with_the_library(group: Group, homes: Mapping[Node, Buffer], target: Target) -> tuple[float, int]:
    """The microseconds, and the bytes that would be moved besides. The library's tiles are taken to suit any size."""
    products, stored = group.products, {buffer.node for buffer in group.stored}
    operands = {s.viewed(x) for node in products for x in node.args[-2:]}
    computed = [x for x in operands if x not in homes and x not in products]
    read_by_others = {s.viewed(x) for node in group.nodes if node not in products for x in node.inputs if _works(node)}
    unstored = [x for x in (*computed, *products) if x not in stored]
    copied = {x for node in products for x in node.args[-2:] if _joins_apart_dimensions(x) and s.viewed(x) in homes}
    besides = sum(2 * x.type.bytes for x in (*unstored, *copied))
    besides += sum(x.type.bytes for x in products if x in stored and x in read_by_others)
    time, moved, rate_of_memory = 0.0, 0, _OF_A_COPY * target.bytes_rate
    for node in products:
        own = node.type.bytes + sum(s.viewed(x).type.bytes for x in node.inputs)
        rate = target.product_rate if node.type.dtype.itemsize == 2 else 2 * target.operations_rate
        multiplying = 2 * hint(multiplications(node)) / (target.library_products * rate)
        is_odd = any(size % ALIGNMENT != 0 for size in node.args[-1].shape[-2:] if isinstance(size, int))
        time += target.launch_time + max(multiplying, own / rate_of_memory) * (_UNALIGNED if is_odd else 1)
        moved += own
    kernels = len(computed) + len(copied) + any(member.node not in products for member in group.members)
    around = max(traffic(group) + besides - moved, 0) if kernels else 0
    return time + kernels * target.launch_time + around / rate_of_memory, besides


def _joins_apart_dimensions(x: Any) -> bool:
    """As a batch's with its heads, which strides cannot describe. A kernel reads that where it lies."""
    if x.op is not s.reshape or x.ndim != 3:
        return False
    while (x := x.args[0]).op in s.VIEWS:
        if x.op is s.permute and list(x.args[1][:-2]) != list(range(x.ndim - 2)):
            return True
    return False


def _works(node: Node) -> bool:
    return node.op not in s.VIEWS
