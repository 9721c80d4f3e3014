"""Trying an edited kernel, and putting it in the generated one's place.

An edit may crash or never end, so it first runs in another process (`trial.py`), on a copy of the tensors
that the kernel is really given. Only an edit that came out right there can be kept.
"""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch

from compiler_lab.codegen.kernel import Kernel
from compiler_lab.ir.names import Names
from compiler_lab.notebook.workbench.kept import KeptEdits, as_generated
from compiler_lab.notebook.workbench.trial import Edit
from compiler_lab.pipeline.compiled import CompiledGraph
from compiler_lab.plan.instructions import Launch, Plan
from compiler_lab.runtime.replay import replaying, safe_inputs

TIME_LIMIT = 60.0  # Seconds for a trial, from starting Python to the last measurement.

_passed: WeakKeyDictionary[Kernel, set[Edit]] = WeakKeyDictionary()


def try_edits(
    compiled: CompiledGraph,
    inputs: Sequence[Any],
    kernel: Kernel,
    edits: list[Edit],
    answer: Callable[[list[dict[str, Any]]], Any],
) -> Future[Any]:
    """The tensors are copied now. The trial goes on in the background, and `answer` is given each edit's result."""
    folder = tempfile.TemporaryDirectory(prefix="compiler-lab-")
    _record_launch(compiled, inputs, kernel, as_generated(kernel), edits, Path(folder.name) / "trial.pt")

    def run() -> Any:
        with folder:
            try:
                results = _in_another_process(Path(folder.name))
            except ChildProcessError as failure:
                results = [{"message": str(failure)}] * len(edits)
        right = (edit for edit, result in zip(edits, results, strict=True) if result.get("right"))
        _passed.setdefault(kernel, set()).update(right)
        return answer(results)

    pool = ThreadPoolExecutor(1)
    future = pool.submit(run)
    pool.shutdown(wait=False)
    return future


def keep_edit(compiled: CompiledGraph, kernel: Kernel, edit: Edit | None, kept: KeptEdits) -> str:
    """With no edit, go back to the generated kernel."""
    if edit is not None and edit not in _passed.get(kernel, ()) and edit != kept.of(kernel):
        raise ValueError("Run this edit first. Only one that gave the right result can be kept.")
    if edit is not None and edit.programs and (kernel.sizes or not isinstance(kernel.programs, int)):
        raise ValueError("This kernel serves many sizes, so it cannot be kept with a fixed number of programs.")
    kept.keep(compiled, kernel, edit)
    if edit is None:
        return "The generated kernel is back in place."
    return "Kept. It runs in place of the generated kernel for as long as the cell is unchanged."


def plan_of(compiled: CompiledGraph, kernel: Kernel) -> Plan:
    plans = (stage.artifact for stage in compiled.all_stages if isinstance(stage.artifact, Plan))
    return next(plan for plan in plans if kernel in plan.kernels)


def first_launch(compiled: CompiledGraph, kernel: Kernel) -> Launch:
    return next(x for x in plan_of(compiled, kernel).instructions if isinstance(x, Launch) and x.kernel is kernel)


def _record_launch(
    compiled: CompiledGraph, inputs: Sequence[Any], kernel: Kernel, generated: Kernel, edits: list[Edit], path: Path
) -> None:
    """Replay the graph up to the kernel's first launch, and save what it would be given."""
    executable = compiled.executable
    assert executable is not None
    copies = safe_inputs(inputs, executable.written)
    with replaying(executable.modes), executable.context():
        if kernel.phase == "backward" and (backward := compiled.backward):
            results = executable.run(*copies)
            tangents = [torch.randn_like(results[position]) for position in backward.tangents]
            executable, copies = backward.executable, [*results[backward.passed], *tangents]
        steps = executable.steps(*copies)
        launch, action = next((w, act) for w, act in steps if isinstance(w, Launch) and w.kernel is kernel)
        tensors, integers = _arguments(action, kernel)
        only_written = [buffer not in launch.group.reads for buffer in launch.buffers]
        portable = replace(generated, origins=[], sizes=(0,) * len(generated.sizes), programs=0, schedule=None)
        names = Names(())
        labels = [names.fresh(buffer.node.origin.variable or buffer.node.name) for buffer in launch.buffers]
        torch.save((portable, edits, dict(zip(labels, tensors, strict=True)), integers, only_written), path)


def _arguments(action: Any, kernel: Kernel) -> tuple[list[torch.Tensor], list[int]]:
    """`action` is a lambda that passes addresses. A copy of it is called with a stand-in for the kernel."""
    values: list[int] = []
    stand_in: Callable[..., None] = lambda *arguments: values.extend(arguments)  # noqa: E731
    type(action)(action.__code__, {**action.__globals__, kernel.name: stand_in}, closure=action.__closure__)()
    reachable = [*action.__globals__.values(), *(cell.cell_contents for cell in action.__closure__ or ())]
    by_address = {value.data_ptr(): value.detach() for value in reachable if isinstance(value, torch.Tensor)}
    count = len(kernel.pointers)
    return [by_address[address] for address in values[:count]], values[count:]


def _in_another_process(folder: Path) -> list[dict[str, Any]]:
    command = [sys.executable, "-m", "compiler_lab.notebook.workbench.trial", str(folder), str(torch.get_num_threads())]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    try:
        done = subprocess.run(command, env=environment, cwd=folder, capture_output=True, timeout=TIME_LIMIT)
    except subprocess.TimeoutExpired:
        raise ChildProcessError(f"It was stopped after {TIME_LIMIT:.0f} seconds. Is there an endless loop?") from None
    if (folder / "result.json").exists():
        return json.loads((folder / "result.json").read_text(encoding="utf-8"))
    last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    how = signal.strsignal(-done.returncode) if done.returncode < 0 else f"status {done.returncode}"
    raise ChildProcessError(f"It crashed its process ({how}). Your notebook is unharmed. {last_words}".strip())
