"""Looking at another thread's stack now and then, to learn which line of plain Python is taking the time.

Nothing of PyTorch's may be named here: no CUDA graph is recorded beside a thread that could be using it.
"""

from __future__ import annotations

import gc
import sys
import threading
import time
from types import CodeType
from typing import NamedTuple

from compiler_lab.activity import Activity, Log

Stack = tuple[tuple[CodeType, int, int], ...]  # Each frame's code, instruction and line, innermost first.

_INTERVAL = 0.001  # Seconds. It grows, so that an hour's run takes about 20,000 samples.
_SWITCH_INTERVAL = 0.0005  # With Python's own 5 ms, nearly every sample would fall where an operator frees the lock.
_DEEPEST = 80
_KNOWN = ("graph", "compiling", "explorer")  # A sample would add nothing to these.


class Sample(NamedTuple):
    time: float
    activity: Activity
    stack: Stack


class Sampler:
    def __init__(self, log: Log) -> None:
        self.samples: list[Sample] = []
        self._log, self._stacks, self._stopped = log, dict[Stack, Stack](), threading.Event()
        self._thread = threading.Thread(target=self._run, name="Compiler Lab's sampler", daemon=True)

    def __enter__(self) -> Sampler:
        self._before = sys.getswitchinterval()
        sys.setswitchinterval(min(_SWITCH_INTERVAL, self._before))
        self._ours = sys.getswitchinterval()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        if sys.getswitchinterval() == self._ours:
            sys.setswitchinterval(self._before)
        self._thread.join()

    def _run(self) -> None:
        log, looks = self._log, 0
        while not self._stopped.wait(0.02 if log.now.kind == "compiling" else _INTERVAL * (1 + looks / 1000) ** 2):
            activity = log.now
            looks += activity.kind != "compiling"
            if activity.kind not in _KNOWN:
                stack = _stack_of(log.thread)
                self.samples.append(Sample(time.perf_counter(), activity, self._stacks.setdefault(stack, stack)))


def _stack_of(thread: int) -> Stack:
    """A collection here would run the program's finalizers in our thread, and before Python 3.11.8 could deadlock."""
    collects = gc.isenabled()
    gc.disable()
    try:
        frame, found = sys._current_frames().get(thread), list[tuple[CodeType, int, int]]()
        while frame and len(found) < _DEEPEST:
            found.append((frame.f_code, frame.f_lasti, frame.f_lineno or frame.f_code.co_firstlineno))
            frame = frame.f_back
        return tuple(found)
    finally:
        if collects:
            gc.enable()
