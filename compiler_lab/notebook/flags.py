"""The flags that `%%compile` and `compiler-lab explain` share."""

from __future__ import annotations

import argparse
from dataclasses import dataclass
from typing import TYPE_CHECKING

from compiler_lab.options import MODES, require_known

if TYPE_CHECKING:
    from compiler_lab.explaining.engines import Engine
    from compiler_lab.stock.engine import TorchEngine

DEFAULT_TARGET = "sm_90"


@dataclass(frozen=True)
class Settings:
    engine: Engine
    second: TorchEngine | None  # The engine that runs on copies, under "both".
    show: tuple[str, ...]
    timing: bool


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--engine", default="lab", help="the compiler to explore: lab, torch (torch.compile) or both")
    add("--mode", metavar="M", help=f"one of {', '.join(MODES)}")
    add("--dynamic", action="store_const", const=True, help="make sizes symbolic from the first call")
    add("--fullgraph", action="store_true", help="raise at the first graph break")
    add("--backend", metavar="B", help="a name from the engine's list_backends()")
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

    from compiler_lab.explaining.engines import choose

    # Compiling Triton for an absent GPU would count against us in a comparison of compile times.
    shows_triton = flags.engine == "lab" and not torch.cuda.is_available()
    target = flags.target or (DEFAULT_TARGET if shows_triton else None)
    arguments = {"mode": flags.mode, "dynamic": flags.dynamic, "fullgraph": flags.fullgraph}
    arguments |= {"backend": flags.backend} if flags.backend else {}
    arguments |= {"options": {"off": _split(flags.off)}} if flags.off else {}
    engines = choose(flags.engine, None if target == "none" else target, **arguments)
    for pane in _split(flags.show):
        require_known("pane", pane, _pane_names())
    return Settings(*engines, _split(flags.show), not flags.no_timing)


def _split(values: list[str]) -> tuple[str, ...]:
    return tuple(name for value in values for name in value.split(",") if name)


def _pane_names() -> list[str]:
    from compiler_lab.pipeline.passes import FOR_EACH_GRAPH, PASSES
    from compiler_lab.report.previews import for_the_gpu

    stages = [row.name for row in PASSES] + [f"backward_{row.name}" for row in PASSES if row.name in FOR_EACH_GRAPH]
    stages = [*dict.fromkeys([*stages, "backward_prims", *map(for_the_gpu, stages)])]
    tools = ["breaks", "recompiles", "timing", "schedule", "why", "passes", "details", "compare"]
    tools += ["advice", "timeline", "limits", "memory"]
    return ["source", "bytecode", "guards", "fx", *stages, "kernels", *tools]
