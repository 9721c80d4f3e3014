"""Loops and a schedule as nested loops for a CPU.

The innermost loop is the one that walks memory. In a reduction along rows that is the reduced axis. In one along
columns it is an outer axis, a block of which advances together, with an array of running results.
"""

from __future__ import annotations

import math

import torch

from compiler_lab.fuse.access import is_tiny
from compiler_lab.fuse.phases import Phase, Phases, used_by, varying_along
from compiler_lab.ir import loops
from compiler_lab.ir.loops import Loop, Scalar, axis, dot, extent, volume
from compiler_lab.ir.sizes import hint
from compiler_lab.ir.strides import row_major
from compiler_lab.ir.tiles import For, If, Program, Update, Value, Variable
from compiler_lab.prims import elementwise as e
from compiler_lab.tile import cpu_stages
from compiler_lab.tile.cpu_loops import Loops
from compiler_lab.tile.schedule import Schedule


def tile_for_a_cpu(loop: Loop, schedule: Schedule) -> Program:
    return _Tiler(loop, schedule).program


class _Tiler(Loops):
    def __init__(self, loop: Loop, schedule: Schedule) -> None:
        super().__init__(loop, schedule)
        self.states: dict[Scalar, list[Variable]] = {}
        self._reduction() if loop.reduced else self._pointwise()

    def _pointwise(self) -> None:
        sides = self._sides()
        varying = varying_along(self.loop, [*sides[-1:], *self.short])
        whole = [x for x in self.loop.outer if x not in (*sides, *self.short)]
        with self._shared_loops(whole), self._transposing(sides), self._loops(sides[:-1]):
            self.define([x for x in self.loop.scalars if x not in varying])
            scalars = [x for x in self.loop.scalars if x in varying]
            in_lanes = self.ordered.isdisjoint(sides)
            if not in_lanes and not self.short and (costly := cpu_stages.costly_values(scalars, self.loop.stores)):
                self._scatter(sides[-1], scalars, costly)
                return
            self._innermost(sides[-1:], scalars, [], self.loop.stores, in_lanes=in_lanes)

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
                    later, awkward = phases.phases[number:], self._awkward(along)
                    remembered = cpu_stages.worth_keeping(phases, body, kept, later, along, awkward)[:room]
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
            self._innermost(self.loop.outer[-1:], scalars, arrays, stores, lambda: self._remember(arrays, *self.at))
        self._recall(arrays, *self.at)

    def _sweep(self, phase: Phase, body: list[Scalar], remembered: list[Scalar]) -> None:
        """One pass over the reduced axes. Later ones find the `remembered` values in arrays."""
        row, scans = self.loop.reduced, [x for x in body if x.kind == "scan"]
        place = [self.index(dot([x.expr for x in row], row_major([extent(x) for x in row])))]
        place += self.at * self.in_columns
        lengths = (hint(volume(row)), self.width) if self.in_columns else (hint(volume(row)) + self.width,)
        arrays = {x: self._array(x, "row", *lengths) for x in remembered}
        self._start([*phase.reductions, *scans])
        is_plain = not scans and all(len(self.states[x]) == 1 for x in phase.reductions)
        in_lanes = bool(self.width) or (is_plain and (any(map(cpu_stages.is_heavy, body)) or not is_tiny(row[-1])))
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

            def take_in() -> None:
                for scalar in phase.reductions:
                    state = [parts[scalar]] if scalar in parts else self.states[scalar]
                    if scalar in extremes:
                        self._keep_extreme(scalar, state[0], flags.get(scalar))
                    else:
                        self._accumulate(scalar, state, self.values[scalar.operands[0]])
                self._remember(arrays, *place)

            varying = [x for x in body if x not in alike]
            self._innermost([along], varying, results, phase.stores, take_in, in_lanes, joined)
            for scalar, part in parts.items():
                self._accumulate(scalar, self.states[scalar], self.read(part))
        for scalar, flag in flags.items():
            spoiled = Update(self.states[scalar][0], self.constant(math.nan, scalar.dtype))
            self.body.append(If(self.cast(self.read(flag), torch.bool), [spoiled]))
        for scalar in phase.reductions:
            self.finish(scalar, [self.cast(self._joined(x, scalar), scalar.dtype) for x in self.states[scalar]])
        self._recall(arrays, *place)

    # Running results.

    def _number(self, label: str, scalar: Scalar, dtype: torch.dtype) -> Variable:
        return self.declare(Variable(label, dtype, (), scalar.node, self.constant(0, dtype)))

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

    def _joined(self, state: Variable, scalar: Scalar) -> Value:
        if self.in_columns or not self.width:
            return self.read(state, *self.at)
        label = scalar.label() or scalar.node.label
        return self.let(Value("across", state.dtype, (), (self.read(state),), scalar.detail.kind), label, scalar.node)

    def across(self, kind: str, x: Value, result: int) -> Value:
        return x  # OpenMP has joined the lanes.

    def scheduled(self, scalar: Scalar) -> Value:
        if scalar.kind == "scan":
            self._accumulate(scalar, self.states[scalar], self.values[scalar.operands[0]])
            return self.cast(self.read(self.states[scalar][0], *self.at), scalar.dtype)
        return super().scheduled(scalar)


def _is_float_sum(scalar: Scalar) -> bool:
    return scalar.dtype == torch.float32 and scalar.detail.kind == "sum"
