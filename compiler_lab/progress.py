"""Saying which stage a long compile has reached: on a terminal by default, and to a listener where one is set."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from compiler_lab import activity

QUIET_SECONDS = 1.5  # A compile that is over by then shows nothing.


def _on_a_terminal(text: str) -> None:
    if getattr(sys.stderr, "isatty", bool)():
        print(f"\r\033[K{text}", end="", file=sys.stderr, flush=True)


# It is given a line of text as each stage begins, and an empty one when the compile is over.
listener: ContextVar[Callable[[str], None]] = ContextVar("listener", default=_on_a_terminal)


@dataclass
class _Compile:
    name: str
    started: float
    is_shown: bool = False


_current: ContextVar[_Compile | None] = ContextVar("compile", default=None)
_spent: ContextVar[float] = ContextVar("seconds compiling", default=0.0)


def seconds_compiling() -> float:
    """That this thread has spent so far. Whoever times a run takes them out."""
    return _spent.get()


@contextmanager
def compiling(name: str) -> Iterator[None]:
    current = _Compile(name, time.perf_counter())
    token = _current.set(current)
    try:
        with activity.aside(activity.COMPILING):
            yield
    finally:
        _current.reset(token)
        if _current.get() is None:
            _spent.set(_spent.get() + time.perf_counter() - current.started)
        if current.is_shown:
            listener.get()("")


def bar(done: int, total: int) -> str:
    return f"[{'#' * (20 * done // total):.<20}] {done} of {total}"


def reached(stage: str) -> None:
    if (current := _current.get()) and (seconds := time.perf_counter() - current.started) >= QUIET_SECONDS:
        current.is_shown = True
        listener.get()(f"Compiling {current.name}: {stage} ({seconds:.0f} s)")
