"""The compiler's small costs on the CPU, and how its large ones grow.

    python -m benchmarks.overheads [import call edit explain scaling]

Each measure runs in new processes with an empty cache, after one small compile has paid for the imports.
"""

from __future__ import annotations

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

CELL = "y = torch.softmax(x * {scale} + 1, -1)\nz = (y * y).sum(-1)"


def seconds(action: Callable[[], Any]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def warmed_up() -> Any:
    import compiler_lab as lab

    lab.explain(lambda x: x.cos())(torch.ones(4)).to_json()
    return lab


def import_time() -> list[float]:
    return [seconds(lambda: __import__("compiler_lab")), seconds(lambda: __import__("compiler_lab").compile)]


def call_time() -> list[float]:
    x, y = torch.ones(8), torch.ones(8)
    contenders = [compile_(lambda x, y: torch.sin(x) + y) for compile_ in (warmed_up().compile, torch.compile)]
    rounds = [[timeit.timeit(lambda: fn(x, y), number=2000) / 2000 for fn in contenders] for _ in range(15)]  # noqa: B023
    return list(map(statistics.median, zip(*rounds[1:], strict=True)))


def edit_time() -> list[float]:
    """Ours runs until the report has gone to the front end, without its timing."""
    from IPython.core.interactiveshell import InteractiveShell
    from IPython.utils.capture import capture_output

    shell, x = InteractiveShell.instance(), torch.ones(64, 64)
    shell.user_ns.update(torch=torch, x=x)
    shell.run_line_magic("load_ext", "compiler_lab")
    rounds = []
    for scale in range(2, 8):
        cell = CELL.format(scale=scale)
        theirs = f"@torch.compile\ndef f(x):\n    {cell.replace(chr(10), chr(10) + '    ')}\n    return y, z\nf(x);"
        with capture_output():
            texts = (f"%%compile --no-timing\n{cell}", theirs)
            rounds.append([seconds(lambda: shell.run_cell(text).raise_error()) for text in texts])  # noqa: B023
    return list(map(statistics.median, zip(*rounds[1:], strict=True)))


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


def first_call(how: str, program: str, count: str, gradients: str = "") -> list[float]:
    """Its seconds, and how far it raised the peak of memory, in megabytes."""
    lab, (fn, x) = warmed_up(), {"layers": layers, "chain": chain}[program](int(count))
    before, fast = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, getattr(lab, how)(fn)
    with torch.set_grad_enabled(bool(gradients)):
        results: list[Any] = []
        took = seconds(lambda: results.append(fast(x)))
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    report = results[0] if how == "explain" else lab.report_of(fast)
    if report.errors or report.breaks or not report.kernels:
        raise RuntimeError(f"it was not compiled whole: {report.errors or report.breaks}")
    return [took, grown / 1000]


def measured(function: Callable[..., Any], *arguments: str) -> list[float]:
    with tempfile.TemporaryDirectory() as caches:
        environment = os.environ | {"COMPILER_LAB_CACHE_DIR": caches, "TORCHINDUCTOR_CACHE_DIR": caches}
        command = [sys.executable, "-m", "benchmarks.overheads", "--measure", function.__name__, *arguments]
        output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True, text=True).stdout
    return list(map(float, output.splitlines()[-1].split()))


def main(wanted: list[str]) -> None:
    if "import" in wanted:
        print("import compiler_lab: {:.3f} s, and {:.3f} s more for lab.compile".format(*measured(import_time)))
    if "call" in wanted:
        print("a call of sin(x) + y: ours {:.1f} µs, theirs {:.1f} µs".format(*(s * 1e6 for s in measured(call_time))))
    if "edit" in wanted:
        print("an edited cell: ours {:.2f} s, their recompile {:.2f} s".format(*measured(edit_time)))
    for program, count in (("layers", "1"), ("layers", "100")) if "explain" in wanted else ():
        turns = [[measured(first_call, how, program, count)[0] for how in ("explain", "compile")] for _ in range(5)]
        explained, compiled = map(statistics.median, zip(*turns, strict=True))
        print(f"explain over compile, {count} {program}: {explained:.2f} s / {compiled:.2f} s")
    for program, count, *more in (("chain", 1000), ("layers", 30), ("layers", 30, "training")) * ("scaling" in wanted):
        small, large = (measured(first_call, "compile", program, str(n), *more) for n in (count, 10 * count))
        print(
            f"{' '.join([program, *more])}, {count} to {10 * count}: {small[0]:.2f} s to {large[0]:.2f} s "
            f"({large[0] / small[0]:.1f} times), {small[1]:.0f} MB to {large[1]:.0f} MB"
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(*globals()[sys.argv[2]](*sys.argv[3:]))
    else:
        main(sys.argv[1:] or ["import", "call", "edit", "explain", "scaling"])
