"""A backward by way of eager, for second derivatives: it runs the forward again, and lets autograd do the rest.

The gradients then have a history in that second run. Where it made a tensor that the program holds from the first,
a junction joins the two, so that a later backward passes through the tensor that the program can see.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from compiler_lab import internals
from compiler_lab.aten.derivatives import is_transformed
from compiler_lab.aten.libraries import effects_of
from compiler_lab.aten.modes import Modes
from compiler_lab.aten.random import States, generators_at
from compiler_lab.autograd.partition import Partition
from compiler_lab.autograd.regions import members
from compiler_lab.ir import boundary, sizes
from compiler_lab.ir.graph import Node, TensorType, map_arguments
from compiler_lab.ir.sizes import Atom, Size
from compiler_lab.runtime.aliasing import base_of
from compiler_lab.runtime.replay import generator_states


@dataclass(eq=False)
class Kept:
    """The inputs that one region needs for a replay. Those that a region beneath it needs too are kept by that one."""

    inputs: list[Any]
    versions: list[int]
    beneath: list[Kept]


class Replayer:
    def __init__(self, parts: Partition, module: fx.GraphModule) -> None:
        forward, joint = parts.forward, parts.joint
        self.joint, self.module, self.eager, self.modes = joint, module, module.forward, Modes.current()
        self.types = [node.type for node in forward.inputs]
        self.symbols = [size.atom for size in forward.outputs[joint.outputs :][: parts.symbols]]
        self.written = {forward.inputs.index(x.args[0]) for x in forward.nodes if x.op is boundary.WRITE_BACK}
        self.written |= set(joint.updates)
        # What is written may also have decided a size, though no gradient needs it.
        self.copied = self.written if forward.env.data_dependent else {*parts.overwritten, *joint.updates}
        self.devices = {_first_type(x.type).device for x in forward.nodes if effects_of(x.op).draws and x.type}
        always = [*filter(_may_refuse_zeros, forward.nodes), *forward.inputs * joint.has_empty]
        self.needs = _needs(parts, always)
        # Any value will do for the others, unless it may decide a size or how many random numbers are drawn.
        matter = self.needs if self.devices or forward.env.data_dependent else _needs(parts, [], with_results=False)
        self.must_not_change = {position for positions in matter for position in positions} - self.written
        examples = (node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder"))
        self.differentiable = {n for n, x in enumerate(examples) if getattr(x, "requires_grad", False)}

    def remember(self, inputs: Sequence[Any]) -> tuple[Replay, list[Kept]]:
        """Called before the forward runs. The replay has only weak references to what is kept."""
        if self.copied:
            inputs = [x.clone() if position in self.copied else x for position, x in enumerate(inputs)]
        kept: list[Kept] = []
        for positions, region in zip(self.needs, self.joint.regions, strict=True):
            tensors = [inputs[position] for position in positions]
            kept.append(Kept(tensors, _versions(tensors), [kept[number] for number in region.next_down]))
        return Replay(self, list(map(weakref.ref, kept)), generator_states(self.devices) if self.devices else {}), kept


def _needs(parts: Partition, always: list[Node], with_results: bool = True) -> list[list[int]]:
    """For each region, the inputs that matter to its gradients and to none beneath it. Zeros will do for the others."""
    forward, joint = parts.forward, parts.joint
    needing = dict.fromkeys(always, (1 << len(joint.regions)) - 1)
    for saver, readers in zip(forward.outputs[joint.outputs + parts.symbols :], parts.readers, strict=True):
        needing[saver] = needing.get(saver, 0) | readers
    for number, region in enumerate(joint.regions):
        results = (forward.outputs[joint.tracked[n]] for n in region.tangents if with_results)
        for node in (*results, *(forward.inputs[n] for n in region.saved_inputs)):
            needing[node] = needing.get(node, 0) | 1 << number
    for node in reversed(forward.nodes):
        for operand in node.inputs if node in needing else ():
            needing[operand] = needing.get(operand, 0) | needing[node]
    tensors = [(n, needing.get(node, 0)) for n, node in enumerate(forward.inputs) if isinstance(node.type, TensorType)]
    return [[n for n, bits in tensors if bits & x.reach == 1 << number] for number, x in enumerate(joint.regions)]


def _may_refuse_zeros(node: Node) -> bool:
    return effects_of(node.op).may_fail


def _versions(tensors: list[Tensor]) -> list[int]:
    return [0 if x.is_inference() else x._version for x in tensors]


@dataclass
class Replay:
    replayer: Replayer
    kept: list[weakref.ref[Kept]]
    generators: States
    symbols: Sequence[int] = ()

    @property
    def sizes(self) -> dict[Atom, Size]:
        return dict(zip(self.replayer.symbols, self.symbols, strict=True))

    def check_unchanged(self, regions: int) -> None:
        replayer = self.replayer
        for number in {n for top in members(regions) for n in members(replayer.joint.regions[top].reach)}:
            if kept := self.kept[number]():
                found = zip(replayer.needs[number], kept.versions, _versions(kept.inputs), strict=True)
                if any(old != new and position in replayer.must_not_change for position, old, new in found):
                    raise RuntimeError(
                        "A second derivative of compiled code needs its inputs as they were, and one has been modified "
                        "by an inplace operation since the forward ran."
                    )

    def run(self, handles: dict[int, Tensor], watched: Collection[int]) -> Replayed:
        """`handles` lead to the histories of the exposed tensors. No gradient flows past those that are watched."""
        if self.replayer.module.meta.get("communicates"):
            raise RuntimeError(
                "This backward would have to run a compiled forward again, as a second derivative does, and so would "
                "repeat its collectives. Call that code under torch.compiler.set_stance('force_eager')."
            )
        with generators_at(self.generators), torch.enable_grad():
            return Replayed(self, self._inputs(), handles, watched)

    def _inputs(self) -> list[Any]:
        replayer, known = self.replayer, dict[int, Any]()
        for positions, reference in zip(replayer.needs, self.kept, strict=True):
            known.update(zip(positions, kept.inputs, strict=True) if (kept := reference()) else ())
        numbers: Any = partial(sizes.substitute, values=self.sizes)

        def stand_in(position: int, type_: Any) -> Any:
            if not isinstance(type_, TensorType):
                return numbers(type_)
            memory = torch.zeros(numbers(type_.reach), dtype=type_.dtype, device=type_.device)
            tensor = memory.as_strided(*map_arguments(numbers, (type_.shape, type_.strides)))
            return tensor.requires_grad_(position in replayer.differentiable)

        return [known[n] if n in known else stand_in(n, type_) for n, type_ in enumerate(replayer.types)]


class Replayed:
    """The forward as eager ran it again."""

    def __init__(self, replay: Replay, inputs: list[Any], handles: dict[int, Tensor], watched: Collection[int]) -> None:
        self.replay, replayer, joint = replay, replay.replayer, replay.replayer.joint
        self.joint, self.route = joint, _Route()
        # Through aliases, so that no gradient reaches one input by way of another that was computed from it.
        self.aliases = [x.view_as(x) if isinstance(x, Tensor) else x for x in inputs]
        given = [x.clone() if n in replayer.written else x for n, x in enumerate(self.aliases)]
        runner = _Runner(replay, self.route, {n: x for n, x in handles.items() if n in joint.births}, watched)
        with replayer.modes.restored():
            returned = runner.run(*given)
        self.route.is_ours = self.route.in_forward = False
        outputs = {output: given[position] for position, output in joint.updates.items()}
        for how, value in zip(joint.returns, returned, strict=True):
            if how.source == "output" and (not how.geometry or how.position not in outputs):
                outputs[how.position] = runner.base_of(value) if how.geometry else value
        self.outputs = [runner.beneath.get(n, outputs[position]) for n, position in enumerate(joint.tracked)]
        self.stops = {number: tensor for number, tensor in runner.joined.items() if number in watched}

    def gradients(self, regions: int, tangents: dict[int, Tensor]) -> tuple[dict[int, Any], dict[int, Any]]:
        """Those of the inputs and of the watched tensors. They are differentiable if the grad mode is on."""
        self.replay.check_unchanged(regions)
        wanted = [*(self.aliases[position] for position in self.joint.gradients), *self.stops.values()]
        if not tangents or not wanted:
            return {}, {}
        outputs, self.route.is_ours = [self.outputs[number] for number in tangents], True
        try:
            found = torch.autograd.grad(
                outputs, wanted, [*tangents.values()], True, create_graph=torch.is_grad_enabled(), allow_unused=True
            )
        finally:
            self.route.is_ours = False
        of_inputs = dict(zip(self.joint.gradients, found, strict=False))
        return of_inputs, dict(zip(self.stops, found[len(of_inputs) :], strict=True))


@dataclass
class _Route:
    """Our own backward stays in the replay. Any later one leaves it at each junction."""

    is_ours: bool = True
    in_forward: bool = True  # Which may take a derivative itself.
    diverted: dict[int, Tensor | None] = field(default_factory=dict)

    def at_the_tensor(self, is_watched: bool, gradient: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        if not self.is_ours:
            return None, gradient
        return None if is_watched and not self.in_forward else gradient, None

    # A tensor that its own node saves gets gradients that never pass its junction. They are taken from that node,
    # and leave by another junction just beneath it.

    def divert(self, number: int, result: int, gradients: tuple[Tensor | None, ...]) -> Any:
        if self.is_ours:
            return None
        self.diverted[number] = gradients[result]
        return (*gradients[:result], None, *gradients[result + 1 :])

    def at_an_operand(self, number: int, gradient: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        return gradient, self.diverted.pop(number, None)


class _Junction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, value: Tensor, handle: Tensor, route: Callable[..., Any], in_place: bool) -> Tensor:
        context.set_materialize_grads(False)
        context.route = route
        if in_place:
            context.mark_dirty(value)
        return value if in_place else value.detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> Any:
        return *context.route(gradients[0]), None, None


class _Runner(fx.Interpreter):
    def __init__(self, replay: Replay, route: _Route, handles: dict[int, Tensor], watched: Collection[int]) -> None:
        replayer = replay.replayer
        super().__init__(replayer.module, garbage_collect_values=not handles)
        self.extra_traceback = False
        self.functions, self.sizes = replayer.joint.functions, replay.sizes
        self.route, self.handles, self.watched = route, handles, watched
        self.beneath: dict[int, Tensor] = {}  # Each exposed tensor as eager made it,
        self.joined: dict[int, Tensor] = {}  # and as what follows sees it.
        self.births = {number: replayer.joint.births[number] for number in handles}
        self.born_at: dict[fx.Node, list[int]] = {}
        self.diverting: dict[fx.Node, list[int]] = {}
        for number, birth in self.births.items():
            self.born_at.setdefault(max(birth.holder, birth.maker), []).append(number)
            if birth.saves_itself:
                self.diverting.setdefault(birth.maker, []).append(number)

    def base_of(self, view: Tensor) -> Tensor:
        """A junction hides the base of a tensor that was itself a view, as the result of `linear` may be."""
        base = base_of(view)
        hidden = (self.beneath[number]._base for number, joined in self.joined.items() if joined is base)
        return base if (deeper := next(hidden, None)) is None else self.base_of(deeper)

    def fetch_args_kwargs_from_env(self, n: fx.Node) -> Any:
        arguments = super().fetch_args_kwargs_from_env(n)
        for number in self.diverting.get(n, ()):
            arguments = map_arguments(partial(self._join_operand, number), arguments)
        return arguments

    def _join_operand(self, number: int, value: Any) -> Any:
        if not (isinstance(value, Tensor) and value.requires_grad):
            return value
        is_written = value is self.env.get(self.births[number].holder)  # A write must keep its own operand.
        return _Junction.apply(value, self.handles[number], partial(self.route.at_an_operand, number), is_written)

    def run_node(self, n: fx.Node) -> Any:
        if n in self.functions:
            self.env[n] = self.functions[n](self.sizes, *self.fetch_args_kwargs_from_env(n)[0])
        else:
            self.env[n] = super().run_node(n)
        for number in self.born_at.get(n, ()):
            birth = self.births[number]
            tensor = self.beneath[number] = self.env[birth.holder]
            if number in self.diverting.get(birth.maker, ()):
                tensor.grad_fn.register_prehook(partial(self.route.divert, number, tensor.output_nr))
            below = tensor.detach() if number in self.watched and not is_transformed(self.module) else tensor
            route = partial(self.route.at_the_tensor, number in self.watched)
            self.joined[number] = _Junction.apply(below, self.handles[number], route, False)
            # A view from before a write follows it too. Several nodes may hold one, and must go on doing so.
            views = {x for x in self.env.values() if isinstance(x, Tensor) and x._base is tensor}
            new = {id(x): internals.view_again(x, self.joined[number]) for x in views}
            new[id(tensor)] = self.joined[number]
            self.env |= {node: new[id(x)] for node, x in self.env.items() if id(x) in new}
        return self.env[n]


def _first_type(type_: Any) -> TensorType:
    return type_ if isinstance(type_, TensorType) else _first_type(type_[0])
