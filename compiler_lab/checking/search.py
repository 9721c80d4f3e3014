"""The first stage that disagrees with the one before, or else the first operation that makes a NaN.

Stages are compared by their outcomes, which takes little memory. Only when two differ are all the earlier one's
values kept, to find the first that the later one gets wrong.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor

from compiler_lab.capture.breaks import users_span
from compiler_lab.checking import kernels
from compiler_lab.checking.rounding import Note, Tolerance, shaken, shaken_beneath
from compiler_lab.checking.stages import Call, Outcome, Result, Stage, snapshot, unchanged
from compiler_lab.ir.boundary import ALIAS, INPUT, RESULT, SAVE
from compiler_lab.ir.data_dependent import Mispredicted
from compiler_lab.ir.graph import Graph, Node, Op, ancestry
from compiler_lab.ir.printer import op_name
from compiler_lab.runtime.replay import replaying


@dataclass(frozen=True)
class Finding:
    kind: Literal["disagreement", "nan", "error"]
    stage: str  # A pass, or "capture", "kernel" or "backend".
    reason: str
    phase: Literal["forward", "backward"] = "forward"
    filename: str = ""
    line: int = 0
    kernel: str | None = None
    ids: tuple[str, ...] = ()  # The node at fault, and those in earlier stages that it was made from.
    script: str | None = None
    was_given: bool = False  # The NaN is in an input, and so the graph did not make it.


def difference_from_eager(call: Call) -> str | None:
    """How the outputs, writes and gradients of the code that runs differ from those of the captured graph."""
    stages = call.stages()
    expected, got = stages[0].run(unchanged), stages[-1].run(unchanged)
    tolerance = _tolerance(next((stage for stage in stages if stage.name == "prims"), stages[0]), None)
    found = ((name, tolerance.difference(name, got[name], value)) for name, value in expected.items())
    return next((f"{name} {words}." for name, words in found if words), None)


def search(call: Call, first: Outcome) -> Finding | None:
    """`first` is the outcome of the captured graph."""
    stages, expected = call.stages(), first
    graphs = [stage for stage in stages if isinstance(call.artifacts.get(stage.name), Graph)] or stages[:1]
    for earlier, later in pairwise(stages):
        # The whole graph that is nearest to `earlier`. The captured one cannot be shaken, but ATen's is its equal.
        reference = earlier if earlier in graphs else graphs[0] if earlier is stages[0] else graphs[-1]
        try:
            outcome = later.run(unchanged)
        except Mispredicted:  # A size is not as was assumed, so the real call runs eagerly.
            return _first_nan(call, stages[:1], first)
        except Exception as error:
            reason = f"It raises {type(error).__name__}, and the stage before does not: {error}"
            return _at(stages, Finding("disagreement", later.name, reason), call.captured.values())
        tolerance = _tolerance(reference, None)
        for name, value in expected.items():
            if words := tolerance.difference(name, outcome[name], value):
                phase: Any = "backward" if name.kind == "gradient" else "forward"
                found = Finding("disagreement", later.name, f"Compared with {earlier.name}, {name} {words}.", phase)
                return _narrow(call, stages, earlier, later, reference, found, name)
        expected = outcome
    if call.compiled.errors:
        return _at(stages, Finding("error", "backend", call.compiled.errors[0]), call.captured.values())
    return _first_nan(call, stages, first)


# Disagreements.


def _narrow(
    call: Call, stages: list[Stage], earlier: Stage, later: Stage, reference: Stage, found: Finding, name: Result
) -> Finding:
    """From an outcome that differs to the first node or kernel that does."""
    values = _record(earlier if earlier is stages[0] else reference)
    tolerance = _tolerance(reference, values)
    if later.name == "plan":
        with replaying(call.modes):
            wrong = kernels.first_wrong(call.compiled, reference.nodes, values, tolerance)
        if wrong:
            launch, node, words = wrong
            reason = f"On the same operands as its prims, the kernel's {node.name} {words}."
            found = replace(found, stage="kernel", reason=reason, kernel=launch.kernel.name, phase=launch.kernel.phase)
            return _at(stages, found, [*(x for x in launch.group.nodes if x.op is not INPUT), node])
    differing: list[tuple[Node, str]] = []
    counterparts = _counterparts(later.nodes, values, earlier is stages[0])

    def compare(node: Node, value: Any) -> Any:
        for key in counterparts.get(node, ()) if not differing and isinstance(value, Tensor) else ():
            if value.shape == values[key].shape and (words := tolerance.difference(key, value, values[key])):
                differing.append((node, f"Compared with {key}, {node.id} {words}."))
        return value

    if later.nodes:
        later.run(compare)
    if differing:
        node, reason = differing[0]
        return _at(stages, replace(found, reason=reason, phase=_phase(node, found.phase)), [node])
    return _at(stages, found, _makers(call, name))


def _record(stage: Stage) -> dict[str, Any]:
    """Each node's value, by its id."""
    values: dict[str, Any] = {}

    def keep(node: Node, value: Any) -> Any:
        is_plain = isinstance(value, Tensor) and value.layout == torch.strided
        values[node.id] = snapshot(value, value.stride() if node.op is INPUT else None) if is_plain else value
        return value

    stage.run(keep)
    return values


