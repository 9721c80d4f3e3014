"""The other process: builds a kernel and its edited forms, runs all on the same tensors, compares and times them."""

from __future__ import annotations

import copy
import json
import re
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from compiler_lab.checking.results import Results, first_difference
from compiler_lab.checking.rounding import shaken_beneath
from compiler_lab.codegen.kernel import Kernel
from compiler_lab.ir.boundary import memory_of
from compiler_lab.ir.listing import Line
from compiler_lab.runtime import cpp_build
from compiler_lab.runtime.clock import sample
from compiler_lab.runtime.executor import build_triton
from compiler_lab.tile.schedule import Schedule
from compiler_lab.timing import threads_are_late

_MOST_ROUNDS, _TIMING_SECONDS = 7, 3.0


@dataclass(frozen=True)
class Edit:
    source: str
    warps: int = 0  # With `programs`: for Triton, and 0 for what the generated kernel has.
    programs: int = 0
    schedule: Schedule | None = None  # If the source was generated from one, and not written by hand.

    def __post_init__(self) -> None:
        if not all(type(number) is int and number >= 0 for number in (self.warps, self.programs)):
            raise ValueError("The numbers of warps and of programs must be whole and positive.")
        if self.warps & (self.warps - 1):
            raise ValueError("The number of warps must be a power of two.")


def edited(kernel: Kernel, edit: Edit) -> Kernel:
    """Lines that the edit left alone keep their links to the stages."""
    known = {line.text: line for line in kernel.text}
    text = tuple(known.get(line, Line(line)) for line in edit.source.split("\n"))
    warps = edit.warps or kernel.warps
    return replace(
        kernel, text=text, helpers=(), body=edit.source, warps=warps, assembly={}, structure="", schedule=None
    )


def build(kernel: Kernel, device: torch.device, programs: int) -> Callable[..., None]:
    if kernel.language == "cpp":
        return cpp_build.build([kernel])[0]
    [launch] = build_triton([kernel], [device])
    return (lambda *arguments: launch(*arguments[:-1], programs)) if programs else launch


def trial(
    kernel: Kernel, edits: list[Edit], tensors: dict[str, torch.Tensor], integers: list[int], only_written: list[bool]
) -> list[dict[str, Any]]:
    device = next(iter(tensors.values())).device
    for tensor, is_output in zip(tensors.values(), only_written, strict=True):
        if is_output:  # Its memory may still hold the right answer, from an earlier run.
            tensor.fill_(float("nan") if tensor.is_floating_point() else 85)

    def run(launch: Callable[..., None], generator: torch.Generator | None = None) -> Results:
        own = copy.deepcopy(tensors)
        for tensor in own.values() if generator else ():
            memory_of(tensor).copy_(memory_of(shaken_beneath(tensor, generator)))  # type: ignore[arg-type]
        launch(*(tensor.data_ptr() for tensor in own.values()), *integers)
        return {f"`{name}`": tensor for name, tensor in own.items()}

    generated = build(kernel, device, 0)
    expected, results, launches = run(generated), list[dict[str, Any]](), {}
    for at, edit in enumerate(edits):
        try:
            got = run(launch := build(edited(kernel, edit), device, edit.programs))
        except Exception as error:
            line, message = _locate(error, kernel, edit.source)
            results.append({"line": line, "message": f"Line {line}: {message}" if line else message})
            continue
        mismatch, launches[at] = first_difference(got, expected, partial(run, generated)), launch
        message = f"The result is wrong: {mismatch}" if mismatch else "The result matches the generated kernel's."
        results.append({"right": mismatch is None, "message": message})
    if launches:
        arguments = [*(tensor.data_ptr() for tensor in tensors.values()), *integers]
        original, *times = in_turns([partial(x, *arguments) for x in (generated, *launches.values())], device)
        is_busy = device.type == "cpu" and threads_are_late()
        for at, microseconds in zip(launches, times, strict=True):
            results[at] |= {"median_us": microseconds, "original_us": original, "busy": is_busy}
    return results


def in_turns(actions: list[Callable[[], Any]], device: torch.device, cold: bool = True) -> list[float]:
    """The microseconds of each. They take turns, so that all meet the machine in much the same state."""
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + _TIMING_SECONDS
    while not rounds or (len(rounds) < _MOST_ROUNDS and time.perf_counter() < deadline):
        rounds.append([sample(action, device, cold)[0] for action in actions])
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def _locate(error: Exception, kernel: Kernel, source: str) -> tuple[int, str]:
    """The line and the cause, from what the compiler, the loader or Triton says."""
    missing = re.search(r"undefined symbol: (?:_Z(\d+))?(\w+)", str(error))
    name = missing[2][: int(missing[1]) if missing[1] else None] if missing else ""
    if name == kernel.name or (isinstance(error, AttributeError | KeyError) and kernel.name in str(error)):
        head = f'extern "C" int {kernel.name}(' if kernel.language == "cpp" else f"def {kernel.name}("
        return 0, f"The kernel must keep its name, since the graph calls it by that. Begin it with `{head}`."
    if name:
        line = source.count("\n", 0, max(source.find(f"{name}("), 0)) + 1
        return line, f"`{name}` is declared but has no body."
    if type(error) is RuntimeError and str(error) == " or ".join(kernel.problems) and kernel.language == "cpp":
        return 0, "The kernel returned a value other than 0, which says that one of its checks failed."
    if isinstance(error, SyntaxError):
        return error.lineno or 0, error.msg
    if found := re.search(r"<stdin>:(\d+):\d+: (?:fatal )?error: (.*)", str(error)):
        return int(found[1]), found[2]
    function, node = getattr(error, "src", None), getattr(error, "node", None)  # Triton counts from the `def`.
    if isinstance(function, str) and hasattr(node, "lineno"):
        start = source.count("\n", 0, max(source.find(function.partition("\n")[0]), 0))
        return start + node.lineno, str(getattr(error, "error_message", None) or error.__cause__ or error)  # type: ignore[union-attr]
    return 0, str(error)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    torch.set_num_threads(int(sys.argv[2]))
    # The parent process has just written this file, in a folder that only this user can read.
    result = trial(*torch.load(folder / "trial.pt", weights_only=False))
    (folder / "result.json").write_text(json.dumps(result), encoding="utf-8")
