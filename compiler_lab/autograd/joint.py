"""The joint graph: the forward, and after it the operators that autograd runs to differentiate it.

    x = input(); y = sin(x); result(y)   |   tangent = input(); result(mul(tangent, cos(x)))

Its inputs are the forward's and then a tangent for each tracked output. Its outputs are the forward's
and then the gradients. `Joint` says how those relate to what the user passed and gets back.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial, reduce
from operator import or_
from typing import Any, Literal

from torch import Tensor, fx

from compiler_lab import internals
from compiler_lab.aten import derivatives
from compiler_lab.aten.subclasses import Form, is_wrapper
from compiler_lab.aten.tape import Tape
from compiler_lab.aten.trace import Forward, record
from compiler_lab.aten.traced_function import TracedFunction
from compiler_lab.aten.tracer import kind_of, place_of, type_of
from compiler_lab.aten.views import Memory, may_overlap
from compiler_lab.autograd.regions import Crossing, Edge, Region, Survey
from compiler_lab.ir.boundary import CROSSING
from compiler_lab.ir.graph import Graph, TensorType, Unsupported
from compiler_lab.ir.origin import Origin
from compiler_lab.ir.sizes import hint
from compiler_lab.ir.strides import row_major
from compiler_lab.proxy import DataDependent, NoMetadata
from compiler_lab.proxy.tensor import tensors_in


@dataclass(frozen=True)
class Return:
    """One of the user's outputs. A view that autograd must know to be one is made outside the graph, from its base."""

    source: Literal["input", "output"]
    position: int
    geometry: range | None = None  # The outputs that hold such a view's shape, strides and offset from its base.
    through: int | None = None  # Another returned view, of which this is a view.
    kind: tuple[Any, ...] = ()  # The last arguments of `seen_as`, if it does not see the base's numbers as they are.


@dataclass(frozen=True)
class Birth:
    """Where in the FX graph an exposed tensor gets its history, if others or their derivatives are computed from it."""

    holder: fx.Node  # The first node whose value it is.
    maker: fx.Node  # The node that makes its `grad_fn`. A write comes after the holder, and a `split` before it.
    saves_itself: bool  # Its derivative is in terms of itself, as an exponential's is.


@dataclass
class Joint:
    inputs: int
    outputs: int = 0
    returns: list[Return] = field(default_factory=list)
    updates: dict[int, int] = field(default_factory=dict)  # An input -> the output to copy to it, under autograd.
    renewing: set[int] = field(default_factory=set)  # Those of them with a view that is older than the write.
    tracked: list[int] = field(default_factory=list)  # The outputs that have a tangent.
    gradients: list[int] = field(default_factory=list)  # The inputs that get one.
    lone_views: set[int] = field(default_factory=set)  # The tracked outputs that are the only view of a temporary.
    regions: list[Region] = field(default_factory=list)
    crossings: list[Crossing] = field(default_factory=list)
    births: dict[int, Birth] = field(default_factory=dict)
    functions: dict[fx.Node, TracedFunction] = field(default_factory=dict)
    has_empty: bool = False  # Whether gradients pass through a tensor of no elements, which lowering cuts off.
    # For each gradient and then each crossing, a bit for each tangent and then each crossing that it comes straight
    # from. Lowering loses that where a tensor is empty.
    sources: list[int] = field(default_factory=list)


def differentiate(forward: Forward) -> tuple[Graph, Joint | None]:
    """The whole ATen graph. It is a joint graph if anything that it gives back needs a gradient."""
    tape, copies = forward.take()
    while True:
        with tape.recording():
            joint = _Differentiator(tape).finish(tape.outputs, tape.values)
        if not tape.is_stale:
            break
        tape = record(tape.module, tape.overrides)
    graph = tape.tracer.graph.finish(tape.may_drop)
    for node in graph.nodes:
        if node in copies and copies[node].id:
            node.parents += (copies[node].id,)
    return graph, joint


