"""How well the cost model chooses tiles on the attached GPU, and the weights that would fit it best.

    python -m benchmarks.schedules --seed 2 [--fit]

Small programs are compiled at random sizes. For each kernel it times the first proposal, the cost model's choice and,
with `--fit`, the schedules around them. The weights in `tile/cost.py` were fitted to seed 1, so judge them on another.
"""

from __future__ import annotations

import argparse
import multiprocessing
import random
import statistics
from collections.abc import Callable
from dataclasses import astuple
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F

import compiler_lab as lab
from compiler_lab.ir.sizes import hint
from compiler_lab.ir.target import Target
from compiler_lab.plan.instructions import Plan
from compiler_lab.runtime import triton_build, tuning
from compiler_lab.tile import cost
from compiler_lab.tile.schedule import Schedule, neighbours

PROGRAMS: dict[str, Callable[[torch.Tensor], Any]] = {
    "add": lambda x: x + x.flip(0),
    "gelu": lambda x: F.gelu(x + x[:1]),
    "heavy": lambda x: ((x.sin() * x.cos()).tanh().exp().log1p(), x * 2),
    "transpose": lambda x: x.t().contiguous(),
    "softmax": lambda x: x.softmax(-1),
    "norm": lambda x: F.layer_norm(x, x.shape[1:], x[0], x[1]),
    "sum": lambda x: x.sum(-1),
    "column sum": lambda x: x.sum(0),
    "column softmax": lambda x: x.softmax(0),
    "variance": lambda x: torch.var_mean(x * x.flip(0), -1),
    "argmax": lambda x: x.argmax(-1),
    "scan": lambda x: x.cumsum(-1),
    "rows and columns": lambda x: (x - (x * x.flip(1)).mean(-1, keepdim=True), x.sum(0)),
    "pairs": lambda x: (x[:2048, None, :256] - x[None, :512, :256]).abs().sum(-1),
    "stencil": lambda x: x[1:-1, 1:-1] * 4 - x[2:, 1:-1] - x[:-2, 1:-1] - x[1:-1, 2:] - x[1:-1, :-2],
}
WIDTHS = (8, 24, 64, 100, 197, 256, 512, 768, 1000, 1024, 2048, 3072, 4096, 5000, 8192, 12288, 32000)
ROUNDS, LEAST_BYTES = 6, 1 << 19
ONE_AT_A_TIME = multiprocessing.Lock()

Case = tuple[str, tuple[int, int], torch.dtype]


class Sample(NamedTuple):
    case: Case
    target: Target
    work: cost.Work
    first: Schedule
    chosen: Schedule
    times: dict[Schedule, float]


def cases(seed: int) -> list[Case]:
    rng, found = random.Random(seed), []
    for name in [*PROGRAMS] * ROUNDS:
        width, elements = rng.choice(WIDTHS), int(2 ** rng.uniform(19, 26.5))
        found.append((name, (max(elements // width // 8 * 8, 8), width), rng.choice([torch.float32, torch.bfloat16])))
    return found


def measure(case: Case, around: bool) -> list[Sample]:
    name, shape, dtype = case
    samples = []

    def time_kernels(plan: Plan, *_: Any) -> None:
        for tiled, launch in tuning._launches(plan).items():
            loop, first, target = tiled.nest.loop, tiled.schedule, tiled.target
            if (work := cost.Work(loop, first)).bytes < LEAST_BYTES or not cost.can_estimate(loop):
                continue
            chosen, _share = (first.loads != "aligned" and cost.improved(loop, first, target)) or (first, 1)
            near = [x for start in (first, chosen) for x in neighbours(loop, start, target) if around]
            tried = list(dict.fromkeys([first, chosen, *near]))
            for schedule in tried:
                triton_build.compile_kernel(plan.table.under(launch.kernel, schedule))
            with ONE_AT_A_TIME:
                buffers = [torch.ones(hint(x.type.reach), dtype=x.type.dtype, device="cuda") for x in launch.buffers]
                samples.append(Sample(case, target, work, first, chosen, tuning._measure(plan, launch, buffers, tried)))

    fast = lab.compile(PROGRAMS[name], mode="max-autotune-no-cudagraphs", options={"off": cost.RULE})
    with mock.patch.object(tuning, "tune", time_kernels):
        x = torch.empty(shape, dtype=dtype, device="cuda")
        fast(x)
    if errors := lab.report_of(fast).errors:
        raise RuntimeError(f"{case}: {errors}")
    return samples


def errors_of(samples: list[Sample], logarithms: torch.Tensor) -> torch.Tensor:
    """What counts is the ratios within one kernel, and most among its fast schedules."""
    weights, found = cost.Weights(*logarithms.exp().tolist()), []
    for sample in samples:
        times = torch.tensor([*sample.times.values()], dtype=torch.float64)
        errors = (
            times.new_tensor([sample.work.microseconds(x, sample.target, weights) for x in sample.times]) / times
        ).log()
        shares = (times.min() / times).sqrt()
        offset = (errors * shares).sum(0, keepdim=True) / shares.sum()
        found += [(errors - offset) * shares, offset / 2]
    return torch.cat(found)


def fitted(samples: list[Sample]) -> cost.Weights:
    """By damped least squares, in which an error beyond 5% counts for less."""
    at = torch.tensor(astuple(cost.WEIGHTS), dtype=torch.float64).log()
    axes = torch.eye(len(at), dtype=at.dtype)
    for _ in range(9):
        errors = errors_of(samples, at)
        slopes = torch.stack([(errors_of(samples, at + 0.02 * axis) - errors) / 0.02 for axis in axes])
        weighted = slopes * 0.05 / errors.abs().clamp(min=0.05)
        at -= torch.linalg.solve(weighted @ slopes.T + 0.15 * axes, weighted @ errors).clamp(-0.7, 0.7)
    return cost.Weights(*(float(f"{x:.3g}") for x in at.exp().tolist()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--fit", action="store_true", help="time more schedules, and print the weights that fit them")
    parser.add_argument("--jobs", type=int, default=8, help="how many programs compile at once")
    flags = parser.parse_args()
    with multiprocessing.get_context("fork").Pool(flags.jobs) as pool:
        samples = [x for found in pool.map(partial(measure, around=flags.fit), cases(flags.seed), 1) for x in found]
    gains = [x.times[x.first] / x.times.get(x.chosen, x.times[x.first]) for x in samples]
    for gain, sample in sorted(zip(gains, samples, strict=True), key=lambda pair: pair[0]):
        if sample.chosen != sample.first:
            print(f"{gain:5.2f}x  {sample.case}: {sample.first} -> {sample.chosen}")
    print(f"Over {len(samples)} kernels, the cost model gains {statistics.geometric_mean(gains):.3f}x.")
    if flags.fit:
        print(fitted(samples))


if __name__ == "__main__":
    main()
