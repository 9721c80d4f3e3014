"""The search for a faster schedule: from the proposed one, move to the fastest neighbour until none is faster."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from compiler_lab.ir.loops import Loop
from compiler_lab.ir.target import Target
from compiler_lab.tile.schedule import Schedule, neighbours

Times = dict[Schedule, float]

_MOST_ROUNDS = 4
_NOISE = 0.98  # A neighbour has to take less than this share of the time.


def climb(loop: Loop, start: Schedule, target: Target, measure: Callable[[Sequence[Schedule]], Times]) -> Times:
    """The times of all that it tried, in order."""
    times: Times = {}
    best = start
    for _ in range(_MOST_ROUNDS):
        times |= measure([x for x in (best, *neighbours(loop, best, target)) if x not in times])
        best, before = fastest(times), best
        if best == before:
            break
    return times


def fastest(times: Times) -> Schedule:
    """Of those within the noise of the fastest, the one that was tried first."""
    return next(schedule for schedule, time in times.items() if time * _NOISE <= min(times.values()))
