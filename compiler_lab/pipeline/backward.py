"""What is settled between a forward's passes and those of its backward."""

from __future__ import annotations

from dataclasses import replace

from compiler_lab.autograd.partition import Partition
from compiler_lab.autograd.pieces import Piece
from compiler_lab.ir.graph import TensorType
from compiler_lab.plan.instructions import Plan


def take_saved_layouts(parts: Partition, forward: Plan) -> None:
    """The forward has chosen the layouts of what it saves."""
    passed = forward.fused.outputs[parts.joint.outputs :]
    for node, value in zip(parts.backward.inputs, passed, strict=False):
        if isinstance(node.type, TensorType):
            node.type = replace(node.type, strides=value.strides)


def likeliest_piece(parts: Partition) -> Piece | None:
    """The backward to compile ahead of time. Where there is a loss, the other outputs are only looked at."""
    is_loss = tuple(parts.forward.outputs[position].type.numel == 1 for position in parts.joint.tracked)
    return Piece.whole(parts.joint, is_loss if any(is_loss) else (True,) * len(is_loss)) if is_loss else None
