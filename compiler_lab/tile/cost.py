"""How long a loop nest would take on a GPU under a schedule, estimated from the card's rates.

Four things can bind a kernel, and the estimate is a soft maximum of them:

    memory     the bytes that it moves, over the card's bandwidth
    cache      the lines that its warps ask for, which are more if they load with gaps or load the same again
    issue      its instructions, with those for each turn of a loop and for joining the lanes of a reduction
    latency    the waits of one program, times the waves in which programs take their turns

It is good for comparing nearby schedules of one nest, and not as a time.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from compiler_lab.fuse.phases import Phases
from compiler_lab.ir.loops import Buffer, Loop, Scalar, Store, average_step, extent, stride_along
from compiler_lab.ir.sizes import Atom, Size, hint, substitute, symbols_of
from compiler_lab.ir.target import Target
from compiler_lab.tile.schedule import Schedule, Side, neighbours, sides_of

RULE = "estimate-tiles"

_SURELY_FASTER = 0.87  # The estimate's own error is about this large.
_MOST_STEPS = 2
_WARP, _LINE, _WIDEST = 32, 128, 16  # Threads, the bytes of a line of cache, and those of one thread's load.
_WARPS_AT_ONCE, _PROGRAMS_AT_ONCE, _REGISTERS = 64, 32, 1 << 16  # On one multiprocessor.


@dataclass(frozen=True)
class Weights:
    """Fitted by `benchmarks/schedules.py` to the times of 1,500 schedules on an H200."""

    softness: float = 1.09
    wait: float = 0.115  # Microseconds, for a load.
    alone: float = 0.0019  # Microseconds, for an instruction of a warp that has no other to take turns with.
    registers: float = 0.37  # For each element that a thread holds.
    # In instructions.
    line: float = 2.6
    operation: float = 0.25
    turn: float = 7.1
    shuffle: float = 1.0
    barrier: float = 6.8
    program: float = 9.7


WEIGHTS = Weights()


def improved(loop: Loop, start: Schedule, target: Target) -> tuple[Schedule, float] | None:
    """A schedule near `start` that is estimated to be clearly faster, and the share of the time that it would take."""
    if not can_estimate(loop):
        return None
    work = Work(loop, start)
    times = {start: work.microseconds(start, target)}
    if target.launch_time + work.bytes / target.bytes_rate > _SURELY_FASTER * times[start]:
        return None
    best = start
    for _ in range(_MOST_STEPS):
        times |= {x: work.microseconds(x, target) for x in neighbours(loop, best, target) if x not in times}
        best = min(times, key=times.__getitem__)
    return (best, share) if (share := times[best] / times[start]) < _SURELY_FASTER else None


def can_estimate(loop: Loop) -> bool:
    """Not where addresses depend on data. Nor a chunk of rows, whose time turns on what is fetched ahead."""
    return not loop.chunk_axes() and all(x.kind != "position" for x in loop.scalars)


class _Access(NamedTuple):
    itemsize: int
    steps: tuple[float, ...]  # For each side, how far it moves along the innermost axis that it uses, or else 0.
    is_wide: bool  # Whether a thread can load neighbours with one instruction.


class _Pass(NamedTuple):
    accesses: list[_Access]
    operations: int
    reductions: int


class Work:
    """What a nest has to do, under any schedule that has the same sides as `like`."""

    def __init__(self, loop: Loop, like: Schedule) -> None:
        sides, phases = sides_of(loop, like), Phases(loop)
        self.lengths = [hint(side.size) for side in sides]
        self.reduces = bool(loop.reduced)
        self.bytes = sum(buffer.type.bytes for buffer in loop.buffers())
        accesses = {x: _access(x, sides) for x in loop.indexed() if _buffer_of(x)}

        def pass_over(items: list[Scalar | Store]) -> _Pass:
            scalars = [x for x in items if isinstance(x, Scalar)]
            operations = sum(x.detail.cost if x.kind == "apply" else x.kind != "constant" for x in scalars)
            reductions = sum(len(x.detail.state) for x in scalars if x.kind in ("reduce", "scan"))
            return _Pass([accesses[x] for x in items if x in accesses], operations, reductions)

        self.whole = pass_over(loop.indexed())
        swept = (x for x in phases.phases if x.reductions or x.stores)
        self.sweeps = [pass_over([*phases.sweep(x), *x.reductions, *x.stores]) for x in swept]

    def microseconds(self, schedule: Schedule, target: Target, weights: Weights = WEIGHTS) -> float:
        blocks, warps = schedule.blocks, schedule.warps
        tiles = [-(-length // block) for length, block in zip(self.lengths, blocks, strict=True)]
        turns = tiles[-1] if self.reduces else 1
        programs = max(math.prod(tiles) // max(turns, 1), 1)
        held = max(schedule.elements / (_WARP * warps), 1)  # By each thread.

        instructions, lines, waits = weights.program, 0.0, 0.0  # Of one warp, of one program, and of one program.
        for accesses, operations, reductions in self.sweeps if turns > 1 else [self.whole]:
            instructions += turns * (weights.turn + held * operations * weights.operation)
            instructions += reductions and reductions * self._joining(schedule, held, weights)
            lines += turns * sum(_lines(access, blocks, held) for access in accesses)
            waits += 1 + (turns - 1) / (schedule.stages * schedule.unrolled)

        registers = min(24 + held * weights.registers * math.sqrt(len(self.whole.accesses)), 255)
        at_once = min(_WARPS_AT_ONCE // warps, _PROGRAMS_AT_ONCE, _REGISTERS / (_WARP * warps * registers))
        each = -(-programs // target.processors)  # The programs of the busiest multiprocessor.
        per_instruction = _WARP * target.processors / target.operations_rate
        limits = (
            self.bytes / target.bytes_rate,
            each * lines * weights.line * per_instruction,
            each * warps * instructions * per_instruction,
            max(each / max(at_once, 1), 1) * (waits * weights.wait + instructions * weights.alone),
        )
        return target.launch_time + math.pow(sum(x**weights.softness for x in limits), 1 / weights.softness)

    def _joining(self, schedule: Schedule, held: float, weights: Weights) -> float:
        """A warp joins its lanes by shuffles, and warps that share a row then meet at a barrier."""
        along_rows = any(x.steps[-1] == 1 for x in self.whole.accesses)
        rows, width = schedule.blocks
        threads = _WARP * schedule.warps
        sharing = min(max(width / min(held, 4), 1), threads) if along_rows else max(threads * min(held, 4) / rows, 1)
        sharing = min(sharing, threads)
        own = max(rows * sharing / threads, 1)
        return own * (math.log2(min(sharing, _WARP)) * weights.shuffle + (sharing > _WARP) * weights.barrier)


def _lines(access: _Access, blocks: tuple[int, ...], held: float) -> float:
    """A narrow load takes one element for each thread, and threads are as far apart as their neighbours are many."""
    used = [(step, block) for step, block in zip(access.steps, blocks, strict=True) if step]
    if not used:
        return 0
    elements, (step, run) = math.prod(block for _, block in used), min(used, key=lambda x: (x[1] == 1, x[0]))
    if access.is_wide:
        return elements / min(run, _LINE / access.itemsize)
    apart = step * min(held, _WIDEST / access.itemsize) * access.itemsize
    return elements / _WARP * min(max(_WARP * apart / _LINE, _WARP / run, 1), _WARP)


def _buffer_of(item: Scalar | Store) -> Buffer | None:
    return item.buffer if isinstance(item, Store) else item.detail if item.kind == "load" else None


def _access(item: Scalar | Store, sides: list[Side]) -> _Access:
    buffer, used = _buffer_of(item), symbols_of(item.index)
    assert buffer is not None
    innermost = [next((x for x in reversed(side.axes) if x in used), None) for side in sides]
    steps = tuple(max(average_step(item.index, x), 1) if x else 0 for x in innermost)
    is_wide = any(x and _is_aligned(item.index, x, sides) for x in innermost)
    return _Access(buffer.type.dtype.itemsize, steps, is_wide)


def _is_aligned(address: Size, along: Atom, sides: list[Side]) -> bool:
    """Whether it runs through memory along that axis, from a multiple of four elements."""
    is_flat = any(side.axes == (along,) for side in sides) or extent(along) % 4 == 0
    return stride_along(address, along) == 1 and is_flat and substitute(address, {along: 0}) % 4 == 0
