"""How far from the limit: the least time that each kernel and module needs, from its bytes and its arithmetic."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from compiler_lab.advice.facts import Facts
from compiler_lab.advice.operations import PRODUCTS, Graph, Operation, costliest, is_backward, shares
from compiler_lab.report.document import Limit, Measurement, ModuleCost

_MOST_ROWS = 400


class _Work(NamedTuple):
    """Of one kernel or library call, in a step."""

    seconds: float
    bytes: float
    flops: float
    for_memory: float  # Its least time if memory binds it, and otherwise zero.
    for_arithmetic: float


def _work(facts: Facts, graph: Graph) -> Iterator[tuple[Measurement, list[Operation], _Work]]:
    calls = [op for step, ops in graph.steps if step.kind != "kernel" and is_backward(step) for op in ops]
    for step, ops in graph.steps:
        # Where the plan does not count a call's arithmetic, the operation's own does. A backward has twice as much.
        products = (op for op in ops if op.name in PRODUCTS and step.kind != "kernel")
        flops: float = step.flops or sum(
            op.flops * (2 / calls.count(op) if is_backward(step) else 1) for op in products
        )
        moved, flops, seconds = step.bytes * graph.times(step), flops * graph.times(step), graph.seconds_in(step)
        least = min(facts.least(moved, flops), seconds)  # What fits in a cache can beat the memory's rate.
        by_memory = facts.least(moved, 0) >= facts.least(0, flops)
        yield step, ops, _Work(seconds, moved, flops, least * by_memory, least * (not by_memory))


def _add(limit: Limit, work: _Work, share: float = 1.0) -> None:
    limit.seconds += work.seconds * share
    limit.bytes += work.bytes * share
    limit.flops += work.flops * share
    limit.for_memory += work.for_memory * share
    limit.for_arithmetic += work.for_arithmetic * share


def limits(facts: Facts) -> tuple[Limit, list[Limit], list[ModuleCost]]:
    """Of the whole step, of each kernel or call at each line by the time that could be saved, and of each module."""
    whole, kernels, modules = Limit("step"), dict[object, Limit](), dict[str, ModuleCost]()
    indices = {id(step): index for index, step in enumerate(facts.document.timing.measurements)}
    for graph in facts.graphs:
        for op in (op for op in graph.operations if op.bytes):
            for module in _enclosing(modules, op):
                module.operations += 1
        for step, ops, work in _work(facts, graph):
            place = facts.syntax.place(costliest(ops).span if ops else None)
            named = Limit(step.name, *place, index=indices[id(step)])
            for limit in (whole, kernels.setdefault((step.name, place, is_backward(step)), named)):
                _add(limit, work)
            for op, share in shares(ops):
                for module in _enclosing(modules, op):
                    _add(module.backward if is_backward(step) else module.forward, work, share)
    whole.seconds = max(facts.seconds, whole.seconds)
    ranked = sorted(kernels.values(), key=lambda limit: limit.least - limit.seconds)
    return whole, ranked[:_MOST_ROWS], _as_a_tree(modules)


def _enclosing(modules: dict[str, ModuleCost], op: Operation) -> list[ModuleCost]:
    return [modules.get(path) or modules.setdefault(path, ModuleCost(path)) for path in op.modules]


def _as_a_tree(modules: dict[str, ModuleCost]) -> list[ModuleCost]:
    """Each after its parent, in the order that they ran. If there are too many, the deepest are left out."""
    order = {path: number for number, path in enumerate(modules)}
    kept = sorted(modules, key=lambda path: path.count("."))[:_MOST_ROWS]
    kept.sort(key=lambda path: [order[each] for each in accumulate(path.split("."), "{}.{}".format)])
    return [modules[path] for path in kept]
