"""One run of autograd through the nodes of one compiled call.

Heads report their tangents and saved values, and nothing is computed until a node has to hand over a gradient. Then all
the regions that have reported run as one piece. That is the whole backward, unless the program watches the gradient of
a tensor on the way.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compiler_lab import internals
from compiler_lab.aten.subclasses import is_pending
from compiler_lab.autograd.joint import Joint
from compiler_lab.autograd.pieces import Piece
from compiler_lab.autograd.regions import members
from compiler_lab.ir.graph import Graph, Unsupported
from compiler_lab.runtime import entry
from compiler_lab.runtime.cuda_graphs.recorder import Lease, Recorder
from compiler_lab.runtime.cuda_graphs.recording import BackwardRun, Halves
from compiler_lab.runtime.entry import Layout
from compiler_lab.runtime.higher_order import Kept, Replay, Replayed
from compiler_lab.runtime.watching import Watch, watched


class CompiledPiece(NamedTuple):
    run: BackwardRun
    graph: Graph
    stages: list[list[int]]  # The positions among its outputs of what it yields each time.
    stops: list[int]
    halves: Halves | None = None


class Backwards:
    """The pieces of one graph's backward, each compiled when it is first needed."""

    def __init__(
        self,
        joint: Joint,
        stages: list[list[int]],
        compile_piece: Callable[[Piece], CompiledPiece],
        report: Callable[[Exception, str], None],
        count_call: Callable[[], None],
    ) -> None:
        self.joint, self.stages, self.report, self.count_call = joint, stages, report, count_call
        self.is_one_node = len(joint.regions) == len(stages) == 1
        self.have_run: set[BackwardRun] = set()  # Their libraries have set themselves up, so they can be recorded.
        self._compile, self._lock = compile_piece, threading.Lock()
        self._compiled: dict[Piece, CompiledPiece] = {}
        self._asked: dict[tuple[Any, ...], CompiledPiece] = {}

    def for_tangents(
        self, numbers: tuple[int, ...], regions: int, given: tuple[int, ...], seen: frozenset[int]
    ) -> CompiledPiece:
        """`seen` are all the exposed tensors that the program watches."""
        if (found := self._asked.get(key := (numbers, regions, given, seen))) is None:
            present = tuple(number in numbers for number in range(len(self.joint.tracked)))
            fed = (number for region in members(regions) for number in self.joint.regions[region].feeds)
            found = self._asked[key] = self.compiled(Piece(present, regions, given, seen.intersection(fed)))
        return found

    def compiled(self, piece: Piece) -> CompiledPiece:
        with self._lock:
            if piece not in self._compiled:
                self._compiled[piece] = self._compile(piece)
            return self._compiled[piece]


@dataclass(eq=False)
class Holding:
    """What a head holds besides its saved values, and lets go of with them."""

    kept: Kept
    lease: Lease | None  # If the saved values lie in a CUDA graph's memory.


class Call:
    """What the nodes of one call share. It holds no tensor, so that each head can free its own."""

    def __init__(
        self, backwards: Backwards, replay: Replay, layouts: list[Layout | None], at_risk: Sequence[int]
    ) -> None:
        self.backwards, self.replay, self.layouts = backwards, replay, layouts
        self.at_risk = at_risk  # The saved values that the program can reach, and so may have changed.
        self.watches: dict[int, weakref.ref[Watch]] = {}
        self.leasing: set[weakref.ref[Holding]] = set()  # Of the heads that may yet run.
        self._running: dict[int, weakref.ref[Backward]] = {}

    def hold(self, kept: Kept, lease: Lease | None) -> Holding:
        holding = Holding(kept, lease)
        if lease:
            self.leasing.add(weakref.ref(holding))
        return holding

    def running_backward(self) -> Backward:
        if self.backwards.is_one_node:
            return Backward(self)
        if (task := internals.current_graph_task_id()) not in self._running:
            mine = weakref.ref(backward := Backward(self))
            if self._running.setdefault(task, mine) is mine:  # The engine alone holds it, so a failure frees it too.
                internals.execution_engine.queue_callback(partial(self._end, task, backward))
        return self._running[task]()  # type: ignore[return-value]

    def _end(self, task: int, backward: Backward) -> None:
        vars(backward).clear()  # The engine may keep it a little longer, and the next call needs the lease back.
        del self._running[task]


