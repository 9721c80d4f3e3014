"""The table of passes that takes a captured FX graph to running kernels, and the loop that drives it."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from compiler_lab.autograd.trace import trace
from compiler_lab.compiled import CompiledGraph, Stage
from compiler_lab.fuse import schedule, simplify
from compiler_lab.fuse.decisions import Decision
from compiler_lab.ir.boundary import WRITE_BACK
from compiler_lab.ir.evaluate import evaluate
from compiler_lab.ir.graph import Graph, Unsupported
from compiler_lab.ir.target import Target
from compiler_lab.ir.verify import verify_graph
from compiler_lab.options import Options
from compiler_lab.prims.calls import Extern
from compiler_lab.prims.lower import lower
from compiler_lab.runtime import plan, triton_build
from compiler_lab.runtime.aliasing import unless_overlapping
from compiler_lab.runtime.executor import Executable


@dataclass
class Job:
    """What the passes of one graph share."""

    options: Options
    decisions: list[Decision] = field(default_factory=list)

    def target_of(self, device: torch.device) -> Target:
        return Target.of(device)

    @property
    def shown_target(self) -> Target | None:
        return Target.gpu(self.options.target) if self.options.target else None


@dataclass(frozen=True)
class Pass:
    name: str
    title: str
    run: Callable[[Any, Job], Any]
    verify: Callable[[Any], None] | None
    summary: str


PASSES = (
    Pass(
        "aten",
        "ATen graph",
        lambda module, job: trace(module),
        verify_graph,
        "The operators that would reach PyTorch's kernels. Writes have become new values, so the order is free.",
    ),
    Pass(
        "prims",
        "Prims",
        lambda graph, job: lower(graph),
        verify_graph,
        "Each operator in a small closed set of primitives, with broadcasts and casts explicit. "
        "Matrix products, convolutions and attention stay whole, as library calls.",
    ),
    Pass(
        "simplify",
        "Rewritten prims",
        lambda graph, job: simplify.simplify(graph, job.target_of, job.options.off, job.decisions),
        verify_graph,
        "The prims after the rewrite rules for this machine. Long reductions are split, so that all of it has work.",
    ),
    Pass(
        "fuse",
        "Fusion groups",
        lambda graph, job: schedule.fuse(graph, job.target_of, job.options.off, job.decisions),
        schedule.verify_schedule,
        "Prims that can share a loop form a group, which becomes one kernel. Only what is marked as stored touches memory.",
    ),
    Pass(
        "plan",
        "Calling code",
        lambda steps, job: plan.make_plan(steps, job.target_of, job.shown_target, job.options.off),
        None,
        "The function that runs on every call: it allocates buffers, launches the kernels and calls the libraries.",
    ),
)

RULES = (*schedule.RULES, *(rule.name for rule in simplify.RULES if rule.optional), *plan.RULES)


def compile_through(last: str, module: GraphModule, options: Options) -> CompiledGraph:
    """Run the passes up to the one named `last`. Whatever goes wrong, the result runs: at worst, eagerly."""
    job = Job(options)
    compiled = CompiledGraph(module.forward, decisions=job.decisions)
    try:
        artifact: Any = module
        for pass_ in PASSES:
            started = time.perf_counter()
            artifact = pass_.run(artifact, job)
            if pass_.verify:
                pass_.verify(artifact)
            compiled.stages.append(
                Stage(pass_.name, pass_.title, pass_.summary, artifact, time.perf_counter() - started)
            )
            if pass_.name == last:
                break
        _finish(compiled, artifact, module)
    except Unsupported as reason:
        compiled.notes.append(f"The graph runs eagerly, because {str(reason).rstrip('.')}.")
    except Exception as error:
        compiled.errors.append(f"{type(error).__name__}: {error}")
        warnings.warn(
            f"Compiler Lab failed on a graph, which runs eagerly instead. {compiled.errors[-1]}", stacklevel=2
        )
    for kernel in compiled.kernels if compiled.executable is None else ():
        kernel.runs = False
    return compiled


def _finish(compiled: CompiledGraph, artifact: Graph | plan.Plan, module: GraphModule) -> None:
    """Make the last pass's result callable."""
    graph = artifact if isinstance(artifact, Graph) else artifact.schedule.graph
    for op in (node.op for node in graph.nodes if isinstance(node.op, Extern)):
        (compiled.library_calls if op.family else compiled.fallbacks).append(op.name)
    run: Callable[..., Any] = partial(evaluate, graph)
    if isinstance(artifact, plan.Plan):
        started = time.perf_counter()
        compiled.kernels = artifact.kernels
        if shown := [kernel for kernel in artifact.kernels if not kernel.runs]:
            if reason := triton_build.unavailable_reason():
                compiled.notes.append(f"The Triton kernels have no PTX, because {reason}")
            else:
                triton_build.compile_all(shown)
        compiled.executable = Executable(artifact, module.forward)
        compiled.stages[-1].seconds += time.perf_counter() - started
        run = compiled.executable.run
    written = [graph.inputs.index(node.args[0]) for node in graph.nodes if node.op is WRITE_BACK]
    compiled.run, compiled.atomic = unless_overlapping(run, module.forward, written, compiled.notes), True
