"""Why not fused? The work of two things is traced to kernels and calls, and what keeps those apart is named."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import groupby, product
from operator import attrgetter
from typing import TYPE_CHECKING

from compiler_lab.report import why
from compiler_lab.report.document import Document, Graph
from compiler_lab.report.first_release import with_operators
from compiler_lab.report.lineage import AFTER_FUSION, Lineage, Work, real
from compiler_lab.report.previews import SHARED, as_compiled, is_for_the_gpu

if TYPE_CHECKING:
    from compiler_lab.capture.history import Segment

_NO_REFUSAL = "PyTorch gives no reason: its scheduler recorded no refusal for this pair."
_MOST_NAMED = 4
_start = attrgetter("first")


@dataclass(frozen=True)
class _Use:
    """A node or a step, or the captured operations that one run through a source line made."""

    name: str
    ids: tuple[str, ...]
    first: int = 0  # The position of a line's first operation in the FX graph.


def why_not_fused(document: Document, live: Sequence[Segment], a: str, b: str) -> str:
    """A name may start with its segment's index, as in "2/prims:sin", where several graphs share it."""
    graphs = {index: segment.graph for index, segment in enumerate(document.segments) if segment.graph}
    names = {index: _names(document, graph) for index, graph in graphs.items()}
    first, second = _find(document, a, names), _find(document, b, names)
    if not (shared := [index for index in first if index in second]):
        return "They are in different graphs, and a kernel never spans two. Remove the break or set-up between them."
    index = max(reversed(shared), key=lambda index: document.segments[index].calls > 0)
    on_the_gpu = any(is_for_the_gpu(id_) for side in (first, second) for use in side[index] for id_ in use.ids)
    lineage = Lineage(document, graphs[index], on_the_gpu)
    if not all(lineage.knows(id_) for side in (first, second) for use in side[index] for id_ in use.ids):
        return "One is in the code that runs here, and the other in the code for the absent GPU. Pick both in one."
    if not lineage.steps:
        return "This graph has no kernels and no calls: it did not reach the fusion stage, or it only makes views."

    def obstacle(early: list[Work], late: list[Work]) -> str:
        if document.engine == "torch":
            return _as_inductor_recorded(graphs[index], early, late)
        compiled = live[index].compiled if live else None
        if record := compiled.preview if compiled and on_the_gpu else compiled:
            return why.why_not_fused(record, as_compiled(early[0].step), as_compiled(late[0].step))
        raise ValueError("Only a report made in this process can answer this. Run the code again, and ask that report.")

    pairs = _meetings(first[index], second[index])
    questions = [_Question(lineage, *pair) for pair in pairs]
    apart = [question for question in questions if not question.shared]
    answer = (apart or questions)[0].answer(obstacle)
    if 0 < len(apart) < len(pairs):
        return f"They meet {len(pairs)} times, and share a kernel in {len(pairs) - len(apart)}. Elsewhere: {answer}"
    return answer


def _meetings(first: list[_Use], second: list[_Use]) -> list[tuple[_Use, _Use]]:
    """A line in a loop, or in a module that is used again, runs many times. Each run is paired with the other's next.

    Which of the two leads is the way round that gives more pairs, or else nearer ones.
    """

    def following(early: list[_Use], late: list[_Use]) -> list[tuple[_Use, _Use]]:
        latest = ((max((a for a in early if a.first <= b.first), key=_start, default=None), b) for b in reversed(late))
        return list({a: b for a, b in latest if a}.items())[::-1]

    ways = following(first, second), following(second, first)
    return min(ways, key=lambda pairs: (-len(pairs), sum(b.first - a.first - len(a.ids) for a, b in pairs)))


class _Question:
    def __init__(self, lineage: Lineage, a: _Use, b: _Use) -> None:
        self._uses = (a, b)
        found = [[_operations(lineage, use, backward) for use in (a, b)] for backward in (False, True)]
        in_each = [[bool(operations) for operations, _ in phase] for phase in found]
        self._is_anywhere = [any(phases) for phases in zip(*in_each, strict=True)]
        self._spans_phases = not any(map(all, in_each))
        phase = found[not all(in_each[0])]
        self._sides = [[real(each) for each in operations] for operations, _ in phase]
        self._remarks = [remark for _, remark in phase if remark]
        # An operation that calls a library is not in a kernel, though its bias or a cast for it may be.
        self._sides = [[each if _calls(each) else lineage.principal(each) for each in side] for side in self._sides]
        loops = [{work.loop for each in side if not _calls(each) for work in each} for side in self._sides]
        self.shared = min(loops[0] & loops[1], default=0)

    def answer(self, obstacle: Callable[[list[Work], list[Work]], str]) -> str:
        for use, is_anywhere in zip(self._uses, self._is_anywhere, strict=True):
            if not is_anywhere:
                return f"{use.name} is in no kernel: it is an input or a view of one, or a rewrite has removed it."
        if self._spans_phases:
            return "One runs in the forward and the other in the backward."
        a, b = ([work for each in side for work in each] for side in self._sides)
        if self.shared:
            return " ".join([*self._fused([*a, *b]), *self._remarks])
        early, late = sorted((a, b), key=lambda side: max(work.loop for work in side))
        pairs = product({work.loop for work in early}, {work.loop for work in late})
        loops = min(pairs, key=lambda pair: (pair[0] > pair[1], abs(pair[1] - pair[0])))
        near = [[work for work in side if work.loop == loop] for side, loop in zip((early, late), loops, strict=True)]
        calls = self._calls_behind([*near[0], *near[1]])
        if calls and near[0] == near[1]:
            return " ".join([f"Both come down to one step: {_as_calls(calls)}.", *self._remarks])
        names = f"{_named(near[0])} and {_named(near[1])}"
        verdict = f"{_as_calls(calls)}, so there is no loop to join." if calls else obstacle(*near)
        return " ".join([f"{names} do not share a kernel.", verdict, *self._remarks])

    def _calls_behind(self, near: list[Work]) -> list[Work]:
        touched = (each for side in self._sides for each in side if any(work in near for work in each))
        return [work for each in touched for work in _calls(each)]

    def _fused(self, work: list[Work]) -> Iterable[str]:
        inside = [each for each in work if each.loop == self.shared]
        yield f"They are fused: one loop, in `{inside[0].kernel}`, computes {_named(inside)}."
        nodes = {each.node for each in inside}
        outside = [each for each in work if each.node not in nodes]
        if calls := _calls(outside):
            yield f"{_as_calls(calls)}, and stays outside."
        if others := [each for each in outside if each.operation not in {call.operation for call in calls}]:
            yield f"Another loop does work for {_named(others)}."


