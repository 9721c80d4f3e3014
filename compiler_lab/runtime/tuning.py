"""Changing the tiles of a plan's Triton kernels: to fit the card, and under `max-autotune` to be faster.

The search starts from the rules' choice and moves to the fastest neighbour until none is faster. It runs on
buffers of its own, so it never touches the user's tensors, and what it finds goes into the disk cache.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial

import torch

from compiler_lab import progress
from compiler_lab.codegen.kernel import Kernel
from compiler_lab.fuse.work import traffic
from compiler_lab.ir.decisions import Decision
from compiler_lab.ir.graph import Unsupported
from compiler_lab.ir.sizes import hint
from compiler_lab.plan.instructions import Launch, Plan
from compiler_lab.runtime import cache as disk
from compiler_lab.runtime import clock, executor, triton_build
from compiler_lab.tile.tiling import Tiling

RULE = "tune-tiles"

# The most shared memory that one program may have, in KiB. A card that is not listed gets the least of recent ones.
_SHARED_MEMORY = {"sm_70": 96, "sm_75": 64, "sm_80": 163, "sm_90": 227, "sm_100": 227}
_USUAL_SHARED_MEMORY = 99
_LEAST_TRAFFIC = 1 << 20  # A kernel that moves fewer bytes takes as long as its launch, whatever its tile.
_MOST_ROUNDS = 4
_NOISE = 0.98  # A neighbour has to take less than this share of the time.


def _launches(plan: Plan) -> list[Launch]:
    """One for each Triton kernel that runs."""
    return list({x.kernel: x for x in plan.instructions if isinstance(x, Launch) and x.kernel.tiling}.values())


def _shared_memory(kernel: Kernel) -> int:
    return _SHARED_MEMORY.get(kernel.target, _USUAL_SHARED_MEMORY) * 1024


def fit(plan: Plan, log: list[Decision]) -> None:
    """Halve each tile that needs more shared memory than the card has. Too few registers only make a kernel spill."""
    for kernel in (launch.kernel for launch in _launches(plan)):
        first = kernel.tiling
        # No more than a tile or two of float64 passes through shared memory, so most need not be built to know.
        while kernel.tiling and 16 * kernel.tiling.elements > _shared_memory(kernel):
            if triton_build.compile_all([kernel])[0].shared_bytes <= _shared_memory(kernel):
                break
            if kernel.tiling.elements == 1:
                raise Unsupported(f"{kernel.name} needs more shared memory than the card has")
            kernel.become(plan.table.retiled(kernel, kernel.tiling.halved()))
        if kernel.tiling != first:
            reason = f"{kernel.name} needs too much shared memory with {first}, so it is built with {kernel.tiling}."
            log.append(Decision("rewritten", "fit-tiles", (), reason))


def tune(plan: Plan, log: list[Decision], notes: list[str]) -> None:
    # Made-up values would fail a kernel's checks, and send all of a scatter to one place.
    launches = [x for x in _launches(plan) if traffic(x.group) >= _LEAST_TRAFFIC and not x.kernel.problems]
    launches = [x for x in launches if all(member.role != "scatter" for member in x.group.members)]
    for done, launch in enumerate(launches):
        kernel = launch.kernel
        progress.reached(f"tuning {kernel.name} {progress.bar(done, len(launches))}")
        try:
            times = _remembered(launch, partial(_search, launch, partial(plan.table.retiled, kernel)))
        except torch.OutOfMemoryError:
            notes.append(f"There was too little memory to tune {kernel.name}, so it keeps the default tile.")
            continue
        best = _fastest(times)
        tried = "; ".join(f"{tiling}: {time:.1f} µs" for tiling, time in sorted(times.items(), key=lambda x: x[1]))
        nodes = tuple(member.node.id for member in launch.group.members)
        log.append(Decision("rewritten", RULE, nodes, f"{kernel.name} runs with {best}. The candidates were {tried}."))
        kernel.become(plan.table.retiled(kernel, best))


def _fastest(times: dict[Tiling, float]) -> Tiling:
    """Of those within the noise of the fastest, the one that was tried first."""
    return next(tiling for tiling, time in times.items() if time * _NOISE <= min(times.values()))


def _remembered(launch: Launch, search: Callable[[], dict[Tiling, float]]) -> dict[Tiling, float]:
    kernel, device = launch.kernel, launch.group.device
    assert kernel.tiling is not None
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else kernel.target
    key = disk.key_of(triton_build.version(), card, kernel.source, kernel.pointers, list(map(hint, kernel.sizes)))
    entry = disk.directory("tuning") / key
    if (stored := disk.read(entry)) is not None:
        return {kernel.tiling.resized(blocks, warps): time for blocks, warps, time in json.loads(stored)}
    times = search()
    disk.write(entry, json.dumps([(tiling.blocks, tiling.warps, time) for tiling, time in times.items()]).encode())
    return times


def _search(launch: Launch, retiled: Callable[[Tiling], Kernel]) -> dict[Tiling, float]:
    device, best = launch.group.device, launch.kernel.tiling
    assert best is not None
    buffers = [torch.ones(hint(x.type.reach), dtype=x.type.dtype, device=device) for x in launch.buffers]
    arguments = [*(buffer.data_ptr() for buffer in buffers), *map(hint, launch.kernel.sizes)]
    times: dict[Tiling, float] = {}
    for _ in range(_MOST_ROUNDS):
        kernels = [retiled(tiling) for tiling in (best, *best.neighbours()) if tiling not in times]
        binaries = triton_build.compile_all(kernels)
        kernels = [k for k, binary in zip(kernels, binaries, strict=True) if binary.shared_bytes <= _shared_memory(k)]
        for kernel, run in zip(kernels, executor.build_triton(kernels, [device] * len(kernels)), strict=True):
            assert kernel.tiling is not None
            times[kernel.tiling] = clock.sample(partial(run, *arguments, hint(kernel.programs)), device)[0]
        best, before = _fastest(times), best
        if best == before:
            break
    return times
