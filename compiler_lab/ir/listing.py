"""The printed form of a stage: lines of text that know what they came from.

Every stage's artifact can print itself as a `Listing`. That is all that golden tests and the report
need to know of it. Ids are unique in one compiled graph, as "<stage>:<name>":

    Line("sin: f32[8] = sin(cos)", id="prims:sin", inputs=("prims:cos",), parents=("aten:sin",), origins=(...))

Lines that make up one thing, such as a fusion group, may share an id.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from compiler_lab.ir.origin import Origin

Language = Literal["python", "cpp", "text"]


@dataclass(frozen=True, slots=True)
class Line:
    text: str
    id: str = ""  # Empty for a line that stands for no node, such as a brace.
    inputs: tuple[str, ...] = ()  # Lines of this listing whose results it reads: the edges of a picture.
    parents: tuple[str, ...] = ()  # Lines of the previous stage that it was made from.
    origins: tuple[Origin, ...] = ()
    operator: str = ""  # Of a graph's node, as `operator_name` gives it.
    elements: int = 0  # Of its result, as `elements_of` counts them.

    def for_every_use(self, twins: Mapping[str, Mapping[str, Origin]]) -> Line:
        """Where one text serves many places. `twins` has, for a parent, those that stand for it in the other places."""
        others = {id_: origin for parent in self.parents for id_, origin in twins.get(parent, {}).items()}
        parents, origins = dict.fromkeys((*self.parents, *others)), dict.fromkeys((*self.origins, *others.values()))
        return replace(self, parents=tuple(parents), origins=tuple(origins)) if others else self


@dataclass(frozen=True, slots=True)
class Listing:
    language: Language
    lines: tuple[Line, ...]

    def __str__(self) -> str:
        return "".join(f"{line.text}\n" for line in self.lines)


def operator_name(op: object) -> str:
    """From `aten.add.Tensor` to "add"."""
    return str(op).split(".")[:2][-1]


def elements_of(shape: Iterable[object] | None) -> int:
    """Enough to tell large from small: a symbolic size counts as a thousand. What is no tensor has none."""
    return 0 if shape is None else math.prod(size if isinstance(size, int) else 1000 for size in shape)
