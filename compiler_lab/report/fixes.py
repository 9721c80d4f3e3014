"""Rewritten source for the commonest graph breaks: `.item()`, a trip through NumPy, and a branch on data.

    s = z.max().item()                    s = z.max()
    if s > 0.5:                --->       z = torch.where(s > 0.5, z / s, z)
        z = z / s

A fix starts at the statement that broke, and takes in each later one that reads a value which it has made a tensor.
It is made from the syntax alone. The explorer's Verify button checks it by running it.
"""

from __future__ import annotations

import ast
import copy
import io
import re
import tokenize
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from compiler_lab.capture.history import History
from compiler_lab.report.document import Fix
from compiler_lab.report.fix_expressions import CONVERTED, Expressions, Kind, NoFix, gives_tensor, joined

_MAGIC = re.compile(r"(\s*)(?:[\w.,\s]+=\s*)?[%!?]")
_NEUTRAL = {ast.Add: 0, ast.Sub: 0, ast.Mult: 1, ast.Div: 1}
_SCOPES = (ast.Module, ast.FunctionDef, ast.AsyncFunctionDef)
_CAVEATS = {
    Kind.NUMBER: "A number is now a tensor with no dimensions.",
    Kind.ARRAY: "The values stay tensors on their device, and PyTorch's rules for dtypes apply.",
}
_BOTH_SIDES = (
    "Both sides are now computed. They must have the same shape and no side effects, "
    "and a NaN or an infinity in the side that is not taken can still reach the gradients."
)


@dataclass
class _Edit:
    first: ast.stmt
    last: ast.stmt
    new: ast.stmt


def suggest_fix(lines: list[str], line: int, cause: str, detaches: bool) -> Fix | None:
    """For a break with this `cause`. If it `detaches`, no gradient flows through what was a number."""
    if cause not in ("branch", "value"):
        return None
    try:
        scope, block = _block_from(parse_cell(lines), line)
        expressions = Expressions(_known_tensors(scope, line), detaches)
        expressions.branch = _test_on(block[0], line) if cause == "branch" else None
        edits = _Fixer(expressions, scope, lines).edits(block)
    except (NoFix, SyntaxError, ValueError, RecursionError):
        return None
    first, last = edits[0].first.lineno, edits[-1].last.end_lineno
    after = lines[:last]
    for edit in reversed(edits):
        after[edit.first.lineno - 1 : edit.last.end_lineno] = _edited(after, edit).split("\n")
    caveats = [_BOTH_SIDES] * expressions.selects or [_CAVEATS[kind] for kind in sorted(expressions.converted)]
    return Fix(first, "\n".join(lines[first - 1 : last]), "\n".join(after[first - 1 :]), " ".join(caveats))


def needs_gradients(history: History) -> bool:
    nodes = (node for segment in history.segments if segment.fx for node in segment.fx.graph.nodes)
    computed = (node.meta.get("example_value") for node in nodes if node.op != "placeholder")
    return any(getattr(value, "requires_grad", False) for value in computed)


def applied(lines: list[str], fix: Fix) -> list[str]:
    """The source as it is once the user has made the edit."""
    start, end = fix.line - 1, fix.line + fix.before.count("\n")
    if "\n".join(lines[start:end]) != fix.before:
        raise ValueError("The source has changed since this report was made. Run the cell again.")
    return [*lines[:start], *fix.after.split("\n"), *lines[end:]]


def parse_cell(lines: list[str]) -> ast.Module:
    """Lines that are IPython's and not Python's are read as `pass`."""
    lines = list(lines)
    while True:
        try:
            return ast.parse("\n".join(lines))
        except SyntaxError as error:
            index = min(error.lineno or 1, len(lines)) - 1
            if not (magic := _MAGIC.match(lines[index])):
                raise
            lines[index] = f"{magic[1]}pass"


