"""Why two steps of a fused graph are not one kernel. The fuser itself is asked."""

from __future__ import annotations

from compiler_lab.fuse.fusion import name_of
from compiler_lab.fuse.order import Dependences
from compiler_lab.fuse.steps import Call, FusedGraph, Group, Step
from compiler_lab.pipeline.compiled import CompiledGraph, Preview


def why_not_fused(compiled: CompiledGraph | Preview, a: str, b: str) -> str:
    """`a` and `b` are the ids of steps in one fused graph, or of prims that those compute."""
    for fused in (stage.artifact for stage in compiled.stages if isinstance(stage.artifact, FusedGraph)):
        places = [[n for n, step in enumerate(fused.steps) if wanted in _ids(step)] for wanted in (a, b)]
        if set(places[0]) & set(places[1]):
            return "They are fused: one kernel computes both."
        if all(places):
            obstacle = _obstacle(fused, *sorted((places[0][0], places[1][0])))
            return f"{obstacle[0].upper()}{obstacle[1:]}."
    raise ValueError("This graph has been compiled again since the report was made. Run the code again.")


def _obstacle(fused: FusedGraph, first: int, second: int) -> str:
    early, late = fused.steps[first], fused.steps[second]
    if not (isinstance(early, Group) and isinstance(late, Group)):
        return f"{name_of(early if isinstance(early, Call) else late)} has no loop of ours to join"
    if fused.fuser is None:
        return "fusion is switched off"
    if isinstance(outcome := fused.fuser.join(Dependences(fused.steps), first, second), str):
        return outcome
    if not {*early.writes, *early.reads} & set(late.reads):
        return "they have no tensor in common, so one kernel would move no fewer bytes"
    return "they could share a loop, but are too far apart: a result made so early would hold its memory too long"


def _ids(step: Step) -> set[str]:
    nodes = [*step.nodes, *(member.node for member in step.members)] if isinstance(step, Group) else [step.node]
    return {step.id, *(id_ for node in nodes for id_ in (node.id, *node.parents))}
