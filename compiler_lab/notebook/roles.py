"""Which statements of a cell are compiled, decided just before they run.

    model = Net().eval()        set-up        plain Python
    y = model(x)                computation   \\
    k = 2                       neutral        | one stretch, compiled as one function
    z = y.softmax(-1) * k       computation   /
    print(z.shape)              neutral       plain Python, since no computation follows

A statement may be both. Set-up inside computation, as in `model(**tokenizer(text))`, is evaluated first and
passed in. A model that is called inside set-up, as in `plt.plot(model(x))`, is compiled where it stands.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from compiler_lab.notebook.calls import Purpose
from compiler_lab.notebook.reading import Part, Reader, every, exposed

_SIMPLE = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr, ast.Assert, ast.Delete, ast.Pass, ast.Raise)
_PREPARES = (Purpose.FACTORY, Purpose.MOVE)


class Role(Enum):
    SET_UP = auto()
    COMPUTATION = auto()
    NEUTRAL = auto()


@dataclass
class Stretch:
    """What becomes one compiled function: consecutive statements, or one expression."""

    nodes: Sequence[ast.AST]
    hoisted: list[ast.AST]  # Sub-expressions that are evaluated outside it and passed in.


@dataclass
class Plan:
    """What to do at one statement. With no stretches and no drivers, it runs as it is."""

    statements: int = 1  # How many statements this accounts for.
    stretches: list[Stretch] = field(default_factory=list)
    drivers: list[Any] = field(default_factory=list)  # Calls in it of functions such as `main`.
    note: str = ""


def plan(
    block: Sequence[ast.stmt], namespace: Mapping[str, Any], in_loop: bool, forced_from: float, first: bool
) -> Plan:
    """The plan for `block[0]`. `first` says that nothing in the cell has been compiled yet."""
    reader = Reader(namespace, in_loop)
    role, parts = _role(block[0], reader, forced_from)
    if role is not Role.COMPUTATION:
        return _plan_plain(block[0], parts, namespace, first)
    length = 1
    for index, statement in enumerate(block[1:], start=2):
        role, later = _role(statement, reader, forced_from)
        if role is Role.SET_UP or (statement.lineno < forced_from and any(part.sets_up for part in _hoistable(later))):
            break
        length = index if role is Role.COMPUTATION else length
    hoisted = [] if block[0].lineno >= forced_from else [part.node for part in _hoistable(parts)]
    return Plan(length, [Stretch(block[:length], hoisted)])


def _role(statement: ast.stmt, reader: Reader, forced_from: float) -> tuple[Role, list[Part]]:
    if not fits_in_function(statement):
        return Role.SET_UP, []
    if isinstance(statement, ast.If) and not _depends_on_tensors(statement.test, reader):
        return Role.SET_UP, []  # Its branches are planned when they are reached.
    parts = reader.read(statement)[1]
    seen = list(exposed(parts))
    if statement.lineno >= forced_from:
        return Role.COMPUTATION, parts
    if isinstance(statement, ast.If):
        return Role.SET_UP if any(part.sets_up for part in seen) else Role.COMPUTATION, parts
    runs_model = any(part.purpose is Purpose.MODEL for part in seen)
    repeats_set_up = any(part.sets_up and not part.certain for part in seen)
    checks = isinstance(statement, ast.Assert)
    if runs_model or (any(part.computes for part in seen) and not repeats_set_up and not checks):
        return Role.COMPUTATION, parts
    hides_model = any(part.purpose is Purpose.MODEL for part in every(parts))
    prepares = any(part.sets_up or part.purpose in _PREPARES for part in seen)
    return Role.SET_UP if prepares or hides_model else Role.NEUTRAL, parts


def _plan_plain(statement: ast.stmt, parts: list[Part], namespace: Mapping[str, Any], first: bool) -> Plan:
    if isinstance(statement, ast.If | ast.While):
        if _depends_on_tensors(statement.test, Reader(namespace)):
            return Plan(note=f"The condition on line {statement.lineno} ran as plain Python, between graphs.")
        return Plan()
    prints = any(part.purpose is Purpose.OUTPUT for part in parts)
    if drivers := [part.node for part in every(parts) if part.purpose is Purpose.DRIVER]:
        return Plan(drivers=drivers)
    stretches = [
        Stretch([part.node], [inner.node for inner in _hoistable([part])])
        for part in _outermost_computations(parts)
        if (first and prints) or any(inner.purpose is Purpose.MODEL for inner in every([part]))
    ]
    return Plan(1, stretches)


def _outermost_computations(parts: list[Part]) -> Iterator[Part]:
    for part in parts:
        if not part.computes:
            yield from _outermost_computations(part.inner)
        elif part.certain and isinstance(part.node, ast.expr):
            yield part


def _hoistable(parts: list[Part]) -> list[Part]:
    """The set-up that comes before any computation, so that evaluating it first changes no order."""
    found: list[Part] = []

    def search(parts: list[Part], within: Purpose | None) -> bool:
        for part in parts:
            is_input = part.purpose is Purpose.FACTORY and (within is Purpose.MODEL or _draws_input(part))
            builds_input = part.purpose is Purpose.MOVE or is_input
            if part.certain and (part.sets_up or builds_input):
                found.append(part)
            elif not search(part.inner, part.purpose) or part.computes or part.purpose is Purpose.FACTORY:
                return False
        return True

    search(parts, None)
    return found


def _draws_input(factory: Part) -> bool:
    """In `torch.randn(8).sin()` the draw only makes an input, so it is kept out of the graph and of its time."""
    call = factory.node
    return (
        isinstance(call, ast.Call)
        and ast.unparse(call.func).rpartition(".")[2].startswith("rand")
        and not factory.inner
    )


def _depends_on_tensors(test: ast.expr, reader: Reader) -> bool:
    guess, parts = reader.read(test)
    return guess.is_tensor or any(part.computes for part in every(parts))


def fits_in_function(statement: ast.stmt) -> bool:
    for node in ast.walk(statement):
        if isinstance(node, ast.stmt) and not isinstance(node, (*_SIMPLE, ast.If)):
            return False
        if isinstance(node, ast.Await | ast.Yield | ast.YieldFrom) or getattr(node, "is_async", False):
            return False
        if isinstance(node, ast.Name) and node.id in ("get_ipython", "locals", "vars", "eval", "exec", "dir"):
            return False
    return not (isinstance(statement, ast.AnnAssign) and statement.value is None)
