"""The peak of reserved GPU memory, pools included, with each contender in a new process.

    python -m benchmarks.memory --jobs 8 'infer/*' 'train/*'

Where we record a CUDA graph, `torch.compile` runs in its `reduce-overhead` mode, and elsewhere in its default.
"""

from __future__ import annotations

import argparse
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

import torch

import compiler_lab as lab
from benchmarks.run import WARM_STEPS, chosen, new_processes
from benchmarks.workloads import WORKLOADS
from compiler_lab.api import history_of
from compiler_lab.runtime.cuda_graphs import choice


def peak(name: str, mode: str | None) -> tuple[int, bool]:
    """In bytes, and whether we recorded. With no mode, the contender is Compiler Lab."""
    workload = WORKLOADS[name]("cuda")
    fast = torch.compile(workload.fn, mode=mode) if mode else lab.compile(workload.fn)
    for _ in range(WARM_STEPS):
        workload.step(fast)
    segments = [] if mode else history_of(fast).segments
    decisions = (decision for segment in segments if segment.compiled for decision in segment.compiled.decisions)
    records = any((x.rule, x.outcome) == (choice.RULE, "rewritten") for x in decisions)
    return torch.cuda.max_memory_reserved(), records


def in_a_new_process(*arguments: Any) -> tuple[int, bool]:
    with ProcessPoolExecutor(1, new_processes()) as process:
        return process.submit(peak, *arguments).result()


def compare(name: str) -> None:
    ours, records = in_a_new_process(name, None)
    mode = "reduce-overhead" if records else "default"
    theirs, _ = in_a_new_process(name, mode)
    print(f"{name:28} lab {ours / 1e6:7.0f}  torch {mode:15} {theirs / 1e6:7.0f}  {ours / theirs:5.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="+", help="names of workloads, with * for any text")
    parser.add_argument("--jobs", type=int, default=1, help="how many workloads run at once")
    arguments = parser.parse_args()
    print(f"torch {torch.__version__}. Sizes are megabytes.", flush=True)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        list(pool.map(compare, chosen(parser, arguments.patterns)))


if __name__ == "__main__":
    main()
