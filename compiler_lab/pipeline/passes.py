"""The table of passes that takes a captured FX graph to a plan of kernels, and the loop that drives it."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import fx

from compiler_lab import progress
from compiler_lab.aten import trace
from compiler_lab.aten.rewrites.patterns import apply_patterns
from compiler_lab.autograd.joint import Differentiator, Joint
from compiler_lab.autograd.partition import Partition, partition
from compiler_lab.fuse import fuse, loops, online_softmax
from compiler_lab.fuse.steps import FusedGraph
from compiler_lab.ir.decisions import Decision
from compiler_lab.ir.graph import Graph, Node
from compiler_lab.ir.target import Target
from compiler_lab.ir.verify import verify_graph
from compiler_lab.options import Options
from compiler_lab.pipeline.compiled import Stage
from compiler_lab.plan import instructions
from compiler_lab.prims.lower import lower
from compiler_lab.runtime import tuning
from compiler_lab.runtime.cuda_graphs import choice
from compiler_lab.simplify import freezing, products, simplify
from compiler_lab.tile import proposals, tile
from compiler_lab.tile.verify import verify_tiles


@dataclass
class Job:
    """What the passes of one graph share."""

    options: Options
    decisions: list[Decision] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    weights: dict[int, torch.Tensor] = field(default_factory=dict)  # The inputs that are frozen, by position.
    lowers: bool = True  # If not, tracing keeps to eager's own operators.
    joint: Joint | None = None  # Set by the first pass, if anything needs a gradient.
    stages: list[list[int]] = field(default_factory=list)  # In which a backward hands over its gradients.
    may_guard: bool = True  # No longer, once capture has collected the guards.
    is_recorded: Callable[[FusedGraph], bool] = lambda fused: False  # As a CUDA graph.

    def target_of(self, device: torch.device) -> Target:
        target = Target.of(device)
        return replace(target, has_slow_blas=False) if products.ONEDNN in self.options.off else target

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
    applies: Callable[[Job], bool] = lambda job: True


def _trace(module: fx.GraphModule, job: Job) -> Graph:
    fired: trace.Fired = {}
    rules = set(trace.RULES) - job.options.off if job.lowers else set()
    graph, job.joint = trace.trace(module, Differentiator, rules, fired)
    job.decisions += [Decision("rewritten", rule, (f"fx:{node.name}",), why) for (node, rule), why in fired.items()]
    return graph


def _lower(graph: Graph, job: Job) -> Graph:
    def announce(rule: str, node: Node, reason: str) -> None:
        job.decisions.append(Decision("rewritten", rule, (node.id,), reason))

    graph = apply_patterns(graph, partial(announce, "registered-pattern"))
    return lower(graph, partial(announce, "registered-decomposition"))


def _verify_partition(parts: Partition) -> None:
    verify_graph(parts.forward)
    verify_graph(parts.backward)


def _partition(graph: Graph, job: Job) -> Partition:
    assert job.joint is not None
    parts = partition(graph, job.joint, job.target_of, job.options.memory_budget)
    job.decisions += [choice for _, choice in parts.choices]
    return parts


def _plan(tiles: tile.Tiles, job: Job) -> instructions.Plan:
    stages = job.stages if tiles.loops.fused.graph.phase == "backward" else []
    target = job.shown_target
    shown = tile.tile(tiles.loops, lambda device: target, job.options.off, [], job.may_guard) if target else None
    made = instructions.make_plan(tiles, shown, job.options.off, stages)
    tuning.fit(made, job.decisions)
    if job.options.mode.startswith("max-autotune") and tuning.RULE not in job.options.off:
        tuning.tune(made, job.decisions, job.notes)
    return made


PASSES = (
    Pass(
        "aten",
        "ATen graph",
        _trace,
        verify_graph,
        "The operators that would reach PyTorch's kernels. Writes have become new values, so the order is free.",
    ),
    Pass(
        "prims",
        "Prims",
        _lower,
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
    # After the rules, so that the copies of weights that they make are folded too.
    Pass(
        "freeze",
        "Frozen prims",
        lambda graph, job: freezing.freeze(graph, job.weights, job.decisions),
        verify_graph,
        "The weights have become constants. What depends on them alone has been computed, and is not computed again.",
        applies=lambda job: bool(job.weights) and job.joint is None,
    ),
    # After lowering, so that the cut can pass through an operator. Before fusion, so that no kernel spans it.
    Pass(
        "partition",
        "Saved for backward",
        _partition,
        _verify_partition,
        "The joint graph is cut in two where the fewest bytes cross. The backward recomputes the rest.",
        applies=lambda job: job.joint is not None,
    ),
    Pass(
        "fuse",
        "Fusion groups",
        lambda graph, job: fuse.fuse(graph, job.target_of, job.options.off, job.decisions, job.is_recorded),
        fuse.verify_fused,
        "Prims that can share a loop form a group, which becomes one kernel. Only what is stored touches memory.",
    ),
    Pass(
        "loops",
        "Loops",
        lambda fused, job: loops.make_loops(fused, job.target_of, job.options.off, job.decisions),
        loops.verify_loops,
        "What each kernel computes at one point of its loops, with every index, mask and cast. It does not say how.",
    ),
    Pass(
        "tiles",
        "Tiles",
        lambda nests, job: tile.tile(nests, job.target_of, job.options.off, job.decisions, job.may_guard),
        verify_tiles,
        "Each kernel's loops under its schedule: the tile that a program takes, and the order of its work. "
        "The Triton and the C++ only spell this.",
    ),
    Pass(
        "plan",
        "Calling code",
        _plan,
        None,
        "The function that runs on every call: it allocates buffers, launches the kernels and calls the libraries.",
    ),
)

RULES = (
    *fuse.RULES,
    *dict.fromkeys(rule.name for rule in simplify.RULES if rule.optional),
    online_softmax.RULE,
    proposals.ODD_ROWS,
    *instructions.RULES,
    *trace.RULES,
    tuning.RULE,
    choice.RULE,
)


def run_passes(names: Collection[str], artifact: Any, job: Job, shown: list[Stage]) -> Any:
    """Apply the passes with these names, in the table's order, and add each one's result to `shown`."""
    backward = isinstance(artifact, Graph) and artifact.phase == "backward"
    for pass_ in PASSES:
        if pass_.name in names and pass_.applies(job):
            name, title = pass_.name, pass_.title
            if backward:
                name, title = f"backward_{name}", f"Backward {title.lower()}"
            progress.reached(title.lower())
            started = time.perf_counter()
            artifact = pass_.run(artifact, job)
            if pass_.verify:
                pass_.verify(artifact)
            shown.append(Stage(name, title, pass_.summary, artifact, time.perf_counter() - started))
    return artifact