def _operations(lineage: Lineage, use: _Use, backward: bool) -> tuple[list[list[Work]], str]:
    """The work of each of its operations in one phase. For a view it is that of what made its values, with a remark."""
    ids, tried = use.ids, set(use.ids[-1:])
    while True:
        each = ([work for work in lineage.work_of(id_) if work.is_backward == backward] for id_ in ids)
        if found := list(filter(None, each)):
            remark = f"{use.name} does no work of its own, so this is about {_named(real(found[0]))}."
            return found, remark * (ids != use.ids)
        if (source := lineage.source_of(ids[-1])) is None or source in tried:
            return [], ""
        ids, tried = (source,), {*tried, source}


def _calls(work: list[Work]) -> list[Work]:
    return [each for each in work if not each.kernel]


def _named(work: Iterable[Work]) -> str:
    names = list(dict.fromkeys(f"`{each.operation}`" for each in work))
    return ", ".join(names[:_MOST_NAMED]) + (f" and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else "")


def _as_calls(calls: list[Work]) -> str:
    kind = "a fallback, eagerly" if calls[0].is_fallback else "a library call"
    return f"`{calls[0].operation}` runs as {kind} (`{calls[0].operator}`)"


def _as_inductor_recorded(graph: Graph, early: list[Work], late: list[Work]) -> str:
    """Its scheduler cannot be asked afterwards, so this is only what it said at the time."""
    sides = [{work.node for work in side} for side in (early, late)]
    refusals = (made for made in graph.decisions if made.outcome == "not fused")
    refusal = next((made.reason for made in refusals if all(side & {*made.nodes} for side in sides)), _NO_REFUSAL)
    return f"One C++ function runs both, but in separate loops. {refusal}" if early[0].step == late[0].step else refusal


def _find(document: Document, name: str, names: dict[int, dict[str, list[_Use]]]) -> dict[int, list[_Use]]:
    """What `name` stands for, in each graph that has it."""
    prefix, _, bare = name.partition("/") if name.partition("/")[0].isdigit() else ("", "", name)
    found = {index: uses[bare] for index, uses in names.items() if bare in uses and prefix in ("", str(index))}
    lines = (_line_names(document, file.name, line.number) for file in document.files for line in file.lines)
    if not found and (label := next((each[0] for each in lines if bare in each), None)):
        raise ValueError(f"No tensor operation was captured at {label}.")
    if not found:
        known = sorted({known for uses in names.values() for known in uses if known.isidentifier()})
        near = get_close_matches(bare, known, n=8, cutoff=0.4) or known[:8]
        raise ValueError(f"No operation or kernel is called {name!r}. Some that exist: {', '.join(near) or 'none'}.")
    return found


def _line_names(document: Document, filename: str, line: int) -> tuple[str, str]:
    """As people say it, and as the viewer does: two files may have one label."""
    file = next((index for index, file in enumerate(document.files) if file.name == filename), None)
    return document.label(filename, line), f"file {file}, line {line}"


def _names(document: Document, graph: Graph) -> dict[str, list[_Use]]:
    """Every way to name a node, a step or a source line. A variable means the last value that it was given."""
    ids = [
        line.id for stage in graph.stages if not stage.name.endswith(AFTER_FUSION) for line in stage.lines if line.id
    ]
    early = tuple(f"{name}:" for name in SHARED)  # A bare name is a prim's, if there is one.
    ids.sort(key=lambda id_: (is_for_the_gpu(id_), id_.startswith(early)))
    names = {name: id_ for id_ in reversed(ids) for name in (id_, id_.partition(":")[2])}
    captured = [
        line
        for stage in with_operators(graph).stages[:1]
        for line in stage.lines
        if line.origins and line.id != "fx:output"
    ]
    names |= {document.origins[line.origins[0]].variable: line.id for line in captured}
    names |= {
        kernel.name: kernel.groups[0]
        for kernel in sorted(graph.kernels, key=lambda kernel: kernel.runs)
        if kernel.groups
    }
    uses = {name: [_Use(f"`{name.rpartition(':')[2]}`", (id_,))] for name, id_ in names.items() if name}

    operations = [line for line in captured if line.operator != "input"]
    positions: dict[tuple[str, int], list[int]] = {}
    for position, line in enumerate(operations):
        places = (document.places[at] for at in document.origins[line.origins[0]].stack)
        for where in {(place.filename, place.line) for place in places}:
            positions.setdefault(where, []).append(position)
    for where, found in positions.items():
        label, exact = _line_names(document, *where)
        runs = ([at for _, at in run] for _, run in groupby(enumerate(found), lambda pair: pair[1] - pair[0]))
        name = f"The code at {label}"
        uses[exact] = uses[label] = [_Use(name, tuple(operations[at].id for at in run), run[0]) for run in runs]
    return uses
