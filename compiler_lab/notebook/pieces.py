"""A stretch of a cell as a function, compiled.

    y = model(**tokenizer(text))          def <module>(tokenizer_):
    z = y.softmax(-1)             --->        global y, z
                                              y = model(**tokenizer_)
                                              z = y.softmax(-1)

The function keeps the cell's filename, lines and columns, and its globals are the cell's namespace.
"""

from __future__ import annotations

import ast
import copy
import keyword
import os
import re
from collections.abc import Callable, Iterable
from types import CodeType, FunctionType
from typing import Any

from compiler_lab.capture.callables import program_of
from compiler_lab.explaining.engines import Engine
from compiler_lab.notebook.roles import Stretch


class Piece:
    """It outlives a run of its cell, so that an unchanged cell keeps its guards."""

    def __init__(
        self, stretch: Stretch, filename: str, namespace: dict[str, Any], engine: Engine, varying: frozenset[str]
    ) -> None:
        self.stretch = stretch
        self.function = function_of(stretch, filename, namespace)
        self.inputs: tuple[Any, ...] = ()  # Those of its latest call, while its report is live.
        self.history = engine.history()
        self.fast: Callable[..., Any] = engine.compile(self.function, self.history, varying, private=True)
        self._definitions: dict[str, object] = {}

    def remember_definitions(self) -> None:
        self._definitions = self._current_definitions()

    def is_stale(self) -> bool:
        """Whether something that it inlined was redefined. That is an edit, which must not count as a recompile."""
        program = program_of(self.fast)
        if program and not program.starts:  # `reset` was called.
            return True
        now = self._current_definitions()
        return any(now.get(name) != before for name, before in self._definitions.items())

    def _current_definitions(self) -> dict[str, object]:
        codes = [self.function.__code__, *(code for segment in self.history.segments for code in segment.inlined)]
        codes += [segment.original for segment in self.history.segments]
        namespace = self.function.__globals__
        names = {name for code in codes for name in code.co_names if callable(namespace.get(name))}
        files = {code.co_filename for code in codes} - {self.function.__code__.co_filename}
        return {name: _definition(namespace[name]) for name in names} | {file: _modified(file) for file in files}


def replaced(node: ast.AST, replacements: dict[ast.AST, ast.AST]) -> Any:
    """A copy of `node` with some of the nodes inside it swapped for others, at the same places in the source."""
    return copy.deepcopy(node, {id(old): ast.copy_location(new, old) for old, new in replacements.items()})


def function_of(stretch: Stretch, filename: str, namespace: dict[str, Any]) -> FunctionType:
    parameters = _parameter_names(stretch)
    loads: dict[ast.AST, ast.AST] = {
        node: ast.Name(name, ast.Load()) for node, name in zip(stretch.hoisted, parameters, strict=True)
    }
    body = [_WithoutAnnotations().visit(replaced(node, loads)) for node in stretch.nodes]
    if isinstance(body[-1], ast.expr | ast.Expr):
        value = body[-1].value if isinstance(body[-1], ast.Expr) else body[-1]
        body[-1] = ast.copy_location(ast.Return(value), body[-1])
    if stored := sorted(set(stored_names(body))):
        body.insert(0, ast.Global(stored))
    definition: Any = ast.parse(f"def piece({', '.join(parameters)}): pass").body[0]
    for node in (definition, *definition.args.args):
        ast.copy_location(node, stretch.nodes[0])
    definition.body = body
    module = compile(ast.fix_missing_locations(ast.Module([definition], [])), filename, "exec", dont_inherit=True)
    code = next(constant for constant in module.co_consts if isinstance(constant, CodeType))
    code = code.replace(co_name="<module>", co_qualname="<module>")  # As a traceback names a cell's own code.
    return FunctionType(code, namespace)


def _parameter_names(stretch: Stretch) -> list[str]:
    """They show in graphs and kernels, so each is named after its expression: `Net().eval()` becomes `net`."""
    taken = {node.id for outer in stretch.nodes for node in ast.walk(outer) if isinstance(node, ast.Name)}
    names = []
    for node in stretch.hoisted:
        words = (word.lower() for word in re.findall(r"[^\W\d]\w*", ast.unparse(node)) if word not in ("torch", "nn"))
        name = next(words, "given")
        while name in taken or keyword.iskeyword(name):
            name += "_"
        taken.add(name)
        names.append(name)
    return names


def stored_names(nodes: Iterable[ast.AST]) -> Iterable[str]:
    for node in (inner for outer in nodes for inner in ast.walk(outer)):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            yield node.id


class _WithoutAnnotations(ast.NodeTransformer):
    """A name that is declared global cannot be annotated."""

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        return ast.copy_location(ast.Assign([node.target], node.value) if node.value else ast.Pass(), node)


def _definition(value: Any) -> object:
    """Equal for as long as calling `value` runs the same code."""
    return value.__code__ if isinstance(value, FunctionType) else id(value)


def _modified(filename: str) -> object:
    try:
        return os.stat(filename).st_mtime_ns
    except (OSError, ValueError):
        return None
