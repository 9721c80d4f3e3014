"""Recording a graph's launches once, and replaying them with one call to the driver.

A recording holds addresses. An input that stays where it is, as a weight does, is read in place, and its
address is checked on every call. One that moves is copied to a fixed place. Results are copied out, or if
large are made by steps that run after the replay, so nothing that the user holds is overwritten by a later call.

What a forward saves for its backward is not copied but leased. Until the lease ends, calls run unrecorded.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compiler_lab.compiled import Run
from compiler_lab.ir.boundary import memory_of, view_of
from compiler_lab.ir.graph import Graph, TensorType
from compiler_lab.runtime.company import others_at_work
from compiler_lab.runtime.cuda_capture import capture
from compiler_lab.runtime.cuda_graphs import device_of, room_on

_WARM_CALLS = 2  # Before recording. They let the libraries set themselves up, and show which inputs move.
_MOST_RECORDINGS = 8  # For one graph, over all its sizes, streams and moved weights,
_MOST_SHARING = 64  # or this many where they can share their scratch memory.
_REPAYING_REPLAYS = 16  # A recording that was replayed this often no longer counts once it is replaced.
_MOST_IDLE_BYTES = 64 << 20
IN_COMPANY = "A CUDA graph was not recorded while other threads were using PyTorch, since that could make them fail."


class Halves(NamedTuple):
    """A run in two parts. `rest` takes what `recorded` returns, of which the first `results` are for the caller."""

    recorded: Run
    rest: Run
    results: int


@dataclass
class _Shape:
    """The calls that have the same sizes, stream and TF32 settings, and so can share a recording."""

    staying: list[int]  # The positions of the tensors that are read in place,
    addresses: list[int] = field(default_factory=list)  # and where they are.
    calls: int = 0
    moving: set[int] = field(default_factory=set)
    recording: _Recording | None = None


class Lease:
    """Held for as long as the values that a replay saved are needed."""

    def __init__(self, recording: _Recording) -> None:
        self.recording = recording

    def backward(
        self, key: Any, run: Callable[[list[Any]], Iterable[list[Any]]], graph: Graph, halves: Halves | None
    ) -> Recorder:
        """The recorder of a backward that runs in one stage and reads this lease's values."""
        recording = self.recording
        if key not in recording.backwards:

            def whole(*inputs: Any) -> list[Any]:
                return next(iter(run(list(inputs))))

            pool = recording.graph.pool()
            recording.backwards[key] = Recorder(whole, graph, [], recording.notes, pool=pool, halves=halves)
        return recording.backwards[key]


class Recorder:
    """Outputs from position `lent` on are leased rather than copied."""

    def __init__(
        self,
        run: Run,
        graph: Graph,
        written: Sequence[int],
        notes: list[str],
        lent: int | None = None,
        pool: Any = None,
        halves: Halves | None = None,
    ) -> None:
        self.run, self.halves, self.written = run, halves, list(written)
        self.notes, self.lent, self.pool = notes, lent, pool
        self.tensors = [n for n, node in enumerate(graph.inputs) if isinstance(node.type, TensorType)]
        # Guards fix the layout of the other inputs, but autograd may pass a tangent in any.
        self.varying = [n for n, node in enumerate(graph.inputs) if _has_symbols(node.type) or node.origin.backward]
        self.device = device_of(graph)
        self.shapes: dict[Any, _Shape] = {}
        self.recordings = self.replays = 0
        self._room = room_on(self.device)
        self._shares = lent is None and pool is None  # Nothing of a replay is needed once its results are copied.
        self._latest: dict[Any, torch.cuda.CUDAGraph] = {}  # By stream, since replays on one never overlap.
        self._lock = threading.Lock()

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        return self.lease(inputs)[0]

    def lease(self, inputs: Sequence[Any]) -> tuple[Sequence[Any], Lease | None]:
        if torch.cuda.is_current_stream_capturing() or not self._lock.acquire(blocking=False):
            return self.run(*inputs), None
        try:
            recording = self._recording_for(inputs)
            if recording is None or recording.lease() is not None:
                return self.run(*inputs), None
            self.replays += 1
            recording.replays += 1
            lease = Lease(recording) if self.lent is not None else None
            recording.lease = weakref.ref(lease) if lease else recording.lease
            return recording.replay(inputs), lease
        finally:
            self._lock.release()

    def _recording_for(self, inputs: Sequence[Any]) -> _Recording | None:
        sizes = [(x.shape, x.stride()) if isinstance(x := inputs[n], Tensor) else x for n in self.varying]
        precisions = torch.backends.cuda.matmul.fp32_precision, torch._C._get_fp32_precision_getter("cuda", "conv")
        key = (torch._C._cuda_getCurrentRawStream(self.device.index), *precisions, *sizes)
        may_record = self.recordings < (_MOST_SHARING if self._shares else _MOST_RECORDINGS) and self._room > 0
        if (shape := self.shapes.get(key)) is None:
            if not may_record or len(self.shapes) > 1024:
                return None
            shape = self.shapes[key] = _Shape([n for n in self.tensors if inputs[n] is not None])
        if (addresses := _addresses(inputs, shape.staying)) != shape.addresses:
            moved = {n for n, old, new in zip(shape.staying, shape.addresses, addresses, strict=False) if old != new}
            # A weight that has moved is recorded again where it now is.
            shape.moving |= {
                n for n in moved if not isinstance(inputs[n], torch.nn.Parameter) and n not in self.written
            }
            shape.staying = [n for n in shape.staying if n not in shape.moving]
            shape.addresses = _addresses(inputs, shape.staying)
            self.recordings -= shape.recording is not None and shape.recording.replays >= _REPAYING_REPLAYS
            shape.recording, shape.calls = None, shape.calls * (moved <= shape.moving)
        shape.calls += 1
        if shape.recording is None and shape.calls > _WARM_CALLS and may_record:
            shape.recording = self._record(inputs, sorted(shape.moving), key[0])
        return shape.recording

    def _record(self, inputs: Sequence[Any], moving: list[int], stream: Any) -> _Recording | None:
        if others_at_work():
            self.notes += [IN_COMPANY] * (IN_COMPANY not in self.notes)
            return None
        self.recordings += 1
        pool = self._latest[stream].pool() if stream in self._latest else self.pool
        idle = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        if stream not in self._latest and idle > _MOST_IDLE_BYTES:
            torch.cuda.empty_cache()  # A pool cannot use what the earlier calls have left in the allocator's cache.
        before = torch.cuda.memory_reserved(self.device)
        try:
            with torch.cuda.device(self.device):
                recording = _Recording(self, inputs, moving, pool)
        except RuntimeError as error:  # Out of memory, most likely.
            self._room = 0
            self.notes.append(f"Recording a CUDA graph failed, so kernels are launched one by one: {str(error)[:200]}")
            return None
        self._room -= torch.cuda.memory_reserved(self.device) - before
        if self._shares:
            self._latest[stream] = recording.graph
        return recording


