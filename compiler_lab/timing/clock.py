"""Timing one action: by device events with a cold L2 cache on a GPU, and by the wall clock on a CPU."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

_FEWEST, _MOST = 3, 15  # Samples.
_SECONDS = 0.01  # More than the fewest samples are taken only while they fit in this.


def sample(action: Callable[[], Any], device: torch.device, cold: bool = True) -> tuple[float, float]:
    """The median time of `action` in microseconds, and the distance between the quartiles."""
    started = time.perf_counter()
    action()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    once = time.perf_counter() - started
    count = 1 if once > 0.25 else min(max(int(_SECONDS / once), _FEWEST), _MOST)
    times = _on_gpu(action, device, count, cold) if device.type == "cuda" else [_on_cpu(action) for _ in range(count)]
    low, median, high = statistics.quantiles(times, n=4, method="inclusive") if count > 1 else times * 3
    return median, high - low


def _on_cpu(action: Callable[[], Any]) -> float:
    started = time.perf_counter()
    action()
    return (time.perf_counter() - started) * 1e6


def _on_gpu(action: Callable[[], Any], device: torch.device, count: int, cold: bool) -> list[float]:
    """Reading through the cache empties it without leaving writes behind, and hides the time to launch."""
    size = 4 * torch.cuda.get_device_properties(device).L2_cache_size if cold else 0
    filler = torch.empty(size // 4, device=device)

    def timed(action: Callable[[], Any]) -> list[float]:
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
        for start, end in events:
            if cold:
                filler.sum()
                torch.cuda._sleep(100_000)
            start.record()
            action()
            end.record()
        torch.cuda.synchronize(device)
        return [start.elapsed_time(end) * 1e3 for start, end in events]

    with torch.cuda.device(device):
        empty = min(timed(lambda: None)) if cold else 0.0  # What the events themselves take.
        return [max(elapsed - empty, 0.0) for elapsed in timed(action)]


@cache
def peak_bandwidth(device: torch.device | str) -> float:
    """Bytes per second, read and written, of a copy too large for any cache."""
    device = torch.device(device)
    size = min(1 << 30, torch.cuda.mem_get_info(device)[0] // 8) if device.type == "cuda" else 1 << 27
    source = torch.ones(size // 4, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / (sample(lambda: target.copy_(source), device)[0] * 1e-6)
