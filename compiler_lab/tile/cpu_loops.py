"""The loops of a CPU's kernel, with their loads and stores: threads share the outer ones, and lanes the innermost.

The C++ compiler ends a loop with single elements. Where that would be much of the work, the schedule spells the lanes
out, and the last vector is masked. It may also peel that vector off, and any borders, so that the rest is plain.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch

from compiler_lab.fuse.access import is_tiny, ordered_axes, short_axis
from compiler_lab.fuse.phases import used_by, varying_along
from compiler_lab.ir import loops, sizes
from compiler_lab.ir.loops import COLUMNS, Loop, Scalar, axis, extent, stride_along, volume
from compiler_lab.ir.sizes import Atom, Size, hint
from compiler_lab.ir.tiles import Check, For, Store, Transpose, Update, Value, Variable
from compiler_lab.prims import elementwise as e
from compiler_lab.tile import cpu_stages
from compiler_lab.tile.builder import Builder
from compiler_lab.tile.cpu_borders import Middle, Piece, pieces_of
from compiler_lab.tile.schedule import Schedule

_PADDING = 16  # After each row of a transposed tile, so that rows do not evict each other from the cache.
_STRETCH = 128
_MANY = 8  # Of so many blocks, only the last is ragged, and it counts for little.
_PAST_THE_END = 1  # What a masked lane reads. With 0, a logarithm or a power would take the library's slow path.


class Loops(Builder):
    def __init__(self, loop: Loop, schedule: Schedule) -> None:
        super().__init__(loop, schedule, 1, torch.int64)
        self.short = [] if schedule.cut or schedule.lanes else list(filter(None, [short_axis(loop)]))
        self.blocks = {x: block for x, block in zip(self._sides(), schedule.blocks, strict=False) if block}
        self.starts = {x: axis(f"{x.name}_block", extent(x)) for x in self.blocks}
        self.ends: dict[Atom, Size] = {}
        self.in_columns = bool(loop.reduced and self.blocks)
        self.width = schedule.blocks[0] if self.in_columns else schedule.lanes  # Of an array of running results.
        self.lane = axis("_lane" if self.in_columns else "lane", self.width or 1)
        self.middle: Middle | None = None  # While the middle of the innermost loop is being written.
        self.at = (self.index(self.lane.expr),) if self.width else ()  # Where a running result is in its array.
        self.along: Atom | None = None  # The axis that lanes share, inside its loop.
        self.is_live: Value | None = None  # Whether a lane is short of its loop's end, where some are not.
        self.masked: set[Scalar] = set()  # The scalars that then differ between lanes.
        self.ordered, self.along_lanes = ordered_axes(loop), varying_along(loop, loop.outer[-1:])
        self.tiles: dict[Scalar | loops.Store, tuple[Variable, tuple[Value, ...]]] = {}  # Those that are transposed.
        self.positions: list[Scalar] = []  # Those that an array holds for each lane.

    def _sides(self) -> list[Atom]:
        """The axes that may be cut into blocks. Vector lanes share the last, unless they share a row."""
        outer, cut = [x for x in self.loop.outer if x not in self.short], self.schedule.cut
        sides = [outer[cut - 1], outer[-1]] if cut else outer[-1:]
        return sides[::-1] if self.schedule.flipped else sides

    @contextmanager
    def _shared_loops(self, axes: Sequence[Atom]) -> Iterator[None]:
        """The loops that threads may share: over `axes`, then over the blocks."""
        statements = [For(x, 0, extent(x)) for x in axes]
        statements += [For(self.starts[x], 0, extent(x), block) for x, block in self.blocks.items()]
        excess = volume((*self.loop.outer, *self.loop.reduced)) - self.schedule.threads_from
        for statement, along in zip(statements, (*axes, *self.blocks), strict=True):
            if along in self.ordered or (isinstance(excess, int) and excess < 0):
                break
            statement.shared_by = "threads"
            statement.only_if = (
                self.test(excess) if statement is statements[0] and not isinstance(excess, int) else None
            )
        with ExitStack() as stack:
            for statement in statements:
                stack.enter_context(self.looping(statement))
            for x, block in self.blocks.items():
                self.ends[x] = self.starts[x].expr + block
                if extent(x) % block != 0:
                    end = axis(f"_{x.name}_end", extent(x) + 1)
                    self.let(self.index(sizes.minimum(self.ends[x], extent(x))), f"{x.name}_end", binds=end)
                    self.ends[x] = end.expr
            yield

    def _range(self, along: Atom) -> For:
        return For(along, self.starts[along].expr if along in self.starts else 0, self.ends.get(along, extent(along)))

    @contextmanager
    def _loops(self, axes: Sequence[Atom], is_unrolled: bool = False) -> Iterator[None]:
        with ExitStack() as stack:
            for x in axes:
                stack.enter_context(
                    self.looping(replace(self._range(x), unrolled=hint(extent(x)) if is_unrolled else 1))
                )
            yield

    def _innermost(
        self,
        axes: Sequence[Atom],
        scalars: Sequence[Scalar],
        results: Iterable[Scalar],
        stores: Sequence[loops.Store],
        use: Callable[[], None] = lambda: None,
        in_lanes: bool = True,
        reductions: Sequence[tuple[str, Variable]] = (),
    ) -> None:
        """The loop over the one of `axes`, if there is one. It defines `scalars`, for `use` to take their `results`."""

        def finish() -> None:
            use()
            self._stores(stores)

        if not (axes and in_lanes):
            with ExitStack() as stack:
                for x in axes:
                    stack.enter_context(self._loops([x], is_unrolled=is_tiny(x)))
                    self._find_the_column(x)
                stack.enter_context(self._loops(self.short, is_unrolled=True))
                self.define(scalars)
                finish()
            return
        self.along, wanted = axes[0], [*results, *used_by(stores)]
        for piece in pieces_of(self.loop, self.schedule, self._range(self.along)):
            self.middle = piece.middle
            stages = self._stages(piece, scalars, wanted)
            with (
                self._fetching(piece.range, scalars, stages, piece.is_whole) as (part, arrays),
                self._lanes(piece, part, reductions),
                self._loops(self.short, is_unrolled=True),
            ):
                self._recall(arrays, self.index(self.along.expr - part.start))
                self.define(cpu_stages.needed(scalars, wanted, arrays))
                finish()
        self.along = self.middle = None

    def _stages(self, piece: Piece, scalars: Sequence[Scalar], results: list[Scalar]) -> list[list[Scalar]]:
        if piece.is_single or self.short:
            return []
        along, lanes = piece.range.counter, self.schedule.lanes
        awkward = self._awkward(along)
        is_held_up = any(map(cpu_stages.is_heavy, scalars)) and cpu_stages.is_hard(awkward.intersection(scalars), along)
        early = cpu_stages.fetched_first(scalars, results, awkward, along) if lanes or is_held_up else []
        is_mostly_whole = piece.is_whole or hint(extent(along)) >= _MANY * self.blocks.get(along, math.inf)
        is_staged = self.schedule.staged and is_mostly_whole  # A stage ends with single elements.
        return [early, *(cpu_stages.links(scalars, results, early) if is_staged else ())]

    def index(self, size: Size) -> Value:
        return super().index(self.middle.simplified(size) if self.middle else size)

    def test(self, size: Size) -> Value:
        return super().test(self.middle.tested(size) if self.middle else size)

    def _find_the_column(self, along: Atom) -> None:
        if self.in_columns:
            self.let(self.index(along.expr - self.starts[along].expr), "lane", binds=self.lane)
            for position in self.positions:
                self.let(self.values[position], "at", position.node, *sizes.symbols_of(position.index))

    def _scatter(self, along: Atom, scalars: Sequence[Scalar], costly: list[Scalar]) -> None:
        """The innermost loop, whose stores go one by one. Their `costly` values are made first, in vectors."""
        stores = self.loop.stores
        fetched = cpu_stages.fetched_first(cpu_stages.needed(scalars, costly), [], self._awkward(along), along)
        with (
            self._fetching(self._range(along), scalars, [fetched, costly]) as (part, arrays),
            self.looping(part),
        ):
            self._recall(arrays, self.index(along.expr - part.start))
            self.define(cpu_stages.needed(scalars, used_by(stores), arrays))
            self._stores(stores)

    @contextmanager
    def _lanes(self, piece: Piece, part: For, reductions: Sequence[tuple[str, Variable]]) -> Iterator[None]:
        """The loop over a part of that piece. If lanes are spelled out, it goes a vector at a time."""
        along, lanes = part.counter, self.schedule.lanes
        if not lanes:
            with self.looping(replace(part, body=[], shared_by="lanes", reductions=reductions)):
                self._find_the_column(along)
                yield
            return
        first, lane = axis(f"{along.name}_first", extent(along)), axis("k", lanes) if self.in_columns else self.lane
        with (
            self.looping(For(first, part.start, part.end, lanes)),
            self._from(first.expr, For(lane, 0, 1 if piece.is_single else lanes, is_narrow=True), along),
        ):
            if not (piece.is_whole or piece.is_single):
                # GCC cannot see through a clamp. With a count that it knew, it would take the lanes in turn.
                count = Value("clamp", torch.int64, (), (self.index(part.end - first.expr),), index=lanes)
                self.masked = cpu_stages.changing(self.loop, along)
                numbers = (self.cast(x, torch.int32) for x in (self.index(lane.expr), count))
                self.is_live = self.let(self.apply(e.lt, *numbers), "live")
            yield
        self.masked, self.is_live = set(), None

    @contextmanager
    def _from(self, start: Size, steps: For, along: Atom) -> Iterator[None]:
        """A loop in lanes, in which the axis is that many steps past `start`."""
        with self.looping(replace(steps, shared_by="lanes")):
            self.let(self.index(start + steps.counter.expr), along.name, binds=along)
            self._find_the_column(along)
            yield

    def _awkward(self, along: Atom) -> set[Scalar | loops.Store]:
        return cpu_stages.irregular(self.loop, along, self.middle) - {*self.tiles}

    @contextmanager
    def _fetching(
        self, whole: For, scalars: Sequence[Scalar], stages: list[list[Scalar]], is_whole: bool = True
    ) -> Iterator[tuple[For, dict[Scalar, Variable]]]:
        """Gives each stretch of the loop, with the values of `stages` in arrays. Each stage has a loop of its own.

        A stretch is long, since a vector is slow to read just after its elements were written one by one.
        """
        along, lanes, early = whole.counter, self.schedule.lanes or 1, [x for stage in stages for x in stage]
        length, most = self.blocks.get(along, whole.end - whole.start), max(_STRETCH, lanes)
        with ExitStack() as stack:
            if early and not (isinstance(length, int) and length <= most):
                start = axis(f"{along.name}_stretch", extent(along))
                stack.enter_context(self.looping(For(start, whole.start, whole.end, most)))
                whole, length = For(along, start.expr, sizes.minimum(start.expr + most, whole.end)), most
            room, count = -(-hint(length) // lanes) * lanes, whole.end - whole.start
            arrays, step = {x: self._array(x, "fetched", room) for x in early}, axis("step", room)
            if early and not is_whole:
                with self.looping(For(step, 0, lanes, shared_by="lanes")):
                    at = (self.index(sizes.maximum(count - 1, 0) // lanes * lanes + step.expr),)
                    self.body += [Update(x, self.constant(_PAST_THE_END, x.dtype), at) for x in arrays.values()]
            known: dict[Scalar, Variable] = {}
            for stage in filter(None, stages):
                with self._from(whole.start, For(step, 0, count), along):
                    self._recall(known, self.index(step.expr))
                    self.define(cpu_stages.needed(scalars, stage, known))
                    self._remember(made := {x: arrays[x] for x in stage}, self.index(step.expr))
                known |= made
            yield whole, arrays

    # Arrays on the stack.

    @contextmanager
    def _transposing(self, sides: Sequence[Atom]) -> Iterator[None]:
        """Tiles that lie the other way round go through the stack, so that the loops read and write in order."""
        copies = self._transposes(*sides) if self.schedule.loads == "transposed" else []
        self.body += [copy for copy in copies if not copy.writes]
        yield
        self.body += [copy for copy in copies if copy.writes]

    def _transposes(self, down: Atom, across: Atom) -> list[Transpose]:
        starts, copies = {x: self._range(x).start for x in (down, across)}, []
        crossing = [x for x in self.loop.indexed() if cpu_stages.can_transpose(x, down, across)]
        for item in crossing[-cpu_stages.MOST_TRANSPOSED :]:
            buffer, step = cpu_stages.buffer_of(item), stride_along(item.index, across)
            lengths = (self.blocks.get(down) or hint(extent(down)), self.blocks[across] + _PADDING)
            tile = self.declare(Variable("tile", buffer.type.dtype, (), item.node, lengths=lengths))
            height, width = (self._range(x).end - start for x, start in starts.items())
            corner = sizes.substitute(item.index, starts)
            copies.append(Transpose(tile, buffer, corner, step or 0, height, width, isinstance(item, loops.Store)))
            self.tiles[item] = tile, tuple(self.index(x.expr - start) for x, start in starts.items())
        return copies

    def _array(self, scalar: Scalar, suffix: str, *lengths: int) -> Variable:
        label = f"{scalar.label() or scalar.node.label}_{suffix}"
        is_widened = suffix in ("fetched", "lanes") and scalar.dtype.itemsize < 4  # See `cpu_stages.irregular`.
        dtype = torch.int32 if is_widened else scalar.dtype
        return self.declare(Variable(label, dtype, (), scalar.node, lengths=lengths))

    def _remember(self, arrays: dict[Scalar, Variable], *at: Value) -> None:
        self.body += [
            Update(array, self.cast(self.values[scalar], array.dtype), at) for scalar, array in arrays.items()
        ]

    def _recall(self, arrays: dict[Scalar, Variable], *at: Value) -> None:
        self.values |= {scalar: self.cast(self.read(array, *at), scalar.dtype) for scalar, array in arrays.items()}
        self.positions += [x for x in arrays if x.kind == "position"]

    # Loads and stores.

    def scheduled(self, scalar: Scalar) -> Value:
        address, mask = self._address_and_mask(scalar)
        tile, at = self.tiles.get(scalar, (None, ()))
        if scalar not in self.masked:
            return self.read(tile, *at) if tile else self.load(scalar, address, mask)
        if tile:
            return self.apply(e.where, self.is_live, self.read(tile, *at), _PAST_THE_END)
        operands: Any = (address, self.all_of([self.is_live, mask]), self.constant(_PAST_THE_END, scalar.dtype))
        return Value("load", scalar.dtype, (), operands, scalar.detail)

    def _address_and_mask(self, load: Scalar) -> tuple[Value, Value | None]:
        """A mask that all lanes share sends them to the start of the buffer instead, where any value will do."""
        mask = self.values[load.mask] if load.mask else None
        if mask and self.along and stride_along(load.index, self.along) == 1:
            is_shared = cpu_stages.changing(self.loop, self.along).isdisjoint(load.uses)
            if is_shared and sizes.surely_within(self.along.expr, load.detail.type.reach):
                start = self.apply(e.mul, self.cast(mask, torch.int64), self.index(load.index - self.along.expr))
                return self.apply(e.add, start, self.index(self.along.expr)), None
        return self.index(load.index), mask

    def _stores(self, stores: Sequence[loops.Store]) -> None:
        for store in stores:
            self._store(store, self.values[store.value])

    def _store(self, store: loops.Store, value: Value) -> None:
        address = self.index(store.index)
        if store.buffer is None:
            holds = self.apply(e.or_, value, self.apply(e.not_, self.is_live)) if self.is_live else value
            self.body.append(Check(holds, store.node.args[1], store.node))
        elif store in self.tiles:
            self.body.append(Update(self.tiles[store][0], value, self.tiles[store][1]))
        elif store.combine == COLUMNS:  # A chunk's first row starts the sum.
            is_later = self.test(sum(x.expr for x in self.loop.chunk_axes()) - 1)
            mask = self.all_of([is_later, self.is_live]) or is_later
            so_far = Value("load", value.dtype, (), (address, mask), store.buffer)
            self.body.append(Store(store.buffer, address, self.apply(e.add, so_far, value), store.node, self.is_live))
        else:
            self.body.append(Store(store.buffer, address, value, store.node, self.is_live, store.combine))
