"""A compiled forward and backward as nodes of autograd's graph, joined as eager's own nodes would be.

Each region has a head, which makes its outputs and keeps its saved values, and sinks, which hand over the gradients
of its inputs. Autograd runs the newest node first, so all heads have reported their tangents before the first sink asks
for anything, and one compiled backward serves them all. With one region, one node is both head and sink.

Under `torch.distributed` a backward runs in stages, each with its own sinks, so that communication overlaps it.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compiler_lab import internals
from compiler_lab.autograd.partition import Partition
from compiler_lab.autograd.regions import Region
from compiler_lab.ir.boundary import ALIAS, GETITEM, RESULT, SAVE, seen_as
from compiler_lab.ir.graph import Node, Unsupported, nodes_in
from compiler_lab.prims.calls import Extern, extern
from compiler_lab.runtime.aliasing import base_of
from compiler_lab.runtime.backward import Backwards, Call
from compiler_lab.runtime.calling import Run, atomically, mark_as_the_programs
from compiler_lab.runtime.cuda_graphs.recorder import Lease, Recorder
from compiler_lab.runtime.entry import Layout
from compiler_lab.runtime.higher_order import Replayer
from compiler_lab.runtime.watching import Watch

_MOST_STAGES = 8


class _Wiring(NamedTuple):
    """How the nodes of one region are made."""

    number: int
    region: Region
    saved: list[int]  # The saved values that its backward reads.
    foreign: list[int]  # Among those and `outputs`, the ones that another region's head makes.
    inputs: list[int]  # Those that eager would have saved and we do not, for the error that overwriting them gives,
    outputs: list[int]  # and likewise outputs.
    handed: list[int]  # The inputs whose gradients the head itself hands over.
    has_token: bool  # Whether it has an empty output, by which other regions make it wait for them.
    updates: list[tuple[int, int]]


class Training:
    """`stages` lists, for each stage, the positions among the backward's outputs that it hands over."""

    def __init__(self, parts: Partition, forward: Run, backwards: Backwards, replayer: Replayer) -> None:
        self.joint, self.symbols, self.forward = parts.joint, parts.symbols, forward
        self.backwards, self.replayer = backwards, replayer
        outputs, regions = parts.forward.outputs, self.joint.regions
        self.views = [n for n, x in enumerate(outputs[: self.joint.outputs]) if getattr(x, "op", None) is ALIAS]
        fed = {number for region in regions for number in region.feeds}  # A `Watch` must see the head's own output.
        self.aliased = [at for n, at in enumerate(self.joint.tracked) if at in self.joint.lone_views and n not in fed]
        # A stage's sinks are made before those of the stages that come sooner.
        stages = [[self.joint.gradients[position] for position in stage] for stage in backwards.stages]
        groups = {
            (stage, number): [position for position in stages[stage] if position in own]
            for stage in reversed(range(len(stages)))
            for number, own in enumerate(set(region.inputs) for region in regions)
        }
        self.wirings = [_wiring(parts, n, [] if n else groups.pop((0, 0))) for n in range(len(regions))]
        self.sinks = [(stage, number, positions) for (stage, number), positions in groups.items() if positions]
        savers = outputs[self.joint.outputs + self.symbols :]
        self._private = {n for n, saver in enumerate(savers) if _is_private(saver)}
        known = {*parts.forward.inputs, *nodes_in(outputs[: self.joint.outputs])}
        self._reachable = [n for n, saver in enumerate(savers) if saver in known or saver.op not in (SAVE, RESULT)]
        self._layouts: list[Layout | None] | None = None

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        if obstacle := self._obstacle(inputs):
            self.backwards.report(Unsupported(obstacle), "A call ran eagerly")
            return atomically(self.replayer.eager, inputs, self.replayer.written)
        grad_mode, set_grad_mode = torch.is_grad_enabled(), internals.set_grad_enabled
        try:
            set_grad_mode(True)
            replay, kept = self.replayer.remember(inputs)
            set_grad_mode(False)
            is_hooked = internals.top_saved_tensors_default_hooks(True) is not None
            # A hook on saved tensors may keep them for longer than the lease.
            if isinstance(self.forward, Recorder) and not is_hooked:
                results, lease = self.forward.lease(inputs)
            else:
                results, lease = getattr(self.forward, "run", self.forward)(*inputs), None
            set_grad_mode(True)
            replay.symbols = results[self.joint.outputs :][: self.symbols]
            layouts = self._layouts_of(results)
            call = Call(self.backwards, replay, layouts, range(len(layouts)) if is_hooked else self._reachable)
            try:
                return _Nodes(self, call, inputs, list(results), lease).make(kept)
            except Exception as error:
                mark_as_the_programs(error)
                raise
        finally:
            set_grad_mode(grad_mode)

    def _obstacle(self, inputs: Sequence[Any]) -> str | None:
        for position in self.joint.updates:  # Such a hook sees the uses before the write, and we sum them all.
            if inputs[position]._backward_hooks and inputs[position]._is_view():
                return "it writes to a view that has a hook"
            if position in self.joint.renewing and inputs[position]._is_view():
                return "it writes to a view of which it has made another, whose gradient autograd then routes past it"
        if self.joint.updates:  # Even a write that it does not overlap renews a view's history.
            bases = [id(base_of(x)) for x in inputs if isinstance(x, Tensor) and x.requires_grad]
            if any(bases.count(id(base_of(inputs[position]))) > 1 for position in self.joint.updates):
                return "it writes to one of several views of a tensor that needs a gradient"
        return "anomaly detection was on" if torch.is_anomaly_enabled() else None

    def _layouts_of(self, results: Sequence[Any]) -> list[Layout | None]:
        if self._layouts is not None and not self.symbols:
            return self._layouts
        saved = results[self.joint.outputs + self.symbols :]
        layouts = [None if x is None or n in self._private else Layout.of(x) for n, x in enumerate(saved)]
        self._layouts = layouts
        return layouts


