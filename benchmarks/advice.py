"""Whether the advice finds a planted cause, and leaves a healthy program alone: `python -m benchmarks.advice`.

Each program of `planted.py` runs as a cell. It counts as found if the first advice has the marked line and cause.
"""

from __future__ import annotations

import argparse
import tempfile
import time
from dataclasses import dataclass
from typing import Any

import torch
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from traitlets.config import Config

from benchmarks import planted

SUITES = {"first": planted.FIRST, "healthy": planted.HEALTHY, "later": planted.LATER}


@dataclass
class Outcome:
    expected: tuple[str, int] | None  # The cause and its line.
    report: Any
    added: float  # Seconds that the cell took after its last statement.

    @property
    def found(self) -> tuple[str, int] | None:
        return next(((advice.cause, advice.line) for advice in self.report.advice), None)

    @property
    def is_right(self) -> bool:
        return self.found == self.expected and not self.report.errors


def outcome_of(shell: InteractiveShell, program: str, engine: str = "lab") -> Outcome:
    flags = "--target none" if engine == "lab" else f"--engine {engine}"
    cell = f"%%compile -o report {flags}{program}ended = time.perf_counter()"
    marked = ((line.partition("# <- ")[2], number) for number, line in enumerate(cell.split("\n"), start=1))
    torch.manual_seed(0)
    with capture_output():
        shell.run_cell(f"%load_ext compiler_lab{planted.SET_UP}").raise_error()
        shell.run_cell(cell, store_history=True).raise_error()
    added = time.perf_counter() - shell.user_ns["ended"]
    return Outcome(next((pair for pair in marked if pair[0]), None), shell.user_ns["report"], added)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="of suites or programs; by default, all")
    parser.add_argument("--engine", default="lab")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--verbose", action="store_true", help="print every program's advice")
    flags = parser.parse_args()
    torch.set_num_threads(flags.threads)
    with tempfile.TemporaryDirectory() as folder:
        shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}), ipython_dir=folder)
        for suite, programs in SUITES.items():
            chosen = [name for name in programs if not flags.names or {suite, name} & {*flags.names}]
            right = sum(_show(name, outcome_of(shell, programs[name], flags.engine), flags.verbose) for name in chosen)
            print(f"{suite}: {right} of {len(chosen)}\n" * bool(chosen), end="", flush=True)


def _show(name: str, outcome: Outcome, verbose: bool) -> bool:
    advice, profile = outcome.report.advice, outcome.report.profile
    saves = f"saves {advice[0].saves * 1e3:.2f} ms{' (measured)' * advice[0].measured}" if advice else ""
    times = f"step {profile.seconds * 1e3:7.2f} ms, cell +{outcome.added:.2f} s" if profile else ""
    print(f"  {'right' if outcome.is_right else 'WRONG'} {name:34} {times}  {outcome.found or ''} {saves}", flush=True)
    if verbose or not outcome.is_right:
        print(f"    expected {outcome.expected}", *outcome.report.errors, sep="\n    ")
        print(*(f"    line {each.line}, {each.saves * 1e3:.2f} ms: {each.text}" for each in advice), sep="\n")
        for line in profile.lines[:4] if profile else ():
            print(f"    {line.kind} at line {line.line}: {line.seconds * 1e3:.2f} ms")
        for trial in (trial for trial in (profile.trials if profile else ()) if trial.state):
            print(f"    {trial.change}: {trial.before * 1e3:.2f} to {trial.after * 1e3:.2f} ms {trial.problem}")
    return outcome.is_right


if __name__ == "__main__":
    main()
