"""Whether a graph can be recorded as a CUDA graph, and whether that pays. `recorder` does the recording."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from compiler_lab import internals
from compiler_lab.aten.libraries import CONVOLUTION, PRODUCT, Library, library_of
from compiler_lab.fuse.steps import Call, FusedGraph
from compiler_lab.fuse.work import flops, traffic
from compiler_lab.ir.data_dependent import FINDS
from compiler_lab.ir.decisions import Decision
from compiler_lab.ir.graph import Graph, TensorType
from compiler_lab.ir.printer import bytes_text
from compiler_lab.ir.target import Target
from compiler_lab.options import Options
from compiler_lab.plan.batches import FEWEST
from compiler_lab.plan.instructions import Batch
from compiler_lab.prims.calls import Extern

RULE = "cuda-graphs"

_EFFICIENT_ATTENTION = internals.aten._scaled_dot_product_efficient_attention.default
_FEW_CALLS = 1 / 5  # Of a graph's steps.
_MOST_OF_MEMORY = 1 / 8  # The share of the card that the recordings of one graph may hold.
_TO_CALL_A_LIBRARY, _TO_LAUNCH_A_KERNEL, _SHORTEST_KERNEL = 40.0, 15.0, 2.0  # Microseconds.
_OF_BANDWIDTH, _OF_PRODUCT_RATE = 0.585, 0.5  # The shares of a card's rates that a model's kernels reach on average.
_SETTINGS: dict[Library, tuple[Callable[[], Any], ...]] = {
    PRODUCT: (
        partial(internals.get_fp32_precision_getter, "cuda", "matmul"),
        internals.get_cublas_allow_fp16_accumulation,
        internals.get_cublas_allow_fp16_reduced_precision_reduction,
        internals.get_cublas_allow_bf16_reduced_precision_reduction,
        internals.get_blas_preferred_backend,
    ),
}
_SETTINGS[CONVOLUTION] = (
    partial(internals.get_fp32_precision_getter, "cuda", "conv"),
    internals.get_cudnn_enabled,
    internals.get_cudnn_deterministic,
    internals.get_cudnn_benchmark,
    *_SETTINGS[PRODUCT],  # Without cuDNN, it is one.
)


def is_allowed(options: Options) -> bool:
    return RULE not in options.off and options.mode != "max-autotune-no-cudagraphs"


def is_left_to_batches(fused: FusedGraph, is_asked: bool) -> bool:
    """A recording is good for one set of sizes, and copies what goes in and out. Only library calls need one."""
    calls = sum(isinstance(step, Call) for step in fused.steps)
    types = [node.type for node in fused.graph.inputs]
    if any(not isinstance(x, TensorType) or not isinstance(x.numel, int) for x in types):
        return len(fused.steps) >= FEWEST and calls <= _FEW_CALLS * len(fused.steps)
    return len(fused.steps) >= FEWEST and not calls and not is_asked


def batched(batches: list[Batch]) -> Decision:
    graphs = "one CUDA graph, which is" if len(batches) == 1 else f"{len(batches)} CUDA graphs, which are"
    kernels = sum(len(x.launches) for x in batches)
    return Decision("rewritten", RULE, (), f"{kernels} kernels are launched as {graphs} patched for each call.")


def obstacle(graph: Graph) -> str | None:
    """Why `graph` cannot be recorded."""
    if torch.cuda.get_allocator_backend() != "native" or os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") == "1":
        return "a recording needs PyTorch's own caching allocator"
    device = device_of(graph)
    for node in graph.nodes:
        if isinstance(node.type, TensorType) and node.type.device.type != "cuda":
            return f"{node.name} is not on the GPU"
        if isinstance(node.type, TensorType) and node.type.device != device:
            return f"{node.name} is on a second GPU"
        if FINDS in node.kwargs:
            return f"the size of {node.name} is read from the GPU"
        if isinstance(node.op, Extern) and node.op.effects.waits:
            return f"{node.op.name} may wait for the GPU"
        if getattr(node.op, "target", node.op) is _EFFICIENT_ATTENTION and any(node.args[5:6]):
            return "this attention kernel keeps its dropout's seed on the host"
    return None


def settings_of(graph: Graph) -> list[Callable[[], Any]]:
    """What its library calls ask of PyTorch each time they run. A recording holds the answers of one time."""
    libraries = {library_of(node.op) for node in graph.nodes}
    return list(dict.fromkeys(ask for library, asks in _SETTINGS.items() if library in libraries for ask in asks))


def weigh(fused: FusedGraph) -> tuple[bool, str]:
    """Whether recording pays, and the figures."""
    target = Target.of(device_of(fused.graph))
    moving, multiplying = _OF_BANDWIDTH * target.bytes_rate, _OF_PRODUCT_RATE * target.product_rate
    host = sum(_TO_CALL_A_LIBRARY if isinstance(step, Call) else _TO_LAUNCH_A_KERNEL for step in fused.steps)
    device = sum(max(traffic(step) / moving, flops(step) / multiplying, _SHORTEST_KERNEL) for step in fused.steps)
    kept = fused.kept_to_the_end()
    copying = 30 + sum(8 + 2 * buffer.type.bytes / moving for buffer in kept if buffer.role == "escaping")
    held = sum(buffer.type.bytes for buffer in kept if buffer.role != "input")
    if held > room_on(device_of(fused.graph)):
        return False, f"its recording would hold {bytes_text(held)} for good"
    figures = f"launching it takes about {host:.0f} µs, and the GPU is busy for about {device:.0f} µs"
    return host > 0.5 * device + copying, figures


def device_of(graph: Graph) -> torch.device:
    devices = (node.type.device for node in graph.nodes if isinstance(node.type, TensorType))
    return next((device for device in devices if device.type == "cuda"), torch.device("cuda"))


def room_on(device: torch.device) -> float:
    return torch.cuda.get_device_properties(device).total_memory * _MOST_OF_MEMORY  # type: ignore[no-any-return]
