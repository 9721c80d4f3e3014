"""The schedules that are proposed for a loop nest, the most promising first.

The way that a nest goes through memory decides the kind of tile and a first size. `cost` then looks for a better size.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from compiler_lab.fuse.access import LONGEST_COLUMN, has_packed_weights, is_wide, reduces_columns, transposed_axis
from compiler_lab.fuse.phases import Phases
from compiler_lab.ir.loops import Loop, Scalar, extent, stride_along, volume
from compiler_lab.ir.sizes import Atom, Size, hint, symbols_of
from compiler_lab.ir.strides import ALIGNMENT
from compiler_lab.ir.target import Target
from compiler_lab.simplify.mask_limits import RULE as SKIPPING
from compiler_lab.tile import cost, cpu_proposals, product_cost
from compiler_lab.tile.schedule import (
    SHORTEST_DOT,
    Schedule,
    halved,
    is_a_stream,
    power_of_two,
    refusal,
    sides_of,
)

ODD_ROWS = "odd-rows"
_ALIGNED = "Its rows have an odd length, so its tiles start on the boundary before each row, where loads can be wide."

_MOST_STREAMS = 4  # Loads in a loop. With more, there is enough under way without fetching ahead.
_MOST_NARROW = 8  # Loads of an element at a time. With more, a thread has registers for few elements.
_LONG_ROW = 8192
_STREAMED = 4096  # Weights, for each program of a product with one row.


def proposed(
    loop: Loop, target: Target, off: Collection[str], wide_indices: bool, note: Callable[[str, str], None]
) -> Iterator[Schedule]:
    """After the first come ever smaller tiles, in case it cannot be run. `note` takes a rule's name and its reason."""
    if target.language == "cpp":
        yield cpu_proposals.proposed(loop, target)
        return
    if loop.contractions():
        yield from (
            replace(x, wide_indices=wide_indices, skips=SKIPPING not in off) for x in product_cost.ranked(loop, target)
        )
        yield Schedule((SHORTEST_DOT, SHORTEST_DOT), warps=4, depth=SHORTEST_DOT, wide_indices=wide_indices)
        return
    schedule = replace(_for_a_gpu(loop, target), wide_indices=wide_indices)
    if ODD_ROWS not in off and (aligned := _with_aligned_loads(loop, schedule)) and not refusal(loop, aligned, target):
        note(ODD_ROWS, _ALIGNED)
        yield aligned
    elif cost.RULE not in off and not multiplied(loop, target) and (found := cost.improved(loop, schedule, target)):
        note(cost.RULE, f"With {found[0]}, it is estimated to take {found[1]:.0%} of its time with {schedule}.")
        yield found[0]
    while min(schedule.blocks):
        yield schedule
        schedule = halved(schedule)


def _for_a_gpu(loop: Loop, target: Target) -> Schedule:
    if loop.chunk_axes():
        return _chunks_of_rows(loop, target)
    if matrices := multiplied(loop, target):
        return _one_row(loop, matrices)
    if loop.reduced:
        return (_columns if reduces_columns(loop) else _rows)(loop, target)
    if tiled := transposed_axis(loop):
        return _transposing(loop, tiled)
    return _pointwise(loop, target)


