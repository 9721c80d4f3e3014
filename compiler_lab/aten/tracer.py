"""The dispatch mode that records ATen operators on proxies as a functional graph.

It sits below autograd and autocast, so what it sees is what would reach a kernel: `linear` is already
`addmm`, and the casts are explicit. Writes become new values, through `views`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import permutations
from typing import Any

import torch

from compiler_lab import internals
from compiler_lab.aten import mutation, random, views
from compiler_lab.aten.libraries import RNN
from compiler_lab.aten.views import Memory, Place, Step
from compiler_lab.internals import OpOverload
from compiler_lab.ir.boundary import ALIAS, CONSTANT, CROSSING, GETITEM, INPUT, RESULT, SEND, WRITE_BACK
from compiler_lab.ir.data_dependent import FINDS
from compiler_lab.ir.graph import Graph, Node, Op, TensorType, Unsupported, map_arguments
from compiler_lab.ir.origin import Origin
from compiler_lab.ir.sizes import Atom, Size, hint
from compiler_lab.ir.symbolic import SizeEnv, size_of, sizes_of
from compiler_lab.proxy import Proxy, ProxyMode, data_dependent
from compiler_lab.proxy.mode import is_view
from compiler_lab.proxy.tensor import Meta, tensors_in

aten = internals.aten

_OF_A_WHOLE_TENSOR = ("MaxBackward1", "MinBackward1", "MedianBackward0", "NanmedianBackward0")
# In training these update the running statistics, though their schemas do not say so.
_BATCH_NORMS = (aten.native_batch_norm.default, aten.cudnn_batch_norm.default, aten.miopen_batch_norm.default)


def _rnn_for_training(*args: Any) -> Any:
    """oneDNN keeps the workspace that its backward needs only if the grad mode is on."""
    with torch.enable_grad(), internals.AutoDispatchBelowAutograd():
        return aten.mkldnn_rnn_layer.default(*args)


_RNN_FOR_TRAINING = Op("aten.mkldnn_rnn_layer", _rnn_for_training, effects=RNN.effects)


def type_of(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return TensorType(sizes_of(value.shape), value.dtype, value.device, sizes_of(value.stride()))
    return tuple(map(type_of, value)) if isinstance(value, list | tuple) else None


def plain(value: Any) -> Any:
    """A number as a graph holds it."""
    if isinstance(value, torch.SymInt):
        return size_of(value)
    if isinstance(value, torch.SymFloat):
        return float(value)
    return bool(value) if isinstance(value, torch.SymBool) else value


class Tracer(ProxyMode):
    def __init__(self, env: SizeEnv, origin: Origin, parents: tuple[str, ...]) -> None:
        super().__init__(env)
        self.graph = Graph("aten", env)
        self.origin, self.parents = origin, parents  # Given to every node that is recorded.
        self.locate: Callable[[], tuple[Origin, tuple[str, ...]] | None] | None = None  # Set while autograd runs.
        self.memories_read: set[Memory] = set()
        self.writes: list[Memory] = []
        self._inputs: list[Proxy] = []
        self._sent: dict[tuple[Node, torch.device], Node] = {}
        self.to_find: list[Atom] = []  # The sizes that capture saw the running FX node find, in order.
        self._finders: dict[Atom, Node] = {}

    def emit(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], type_: Any) -> Node:
        if op in (aten.detach.default, aten.alias.default):  # A value is not changed by what autograd thinks of it.
            return args[0]  # type: ignore[no-any-return]
        label = op.overloadpacket.__name__ if isinstance(op, OpOverload) else op.name
        node = Node(op, args, kwargs, type_, self.origin, self.parents, label)
        self.graph.nodes.append(node)
        return node

    def add_input(self, name: str, type_: Any) -> Any:
        """The proxy or number that stands for a new input."""
        node = self.emit(INPUT, (), {}, type_)
        node.label = name
        self.graph.inputs.append(node)
        if not isinstance(type_, TensorType):
            return self.env.wrap(type_)
        self._inputs.append(self._proxy_for(node, Memory(type_, node, source=node)))
        return self._inputs[-1]

    def value_of(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return plain(value)
        if not isinstance(value, Proxy):
            return self.emit(CONSTANT, (value,), {}, type_of(value))
        self.memories_read.add(place_of(value).memory)
        return views.read(place_of(value), self.emit)

    def dispatch(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._follow_autograd()
        if op is aten.cudnn_batch_norm_backward.default:
            x, gradient, *statistics, eps, _ = args
            op, args = aten.native_batch_norm_backward.default, (gradient, x, *statistics, True, eps, [True] * 3)
        if op in (aten.mul.Tensor, aten.mul.Scalar) and _is_quotient(args[1]) and args[0].is_floating_point():
            return self._scale_by_sizes(args[0], *args[1].node.number)
        if op is aten.mul.Tensor and self.locate and _selects_an_extreme(args[0]):
            with self:
                return torch.where(args[0], args[1], 0)
        if op is aten.as_strided_copy.default:  # It reads memory, which only a view here knows about.
            view = self.dispatch(aten.as_strided.default, args, kwargs)
            return self.dispatch(aten.clone.default, (view,), {"memory_format": torch.contiguous_format})
        if op in _BATCH_NORMS and args[5] and args[3] is not None:
            return self._batch_norm_with_update(op, args)
        if mutation.is_for_several(op, args) and _shared_with_a_target(op, args, kwargs):
            for item in mutation.one_by_one(args, kwargs):  # Each must see what those before it have written.
                self.dispatch(op, *item)
            return None
        before = type_of(args[0]) if op._schema.is_mutable else None
        outs = [type_of(kwargs[name]) for name in mutation.written_arguments(op) if name in kwargs]
        result = super().dispatch(op, args, kwargs)
        if data_dependent.finds_a_size(op, args, kwargs):
            self._record_finding(op, args, kwargs, result)
        elif torch.Tag.inplace_view in op.tags:
            self._record_view_in_place(op, args, kwargs)
        elif op._schema.is_mutable:
            if outs != [type_of(kwargs[name]) for name in mutation.written_arguments(op) if name in kwargs]:
                raise Unsupported(f"{op} resizes its `out` argument")
            if before != type_of(args[0]):
                raise Unsupported(f"{op} resizes a tensor in place")
            self._record_write(op, args, kwargs, result)
        elif is_view(op) and isinstance(args[0], Proxy):
            self._record_view(op, args, kwargs, result)
        elif op is aten.lift_fresh.default:
            self._place(result, self.value_of(args[0]))
        elif fill := random.as_fill(op, args, kwargs):
            self._place(result, self._record_fill(fill, result, args[1:]))
        elif tensors_in(result) or result is None:
            needs_workspace = op is aten.mkldnn_rnn_layer.default and any(x.requires_grad for x in tensors_in(args))
            node = self._record(_RNN_FOR_TRAINING if needs_workspace else op, args, kwargs, type_of(result))
            for tensor, value in self._unpack(result, node):
                self._place(tensor, value)
        return result

    def _follow_autograd(self) -> None:
        if self.locate:
            self.origin, self.parents = self.locate() or (self.origin, self.parents)

    def find(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Atom:
        if self.locate:  # The backward of writing through a mask selects by it, as the forward may have done.
            mask = self.value_of(args[0])
            self.to_find = [u for u, node in self._finders.items() if node.op is op and _same(node.args[0], mask)][:1]
        return self.to_find[0] if self.to_find else super().find(op, args, kwargs)

    def _record_finding(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        symbol = self.to_find.pop(0)
        if symbol not in self._finders:  # Otherwise the same mask has been used before.
            self._finders[symbol] = self._record(op, args, kwargs | {FINDS: symbol}, type_of(result))
        for tensor, value in self._unpack(result, self._finders[symbol]):
            self._place(tensor, value)

    def _record(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], type_: Any) -> Node:
        is_on_gpu = isinstance(type_, TensorType) and type_.device.type == "cuda"
        if op is aten._to_copy.default and is_on_gpu and args[0].is_cpu and args[0].ndim == 0:
            sent = self._on_device(self.value_of(args[0]), type_.device)
            return self.emit(op, (sent,), {"dtype": type_.dtype}, type_)

        def operand(value: Any) -> Any:
            node = self.value_of(value)
            if (
                is_on_gpu
                and isinstance(value, torch.Tensor)
                and value.is_cpu
                and value.ndim == 0
                and _takes_numbers(op)
            ):
                return self._on_device(node, type_.device)
            return node

        return self.emit(op, map_arguments(operand, args), map_arguments(operand, kwargs), type_)

    def _on_device(self, number: Node, device: torch.device) -> Node:
        if (number, device) not in self._sent:
            self._sent[number, device] = self.emit(SEND, (number, device), {}, replace(number.type, device=device))
        return self._sent[number, device]

    def _unpack(self, result: Any, node: Node) -> list[tuple[Proxy, Node]]:
        """Each tensor in `result`, with the node that picks it out of `node`."""
        if not isinstance(result, list | tuple):
            return [(result, node)] if isinstance(result, Proxy) else []
        parts = [(item, self.emit(GETITEM, (node, i), {}, type_of(item))) for i, item in enumerate(result)]
        for _, part in parts:
            part.label = node.label
        return [pair for item, part in parts for pair in self._unpack(item, part)]

    def _place(
        self, proxy: torch.Tensor, value: Node, memory: Memory | None = None, path: tuple[Step, ...] = ()
    ) -> None:
        memory = memory or Memory(value.type, value)
        proxy.place = Place(memory, path, value, memory.value)  # type: ignore[attr-defined]

    def _record_view(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        base = place_of(args[0])
        if op is aten.as_strided.default:
            geometry = (sizes_of(result.shape), sizes_of(result.stride()), size_of(result.storage_offset()))
            step = Step(views.STRIDED, (*geometry, base.memory.type.strides), {}, type_of(result))
            if kind_of(result, base.memory.type.dtype) or not base.memory.type.is_dense or _overruns(step, base):
                raise Unsupported("as_strided reads memory outside the elements of its tensor")
            self._place(
                result, self.emit(step.op, (base.memory.value, *step.args), {}, step.type), base.memory, (step,)
            )
            return
        if isinstance(result, Proxy):
            op = views.COMPUTED.get(op, op)
            steps = [Step(op, map_arguments(plain, args[1:]), map_arguments(plain, kwargs), type_of(result))]
        else:
            steps = _split_into_steps(op, mutation.named_arguments(op, args, kwargs), result)
        for view, step in zip(tensors_in(result), steps, strict=True):
            value = self.emit(step.op, (self.value_of(args[0]), *step.args), step.kwargs, step.type)
            self._place(view, value, base.memory, (*base.path, step))

    def _record_view_in_place(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        variant = mutation.functional_variant(op)
        if variant is None or not is_view(variant) or any(args[0] is proxy for proxy in self._inputs):
            raise Unsupported(f"{op} changes the shape or storage of a tensor in place")
        self._record_view(variant, args, kwargs, args[0])

    def _record_write(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        named = mutation.named_arguments(op, args, kwargs)
        targets = tensors_in([named[name] for name in mutation.written_arguments(op)])
        for target in targets:
            if not isinstance(target, Proxy) or views.may_overlap(type_of(target)):
                raise Unsupported(f"{op} writes to a tensor whose elements share memory")
        if op.namespace != "aten" and _shared_with_a_target(op, args, kwargs):
            return self._record_write_to_shared(op, args, kwargs, result, targets)
        _refuse_partial_overlap(op, targets, tensors_in((args, kwargs)))
        if fill := random.as_fill(op, args, kwargs):
            values = [self._record_fill(fill, args[0], args[1:])]
        elif variant := mutation.functional_variant(op):
            outs = [argument.name for argument in op._schema.arguments if argument.is_out]
            inputs = {name: value for name, value in kwargs.items() if name not in outs}
            required = [a.name for a in variant._schema.arguments if not a.kwarg_only and not a.has_default_value()]
            args += tuple(named[name] for name in required[len(args) :])  # The variant may lack a default.
            computed = tensors_in(self.__torch_dispatch__(variant, (), args, inputs))
            converts = any(a.dtype != b.dtype for a, b in zip(computed, targets, strict=False))
            if outs and converts and torch.Tag.pointwise not in variant.tags:  # It may compute in it, or refuse it.
                raise Unsupported(f"{op} is given an out= of another dtype than its result")
            values = [self.value_of(tensor) for tensor in computed]
        else:
            everything = (*targets, *(result if isinstance(result, list | tuple) else [result]))
            node = self._record(mutation.on_copies(op), args, kwargs, type_of(everything))
            parts = self._unpack(everything, node)
            values = [value for _, value in parts[: len(targets)]]
            for tensor, value in parts[len(targets) :]:
                if not hasattr(tensor, "place"):
                    self._place(tensor, value)
        for target, value in zip(targets, values, strict=True):
            self._write(target, value)

    def _record_write_to_shared(
        self, op: OpOverload, args: Any, kwargs: Any, result: Any, targets: list[torch.Tensor]
    ) -> None:
        """Nothing is known of the order in which it reads and writes, so its operands must really share memory."""
        memories = list(dict.fromkeys(place_of(target).memory for target in targets))

        def operand(value: Any) -> Any:
            if not isinstance(value, Proxy) or (memory := place_of(value).memory) not in memories:
                return self.value_of(value)
            if value.dtype != memory.type.dtype or not memory.type.is_dense:
                raise Unsupported(f"{op} writes to memory that it is given twice, with gaps or as two dtypes")
            geometry = sizes_of(value.shape), sizes_of(value.stride()), size_of(value.storage_offset())
            return {mutation.PART_OF: memories.index(memory), "geometry": geometry}

        own = list(result) if isinstance(result, list | tuple) else [result]
        types = (*(memory.type for memory in memories), *type_of(own))
        arguments = ([memory.value for memory in memories], *map_arguments(operand, args))
        node = self.emit(mutation.on_shared_copies(op), arguments, map_arguments(operand, kwargs), types)
        parts = [self.emit(GETITEM, (node, position), {}, type_) for position, type_ in enumerate(types)]
        for memory, part in zip(memories, parts, strict=False):
            memory.value = part
            self.writes.append(memory)
        for item, part in zip(own, parts[len(memories) :], strict=True):
            for tensor, value in self._unpack(item, part):
                self._place(tensor, value)

    def _refuse_shared_elements(self, place: Place) -> None:
        """A write to one row would have to show in the others. Later calls may have other sizes, so this guards."""
        layouts = (place.memory.type, *(step.type for step in place.path if step.op is views.STRIDED))
        if any(views.may_overlap(layout, self.env.decide) for layout in layouts):
            raise Unsupported("it writes to part of a tensor whose elements share memory")

    def _write(self, target: torch.Tensor, value: Node) -> None:
        self._refuse_shared_elements(place_of(target))
        if value.type != type_of(target):
            value = self.emit(aten.copy.default, (self.value_of(target), value), {}, type_of(target))
        views.write(place_of(target), value, self.emit)
        self.writes.append(place_of(target).memory)

    def _scale_by_sizes(self, x: torch.Tensor, above: Size, below: Size) -> torch.Tensor:
        """As the backward of a variance does. A graph holds sizes, but no float that is made of them."""
        with self:
            wide = x.to(torch.promote_types(x.dtype, torch.float32))
            return (wide * self.env.wrap(above) / self.env.wrap(below)).to(x.dtype)  # type: ignore[no-any-return]

    def _batch_norm_with_update(self, op: OpOverload, args: tuple[Any, ...]) -> Any:
        results = super().dispatch(op, args, {})
        everything = (*results[:3], args[3], args[4])
        node = self._record(aten._native_batch_norm_legit_functional.default, args, {}, type_of(everything))
        parts = self._unpack(everything, node)
        for tensor, value in parts[:3]:
            self._place(tensor, value)
        for tensor, value in parts[3:]:
            self._write(tensor, value)
        if op is aten.cudnn_batch_norm.default:  # It also returns a workspace, which our backward does without.
            return (*results[:3], self.dispatch(aten.new_empty.default, (args[0], [0]), {"dtype": torch.uint8}))
        return results

    def _record_fill(self, fill: random.Fill, like: torch.Tensor, parameters: tuple[Any, ...]) -> Node:
        type_ = type_of(like)
        drawn = replace(type_, dtype=random.dtype_drawn(fill, type_.dtype, type_.device))
        value = self._record(fill, (drawn.shape, drawn.strides, drawn.dtype, drawn.device, *parameters), {}, drawn)
        return value if drawn == type_ else self.emit(aten._to_copy.default, (value,), {"dtype": type_.dtype}, type_)

    def has_written(self, tensor: torch.Tensor) -> bool:
        memory = place_of(tensor).memory
        return memory.value is not memory.source

    def hand_back(self, outputs: list[Any], unwritten: Sequence[torch.Tensor] = ()) -> None:
        """Return `outputs` with eager's strides and aliasing, and write to the inputs, but for those `unwritten`."""
        bases: dict[Memory, Node] = {}
        for tensor in tensors_in(outputs):
            memory = place_of(tensor).memory
            if memory not in bases:
                self._inherit(memory.value)
                bases[memory] = memory.source or self.emit(RESULT, (memory.value, memory.type.strides), {}, memory.type)
                bases[memory].label = memory.source.label if memory.source else "out"
        for proxy in self._inputs:
            if self.has_written(proxy) and not any(proxy is other for other in unwritten):
                memory = place_of(proxy).memory
                self._inherit(memory.value)
                # Batch norm's own writes count no version, and nor do those through `.data`.
                self.emit(WRITE_BACK, (memory.source, memory.value), {} if proxy._version else {"counted": False}, None)
        handed = {id(tensor): self._hand_back(tensor, bases) for tensor in tensors_in(outputs)}
        self.graph.outputs = [handed[id(value)] if id(value) in handed else plain(value) for value in outputs]

    def hand_back_gradient(self, gradient: torch.Tensor, type_: TensorType, label: str) -> None:
        value = self.value_of(gradient)
        self.origin, self.parents = replace(value.origin, backward=True), value.parents
        self.graph.outputs.append(self.emit(RESULT, (value, type_.strides), {}, type_))
        self.graph.outputs[-1].label = label

    def mark_crossing(self, gradient: torch.Tensor, number: int, type_: TensorType) -> Proxy:
        self._follow_autograd()
        return self._proxy_for(self.emit(CROSSING, (self.value_of(gradient), number, type_.strides), {}, type_))

    def _proxy_for(self, node: Node, memory: Memory | None = None) -> Proxy:
        shape, strides = map_arguments(self.env.wrap, (node.type.shape, node.type.strides))
        proxy = Proxy(Meta(shape, strides, node.type.dtype, node.type.device), self)
        self._place(proxy, node, memory)
        return proxy

    def _inherit(self, node: Node) -> None:
        self.origin, self.parents = node.origin, node.parents

    def _hand_back(self, tensor: torch.Tensor, bases: dict[Memory, Node]) -> Node:
        place = place_of(tensor)
        base, type_ = bases[place.memory], type_of(tensor)
        if not place.path:
            return base
        geometry = type_.shape, type_.strides, size_of(tensor.storage_offset())
        self._inherit(place.value)
        return self.emit(ALIAS, (base, *geometry, *kind_of(tensor, place.memory.type.dtype)), {}, type_)


