"""Tiles of a loop nest that holds matrix products. Each product is a loop of its own, inside the tile:

    total: f32[128, 128] = 0
    for start in range(0, 768, 64):
        x: bf16[128, 64] = load(...);  w: bf16[64, 128] = load(...)
        total = dot(x, w, total)

Its contracted axis is one more side. It runs across the left operand's tile and down the right one's, and whatever an
operand is computed from is computed on that tile. What follows the product works on the total, as on any block.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import torch

from compiler_lab.fuse.contractions import Contractions
from compiler_lab.fuse.hidden_blocks import Limit, limits
from compiler_lab.ir import sizes
from compiler_lab.ir.loops import Loop, Scalar, Store, axis, extent, unflatten, volume
from compiler_lab.ir.sizes import Atom, Size, hint
from compiler_lab.ir.tiles import For, If, Shape, Tensor, Update, Value, Variable
from compiler_lab.prims import elementwise as e
from compiler_lab.prims.halves import is_split
from compiler_lab.prims.quick import QUICK, flushed_exp
from compiler_lab.prims.reductions import COMBINE
from compiler_lab.tile import thirds
from compiler_lab.tile.descriptors import Described, described
from compiler_lab.tile.gpu import Tiler
from compiler_lab.tile.schedule import Schedule, Side, contracted_side


class ProductTiler(Tiler):
    def __init__(self, loop: Loop, schedule: Schedule) -> None:
        super().__init__(loop, schedule)
        self.products = Contractions(loop)
        placement = self.products.placement()
        assert placement is not None
        self.batch, self.tiles = placement.batch, self.program.grid
        self.program.grid = self.all_tiles = self.tiles * volume(self.batch)
        if schedule.programs:
            self.program.grid = sizes.minimum(self.all_tiles, schedule.programs)
        self.descriptors: dict[tuple[Tensor, Shape], Value] = {}
        self.number_of: dict[Atom, int] = {}  # The side of each contracted axis.
        for along, nest in sorted({x.contracted: x for x in self.products.all}.items()):
            self.number_of[along] = len(self.sides)
            self.sides.append(contracted_side(nest, schedule))
            self.names.append("k")
            self.counters.append(along)
        for scalar, axes in self.products.axes.items():
            self.spans[scalar] = frozenset(n for n, side in enumerate(self.sides) if not axes.isdisjoint(side.axes))
        self.tile = (0, 1)  # The sides of the tile that is being worked on,
        self.level: Atom | None = None  # and the contracted axis whose loop that is in.
        self.unconverted: set[Scalar] = set()
        self.tops: dict[Scalar, Variable] = {}  # For each running maximum,
        self.rescalings: dict[Scalar, Value] = {}  # and the factor by which its latest step changes the sums so far.
        self.rare = {x: self.products.only_for(x) for x in loop.scalars if x.kind == "rarely"}
        self.sums = self._sums_of_products()

    def _sums_of_products(self) -> dict[Scalar, Scalar]:
        """The two products with a low half are only added together, and keep one total. For each, that addition."""

        def can_share(x: Scalar) -> bool:
            return x.kind == "contract" and is_split(x.node) and not x.detail.is_careful

        sums = (x for x in self.loop.scalars if x.detail is e.add and all(map(can_share, x.operands)))
        return {x: total for total in sums for x in total.operands}

    def _work_on(self, tile: Size) -> None:
        if not self.schedule.programs:
            return super()._work_on(tile)
        with self.looping(turns := For(axis("tile", self.all_tiles), tile, self.all_tiles, self.schedule.programs)):
            super()._work_on(turns.counter.expr)
        inner = [x for x in self.program.statements() if isinstance(x, For | If) and x is not turns]
        turns.is_flat = len(inner) == 1 and isinstance(inner[0], For) and isinstance(inner[0].end, int)

    def _place_the_tile(self) -> None:
        if self.batch:
            counter = axis("_batch", volume(self.batch))
            self.let(self.index(self.program_id // self.tiles), "batch", binds=counter)
            self.axes.update(zip(self.batch, unflatten(counter.expr, list(map(extent, self.batch))), strict=True))
            self.program_id %= self.tiles
        down, across = (side.tiles for side in self.sides[:2])
        if not self.row and isinstance(down, int) and (band := math.gcd(self.schedule.band, down)) > 1:
            first, column, row = unflatten(self.program_id, (down // band, across, band))
            self._count(0, (first * band + row) * self.sides[0].block)
            self._count(1, column * self.sides[1].block)
        else:
            super()._place_the_tile()

    def _shape(self, span: frozenset[int] | set[int]) -> Shape:
        return tuple(self.sides[number].block if number in span else 1 for number in self.tile)

    def _dimension(self, number: int) -> int:
        return self.tile.index(number)

    def _along(self, end: Size, step: int) -> For:
        """Only the innermost loop fetches ahead."""
        usual = set(self.products.all).difference(*self.rare.values())
        is_innermost = all(self.sides[self.number_of[x.contracted]].tiles == 1 for x in usual)
        return replace(super()._along(end, step), stages=self.schedule.stages if is_innermost else 1)

    def define(self, scalars: Iterable[Scalar]) -> None:
        here = [x for x in scalars if self.products.level(x) == self.level]
        later = set[Scalar]().union(*(self.rare[x] for x in here if x in self.rare))
        for step in self.products.in_order([x for x in here if x not in later]):
            if step[0].is_a_nest:
                self._loop(step)
            elif step[0] in self.rare:
                self._rarely(step[0], [x for x in here if x in self.rare[step[0]]])
            elif step[0] not in self.sums.values():
                super().define(step)

    def _rarely(self, choice: Scalar, needed: list[Scalar]) -> None:
        condition, unusual, usual = choice.operands
        initial = self._spread(self.values[usual], self._shape({0, 1}))
        result = self.declare(Variable("result", choice.dtype, initial.shape, choice.node, initial))
        holds: Any = self.all_of([self._mask(frozenset((0, 1))), self.values[condition]])
        holds = self.let(self._spread(self.cast(holds, torch.int32), initial.shape), "in_doubt", choice.node)
        anywhere = Value("extreme", torch.int32, (), (self._along_the_row("max", holds),), "max")
        self.body.append(branch := If(self.cast(anywhere, torch.bool)))
        with self.inside(branch.body):
            self.define(needed)
            self.body.append(Update(result, self._spread(self.values[unusual], initial.shape)))
        self.values[choice] = self.read(result)

    def apply(self, prim: e.Elementwise, *operands: Any) -> Value:
        """Subnormal numbers take three more instructions, and add nothing to a sum whose largest term is 1."""
        is_shifted = prim is QUICK[e.exp] and self.level is not None and operands[0].detail is e.sub
        return super().apply(flushed_exp if is_shifted else prim, *operands)

    def scheduled(self, scalar: Scalar) -> Value:
        if scalar.kind == "running":
            return self._advance(scalar)
        if found := self._described(scalar):
            return self._fetch(scalar, found)
        along = None if scalar in self.unconverted else self.level
        if along and (repeated := self._repeated(scalar, self.number_of[along])):
            return repeated
        value = super().scheduled(scalar)
        if scalar in self.unconverted:  # So that it can go from memory to the tensor cores without touching registers.
            zero = [self.constant(0, torch.float32)] * (len(value.operands) > 1)
            return replace(value, dtype=scalar.detail.type.dtype, operands=(*value.operands, *zero))
        return value

    def _described(self, load: Scalar) -> Described | None:
        is_asked = self.schedule.loads == "tma" and load in self.unconverted
        return described(load, [self.sides[number] for number in self.tile], self.batch) if is_asked else None

    def _fetch(self, load: Scalar, how: Described) -> Value:
        numbers, dtype = self.tile[:: -1 if how.is_transposed else 1], load.detail.type.dtype
        block = (*[1] * len(how.batch), *(self.sides[number].block for number in numbers))
        if (key := (how.tensor, block)) not in self.descriptors:
            self.descriptors[key] = Value("descriptor", dtype, block, (), how.tensor, node=load.node, label="tiles")
            self.program.body.insert(len(self.descriptors), self.descriptors[key])
        corner = (*(x.expr for x in how.batch), *(self.starts[number] for number in numbers))
        operands = (self.descriptors[key], *(self.cast(self.index(x), torch.int32) for x in corner))
        return Value("fetch", dtype, self._shape(set(self.tile)), operands, how.is_transposed)

    def _loop(self, nests: Sequence[Scalar]) -> None:
        """One loop along their axis, unless one step takes all of it."""
        along, (down, across) = nests[0].contracted, self.tile
        number, axes = self.number_of[along], [frozenset(self.sides[n].axes) for n in self.tile]
        side, inners = self.sides[number], [x for x in nests if x.kind == "inner"]
        pairs: dict[Scalar, Any] = {x: self.products.left_and_right(x, *axes) for x in nests if x not in inners}
        terms = {x: pairs[x][0] if x in pairs else x.operands[0] for x in nests}
        running = {x: self.products.running[terms[x]] for x in nests}
        maxima = dict.fromkeys(x for each in running.values() for x in each)
        self.tops |= {x: self._variable("largest", x, -math.inf, {down}) for x in maxima}
        tops = {x.operands: self.tops[x] for x in maxima}
        states = {x: tops[x.operands] for x in inners if x.detail.kind == "max" and x.operands in tops}
        summed = [x for x in nests if x not in states]
        for x in summed:
            start, span = (0, {down, across}) if x in pairs else (x.detail.init(x.dtype)[0], {down})
            if x in self.sums:
                states[x] = states[self.sums[x]] = states.get(self.sums[x]) or self._variable("total", x, start, span)
            elif side.tiles != 1 or inners or tops:
                states[x] = self._variable("total" if x in pairs else x.detail.state[0], x, start, span)

        def so_far(scalar: Scalar) -> Value:
            factors = (self.rescalings[x] for x in running[scalar])
            return reduce(partial(self.apply, e.mul), factors, self.read(states[scalar]))

        steps = For(axis("start", side.size), *self._range(nests, side), side.block, stages=self._stages(nests))
        with self.looping(steps) if side.tiles != 1 else nullcontext():
            start = steps.counter.expr if side.tiles != 1 else 0
            lefts = self._operands((down, number), start, {x: terms[x] for x in summed})
            for x in (x for x in summed if x in inners):
                step = self._along_the_row(x.detail.kind, lefts[x])
                self.body.append(Update(states[x], self.apply(COMBINE[x.detail.kind], so_far(x), step)))
            rights = self._operands((number, across), start, {x: pair[1] for x, pair in pairs.items()}) if pairs else {}
            careful = [x for x in pairs if x in states and x.detail.is_careful]
            for x in pairs:
                is_carried = x in states and x not in careful
                operands = (lefts[x], rights[x], *([so_far(x)] if is_carried else []))
                dot = Value("dot", torch.float32, self._shape({down, across}), operands, x.detail.as_tf32 or None)
                if x.detail.in_thirds:
                    dot = thirds.product(self, lefts[x], rights[x], pairs[x] != x.operands, x.node)
                if is_carried:
                    self.body.append(Update(states[x], dot))
                else:
                    self.values[x] = self.let(dot, "step" * (x in careful), x.node)
            for x in careful:  # Last, while the tensor cores work on the rest. Triton would fold a `+` into the `dot`.
                self.body.append(Update(states[x], self.fma(self.values[x], 1.0, so_far(x))))
        self.values |= {x: self.read(state) for x, state in states.items()}

    def _variable(self, label: str, scalar: Scalar, start: Any, span: set[int]) -> Variable:
        initial = self.constant(start, scalar.dtype, self._shape(span))
        return self.declare(Variable(f"{label}_so_far", initial.dtype, initial.shape, scalar.node, initial))

    def _along_the_row(self, kind: str, x: Value) -> Value:
        return Value("reduce", x.dtype, (x.shape[0], 1), (x,), kind, 1)

    def _advance(self, running: Scalar) -> Value:
        top, node = self.tops[running], running.node
        terms = self._whole(self.values[running.operands[0]], -math.inf)
        largest = self.let(self.apply(e.maximum, self.read(top), self._along_the_row("max", terms)), "largest", node)
        shift = self.let(self.apply(e.where, self.apply(e.eq, largest, -math.inf), 0.0, largest), "shift", node)
        rescaling = self.apply(running.detail, self.apply(e.sub, self.read(top), shift))
        self.rescalings[running] = self.let(rescaling, "rescaling", node)
        self.body.append(Update(top, largest))
        return shift

    def _range(self, nests: Sequence[Scalar], side: Side) -> tuple[Size, Size]:
        """The steps that can matter to some row of the tile."""
        ends: list[Size] = [0, side.size]
        found = list(limits(self.products, nests)) if self.schedule.skips and side.tiles != 1 else []
        for is_end, name, kind in ((False, "first", "min"), (True, "end", "max")):
            if own := [self._limit(limit, side, kind) for limit in found if limit.is_end == is_end]:
                tightest = reduce(partial(self.apply, e.minimum if is_end else e.maximum), own)
                counter = sizes.symbol(f"_{name}", 0, side.size, hint(side.size) * is_end)
                value = tightest if is_end else self.apply(e.quotient, tightest, side.block)
                self.let(value, name, binds=counter.atom)
                ends[is_end] = counter if is_end else counter * side.block
        return ends[0], ends[1]

    def _limit(self, limit: Limit, side: Side, kind: str) -> Value:
        dtype, place = self.program.index_dtype, self.index(limit.offset)
        if limit.value:
            given = self.values[limit.value]
            length = self.cast(self.index(side.size), given.dtype)
            near = self.apply(e.minimum, self.apply(e.maximum, given, -1), length)  # So that nothing overflows.
            place = self.apply(e.add, self.cast(near, dtype), place) if limit.offset else near
        place = Value("clamp", dtype, place.shape, (place,), index=side.size)
        return Value("extreme", dtype, (), (place,), kind) if place.shape else place

    def _stages(self, nests: Sequence[Scalar]) -> int:
        deeper = (x for y in nests for x in self.products.inside(y.operands, y.contracted) if x.is_a_nest)
        return self.schedule.stages if all(self.sides[self.number_of[x.contracted]].tiles == 1 for x in deeper) else 1

    def _operands(self, tile: tuple[int, int], start: Size, of: dict[Scalar, Scalar]) -> dict[Scalar, Value]:
        """One operand of each nest, as a whole tile. A product's has the dtype that it is multiplied in."""
        outside, along, ready = (self.tile, self.level, self.unconverted), next(iter(of)).contracted, {}
        needed = self.products.inside(list(of.values()), along)
        self.tile, self.level = tile, along
        self.unconverted = set(filter(self._is_only_multiplied, needed))
        self.starts[self.number_of[along]] = start
        if not (needed and all(map(self._described, needed)) and set(of.values()) <= set(needed)):
            self._count(self.number_of[along], start)
        self.define(needed)
        for nest, operand in of.items():
            value = self.values[operand]
            if nest.kind == "inner":
                ready[nest] = self._whole(value, nest.detail.init(nest.dtype)[0])
            elif operand in self.unconverted:
                ready[nest] = self._spread(value, self._shape(set(tile)))
            else:
                ready[nest] = self.cast(self._whole(value, 0), nest.detail.dtype)
        self.tile, self.level, self.unconverted = outside
        return ready

    def _is_only_multiplied(self, x: Scalar) -> bool:
        if x.kind != "load" or x.mask:
            return False
        users, as_it_is = [y for y in self.loop.scalars if x in y.uses], (x.detail.type.dtype, self.level)
        return all(y.kind == "contract" and (y.detail.dtype, y.contracted) == as_it_is for y in users)

    def _whole(self, value: Value, past_the_end: Any) -> Value:
        assert self.level is not None
        mask = self.masks.get(self.number_of[self.level])
        value = self.apply(e.where, mask, value, past_the_end) if mask else value
        return self._spread(value, self._shape(set(self.tile)))

    def _stores(self, stores: Sequence[Store]) -> None:
        """What is found for each row is stored once, and not for each column."""
        for store in stores:
            is_for_a_row = bool(self.sides[1].axes) and 1 not in self._span(store.index, store.uses)
            outside, self.outer = self.outer, self.outer[:1] if is_for_a_row else self.outer
            super()._stores([store])
            self.outer = outside
