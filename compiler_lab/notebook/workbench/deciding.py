"""A kernel's operations as they are compiled with other rules off, such as fusion or the split of a reduction.

A rule holds for a whole graph, so the graph is captured again both ways, at the sizes of its latest call.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch.fx import GraphModule

from compiler_lab.api import compile_with
from compiler_lab.capture.history import History, Segment
from compiler_lab.checking.entry import disagreement
from compiler_lab.codegen.kernel import Kernel
from compiler_lab.ir.graph import Graph
from compiler_lab.ir.origin import Origin
from compiler_lab.notebook.workbench.source_diff import changed_lines
from compiler_lab.notebook.workbench.trial import in_turns
from compiler_lab.options import Options, require_known
from compiler_lab.pipeline.backends import compile_graph, rule_names
from compiler_lab.pipeline.compiled import CompiledGraph
from compiler_lab.report.replay import device_of
from compiler_lab.runtime.replay import replaying, safe_inputs
from compiler_lab.timing import threads_are_late
from compiler_lab.timing.replay import forward_and_backward


def rules_behind(compiled: CompiledGraph, kernel: Kernel, off: Collection[str]) -> list[dict[str, Any]]:
    """Those that decided something about its operations, each with its first reason, and those that are off."""
    record = compiled.preview if compiled.preview and kernel in compiled.preview.kernels else compiled
    own = set(map(_operation, kernel.origins))
    graphs = (getattr(stage.artifact, "graph", stage.artifact) for stage in (*compiled.stages, *record.stages))
    nodes = (node for graph in graphs if isinstance(graph, Graph) for node in graph.nodes)
    ids = {node.id for node in nodes if _operation(node.origin) in own}
    reasons = {"fusion": "Operations that can share a loop become one kernel."} | dict.fromkeys(sorted(off), "")
    for made in record.decisions:
        if made.rule in rule_names() and ids.intersection(made.nodes):
            reasons.setdefault(made.rule, made.reason)
    return [{"name": name, "about": reason, "on": name not in off} for name, reason in reasons.items()]


def _operation(origin: Origin) -> object:
    return origin.stack, origin.operation


class _Again:
    """A graph, compiled again and called once on copies."""

    def __init__(self, segment: Segment, inputs: Sequence[Any], options: Options) -> None:
        assert segment.fx is not None and segment.compiled is not None and segment.compiled.executable is not None
        self._origins = {node.name: node.meta.get("origin") for node in segment.fx.graph.nodes}
        self._options, self._trains, history = options, segment.backward_calls > 0, History(keep_inputs=True)
        fast = compile_with(segment.fx.forward, replace(options, backend=self._compile, target=None), history)
        fast(*safe_inputs(inputs, segment.compiled.executable.written, history=True))
        graphs = [each for each in history.segments if each.fx]
        if len(graphs) != 1 or graphs[0].inputs is None or history.errors:
            raise ValueError("This graph cannot be captured again on its own, so its rules cannot be tried here.")
        if self.compiled.errors or not self.compiled.executable:
            why = [*self.compiled.errors, *self.compiled.notes, ""][0]
            raise ValueError(f"With these rules the graph would run eagerly. {why}")
        self.inputs, self._written = graphs[0].inputs, self.compiled.executable.written

    def _compile(self, module: GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        """The graph's code gives each node to a variable of its name, which leads back to the user's line."""
        for node in (node for node in module.graph.nodes if "origin" in node.meta):
            node.meta["origin"] = self._origins.get(node.meta["origin"].variable) or node.meta["origin"]
        self.module, self.compiled = module, compile_graph(module, examples, self._options)
        return self.compiled.run

    def kernels_like(self, kernel: Kernel) -> list[Kernel]:
        own = set(map(_operation, kernel.origins))
        alike = (x for x in self.compiled.kernels if (x.phase, x.target) == (kernel.phase, kernel.target))
        return [other for other in alike if not own.isdisjoint(map(_operation, other.origins))]

    def action(self) -> Callable[[], Any]:
        run, copies = self.compiled.run, safe_inputs(self.inputs, self._written)
        return partial(forward_and_backward, run, copies, self._written) if self._trains else partial(run, *copies)


def try_rules(segment: Segment, inputs: Sequence[Any], kernel: Kernel, options: Options, off: list[str]) -> Any:
    for rule in off:
        require_known("rule", rule, rule_names())
    assert segment.compiled is not None and segment.compiled.executable is not None
    options = replace(options, on_built=None, dynamic=False, target=None if kernel.runs else options.target)
    with replaying(segment.compiled.executable.modes), warnings.catch_warnings(action="ignore"):
        before, after = (_Again(segment, inputs, x) for x in (options, replace(options, off=frozenset(off))))
        old, new = before.kernels_like(kernel), after.kernels_like(kernel)
        answer = {"lines": changed_lines(old, new), "kernels": [len(old), len(new)]}
        if not kernel.runs:
            return answer
        mismatch, device = disagreement(after.module, after.compiled, after.inputs), device_of(inputs)
        original, time = in_turns([before.action(), after.action()], device, cold=False)
    message = f"The graph differs from eager: {mismatch}" if mismatch else "The graph matches eager."
    figures = {"median_us": time, "original_us": original, "busy": device.type == "cpu" and threads_are_late()}
    return answer | figures | {"right": mismatch is None, "message": message}
