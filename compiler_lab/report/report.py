"""`Report`: what a user holds. It is a view of a document, plus the live objects if it was made in this process."""

from __future__ import annotations

import json
import math
import os
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from compiler_lab.report import codec, colours, packing, pages, text
from compiler_lab.report.chrome_trace import chrome_trace
from compiler_lab.report.collect import reread_kernels
from compiler_lab.report.comparison import compare
from compiler_lab.report.digest import Digest, digests
from compiler_lab.report.document import (
    MIME_TYPE,
    VERSION,
    Advice,
    Break,
    Comparison,
    Document,
    Measurement,
    Output,
    Profile,
    Progress,
    Recompile,
    Trial,
)
from compiler_lab.report.privacy import censor_for
from compiler_lab.report.questions import why_not_fused
from compiler_lab.report.strings import Concealer
from compiler_lab.report.verdict import judge

if TYPE_CHECKING:
    from torch.fx import GraphModule

    from compiler_lab.capture.history import Segment
    from compiler_lab.options import Options
    from compiler_lab.report.journal import Journal
    from compiler_lab.report.stopwatch import Stopwatch


@dataclass(frozen=True)
class Graph:
    name: str
    calls: int
    stages: dict[str, str] = field(repr=False)  # Each stage's printed form, by its name.
    fx: GraphModule | None = field(repr=False)  # None in a report that was loaded.


@dataclass(frozen=True)
class Kernel:
    name: str
    language: str
    phase: str
    runs: bool
    source: str = field(repr=False)
    lines: set[tuple[str, int]] = field(repr=False)
    assembly: dict[str, str] = field(repr=False)


class Adviser(Protocol):
    """See `advice/adviser.py`."""

    @property
    def is_trying(self) -> bool: ...
    def refresh(self, now: bool = False) -> None: ...
    def ask(self, name: str) -> Trial: ...
    def ask_for_the_advice(self, only_quick: bool) -> None: ...
    def advance(self, seconds: float) -> None: ...
    def stop(self) -> None: ...


