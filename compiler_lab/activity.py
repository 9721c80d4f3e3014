"""What a program's thread is doing at each moment, for as long as a report is following it.

    0.0 ms  data, line 4      2.1 ms  guards, line 5      2.2 ms  graph      3.9 ms  pause, line 6      ...

Whoever knows of a change calls `switch`. An activity lasts until the next, so no time goes missing between them.
`advice/steps.py` reads the marks.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from threading import get_ident
from time import perf_counter, thread_time
from typing import Literal, NamedTuple

from compiler_lab.ir.origin import Span

# The last two are not the program's own time. "statement" and "pause" are refined into the others afterwards.
Kind = Literal[
    "statement",  # Of a cell, run as plain Python.
    "pause",  # Between two graphs of one call, at what is no break, such as `backward()`.
    "guards",
    "graph",
    "break",
    "backward",
    "python",
    "eager",  # Tensor work outside any graph.
    "wait",  # Reading a tensor's values.
    "copy",  # Making a tensor from data that is elsewhere.
    "data",  # Fetching a loop's next item.
    "input",  # Drawing a random input.
    "setup",
    "compiling",
    "explorer",
]
Window = tuple[float, float]  # From one mark's time to another's.

_MOST_MARKS, _MOST_STEPS = 60_000, 4096
_GRAIN = 1e-8  # Seconds for each mark that the step has already, below which a statement is merged into the next.


class Activity(NamedTuple):
    kind: Kind
    span: Span | None = None
    segment: int = 0  # Its address.


class Mark(NamedTuple):
    time: float
    processor_time: float  # Of this thread. Unlike the other, it stands still while a busy machine runs something else.
    activity: Activity


COMPILING, EXPLORER = Activity("compiling"), Activity("explorer")


class Log:
    """The latest marks of the thread that made it."""

    def __init__(self) -> None:
        self.thread, self.now = get_ident(), Activity("statement")
        self.marks = deque([Mark(perf_counter(), thread_time(), self.now)], _MOST_MARKS)
        self.calls = deque[tuple[float, Hashable]](maxlen=_MOST_STEPS)  # When each call of compiled code began,
        self.turns = deque[tuple[Window, Span]](maxlen=_MOST_STEPS)  # and each turn of a loop that made one.
        self._in_this_step = 0

    def switch(self, activity: Activity) -> None:
        time, last = perf_counter(), self.marks[-1]
        if activity.kind == self.now.kind == "statement" and time - last.time < _GRAIN * self._in_this_step:
            self.marks[-1] = Mark(last.time, last.processor_time, activity)
        else:
            self._in_this_step += 1
            self.marks.append(Mark(time, thread_time(), activity))
        self.now = activity

    def end_turn(self, loop: Span, began: float) -> None:
        self._in_this_step = 0
        self.turns.append(((began, self.marks[-1].time), loop))


logs: list[Log] = []  # Those that are open. A cell may run another.


def current() -> Log | None:
    return logs[-1] if logs and logs[-1].thread == get_ident() else None


def switch(activity: Activity) -> None:
    if log := current():
        log.switch(activity)


@contextmanager
def aside(activity: Activity) -> Iterator[None]:
    """Afterwards the thread goes on with what it was doing."""
    before = log.now if (log := current()) else None
    switch(activity)
    try:
        yield
    finally:
        if log and before:
            log.switch(before)
