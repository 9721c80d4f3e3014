"""The second half of `engine="both"`: what our compiler has just run for real runs under `torch.compile`, on copies.

Where that could repeat an effect, or the copies cannot be made, only the captured graphs are handed over.
"""

from __future__ import annotations

import linecache
import time
import warnings
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch.fx import GraphModule

from compiler_lab.aten.modes import Modes
from compiler_lab.capture.history import History, SecondRun
from compiler_lab.ir.origin import Origin
from compiler_lab.report import copies
from compiler_lab.report.collect import collect, compile_seconds
from compiler_lab.report.document import Document, Run
from compiler_lab.report.journal import Call
from compiler_lab.report.live import live_report
from compiler_lab.report.report import Report
from compiler_lab.report.sources import Program
from compiler_lab.runtime.replay import safe_inputs
from compiler_lab.stock.engine import TorchEngine

ON_COPIES = "torch.compile ran the code a second time, on deep copies, with output muted and generators restored."


def repeat(
    real: Sequence[History], calls: Sequence[Call], engine: TorchEngine, first: Document, program: Program | None
) -> Report | None:
    """The other engine's report. `first` is that of the real run, and gets the notes on how this one was made.

    Of a history that has none of the `calls`, only the graphs are repeated.
    """
    histories: list[History] = []
    notes, start = [], time.perf_counter()
    try:
        with warnings.catch_warnings(action="ignore"):
            for history in (history for history in real if history.segments):
                try:
                    histories += _from_source([c for c in calls if c.history is history and c.times], engine)
                    notes.append(SecondRun(ON_COPIES))
                except ValueError as why:
                    histories += _from_graphs(history, engine)
                    alone = "torch.compile was given our captured graphs alone, so it met no breaks."
                    notes.append(SecondRun(f"{alone} {why}"))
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


def _from_source(calls: list[Call], engine: TorchEngine) -> list[History]:
    """`calls` has one for each route through the code. Its graphs count as often as the route was taken."""
    if not calls:
        raise ValueError("A function that sets things up made these calls, and it is not run twice.")
    real = calls[0].history
    copies.refuse_outside_effects(real.breaks)
    if any(isinstance(value, torch.optim.Optimizer) for value in calls[0].bound.values()):
        calls = [replace(calls[-1], times=sum(call.times for call in calls))]  # Dynamo would compile for each copy.
    history, functions, fast = engine.history(), copies.functions_in(real), None
    with engine.running() as session:
        for call in calls:
            before = {id(segment): segment.calls for segment in history.segments}
            with copies.on_copies(call, functions) as own:
                fast = fast or engine.compile(own.target, history, call.varying)
                try:
                    fast(*own.args, **own.kwargs)
                except Exception as error:
                    raise ValueError(f"On copies, the code raised {type(error).__name__}.") from None
            for segment in history.segments:
                segment.calls += (segment.calls - before.get(id(segment), 0)) * (call.times - 1)
    captured = [any(segment.fx for segment in each.segments) for each in (real, history)]
    if captured == [True, False] and not (history.breaks or history.errors):
        raise ValueError("In the state that the first run left, the code had no tensor work to do.")
    return [history, session.history]


def _from_graphs(real: History, engine: TorchEngine) -> list[History]:
    histories: list[History] = []
    for segment in real.segments:
        if segment.fx is None or segment.inputs is None:
            continue
        history, executable = engine.history(), segment.compiled and segment.compiled.executable
        histories.append(history)
        modes = executable.modes if executable else Modes.current()
        inputs = safe_inputs(segment.inputs, executable.written if executable else None, history=True)
        try:
            with copies.unnoticed(modes), engine.running() as session:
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
