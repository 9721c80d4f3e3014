"""A document boiled down to what two runs are compared by: its breaks and its steps, each at its source lines."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass

from compiler_lab.report.document import Document, Kernel, Line, Segment

Where = tuple[str, int]  # A file's name, and a line.

_FREE = frozenset({"broadcast", "expand", "permute", "reshape", "squeeze", "transpose", "unsqueeze", "view"})
_COMMENT = re.compile(r"//.*|#(?!\s*(?:pragma|include|define)).*")
_VARIABLE = re.compile(r"(?<![\w.:])[A-Za-z_]\w*(?![\w(.:<])")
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

    def __init__(self, document: Document) -> None:
        self.document = document
        self.text = {(file.name, line.number): line.text for file in document.files for line in file.lines}
        self._places: dict[int, Where | None] = {}
        called = {index: segment for index, segment in enumerate(document.segments) if segment.calls and segment.graph}
        self.segments = called or {index: s for index, s in enumerate(document.segments) if s.graph}
        self.breaks = [stop for stop in document.breaks if stop.count or not called]
        self.steps = [step for index, segment in self.segments.items() for step in self._steps(index, segment)]

    def _steps(self, index: int, segment: Segment) -> Iterator[Step]:
        assert segment.graph is not None
        ran = sorted(segment.graph.kernels, key=lambda kernel: kernel.runs)  # The language that runs comes last.
        kernels = {group: kernel for kernel in ran for group in kernel.groups}
        identities = {id(kernel): fingerprint(kernel) for kernel in kernels.values()}
        groups: dict[str, list[Line]] = {}
        for line in (line for stage in segment.graph.stages if stage.name.endswith("fuse") for line in stage.lines):
            if line.id:
                groups.setdefault(line.id, []).append(line)
        for id_, lines in groups.items():
            operations = tuple(dict.fromkeys(filter(None, (_operation(line.text) for line in lines if line.parents))))
            operations = tuple(name for name in operations if name not in _FREE) or operations
            places = tuple(dict.fromkeys(filter(None, (self._place(at) for line in lines for at in line.origins))))
            if kernel := kernels.get(id_):
                yield Step(index, id_, kernel.name, identities[id(kernel)], True, operations, places)
            else:
                name = operations[0] if operations else id_.partition(":")[2]
                yield Step(index, id_, name, name, False, (), places)

    def _place(self, origin: int) -> Where | None:
        """The innermost call that is not PyTorch's own: `self.dense(x)` says more than `F.linear(...)`."""
        if origin not in self._places:
            stack = [self.document.places[at] for at in self.document.origins[origin].stack]
            telling = [place for place in stack if not re.search(r"(^|[\\/])torch[\\/]", place.filename)] or stack
            self._places[origin] = (telling[-1].filename, telling[-1].line) if telling else None
        return self._places[origin]


def fingerprint(kernel: Kernel) -> str:
    """A hash of its code, without comments and with its variables numbered in the order that they appear."""
    numbers: dict[str, str] = {}

    def numbered(found: re.Match[str]) -> str:
        return found[0] if _TYPE.fullmatch(found[0]) else numbers.setdefault(found[0], f"v{len(numbers)}")

    text = "\n".join(_COMMENT.sub("", line.text) for line in kernel.text).replace(kernel.name, "kernel")
    words = _VARIABLE.sub(numbered, re.sub(r"\b(?!tl\b|libdevice\b)(\w+)(?=[.:]\W|\.\w|: )", r"\1 ", text)).split()
    return hashlib.sha256(" ".join(words).encode(errors="replace")).hexdigest()


def _operation(text: str) -> str:
    """From "y: f32[8] = aten.add.Tensor(x, 1)" to "add"."""
    found = re.search(r"(?:= |^\s*)([A-Za-z_][\w.]*)\(", text)
    parts = found[1].split(".") if found else [""]
    return parts[1] if len(parts) > 1 else parts[0]
