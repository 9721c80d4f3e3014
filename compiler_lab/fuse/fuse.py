"""The pass from prims to kernels and calls, and the invariants of its result."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from compiler_lab.fuse import deferred_outputs, near_attention, products
from compiler_lab.fuse.fusion import Fuser, fuse_nests
from compiler_lab.fuse.nests import make_nests
from compiler_lab.fuse.steps import FusedGraph, Group
from compiler_lab.fuse.storage import choose_stored
from compiler_lab.ir.decisions import Decision
from compiler_lab.ir.graph import Graph, Node
from compiler_lab.ir.target import Target
from compiler_lab.ir.verify import VerifierError
from compiler_lab.prims.products import RULE as GENERATE_PRODUCTS
from compiler_lab.prims.products import generated_on, transient
from compiler_lab.simplify.column_sums import RULE as ROWS_AND_COLUMNS
from compiler_lab.simplify.convolution_calls import CHANNELS_LAST, run_channels_last

RULES = ("fusion", deferred_outputs.RULE, GENERATE_PRODUCTS)


def fuse(
    graph: Graph,
    target_of: Callable[[Any], Target],
    off: Collection[str],
    log: list[Decision],
    is_recorded: Callable[[FusedGraph], bool],
    estimate: products.Estimate,
) -> FusedGraph:
    """`estimate` gives the time of a kernel that has matrix products."""
    channels_last = set() if CHANNELS_LAST in off else run_channels_last(graph, target_of)
    if channels_last:
        ids = tuple(node.id for node in graph.nodes if node in channels_last)
        reason = "The library's fast kernels work channels-last, so the values around them are kept in that layout."
        log.append(Decision("rewritten", CHANNELS_LAST, ids, reason))
    generated: set[Node] = set()
    if {"fusion", GENERATE_PRODUCTS}.isdisjoint(off):
        generated = generated_on(graph, target_of)
        log += near_attention.explain(graph, target_of, generated)
    estimate, unchained = products.remembering(estimate), set[Node]()
    while True:
        stored = choose_stored(graph, target_of, "fusion" not in off, trial := list[Decision](), generated, unchained)
        fused = make_nests(graph, target_of, stored, channels_last, generated)
        _group(fused, target_of, off, trial, estimate)
        verdicts = products.verdicts(fused, target_of, estimate, off) if generated else {}
        if not (lost := [group for group, verdict in verdicts.items() if verdict.outcome != "rewritten"]):
            break
        log += map(verdicts.__getitem__, lost)
        passing = transient(graph, generated, unchained)
        for group in lost:  # A transient value is the last to be stored.
            inner = products.chained(group) - unchained
            unchained |= inner - passing or inner
            generated -= set() if inner else set(group.products)
    log += [*trial, *verdicts.values()]
    if "fusion" not in off:
        fused.unfused = partial(fuse, graph, target_of, {*off, "fusion"}, [], lambda fused: False, estimate)
    if is_recorded(fused) and deferred_outputs.RULE not in off:
        deferred_outputs.defer(fused, log)
    for number, step in enumerate(fused.steps):
        step.id = f"{graph.stage_name('fuse')}:{'group' if isinstance(step, Group) else 'call'}{number}"
    return fused


def _group(
    fused: FusedGraph,
    target_of: Callable[[Any], Target],
    off: Collection[str],
    log: list[Decision],
    estimate: products.Estimate,
) -> None:
    if "fusion" not in off:
        homes, sums_columns = fused.homes, ROWS_AND_COLUMNS not in off
        fused.fuser = Fuser(
            target_of, sums_columns, lambda x: products.loop_of(x, homes, target_of(x.device), off), estimate
        )
        fused.steps = fuse_nests(fused.steps, fused.fuser, log)

    needed = fused.kept_to_the_end() | {buffer for step in fused.steps for buffer in step.reads}
    for step in fused.steps:
        if isinstance(step, Group):
            step.stored = [buffer for buffer in step.writes if buffer in needed]
    fused.steps = [step for step in fused.steps if not isinstance(step, Group) or _has_effect(step)]


def _has_effect(group: Group) -> bool:
    return bool(group.stored) or any(member.role == "check" for member in group.members)


def verify_fused(fused: FusedGraph) -> None:
    """Each buffer is complete before it is read, and each step leads back to a prim."""
    unwritten = {buffer for step in fused.steps for buffer in step.writes}
    for step in fused.steps:
        if early := [buffer for buffer in step.reads if buffer in unwritten]:
            raise VerifierError("fuse", step.id, f"reads {early[0]} before it is written")
        if isinstance(step, Group) and not all(member.node.origin.stack for member in step.members):
            raise VerifierError("fuse", step.id, "has lost its origin")
        unwritten -= set(step.writes)
