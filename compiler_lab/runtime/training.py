"""A compiled forward and backward as nodes of autograd's graph.

One node runs the backward. Under `torch.distributed` it runs in stages instead, a chain of nodes that
each take it a little further and hand over the gradients finished so far, so that communication overlaps it.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compiler_lab.autograd.joint import Return
from compiler_lab.autograd.partition import Partition
from compiler_lab.compiled import Run, mark_as_the_programs
from compiler_lab.ir.boundary import ALIAS
from compiler_lab.ir.graph import Graph, Unsupported
from compiler_lab.runtime.higher_order import Replay, Replayer
from compiler_lab.runtime.recorder import Lease, Recorder
from compiler_lab.runtime.recording import BackwardRun, Halves

Tangents = Sequence[Tensor | None]

_MOST_STAGES = 8


class CompiledBackward(NamedTuple):
    run: BackwardRun
    graph: Graph
    used: list[int]  # The saved values that it reads.
    halves: Halves | None = None


class Training:
    """`stages` lists, for each stage, the positions among the backward's outputs that it hands over."""

    def __init__(
        self,
        parts: Partition,
        forward: Run,
        compile_backward: Callable[[tuple[bool, ...]], CompiledBackward],
        stages: list[list[int]],
        replayer: Replayer,
        report: Callable[[Exception, str], None],
    ) -> None:
        self.joint, self.symbols, self.forward = parts.joint, parts.symbols, forward
        self.replayer, self.report = replayer, report
        self.stages = [[self.joint.gradients[position] for position in stage] for stage in stages]
        outputs = parts.forward.outputs
        self.views = [n for n, x in enumerate(outputs[: self.joint.outputs]) if getattr(x, "op", None) is ALIAS]
        self._compile_backward, self._lock = compile_backward, threading.Lock()
        self._backwards: dict[tuple[bool, ...], CompiledBackward] = {}
        self.have_run: set[BackwardRun] = set()  # Their libraries have set themselves up, so they can be recorded.

    def backward_for(self, present: tuple[bool, ...]) -> CompiledBackward:
        """The backward for when just these outputs have gradients."""
        with self._lock:
            if present not in self._backwards:
                self._backwards[present] = self._compile_backward(present)
            return self._backwards[present]

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        if torch.is_anomaly_enabled():
            self.report(Unsupported("anomaly detection was on"), "A call ran eagerly")
            return self.replayer.eager(*inputs)
        joint, call = self.joint, _Call(self, inputs)
        with torch.enable_grad():
            token = None
            for stage in reversed(self.stages[1:]):
                token = _LaterStage.apply(call, token, *[inputs[position] for position in stage])
            # With no gradient to give, it still needs an input that makes its outputs need one.
            given = [inputs[position] for position in self.stages[0]] or [torch.empty(0, requires_grad=True)]
            try:
                tracked = _apply_first_stage(call, token, *given)
            except Exception as error:
                if call.outputs:
                    mark_as_the_programs(error)
                raise
            outputs, call.outputs, call.inputs = call.outputs, [], ()
            for position, output in zip(joint.tracked, tracked, strict=True):
                outputs[position] = output
            call.inner = [weakref.ref(tracked[n]) for n in joint.inner]
            for position, output in joint.updates.items():
                inputs[position].copy_(outputs[output])
            return [_returned(how, inputs, outputs) for how in joint.returns]


def _returned(how: Return, inputs: Sequence[Any], outputs: Sequence[Any]) -> Any:
    base = (inputs if how.source == "input" else outputs)[how.position]
    if how.geometry is None:
        return base
    *numbers, offset = (outputs[position] for position in how.geometry)
    return base.as_strided(numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :], base.storage_offset() + offset)


