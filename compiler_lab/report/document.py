"""The report's data model. It is the saved format too: each class is a JSON object, and each field a key.

What a release has saved must open in every later one. So a field may be added if it has a default, and
none may be renamed, removed or given another meaning without raising `VERSION` and converting older files
as they load. `docs/report-format.md` is the reference, and the viewer's copy is generated from this file:
run `python extension/generate_document.py` after a change.

Nothing here belongs to one engine: a stage is a title and some lines, whichever compiler made it.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

FORMAT = "compiler-lab-report"
VERSION = 1
MIME_TYPE = "application/vnd.compiler-lab.report+json"


@dataclass(frozen=True, slots=True)
class Place:
    filename: str
    line: int
    function: str = ""


@dataclass(frozen=True, slots=True)
class Origin:
    stack: tuple[int, ...]  # Indices into `Document.places`, outermost first.
    module: str = ""
    variable: str = ""
    operation: str = ""  # What the program calls it, such as "batch_norm".
    backward: bool = False  # It is the derivative of what the program does there.


@dataclass(slots=True)
class Line:
    """One line of a stage. Ids are unique within a segment, but lines that make up one thing share theirs."""

    text: str
    id: str = ""
    inputs: tuple[str, ...] = ()  # Ids in the same stage.
    parents: tuple[str, ...] = ()  # Ids in an earlier stage.
    origins: tuple[int, ...] = ()  # Indices into `Document.origins`.
    mark: str = ""  # In bytecode: "added", "removed", "absorbed" or "heading".
    colours: str = ""  # See `colours.py`.
    operator: str = ""  # Of a graph's node, such as "add".
    elements: int = 0  # Of its result, roughly.


@dataclass(slots=True)
class SourceLine:
    number: int
    text: str
    plain: bool = False  # Set-up, which ran as plain Python.
    colours: str = ""


@dataclass
class SourceFile:
    """A cell or script in full, or the functions of another file that capture went through."""

    name: str
    label: str
    library: bool = False
    lines: list[SourceLine] = field(default_factory=list)
    is_cell: bool = False  # Of a notebook, where an explorer can edit it.


@dataclass
class Stage:
    name: str
    title: str
    summary: str = ""
    language: str = "text"
    seconds: float = 0.0
    lines: list[Line] = field(default_factory=list)
    target: str = ""  # The absent GPU that it was made for. Empty for a stage of what runs.


@dataclass
class Kernel:
    name: str
    language: str
    text: list[Line] = field(default_factory=list)
    groups: tuple[str, ...] = ()
    origins: tuple[int, ...] = ()
    phase: str = "forward"
    runs: bool = True
    target: str = "cpu"
    assembly: dict[str, str] = field(default_factory=dict)
    launch: dict[str, int] = field(default_factory=dict)  # On a GPU: its "warps" and its number of "programs".
    structure: str = ""  # Equal for two kernels that were generated from the same loops, whatever their names.


@dataclass
class Decision:
    outcome: str
    rule: str
    reason: str
    nodes: tuple[str, ...] = ()
    bytes_saved: int = 0


@dataclass
class MemoryStep:
    id: str  # Of a launch or library call.
    bytes: int = 0  # In buffers that are in use while it runs.


@dataclass
class Graph:
    stages: list[Stage] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)
    user_kernels: list[Kernel] = field(default_factory=list)  # Triton that the user wrote, and the graph launches.
    decisions: list[Decision] = field(default_factory=list)
    library_calls: list[str] = field(default_factory=list)
    fallbacks: list[str] = field(default_factory=list)
    generated: bool = False  # Whether generated code is what ran.
    memory: list[MemoryStep] = field(default_factory=list)

    @property
    def own_stages(self) -> list[Stage]:
        """Those of what runs."""
        return [stage for stage in self.stages if not stage.target]


@dataclass
class Segment:
    """A stretch of captured code, from a function's start or a break to its return or the next break."""

    name: str
    filename: str
    line: int
    calls: int = 0
    seconds: float = 0.0
    guards: list[str] = field(default_factory=list)
    bytecode: list[Line] = field(default_factory=list)
    resumes: int | None = None  # With `ends_in`: an index into `Document.breaks`.
    ends_in: int | None = None
    graph: Graph | None = None
    guard_origins: list[tuple[int, ...]] = field(default_factory=list)  # For each guard, or else empty.
    backward_calls: int | None = None  # How often autograd ran the graph's backward, where that is known.
    backward_from: tuple[int, ...] = ()  # Indices into `Document.origins`: the lines that ran that backward.
    shapes: str = ""  # Of the latest call's inputs, without the parameters. That is the call that is timed.


