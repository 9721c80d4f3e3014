"""The buttons Check and Find the first fault, which examine the calls of graphs that a report has kept."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from compiler_lab.aten.random import generators_at
from compiler_lab.checking import Check, Finding, check_graph
from compiler_lab.checking.entry import disagreement
from compiler_lab.options import Options
from compiler_lab.report import Report
from compiler_lab.report.graph_calls import MOST_BYTES, GraphCall, GraphCalls
from compiler_lab.report.privacy import censor_for
from compiler_lab.report.verdict import plural

_NO_INPUTS = "This report no longer holds its inputs. Run its cell again."


def agreement(report: Report) -> str:
    calls = _calls(report)
    kept, lost = _with_inputs(calls)
    for call, inputs in kept:
        assert call.segment.fx is not None and call.segment.compiled is not None
        with generators_at(call.generators), call.modes.restored():
            if mismatch := disagreement(call.segment.fx, call.segment.compiled, inputs):
                return f"A graph differs from eager{_in(call)}: {mismatch}"
    if not kept:
        raise ValueError(f"Nothing was checked. {_on_lost(lost)}")
    verdict = f"Every graph that {'was checked' if lost else 'ran'} matches eager, up to rounding"
    sample = f", in {len(kept)} of the run's {calls.count:,} calls" * (len(kept) < calls.count)
    return f"{verdict}{sample}. {_on_lost(lost)}".strip()


def first_fault(report: Report) -> dict[str, Any]:
    """As `lab.check`, on the inputs that the graphs had."""
    if report._options is None:
        raise ValueError("Only the stages of the engine 'lab' can be run one by one.")
    calls, options = _calls(report), replace(report._options, on_built=None)
    kept, lost = _with_inputs(calls)
    nans: list[tuple[GraphCall, Finding]] = []
    for call, _ in kept:
        if (found := _examine(call, options, shrinks=False)) and found.kind != "nan":
            return _describe(report, call, options, [])
        nans += [(call, found)] if found else []
    made = [call for call, found in nans if not found.was_given]
    # A NaN that was seen was made just before, while the earliest of the rest is only in a backward that did not run.
    if blamed := (made[-1:] if calls.nan else made) or [call for call, _ in nans]:
        gaps = [_on_lost([call for call in lost if call.order < blamed[0].order]), _on_unwatched(calls)]
        origin = "No graph that was checked made it, so it comes from your data or from code that ran eagerly."
        return _describe(report, blamed[0], options, [origin * (not made), *gaps])
    if calls.nan:
        again = "it could not be replayed" if calls.nan in lost else "a replay on the same inputs gives none"
        seen = f"A graph's results or gradients had NaN{_in(calls.nan)}, but {again}. Later calls were not checked."
        return {"text": f"{seen} {_on_lost(lost)}".strip()}
    watched = calls.count - calls.unwatched_count
    sentences = [
        str(Check(None, len(kept), [], None)) if kept else "No stage was checked.",
        f"No NaN came out of any of the {watched:,} calls that were watched as they ran." * (watched > len(kept)),
        _on_lost(lost),
        _on_unwatched(calls),
    ]
    return {"text": " ".join(filter(None, sentences))}


def inputs_for(report: Report, segment: int) -> list[Any] | None:
    """Those of the graph's latest call, as they were before it. A NaN would hide any difference, so then its first."""
    calls = report._journal.graphs if report._journal else GraphCalls()
    own = [call for call in calls.kept if call.segment is report._segments[segment]]
    return next(filter(None, (call.inputs() for call in (own if calls.nan else own[::-1]))), None)


def _calls(report: Report) -> GraphCalls:
    if report._journal and not report._journal.graphs.count:
        raise ValueError("No graph ran, so there is nothing to check.")
    if report._journal is None or not report._journal.graphs.kept:
        raise ValueError(_NO_INPUTS)
    return report._journal.graphs


def _with_inputs(calls: GraphCalls) -> tuple[list[tuple[GraphCall, list[Any]]], list[GraphCall]]:
    """The calls that can be replayed, and those that cannot."""
    found = [(call, call.inputs()) for call in calls.kept]
    return [(call, x) for call, x in found if x is not None], [call for call, x in found if x is None]


def _examine(call: GraphCall, options: Options, shrinks: bool) -> Finding | None:
    module, compiled, inputs = call.segment.fx, call.segment.compiled, call.inputs()
    assert module is not None and compiled is not None and inputs is not None
    with generators_at(call.generators), call.modes.restored():
        return check_graph(
            module, compiled, inputs, options, shrinks=shrinks, may_hold_values=False, tangents=call.tangents
        )


def _describe(report: Report, call: GraphCall, options: Options, more: list[str]) -> dict[str, Any]:
    found = _examine(call, options, shrinks=True)
    if found is None:
        return {"text": f"A graph was at fault in one replay and not in the next{_in(call)}. Its results vary."}
    text = str(Check(replace(found, filename="", script=None), 1, [], None))
    # A terminal names a cell anew in each run, and code that is kept from an earlier one has the old name.
    document, index = report._document, next(at for at, each in enumerate(report._segments) if each is call.segment)
    is_own = found.filename == call.segment.original.co_filename
    filename = document.segments[index].filename if is_own else found.filename
    where = f"At {document.label(filename, found.line)}{_in(call)}." if found.filename else ""
    text = censor_for(document)("reason", " ".join(filter(None, [where, text, *more])))
    return {"text": text, "segment": index, "ids": list(found.ids), "script": found.script}


def _when(call: GraphCall) -> str:
    turns = [
        f"turn {turn.number:,} of the loop on line {turn.line}{f' ({turn.counter})' * bool(turn.counter)}"
        for turn in call.turns
    ]
    return ", ".join(turns) or f"call {call.number:,} of a graph"


def _in(call: GraphCall) -> str:
    return f", in {_when(call)}" if call.turns or call.segment.calls > 1 else ""


def _on_lost(lost: list[GraphCall]) -> str:
    if not lost:
        return ""
    listed = "; ".join(dict.fromkeys(map(_when, lost)))
    return f"Not checked: {listed}. The inputs passed the {MOST_BYTES >> 20} MiB that are copied, and have changed."


def _on_unwatched(calls: GraphCalls) -> str:
    if not calls.unwatched:
        return ""
    span = f"from {_when(calls.unwatched[0])} to {_when(calls.unwatched[-1])}"
    return f"Not checked: {plural(calls.unwatched_count, 'call')} {span}, since that would have slowed the run."