class _Call:
    """What the nodes of one call share."""

    def __init__(self, training: Training, inputs: tuple[Any, ...]) -> None:
        self.training, self.inputs = training, inputs
        self.replay: Replay | None = training.replayer.remember(inputs)
        self.outputs: list[Any] = []
        self.symbols: Sequence[int] = ()
        self.saved = 0
        self.lease: Lease | None = None  # If the saved values lie in a CUDA graph's memory.
        self.is_last_backward = False
        self.inner: list[weakref.ref[Tensor]] = []
        self.running: Iterator[list[Tensor | None]] = iter(())
        self.freed = 0  # The bits of `Joint.holders` that eager would have let go of by now.
        self.spared: list[tuple[Tensor | None, int]] | None = None  # Saved values, with their versions.

    def start_backward(self, context: Any, tangents: Tangents) -> None:
        training, present = self.training, tuple(tangent is not None for tangent in tangents)
        self._refuse_inner_hooks()
        if torch.is_grad_enabled():
            _ = context.saved_tensors  # For its checks.
            if self.replay is None:
                raise RuntimeError("Trying to backward through the graph a second time. Specify retain_graph=True.")
            self.running = self._eagerly(self.replay, tangents, first_stage=0)
            return
        (run, graph, used, halves), replay = training.backward_for(present), self.replay
        wanted = 0
        for bits, is_present in zip(training.joint.holders, present, strict=True):
            wanted |= bits * is_present
        saved = self._saved_values(context, wanted, used)
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            # Eager would still let an output be differentiated if it shares nothing with those that have been.
            self.freed |= wanted
            others = [bits for bits, is_present in zip(training.joint.holders, present, strict=True) if not is_present]
            if any(not bits & self.freed for bits in others) or not wanted:
                self.spared = self.spared or [(value, value._version if value is not None else 0) for value in saved]
            else:
                self.spared = self.replay = None
                self.is_last_backward = True
            context.maybe_clear_saved_tensors()
        inputs = [*self.symbols, *saved, *[tangent for tangent in tangents if tangent is not None]]
        if run not in training.have_run:
            training.have_run.add(run)
        elif self.lease and len(training.stages) == 1:
            run = partial(_replayed, self.lease.backward(run, graph, halves, self.is_last_backward))
        self.running = self._or_eagerly(run(inputs), replay, tangents)

    def _eagerly(self, replay: Replay, tangents: Tangents, first_stage: int) -> Iterator[list[Tensor | None]]:
        gradients = replay.gradients(tangents)
        return ([gradients.get(position) for position in stage] for stage in self.training.stages[first_stage:])

    def _or_eagerly(
        self, running: Iterator[list[Tensor | None]], replay: Replay | None, tangents: Tangents
    ) -> Iterator[list[Tensor | None]]:
        """A fault in the compiled backward must not cost the user their gradients."""
        stage = 0
        try:
            for stage, ready in enumerate(running, 1):  # noqa: B007
                yield ready
        except Exception as error:
            if replay is None or isinstance(error, torch.OutOfMemoryError):
                raise
            rest = self._eagerly(replay, tangents, stage)
            self.training.report(error, "A backward ran eagerly")
            yield from rest

    def _saved_values(self, context: Any, wanted: int, used: list[int]) -> Sequence[Tensor | None]:
        if self.spared is None or wanted & self.freed:
            return context.saved_tensors[: self.saved]  # type: ignore[no-any-return]
        if any(
            value is not None and value._version != version for value, version in map(self.spared.__getitem__, used)
        ):
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation"
            )
        return [value for value, _ in self.spared]

    def _refuse_inner_hooks(self) -> None:
        for reference in self.inner:
            if (output := reference()) is not None and (output.retains_grad or output._backward_hooks):
                raise RuntimeError(
                    "A tensor with a hook or retain_grad() was returned by compiled code that also used it to compute "
                    "another output, so its gradient never exists as a whole. Add the hook, or call "
                    "compiler_lab.graph_break(), inside the compiled code just after the tensor is made."
                )


def _replayed(recorder: Recorder, inputs: list[Any]) -> Iterator[list[Any]]:
    yield recorder(*inputs)  # type: ignore[misc]


class _FirstStage(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: _Call, token: Tensor | None, *inputs: Tensor) -> tuple[Tensor, ...]:
        training, joint = call.training, call.training.joint
        # A hook on saved tensors may keep them for longer than the lease.
        if isinstance(training.forward, Recorder) and not torch._C._autograd._top_saved_tensors_default_hooks(True):
            results, call.lease = training.forward.lease(call.inputs)
        else:
            results = getattr(training.forward, "run", training.forward)(*call.inputs)
        outputs, saved = list(results[: joint.outputs]), results[joint.outputs + training.symbols :]
        # Autograd must not take these for views: it forbids writing to one, and gives it its base's history.
        for position in training.views:
            outputs[position] = outputs[position].detach()
        call.outputs, call.symbols, call.saved = outputs, results[joint.outputs :][: training.symbols], len(saved)
        # What eager would have saved is saved too, for the error that overwriting it must give.
        watched = [call.inputs[n] for n in joint.saved_inputs] + [outputs[n] for n in joint.saved_outputs]
        context.save_for_backward(*saved, *watched)
        context.set_materialize_grads(False)
        context.call, context.token = call, token is not None
        return tuple(outputs[position] for position in joint.tracked)

    @staticmethod
    def backward(context: Any, *tangents: Tensor | None) -> Any:
        context.call.start_backward(context, tangents)
        return _next_stage(context)


# `Function.apply` would first look through every input for torch.func's wrappers, which capture has ruled out.
_apply_first_stage = super(torch.autograd.Function, _FirstStage).apply  # type: ignore[misc]


class _LaterStage(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: _Call, token: Tensor | None, *inputs: Tensor) -> Tensor:
        context.set_materialize_grads(False)
        context.call, context.token = call, token is not None
        return inputs[0].new_empty(0)

    @staticmethod
    def backward(context: Any, *token: Tensor | None) -> Any:
        return _next_stage(context)


def _next_stage(context: Any) -> tuple[Tensor | None, ...]:
    call = context.call
    with torch._C._DisableAutocast():
        ready = next(call.running)
    gradients = (None, None, *(ready or [None]))
    ready.clear()  # Autograd copies a gradient that anyone else still holds.
    if not context.token:
        call.running = iter(())
        call.lease = None if call.is_last_backward else call.lease
    return gradients


def choose_stages(parts: Partition) -> list[list[int]]:
    """The backward's outputs in the order that they are finished, cut into stages of about equal bytes."""
    backward = parts.backward
    position_of = {node: position for position, node in enumerate(backward.nodes)}
    order = sorted(range(len(backward.outputs)), key=lambda n: position_of[backward.outputs[n]])
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return [order]
    share = sum(output.type.bytes for output in backward.outputs) / _MOST_STAGES
    stages: list[list[int]] = [[]]
    for position in order:
        if sum(backward.outputs[n].type.bytes for n in stages[-1]) >= share > 0:
            stages.append([])
        stages[-1].append(position)
    return stages