@dataclass
class Fix:
    """Source that would avoid a break: `after` replaces `before`, which begins at `line` of the break's file."""

    line: int
    before: str
    after: str
    caveat: str = ""


@dataclass
class Break:
    filename: str
    line: int
    reason: str
    hint: str = ""
    stack: tuple[int, ...] = ()  # Indices into `Document.places`.
    instruction: str = ""
    live: dict[str, str] = field(default_factory=dict)
    count: int = 0
    fix: Fix | None = None
    seconds: float = 0.0  # That the real run spent at it, all `count` times together. Zero where that is not known.


@dataclass
class Change:
    """One of the things that had changed when a function was compiled again."""

    kind: str  # One of `capture.history.ChangeKind`.
    reason: str
    cause: str
    remedy: str


@dataclass
class Recompile:
    """`reason`, `cause` and `remedy` sum up its `changes`."""

    function: str
    filename: str
    line: int
    reason: str
    cause: str = ""
    remedy: str = ""
    changes: list[Change] = field(default_factory=list)


@dataclass
class Measurement:
    segment: int
    id: str  # Of a launch or library call, or "compiled" or "eager" for the whole graph.
    name: str
    kind: str  # "kernel", "library", "fallback" or "graph".
    median_us: float
    spread_us: float = 0.0
    bytes: int = 0
    flops: int = 0  # Arithmetic operations, where they are known.
    calls: int | None = None  # How often the real run did this. None stands for its segment's `calls`.
    unfused_bytes: int = 0  # For "compiled": what the kernels of one call would move with fusion switched off.
    origins: tuple[int, ...] = ()  # Of each captured operation that it does work for. Views do none.


@dataclass
class Timing:
    device: str = ""
    peak_bandwidth: float = 0.0  # Bytes a second, measured.
    peak_arithmetic: float = 0.0  # Operations a second of a large matrix product, measured.
    arithmetic_type: str = ""  # That product's dtype.
    busy: bool = False  # The CPU's threads were kept waiting, so no speed is claimed.
    expected: int = 0  # How many measurements there will be when all are in.
    measurements: list[Measurement] = field(default_factory=list)
    total_us: float = 0.0  # Of all the real run's calls of the graphs. Every share is a share of this.


@dataclass
class Run:
    """Where the wall-clock time of the real run went. `compiling`, `compiled` and `waiting` are parts of `seconds`."""

    seconds: float = 0.0
    compiling: float = 0.0
    compiled: float = 0.0  # In compiled code: guards, graphs and the Python at their breaks.
    waiting: float = 0.0  # For a loop's next item.
    iterations: int = 0
    outcome: str = "finished"  # Or "running", "interrupted" or "raised".


@dataclass
class Advice:
    text: str
    evidence: str = ""  # The name of the pane that shows why.
    index: int = 0  # Which break, recompile, measurement or piece of advice.
    cause: str = ""  # One of `advice.facts.Cause`. Empty for a remark, which saves nothing.
    filename: str = ""  # With `line`: the user's own.
    line: int = 0
    module: str = ""
    saves: float = 0.0  # Seconds a step.
    measured: bool = False  # By a trial on a quiet machine. Otherwise `saves` is an estimate.
    change: str = ""  # The name of that trial.


@dataclass
class Trial:
    """A change that can be tried on the captured graphs. Times are of those graphs in one step."""

    change: str
    title: str = ""
    filename: str = ""  # With `fixes`: the edit that makes the change for good, if there is a plain one.
    fixes: list[Fix] = field(default_factory=list)
    state: str = ""  # Once it is asked for: "running", "done", "failed" or "stopped".
    problem: str = ""
    before: float = 0.0
    after: float = 0.0
    measured: bool = False  # The machine was not busy.
    peak_before: int = 0  # Bytes. Zero where that is not known.
    peak_after: int = 0
    distance: float = 0.0  # The largest change in a result, as a share of that result's largest value.