class _Fixer:
    def __init__(self, expressions: Expressions, scope: Any, lines: list[str]) -> None:
        self._expressions, self._scope, self._lines = expressions, scope, lines
        self._edits: list[_Edit] = []

    def edits(self, block: list[ast.stmt]) -> list[_Edit]:
        taken = self._statement(block, broke=True)
        if not self._edits:
            raise NoFix
        self._follow(block[taken:])
        # What is read after this block has not been followed.
        inside = {node for statement in block for node in ast.walk(statement)}
        converted = {name for name, kind in self._expressions.kinds.items() if kind in CONVERTED}
        reads = (x for x in ast.walk(self._scope) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Load))
        if any(x.id in converted and x not in inside and x.lineno > block[0].lineno for x in reads):
            raise NoFix
        return self._edits

    def _follow(self, block: list[ast.stmt]) -> None:
        index = 0
        while index < len(block):
            index += self._statement(block[index:], broke=False)

    def _statement(self, block: list[ast.stmt], broke: bool) -> int:
        """Rewrite `block[0]` if it must be, and give the number of statements that this accounts for."""
        statement, expressions = block[0], self._expressions
        if not (broke or expressions.is_changed(statement)):
            for name in _stored(statement) if isinstance(statement, ast.Assign) else ():
                expressions.kinds[name] = Kind.TENSOR if gives_tensor(statement.value) else Kind.UNKNOWN  # type: ignore[attr-defined]
            return 1
        match statement:
            case ast.If(test) if broke or expressions.is_changed(test):
                follows = [] if _is_elif(statement, self._lines) else block[1:]
                new, taken = self._without_branch(statement, follows)
                self._edits.append(_Edit(statement, block[taken - 1], self._simple(new)))
                return taken
            case ast.If() | ast.For() | ast.With() if not broke:
                headers = [child for child in ast.iter_child_nodes(statement) if not isinstance(child, ast.stmt)]
                if any(map(expressions.is_changed, headers)):
                    raise NoFix
                self._follow(statement.body)
                self._follow(getattr(statement, "orelse", []))
            case _:
                if ast.unparse(new := self._simple(statement)) != ast.unparse(statement):
                    self._edits.append(_Edit(statement, statement, new))
        return 1

    def _simple(self, statement: Any) -> ast.stmt:
        expressions, new = self._expressions, copy.copy(statement)
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                new.value, expressions.kinds[name] = expressions.value(value)
            case ast.AugAssign(ast.Name(name), _, value) if expressions.kinds.get(name) not in CONVERTED:
                new.value, kind = expressions.value(value)
                expressions.kinds[name] = joined([expressions.kinds.get(name, Kind.UNKNOWN), kind])
            case ast.Assign(targets, value) if not any(map(expressions.is_changed, targets)):
                new.value = expressions.unconverted(value)
            case ast.Return(ast.expr() as value) | ast.Expr(value):
                new.value = expressions.unconverted(value)
            case _:
                raise NoFix
        return new  # type: ignore[no-any-return]

    def _without_branch(self, branch: ast.If, follows: list[ast.stmt]) -> tuple[ast.stmt, int]:
        """The same as one statement with a conditional expression, and how many statements that stands for."""
        self._expressions.selected = branch.test
        match branch:
            case ast.If(_, [ast.Return()]):
                value, taken = _returned([branch, *follows])
                return ast.Return(value), taken
            case ast.If(test, [ast.AugAssign(target, op, value)], []) if type(op) in _NEUTRAL:
                return ast.AugAssign(target, op, ast.IfExp(test, value, ast.Constant(_NEUTRAL[type(op)]))), 1
            case ast.If(_, [ast.Assign([ast.Name(name) as target])]):
                return ast.Assign([target], self._assigned(name, [branch], branch), lineno=0), 1
        raise NoFix

    def _assigned(self, name: str, block: list[ast.stmt], branch: ast.If) -> ast.expr:
        match block:
            case [ast.Assign([ast.Name(other)], value)] if other == name:
                return value
            case [ast.If(test, body, orelse)]:
                return ast.IfExp(test, self._assigned(name, body, branch), self._assigned(name, orelse, branch))
            case [] if self._is_bound(name, branch):
                return ast.Name(name, ast.Load())
        raise NoFix

    def _is_bound(self, name: str, branch: ast.If) -> bool:
        """Whether the name has a value before the branch, to keep where that assigns none."""
        earlier = (node for node in ast.walk(self._scope) if getattr(node, "lineno", branch.lineno) < branch.lineno)
        read = (node for node in ast.walk(branch) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load))
        return any(name in (getattr(node, "id", None), getattr(node, "arg", None)) for node in (*earlier, *read))


