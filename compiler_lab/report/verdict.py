"""The first thing that a reader sees: what happened in one line, and at most three things to do next.

Every figure is measured. A replayed speed is always labelled as that of the graphs alone, because the
replay leaves out the guards and the Python around them.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from compiler_lab.capture.history import Aside
from compiler_lab.report.costs import costs, total_microseconds
from compiler_lab.report.document import Advice, Document, Graph, Limit, Profile, Verdict

NOISE = 0.05  # A smaller change in speed is not claimed, nor is one within the measurements' spread.
TOO_NOISY = 0.25  # A spread this large could hide a real gain.
NOTHING_TO_GAIN = "Nothing to gain was found."
_OUTCOMES = {"running": "Still running", "interrupted": "Interrupted", "raised": "Stopped by an exception"}


def judge(document: Document) -> Verdict:
    advice = list(islice(_advice(document), 3))
    if not document.graphs:
        headline = "Nothing was compiled."
        reason = document.nothing_compiled or "No tensor work was found."
        return Verdict(headline, reason, "warning" if document.errors else "plain", advice)
    comparison, outlook, faster = _speed(document)
    headline = "torch.compile made " * (document.engine == "torch") + _counts(document)
    headline += f": {comparison} eager (graphs only)" if comparison else ""
    if faster and document.keep_with and len(advice) < 3:
        advice.append(Advice("Keep the speed-up in your own code: Details has the code to paste.", "details"))
    troubled = (
        document.errors or document.reached_breaks or not all(graph.generated for graph in _used_graphs(document))
    )
    detail = " ".join(filter(None, [*_run_summary(document), outlook, *_unused(document)]))
    return Verdict(
        headline, detail, "warning" if troubled else "good" if faster else "plain", advice, _is_noisy(document)
    )


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:,.{1 if seconds * scale < 100 else 0}f} {unit}"


def _counts(document: Document) -> str:
    graphs, breaks = _used_graphs(document), document.reached_breaks
    kernels = sum(sum(kernel.runs for kernel in graph.kernels) or len(graph.kernels) for graph in graphs)
    parts = [plural(len(graphs), "graph"), plural(kernels, "kernel")]
    if calls := sum(len(graph.library_calls) for graph in graphs):
        parts.append(plural(calls, "library call"))
    parts.append(plural(len(breaks), "graph break") if breaks else "no graph breaks")
    return ", ".join(parts)


def _used_graphs(document: Document) -> list[Graph]:
    return [segment.graph for segment in document.used_segments.values() if segment.graph]


def _unused(document: Document) -> list[str]:
    count = len(document.graphs) - len(document.used_segments)
    return [f"The stages also show {plural(count, 'graph')} that this run did not use."] * bool(count)


def _speed(document: Document) -> tuple[str, str, bool]:
    """How the graphs compare with eager, what follows from that, and whether they are faster."""
    (compiled, compiled_spread), (eager, eager_spread) = _replayed(document, "compiled"), _replayed(document, "eager")
    if not (compiled > 0 and eager > 0):
        return "", "", False
    if document.timing.busy:
        return "too noisy to compare with", "The machine is busy, and threads were kept waiting.", False
    noise = max(NOISE * compiled, (compiled_spread + eager_spread) / 2)
    ratio = f"{eager / compiled:.1f}\N{MULTIPLICATION SIGN} as fast as"
    if eager > compiled + noise:
        return ratio, _payback(document, compiled, eager), True
    if _is_noisy(document):
        return "too noisy to compare with", "The machine may be busy.", False
    return f"only {ratio}" if eager < compiled - noise else "no faster than", "Compiling will not help here.", False


def _is_noisy(document: Document) -> bool:
    (compiled, compiled_spread), (_, eager_spread) = _replayed(document, "compiled"), _replayed(document, "eager")
    return document.timing.busy or (compiled_spread + eager_spread) / 2 > TOO_NOISY * compiled


def _replayed(document: Document, kind: str) -> tuple[float, float]:
    """Microseconds for this run's calls of every generated graph, and their spread. Zero until all are measured."""
    times = {m.segment: m for m in document.timing.measurements if m.id == kind}
    ran = [(index, s.calls) for index, s in enumerate(document.segments) if s.calls and s.graph and s.graph.generated]
    if not all(index in times for index, _ in ran):
        return 0.0, 0.0
    return sum(times[at].median_us * n for at, n in ran), sum(times[at].spread_us * n for at, n in ran)


def compile_time(document: Document) -> float:
    """Of the code that this run used, whenever that was compiled."""
    stages = sum(stage.seconds for graph in _used_graphs(document) for stage in graph.own_stages)
    used = document.used_segments
    return stages + sum(each.seconds for index, each in enumerate(document.segments) if index in used or not each.graph)


