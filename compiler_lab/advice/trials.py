"""Trying a change: a graph is compiled as it is and as it would be, and the two are timed in turns on copies.

None of the user's Python runs, and nothing of theirs is written to.
"""

from __future__ import annotations

import math
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from compiler_lab import timing
from compiler_lab.advice.changes import Change, Variant
from compiler_lab.advice.operations import Graph
from compiler_lab.capture.history import History
from compiler_lab.fuse.work import AS_COMPILED
from compiler_lab.pipeline.compiled import CompiledGraph
from compiler_lab.report.document import Trial
from compiler_lab.report.memory import memory_steps
from compiler_lab.runtime.clock import sample
from compiler_lab.runtime.replay import replaying, safe_inputs
from compiler_lab.timing.replay import forward_and_backward

# Compiles a function afresh with some arguments of `compile` changed, and hands it to the action that calls it.
Compiler = Callable[[Callable[..., Any], dict[str, Any], Callable[[Any], Any]], History]

_FEWEST_ROUNDS, _MOST_ROUNDS, _SECONDS = 3, 7, 0.3
_LEAST_RUNNING = 0.8  # A thread that was on a processor for less of the time was kept waiting.


class _Built:
    """A variant, compiled."""

    def __init__(self, graph: Graph, variant: Variant, compiler: Compiler) -> None:
        assert graph.segment.compiled is not None
        self._graph, self._variant, self._written = graph, variant, _facts_of(graph.segment.compiled).written
        variant.module.recompile()  # Dynamo skips a `forward` that was generated while it was compiling.
        with self._running(), warnings.catch_warnings(action="ignore"):
            history = compiler(variant.module.forward, variant.arguments, self._first_calls)
        graphs = [segment for segment in history.segments if segment.compiled]
        problems = [*history.errors, *(error for each in graphs if each.compiled for error in each.compiled.errors)]
        if problems or history.breaks or len(graphs) != 1 or graphs[0].inputs is None:
            raise ValueError(f"It does not compile as one graph. {problems[0] if problems else ''}")
        assert graphs[0].compiled is not None
        self._compiled = graphs[0].compiled
        if not getattr(self._compiled, "replays", True):
            raise ValueError("Under torch.compile, a CUDA graph cannot be replayed to time it.")
        self._written = _facts_of(self._compiled).written
        self._inputs = safe_inputs(graphs[0].inputs, self._written, history=True)
        self.peak = max((x.bytes for x in memory_steps(self._compiled, AS_COMPILED, graph.backwards > 0)), default=0)
        self.times: list[float] = []

    def _first_calls(self, fast: Callable[..., Any]) -> None:
        self.results = [y.detach() for y in fast(*self._copies()) if isinstance(y, Tensor)]
        if self._graph.backwards:
            self._call(fast, self._copies())

    def _copies(self) -> list[Any]:
        """For a backward they are plain tensors, as they will be when it is timed."""
        inputs = safe_inputs(self._variant.inputs, self._written, history=True)
        is_plain = (self._graph.backwards and isinstance(x, torch.nn.Parameter) for x in inputs)
        return [x.detach().requires_grad_(x.requires_grad) if next(is_plain) else x for x in inputs]

    def _call(self, run: Callable[..., Any], inputs: list[Any]) -> Any:
        if not self._graph.backwards:
            return run(*inputs)
        return forward_and_backward(run, inputs, [at for at in self._written if not inputs[at].is_leaf])

    @contextmanager
    def _running(self) -> Iterator[None]:
        assert self._graph.segment.compiled is not None
        with replaying(_facts_of(self._graph.segment.compiled).modes), self._variant.context():
            yield

    def time(self) -> None:
        with self._running():
            median, _ = sample(lambda: self._call(self._compiled.run, self._inputs), self._graph.device, cold=False)
        self.times.append(median / 1e6 * self._graph.calls / self._variant.calls)


def _facts_of(compiled: CompiledGraph) -> Any:
    """What knows the modes that the graph runs under, and the inputs that it writes to."""
    if getattr(compiled, "held", None):
        raise ValueError("The graph writes to tensors that it holds itself, which cannot be copied.")
    if not hasattr(known := compiled.executable or compiled, "modes"):
        raise ValueError("No code was generated for it.")
    return known


def run(trial: Trial, change: Change, graphs: dict[Graph, Sequence[Any]], compiler: Compiler) -> Iterator[None]:
    """Fill in `trial`'s figures, once all are known. The caller may stop after any item."""
    before = after = distance = 0.0
    peaks, is_quiet = [(0, 0)], True
    for graph, inputs in graphs.items():
        assert graph.segment.fx is not None and graph.segment.compiled is not None
        facts = _facts_of(graph.segment.compiled)
        original = Variant(graph.segment.fx, safe_inputs(inputs, facts.written, history=True))
        old = _Built(graph, original, compiler)
        yield
        with replaying(facts.modes):
            variant = change.make(graph, original)
        new = _Built(graph, variant, compiler)
        wall = running = 0.0
        while len(new.times) < _FEWEST_ROUNDS or (len(new.times) < _MOST_ROUNDS and wall < _SECONDS):
            yield
            wall, running = wall - time.perf_counter(), running - time.thread_time()
            old.time()
            new.time()
            wall, running = wall + time.perf_counter(), running + time.thread_time()
        is_quiet &= graph.device.type == "cuda" or not _was_kept_waiting(wall, running)
        typical = statistics.median if is_quiet else min
        before, after = before + typical(old.times), after + typical(new.times)
        peaks.append((old.peak, new.peak))
        if variant.calls == 1:
            distance = max(distance, *map(_distance, old.results, new.results), 0.0)
    trial.before, trial.after, trial.distance, trial.measured = before, after, distance, is_quiet
    trial.peak_before, trial.peak_after = (max(side) for side in zip(*peaks, strict=True))


def _was_kept_waiting(wall: float, running: float) -> bool:
    return running < _LEAST_RUNNING * wall or timing.threads_are_late()


def _distance(old: Tensor, new: Tensor) -> float:
    """The largest difference, as a share of the largest value. A new NaN or infinity counts as the whole of it."""
    if old.shape != new.shape:
        return 1.0
    wide = torch.complex128 if old.is_complex() else torch.float64
    old, new = old.to(wide), new.to(wide)
    differences = torch.where((old == new) | (old.isnan() & new.isnan()), 0, (old - new).abs())
    if not differences.any():
        return 0.0
    distance = float(differences.max() / torch.where(old.isfinite(), old.abs(), 0).max())
    return distance if math.isfinite(distance) else 1.0
