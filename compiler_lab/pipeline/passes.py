"""The table of passes that takes a captured FX graph to a plan of kernels, and the loop that drives it."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from compiler_lab import progress
from compiler_lab.aten.rewrites import masked_attention, rewrite
from compiler_lab.aten.rewrites.patterns import apply_patterns
from compiler_lab.aten.trace import Forward, trace
from compiler_lab.autograd.joint import Joint, differentiate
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
from compiler_lab.prims.products import RULE as PRODUCTS
from compiler_lab.runtime import tuning
from compiler_lab.runtime.cuda_graphs import choice
from compiler_lab.simplify import freezing, products, row_chunks, simplify, sliced_rows
from compiler_lab.tile import cost, early_loads, product_cost, proposals, tile
from compiler_lab.tile.verify import verify_tiles


@dataclass
class Job:
    """What the passes of one graph share."""

    options: Options
    decisions: list[Decision] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    weights: dict[int, torch.Tensor] = field(default_factory=dict)  # The inputs that are frozen, by position.
    joint: Joint | None = None  # Set by differentiation, if anything needs a gradient.
    stages: list[list[int]] = field(default_factory=list)  # In which a backward hands over its gradients.
    may_guard: bool = True  # No longer, once capture has collected the guards.
    is_recorded: Callable[[FusedGraph], bool] = lambda fused: False  # As a CUDA graph.
    absent: Target | None = None  # The GPU to compile for, if the result is only to be shown.
    _targets: dict[torch.device, Target] = field(default_factory=dict, init=False)

    @property
    def off(self) -> frozenset[str]:
        """With the rules that only pay where kernels compute the matrix products."""
        off = self.options.off
        generates = off.isdisjoint(("fusion", PRODUCTS)) and self.options.backend == "lab"
        return off if generates else off | {PRODUCTS, masked_attention.RULE}

    def target_of(self, device: torch.device) -> Target:
        if device not in self._targets:
            target = self.absent if self.absent and device.type == "cuda" else Target.of(device)
            is_off = products.ONEDNN in self.options.off
            self._targets[device] = replace(target, has_slow_blas=False) if is_off else target
        return self._targets[device]


@dataclass(frozen=True)
class Pass:
    name: str
    title: str
    run: Callable[[Any, Job], Any]
    verify: Callable[[Any], None] | None
    summary: str
    applies: Callable[[Job], bool] = lambda job: True


def _rewritten(forward: Forward, job: Job) -> Forward:
    needless = rewrite.FOR_GENERATED_PRODUCTS if {"fusion", PRODUCTS}.intersection(job.off) else ()
    return rewrite.rewrite(forward, {*job.off, *needless}, job.decisions)


def _verify_forward(forward: Forward) -> None:
    verify_graph(forward.graph)


def _differentiate(forward: Forward, job: Job) -> Graph:
    graph, job.joint = differentiate(forward)
    return graph


def _announcer(rule: str, job: Job) -> Callable[[Node, str], None]:
    return lambda node, reason: job.decisions.append(Decision("rewritten", rule, (node.id,), reason))


def _verify_partition(parts: Partition) -> None:
    verify_graph(parts.forward)
    verify_graph(parts.backward)


def _partition(graph: Graph, job: Job) -> Partition:
    assert job.joint is not None
    parts = partition(graph, job.joint, job.target_of, job.options.memory_budget, PRODUCTS not in job.off)
    job.decisions += [choice for _, choice in parts.choices]
    return parts


def _fuse(graph: Graph, job: Job) -> FusedGraph:
    return fuse.fuse(graph, job.target_of, job.off, job.decisions, job.is_recorded, product_cost.least_time)


def _plan(tiles: tile.Tiles, job: Job) -> instructions.Plan:
    stages = job.stages if tiles.loops.fused.graph.phase == "backward" else []
    made = instructions.make_plan(tiles, job.options.off, stages)
    tuning.fit(made, job.decisions)
    if job.options.mode.startswith("max-autotune") and tuning.RULE not in job.options.off:
        tuning.tune(made, job.decisions, job.notes)
    return made


PASSES = (
    Pass(
        "trace",
        "Traced forward",
        lambda module, job: trace(module),
        _verify_forward,
        "The operators that would reach PyTorch's kernels. Writes have become new values, so the order is free.",
    ),
    # Before differentiation, so that one call of attention has one call as its backward.
    Pass(
        "rewrite",
        "Rewritten forward",
        _rewritten,
        _verify_forward,
        "The forward after the rules that must come before its backward is derived, such as those for attention.",
    ),
    Pass(
        "aten",
        "ATen graph",
        _differentiate,
        verify_graph,
        "The forward, what it hands back as memory, and its backward if anything needs a gradient.",
    ),
    # After differentiation, so that gradients are those of what the user wrote.
    Pass(
        "patterns",
        "Your patterns",
        lambda graph, job: apply_patterns(graph, _announcer("registered-pattern", job)),
        verify_graph,
        "Each match of a registered pattern has become a call of its replacement.",
    ),
    Pass(
        "prims",
        "Prims",
        lambda graph, job: lower(graph, _announcer("registered-decomposition", job)),
        verify_graph,
        "Each operator in a small closed set of primitives, with broadcasts and casts explicit. "
        "Matrix products, convolutions and attention stay whole, as library calls.",
    ),
    # These two come before the rules, so that the products that they make get them.
    Pass(
        "slices",
        "Prims for the rows kept",
        lambda graph, job: sliced_rows.rewrite(graph, job.decisions),
        verify_graph,
        "Where a slice keeps only some rows of a matrix product, the others are not computed.",
        applies=lambda job: sliced_rows.RULE not in job.off,
    ),
    Pass(
        "chunks",
        "Prims in chunks",
        lambda graph, job: row_chunks.rewrite(graph, job.target_of, job.decisions),
        verify_graph,
        "A huge value between matrix products is made a chunk of rows at a time, with the gradients that need it.",
        applies=lambda job: job.joint is not None and row_chunks.RULE not in job.off,
    ),
    Pass(
        "simplify",
        "Rewritten prims",
        lambda graph, job: simplify.simplify(graph, job.target_of, job.off, job.decisions),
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
        _fuse,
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
        lambda nests, job: tile.tile(nests, job.target_of, job.off, job.decisions, job.may_guard),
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
FOR_EACH_GRAPH = frozenset({"fuse", "loops", "tiles", "plan"})  # In training they run for the forward and the backward.

RULES = (
    *fuse.RULES,
    *dict.fromkeys(rule.name for rule in simplify.RULES if rule.optional),
    row_chunks.RULE,
    sliced_rows.RULE,
    online_softmax.RULE,
    proposals.ODD_ROWS,
    early_loads.RULE,
    cost.RULE,
    *instructions.RULES,
    *rewrite.RULES,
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
            given, artifact = artifact, pass_.run(artifact, job)
            if artifact is given:  # It found nothing to do.
                continue
            if pass_.verify:
                pass_.verify(artifact)
            shown.append(Stage(name, title, pass_.summary, artifact, time.perf_counter() - started))
    return artifact
