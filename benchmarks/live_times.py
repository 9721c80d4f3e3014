"""The explorer's kernel times against `torch.profiler`'s, on a GPU. It fails if one over 20 µs is 10% off.

python benchmarks/live_times.py
"""

from __future__ import annotations

import statistics
import sys

import torch
from IPython.core.interactiveshell import InteractiveShell
from torch.profiler import ProfilerActivity, profile

# The tensors are larger than the L2 cache, which the explorer empties and a real run does not.
SET_UP = """%load_ext compiler_lab
import torch
x, weight = torch.randn(16384, 4096, device="cuda"), torch.randn(4096, 4096, device="cuda")
def block(x):
    h = torch.nn.functional.gelu(x + 1) @ weight
    h = torch.nn.functional.layer_norm(h, (4096,)) @ weight
    return h.softmax(-1)
"""
CELL = "%%compile -o report {}\ny = block(x)"


def main() -> int:
    shell = InteractiveShell.instance()
    for cell in (SET_UP, CELL.format("--no-timing"), CELL.format("")):
        shell.run_cell(cell).raise_error()
    live = {timing.name: timing.median_us for timing in shell.user_ns["report"].measure(60) if timing.kind == "kernel"}
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(5):
            shell.run_cell(CELL.format("--no-timing")).raise_error()
        torch.cuda.synchronize()
    ratios = []
    for name, ours in live.items():
        theirs = statistics.median(event.device_time for event in profiler.events() if event.name == name)
        print(f"{name:<40}{ours:>9.1f} µs live{theirs:>9.1f} µs profiled{ours / theirs:>7.2f}")
        ratios += [ours / theirs] * (theirs > 20)
    return int(not ratios or any(abs(ratio - 1) > 0.1 for ratio in ratios))


if __name__ == "__main__":
    sys.exit(main())
