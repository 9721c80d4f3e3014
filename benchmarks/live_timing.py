"""Compares the times that a `%%compile` cell shows on a GPU with those of `torch.profiler`, kernel by kernel.

python -m benchmarks.live_timing
"""

from __future__ import annotations

import statistics

import torch
from IPython.core.interactiveshell import InteractiveShell

import compiler_lab as lab

SETUP = "x, w = torch.randn(8192, 4096, device='cuda'), torch.randn(4096, device='cuda')"
CELLS = ["y = x.cos().sin()", "y = x.softmax(-1)", "y = (x * w).sum(0)", "y = F.layer_norm(x[:3072], (4096,), w)"]
SHORTEST_US = 20


def profiled(shell: InteractiveShell, cell: str) -> dict[str, float]:
    """The median time of each kernel, over launches that each start with a cold cache."""
    namespace = shell.user_ns
    fast = lab.compile(eval(f"lambda x, w: {cell.partition('=')[2]}", namespace), options={"off": ["cuda-graphs"]})
    fast(namespace["x"], namespace["w"])
    filler = torch.empty(1 << 26, device="cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(20):
            filler.sum()
            fast(namespace["x"], namespace["w"])
        torch.cuda.synchronize()
    names = {event.name for event in profiler.events() if event.name.startswith("fused")}
    return {name: statistics.median(e.device_time for e in profiler.events() if e.name == name) for name in names}


def main() -> None:
    shell = InteractiveShell.instance()
    shell.run_cell(f"%load_ext compiler_lab\nimport torch, torch.nn.functional as F\n{SETUP}").raise_error()
    rows = []
    for cell in CELLS:
        shell.run_cell(f"%%compile -o report\n{cell}").raise_error()
        live = {timing.name: timing.median_us for timing in shell.user_ns["report"].measure(30)}
        rows += [(name, live[name], time) for name, time in profiled(shell, cell).items() if time > SHORTEST_US]
    print(torch.cuda.get_device_name())
    for name, live_us, profiler_us in rows:
        print(f"{name:32} live {live_us:7.1f} µs  profiler {profiler_us:7.1f} µs  {live_us / profiler_us - 1:+.1%}")


if __name__ == "__main__":
    main()