class _Recording:
    def __init__(self, recorder: Recorder, inputs: Sequence[Any], moving: list[int], pool: Any) -> None:
        self.written, self.notes, self.replays = recorder.written, recorder.notes, 0
        self.lease: Callable[[], Lease | None] = lambda: None
        self.backwards: dict[Any, Recorder] = {}
        run, lent = (halves.recorded, halves.results) if (halves := recorder.halves) else (recorder.run, recorder.lent)
        self.rest = halves.rest if halves else None
        given = list(inputs)
        with torch.inference_mode(False):
            for n in moving:
                given[n] = view_of(memory_of(inputs[n]).clone(), inputs[n].shape, inputs[n].stride(), 0)
        self.contiguous = {n: given[n] for n in moving if given[n].is_contiguous()}
        self.strided = {n: memory_of(given[n]) for n in moving if n not in self.contiguous}

        self.graph, outputs = capture(lambda: run(*given), pool)
        self.outputs = _Outputs(given, outputs, len(outputs) if lent is None else lent)

    def replay(self, inputs: Sequence[Any]) -> Sequence[Any]:
        if self.contiguous:
            torch._foreach_copy_(
                list(self.contiguous.values()), [inputs[position].detach() for position in self.contiguous]
            )
        for position, memory in self.strided.items():
            memory.copy_(memory_of(inputs[position]))
        self.graph.replay()
        if self.written:
            torch.autograd.graph.increment_version([inputs[position] for position in self.written])
        outputs = self.outputs.made_from(inputs)
        return self.rest(*outputs) if self.rest else outputs


class _Outputs:
    """How each replay's outputs are made: as an input or an earlier output, a view of one, or a copy."""

    def __init__(self, inputs: Sequence[Any], outputs: Sequence[Any], lent: int) -> None:
        self.fixed: list[Any] = [None] * len(outputs)  # Numbers, and what is leased.
        self.copied: dict[int, Tensor] = {}
        self.derived: list[tuple[int, int, Any]] = []  # An output, its base among inputs and outputs, its geometry.
        known = [*inputs, *outputs]
        twins: dict[int, int] = {}
        owners: dict[int, int] = {}
        for place, y in enumerate(known):
            position = place - len(inputs)
            if not isinstance(y, Tensor):
                if position >= 0:
                    self.fixed[position] = y
                continue
            twin, owner = twins.setdefault(id(y), place), owners.setdefault(y.untyped_storage()._cdata, place)
            if position < 0:
                continue
            if twin != place:
                self.derived.append((position, twin, None))
            elif position >= lent and (owner == place or owner - len(inputs) >= lent):
                self.fixed[position] = y
            elif owner != place:
                offset = y.storage_offset() - known[owner].storage_offset()
                self.derived.append((position, owner, (y.shape, y.stride(), offset)))
            elif y.nbytes == y.untyped_storage().nbytes() and 0 not in y.stride():
                self.copied[position] = y
            else:
                self.copied[position] = y.as_strided((y.untyped_storage().nbytes() // y.element_size(),), (1,), 0)
                self.derived.append((position, place, (y.shape, y.stride(), y.storage_offset())))
        self.is_batch = len(self.copied) > 3 and all(y.is_floating_point() for y in self.copied.values())

    def made_from(self, inputs: Sequence[Any]) -> list[Any]:
        known, originals = [*inputs, *self.fixed], list(self.copied.values())
        copies = torch._foreach_mul(originals, 1) if self.is_batch else [y.clone() for y in originals]
        for position, copy in zip(self.copied, copies, strict=True):
            known[len(inputs) + position] = copy
        for position, base, geometry in self.derived:
            known[len(inputs) + position] = view_of(known[base], *geometry) if geometry else known[base]
        return known[len(inputs) :]


def _addresses(inputs: Sequence[Any], positions: list[int]) -> list[int]:
    return list(map(Tensor.data_ptr, map(inputs.__getitem__, positions)))


def _has_symbols(type_: Any) -> bool:
    return not isinstance(type_, TensorType) or not all(
        isinstance(n, int) for n in (*type_.shape, *(type_.strides or ()))
    )
