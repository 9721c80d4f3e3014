"""Changing the schedules of a plan's Triton kernels: to fit the card, and under `max-autotune` to be faster.

Candidates run on buffers of their own, so they never touch the user's tensors, and their times go into the disk cache.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from compiler_lab import progress
from compiler_lab.fuse.work import traffic
from compiler_lab.ir.decisions import Decision
from compiler_lab.ir.sizes import hint
from compiler_lab.plan.instructions import Launch, Plan
from compiler_lab.prims.halves import is_split
from compiler_lab.runtime import cache as disk
from compiler_lab.runtime import clock, executor, triton_build
from compiler_lab.tile import search
from compiler_lab.tile.schedule import Schedule
from compiler_lab.tile.tile import Tiled

RULE = "tune-tiles"

_LEAST_TRAFFIC = 1 << 20  # A kernel that moves fewer bytes takes as long as its launch, whatever its tile.
_APART, _MOST_APART = 0.05, 0.02  # Two candidates disagree if more than this share of elements differ by this share.


class ProductFailed(Exception):
    """A generated matrix product could not be built, or the search could not vouch for it. The message says why."""


def _launches(plan: Plan) -> dict[Tiled, Launch]:
    """One for each nest that runs as Triton."""
    launches = (x for x in plan.instructions if isinstance(x, Launch) and x.kernel.language == "triton")
    return {plan.table.tiled(launch.kernel): launch for launch in launches}


def fit(plan: Plan, log: list[Decision]) -> None:
    """Refuse each schedule that needs more shared memory than the card has. Too few registers only cost time."""
    launches = _launches(plan)
    if sum(map(_may_not_fit, launches)) > 1:  # All are needed soon, and are built far sooner together.
        _build(list(launches.values()))
    for tiled, launch in launches.items():
        most = tiled.target.shared_bytes
        while _may_not_fit(tiled):
            if (needed := _build([launch])[0].shared_bytes) <= most:
                break
            tiled.refuse(tiled.schedule, f"it needs {needed} bytes of shared memory, and the card has {most}", log)
            tiled.use_the_next(log)
            plan.table.follow(tiled)


def _build(launches: list[Launch]) -> list[triton_build.Binary]:
    try:
        return triton_build.compile_all([launch.kernel for launch in launches])
    except RuntimeError as error:  # Triton 3.6 fails on a few kernels that have two loops of products.
        if any(launch.group.products for launch in launches):
            raise ProductFailed(f"Triton could not build a kernel: {str(error).partition(chr(10))[0]}") from error
        raise


def _may_not_fit(tiled: Tiled) -> bool:
    """No more than a tile or two of float64 passes through shared memory, so most need not be built to know."""
    return 16 * tiled.schedule.elements > tiled.target.shared_bytes or bool(tiled.schedule.depth)


def tune(plan: Plan, log: list[Decision], notes: list[str]) -> None:
    launches = {tiled: launch for tiled, launch in _launches(plan).items() if _can_be_timed(launch)}
    for done, (tiled, launch) in enumerate(launches.items()):
        name = launch.kernel.name
        progress.reached(f"tuning {name} {progress.bar(done, len(launches))}")
        try:
            times = _remembered(plan, tiled, launch)
        except torch.OutOfMemoryError:
            if launch.group.products:
                raise ProductFailed(f"there was too little memory to tune {name}") from None
            notes.append(f"There was too little memory to tune {name}, so it keeps the default schedule.")
            continue
        tiled.times = times
        tiled.use(search.fastest(times))
        plan.table.follow(tiled)
        tried = "; ".join(f"{schedule}: {time:.1f} µs" for schedule, time in sorted(times.items(), key=lambda x: x[1]))
        tiled.note(log, RULE, f"{name} runs with {tiled.schedule}. The candidates were {tried}.")


def _can_be_timed(launch: Launch) -> bool:
    """Made-up values would fail a kernel's checks, send all of a scatter to one place, and take a rare path."""
    if any(map(is_split, launch.group.products)):
        return False
    scatters = any(member.role == "scatter" for member in launch.group.members)
    is_worth_it = bool(launch.group.products) or traffic(launch.group) >= _LEAST_TRAFFIC
    return is_worth_it and not launch.kernel.problems and not scatters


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
    measure = partial(_measure, plan, launch, buffers, [] if launch.group.products else None)
    times = search.climb(tiled.nest.loop, tiled.schedule, tiled.target, measure)
    disk.write(entry, json.dumps([(asdict(schedule), time) for schedule, time in times.items()]).encode())
    return times


def _measure(
    plan: Plan, launch: Launch, buffers: list[Tensor], first: list[Tensor] | None, schedules: Sequence[Schedule]
) -> dict[Schedule, float]:
    """Those that need too much shared memory are left out. `first` keeps the first one's results, to check the rest."""
    device, most = launch.group.device, plan.table.tiled(launch.kernel).target.shared_bytes
    kernels = {schedule: plan.table.under(launch.kernel, schedule) for schedule in schedules}
    binaries = triton_build.compile_all(list(kernels.values()))
    kernels = {x: kernels[x] for x, binary in zip(schedules, binaries, strict=True) if binary.shared_bytes <= most}
    runs = executor.build_triton(list(kernels.values()), [device] * len(kernels))
    addresses, times = [buffer.data_ptr() for buffer in buffers], {}
    for (schedule, kernel), run in zip(kernels.items(), runs, strict=True):
        once = partial(run, *addresses, *map(hint, (*kernel.sizes, kernel.programs)))
        if first is not None and not _agrees(once, buffers, first):
            raise ProductFailed(f"two schedules of {kernel.name} disagree, of which one is {schedule}")
        times[schedule] = clock.sample(once, device)[0]
    return times


def _agrees(run: Callable[[], Any], buffers: list[Tensor], first: list[Tensor]) -> bool:
    """On random floats. Sums in another order round otherwise, and may tip a few comparisons."""
    generator = torch.Generator(buffers[0].device).manual_seed(0)
    for buffer in buffers:
        buffer.uniform_(-0.25, 0.5, generator=generator) if buffer.is_floating_point() else buffer.fill_(1)
    run()
    first += [buffer.clone() for buffer in buffers[len(first) :]]

    def is_close(a: Tensor, b: Tensor) -> bool:
        a, b = a.float(), b.float()
        near = torch.isclose(a, b, _APART, _APART * float(b.nan_to_num(0, 0, 0).abs().mean()), equal_nan=True)
        return bool(near.float().mean() >= 1 - _MOST_APART)

    return all(torch.equal(a, b) or is_close(a, b) for a, b in zip(buffers, first, strict=True))
