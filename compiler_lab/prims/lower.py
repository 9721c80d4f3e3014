"""The pass from functional ATen to prims.

    softmax = aten._softmax(x, 1)   ->   reduce(x, 'max', (1,)), sub, exp, reduce(exp, 'sum', (1,)), div

An operator takes the first road that is open to it: a library call, a lowering of our own, PyTorch's
decomposition into operators that have one, or a fallback that runs it eagerly inside the graph.
"""

from __future__ import annotations

from typing import Any

import torch
from torch._ops import OpOverload

from compiler_lab.ir import boundary
from compiler_lab.ir.graph import Graph, Node, TensorType, map_arguments
from compiler_lab.prims import calls, lowerings
from compiler_lab.prims.builder import Builder, Value
from compiler_lab.prims.decompose import decompose
from compiler_lab.prims.lowerings.helpers import NoLowering, settle
from compiler_lab.prims.structure import full

DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
)
_KEPT = (boundary.INPUT, boundary.CONSTANT, boundary.RESULT, boundary.ALIAS, boundary.WRITE_BACK)
_MOST_NESTED_DECOMPOSITIONS = 6


def lower(aten: Graph) -> Graph:
    values: dict[Node, Any] = {}
    with Builder("prims", aten.env) as builder:
        for node in aten.nodes:
            builder.at(node)
            if node.op in _KEPT:
                value = builder.emit(node.op, _operands(node.args, values), {}, node.type, share=False)
                builder.adopt(value, node.label)
            else:
                value = _lower_or_fall_back(builder, node, values)
                builder.adopt(value, node.label if node.label == node.origin.variable else None)
            values[node] = value
    builder.graph.inputs = [values[node] for node in aten.inputs]
    builder.graph.outputs = _operands(aten.outputs, values)
    return builder.finish()


def _operands(arguments: Any, values: dict[Node, Any]) -> Any:
    return map_arguments(lambda item: values[item] if isinstance(item, Node) else item, arguments)


def _lower_or_fall_back(builder: Builder, node: Node, values: dict[Node, Any]) -> Any:
    try:
        return _lower(builder, node, values, depth=0)
    except NoLowering:
        builder.undo()
        return _call(builder, node, values)


def _call(builder: Builder, node: Node, values: dict[Node, Any]) -> Value:
    op = calls.extern(node.op, tuple(operand.type.strides for operand in node.inputs))
    return builder.emit(op, _operands(node.args, values), _operands(node.kwargs, values), node.type)


def _lower(builder: Builder, node: Node, values: dict[Node, Any], depth: int) -> Any:
    args, kwargs = _operands(node.args, values), _operands(node.kwargs, values)
    if node.op is boundary.GETITEM:
        return builder.emit(node.op, args, {}, node.type) if isinstance(args[0], Value) else args[0][args[1]]
    if isinstance(node.op, OpOverload) and node.op._schema.name in calls.LIBRARY:
        return _call(builder, node, values)
    results = _tensor_types(node.type)
    _require_plain(results + [operand.type for operand in node.inputs])
    if isinstance(node.type, TensorType) and node.type.numel == 0 and _is_aten(node.op) and not _has_indices(node):
        return full(0, node.type.shape, node.type.dtype, node.type.device)
    if lowering := lowerings.find(node.op):
        return settle(lowering(node.type, *args, **kwargs), node.type)
    if depth == _MOST_NESTED_DECOMPOSITIONS or (graph := decompose(node, builder.graph.env)) is None:
        raise NoLowering
    inner: dict[Node, Any] = dict(zip(graph.inputs, (values[operand] for operand in node.inputs), strict=True))
    for step in graph.nodes:
        if step.op is boundary.CONSTANT:
            inner[step] = builder.emit(step.op, step.args, {}, step.type, share=False)
        elif step.op is not boundary.INPUT:
            inner[step] = _lower(builder, step, inner, depth + 1)
    return settle(_operands(graph.outputs[0], inner), node.type)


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


def _has_indices(node: Node) -> bool:
    """Whether it may have something to check even though its result is empty."""
    return any(operand.type.dtype == torch.int64 and operand.type.numel != 0 for operand in node.inputs)
