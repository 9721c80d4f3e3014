"""What is kept of each frame that Dynamo compiles."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from compiler_lab.capture.history import History, Recompile, Segment
from compiler_lab.ir.listing import Line, Listing
from compiler_lab.pipeline.compiled import Stage
from compiler_lab.stock.graphs import Lineage
from compiler_lab.stock.inductor import Step
from compiler_lab.stock.messages import Refusal

STAGES = {  # By the names of our own stages that do the same job.
    "aten": (
        "ATen graph",
        "AOTAutograd's trace of the operators, with writes turned into new values. In training it has both passes.",
    ),
    "partition": (
        "Forward and backward",
        "The joint graph, cut in two. The forward returns its results, then what it saves for the backward.",
    ),
    "prims": (
        "Lowered graph",
        "The graph after Inductor's decompositions and patterns. Each node now becomes a loop or a library call.",
    ),
    "fuse": (
        "Fusion groups",
        "What Inductor's scheduler put in each kernel. On a CPU, one kernel may run several unfused loops in turn.",
    ),
    "plan": (
        "Calling code",
        "The Python that Inductor wrote to allocate buffers, launch the kernels and call the libraries.",
    ),
}


@dataclass
class Printed:
    """A stage's artifact. PyTorch goes on to change its graphs in place, so only their printed form is kept."""

    printed: Listing

    def listing(self) -> Listing:
        return self.printed


@dataclass(eq=False)
class Frame:
    id: str  # Dynamo's compile id.
    history: Recording
    segment: Segment
    root: CodeType  # The function's own code, where this frame resumes it after a break.
    namespace: dict[str, Any]
    ours: bool  # False if a `torch.compile` of the user's own compiled it.
    lineage: Lineage
    recompile: Recompile | None = None
    installed: dict[str, Any] = field(default_factory=dict)  # The globals that Dynamo made for it.
    is_generating: bool = False
    numbered: int = 0  # How many steps it has had.
    steps: list[Step] = field(default_factory=list)  # Of the graph that Inductor is working on.
    refusals: dict[tuple[str, str], Refusal] = field(default_factory=dict)  # Likewise.
    since: float = field(default_factory=time.perf_counter)

    def lap(self) -> float:
        before, self.since = self.since, time.perf_counter()
        return self.since - before

    def add_stage(self, name: str, listing: Listing, seconds: float = 0.0, backward: bool = False) -> None:
        assert self.segment.compiled is not None
        title, summary = STAGES[name]
        if backward:
            name, title = f"backward_{name}", f"Backward {title.lower()}"
        stages = self.segment.compiled.stages
        if earlier := next((stage for stage in stages if stage.name == name), None):  # As when DDP splits a graph.
            earlier.artifact = Printed(Listing(listing.language, earlier.artifact.listing().lines + listing.lines))
            earlier.seconds += seconds
        else:
            stages.append(Stage(name, title, summary, Printed(listing), seconds))

    def mark_unavailable(self, name: str, why: str) -> None:
        assert self.segment.compiled is not None
        if not any(stage.name == name for stage in self.segment.compiled.stages):
            self.add_stage(name, Listing("text", (Line(f"# Unavailable: {why}"),)))


@dataclass(eq=False)
class Recording(History):
    """The history of one callable under `torch.compile`.

    Only the frames of `own_code`, which is a cell's, outlive a session. All other code is shared with the user's own
    compiled functions, so its frames are wiped and compile again.
    """

    own_code: CodeType | None = None
    in_graphs: float = 0.0  # Seconds.
    frames: list[Frame] = field(default_factory=list)
    sizes_seen: dict[Any, Any] = field(default_factory=dict)  # From which Dynamo decides to make a size symbolic.

    def keeps(self, frame: Frame) -> bool:
        return frame.ours and frame.root is self.own_code

    def restart_counts(self) -> None:
        from torch._dynamo.convert_frame import input_codes

        was_reset = self.own_code is None or self.own_code not in input_codes
        self.frames = [frame for frame in self.frames if self.keeps(frame) and not was_reset]
        self.segments = [frame.segment for frame in self.frames]
        self.recompiles = [frame.recompile for frame in self.frames if frame.recompile]
        self.breaks = [stop for stop in self.breaks if any(stop is segment.ends_in for segment in self.segments)]
        super().restart_counts()

    def count_breaks(self) -> None:
        """Only a graph's calls can be counted. A break in a callee ends its callers' frames too, but is one break."""
        for stop in self.breaks:
            calls: dict[int, int] = {}
            for frame in self.frames:
                if frame.segment.ends_in is stop:
                    calls[id(frame.root)] = calls.get(id(frame.root), 0) + frame.segment.calls
            stop.count = max(1, *calls.values(), 0)

    def note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def fail(self, error: str) -> None:
        if error not in self.errors:
            self.errors.append(error)