def _returned(block: list[ast.stmt]) -> tuple[ast.expr, int]:
    """What a chain of branches and returns gives, and how many statements of the block the chain is."""
    match block:
        case [ast.Return(ast.expr() as value), *_]:
            return value, 1
        case [ast.If(test, [_] as body, [] | [_] as orelse), *rest]:
            otherwise, taken = _returned([*orelse, *rest])
            return ast.IfExp(test, _returned(body)[0], otherwise), 1 + taken - len(orelse)
    raise NoFix


def _stored(node: ast.AST) -> Iterator[str]:
    return (inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name) and isinstance(inner.ctx, ast.Store))


def _block_from(tree: ast.Module, line: int) -> tuple[ast.AST, list[ast.stmt]]:
    """The function or module around `line`, then the innermost statement on it with those that follow in its block."""
    scope: ast.AST = tree
    found: list[ast.stmt] = []
    for node in ast.walk(tree):
        for _, block in ast.iter_fields(node):
            for index, statement in enumerate(block if isinstance(block, list) else ()):
                holds_line = isinstance(statement, ast.stmt) and statement.lineno <= line <= (statement.end_lineno or 0)
                is_later = found and found[0] in block and not _may_break(found[0])  # After a semicolon.
                if holds_line and (is_later or not (found and found[0].lineno == statement.lineno)):
                    scope, found = found[0] if found and isinstance(found[0], _SCOPES) else scope, block[index:]
    if not found:
        raise NoFix
    return scope, found


def _may_break(statement: ast.stmt) -> bool:
    names = {getattr(node, "attr", None) or getattr(node, "id", None) for node in ast.walk(statement)}
    return bool(names & {"item", "numpy", "float"}) or any(isinstance(x, ast.IfExp) for x in ast.walk(statement))


def _test_on(statement: ast.stmt, line: int) -> ast.expr | None:
    """The test that broke, if the statement has only one on that line."""
    if isinstance(statement, ast.If):
        return statement.test
    tests = [node.test for node in ast.walk(statement) if isinstance(node, ast.IfExp) and node.test.lineno == line]
    return tests[0] if len(tests) == 1 else None


def _known_tensors(scope: ast.AST, line: int) -> dict[str, Kind]:
    """The names that, before `line`, were last given what PyTorch returns, or else had a tensor's method called."""
    kinds: dict[str, Kind] = {}
    nodes = [node for node in ast.walk(scope) if isinstance(node, ast.Assign | ast.Call) and node.lineno <= line]
    for node in sorted(nodes, key=lambda node: (node.lineno, isinstance(node, ast.Assign))):
        match node:
            case ast.Call(ast.Attribute(ast.Name(name))) if gives_tensor(node) and name not in ("torch", "F"):
                kinds[name] = Kind.TENSOR
            case ast.Assign(_, value) if node.lineno < line:
                kinds = {name: kind for name, kind in kinds.items() if name not in _stored(node)}
                kinds |= dict.fromkeys(_stored(node) if gives_tensor(value) else (), Kind.TENSOR)
    return kinds


def _is_elif(statement: ast.stmt, lines: list[str]) -> bool:
    return lines[statement.lineno - 1].encode()[statement.col_offset :].startswith(b"elif")


def _edited(lines: list[str], edit: _Edit) -> str:
    """The edit's lines with the new statement in place. Comments from inside the old ones go above it."""
    old = lines[edit.first.lineno - 1 : edit.last.end_lineno]
    before, after = (
        old[0].encode()[: edit.first.col_offset].decode(),
        old[-1].encode()[edit.last.end_col_offset :].decode(),
    )
    head, indent = [], before[: len(before) - len(before.lstrip())]
    if isinstance(edit.first, ast.If) and _is_elif(edit.first, lines):
        inner = lines[edit.first.body[0].lineno - 1][: edit.first.body[0].col_offset]
        head, before = [f"{indent}else:"], f"{indent}    " if inner.strip() else inner
        indent = before
    comments = [f"{indent}{comment}" for comment in _comments(old[:-1])]
    return "\n".join([*head, *comments, f"{before}{ast.unparse(edit.new)}{after}"])


def _comments(lines: list[str]) -> Iterator[str]:
    text = io.StringIO("".join(f"{line.strip()}\n" for line in lines))
    with suppress(tokenize.TokenError):  # The lines may end inside brackets.
        yield from (token.string for token in tokenize.generate_tokens(text.readline) if token.type == tokenize.COMMENT)
