"""A plan in which each run of launches on a GPU is one instruction, which the runtime hands to the driver at once.

    Allocate(t); Launch(f, [x, t]); Allocate(y); Launch(g, [t, y]); Release(t)   ->   Allocate(y); Batch(f, g)

What outlives a batch is allocated before it, and what was there before is released after it. Whatever is born and dies
inside gets a place in one block of scratch memory.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from compiler_lab.ir.loops import Buffer
from compiler_lab.ir.sizes import hint
from compiler_lab.plan.instructions import Allocate, Batch, EndRecording, Instruction, Launch, Plan, Release

FEWEST = 2  # Launches.
_MOST_HELD = 64 << 20  # Bytes that a batch may keep for longer than single launches would.
_FIRST_AWAITED = 6  # Allocations before the first batch. The GPU is idle meanwhile, and busy during those of the next.
_BOUNDARY = 256


def in_batches(plan: Plan) -> Plan:
    unbroken: Iterator[Instruction] = (x for x in plan.instructions if not isinstance(x, EndRecording))
    made: list[Instruction] = []
    for run in (list(group) for _, group in groupby(unbroken, _can_join)):
        made += _batched(run, is_awaited=not made) if _can_join(run[0]) else run
    return replace(plan, instructions=made)


def _can_join(x: Instruction) -> bool:
    """Not a kernel that loads by TMA, which needs a workspace."""
    is_plain = isinstance(x, Launch) and x.kernel.language == "triton" and not x.kernel.without_tma
    return is_plain or isinstance(x, Allocate | Release)


def _ever_longer(run: Sequence[Instruction]) -> Iterator[Sequence[Instruction]]:
    """Each part allocates up to twice as often as the one before, and so is ready before the GPU has run that."""
    results = [n for n, x in enumerate(run) if isinstance(x, Allocate) and not x.reusing]
    start, count, is_long = 0, _FIRST_AWAITED, sum(isinstance(x, Launch) for x in run) >= 6 * FEWEST
    while is_long and len(results) > 2 * count:
        yield run[start : (start := _before_its_allocations(run, results[count]))]
        results, count = results[count:], 2 * count
    yield run[start:]


def _before_its_allocations(run: Sequence[Instruction], position: int) -> int:
    while position and isinstance(run[position - 1], Allocate):
        position -= 1
    return position


def _batched(run: list[Instruction], is_awaited: bool) -> Iterator[Instruction]:
    """`is_awaited` says that nothing comes before it, so the GPU is idle until its first batch."""
    launches = [x for x in run if isinstance(x, Launch)]
    if len(launches) < FEWEST:
        yield from run
        return
    owners: dict[Buffer, Buffer] = {}  # Of the memory of each that is born here.
    for x in (x for x in run if isinstance(x, Allocate)):
        owners[x.buffer] = owners.get(x.reusing, x.reusing) if x.reusing else x.buffer
    released = [buffer for x in run if isinstance(x, Release) for buffer in x.buffers]
    inside = {owner for x in released if (owner := owners.get(x)) in owners and isinstance(owner.type.reach, int)}
    offsets, scratch = _pack(run, {x: owner for x, owner in owners.items() if owner in inside})
    late = [x for x in released if x not in offsets]
    if scratch + sum(x.type.bytes for x in late) > _MOST_HELD:
        middle = _before_its_allocations(run, run.index(launches[len(launches) // 2]))
        yield from (*_batched(run[:middle], is_awaited), *_batched(run[middle:], False))
        return
    rest = [x for x in run if isinstance(x, Launch) or (isinstance(x, Allocate) and x.buffer not in offsets)]
    for part in _ever_longer(rest) if is_awaited else [rest]:
        yield from (x for x in part if isinstance(x, Allocate))
        if own := [x for x in part if isinstance(x, Launch)]:
            yield Batch(own, offsets, scratch, own[0] is launches[0], own[-1] is launches[-1])
    yield Release(late)


def _pack(run: list[Instruction], owners: dict[Buffer, Buffer]) -> tuple[dict[Buffer, int], int]:
    """Each takes the first gap that holds it. Also gives the bytes of the whole."""
    offsets: dict[Buffer, int] = {}
    taken: dict[int, int] = {}  # From a start to its end.
    total = 0
    for x in run:
        if isinstance(x, Release):
            for buffer in filter(owners.__contains__, x.buffers):
                del taken[offsets[buffer]]
        elif isinstance(x, Allocate) and x.buffer in owners and x.reusing:
            offsets[x.buffer] = offsets[x.reusing]
        elif isinstance(x, Allocate) and x.buffer in owners:
            size = (hint(x.buffer.type.reach) * x.buffer.type.dtype.itemsize // _BOUNDARY + 1) * _BOUNDARY
            ends = sorted((0, *taken.values()))
            start = next(a for a in ends if all(end <= a or a + size <= other for other, end in taken.items()))
            offsets[x.buffer], taken[start], total = start, start + size, max(total, start + size)
    return offsets, total
