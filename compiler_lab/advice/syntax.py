"""The user's source, as the rules need it: what a line calls, and the statement and the loops around it."""

from __future__ import annotations

import ast
import linecache
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from compiler_lab.capture.breaks import is_framework, is_library
from compiler_lab.ir.origin import Span
from compiler_lab.report.document import Document, SourceFile
from compiler_lab.report.fixes import parse_cell
from compiler_lab.report.sources import Program, label_of

COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_LOOPS = (ast.For, ast.While, *COMPREHENSIONS)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_CALLEE = re.compile(r"[\w.]+(?=\()")


def own_span(stack: Sequence[Span]) -> Span | None:
    """The innermost frame that the user can edit."""
    return next((span for span in reversed(stack) if not is_library(span.filename)), None)


def is_own(stack: Sequence[Span]) -> bool:
    """Whether the user's line does this itself, and not through a library that they would have to edit."""
    span = own_span(stack)
    return span is not None and all(is_framework(inner.filename) for inner in stack[stack.index(span) + 1 :])


class Syntax:
    def __init__(self, document: Document, program: Program | None) -> None:
        self.program, self._document = program, document
        self._lines: dict[str, list[str]] = {}
        self._trees: dict[str, ast.Module] = {}
        self._around: dict[tuple[str, int], list[Any]] = {}

    def name(self, filename: str) -> str:
        """The one that the report knows the file by. A terminal names a cell anew each time that it runs."""
        return self.program.filename if self.program and filename in self.program.aliases else filename

    def place(self, span: Span | None) -> tuple[str, int]:
        """For a field of the report. The file is listed there, so that its path is shortened as the others' are."""
        if span is None:
            return "", 0
        name, files = self.name(span.filename), self._document.files
        if not any(file.name == name for file in files):
            files.append(SourceFile(name, label_of(name), is_library(name)))
        return name, span.line

    def shown(self) -> Iterator[tuple[Span, str]]:
        """The user's lines that the report holds. No others may be quoted in it."""
        own = (file for file in self._document.files if not file.library)
        return ((Span(file.name, line.number), line.text) for file in own for line in file.lines)

    def lines(self, filename: str) -> list[str]:
        if (name := self.name(filename)) not in self._lines:
            is_program = self.program and name == self.program.filename
            lines = self.program.lines if self.program and is_program else linecache.getlines(name)
            self._lines[name] = [line.rstrip("\r\n") for line in lines]
        return self._lines[name]

    def text(self, span: Span) -> str:
        """Just the stretch, where its columns are known."""
        lines = [line.encode() for line in self.lines(span.filename)[span.line - 1 : span.end_line or span.line]]
        if lines and span.column is not None and span.end_column is not None:
            lines[-1] = lines[-1][: span.end_column]
            lines[0] = lines[0][span.column :]
        return b"\n".join(lines).decode(errors="replace")

    def callees(self, span: Span) -> list[str]:
        """Such as "torch.randn" or ".item": the one call that the stretch is, or else all that it holds."""
        text = self.text(span)
        with suppress(SyntaxError, ValueError, RecursionError):
            call = ast.parse(f"({text})", mode="eval").body if span.column is not None else None
            if isinstance(call, ast.Call):
                return _CALLEE.findall(f"{ast.unparse(call.func)}(")[-1:]
        return _CALLEE.findall(text)

    def tree(self, filename: str) -> ast.Module:
        if (name := self.name(filename)) not in self._trees:
            self._trees[name] = ast.Module([], [])
            with suppress(SyntaxError, ValueError, RecursionError):
                self._trees[name] = parse_cell(self.lines(name))
        return self._trees[name]

    def around(self, span: Span) -> list[Any]:
        """The statements and comprehensions that hold the line, within its function. The innermost is last."""
        if (key := (span.filename, span.line)) not in self._around:
            found: list[Any] = []
            pending: list[ast.AST] = [self.tree(span.filename)]
            for node in pending:
                if isinstance(node, _FUNCTIONS):
                    found.clear()
                elif isinstance(node, (ast.stmt, *COMPREHENSIONS)):
                    found.append(node)
                pending += (child for child in ast.iter_child_nodes(node) if holds(child, span.line))
            self._around[key] = found
        return self._around[key]

    def function(self, span: Span) -> Any:
        """The innermost definition that holds the line. None at a file's top level."""
        definitions = (x for x in ast.walk(self.tree(span.filename)) if isinstance(x, _FUNCTIONS))
        return max((x for x in definitions if holds(x, span.line)), key=lambda x: x.lineno, default=None)

    def loops(self, span: Span) -> list[Any]:
        return [node for node in self.around(span) if isinstance(node, _LOOPS)]

    def is_a_loops_head(self, span: Span) -> bool:
        return any(isinstance(loop, ast.stmt) and loop.lineno == span.line for loop in self.loops(span))

    def statement(self, span: Span) -> Any:
        return next((node for node in reversed(self.around(span)) if isinstance(node, ast.stmt)), None)


def holds(node: Any, line: int) -> bool:
    return getattr(node, "lineno", line) <= line <= getattr(node, "end_lineno", line)