def _pointwise(loop: Loop, target: Target) -> Schedule:
    outer, points = loop.outer, hint(volume(loop.outer))
    if len(outer) > 1 and _is_odd(length := extent(outer[-1])) and hint(length) >= _LONG_ROW:
        # A flat tile would straddle rows, and load what belongs to a row once for each element.
        return Schedule((1, 2048), cut=len(outer) - 1, warps=4)
    streams = _loads_along(loop, outer[-1:])
    has_many = sum(not is_wide(x) for x in streams) > _MOST_NARROW
    if (has_many or _has_gaps(streams, outer[-1:])) and points >= 1024 * target.processors:
        cut = _where_weights_end(loop)
        return Schedule((1, 256), cut, warps=4 - 2 * has_many) if cut else Schedule((256,), warps=4)
    is_light = _is_plain(loop) and all(x.mask is None for x in streams) and _has_16_bit_loads(streams)
    if is_light and points >= 63_000 * target.processors:
        return Schedule((2048,), warps=4)
    if not isinstance(
        volume(outer), int
    ):  # It may grow, as a cache does, and a small one takes a launch's time anyway.
        return Schedule((1024,), warps=4)
    block = min(max(power_of_two(points // (2 * target.processors)), 128), 1024, power_of_two(points))
    return Schedule((block,), warps=_warps(block, 8 if block == 1024 else 2))


def _where_weights_end(loop: Loop) -> int:
    """The first of the axes that several loads do not follow, if those make long rows. Otherwise 0."""
    for cut in range(1, len(loop.outer)):
        fixed = set(_loads_along(loop, loop.outer[:cut])).difference(_loads_along(loop, loop.outer[cut:]))
        if len(fixed) > 2 and hint(volume(loop.outer[cut:])) >= 1024:
            return cut
    return 0


def _transposing(loop: Loop, tiled: Atom) -> Schedule:
    """Each side ends in an axis that some buffer is contiguous along."""
    cut = loop.outer.index(tiled) + 1
    height, width = (power_of_two(hint(volume(axes))) for axes in (loop.outer[:cut], loop.outer[cut:]))
    if (short := hint(extent(tiled))) <= 4 and width >= 256:  # As an image's three channels are.
        down, across = power_of_two(short), min(width, 2048 // power_of_two(short))
    else:
        down = max(min(64, height), min(1024 // min(64, width), height))
        across = max(min(64, width), min(1024 // down, width))
    return Schedule((down, across), cut, warps=_warps(down * across, 16))


def _rows(loop: Loop, target: Target) -> Schedule:
    rows, length, most = hint(volume(loop.outer)), volume(loop.reduced), target.longest_in_registers
    is_pairwise = set(_loads_along(loop, loop.reduced)).isdisjoint(_loads_along(loop, loop.outer))
    if is_pairwise and _sweeps(loop) == 1 and rows >= 16 * target.processors and hint(length) >= 1024:
        return Schedule((8, 128), warps=4)  # Each load then serves eight rows.
    if isinstance(length, int) and length <= most:
        width = power_of_two(length)
    elif hint(length) > most and rows >= 8 * target.processors and _has_one_plain_stream(loop):
        return Schedule((1, 2048), warps=4, unrolled=2)
    else:
        width = min(max(power_of_two(hint(length)), 128), 4096)
    block = min(max(1024 // width, 1), power_of_two(rows // (2 * target.processors)))
    return Schedule((block, width), warps=_warps(block * width, 16 if hint(length) <= width else 8))


def _one_row(loop: Loop, matrices: int) -> Schedule:
    """A row that is packed, or fills little of its tile, has few bytes for a program to fetch, so that takes two."""
    width = power_of_two(length := hint(volume(loop.reduced)))
    is_thin = matrices == 1 and (has_packed_weights(loop) or 4 * length <= 3 * width)
    block = max(_STREAMED // power_of_two(width * matrices), 1 + is_thin)
    per_thread = 64 if matrices == 1 and block * width > _STREAMED else 32
    return Schedule((block, width), warps=_warps(block * width * min(matrices, 2), per_thread))


def multiplied(loop: Loop, target: Target) -> int:
    """If all that it does along a row is to multiply large matrices, or batches of them, by a vector: how many."""
    length, rows = volume(loop.reduced), hint(volume(loop.outer))
    is_long = isinstance(length, int) and _STREAMED // 8 <= length <= target.longest_in_registers
    if not is_long or rows < 2 * target.processors or reduces_columns(loop):
        return 0
    along = _loads_along(loop, loop.reduced)
    by_rows = [x for x in _loads_along(loop, [max(loop.outer, key=lambda x: hint(extent(x)))]) if x in along]
    matrices = {x.detail for x in by_rows if x.operands or symbols_of(x.index).issuperset(loop.outer)}
    is_a_sum = all(x.detail.kind == "sum" for x in loop.scalars if x.kind == "reduce")
    stores_rows = any(not symbols_of(x.index).isdisjoint(loop.reduced) for x in loop.stores)
    has_a_vector = len(along) > len(by_rows)
    matrices = {x for x in matrices if 8 * x.type.bytes >= max(y.type.bytes for y in matrices)}  # Not their scales.
    return len(matrices) * (is_a_sum and has_a_vector and not stores_rows and all(x.role == "input" for x in matrices))


def _columns(loop: Loop, target: Target) -> Schedule:
    rows, length = hint(volume(loop.outer)), hint(volume(loop.reduced))
    block = min(64, power_of_two(hint(extent(loop.outer[-1]))), max(power_of_two(rows // target.processors), 8))
    streams = _loads_along(loop, loop.reduced)
    is_light = _is_plain(loop) and len(streams) <= _MOST_STREAMS and not _is_odd(extent(loop.outer[-1]))
    is_light &= all(is_wide(x) and not x.mask for x in streams if loop.outer[-1] in symbols_of(x.index))
    is_light &= block == 64 and rows // block >= 6 * target.processors and length > 8
    if _sweeps(loop) > 1 and not (is_light and length <= 128) and (width := power_of_two(length)) <= LONGEST_COLUMN:
        block = min(block, LONGEST_COLUMN * 16 // width)
        return Schedule((block, width), warps=_warps(block * width, 16))
    if is_light:
        return Schedule((block, 8), warps=1, stages=3)  # A warp on its own adds up its lanes with no barrier.
    # Many small tiles keep more loads in flight than a few large ones.
    width = min(power_of_two(length), (2048 if rows // block >= 2 * target.processors else 8192) // block)
    return Schedule((block, width), warps=_warps(block * width, 16))


def _chunks_of_rows(loop: Loop, target: Target) -> Schedule:
    chunk, width = hint(volume(loop.chunk_axes())), power_of_two(hint(volume(loop.reduced)))
    block = min(max(1024 // width, 1), power_of_two(chunk))
    streams = set(_loads_along(loop, loop.reduced)).intersection(_loads_along(loop, loop.outer))
    fetched = block * width * sum(x.detail.type.dtype.itemsize for x in streams)
    # With more of the shared memory than this, fewer programs run at once.
    ahead = min(target.shared_bytes // 7 // max(fetched, 1), 3) * _is_plain(loop)
    return Schedule((block, width), warps=_warps(block * width, 8), stages=1 + ahead)


def _with_aligned_loads(loop: Loop, schedule: Schedule) -> Schedule | None:
    length = sides_of(loop, schedule)[-1].size
    if not isinstance(length, int) or length < _LONG_ROW or not _is_odd(length) or len(schedule.blocks) != 2:
        return None
    if schedule.blocks[0] != 1 or schedule.blocks[1] >= length or not any(is_a_stream(x, loop) for x in loop.indexed()):
        return None
    # One group of 8 for each thread, where there are rows enough. State for more would take too many registers.
    if not loop.reduced or schedule.unrolled > 1:
        return replace(
            schedule, blocks=(1, 1024), loads="aligned", warps=4, stages=3 if loop.reduced else 1, unrolled=1
        )
    return replace(schedule, loads="aligned")


def _loads_along(loop: Loop, axes: Sequence[Atom]) -> list[Scalar]:
    return [x for x in loop.scalars if x.kind == "load" and not symbols_of(x.index).isdisjoint(axes)]


def _sweeps(loop: Loop) -> int:
    """Over a row that no tile holds whole."""
    return sum(bool(x.reductions or x.stores) for x in Phases(loop).phases)


def _has_gaps(loads: list[Scalar], axes: Sequence[Atom]) -> bool:
    """Such loads take an element at a time, and so touch the fewest lines if each thread has few elements."""
    return any(1 < hint(stride_along(x.index, along) or 0) <= 8 and not x.operands for x in loads for along in axes)


def _has_16_bit_loads(loads: list[Scalar]) -> bool:
    return any(x.detail.type.dtype.itemsize == 2 for x in loads)


def _has_one_plain_stream(loop: Loop) -> bool:
    return _is_plain(loop) and [x.mask for x in _loads_along(loop, loop.reduced)] == [None]


def _is_plain(loop: Loop) -> bool:
    """No address depends on data, and nothing is checked or scanned."""
    return all(x.kind not in ("position", "scan") for x in loop.scalars) and all(x.buffer for x in loop.stores)


def _is_odd(length: Size) -> bool:
    """Whether rows of this length may start off the boundaries that wide loads need."""
    return length % ALIGNMENT != 0


def _warps(elements: int, per_thread: int) -> int:
    return min(max(elements // (32 * per_thread), 1), 16)
