"""Following a real run: the marks that its calls, graphs and breaks leave, samples of its stack, and its inputs."""

from __future__ import annotations

import ctypes
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

from torch import Tensor

from compiler_lab import activity
from compiler_lab.activity import EXPLORER, Activity, Log, Window
from compiler_lab.capture.breaks import is_library
from compiler_lab.capture.history import Segment
from compiler_lab.ir.origin import Span
from compiler_lab.report.graph_calls import stamp
from compiler_lab.report.journal import JournalTrail
from compiler_lab.timing.device_trace import DeviceEvent, DeviceTrace, device_to_trace
from compiler_lab.timing.sampler import Sampler

_FIRST_LOOKS = 4  # At a graph's inputs. There is one more at the end.
_TRACED_TURN = 4  # By then a graph has been compiled, and recorded as a CUDA graph.


class Inputs:
    """Which inputs of one graph were not the same in every call that was looked at."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        self.looks, self.changed = 1, set[int]()
        self._first = [(weakref.ref(x), _state(x)) if isinstance(x, Tensor) else (None, x) for x in inputs]

    def look(self, inputs: Sequence[Any], only: type = object) -> None:
        self.looks += 1
        for at, (x, (known, state)) in enumerate(zip(inputs, self._first, strict=False)):
            if known is None:
                is_same = x is state or (type(x) in (int, float) and x == state)
            else:
                is_same = isinstance(x, Tensor) and known() is x and _state(x) == state
            if not is_same and isinstance(x, only):
                self.changed.add(at)


def _state(x: Tensor) -> object:
    """With its first bytes, since PyTorch does not count a write through `.data` or NumPy."""
    known = stamp(x)
    is_readable = isinstance(known, tuple) and x.is_cpu and x.is_contiguous() and x.data_ptr()
    return known, is_readable and ctypes.string_at(x.data_ptr(), min(x.nbytes, 256))


class Following(Log):
    """Use it in a `with` block around the run. If it `traces`, one step of a loop runs under `torch.profiler`."""

    def __init__(self, traces: bool = False) -> None:
        super().__init__()
        self.sampler, self.inputs = Sampler(self), dict[int, Inputs]()
        self.device_events: list[DeviceEvent] = []
        self.traced: Window | None = None  # The turn that those are of.
        self.resting = [self.now]  # What goes on once the code that is running returns. The innermost is last.
        self._traces, self._trace, self._open = traces, list[DeviceTrace](), ExitStack()

    def __enter__(self) -> Following:
        self._open.enter_context(self.sampler)
        self._open.callback(activity.logs.remove, self)
        self._open.callback(self._stop_tracing)
        self._open.callback(self.switch, EXPLORER)
        activity.logs.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()

    def look(self, segment: Segment, inputs: Sequence[Any]) -> None:
        if (known := self.inputs.get(id(segment))) is None:
            self.inputs[id(segment)] = Inputs(inputs)
        elif known.looks < _FIRST_LOOKS:
            known.look(inputs)

    @contextmanager
    def between_turns(self, loop: Span, began: float, fetches: bool) -> Iterator[None]:
        """What the block does is the explorer's. The next step begins after it, with the wait for its item."""
        self.switch(EXPLORER)
        is_traced = any(trace.started <= began for trace in self._trace)
        self._stop_tracing()
        yield
        if self._traces and len(self.turns) + 1 == _TRACED_TURN and (device := device_to_trace()) is not None:
            with warnings.catch_warnings(action="ignore"):
                self._trace.append(DeviceTrace(device))
        self.switch(Activity("data" if fetches else "statement", loop))
        self.end_turn(loop, began)
        self.traced = self.turns[-1][0] if is_traced else self.traced

    def _stop_tracing(self) -> None:
        while self._trace:
            trace = self._trace.pop()
            with warnings.catch_warnings(action="ignore"):
                self.device_events = trace.stop()


def current() -> Following | None:
    return log if isinstance(log := activity.current(), Following) else None


@contextmanager
def calling(caller: FrameType | None) -> Iterator[None]:
    """The block of one call of compiled code. It belongs to the user's innermost line, from `caller` outwards."""
    if (log := current()) is None:
        yield
        return
    while caller and caller.f_back and is_library(caller.f_code.co_filename):
        caller = caller.f_back
    span = caller and Span(caller.f_code.co_filename, caller.f_lineno, caller.f_code.co_name)
    del caller
    log.resting.append(Activity("guards", span))
    try:
        with activity.aside(log.resting[-1]):
            log.calls.append((log.marks[-1].time, span))
            yield
    finally:
        log.resting.pop()


def run_graph(segment: Segment, run: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    if (log := current()) is None:
        return run(*inputs)
    log.look(segment, inputs)
    log.switch(Activity("graph", None, id(segment)))
    try:
        return run(*inputs)
    finally:
        log.switch(EXPLORER)


def leave_graph(segment: Segment) -> None:
    """For another engine, whose guards cannot be told from the Python that leads up to them."""
    if log := current():
        log.switch(_after_graph(segment, log))


def _after_graph(segment: Segment, log: Following) -> Activity:
    """What a segment does once its graph has run."""
    if segment.stops_at is None:
        return log.resting[-1]
    return Activity("break" if segment.ends_in else "pause", segment.stops_at)


class FollowedTrail(JournalTrail):
    """It marks the parts of each segment of ours. What the explorer adds around a graph is marked as its own."""

    def run(self, segment: Segment, run: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        if (log := current()) is None:
            return super().run(segment, run, arguments)
        log.resting.append(after := _after_graph(segment, log))
        log.switch(EXPLORER if segment.fx else after)
        following = None
        try:
            following, state = super().run(segment, run, arguments)
            return following, state
        finally:
            log.resting.pop()
            if following is None:
                log.switch(log.resting[-1])
            elif not following.eager:
                log.switch(Activity("guards", after.span))

    def around_graph(self, run: Callable[..., Any]) -> Callable[..., Any]:
        watched = super().around_graph(
            lambda *inputs: run_graph(self._running, run, inputs) if self._running else run(*inputs)
        )

        def marked(*inputs: Any) -> Any:
            results = watched(*inputs)
            if log := current():
                log.switch(log.resting[-1])
            return results

        return marked
