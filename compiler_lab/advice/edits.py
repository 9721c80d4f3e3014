"""The edits of the source that make a change which was tried on a graph. There are none where that is not plain."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable
from typing import Any

from compiler_lab.advice.facts import Facts
from compiler_lab.advice.operations import Graph
from compiler_lab.advice.origins import where_made
from compiler_lab.advice.rules import calls, precision, waste
from compiler_lab.ir.origin import Span
from compiler_lab.report.document import Fix

Edit = tuple[Span, list[str]]  # Whole lines, and what replaces them.

_NARROWER = {r"\.double\(\)": ".float()", r"\btorch\.(float64|double)\b": "torch.float32"}
_FLAGS = {"mode": r"\s+--mode[ =]\S+", "off": r"(?!)"}  # What each takes the place of.


def fixes_for(change: str, facts: Facts, graphs: list[Graph]) -> tuple[str, list[Fix]]:
    """The file, and the edits in it."""
    name, _, value = change.partition("=")
    edits = _flag(facts, name, value) if name in _FLAGS else _EDITS[name](facts, graphs) if name in _EDITS else []
    shown = {(span.filename, span.line) for span, _ in facts.syntax.shown()}
    fixes: dict[tuple[str, int], Fix] = {}
    for edit in edits:
        if edit is None:
            return "", []
        span, after = edit
        filename, last = facts.syntax.name(span.filename), span.end_line or span.line
        if not shown.issuperset((filename, line) for line in range(span.line, last + 1)):
            return "", []
        fix = Fix(span.line, "\n".join(_lines(facts, span)), "\n".join(after))
        if fixes.setdefault((filename, span.line), fix) != fix:
            return "", []
    files = {filename for filename, _ in fixes}
    return (files.pop(), [fixes[key] for key in sorted(fixes)]) if len(files) == 1 else ("", [])


def _lines(facts: Facts, span: Span) -> list[str]:
    return facts.syntax.lines(span.filename)[span.line - 1 : span.end_line or span.line]


def _whole(span: Span, first: Any, last: Any = None) -> Span:
    return Span(span.filename, first.lineno, end_line=(last or first).end_lineno)


def _flag(facts: Facts, name: str, value: str) -> list[Edit | None]:
    for span, text in facts.syntax.shown():
        if text.startswith("%%compile") and facts.syntax.program and span.filename == facts.syntax.program.filename:
            return [(span, [re.sub(_FLAGS[name], "", text).replace("%%compile", f"%%compile --{name} {value}", 1)])]
    return []


def _to_float32(facts: Facts, graphs: list[Graph]) -> list[Edit | None]:
    """Every way in must be closed, or the two widths would meet."""
    sources = (source for source in precision.float64_sources(facts) if not precision.follows_another(facts, source))
    return [_narrowed(facts, where_made(facts, source)) for source in sources]


def _narrowed(facts: Facts, span: Span | None) -> Edit | None:
    if span is None or (statement := facts.syntax.statement(span)) is None or hasattr(statement, "body"):
        return None
    span = _whole(span, statement)
    before = after = "\n".join(_lines(facts, span))
    for wide, narrow in _NARROWER.items():
        after = re.sub(wide, narrow, after)
    found = (x for x in ast.walk(statement) if isinstance(x, ast.Call) and ast.unparse(x.func) == "torch.from_numpy")
    for call in {_text(facts, span, call) for call in found} if after == before else ():
        after = after.replace(call, f"{call}.float()")
    return (span, after.split("\n")) if after != before else None


def _text(facts: Facts, span: Span, node: Any) -> str:
    return facts.syntax.text(
        Span(span.filename, node.lineno, "", node.end_lineno, node.col_offset, node.end_col_offset)
    )


def _to_solve(facts: Facts, graphs: list[Graph]) -> list[Edit | None]:
    return [_solved(facts, op.span) for graph in graphs for op in graph.operations if calls.solvable(op)]


def _solved(facts: Facts, span: Span | None) -> Edit | None:
    statement = span and facts.syntax.statement(span)
    for node in ast.walk(statement) if span and statement and not hasattr(statement, "body") else ():
        match node:
            case ast.BinOp(ast.Call(ast.Attribute(owner, "inv" | "inverse"), given, []), ast.MatMult(), right):
                assert span is not None
                matrix, other, old = (_text(facts, span, each) for each in ((*given, owner)[0], right, node))
                after = "\n".join(_lines(facts, span := _whole(span, statement)))
                return span, after.replace(old, f"torch.linalg.solve({matrix}, {other})").split("\n")
    return None


def _inside(facts: Facts, spans: list[Span | None], header: str) -> list[Edit | None]:
    """The statements from the first of the lines to the last go into a `with` block, if they are of one block."""
    known = sorted(filter(None, spans), key=lambda span: span.line)
    statements = [facts.syntax.statement(span) for span in known]
    if (
        not known
        or None in statements
        or len({span.filename for span in known}) > 1
        or not _names_torch(facts, known[0])
    ):
        return []
    parents = {
        tuple(facts.syntax.around(span)[: facts.syntax.around(span).index(each)])
        for span, each in zip(known, statements, strict=True)
    }
    lines = _lines(facts, whole := _whole(known[0], statements[0], statements[-1]))
    indent = lines[0][: statements[0].col_offset]
    if len(parents) > 1 or indent.strip() or any(quotes in line for line in lines for quotes in ('"""', "'''")):
        return []
    deeper = "\t" if "\t" in indent else "    "
    return [(whole, [f"{indent}with {header}:", *(deeper * bool(line) + line for line in lines)])]


def _names_torch(facts: Facts, span: Span) -> bool:
    """A cell may have it from an earlier one."""
    program = facts.syntax.program
    is_cell = program is not None and program.label == "Cell"
    return is_cell or any(re.match(r"import (.*, *)?torch\b(?!.* as )", x) for x in facts.syntax.lines(span.filename))


def _without_gradients(facts: Facts, graphs: list[Graph]) -> list[Edit | None]:
    spans = [precision.outermost(op) for graph in graphs for op in waste.recorded_for_autograd(graph)]
    return _inside(facts, [*set(spans)], "torch.no_grad()")


def _under_autocast(facts: Facts, graphs: list[Graph]) -> list[Edit | None]:
    spans, device = (
        [precision.outermost(op) for graph in graphs for op in graph.operations if op.bytes],
        graphs[0].device,
    )
    return _inside(facts, [*set(spans)], f'torch.autocast("{device.type}", torch.{precision.autocast_type(device)})')


def _with_tf32(facts: Facts, graphs: list[Graph]) -> list[Edit | None]:
    flags = _flag(facts, "off", "")
    setting = 'torch.backends.cuda.matmul.fp32_precision = "tf32"'
    return [(edit[0], [*_lines(facts, edit[0]), setting]) for edit in flags if edit]


_EDITS: dict[str, Callable[[Facts, list[Graph]], list[Edit | None]]] = {
    "float32": _to_float32,
    "solve": _to_solve,
    "no_grad": _without_gradients,
    "autocast": _under_autocast,
    "tf32": _with_tf32,
}
