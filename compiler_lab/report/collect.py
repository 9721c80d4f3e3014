"""From what the compiler recorded to a document: live objects in, plain data out."""

from __future__ import annotations

import linecache
import platform
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import CodeType

import torch

from compiler_lab.aten.libraries import USERS_KERNEL
from compiler_lab.capture import history as captured
from compiler_lab.capture.guarding.sources import identifiers_of, spell, strings_in
from compiler_lab.capture.semantics.triton_kernels import launched_by
from compiler_lab.codegen.kernel import Kernel
from compiler_lab.fuse.steps import Call
from compiler_lab.fuse.work import AS_COMPILED, Symbols, value_of
from compiler_lab.ir.decisions import Decision
from compiler_lab.ir.listing import Listing
from compiler_lab.ir.origin import Origin
from compiler_lab.options import Options, __version__
from compiler_lab.pipeline.compiled import CompiledGraph, Stage
from compiler_lab.report import bytecode_diff
from compiler_lab.report import document as doc
from compiler_lab.report.fixes import needs_gradients, suggest_fix
from compiler_lab.report.fx_listing import fx_listing, type_text
from compiler_lab.report.memory import memory_steps
from compiler_lab.report.previews import add_preview, previewed
from compiler_lab.report.remedies import in_words
from compiler_lab.report.replay import ForeignGraph
from compiler_lab.report.sources import Program, Sources
from compiler_lab.report.trail import order_of
from compiler_lab.runtime.garbage import without_collections
from compiler_lab.timing import symbols_in

_FX_SUMMARY = (
    "The tensor operations that capture recorded, in PyTorch's own words. "
    "Python's calls, loops and modules have been flattened away."
)


@without_collections()
def collect(
    histories: Sequence[captured.History], settings: Mapping[str, object], program: Program | None, engine: str = "lab"
) -> doc.Document:
    """The document's segments are those of the histories, in order."""
    collector = _Collector(Sources(program))
    document = collector.document
    for history in histories:
        collector.add(history)
    document.engine, document.settings, document.order = engine, _settings(settings), order_of(histories)
    document.files = collector.sources.files()
    document.strings = _strings(histories, document)
    document.notes = list(dict.fromkeys(_with_label(note, collector.sources, document) for note in document.notes))
    document.places, document.origins = list(collector.sources.places), list(collector.sources.origins)
    return document


def reread_kernels(document: doc.Document, segments: Sequence[captured.Segment]) -> None:
    collector = _Collector(Sources(None))
    collector.sources.places = {place: index for index, place in enumerate(document.places)}
    collector.sources.origins = {origin: index for index, origin in enumerate(document.origins)}
    for shown, segment in zip(document.segments, segments, strict=True):
        if shown.graph and segment.compiled:
            shown.graph.kernels = collector.kernels(segment.compiled)
    document.places, document.origins = list(collector.sources.places), list(collector.sources.origins)


def compile_seconds(segment: captured.Segment) -> float:
    return segment.seconds + sum(stage.seconds for stage in (segment.compiled.all_stages if segment.compiled else ()))


