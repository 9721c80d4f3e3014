"""How much each step of a fused graph has to do: at the sizes that were compiled, or at those of a later call."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import TypeAlias

import torch

from compiler_lab.fuse.steps import Call, Step
from compiler_lab.ir.graph import Node
from compiler_lab.ir.loops import Buffer, volume
from compiler_lab.ir.sizes import Atom, Size, hint, product, substitute
from compiler_lab.prims.calls import MATRIX_PRODUCTS
from compiler_lab.prims.elementwise import Elementwise

Symbols: TypeAlias = Mapping[Atom, int]  # The values of symbolic sizes in one call.

AS_COMPILED: Symbols = MappingProxyType({})


def value_of(size: Size, symbols: Symbols) -> int:
    return hint(substitute(size, symbols))


def bytes_of(buffer: Buffer, symbols: Symbols) -> int:
    return value_of(buffer.type.numel, symbols) * buffer.type.dtype.itemsize


def traffic(step: Step, symbols: Symbols = AS_COMPILED) -> int:
    """The fewest bytes that a step can move."""
    if isinstance(step, Call):
        return sum(bytes_of(buffer, symbols) for buffer in (*step.reads, *step.writes))
    points = value_of(volume((*step.outer, *step.reduced)), symbols)
    points *= max((value_of(node.args[-1].shape[-2], symbols) for node in step.products), default=1)
    visits = [(buffer, len(step.elements.get(buffer, [0]))) for buffer in (*step.reads, *step.stored)]
    return sum(min(bytes_of(buffer, symbols), points * times * buffer.type.dtype.itemsize) for buffer, times in visits)


def flops(step: Step, symbols: Symbols = AS_COMPILED) -> int:
    """Zero where we do not know."""
    return value_of(_operations(step), symbols)


def _operations(step: Step) -> Size:
    if not isinstance(step, Call):
        plain = volume((*step.outer, *step.reduced)) * sum(isinstance(node.op, Elementwise) for node in step.nodes)
        return plain + 2 * sum(map(multiplications, step.products))
    node = step.node
    if node.op.target is torch.ops.aten.convolution.default and not node.args[6]:
        return 2 * node.type.numel * product(node.args[1].shape[1:])  # type: ignore[no-any-return]
    if node.op.name == "mkldnn._linear_pointwise":
        return 2 * node.type.numel * node.args[0].shape[1]  # type: ignore[no-any-return]
    return 2 * multiplications(node) if node.op.target in MATRIX_PRODUCTS else 0


def multiplications(matrix_product: Node) -> Size:
    return matrix_product.type.numel * matrix_product.inputs[-1].type.shape[-2]  # type: ignore[no-any-return]
