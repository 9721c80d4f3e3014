"""What a GPU that is not here would run: the table of passes once more, from the ATen graph, for that GPU.

    x: f32[8] on the CPU    ->    x: f32[8] on a GPU    ->    its own prims, groups, schedules and Triton

It starts after tracing and differentiation, which need the real device. Nothing that it makes is run, and it
adds no guard.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from compiler_lab.autograd.partition import Partition
from compiler_lab.autograd.pieces import specialise
from compiler_lab.ir.devices import CPU, GPU, devices_of, moved
from compiler_lab.ir.graph import Graph
from compiler_lab.ir.target import Target
from compiler_lab.pipeline.backward import likeliest_piece, take_saved_layouts
from compiler_lab.pipeline.compiled import Preview, Stage
from compiler_lab.pipeline.passes import FOR_EACH_GRAPH, PASSES, Job, run_passes
from compiler_lab.runtime import tuning
from compiler_lab.runtime.training import choose_stages

_NAMES = [row.name for row in PASSES]
SHARED = tuple(_NAMES[: _NAMES.index("prims")])  # The passes that run only once, for the device that is here.


def preview(stages: Sequence[Stage], real: Job, architecture: str) -> Preview | None:
    """`stages` are the graph's own. None if that GPU is what the graph runs on anyway."""
    aten = cast(Graph, [stage for stage in stages if stage.name in SHARED][-1].artifact)
    gpus = {device for device in devices_of(*aten.nodes) if device.type == "cuda"}
    if any(Target.of(device).architecture == architecture for device in gpus):
        return None
    options = replace(real.options, off=real.options.off | {tuning.RULE})  # Schedules are tuned by timing them.
    job = Job(options, joint=real.joint, absent=Target.gpu(architecture))
    made = Preview(architecture, decisions=job.decisions)
    whole = {*_NAMES} - {*SHARED} - FOR_EACH_GRAPH
    result = run_passes(whole, _with_its_own_sizes(aten if gpus else moved(aten, CPU, GPU)), job, made.stages)
    plan = run_passes(FOR_EACH_GRAPH, result.forward if isinstance(result, Partition) else result, job, made.stages)
    made.kernels += plan.kernels
    if isinstance(result, Partition) and (piece := likeliest_piece(result)):
        take_saved_layouts(result, plan)
        job.stages = choose_stages(result)
        made.kernels += run_passes(FOR_EACH_GRAPH, specialise(result, piece), job, made.stages).kernels
    for kernel in made.kernels:
        kernel.runs = False
    return made


def _with_its_own_sizes(graph: Graph) -> Graph:
    """What later passes assume of them must not become the real graph's guards."""
    env = copy.copy(graph.env)
    vars(env).update({name: copy.copy(value) for name, value in vars(env).items()})
    return replace(graph, env=env)