class _Collector:
    def __init__(self, sources: Sources) -> None:
        self.document = doc.Document()
        self.sources = sources
        self._breaks: dict[tuple[str, int, str], int] = {}
        self._disassembled: set[CodeType] = set()

    def add(self, history: captured.History) -> None:
        self._needs_gradients = needs_gradients(history)
        self.document.notes += history.notes
        self.document.errors += history.errors
        for stop in history.breaks:
            listed = self.document.breaks[self._break(stop)]
            listed.count += stop.count
            listed.seconds += history.trail.seconds.get(id(stop), 0.0) if history.trail else 0.0
        for recompile in history.recompiles:
            self.document.recompiles.append(in_words(recompile, self.sources.keep(recompile.filename, recompile.line)))
        self.document.segments += map(self._segment, history.segments)

    def _break(self, stop: captured.Break) -> int:
        """One function may break in the same way under several histories. It is listed once."""
        key = (self.sources.keep(stop.filename, stop.line), stop.line, stop.reason)
        if key not in self._breaks:
            self._breaks[key] = len(self.document.breaks)
            stack = tuple(map(self.sources.place, stop.stack))
            fix = suggest_fix(self.sources.text_of(key[0]), stop.line, stop.cause, self._needs_gradients)
            self.document.breaks.append(doc.Break(*key, stop.hint, stack, stop.instruction, dict(stop.live), fix=fix))
        return self._breaks[key]

    def _segment(self, segment: captured.Segment) -> doc.Segment:
        code = segment.original
        bytecode = bytecode_diff.diff(code, segment.rewritten, self.sources)
        for inlined in segment.inlined:
            if inlined not in self._disassembled:
                self._disassembled.add(inlined)
                self.sources.keep_function(inlined)
                bytecode += bytecode_diff.absorbed(inlined, self.sources)
        return doc.Segment(
            segment.name,
            self.sources.keep_function(code),
            code.co_firstlineno,
            segment.calls,
            segment.seconds,
            list(segment.guards),
            bytecode,
            resumes=self._break(segment.resumes) if segment.resumes else None,
            ends_in=self._break(segment.ends_in) if segment.ends_in else None,
            graph=self._graph(segment, segment.fx) if segment.fx else None,
            guard_origins=[self.sources.origin_indices([Origin(s)] * bool(s)) for s in segment.guard_stacks],
            backward_calls=segment.backward_calls,
            backward_from=self.sources.origin_indices(Origin((s,)) for s in sorted(segment.backward_callers, key=str)),
            shapes=_shapes(segment.inputs or ()),
        )

    def _graph(self, segment: captured.Segment, fx: torch.fx.GraphModule) -> doc.Graph:
        compiled, users = segment.compiled, segment.user_kernels
        executable = compiled and compiled.executable
        symbols = symbols_in(executable, segment.inputs) if executable and segment.inputs else AS_COMPILED
        graph = doc.Graph([self._stage("fx", "FX graph", _FX_SUMMARY, 0.0, fx_listing(fx))])
        graph.user_kernels = [self._kernel(replace(kernel, groups=_launches_of(kernel, compiled))) for kernel in users]
        if compiled:
            graph.stages += self._stages(compiled.stages)
            graph.kernels, graph.decisions = self.kernels(compiled, symbols), _decisions(compiled.decisions)
            if preview := compiled.preview:
                add_preview(graph, preview.target, self._stages(preview.stages), _decisions(preview.decisions))
            graph.library_calls, graph.fallbacks = list(compiled.library_calls), list(compiled.fallbacks)
            graph.generated = bool(compiled.executable or (isinstance(compiled, ForeignGraph) and compiled.generated))
            graph.memory = memory_steps(
                compiled, symbols, backward=segment.backward_calls > 0 or segment.inputs is None
            )
            self.document.notes += compiled.notes
            self.document.errors += compiled.errors
        return graph

    def _stages(self, stages: list[Stage]) -> list[doc.Stage]:
        return [self._stage(x.name, x.title, x.summary, x.seconds, x.artifact.listing()) for x in stages]

    def kernels(self, compiled: CompiledGraph, symbols: Symbols = AS_COMPILED) -> list[doc.Kernel]:
        absent = set(compiled.preview.kernels if compiled.preview else ())
        made = ((kernel, self._kernel(kernel, symbols)) for kernel in compiled.kernels)
        return [previewed(shown) if kernel in absent else shown for kernel, shown in made]

    def _stage(self, name: str, title: str, summary: str, seconds: float, listing: Listing) -> doc.Stage:
        return doc.Stage(name, title, summary, listing.language, seconds, self._lines(listing))

    def _kernel(self, kernel: Kernel, symbols: Symbols = AS_COMPILED) -> doc.Kernel:
        return doc.Kernel(
            kernel.name,
            kernel.language,
            self._lines(kernel.listing()),
            tuple(kernel.groups),
            self.sources.origin_indices(kernel.origins),
            kernel.phase,
            kernel.runs,
            kernel.target,
            dict(kernel.assembly),
            {"warps": kernel.warps, "programs": value_of(kernel.programs, symbols)} if kernel.warps else {},
            kernel.structure,
        )

    def _lines(self, listing: Listing) -> list[doc.Line]:
        return [
            doc.Line(
                line.text,
                line.id,
                tuple(line.inputs),
                tuple(line.parents),
                self.sources.origin_indices(line.origins),
                operator=line.operator,
                elements=line.elements,
            )
            for line in listing.lines
        ]


def _decisions(decisions: list[Decision]) -> list[doc.Decision]:
    return [doc.Decision(made.outcome, made.rule, made.reason, made.nodes, int(made.bytes_saved)) for made in decisions]


def _shapes(inputs: Sequence[object]) -> str:
    given = (x for x in inputs if isinstance(x, torch.Tensor) and not isinstance(x, torch.nn.Parameter))
    return ", ".join(dict.fromkeys(type_text(x) for x in given if not x.is_nested))


def _with_label(note: str, sources: Sources, document: doc.Document) -> str:
    """A cell's filename means nothing to its author, who knows it as "line 7"."""
    if not isinstance(note, captured.NoteAt):
        return note
    return type(note)(f"{document.label(sources.name_of(note.span.filename), note.span.line)}: {note.text}")


def _strings(histories: Sequence[captured.History], document: doc.Document) -> doc.Strings:
    strings = doc.Strings(files=["".join(linecache.getlines(file.name)) for file in document.files])
    for segment in (segment for history in histories for segment in history.segments):
        strings.names.update(text for text, is_name in segment.strings.items() if is_name)
        strings.values.update(segment.strings, strings_in(segment.rewritten.co_consts))
        for code in (segment.original, *segment.inlined):
            strings.code.update(identifiers_of(code))
            if linecache.getline(code.co_filename, code.co_firstlineno):  # Literals may be written in pieces.
                strings.code.update(each for text in strings_in(code.co_consts) for each in (text, spell(text)[1:-1]))
        for node in segment.fx.graph.nodes if segment.fx else ():
            strings.values.update(strings_in((node.args, [*node.kwargs.values()]), arguments=True))
            if node.op in ("placeholder", "get_attr"):
                strings.inputs.add(node.name)
    return strings


def settings_of(options: Options) -> dict[str, object]:
    return {
        "mode": options.mode,
        "backend": options.backend,
        "dynamic": options.dynamic,
        "fullgraph": options.fullgraph or None,
        "target": options.target,
        "off": ", ".join(sorted(options.off)) or None,
    }


def _settings(chosen: Mapping[str, object]) -> dict[str, str]:
    settings = {"compiler-lab": __version__, "torch": str(torch.__version__), "python": platform.python_version()}
    for name, value in chosen.items():
        if value is not None:
            settings[name] = getattr(value, "__name__", type(value).__name__) if callable(value) else str(value)
    return settings


def _launches_of(kernel: Kernel, compiled: CompiledGraph | None) -> list[str]:
    """The steps that launch one of the user's own kernels, whose times are therefore its time."""
    steps = compiled.executable.plan.fused.steps if compiled and compiled.executable else []
    calls = (step for step in steps if isinstance(step, Call) and step.node.op.library is USERS_KERNEL)
    return [call.id for call in calls if launched_by(call.args[0]).source == kernel.source]