def _payback(document: Document, compiled_us: float, eager_us: float) -> str:
    calls = max(document.run.iterations if document.run else 1, 1)
    cost = compile_time(document)
    needed = math.ceil(cost / ((eager_us - compiled_us) / calls / 1e6))
    return f"The compile is repaid after {plural(needed, 'iteration' if calls > 1 else 'call')}."


def _run_summary(document: Document) -> list[str]:
    run = document.run
    if run is None:
        return []
    rest = max(run.seconds - run.compiling - run.compiled - run.waiting, 0.0)
    parts = (("compiling", run.compiling), ("in compiled code", run.compiled), ("waiting for data", run.waiting))
    split = [f"{duration(seconds)} {name}" for name, seconds in (*parts, ("other Python", rest)) if seconds >= 1e-6]
    loop = f" and {plural(run.iterations, 'iteration')}" if run.iterations else ""
    state = f"{_OUTCOMES[run.outcome]} after" if run.outcome in _OUTCOMES else "The run took"
    return [f"{state} {duration(run.seconds)}{loop}: {', '.join(split)}."]


def _advice(document: Document) -> Iterator[Advice]:
    """A fault comes first, then what would save the most. Remarks fill any room that is left."""
    if document.errors:
        opening = "" if document.engine == "torch" else "The compiler failed and your code ran eagerly: "
        yield Advice(opening + _first_line(document.errors[0]), "details")
    if document.comparison and document.comparison.kind == "engines":
        yield Advice(document.comparison.headline, "compare")
    ranked = document.profile.advice if document.profile else []
    yield from ranked
    told = {advice.evidence for advice in ranked}
    yield from (remark for remark in _remarks(document) if remark.evidence not in told)


def _remarks(document: Document) -> Iterator[Advice]:
    profile, timing = document.profile, document.timing
    is_measured = bool(timing.measurements) and len(timing.measurements) >= timing.expected
    costliest = _costliest(document, profile) if profile and is_measured and not document.errors else None
    if costliest and profile and not profile.advice:
        yield replace(costliest, text=f"{costliest.text} {NOTHING_TO_GAIN}".strip())
    if document.reached_breaks:
        index, stop = max(enumerate(document.breaks), key=lambda entry: entry[1].count)
        yield Advice(f"Graph break at {document.label(stop.filename, stop.line)}. {stop.reason}", "breaks", index)
    if document.recompiles:
        causes = ({change.cause for change in each.changes} or {each.cause} for each in document.recompiles)
        cause, count = Counter(cause for each in causes for cause in sorted(each)).most_common(1)[0]
        yield Advice(f"{cause}, which cost {plural(count, 'recompile')}.", "recompiles")
    for note in [note for note in document.notes if not isinstance(note, Aside)][:1]:
        yield Advice(_first_line(note), "details")
    if fallbacks := sorted({name for graph in document.graphs for name in graph.fallbacks}):
        yield Advice(f"These ran eagerly for want of a lowering: {', '.join(fallbacks)}.", "details")
    if costliest and costliest.text and profile and profile.advice:
        yield costliest


def _costliest(document: Document, profile: Profile) -> Advice:
    """The costliest kernel or call, with its line, and the innermost module that has most of the step."""
    found, total = costs(document), total_microseconds(document)
    if not (found and total):
        return Advice("", "timeline")
    text = f"`{found[0].name}` takes {found[0].microseconds / total:.0%} of the graphs' time."
    rows = [limit for limit in profile.kernels if limit.name == found[0].name]
    top = max(rows, key=lambda limit: limit.seconds, default=Limit())
    most = [
        cost.module for cost in profile.modules if cost.forward.seconds + cost.backward.seconds > profile.seconds / 2
    ]
    return Advice(text, "timing", found[0].costliest, "", top.filename, top.line, most[-1] if most else "")


def place_of(advice: Advice, document: Document) -> str:
    """Such as "line 7, in blocks.0"."""
    parts = (advice.line and document.label(advice.filename, advice.line), advice.module and f"in {advice.module}")
    return ", ".join(part for part in parts if part)


def in_full(advice: Advice, document: Document) -> str:
    """With its place and its saving."""
    place, amount = place_of(advice, document), duration(advice.saves)
    saving = (
        f" That saves {amount} a step, measured." if advice.measured else f" That saves an estimated {amount} a step."
    )
    return f"{place}: " * bool(place) + advice.text + saving * (advice.saves > 0)


def leading(document: Document) -> list[str]:
    """What a summary opens with: the advice, or else that there is none."""
    ranked = document.profile.advice if document.profile else []
    none = [advice for advice in document.verdict.advice if advice.evidence in ("timing", "timeline")]
    return [in_full(advice, document) for advice in ranked or (none if document.profile else ())]


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0]
