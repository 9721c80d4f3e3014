"""Capturing launches into a CUDA graph, on a stream of our own.

cuBLAS has a workspace for each stream and thread, and a recording holds its address. PyTorch frees workspaces whenever
`torch.compile` records a graph, and whenever a graph of the same stream is destroyed. So ours come from a pool that is
never released and serves nothing else: once freed, the memory is still there, and is still only a workspace.
"""

from __future__ import annotations

import ctypes
import threading
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch

from compiler_lab import internals
from compiler_lab.runtime.cuda import bind_context, check, driver
from compiler_lab.runtime.garbage import without_collections

Result = TypeVar("Result")

_NON_BLOCKING, _THREAD_LOCAL, _ACTIVE = 1, 1, 1  # A kind of stream, a mode of capture and its status, to the driver.


def capture(run: Callable[[], Result], pool: Any) -> tuple[torch.cuda.CUDAGraph, Result]:
    """What `run` allocates comes from `pool`, or if that is None from a new one. A failure leaves no trace."""
    graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    side, workspaces = _side_stream(current.device_index, threading.get_ident(), current.cuda_stream)
    side.wait_stream(current)
    with torch.cuda.stream(side), without_collections():  # A collection might destroy another graph meanwhile.
        _make_workspaces(current.device_index, workspaces)
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            result = run()
            if not _is_capturing(side):
                raise RuntimeError("the driver gave up the capture")
        except BaseException:
            _abandon(graph, side)
            raise
        graph.capture_end()
    current.wait_stream(side)
    return graph, result


def _is_capturing(stream: torch.cuda.Stream) -> bool:
    status = ctypes.c_int()
    check(driver().cuStreamIsCapturing(ctypes.c_void_p(stream.cuda_stream), ctypes.byref(status)))
    return status.value == _ACTIVE


def _abandon(graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream) -> None:
    """PyTorch tidies up only after a capture that ends well. Otherwise its generator stays in capture, so that every
    later draw fails, and its pool is never freed. So it is given a new and empty capture to end.
    """
    if not _is_capturing(stream):
        handle = ctypes.c_void_p(stream.cuda_stream)
        driver().cuStreamEndCapture(handle, ctypes.byref(ctypes.c_void_p()))  # It reports the failure again.
        check(driver().cuStreamBeginCapture_v2(handle, _THREAD_LOCAL))
    with warnings.catch_warnings(action="ignore"):  # That the graph is empty.
        graph.capture_end()
    graph.reset()


@cache
def _side_stream(device: int, thread: int, replayed_on: int) -> tuple[torch.cuda.Stream, Any]:
    """With its pool of workspaces. Replays on two streams may overlap, so they must not share one.

    It is not one of the 32 that `torch.cuda.Stream` hands round, since those may have an ordinary workspace already.
    """
    bind_context(device)
    handle = ctypes.c_void_p()
    check(driver().cuStreamCreate(ctypes.byref(handle), _NON_BLOCKING))
    return torch.cuda.ExternalStream(handle.value, device), torch.cuda.graph_pool_handle()


def _make_workspaces(device: int, pool: Any) -> None:
    """A product with a bias and one without use different libraries."""
    sample, product = torch.zeros(2, 8, 8, dtype=torch.float32, device=torch.device("cuda", device))
    internals.cuda_beginAllocateCurrentThreadToPool(device, pool)
    try:
        torch.addmm(sample[0], sample, sample, out=product)
        torch.mm(sample, sample, out=product)
    finally:
        internals.cuda_endAllocateToPool(device, pool)