class _Differentiator:
    """Has autograd run the backward of a tape, under the same tracer."""

    def __init__(self, tape: Tape) -> None:
        self.tape, self.tracer, self.inputs = tape, tape.tracer, tape.inputs

    def finish(self, outputs: list[Any], traced: dict[fx.Node, Any]) -> Joint | None:
        """Complete the tracer's graph. Returns None if nothing that it gives back needs a gradient."""
        updated = [n for n, x in enumerate(self.inputs) if getattr(x, "grad_fn", None) is not self.tape.histories[n]]
        made = [x for x in outputs if isinstance(x, Tensor) and self._input_position(x) is None]
        if not updated and not any(x.requires_grad for x in made):
            self.tracer.hand_back(outputs)
            return None
        try:
            if any(x.requires_grad and x.grad_fn is None for x in made):
                raise Unsupported("it returns a new leaf of autograd's graph")
        except RuntimeError:  # Eager raises only if the program goes on to ask for that view's history.
            raise Unsupported("it returns a view whose history autograd cannot renew after a write") from None

        joint, values = Joint(len(self.inputs), functions=self.tape.functions), list[Any]()
        joint.has_empty = any(x.requires_grad and type_of(x).numel == 0 for x in tensors_in(list(traced.values())))
        for position in updated:
            with self.tracer:
                joint.updates[position] = _position_in(values, self.inputs[position].detach().clone())
            views = (node for node, x in traced.items() if getattr(x, "_base", None) is self.inputs[position])
            joint.renewing.update(position for node in views if self.tape.was_written([node], since=node))
        joint.returns = [self._return(output, outputs, values) for output in outputs]
        joint.outputs = len(values)
        # To autograd, the copy of an updated input is that input.
        ends = [*(self.inputs[position] for position in updated), *values[len(updated) :]]
        joint.tracked = [n for n, x in enumerate(ends) if isinstance(x, Tensor) and x.requires_grad]
        joint.lone_views = {n for n in joint.tracked if n >= len(updated) and values[n]._is_view()}
        self.tracer.hand_back(values, unwritten=[self.inputs[position] for position in updated])
        if joint.tracked:
            exposed = {number: ends[position] for number, position in enumerate(joint.tracked)}
            exposed |= {len(joint.tracked) + n: outputs[n] for n, how in enumerate(joint.returns) if how.geometry}
            self._trace_backward(joint, values, exposed)
            self._find_births(joint, exposed, traced)
        return joint

    def _input_position(self, tensor: Any) -> int | None:
        return next((n for n, x in enumerate(self.inputs) if x is tensor), None) if isinstance(tensor, Tensor) else None

    def _return(self, output: Any, outputs: list[Any], values: list[Any]) -> Return:
        if (position := self._input_position(output)) is not None:
            return Return("input", position)
        base = output._base if isinstance(output, Tensor) and output.requires_grad else None
        if base is None:
            return Return("output", _position_in(values, output))
        relatives = {n: x for n, x in enumerate(outputs) if isinstance(x, Tensor) and (x is base or x._base is base)}
        position = self._input_position(base)
        if position is None and all(x is output for x in relatives.values()):
            return Return("output", _position_in(values, output))
        numbers = [*output.shape, *output.stride(), output.storage_offset() - base.storage_offset()]
        values += numbers
        geometry = range(len(values) - len(numbers), len(values))
        through = _nearest_view(output, {_edge(x): n for n, x in relatives.items() if x is not base})
        kind, parent = kind_of(output, base.dtype), base if through is None else outputs[through]
        if kind_of(parent, base.dtype) or (kind and (through is not None or base.storage_offset() != 0)):
            raise Unsupported("it returns views of one complex tensor that are made from each other")
        if may_overlap(type_of(parent), self.tracer.env.decide):
            # Strides cannot say which of the elements at one address a gradient belongs to.
            raise Unsupported("it returns a view of a tensor whose elements share memory, which the program also holds")
        if position is not None:
            return Return("input", position, geometry, through, kind)
        return Return("output", _position_in(values, base), geometry, through, kind)

    def _trace_backward(self, joint: Joint, values: list[Any], exposed: dict[int, Tensor]) -> None:
        tracer, count = self.tracer, len(joint.tracked)
        edges = [_edge(exposed[number]) for number in range(count)]
        survey = Survey(
            edges, {_edge(x): number for number, x in exposed.items() if number >= count}, self.tape.entries
        )
        joint.regions = survey.regions
        tangents = []
        for position in joint.tracked:
            value = place_of(values[position]).value
            tracer.origin, tracer.parents = replace(value.origin, backward=True, variable=""), value.parents
            tangents.append(tracer.add_input(f"grad_{value.label}", _dense(type_of(values[position]))))
        read: list[set[Memory]] = [set() for _ in joint.regions]
        tracer.locate = partial(self._locate, survey, read)
        for node, crossings in survey.crossings.items():
            node.register_hook(partial(self._mark_crossings, joint, crossings))
        try:
            with tracer, internals.DisableAutocast():
                gradients = derivatives.gradients(
                    [exposed[number] for number in range(count)], self.tape.leaves, tangents
                )
        except (RuntimeError, DataDependent, NoMetadata) as error:
            raise Unsupported(f"its backward cannot be traced: {str(error).splitlines()[0]}") from error
        tracer.locate, tracer.memories_read = None, set()

        inputs = {place_of(x).memory: n for n, x in enumerate(self.inputs) if isinstance(x, Tensor)}
        results = {n: place_of(x).memory for n, x in enumerate(values) if isinstance(x, Tensor)}
        for region, memories in zip(joint.regions, read, strict=True):
            region.saved_inputs = sorted(inputs[x] for x in memories if x in inputs and x.value is x.source)
            region.saved_outputs = [n for n, memory in results.items() if memory in memories and not memory.source]
        for (entry, position), gradient in zip(self.tape.entries.items(), gradients, strict=True):
            if gradient is not None:
                joint.gradients.append(position)
                joint.regions[survey.region_of[entry]].inputs.append(position)
                label = f"grad_{tracer.graph.inputs[position].label}"
                tracer.hand_back_gradient(gradient, _dense(type_of(self.inputs[position])), label)
        joint.sources = _sources(tracer.graph, joint)

    def _mark_crossings(
        self, joint: Joint, crossings: dict[int, Crossing], gradients: tuple[Any, ...], received: Any
    ) -> tuple[Any, ...]:
        marked = list(gradients)
        for position, crossing in crossings.items():
            if (gradient := gradients[position]) is not None:
                marked[position] = self._mark(joint, crossing, gradient)
        return tuple(marked)

    def _mark(self, joint: Joint, crossing: Crossing, gradient: Tensor) -> Tensor:
        if is_wrapper(gradient):  # Each part crosses by itself.
            form = Form.of(gradient)
            return form.filled(self._mark(joint, crossing, part) for part in form.parts(gradient))
        joint.crossings.append(crossing)
        return self.tracer.mark_crossing(gradient, len(joint.crossings) - 1, _dense(type_of(gradient)))

    def _find_births(self, joint: Joint, exposed: dict[int, Tensor], traced: dict[fx.Node, Any]) -> None:
        holders = {id(value): node for node, value in reversed(traced.items())}
        saved = {position for region in joint.regions for position in region.saved_outputs}
        fed = {number for region in joint.regions for number in region.feeds}
        for number in fed | {number for number, position in enumerate(joint.tracked) if position in saved}:
            if holder := holders.get(id(tensor := exposed[number])):
                saves_itself = any(name.startswith("_raw_saved_result") for name in dir(tensor.grad_fn))
                maker = self.tape.maker_of(tensor.grad_fn)
                if tensor._is_view():  # After a write, its history is renewed only by the next node that reads it.
                    written = (
                        x for x in reversed(traced) if holder < x <= maker and self.tape.was_written([holder], x)
                    )
                    maker = next(written, maker)
                joint.births[number] = Birth(holder, maker, saves_itself)

    def _locate(self, survey: Survey, read: list[set[Memory]]) -> tuple[Origin, tuple[str, ...]] | None:
        """The origin of the forward operation whose derivative autograd is running. What it reads is its region's."""
        if (node := internals.current_autograd_node()) is None:
            return None
        self.tracer.memories_read = read[survey.region_of[node]] if node in survey.region_of else set()
        maker = self.tape.maker_of(node)
        if number := maker.meta["origin"].checkpoint:  # Eager keeps all that a checkpoint takes, to run it again.
            taken = (x for x in self.tape.checkpointed[number] if x.source or x.value.origin.checkpoint != number)
            self.tracer.memories_read.update(taken)
        return replace(maker.meta["origin"], backward=True, variable=""), (f"fx:{maker.name}",)


