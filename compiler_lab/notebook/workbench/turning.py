"""One kernel under other schedules: its source, its picture, and the edit that runs it in the generated one's place."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from compiler_lab.codegen.kernel import Kernel
from compiler_lab.fuse.work import Symbols, value_of
from compiler_lab.ir.tiles import Program
from compiler_lab.notebook.workbench import knobs
from compiler_lab.notebook.workbench.editing import plan_of
from compiler_lab.notebook.workbench.footprint import footprint
from compiler_lab.notebook.workbench.kept import as_generated
from compiler_lab.notebook.workbench.skipping import blocks
from compiler_lab.notebook.workbench.source_diff import changed_lines
from compiler_lab.notebook.workbench.trial import Edit
from compiler_lab.pipeline.compiled import CompiledGraph
from compiler_lab.tile import cost
from compiler_lab.tile.schedule import Schedule, neighbours, refusal
from compiler_lab.tile.tile import program_of
from compiler_lab.tile.verify import verify_program

MOST_CANDIDATES = 12

Form = Mapping[str, str]


class Turning:
    """`symbols` are the sizes of the graph's latest call."""

    def __init__(self, compiled: CompiledGraph, kernel: Kernel, symbols: Symbols) -> None:
        self._table, self._kernel, self._symbols = plan_of(compiled, kernel).table, kernel, symbols
        self._tiled = self._table.tiled(kernel)
        self._loop, self._target = self._tiled.nest.loop, self._tiled.target
        self._generated = as_generated(kernel)

    def schedule(self, form: Form | None) -> Schedule:
        """With no form, the one that runs."""
        asked = knobs.read(form or {}, self._kernel.schedule or self._tiled.schedule)
        self._program(asked)
        return asked

    def describe(self, form: Form | None, turned: str = "") -> dict[str, Any]:
        """`turned` is the knob that the user has just changed."""
        schedule = knobs.read(form or {}, self._kernel.schedule or self._tiled.schedule)
        schedule = self._fitted(schedule, turned) if turned else schedule
        self._program(schedule)
        kernel, values = self._table.under(self._kernel, schedule), knobs.spelled(schedule)
        generated = knobs.spelled(self._tiled.schedule)
        shown = [
            {"name": name, "choices": [*map(str, knobs.choices(name))], "about": knobs.ABOUT.get(name, "")}
            for name in values
            if values[name] != generated[name] or next(self._turns(name, schedule), None)
        ]
        return {
            "form": values,
            "label": self._label(schedule),
            "knobs": shown,
            "lines": changed_lines([self._generated], [kernel]),
            "candidates": self._known_candidates(schedule),
        }

    def picture(self, form: Form, number: int) -> dict[str, Any]:
        program = self._program(schedule := self.schedule(form))
        whole = self._program(replace(schedule, skips=False)) if schedule.depth else program
        skipping = blocks(program, whole, self._symbols, number)
        return asdict(footprint(program, self._symbols, number)) | {"blocks": skipping and asdict(skipping)}

    def edit(self, schedule: Schedule) -> Edit:
        """The calling code stays as it is, so the kernel must take the same arguments."""
        kernel = self._table.under(self._kernel, schedule)
        if kernel.sizes != self._generated.sizes:
            raise ValueError("Under this schedule the kernel takes other sizes as arguments, so it cannot be run here.")
        programs = 0 if kernel.programs == self._generated.programs else value_of(kernel.programs, self._symbols)
        return Edit(kernel.source.removesuffix("\n"), kernel.warps, programs, schedule)

    def nearby(self, schedule: Schedule) -> list[Schedule]:
        """It, and the schedules one step from it. On a GPU those are the search's own."""
        if self._target.language == "triton":
            found = neighbours(self._loop, schedule, self._target)
        else:
            found = [other for name in knobs.TYPES for other in self._turns(name, schedule)]
        kernels = {other: self._table.under(self._kernel, other) for other in (schedule, *found)}
        distinct = {_code(x): other for other, x in reversed(kernels.items()) if x.sizes == self._generated.sizes}
        return [other for other in kernels if other in distinct.values()][:MOST_CANDIDATES]

    def candidate(self, schedule: Schedule, **figures: Any) -> dict[str, Any]:
        return {"label": self._label(schedule), "form": knobs.spelled(schedule), **figures}

    def _label(self, schedule: Schedule) -> str:
        before, now = knobs.spelled(self._tiled.schedule), knobs.spelled(schedule)
        changes = [f"{name} {now[name].replace(', ', ' by ')}" for name in now if now[name] != before[name]]
        return ", ".join(changes) or "as generated"

    def _known_candidates(self, schedule: Schedule) -> list[dict[str, Any]]:
        """What `max-autotune` timed, or else what the cost model expects. Shares are of the generated one's time."""
        generated, times = self._tiled.schedule, self._tiled.times
        if generated in times:
            return [self.candidate(x, share=time / times[generated], median_us=time) for x, time in times.items()]
        if self._target.language != "triton" or not cost.can_estimate(self._loop):
            return []
        schedules = (generated, schedule, *neighbours(self._loop, schedule, self._target))
        estimates = {x: cost.Work(self._loop, x).microseconds(x, self._target) for x in schedules}
        return [self.candidate(x, share=time / estimates[generated]) for x, time in estimates.items()]

    def _turns(self, name: str, schedule: Schedule) -> Iterator[Schedule]:
        """Those that can run, and give other code. A knob that has none is not for this kernel."""
        code = _code(self._table.under(self._kernel, schedule))
        for other in knobs.turns_of(name, schedule):
            with suppress(ValueError):
                self._program(other := self._fitted(other, name))
                if _code(self._table.under(self._kernel, other)) != code:
                    yield other

    def _fitted(self, schedule: Schedule, turned: str) -> Schedule:
        tried = (schedule, *knobs.following(turned, schedule))
        return next((x for x in tried if not refusal(self._loop, x, self._target)), schedule)

    def _program(self, schedule: Schedule) -> Program:
        if reason := refusal(self._loop, schedule, self._target):
            raise ValueError(f"It cannot run with this schedule, because {reason}.")
        try:
            verify_program(program := program_of(self._loop, schedule, self._target), self._kernel.name)
        except Exception:  # The compiler refuses only among the schedules that it would propose itself.
            raise ValueError("This kernel's loops cannot be written with this schedule.") from None
        return program


def _code(kernel: Kernel) -> object:
    return kernel.source, kernel.language == "triton" and kernel.warps