@dataclass
class Interval:
    kind: str  # One of `activity.Kind`, or "kernel".
    start: float = 0.0  # From the step's beginning.
    seconds: float = 0.0
    filename: str = ""
    line: int = 0
    name: str = ""  # Of a kernel or a library call,
    segment: int | None = None
    id: str = ""  # and its id in that segment.

    @property
    def end(self) -> float:
        return self.start + self.seconds


@dataclass
class LineTime:
    kind: str
    seconds: float = 0.0
    filename: str = ""
    line: int = 0


@dataclass
class Limit:
    """The time that some work takes in a step, and the least that it needs, split by which of the two binds it."""

    name: str = ""
    filename: str = ""
    line: int = 0
    seconds: float = 0.0
    for_memory: float = 0.0
    for_arithmetic: float = 0.0
    bytes: float = 0.0
    flops: float = 0.0
    index: int = 0  # Of one of its measurements.

    @property
    def least(self) -> float:
        return self.for_memory + self.for_arithmetic


@dataclass
class ModuleCost:
    """With all the modules inside it."""

    module: str
    forward: Limit = field(default_factory=Limit)
    backward: Limit = field(default_factory=Limit)
    operations: int = 0
    alive: int = 0  # Bytes that it made, and that are alive at the peak.


@dataclass
class Alive:
    role: str  # "weight", "input", "saved", "gradient", "result" or "temporary".
    bytes: int = 0
    filename: str = ""
    line: int = 0


@dataclass
class Profile:
    """Where a step's time and memory go, and what would help. Times are seconds a step."""

    seconds: float = 0.0  # Without compiling, set-up and the explorer's own work.
    steps: int = 0  # How many steady ones the figures are from. With none, they are from a first call.
    host: list[Interval] = field(default_factory=list)  # These three lanes are of one step.
    device: list[Interval] = field(default_factory=list)
    idle: list[Interval] = field(default_factory=list)
    is_traced: bool = False  # The device's lane is the profiler's, and was not laid out from replayed times.
    lines: list[LineTime] = field(default_factory=list)
    limit: Limit = field(default_factory=Limit)
    kernels: list[Limit] = field(default_factory=list)  # By the time that could be saved.
    modules: list[ModuleCost] = field(default_factory=list)  # Each after its parent.
    alive: list[Alive] = field(default_factory=list)  # At the peak.
    advice: list[Advice] = field(default_factory=list)  # By saving.
    trials: list[Trial] = field(default_factory=list)


@dataclass
class Verdict:
    headline: str = ""
    detail: str = ""
    tone: str = "plain"  # Or "good" or "warning".
    advice: list[Advice] = field(default_factory=list)
    noisy: bool = False  # The times vary too much to say anything of their differences.


@dataclass
class Figure:
    name: str
    unit: str = "count"  # Or "bytes" or "seconds".
    first: float | None = None  # None where it has not been measured.
    second: float | None = None
    change: str = "same"  # The second is "more" or "less", or the difference is "noise" or "unmeasured".


@dataclass
class Item:
    kind: str  # "break", "kernel", "library" or "eager".
    text: str  # A break's reason, or a name.
    operations: str = ""  # What a kernel fuses.
    count: int = 1
    change: str = ""  # "came" or "went".


@dataclass
class Side:
    items: list[Item] = field(default_factory=list)
    microseconds: float = 0.0  # A step's time is split evenly among its lines.


@dataclass
class ComparedLine:
    filename: str
    line: int
    label: str = ""
    text: str = ""
    was: str = ""  # Its text in the first run, if it has been edited.
    removed: bool = False  # Only the first run has it.
    sides: list[Side] = field(default_factory=list)


@dataclass
class Comparison:
    kind: str = "runs"  # Or "engines".
    labels: tuple[str, ...] = ()  # Of the two sides.
    headline: str = ""
    figures: list[Figure] = field(default_factory=list)
    lines: list[ComparedLine] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass
