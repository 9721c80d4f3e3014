"""Loops and a schedule as nested loops for a CPU: threads share the outer ones, and vector lanes the innermost.

The innermost loop is the one that walks memory. In a reduction along rows that is the reduced axis. In one along
columns it is an outer axis, a block of which advances together, with an array of running results.

The C++ compiler ends a loop with single elements, and joins its lanes one by one. Where that would be much of the
work, the schedule spells the lanes out: the last vector is masked, and the lanes of a row are joined by halves.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch

from compiler_lab.fuse.access import ordered_axes, short_axis
from compiler_lab.fuse.phases import Phase, Phases, used_by, varying_along
from compiler_lab.ir import loops, sizes
from compiler_lab.ir.loops import COLUMNS, Loop, Scalar, axis, dot, extent, stride_along, volume
from compiler_lab.ir.sizes import Atom, Size, hint
from compiler_lab.ir.strides import row_major
from compiler_lab.ir.tiles import Check, For, If, Program, Store, Transpose, Update, Value, Variable
from compiler_lab.prims import elementwise as e
from compiler_lab.tile import cpu_stages
from compiler_lab.tile.builder import Builder
from compiler_lab.tile.schedule import Schedule

_PADDING = 16  # After each row of a transposed tile, so that rows do not evict each other from the cache.
_PAST_THE_END = 1  # What a masked lane reads. With 0, a logarithm or a power would take the library's slow path.


def tile_for_a_cpu(loop: Loop, schedule: Schedule) -> Program:
    return _Tiler(loop, schedule).program


class _Tiler(Builder):
    def __init__(self, loop: Loop, schedule: Schedule) -> None:
        super().__init__(loop, schedule, 1, torch.int64)
        self.short = [] if schedule.cut or schedule.lanes else list(filter(None, [short_axis(loop)]))
        self.blocks = {x: block for x, block in zip(self._sides(), schedule.blocks, strict=False) if block}
        self.starts = {x: axis(f"{x.name}_block", extent(x)) for x in self.blocks}
        self.ends: dict[Atom, Size] = {}
        self.in_columns = bool(loop.reduced and self.blocks)
        self.width = schedule.blocks[0] if self.in_columns else schedule.lanes  # Of an array of running results.
        self.lane = axis("_lane" if self.in_columns else "lane", self.width or 1)
        self.at = (self.index(self.lane.expr),) if self.width else ()  # Where a running result is in its array.
        self.is_live: Value | None = None  # Whether a lane is short of its loop's end, where some are not.
        self.masked: set[Scalar] = set()  # The scalars that then differ between lanes.
        self.waiting: dict[loops.Store, tuple[Variable, Value]] = {}  # Where a value is until its vector is stored.
        self.ordered, self.along_lanes = ordered_axes(loop), varying_along(loop, loop.outer[-1:])
        self.tiles: dict[Scalar | loops.Store, tuple[Variable, tuple[Value, ...]]] = {}  # Those that are transposed.
        self.positions: list[Scalar] = []  # Those that an array holds for each lane.
        self.states: dict[Scalar, list[Variable]] = {}
        self._reduction() if loop.reduced else self._pointwise()

    def _sides(self) -> list[Atom]:
        """The axes that may be cut into blocks. Vector lanes share the last, unless they share a row."""
        outer, cut = [x for x in self.loop.outer if x not in self.short], self.schedule.cut
        sides = [outer[cut - 1], outer[-1]] if cut else outer[-1:]
        return sides[::-1] if self.schedule.flipped else sides

    # Loops.

    def _pointwise(self) -> None:
        sides = self._sides()
        varying = varying_along(self.loop, [*sides[-1:], *self.short])
        with self._shared_loops([x for x in self.loop.outer if x not in (*sides, *self.short)]):
            with self._transposing(sides), self._loops(sides[:-1]):
                self.define([x for x in self.loop.scalars if x not in varying])
                scalars = [x for x in self.loop.scalars if x in varying]
                with self._innermost(sides[-1:], scalars, [], self.loop.stores, self.ordered.isdisjoint(sides)):
                    self._stores(self.loop.stores)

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

    def _reduction(self) -> None:
        phases, along = Phases(self.loop), (self.loop.outer if self.in_columns else self.loop.reduced)[-1]
        whole = [x for x in self.loop.outer if x not in self.blocks]
        with self._shared_loops(whole), self._transposing([self.loop.reduced[-1], along]):
            kept: list[Scalar] = []
            for number, phase in enumerate(phases.phases, 1):
                is_last = phase is phases.phases[-1] and not phase.stores
                self._once_a_row(phase.before, phases.row_stores if is_last else [])
                if phase.reductions or phase.stores:
                    body, room = phases.sweep(phase, kept), max(self.schedule.remembered - len(kept), 0)
                    remembered = cpu_stages.worth_keeping(
                        phases, body, kept, phases.phases[number:], along, self.tiles
                    )[:room]
                    kept += remembered
                    self._sweeps(phase, body, remembered)
            if phases.phases[-1].stores:
                self._once_a_row([], phases.row_stores)

    def _sweeps(self, phase: Phase, body: list[Scalar], remembered: list[Scalar]) -> None:
        *earlier, last = cpu_stages.around_scans(body) if self.schedule.remembered and not self.width else [body]
        for stage in earlier:
            later = used_by([*(x for x in body if x not in stage), *phase.reductions, *phase.stores])
            self._sweep(Phase([], [], []), stage, [x for x in stage if x in later or x in remembered])
        self._sweep(phase, last, [x for x in remembered if x in last])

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

    @contextmanager
    def _innermost(
        self,
        axes: Sequence[Atom],
        scalars: Sequence[Scalar],
        results: Iterable[Scalar],
        stores: Sequence[loops.Store],
        in_lanes: bool = True,
        reductions: Sequence[tuple[str, Variable]] = (),
    ) -> Iterator[None]:
        """The loop over the one of `axes`, if there is one. It defines `scalars`, for `results` and `stores`."""
        if axes and in_lanes and self.schedule.lanes:
            yield from self._vectors(self._range(*axes), scalars, [*results, *used_by(stores)], stores)
            return
        with ExitStack() as stack:
            for x in axes:
                statement = replace(self._range(x), shared_by="lanes", reductions=reductions) if in_lanes else None
                stack.enter_context(self.looping(statement or self._range(x)))
                self._find_the_column(x)
            stack.enter_context(self._loops(self.short, is_unrolled=True))
            self.define(scalars)
            yield

    def _find_the_column(self, along: Atom) -> None:
        if self.in_columns:
            self.let(self.index(along.expr - self.starts[along].expr), "lane", binds=self.lane)
            for position in self.positions:
                self.let(self.values[position], "at", position.node, *sizes.symbols_of(position.index))

    def _vectors(
        self, whole: For, scalars: Sequence[Scalar], results: list[Scalar], stores: Sequence[loops.Store]
    ) -> Iterator[None]:
        """That loop, a vector at a time."""
        along, lanes = whole.counter, self.schedule.lanes
        first, lane = axis(f"{along.name}_first", extent(along)), axis("k", lanes) if self.in_columns else self.lane
        count = sizes.minimum(whole.end - first.expr, lanes) if extent(along) % lanes != 0 else lanes

        @contextmanager
        def each_of(number: Size, is_masked: bool = False) -> Iterator[None]:
            with self.looping(For(lane, 0, number, shared_by="lanes", is_narrow=True)):
                self.let(self.index(first.expr + lane.expr), along.name, binds=along)
                self._find_the_column(along)
                if is_masked:
                    numbers = (self.cast(self.index(x), torch.int32) for x in (lane.expr, count))
                    self.is_live = self.let(self.apply(e.lt, *numbers), "live")
                yield
            self.is_live = None

        early = cpu_stages.fetched_first(
            scalars, results, cpu_stages.irregular(self.loop, along) - {*self.tiles}, along
        )
        with self.looping(For(first, whole.start, whole.end, lanes)):
            arrays, place = {x: self._array(x, "fetched", lanes) for x in early}, self.index(lane.expr)
            if arrays and count != lanes:
                with self.looping(For(lane, 0, lanes, shared_by="lanes")):
                    self.body += [Update(x, self.constant(_PAST_THE_END, x.dtype), (place,)) for x in arrays.values()]
            if arrays:
                with each_of(count):
                    self.define(cpu_stages.needed(scalars, early))
                    self._remember(arrays, place)
            if count != lanes:
                self.masked = cpu_stages.changing(self.loop, along)
                waiting = [x for x in stores if self.schedule.stores_whole and cpu_stages.is_plain(x)]
                self.waiting = {x: (self._array(x.value, "out", lanes), place) for x in waiting if x not in self.tiles}
            with each_of(lanes, is_masked=count != lanes):
                self.values |= {x: self.cast(self.read(array, place), x.dtype) for x, array in arrays.items()}
                self.define(cpu_stages.needed(scalars, results, early))
                yield
            if self.waiting:
                self.body.append(choice := If(self.test(whole.end - first.expr - lanes), []))
                for branch in (choice.body, choice.otherwise):
                    with self.inside(branch), each_of(lanes, is_masked=branch is choice.otherwise):
                        for x, (array, _) in self.waiting.items():
                            self._store(x, self.read(array, place))
        self.masked, self.waiting = set(), {}

    def _once_a_row(self, scalars: list[Scalar], stores: list[loops.Store]) -> None:
        if not self.in_columns:
            self.define(scalars)
            self._stores(stores)
            return
        self.define([x for x in scalars if x not in self.along_lanes or x.kind == "result"])
        scalars = [x for x in scalars if x in self.along_lanes and x.kind != "result"]
        later = {x for item in self.loop.indexed() if item not in (*scalars, *stores) for x in item.uses}
        arrays = {x: self._array(x, "lanes", self.schedule.blocks[0]) for x in scalars if x in later}
        if stores or scalars:
            with self._innermost(self.loop.outer[-1:], scalars, arrays, stores):
                self._remember(arrays, *self.at)
                self._stores(stores)
        self._recall(arrays, *self.at)

    def _sweep(self, phase: Phase, body: list[Scalar], remembered: list[Scalar]) -> None:
        """One pass over the reduced axes. Later ones find the `remembered` values in arrays."""
        row, scans = self.loop.reduced, [x for x in body if x.kind == "scan"]
        place = [self.index(dot([x.expr for x in row], row_major([extent(x) for x in row])))]
        place += self.at * self.in_columns
        lengths = (hint(volume(row)), self.width) if self.in_columns else (hint(volume(row)) + self.width,)
        arrays = {x: self._array(x, "row", *lengths) for x in remembered}
        self._start([*phase.reductions, *scans])
        in_lanes = bool(self.width) or (not scans and all(len(self.states[x]) == 1 for x in phase.reductions))
        # OpenMP's maximum ignores NaN, so each of those gets a flag beside it.
        extremes = [x for x in phase.reductions if x.detail.kind in ("max", "min") and in_lanes and not self.width]
        flags = {x: self._number("saw_nan", x, torch.int32) for x in extremes if x.dtype.is_floating_point}
        in_parts = [x for x in phase.reductions if self.schedule.sums == "parts" and _is_float_sum(x)]
        *around, along = [*row, *self.loop.outer[-1:] * self.in_columns]
        alike = [x for x in body if x not in self.along_lanes] if self.in_columns else []
        results = [*used_by(phase.reductions), *remembered]
        with self._loops(around):
            parts = {x: self._number("part", x, torch.float32) for x in in_parts}
            joined = [(x.detail.kind, parts.get(x, self.states[x][0])) for x in phase.reductions]
            joined = [] if self.width else [*joined, *(("any", flag) for flag in flags.values())]
            self.define(alike)
            with self._innermost([along], [x for x in body if x not in alike], results, phase.stores, in_lanes, joined):
                for scalar in phase.reductions:
                    state = [parts[scalar]] if scalar in parts else self.states[scalar]
                    if scalar in extremes:
                        self._keep_extreme(scalar, state[0], flags.get(scalar))
                    else:
                        self._accumulate(scalar, state, self.values[scalar.operands[0]])
                self._remember(arrays, *place)
                self._stores(phase.stores)
            for scalar, part in parts.items():
                self._accumulate(scalar, self.states[scalar], self.read(part))
        for scalar, flag in flags.items():
            spoiled = Update(self.states[scalar][0], self.constant(math.nan, scalar.dtype))
            self.body.append(If(self.cast(self.read(flag), torch.bool), [spoiled]))
        for scalar in phase.reductions:
            self.finish(scalar, [self.cast(self._joined(x, scalar), scalar.dtype) for x in self.states[scalar]])
        self._recall(arrays, *place)

    def _joined(self, state: Variable, scalar: Scalar) -> Value:
        if self.in_columns or not self.width:
            return self.read(state, *self.at)
        label = scalar.label() or scalar.node.label
        return self.let(Value("across", state.dtype, (), (self.read(state),), scalar.detail.kind), label, scalar.node)

    # Variables.

    def _number(self, label: str, scalar: Scalar, dtype: torch.dtype) -> Variable:
        return self.declare(Variable(label, dtype, (), scalar.node, self.constant(0, dtype)))

    def _array(self, scalar: Scalar, suffix: str, *lengths: int) -> Variable:
        label = f"{scalar.label() or scalar.node.label}_{suffix}"
        dtype = torch.int32 if suffix == "fetched" and scalar.dtype.itemsize < 4 else scalar.dtype
        return self.declare(Variable(label, dtype, (), scalar.node, lengths=lengths))

    def _remember(self, arrays: dict[Scalar, Variable], *at: Value) -> None:
        self.body += [
            Update(array, self.cast(self.values[scalar], array.dtype), at) for scalar, array in arrays.items()
        ]

    def _recall(self, arrays: dict[Scalar, Variable], *at: Value) -> None:
        self.values |= {scalar: self.read(array, *at) for scalar, array in arrays.items()}
        self.positions += [x for x in arrays if x.kind == "position"]

    def _start(self, running: list[Scalar]) -> None:
        starts: dict[Variable, Value] = {}
        for scalar in running:
            is_wide = _is_float_sum(scalar) and (self.schedule.sums != "float" or scalar.kind == "scan")
            dtype, self.states[scalar] = torch.float64 if is_wide else scalar.dtype, []
            for part, number in enumerate(scalar.detail.init(scalar.dtype)):
                label, start = scalar.label(part) or scalar.node.label, self.constant(number, dtype)
                own = (None, (self.width,)) if self.width else (start, ())
                self.states[scalar].append(self.declare(Variable(label, dtype, (), scalar.node, *own)))
                starts[self.states[scalar][-1]] = start
        if self.width and running:
            lane = axis("lane", self.width)
            with self.looping(For(lane, 0, extent(lane), shared_by="lanes")):
                self.body += [Update(variable, start, (self.index(lane.expr),)) for variable, start in starts.items()]

    def _accumulate(self, scalar: Scalar, state: list[Variable], term: Value) -> None:
        if self.is_live and not self.in_columns:
            term = self.apply(e.where, self.is_live, term, scalar.detail.init(scalar.dtype)[0])
        term = self.cast(term, state[0].dtype)
        if scalar.detail.kind in ("sum", "prod"):
            self.body.append(Update(state[0], term, self.at, scalar.detail.kind))
        else:
            self.update_all(state, self.combine(scalar, [self.read(x, *self.at) for x in state], term), self.at)

    def _keep_extreme(self, scalar: Scalar, best: Variable, flag: Variable | None) -> None:
        term, old = self.values[scalar.operands[0]], self.read(best)
        is_better = self.apply(e.lt, old, term) if scalar.detail.kind == "max" else self.apply(e.lt, term, old)
        self.body.append(Update(best, self.apply(e.where, is_better, term, old)))
        if flag:
            self.body.append(Update(flag, self.cast(self.apply(e.ne, term, term), torch.int32), combine="any"))

    def across(self, kind: str, x: Value, result: int) -> Value:
        return x  # OpenMP has joined the lanes.

    # Loads and stores.

    def scheduled(self, scalar: Scalar) -> Value:
        if scalar.kind == "scan":
            self._accumulate(scalar, self.states[scalar], self.values[scalar.operands[0]])
            return self.cast(self.read(self.states[scalar][0], *self.at), scalar.dtype)
        address, mask = self.index(scalar.index), self.values[scalar.mask] if scalar.mask else None
        tile, at = self.tiles.get(scalar, (None, ()))
        if scalar not in self.masked:
            return self.read(tile, *at) if tile else self.load(scalar, address, mask)
        if tile:
            return self.apply(e.where, self.is_live, self.read(tile, *at), _PAST_THE_END)
        operands: Any = (address, self.all_of([self.is_live, mask]), self.constant(_PAST_THE_END, scalar.dtype))
        return Value("load", scalar.dtype, (), operands, scalar.detail)

    def _stores(self, stores: Sequence[loops.Store]) -> None:
        for store in stores:
            if store in self.waiting:
                array, place = self.waiting[store]
                self.body.append(Update(array, self.values[store.value], (place,)))
            else:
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


def _is_float_sum(scalar: Scalar) -> bool:
    return scalar.dtype == torch.float32 and scalar.detail.kind == "sum"
