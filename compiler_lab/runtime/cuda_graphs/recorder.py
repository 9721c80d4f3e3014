"""When to record a graph's launches, and which recording a call can replay.

A recording holds addresses. An input that stays where it is, as a weight does, is read in place, and its
address is checked on every call. One that has been seen to move is copied.

What a forward saves for its backward is not copied but leased. Until the lease ends, calls run unrecorded.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from compiler_lab import internals
from compiler_lab.ir.boundary import WRITE_BACK
from compiler_lab.ir.graph import Graph, TensorType
from compiler_lab.runtime import addresses
from compiler_lab.runtime.calling import Run
from compiler_lab.runtime.cuda_graphs.choice import device_of, room_on, settings_of
from compiler_lab.runtime.cuda_graphs.recording import BackwardRun, Halves, Recording
from compiler_lab.runtime.cuda_graphs.saved_memory import Lent
from compiler_lab.runtime.cuda_graphs.thread_safety import others_at_work
from compiler_lab.runtime.profiling import OpenScopes, scopes_of

_WARM_CALLS = 2  # Before recording. They let the libraries set themselves up, and show which inputs move.
_MOST_RECORDINGS = 8  # For one graph, over all its sizes, streams and moved weights,
_MOST_SHARING = 64  # or this many where they can share their scratch memory.
_REPAYING_REPLAYS = 16  # A recording that was replayed this often no longer counts once it is replaced.
_MOST_IDLE_BYTES = 16 << 20
_FOR_ALL = 2  # The room for the recordings of the whole process, over that for one graph's.
NO_ROOM = "A CUDA graph was not recorded, since those that there are hold as much of the GPU's memory as they may."
IN_COMPANY = "A CUDA graph was not recorded while other threads were using PyTorch, since that could make them fail."

_holders: weakref.WeakKeyDictionary[Recorder, None] = weakref.WeakKeyDictionary()


@dataclass
class _Shape:
    """The calls that have the same sizes, stream and settings, and so can share a recording."""

    staying: list[int]  # The positions of the tensors that are read in place,
    addresses: bytes  # and where they are.
    calls: int = 0
    moving: set[int] = field(default_factory=set)
    recording: Recording | None = None


class Recorder:
    """A graph of which nothing is needed after a replay but copies of its results. Its recordings share memory."""

    most_recordings = _MOST_SHARING

    def __init__(self, run: Run, graph: Graph, written: list[int], notes: list[str], halves: Halves | None) -> None:
        self.run, self.halves, self.written, self.notes = run, halves or Halves(run, None, None), written, notes
        writes = (node for node in graph.nodes if node.op is WRITE_BACK and node.kwargs.get("counted", True))
        self.counted = [graph.inputs.index(node.args[0]) for node in writes]
        self.tensors = [n for n, node in enumerate(graph.inputs) if isinstance(node.type, TensorType)]
        # Guards fix the layout of the other inputs, but autograd may pass a tangent in any.
        self.varying = [n for n, node in enumerate(graph.inputs) if _has_symbols(node.type) or node.origin.backward]
        self.device, self.settings, inputs = device_of(graph), settings_of(graph), set(graph.inputs)
        # The profiler's scopes. A replay can be inside one path of them, and cannot go from one to another.
        self.paths = {scopes_of([node]) for node in graph.nodes if graph.phase == "forward" and node not in inputs}
        self.is_scoped = any(self.paths)
        self.shapes: dict[Any, _Shape] = {}
        self.recordings = self.replays = 0
        self.held, self._has_failed = 0, False  # Bytes, by its recordings.
        self._latest: dict[Any, torch.cuda.CUDAGraph] = {}  # By stream, since replays on one never overlap.
        self._lock = threading.Lock()
        addresses.expect(len(graph.inputs))

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        return self.lease(inputs)[0]

    def lease(self, inputs: tuple[Any, ...]) -> tuple[Sequence[Any], Lease | None]:
        if torch.cuda.is_current_stream_capturing() or not self._lock.acquire(blocking=False):
            return self.run(*inputs), None
        try:
            recording = self._recording_for(inputs)
            saving = recording if isinstance(recording, _SavingRecording) else None
            is_profiled = self.is_scoped and internals.is_profiling()
            if recording is None or (saving and saving.lease()) or (is_profiled and len(self.paths) > 1):
                return self.run(*inputs), None
            self.replays += 1
            if is_profiled:
                with OpenScopes() as scopes:
                    scopes.move_to(*self.paths)
                    return recording.replay(inputs), Lease(saving) if saving else None
            return recording.replay(inputs), Lease(saving) if saving else None
        finally:
            self._lock.release()

    def _recording_for(self, inputs: tuple[Any, ...]) -> Recording | None:
        sizes = [(x.shape, x.stride()) if isinstance(x := inputs[n], Tensor) else x for n in self.varying]
        key = (internals.cuda_getCurrentRawStream(self.device.index), *[ask() for ask in self.settings], *sizes)
        may_record = self.recordings < self.most_recordings and not self._has_failed
        if (shape := self.shapes.get(key)) is None:
            if not may_record or len(self.shapes) > 1024:
                return None
            shape = self.shapes[key] = self._first_seen(inputs, [n for n in self.tensors if inputs[n] is not None])
        if (now := addresses.of(inputs, shape.staying)) != shape.addresses:
            self._follow(shape, inputs, addresses.changed(shape.staying, shape.addresses, now))
        shape.calls += 1
        if shape.recording is None and shape.calls > _WARM_CALLS and may_record and self._has_room():
            shape.recording = self._try_to_record(inputs, shape, key[0])
        return shape.recording

    def _has_room(self) -> bool:
        """`keyrefs` copies in one step, so other threads may add to it."""
        holders = (holder for reference in _holders.keyrefs() if (holder := reference()))
        in_all = sum(holder.held for holder in holders if holder.device == self.device)
        if not (has_room := max(self.held, in_all / _FOR_ALL) < room_on(self.device)):
            self.notes += [NO_ROOM] * (NO_ROOM not in self.notes)
        return has_room

    def _first_seen(self, inputs: tuple[Any, ...], tensors: list[int]) -> _Shape:
        return _Shape(tensors, addresses.of(inputs, tensors))

    def _follow(self, shape: _Shape, inputs: tuple[Any, ...], moved: set[int]) -> None:
        """A weight or a state that has moved is recorded again where it now is: at once, if that paid last time."""
        shape.moving |= {n for n in moved if not isinstance(inputs[n], torch.nn.Parameter) and n not in self.written}
        shape.staying = [n for n in shape.staying if n not in shape.moving]
        shape.addresses = addresses.of(inputs, shape.staying)
        has_paid = shape.recording is not None and shape.recording.replays >= _REPAYING_REPLAYS
        self.recordings -= has_paid
        shape.recording, shape.calls = None, shape.calls * (has_paid or moved <= shape.moving)

    def _try_to_record(self, inputs: tuple[Any, ...], shape: _Shape, stream: Any) -> Recording | None:
        if others_at_work():
            self.notes += [IN_COMPANY] * (IN_COMPANY not in self.notes)
            return None
        self.recordings += 1
        idle = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        if stream not in self._latest and idle > _MOST_IDLE_BYTES:
            torch.cuda.empty_cache()  # A pool cannot use what the earlier calls have left in the allocator's cache.
        before = torch.cuda.memory_reserved(self.device)
        try:
            with torch.cuda.device(self.device):
                recording = self._record(inputs, shape, stream)
        except RuntimeError as error:  # Out of memory, or an operator that waits for the GPU.
            self._has_failed = True
            self.notes.append(f"Recording a CUDA graph failed, so kernels are launched one by one: {str(error)[:200]}")
            return None
        self.held += max(torch.cuda.memory_reserved(self.device) - before, 0)
        _holders[self] = None
        return recording

    def _record(self, inputs: tuple[Any, ...], shape: _Shape, stream: Any) -> Recording:
        pool = self._latest[stream].pool() if stream in self._latest else None
        recording = Recording(self.halves, inputs, sorted(shape.moving), self.counted, pool)
        self._latest[stream] = recording.graph
        return recording


class ForwardRecorder(Recorder):
    """What its `halves` do not count among the results is leased."""

    most_recordings = _MOST_RECORDINGS

    def _record(self, inputs: tuple[Any, ...], shape: _Shape, stream: Any) -> Recording:
        return _SavingRecording(self, inputs, shape)


class _SavingRecording(Recording):
    def __init__(self, recorder: ForwardRecorder, inputs: tuple[Any, ...], shape: _Shape) -> None:
        super().__init__(recorder.halves, inputs, sorted(shape.moving), recorder.counted, None)
        self.lent = Lent(self.graph, self.outputs.fixed, [inputs[n] for n in shape.staying])
        self.outputs.fixed, self.notes = self.lent.values, recorder.notes
        self.lease: Callable[[], Lease | None] = lambda: None
        self.backwards: dict[Any, Recorder] = {}


class Lease:
    """Held for as long as the values that a replay saved are needed."""

    def __init__(self, recording: _SavingRecording) -> None:
        self.recording, recording.lease = recording, weakref.ref(self)

    def backward(self, run: BackwardRun, graph: Graph, halves: Halves | None, is_last: bool) -> Recorder:
        """The recorder of a backward that runs in one stage, has run before, and reads this lease's values."""
        recording, key = self.recording, (run, is_last)
        if key not in recording.backwards:
            recording.backwards[key] = _BackwardRecorder(run, graph, halves, recording, is_last)
        return recording.backwards[key]


