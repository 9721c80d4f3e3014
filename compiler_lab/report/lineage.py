"""What became of each line of a graph's listings: which kernel or library call does its work.

    fx:linear  ->  prims:permute, prims:addmm, prims:reshape  ->  Work("linear", "addmm", step="fuse:call0", ...)

Views do no work. They are listed with the kernel that reads through them, which says nothing of what made the values.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

from compiler_lab.report.document import Document, Graph, Line
from compiler_lab.report.first_release import with_operators
from compiler_lab.report.previews import SHARED

_VIEWS = (
    "alias as_strided broadcast detach expand getitem permute reshape select slice split split_with_sizes squeeze "
    "strided t transpose unbind unsqueeze view _unsafe_view windows"
)
AFTER_FUSION = ("loops", "tiles", "plan")
FREE = frozenset(_VIEWS.split())
_BOUNDARY = frozenset({"result", "save", "input", ""})
_PASSING = "contiguous to type type_as float half bfloat16 double long cpu cuda dropout flatten index getattr chunk"
_MAY_DO_NOTHING = frozenset(_PASSING.split())  # The user's operations that may return their operand, or a view of it.
_INCIDENTAL = frozenset({"copy", "clone", "full", "full_default", "iota", "scalar_tensor"})  # Work for want of other.


@dataclass(frozen=True)
class Work:
    node: str  # Its id in the last stage before fusion.
    operator: str
    operation: str  # What the user called it.
    step: str
    loop: int  # Counts all the graph's loop nests and calls in order. One kernel of Inductor's may hold several.
    kernel: str  # Empty for a call.
    is_fallback: bool

    @property
    def is_backward(self) -> bool:
        return self.step.startswith("backward")


class Lineage:
    def __init__(self, document: Document, graph: Graph, gpu: bool = False) -> None:
        """With `gpu`, it follows the stages for an absent GPU, and not those of what runs."""
        self.lines: dict[str, Line] = {}
        self.steps: dict[str, list[Work]] = defaultdict(list)
        self._origins = document.origins
        self._children: dict[str, list[str]] = defaultdict(list)
        self._stands_for: dict[str, str] = {}
        self._work: dict[str, list[Work]] = defaultdict(list)
        kernels = {group: kernel.name for kernel in graph.kernels for group in kernel.groups}
        fallbacks = {part for name in graph.fallbacks for part in name.split(".")[1:2] or [name]}
        loop, step = 0, ""
        stages = (stage for stage in with_operators(graph).stages if stage.name in SHARED or bool(stage.target) == gpu)
        for stage in (stage for stage in stages if not stage.name.endswith(AFTER_FUSION)):
            for line in (line for line in stage.lines if line.id):
                if not stage.name.endswith("fuse"):
                    self.lines.setdefault(line.id, line)
                    for parent in line.parents[:1]:  # It was made for that one. Any others turned out to equal it.
                        self._children[parent].append(line.id)
                    self._stands_for.update(dict.fromkeys(line.parents[1:], line.id))
                    continue
                operator = line.operator
                loop, step = loop + (line.id != step or not operator), line.id
                named = (document.origins[origin].operation for origin in line.origins)
                operation = next(filter(None, named), operator)
                for node in line.parents if operator else ():
                    work = Work(node, operator, operation, step, loop, kernels.get(step, ""), operator in fallbacks)
                    self._work[node].append(work)
                    self.steps[step].append(work)

    def knows(self, id_: str) -> bool:
        return id_ in self.lines or id_ in self.steps or id_ in self._work

    def work_of(self, id_: str) -> list[Work]:
        """Of a node in any stage, or of a step."""
        found = [*self.steps.get(id_, ()), *(work for node in self._family(id_) for work in self._work.get(node, ()))]
        origins = self.lines[id_].origins if id_.startswith("fx:") else ()
        if origins and (operation := self._origins[origins[0]].operation):  # Later stages may have forgotten it.
            found = [replace(work, operation=operation) for work in found]
        return sorted((work for work in found if work.operator not in FREE), key=lambda work: work.loop)

    def source_of(self, id_: str) -> str | None:
        """For a node that does no work: the node whose values it has. None if it was dropped or merged into others."""
        family = self._family(id_)
        if equal := [self._stands_for[node] for node in family if node in self._stands_for]:
            return equal[-1]
        made = (self.lines[node] for node in family if node in self.lines and not node.startswith("fx:"))
        operators = {line.operator for line in made if not any(self._origins[at].backward for at in line.origins)}
        named = {self._origins[at].operation for at in self.lines[id_].origins} if id_ in self.lines else set()
        is_view = operators - _BOUNDARY <= FREE if operators else named <= _MAY_DO_NOTHING | FREE
        return next(iter(self._inputs(id_)), None) if is_view else None

    def origins_by_step(self) -> dict[str, tuple[int, ...]]:
        """For each step, the origin of every captured operation that it does work for."""
        found: dict[str, tuple[int, ...]] = defaultdict(tuple)
        for line in (line for line in self.lines.values() if line.id.startswith("fx:") and line.inputs):
            for step in {work.step for work in self.work_of(line.id)}:
                found[step] += line.origins[:1]
        return found

    def _family(self, id_: str) -> list[str]:
        """It, and all that was made for it in later stages."""
        family = [id_]
        for node in family:
            family += self._children.get(node, ())
        return family

    def principal(self, work: list[Work]) -> list[Work]:
        """Of one operation's work, what gives its result and what goes over most of its data.

        Batch normalisation also works out a scale for each channel, in a small kernel that it shares with others.
        """
        sizes = {each.node: self._elements(each.node) for each in work}
        inner = self._operands({each.node for each in work})
        return [each for each in work if each.node not in inner or sizes[each.node] == max(sizes.values())]

    def _elements(self, id_: str) -> int:
        """Of its result or its largest operand."""
        return max((self.lines[node].elements for node in (id_, *self._inputs(id_)) if node in self.lines), default=0)

    def _inputs(self, id_: str) -> tuple[str, ...]:
        return self.lines[id_].inputs if id_ in self.lines else ()

    def _operands(self, ids: set[str]) -> set[str]:
        """What they read, directly or through views."""
        found: set[str] = set()
        pending = [operand for id_ in ids for operand in self._inputs(id_)]
        for id_ in pending:
            if id_ not in found and id_ in self.lines and self.lines[id_].operator in FREE:
                pending += self._inputs(id_)
            found.add(id_)
        return found


def real(work: Iterable[Work]) -> list[Work]:
    """Without the copies and constants that serve it, if there is anything else."""
    work = list(work)
    return [each for each in work if each.operator not in _INCIDENTAL] or work
