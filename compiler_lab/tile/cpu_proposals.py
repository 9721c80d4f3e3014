"""The schedule that is proposed for a loop nest on a CPU."""

from __future__ import annotations

from dataclasses import replace

import torch

from compiler_lab.fuse.access import ordered_axes, reduces_columns, short_axis, weighted_accesses
from compiler_lab.fuse.phases import Phases
from compiler_lab.fuse.storage import LONGEST_ON_THE_STACK
from compiler_lab.ir.loops import Loop, Scalar, Store, average_step, extent, stride_along, volume
from compiler_lab.ir.sizes import Atom, hint
from compiler_lab.ir.target import Target
from compiler_lab.tile.cpu_borders import can_have_borders, middle_of
from compiler_lab.tile.cpu_stages import (
    MOST_TRANSPOSED,
    buffer_of,
    can_transpose,
    changing,
    depths,
    irregular,
    is_hard,
    is_heavy,
    positions_of,
)
from compiler_lab.tile.schedule import MOST_ON_THE_STACK, Schedule, power_of_two, refusal

_WORTH_THREADS = 100_000  # Operations. Below this, waking a CPU's threads takes longer than the work.
_LANES, _COLUMNS, _STRETCH = 16, 256, 4096
_TRANSPOSED = {True: (32, 256), False: (128, 64)}  # By whether it has AVX-512, where long rows save a fifth.
_LONGEST_IN_LANES = 1024  # A longer loop spends little of its time on its end.
_MOST_PEELED = 200  # Scalars. Each piece of the loop repeats them.
_LONGEST_FLOAT_SUM = {False: 8192, True: 256}  # Along rows, and along columns. Longer ones add up in double.
_LONGEST_PART = 1024  # Of a sum over several axes, whose innermost loop adds up in float and the rest in double.
_SHORTEST_PART = 256  # With fewer, joining the lanes of each takes longer than adding in double.


