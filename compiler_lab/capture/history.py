"""What capture has done for one compiled callable. Reports are made from this."""

from __future__ import annotations

from dataclasses import dataclass, field
from types import CodeType
from typing import TYPE_CHECKING, Any, Literal, Self

from compiler_lab.ir.origin import Span
from compiler_lab.pipeline.compiled import CompiledGraph

if TYPE_CHECKING:
    from torch.fx import GraphModule

    from compiler_lab.codegen.kernel import Kernel


class Aside(str):
    """A note that is listed, though there is nothing to do about it."""


class NoteAt(str):
    """A note on a line of source. A report calls the line by its own label, such as "line 7"."""

    span: Span
    text: str

    @classmethod
    def of(cls, span: Span, text: str) -> Self:
        note = cls(f"{span.filename}:{span.line}: {text}")
        note.span, note.text = span, text
        return note


class AsideAt(NoteAt, Aside):
    pass


class SecondRun(Aside):
    """A note on how the second engine was run, which bears on the comparison of the two."""


# What CPython does at a break: branch on a tensor, read its values, select by one, show something, or nothing.
Cause = Literal["branch", "value", "mask", "print", "asked", "other"]


@dataclass
class Break:
    """A place where capture stopped and CPython ran an instruction. Repeats are counted, not listed."""

    filename: str  # With `line`: the innermost frame that is the user's own, not a library's.
    line: int
    reason: str
    hint: str
    stack: tuple[Span, ...] = ()  # Every inlined frame, outermost first.
    instruction: str = ""
    live: dict[str, str] = field(default_factory=dict)  # Variable name -> a description such as "f32[8, 4]".
    count: int = 0
    cause: Cause = "other"
    kind: str = ""  # Another engine's own name for its cause.


ChangeKind = Literal[
    "size",  # Of a tensor's dimension.
    "rank",
    "dtype",  # Or the device.
    "layout",
    "gradient",  # Whether a tensor needs one.
    "mode",  # The grad mode, inference mode or autocast.
    "setting",  # Any other of PyTorch's.
    "training",  # A module's mode.
    "weights",  # That were frozen.
    "number",
    "value",  # Any other Python constant.
    "container",
    "attribute",  # One came or went.
    "type",
    "code",  # A function or a class.
    "identity",  # Which object it is, or which others are the same object.
    "hooks",
    "unknown",
]


@dataclass
class Change:
    """A guard that failed."""

    kind: ChangeKind
    reason: str  # The guard, with the old and the new value.
    # What the new code does with a size or a number: it takes "any", or it is fixed by the "option" `dynamic=False`,
    # by being a "weight's" size, by being "small" (0 or 1), or by the "program" itself. Empty where that is not known.
    outlook: Literal["", "any", "option", "weight's", "small", "program"] = ""


@dataclass
class Recompile:
    function: str
    filename: str
    line: int
    reason: str  # The guards that failed, with the old and the new values.
    changes: list[Change] = field(default_factory=list)
    dynamic: bool | None = None  # The option that it was compiled under.


@dataclass
class Segment:
    """One stretch of captured code: from a function's start or a break, to its return or the next break."""

    name: str
    original: CodeType  # The code of the outermost frame.
    rewritten: CodeType  # The code object that runs in its place.
    guards: list[str]
    fx: GraphModule | None = None  # None if the stretch has no tensor work. Nodes have `meta["origin"]`.
    compiled: CompiledGraph | None = None
    ends_in: Break | None = None
    resumes: Break | None = None
    stops_at: Span | None = None  # The user's line at which Python takes over, whether or not that is a break.
    inlined: list[CodeType] = field(default_factory=list)
    seconds: float = 0.0  # Spent in capture, without the back end.
    calls: int = 0
    user_kernels: list[Kernel] = field(default_factory=list)  # The user's own Triton kernels that the graph launches.
    inputs: tuple[Any, ...] | None = None  # The graph's latest inputs, held only under `History.keep_inputs`.
    guard_stacks: list[tuple[Span, ...]] = field(default_factory=list)  # Where capture was as it made each guard.
    strings: dict[str, bool] = field(default_factory=dict)  # Those in its guards, and whether each was used as a name.
    foreign_backwards: int = 0  # How often the backward ran, if another engine compiled it.
    backward_callers: set[Span] = field(default_factory=set)  # The lines that ran it, if an explorer followed the run.

    @property
    def backward_calls(self) -> int:
        return self.compiled.backward.calls if self.compiled and self.compiled.backward else self.foreign_backwards


@dataclass
class History:
    segments: list[Segment] = field(default_factory=list)  # In the order that they were compiled.
    breaks: list[Break] = field(default_factory=list)
    recompiles: list[Recompile] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # Anything else that ran eagerly or may differ, and why.
    errors: list[str] = field(default_factory=list)  # Faults of capture. A back end's are in its `CompiledGraph`.
    keep_inputs: bool = False
    trail: Any = None  # If an explorer is following the run: what times its segments and graphs.

    def restart_counts(self) -> None:
        for segment in self.segments:
            segment.calls = segment.foreign_backwards = 0
            segment.backward_callers.clear()
            if segment.compiled and segment.compiled.backward:
                segment.compiled.backward.calls = 0
        for stop in self.breaks:
            stop.count = 0
        if self.trail:
            self.trail.restart()
