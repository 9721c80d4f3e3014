"""One program through each way in: `compile`, the back end for `torch.compile`, the magic and the command.

    python -m benchmarks.ways_in [compile backend magic command]

The program is a loop that calls a small model, on few rows and on many. Each way has a new process with empty caches,
and must build kernels, warn of nothing and give eager's result. The magic and the command also follow the run for
their report, and their first step includes Triton kernels for an absent GPU.
"""

from __future__ import annotations

import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from itertools import pairwise
from pathlib import Path

import torch

from benchmarks import results, tables
from benchmarks.overheads import measured
from benchmarks.results import Figure
from benchmarks.timing import synchronise

ROWS = {"small": 8, "large": 16384}
STEPS = 200
PROGRAM = """
import torch
from torch import nn
from benchmarks import ways_in
torch.manual_seed(0)
layers = nn.LayerNorm(128), nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 128), nn.Softmax(-1)
model = nn.Sequential(*layers).to({device!r}).requires_grad_(False)
x = torch.randn({rows}, 128, device={device!r})
{wrapping}
for step in range({steps}):
    ways_in.mark()
    y = model(x)
ways_in.kept.append(y)
"""

marks: list[float] = []
kept: list[torch.Tensor] = []


def mark() -> None:
    synchronise()
    marks.append(time.perf_counter())


def as_a_script(program: str) -> None:
    exec(program, {})


def as_a_cell(program: str) -> None:
    from IPython.core.interactiveshell import InteractiveShell

    shell = InteractiveShell.instance()
    shell.run_line_magic("load_ext", "compiler_lab")
    shell.run_cell(f"%%compile --no-timing{program}").raise_error()


def by_the_command(program: str) -> None:
    from compiler_lab.cli import main

    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder) / "program.py").write_text(program)
        if main(["explain", str(script), "--no-timing", "--max-breaks", "0"]):
            raise RuntimeError("the command failed")


WAYS: dict[str, tuple[Callable[[str], None], str]] = {
    "compile": (as_a_script, "import compiler_lab\nmodel = compiler_lab.compile(model)"),
    "backend": (as_a_script, "model = torch.compile(model, backend='compiler_lab')"),
    "magic": (as_a_cell, ""),
    "command": (by_the_command, ""),
}


def beside_eager(way: str, rows: int, device: str) -> list[tuple[float, float]]:
    """The first step's seconds and a later one's, for this way and for eager."""
    from benchmarks import ways_in  # As the program sees it, which `__main__` is not.
    from compiler_lab.runtime import cache

    warnings.filterwarnings("error", "Compiler Lab")
    found = []
    for run, wrapping in (WAYS[way], (as_a_script, "")):
        ways_in.marks.clear()
        with redirect_stdout(StringIO()):
            run(PROGRAM.format(device=device, rows=rows, steps=STEPS, wrapping=wrapping))
        first, *later = (end - start for start, end in pairwise(ways_in.marks))
        found.append((first, statistics.median(later)))
    torch.testing.assert_close(*ways_in.kept)
    if not any(cache.directory("triton" if device == "cuda" else "cpp").iterdir()):
        raise RuntimeError("no kernel was built")
    return found


def main() -> None:
    parser = results.parser_for(__doc__)
    run = results.start_run(parser, arguments := results.parse_with_parts(parser, WAYS))
    for way in arguments.parts:
        for size, rows in ROWS.items():
            ours, eager = measured(beside_eager, way, rows, arguments.device)
            figure = partial(Figure, f"ways/{way}, {size}", rival="eager", run=run)
            first = figure(measure="seconds", ours=ours[0], theirs=eager[0])
            later = figure(measure="microseconds", ours=ours[1] * 1e6, theirs=eager[1] * 1e6)
            tables.publish([first, later], arguments.results)


if __name__ == "__main__":
    main()
