"""The statements of a cell that Verify runs, before and after a fix: a piece's, and any more that the fix takes in."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from typing import Any

from compiler_lab.notebook.calls import Purpose
from compiler_lab.notebook.pieces import Piece
from compiler_lab.notebook.reading import Reader, every
from compiler_lab.notebook.roles import Stretch, fits_in_function
from compiler_lab.report.document import Fix


@dataclass
class Region:
    stretch: Stretch
    cell: ast.Module

    def line_that_reads(self, name: str) -> int | None:
        """The first one outside the region."""
        inside = range(_place(self.stretch.nodes[0])[0], _last_line(self.stretch.nodes[-1]) + 1)
        reads = (node for node in ast.walk(self.cell) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load))
        return min((node.lineno for node in reads if node.id == name and node.lineno not in inside), default=None)


def regions(piece: Piece, old: ast.Module, new: ast.Module, fix: Fix) -> tuple[Region, Region]:
    """`new` is the cell's text with the fix made, parsed afresh."""
    nodes, grown = piece.stretch.nodes, fix.after.count("\n") - fix.before.count("\n")
    start, last = _place(nodes[0]), max(_last_line(nodes[-1]), fix.line + fix.before.count("\n"))
    before, after = _statements(old, start, last), _statements(new, start, last + grown)
    reader = Reader(piece.function.__globals__)
    for statement in before[len(nodes) :]:
        purposes = {part.purpose for part in every(reader.read(statement)[1])}
        if purposes & {Purpose.SET_UP, Purpose.DRIVER, Purpose.MODEL} or not fits_in_function(statement):
            raise ValueError(f"Nothing was run. The fix takes in line {statement.lineno}, which may have an effect.")
    return Region(_stretch(before, piece), old), Region(_stretch(after, piece), new)


def _statements(cell: ast.Module, start: tuple[int, int], last: int) -> list[ast.stmt]:
    for block in (value for node in ast.walk(cell) for _, value in ast.iter_fields(node) if isinstance(value, list)):
        statements = [node for node in block if isinstance(node, ast.stmt)]
        if any(_place(statement) == start for statement in statements):
            return [statement for statement in statements if start <= _place(statement) and statement.lineno <= last]
    raise ValueError("Only a part of this statement was compiled, so it cannot be run again on its own.")


def _stretch(statements: list[ast.stmt], piece: Piece) -> Stretch:
    """What the piece was given is given again. One that the fix has changed is evaluated, and its old value unused."""
    candidates = sorted((node for node in ast.walk(statements[0]) if isinstance(node, ast.expr)), key=_place)
    hoisted: list[ast.AST] = []
    for given in piece.stretch.hoisted:
        same = (node for node in candidates if node not in hoisted and ast.dump(node) == ast.dump(given))
        hoisted.append(next(same, given))
    return Stretch(statements, hoisted)


def _place(node: Any) -> tuple[int, int]:
    return node.lineno, node.col_offset


def _last_line(node: Any) -> int:
    return int(node.end_lineno)
