"""The calls of graphs that a report keeps, so that it can examine them afterwards on the values that they really had.

A program overwrites its inputs: `x.sub_(2)`, or an optimizer's step. So they are copied before each call, and the
outputs are watched for NaN. Of each graph the first call is kept, and the last two up to the first NaN. The one before
the last matters, since a NaN that a backward makes may not show until the next turn.
"""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compiler_lab.aten.modes import Modes
from compiler_lab.aten.random import States
from compiler_lab.capture.history import Segment
from compiler_lab.ir.boundary import reach_of
from compiler_lab.report.backward_callers import look_on
from compiler_lab.runtime.replay import copy_of, generator_states, with_history

MOST_BYTES = 256 << 20  # Of the copies that the calls of one report hold.
FREE_SECONDS, SHARE = 1.0, 0.05  # Watching takes at most this long, and this share of the run's time besides.

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Turn(NamedTuple):
    line: int  # Of the loop.
    number: int  # From 1.
    counter: str = ""  # Such as "i = 2".


class Held:
    """A tensor as it was: a copy, or else the tensor itself for as long as it lives and is unchanged."""

    def __init__(self, tensor: Tensor, copies: bool) -> None:
        self.original, self._stamp, self.copy = weakref.ref(tensor), stamp(tensor), None
        self._requires_grad, self._is_leaf = tensor.requires_grad, tensor.is_leaf
        if copies and _is_plain(tensor):
            with suppress(torch.OutOfMemoryError):
                self.copy = copy_of(tensor)

    def value(self) -> Tensor | None:
        if self.copy is None:
            tensor = self.original()
            return tensor if tensor is not None and stamp(tensor) == self._stamp else None
        return with_history(self.copy, self._requires_grad, self._is_leaf)


@dataclass(eq=False)
class GraphCall:
    segment: Segment
    order: int  # Among the calls of all graphs.
    number: int  # Among those of this graph, from 1.
    turns: tuple[Turn, ...]  # Of the cell's loops around it, outermost first.
    given: list[Any] = field(default_factory=list)  # The inputs, with a `Held` for each tensor.
    generators: States = field(default_factory=dict)
    tangents: dict[int, Tensor] = field(default_factory=dict)  # The gradients that autograd gave its outputs.
    modes: Modes = field(default_factory=Modes.current)
    bytes: int = 0

    @property
    def held(self) -> list[Held]:
        return [value for value in self.given if isinstance(value, Held)]

    def inputs(self) -> list[Any] | None:
        """None if one was too large to copy, and has since been changed or freed."""
        values = {held: held.value() for held in self.held}
        if any(value is None for value in values.values()):
            return None
        return [values[value] if isinstance(value, Held) else value for value in self.given]


