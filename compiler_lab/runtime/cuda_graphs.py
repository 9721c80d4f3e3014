"""Whether a graph can be recorded as a CUDA graph, and whether that pays. `recorder` does the recording."""

from __future__ import annotations

import torch

from compiler_lab.fuse.steps import Call, Schedule
from compiler_lab.fuse.work import flops, traffic
from compiler_lab.ir.graph import Graph, TensorType
from compiler_lab.ir.printer import bytes_text
from compiler_lab.prims.calls import Extern

RULE = "cuda-graphs"

_EFFICIENT_ATTENTION = torch.ops.aten._scaled_dot_product_efficient_attention.default
_MOST_OF_MEMORY = 1 / 8  # The share of the card that the recordings of one graph may hold.
# Rough figures for a current data-centre card, in microseconds. They decide only whether to record.
_TO_CALL_A_LIBRARY, _TO_LAUNCH_A_KERNEL = 40.0, 15.0
_BYTES, _FLOPS, _SHORTEST = 2.5e6, 5e8, 2.0  # What the GPU does in one, and its shortest kernel.


def obstacle(graph: Graph) -> str | None:
    """Why `graph` cannot be recorded."""
    for node in graph.nodes:
        if isinstance(node.type, TensorType) and node.type.device.type != "cuda":
            return f"{node.name} is not on the GPU"
        if isinstance(node.op, Extern) and node.op.family not in ("product", "convolution", "attention", "random"):
            return f"{node.op.name} may wait for the GPU"
        if isinstance(node.op, Extern) and node.op.target is _EFFICIENT_ATTENTION and any(node.args[5:6]):
            return "this attention kernel keeps its dropout's seed on the host"
    return None


def weigh(schedule: Schedule) -> tuple[bool, str]:
    """Whether recording pays, and the figures."""
    host = sum(_TO_CALL_A_LIBRARY if isinstance(step, Call) else _TO_LAUNCH_A_KERNEL for step in schedule.steps)
    device = sum(max(traffic(step) / _BYTES, flops(step) / _FLOPS, _SHORTEST) for step in schedule.steps)
    kept = schedule.kept_to_the_end()
    copying = 30 + sum(8 + 2 * buffer.type.bytes / _BYTES for buffer in kept if buffer.role == "escaping")
    held = sum(buffer.type.bytes for buffer in kept if buffer.role != "input")
    if held > room_on(device_of(schedule.graph)):
        return False, f"its recording would hold {bytes_text(held)} for good"
    figures = f"launching it takes about {host:.0f} µs, and the GPU is busy for about {device:.0f} µs"
    return host > 0.5 * device + copying, figures


def device_of(graph: Graph) -> torch.device:
    return next(node.type.device for node in graph.nodes if isinstance(node.type, TensorType))


def room_on(device: torch.device) -> float:
    return torch.cuda.get_device_properties(device).total_memory * _MOST_OF_MEMORY  # type: ignore[no-any-return]