def proposed(loop: Loop, target: Target) -> Schedule:
    operations = sum(x.detail.cost if x.kind == "apply" else 1 for x in loop.scalars)
    schedule = Schedule((0,), threads_from=_WORTH_THREADS // max(operations, 1) + 1)
    if not loop.reduced:
        return _pointwise(loop, schedule, target)
    length, in_columns = volume(loop.reduced), _suits_columns(loop) and not ordered_axes(loop)
    is_long = not isinstance(length, int) or length > _LONGEST_FLOAT_SUM[in_columns or reduces_columns(loop)]
    schedule = replace(schedule, blocks=(0, 0), sums="double" if is_long and _sums_floats(loop) else "float")
    if in_columns:
        return _columns(loop, schedule, target)
    return _rows_side_by_side(loop, schedule, target) or _rows(loop, schedule, target)


def _suits_columns(loop: Loop) -> bool:
    """Not if the largest load, though it walks neither way, takes shorter steps along the row."""
    if _slides(loop) or _only_columns_are_whole(loop):
        return True
    if not reduces_columns(loop):
        return False
    address, _ = max(weighted_accesses(loop), key=lambda access: access[1])
    across, along = (average_step(address, axes[-1]) for axes in (loop.outer, loop.reduced))
    return not (0 < along < across and across > _LANES)


def _only_columns_are_whole(loop: Loop) -> bool:
    """Whether lanes along a row would have to gather, where lanes across rows load whole vectors or one number."""
    if not loop.outer or loop.chunk_axes() or hint(extent(loop.outer[-1])) < _LANES:
        return False
    return bool(irregular(loop, loop.reduced[-1])) and not irregular(loop, loop.outer[-1])


def _slides(loop: Loop) -> bool:
    """Whether each row is a window that begins one element after the last, and there are more of them than it has."""
    if not loop.outer or loop.chunk_axes():
        return False
    axes = loop.outer[-1], loop.reduced[-1]
    across, along = (hint(extent(x)) for x in axes)
    swept = [x.index for x in loop.scalars if x.kind == "load" and all(stride_along(x.index, a) != 0 for a in axes)]
    is_a_window = bool(swept) and all(stride_along(index, a) in (1, -1) for index in swept for a in axes)
    return is_a_window and across >= max(along, _LANES)


def _pointwise(loop: Loop, schedule: Schedule, target: Target) -> Schedule:
    outer = [x for x in loop.outer if x != short_axis(loop)]
    if not outer or ordered_axes(loop):
        return schedule
    along, is_whole = outer[-1], outer == loop.outer
    if is_whole and (crossing := _crossing(loop)):
        way, items = crossing
        blocks = _TRANSPOSED[target.masked_lanes == _LANES]
        schedule = replace(schedule, blocks=blocks, cut=outer.index(way) + 1, loads="transposed")
        if len(items) > MOST_TRANSPOSED or not all(can_transpose(x, way, along) for x in items):
            along, schedule = way, replace(schedule, flipped=True)
    elif hint(volume(outer[:-1])) < 64 and hint(extent(along)) > _STRETCH:
        schedule = replace(schedule, blocks=(_STRETCH,))
    return _in_lanes(loop, schedule, along, target) if is_whole else schedule


def _crossing(loop: Loop) -> tuple[Atom, list[Scalar | Store]] | None:
    """Another axis than the innermost that large loads or stores walk along, and those."""
    *others, last = loop.outer
    awkward, points = irregular(loop, last), hint(volume(loop.outer))
    large = [x for x in loop.indexed() if x in awkward and 64 * hint(buffer_of(x).type.numel) >= points]
    jumping = [x for x in large if stride_along(x.index, last) not in (1, -1, 2)]
    walkers = {way: [x for x in jumping if stride_along(x.index, way) == 1] for way in others}
    walkers = {
        way: [x for x in items if changing(loop, way).isdisjoint(positions_of(x))] for way, items in walkers.items()
    }
    best = max(walkers.items(), key=lambda pair: len(pair[1]), default=None)
    return best if best and best[1] else None


def _columns(loop: Loop, schedule: Schedule, target: Target) -> Schedule:
    length, along = volume(loop.reduced), loop.outer[-1]
    block = _COLUMNS if hint(volume(loop.outer)) >= 8 * _COLUMNS else _COLUMNS // 4
    block = min(block, -(-hint(extent(along)) // _LANES) * _LANES) if isinstance(extent(along), int) else block
    if isinstance(length, int) and _has_several_sweeps(loop) and length * _LANES <= MOST_ON_THE_STACK:
        block = min(block, max(LONGEST_ON_THE_STACK // length // _LANES, 1) * _LANES)
        schedule = replace(schedule, remembered=2)
    schedule = replace(schedule, blocks=(block, 0))
    return _in_lanes(loop, schedule, along, target)


def _rows_side_by_side(loop: Loop, schedule: Schedule, target: Target) -> Schedule | None:
    """A lane for each row, where a row is scanned, or so short that joining its lanes would be most of the work."""
    if len(loop.reduced) > 1 or not loop.outer or not isinstance(length := volume(loop.reduced), int):
        return None
    along, has_scan = loop.outer[-1], any(x.kind == "scan" for x in loop.scalars)
    is_a_chain = _has_several_sweeps(loop) or any(map(is_heavy, loop.scalars))
    if has_scan:
        pays = length <= _LONGEST_IN_LANES and (is_a_chain or length > 3 * _LANES)
    else:
        pays = is_a_chain and length <= (3 * _LANES if length % (target.masked_lanes or 1) else _LANES)
    awkward = irregular(loop, along)
    if not pays or hint(extent(along)) < 2 * _LANES or not 0 < len(awkward) <= MOST_TRANSPOSED:
        return None
    block = min(max(_LONGEST_IN_LANES // length // _LANES, 1), 4) * _LANES
    together = replace(schedule, blocks=(block, 0), loads="transposed", remembered=2, lanes=target.masked_lanes)
    if _gains_by_stages(loop, along) and length <= _LONGEST_IN_LANES // 2:  # A stage needs several vectors to overlap.
        together = replace(together, blocks=(max(block, 2 * _LANES), 0), staged=True)
    is_possible = all(can_transpose(x, loop.reduced[0], along) for x in awkward) and not refusal(loop, together, target)
    return together if is_possible else None


def _rows(loop: Loop, schedule: Schedule, target: Target) -> Schedule:
    length, last = volume(loop.reduced), extent(loop.reduced[-1])
    is_held = isinstance(length, int) and length <= LONGEST_ON_THE_STACK
    schedule = replace(schedule, remembered=4 * is_held, staged=_gains_by_stages(loop, loop.reduced[-1]))
    sums_rows = len(loop.reduced) > 1 and _sums_floats(loop)
    if _sums_floats(loop) and not sums_rows and schedule.sums == "float" and hint(length) > _LONGEST_PART:
        # Equal terms all round the same way, so no lane may add up many.
        wide = replace(schedule, lanes=4 * _LANES)
        if length % wide.lanes == 0 and not irregular(loop, loop.reduced[-1]) and not refusal(loop, wide, target):
            return wide
        schedule = replace(schedule, sums="double")
    spelled = _in_lanes(loop, schedule, loop.reduced[-1], target)
    schedule = replace(spelled, lanes=0, peels=spelled.peels and not spelled.lanes)
    if spelled.lanes:
        if not sums_rows or hint(length) <= _LONGEST_PART:
            return spelled
        if hint(last) < _SHORTEST_PART or irregular(loop, loop.reduced[-1]):
            return replace(spelled, sums="double")
    # After each turn of an outer loop its lanes join the total one by one, which in float rounds as a serial sum does.
    if sums_rows:
        return replace(schedule, sums="parts" if isinstance(last, int) and last <= _LONGEST_PART else "double")
    return schedule


def _in_lanes(loop: Loop, schedule: Schedule, along: Atom, target: Target) -> Schedule:
    """With its lanes spelled out, if it is short or its costly work might otherwise have no vector form."""
    length, varying = extent(along), changing(loop, along)
    lanes = target.masked_lanes or _LANES
    lanes = min(power_of_two(length), lanes) if isinstance(length, int) and not any(schedule.blocks) else lanes
    is_short, is_ragged = hint(length) <= _LONGEST_IN_LANES, length % lanes != 0
    may_peel = len(varying) <= _MOST_PEELED
    middle = middle_of(loop, along) if may_peel and can_have_borders(loop, schedule) else None
    schedule = replace(schedule, peels=bool(middle), staged=_gains_by_stages(loop, along))
    awkward = irregular(loop, along, middle)
    if schedule.loads == "transposed":
        down = loop.outer[-1 if schedule.flipped else schedule.cut - 1]
        awkward = {x for x in awkward if not can_transpose(x, down, along)}
    stores = {x for x in awkward if isinstance(x, Store)}
    if any(x.positions or stride_along(x.index, along) != 1 for x in stores) or (is_ragged and not target.masked_lanes):
        return schedule
    if stores and hint(length) >= 2 * _LANES and not is_hard(awkward - stores, along):
        return schedule  # Narrow results are stored sooner in the compiler's own, longer vectors.
    if awkward:
        is_narrow = any(buffer_of(x).type.dtype.itemsize < 4 for x in awkward)
        stays_scalar = is_narrow and (hint(length) < 4 * _LANES or along in loop.reduced)
        pays = stays_scalar or ((is_short or is_hard(awkward - stores, along)) and any(map(is_heavy, varying)))
    else:
        pays = is_short and (is_ragged or along in loop.reduced)
    # Under AVX2, a masked store can take a dozen cycles. Under AVX-512, masked vectors stream at a third of the speed.
    peels = bool(middle) or (may_peel and is_ragged and hint(length) > lanes)
    spelled = replace(schedule, lanes=lanes, peels=peels)
    return spelled if pays and not refusal(loop, spelled, target) else schedule


def _gains_by_stages(loop: Loop, along: Atom) -> bool:
    varying = changing(loop, along)
    longest = max(depths([x for x in loop.scalars if x in varying]).values(), default=0)
    return longest > 1 and hint(extent(along)) >= _LANES


def _has_several_sweeps(loop: Loop) -> bool:
    phases = Phases(loop).phases
    return sum(bool(phase.reductions or phase.stores) for phase in phases) > 1


def _sums_floats(loop: Loop) -> bool:
    return any(x.kind == "reduce" and x.detail.kind == "sum" and x.dtype == torch.float32 for x in loop.scalars)