def kind_of(view: torch.Tensor, dtype: torch.dtype) -> tuple[Any, ...]:
    """How it sees memory that holds `dtype`, as `seen_as` takes that. Nothing if it sees the numbers as they are."""
    if view.dtype != dtype and not any(a.is_complex and a.to_real() == b for a, b in permutations((view.dtype, dtype))):
        raise Unsupported("it returns, or restrides, a view of a tensor as another dtype")
    return (view.dtype, view.is_conj(), view.is_neg()) * (view.dtype != dtype or view.is_conj() or view.is_neg())


def place_of(tensor: torch.Tensor) -> Place:
    return tensor.place  # type: ignore[attr-defined, no-any-return]


def _selects_an_extreme(mask: Any) -> bool:
    """For a proxy autograd multiplies by this mask, which spreads an infinity as NaN. On the CPU eager selects."""
    node = internals.current_autograd_node()
    is_a_mask = isinstance(mask, torch.Tensor) and mask.dtype == torch.bool and mask.is_cpu
    return is_a_mask and node is not None and node.name() in _OF_A_WHOLE_TENSOR


def _is_quotient(value: Any) -> bool:
    return isinstance(value, torch.SymFloat) and isinstance(getattr(value.node, "number", None), tuple)


def _same(a: Node, b: Node) -> bool:
    """Whether they are one value, or one pointwise operation on the same values."""
    is_pointwise = isinstance(a.op, OpOverload) and torch.Tag.pointwise in a.op.tags
    return a is b or (is_pointwise and (a.op, a.args, a.kwargs) == (b.op, b.args, b.kwargs))


