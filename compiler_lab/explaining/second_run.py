"""The second half of `engine="both"`: what our compiler has just run for real runs under `torch.compile`, on copies.

Where that could repeat an effect, or the copies cannot be made, only the captured graphs are handed over.
"""

from __future__ import annotations

import linecache
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from torch.fx import GraphModule

from compiler_lab.aten.modes import Modes
from compiler_lab.capture.history import History
from compiler_lab.ir.origin import Origin
from compiler_lab.report import copies
from compiler_lab.report.collect import collect, compile_seconds
from compiler_lab.report.document import Document, Run
from compiler_lab.report.live import live_report
from compiler_lab.report.report import Report
from compiler_lab.report.sources import Program
from compiler_lab.report.verdict import ON_COPIES
from compiler_lab.stock.engine import TorchEngine


@dataclass
class Call:
    """A call that was made for real. Without a `target`, only the graphs in its history can be repeated."""

    history: History
    target: Callable[..., Any] | None = None
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    earlier: copies.Earlier | None = None  # The target's globals, and what they were before it.
    modes: Modes = field(default_factory=Modes.current)
    times: int = 1  # How often it was made. It is repeated once.


def repeat(calls: Sequence[Call], engine: TorchEngine, first: Document, program: Program | None) -> Report | None:
    """The other engine's report. `first` is that of the real run, and gets the notes on how this one was made."""
    histories: list[History] = []
    notes, start = [], time.perf_counter()
    try:
        with warnings.catch_warnings(action="ignore"):
            for call in (call for call in calls if call.history.segments):
                try:
                    histories += _from_source(call, engine)
                    notes.append(ON_COPIES)
                except ValueError as why:
                    histories += _from_graphs(call.history, engine)
                    notes.append(f"torch.compile was given our captured graphs alone, so it met no breaks. {why}")
    except KeyboardInterrupt:  # The real run is over, and its result and report must not be lost.
        first.notes.append("torch.compile was interrupted, so the engines are not compared.")
        return None
    document = collect(histories, engine.settings, program, engine.name)
    seconds = time.perf_counter() - start
    compiling = min(sum(compile_seconds(segment) for history in histories for segment in history.segments), seconds)
    document.title, document.run = first.title, Run(seconds, compiling, iterations=(first.run or Run()).iterations)
    document.notes += dict.fromkeys(notes)
    first.notes += dict.fromkeys(notes)
    return live_report(document, histories, None)


def _from_source(call: Call, engine: TorchEngine) -> list[History]:
    if call.target is None:
        raise ValueError("A function that sets things up made these calls, and it is not run twice.")
    copies.refuse_outside_effects(call.history)
    history, functions = engine.history(), copies.functions_in(call.history)
    given = (call.target, call.args, dict(call.kwargs))
    with ExitStack() as stack:
        target, args, kwargs = stack.enter_context(copies.on_copies(functions, given, call.earlier))
        session = stack.enter_context(engine.running())
        stack.enter_context(call.modes.restored())
        try:
            engine.compile(target, history)(*args, **kwargs)
        except Exception as error:
            raise ValueError(f"On copies, the code raised {type(error).__name__}: {error}") from None
    captured = [any(segment.fx for segment in each.segments) for each in (call.history, history)]
    if captured == [True, False] and not (history.breaks or history.errors):
        raise ValueError("In the state that the first run left, the code had no tensor work to do.")
    for segment in history.segments:
        segment.calls *= call.times
    return [history, session.history]


def _from_graphs(real: History, engine: TorchEngine) -> list[History]:
    histories: list[History] = []
    for segment in real.segments:
        if segment.fx is None or segment.inputs is None:
            continue
        history, executable = engine.history(), segment.compiled and segment.compiled.executable
        histories.append(history)
        modes = executable.modes if executable else Modes.current()
        copied = copies.of_inputs(segment.inputs, executable.written if executable else None)
        try:
            with copied as inputs, modes.restored(), engine.running() as session:
                session.standing_for = _origins_by_line(segment.fx)
                replace(engine, fullgraph=False).compile(segment.fx.forward, history)(*inputs)
        except Exception as error:
            history.errors.append(f"torch.compile could not run a graph of {segment.name}: {error!r}")
        for theirs in history.segments:
            theirs.name, theirs.calls = segment.name, theirs.calls * segment.calls
    return histories


def _origins_by_line(module: GraphModule) -> dict[tuple[str, int], Origin]:
    """What each line of the graph's generated Python stands for."""
    filename = module.forward.__code__.co_filename
    origins = {node.name: node.meta.get("origin") for node in module.graph.nodes}
    names = (line.strip().partition(" ")[0].rstrip(":") for line in linecache.getlines(filename))
    return {(filename, line): origin for line, name in enumerate(names, start=1) if (origin := origins.get(name))}