class Report:
    """Everything that one compilation did, from `explain`, `watch`, `report_of`, `load` or `%%compile -o NAME`."""

    def __init__(
        self,
        document: Document,
        result: Any = None,
        segments: Sequence[Segment] = (),
        stopwatch: Stopwatch | None = None,
    ) -> None:
        self.result = result
        self._document = document
        self._segments = segments
        self._notes_of_graphs = _notes_of(segments)
        self._stopwatch = stopwatch
        self._other = Report(document.other) if document.other else None
        self._options: Options | None = None  # What our compiler was given, in a report that holds inputs.
        self._journal: Journal | None = None  # The calls that it made, likewise.
        self._adviser: Adviser | None = None
        self._has_advised = False
        self._compared: tuple[Digest, Digest] | None = None

    @property
    def other(self) -> Report | None:
        """Under `engine="both"`, the report of `torch.compile`."""
        return self._other

    @property
    def graphs(self) -> list[Graph]:
        return [
            Graph(
                segment.name,
                segment.calls,
                {stage.name: "".join(f"{line.text}\n" for line in stage.lines) for stage in segment.graph.stages},
                self._segments[index].fx if self._segments else None,
            )
            for index, segment in enumerate(self._document.segments)
            if segment.graph
        ]

    @property
    def kernels(self) -> list[Kernel]:
        places, origins = self._document.places, self._document.origins
        return [
            Kernel(
                kernel.name,
                kernel.language,
                kernel.phase,
                kernel.runs,
                "".join(f"{line.text}\n" for line in kernel.text),
                {(places[at].filename, places[at].line) for origin in kernel.origins for at in origins[origin].stack},
                dict(kernel.assembly),
            )
            for kernel in self._document.kernels
        ]

    @property
    def breaks(self) -> list[Break]:
        return list(self._document.breaks)

    @property
    def recompiles(self) -> list[Recompile]:
        return list(self._document.recompiles)

    @property
    def library_calls(self) -> list[str]:
        return [name for graph in self._document.graphs for name in graph.library_calls]

    @property
    def fallbacks(self) -> list[str]:
        return [name for graph in self._document.graphs for name in graph.fallbacks]

    @property
    def errors(self) -> list[str]:
        return list(self._document.errors)

    @property
    def notes(self) -> list[str]:
        """Whatever else ran eagerly or may differ from eager, and why."""
        return list(self._document.notes)

    @property
    def timings(self) -> list[Measurement]:
        """What has been measured so far."""
        return list(self._document.timing.measurements)

    def measure(self, seconds: float = 5.0) -> list[Measurement]:
        """Replay the graphs on their recorded inputs for up to about `seconds`, and return `timings`."""
        if self._stopwatch is None:
            raise ValueError("This report holds no inputs to replay. Reports from explain() and %%compile do.")
        self._stopwatch.advance(seconds)
        if self._adviser:
            self._adviser.refresh(now=self._stopwatch.finished or seconds >= 1)
        self._compare()
        return self.timings

    @property
    def advice(self) -> list[Advice]:
        """What to change, ranked by saving. A live report first replays its graphs, and tries the best three."""
        if self._adviser and self._stopwatch and not self._has_advised:
            self.measure()
            self._adviser.ask_for_the_advice(only_quick=True)
            self._adviser.advance(math.inf)
            self._has_advised = self._stopwatch.finished
        return list(self.profile.advice) if self.profile else []

    @property
    def profile(self) -> Profile | None:
        """A step's timeline, its time by line and by module, its limits and its memory, as measured so far."""
        return self._document.profile

    def try_it(self, change: str | Advice) -> Trial:
        """Measure one of `profile.trials`, such as "autocast", on copies. The program itself is not changed."""
        if self._adviser is None:
            raise ValueError("This report holds no inputs to try a change on. Reports from explain() and %%compile do.")
        if isinstance(change, Advice) and not change.change:
            raise ValueError("This advice cannot be tried on a graph. Make the edit, and compare the two runs.")
        trial = self._adviser.ask(change.change if isinstance(change, Advice) else change)
        self._adviser.advance(math.inf)
        return trial

    def chrome_trace(self) -> str:
        """The timeline as JSON that Perfetto opens."""
        return chrome_trace(self._document)

    def why_not_fused(self, a: str, b: str) -> str:
        """Why two things are not in one kernel: variables, prims, fusion groups, kernels, or lines as "model.py:14"."""
        return why_not_fused(self._document, self._segments, a, b)

    def to_json(self) -> str:
        return self._json(replace(self._document, comparison=self._shared_comparison))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `.json`, or one `.html` page that needs no network."""
        path = Path(path)
        check_suffix(path)
        content = self.to_json()
        if path.suffix.lower() == ".html":
            if pages.bundle("page.js") is None:
                warnings.warn("The viewer is not built, so the page is a summary. Run `make extension`.", stacklevel=2)
            content = pages.page(codec.loads(content), packing.pack(content))
        path.write_text(content, encoding="utf-8", errors="backslashreplace")

    def __repr__(self) -> str:
        return text.summary(self._outline())

    def _compare_with(self, document: Document) -> None:
        """With the other engine, or else with an earlier run. It is kept up to date as times come in."""
        ours, theirs = digests(self._document, document)
        vars(self).pop("_concealer", None)
        self._compared = (ours, theirs) if document is self._document.other else (theirs, ours)
        self._compare()

    def _compare(self) -> None:
        if self._compared:
            self._document.comparison = compare(*self._compared)
            self._document.verdict = judge(self._document)

    def _reread(self) -> None:
        """After a kernel has been edited or put back: its text, its graph's notes and every time are out of date."""
        document, before = self._document, self._notes_of_graphs
        self._notes_of_graphs = _notes_of(self._segments)
        document.notes = [note for note in document.notes if note in self._notes_of_graphs or note not in before]
        document.notes += [note for note in self._notes_of_graphs if note not in before]
        reread_kernels(document, self._segments)
        if self._stopwatch:
            self._stopwatch.restart()
        if self._adviser:
            self._adviser.refresh(now=True)
        document.verdict = judge(document)
        if self._compared:
            self._compare_with(next(each.document for each in self._compared if each.document is not document))
        vars(self).pop("_packed", None)

    # What leaves the process.

    @cached_property
    def _concealer(self) -> Concealer:
        shown = [document for document in (self._document, self._document.other) if document]
        return Concealer(shown, (digest.document for digest in self._compared or ()))

    @property
    def _shared_comparison(self) -> Comparison | None:
        """That with the run before holds lines that have since been deleted, so it is shared only when asked for."""
        comparison = self._document.comparison
        return comparison if comparison and (comparison.kind != "runs" or "compare" in self._document.show) else None

    def _live_comparison(self) -> Any:
        return self._document.comparison and codec.encode(self._document.comparison, censor_for(self._document))

    def _json(self, document: Document) -> str:
        document = self._concealer.document(document)
        colours.paint(document)
        return codec.dumps(document, censor_for(document))

    def _outline(self) -> Document:
        return self._concealer.document(replace(self._document.outline(), comparison=self._shared_comparison))

    @cached_property
    def _packed(self) -> str:
        """Packing a large model takes a second, so it is done once. What changes afterwards is in `_progress`."""
        shared = self._shared_comparison
        has_previous = self._document.comparison is not shared
        document = replace(self._document, comparison=shared, has_previous=has_previous, profile=None)
        return packing.pack(self._json(document))

    def _progress(self, state: str = "finished") -> str:
        document, other, concealer = self._document, self._document.other, self._concealer
        comparison = self._shared_comparison and concealer.comparison(self._shared_comparison)
        theirs = Progress(other.timing, concealer.verdict(other.verdict)) if other else None
        profile = document.profile and concealer.profile(document.profile)
        progress = Progress(document.timing, concealer.verdict(document.verdict), comparison, theirs, state, profile)
        return json.dumps(codec.encode(progress, censor_for(document)), separators=(",", ":"))

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        """Each front end shows the richest of these that it knows."""
        outline = codec.censored(self._outline(), censor_for(self._document))
        return {
            MIME_TYPE: asdict(Output(VERSION, self._packed, self._progress())),
            "text/html": pages.summary(outline),
            "text/plain": text.summary(outline),
        }


def _notes_of(segments: Sequence[Segment]) -> list[str]:
    return [note for segment in segments if segment.compiled for note in segment.compiled.notes]


def check_suffix(path: Path) -> None:
    if path.suffix.lower() not in (".json", ".html"):
        raise ValueError(f"Cannot save a report as {path.name!r}. The name must end in .json or .html.")


def load(path: str | os.PathLike[str]) -> Report:
    """Open a report that `Report.save` wrote, in either form. Nothing in the file is executed."""
    with open(path, "rb") as file:
        content = file.read(codec.MAX_BYTES + 1)
    try:
        packed = pages.packed_in(content)
        return Report(codec.loads(content if packed is None else packing.unpack(packed)))
    except codec.ReportError as error:
        raise codec.ReportError(f"{path}: {error}") from None
