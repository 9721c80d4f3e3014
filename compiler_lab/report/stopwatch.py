"""Times a live report's graphs by replaying them, a slice at a time, and files the results in its document."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from compiler_lab import timing
from compiler_lab.aten.modes import Modes
from compiler_lab.capture.history import Segment
from compiler_lab.pipeline.compiled import CompiledGraph
from compiler_lab.report.costs import total_microseconds
from compiler_lab.report.document import Document, Measurement, Timing
from compiler_lab.report.lineage import Lineage
from compiler_lab.report.replay import ForeignGraph, device_of
from compiler_lab.report.verdict import judge

INPUT_CAP = 2 * 2**30  # Bytes of inputs that one report may keep alive. Parameters live on in their modules anyway.


class Stopwatch:
    def __init__(self, document: Document, segments: Sequence[Segment], other: Stopwatch | None = None) -> None:
        """`other` is the second engine's, which takes turns with this one."""
        self.document, self._other = document, other
        self.replayable: dict[int, tuple[CompiledGraph, tuple[Any, ...]]] = {}
        self._segments = segments
        self._leader: Stopwatch | None = None  # That of the real run, if this is the second engine's.
        self._has_counted = False
        if other:
            other._leader = self
        held = 0
        for index, segment in enumerate(segments):
            if segment.inputs is None or segment.compiled is None or not _replays(segment.compiled):
                continue
            size = _bytes_held(segment.inputs)
            if held + size <= INPUT_CAP:
                held += size
                self.replayable[index] = (segment.compiled, segment.inputs)
            else:
                document.notes.append(f"A graph is not timed: a report holds at most {INPUT_CAP >> 30} GiB of inputs.")
        self._layouts = self._current_layouts()
        self.restart()

    def restart(self) -> None:
        """Forget what has been measured, as when a kernel has been edited."""
        self.document.timing, other = Timing(), self._other
        self._expect()
        self._work = self._in_turns(other) if other else self._measure()
        self.finished: bool = not self.replayable and (other is None or other.finished)

    def advance(self, seconds: float) -> None:
        """Work for about this long. It can be called again to go on."""
        self.check_inputs()
        deadline = time.perf_counter() + seconds
        try:
            for _ in self._work:
                if time.perf_counter() >= deadline:
                    break
            else:
                self.finished = True
                self.document.timing.expected = len(self.document.timing.measurements)
        except Exception as error:  # Timing is an extra. Its failure must not cost the user the report.
            self.finished = True
            self.document.errors.append(f"Timing failed: {type(error).__name__}: {error}")
        self.document.timing.total_us = total_microseconds(self.document)
        self.document.verdict = judge(self.document)

    def check_inputs(self) -> None:
        """`model.half()` or `x.resize_(...)` changes a tensor in place, and a kernel would then read past its end."""
        if self._current_layouts() != self._layouts:
            self.release()

    def release(self) -> None:
        """Let go of the inputs."""
        self.replayable, self._work, self.finished = {}, iter(()), True
        if self._other:
            self._other.release()

    def _current_layouts(self) -> list[object]:
        tensors = (t for _, inputs in self.replayable.values() for t in inputs if isinstance(t, torch.Tensor))
        return [(t.dtype, t.device, t.shape, t.stride(), t.untyped_storage().nbytes()) for t in tensors]

    def _in_turns(self, other: Stopwatch) -> Iterator[None]:
        """So that both engines meet the machine in much the same state."""
        for _ in self._measure():
            while not other.finished and _share_done(other.document) < _share_done(self.document):
                other.advance(0)
                yield
            yield
        while not other.finished:
            other.advance(0)
            yield

    def _count_backwards(self) -> None:
        """Just before the first replay, which adds to the counts. The program may have called `backward` by now."""
        if self._has_counted:
            return
        self._has_counted = True
        for shown, segment in zip(self.document.segments, self._segments, strict=True):
            shown.backward_calls = segment.backward_calls
        if self._leader:  # The second engine's run stopped short of the backward, but both are timed on the same job.
            trained = [segment for segment in self._leader.document.segments if segment.backward_calls]
            share = sum(s.backward_calls or 0 for s in trained) / max(sum(s.calls for s in trained), 1)
            for index, (compiled, _) in self.replayable.items():
                shown = self.document.segments[index]
                shown.backward_calls = round(shown.calls * share) * getattr(compiled, "has_backward", False)
        self._expect()

    def _backwards(self, index: int) -> float:
        """For each call. Pieces of a backward may leave most of it out, so the whole one does not stand for them."""
        segment = self.document.segments[index]
        if self.replayable[index][0].has_pieces:
            return 0.0
        return (segment.backward_calls or 0) / max(segment.calls, 1)

    def _expect(self) -> None:
        graphs = self.replayable.items()
        self.document.timing.expected = sum(_steps(compiled, self._backwards(at) > 0) for at, (compiled, _) in graphs)

    def _measure(self) -> Iterator[None]:
        self._count_backwards()
        results = self.document.timing
        for index, (compiled, inputs) in self.replayable.items():
            foreign = isinstance(compiled, ForeignGraph)
            results.device = timing.device_name(device_of(inputs) if foreign else compiled)
            measure = compiled.measure if isinstance(compiled, ForeignGraph) else partial(timing.measure, compiled)
            segment = self.document.segments[index]
            origins = Lineage(self.document, segment.graph).origins_by_step() if segment.graph else {}
            for found in measure(inputs, self._backwards(index)):
                if found:
                    calls = segment.backward_calls if found.id.startswith("backward") else segment.calls
                    made = Measurement(index, **asdict(found), calls=calls, origins=origins.get(found.id, ()))
                    results.measurements.append(made)
                    if found.kind == "graph" and device_of(inputs).type == "cpu":
                        results.busy = results.busy or timing.threads_are_late()
                yield
        for compiled, inputs in list(self.replayable.values())[:1]:
            results.peak_bandwidth = timing.peak_bandwidth(device_of(inputs))
            modes = getattr(compiled.executable or compiled, "modes", None)
            if modes and any(step.flops or step.kind == "library" for step in results.measurements):
                yield
                dtype = _arithmetic_type(inputs, modes)
                results.peak_arithmetic = timing.peak_arithmetic(device_of(inputs), dtype)
                results.arithmetic_type = str(dtype).removeprefix("torch.")


def _replays(compiled: CompiledGraph) -> bool:
    return compiled.replays if isinstance(compiled, ForeignGraph) else compiled.executable is not None


def _share_done(document: Document) -> float:
    return len(document.timing.measurements) / max(document.timing.expected, 1)


def _steps(compiled: CompiledGraph, backward: bool) -> int:
    steps = compiled.steps(backward) if isinstance(compiled, ForeignGraph) else 0
    return steps + sum(len(x.program.work) for x in compiled.executables[: 1 + backward]) + len(("compiled", "eager"))


def _arithmetic_type(inputs: Sequence[Any], modes: Modes) -> torch.dtype:
    """The dtype that the graph's matrix products would have: autocast's, or else its largest input's."""
    device = device_of(inputs).type
    with modes.restored():
        if torch.is_autocast_enabled(device):
            return torch.get_autocast_dtype(device)
    floats = [x for x in inputs if isinstance(x, torch.Tensor) and x.is_floating_point() and x.element_size() > 1]
    return max(floats, key=torch.numel).dtype if floats else torch.float32


def _bytes_held(inputs: tuple[Any, ...]) -> int:
    tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
    return sum(t.numel() * t.element_size() for t in tensors if not isinstance(t, torch.nn.Parameter))