def _is_private(saver: Node) -> bool:
    """Whether only a library's own backward reads it. The library may give it another form in a CUDA graph."""
    if saver.op is not SAVE or (part := saver.args[0]).op is not GETITEM:
        return False
    op = part.args[0].op
    return (op if isinstance(op, Extern) else extern(op, ())).is_private(part.args[1])


def _wiring(parts: Partition, number: int, handed: list[int]) -> _Wiring:
    joint, forward = parts.joint, parts.forward
    region, first = joint.regions[number], joint.outputs + parts.symbols
    saved = [position for position, readers in enumerate(parts.readers) if readers >> number & 1]
    savers = {forward.outputs[first + position] for position in saved}
    inputs = [position for position in region.saved_inputs if forward.inputs[position] not in savers]
    outputs = [position for position in region.saved_outputs if forward.outputs[position] not in savers]
    own = {joint.tracked[n] for n in region.tangents}
    others = {forward.outputs[position] for position in joint.tracked if position not in own}
    kept = [*(first + position for position in saved), *outputs]
    foreign = [n for n, position in enumerate(kept) if forward.outputs[position] in others]
    has_token = any(number in other.follows for other in joint.regions)
    updates = [(position, output) for position, output in joint.updates.items() if output in own]
    return _Wiring(number, region, saved, foreign, inputs, outputs, handed, has_token, updates)


