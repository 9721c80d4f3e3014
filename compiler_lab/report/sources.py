"""The table of places and origins that lines refer to, and a copy of the source behind them.

The copy is taken when the report is made, so later edits do not change it. A cell or script is kept
whole. Of any other file only the functions that capture went through are kept.
"""

from __future__ import annotations

import linecache
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType

from compiler_lab.capture.breaks import is_library
from compiler_lab.ir import origin as ir
from compiler_lab.report.colours import colour_python
from compiler_lab.report.document import Origin, Place, SourceFile, SourceLine

_CELL_NAME = re.compile(r"<ipython-input-(\d+)|[\\/]ipykernel_\d+[\\/]\d+\.py$")


@dataclass
class Program:
    """The cell or script that a report is about."""

    filename: str
    label: str
    lines: list[str]
    plain: set[int] = field(default_factory=set)  # Numbers of the lines that were set-up.
    aliases: set[str] = field(default_factory=set)  # The filenames that earlier runs of this cell had.


class Sources:
    def __init__(self, program: Program | None) -> None:
        self.program = program
        self.places: dict[Place, int] = {}
        self.origins: dict[Origin, int] = {}
        self._known: dict[ir.Origin, int] = {}
        self._wanted: defaultdict[str, set[int]] = defaultdict(set)
        if program:
            self._wanted[program.filename].update(range(1, len(program.lines) + 1))

    def name_of(self, filename: str) -> str:
        return self.program.filename if self.program and filename in self.program.aliases else filename

    def keep(self, filename: str, first: int, last: int | None = None) -> str:
        """Have these lines copied, and return the name that their file goes by."""
        filename = self.name_of(filename)
        self._wanted[filename].update(range(first, (last or first) + 1))
        return filename

    def keep_function(self, code: CodeType) -> str:
        last = max((end for _, end, _, _ in code.co_positions() if end), default=None)
        filename = self.keep(code.co_filename, code.co_firstlineno, last)
        if self.program and filename == self.program.filename:  # Defining it was set-up, but its body was compiled.
            self.program.plain.difference_update(range(code.co_firstlineno, (last or 0) + 1))
        return filename

    def place(self, span: ir.Span) -> int:
        place = Place(self.keep(span.filename, span.line, span.end_line), span.line, span.function)
        return self.places.setdefault(place, len(self.places))

    def origin_indices(self, origins: Iterable[ir.Origin]) -> tuple[int, ...]:
        return tuple(dict.fromkeys(self._origin(origin) for origin in origins))

    def _origin(self, origin: ir.Origin) -> int:
        if origin not in self._known:
            stack = tuple(map(self.place, origin.stack))
            entry = Origin(stack, origin.module, origin.variable, origin.operation, origin.backward)
            self._known[origin] = self.origins.setdefault(entry, len(self.origins))
        return self._known[origin]

    def text_of(self, filename: str) -> list[str]:
        if self.program and filename == self.program.filename:
            return self.program.lines
        return [line.rstrip("\r\n") for line in linecache.getlines(filename)]

    def files(self) -> list[SourceFile]:
        """The user's own come first, then those with the most lines of tensor work: a model before its plumbing."""
        places = list(self.places)
        working = {places[at] for origin in self.origins if len(origin.stack) > 1 for at in origin.stack}
        weights = Counter(place.filename for place in working)
        files = [self._file(name, wanted) for name, wanted in self._wanted.items()]
        files.sort(key=lambda file: (not file.lines, file.library, file.library and -weights[file.name]))
        return files

    def _file(self, filename: str, wanted: set[int]) -> SourceFile:
        program = self.program if self.program and filename == self.program.filename else None
        file = SourceFile(filename, program.label if program else label_of(filename), is_library(filename))
        file.is_cell = file.label == "Cell" or bool(_CELL_NAME.search(filename))
        text = self.text_of(filename)
        for stretch in _stretches(sorted(number for number in wanted if 1 <= number <= len(text))):
            lines = [text[number - 1] for number in stretch]
            for number, line, colours in zip(stretch, lines, colour_python(lines), strict=True):
                file.lines.append(SourceLine(number, line, program is not None and number in program.plain, colours))
        return file


def _stretches(numbers: list[int]) -> list[list[int]]:
    stretches: list[list[int]] = []
    for number in numbers:
        if not stretches or stretches[-1][-1] != number - 1:
            stretches.append([])
        stretches[-1].append(number)
    return stretches


def label_of(filename: str) -> str:
    if cell := _CELL_NAME.search(filename):
        return f"Cell {cell[1]}" if cell[1] else "Earlier cell"
    path = Path(filename)
    return f"{path.parent.name}/{path.name}" if path.name == "__init__.py" else path.name
