"""How long a compiled graph, and each kernel and call in it, takes on the device that it runs on."""

from compiler_lab.runtime.clock import peak_arithmetic, peak_bandwidth
from compiler_lab.timing.replay import Timing, device_name, measure, symbols_in, threads_are_late

__all__ = ["Timing", "device_name", "measure", "peak_arithmetic", "peak_bandwidth", "symbols_in", "threads_are_late"]
