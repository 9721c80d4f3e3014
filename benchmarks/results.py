"""The results files: one for each device, with one comparison on each line.

A ratio counts only within one run, so a line holds both sides of it, ours and one rival's, and the run that they
came from. A new run replaces the lines with its own workload, measure and rival, and leaves the others.
"""

from __future__ import annotations

import argparse
import json
import platform
import re
import subprocess
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from importlib import import_module
from pathlib import Path
from typing import Literal

import torch

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "benchmarks" / "results"
EARLIER = "commit "  # The name of a rival that is an earlier commit starts with this.

Measure = Literal[
    "milliseconds",
    "device_milliseconds",
    "compile_seconds",
    "warm_compile_seconds",
    "reserved_megabytes",
    "microseconds",
    "seconds",
    "megabytes",
    "models",
    "tokens_per_second",
]


@dataclass(frozen=True)
class Run:
    device: str
    commit: str
    date: str
    hardware: str
    software: str


@dataclass(frozen=True)
class Figure:
    workload: str  # `group/*` is the geometric mean of a group whose members' own figures are not known.
    measure: Measure
    rival: str
    ours: float | str  # A string says why there is no number.
    theirs: float | str
    run: Run
    kernels: int | None = None  # How many we generated.

    @property
    def group(self) -> str:
        return self.workload.partition("/")[0]

    @property
    def key(self) -> tuple[str, str, str]:
        """Only the last comparison with an earlier commit is kept."""
        return self.workload, self.measure, EARLIER if self.rival.startswith(EARLIER) else self.rival

    @property
    def ratio(self) -> float | None:
        """Theirs over ours."""
        return None if isinstance(self.ours, str) or isinstance(self.theirs, str) else self.theirs / self.ours


def compared(workload: str, measure: Measure, values: dict[str, float], run: Run) -> list[Figure]:
    """The value called "ours" beside each of the others."""
    return [Figure(workload, measure, name, values["ours"], values[name], run) for name in values if name != "ours"]


def path_for(device: str) -> Path:
    return FOLDER / f"{device}.jsonl"


def read(path: Path) -> list[Figure]:
    figures = []
    for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1):
        try:
            fields = json.loads(line)
            figures.append(Figure(**fields | {"run": Run(**fields["run"])}))
        except (ValueError, TypeError, KeyError) as error:
            raise SystemExit(f"{path}:{number}: this line is not a figure: {error!r}") from None
    return figures


def merged(old: Iterable[Figure], new: Iterable[Figure]) -> list[Figure]:
    figures = {figure.key: figure for figure in (*old, *new)}

    def is_superseded(mean: Figure) -> bool:
        members = {f.workload for f in figures.values() if f.group == mean.group} - {mean.workload}
        return bool(members) and all((member, *mean.key[1:]) in figures for member in members)

    return [f for f in figures.values() if not (f.workload.endswith("/*") and is_superseded(f))]


def save(path: Path, new: Iterable[Figure]) -> None:
    """The file is replaced in one step, so a run that is cut short keeps all that it had measured."""

    def line(figure: Figure) -> str:
        fields = {name: value for name, value in asdict(figure).items() if value is not None}
        return json.dumps({k: float(f"{v:.5g}") if isinstance(v, float) else v for k, v in fields.items()}) + "\n"

    draft = path.with_suffix(".draft")
    draft.write_text("".join(map(line, merged(read(path) if path.exists() else [], new))), encoding="utf-8")
    draft.replace(path)


def git(*arguments: str) -> bytes:
    return subprocess.run(["git", "-C", ROOT, *arguments], capture_output=True, check=True).stdout


def hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    (name, *_) = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    cores = torch.get_num_threads()
    return f"{name}, {cores} core{'s' * (cores > 1)}, {torch.backends.cpu.get_cpu_capability()}"


def software(device: str) -> str:
    versions = f"Python {platform.python_version()}, torch {torch.__version__}"
    return f"{versions}, Triton {import_module('triton').__version__}" if device == "cuda" else versions


def parser_for(description: str | None, devices: tuple[str, ...] = ("cpu", "cuda")) -> argparse.ArgumentParser:
    """With the flags that every benchmark has."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=devices, default=devices[-1 if torch.cuda.is_available() else 0])
    parser.add_argument("--results", type=Path, help="the file to write to, in place of the manual's own")
    parser.add_argument("--commit", help="what to call this tree, where git cannot say")
    return parser


def parse_with_parts(parser: argparse.ArgumentParser, known: Collection[str]) -> argparse.Namespace:
    """For a benchmark whose `parts` are named on the command line. By default they are all."""
    parser.add_argument("parts", nargs="*", default=list(known), help=f"any of: {', '.join(known)}")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts).difference(known):
        parser.error(f"there is no part {min(unknown)!r}. They are: {', '.join(known)}")
    return arguments


def departures(parser: argparse.ArgumentParser, arguments: argparse.Namespace, *flags: str) -> str:
    """An ending for a workload's name, so that a run with other settings replaces no figure of the usual ones."""
    values = {flag: getattr(arguments, flag) for flag in flags}
    return "".join(f" {flag}={value}" for flag, value in values.items() if value != parser.get_default(flag))


def start_run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> Run:
    """Also settles `arguments.results`. What would stop the figures being saved stops the run now."""
    device, commit = arguments.device, arguments.commit
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA device here. Pass --device cpu.")
    if not commit:
        try:
            changed = git("status", "--porcelain", "compiler_lab")
            commit = git("rev-parse", "--short", "HEAD").decode().strip() + (" with changes" if changed else "")
        except (OSError, subprocess.CalledProcessError):
            parser.error("git cannot tell which commit this is. Name it with --commit.")
    arguments.results = arguments.results or path_for(device)
    try:
        save(arguments.results, [])
    except OSError as error:
        parser.error(f"cannot write {arguments.results}: {error.strerror}")
    return Run(device, commit, datetime.now(UTC).date().isoformat(), hardware(device), software(device))
