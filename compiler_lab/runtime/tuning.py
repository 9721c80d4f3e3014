"""Changing the schedules of a plan's Triton kernels: to fit the card, and under `max-autotune` to be faster.

Candidates run on buffers of their own, so they never touch the user's tensors, and their times go into the disk cache.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial

import torch

from compiler_lab import progress
from compiler_lab.fuse.work import traffic
from compiler_lab.ir.decisions import Decision
from compiler_lab.ir.sizes import hint
from compiler_lab.plan.instructions import Launch, Plan
from compiler_lab.runtime import cache as disk
from compiler_lab.runtime import clock, executor, triton_build
from compiler_lab.tile import search
from compiler_lab.tile.schedule import Schedule
from compiler_lab.tile.tile import Tiled

RULE = "tune-tiles"

_LEAST_TRAFFIC = 1 << 20  # A kernel that moves fewer bytes takes as long as its launch, whatever its tile.


def _launches(plan: Plan) -> dict[Tiled, Launch]:
    """One for each nest that runs as Triton."""
    launches = (x for x in plan.instructions if isinstance(x, Launch) and x.kernel.language == "triton")
    return {plan.table.tiled(launch.kernel): launch for launch in launches}


def fit(plan: Plan, log: list[Decision]) -> None:
    """Refuse each schedule that needs more shared memory than the card has. Too few registers only cost time."""
    for tiled, launch in _launches(plan).items():
        most = tiled.target.shared_bytes
        # No more than a tile or two of float64 passes through shared memory, so most need not be built to know.
        while 16 * tiled.schedule.elements > most:
            if (needed := triton_build.compile_all([launch.kernel])[0].shared_bytes) <= most:
                break
            tiled.refuse(tiled.schedule, f"it needs {needed} bytes of shared memory, and the card has {most}", log)
            tiled.use_the_next(log)
            plan.table.follow(tiled)


def tune(plan: Plan, log: list[Decision], notes: list[str]) -> None:
    launches = {tiled: launch for tiled, launch in _launches(plan).items() if _can_be_timed(launch)}
    for done, (tiled, launch) in enumerate(launches.items()):
        name = launch.kernel.name
        progress.reached(f"tuning {name} {progress.bar(done, len(launches))}")
        try:
            times = _remembered(plan, tiled, launch)
        except torch.OutOfMemoryError:
            notes.append(f"There was too little memory to tune {name}, so it keeps the default schedule.")
            continue
        tiled.times = times
        tiled.use(search.fastest(times))
        plan.table.follow(tiled)
        tried = "; ".join(f"{schedule}: {time:.1f} µs" for schedule, time in sorted(times.items(), key=lambda x: x[1]))
        tiled.note(log, RULE, f"{name} runs with {tiled.schedule}. The candidates were {tried}.")


def _can_be_timed(launch: Launch) -> bool:
    """Made-up values would fail a kernel's checks, and send all of a scatter to one place."""
    scatters = any(member.role == "scatter" for member in launch.group.members)
    return traffic(launch.group) >= _LEAST_TRAFFIC and not launch.kernel.problems and not scatters


def _remembered(plan: Plan, tiled: Tiled, launch: Launch) -> dict[Schedule, float]:
    kernel, sizes = launch.kernel, [hint(x.type.reach) for x in launch.buffers]
    key = disk.key_of(
        triton_build.version(), tiled.target.name, kernel.source, kernel.pointers, sizes, str(tiled.schedule)
    )
    entry = disk.directory("tuning") / key
    if (stored := disk.read(entry)) is not None:
        return {replace(Schedule(**x), blocks=tuple(x["blocks"])): time for x, time in json.loads(stored)}
    buffers = [
        torch.ones(size, dtype=x.type.dtype, device=launch.group.device)
        for x, size in zip(launch.buffers, sizes, strict=True)
    ]
    times = search.climb(tiled.nest.loop, tiled.schedule, tiled.target, partial(_measure, plan, launch, buffers))
    disk.write(entry, json.dumps([(asdict(schedule), time) for schedule, time in times.items()]).encode())
    return times


def _measure(
    plan: Plan, launch: Launch, buffers: list[torch.Tensor], schedules: Sequence[Schedule]
) -> dict[Schedule, float]:
    """Those that need too much shared memory are left out."""
    device, most = launch.group.device, plan.table.tiled(launch.kernel).target.shared_bytes
    kernels = {schedule: plan.table.under(launch.kernel, schedule) for schedule in schedules}
    binaries = triton_build.compile_all(list(kernels.values()))
    kernels = {x: kernels[x] for x, binary in zip(schedules, binaries, strict=True) if binary.shared_bytes <= most}
    runs = executor.build_triton(list(kernels.values()), [device] * len(kernels))
    addresses = [buffer.data_ptr() for buffer in buffers]
    return {
        schedule: clock.sample(partial(run, *addresses, *map(hint, (*kernel.sizes, kernel.programs))), device)[0]
        for (schedule, kernel), run in zip(kernels.items(), runs, strict=True)
    }
