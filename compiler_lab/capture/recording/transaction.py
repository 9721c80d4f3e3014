"""A graph is a transaction. If it raises, say for an index out of range, what it did is undone and the segment runs
eagerly, so that the program's earlier effects happen, its later ones do not, and its own `except` is reached.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from compiler_lab import alerts
from compiler_lab.capture.history import Aside, History, Segment
from compiler_lab.capture.recording import ambient
from compiler_lab.ir.data_dependent import Mispredicted
from compiler_lab.proxy import Proxy
from compiler_lab.runtime.calling import is_the_programs
from compiler_lab.runtime.replay import generator_states, generators_kept, safe_inputs

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter
    from compiler_lab.capture.points import Point

_FEWEST_MISPREDICTIONS = 8
NOT_REPEATED = Aside("A graph that communicates with other processes is run only once, so it is not timed or checked.")


class RolledBack(BaseException):
    """The graph failed as this says, and the world is as it was before the segment."""


class Transaction:
    def __init__(self, vm: Interpreter, segment: Segment, history: History) -> None:
        assert segment.compiled is not None
        mode, self.segment, self.compiled, self.history = vm.graph.mode, segment, segment.compiled, history
        memories = [given.example.memory if type(given.example) is Proxy else None for given in vm.graph.placeholders]
        self.written = [i for i, memory in enumerate(memories) if memory in mode.writes]
        self.at_risk = [
            i for i in self.written if memories[i] in mode.written_before_risk or vm.sizes.env.data_dependent
        ]
        # A write's place in autograd's history cannot be undone, as its values can.
        self.is_lasting = any(vm.graph.placeholders[i].example.grad_fn for i in self.at_risk)
        self.can_fail, self.random_on = bool(mode.risks), set(mode.random_on)
        self.state, self.has_collectives = vm.ambient.entry, mode.communication.since is not None
        self.point, self.mispredictions = None if vm.options.fullgraph else vm.point, 0

    def copy_for(self, segment: Segment, history: History, point: Point) -> Transaction:
        assert segment.compiled is not None
        twin = copy.copy(self)
        twin.segment, twin.compiled, twin.history = segment, segment.compiled, history
        twin.point, twin.mispredictions = self.point and point, 0
        return twin

    def runner(self) -> Callable[..., Sequence[Any]]:
        """What the rewritten code calls. Most graphs have nothing to save first."""
        segment, compiled, history, saves = (
            self.segment,
            self.compiled,
            self.history,
            self.can_fail and bool(self.at_risk or self.random_on),
        )

        may_repeat = not (segment.fx and segment.fx.meta.get("communicates"))
        if history.keep_inputs and not may_repeat and NOT_REPEATED not in history.notes:
            history.notes.append(NOT_REPEATED)

        def run(*inputs: Any) -> Sequence[Any]:
            if history.keep_inputs and may_repeat:
                segment.inputs = inputs
            saved = self._save(inputs) if saves else ()
            try:
                return compiled.run(*inputs)
            except Mispredicted as assumption:
                self._undo(saved)
                self._count_misprediction()
                raise RolledBack(f"was compiled for {assumption}, which did not hold") from None
            except Exception as error:
                if is_the_programs(error):
                    raise
                self._undo(saved)
                if self.has_collectives or (self.written and not (compiled.atomic or self.can_fail)):
                    raise
                kind, message = type(error).__name__, str(error).strip().partition("\n")[0]
            except BaseException:
                ambient.apply(self.state)
                raise
            self._blame_back_end(inputs, f"{kind}: {message}")
            raise RolledBack(f"raised {kind}")

        return history.trail.around_graph(run) if history.trail and may_repeat else run

    def _count_misprediction(self) -> None:
        """A graph that is often wrong about its sizes gives way to ones that break where those are found."""
        self.mispredictions += 1
        if self.point and self.mispredictions >= max(_FEWEST_MISPREDICTIONS, self.segment.calls / 4):
            self.point.captures_data_dependent = False
            self.point.entries = [entry for entry in self.point.entries if entry.segment is not self.segment]

    def _save(self, inputs: Sequence[Any]) -> list[tuple[Callable[[Any], Any], Any]]:
        if self.is_lasting and not self.compiled.atomic:
            raise RolledBack("writes to a tensor that needs a gradient and may then fail")
        saved: list[Any] = [
            (inputs[i].data.copy_, inputs[i].detach().clone()) for i in self.at_risk if not self.compiled.atomic
        ]
        saved += [(generator.set_state, state) for generator, state in generator_states(self.random_on).items()]
        return saved

    def _undo(self, saved: Sequence[tuple[Callable[[Any], Any], Any]]) -> None:
        ambient.apply(self.state)
        torch.clear_autocast_cache()
        for restore, value in saved:
            restore(value)

    def _blame_back_end(self, inputs: Sequence[Any], message: str) -> None:
        """If the graph as it was captured does not raise, the fault was the back end's and not the program's."""
        graph, compiled = self.segment.fx, self.compiled
        if graph is None or compiled.run == graph.forward:
            return
        if any(inputs[i].requires_grad and inputs[i]._is_view() for i in self.written):
            return  # Autograd forbids writing to some views, and would let us write to their copies.
        with contextlib.suppress(Exception), generators_kept(self.random_on):
            graph.forward(*safe_inputs(inputs, self.written, history=True))
            compiled.errors.append(f"The compiled graph raised {message}. It now runs without the back end.")
            compiled.run, compiled.executable, compiled.atomic = graph.forward, None, False
        ambient.apply(self.state)
        if compiled.executable is None and compiled.run == graph.forward:
            alerts.warn(f"Compiler Lab: {compiled.errors[-1]}", stacklevel=2)
