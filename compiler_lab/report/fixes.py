"""Rewritten source for the commonest graph breaks: `.item()`, a trip through NumPy, and a branch on data.

A fix is a suggestion made from the syntax alone. The explorer's Verify button checks it by running it.
"""

from __future__ import annotations

import ast
import copy
import textwrap
from collections.abc import Callable

from compiler_lab.report.document import Fix

# NumPy functions whose namesake in torch means the same when given positional arrays.
_SAME_IN_TORCH = frozenset(
    {"abs", "ceil", "clip", "cos", "exp", "floor", "log", "log1p", "matmul", "maximum", "mean", "minimum", "sign"}
    | {"sin", "sqrt", "square", "sum", "tan", "tanh", "where"}
)

Rewrite = tuple[list[ast.stmt], list[ast.stmt], str]  # The old statements, the new ones, and a caveat.


def suggest_fix(lines: list[str], line: int) -> Fix | None:
    try:
        tree = ast.parse("\n".join("" if text.startswith(("%", "!")) else text for text in lines))
    except (SyntaxError, ValueError):
        return None
    block = _block_from(tree, line)
    for rule in _RULES if block else ():
        if rewrite := rule(block):
            old, new, caveat = rewrite
            first = lines[old[0].lineno - 1]
            indent = first[: old[0].col_offset]
            if indent.strip():  # It shares its line with another statement.
                return None
            before = "\n".join(lines[old[0].lineno - 1 : old[-1].end_lineno])
            after = textwrap.indent("\n".join(map(ast.unparse, new)), indent)
            return Fix(old[0].lineno, before, after, caveat)
    return None


def _block_from(tree: ast.AST, line: int) -> list[ast.stmt]:
    """The innermost statement on `line`, and those after it in its block."""
    found: list[ast.stmt] = []
    for node in ast.walk(tree):
        for _, block in ast.iter_fields(node):
            for index, statement in enumerate(block if isinstance(block, list) else ()):
                holds_line = isinstance(statement, ast.stmt) and statement.lineno <= line <= (statement.end_lineno or 0)
                if holds_line and not (found and found[0].lineno == statement.lineno):
                    found = block[index:]
    return found


def _select_instead_of_branching(block: list[ast.stmt]) -> Rewrite | None:
    caveat = "Both sides are now computed, so they must have the same shape and no side effects."
    match block:
        case [ast.If(test, [ast.Return(yes)], [ast.Return(no)]), *_] if yes and no:
            return block[:1], [ast.Return(_where(test, yes, no))], caveat
        case [ast.If(test, [ast.Return(yes)], []), ast.Return(no), *_] if yes and no:
            return block[:2], [ast.Return(_where(test, yes, no))], caveat
        case [ast.If(test, [ast.Assign([ast.Name(name)], yes)], orelse), *_]:
            match orelse:
                case []:
                    return block[:1], [_assign(name, _where(test, yes, ast.Name(name)))], caveat
                case [ast.Assign([ast.Name(other)], no)] if other == name:
                    return block[:1], [_assign(name, _where(test, yes, no))], caveat
        case [ast.Return(ast.IfExp(test, yes, no)), *_]:
            return block[:1], [ast.Return(_where(test, yes, no))], caveat
        case [ast.Assign([ast.Name(name)], ast.IfExp(test, yes, no)), *_]:
            return block[:1], [_assign(name, _where(test, yes, no))], caveat
    return None


def _stay_in_torch(block: list[ast.stmt]) -> Rewrite | None:
    """The trip starts at the break, and may go on in the statements that follow."""
    old: list[ast.stmt] = []
    new: list[ast.stmt] = []
    for statement in block:
        changed = _changed(statement, _WithoutNumPy())
        if changed is None:
            break
        old.append(statement)
        new.append(changed)
    return (old, new, "The values stay tensors, and PyTorch's rules for dtypes apply.") if old else None


def _keep_the_tensor(block: list[ast.stmt]) -> Rewrite | None:
    changed = _changed(block[0], _WithoutItem())
    caveat = "The value is now a tensor with no dimensions, which works in arithmetic but not as a size."
    return (block[:1], [changed], caveat) if changed else None


_RULES: tuple[Callable[[list[ast.stmt]], Rewrite | None], ...] = (
    _select_instead_of_branching,
    _stay_in_torch,
    _keep_the_tensor,
)


def _changed(statement: ast.stmt, transformer: ast.NodeTransformer) -> ast.stmt | None:
    if not isinstance(statement, ast.Assign | ast.AugAssign | ast.Return):
        return None
    changed = transformer.visit(copy.deepcopy(statement))
    return changed if ast.dump(changed) != ast.dump(statement) else None


def _where(test: ast.expr, yes: ast.expr, no: ast.expr) -> ast.expr:
    return ast.Call(ast.Attribute(ast.Name("torch"), "where"), [_WithoutItem().visit(copy.deepcopy(test)), yes, no], [])


def _assign(name: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(name)], value, lineno=0)


class _WithoutItem(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        match self.generic_visit(node):
            case ast.Call(ast.Attribute(tensor, "item"), [], []):
                return tensor
        return node


class _WithoutNumPy(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        match self.generic_visit(node):
            case ast.Call(ast.Attribute(ast.Call(ast.Attribute(tensor, "cpu"), [], []), "numpy"), [], []):
                return tensor
            case ast.Call(ast.Attribute(tensor, "numpy"), [], []):
                return tensor
            case ast.Call(ast.Attribute(ast.Name("torch"), "from_numpy"), [array], []):
                return array
            case ast.Call(ast.Attribute(ast.Name("np" | "numpy"), name), arguments, []) if name in _SAME_IN_TORCH:
                return ast.Call(ast.Attribute(ast.Name("torch"), name), arguments, [])
        return node
