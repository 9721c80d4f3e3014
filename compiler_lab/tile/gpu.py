"""Loops and a schedule as a grid of programs. One program works on one tile, and each scalar becomes a block of values.

A row that fits in one tile stays in registers, so it is read once however many reductions follow. A longer one is swept
by a loop for each phase. A kernel that also sums columns loops over a chunk of rows.

Long rows whose length is no multiple of 8, such as a vocabulary's, start anywhere, and would be loaded an element at a
time. With aligned loads a row's tiles start at the multiple of 8 before it, and masks drop what is a neighbour's:

    memory   |. . . . . a a a|a a a a a a a a|a a b b b b b b|
    loaded    ^^^^^^^^^^^^^^^ ^^^^^^^^^^^^^^^ ^^^^^^^^^^^^^^^
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from compiler_lab.fuse.access import has_packed_weights
from compiler_lab.fuse.phases import Phase, Phases
from compiler_lab.ir import loops, sizes
from compiler_lab.ir.loops import COLUMNS, Loop, Scalar, axis, extent, unflatten
from compiler_lab.ir.sizes import Expr, Size
from compiler_lab.ir.strides import ALIGNMENT
from compiler_lab.ir.tiles import Check, For, If, Program, Shape, Store, Update, Value, Variable, Wait, common_shape
from compiler_lab.prims import elementwise as e
from compiler_lab.prims.reductions import COMBINE
from compiler_lab.tile.builder import Builder
from compiler_lab.tile.schedule import Schedule, Side, is_a_stream, sides_of

_BYTES = (torch.int8, torch.uint8)
_LEAST_REPEATED = 64  # Terms in a step. Fewer interleaved bytes are multiplied wrongly: triton-lang/triton#11691.
_LEAST_STREAMED = 1 << 20  # Bytes of an input that would only push smaller values out of the cache.
_PACKINGS = (256, 128, 64, 32, 16, 8, 4, 2)  # Terms that share an element.


class _Aligned(NamedTuple):
    address: Value  # Of a stream's elements in this tile.
    near: Value  # Whether each is in a group of 8 that holds part of this row.
    is_inside: Value  # Whether the whole tile is this row's.


class Tiler(Builder):
    def __init__(self, loop: Loop, schedule: Schedule) -> None:
        self.sides = sides_of(loop, schedule)
        self.row = self.sides[-1] if loop.reduced else None
        self.outer = self.sides[:-1] if self.row else self.sides[:]
        grid = sizes.product(side.tiles for side in self.outer)
        super().__init__(loop, schedule, grid, torch.int64 if schedule.wide_indices else torch.int32)
        self.names = [*"ji"[-len(self.outer) :], *"r" * bool(self.row)]
        # Each axis in terms of its side's counter. An address that walks memory in order is then that counter.
        self.counters = [axis(f"_{name}", side.size) for name, side in zip(self.names, self.sides, strict=True)]
        for side, counter in zip(self.sides, self.counters, strict=True):
            self.axes.update(zip(side.axes, unflatten(counter.expr, [extent(x) for x in side.axes]), strict=True))
        self.spans: dict[Scalar, frozenset[int]] = {}
        for scalar in loop.scalars:
            whole = {"scan": self.sides, "reduce": self.outer}.get(scalar.kind)
            own = self._span(0 if scalar.kind == "position" else scalar.index, scalar.uses)
            self.spans[scalar] = own if whole is None else frozenset(range(len(whole)))
        self.masks: dict[int, Value] = {}
        self.starts: dict[int, Size] = {}  # Where the tile begins, along each side.
        self.carries: dict[Scalar, Variable] = {}
        self.aligned: _Aligned | None = None
        self.is_packed = has_packed_weights(loop)

    def build(self) -> Program:
        program = axis("_program", self.program.grid)
        self.let(self.cast(Value("program", torch.int32, ()), self.program.index_dtype), "program", binds=program)
        self._work_on(program.expr)
        return self.program

    def _work_on(self, tile: Size) -> None:
        self.program_id = tile
        self._place_the_tile()
        if self.row and self.row.tiles != 1:
            self._sweeps(self.row)
        elif self.sides[0].chunk:
            self._chunk(*self.sides)
        else:
            self._load_early()
            self.define([x for x in self.loop.scalars if not (self.loop.early and x in self.values)])
            self._stores(self.loop.stores)

    def _load_early(self) -> None:
        """They are widened or unpacked after the wait, and so take fewer registers meanwhile."""
        loads, loaded = [self.loop.scalars[n] for n in self.loop.early], {}
        self.define(self.loop.needed_for(loads))
        for load in loads:
            if (value := self.scheduled(load)).op == "load":
                is_streamed = load.detail.type.bytes >= _LEAST_STREAMED and len(self.spans[load]) == len(self.sides)
                value = replace(value, dtype=load.detail.type.dtype, index=int(is_streamed))
                value = self.cast(self.let(value, "", load.node), load.dtype)
            loaded[load] = value
        self.body += [Wait()] * bool(loads)
        self.values |= {x: value if value.op == "load" else self.let(value, "", x.node) for x, value in loaded.items()}

    # The tile. Its sides are known by their numbers.

    def _place_the_tile(self) -> None:
        first, program = self.sides[0], self.program_id
        if self.sides[-1].slack:
            # As a number, and not a block, the row makes each thread load what belongs to it only once.
            self.let(self.index(program if self.row else program // self.sides[1].tiles), "j", binds=self.counters[0])
            self._name_axes(0)
            self.skew = self.let(self.index(self.sides[1].size * self.counters[0].expr % ALIGNMENT), "skew")
            if not self.row:
                self._count(1, program % self.sides[1].tiles * self.sides[1].block)
        elif len(self.outer) == 2:
            self._count(0, program // self.sides[1].tiles * first.block)
            self._count(1, program % self.sides[1].tiles * self.sides[1].block)
        elif not first.chunk:
            self._count(0, program * first.block)
        if self.row and self.row.tiles == 1:
            self._count(1, 0)

    def _count(self, number: int, start: Size) -> None:
        """Give a side's counter the places from `start` on."""
        side, name, self.starts[number] = self.sides[number], self.names[number], start
        lanes = Value("lanes", torch.int32, self._shape({number}), detail=self._dimension(number))
        lanes = self.cast(lanes, self.program.index_dtype)
        places = self.apply(e.add, self.index(start), lanes) if start != 0 else lanes
        if side.slack:
            self.aligned = self._aligned(side, start, lanes)
        counter = self.let(
            self.apply(e.sub, places, self.skew) if side.slack else places, name, None, self.counters[number]
        )
        if side.is_ragged:
            end = self.index((self.program_id + 1) * side.chunk if side.chunk else side.size)
            inside = self.apply(e.lt, counter, end)
            inside = self.apply(e.and_, self.apply(e.le, 0, counter), inside) if side.slack else inside
            self.masks[number] = self.let(inside, f"{name}_ok")
        self._name_axes(number)

    def _aligned(self, side: Side, start: Size, lanes: Value) -> _Aligned:
        def rounded_down(size: Size) -> Value:  # Spelled out, so that Triton can see that it is a multiple.
            return self.apply(e.mul, self.apply(e.quotient, self.index(size), ALIGNMENT), ALIGNMENT)

        first = side.size * self.counters[0].expr
        corner = self.apply(e.add, rounded_down(first), self.index(start))
        address = self.let(self.apply(e.add, corner, lanes), "aligned")
        near = self.let(self.apply(e.lt, address, rounded_down(first + side.size + ALIGNMENT - 1)), "near")
        is_inside = self.apply(e.and_, self.test(start - 1), self.test(side.size - side.block - start))
        return _Aligned(address, near, self.let(is_inside, "is_inside"))  # Named here, it takes 8 registers fewer.

    def _name_axes(self, number: int) -> None:
        if len(axes := self.sides[number].axes) > 1:
            indexed = (x for x in self.loop.indexed() if not (isinstance(x, loops.Store) and x.combine == COLUMNS))
            used = {atom for item in indexed for atom in sizes.atoms_in(sizes.substitute(item.index, self.axes))}
            for old in axes:
                if isinstance(value := self.axes[old], Expr) and value.atom in used:
                    self.let(self.index(value), old.name, binds=value.atom)

    def _span(self, index: Size, scalars: Sequence[Scalar]) -> frozenset[int]:
        """The sides along which a value varies."""
        symbols = sizes.symbols_of(index)
        own = frozenset(number for number, side in enumerate(self.sides) if not symbols.isdisjoint(side.axes))
        return own.union(*(self.spans[scalar] for scalar in scalars))

    def _shape(self, span: frozenset[int] | set[int]) -> Shape:
        return tuple(side.block if number in span else 1 for number, side in enumerate(self.sides))

    def _dimension(self, number: int) -> int:
        return number

    def _mask(self, span: frozenset[int], extra: Scalar | None = None) -> Value | None:
        return self.all_of(
            [*(self.masks.get(number) for number in sorted(span)), self.values[extra] if extra else None]
        )

    def _spread(self, x: Value, *shapes: Shape) -> Value:
        shape = common_shape(x.shape, *shapes)
        return x if shape == x.shape else Value("broadcast", x.dtype, shape, (x,))

    def _along(self, end: Size, step: int) -> For:
        return For(axis("start", end), 0, end, step, stages=self.schedule.stages, unrolled=self.schedule.unrolled)

    # Packed weights.

    def _value_of(self, scalar: Scalar) -> Value:
        """On the way into the tensor cores, Triton does better with a plain cast."""
        value = super()._value_of(scalar)
        widens = value.op == "cast" and value.dtype == torch.float32 and value.operands[0].dtype in _BYTES
        if widens and self.is_packed and not self.loop.contractions():
            return replace(value, detail="by bits")
        return value

    def _repeated(self, load: Scalar, number: int) -> Value | None:
        """Where neighbouring terms share an element, as weights of 4 bits do, each is loaded once, and so widely."""
        side = self.sides[number]
        if not (self.is_packed and load.kind == "load" and not load.uses) or side.slack or side.block < _LEAST_REPEATED:
            return None
        for count in (x for x in _PACKINGS if side.size % x == 0 and side.block >= x):
            word, part = axis("_word", side.size // count), axis("_part", count)
            place = {self.counters[number]: count * word.expr + part.expr}
            index = sizes.substitute(sizes.substitute(load.index, self.axes), place)
            if part in sizes.symbols_of(index) or word not in sizes.symbols_of(index):
                continue
            shape = tuple(max(length // count, 1) for length in self._shape({number}))
            lanes = self.cast(Value("lanes", torch.int32, shape, (), self._dimension(number)), self.program.index_dtype)
            words = self.let(self.apply(e.add, self.index(self.starts[number] // count), lanes), "word", binds=word)
            inside = self.apply(e.lt, words, self.index(extent(word))) if side.is_ragged else None
            mask = self.all_of([self._mask(self.spans[load] - {number}), inside])
            once = self.let(self.load(load, self.index(index), mask), "words", load.node)
            return Value("repeat", once.dtype, self._shape(self.spans[load]), (once,), count, self._dimension(number))
        return None

    # Reductions.

    def scheduled(self, scalar: Scalar) -> Value:
        if scalar.kind == "load":
            if self.aligned and is_a_stream(scalar, self.loop):
                return self.load(scalar, self.aligned.address, self.aligned.near)
            if self.row and not self.loop.contractions() and (repeated := self._repeated(scalar, 1)):
                return repeated
            mask = self._mask(self.spans[scalar], scalar.mask)
            return self.load(scalar, self._spread(self.index(scalar.index), mask.shape if mask else ()), mask)
        reduction, terms = scalar.detail, self._terms(scalar)
        if scalar.kind == "scan":
            running = Value("scan", terms.dtype, terms.shape, (terms,), reduction.kind, 1)
            carry = self.carries.get(scalar)
            return self.apply(COMBINE[reduction.kind], self.read(carry), running) if carry else running
        start = [self.constant(number, scalar.dtype, terms.shape) for number in reduction.init(scalar.dtype)]
        return self.finish(scalar, [terms] if len(start) == 1 else self.combine(scalar, start, terms))

    def _terms(self, scalar: Scalar) -> Value:
        """The operand of a reduction as a whole tile. What is past the end of the row changes no result."""
        terms = self.values[scalar.operands[0]]
        if mask := self.masks.get(1):
            terms = self.apply(e.where, mask, terms, scalar.detail.init(scalar.dtype)[0])
        return self._spread(terms, self._shape({0, 1}))

    def across(self, kind: str, x: Value, result: int) -> Value:
        scalar = self.reducing
        later = (y for y in self.loop.scalars if y.kind == "result" and (*y.operands, y.detail) == (scalar, result))
        return self.let(self._reduced(kind, x, 1), scalar.label(result), next(later, scalar).node)

    def _reduced(self, kind: str, x: Value, side: int) -> Value:
        return Value("reduce", x.dtype, self._shape({1 - side}), (x,), kind, side)

    def _sweeps(self, row: Side) -> None:
        phases = Phases(self.loop)
        for phase in phases.phases:
            self.define(phase.before)
            if phase.reductions or phase.stores:
                self._sweep(row, phase, phases.sweep(phase))
        self._stores(phases.row_stores)

    def _sweep(self, row: Side, phase: Phase, body: list[Scalar]) -> None:
        """Each lane reduces what passes through it, and the lanes are joined at the end."""
        self.carries = {x: self._state(x, {0}, "carry")[0] for x in body if x.kind == "scan"}
        states = {x: self._state(x, {0, 1}) for x in phase.reductions}
        with self.looping(statement := self._along(row.size + row.slack, row.block)):
            self._count(1, statement.counter.expr)
            self.define(body)
            for scalar, state in states.items():
                self.update_all(state, self.combine(scalar, list(map(self.read, state)), self._terms(scalar)))
            for scalar, carry in self.carries.items():
                whole = self._reduced(scalar.detail.kind, self._terms(scalar), 1)
                self.update_all([carry], self.combine(scalar, [self.read(carry)], whole))
            self._stores(phase.stores)
        for scalar, state in states.items():
            self.finish(scalar, list(map(self.read, state)))

    def _state(self, scalar: Scalar, span: set[int], label: str = "") -> list[Variable]:
        starts = [self.constant(x, scalar.dtype, self._shape(span)) for x in scalar.detail.init(scalar.dtype)]
        return [
            self.declare(Variable(label or f"{name}_so_far", start.dtype, start.shape, scalar.node, start))
            for name, start in zip(scalar.detail.state, starts, strict=True)
        ]

    def _chunk(self, rows: Side, row: Side) -> None:
        tile = self._shape({0, 1})
        self.define([x for x in self.loop.scalars if 0 not in self.spans[x]])
        sums = {
            x: self.declare(Variable("column_sums", x.value.dtype, tile, x.node, self.constant(0, x.value.dtype, tile)))
            for x in self.loop.stores
            if x.combine == COLUMNS
        }
        with self.looping(statement := self._along(rows.chunk, rows.block)):
            self._count(0, self.program_id * rows.chunk + statement.counter.expr)
            # Few programs run at once, so all loads are under way before a reduction makes the warps wait.
            body = [x for x in self.loop.scalars if 0 in self.spans[x]]
            self.define(sorted(body, key=lambda x: x.kind != "load" or bool(x.uses)))
            for store, total in sums.items():
                term = self.values[store.value]
                term = self.apply(e.where, self.masks[0], term, 0) if rows.is_ragged else term
                self.body.append(Update(total, term, combine="sum"))
            self._stores([store for store in self.loop.stores if store not in sums])
        first_row = {self.counters[0]: self.program_id * rows.chunk}
        for store, total in sums.items():
            assert store.buffer is not None
            address = self.index(sizes.substitute(sizes.substitute(store.index, self.axes), first_row))
            summed = self._reduced("sum", self.read(total), 0)
            self.body.append(
                Store(store.buffer, self._spread(address, summed.shape), summed, store.node, self.masks.get(1))
            )

    def _stores(self, stores: Sequence[loops.Store]) -> None:
        for store in stores:
            span = self._span(store.index, store.uses) | frozenset(range(len(self.outer)))
            value, mask = self.values[store.value], self._mask(span)
            if store.buffer is None:
                holds = self.apply(e.or_, value, self.apply(e.not_, mask)) if mask else value
                self.body.append(Check(holds, store.node.args[1], store.node))
            elif self.aligned and is_a_stream(store, self.loop):
                # A mask that may change within a group of 8 makes a store narrow, so only a row's end tiles have one.
                whole, part = (Store(store.buffer, self.aligned.address, value, store.node, x) for x in (None, mask))
                self.body.append(If(self.aligned.is_inside, [whole], [part]))
            else:
                address = self._spread(self.index(store.index), self._shape(span))
                self.body.append(Store(store.buffer, address, value, store.node, mask, store.combine))
