"""Work whose result nobody needs, or that an earlier call has done already."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator

from compiler_lab.advice.facts import Facts, Finding
from compiler_lab.advice.operations import Graph, Operation, costliest, module_of, seconds_of
from compiler_lab.advice.rules.precision import outermost

# Inside a kernel that runs anyway, other operations cost less than reading their result would.
_DEAR = re.compile(r"a?(sin|cos|tan)h?|exp\w*|log\w*|pow|erf\w*|sigmoid|gelu|silu|softplus|\w*(softmax|norm)\w*")
_LEAST_BESIDE_TRAINING = 0.25  # Of a step.


def unused_gradients(facts: Facts) -> Iterator[Finding]:
    """Graphs that prepare for a backward and get none. Beside training, as in a validation, they must be large."""
    trains = any(graph.backwards for graph in facts.graphs) or facts.steps.spent("backward") > 0
    counted = [graph for graph in facts.graphs if not trains or _counts_its_backwards(graph)]
    ops = [op for graph in counted for op in recorded_for_autograd(graph)]
    if ops and (spent := seconds_of(ops)) >= trains * _LEAST_BESIDE_TRAINING * facts.seconds:
        span = outermost(costliest(ops))
        yield Finding("unused-gradients", span, spent, spent / 10, change="no_grad", least_share=0)


def _counts_its_backwards(graph: Graph) -> bool:
    """One that runs eagerly does not."""
    return bool(graph.segment.compiled and graph.segment.compiled.backward)


def recorded_for_autograd(graph: Graph) -> list[Operation]:
    tracked = [op for op in graph.operations if op.position is None and getattr(op.value, "requires_grad", False)]
    return tracked if not graph.backwards and not {*tracked}.isdisjoint(graph.returned) else []


def unused_weight_gradients(facts: Facts) -> Iterator[Finding]:
    """Leaves that get a gradient in every step and never change, while others do."""
    for graph in facts.graphs:
        idle = set(never_updated(graph))
        needed: dict[Operation, bool] = {}
        for op in graph.operations:
            is_leaf = op.position is not None and graph.is_trained(op) and op not in idle
            needed[op] = is_leaf or any(needed[each] for each in op.inputs)
        readers = [op for op in graph.operations if not idle.isdisjoint(each.base for each in op.inputs) and op.bytes]
        if readers:
            spared = sum(op.backward for op in graph.operations if not needed[op])
            spared += sum(op.backward / 2 for op in readers if needed[op])
            span, module = costliest(readers).span, module_of(readers)
            yield Finding("unused-weight-gradients", span, spared, spared, module, "detach", len(idle))


def never_updated(graph: Graph) -> list[Operation]:
    trained = [op for op in graph.inputs if graph.is_parameter(op) and graph.is_trained(op)]
    idle = [op for op in trained if op.position not in graph.changed]
    return idle if len(idle) < len(trained) else []


def repeated_work(facts: Facts) -> Iterator[Finding]:
    """What is the same in every call, by the function that computes it. In a library, only `freeze` reaches it."""
    for graph in facts.graphs:
        groups: dict[tuple[str, str] | None, list[Operation]] = defaultdict(list)
        inlined = {op for _, ops in graph.steps if any(each.varies for each in ops) for op in ops}
        for op in (op for op in same_in_every_call(graph) if op not in inlined or _DEAR.fullmatch(op.name)):
            groups[(op.span.filename, op.span.function) if op.span and op.is_own else None].append(op)
        for function, ops in groups.items():
            op, spent, module = costliest(ops), seconds_of(ops), module_of(ops)
            if function:
                yield Finding("repeated-work", op.span, spent, spent, module, "hoist")
            elif facts.document.engine == "lab" and not graph.needs_gradients:
                yield Finding("repeated-work", outermost(op), spent, spent, module, "freeze", detail="library")


def same_in_every_call(graph: Graph) -> list[Operation]:
    """Nothing, unless it serves something that varies: a graph that is all the same is being timed."""
    serves: set[Operation] = set()
    for op in reversed(graph.operations):
        if not op.varies and any(user.varies or user in serves for user in op.users):
            serves.add(op)
    return [op for op in graph.operations if op in serves and op.bytes]
