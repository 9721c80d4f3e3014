"""Rewrites a cell so that it asks, before each statement, whether that statement should be compiled.

    y = model(x)      --->      try: cell.step(0)           # Runs it compiled, if it is computation.
                                except: cell.tidy(); raise
                                if cell.is_plain(0):
                                    y = model(x)

Set-up so runs in the cell's own frame, exactly as it would without us. Loops, `with`, `try` and `if` keep
their place, and the statements inside them are rewritten in the same way.
"""

from __future__ import annotations

import ast
import copy
from dataclasses import dataclass
from typing import Any

from compiler_lab.notebook.bare_loops import may_be_bare
from compiler_lab.notebook.pieces import stored_names

RUNNER = "__compiler_lab_cell__"  # A built-in name while the cell runs, which leaves the user's namespace alone.

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)


@dataclass
class Site:
    """A statement, and where it stands."""

    block: list[ast.stmt]
    index: int
    counters: frozenset[str] | None  # The names that the loops around it count with, or None outside any loop.

    @property
    def statement(self) -> ast.stmt:
        return self.block[self.index]


def rewrite(statements: list[ast.stmt]) -> tuple[list[ast.stmt], list[Site]]:
    """The new statements, and the sites that their numbers refer to. `statements` are left as they were."""
    sites: list[Site] = []
    return _block(statements, None, sites), sites


def _block(block: list[ast.stmt], counters: frozenset[str] | None, sites: list[Site]) -> list[ast.stmt]:
    first = len(sites)  # A block's statements are numbered in a row, so that a stretch is a range of numbers.
    sites += (Site(block, index, counters) for index in range(len(block)))
    rewritten: list[ast.stmt] = []
    for number, statement in enumerate(block, start=first):
        is_docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant) and not number
        if isinstance(statement, _DEFINITIONS) and counters is None:
            statement = copy.copy(statement)
            statement.decorator_list = [*statement.decorator_list, _at(statement, f"{RUNNER}.defining({number})").value]
        if is_docstring or isinstance(statement, (*_DEFINITIONS, ast.Import, ast.ImportFrom, ast.Global)):
            rewritten.append(statement)  # Always set-up, and nothing of ours may come before `from __future__`.
            continue
        step = f"try: {RUNNER}.step({number})\nexcept BaseException: {RUNNER}.tidy(); raise"
        rewritten.append(_at(statement, step))
        if isinstance(statement, ast.Expr):  # It stays an expression, so that IPython shows its value.
            choice = _at(statement, f"... if {RUNNER}.is_plain({number}) else {RUNNER}.value_of({number})")
            choice.value.body = statement.value
        else:
            choice = _at(statement, f"if {RUNNER}.is_plain({number}): pass")
            choice.body = [_compound(statement, number, counters, sites)]
        if may_be_bare(statement):
            either = _at(statement, f"if {RUNNER}.is_bare({number}): pass")
            either.body, either.orelse, choice.body = [statement], choice.body, [either]
        rewritten.append(choice)
    return rewritten


def _compound(statement: ast.AST, number: int, counters: frozenset[str] | None, sites: list[Site]) -> Any:
    """A copy of the statement, with each block inside it rewritten."""
    new = copy.copy(statement)
    if isinstance(statement, _LOOPS):
        counted = [node.target for node in ast.walk(statement) if isinstance(node, ast.AugAssign | ast.For)]
        counters = frozenset(stored_names(counted)) | (counters or frozenset())
    for name, value in ast.iter_fields(statement):
        if name in ("handlers", "cases"):
            setattr(new, name, [_compound(clause, number, counters, sites) for clause in value])
        elif name in ("body", "orelse", "finalbody"):
            setattr(new, name, _block(value, counters, sites))
    if isinstance(new, _LOOPS):
        # After a `finally`, the frame would be at the loop's last line, and IPython would point there for an error.
        iteration = _at(statement, f"with {RUNNER}.turn({number}): pass")
        iteration.body = new.body
        new.body = [iteration]
    return new


def _at(place: ast.AST, source: str) -> Any:
    """Parse one statement of ours, and give all of it the position of the user's."""
    statement = ast.parse(source).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, place)
    return statement
