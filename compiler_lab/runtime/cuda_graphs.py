"""Recording a graph's launches once, and replaying them with one call to the driver.

A recording holds addresses. An input that stays where it is, as a weight does, is read in place, and its
address is checked on every call. One that moves is copied to a fixed place. Results are copied out, so
nothing that the user holds is ever overwritten by a later call.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from compiler_lab.fuse.steps import Call, Schedule
from compiler_lab.fuse.work import flops, traffic
from compiler_lab.ir.boundary import view_of
from compiler_lab.ir.graph import Graph, TensorType
from compiler_lab.prims.calls import Extern

Run = Callable[..., Sequence[Any]]

RULE = "cuda-graphs"

_WARM_CALLS = 2  # Before recording. They let the libraries set themselves up, and show which inputs move.
_MOST_RECORDINGS = 8  # For one graph, over all its sizes, streams and moved weights.
_MOST_OF_MEMORY = 1 / 8  # The share of the card that the recordings of one graph may hold.
# Rough figures for a current data-centre card, in microseconds. They decide only whether to record.
_HOST = {True: 18.0, False: 7.0}  # For a library call, and for a kernel of ours.
_BYTES, _FLOPS, _SHORTEST = 2.5e6, 5e8, 2.0


def obstacle(graph: Graph) -> str | None:
    """Why `graph` cannot be recorded."""
    for node in graph.nodes:
        if isinstance(node.type, TensorType) and node.type.device.type != "cuda":
            return f"{node.name} is not on the GPU"
        if isinstance(node.op, Extern) and node.op.family not in ("product", "convolution", "attention", "seed"):
            return f"{node.op.name} may wait for the GPU"
    return None


def weigh(schedule: Schedule) -> tuple[bool, str]:
    """Whether recording pays, and the figures."""
    host = sum(_HOST[isinstance(step, Call)] for step in schedule.steps)
    device = sum(max(traffic(step) / _BYTES, flops(step) / _FLOPS, _SHORTEST) for step in schedule.steps)
    results = [buffer for buffer in schedule.kept_to_the_end() if buffer.role != "input"]
    copying = 30 + sum(8 + 2 * buffer.type.bytes / _BYTES for buffer in results)
    figures = f"launching it takes about {host:.0f} µs, and the GPU is busy for about {device:.0f} µs"
    return host > 0.8 * device + copying, figures


@dataclass
class _Shape:
    """The calls that have the same sizes, stream and TF32 settings, and so can share a recording."""

    calls: int = 0
    addresses: list[int] = field(default_factory=list)
    moving: set[int] = field(default_factory=set)
    recording: _Recording | None = None


class Recorder:
    def __init__(self, run: Run, graph: Graph, written: Sequence[int], notes: list[str]) -> None:
        self.run, self.written, self.notes = run, list(written), notes
        self.tensors = [n for n, node in enumerate(graph.inputs) if isinstance(node.type, TensorType)]
        self.varying = [n for n, node in enumerate(graph.inputs) if _has_symbols(node.type)]
        self.device = next(node.type.device for node in graph.nodes if isinstance(node.type, TensorType))
        self.shapes: dict[Any, _Shape] = {}
        self.recordings = self.replays = 0
        self._room = torch.cuda.get_device_properties(self.device).total_memory * _MOST_OF_MEMORY
        self._lock = threading.Lock()

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        if torch.cuda.is_current_stream_capturing() or not self._lock.acquire(blocking=False):
            return self.run(*inputs)
        try:
            recording = self._recording_for(inputs)
            if recording is None:
                return self.run(*inputs)
            self.replays += 1
            return recording.replay(inputs)
        finally:
            self._lock.release()

    def _recording_for(self, inputs: Sequence[Any]) -> _Recording | None:
        sizes = [(x.shape, x.stride()) if isinstance(x := inputs[n], Tensor) else x for n in self.varying]
        precisions = torch.backends.cuda.matmul.fp32_precision, torch._C._get_fp32_precision_getter("cuda", "conv")
        key = (torch._C._cuda_getCurrentRawStream(self.device.index), *precisions, *sizes)
        may_record = self.recordings < _MOST_RECORDINGS and self._room > 0
        if (shape := self.shapes.get(key)) is None:
            if not may_record or len(self.shapes) > 1024:
                return None
            shape = self.shapes[key] = _Shape()
        addresses = [inputs[n].data_ptr() if n not in shape.moving else 0 for n in self.tensors]
        if addresses != shape.addresses:
            moved = {n for n, old, new in zip(self.tensors, shape.addresses, addresses, strict=False) if old != new}
            # A weight that has moved is recorded again where it now is.
            shape.moving |= {
                n for n in moved if not isinstance(inputs[n], torch.nn.Parameter) and n not in self.written
            }
            shape.addresses = [0 if n in shape.moving else at for n, at in zip(self.tensors, addresses, strict=True)]
            shape.recording, shape.calls = None, shape.calls * (moved <= shape.moving)
        shape.calls += 1
        if shape.recording is None and shape.calls > _WARM_CALLS and may_record:
            shape.recording = self._record(inputs, sorted(shape.moving))
        return shape.recording

    def _record(self, inputs: Sequence[Any], moving: list[int]) -> _Recording | None:
        self.recordings += 1
        before = torch.cuda.memory_reserved(self.device)
        try:
            with torch.cuda.device(self.device):
                recording = _Recording(self.run, inputs, moving, self.written)
        except RuntimeError as error:  # Out of memory, most likely.
            self._room = 0
            self.notes.append(f"Recording a CUDA graph failed, so kernels are launched one by one: {str(error)[:200]}")
            return None
        self._room -= torch.cuda.memory_reserved(self.device) - before
        return recording


class _Recording:
    def __init__(self, run: Run, inputs: Sequence[Any], moving: list[int], written: list[int]) -> None:
        self.moving, self.written = moving, written
        with torch.inference_mode(False):
            self.fixed = [_memory_of(inputs[n]).clone() for n in moving]
        given = list(inputs)
        for position, memory in zip(moving, self.fixed, strict=True):
            given[position] = view_of(memory, inputs[position].shape, inputs[position].stride(), 0)

        self.graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        side = _side_stream(current.device_index)
        side.wait_stream(current)
        with torch.cuda.stream(side):
            self.graph.capture_begin(capture_error_mode="thread_local")
            try:
                outputs = run(*given)
            finally:
                self.graph.capture_end()
        current.wait_stream(side)

        # An output is made anew on each replay, from an input or from a copy of the memory that it lies in.
        self.sources = [self._source(y, given, outputs[:n]) for n, y in enumerate(outputs)]

    @staticmethod
    def _source(y: Any, inputs: Sequence[Any], earlier: Sequence[Any]) -> Callable[[list[Any]], Any]:
        """How to make `y` from a list of the inputs and the outputs before it."""
        if not isinstance(y, Tensor):
            return lambda known: y
        known = [*inputs, *earlier]
        if (position := next((n for n, x in enumerate(known) if x is y), None)) is not None:
            return itemgetter(position)
        storage, shape, strides, offset = y.untyped_storage(), y.shape, y.stride(), y.storage_offset()
        for position, x in enumerate(known):
            if isinstance(x, Tensor) and x.untyped_storage() is storage:
                offset -= x.storage_offset()
                return lambda known: view_of(known[position], shape, strides, offset)
        if y.nbytes == storage.nbytes() and 0 not in strides:
            return lambda known: y.clone()
        whole = y.as_strided((storage.nbytes() // y.element_size(),), (1,), 0)
        return lambda known: whole.clone().as_strided(shape, strides, offset)

    def replay(self, inputs: Sequence[Any]) -> list[Any]:
        for position, memory in zip(self.moving, self.fixed, strict=True):
            memory.copy_(_memory_of(inputs[position]))
        self.graph.replay()
        if self.written:
            torch.autograd.graph.increment_version([inputs[position] for position in self.written])
        known = list(inputs)
        for source in self.sources:
            known.append(source(known))
        return known[len(inputs) :]


def _memory_of(x: Tensor) -> Tensor:
    """From its first element to its last, as a vector."""
    reach = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True)) if x.numel() else 0
    return view_of(x, (reach,), (1,), 0)


def _has_symbols(type_: Any) -> bool:
    return not isinstance(type_, TensorType) or not all(
        isinstance(n, int) for n in (*type_.shape, *(type_.strides or ()))
    )


@cache
def _side_stream(device: int) -> torch.cuda.Stream:
    """Recording needs a stream other than the default. One serves all, as the libraries keep a workspace for each."""
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream):  # That workspace must not come out of a recording's memory.
        sample = torch.zeros(8, 8, device=device)
        torch.addmm(sample[0], sample, sample) @ sample
    return stream
