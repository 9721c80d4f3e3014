"""A batch of launches as a CUDA graph that is built node by node, and patched for each call.

Nothing is captured, so other threads do not matter. It owns no memory: each call brings its own tensors and sizes, and
only the nodes whose arguments have changed are told. That takes a tenth of the time of launching them.
"""

from __future__ import annotations

import ctypes
import struct
import threading
import weakref
from array import array
from collections.abc import Callable, Mapping
from itertools import pairwise
from operator import itemgetter
from typing import Any

from compiler_lab import internals
from compiler_lab.ir.target import Target
from compiler_lab.plan.instructions import Batch
from compiler_lab.runtime import addresses, cuda
from compiler_lab.runtime.cuda import check, driver

_PATCHING = ("cuGraphExecKernelNodeSetParams", "cuGraphLaunch", "cuStreamIsCapturing")
_NONE, _ONE = ctypes.c_size_t(0), ctypes.c_size_t(1)
_OVERLAPPING = bytes([1, 0, 1, 0, 0, 0, 0, 0])  # An edge's data: the next kernel starts once this one says that it may.


class _Node(ctypes.Structure):
    """The driver's CUDA_KERNEL_NODE_PARAMS, and then what `launcher.c` needs."""

    _fields_ = (
        ("function", ctypes.c_void_p),
        *((name, ctypes.c_uint * 3) for name in ("grid", "block")),
        ("shared_bytes", ctypes.c_uint),
        *((name, ctypes.c_void_p) for name in ("parameters", "extra", "handle")),
        *((name, ctypes.c_int64) for name in ("pointers", "arguments")),
    )


class KernelGraph:
    """`launchers` has each kernel's by its name. The explorer may put another there at any time."""

    def __init__(self, batch: Batch, launchers: Mapping[str, Any]) -> None:
        self.batch, self.launchers, self.replays = batch, launchers, 0
        self.device = batch.launches[0].group.device.index
        # An argument is one of a call's addresses or sizes, or else zero, plus a constant.
        slots = {x: n for n, x in enumerate((*batch.buffers, "scratch", *batch.sizes, "zero"))}

        def source(x: Any) -> tuple[int, int]:
            if x in batch.offsets:
                return slots["scratch"], batch.offsets[x]
            return (slots["zero"], x) if isinstance(x, int) else (slots[x], 0)

        self.sources = [[*map(source, (*x.buffers, *x.numbers))] for x in batch.launches]
        self._positions = list(range(len(batch.buffers) + 1))
        self._current = itemgetter(*{x.kernel.name for x in batch.launches})
        self._seen: Any = None
        self._replay: Callable[..., bool] | None = None
        self._is_due, self._lock = False, threading.Lock()
        addresses.expect(len(self._positions))

    def __call__(self, tensors: tuple[Any, ...], *sizes: int) -> None:
        given = addresses.of(tensors, self._positions) + array("q", (*sizes, 0)).tobytes()
        if self._lock.acquire(blocking=False):
            try:
                if (current := self._current(self.launchers)) != self._seen:
                    self._seen, self._replay, self._is_due = current, None, True
                elif self._is_due:  # Building it pays only if it is called more than once.
                    self._is_due = False
                    self._replay = self._build()
                if self._replay and self._replay(given, internals.cuda_getCurrentRawStream(self.device)):
                    self.replays += 1
                    return
            finally:
                self._lock.release()
        numbers = array("q", given)
        for launch, sources in zip(self.batch.launches, self.sources, strict=True):
            self.launchers[launch.kernel.name](*[numbers[slot] + constant for slot, constant in sources])

    def _build(self) -> Callable[..., bool] | None:
        facts = [cuda.facts_of(self.launchers[x.kernel.name]) for x in self.batch.launches]
        if not all(facts):
            return None
        cuda.bind_context(self.device)
        graph, runnable, nodes = ctypes.c_void_p(), ctypes.c_void_p(), (_Node * len(facts))()
        check(driver().cuGraphCreate(ctypes.byref(graph), 0))
        weakref.finalize(nodes, _destroy, graph, runnable).atexit = False
        values = (ctypes.c_int64 * sum(x.parameters for x in filter(None, facts)))()
        pointers = (ctypes.c_void_p * len(values))(*(ctypes.addressof(values) + 8 * n for n in range(len(values))))
        first = ctypes.addressof(pointers)
        for node, kernel, sources in zip(nodes, filter(None, facts), self.sources, strict=True):
            node.function, node.grid, node.block = kernel.function, (1, 1, 1), (kernel.threads, 1, 1)
            node.shared_bytes, node.pointers, node.arguments = kernel.shared_bytes, kernel.pointers, len(sources) - 1
            node.parameters, first, handle = first, first + 8 * kernel.parameters, ctypes.c_void_p()
            check(driver().cuGraphAddKernelNode(ctypes.byref(handle), graph, None, _NONE, ctypes.byref(node)))
            node.handle = handle
        self._link(graph, nodes)
        check(driver().cuGraphInstantiateWithFlags(ctypes.byref(runnable), graph, _NONE))
        entries = [ctypes.cast(getattr(driver(), name), ctypes.c_void_p).value for name in _PATCHING]
        header = struct.pack("6Q", *entries, runnable.value, ctypes.addressof(nodes), len(nodes))
        table = array("q", (n for sources in self.sources for pair in sources for n in pair)).tobytes()
        replay, kept = cuda.start_loading()().replay, (nodes, values, pointers)
        return lambda given, stream, kept=kept: replay(header, table, given, stream)

    def _link(self, graph: ctypes.c_void_p, nodes: Any) -> None:
        """From sm_90 on each kernel waits for the one before by itself, and so can be started ahead of that."""
        can_overlap = Target.gpu(self.batch.launches[0].kernel.target).overlaps_kernels
        for pair in pairwise(nodes):
            ends = [ctypes.byref(ctypes.c_void_p(node.handle)) for node in pair]
            if can_overlap and hasattr(driver(), "cuGraphAddDependencies_v2"):
                check(driver().cuGraphAddDependencies_v2(graph, *ends, _OVERLAPPING, _ONE))
            else:
                check(driver().cuGraphAddDependencies(graph, *ends, _ONE))


def _destroy(graph: ctypes.c_void_p, runnable: ctypes.c_void_p) -> None:
    """The driver lets a launch that is under way finish."""
    driver().cuGraphExecDestroy(runnable)
    driver().cuGraphDestroy(graph)
