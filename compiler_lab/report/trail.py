"""The order in which a real run went through its segments, and the time that it spent at each graph break."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import count
from time import perf_counter
from typing import Any

from compiler_lab import progress
from compiler_lab.capture.history import History, Segment
from compiler_lab.report.backward_callers import watch_backward

_MOST_STEPS = 2000
_ticks = count()  # Shared, so that the trails of one cell can be merged.


class Trail:
    """A break's time runs from the end of the graph before it to the moment that the next segment's guards hold."""

    def __init__(self, history: History) -> None:
        self._history = history
        self.restart()

    def restart(self) -> None:
        self.steps: list[tuple[int, Segment]] = []
        self.seconds: dict[int, float] = {}  # By the address of the break.
        self._since = 0.0
        self._running: Segment | None = None
        self._stopped: tuple[Segment, int] | None = None  # With the number of segments that existed by then.

    def run(self, segment: Segment, run: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        if self._stopped and segment.resumes is not None:
            self._charge(*self._stopped)
        if len(self.steps) < _MOST_STEPS:
            self.steps.append((next(_ticks), segment))
        self._stopped, self._since, existing = None, _clock(), len(self._history.segments)
        self._running = segment
        result = run(*arguments)
        if segment.ends_in is not None:
            self._charge(segment, existing)
            self._stopped = (segment, len(self._history.segments))
        return result

    def around_graph(self, run: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*inputs: Any) -> Any:
            segment = self._running
            results = run(*inputs)
            if segment and segment.compiled and segment.compiled.backward:
                watch_backward(results, segment.backward_callers)
            self._since = _clock()
            return results

        return timed

    def _charge(self, segment: Segment, existing: int) -> None:
        """A stretch in which something was compiled says nothing of what the break costs from now on."""
        now, key = _clock(), id(segment.ends_in)
        if len(self._history.segments) == existing:
            self.seconds[key] = self.seconds.get(key, 0.0) + now - self._since
        self._since = now


def _clock() -> float:
    """It stands still while anything is compiled or built, which happens only once."""
    return perf_counter() - progress.seconds_compiling()


def order_of(histories: Iterable[History]) -> list[int]:
    """Indices of the histories' segments as they ran. A way through a function that was taken before is left out."""
    indices = {id(segment): index for index, segment in enumerate(s for h in histories for s in h.segments)}
    steps = sorted(step for history in histories if history.trail for step in history.trail.steps)
    ways: list[list[int]] = []
    for _, segment in steps:
        if segment.resumes is None or not ways:
            ways.append([])
        if (index := indices.get(id(segment))) is not None and index not in ways[-1]:
            ways[-1].append(index)
    return [index for way in dict.fromkeys(map(tuple, ways)) for index in way]
