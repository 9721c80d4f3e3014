"""From a run's marks to its steps: what a typical one spends on each activity, and one steady step to show.

A step is a turn of the cell's loop. Where a function holds the loop, it runs from one call of compiled code to the next
from the same line. With no loop at all, the whole run is the one step.
"""

from __future__ import annotations

import statistics
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import NamedTuple

from compiler_lab.activity import Activity, Kind, Mark, Window
from compiler_lab.advice import kinds
from compiler_lab.advice.following import Following
from compiler_lab.advice.syntax import Syntax
from compiler_lab.ir.origin import Span
from compiler_lab.timing.device_trace import DeviceEvent

NOT_THE_STEPS: tuple[Kind, ...] = ("compiling", "explorer", "setup")

_MOST_STEPS = 32  # The latest are looked at.
_FEWEST_CALLS = 3  # From one line, to be taken for a loop.
_PREEMPTED = 0.03  # Seconds. With too few steps for a median, a shorter absence is put down to a busy machine.


class Stretch(NamedTuple):
    start: float  # From the step's beginning.
    seconds: float
    processor_seconds: float
    activity: Activity


@dataclass
class Steps:
    count: int  # In the whole run, as far as it is remembered.
    steady: int  # How many the figures are from. None is steady if it was the first, or compiled something.
    compiling: int  # How many compiled something.
    loop: Span | None
    seconds: dict[Activity, float]  # Of a typical step.
    calls: dict[int, float]  # Of each segment's graph in a step, by its address.
    shown: list[Stretch]
    device: list[DeviceEvent] = field(default_factory=list)  # In the step that is shown, and from its beginning.

    def spent(self, *wanted: Kind) -> float:
        return sum(seconds for activity, seconds in self.seconds.items() if activity.kind in wanted)


