"""`explain` and `watch`: run something once under an engine, and report on it."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType, MethodType
from typing import Any

from compiler_lab.advice.adviser import Adviser
from compiler_lab.advice.following import Following, calling
from compiler_lab.explaining import engines, second_run
from compiler_lab.explaining.concealing import strings_hidden
from compiler_lab.options import require_known
from compiler_lab.report.collect import collect, compile_seconds
from compiler_lab.report.document import Document, Run, Verdict
from compiler_lab.report.journal import Call, Journal
from compiler_lab.report.live import live_report, name_of
from compiler_lab.report.report import Report
from compiler_lab.report.sources import Program
from compiler_lab.stock.engine import TorchEngine
from compiler_lab.stock.session import Session


def explain(
    model: Callable[..., Any], engine: str = "lab", target: str | None = None, **compile_options: Any
) -> Callable[..., Report]:
    """`explain(model)(*args, **kwargs)` compiles `model` afresh, runs it once, and returns the report.

    `engine` is "lab", "torch" for PyTorch's own `torch.compile`, or "both", which runs that one too, on copies.
    `compile_options` are those of the engine's `compile`. `target` adds our Triton kernels for a GPU such as "sm_90".
    """
    for argument in compile_options:
        require_known("argument", argument, ("mode", "dynamic", "fullgraph", "backend", "options"))
    if not callable(model):
        raise TypeError(f"explain takes a function or a module, not {type(model).__name__}. Use explain(model)(x).")
    first, second = engines.choose(engine, target, **compile_options)
    name = _spelling(model, sys._getframe(1))
    call = name and engines.call_to_compile(first, name)
    keep_with = f"import {first.package}\n\nfast = {call}" if call else ""

    def run(*args: Any, **kwargs: Any) -> Report:
        history, journal = first.history(), Journal(keeps_all=second is not None)
        with first.running() as session:
            fast = first.compile(model, history)
            start = time.perf_counter()
            with (
                journal.recording(Call(history, model, args, kwargs)),
                strings_hidden(lambda: collect([history], {}, None)),
                Following() as followed,
                calling(sys._getframe(1)),
            ):
                result = fast(*args, **kwargs)
            seconds = time.perf_counter() - start - journal.graphs.seconds
        journal.graphs.finish()
        histories = [history, session.history] if session else [history]
        compiling = min(sum(map(compile_seconds, history.segments)), seconds)
        document = collect(histories, first.settings, None, first.name)
        document.title, document.run = name_of(model), Run(seconds, compiling, seconds - compiling)
        document.keep_with = keep_with
        other = second_run.repeat([history], journal.calls, second, document, None) if second else None
        adviser = Adviser(followed, document, histories, None)
        report = live_report(document, histories, result, engines.options_of(first), other)
        adviser.serve(report, partial(engines.compile_varied, first))
        report._journal = journal
        return report

    return run


def _spelling(model: Any, caller: FrameType) -> str | None:
    """What the caller's own code calls it."""
    if isinstance(model, MethodType):
        owner = _spelling(model.__self__, caller)
        return owner and f"{owner}.{model.__name__}"
    names = {**caller.f_globals, **caller.f_locals}
    return next((name for name, value in names.items() if value is model and name[:1].isalpha()), None)


@contextmanager
def watch() -> Iterator[Report]:
    """`with watch() as report:` records what the block's own calls of `torch.compile` compile, and changes none.

    The report is filled in as the block ends, also if it raises.
    """
    with watching(None) as report:
        yield report


@contextmanager
def watching(program: Program | None) -> Iterator[Report]:
    waiting = Verdict("Still watching.", "This report is filled in when its `with` block ends.")
    report, session, outcome = Report(Document("torch", verdict=waiting)), Session(isolated=False), "raised"
    history, start, followed = session.history, time.perf_counter(), Following()
    try:
        with session, followed:
            start = time.perf_counter()
            yield report
        outcome = "finished"
    except KeyboardInterrupt:
        outcome = "interrupted"
        raise
    finally:
        seconds, history.keep_inputs = time.perf_counter() - start, False
        document = collect([history], {}, program, "torch")
        compiling = min(sum(map(compile_seconds, history.segments)), seconds)
        document.title = program.label if program else "torch.compile"
        document.run = Run(seconds, compiling, min(history.in_graphs, seconds - compiling), outcome=outcome)
        document.nothing_compiled = (
            "Nothing called torch.compile with tensor work to do. What it had compiled beforehand is not recorded."
        )
        adviser = Adviser(followed, document, [history], program)
        vars(report).update(vars(live_report(document, [history], None)))
        adviser.serve(report, partial(engines.compile_varied, TorchEngine()))
        vars(report).pop("_packed", None)
