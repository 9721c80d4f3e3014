"""Tracebacks as plain Python would have given them."""

from __future__ import annotations

import ast
import inspect
import os
from itertools import islice
from pathlib import Path
from types import TracebackType

import torch

from compiler_lab.capture.breaks import GraphBreakError
from compiler_lab.stock.graphs import resumed_at

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
_DYNAMO = f"{Path(torch.__file__).parent / '_dynamo'}{os.sep}"


def without_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    """Drop Compiler Lab's frames, and keep only the innermost of the frames that stand for the cell.

    Those are the cell's own, a step's, a piece's and any that Dynamo resumes a piece in. The last has the right line.
    """
    entries: list[TracebackType] = []
    while traceback:
        code = traceback.tb_frame.f_code
        if entries and _stands_for_the_cell(traceback, entries):
            entries[:] = [_at_top_level(traceback)]
        elif not code.co_filename.startswith(_PACKAGE):
            entries.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(entries):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback


def _stands_for_the_cell(entry: TracebackType, callers: list[TracebackType]) -> bool:
    cell, *between = (caller.tb_frame.f_code.co_filename for caller in callers)
    code = entry.tb_frame.f_code
    if resumed_at(code.co_name)[0] != "<module>" or not all(filename.startswith(_DYNAMO) for filename in between):
        return False
    return _is_piece(entry) or code.co_filename == cell


def _is_piece(entry: TracebackType) -> bool:
    return bool(entry.tb_frame.f_code.co_flags & inspect.CO_OPTIMIZED)


def _at_top_level(entry: TracebackType) -> TracebackType:
    """A piece's frame is a function's, which starts in mid-cell. This gives a module's frame at the same place.

    IPython numbers a cell's lines from the code's first, and a debugger looks for the cell's names in the frame.
    """
    frame = entry.tb_frame
    if not _is_piece(entry):
        return entry
    _, last, column, end = next(islice(frame.f_code.co_positions(), entry.tb_lasti // 2, None))
    return _raised_at(entry, entry.tb_lineno or frame.f_code.co_firstlineno, last, column, end)


def at_the_break(traceback: TracebackType | None, error: GraphBreakError) -> TracebackType | None:
    """Nothing of the piece has run, so the cell's frame is still at its first statement."""
    outermost = error.stack[0] if error.stack else None
    if traceback is None or traceback.tb_next or outermost is None or outermost.function != "<module>":
        return traceback
    return _raised_at(traceback, outermost.line, outermost.end_line, outermost.column, outermost.end_column)


def _raised_at(entry: TracebackType, line: int, last: int | None, column: int | None, end: int | None) -> TracebackType:
    frame, failing = entry.tb_frame, ast.parse("raise None")
    for node in ast.walk(failing):
        vars(node).update(lineno=line, end_lineno=last or line, col_offset=column or 0, end_col_offset=end or 0)
    try:
        exec(compile(failing, frame.f_code.co_filename, "exec", dont_inherit=True), frame.f_globals)
    except TypeError as error:
        entry = (error.__traceback__ and error.__traceback__.tb_next) or entry
    return entry
