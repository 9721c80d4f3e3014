"""The schedules of a loop nest with matrix products, ranked by a time that is estimated from its tiles.

A program's tensor cores and its loads from the shared cache work at once, and its plain arithmetic comes on top. The
busiest processor decides, unless memory does. The constants come from data sheets and hand-written kernels, and have
not been fitted.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import product

from compiler_lab.fuse.contractions import WIDEST, Contractions, holds_whole_rows
from compiler_lab.ir import tiles
from compiler_lab.ir.loops import Loop, Scalar, extent, stride_along
from compiler_lab.ir.sizes import hint, substitute, symbols_of
from compiler_lab.ir.target import Target
from compiler_lab.ir.tiles import For, Statement, Value, Variable, operands_of
from compiler_lab.prims.quick import QUICK, flushed_exp
from compiler_lab.tile.products import ProductTiler
from compiler_lab.tile.schedule import SHORTEST_DOT, Schedule, power_of_two, sides_of

_TILES = ((128, 256), (128, 128), (256, 64), (128, 64), (64, 256), (64, 128), (64, 64), (64, 32), (32, 64))
_DEPTHS = (64, 128)
_MOST_STAGES = 4
_REGISTERS = 192  # Of a thread's 255, those that totals and the state of reductions may take.
_OTHER_REGISTERS = 64
_CACHE_OVER_MEMORY = 2.0  # How much faster the shared cache is.
_CACHED, _LEAST_BAND = 1 << 22, 12  # Elements of an operand, and the side of a square of tiles that run at once.
_WAIT = 0.6  # Microseconds, for a load from memory.
_NARROW = 4  # What a load costs if it has to go an element at a time, and cannot be fetched ahead.
_QUICK = 5  # Instructions, for a function that is computed to 16 bits.
_ROWS_OF_A_WARP_GROUP = 64  # A tile with fewer gets slower instructions.


@dataclass
class _Work:
    """Of one program."""

    multiplications: float = 0
    loaded: float = 0  # Bytes.
    instructions: float = 0
    waits: float = 0
    carried: int = 0  # Elements, from one step of a loop to the next.
    results: list[int] = field(default_factory=list)  # The elements of each product that is not carried.
    fetched: int = 0  # Bytes, since the latest loop began.
    in_a_step: int = 0  # The most bytes that one step of a loop fetches, into shared memory.

    @property
    def registers(self) -> int:
        return self.carried + sum(sorted(self.results)[-2:])


def ranked(loop: Loop, target: Target) -> dict[Schedule, float]:
    """Microseconds for each schedule that seems to fit, the fastest first."""
    times, slowness = {}, _NARROW if not all(map(_is_wide, _operand_loads(loop))) else 1
    for shape in dict.fromkeys(_shapes(loop)):
        program = ProductTiler(loop, shape).build()
        work = _Work()
        _count(program.body, 1, work, set())
        warps = 8 if work.registers > 96 * 128 else 4
        stages = min(target.shared_bytes * 7 // 8 // work.in_a_step, _MOST_STAGES) if work.in_a_step else 1
        if stages > bool(work.in_a_step) and work.registers <= _REGISTERS * 32 * warps:
            schedule = replace(shape, warps=warps, stages=stages, band=_band(loop, shape))
            times[schedule] = _microseconds(loop, work, schedule, hint(program.grid), slowness, target)
    return dict(sorted(times.items(), key=lambda item: item[1]))


def least_time(loop: Loop, target: Target) -> float:
    return min(ranked(loop, target).values(), default=math.inf)


def _shapes(loop: Loop) -> Iterator[Schedule]:
    most = [max(power_of_two(hint(side.size)), SHORTEST_DOT) for side in sides_of(loop, Schedule((1, 1)))]
    deepest = max(SHORTEST_DOT, *(power_of_two(hint(extent(x.contracted))) for x in loop.contractions()))
    for (rows, columns), depth in product(_TILES, _DEPTHS):
        columns = WIDEST if loop.reduced and holds_whole_rows(loop) else columns
        yield Schedule((min(rows, most[0]), min(columns, most[1])), depth=min(depth, deepest))


def _band(loop: Loop, shape: Schedule) -> int:
    """If the right operand does not stay in the cache, each row of tiles would read it from memory again."""
    rows, columns = sides_of(loop, shape)
    depth = max(hint(extent(x.contracted)) for x in loop.contractions())
    if loop.reduced or depth * hint(columns.size) <= _CACHED or not isinstance(rows.tiles, int):
        return 1
    most = max(_CACHED // (depth * rows.block), _LEAST_BAND)
    return max(n for n in range(1, min(most, rows.tiles) + 1) if rows.tiles % n == 0)


def _count(body: list[Statement], times: float, work: _Work, seen: set[Value]) -> None:
    def visit(item: Statement) -> None:
        for operand in operands_of(item):
            visit(operand) if operand not in seen else None
        if isinstance(item, Value) and item not in seen:
            seen.add(item)
            _count_one(item, times, work)

    totals = [x for x in body if isinstance(x, Variable) and x.initial and x.initial.op == "constant"]
    work.carried = max(work.carried, sum(math.prod(x.shape) for x in totals))
    for statement in body:
        visit(statement)
        if isinstance(statement, tiles.Store):
            work.loaded += times * math.prod(statement.address.shape) * statement.buffer.type.dtype.itemsize
        if isinstance(statement, For):
            work.waits, work.fetched = work.waits + times * _turns(statement), 0
            _count(statement.body, times * _turns(statement), work, seen)
            work.in_a_step = max(work.in_a_step, work.fetched)


def _turns(loop: For) -> float:
    """One that skips is taken to skip half, as under a causal mask."""
    skips = any(x.high is not None for x in symbols_of(loop.start) | symbols_of(loop.end))
    return -(-hint(loop.end) // loop.step) * (0.5 if skips else 1)


def _count_one(value: Value, times: float, work: _Work) -> None:
    elements = math.prod(value.shape)
    if value.op == "dot":
        a, b, *carried = value.operands
        work.multiplications += times * elements * a.shape[1] * (1 if a.shape[0] >= _ROWS_OF_A_WARP_GROUP else 2)
        work.fetched += math.prod(b.shape) * b.dtype.itemsize * (b.op != "load")
        work.results += [] if carried else [elements]
    elif value.op == "load":
        size = elements * value.detail.type.dtype.itemsize
        work.loaded, work.fetched = work.loaded + times * size, work.fetched + size
    elif value.op in ("apply", "fma", "cast", "round", "reduce") and value.dtype.is_floating_point:
        cost = (
            _QUICK
            if value.detail in (*QUICK.values(), flushed_exp)
            else value.detail.cost
            if value.op == "apply"
            else 1
        )
        work.instructions += times * cost * math.prod(value.operands[-1].shape if value.op == "reduce" else value.shape)


def _microseconds(loop: Loop, work: _Work, schedule: Schedule, programs: int, slowness: int, target: Target) -> float:
    each, share = -(-programs // target.processors), 1 / target.processors
    registers = work.registers + _OTHER_REGISTERS * 32 * schedule.warps
    at_once = max(min(target.shared_bytes // max(work.in_a_step * schedule.stages, 1), (1 << 16) // registers), 1)
    multiplying = 2 * work.multiplications / (target.our_products * target.product_rate * share)
    loading = slowness * work.loaded / (_CACHE_OVER_MEMORY * target.bytes_rate * share)
    computing = work.instructions / (target.operations_rate * share)
    waiting = _WAIT * (1 + work.waits / (schedule.stages if slowness == 1 else 1))
    # Programs that share a processor fill each other's gaps.
    busy = max(multiplying, loading, computing) if min(each, at_once) > 1 else max(multiplying, loading) + computing
    moving = sum(buffer.type.bytes for buffer in loop.buffers()) / target.bytes_rate
    moving *= 1 + 0.5 / (at_once * schedule.stages)  # Memory is idle while all programs compute.
    limits = (moving, each * busy, -(-each // at_once) * waiting)
    return target.launch_time + math.pow(sum(x**4 for x in limits), 1 / 4)


def _operand_loads(loop: Loop) -> list[Scalar]:
    """Those that fill a whole tile of an operand."""
    products = Contractions(loop)
    return [x for x in loop.scalars if x.kind == "load" and products.level(x) and len(products.axes[x]) > 1]


def _is_wide(load: Scalar) -> bool:
    """Whether it can go 16 bytes at a time."""
    unit = 16 // load.detail.type.dtype.itemsize
    along = [x for x in symbols_of(load.index) if x.high is not None and stride_along(load.index, x) == 1]
    return any(extent(x) % unit == 0 and substitute(load.index, {x: 0}) % unit == 0 for x in along)
