"""One step as the report holds it: the host's activities, the kernels, the gaps between them, and each line's time.

A GPU's kernels are the profiler's, if a step was traced. Otherwise they are laid out from their replayed times.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from compiler_lab.advice.facts import Facts
from compiler_lab.advice.operations import Graph, costliest, is_backward
from compiler_lab.advice.steps import NOT_THE_STEPS, Stretch
from compiler_lab.ir.origin import Span
from compiler_lab.report.document import Interval, LineTime

_MOST_INTERVALS = 800  # In a lane.
_SHORTEST_GAP = 0.002  # Of the step.


def host_lane(facts: Facts) -> list[Interval]:
    graphs = {id(graph.segment): graph for graph in facts.graphs}
    places = {address: facts.syntax.place(_line_of(graph) or facts.caller) for address, graph in graphs.items()}
    lane = []
    for start, seconds, _, (kind, span, address) in facts.steps.shown:
        place = places.get(address) or facts.syntax.place(span)
        lane.append(
            Interval(kind, start, seconds, *place, segment=graphs[address].index if address in graphs else None)
        )
    return _thinned(lane)


def _line_of(graph: Graph) -> Span | None:
    work = [op for op in graph.operations if op.span and op.position is None]
    return costliest(work).origin.stack[0] if work else None


def _thinned(lane: list[Interval]) -> list[Interval]:
    """Neighbours that are alike become one. So do those too short to see, under the name of the longest."""
    grain = (lane[-1].end - lane[0].start) / _MOST_INTERVALS if len(lane) > _MOST_INTERVALS else 0.0
    groups: list[list[Interval]] = []
    for each in (each for each in lane if each.seconds > 0):
        last = groups[-1][-1] if groups else None
        is_alike = last and each.kind != "kernel" and replace(each, start=last.start, seconds=last.seconds) == last
        if is_alike or (last and each.end - groups[-1][0].start < 2 * grain):
            groups[-1].append(each)
        else:
            groups.append([each])
    return [
        replace(max(x, key=lambda each: each.seconds), start=x[0].start, seconds=x[-1].end - x[0].start) for x in groups
    ]


def device_lane(facts: Facts) -> list[Interval]:
    if not facts.steps.device:
        return _thinned([*_laid_out(facts)])
    known = {kernel.name: kernel for graph in facts.graphs for kernel in _kernels(facts, graph, None)}
    events = ((known.get(x.name) or Interval("kernel", name=x.name), x) for x in facts.steps.device)
    return _thinned([replace(kernel, start=event.start, seconds=event.seconds) for kernel, event in events])


def _laid_out(facts: Facts) -> Iterator[Interval]:
    """On a CPU the kernels fill their graph's time. On a GPU they queue up, from the moment that it is called."""
    forwards = {id(graph.segment): _kernels(facts, graph, False) for graph in facts.graphs}
    backwards = {id(graph.segment): _kernels(facts, graph, True) for graph in facts.graphs}
    free, recorded = 0.0, list[Interval]()
    for stretch in facts.steps.shown:
        kind, _, address = stretch.activity
        kernels = forwards.get(address, [])
        if kind == "backward":
            kernels, recorded = recorded, []
        elif kind == "graph":
            recorded = backwards.get(address, []) + recorded
        total = sum(kernel.seconds for kernel in kernels)
        scale, free = 1.0 if facts.on_gpu or not total else stretch.seconds / total, max(free, stretch.start)
        for kernel in kernels:
            yield replace(kernel, start=free, seconds=kernel.seconds * scale)
            free += kernel.seconds * scale
        if kind == "eager" and not facts.on_gpu:
            yield Interval("eager", stretch.start, stretch.seconds, *facts.syntax.place(stretch.activity.span))


def _kernels(facts: Facts, graph: Graph, backward: bool | None) -> list[Interval]:
    steps = ((step, ops) for step, ops in graph.steps if backward in (None, is_backward(step)))
    return [
        Interval(
            "kernel",
            0.0,
            step.median_us / 1e6,
            *facts.syntax.place(costliest(ops).span if ops else None),
            step.name,
            graph.index,
            step.id,
        )
        for step, ops in steps
    ]


def idle_lane(facts: Facts, device: list[Interval]) -> list[Interval]:
    """Each gap has the kind and the line of what the host was doing for most of it."""
    shown = facts.steps.shown
    length, gaps, since = shown[-1].start + shown[-1].seconds if shown else 0.0, [], 0.0
    for start, end in [*((each.start, each.end) for each in device), (length, length)] if device else ():
        if start - since > _SHORTEST_GAP * length:
            kind, span, _ = _mostly(shown, since, start).activity
            gaps.append(Interval(kind, since, start - since, *facts.syntax.place(span or facts.caller)))
        since = max(since, end)
    return gaps


def _mostly(shown: list[Stretch], start: float, end: float) -> Stretch:
    first, last = (bisect_right(shown, time, key=lambda each: each.start) for time in (start, end))
    during = shown[max(first - 1, 0) : last]
    own = [each for each in during if each.activity.kind not in NOT_THE_STEPS] or during
    return max(own, key=lambda each: min(each.start + each.seconds, end) - max(each.start, start))


def by_line(facts: Facts) -> list[LineTime]:
    """A typical step. The graphs' time goes to the lines of their operations."""
    spent = Counter[tuple[str, tuple[str, int]]]()
    for (kind, span, _), seconds in facts.host.items():
        spent[kind, facts.syntax.place(span or facts.caller)] += seconds  # type: ignore[assignment]
    for op in (op for op in facts.operations if op.seconds):
        for kind, seconds in (("graph", op.forward), ("backward", op.backward)):
            spent[kind, facts.syntax.place(op.span or facts.caller)] += seconds  # type: ignore[assignment]
    return [LineTime(kind, seconds, *place) for (kind, place), seconds in spent.most_common(_MOST_INTERVALS) if seconds]
