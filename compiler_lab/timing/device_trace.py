"""What a GPU did during one step of the real run, from `torch.profiler`, on the clock of `time.perf_counter`."""

from __future__ import annotations

import time
from typing import NamedTuple

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile, record_function

from compiler_lab import internals

_ANCHOR = "compiler_lab: a known moment"


class DeviceEvent(NamedTuple):
    start: float
    seconds: float
    name: str  # Of a kernel or a copy.


class DeviceTrace:
    """It records from the moment that it is made."""

    def __init__(self, device: DeviceType = DeviceType.CUDA) -> None:
        on_gpu = [ProfilerActivity.CUDA] * (device == DeviceType.CUDA)
        self._device, self._profile = device, profile(activities=[ProfilerActivity.CPU, *on_gpu])
        self._profile.start()
        for _ in range(2):  # The first scope is slow to open.
            with record_function(_ANCHOR):
                self.started = time.perf_counter()

    def stop(self) -> list[DeviceEvent]:
        self._profile.stop()
        events = self._profile.events()
        anchor = max(event.time_range.start for event in events if event.name == _ANCHOR)
        return sorted(
            DeviceEvent(self.started + (x.time_range.start - anchor) / 1e6, x.time_range.elapsed_us() / 1e6, x.name)
            for x in events
            if x.device_type == self._device and not x.is_user_annotation and not x.cpu_parent
        )


def device_to_trace() -> DeviceType | None:
    """There can be only one profiler at a time, and the program's own comes first."""
    is_free = not internals.profiler_enabled()
    return DeviceType.CUDA if torch.cuda.is_initialized() and is_free else None