class _BackwardRecorder(Recorder):
    """It records at once, since a call that ran unrecorded would need memory beside the forward's pool."""

    most_recordings = _MOST_RECORDINGS

    def __init__(
        self, run: BackwardRun, graph: Graph, halves: Halves | None, forward: _SavingRecording, is_last: bool
    ) -> None:
        def from_a_list(inputs: list[Any]) -> list[Any]:
            return next(iter(run(inputs)))

        halves = halves or Halves(from_a_list, None, None)
        super().__init__(lambda *inputs: from_a_list(list(inputs)), graph, [], forward.notes, halves)
        self.lent, self.is_last = forward.lent, is_last

    def _has_room(self) -> bool:
        return True

    def _first_seen(self, inputs: tuple[Any, ...], tensors: list[int]) -> _Shape:
        staying = [n for n in tensors if self.lent.stays(inputs[n]) or not inputs[n].is_cuda]
        return _Shape(staying, addresses.of(inputs, staying), _WARM_CALLS, set(tensors) - set(staying))

    def _record(self, inputs: tuple[Any, ...], shape: _Shape, stream: Any) -> Recording:
        pool, take = self.lent.pool, self.lent.give_up if self.is_last else list
        halves = self.halves._replace(recorded=lambda *given: self.halves.recorded(take(given)))
        return Recording(halves, inputs, sorted(shape.moving), [], pool)


def _has_symbols(type_: Any) -> bool:
    return not isinstance(type_, TensorType) or not all(
        isinstance(n, int) for n in (*type_.shape, *(type_.strides or ()))
    )
