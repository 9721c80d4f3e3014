"""The pass from functional ATen to prims.

    softmax = aten._softmax(x, 1)   ->   reduce(x, 'max', (1,)), sub, exp, reduce(exp, 'sum', (1,)), div

An operator takes the first road that is open to it: a decomposition that the user has registered, a library
call, a lowering of our own, PyTorch's decomposition, or a fallback that runs it eagerly inside the graph.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from compiler_lab.aten.libraries import library_of
from compiler_lab.internals import OpOverload
from compiler_lab.ir import boundary
from compiler_lab.ir.data_dependent import FINDS
from compiler_lab.ir.graph import Graph, Node, TensorType, map_arguments
from compiler_lab.ir.printer import op_name
from compiler_lab.ir.sizes import Size, hint
from compiler_lab.ir.symbolic import Condition
from compiler_lab.prims import calls, decompose, lowerings, pairs
from compiler_lab.prims.builder import Builder, Value
from compiler_lab.prims.lowerings import complex_numbers
from compiler_lab.prims.lowerings.helpers import NoLowering, settle
from compiler_lab.prims.lowerings.products import is_outer_product
from compiler_lab.prims.pairs import Pair
from compiler_lab.prims.spelling import DTYPES
from compiler_lab.prims.structure import full

_KEPT = (boundary.INPUT, boundary.CONSTANT, boundary.RESULT, boundary.ALIAS, boundary.WRITE_BACK, boundary.CROSSING)
_MOST_NESTED_DECOMPOSITIONS = 6

Values = dict[Node, Any]  # What each node of an ATen graph has become.
Announce = Callable[[Node, str], object]  # Told of each node that a user's decomposition rewrites, and why.


def lower(aten: Graph, announce: Announce = lambda node, reason: None) -> Graph:
    values: Values = {}
    picked: dict[Node, set[int]] = {}
    for node in aten.nodes:
        if node.op is boundary.GETITEM:
            picked.setdefault(node.args[0], set()).add(node.args[1])
    with Builder("prims", aten.env) as builder:
        is_complex = any(x.dtype in pairs.DTYPES for node in aten.nodes for x in _tensor_types(node.type))
        lowerer = (_PairLowerer if is_complex else _Lowerer)(builder, announce)
        writes = [node for node in aten.nodes if node.op is boundary.WRITE_BACK]
        for node in aten.nodes:
            lowerer.parent, builder.results_used = node, picked.get(node)
            builder.at(node)
            if node in writes[:1]:  # Nothing is computed after a write, so all the pairs are joined before the first.
                lowerer.whole([write.args for write in writes], values)
            if node.op in _KEPT:
                value = builder.emit(
                    node.op, lowerer.whole(node.args, values), node.kwargs, lowerer.type_of(node), share=False
                )
                builder.adopt(value, node.label)
            else:
                value = lowerer.lower_or_fall_back(node, values)
                for part in (value.real, value.imag) if type(value) is Pair else [value]:
                    builder.adopt(part, node.label if node.label == node.origin.variable else None)
            values[node] = value
    builder.graph.inputs = [values[node] for node in aten.inputs]
    builder.graph.outputs = _operands(aten.outputs, values)
    return builder.finish()


class _Lowerer:
    parent: Node  # The node of the ATen graph that is being lowered.
    settled = staticmethod(settle)

    def __init__(self, builder: Builder, announce: Announce) -> None:
        self.builder, self.env, self.announce = builder, builder.graph.env, announce
        self._settled: dict[Size, Size] = {}

    def lower_or_fall_back(self, node: Node, values: Values) -> Any:
        if node.op is boundary.CALL:  # Each node of its body may fall back alone.
            body, inner = _entered(node.args[0], node, values)
            for step in body:
                self.builder.at(node)
                inner[step] = self._kept(step, inner) if step.op in _KEPT else self.lower_or_fall_back(step, inner)
            return inner[node.args[0].outputs[0]]
        try:
            return self._lower(node, values, within=())
        except NoLowering:
            self.builder.undo()
            return self._call(node, values)

    def _lower(self, node: Node, values: Values, within: tuple[Any, ...]) -> Any:
        """`within` holds the operators whose decompositions have led here."""
        args, kwargs, type_ = _operands(node.args, values), _operands(node.kwargs, values), self.type_of(node)
        if node.op is boundary.GETITEM:
            return self.builder.emit(node.op, args, {}, type_) if isinstance(args[0], Value) else args[0][args[1]]
        if FINDS in node.kwargs:
            return self._call(node, values)
        if node.op not in within and (graph := decompose.by_user(node, self.env)):
            self.announce(self.parent, f"{op_name(node.op)} is replaced by the decomposition registered for it.")
            return self._inline(graph, node, values, within)
        if isinstance(node.op, OpOverload) and library_of(node.op) and not is_outer_product(node):
            return self._call(node, values)
        _require_plain(_tensor_types(type_) + [operand.type for operand in node.inputs])
        if isinstance(type_, TensorType) and type_.numel == 0 and _is_aten(node.op) and not _may_refuse(node):
            return full(0, type_.shape, type_.dtype, type_.device)
        if lowering := lowerings.find(node.op):
            return settle(lowering(type_, *args, **kwargs), type_)
        return self._decompose(node, values, within)

    def _decompose(self, node: Node, values: Values, within: tuple[Any, ...]) -> Any:
        if len(within) >= _MOST_NESTED_DECOMPOSITIONS or (graph := decompose.by_pytorch(node, self.env)) is None:
            raise NoLowering
        return self._inline(graph, node, values, within)

    def _inline(self, graph: Graph, node: Node, values: Values, within: tuple[Any, ...]) -> Any:
        self.builder.results_used = None
        body, inner = _entered(graph, node, values)
        for step in body:
            inner[step] = self._kept(step, inner) if step.op in _KEPT else self._lower(step, inner, (*within, node.op))
        return self.settled(_operands(graph.outputs[0], inner), self.type_of(node))

    def _kept(self, constant: Node, values: Values) -> Value:
        return self.builder.emit(constant.op, _operands(constant.args, values), {}, constant.type, share=False)

    def _call(self, node: Node, values: Values) -> Value:
        op = calls.extern(node.op, tuple(operand.type.strides for operand in node.inputs))
        return self.builder.emit(op, self.whole(node.args, values), self.whole(node.kwargs, values), self.type_of(node))

    def whole(self, arguments: Any, values: Values) -> Any:
        """As a call or the caller needs them."""
        return _operands(arguments, values)

    def type_of(self, node: Node) -> Any:
        """Its type, in which a size that is 0 or 1 is a constant, and no other can become 0. Lowerings rely on that."""

        def settled(type_: Any) -> Any:
            if not isinstance(type_, TensorType) or all(isinstance(size, int) for size in type_.shape):
                return type_
            return replace(type_, shape=tuple(map(self._settle, type_.shape)))

        return map_arguments(settled, node.type)

    def _settle(self, size: Size) -> Size:
        if size not in self._settled:
            self.env.decide(Condition(size - 1, ">="))
            self._settled[size] = size if hint(size) > 1 else self.env.specialise(size)
        return self._settled[size]


class _PairLowerer(_Lowerer):
    """For a graph that has complex numbers."""

    settled = staticmethod(complex_numbers.settled)

    def _lower(self, node: Node, values: Values, within: tuple[Any, ...]) -> Any:
        type_ = self.type_of(node)
        types = _tensor_types(type_) + [x for operand in node.inputs for x in _tensor_types(operand.type)]
        is_whole = node.op is boundary.GETITEM or FINDS in node.kwargs or node.op in decompose.REGISTERED
        if is_whole or library_of(node.op) or not any(x.dtype in pairs.DTYPES for x in types):
            return super()._lower(node, values, within)
        _require_plain([pairs.real_type(x) if x.dtype in pairs.DTYPES else x for x in types])
        if isinstance(type_, TensorType) and type_.numel == 0 and _is_aten(node.op) and not _may_refuse(node):
            return self.settled(None, type_)
        if any(x.numel == 0 for x in types):
            raise NoLowering
        if (lowering := complex_numbers.find(node.op)) is None:
            return self._decompose(node, values, within)
        args, kwargs = map_arguments(pairs.split, _operands((node.args, node.kwargs), values))
        return self.settled(lowering(type_, *args, **kwargs), type_)

    def whole(self, arguments: Any, values: Values) -> Any:
        def joined(item: Any) -> Any:
            value = values[item] if isinstance(item, Node) else item
            return pairs.joined(value, item.type.strides) if type(value) is Pair else value

        return map_arguments(joined, arguments)


def _entered(graph: Graph, node: Node, values: Values) -> tuple[list[Node], Values]:
    """The steps of a graph that stands for `node`, and what its inputs have become."""
    inner: Values = dict(zip(graph.inputs, (values[operand] for operand in node.inputs), strict=True))
    return [step for step in graph.nodes if step not in inner], inner


def _operands(arguments: Any, values: Values) -> Any:
    return map_arguments(lambda item: values[item] if isinstance(item, Node) else item, arguments)


def _tensor_types(type_: Any) -> list[TensorType]:
    if isinstance(type_, tuple):
        return [found for part in type_ for found in _tensor_types(part)]
    return [type_] if isinstance(type_, TensorType) else []


def _require_plain(types: list[TensorType]) -> None:
    """Kernels take real numbers on one device."""
    devices = {type_.device for type_ in types}
    if len(devices) > 1 or any(device.type not in ("cpu", "cuda") for device in devices):
        raise NoLowering
    if any(type_.dtype not in DTYPES for type_ in types):
        raise NoLowering


def _is_aten(op: Any) -> bool:
    return isinstance(op, OpOverload) and op.namespace == "aten"


def _may_refuse(node: Node) -> bool:
    """Whether it may have something to check even though its result is empty."""
    operands = [operand.type for operand in node.inputs if hint(operand.type.numel) != 0]
    draws = torch.Tag.nondeterministic_seeded in node.op.tags
    return any(draws or operand.dtype == torch.int64 for operand in operands)
