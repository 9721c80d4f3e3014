"""Reports of what this process has compiled: `explain`, `report_of`, and the step that they share with the magic."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

from compiler_lab.api import compile_with, history_of
from compiler_lab.capture.history import History
from compiler_lab.options import Options, require_known
from compiler_lab.report.collect import collect, compile_seconds
from compiler_lab.report.document import Document, Run
from compiler_lab.report.report import Report
from compiler_lab.report.stopwatch import Stopwatch
from compiler_lab.report.verdict import judge


def explain(
    model: Callable[..., Any], engine: str = "lab", target: str | None = None, **compile_options: Any
) -> Callable[..., Report]:
    """`explain(model)(*args, **kwargs)` compiles `model` afresh, runs it once, and returns the report.

    `compile_options` are those of `compile`. `target` adds the Triton kernels for a GPU such as "sm_90".
    """
    check_engine(engine)
    for name in compile_options:
        require_known("argument", name, ("mode", "dynamic", "fullgraph", "backend", "options"))
    if not callable(model):
        raise TypeError(f"explain takes a function or a module, not {type(model).__name__}. Use explain(model)(x).")
    options = Options.parse(target=target, **compile_options)

    def run(*args: Any, **kwargs: Any) -> Report:
        history = History(keep_inputs=True)
        fast = compile_with(model, options, history)
        start = time.perf_counter()
        result = fast(*args, **kwargs)
        seconds = time.perf_counter() - start
        compiling = min(sum(map(compile_seconds, history.segments)), seconds)
        document = collect([history], options, None)
        document.title, document.run = _name(model), Run(seconds, compiling, seconds - compiling)
        document.keep_with = keep_with(model.__name__ if hasattr(model, "__name__") else "model", options)
        return live_report(document, [history], result)

    return run


def report_of(fast: Callable[..., Any]) -> Report:
    """Everything that `fast`, a result of `compile`, has compiled so far. It runs nothing."""
    history = history_of(fast)
    document = collect([history], None, None)
    document.title = _name(fast)
    if not history.segments:
        document.nothing_compiled = "It has not been called yet, or it ran eagerly."
    document.verdict = judge(document)
    return Report(document, segments=list(history.segments))


def live_report(document: Document, histories: Sequence[History], result: Any) -> Report:
    """The report takes over the recorded inputs, so that they go when it does."""
    segments = [segment for history in histories for segment in history.segments]
    stopwatch = Stopwatch(document, segments)
    for segment in segments:
        segment.inputs = None
    document.verdict = judge(document)
    return Report(document, result, segments, stopwatch)


def check_engine(engine: str) -> None:
    if engine in ("torch", "both"):
        raise ValueError(f"The engine {engine!r} is not available: torch.compile cannot be explored yet. Use 'lab'.")
    require_known("engine", engine, ("lab",))


def keep_with(name: str, options: Options) -> str:
    """The call to `compile` that matches these options."""
    is_named = name.replace(".", "_").isidentifier()
    arguments = [name if is_named else "your_function"]
    defaults = Options()
    for option in ("mode", "dynamic", "backend"):
        value = getattr(options, option)
        if value != getattr(defaults, option) and not callable(value):
            arguments.append(f"{option}={value!r}")
    if options.off:
        arguments.append(f"options={{'off': {sorted(options.off)}}}")
    return f"fast = compiler_lab.compile({', '.join(arguments)})"


def _name(model: Callable[..., Any]) -> str:
    return str(getattr(model, "__name__", type(model).__name__))
