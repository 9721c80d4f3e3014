"""Wall-clock timing in which contenders take turns, so that a machine's drift touches them all alike."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch


def synchronise() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def seconds(action: Callable[[], Any], repeats: int = 1) -> float:
    """The mean time of a call, with the work that it leaves running on a GPU."""
    synchronise()
    started = time.perf_counter()
    for _ in range(repeats):
        action()
    synchronise()
    return (time.perf_counter() - started) / repeats


def race(turns: Mapping[str, Callable[[], float | None]], rounds: int) -> dict[str, float]:
    """The median of what each contender's turn measures. The order rotates. A turn that gives None drops out."""
    samples: dict[str, list[float]] = {name: [] for name in turns}
    for start in range(rounds):
        names = list(samples)
        for offset in range(len(names)):
            name = names[(start + offset) % len(names)]
            if (sample := turns[name]()) is None:
                del samples[name]
            else:
                samples[name].append(sample)
    return {name: statistics.median(found) for name, found in samples.items()}
