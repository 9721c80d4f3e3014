"""The joint graph: the forward, and after it the operators that autograd runs to differentiate it.

    x = input(); y = sin(x); result(y)   |   tangent = input(); result(mul(tangent, cos(x)))

Its inputs are the forward's and then a tangent for each tracked output. Its outputs are the forward's
and then the gradients. `Joint` says how those relate to what the user passed and gets back.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import lru_cache, reduce
from operator import or_
from typing import Any, Literal

import torch
from torch import Tensor

from compiler_lab.autograd.tracer import Tracer, place_of, type_of
from compiler_lab.ir.graph import TensorType, Unsupported
from compiler_lab.ir.loops import row_major
from compiler_lab.ir.origin import Origin
from compiler_lab.ir.sizes import hint
from compiler_lab.proxy import DataDependent, NoMetadata, Proxy
from compiler_lab.proxy.tensor import Meta


@dataclass(frozen=True)
class Return:
    """One of the user's outputs. A view that autograd must know to be one is made outside the graph, from its base."""

    source: Literal["input", "output"]
    position: int
    geometry: range | None = None  # The outputs that hold such a view's shape, strides and offset.


@dataclass
class Joint:
    inputs: int
    outputs: int = 0
    returns: list[Return] = field(default_factory=list)
    updates: dict[int, int] = field(default_factory=dict)  # An input -> the output to copy to it, under autograd.
    tracked: list[int] = field(default_factory=list)  # The outputs that have a tangent.
    gradients: list[int] = field(default_factory=list)  # The inputs that get one.
    # For each gradient, a bit for each tangent that it comes from. Lowering loses that where a tensor is empty.
    sources: list[int] = field(default_factory=list)
    # What eager would keep for the backward, and so complain of if it were overwritten.
    saved_inputs: list[int] = field(default_factory=list)
    saved_outputs: list[int] = field(default_factory=list)
    # For each tracked output, a bit for each of eager's autograd nodes below it that holds tensors.
    holders: list[int] = field(default_factory=list)
    inner: list[int] = field(default_factory=list)  # The tracked outputs that another one is computed from.


