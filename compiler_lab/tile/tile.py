"""The pass from loop nests to tiles: each nest takes the first schedule that can be run, of those that are proposed."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from compiler_lab.fuse.loops import Loops, Nest
from compiler_lab.fuse.steps import Group
from compiler_lab.ir.decisions import Decision
from compiler_lab.ir.graph import Unsupported
from compiler_lab.ir.listing import Listing
from compiler_lab.ir.loops import Loop, Scalar, volume
from compiler_lab.ir.sizes import atoms_in, symbols_of, upper_bound
from compiler_lab.ir.symbolic import Condition, SizeEnv
from compiler_lab.ir.target import Target
from compiler_lab.ir.tiles import Program, Wait
from compiler_lab.tile import early_loads, proposals
from compiler_lab.tile.cpu import tile_for_a_cpu
from compiler_lab.tile.gpu import Tiler
from compiler_lab.tile.products import ProductTiler
from compiler_lab.tile.schedule import Schedule, refusal
from compiler_lab.tile.writer import Writer

REFUSED = "fit-tiles"

_MOST_NARROW = (1 << 31) - (1 << 16)  # Leaves room for the tail of the last tile.


def program_of(loop: Loop, schedule: Schedule, target: Target) -> Program:
    if target.language == "cpp":
        return tile_for_a_cpu(loop, schedule)
    return (ProductTiler if loop.contractions() else Tiler)(loop, schedule).build()


@dataclass(eq=False)
class Tiled:
    nest: Nest
    target: Target
    candidates: Iterator[Schedule]  # Those that have not been tried.
    schedule: Schedule = field(init=False)
    program: Program = field(init=False)
    times: dict[Schedule, float] = field(default_factory=dict)  # In microseconds, of those that a search has timed.

    def use(self, schedule: Schedule) -> None:
        self.schedule, self.program = schedule, program_of(self.nest.loop, schedule, self.target)

    def use_the_next(self, log: list[Decision]) -> None:
        for schedule in self.candidates:
            if (reason := refusal(self.nest.loop, schedule, self.target)) is None:
                return self.use(schedule)
            self.refuse(schedule, reason, log)
        raise Unsupported(f"no schedule for {self.nest.name} can be run")

    def refuse(self, schedule: Schedule, reason: str, log: list[Decision]) -> None:
        text = f"{self.nest.name} cannot run with {schedule}, because {reason}. The next schedule is tried."
        self.note(log, REFUSED, text)

    def note(self, log: list[Decision], rule: str, reason: str) -> None:
        _note(log, self.nest, rule, reason)


def _note(log: list[Decision], nest: Nest, rule: str, reason: str) -> None:
    log.append(Decision("rewritten", rule, tuple(group.members[-1].node.id for group in nest.uses), reason))


@dataclass
class Tiles:
    loops: Loops
    of_nest: dict[Nest, Tiled]

    def of_group(self, group: Group) -> Tiled:
        return self.of_nest[self.loops.nest_of[group]]

    def listing(self) -> Listing:
        stage, tiled = self.loops.fused.graph.stage_name("tiles"), self.of_nest.values()
        return Listing(
            "python", tuple(x for t in tiled for x in t.nest.lines(stage, str(t.schedule), Writer.text(t.program)))
        )


def tile(
    loops: Loops, target_of: Callable[[Any], Target], off: Collection[str], log: list[Decision], may_guard: bool
) -> Tiles:
    """A graph that is compiled after capture has collected its guards may not add any."""
    tiles = Tiles(loops, {})
    for nest in loops.nests:
        target, env = target_of(nest.device), loops.fused.graph.env
        wide = target.language == "triton" and any(_needs_wide_indices(x, env, may_guard) for x in nest.uses.values())
        if early_loads.RULE not in off:
            early_loads.mark(nest, target)
        candidates = proposals.proposed(nest.loop, target, off, wide, partial(_note, log, nest))
        tiled = tiles.of_nest[nest] = Tiled(nest, target, candidates)
        tiled.use_the_next(log)
        if any(isinstance(statement, Wait) for statement in tiled.program.body):
            tiled.note(log, early_loads.RULE, early_loads.REASON)
    return tiles


def _needs_wide_indices(loop: Loop, env: SizeEnv, may_guard: bool) -> bool:
    """Whether any integer that the kernel works out could pass 32 bits. With symbolic sizes this is a guard."""
    peaks = [volume((*loop.outer, *loop.reduced)), *(buffer.type.reach for buffer in loop.buffers())]
    for item in loop.indexed():
        parts = [part for atom in atoms_in(item.index) for part in atom.args]
        parts += [item.index] if isinstance(item, Scalar) and item.kind in ("index", "test") else []
        peaks += [upper_bound(sign * part) for part in parts for sign in (1, -1)]
    if any(symbol.high is not None for peak in peaks for symbol in symbols_of(peak)):
        return True
    holds = env.decide if may_guard and not any(map(env.last_data_dependent, peaks)) else Condition.proof
    return not all(holds(Condition(peak - _MOST_NARROW, "<")) for peak in dict.fromkeys(peaks))
