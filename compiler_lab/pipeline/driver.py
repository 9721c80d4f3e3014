"""Runs the passes on one captured graph and makes their result callable. At worst, the graph runs eagerly."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch.fx import GraphModule

from compiler_lab import alerts, progress
from compiler_lab.autograd.partition import Partition
from compiler_lab.autograd.pieces import Piece, specialise, stops_of
from compiler_lab.fuse.steps import FusedGraph, Group
from compiler_lab.ir.boundary import WRITE_BACK
from compiler_lab.ir.decisions import Decision
from compiler_lab.ir.evaluate import evaluate
from compiler_lab.ir.graph import Graph, TensorType, Unsupported
from compiler_lab.options import Options
from compiler_lab.pipeline.backward import likeliest_piece, take_saved_layouts
from compiler_lab.pipeline.compiled import Backward, CompiledGraph, Stage
from compiler_lab.pipeline.passes import FOR_EACH_GRAPH, Job, run_passes
from compiler_lab.pipeline.preview import preview
from compiler_lab.prims import products
from compiler_lab.prims.calls import Extern
from compiler_lab.runtime import addresses, triton_build
from compiler_lab.runtime.aliasing import unless_overlapping
from compiler_lab.runtime.backward import Backwards, CompiledPiece
from compiler_lab.runtime.calling import Run
from compiler_lab.runtime.cuda_graphs import choice
from compiler_lab.runtime.cuda_graphs.recorder import ForwardRecorder, Recorder
from compiler_lab.runtime.cuda_graphs.recording import Halves
from compiler_lab.runtime.executor import Executable
from compiler_lab.runtime.higher_order import Replayer
from compiler_lab.runtime.inference import with_inference_outputs
from compiler_lab.runtime.training import Training, choose_stages
from compiler_lab.runtime.tuning import ProductFailed

_IN_PIECES = (
    "The program watches the gradient of a tensor that this graph returns and also uses. So the backward has run in "
    "compiled pieces that stop there. The stages show it whole, and it is not timed."
)


def compile_with_passes(passes: Collection[str], module: GraphModule, options: Options) -> CompiledGraph:
    driver = _Driver(passes, module, options)
    compiled = driver.compiled
    try:
        compiled.run, compiled.atomic = driver.compile(), True
    except Exception as error:
        driver.report(error, "The graph runs eagerly")
        compiled.executable = compiled.backward = None
        for kernel in compiled.kernels:
            kernel.runs = False
    driver.job.may_guard = False
    return compiled


class _Driver:
    def __init__(self, passes: Collection[str], module: GraphModule, options: Options) -> None:
        self.passes, self.module = set(passes), module
        self.job = Job(options)
        inputs = (node for node in module.graph.nodes if node.op == "placeholder")
        self.job.weights = {n: node.meta["frozen"] for n, node in enumerate(inputs) if "frozen" in node.meta}
        self.compiled = CompiledGraph(module.forward, decisions=self.job.decisions, notes=self.job.notes)
        self._decision: bool | None = None

    def report(self, error: Exception, outcome: str) -> None:
        """Put on record, once, that something ran more slowly than it might have."""
        is_ours = not isinstance(error, Unsupported)
        entries = self.compiled.errors if is_ours else self.compiled.notes
        entry = f"{type(error).__name__}: {error}" if is_ours else f"{outcome}, because {str(error).rstrip('.')}."
        if entry not in entries:
            entries.append(entry)
            if is_ours:
                alerts.warn(f"{outcome}, because Compiler Lab failed on it. {entry}", stacklevel=2)

    def compile(self) -> Callable[..., Sequence[Any]]:
        compiled = self.compiled
        result = run_passes(self.passes - FOR_EACH_GRAPH, self.module, self.job, compiled.stages)
        graph = result.forward if isinstance(result, Partition) else result
        written = [graph.inputs.index(node.args[0]) for node in graph.nodes if node.op is WRITE_BACK]
        if written:
            addresses.expect(len(graph.inputs))
        self.job.is_recorded = partial(self._is_recorded, result)
        try:
            compiled.executable = executable = self._build(graph, compiled)
        finally:  # On a machine with no compiler, too.
            if self.job.options.target and self.passes >= FOR_EACH_GRAPH:
                self._preview(self.job.options.target)
        run, halves = (executable.run, executable.halves) if executable else (partial(evaluate, graph), None)
        record: Callable[[], Run] | None = None
        if self._records(result) and isinstance(result, Partition):
            halves = halves or Halves(run, None, result.joint.outputs)
            record = partial(ForwardRecorder, run, graph, written, compiled.notes, halves)
        elif self._records(result):
            record = partial(Recorder, run, graph, written, compiled.notes, halves)
        run = record() if record else run
        if isinstance(result, Partition):
            run, written = self._training(result, run), [*written, *result.joint.updates]
        if compiled.executable:
            compiled.executable.whole, compiled.executable.written = run, written
        if record:
            compiled.for_other_weights = lambda: self._finished(_with_forward(run, record()), written)
        return self._finished(run, written)

    def _finished(self, run: Run, written: list[int]) -> Run:
        compiled = self.compiled
        run = with_inference_outputs(run, compiled.stages[0].artifact.graph.inference_outputs)  # type: ignore[attr-defined]
        return unless_overlapping(run, self.module.forward, written, compiled.notes)

    def _preview(self, target: str) -> None:
        """It is for another machine, so the graph runs whatever becomes of this."""
        compiled, outcome = self.compiled, f"There are no kernels for {target}"
        try:
            compiled.preview = preview(compiled.stages, self.job, target)
            if compiled.preview:
                compiled.kernels += compiled.preview.kernels
                outcome, started = "The Triton kernels have no PTX", time.perf_counter()
                progress.reached(f"building {len(compiled.preview.kernels)} kernels for {target}")
                triton_build.compile_all([kernel for kernel in compiled.preview.kernels if kernel.language == "triton"])
                compiled.preview.stages[-1].seconds += time.perf_counter() - started
        except Exception as error:
            self.report(error, outcome)

    def _is_recorded(self, result: Graph | Partition, fused: FusedGraph) -> bool:
        """A backward is recorded if its forward is, unless it runs in stages."""
        return self._records(result, fused) and len(self.job.stages) <= 1

    def _records(self, result: Graph | Partition, fused: FusedGraph | None = None) -> bool:
        """It is decided once, by the fused forward if the back end makes one."""
        if self._decision is None:
            self._decision = self._should_record(result, fused)
        return self._decision

    def _should_record(self, result: Graph | Partition, fused: FusedGraph | None) -> bool:
        """Whether to run it as a CUDA graph. Either way, the reason goes on record."""
        options = self.job.options
        graphs = [result.forward, result.backward] if isinstance(result, Partition) else [result]
        asked = options.mode == "reduce-overhead" or options.backend == "cudagraphs"
        on_gpu = any(isinstance(x.type, TensorType) and x.type.device.type == "cuda" for x in graphs[0].nodes)
        if not (choice.is_allowed(options) and on_gpu and (asked or fused)):
            return False
        if fused and choice.is_left_to_batches(fused, asked):
            return False
        pays, reason = False, next(filter(None, map(choice.obstacle, graphs)), None)
        if reason is None and asked:
            pays, reason = True, "that was asked for"
        elif reason is None and fused:
            pays, reason = choice.weigh(fused)
        verdict = f"It runs as a CUDA graph: {reason}." if pays else f"It is not recorded as a CUDA graph: {reason}."
        self.compiled.decisions.append(Decision("rewritten" if pays else "not fused", choice.RULE, (), verdict))
        return pays

    def _build(self, graph: Graph, compiled: CompiledGraph) -> Executable | None:
        """Generate and build a graph's kernels, if this back end goes that far. They go on record in `compiled`."""
        for op in (node.op for node in graph.nodes if isinstance(node.op, Extern) and node.op.is_listed):
            (compiled.library_calls if op.library else compiled.fallbacks).append(op.name)
        if not self.passes >= FOR_EACH_GRAPH:
            return None
        plan = self._plan(graph, compiled.stages)
        started = time.perf_counter()
        for node in {node for step in plan.fused.steps if isinstance(step, Group) for node in step.products}:
            compiled.library_calls.pop(max(n for n, name in enumerate(compiled.library_calls) if name == node.op.name))
        compiled.kernels += plan.kernels
        progress.reached(f"building {len(plan.kernels)} kernels")
        executable = Executable(plan, self.module.forward, choice.is_allowed(self.job.options))
        if executable.kernel_graphs and not self._decision:
            compiled.decisions.append(choice.batched([x.batch for x in executable.kernel_graphs]))
        if self.job.options.on_built:
            self.job.options.on_built(compiled, executable)
        compiled.stages[-1].seconds += time.perf_counter() - started
        return executable

    def _plan(self, graph: Graph, stages: list[Stage]) -> Any:
        job, shown, decided = self.job, len(stages), len(self.job.decisions)
        try:
            return run_passes(FOR_EACH_GRAPH, graph, job, stages)
        except ProductFailed as failure:
            del stages[shown:], job.decisions[decided:]
            reason = f"The library computes this graph's matrix products, because {failure}."
            job.decisions.append(Decision("not fused", products.RULE, (), reason))
            job.notes += [reason] * (failure.__cause__ is not None)
            job.options = replace(job.options, off=job.options.off | {products.RULE})
            return run_passes(FOR_EACH_GRAPH, graph, job, stages)

    def _training(self, parts: Partition, forward: Callable[..., Sequence[Any]]) -> Training:
        joint, compiled = parts.joint, self.compiled
        if compiled.executable:
            take_saved_layouts(parts, compiled.executable.plan)
        self.job.stages = stages = choose_stages(parts)
        shown = [len(x) for x in (compiled.stages, compiled.kernels, compiled.library_calls, compiled.fallbacks)]
        backwards = Backwards(joint, stages, partial(self._piece, parts, stages, shown), self.report, self._count)
        if piece := likeliest_piece(parts):
            backwards.compiled(piece)
        return Training(parts, forward, backwards, Replayer(parts, self.module))

    def _count(self) -> None:
        if self.compiled.backward:
            self.compiled.backward.calls += 1

    def _piece(self, parts: Partition, stages: list[list[int]], shown: list[int], piece: Piece) -> CompiledPiece:
        compiled, joint, graph = self.compiled, parts.joint, specialise(parts, piece)
        stops = stops_of(joint, piece)
        self.job.stages = stages = [*stages[:-1], [*stages[-1], *range(len(joint.gradients), len(graph.outputs))]]
        # The report shows one whole backward: this one takes the place of any before it.
        is_whole = not stops and not piece.given and not compiled.has_pieces
        if is_whole:
            lists: Any = (compiled.stages, compiled.kernels, compiled.library_calls, compiled.fallbacks)
            for items, forward_count in zip(lists, shown, strict=True):
                del items[forward_count:]
        elif not compiled.has_pieces:
            compiled.has_pieces = True
            compiled.decisions.append(Decision("not fused", "backward-in-pieces", (), _IN_PIECES))
        decisions = len(compiled.decisions)
        try:
            executable = self._build(graph, compiled if is_whole else CompiledGraph(compiled.run))
        except Exception as error:
            if self.job.may_guard:  # Nothing has run yet, so the whole graph can still go to eager.
                raise
            self.report(error, "A backward runs one operation at a time")
            executable = None
        if not is_whole:
            del compiled.decisions[decisions:]
        if executable is None:
            return CompiledPiece(partial(_evaluate_in_stages, graph, stages), graph, stages, stops)
        if is_whole:
            tangents = [position for position, is_given in zip(joint.tracked, piece.present, strict=True) if is_given]
            calls = compiled.backward.calls if compiled.backward else 0
            compiled.backward = Backward(executable, slice(joint.outputs, None), tangents, calls)
        return CompiledPiece(executable.run, graph, stages, stops, executable.halves)


def _with_forward(whole: Run, forward: Run) -> Run:
    if not isinstance(whole, Training):
        return forward
    twin = copy.copy(whole)
    twin.forward = forward
    return twin


def _evaluate_in_stages(graph: Graph, stages: list[list[int]], inputs: list[Any]) -> Iterator[list[Any]]:
    gradients = evaluate(graph, *inputs)
    return ([gradients[position] for position in stage] for stage in stages)
