"""The flags that `%%compile` and `compiler-lab explain` share."""

from __future__ import annotations

import argparse
from dataclasses import dataclass

from compiler_lab.options import MODES, Options, require_known

DEFAULT_TARGET = "sm_90"


@dataclass(frozen=True)
class Settings:
    options: Options
    show: tuple[str, ...]
    timing: bool


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--engine", default="lab", help="the compiler to explore; only 'lab' is available")
    add("--mode", metavar="M", help=f"one of {', '.join(MODES)}")
    add("--dynamic", action="store_const", const=True, help="make sizes symbolic from the first call")
    add("--fullgraph", action="store_true", help="raise at the first graph break")
    add("--backend", metavar="B", default="lab", help="a name from compiler_lab.list_backends()")
    add(
        "--target",
        metavar="T",
        help=f"add Triton kernels for this GPU; without a GPU it is {DEFAULT_TARGET}, or 'none'",
    )
    add("--off", metavar="RULE", action="append", default=[], help="switch a rule off, such as 'fusion'")
    add("--show", metavar="PANES", action="append", default=[], help="open these panes, such as 'source,fx,kernels'")
    add("--no-timing", action="store_true", help="do not replay the graphs to time them")


def settings_from(flags: argparse.Namespace) -> Settings:
    """An unknown name raises a `ValueError` that lists the valid ones."""
    import torch

    from compiler_lab.report.live import check_engine

    check_engine(flags.engine)
    target = flags.target or (None if torch.cuda.is_available() else DEFAULT_TARGET)
    options = Options.parse(
        flags.mode,
        flags.dynamic,
        flags.fullgraph,
        flags.backend,
        {"off": _split(flags.off)},
        None if target == "none" else target,
    )
    for pane in _split(flags.show):
        require_known("pane", pane, _pane_names())
    return Settings(options, _split(flags.show), not flags.no_timing)


def _split(values: list[str]) -> tuple[str, ...]:
    return tuple(name for value in values for name in value.split(",") if name)


def _pane_names() -> list[str]:
    from compiler_lab.pipeline import PASSES

    backward = ("backward_fuse", "backward_plan")
    tools = ("breaks", "recompiles", "timing", "why", "passes", "details")
    return ["source", "bytecode", "guards", "fx", *(row.name for row in PASSES), *backward, "kernels", *tools]
