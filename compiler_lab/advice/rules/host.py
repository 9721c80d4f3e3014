"""Causes outside the graphs' own arithmetic: breaks, plain Python, loaders, copies, eager work and recompiles."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from compiler_lab.activity import Activity, Kind
from compiler_lab.advice.facts import Cause, Facts, Finding
from compiler_lab.advice.kinds import kind_of
from compiler_lab.advice.operations import costliest, seconds_of
from compiler_lab.advice.syntax import holds, is_own, own_span
from compiler_lab.capture.breaks import is_library
from compiler_lab.capture.history import Break, Segment
from compiler_lab.ir.origin import Span
from compiler_lab.proxy.tensor import tensors_in
from compiler_lab.report.collect import compile_seconds

_Key = TypeVar("_Key")

# The cause that each kind of plain line is, and the share of its time that the remedy is taken to save.
_PLAIN: dict[Kind, tuple[Cause, float]] = {
    "python": ("python", 0.9),
    "eager": ("eager", 0.5),
    "wait": ("wait", 0.9),
    "copy": ("copy", 0.9),
    "data": ("loader", 0.9),
}
_LEAST_SHARE, _LEAST_SECONDS = 0.2, 3e-4  # Every loop has some plain Python, and it is no fault.
_LEAST_IN_A_FIRST_CALL = 2e-3  # Where much happens for the first time.
_MANY_REPEATS, _SLOW_BREAK = 8, 2e-3  # The second is in seconds.
_GUARD = 2.5e-8  # Seconds to check one number, where that could not be measured.
_FEWEST_RECOMPILES = 3  # One makes a size symbolic, and another may be for a last, short batch.


def breaks(facts: Facts) -> Iterator[Finding]:
    """A break costs what Python does there, and the guards after it."""
    spent: dict[tuple[str, int], float] = defaultdict(float)
    for (kind, span, _), seconds in _host(facts):
        if span and kind in ("break", "wait", "guards"):
            spent[facts.syntax.name(span.filename), span.line] += seconds
    ends = _own_breaks(facts)
    for index, stop in enumerate(facts.document.breaks):
        seconds, own = spent.pop((stop.filename, stop.line), 0.0), ends.get(index)
        if own is None or is_library(stop.filename) or (own.stack and not is_own(own.stack)):
            continue
        place = Span(stop.filename, stop.line)
        if kind_of(facts.syntax.callees(place)) == "backward":  # Autograd runs between graphs wherever it is called.
            continue
        seconds += sum(spent.pop((stop.filename, loop.lineno), 0.0) for loop in _inner_loops(facts, place))
        cause: Cause = "wait" if own.cause in ("value", "branch") else "break"
        cause = "copy" if own.cause == "value" and kind_of(facts.syntax.callees(place)) == "copy" else cause
        saves = _lost_to_waiting(facts) if cause == "wait" and facts.on_gpu and seconds else 0.9 * seconds
        if _is_worth_telling(facts, saves, share=0.1, repeats=stop.count):
            yield Finding(cause, place, seconds, saves, detail="break", index=index)


def _own_breaks(facts: Facts) -> dict[int | None, Break | None]:
    """The live record of each of the document's breaks, by its index."""
    return {shown.ends_in: own.ends_in for own, shown in zip(facts.segments, facts.document.segments, strict=True)}


