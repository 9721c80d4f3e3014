"""Capturing launches into a CUDA graph, on a stream of our own.

cuBLAS has a workspace for each stream and thread, and a recording holds its address. PyTorch frees workspaces whenever
`torch.compile` records a graph, and whenever a graph of the same stream is destroyed. So ours come from a pool that is
never released and serves nothing else: once freed, the memory is still there, and is still only a workspace.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch

from compiler_lab.garbage import without_collections

Result = TypeVar("Result")


def capture(run: Callable[[], Result], pool: Any) -> tuple[torch.cuda.CUDAGraph, Result]:
    """What `run` allocates comes from `pool`, or if that is None from a new one."""
    graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    side, workspaces = _side_stream(current.device_index, threading.get_ident(), current.cuda_stream)
    side.wait_stream(current)
    with torch.cuda.stream(side), without_collections():  # A collection might destroy another graph meanwhile.
        _make_workspaces(current.device_index, workspaces)
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            result = run()
        finally:
            graph.capture_end()
    current.wait_stream(side)
    return graph, result


@cache
def _side_stream(device: int, thread: int, replayed_on: int) -> tuple[torch.cuda.Stream, Any]:
    """With its pool of workspaces. Replays on two streams may overlap, so they must not share one."""
    return torch.cuda.Stream(device), torch.cuda.graph_pool_handle()


def _make_workspaces(device: int, pool: Any) -> None:
    """A product with a bias and one without use different libraries."""
    sample, product = torch.zeros(2, 8, 8, dtype=torch.float32, device=torch.device("cuda", device))
    torch._C._cuda_beginAllocateCurrentThreadToPool(device, pool)
    try:
        torch.addmm(sample[0], sample, sample, out=product)
        torch.mm(sample, sample, out=product)
    finally:
        torch._C._cuda_endAllocateToPool(device, pool)
