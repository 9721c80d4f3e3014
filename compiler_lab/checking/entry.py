"""`check`, which examines each graph of a program just before it runs, and the `Check` that it returns."""

from __future__ import annotations

import linecache
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import fx

from compiler_lab.api import compile_with
from compiler_lab.capture.history import History
from compiler_lab.capture.recording.transaction import NOT_REPEATED
from compiler_lab.checking.search import Finding, difference_from_eager, search
from compiler_lab.checking.shrink import with_script
from compiler_lab.checking.stages import Call, unchanged
from compiler_lab.options import Options, require_known
from compiler_lab.pipeline.backends import compile_graph, parse_options
from compiler_lab.pipeline.compiled import CompiledGraph


class Check:
    """What `check` found. Where `ok` is true, all that describes a finding is None."""

    def __init__(self, found: Finding | None, calls: int, notes: Sequence[str], result: Any) -> None:
        self.ok, self.result = found is None, result
        self.kind = found.kind if found else None
        self.stage = found.stage if found else None
        self.phase = found.phase if found else None
        self.kernel = found.kernel if found else None
        self.filename = found.filename or None if found else None
        self.line = found.line or None if found else None
        self.reason = found.reason if found else None
        self.script = found.script if found else None
        self._calls, self._notes = calls, notes

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the script that reproduces the finding."""
        if self.script is None:
            raise ValueError(f"There is no script to save. {self.reason or 'The check found nothing.'}")
        Path(path).write_text(self.script, encoding="utf-8")

    def __repr__(self) -> str:
        if self.ok:
            calls = f"{self._calls} call{'s' * (self._calls != 1)} of a graph"
            verdict = f"Every stage agrees with the one before, and no NaN comes out, in {calls}."
            return "\n".join([verdict if self._calls else "No graph ran, so nothing was checked.", *self._notes])
        place = f"{self.filename}:{self.line}: {linecache.getline(self.filename or '', self.line or 0).strip()}"
        subject = f"The kernel {self.kernel}" if self.stage == "kernel" else f"The stage {self.stage!r}"
        headline = {
            "disagreement": f"{subject} is the first to disagree, in the {self.phase}.",
            "nan": f"The first NaN is in the {self.phase}{f', in the kernel {self.kernel}' * bool(self.kernel)}.",
        }.get(self.kind or "", "Compiler Lab failed, and the code ran eagerly.")
        remedy = ["`.script` reproduces it, and `.save(path)` writes that to a file."] * bool(self.script)
        return "\n".join([*[place] * bool(self.filename), headline, self.reason or "", *remedy])


def check(model: Callable[..., Any], **compile_options: Any) -> Callable[..., Check]:
    """`check(model)(*args)` compiles `model` afresh and runs it once, comparing each stage with the one before.

    It names the first stage and kernel that disagree, or else the first operation to make a NaN, forward or backward.
    """
    if not callable(model):
        raise TypeError(f"check takes a function or a module, not {type(model).__name__}. Use check(model)(x).")
    for name in compile_options:
        require_known("argument", name, ("mode", "dynamic", "fullgraph", "backend", "options"))
    options = parse_options(**compile_options)
    return lambda *args, **kwargs: Check(*_watch(model, options, args, kwargs, shrinks=True))


def check_graph(
    module: fx.GraphModule,
    compiled: CompiledGraph,
    inputs: Sequence[Any],
    options: Options,
    *,
    shrinks: bool = True,
    may_hold_values: bool = True,
    tangents: Mapping[int, Any] | None = None,
) -> Finding | None:
    """Examine one call of one graph, in the grad mode and autocast that it was compiled for. Nothing is written to.

    If it `shrinks`, a finding has a script, which holds the inputs' values only if it needs them and may.
    `tangents` are the gradients to start the backward from, by output, where they are known.
    """
    call = Call(module, compiled, inputs)
    call.tangents = tangents or {}
    call.modes = compiled.executable.modes if compiled.executable else call.modes
    try:
        expected = call.stages()[0].run(unchanged)
    except Exception:  # The program's own error, which the real call will raise.
        return None
    found = search(call, expected)
    return with_script(found, call, options, _examine, may_hold_values) if found and shrinks else found


def disagreement(module: fx.GraphModule, compiled: CompiledGraph, inputs: Sequence[Any]) -> str | None:
    """The quick part of `check_graph`: how what runs differs from the captured graph, in the current modes."""
    return difference_from_eager(Call(module, compiled, inputs))


def _examine(function: Any, settings: dict[str, Any], inputs: list[Any]) -> Finding | None:
    return _watch(function, parse_options(**settings), inputs, {}, shrinks=False)[0]


def _watch(
    model: Any, options: Options, args: Sequence[Any], kwargs: dict[str, Any], shrinks: bool
) -> tuple[Finding | None, int, list[str], Any]:
    """The first finding, the number of calls examined, what ran eagerly, and the model's result."""
    history, graphs, findings, failures = History(), list[CompiledGraph](), list[Finding | None](), list[Exception]()

    def backend(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Sequence[Any]]:
        graphs.append(compiled := compile_graph(module, example_inputs, options))

        def run(*inputs: Any) -> Sequence[Any]:
            try:
                if module.meta.get("communicates"):
                    history.notes += [NOT_REPEATED] * (NOT_REPEATED not in history.notes)
                elif not any(findings) and not failures:
                    findings.append(check_graph(module, compiled, inputs, options, shrinks=shrinks))
            except Exception as error:  # Raised from here, it would be taken for the graph's.
                failures.append(error)
            # The rest of the program is owed right values.
            is_wrong = any(found and found.kind != "nan" for found in findings[-1:])
            return (module.forward if is_wrong else compiled.run)(*inputs)  # type: ignore[no-any-return]

        return run

    result = compile_with(model, replace(options, backend=backend), history)(*args, **kwargs)
    if failures:
        raise RuntimeError(f"The check itself could not finish: {failures[0]}") from failures[0]
    errors = (Finding("error", "capture", error) for error in history.errors)
    notes = [*history.notes, *(note for compiled in graphs for note in compiled.notes)]
    return next(filter(None, findings), None) or next(errors, None), len(findings), notes, result
