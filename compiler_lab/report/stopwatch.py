"""Times a live report's graphs by replaying them, a slice at a time, and files the results in its document."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from compiler_lab import timing
from compiler_lab.capture.history import Segment
from compiler_lab.compiled import CompiledGraph
from compiler_lab.report.document import Document, Measurement
from compiler_lab.report.replay import executables
from compiler_lab.report.verdict import judge

INPUT_CAP = 2 * 2**30  # Bytes of inputs that one report may keep alive. Parameters live on in their modules anyway.


class Stopwatch:
    def __init__(self, document: Document, segments: Sequence[Segment]) -> None:
        self.document = document
        self.replayable: dict[int, tuple[CompiledGraph, tuple[Any, ...]]] = {}
        held = 0
        for index, segment in enumerate(segments):
            if segment.inputs is None or segment.compiled is None or segment.compiled.executable is None:
                continue
            size = _bytes_held(segment.inputs)
            if held + size <= INPUT_CAP:
                held += size
                self.replayable[index] = (segment.compiled, segment.inputs)
            else:
                document.notes.append(f"A graph is not timed: a report holds at most {INPUT_CAP >> 30} GiB of inputs.")
        document.timing.expected = sum(_steps(compiled) for compiled, _ in self.replayable.values())
        self._layouts = self._current_layouts()
        self._work = self._measure()
        self.finished = not self.replayable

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
        self.document.verdict = judge(self.document)

    def check_inputs(self) -> None:
        """`model.half()` or `x.resize_(...)` changes a tensor in place, and a kernel would then read past its end."""
        if self._current_layouts() != self._layouts:
            self.release()

    def release(self) -> None:
        """Let go of the inputs."""
        self.replayable, self._work, self.finished = {}, iter(()), True

    def _current_layouts(self) -> list[object]:
        tensors = (t for _, inputs in self.replayable.values() for t in inputs if isinstance(t, torch.Tensor))
        return [(t.dtype, t.device, t.shape, t.stride(), t.untyped_storage().nbytes()) for t in tensors]

    def _measure(self) -> Iterator[None]:
        results = self.document.timing
        for index, (compiled, inputs) in self.replayable.items():
            results.device = timing.device_name(compiled)
            for found in timing.measure(compiled, inputs):
                figures = (found.median_us, found.spread_us, int(found.bytes), int(found.flops))
                results.measurements.append(Measurement(index, found.id, found.name, found.kind, *figures))
                yield
        for _, inputs in list(self.replayable.values())[:1]:
            device = next((value.device for value in inputs if isinstance(value, torch.Tensor)), torch.device("cpu"))
            results.peak_bandwidth = timing.peak_bandwidth(device)


def _steps(compiled: CompiledGraph) -> int:
    return sum(len(executable.program.work) for executable in executables(compiled)) + len(("compiled", "eager"))


def _bytes_held(inputs: tuple[Any, ...]) -> int:
    tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
    return sum(t.numel() * t.element_size() for t in tensors if not isinstance(t, torch.nn.Parameter))