class Backward:
    def __init__(self, call: Call) -> None:
        self.call, self.joint, self.lock = call, call.backwards.joint, threading.Lock()
        self.watched = watched(call.watches) if call.watches else frozenset()
        self.holdings: list[Holding] = []
        # What has been reported since the last piece ran.
        self.regions = 0
        self.tangents: dict[int, Tensor] = {}
        self.saved: dict[int, Tensor | None] = {}
        # What has been computed, and waits for a later piece or for the node that hands it over.
        self.at_crossings: dict[int, Tensor] = {}
        self.of_exposed: dict[int, Tensor] = {}
        self.of_inputs: dict[int, Tensor] = {}
        self.stages_left: Iterator[None] = iter(())
        self.stages_done = 0
        self.handles: dict[int, Tensor] = {}  # The outputs that were saved, by which a second derivative comes back.
        self.replayed: Replayed | None = None
        call.backwards.count_call()

    def arrive(self, region: int, tangents: Sequence[Any], saved: dict[int, Any], holding: Holding | None) -> None:
        self.regions |= 1 << region
        numbers = self.joint.regions[region].tangents
        for number, tangent in zip(numbers, tangents, strict=False):
            if tangent is not None:
                self.tangents[number] = tangent.trigger_wait() if is_pending(tangent) else tangent
        self.saved |= saved
        self.holdings += [holding] if holding else []

    def add_handles(self, saved_outputs: dict[int, Tensor]) -> None:
        if saved_outputs.keys() - self.call.watches.keys():
            self.replayed = None  # It has no junction at these.
        self.handles |= saved_outputs

    def gradients_of_exposed(self, numbers: list[int]) -> list[Tensor | None]:
        """None for one that nobody watches, whose gradient stays with us."""
        if self.watched and not self.watched.isdisjoint(numbers):
            self._compute(len(self.call.backwards.stages))
        return [self.of_exposed.pop(number, None) for number in numbers]

    def gradients_of_inputs(self, stage: int, positions: list[int]) -> list[Tensor | None]:
        self._compute(stage + 1)
        return [self.of_inputs.pop(n, None) for n in positions]  # Autograd copies a gradient that another holds.

    def _compute(self, stages: int) -> None:
        with internals.DisableAutocast():
            if self.regions:
                list(self.stages_left)
                self.stages_left, self.stages_done = self._run_piece(), 0
            while self.stages_done < stages:
                next(self.stages_left, None)
                self.stages_done += 1
            if stages == len(self.call.backwards.stages):
                self.stages_left = iter(())

    def _run_piece(self) -> Iterator[None]:
        regions, tangents, saved = self.regions, self.tangents, self.saved
        self.regions, self.tangents, self.saved = 0, {}, {}
        given = tuple(sorted([n for n in self.at_crossings if regions >> self.joint.crossings[n].target & 1]))
        if not given and (torch.is_grad_enabled() or not all(map(entry.is_plain, tangents.values()))):
            if not torch.is_grad_enabled():
                reason = Unsupported("a gradient was sparse, batched or of a subclass")
                self.call.backwards.report(reason, "A backward ran eagerly")
            return self._eagerly(regions, tangents, ())
        call, numbers = self.call, tuple(sorted(tangents))
        piece = call.backwards.for_tangents(numbers, regions, given, self.watched)
        for position in call.at_risk:
            saved[position] = entry.restore(saved.get(position), call.layouts[position])
        inputs = [
            *call.replay.symbols,
            *map(saved.get, range(len(call.layouts))),
            *[entry.in_memory(tangents[number].to_dense()) for number in numbers],
            *map(self.at_crossings.pop, given),
        ]
        return self._compiled(piece, inputs, None if given else partial(self._eagerly, regions, tangents))

    def _compiled(self, piece: CompiledPiece, inputs: list[Any], eagerly: Any) -> Iterator[None]:
        """A fault in the compiled backward must not cost the user their gradients."""
        done: list[int] = []
        try:
            for positions, values in zip(piece.stages, self._recorded(piece)(inputs), strict=False):
                self._receive(piece, positions, values)
                done += positions
                yield
        except Exception as error:
            if eagerly is None or isinstance(error, torch.OutOfMemoryError):
                raise
            rest = eagerly([self.joint.gradients[position] for position in done])
            self.call.backwards.report(error, "A backward ran eagerly")
            yield from rest

    def _recorded(self, piece: CompiledPiece) -> BackwardRun:
        have_run, lease = self.call.backwards.have_run, next((x.lease for x in self.holdings if x.lease), None)
        if piece.run not in have_run or lease is None or len(piece.stages) > 1:
            have_run.add(piece.run)
            return piece.run
        is_last = not any(holding() for holding in self.call.leasing)
        return partial(_replayed, lease.backward(piece.run, piece.graph, piece.halves, is_last))

    def _receive(self, piece: CompiledPiece, positions: list[int], values: list[Any]) -> None:
        gradients = self.joint.gradients
        for position, value in zip(positions, values, strict=True):
            if position < len(gradients):
                _accumulate(self.of_inputs, gradients[position], value)
                continue
            number = piece.stops[position - len(gradients)]
            if (exposed := self.joint.crossings[number].exposed) in self.watched:
                _accumulate(self.of_exposed, exposed, value)
            else:
                self.at_crossings[number] = value
        values.clear()

    def _eagerly(self, regions: int, tangents: dict[int, Tensor], done: Sequence[int]) -> Iterator[None]:
        """It goes on past the regions that have not reported, as far as the inputs and the tensors that are watched."""
        if self.replayed is None:
            handles = {n: watch.handle for n, reference in self.call.watches.items() if (watch := reference())}
            self.replayed = self.call.replay.run(self.handles | handles, self.watched)
        of_inputs, of_exposed = self.replayed.gradients(regions, tangents)
        for position in of_inputs.keys() - done:
            _accumulate(self.of_inputs, position, of_inputs[position])
        for number, value in of_exposed.items():
            _accumulate(self.of_exposed, number, value)
        return iter(())


def _accumulate(totals: dict[int, Tensor], key: int, value: Tensor | None) -> None:
    if value is not None:
        totals[key] = totals[key] + value if key in totals else value


def _replayed(recorder: Recorder, inputs: list[Any]) -> Iterator[list[Any]]:
    yield recorder(*inputs)  # type: ignore[misc]