def _takes_numbers(op: Any) -> bool:
    """Whether a CPU tensor of no dimensions may stand among its GPU operands."""
    others = (aten.where, aten.masked_fill, aten.fill, aten.copy, aten.rsub, aten.floor_divide, aten.index_put)
    return isinstance(op, OpOverload) and (torch.Tag.pointwise in op.tags or op.overloadpacket in others)


def _split_into_steps(op: OpOverload, named: dict[str, Any], pieces: list[Proxy]) -> list[Step]:
    """The pieces of a `split` or an `unbind`, each as a view of its own."""
    dim, steps, start = named["dim"], [], 0
    for position, piece in enumerate(pieces):
        if op.overloadpacket is aten.unbind:
            steps.append(Step(aten.select.int, (dim, position), {}, type_of(piece)))
        else:
            end = start + size_of(piece.shape[dim])
            steps.append(Step(aten.slice.Tensor, (dim, start, end), {}, type_of(piece)))
            start = end  # type: ignore[assignment]
    return steps


def _overruns(step: Step, base: Place) -> bool:
    return hint(step.args[2] + step.type.reach) > hint(base.memory.type.numel)


def _shared_with_a_target(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether it writes to memory that another of its arguments is in too."""
    named = mutation.named_arguments(op, args, kwargs)
    uses = Counter(place_of(x).memory for x in tensors_in(named) if isinstance(x, Proxy))
    targets = tensors_in([named[name] for name in mutation.written_arguments(op)])
    return any(uses[place_of(x).memory] > 1 for x in targets if isinstance(x, Proxy))


def _refuse_partial_overlap(op: OpOverload, targets: list[torch.Tensor], operands: list[torch.Tensor]) -> None:
    """Eager raises for some operands that overlap their target, and reads others half overwritten."""
    for target in targets:
        for operand in (x for x in operands if isinstance(x, Proxy) and place_of(x).memory is place_of(target).memory):
            if views.overlap_in_part(*((type_of(x), size_of(x.storage_offset())) for x in (target, operand))):
                raise Unsupported(f"{op} reads memory that it also writes")