def _position_in(values: list[Any], value: Any) -> int:
    known = next((n for n, x in enumerate(values) if x is value), None) if isinstance(value, Tensor) else None
    if known is None:
        values.append(value)
    return len(values) - 1 if known is None else known


def _dense(type_: TensorType) -> TensorType:
    """The layout of a gradient: its tensor's own if that has no gaps, so that autograd need not copy it."""
    strides = type_.strides or ()
    order = sorted(range(len(strides)), key=lambda dim: -hint(strides[dim]))
    same = all(n == 1 or a == b for n, a, b in zip(type_.shape, strides, row_major(type_.shape, order), strict=True))
    return type_ if same else replace(type_, strides=row_major(type_.shape))


def _edge(tensor: Tensor) -> Edge:
    return tensor.grad_fn, tensor.output_nr


def _nearest_view(view: Tensor, others: dict[Edge, int]) -> int | None:
    """The first of `others` that its gradient passes through on the way to its base."""
    edge: Any = _edge(view)
    while edge[0] is not None and edge != _edge(view._base) and edge[0].next_functions:  # type: ignore[arg-type]
        if (edge := edge[0].next_functions[0]) in others:
            return others[edge]
    return None


def _sources(graph: Graph, joint: Joint) -> list[int]:
    bits = {node: 1 << n for n, node in enumerate(graph.inputs[joint.inputs :])}
    crossings = []
    for node in graph.nodes:
        bits[node] = reduce(or_, map(bits.__getitem__, node.inputs), bits.get(node, 0))
        if node.op is CROSSING:
            crossings.append(bits[node])
            bits[node] = 1 << len(joint.tracked) + node.args[1]
    return [*(bits[node] for node in graph.outputs[joint.outputs :]), *crossings]
