"""Where the program made a float64 tensor that a graph takes as an input. A graph knows only the name that it read."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from compiler_lab.advice.facts import Facts
from compiler_lab.advice.operations import Operation
from compiler_lab.capture.breaks import is_library
from compiler_lab.ir.origin import Span

_SPELLS_FLOAT64 = re.compile(r"\.double\(|\b(float64|torch\.double|from_numpy|DoubleTensor)\b|tensor\((np|numpy)\.")
_CONVERTS = re.compile(r"\btorch\.(as_)?tensor\(")  # Which keeps the float64 of an array.
_EVERYONES = frozenset({"self", "weight", "bias", "l", "g"})  # The last two are Dynamo's, for locals and globals.


def where_made(facts: Facts, source: Operation) -> Span | None:
    """The nearest statement that gives its name a float64, or else that spells one out."""
    if source.position is None:
        return source.span
    names = _words(source.origin.variable) - _EVERYONES
    named, others = list[Span](), list[Span]()
    for span, statement in _statements_near(facts, source):
        code = ast.unparse(statement)
        if names & _bound_by(statement) and (_SPELLS_FLOAT64.search(code) or _CONVERTS.search(code)):
            named.append(span)
        elif _SPELLS_FLOAT64.search(code) and _is_on_the_way(facts, span):
            others.append(span)
    return next(iter(named or others), None)


def _statements_near(facts: Facts, source: Operation) -> Iterator[tuple[Span, ast.stmt]]:
    """The user's simple statements, in the file of the use and then the caller's. Earlier lines come before later."""
    for near in (span for span in (source.span, facts.caller) if span and not is_library(span.filename)):
        nodes = ast.walk(facts.syntax.tree(near.filename))
        simple = [node for node in nodes if isinstance(node, ast.Assign | ast.AnnAssign | ast.Expr)]
        for node in sorted(simple, key=lambda node: (node.lineno > near.line, abs(near.line - node.lineno))):
            yield Span(near.filename, node.lineno), node


def _is_on_the_way(facts: Facts, span: Span) -> bool:
    """Whether it is in the function that called the compiled code. A file may hold others that never ran."""
    caller = facts.caller
    is_in_file = caller is not None and facts.syntax.name(caller.filename) == facts.syntax.name(span.filename)
    return caller is not None and is_in_file and facts.syntax.function(span) is facts.syntax.function(caller)


def _bound_by(statement: ast.stmt) -> set[str]:
    match statement:
        case ast.Assign(targets):
            return {word for target in targets for word in _words(ast.unparse(target))}
        case ast.AnnAssign(target):
            return _words(ast.unparse(target))
        case ast.Expr(ast.Call(ast.Attribute(_, "register_buffer"), [ast.Constant(str(name)), *_])):
            return _words(name)
        case ast.Expr(ast.Call(ast.Attribute(module, "double" | "to"))):
            return _words(ast.unparse(module))
    return set()


def _words(path: str) -> set[str]:
    """Without underscores, with which Dynamo joins the parts of a path."""
    return set(re.findall(r"[^\W\d_][^\W_]*", path))
