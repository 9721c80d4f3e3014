"""The Verify button: does a suggested fix lose its graph break, and still give what the original gives eagerly?

The piece of the cell that broke is run twice more, each time on copies: eagerly as it was written, and
captured with the fix in place.
"""

from __future__ import annotations

import ast
import copy
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from types import CodeType, FunctionType
from typing import Any

from compiler_lab.api import compile_with
from compiler_lab.capture.history import History
from compiler_lab.notebook.patching import recompiled, running_as
from compiler_lab.notebook.pieces import Piece, function_of, stored_names
from compiler_lab.options import Options
from compiler_lab.report.agreement import difference
from compiler_lab.report.copies import functions_in, on_copies, refuse_outside_effects
from compiler_lab.report.document import Break, Fix


def verify(pieces: Sequence[Piece], stop: Break) -> str:
    fix = stop.fix
    piece = next((p for p in pieces if any(_is_same(own, stop) for own in p.history.breaks)), None)
    if fix is None or piece is None:
        raise ValueError("Verify works on a live report of a cell whose own statements call the code that broke.")
    functions = [piece.function, *functions_in(piece.history)]
    try:
        refuse_outside_effects(piece.history)
    except ValueError as why:
        raise ValueError(f"Nothing was run. {why}") from None

    expected = _outcome(piece, piece.function, functions)
    history = History()
    with _fixed(piece, functions, stop.filename, fix) as function:
        try:
            got = _outcome(piece, compile_with(function, Options(backend="eager"), history), [function, *functions])
        except ValueError as error:
            return f"The fix does not work here. {error}"
    if remaining := [own for own in history.breaks if own.line == fix.line and own.filename == stop.filename]:
        return f"The break is still there. {remaining[0].reason}"
    if mismatch := difference(got, expected):
        return f"The break is gone, but the result differs from eager: {mismatch}"
    return "Verified on copies: the break is gone, and the result matches eager."


def _is_same(captured: Any, stop: Break) -> bool:
    return (captured.line, captured.reason) == (stop.line, stop.reason)


def _outcome(piece: Piece, run: Callable[..., Any], functions: list[FunctionType]) -> dict[str, Any]:
    """Its value, and every name that it binds."""
    namespace = piece.function.__globals__
    with on_copies(functions, piece.inputs) as inputs:
        try:
            value = run(*inputs)
        except Exception as error:
            raise ValueError(f"Running it again raised {error!r}") from None
        return {"the value": value} | {name: namespace.get(name) for name in stored_names(piece.stretch.nodes)}


@contextmanager
def _fixed(piece: Piece, functions: list[FunctionType], filename: str, fix: Fix) -> Iterator[FunctionType]:
    """The piece's function with the fix in place, whether that is in the piece or in something that it calls."""
    holders = [f for f in functions if f.__code__.co_filename == filename and fix.line in _lines(f.__code__)]
    if not holders:
        raise ValueError("The function that broke no longer exists. Run the cell again.")
    if piece.function in holders:
        stretch = replace(piece.stretch, nodes=_patched(list(piece.stretch.nodes), fix))
        yield function_of(stretch, filename, piece.function.__globals__)
        return
    code = holders[0].__code__
    with running_as([f for f in holders if f.__code__ == code], recompiled(code, lambda body: _patched(body, fix))):
        yield piece.function


def _patched(block: list[Any], fix: Fix) -> list[Any]:
    """A copy of the block with the fix's statements in place of the old, all of them on the fix's first line."""
    last = fix.line + fix.before.count("\n")
    result = []
    for node in block:
        if isinstance(node, ast.stmt) and node.lineno == fix.line:
            for statement in ast.parse(textwrap.dedent(fix.after)).body:
                for inner in ast.walk(statement):
                    ast.copy_location(inner, node)
                result.append(statement)
        elif not (isinstance(node, ast.stmt) and fix.line < node.lineno <= last):
            result.append(copy.copy(node))
            for name in {"body", "orelse", "finalbody", "handlers", "cases"} & set(node._fields):
                if isinstance(getattr(node, name), list):
                    setattr(result[-1], name, _patched(getattr(node, name), fix))
    return result


def _lines(code: CodeType) -> set[int | None]:
    return {line for _, _, line in code.co_lines()}
