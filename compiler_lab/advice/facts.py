"""All that the rules may look at, and what they give back."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from compiler_lab.activity import Activity
from compiler_lab.advice.operations import Graph, Operation
from compiler_lab.advice.steps import NOT_THE_STEPS, Steps
from compiler_lab.advice.syntax import Syntax
from compiler_lab.capture.history import Recompile, Segment
from compiler_lab.ir.origin import Span
from compiler_lab.report.document import Document

Cause = Literal[
    "float64",
    "autocast",
    "tf32",
    "loop",
    "small-batch",
    "wait",
    "mask",
    "copy",
    "loader",
    "python",
    "break",
    "eager",
    "recompile",
    "unused-gradients",
    "unused-weight-gradients",
    "repeated-work",
    "costly-call",
]


@dataclass
class Finding:
    cause: Cause
    span: Span | None  # The user's line. None stands for the one that called the compiled code.
    spent: float  # Seconds a step that the cause takes now,
    saves: float  # and an estimate of what the remedy would save.
    module: str = ""
    change: str = ""  # The name of the trial that measures it.
    count: int = 0  # Of turns, rows or recompiles.
    detail: str = ""  # Which of the cause's remedies it is.
    operation: str = ""
    index: int = 0  # Which break or recompile.
    least_share: float = 0.1  # Of a step. A smaller saving is not worth the edit. With 0, it is a waste in any case.


@dataclass
class Facts:
    document: Document
    segments: list[Segment]
    recompiles: list[Recompile]  # As capture recorded those of the document.
    graphs: list[Graph]
    steps: Steps
    syntax: Syntax
    caller: Span | None  # The line that called the compiled code.
    bandwidth: float = 2e10  # Bytes a second. Until they have been measured, these are a small CPU's.
    arithmetic: float = 1e11

    @property
    def on_gpu(self) -> bool:
        return any(graph.device.type == "cuda" for graph in self.graphs)

    @property
    def operations(self) -> Iterator[Operation]:
        return (op for graph in self.graphs for op in graph.operations)

    @property
    def in_graphs(self) -> float:
        return sum(graph.seconds for graph in self.graphs)

    @property
    def host(self) -> dict[Activity, float]:
        """A step's time outside its graphs. The guards of a first call say nothing of later ones."""
        left_out = {*NOT_THE_STEPS, "graph"} | (set() if self.steps.steady else {"guards"})
        left_out |= {"backward"} if any(graph.backwards for graph in self.graphs) else set()
        return {activity: seconds for activity, seconds in self.steps.seconds.items() if activity.kind not in left_out}

    @property
    def seconds(self) -> float:
        """Of a steady step, as the program would take without the explorer."""
        real = sum(seconds for activity, seconds in self.steps.seconds.items() if activity.kind not in NOT_THE_STEPS)
        if self.steps.steady:
            return max(real, self.in_graphs)
        return sum(self.host.values()) + self.in_graphs

    def least(self, moved: float, flops: float) -> float:
        return max(moved / self.bandwidth, flops / self.arithmetic)

    def take_times(self) -> None:
        """Replays say how the graphs' time divides. On a CPU, steady steps of the real run say how much there is."""
        timing, steps = self.document.timing, self.steps
        real = {activity.segment: seconds for activity, seconds in steps.seconds.items() if activity.kind == "graph"}
        trained = sum(real.get(id(graph.segment), 0.0) * graph.backwards for graph in self.graphs)
        for graph in self.graphs:
            graph.count_backwards(self.document.segments[graph.index].backward_calls or 0)
            forward = real.get(id(graph.segment), 0.0)
            backward = steps.spent("backward") * forward * graph.backwards / trained if trained else 0.0
            if not graph.take_replay(self.document, [m for m in timing.measurements if m.segment == graph.index]):
                graph.share_out(forward, backward)
                continue
            has_backward = any(op.backward for op in graph.operations)
            if steps.steady and not self.on_gpu and graph.seconds:
                graph.scale((forward + backward * has_backward) / graph.seconds)
            if not has_backward:
                graph.fill_in_backward(backward)
        rates = (step.flops / step.median_us * 1e6 for step in timing.measurements if step.median_us)
        self.bandwidth = timing.peak_bandwidth or self.bandwidth
        self.arithmetic = max(timing.peak_arithmetic or self.arithmetic, *rates, 0.0)
