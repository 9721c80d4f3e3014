"""Reports of what this process has compiled: `report_of`, and the last step of every live report."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from compiler_lab.api import history_within
from compiler_lab.capture.history import History
from compiler_lab.options import Options
from compiler_lab.report.collect import collect
from compiler_lab.report.document import Document
from compiler_lab.report.report import Report
from compiler_lab.report.stopwatch import Stopwatch
from compiler_lab.report.verdict import judge


def report_of(fast: Callable[..., Any]) -> Report:
    """Everything that `fast`, a result of `compile` or a module with such parts, has compiled. It runs nothing."""
    history = history_within(fast)
    document = collect([history], {}, None)
    document.title = name_of(fast)
    if not history.segments:
        document.nothing_compiled = "It has not been called yet, or it ran eagerly."
    document.verdict = judge(document)
    return Report(document, segments=list(history.segments))


def live_report(
    document: Document,
    histories: Sequence[History],
    result: Any,
    options: Options | None = None,
    other: Report | None = None,
) -> Report:
    """The report takes over the recorded inputs, so that they go when it does. `other` is the second engine's."""
    segments = [segment for history in histories for segment in history.segments]
    stopwatch = Stopwatch(document, segments, other._stopwatch if other else None)
    for segment in segments:
        segment.inputs = None
    document.verdict = judge(document)
    report = Report(document, result, segments, stopwatch)
    report._options = options
    if other:
        document.other, report._other = other._document, other
        report._compare_with(other._document)
    return report


def name_of(model: Callable[..., Any]) -> str:
    return str(getattr(model, "__name__", type(model).__name__))