def plain_lines(facts: Facts) -> Iterator[Finding]:
    """The lines of one loop, and all of a loader's, are one cause. The costliest of them stands for it."""
    at_breaks = {(stop.filename, stop.line): index for index, stop in enumerate(facts.document.breaks)}
    groups: dict[Hashable, list[tuple[Activity, float]]] = defaultdict(list)
    for activity, seconds in _host(facts):
        kind, span, _ = activity
        if kind not in _PLAIN or span is None or is_library(span.filename):
            continue
        if kind != "wait" or (facts.syntax.name(span.filename), span.line) not in at_breaks:
            groups[_group(facts, kind, span)].append((activity, seconds))
    for group in groups.values():
        spent = sum(seconds for _, seconds in group)
        kind = _costliest((activity.kind, seconds) for activity, seconds in group)
        span = _costliest((Span(x.span.filename, x.span.line, x.span.function), t) for x, t in group if x.span)
        callees = facts.syntax.callees(span)
        kind = "wait" if kind == "eager" and kind_of(callees) == "wait" else kind  # It selects what it then reads.
        cause, share = _PLAIN[kind]
        saves = spent * share
        if facts.on_gpu:  # The host's time costs only as much as it keeps the device idle.
            saves = _lost_to_waiting(facts) if kind == "wait" else min(saves, facts.seconds - facts.in_graphs)
        if _is_worth_telling(facts, saves / share) and not (kind == "data" and _only_collates(facts, span, spent)):
            is_step = any(callee.endswith(".step") for callee in callees)
            detail = "optimizer" if kind == "eager" and is_step else "gpu" if kind == "copy" and facts.on_gpu else ""
            found = Finding(cause, span, spent, saves, detail=detail)
            index = at_breaks.get((facts.syntax.name(span.filename), span.line))
            yield _at_a_break(facts, found, index) if kind == "eager" and index is not None else found


def _at_a_break(facts: Facts, eager: Finding, index: int) -> Finding:
    """The work is in compiled code already, so the remedy is the break's."""
    if (own := _own_breaks(facts).get(index)) and own.cause == "mask":
        return replace(eager, cause="mask")
    return replace(eager, detail="break", index=index)


def _only_collates(facts: Facts, span: Span, seconds: float) -> bool:
    """Every loader takes some time to gather a batch, in no code of the user's."""
    is_slow = seconds >= max(facts.seconds / 2, _LEAST_IN_A_FIRST_CALL)
    return not facts.on_gpu and facts.syntax.is_a_loops_head(span) and not is_slow


def _host(facts: Facts) -> Iterator[tuple[Activity, float]]:
    """A break by itself takes microseconds. Where one takes far longer, the fault is the Python that it calls."""
    stops = {(stop.filename, stop.line): stop for stop in facts.document.breaks}
    for activity, seconds in facts.host.items():
        span = activity.span
        stop = span and activity.kind == "break" and stops.get((facts.syntax.name(span.filename), span.line))
        is_slow = stop and seconds * facts.steps.count > _SLOW_BREAK * max(stop.count, 1)
        is_python = span and is_slow and kind_of(facts.syntax.callees(span)) == "python"
        yield activity._replace(kind="python") if is_python else activity, seconds


def _costliest(pairs: Iterable[tuple[_Key, float]]) -> _Key:
    totals: dict[_Key, float] = defaultdict(float)
    for key, seconds in pairs:
        totals[key] += seconds
    return max(totals, key=totals.__getitem__)


def _group(facts: Facts, kind: Kind, span: Span) -> Hashable:
    if kind == "data":
        return kind
    if inner := _inner_loops(facts, span):
        return span.filename, inner[0].lineno
    return span.filename, kind, span.function if kind == "eager" else span.line


def _inner_loops(facts: Facts, span: Span) -> list[Any]:
    """Those around the line that turn within a step."""
    steps = [line.line for line in (facts.caller, facts.steps.loop) if line and line.filename == span.filename]
    return [loop for loop in facts.syntax.loops(span) if not any(holds(loop, line) for line in steps)]


def _is_worth_telling(facts: Facts, seconds: float, share: float = _LEAST_SHARE, repeats: int = 0) -> bool:
    """What a first call repeats many times is as steady as a loop's step."""
    least = _LEAST_SECONDS if facts.steps.count > 1 or repeats >= _MANY_REPEATS else _LEAST_IN_A_FIRST_CALL
    return seconds >= max(share * facts.seconds, least / (10 if facts.on_gpu else 1))


def _lost_to_waiting(facts: Facts) -> float:
    """Without a wait the host would run ahead, and a step would take as long as the slower of the two."""
    return max(facts.seconds - max(facts.in_graphs, facts.seconds - facts.steps.spent("wait")), 0.0)


