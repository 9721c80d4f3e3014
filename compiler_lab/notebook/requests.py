"""What the explorer may ask of a live report. A `ValueError` is shown to the user as it is."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from compiler_lab.codegen.kernel import Kernel
from compiler_lab.fuse.work import AS_COMPILED
from compiler_lab.notebook import faults
from compiler_lab.notebook.verify import verify
from compiler_lab.notebook.workbench import deciding, editing, scripts
from compiler_lab.notebook.workbench.kept import KeptEdits
from compiler_lab.notebook.workbench.sass import sass
from compiler_lab.notebook.workbench.trial import Edit
from compiler_lab.notebook.workbench.turning import Form, Turning
from compiler_lab.options import Options
from compiler_lab.pipeline.compiled import CompiledGraph
from compiler_lab.report import Report
from compiler_lab.report.replay import ForeignGraph
from compiler_lab.timing import symbols_in

if TYPE_CHECKING:
    from compiler_lab.notebook.display import Output


def _report(output: Output) -> Report:
    if output.report is None:
        raise ValueError("This report is no longer in the kernel. Run its cell again.")
    return output.report


def _recorded(output: Output) -> dict[int, tuple[CompiledGraph, tuple[Any, ...]]]:
    """The graphs that can be replayed, by segment."""
    stopwatch = _report(output)._stopwatch
    if stopwatch:
        stopwatch.check_inputs()
    if not (stopwatch and stopwatch.replayable):
        raise ValueError("This report no longer holds its inputs. Run its cell again.")
    return stopwatch.replayable


def _kernel(output: Output, segment: int, name: str, language: str) -> tuple[CompiledGraph, Kernel]:
    segments = _report(output)._segments
    compiled = segments[segment].compiled if segments else None
    if compiled is None:
        raise ValueError("This report was loaded from a file, so its kernels are not in this process.")
    if isinstance(compiled, ForeignGraph):
        raise ValueError(
            "Only the kernels of the engine 'lab' can be edited, rescheduled, disassembled or saved as scripts."
        )
    for kernel in compiled.kernels:
        if (kernel.name, kernel.language) == (name, language):
            return compiled, kernel
    raise ValueError("This is not one of the graph's generated kernels.")


def _running_kernel(output: Output, **which: Any) -> tuple[CompiledGraph, Kernel]:
    compiled, kernel = _kernel(output, **which)
    if not kernel.runs:
        raise ValueError(f"This kernel is for {kernel.target}, and does not run on this machine.")
    return compiled, kernel


def _agreement(output: Output) -> str:
    if _report(output)._document.engine == "lab":
        return faults.agreement(_report(output))
    for compiled, inputs in _recorded(output).values():
        if isinstance(compiled, ForeignGraph) and (mismatch := compiled.disagreement(inputs)):
            return f"A graph differs from eager: {mismatch} That is expected only if it draws random numbers."
    return "Every graph that ran matches eager, up to rounding."


def _verify(output: Output, index: int) -> str:
    if _report(output)._document.engine != "lab":
        raise ValueError("Verify captures with the engine 'lab'. Make the edit here, and compare the two runs.")
    return verify(_report(output), output.pieces, index)


def _inputs(output: Output, segment: int) -> Sequence[Any]:
    if segment not in _recorded(output):
        raise ValueError("This kernel's graph was not called in this run, so there are no inputs to try it on.")
    return faults.inputs_for(_report(output), segment) or _recorded(output)[segment][1]


def _try(output: Output, edits: list[Edit], answer: Callable[[list[Any]], Any], **which: Any) -> Future[Any]:
    compiled, kernel = _running_kernel(output, **which)
    return editing.try_edits(compiled, _inputs(output, which["segment"]), kernel, edits, answer)


def _turning(output: Output, **which: Any) -> Turning:
    """At the sizes that a trial would have."""
    compiled, kernel = _kernel(output, **which)
    symbols = AS_COMPILED
    with suppress(ValueError):
        symbols = symbols_in(compiled.executable, _inputs(output, which["segment"])) if compiled.executable else symbols
    return Turning(compiled, kernel, symbols)


def _try_schedules(output: Output, form: Form, nearby: bool = False, **which: Any) -> Future[Any]:
    turning = _turning(output, **which)
    first = turning.schedule(form)
    schedules = list(dict.fromkeys([first, *(turning.nearby(first) if nearby else ())]))

    def answer(results: list[dict[str, Any]]) -> list[dict[str, Any]]:
        shares = (result.get("median_us", 0) / (result.get("original_us") or 1) for result in results)
        return [turning.candidate(x, share=share, **y) for x, y, share in zip(schedules, results, shares, strict=True)]

    return _try(output, [*map(turning.edit, schedules)], answer, **which)


def _options(output: Output) -> Options:
    return _report(output)._options or Options()


def _rules(output: Output, **which: Any) -> list[dict[str, Any]]:
    return deciding.rules_behind(*_kernel(output, **which), _options(output).off)


def _try_rules(output: Output, off: list[str], **which: Any) -> Any:
    kernel, inputs = _kernel(output, **which)[1], _inputs(output, which["segment"])
    return deciding.try_rules(_report(output)._segments[which["segment"]], inputs, kernel, _options(output), off)


def _keep_schedule(output: Output, form: Form, **which: Any) -> str:
    turning = _turning(output, **which)
    return _keep(output, turning.edit(turning.schedule(form)), **which)


def _keep(output: Output, edit: Edit | None, **which: Any) -> str:
    options = _options(output)
    kept = options.on_built if isinstance(options.on_built, KeptEdits) else KeptEdits()
    message = editing.keep_edit(*_running_kernel(output, **which), edit, kept)
    output.show_kept()
    return message


def _kernel_script(output: Output, **which: Any) -> str:
    compiled, kernel = _kernel(output, **which)
    return scripts.kernel_script(kernel, editing.first_launch(compiled, kernel))


def _graph_script(output: Output, segment: int) -> str:
    segments = _report(output)._segments
    module = segments[segment].fx if segments else None
    if module is None:
        raise ValueError("This graph is not in this process. Run its cell again.")
    return scripts.graph_script(module)


def answer(output: Output, request: str, /, of_other: bool = False, **parameters: Any) -> Any:
    """`of_other` puts the question to the second engine's report."""
    if of_other and request not in ("measure", "stop"):
        output = copy.copy(output)
        output.report = _report(output).other
    return REQUESTS[request](output, **parameters)


