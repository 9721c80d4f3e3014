"""What `%%compile` adds to a step by copying each graph's inputs and looking for NaN in its results.

    python -m benchmarks.watching

It prints the time of a step with and without that, each the fastest of turns that alternate.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from benchmarks import results
from compiler_lab.explaining.engines import choose
from compiler_lab.report.journal import Call, Journal

TURNS = 30


def steps(device: str) -> Iterator[tuple[str, Callable[..., Any], torch.Tensor]]:
    yield "a tiny kernel", lambda x: x.cos().sin(), torch.randn(1024, device=device)
    yield "a kernel on 16 MiB", lambda x: x * 2 + 1, torch.randn(1 << 22, device=device)
    layer = nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, batch_first=True, device=device)
    yield "a transformer layer's training step", lambda x: layer(x).sum(), torch.randn(8, 128, 256, device=device)


def milliseconds(step: Callable[..., Any], x: torch.Tensor) -> dict[bool, float]:
    """By whether it is watched."""
    engine, _ = choose("lab", None)
    fast = engine.compile(step, history := engine.history())
    times: dict[bool, list[float]] = {False: [], True: []}
    for watched in (False, True) * TURNS:
        journal = Journal(keeps_all=False)  # A new one has all its time left.
        start = time.perf_counter()
        with journal.recording(Call(history, step, (x,))) if watched else nullcontext():
            y = fast(x)
        if y.requires_grad:
            y.backward()
        journal.graphs.finish()
        if x.is_cuda:
            torch.cuda.synchronize()
        times[watched].append(1e3 * (time.perf_counter() - start))
        assert journal.graphs.count == watched
    return {watched: min(each) for watched, each in times.items()}


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"{results.hardware(device)}; {results.software(device)}")
    for name, step, x in steps(device):
        times = milliseconds(step, x)
        print(f"{name:40} {times[False]:8.3f} ms, and {times[True]:8.3f} ms when watched", flush=True)


if __name__ == "__main__":
    main()
