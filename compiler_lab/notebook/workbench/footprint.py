"""Which elements of each operand one program of a kernel reads and writes.

    load(x, 128 * j + r),  j = 4 * program + lanes(4),  r = lanes(128)      ->      program 2 reads x[8:12, 0:128]

It runs the integer arithmetic of the kernel's own tiles, so the picture is of the code and not of a second reading of
its schedule. Each loop becomes one more dimension of the values. On a CPU, what stands for a program is one turn of
the loops that threads share.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from compiler_lab.fuse.work import Symbols, value_of
from compiler_lab.ir.loops import Buffer
from compiler_lab.ir.names import Names, short_label
from compiler_lab.ir.sizes import Atom, Size
from compiler_lab.ir.tiles import For, If, Program, Statement, Store, Transpose, Value, operands_of
from compiler_lab.notebook.workbench.arithmetic import TILE_RANK, Arithmetic

MOST_POINTS = 1 << 21  # That one load or store is followed through.
GRID = (64, 128)  # The cells of a picture.

Box = tuple[int, int, int, int]  # Top, left, height and width, in cells.


@dataclass
class Operand:
    """It is drawn with its last dimension across, and all the others down."""

    name: str
    writes: bool
    shape: list[int]
    known: bool = True  # Otherwise its addresses depend on data.
    elements: int = 0
    ranges: list[tuple[int, int]] = field(default_factory=list)  # That enclose them, along each dimension.
    grid: tuple[int, int] = (1, 1)
    boxes: list[Box] = field(default_factory=list)


@dataclass
class Footprint:
    programs: int
    operands: list[Operand]
    partial: bool  # A loop was too long to follow to its end.


def footprint(program: Program, symbols: Symbols, number: int) -> Footprint:
    with torch.device("cpu"):
        walk = _Walk(program, symbols, number)
        names = Names()
        labels = {buffer: names.fresh(short_label(buffer.node)) for buffer in program.buffers}
        touched = sorted(walk.touched.items(), key=lambda entry: entry[0][1])
        operands = [_drawn(labels[buffer], buffer, writes, found, symbols) for (buffer, writes), found in touched]
    return Footprint(walk.programs, operands, walk.partial)


class _Walk(Arithmetic):
    def __init__(self, program: Program, symbols: Symbols, number: int) -> None:
        self.touched: dict[tuple[Buffer, bool], list[Tensor | None]] = {}
        self.partial = False
        self._seen = set[Value]()
        shared = [x for x in program.statements() if isinstance(x, For) and x.shared_by == "threads"]
        turns = [len(range(value_of(x.start, symbols), value_of(x.end, symbols), x.step)) for x in shared]
        self.programs = value_of(program.grid, symbols) * math.prod(turns)
        number = min(max(number, 0), self.programs - 1)
        super().__init__(symbols, torch.tensor(number))
        self._turn_of = {x: number // math.prod(turns[at + 1 :]) % max(turns[at], 1) for at, x in enumerate(shared)}
        self._tile = max((math.prod(value.shape) for value in program.values()), default=1)
        self._run(program.body, torch.ones([1] * TILE_RANK, dtype=torch.bool))

    def _run(self, body: Sequence[Statement], active: Tensor) -> None:
        """`active` says which turns of the loops around it get here."""
        for statement in body:
            for load in self._new_loads([statement] if isinstance(statement, Value) else operands_of(statement)):
                self._touch(load.detail, False, active, *map(self.value, load.operands[:2]))
            match statement:
                case Value(binds=Atom() as atom):
                    self.bound[atom] = self.value(statement)
                case Store(buffer, address, mask=mask):
                    self._touch(buffer, True, active, self.value(address), self.value(mask) if mask else None)
                case Transpose():
                    self._transpose(statement, active)
                case If(condition):
                    holds = self.value(condition)
                    self._run(statement.body, active if holds is None else active & holds)
                    self._run(statement.otherwise, active if holds is None else active & ~holds)
                case For(counter, start, _, step) if statement in self._turn_of:
                    self.bound[counter] = self.size(start + step * self._turn_of[statement])
                    self._run(statement.body, active)
                case For(counter, start, end, step):
                    self.bound[counter], inside = self._turns(start, end, step, active)
                    self._run(statement.body, inside)

    def _transpose(self, copy: Transpose, active: Tensor) -> None:
        down, active = self._turns(0, copy.height, 1, active)
        across, active = self._turns(0, copy.width, 1, active)
        parts: list[Any] = [self.size(copy.corner), down, across, self.size(copy.stride)]
        is_known = all(part is not None for part in parts)
        self._touch(copy.buffer, copy.writes, active, parts[0] + down + across * parts[3] if is_known else None)

    def _turns(self, start: Size, end: Size, step: int, active: Tensor) -> tuple[Tensor | None, Tensor]:
        """A loop's counter in all its turns, and where it is below the end."""
        first, last = self.size(start), self.size(end)
        if first is None or last is None:
            return None, active
        count = max(-(int((first - last).min()) // step), 1)
        most = max(MOST_POINTS // (active.numel() * self._tile), 1)
        self.partial |= count > most
        counter = first + step * torch.arange(min(count, most)).view(-1, *[1] * active.ndim)
        return counter, active & (counter < last)

    def _new_loads(self, values: Sequence[Value]) -> Iterator[Value]:
        for value in values:
            if value not in self._seen:
                self._seen.add(value)
                yield from self._new_loads(value.operands)
                yield from [value] * (value.op == "load")

    def _touch(
        self, buffer: Buffer, writes: bool, active: Tensor, address: Tensor | None, mask: Tensor | None = None
    ) -> None:
        if address is not None:
            address, active = torch.broadcast_tensors(address, active if mask is None else active & mask)
            address = address[active].long()
        self.touched.setdefault((buffer, writes), []).append(address)


def _drawn(name: str, buffer: Buffer, writes: bool, found: list[Tensor | None], symbols: Symbols) -> Operand:
    shape, strides = ([value_of(size, symbols) for size in each] for each in (buffer.type.shape, buffer.strides))
    known = [addresses for addresses in found if addresses is not None]
    operand = Operand(name, writes, shape, known=len(known) == len(found))
    rest = torch.cat(known).unique() if operand.known else torch.empty(0)
    dims = [dim for dim, size in enumerate(shape) if size != 1]
    lengths = (math.prod(shape[dim] for dim in dims[:-1]), math.prod(shape[dim] for dim in dims[-1:]))
    operand.elements, operand.grid = len(rest), (min(lengths[0], GRID[0]), min(lengths[1], GRID[1]))
    if not operand.elements:
        return operand

    at, flat = [torch.zeros_like(rest)] * len(shape), torch.zeros_like(rest)
    for dim in sorted((dim for dim in dims if strides[dim]), key=lambda dim: -strides[dim]):
        at[dim] = (rest // strides[dim]).clamp(0, shape[dim] - 1)
        rest = rest - at[dim] * strides[dim]
    operand.ranges = [(int(each.min()), int(each.max()) + 1) for each in at]
    for dim in dims:
        flat = flat * shape[dim] + at[dim]
    cells = torch.zeros(operand.grid, dtype=torch.bool)
    down, across = flat // lengths[1], flat % lengths[1]
    cells[down * operand.grid[0] // lengths[0], across * operand.grid[1] // lengths[1]] = True
    operand.boxes = boxes_of(cells)
    return operand


def boxes_of(cells: Tensor) -> list[Box]:
    """Rectangles that cover the cells that are true."""
    rows = _runs(cells.tolist())
    return [(top, left, height, width) for top, height, row in rows for left, width, is_set in _runs(row) if is_set]


def _runs(items: list[Any]) -> Iterator[tuple[int, int, Any]]:
    """Where each stretch of equal items starts, its length, and the item."""
    start = 0
    for item, run in groupby(items):
        yield start, (length := len([*run])), item
        start += length
