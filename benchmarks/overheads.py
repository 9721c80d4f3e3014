"""The compiler's small costs on the CPU, and how its large ones grow.

    python -m benchmarks.overheads [import call edit explain scaling]

Each measure runs in new processes with an empty cache, after one small compile has paid for the imports. The goals
are 0.2 s for the import, half of `torch.compile`'s time for a call and a third for an edit, 1.3 times `compile` for
`explain`, and at most 12 times as long for a program that is 10 times as large.
"""

from __future__ import annotations

import itertools
import resource
import tempfile
import textwrap
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from benchmarks import results, tables
from benchmarks.checks import require_kernels
from benchmarks.results import Figure, Measure
from benchmarks.timing import race, seconds
from benchmarks.trial import use_caches
from benchmarks.worker import in_a_new_process

Row = tuple[str, Measure, str, float, float]  # A name, a measure, the rival, our value and the rival's.

LIMIT_SECONDS, IMPORT_GOAL = 300, 0.2
CELL = "y = torch.softmax(x * {scale} + 1, -1)\nz = (y * y).sum(-1)"


def warmed_up() -> Any:
    import compiler_lab as lab

    lab.explain(lambda x: x.cos())(torch.ones(4)).to_json()
    return lab


def import_time() -> list[Row]:
    return [("import", "seconds", "the goal", seconds(lambda: __import__("compiler_lab").compile), IMPORT_GOAL)]


def call_time() -> list[Row]:
    x, y, lab = torch.ones(8), torch.ones(8), warmed_up()
    fast = {"ours": lab.compile(lambda x, y: torch.sin(x) + y), "theirs": torch.compile(lambda x, y: torch.sin(x) + y)}
    found = race({name: partial(seconds, partial(fn, x, y), 2000) for name, fn in fast.items()}, rounds=15)
    require_kernels(lab.report_of(fast["ours"]))
    return [("call of sin(x) + y", "microseconds", "torch default", found["ours"] * 1e6, found["theirs"] * 1e6)]


def edit_time() -> list[Row]:
    """Ours runs until the report has gone to the front end, without its timing."""
    from IPython.core.interactiveshell import InteractiveShell
    from IPython.utils.capture import capture_output

    shell, x = InteractiveShell.instance(), torch.ones(64, 64)
    shell.user_ns.update(torch=torch, x=x)
    shell.run_line_magic("load_ext", "compiler_lab")

    def edits(template: str) -> Callable[[], float]:
        scales = itertools.count(2)
        return lambda: seconds(lambda: shell.run_cell(template.format(scale=next(scales))).raise_error())

    theirs = f"@torch.compile\ndef f(x):\n{textwrap.indent(CELL, '    ')}\n    return y, z\nf(x);"
    with capture_output():
        found = race({"ours": edits(f"%%compile --no-timing\n{CELL}"), "theirs": edits(theirs)}, rounds=7)
    return [("an edited cell", "seconds", "torch default", found["ours"], found["theirs"])]


def layers(count: int) -> tuple[nn.Module, torch.Tensor]:
    def block() -> list[nn.Module]:
        return [nn.LayerNorm(16), nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16), nn.Softmax(-1)]

    return nn.Sequential(*(module for _ in range(count) for module in block())), torch.randn(8, 16)


def chain(count: int) -> tuple[Callable[..., Any], torch.Tensor]:
    def fn(x: torch.Tensor) -> torch.Tensor:
        for step in range(count // 2):
            x = x.sin() + step % 97
        return x

    return fn, torch.randn(64)


def first_call(how: str, program: Callable[[int], Any], count: int, training: bool = False) -> tuple[float, float]:
    """Its seconds, and how far it raised the peak of memory, in megabytes."""
    lab, (fn, x) = warmed_up(), program(count)
    before, fast = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, getattr(lab, how)(fn)
    with torch.set_grad_enabled(training):
        returned: list[Any] = []
        took = seconds(lambda: returned.append(fast(x)))
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    require_kernels(report := returned[0] if how == "explain" else lab.report_of(fast))
    if report.breaks:
        raise RuntimeError(f"it was not compiled whole: {report.breaks}")
    return took, grown / 1000


def with_caches(folder: Path, function: Callable[..., Any], *arguments: Any) -> Any:
    use_caches(folder)
    return function(*arguments)


def measured(function: Callable[..., Any], *arguments: Any) -> Any:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        return in_a_new_process(partial(with_caches, Path(folder), function, *arguments), LIMIT_SECONDS)


def explain_time() -> list[Row]:
    def turn(how: str) -> float:
        return measured(first_call, how, layers, 100)[0]

    found = race({how: partial(turn, how) for how in ("explain", "compile")}, rounds=5)
    return [("explain on 100 layers", "seconds", "our `compile`", found["explain"], found["compile"])]


def scaling() -> Iterator[Row]:
    for name, program, count, training in (
        ("compiling 10,000 operations", chain, 10_000, False),
        ("compiling 300 layers", layers, 300, False),
        ("compiling 300 layers for training", layers, 300, True),
    ):
        large, small = (measured(first_call, "compile", program, n, training) for n in (count, count // 10))
        yield name, "seconds", "a tenth as many", large[0], small[0]
        yield name, "megabytes", "a tenth as many", large[1], small[1]


MEASURES: dict[str, Callable[[], Any]] = {
    "import": partial(measured, import_time),
    "call": partial(measured, call_time),
    "edit": partial(measured, edit_time),
    "explain": explain_time,
    "scaling": scaling,
}


def main() -> None:
    parser = results.parser_for(__doc__, devices=("cpu",))
    run = results.start_run(parser, arguments := results.parse_with_parts(parser, MEASURES))
    for wanted in arguments.parts:
        for name, measure, rival, ours, theirs in MEASURES[wanted]():
            tables.publish([Figure(f"overheads/{name}", measure, rival, ours, theirs, run)], arguments.results)


if __name__ == "__main__":
    main()
