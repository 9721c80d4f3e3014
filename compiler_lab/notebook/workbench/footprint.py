"""Which elements of each operand one program of a kernel reads and writes.

    load(x, 128 * j + r),  j = 4 * program + lanes(4),  r = lanes(128)      ->      program 2 reads x[8:12, 0:128]

It runs the integer arithmetic of the kernel's own tiles, so the picture is of the code and not of a second reading of
its schedule. Each loop becomes one more dimension of the values. On a CPU, what stands for a program is one turn of
the loops that threads share.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from compiler_lab.fuse.work import Symbols, value_of
from compiler_lab.ir.loops import Buffer
from compiler_lab.ir.names import Names, short_label
from compiler_lab.ir.sizes import Atom, Size, terms_of
from compiler_lab.ir.tiles import For, If, Program, Statement, Store, Transpose, Value, operands_of
from compiler_lab.prims.elementwise import and_

MOST_POINTS = 1 << 21  # That one load or store is followed through.
_GRID = (64, 128)  # The cells of a picture.
_TILE_RANK = 4  # The dimensions of loops come before this many, which are left for a tile's own.
_OF_ATOMS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "//": operator.floordiv,
    "%": operator.mod,
    "min": torch.minimum,
    "max": torch.maximum,
}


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
    boxes: list[tuple[int, int, int, int]] = field(default_factory=list)  # Top, left, height and width, in cells.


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


class _Walk:
    """A value that depends on data is None. A mask of that kind is taken to hold."""

    def __init__(self, program: Program, symbols: Symbols, number: int) -> None:
        self.touched: dict[tuple[Buffer, bool], list[Tensor | None]] = {}
        self.partial = False
        self._symbols, self._seen = symbols, set[Value]()
        self._values: dict[Value, Tensor | None] = {}
        self._bound: dict[Atom, Tensor | None] = {}
        shared = [x for x in program.statements() if isinstance(x, For) and x.shared_by == "threads"]
        turns = [len(range(value_of(x.start, symbols), value_of(x.end, symbols), x.step)) for x in shared]
        self.programs = value_of(program.grid, symbols) * math.prod(turns)
        self._number = min(max(number, 0), self.programs - 1)
        self._turn_of = {
            x: self._number // math.prod(turns[at + 1 :]) % max(turns[at], 1) for at, x in enumerate(shared)
        }
        self._tile = max((math.prod(value.shape) for value in program.values()), default=1)
        self._run(program.body, torch.ones([1] * _TILE_RANK, dtype=torch.bool))

    def _run(self, body: Sequence[Statement], active: Tensor) -> None:
        """`active` says which turns of the loops around it get here."""
        for statement in body:
            for load in self._new_loads([statement] if isinstance(statement, Value) else operands_of(statement)):
                self._touch(load.detail, False, active, *map(self._value, load.operands))
            match statement:
                case Value(binds=Atom() as atom):
                    self._bound[atom] = self._value(statement)
                case Store(buffer, address, mask=mask):
                    self._touch(buffer, True, active, self._value(address), self._value(mask) if mask else None)
                case Transpose():
                    self._transpose(statement, active)
                case If(condition):
                    holds = self._value(condition)
                    self._run(statement.body, active if holds is None else active & holds)
                    self._run(statement.otherwise, active if holds is None else active & ~holds)
                case For(counter, start, _, step) if statement in self._turn_of:
                    self._bound[counter] = self._size(start + step * self._turn_of[statement])
                    self._run(statement.body, active)
                case For(counter, start, end, step):
                    self._bound[counter], inside = self._turns(start, end, step, active)
                    self._run(statement.body, inside)

    def _transpose(self, copy: Transpose, active: Tensor) -> None:
        down, active = self._turns(0, copy.height, 1, active)
        across, active = self._turns(0, copy.width, 1, active)
        parts: list[Any] = [self._size(copy.corner), down, across, self._size(copy.stride)]
        is_known = all(part is not None for part in parts)
        self._touch(copy.buffer, False, active, parts[0] + down + across * parts[3] if is_known else None)

    def _turns(self, start: Size, end: Size, step: int, active: Tensor) -> tuple[Tensor | None, Tensor]:
        """A loop's counter in all its turns, and where it is below the end."""
        first, last = self._size(start), self._size(end)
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

    def _value(self, value: Value) -> Tensor | None:
        if value not in self._values:
            self._values[value] = self._compute(value)
        return self._values[value]

    def _compute(self, value: Value) -> Tensor | None:
        match value.op:
            case "constant":
                return torch.tensor(value.detail, dtype=value.dtype)
            case "program":
                return torch.tensor(self._number)
            case "lanes":
                return torch.arange(math.prod(value.shape)).view(value.shape)
            case "index" | "test":
                size = self._size(value.index)
                return size >= 0 if size is not None and value.op == "test" else size
            case "apply" | "cast" | "broadcast" | "clamp":
                operands: list[Any] = [*map(self._value, value.operands)]
                if value.detail is and_ and value.dtype == torch.bool:
                    operands = [torch.tensor(True) if x is None else x for x in operands]
                if any(x is None for x in operands):
                    return None
                if value.op == "clamp":
                    return operands[0].clamp(0, value_of(value.index, self._symbols))  # type: ignore[no-any-return]
                return (value.detail.reference(*operands) if value.op == "apply" else operands[0]).to(value.dtype)  # type: ignore[no-any-return]
        return None

    def _size(self, size: Size) -> Tensor | None:
        total = torch.tensor(0)
        for monomial, coefficient in terms_of(size).items():
            factors: list[Any] = [*map(self._atom, monomial)]
            if any(factor is None for factor in factors):
                return None
            total = total + math.prod(factors, start=coefficient)
        return total

    def _atom(self, atom: Atom) -> Tensor | None:
        if atom.kind == "symbol":
            return self._bound[atom] if atom in self._bound else torch.tensor(value_of(atom.expr, self._symbols))
        a, b = map(self._size, atom.args)
        return None if a is None or b is None else _OF_ATOMS[atom.kind](a, b)


def _drawn(name: str, buffer: Buffer, writes: bool, found: list[Tensor | None], symbols: Symbols) -> Operand:
    shape, strides = ([value_of(size, symbols) for size in each] for each in (buffer.type.shape, buffer.strides))
    known = [addresses for addresses in found if addresses is not None]
    operand = Operand(name, writes, shape, known=len(known) == len(found))
    rest = torch.cat(known).unique() if operand.known else torch.empty(0)
    dims = [dim for dim, size in enumerate(shape) if size != 1]
    lengths = (math.prod(shape[dim] for dim in dims[:-1]), math.prod(shape[dim] for dim in dims[-1:]))
    operand.elements, operand.grid = len(rest), (min(lengths[0], _GRID[0]), min(lengths[1], _GRID[1]))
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
    for top, height, row in _runs(cells.tolist()):
        operand.boxes += [(top, left, height, width) for left, width, is_touched in _runs(row) if is_touched]
    return operand


def _runs(items: list[Any]) -> Iterator[tuple[int, int, Any]]:
    """Where each stretch of equal items starts, its length, and the item."""
    start = 0
    for item, run in groupby(items):
        yield start, (length := len([*run])), item
        start += length
