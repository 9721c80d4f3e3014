"""Causes outside the graphs' own arithmetic: breaks, plain Python, loaders, copies, eager work and recompiles."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

from compiler_lab.activity import Activity, Kind
from compiler_lab.advice.facts import Cause, Facts, Finding
from compiler_lab.advice.operations import costliest, seconds_of
from compiler_lab.advice.syntax import holds, is_own, own_span
from compiler_lab.capture.breaks import is_library
from compiler_lab.capture.history import Segment
from compiler_lab.ir.origin import Span
from compiler_lab.proxy.tensor import tensors_in
from compiler_lab.report.collect import compile_seconds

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
_FEWEST_RECOMPILES = 3  # One makes a size symbolic, and another may be for a last, short batch.


def breaks(facts: Facts) -> Iterator[Finding]:
    """A break costs what Python does there, and the guards after it."""
    spent: dict[tuple[str, int], float] = defaultdict(float)
    for (kind, span, _), seconds in facts.host.items():
        if span and kind in ("break", "wait", "guards"):
            spent[facts.syntax.name(span.filename), span.line] += seconds
    ends = {shown.ends_in: own.ends_in for own, shown in zip(facts.segments, facts.document.segments, strict=True)}
    for index, stop in enumerate(facts.document.breaks):
        seconds, own = spent.pop((stop.filename, stop.line), 0.0), ends.get(index)
        if own is None or is_library(stop.filename) or (own.stack and not is_own(own.stack)):
            continue
        place = Span(stop.filename, stop.line)
        seconds += sum(spent.pop((stop.filename, loop.lineno), 0.0) for loop in _inner_loops(facts, place))
        is_wait = own.cause in ("value", "branch")
        saves = _lost_to_waiting(facts) if is_wait and facts.on_gpu and seconds else 0.9 * seconds
        if _is_worth_telling(facts, saves):
            yield Finding("wait" if is_wait else "break", place, seconds, saves, detail="break", index=index)


def plain_lines(facts: Facts) -> Iterator[Finding]:
    """The lines of one loop, and all of a loader's, are one cause. The costliest of them stands for it."""
    at_breaks = {(stop.filename, stop.line) for stop in facts.document.breaks}
    groups: dict[Hashable, dict[Activity, float]] = defaultdict(dict)
    for activity, seconds in facts.host.items():
        kind, span, _ = activity
        if kind not in _PLAIN or span is None or is_library(span.filename):
            continue
        if kind != "wait" or (facts.syntax.name(span.filename), span.line) not in at_breaks:
            groups[_group(facts, kind, span)][activity] = seconds
    for group in groups.values():
        kinds, lines, spent = Counter[Kind](), Counter[Span](), sum(group.values())
        for (kind, span, _), seconds in group.items():
            assert span is not None
            kinds[kind] += seconds  # type: ignore[assignment]
            lines[Span(span.filename, span.line, span.function)] += seconds  # type: ignore[assignment]
        (kind, _), (span, _) = kinds.most_common(1)[0], lines.most_common(1)[0]
        cause, share = _PLAIN[kind]
        saves = spent * share
        if facts.on_gpu:  # The host's time costs only as much as it keeps the device idle.
            saves = _lost_to_waiting(facts) if kind == "wait" else min(saves, facts.seconds - facts.in_graphs)
        if _is_worth_telling(facts, saves / share):
            is_step = any(callee.endswith(".step") for callee in facts.syntax.callees(span))
            detail = "optimizer" if kind == "eager" and is_step else "gpu" if kind == "copy" and facts.on_gpu else ""
            yield Finding(cause, span, spent, saves, detail=detail)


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


def _is_worth_telling(facts: Facts, seconds: float) -> bool:
    least = _LEAST_SECONDS if facts.steps.count > 1 else _LEAST_IN_A_FIRST_CALL
    return seconds >= max(_LEAST_SHARE * facts.seconds, least / (10 if facts.on_gpu else 1))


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
        spent = seconds_of(ops)
        yield Finding(
            "copy" if is_to_device else "wait", span, spent, spent, ops[0].origin.module, detail="gpu" * is_to_device
        )


def recompiles(facts: Facts) -> Iterator[Finding]:
    """The line is the first to rely on a guard that the latest compile has and the one before it lacks."""
    versions: dict[tuple[int, str], list[Segment]] = defaultdict(list)
    for segment in (segment for segment in facts.segments if segment.calls or not segment.fx):
        versions[id(segment.original), segment.name].append(segment)
    document, run = facts.document, facts.document.run
    for alike in (alike for alike in versions.values() if len(alike) > _FEWEST_RECOMPILES):
        if not (document.recompiles and run and run.compiling):
            return
        code, (before, latest) = alike[-1].original, alike[-2:]
        known = set(before.guards)
        stacks = (stack for guard, stack in zip(latest.guards, latest.guard_stacks, strict=False) if guard not in known)
        span = next(filter(None, map(own_span, stacks)), None) or own_span(
            [Span(code.co_filename, code.co_firstlineno)]
        )
        names = [each.function for each in document.recompiles]
        index = max(
            (at for at, name in enumerate(names) if name in (code.co_name, code.co_qualname)), default=len(names) - 1
        )
        seconds = min(sum(map(compile_seconds, alike[2:])), run.compiling) / max(facts.steps.count, run.iterations)
        yield Finding("recompile", span, seconds, seconds, count=len(alike) - 1, index=index)
