"""Work that is done in many small pieces, where one large piece would keep the machine busier."""

from __future__ import annotations

import ast
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from compiler_lab.advice.facts import Facts, Finding
from compiler_lab.advice.kinds import kind_of
from compiler_lab.advice.operations import MATMULS, PRODUCTS, Graph, Operation, costliest, module_of, seconds_of
from compiler_lab.advice.rules.precision import outermost
from compiler_lab.advice.syntax import COMPREHENSIONS
from compiler_lab.capture.breaks import is_library
from compiler_lab.ir.origin import Span

_FEWEST_TURNS = 4
_SMALL = 2e-4  # Seconds. Something that takes longer than this by itself gains little from company.
_FEWEST_ROWS = 32  # In the cell's own loop.
_FEW_ROWS = {"cpu": 4, "cuda": 16}


def unrolled_loops(facts: Facts) -> Iterator[Finding]:
    """A loop whose turns do not depend on one another. Those of a loop over layers do."""
    for graph in facts.graphs:
        sites: dict[Any, list[Operation]] = defaultdict(list)
        for op in (op for op in graph.operations if op.bytes and op.varies):
            if not (op.writes and op.inputs and graph.is_parameter(op.inputs[0].base)):
                sites[op.origin.stack, op.name].append(op)
        loops: dict[Span, list[tuple[int, list[Operation]]]] = defaultdict(list)
        recurrences = set[Span]()  # Each turn multiplies what the one before made.
        for ops in (ops for ops in sites.values() if len(ops) >= _FEWEST_TURNS):
            loop = _loop_around(facts, ops[0])
            if loop and (width := len(ops) // _longest_chain(graph, ops)) >= _FEWEST_TURNS and _are_alike(graph, ops):
                loops[loop].append((width, ops))
            elif loop and width == 1 and ops[0].name in PRODUCTS:
                recurrences.add(loop)
        for loop, found in loops.items():
            if small := [op for _, ops in found if _gain_from_company(graph, ops) for op in ops]:
                finding = _all_at_once(facts, graph, loop, small, max(width for width, _ in found))
                is_a_part = loop in recurrences and finding.cause == "loop"
                yield replace(finding, span=costliest(small).span, detail="part") if is_a_part else finding


def _all_at_once(facts: Facts, graph: Graph, loop: Span, ops: list[Operation], width: int) -> Finding:
    """A loop that reads a value in each turn is blamed on that line, which is what makes it a loop."""
    spent, flops = seconds_of(ops), sum(op.flops for op in ops)
    least = facts.least(_distinct_bytes(ops), flops) * graph.calls * (1 + 2 * graph.backwards)
    finding = Finding("loop", loop, spent, max(spent - least, spent / 4), module_of(ops), count=width)
    lines = dict.fromkeys(Span(op.span.filename, op.span.line) for op in ops if op.span)
    read = next((line for line in lines if kind_of(facts.syntax.callees(line)) == "wait"), None)
    return replace(finding, cause="wait", span=read, detail="turns") if read else finding


def _loop_around(facts: Facts, op: Operation) -> Span | None:
    """The user's innermost. A cell's own loops are not unrolled."""
    for span in (span for span in reversed(op.origin.stack) if not is_library(span.filename)):
        loops = [x for x in facts.syntax.loops(span) if span.function != "<module>" or isinstance(x, COMPREHENSIONS)]
        if loops:
            return Span(span.filename, loops[-1].lineno, span.function)
    return None


def _longest_chain(graph: Graph, ops: list[Operation]) -> int:
    """Of those that need one another's results."""
    members, depths = set(ops), dict[Operation, int]()
    for op in graph.operations:
        depths[op] = (op in members) + max((depths[each] for each in op.inputs), default=0)
    return max(depths[op] for op in ops)


def _are_alike(graph: Graph, ops: list[Operation]) -> bool:
    """Pieces of one shape, of which not each has an input of its own, as the gradients in an update do."""
    sources = {each.base for op in ops for each in op.inputs if each.varies and not graph.is_parameter(each.base)}
    is_apart = len(sources) >= len(ops) and all(each.position is not None for each in sources)
    return len({op.shape for op in ops}) * _FEWEST_TURNS <= len(ops) and not is_apart


def _gain_from_company(graph: Graph, ops: list[Operation]) -> bool:
    """Each is brief, or is a product of a few rows that reads the same matrix as the others."""
    is_thin = ops[0].name in MATMULS and _rows_of(ops[0]) <= _FEW_ROWS["cuda"]
    shares_a_matrix = sum(op.bytes for op in ops) >= _FEWEST_TURNS * _distinct_bytes(ops) / 2
    return seconds_of(ops) / len(ops) / graph.calls < 5 * _SMALL or (is_thin and shares_a_matrix)


def _rows_of(product: Operation) -> int:
    return math.prod(product.shape[:-1])


def _distinct_bytes(ops: list[Operation]) -> int:
    """What each turn works out again from the same constants counts once, as the compiler computes it once."""
    read = {each.base for op in ops for each in op.inputs} - set(ops)
    distinct = {op if op.varies or not op.name else op.origin.stack: op for op in read}
    return sum(math.prod(op.shape) * op.dtype.itemsize for op in distinct.values() if op.dtype)


def rows_of_the_cells_loop(facts: Facts) -> Iterator[Finding]:
    """Each step is tiny, and takes one row of a tensor by the loop's counter."""
    loop, steps = facts.steps.loop, facts.steps
    if loop is None or steps.count < _FEWEST_ROWS or not facts.graphs or facts.in_graphs > _SMALL:
        return
    counters = {
        x.id for x in ast.walk(getattr(facts.syntax.statement(loop), "target", ast.Pass())) if type(x) is ast.Name
    }
    picks = (op for op in facts.operations if op.name in ("index", "select") and op.is_view and len(op.inputs) > 1)
    takes_row = any(
        op.inputs[0].shape[:1] >= (steps.count,) and len(op.shape) < len(op.inputs[0].shape) for op in picks
    )
    is_row = any(op.origin.variable in counters and len(op.shape) == 1 for graph in facts.graphs for op in graph.data())
    if takes_row or is_row:
        turns = max(steps.count, facts.document.run.iterations if facts.document.run else 0)
        yield Finding("loop", loop, facts.seconds, 0.9 * facts.seconds, count=turns, least_share=0)


def small_batch(facts: Facts) -> Iterator[Finding]:
    """Matrix multiplications of so few rows that their time goes on reading the weights."""
    thin = {op: rows for graph in facts.graphs for op, rows in thin_products(graph)}
    ops, spent = [*thin], seconds_of(thin)
    if ops and spent >= 0.5 * seconds_of(op for op in facts.operations if op.name in PRODUCTS):
        span = outermost(costliest(ops))
        yield Finding("small-batch", span, spent, 0.7 * spent, module_of(ops), "batch", max(thin.values()))


def thin_products(graph: Graph) -> Iterator[tuple[Operation, int]]:
    for op in (op for op in graph.operations if op.name in MATMULS and len(op.shape) > 0):
        rows, other = _rows_of(op), op.operand(1)
        is_weight = other is not None and len(other.shape) == 2 and (graph.is_parameter(other.base) or not other.varies)
        if is_weight and op.varies and rows <= _FEW_ROWS[graph.device.type]:
            yield op, rows
