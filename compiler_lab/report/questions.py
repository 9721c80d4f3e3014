"""Questions that a report can answer about its graphs."""

from __future__ import annotations

from collections.abc import Sequence
from difflib import get_close_matches
from typing import TYPE_CHECKING

from compiler_lab.report.document import Document, Graph

if TYPE_CHECKING:
    from compiler_lab.capture.history import Segment

_NAMED_STAGES = ("prims", "simplify", "partition", "fuse")


def why_not_fused(document: Document, live: Sequence[Segment], a: str, b: str) -> str:
    """A name may start with its segment's index, as in "2/prims:sin", where several graphs share it."""
    names = {index: _names(document, s.graph) for index, s in enumerate(document.segments) if s.graph}
    first, second = _find(a, names), _find(b, names)
    shared = [index for index in first if index in second]
    if not shared:
        return "They are in different graphs, and a kernel never spans two. Remove the break or set-up between them."
    index = shared[-1]
    if live and (compiled := live[index].compiled):
        from compiler_lab.fuse.why import why_not_fused

        return why_not_fused(compiled, first[index], second[index])
    raise ValueError("Only a report made in this process can answer this. Run the code again, and ask that report.")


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
    ids = [line.id for stage in graph.stages if stage.name.endswith(_NAMED_STAGES) for line in stage.lines if line.id]
    members = [line for stage in graph.stages if stage.name == "fuse" for line in stage.lines if line.parents]
    variables = {document.origins[origin].variable: line.parents[0] for line in members for origin in line.origins}
    variables.pop("", None)
    kernels = {kernel.name: kernel.groups[0] for kernel in graph.kernels if kernel.groups}
    return {name: id_ for id_ in reversed(ids) for name in (id_, id_.partition(":")[2])} | variables | kernels
