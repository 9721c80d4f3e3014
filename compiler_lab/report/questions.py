"""Questions that a report can answer about its graphs."""

from __future__ import annotations

from collections.abc import Sequence
from difflib import get_close_matches
from typing import TYPE_CHECKING

from compiler_lab.report.document import Document, Graph

if TYPE_CHECKING:
    from compiler_lab.capture.history import Segment

_NAMED_STAGES = ("prims", "simplify", "freeze", "partition", "fuse")
_NO_REFUSAL = "PyTorch gives no reason: its scheduler recorded no refusal for this pair."


def why_not_fused(document: Document, live: Sequence[Segment], a: str, b: str) -> str:
    """A name may start with its segment's index, as in "2/prims:sin", where several graphs share it."""
    names = {index: _names(document, s.graph) for index, s in enumerate(document.segments) if s.graph}
    first, second = _find(a, names), _find(b, names)
    shared = [index for index in first if index in second]
    if not shared:
        return "They are in different graphs, and a kernel never spans two. Remove the break or set-up between them."
    index = shared[-1]
    if document.engine == "torch" and (graph := document.segments[index].graph):
        return _as_inductor_recorded(graph, first[index], second[index])
    if live and (compiled := live[index].compiled):
        from compiler_lab.fuse.why import why_not_fused

        return why_not_fused(compiled, first[index], second[index])
    raise ValueError("Only a report made in this process can answer this. Run the code again, and ask that report.")


def _as_inductor_recorded(graph: Graph, a: str, b: str) -> str:
    """Its scheduler cannot be asked afterwards, so this is only what it said at the time."""
    lines = [line for stage in graph.stages if stage.name.endswith("fuse") for line in stage.lines]
    steps = [{line.id for line in lines if id_ == line.id or id_ in line.parents} for id_ in (a, b)]
    nodes = [{node for line in lines if line.id == id_ for node in line.parents} or {id_} for id_ in (a, b)]
    generated = {group for kernel in graph.kernels for group in kernel.groups}
    for id_, found in zip((a, b), steps, strict=True):
        if not found:
            return f"{id_.partition(':')[2]} is in no kernel: it is an input, or a view that costs nothing."
        if not found & generated:
            return f"{id_.partition(':')[2]} is a library call, so there is no loop of Inductor's to join."
    if a.startswith("backward") != b.startswith("backward"):
        return "One runs in the forward and the other in the backward."
    about_both = [made for made in graph.decisions if all(side.intersection(made.nodes) for side in nodes)]
    refusal = next((made.reason for made in about_both if made.outcome == "not fused"), None)
    loops = [line.parents for line in lines if line.text.lstrip().startswith("# Group")]
    apart = [[loop for loop in loops if side.intersection(loop)] for side in nodes]
    if shared := steps[0] & steps[1]:
        if not any(line.id in shared and line.parents in loops for line in lines) or set(apart[0]) & set(apart[1]):
            return "They are fused: one loop computes both."
        return f"One C++ function runs both, but in separate loops. {refusal or _NO_REFUSAL}"
    return refusal or _NO_REFUSAL


def _find(name: str, names: dict[int, dict[str, str]]) -> dict[int, str]:
    """The id that `name` stands for, in each graph that has it."""
    prefix, _, bare = name.rpartition("/")
    found = {index: ids[bare] for index, ids in names.items() if bare in ids and prefix in ("", str(index))}
    if not found:
        known = sorted({known for ids in names.values() for known in ids if ":" not in known})
        near = get_close_matches(bare, known, n=8, cutoff=0.4) or known[:8]
        raise ValueError(f"No operation or kernel is called {name!r}. Some that exist: {', '.join(near) or 'none'}.")
    return found


def _names(document: Document, graph: Graph) -> dict[str, str]:
    """Every way to name a prim or a fusion group. A variable means the last prim that went into it."""
    named = _NAMED_STAGES if document.engine == "lab" else ("prims", "fuse")
    ids = [line.id for stage in graph.stages if stage.name.endswith(named) for line in stage.lines if line.id]
    members = [line for stage in graph.stages if stage.name == "fuse" for line in stage.lines if line.parents]
    variables = {document.origins[origin].variable: line.parents[0] for line in members for origin in line.origins}
    variables.pop("", None)
    kernels = {kernel.name: kernel.groups[0] for kernel in graph.kernels if kernel.groups}
    return {name: id_ for id_ in reversed(ids) for name in (id_, id_.partition(":")[2])} | variables | kernels