REQUESTS: dict[str, Callable[..., Any]] = {
    "measure": lambda output: output.time_more(),
    "stop": lambda output: output.stop_timing(),
    "try change": lambda output, change: output.try_change(change),
    "stop trying": lambda output: output.stop_trying(),
    "trace": lambda output: _report(output).chrome_trace(),
    "why": lambda output, a, b: _report(output).why_not_fused(a, b),
    "comparison": lambda output: _report(output)._live_comparison(),
    "strings": lambda output: _report(output)._concealer.hidden,
    "verify": _verify,
    "agreement": _agreement,
    "first fault": lambda output: faults.first_fault(_report(output)),
    "sass": lambda output, **which: sass(_kernel(output, **which)[1]),
    "try": lambda output, edit, **which: _try(output, [Edit(**edit)], itemgetter(0), **which),
    "keep": lambda output, edit, **which: _keep(output, Edit(**edit) if edit else None, **which),
    "schedule": lambda output, form=None, turned="", **which: _turning(output, **which).describe(form, turned),
    "tiles": lambda output, form, number, **which: _turning(output, **which).picture(form, number),
    "try schedule": _try_schedules,
    "keep schedule": _keep_schedule,
    "rules": _rules,
    "try rules": _try_rules,
    "kernel script": _kernel_script,
    "graph script": _graph_script,
}
