"""Tracebacks as plain Python would have given them."""

from __future__ import annotations

import inspect
import os
from pathlib import Path
from types import TracebackType

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"


def without_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    """Drop Compiler Lab's frames, and keep only the innermost of the frames that stand for the cell.

    There are up to three of those: the cell's own, a step's and a piece's. The last has the right line.
    """
    entries: list[TracebackType] = []
    while traceback:
        code = traceback.tb_frame.f_code
        if len(entries) == 1 and code.co_name == "<module>" and _same_cell(entries[0], traceback):
            entries[0] = traceback
        elif not code.co_filename.startswith(_PACKAGE):
            entries.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(entries):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback


def _same_cell(outer: TracebackType, inner: TracebackType) -> bool:
    code = inner.tb_frame.f_code
    is_piece = bool(code.co_flags & inspect.CO_OPTIMIZED)
    return is_piece or code.co_filename == outer.tb_frame.f_code.co_filename
