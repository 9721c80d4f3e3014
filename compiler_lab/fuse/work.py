"""How much each step of a schedule has to do, at the sizes that were compiled."""

from __future__ import annotations

import torch

from compiler_lab.fuse.steps import Call, Step
from compiler_lab.ir.loops import volume
from compiler_lab.ir.sizes import hint, product
from compiler_lab.prims.elementwise import Elementwise


def traffic(step: Step) -> int:
    """The fewest bytes that a step can move."""
    if isinstance(step, Call):
        return sum(buffer.type.bytes for buffer in (*step.reads, *step.writes))
    points = hint(volume((*step.outer, *step.reduced)))
    visits = [(buffer, len(step.elements.get(buffer, [0]))) for buffer in (*step.reads, *step.stored)]
    return sum(min(buffer.type.bytes, points * times * buffer.type.dtype.itemsize) for buffer, times in visits)


def flops(step: Step) -> int:
    """Zero where we do not know."""
    if not isinstance(step, Call):
        return hint(volume((*step.outer, *step.reduced))) * sum(isinstance(node.op, Elementwise) for node in step.nodes)
    node = step.node
    if node.op.target is torch.ops.aten.convolution.default and not node.args[6]:
        return 2 * hint(node.type.numel * product(node.args[1].shape[1:]))
    if node.op.name == "mkldnn._linear_pointwise":
        return 2 * hint(node.type.numel * node.args[0].shape[1])
    if node.op.name in ("aten.mm", "aten.addmm", "aten.bmm", "aten.baddbmm"):
        return 2 * hint(node.type.numel * node.inputs[-1].type.shape[-2])
    return 0