class Differentiator:
    """Follows a forward trace, and adds the backward to it."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self.inputs: list[Any] = []
        self._leaves: dict[int, Tensor] = {}
        self._histories: list[Any] = []
        self._starts: list[int] = []  # The number of autograd's next node, as each FX node began.
        self._origins: list[tuple[Origin, tuple[str, ...]]] = []

    def add_input(self, value: Any, example: Any) -> Any:
        if isinstance(value, Proxy) and example.requires_grad:
            if example.is_leaf:
                self._leaves[len(self.inputs)] = value.requires_grad_()
            else:  # It may be written to, which a leaf may not.
                self._leaves[len(self.inputs)] = leaf = Proxy(Meta.of(value), self.tracer).requires_grad_()
                with torch.enable_grad():
                    value = _Computed.apply(leaf, [value])
        self.inputs.append(value)
        self._histories.append(getattr(value, "grad_fn", None))
        return value

    def note_origin(self) -> None:
        self._starts.append(torch.autograd._get_sequence_nr())
        self._origins.append((self.tracer.origin, self.tracer.parents))

    def finish(self, outputs: list[Any]) -> Joint | None:
        """Complete the tracer's graph. Returns None if nothing that it gives back needs a gradient."""
        updated = [n for n, x in enumerate(self.inputs) if getattr(x, "grad_fn", None) is not self._histories[n]]
        made = [x for x in outputs if isinstance(x, Tensor) and self._input_position(x) is None]
        if not updated and not any(x.requires_grad for x in made):
            self.tracer.hand_back(outputs)
            return None
        if any(x.requires_grad and x.grad_fn is None for x in made):
            raise Unsupported("it returns a new leaf of autograd's graph")

        joint, values = Joint(len(self.inputs)), list[Any]()
        for position in updated:
            with self.tracer, torch.enable_grad():
                joint.updates[position] = _position_in(values, self.inputs[position].clone())
        joint.returns = [self._return(output, outputs, values) for output in outputs]
        joint.outputs = len(values)
        joint.tracked = [n for n, x in enumerate(values) if isinstance(x, Tensor) and x.requires_grad]
        self.tracer.hand_back(values, unwritten=[self.inputs[position] for position in updated])
        if joint.tracked:
            self._trace_backward(joint, values)
        return joint

    def _input_position(self, tensor: Any) -> int | None:
        return next((n for n, x in enumerate(self.inputs) if x is tensor), None) if isinstance(tensor, Tensor) else None

    def _return(self, output: Any, outputs: list[Any], values: list[Any]) -> Return:
        if (position := self._input_position(output)) is not None:
            return Return("input", position)
        base = output._base if isinstance(output, Tensor) and output.requires_grad else None
        relatives = [x for x in outputs if isinstance(x, Tensor) and x is not output and (x is base or x._base is base)]
        position = self._input_position(base)
        if base is None or (position is None and not relatives):
            return Return("output", _position_in(values, output))
        if base.dtype != output.dtype:
            raise Unsupported("it returns a view of a tensor as another dtype")
        numbers = [*output.shape, *output.stride(), output.storage_offset() - base.storage_offset()]
        values += numbers
        geometry = range(len(values) - len(numbers), len(values))
        if position is not None:
            return Return("input", position, geometry)
        return Return("output", _position_in(values, base), geometry)

    def _trace_backward(self, joint: Joint, values: list[Any]) -> None:
        tracer, tracked = self.tracer, [values[position] for position in joint.tracked]
        joint.holders, joint.inner = _survey(tracked)
        tangents = []
        for output in tracked:
            value = place_of(output).value
            tracer.origin, tracer.parents = replace(value.origin, backward=True, variable=""), value.parents
            tangents.append(tracer.add_input(f"grad_{value.label}", _dense(type_of(output))))
        tracer.memories_read.clear()
        tracer.locate = self._locate
        try:
            with tracer, torch.autograd.set_multithreading_enabled(False), torch._C._DisableAutocast():
                gradients = _gradients(tracked, self._leaves.values(), tangents)
        except (RuntimeError, DataDependent, NoMetadata) as error:
            raise Unsupported(f"its backward cannot be traced: {str(error).splitlines()[0][:200]}") from error
        tracer.locate = None

        def is_saved(x: Any) -> bool:
            return isinstance(x, Tensor) and place_of(x).memory in tracer.memories_read

        joint.saved_inputs = [n for n, x in enumerate(self.inputs) if is_saved(x) and not tracer.has_written(x)]
        joint.saved_outputs = [n for n, x in enumerate(values) if is_saved(x) and not place_of(x).memory.source]
        for position, gradient in zip(self._leaves, gradients, strict=True):
            if gradient is not None:
                joint.gradients.append(position)
                label = f"grad_{tracer.graph.inputs[position].label}"
                tracer.hand_back_gradient(gradient, _dense(type_of(self.inputs[position])), label)
        sources = {node: 1 << n for n, node in enumerate(tracer.graph.inputs[joint.inputs :])}
        for node in tracer.graph.nodes:
            sources[node] = reduce(or_, map(sources.__getitem__, node.inputs), sources.get(node, 0))
        joint.sources = [sources[node] for node in tracer.graph.outputs[joint.outputs :]]

    def _locate(self) -> tuple[Origin, tuple[str, ...]] | None:
        """The origin of the forward operation whose derivative autograd is running."""
        if (node := torch._C._current_autograd_node()) is None:
            return None
        origin, parents = self._origins[max(bisect_right(self._starts, node._sequence_nr()) - 1, 0)]
        return replace(origin, backward=True, variable=""), parents


class _Computed(torch.autograd.Function):
    """Gives a proxy a history, through which its gradient passes unchanged."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor, boxed: list[Tensor]) -> Tensor:
        return boxed.pop()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0], None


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


def _gradients(outputs: Iterable[Any], leaves: Iterable[Any], tangents: Iterable[Any]) -> tuple[Any, ...]:
    """`torch.autograd.grad` with `allow_unused`, less its check of the tangents, which imports SymPy."""
    retain_graph = create_graph = False
    arguments = (tuple(outputs), tuple(tangents), retain_graph, create_graph, tuple(leaves), True)
    return torch.autograd.graph._engine_run_backward(*arguments, accumulate_grad=False)


def _survey(tracked: list[Tensor]) -> tuple[list[int], list[int]]:
    """`Joint.holders` and `Joint.inner`, from autograd's own graph."""
    below: dict[Any, int] = {None: 0}
    edges: set[tuple[Any, int]] = set()
    pending = [output.grad_fn for output in tracked]
    while pending:
        node: Any = pending[-1]
        if unseen := [child for child, _ in node.next_functions if child not in below]:
            pending += unseen
            continue
        if pending.pop() not in below:
            edges.update(node.next_functions)
            below[node] = _holds_tensors(node.__class__) << len(below)
            for child, _ in node.next_functions:
                below[node] |= below[child]
    return [below[x.grad_fn] for x in tracked], [n for n, x in enumerate(tracked) if (x.grad_fn, x.output_nr) in edges]


@lru_cache(maxsize=1024)
def _holds_tensors(kind: Any) -> bool:
    return any(name.startswith("_raw_saved_") for name in dir(kind))