class GraphCalls:
    def __init__(self) -> None:
        self.turns: list[Turn] = []
        self.count = 0
        self.seconds = 0.0  # Spent here, and so no part of the program's time.
        self.nan: GraphCall | None = None  # The first whose outputs, writes or gradients had one.
        self.unwatched: list[GraphCall] = []  # The first and the last of the calls that there was no time for,
        self.unwatched_count = 0  # and how many there were.
        self._by_graph: dict[int, list[GraphCall]] = {}
        self._leaves: dict[int, list[tuple[weakref.ref[Tensor], object]]] = {}  # With their gradients' stamps.
        self._started = time.perf_counter()

    @property
    def kept(self) -> list[GraphCall]:
        return sorted((call for calls in self._by_graph.values() for call in calls), key=lambda call: call.order)

    def run(self, segment: Segment, run: Callable[..., Any], inputs: Sequence[Any], keep: list[GraphCall]) -> Any:
        """Make the call. If it is watched, it is appended to `keep`."""
        self.count += 1
        self.look_at_gradients()
        call = GraphCall(segment, self.count, segment.calls, tuple(self.turns))
        if self.nan or not self._may_watch():
            if not self.nan:
                self.unwatched[1:], self.unwatched_count = [call], self.unwatched_count + 1
            return run(*inputs)
        with self._own_time():
            calls = self._by_graph.setdefault(id(segment), [])
            del calls[1:-1]
            self._hold(call, inputs)
            tensors = [(x, stamp(x)) for x in inputs if isinstance(x, Tensor)]
        outputs = run(*inputs)
        with self._own_time():
            calls.append(call)
            keep.append(call)
            self._keep_tangents(call, outputs)
            leaves = (x for x, _ in tensors if x.requires_grad and x.is_leaf)
            self._leaves[id(segment)] = [(weakref.ref(x), stamp(x.grad)) for x in leaves]
            written = [
                *(x for x, before in tensors if stamp(x) != before),
                *map(inputs.__getitem__, _written(segment)),
            ]
            self.nan = call if _has_nan([*outputs, *written]) else None
        return outputs

    def look_at_gradients(self) -> None:
        """At those that autograd has stored since their graph's latest call."""
        if self.nan or not any(self._leaves.values()) or not self._may_watch():
            return
        with self._own_time():
            for graph, leaves in self._leaves.items():
                gradients = ((getattr(leaf(), "grad", None), before) for leaf, before in leaves)
                if stored := [grad for grad, before in gradients if grad is not None and stamp(grad) != before]:
                    self._leaves[graph] = []
                    self.nan = self.nan or (self._by_graph[graph][-1] if _has_nan(stored) else None)

    def finish(self) -> None:
        self.look_at_gradients()
        self._leaves.clear()
        for calls in () if self.nan else self._by_graph.values():
            del calls[1:-1]

    def release(self) -> None:
        self._by_graph, self._leaves, self.nan = {}, {}, None

    def _may_watch(self) -> bool:
        is_recording = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        return not is_recording and self.seconds <= FREE_SECONDS + SHARE * (time.perf_counter() - self._started)

    @contextmanager
    def _own_time(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds += time.perf_counter() - start

    def _keep_tangents(self, call: GraphCall, outputs: Sequence[Any]) -> None:
        """Whether a backward overflows depends on the gradients that it starts from."""
        ends = {at: y for at, y in enumerate(outputs) if _is_plain(y) and y.grad_fn}
        size = sum(y.numel() * y.element_size() for y in ends.values())
        if size <= self._room():
            call.bytes += size
            for at, y in ends.items():
                look_on(y.grad_fn, partial(_note_tangent, weakref.ref(call), at, y.output_nr))

    def _room(self) -> int:
        return MOST_BYTES - sum(kept.bytes for calls in self._by_graph.values() for kept in calls)

    def _hold(self, call: GraphCall, inputs: Sequence[Any]) -> None:
        """Where not all fit, only those that the graph writes are copied."""
        sizes = {at: reach_of(x) * x.element_size() for at, x in enumerate(inputs) if _is_plain(x)}
        room = self._room()
        choices = (set(sizes), sizes.keys() & _written(call.segment), set[int]())
        copied = next(choice for choice in choices if sum(sizes[at] for at in choice) <= room)
        call.given = [Held(x, at in copied) if isinstance(x, Tensor) else x for at, x in enumerate(inputs)]
        call.bytes = sum(sizes[at] for at in copied)
        call.generators = generator_states()


def _note_tangent(known: weakref.ref[GraphCall], position: int, slot: int, gradients: Sequence[Any]) -> None:
    if (call := known()) and _is_plain(gradients[slot]):
        call.tangents[position] = gradients[slot].detach().clone()


def _written(segment: Segment) -> Sequence[int]:
    return segment.compiled.executable.written if segment.compiled and segment.compiled.executable else ()


def _is_plain(x: Any) -> bool:
    return type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided and not (x.is_nested or x.is_meta)


def stamp(x: Tensor | None) -> object:
    """Equal while a tensor is unchanged, as far as PyTorch counts its changes."""
    if x is None or not _is_plain(x):
        return id(x)
    return -1 if x.is_inference() else x._version, x.data_ptr(), x.dtype, x.shape, x.stride()


def _has_nan(values: Iterable[Any]) -> bool:
    """A maximum is NaN if any element is. Each device is waited for once."""
    largest: dict[torch.device, list[Tensor]] = {}
    for x in (value.detach() for value in values if _is_plain(value) and value.numel()):
        if x.dtype in _FLOATS or x.is_complex():
            largest.setdefault(x.device, []).append((x.abs() if x.is_complex() else x).max().float())
    return any(torch.stack(found).isnan().any() for found in largest.values())