def steps_of(run: Following, syntax: Syntax) -> Steps:
    marks = list(run.marks)
    windows, loop = _windows(run, marks)
    latest = [(window, _cut(marks, window)) for window in windows[len(windows) > 1 :][-_MOST_STEPS:]]
    steady = [step for step in latest if len(windows) > 1 and not any(x.activity.kind == "compiling" for x in step[1])]
    steady = [step for step in steady if step[0] != run.traced] or steady  # A profiler slows the host.
    chosen = steady or latest
    split = _splitter(run, windows[len(windows) > 1 :], syntax, is_loop=len(windows) > 1)

    seconds: dict[Activity, float] = defaultdict(float)
    for activity, typical in _typical([stretches for _, stretches in chosen]).items():
        for part, share in split(activity):
            seconds[part] += typical * share
    calls = Counter(x.activity.segment for _, stretches in chosen for x in stretches if x.activity.kind == "graph")

    _, stretches = sorted(chosen, key=lambda step: step[0][1] - step[0][0])[(len(chosen) - 1) // 2]
    device = []
    if run.traced and run.traced in windows:
        events = [event._replace(start=event.start - run.traced[0]) for event in run.device_events]
        device = [*_carried_over(events, _cut(marks, run.traced), stretches)]
    shown = []
    for start, length, processor, activity in stretches:
        for part, share in split(activity):
            shown.append(Stretch(start, length * share, processor * share, part))
            start += length * share
    per_step = {segment: count / len(chosen) for segment, count in calls.items()}
    compiling = {bisect_right(windows, (mark.time,)) for mark in marks if mark.activity.kind == "compiling"}
    return Steps(len(windows), len(steady), len(compiling), loop, dict(seconds), per_step, shown, device)


def _carried_over(events: list[DeviceEvent], traced: list[Stretch], shown: list[Stretch]) -> Iterator[DeviceEvent]:
    """Each keeps its length, and starts at the same point of the host's work, or once the one before has ended."""
    matcher = SequenceMatcher(None, [x.activity for x in traced], [x.activity for x in shown])
    pairs = [(a + n, b + n) for a, b, count in matcher.get_matching_blocks() for n in range(count)]
    moments = [(0.0, 0.0), *((traced[a].start, shown[b].start) for a, b in pairs)]
    moments.append((traced[-1].start + traced[-1].seconds, shown[-1].start + shown[-1].seconds))
    free = ended = 0.0
    for event in events:
        end = event.start + event.seconds
        if event.start < ended < end:  # It was started early, and waited for the one before.
            event = event._replace(start=ended, seconds=end - ended)
        ended = end
        at = min(max(bisect_right(moments, (event.start,)), 1), len(moments) - 1)
        (old, new), (next_old, next_new) = moments[at - 1 : at + 1]
        share = min(max(event.start - old, 0) / (next_old - old or 1), 1)
        yield (moved := event._replace(start=max(new + share * (next_new - new), free)))
        free = moved.start + moved.seconds


def _windows(run: Following, marks: list[Mark]) -> tuple[list[Window], Span | None]:
    first, last = marks[0].time, marks[-1].time
    # Under `watch` the calls are the program's own, and only their graphs are seen.
    calls = run.calls or [(mark.time, mark.activity) for mark in marks if mark.activity.kind == "graph"]
    turns, loop = _main_loop(run, marks)
    # The cell's own lines repeat only in its loops. A function may hold another.
    by_calls = _between_calls((t, key) for t, key in calls if t >= first and not (loop and _is_top_level(key)))
    if loop and len(by_calls) < _FEWEST_CALLS * len(turns):
        return turns, loop
    return (by_calls, None) if len(by_calls) >= _FEWEST_CALLS - 1 else ([(first, last)], None)


def _main_loop(run: Following, marks: list[Mark]) -> tuple[list[Window], Span | None]:
    """The innermost that has most of the time: the one over batches, and not that over epochs or over the weights."""
    turns: dict[Span, list[Window]] = defaultdict(list)
    for window, loop in run.turns:
        turns[loop] += [window] * (window[0] >= marks[0].time)
    own = (0.0 if a.activity.kind in NOT_THE_STEPS else b.time - a.time for a, b in pairwise(marks))
    until = dict(zip((mark.time for mark in marks), accumulate(own, initial=0.0), strict=True))
    spent = {
        loop: sum(until[end] - until[start] for start, end in each[1:]) for loop, each in turns.items() if each[1:]
    }
    main = max((x for x in spent if 2 * spent[x] >= max(spent.values())), key=lambda x: len(turns[x]), default=None)
    return turns[main] if main else [], main


def _is_top_level(caller: Hashable) -> bool:
    return isinstance(caller, Span) and caller.function == "<module>"


def _between_calls(calls: Iterable[tuple[float, Hashable]]) -> list[Window]:
    times: dict[Hashable, list[float]] = defaultdict(list)
    for time, key in calls:
        times[key].append(time)
    commonest: list[float] = max(times.values(), key=len, default=[])
    return list(pairwise(commonest))


def _cut(marks: list[Mark], window: Window) -> list[Stretch]:
    first, last = (bisect_left(marks, time, key=lambda mark: mark.time) for time in window)
    return [
        Stretch(mark.time - window[0], end.time - mark.time, end.processor_time - mark.processor_time, mark.activity)
        for mark, end in pairwise(marks[first : last + 1])
    ]


def _typical(steps: Sequence[list[Stretch]]) -> dict[Activity, float]:
    """The median, which a busy machine moves little. What only some steps do counts by its mean processor time."""
    walls: dict[Activity, list[float]] = defaultdict(lambda: [0.0] * len(steps))
    processors: dict[Activity, list[float]] = defaultdict(lambda: [0.0] * len(steps))
    for number, stretches in enumerate(steps):
        for _, seconds, processor, activity in stretches:
            is_suspect = len(steps) < _FEWEST_CALLS and activity.kind not in ("graph", "backward", "wait")
            walls[activity][number] += processor if is_suspect and 0 < seconds - processor < _PREEMPTED else seconds
            processors[activity][number] += min(processor, seconds)
    typical = {}
    for activity, wall in walls.items():
        usual = sorted(processors[activity])[: -1 if all(wall) and len(steps) > 1 else None]  # One may be a collection.
        typical[activity] = max(statistics.median_low(wall), statistics.fmean(usual))
    return typical


def _splitter(run: Following, windows: list[Window], syntax: Syntax, is_loop: bool):  # type: ignore[no-untyped-def]
    """A function from a marked activity to its parts, each with its share of the samples that fell in it."""
    found: dict[Activity, Counter[Activity]] = defaultdict(Counter)
    refine = cache(partial(kinds.by_sample, syntax=syntax, is_loop=is_loop))
    for time, activity, stack in run.sampler.samples:
        at = bisect_right(windows, time, key=lambda window: window[0]) - 1
        if at >= 0 and time < windows[at][1]:
            found[activity][refine(activity, stack)] += 1

    @cache
    def split(activity: Activity) -> list[tuple[Activity, float]]:
        counts = found.get(activity) or Counter([kinds.by_text(activity, syntax, is_loop)])
        return [(part, counts[part] / counts.total()) for part in sorted(counts, key=_in_order)]

    return split


def _in_order(activity: Activity) -> tuple[str, int]:
    return (activity.span.filename, activity.span.line) if activity.span else ("", 0)
