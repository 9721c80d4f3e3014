"""Why two operations did not end up in one kernel, worked out on the finished schedule."""

from __future__ import annotations

from compiler_lab.compiled import CompiledGraph
from compiler_lab.fuse.fusion import merge, name_of
from compiler_lab.fuse.order import Dependences
from compiler_lab.fuse.steps import Call, Group, Schedule, Step


def why_not_fused(compiled: CompiledGraph, a: str, b: str) -> str:
    """`a` and `b` are ids of prims, of groups or of calls."""
    schedules = [stage.artifact for stage in compiled.stages if isinstance(stage.artifact, Schedule)]
    if not schedules:
        return "This graph did not reach the fusion stage."
    holds = {id(x): {id_ for step in x.steps for id_ in _ids(step)} & {a, b} for x in schedules}
    schedule = max(schedules, key=lambda x: len(holds[id(x)]))
    if len(holds[id(schedule)]) < len(set().union(*holds.values())):
        return "One runs in the forward and the other in the backward."
    places = [[n for n, step in enumerate(schedule.steps) if wanted in _ids(step)] for wanted in (a, b)]
    for wanted, found in zip((a, b), places, strict=True):
        if not found:
            return f"{wanted.partition(':')[2]} is in no kernel: it is an input, or a view that costs nothing."
    if set(places[0]) & set(places[1]):
        return "They are fused: one kernel computes both."
    first, second = sorted((places[0][0], places[1][0]))
    early, late = schedule.steps[first], schedule.steps[second]
    for step in (early, late):
        if isinstance(step, Call):
            kind = "a library call" if step.node.op.family else "a fallback that runs eagerly"
            return f"{step.node.name} is {kind} ({step.node.op.name}), so there is no loop of ours to join."
    assert isinstance(early, Group) and isinstance(late, Group)
    if between := Dependences(schedule.steps).between(first, second):
        return f"{name_of(between)} needs the result of {name_of(early)}, and {name_of(late)} needs its result."
    if not {*early.writes, *early.reads} & set(late.reads):
        return "They have no tensor in common, so one kernel would move no fewer bytes."
    outcome = merge(early, late)
    if isinstance(outcome, str):
        return f"{outcome[0].upper()}{outcome[1:]}."
    return "They could share a loop, but fusion is switched off or they are too far apart in the program."


def _ids(step: Step) -> set[str]:
    nodes = [*step.nodes, *(member.node for member in step.members)] if isinstance(step, Group) else [step.node]
    return {step.id, *(id_ for node in nodes for id_ in (node.id, *node.parents))}