def _counterparts(nodes: Sequence[Node], values: dict[str, Any], forward_only: bool) -> dict[Node, list[str]]:
    """The earlier values that each node should equal: the last node made from one, with its type, stands for it."""
    last: dict[str, Node] = {}
    for node in nodes:
        for key in () if forward_only and node.origin.backward else (node.id,) if node.id in values else node.parents:
            value = values.get(key)
            if isinstance(value, Tensor) and getattr(node.type, "dtype", None) == value.dtype and node.op is not INPUT:
                last[key] = node
    found: dict[Node, list[str]] = {}
    for key, node in last.items():
        found.setdefault(node, []).append(key)
    return found


def _tolerance(stage: Stage, values: dict[Any, Any] | None) -> Tolerance:
    """By how far rounding can move a stage's `values`, or else its outcome."""
    plain = cache(lambda: values or stage.run(unchanged))

    def trial(generator: torch.Generator, note: Note) -> None:
        def visit(node: Node, value: Any) -> Any:
            if node.op not in (ALIAS, RESULT, SAVE):  # What leaves the graph must stay the same memory.
                value = (shaken_beneath if node.op is INPUT else shaken)(value, generator)
            note(node.id, value, unshaken.get(node.id))
            return value

        unshaken: dict[Any, Any] = plain()
        try:
            outcome = stage.run(visit)
        except (RuntimeError, IndexError, Mispredicted):  # Shaking has put an index or a size out of its range.
            return
        for name, value in outcome.items():
            note(name, value, unshaken.get(name))

    return Tolerance(trial)


def _makers(call: Call, name: Result) -> list[Node]:
    """The captured nodes to look at when no single value is at fault."""
    if name.kind == "gradient":
        source = [node for node in call.captured if node.op == "placeholder"][name.position]
        return [call.captured[user] for user in source.users if user in call.captured] or [call.captured[source]]
    returned: Any = call.module.graph.output_node().args[0]
    made = returned[name.position] if name.kind == "output" else None
    return [call.captured[made]] if made in call.captured else list(call.captured.values())


# NaN.


def _first_nan(call: Call, stages: list[Stage], outcome: Outcome) -> Finding | None:
    """Only a NaN that gets out counts. One that `torch.where` drops is no concern of the user's."""
    spoiled = next((name for name, value in outcome.items() if _has_nan(value)), None)
    if spoiled is None:
        return None
    stage, tainted = next((x for x in stages if x.name == "aten"), stages[0]), set[Node]()
    huge: set[Node] = set()

    def visit(node: Node, value: Any) -> Any:
        tainted.update([node] * _has_nan(value))
        huge.update([node] * _is_huge(value))
        return value

    stage.run(visit)
    graph: Graph | None = call.artifacts.get(stage.name)
    ends = (
        [x for x in graph.nodes if x.op is RESULT or x in graph.outputs or x.type is None]
        if graph
        else _makers(call, spoiled)
    )
    ends += [operand for end in ends if graph and end.type is None for operand in end.inputs[1:]]  # Written values.
    in_backward = spoiled.kind == "gradient"
    ends = [end for end in ends if end in tainted and end.origin.backward == in_backward]
    reached = ancestry(stage.nodes, ends, stop=set(stage.nodes) - tainted) & tainted
    found = Finding("nan", stage.name, f"There is NaN in {spoiled}.", "backward" if in_backward else "forward")
    if (node := next((x for x in stage.nodes if x in reached), None)) is None:
        return _at(stages, found, _makers(call, spoiled))
    if node.op is INPUT:
        reason = (
            f"{node.origin.variable or node.name} already holds NaN when the graph starts, and it reaches {spoiled}."
        )
        return _at(stages, replace(found, reason=reason, was_given=True), [node])
    name = node.name if graph is None or isinstance(node.op, Op) else op_name(node.op)
    reason = f"{name} makes NaN from operands that have none, and it reaches {spoiled}. Eager does the same."
    if huge.intersection(node.inputs):
        reason += " An operand is infinite or nearly so, as when training diverges."
    kernel = kernels.computing(call.compiled, _descendants(stages, node), node.origin.backward)
    return _at(stages, replace(found, reason=reason, kernel=kernel, phase=_phase(node, "forward")), [node])


def _has_nan(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_has_nan, value))
    return isinstance(value, Tensor) and bool((value.detach() != value.detach()).any())


def _is_huge(value: Any) -> bool:
    """Whether it has an element whose square overflows."""
    if not (isinstance(value, Tensor) and value.is_floating_point() and value.element_size() > 1):
        return False
    return bool(value.detach().to_dense().square().isinf().any())


def _descendants(stages: list[Stage], node: Node) -> set[str]:
    ids = {node.id}
    for stage in stages:
        ids |= {later.id for later in stage.nodes if not ids.isdisjoint(later.parents)}
    return ids


# Places.


def _phase(node: Node, otherwise: Any) -> Any:
    return "backward" if node.origin.backward else otherwise


def _at(stages: list[Stage], found: Finding, nodes: Iterable[Node]) -> Finding:
    """`found`, at the source line of the last of `nodes`."""
    nodes = list(nodes)
    ids = dict.fromkeys(node.id for node in reversed(nodes))
    for stage in reversed(stages):
        ids |= {parent: None for node in stage.nodes if node.id in ids for parent in node.parents}
    span = users_span(nodes[-1].origin.stack)
    return replace(found, filename=span.filename, line=span.line, ids=tuple(ids))
