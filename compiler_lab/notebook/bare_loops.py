"""Loops that can meet no tensor. They run as they were written, without a question to us before each statement.

    for i in range(1_000_000):
        total += i * i

Asking takes microseconds, so such a loop would take a hundred times as long, and the report would blame it for that.
"""

from __future__ import annotations

import ast
import builtins
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from compiler_lab.capture.interpreting.values import words
from compiler_lab.notebook.guesses import contents
from compiler_lab.notebook.pieces import stored_names

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom, ast.Global, ast.Await)
_MODULES = words("bisect collections heapq itertools json math numpy random re statistics string time")
_BUILTINS = words(
    "abs all any bool chr dict divmod enumerate float int len list max min ord pow print range reversed round set "
    "sorted str sum tuple zip"
)
_SCALARS = (bool, int, float, complex, str, bytes, range, type(None))


def may_be_bare(statement: ast.stmt) -> bool:
    """By its syntax alone."""
    return isinstance(statement, ast.For | ast.While) and not any(isinstance(x, _SCOPES) for x in ast.walk(statement))


def is_bare(loop: ast.stmt, namespace: Mapping[str, Any]) -> bool:
    """Whether all that it names is plain data, or can give nothing else."""
    if not may_be_bare(loop):
        return False
    targets = stored_names([node.target for node in ast.walk(loop) if isinstance(node, ast.For)])
    names = {node.id for node in ast.walk(loop) if isinstance(node, ast.Name)}.difference(targets)
    is_plain_builtin = (name in _BUILTINS or not hasattr(builtins, name) for name in names - namespace.keys())
    return all(is_plain_builtin) and all(_is_plain(namespace[name]) for name in names & namespace.keys())


def _is_plain(value: Any, depth: int = 3) -> bool:
    kind = type(value)
    if kind is ModuleType:
        return value.__name__ in _MODULES
    if issubclass(kind, list | tuple | dict):
        return depth > 0 and all(_is_plain(each, depth - 1) for each in contents(value))
    return kind in _SCALARS or kind.__module__ == "numpy"
