"""The code that keeps a cell's speed-up without the magic: its own statements, with each compiled stretch a function.

    h = F.layer_norm(x, (64,))            @compiler_lab.compile()
    y = F.gelu(h)               --->      def fast(x):
                                              h = F.layer_norm(x, (64,))
                                              y = F.gelu(h)
                                              return h, y

                                          h, y = fast(x)

It goes from the first statement that holds compiled code to the last, and can be pasted in their place.
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from typing import Any

from compiler_lab.explaining.engines import Engine, call_to_compile
from compiler_lab.notebook.guesses import holds_tensors
from compiler_lab.notebook.pieces import body_of, parameter_names, replaced, stored_names
from compiler_lab.notebook.roles import Stretch


def code_to_keep(
    statements: list[ast.stmt], stretches: Sequence[Stretch], namespace: Mapping[str, Any], engine: Engine
) -> str:
    decorator = call_to_compile(engine)
    if not stretches or decorator is None:
        return ""
    taken = {node.id for statement in statements for node in ast.walk(statement) if isinstance(node, ast.Name)}
    names = (name for n in count(1) if (name := "fast" + f"_{n}" * (n > 1)) not in taken)
    holders = {node: at for at, statement in enumerate(statements) for node in ast.walk(statement)}
    definitions: dict[int, list[str]] = {}
    calls: dict[ast.AST, ast.AST] = {}
    for stretch, name in zip(stretches, names, strict=False):
        at = holders[stretch.nodes[0]]
        if (model := _only_call(stretch, statements[at])) is not None:
            definition, calls[model] = f"{name} = {call_to_compile(engine, ast.unparse(model))}", ast.Name(name)
        else:
            function, call = _as_function(stretch, name, namespace, is_shown=stretch.nodes[-1] is statements[-1])
            definition = f"@{decorator}\n{ast.unparse(function)}"
            calls |= {node: _Gone() for node in stretch.nodes[1:]} | {stretch.nodes[0]: call}
        definitions.setdefault(at, []).append(definition)
    blocks = [f"import {engine.package}", ""]
    for at in range(min(definitions), max(holders[stretch.nodes[-1]] for stretch in stretches) + 1):
        blocks += (f"\n{definition}\n" for definition in definitions.get(at, ()))
        kept = _WithoutGone().visit(ast.Module([replaced(statements[at], calls)], []))
        blocks += filter(None, [ast.unparse(ast.fix_missing_locations(kept))])
    return "\n".join(blocks).replace("\n\n\n", "\n\n")


class _Gone(ast.Pass):
    """Stands for a statement that has moved into a function."""


class _WithoutGone(ast.NodeTransformer):
    def visit(self, node: ast.AST) -> Any:
        return None if isinstance(node, _Gone) else self.generic_visit(node)


def _only_call(stretch: Stretch, holder: ast.stmt) -> ast.expr | None:
    """The model, if the stretch does nothing but call one that exists before `holder` runs."""
    match list(stretch.nodes):
        case [ast.Assign([ast.Name()], ast.Call() as call) | ast.Expr(ast.Call() as call) | (ast.Call() as call)]:
            given = [*call.args, *(keyword.value for keyword in call.keywords)]
            are_plain = all(isinstance(node, ast.Name | ast.Constant) or node in stretch.hoisted for node in given)
            defined = {getattr(node, "name", None) for node in ast.walk(holder)} | set(stored_names([holder]))
            if are_plain and isinstance(call.func, ast.Name) and call.func.id not in defined:
                return call.func
    return None


def _as_function(stretch: Stretch, name: str, namespace: Mapping[str, Any], is_shown: bool) -> tuple[ast.AST, ast.AST]:
    """The definition, and what calls it in the stretch's place. A name that is only sometimes bound stays global."""
    body, hoisted = body_of(stretch), parameter_names(stretch)
    stored, bound, read = dict.fromkeys(_assigned(body)), set(hoisted), dict[str, None]()
    _follow(body, bound, read)
    last: Any = stretch.nodes[-1]
    has_value = isinstance(last, ast.expr) or (isinstance(last, ast.Expr) and is_shown)
    if isinstance(last, ast.Expr) and not is_shown:
        body[-1] = ast.Expr(body[-1].value)
    returned = [] if has_value else [each for each in stored if each in bound or (each in read and each in namespace)]
    shared = [each for each in stored if each not in returned]
    given = [x for x in read if x in returned or (x not in stored and holds_tensors(namespace.get(x)))]
    function: Any = ast.parse(f"def {name}({', '.join([*given, *hoisted])}): pass").body[0]
    function.body = [*[ast.Global(shared)] * bool(shared), *body]
    arguments: list[Any] = [*map(ast.Name, given), *copy.deepcopy(stretch.hoisted)]
    call = ast.Call(ast.Name(name), arguments, [])
    if not returned:
        return ast.fix_missing_locations(function), call if isinstance(last, ast.expr) else ast.Expr(call)
    assignment: Any = ast.parse(f"{', '.join(returned)} = 0").body[0]
    function.body += ast.parse(f"return {', '.join(returned)}").body
    assignment.value = call
    return ast.fix_missing_locations(function), assignment


def _follow(block: list[Any], bound: set[str], read: dict[str, None]) -> None:
    """Add the names that are sure to be bound after the block, and those that it may read before it binds them."""
    for statement in block:
        used = statement.test if isinstance(statement, ast.If) else statement
        names = [node for node in ast.walk(used) if isinstance(node, ast.Name)]
        is_update = isinstance(statement, ast.AugAssign | ast.Delete)
        read |= {x.id: None for x in names if x.id not in bound and (is_update or isinstance(x.ctx, ast.Load))}
        if isinstance(statement, ast.If):
            sides = set(bound), set(bound)
            _follow(statement.body, sides[0], read)
            _follow(statement.orelse, sides[1], read)
            bound.clear()
            bound.update(sides[0] & sides[1])
        elif isinstance(statement, ast.Delete):
            bound -= set(stored_names(statement.targets))
        elif isinstance(statement, ast.Assign | ast.AugAssign):
            bound.update(stored_names(getattr(statement, "targets", None) or [statement.target]))  # type: ignore[union-attr]


def _assigned(body: list[Any]) -> Iterable[str]:
    """Without the variables of comprehensions, which are their own."""
    loops = (node for statement in body for node in ast.walk(statement) if isinstance(node, ast.comprehension))
    own = {node for loop in loops for node in ast.walk(loop.target)}
    names = (node for statement in body for node in ast.walk(statement) if isinstance(node, ast.Name))
    return (node.id for node in names if not isinstance(node.ctx, ast.Load) and node not in own)
