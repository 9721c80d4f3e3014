"""Timing one action: by device events with a cold L2 cache on a GPU, and by the wall clock on a CPU."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from compiler_lab import internals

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
    if device.type == "cuda":
        return summarise(_on_gpu(action, device, count, cold))
    working = time.process_time()
    median, spread = summarise(times := [_on_cpu(action) for _ in range(count)])
    # A busy machine may keep every run waiting alike. What a run took beyond the process's own time is in doubt too.
    return median, max(spread, median - (time.process_time() - working) * 1e6 / len(times))


def summarise(times: list[float]) -> tuple[float, float]:
    low, median, high = statistics.quantiles(times, n=4, method="inclusive") if len(times) > 1 else times * 3
    return median, high - low


class Laps:
    """Times several stretches of one run, each between `start()` and `stop(name)`, as `sample` would."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._on_gpu = device, device.type == "cuda"
        self._laps: list[tuple[str, Any, Any]] = []
        if self._on_gpu:
            self._filler = _cache_filler(device)
            for _ in range(_FEWEST):  # What the events themselves take.
                self.start()
                self.stop("")

    def start(self) -> None:
        if self._on_gpu:
            _empty_cache(self._filler)
        self._started = self._now()

    def stop(self, name: str) -> None:
        self._laps.append((name, self._started, self._now()))

    def read(self) -> list[tuple[str, float]]:
        """Each lap's name and microseconds."""
        if not self._on_gpu:
            return [(name, (end - start) * 1e6) for name, start, end in self._laps]
        torch.cuda.synchronize(self._device)
        laps = [(name, start.elapsed_time(end) * 1e3) for name, start, end in self._laps]
        empty = min(elapsed for name, elapsed in laps if not name)
        return [(name, max(elapsed - empty, 0.0)) for name, elapsed in laps if name]

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event


def _on_cpu(action: Callable[[], Any]) -> float:
    started = time.perf_counter()
    action()
    return (time.perf_counter() - started) * 1e6


def _cache_filler(device: torch.device) -> torch.Tensor:
    """Four times the size of the L2 cache."""
    return torch.empty(torch.cuda.get_device_properties(device).L2_cache_size, dtype=torch.float32, device=device)


def _empty_cache(filler: torch.Tensor) -> None:
    """Reading through the cache empties it without leaving writes behind, and hides the time to launch."""
    with torch.cuda.device(filler.device):
        filler.sum()
        internals.cuda_sleep(100_000)


def _on_gpu(action: Callable[[], Any], device: torch.device, count: int, cold: bool) -> list[float]:
    filler = _cache_filler(device) if cold else None

    def timed(action: Callable[[], Any]) -> list[float]:
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
        for start, end in events:
            if filler is not None:
                _empty_cache(filler)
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


@cache
def peak_arithmetic(device: torch.device, dtype: torch.dtype) -> float:
    """Operations per second of the best of some square matrix products, which grow until one takes 5 ms."""
    size, best = 128, 0.0
    while size <= 4096:
        square = torch.ones(size, size, dtype=dtype, device=device)
        with torch.autocast(device.type, enabled=False):
            microseconds = sample(partial(torch.mm, square, square), device)[0]
        best = max(best, 2 * size**3 / (max(microseconds, 1.0) * 1e-6))
        if microseconds > 5000:
            break
        size *= 2
    return best