class Strings:
    """What `strings.py` needs in order to tell the program's text from its data. This is never saved."""

    values: set[str] = field(default_factory=set)  # Every string that capture read or worked out.
    names: set[str] = field(default_factory=set)  # Those that were looked up as attributes, globals or submodules.
    code: set[str] = field(default_factory=set)  # The identifiers and literals of the captured code.
    files: list[str] = field(default_factory=list)  # The whole text of the files that it is in.
    inputs: set[str] = field(default_factory=set)  # The names of the graphs' inputs.


@dataclass
class Document:
    engine: str = "lab"  # Or "torch".
    title: str = ""
    settings: dict[str, str] = field(default_factory=dict)  # Options and versions.
    verdict: Verdict = field(default_factory=Verdict)
    files: list[SourceFile] = field(default_factory=list)
    places: list[Place] = field(default_factory=list)
    origins: list[Origin] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)
    breaks: list[Break] = field(default_factory=list)
    recompiles: list[Recompile] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    run: Run | None = None
    timing: Timing = field(default_factory=Timing)
    profile: Profile | None = None
    show: tuple[str, ...] = ()  # The panes to open with. By default the explorer chooses.
    nothing_compiled: str = ""  # Why there is no graph, where that is known.
    keep_with: str = ""  # A line of code that compiles the same thing outside the explorer.
    order: list[int] = field(default_factory=list)  # Indices into `segments`, as they ran, where that is known.
    other: Document | None = None  # The second engine's report on the same code. It has no `other` of its own.
    comparison: Comparison | None = None  # With `other`, or with the run before.
    has_previous: bool = False  # The comparison with the run before is not here, but a live kernel has it.
    strings: Strings | None = field(default=None, repr=False, metadata={"saved": False})  # None once it is loaded.

    @property
    def graphs(self) -> list[Graph]:
        return [segment.graph for segment in self.segments if segment.graph]

    @property
    def used_segments(self) -> dict[int, Segment]:
        """Those with a graph, without what an earlier run of the cell compiled and this one did not call."""
        every = {index: segment for index, segment in enumerate(self.segments) if segment.graph}
        return {index: segment for index, segment in every.items() if segment.calls} or every

    @property
    def reached_breaks(self) -> list[Break]:
        """Likewise. A run that ends at a break, or is still at it, has not counted that one yet."""
        ends = {segment.ends_in for segment in self.segments if segment.calls}
        return [stop for index, stop in enumerate(self.breaks) if stop.count or index in ends or not ends]

    @property
    def kernels(self) -> list[Kernel]:
        return [kernel for graph in self.graphs for kernel in graph.kernels]

    def calls_of(self, measurement: Measurement) -> int:
        return self.segments[measurement.segment].calls if measurement.calls is None else measurement.calls

    def outline(self) -> Document:
        """The same without the stages and the source, which are nearly all of its size."""
        segments = [
            replace(s, guards=[], guard_origins=[], bytecode=[], graph=s.graph and replace(s.graph, stages=[]))
            for s in self.segments
        ]
        files = [replace(file, lines=[]) for file in self.files]
        profile = self.profile and Profile(self.profile.seconds, advice=self.profile.advice)
        return replace(self, segments=segments, files=files, origins=[], other=None, profile=profile)

    def label(self, filename: str, line: int) -> str:
        """Such as "model.py:14"."""
        name = next((file.label for file in self.files if file.name == filename), filename)
        return f"line {line}" if name == "Cell" else f"{name}:{line}"


@dataclass
class Progress:
    """What changes after a report has been shown. It takes the place of the same keys in the report."""

    timing: Timing = field(default_factory=Timing)
    verdict: Verdict = field(default_factory=Verdict)
    comparison: Comparison | None = None
    other: Progress | None = None
    state: str = ""  # Of the timing: "running", "paused" or "finished".
    profile: Profile | None = None


@dataclass
class Output:
    """What a cell's output holds under `MIME_TYPE`."""

    version: int
    packed: str  # The report. See `packing.py`.
    progress: str  # As JSON text.
    channel: str = ""  # The name of the widget that connects it to a live kernel.