def eager_graphs(facts: Facts) -> Iterator[Finding]:
    """Graphs that the back end gave up on."""
    for graph in facts.graphs if facts.document.settings.get("backend") in ("lab", "inductor") else ():
        shown = facts.document.segments[graph.index].graph
        if shown and not shown.generated and (work := [op for op in graph.operations if op.span and op.bytes]):
            op = costliest(work)
            if _is_worth_telling(facts, graph.seconds):
                yield Finding("eager", op.span, graph.seconds, graph.seconds / 2, op.origin.module, detail="graph")


def transfers(facts: Facts) -> Iterator[Finding]:
    """Copies between the host and a device inside a graph."""
    moves: dict[tuple[Span | None, bool], list[Any]] = defaultdict(list)
    for op in facts.operations:
        sides = [[x.is_cuda for x in tensors_in(each.value)] for each in (op, *op.inputs[:1])]
        if op.name in ("to", "cuda", "cpu") and len(sides) == 2 and sides[0] != sides[1] and op.is_own:
            moves[op.span, any(sides[0])].append(op)
    for (span, is_to_device), ops in moves.items():
        spent, module = seconds_of(ops), ops[0].origin.module
        yield Finding("copy" if is_to_device else "wait", span, spent, spent, module, detail="gpu" * is_to_device)


def checked_lists(facts: Facts) -> Iterator[Finding]:
    """A tensor that is made of a list is a constant of its graph, so every call checks each number of the list."""
    guards = Counter(own_span(stack) for graph in facts.graphs for stack in graph.segment.guard_stacks)
    for graph in facts.graphs:
        for op in (op for op in graph.operations if op.name in ("tensor", "as_tensor") and op.is_own):
            count = guards[op.span]
            measured = facts.steps.spent("guards") * count / guards.total()
            spent = measured if facts.steps.steady else count * graph.calls * _GUARD
            if _is_worth_telling(facts, spent, repeats=count):
                yield Finding("copy", op.span, spent, spent, op.origin.module, count=count, detail="list")


def recompiles(facts: Facts) -> Iterator[Finding]:
    """Code that went on being compiled after the first steps."""
    versions: dict[tuple[int, str], list[Segment]] = defaultdict(list)
    for segment in (segment for segment in facts.segments if segment.calls or not segment.fx):
        versions[id(segment.original), segment.name].append(segment)
    document, run, steps = facts.document, facts.document.run, facts.steps
    has_settled = steps.steady and 0 < steps.compiling <= _FEWEST_RECOMPILES
    if has_settled or not (document.recompiles and run and run.compiling):
        return
    for alike in (alike for alike in versions.values() if len(alike) > _FEWEST_RECOMPILES):
        span = next(filter(None, map(own_span, _where_they_differ(facts, *alike[-2:]))), None)
        names = (alike[-1].original.co_name, alike[-1].original.co_qualname)
        own = (at for at, each in enumerate(document.recompiles) if each.function in names)
        index = max(own, default=len(document.recompiles) - 1)
        if {change.outlook for change in facts.recompiles[index].changes} == {"any"}:
            continue  # The latest code serves every value.
        seconds = min(sum(map(compile_seconds, alike[2:])), run.compiling) / max(steps.count, run.iterations)
        yield Finding("recompile", span, seconds, seconds, count=len(alike) - 1, index=index)


def _where_they_differ(facts: Facts, before: Segment, latest: Segment) -> Iterator[Sequence[Span]]:
    """What relied on a new guard. If that has no line, the first operation that differs, or the loop around it."""
    known = set(before.guards)
    yield from (stack for guard, stack in zip(latest.guards, latest.guard_stacks, strict=False) if guard not in known)
    old, new = (
        [x for x in each.fx.graph.nodes if x.op != "placeholder"] if each.fx else [] for each in (before, latest)
    )
    others = (b for a, b in zip(old, new, strict=False) if (a.target, str(a.args)) != (b.target, str(b.args)))
    for span in filter(None, (own_span(node.meta["origin"].stack) for node in others if "origin" in node.meta)):
        loops = _inner_loops(facts, span) if len(new) > len(old) else []
        yield [Span(span.filename, loops[-1].lineno, span.function) if loops else span]
    yield [Span(latest.original.co_filename, latest.original.co_firstlineno)]
