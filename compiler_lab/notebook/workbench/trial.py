"""The other process: builds a kernel and its edited form, runs both on the same tensors, compares and times them."""

from __future__ import annotations

import copy
import json
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from compiler_lab.codegen.kernel import Kernel
from compiler_lab.ir.listing import Line
from compiler_lab.report.agreement import difference
from compiler_lab.runtime import cpp_build
from compiler_lab.runtime.clock import sample
from compiler_lab.runtime.executor import build_triton


@dataclass(frozen=True)
class Edit:
    source: str
    warps: int = 0  # With `programs`: for Triton, and 0 for what the generated kernel has.
    programs: int = 0


def edited(kernel: Kernel, edit: Edit) -> Kernel:
    """Lines that the edit left alone keep their links to the stages."""
    known = {line.text: line for line in kernel.text}
    text = tuple(known.get(line, Line(line)) for line in edit.source.split("\n"))
    return replace(kernel, text=text, helpers=(), body=edit.source, warps=edit.warps or kernel.warps, assembly={})


def build(kernel: Kernel, device: torch.device, programs: int) -> Callable[..., None]:
    if kernel.language == "cpp":
        return cpp_build.build([kernel])[0]
    [launch] = build_triton([kernel], [device])
    return (lambda *arguments: launch(*arguments[:-1], programs)) if programs else launch


def trial(
    kernel: Kernel, edit: Edit, tensors: list[torch.Tensor], integers: list[int], only_written: list[bool]
) -> dict[str, Any]:
    device = tensors[0].device
    for tensor, is_output in zip(tensors, only_written, strict=True):
        if is_output:  # Its memory may still hold the right answer, from an earlier run.
            tensor.fill_(float("nan") if tensor.is_floating_point() else 85)

    def run(launch: Callable[..., None]) -> tuple[list[torch.Tensor], float]:
        own = copy.deepcopy(tensors)
        arguments = [*(tensor.data_ptr() for tensor in own), *integers]
        launch(*arguments)
        return [tensor.clone() for tensor in own], sample(lambda: launch(*arguments), device)[0]

    expected, before = run(build(kernel, device, 0))
    try:
        got, after = run(build(edited(kernel, edit), device, edit.programs))
    except Exception as error:
        line, message = _locate(error, edit.source)
        return {"line": line, "message": f"Line {line}: {message}" if line else message}
    mismatch = difference(got, expected, "argument")
    message = f"The result is wrong: {mismatch}" if mismatch else "The result matches the generated kernel's."
    return {"right": mismatch is None, "message": message, "median_us": after, "original_us": before}


def _locate(error: Exception, source: str) -> tuple[int, str]:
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
