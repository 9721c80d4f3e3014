"""Loops and a schedule as nested loops for a CPU: threads share the outer ones, and vector lanes the innermost.

The innermost loop is the one that walks memory. In a reduction along rows that is the reduced axis. In one along
columns it is an outer axis, a block of which advances together, with an array of running results.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

from compiler_lab.fuse.access import ordered_axes
from compiler_lab.fuse.phases import Phase, Phases, used_by, varying_along
from compiler_lab.ir import loops, sizes
from compiler_lab.ir.loops import COLUMNS, Loop, Scalar, axis, dot, extent, stride_along, volume
from compiler_lab.ir.sizes import Atom, Size, hint
from compiler_lab.ir.strides import row_major
from compiler_lab.ir.tiles import Check, For, If, Program, Store, Transpose, Update, Value, Variable
from compiler_lab.prims import elementwise as e
from compiler_lab.tile.builder import Builder
from compiler_lab.tile.schedule import Schedule

_MOST_TRANSPOSED = 4
_PADDING = 16  # After each row of a transposed tile, so that rows do not evict each other from the cache.


def tile_for_a_cpu(loop: Loop, schedule: Schedule) -> Program:
    return _Tiler(loop, schedule).program


class _Tiler(Builder):
    def __init__(self, loop: Loop, schedule: Schedule) -> None:
        super().__init__(loop, schedule, 1, torch.int64)
        ends = [*loop.outer[schedule.cut - 1 : schedule.cut], *loop.outer[-1:]] if schedule.cut else loop.outer[-1:]
        self.blocks = {x: block for x, block in zip(ends, schedule.blocks, strict=False) if block}
        self.starts = {x: axis(f"{x.name}_block", extent(x)) for x in self.blocks}
        self.ends: dict[Atom, Size] = {}
        self.in_columns = bool(loop.reduced and self.blocks)
        self.lane = axis("_lane", schedule.blocks[0] or 1)
        self.at = (self.index(self.lane.expr),) if self.in_columns else ()  # Where a running result is in its array.
        self.ordered, self.along_lanes = ordered_axes(loop), varying_along(loop, loop.outer[-1:])
        self.transposed: dict[Scalar, Value] = {}
        self.positions: list[Scalar] = []  # Those that an array holds for each lane.
        self.states: dict[Scalar, list[Variable]] = {}
        self._reduction() if loop.reduced else self._pointwise()

    # Loops.

    def _pointwise(self) -> None:
        within = list(dict.fromkeys([*self.blocks, *self.loop.outer[-1:]]))
        with self._shared_loops([x for x in self.loop.outer if x not in within]):
            if self.schedule.loads == "transposed":
                self._transpose(*within)
            with self._loops(within[:-1], in_lanes=False):
                self.define([x for x in self.loop.scalars if x not in self.along_lanes])
                with self._loops(within[-1:], in_lanes=self.ordered.isdisjoint(within)):
                    self.define([x for x in self.loop.scalars if x in self.along_lanes])
                    self._stores(self.loop.stores)

    def _transpose(self, down: Atom, across: Atom) -> None:
        """Copy the tiles that lie the other way round to the stack, so that the loops read them in order."""
        loads = [x for x in self.loop.scalars if x.kind == "load" and not x.uses and stride_along(x.index, down) == 1]
        strided = {x: step for x in loads if (step := stride_along(x.index, across)) and hint(step) > 2}
        starts = {x: self.starts[x].expr for x in (down, across)}
        for load, step in list(strided.items())[:_MOST_TRANSPOSED]:
            lengths = (self.blocks[down], self.blocks[across] + _PADDING)
            tile = self.declare(Variable("tile", load.detail.type.dtype, (), load.node, lengths=lengths))
            height, width = (self.ends[x] - start for x, start in starts.items())
            self.body.append(Transpose(tile, load.detail, sizes.substitute(load.index, starts), step, height, width))
            self.transposed[load] = self.read(tile, *(self.index(x.expr - start) for x, start in starts.items()))

    def _reduction(self) -> None:
        phases = Phases(self.loop)
        with self._shared_loops([x for x in self.loop.outer if x not in self.blocks]):
            kept: list[Scalar] = []
            for position, phase in enumerate(phases.phases):
                is_last = phase is phases.phases[-1] and not phase.stores
                self._once_a_row(phase.before, phases.row_stores if is_last else [])
                if phase.reductions or phase.stores:
                    body = phases.sweep(phase, kept)
                    kept += (remembered := self._worth_keeping(phases, body, kept, phases.phases[position + 1 :]))
                    self._sweep(phase, body, remembered)
            if phases.phases[-1].stores:
                self._once_a_row([], phases.row_stores)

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

    @contextmanager
    def _loops(
        self,
        axes: Sequence[Atom],
        in_lanes: bool = True,
        reductions: Sequence[tuple[str, Variable]] = (),
        before: Sequence[Scalar] = (),
    ) -> Iterator[None]:
        """`before` are defined just outside the innermost loop."""
        with ExitStack() as stack:
            for x in axes:
                statement = For(x, self.starts[x].expr if x in self.starts else 0, self.ends.get(x, extent(x)))
                if x is axes[-1]:
                    self.define(before)
                    statement.shared_by, statement.reductions = ("lanes", reductions) if in_lanes else ("", ())
                stack.enter_context(self.looping(statement))
            if self.in_columns:
                self.let(self.index(axes[-1].expr - self.starts[axes[-1]].expr), "lane", binds=self.lane)
                for position in self.positions:
                    self.let(self.values[position], "at", position.node, *sizes.symbols_of(position.index))
            yield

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
            with self._loops(self.loop.outer[-1:]):
                self.define(scalars)
                self._remember(arrays, *self.at)
                self._stores(stores)
        self._recall(arrays, *self.at)

    def _sweep(self, phase: Phase, body: list[Scalar], remembered: list[Scalar]) -> None:
        """One pass over the reduced axes. Later ones find the `remembered` values in arrays."""
        row, scans = self.loop.reduced, [x for x in body if x.kind == "scan"]
        place = self.index(dot([x.expr for x in row], row_major([extent(x) for x in row])))
        arrays = {x: self._array(x, "row", hint(volume(row))) for x in remembered}
        self._start([*phase.reductions, *scans])
        in_lanes = self.in_columns or (not scans and all(len(self.states[x]) == 1 for x in phase.reductions))
        # OpenMP's maximum ignores NaN, so each of those gets a flag beside it.
        extremes = [x for x in phase.reductions if x.detail.kind in ("max", "min") and in_lanes and not self.in_columns]
        flags = {x: self._number("saw_nan", x, torch.int32) for x in extremes if x.dtype.is_floating_point}
        in_parts = [x for x in phase.reductions if self.schedule.sums == "parts" and _is_float_sum(x)]
        axes = [*row, *self.loop.outer[-1:] * self.in_columns]
        alike = [x for x in body if self.in_columns and x not in self.along_lanes]
        with self._loops(axes[:-1], in_lanes=False) if in_parts else ExitStack():
            parts = {x: self._number("part", x, torch.float32) for x in in_parts}
            joined = [(x.detail.kind, parts.get(x, self.states[x][0])) for x in phase.reductions]
            joined = [] if self.in_columns else [*joined, *(("any", flag) for flag in flags.values())]
            with self._loops(axes[-1:] if in_parts else axes, in_lanes, joined, alike):
                self.define([x for x in body if x not in alike])
                for scalar in phase.reductions:
                    state = [parts[scalar]] if scalar in parts else self.states[scalar]
                    if scalar in extremes:
                        self._keep_extreme(scalar, state[0], flags.get(scalar))
                    else:
                        self._accumulate(scalar, state, self.values[scalar.operands[0]])
                self._remember(arrays, place)
                self._stores(phase.stores)
            for scalar, part in parts.items():
                self._accumulate(scalar, self.states[scalar], self.read(part))
        for scalar, flag in flags.items():
            spoiled = Update(self.states[scalar][0], self.constant(math.nan, scalar.dtype))
            self.body.append(If(self.cast(self.read(flag), torch.bool), [spoiled]))
        for scalar in phase.reductions:
            self.finish(scalar, [self.cast(self.read(x, *self.at), scalar.dtype) for x in self.states[scalar]])
        self._recall(arrays, place)

    def _worth_keeping(
        self, phases: Phases, body: list[Scalar], kept: list[Scalar], later: list[Phase]
    ) -> list[Scalar]:
        """The costly values of this sweep that a later one would compute again."""
        costly = [x for x in body if x.kind == "apply" and x.detail.cost >= e.HEAVY]
        again = {x for phase in later for x in used_by([*phases.sweep(phase, kept + costly), *phase.stores])}
        return [x for x in costly if x in again][: max(self.schedule.remembered - len(kept), 0)]

    # Variables.

    def _number(self, label: str, scalar: Scalar, dtype: torch.dtype) -> Variable:
        return self.declare(Variable(label, dtype, (), scalar.node, self.constant(0, dtype)))

    def _array(self, scalar: Scalar, suffix: str, length: int) -> Variable:
        label = f"{scalar.label() or scalar.node.label}_{suffix}"
        return self.declare(Variable(label, scalar.dtype, (), scalar.node, lengths=(length,)))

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
                own = (None, self.schedule.blocks[:1]) if self.in_columns else (start, ())
                self.states[scalar].append(self.declare(Variable(label, dtype, (), scalar.node, *own)))
                starts[self.states[scalar][-1]] = start
        if self.in_columns and running:
            lane = axis("lane", self.schedule.blocks[0])
            with self.looping(For(lane, 0, extent(lane))):
                self.body += [Update(variable, start, (self.index(lane.expr),)) for variable, start in starts.items()]

    def _accumulate(self, scalar: Scalar, state: list[Variable], term: Value) -> None:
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
        mask = self.values[scalar.mask] if scalar.mask else None
        return self.transposed.get(scalar) or self.load(scalar, self.index(scalar.index), mask)

    def _stores(self, stores: Sequence[loops.Store]) -> None:
        for store in stores:
            value, address = self.values[store.value], self.index(store.index)
            if store.buffer is None:
                self.body.append(Check(value, store.node.args[1], store.node))
            elif store.combine == COLUMNS:  # A chunk's first row starts the sum.
                is_later = self.test(sum(x.expr for x in self.loop.chunk_axes()) - 1)
                so_far = Value("load", value.dtype, (), (address, is_later), store.buffer)
                self.body.append(Store(store.buffer, address, self.apply(e.add, so_far, value), store.node))
            else:
                self.body.append(Store(store.buffer, address, value, store.node, combine=store.combine))


def _is_float_sum(scalar: Scalar) -> bool:
    return scalar.dtype == torch.float32 and scalar.detail.kind == "sum"