class _Nodes:
    """Makes the nodes of one call, from the bottom up."""

    def __init__(self, training: Training, call: Call, inputs: Any, results: list[Any], lease: Lease | None) -> None:
        self.training, self.joint, self.call = training, training.joint, call
        self.inputs, self.results, self.lease = inputs, results, lease
        self.saved = results[self.joint.outputs + training.symbols :]
        self.views: dict[int, Tensor] = {}
        self.watches: dict[int, Watch] = {}
        # Autograd must not take these for views: it forbids writing to one, and gives it its base's history.
        for position in training.views:
            results[position] = results[position].detach()

    def make(self, kept: Sequence[Any]) -> list[Any]:
        joint, inputs, call = self.joint, self.inputs, self.call
        sinks: list[list[Tensor]] = [[] for _ in joint.regions]
        for stage, number, positions in self.training.sinks:
            sinks[number].append(_apply_sink(call, stage, positions, *[inputs[position] for position in positions]))
        tokens: list[Tensor] = []
        for wiring, own_sinks in zip(self.training.wirings, sinks, strict=True):
            region = wiring.region
            fed = [self._exposed(number) for number in region.feeds]
            edges = [*[inputs[n] for n in wiring.handed], *fed, *[tokens[n] for n in region.follows], *own_sinks]
            # With no gradient to give, it still needs an input that makes its outputs need one.
            made = _apply_head(self, wiring, kept[wiring.number], *edges or [torch.empty(0, requires_grad=True)])
            tokens.append(made[-1])
            for number, output in zip(region.tangents, made, strict=False):
                self.results[joint.tracked[number]] = output
            for position, output in wiring.updates:
                self.results[output] = inputs[position].copy_(self.results[output])
        for position in self.training.aliased:  # A write to a view drops its hooks, and a write to any other does not.
            self.results[position] = self.results[position][...]
        return [self._returned(position) for position in range(len(joint.returns))]

    def _exposed(self, number: int) -> Tensor:
        tracked = self.joint.tracked
        tensor = self.results[tracked[number]] if number < len(tracked) else self._returned(number - len(tracked))
        if number not in self.watches:
            self.watches[number] = Watch(tensor)
            self.call.watches[number] = weakref.ref(self.watches[number])
        return tensor  # type: ignore[no-any-return]

    def _returned(self, position: int) -> Any:
        how = self.joint.returns[position]
        base = (self.inputs if how.source == "input" else self.results)[how.position]
        if how.geometry is None:
            return base
        *numbers, offset = (self.results[n] for n in how.geometry)
        shape, strides = numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :]
        if position not in self.views and how.kind:
            self.views[position] = seen_as(base, shape, strides, offset, *how.kind)
        elif position not in self.views:
            parent = base if how.through is None else self._returned(how.through)
            self.views[position] = view = parent.as_strided(shape, strides, base.storage_offset() + offset)
            if 0 in shape:  # The gradient of such an `as_strided` has no history, which a second derivative needs.
                self.views[position] = parent[None][:0].view(shape)
                self.views[position].data = view
        return self.views[position]


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, nodes: _Nodes, wiring: _Wiring, kept: Any, *edges: Tensor) -> tuple[Tensor, ...]:
        region, results = wiring.region, nodes.results
        saved = [*[nodes.saved[n] for n in wiring.saved], *[results[n] for n in wiring.outputs]]
        for position in wiring.foreign:  # With its history, it would keep that head alive, which may keep this one.
            saved[position] = saved[position].detach()
        context.save_for_backward(*saved, *[nodes.inputs[n] for n in wiring.inputs])
        context.set_materialize_grads(False)
        context.call, context.wiring, context.spare = nodes.call, wiring, None
        context.holding = nodes.call.hold(kept, nodes.lease if wiring.saved else None)
        context.watches = [nodes.watches[number] for number in region.feeds]
        outputs = [results[nodes.joint.tracked[number]] for number in region.tangents]
        return (*outputs, edges[0].new_empty(0)) if wiring.has_token else tuple(outputs)

    @staticmethod
    def backward(context: Any, *tangents: Tensor | None) -> Any:
        wiring, holding = context.wiring, context.holding
        region, backward = wiring.region, context.call.running_backward()
        saved = context.spare or (context.saved_tensors if wiring.saved or region.holds_tensors else ())
        if wiring.saved and not region.holds_tensors:  # Eager could run it again, though autograd frees what it saved.
            context.spare = [x if x is None else x.detach() for x in saved]
        elif not internals.get_current_graph_task_keep_graph():
            context.call.leasing.discard(holding and weakref.ref(holding))
            context.holding = None
            context.maybe_clear_saved_tensors()
        with backward.lock:
            backward.arrive(wiring.number, tangents, dict(zip(wiring.saved, saved, strict=False)), holding)
            if torch.is_grad_enabled():
                own = (x for x in saved if x is not None and x.grad_fn is context)
                backward.add_handles({region.tangents[x.output_nr]: x for x in own})
            del saved, holding  # The backward frees each value after its last use.
            fed = backward.gradients_of_exposed(region.feeds) if region.feeds else ()
            handed = backward.gradients_of_inputs(0, wiring.handed) if wiring.handed else ()
        return None, None, None, *handed, *fed, *[None] * (len(context.next_functions) - len(handed) - len(fed))


class _Sink(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: Call, stage: int, positions: list[int], *inputs: Tensor) -> Tensor:
        context.set_materialize_grads(False)
        context.call, context.stage, context.positions = call, stage, positions
        return inputs[0].new_empty(0)

    @staticmethod
    def backward(context: Any, *token: Tensor | None) -> Any:
        backward = context.call.running_backward()
        with backward.lock:
            return None, None, None, *backward.gradients_of_inputs(context.stage, context.positions)


# `Function.apply` would first look through every input for torch.func's wrappers, which capture has ruled out.
_apply_head = super(torch.autograd.Function, _Head).apply  # type: ignore[misc]
_apply_sink = super(torch.autograd.Function, _Sink).apply  # type: ignore[misc]


def _noting_hooks(name: str) -> Callable[..., Any]:
    def register(node: Any, hook: Any) -> Any:
        node.is_hooked = True
        return getattr(internals.FunctionBase, name)(node, hook)

    return register


for _name in ("register_hook", "register_prehook"):  # A hook on an output's `grad_fn` sees its gradient too.
    setattr(_Head._backward_cls, _name, _noting_hooks(_name))


def _raw_saved_tensors(node: Any) -> Any:
    """Through these a program can hook any one saved value."""
    node.call.at_risk = range(len(node.call.layouts))
    return vars(internals.FunctionBase)["_raw_saved_tensors"].__get__(node)


_Head._backward_cls._raw_saved_tensors = property(_raw_saved_tensors)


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
