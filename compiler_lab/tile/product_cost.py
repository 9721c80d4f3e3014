"""The schedules of a loop nest with matrix products, ranked by a time that is estimated from its tiles.

One program multiplies, computes and waits in turn, and those that share a processor fill each other's gaps. So a
kernel takes as long as its programs do one after the other, or as the busiest unit of a processor, or as memory.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Literal, NamedTuple

from compiler_lab.fuse.access import has_packed_weights, is_wide
from compiler_lab.fuse.contractions import WIDEST, holds_whole_rows
from compiler_lab.ir import tiles
from compiler_lab.ir.loops import Buffer, Loop, extent, volume
from compiler_lab.ir.sizes import Atom, hint, symbols_of
from compiler_lab.ir.target import Target
from compiler_lab.ir.tiles import For, Statement, Value, Variable, operands_of
from compiler_lab.prims.halves import is_split
from compiler_lab.prims.products import FEW_ROWS, STREAMED_COLUMNS, has_few_rows, is_in_full, of_split_keys
from compiler_lab.prims.quick import QUICK, flushed_exp
from compiler_lab.tile import thirds
from compiler_lab.tile.products import ProductTiler
from compiler_lab.tile.schedule import SHORTEST_DOT, Schedule, Side, has_symbols, power_of_two, sides_of

_TILES = ((128, 256), (128, 128), (128, 64), (64, 256), (64, 128), (64, 64), (64, 32))
_DEPTHS, _WARPS, _STAGES = (32, 64, 128), (4, 8), (2, 3, 4)
_FOR_FLOAT32 = ((64, 64), (64, 32), (32, 128), (32, 32), (16, 64)), (32,)  # Larger ones spill, and compile slowly.
_FOR_THIRDS = ((128, 64), (64, 32), (32, 16))  # Rows and depth, the best first.
_SLOWER = 130  # A product of float32 operands, than a 16-bit one.
_LEAST_FOR_EIGHT_WARPS = 128 * 64
_MOST_REGISTERS, _REGISTERS = 255, 192  # Of a thread, and those that totals and the state of reductions may take.
_SHARPNESS = 5  # How much the largest of a kernel's limits outweighs the others.
_CACHED, _LEAST_BAND = 1 << 22, 12  # Elements of an operand, and the side of a square of tiles that run at once.
_LEAST_PERSISTENT = 40  # Microseconds, to repay a persistent grid.
_BY_TMA, _FOR_LATER_TILES = 0.18, 0.21  # The share that it saves with TMA, and otherwise on each tile but the first.
_FULL = 128  # Totals for each thread. With fewer, a persistent grid gains less.
_QUICK = 5  # Instructions, for a function that is computed to 16 bits.
_ROWS_OF_A_WARP_GROUP = 64  # A tile with fewer gets slower instructions.


class Weights(NamedTuple):
    """Fitted to the logarithms of 330 times of 54 kernels on an H200. Their mean error there is 14%."""

    tensor_cores: float = 1.45  # Their rate while they are busy, over `Target.our_products`.
    few_rows: float = 3.21  # What a product costs if its tile has too few rows for its warps,
    few_columns: float = 2.43  # and the columns that any one costs besides its own.
    cache: float = 1.94  # How much faster the shared cache is than memory.
    narrow: float = 2.21  # What a load costs if it has to go an element at a time.
    arithmetic: float = 1.6  # Instructions, for each that is counted,
    joining: float = 2.6  # for each element that is reduced,
    storing: float = 20.1  # and for each that is stored.
    converting: float = 9.95  # Likewise for each that a product's operand is computed from.
    start: float = 0.888  # Microseconds, for a program's first loads and last stores,
    wait: float = 0.494  # for a step's loads, were they fetched only one step ahead,
    step: float = 0.0182  # and for its barriers.
    together: float = 1.12  # How much longer it takes for eight warps that reduce, and so keep in step.
    lone: float = 1.47  # How much longer arithmetic takes with only four warps.
    overlap: float = 0.118  # The share of a program's loads that does not hide behind its other work.
    registers: float = 0.818  # Of a thread, for each that its totals take,
    others: float = 59.6  # and besides,
    addresses: float = 0.0967  # and for each element that it loads in a step.
    beside: float = 1.06  # For each element that is loaded after the products,
    vectors: float = 0.0874  # and for each of a thread's share of a row that is.
    memory: float = 1.07  # What a byte costs, over a copy's.
    spill: float = 0.913  # What it costs to need twice as many as there are.
    spilled: float = 62.6  # Instructions, for each that is lacking at the end.
    sharing: float = 0.602  # The share of multiplying or computing that does not hide behind the other.
    turn: float = 0.0289  # Microseconds for which a step keeps the processor from all programs.


WEIGHTS = Weights()


@dataclass
class Work:
    """Of one program."""

    dots: list[tuple[float, int, int]] = field(default_factory=list)  # The depth in all, the rows and the columns.
    loaded: float = 0  # Bytes,
    narrowly: float = 0  # and those of them that go an element at a time.
    instructions: float = 0
    reduced: float = 0  # Elements.
    stored: float = 0
    converted: float = 0  # Loaded into registers, ahead of a product.
    later: int = 0  # Loaded since the latest product, as whole tiles,
    in_rows: int = 0  # and as single rows.
    steps: float = 0
    carried: int = 0  # Elements, from one step of a loop to the next.
    results: list[int] = field(default_factory=list)  # The elements of each product that is not carried.
    in_a_step: int = 0  # The most bytes that one step of a loop fetches, into shared memory,
    kept: int = 0  # and those that stay there.

    @property
    def registers(self) -> int:
        return self.carried + sum(sorted(self.results)[-2:])


def ranked(loop: Loop, target: Target) -> dict[Schedule, float]:
    """Microseconds for each schedule that seems to fit, the fastest first."""
    times, moved = {}, sum(buffer.type.bytes for buffer in loop.buffers())
    if not loop.reduced and all(has_few_rows(x.node) for x in loop.contractions()):
        return {_streaming(loop, target): target.launch_time + moved / target.bytes_rate}
    if not loop.reduced and all(x.node.op in of_split_keys() for x in loop.contractions()):
        blocks = tuple(max(power_of_two(hint(x.size)), SHORTEST_DOT) for x in sides_of(loop, Schedule((1, 1))))
        return {Schedule(blocks, warps=4, depth=64, stages=2): target.launch_time + moved / target.bytes_rate}
    if any(x.detail.in_thirds for x in loop.contractions()):
        return dict(_in_thirds(loop, target, moved))
    loads = _loads_if_persistent(loop) if target.has_tma else None
    for shape in dict.fromkeys(_shapes(loop)):
        work, programs = work_of(loop, shape)
        for warps, stages in product(_WARPS, _STAGES if work.in_a_step else (1,)):
            fits = work.kept + stages * work.in_a_step <= target.shared_bytes * 7 // 8 or stages == 1
            fits &= warps == _WARPS[0] or shape.elements >= _LEAST_FOR_EIGHT_WARPS
            if fits and work.registers <= _REGISTERS * 32 * warps:
                schedule = replace(shape, warps=warps, stages=stages)
                times[schedule] = microseconds(work, schedule, programs, moved, target)
                is_full = work.carried >= _FULL * 32 * warps and programs > target.processors
                if loads and is_full and times[schedule] > _LEAST_PERSISTENT:
                    at_once = min(target.shared_bytes // (stages * work.in_a_step + 1024), 8 // warps)
                    persistent = replace(schedule, loads=loads, programs=at_once * target.processors)
                    times[persistent] = times[schedule] * (1 - _saved_by(persistent, programs))
    return dict(sorted(times.items(), key=lambda item: item[1]))


def _in_thirds(loop: Loop, target: Target, moved: int) -> Iterator[tuple[Schedule, float]]:
    """Operands pass through registers, so fetching ahead gains less than the room for a second program does."""
    sides = sides_of(loop, Schedule((1, 1)))
    most = [max(power_of_two(hint(side.size)), SHORTEST_DOT) for side in sides]
    columns = min(most[1], WIDEST if loop.reduced and holds_whole_rows(loop) else 64 if loop.reduced else 128)
    for rows, depth in _FOR_THIRDS[columns > 64 :]:
        schedule = Schedule((min(rows, most[0]), columns), warps=8 if min(rows, most[0]) > 64 else 4, depth=depth)
        work, programs = work_of(loop, schedule)
        if schedule.warps == 4 or programs >= target.processors // 2:
            yield schedule, microseconds(work, schedule, programs, moved, target)


def _saved_by(persistent: Schedule, all_tiles: int) -> float:
    turns = -(-all_tiles // persistent.programs)
    return _BY_TMA if persistent.loads == "tma" else _FOR_LATER_TILES * (1 - 1 / turns)


def _loads_if_persistent(loop: Loop) -> Literal["plain", "tma"] | None:
    """A persistent grid repays one long loop over plain matrices. TMA gains more only for the four tiles of halves."""
    if loop.reduced or has_symbols(loop) or min(hint(extent(x.contracted)) for x in loop.contractions()) <= WIDEST:
        return None
    program = ProductTiler(loop, Schedule((64, 64), loads="tma", depth=64)).build()
    steps, *others = [x for x in program.body if isinstance(x, For)]
    kinds = Counter(x.op for x in steps.body if isinstance(x, Value))
    if others or steps.start != 0 or not kinds.keys() <= {"fetch", "dot"}:
        return None
    return "tma" if is_split(loop.contractions()[0].node) else "plain" if kinds["fetch"] == 2 else None


def least_time(loop: Loop, target: Target) -> float:
    return next(iter(ranked(loop, target).values()), math.inf)


def _streaming(loop: Loop, target: Target) -> Schedule:
    """For few rows: programs enough for every processor, and deep steps, to keep many bytes on their way."""
    lengths = [hint(side.size) for side in sides_of(loop, Schedule((1, 1)))]
    is_unpacked = has_packed_weights(loop)
    each = hint(volume(loop.outer)) // min(lengths) // target.processors
    across = min(max(power_of_two(each), SHORTEST_DOT), STREAMED_COLUMNS // (1 + is_unpacked))
    warps = 2 if is_unpacked and across == 32 else 4  # Further warps would unpack the same weights again.
    blocks = tuple(across if length > FEW_ROWS else SHORTEST_DOT for length in lengths)
    tiles_in_a_step = SHORTEST_DOT + across * len(loop.contractions())
    room = target.shared_bytes * 7 // 8 // (1 + (each > across))  # Further programs should not wait for a place.
    depth = power_of_two(room // (2 * _STAGES[-1] * tiles_in_a_step) + 1) // 2
    depth = min(depth, 256) if is_unpacked else depth
    return Schedule(blocks, warps=warps, depth=max(depth, SHORTEST_DOT), stages=_STAGES[-1])


def _shapes(loop: Loop) -> Iterator[Schedule]:
    sides = sides_of(loop, Schedule((1, 1)))
    most = [max(power_of_two(hint(side.size)), SHORTEST_DOT) for side in sides]
    depths = [hint(extent(x.contracted)) for x in loop.contractions()]
    deepest = max(SHORTEST_DOT, *map(power_of_two, depths))
    in_full = any(is_in_full(x.node) for x in loop.contractions())
    for (rows, columns), depth in product(*(_FOR_FLOAT32 if in_full else (_TILES, _DEPTHS))):
        columns = WIDEST if loop.reduced and holds_whole_rows(loop) else columns
        shape = Schedule((min(rows, most[0]), min(columns, most[1])), depth=min(depth, deepest))
        if in_full or depth > _DEPTHS[0] or any(x % _DEPTHS[1] for x in depths):
            yield replace(
                shape,
                band=1 if loop.reduced else _band(replace(sides[0], block=shape.blocks[0]), sides[1], max(depths)),
            )


def _band(rows: Side, columns: Side, depth: int) -> int:
    """If the right operand does not stay in the cache, each row of tiles would read it from memory again."""
    if depth * hint(columns.size) <= _CACHED or not isinstance(rows.tiles, int):
        return 1
    most = max(_CACHED // (depth * rows.block), _LEAST_BAND)
    return max(n for n in range(1, min(most, rows.tiles) + 1) if rows.tiles % n == 0)


def work_of(loop: Loop, shape: Schedule) -> tuple[Work, int]:
    """And how many programs there are."""
    program = ProductTiler(loop, shape).build()
    counter = _Counter({x.detail for x in loop.scalars if x.kind == "load" and not is_wide(x)})
    counter.count(program.body, 1, 1, set())
    return counter.work, hint(program.grid)


class _Counter:
    def __init__(self, narrow: set[Buffer]) -> None:
        self.work, self.narrow, self.seen, self.thirds = Work(), narrow, set[Value](), set[Value]()

    def count(self, body: list[Statement], times: float, outside: float, varying: set[Atom | Value]) -> int:
        """Returns the bytes that it fetches. Triton moves what does not vary in a loop out of it."""
        work, fetched = self.work, 0

        def visit(item: Statement) -> None:
            nonlocal fetched
            for operand in (x for x in operands_of(item) if x not in self.seen):
                visit(operand)
            if isinstance(item, Value):
                self.seen.add(item)
                if item.op == "read" or not varying.isdisjoint((*item.operands, *symbols_of(item.index))):
                    varying.update(filter(None, (item, item.binds)))
                size = self._count_one(item, times if item in varying else outside)
                fetched += size * (item in varying and times != outside)
                work.kept += size * (item not in varying and times != outside)

        totals = [x for x in body if isinstance(x, Variable) and x.initial and x.initial.op == "constant"]
        work.carried = max(work.carried, sum(math.prod(x.shape) for x in totals))
        for statement in body:
            visit(statement)
            if isinstance(statement, tiles.Store):
                work.stored += times * math.prod(statement.address.shape)
            if isinstance(statement, For):
                work.steps += (steps := times * _turns(statement))
                in_a_step = self.count(statement.body, steps, times, {statement.counter})
                work.in_a_step = max(work.in_a_step, in_a_step)
        return fetched

    def _count_one(self, value: Value, times: float) -> int:
        """Returns the bytes that it puts into shared memory."""
        work, elements = self.work, math.prod(value.shape)
        if value.op == "dot":
            a, b, *carried = value.operands
            slower = _SLOWER if a.dtype.itemsize == 4 else 1.0
            slower /= WEIGHTS.few_rows if slower > 1 and value.shape[0] < _ROWS_OF_A_WARP_GROUP else 1
            work.dots.append((times * slower * a.shape[1], *value.shape))  # type: ignore[arg-type]
            work.results += [] if carried else [elements]
            work.converted += times * work.later * (a.op != "load" and len(work.dots) == 1)
            work.later = work.in_rows = 0
            computed = math.prod(b.shape) * b.dtype.itemsize * (b.op != "load")
            if b.label in thirds.NAMES:  # They are made in each step, and not fetched ahead.
                work.kept += computed * (b not in self.thirds)
                self.thirds.add(b)
            return computed * (b not in self.thirds)
        if value.op == "load":
            size = elements * value.detail.type.dtype.itemsize
            work.loaded += times * size
            if value.dtype.itemsize != 2 and value.shape and value.shape[1] > 1:
                work.later += elements * (value.shape[0] > 1)
                work.in_rows += elements * (value.shape[0] == 1)
            work.narrowly += times * size * (value.detail in self.narrow and 1 not in value.shape)
            return size  # type: ignore[no-any-return]
        if value.op == "reduce":
            work.reduced += times * math.prod(value.operands[0].shape)
        elif value.op in ("apply", "fma", "cast", "round") and value.dtype.is_floating_point:
            is_quick = value.detail in (*QUICK.values(), flushed_exp)
            work.instructions += times * elements * (_QUICK if is_quick else getattr(value.detail, "cost", 1))
        return 0


def _turns(loop: For) -> float:
    """One that skips is taken to skip half, as under a causal mask, and one that skips at both ends a great deal."""
    ends = sum(any(x.high is not None for x in symbols_of(end)) for end in (loop.start, loop.end))
    turns = -(-hint(loop.end) // loop.step)
    return min(turns * (1, 1 / 2, 1 / 12)[ends] + 1, turns)


def microseconds(
    work: Work, schedule: Schedule, programs: int, moved: int, target: Target, by: Weights = WEIGHTS
) -> float:
    each, share, threads = -(-programs // target.processors), 1 / target.processors, 32 * schedule.warps
    registers = (by.registers * work.registers + by.addresses * work.in_a_step / 2) / threads + by.others
    at_the_end = (max([work.carried, *work.results]) + by.beside * work.later) / threads + by.vectors * work.in_rows / 4
    spilling = 1 + by.spill * max(registers / _MOST_REGISTERS - 1, 0)
    registers = max(registers, at_the_end + by.others)
    shared = work.kept + work.in_a_step * schedule.stages
    by_registers = (1 << 16) // int(min(registers, _MOST_REGISTERS) * threads)
    at_once = max(min(target.shared_bytes // (shared + 1024), by_registers, each), 1)
    rows = _ROWS_OF_A_WARP_GROUP * schedule.warps // 4
    terms = sum(k * m * (n + by.few_columns) * (by.few_rows if m < rows else 1) for k, m, n in work.dots)
    multiplying = 2 * terms / (by.tensor_cores * target.our_products * target.product_rate * share)
    loading = (work.loaded + by.narrow * work.narrowly) / (by.cache * target.bytes_rate * share)
    instructions = by.arithmetic * work.instructions + by.joining * work.reduced + by.storing * work.stored
    instructions += by.converting * work.converted + by.spilled * max(registers - _MOST_REGISTERS, 0) * threads
    computing = instructions * (by.together if work.reduced and threads > 128 else 1) / (target.operations_rate * share)
    ahead = max(by.wait / max(schedule.stages - 1, 1) ** 2 * work.steps, by.overlap * loading)
    alone = by.start + by.step * work.steps + ahead + multiplying + computing * (by.lone if threads == 128 else 1)
    busy = max(multiplying, computing) + by.sharing * min(multiplying, computing) + by.turn * work.steps
    limits = (each * busy, each * loading, each / at_once * alone, by.memory * moved / target.bytes_rate)
    return target.launch_time + spilling * math.pow(sum(x**_SHARPNESS for x in limits), 1 / _SHARPNESS)
