"""A document boiled down to what two runs are compared by: its breaks and its steps, each at its source lines."""

from __future__ import annotations

import builtins
import hashlib
import keyword
import re
from collections.abc import Iterator
from dataclasses import dataclass

from compiler_lab.capture.guarding.sources import QUOTED
from compiler_lab.report.document import Document, Kernel, Line, Segment
from compiler_lab.report.first_release import with_operators
from compiler_lab.report.lineage import FREE

Where = tuple[str, int]  # A file's name, and a line.

_COMMENT = re.compile(r"//.*|#(?!\s*(?:pragma|include|define)).*")
_VARIABLE = re.compile(r"(?<![\w.:])[A-Za-z_]\w*(?![\w(.:<])")
_TOKEN = re.compile(rf"{QUOTED.pattern}|#.*|\s+|(?P<variable>(?<![\w.])[^\W\d]\w*)")
_TYPE = re.compile(r"u?int\d*(_t)?|float|double|bool|char|half|bfloat16|[iuf]p?\d+|True|False|true|false")


@dataclass(frozen=True)
class Step:
    """One launch of a kernel, or one library call."""

    segment: int
    id: str
    name: str
    identity: str  # Equal for two steps that run the same code, whatever its variables are called.
    generated: bool
    operations: tuple[str, ...]
    places: tuple[Where, ...]


class Digest:
    """It leaves out what an earlier run of the cell compiled and this one did not call. Times are read afresh."""

    def __init__(self, document: Document, by_text: bool = False) -> None:
        self.document, self._by_text = document, by_text
        self.text = {(file.name, line.number): line.text for file in document.files for line in file.lines}
        self._places: dict[int, Where | None] = {}
        self.segments, self.breaks = document.used_segments, document.reached_breaks
        self.steps = [step for index, segment in self.segments.items() for step in self._steps(index, segment)]

    def _steps(self, index: int, segment: Segment) -> Iterator[Step]:
        assert segment.graph is not None
        ran = sorted(segment.graph.kernels, key=lambda kernel: kernel.runs)  # The language that runs comes last.
        kernels = {group: kernel for kernel in ran for group in kernel.groups}
        identities = {id(kernel): self._identity(kernel) for kernel in ran if kernel.groups}
        groups: dict[str, list[Line]] = {}
        for line in (
            line
            for stage in with_operators(segment.graph).own_stages
            if stage.name.endswith("fuse")
            for line in stage.lines
        ):
            if line.id:
                groups.setdefault(line.id, []).append(line)
        for id_, lines in groups.items():
            members = [line for line in lines if line.parents and line.operator]
            members = [line for line in members if line.operator not in FREE] or members
            operations = tuple(dict.fromkeys(map(self._operation, members)))
            places = tuple(dict.fromkeys(filter(None, (self._place(at) for line in members for at in line.origins))))
            if kernel := kernels.get(id_):
                yield Step(index, id_, kernel.name, identities[id(kernel)], True, operations, places)
            else:
                name = members[0].operator if members else id_.partition(":")[2]
                yield Step(index, id_, name, name, False, (), places)

    def _operation(self, line: Line) -> str:
        return next(filter(None, (self.document.origins[at].operation for at in line.origins)), line.operator)

    def _identity(self, kernel: Kernel) -> str:
        """Its text also depends on how long its names are, and on which values the program gave one."""
        return fingerprint(kernel) if self._by_text or not kernel.structure else kernel.structure

    def _place(self, origin: int) -> Where | None:
        """The innermost call that is not PyTorch's own: `self.dense(x)` says more than `F.linear(...)`."""
        if origin not in self._places:
            stack = [self.document.places[at] for at in self.document.origins[origin].stack]
            telling = [place for place in stack if not re.search(r"(^|[\\/])torch[\\/]", place.filename)] or stack
            self._places[origin] = (telling[-1].filename, telling[-1].line) if telling else None
        return self._places[origin]


def digests(a: Document, b: Document) -> tuple[Digest, Digest]:
    """A report from the first release knows its kernels only by their text, so then the other's go by that too."""
    by_text = not all(any(kernel.structure for kernel in document.kernels) for document in (a, b))
    return Digest(a, by_text), Digest(b, by_text)


def fingerprint(kernel: Kernel) -> str:
    """A hash of its code, without comments and with its variables numbered in the order that they appear."""
    lines = [_COMMENT.sub("", line.text) for line in kernel.text]
    start = next((number for number, line in enumerate(lines) if f"{kernel.name}(" in line), 0)
    helpers, own = "\n".join(lines[:start]), "\n".join(lines[start:]).replace(kernel.name, "kernel", 1)
    words = [*_numbered(helpers.replace(kernel.name, "kernel")), *_numbered(own)]
    return hashlib.sha256(" ".join(words).encode(errors="replace")).hexdigest()


def _numbered(code: str) -> list[str]:
    numbers: dict[str, str] = {}

    def numbered(found: re.Match[str]) -> str:
        return found[0] if _TYPE.fullmatch(found[0]) else numbers.setdefault(found[0], f"v{len(numbers)}")

    return _VARIABLE.sub(numbered, re.sub(r"\b(?!tl\b|libdevice\b)(\w+)(?=[.:]\W|\.\w|: )", r"\1 ", code)).split()


def shape_of(line: str) -> str:
    """A line of Python without its comment and its spacing, and with its variables numbered."""
    numbers: dict[str, str] = {}

    def numbered(found: re.Match[str]) -> str:
        if found["variable"] and not (keyword.iskeyword(found[0]) or hasattr(builtins, found[0])):
            return numbers.setdefault(found[0], f"${len(numbers)}")
        return "" if found[0].startswith("#") or found[0].isspace() else found[0]

    return _TOKEN.sub(numbered, line)
