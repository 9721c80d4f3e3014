"""Reads an expression or a statement without running it, and notes which of its parts compute and which set up.

    y = model(**tokenizer(text)).logits.softmax(-1)

has one part that sets up, `tokenizer(text)`, and two that compute: the call of `model`, and `softmax`.
Names are looked up in the real namespace, so the reading is as good as what has run so far.
"""

from __future__ import annotations

import ast
import builtins
import inspect
import textwrap
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

import torch

from compiler_lab.notebook import calls, guesses
from compiler_lab.notebook.calls import Purpose
from compiler_lab.notebook.guesses import BUILT, DATA, FRESH, TENSOR, UNKNOWN, Guess, Kind

_DEEPEST_CALL = 3  # How far the user's functions are followed.
_COMPUTES = (Purpose.MODEL, Purpose.OPERATION, Purpose.TRAINING)
_RESULTS = {
    **dict.fromkeys(_COMPUTES, TENSOR),
    Purpose.FACTORY: FRESH,
    Purpose.SET_UP: BUILT,
    Purpose.DRIVER: BUILT,
}
_SETS_UP = (Purpose.SET_UP, Purpose.DRIVER)


@dataclass(eq=False)
class Part:
    """A sub-expression that does something, with the parts inside it."""

    node: ast.AST
    purpose: Purpose
    inner: list[Part] = field(default_factory=list)
    certain: bool = True  # It is evaluated exactly once, in the statement's own scope.

    @property
    def computes(self) -> bool:
        return self.purpose in _COMPUTES

    @property
    def sets_up(self) -> bool:
        return self.purpose in _SETS_UP


def every(parts: list[Part]) -> Iterator[Part]:
    """In the order of evaluation."""
    for part in parts:
        yield from every(part.inner)
        yield part


def exposed(parts: list[Part]) -> Iterator[Part]:
    """Like `every`, without the arguments of set-up and output: what is computed only to be shown is no model."""
    for part in parts:
        if not part.sets_up and part.purpose is not Purpose.OUTPUT:
            yield from exposed(part.inner)
        yield part


class Reader:
    """One reader follows a stretch of statements, and remembers what they would assign."""

    def __init__(self, namespace: Mapping[str, Any], in_loop: bool = False, depth: int = 0) -> None:
        self.namespace, self.in_loop, self.depth = namespace, in_loop, depth
        self.assigned: dict[str, Guess] = {}
        self._parts: list[Part] = []
        self._certain = True

    def read(self, node: ast.AST) -> tuple[Guess, list[Part]]:
        outer, self._parts = self._parts, []
        guess, parts = self._visit(node), self._parts
        self._parts = outer
        return guess, parts

    def _visit(self, node: ast.AST) -> Guess:
        start = len(self._parts)
        guess, purpose = self._evaluate(node)
        if purpose is not None:
            self._parts[start:] = [Part(node, purpose, self._parts[start:], self._certain)]
        return guess

    def _evaluate(self, node: ast.AST) -> tuple[Guess, Purpose | None]:
        match node:
            case ast.Constant(value):
                return guesses.known(value), None
            case ast.Name(name):
                return self.look_up(name), None
            case ast.Attribute(owner, name):
                return guesses.attribute(self._visit(owner), name), None
            case ast.Subscript(container, index):
                return self._subscript(self._visit(container), self._visit(index))
            case ast.Call():
                return self._call(node)
            case ast.Compare(ops=[ast.Is() | ast.IsNot() | ast.In() | ast.NotIn()]):
                self._children(node)
                return UNKNOWN, None
            case ast.BinOp() | ast.UnaryOp() | ast.Compare() | ast.AugAssign():
                operands = self._children(node)
                if any(operand.is_tensor for operand in operands):
                    return self._bind(getattr(node, "target", None), TENSOR), Purpose.OPERATION
                return guesses.joined(operands), None
            case ast.Assign(targets, value):
                guess = self._visit(value)
                for target in targets:
                    self._bind(target, guess)
                writes = guess.is_tensor and any(self._writes_tensor(target) for target in targets)
                return UNKNOWN, Purpose.OPERATION if writes else None
            case ast.AnnAssign(target, _, ast.expr() as value) | ast.NamedExpr(target, value):
                return self._bind(target, self._visit(value)), None
            case ast.For(target, iterable) | ast.comprehension(target, iterable):
                items = self._visit(iterable)
                if isinstance(items.value, torch.utils.data.DataLoader):
                    self._parts.append(Part(iterable, Purpose.SET_UP, certain=False))
                self._bind(target, guesses.item(items))
                for child in node.body if isinstance(node, ast.For) else node.ifs:
                    self._visit(child)
                return UNKNOWN, None
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                with self._uncertain(), self._own_scope():
                    for generator in node.generators:
                        self._visit(generator)
                    return guesses.joined(
                        [self._visit(node.value if isinstance(node, ast.DictComp) else node.elt)]
                    ), None
            case ast.IfExp() | ast.BoolOp() | ast.If():
                with self._uncertain():
                    return guesses.joined(self._children(node)), None
            case ast.Lambda() | ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                return UNKNOWN, None
            case ast.keyword(_, value) | ast.Return(ast.expr() as value):
                return self._visit(value), None
            case ast.JoinedStr():
                self._children(node)
                return UNKNOWN, None
        return guesses.joined(self._children(node)), None

    def _children(self, node: ast.AST) -> list[Guess]:
        return [self._visit(child) for child in ast.iter_child_nodes(node)]

    def look_up(self, name: str) -> Guess:
        if name in self.assigned:
            return self.assigned[name]
        scope = self.namespace if name in self.namespace else vars(builtins)
        return guesses.known(scope[name]) if name in scope else UNKNOWN

    def _bind(self, target: ast.AST | None, guess: Guess) -> Guess:
        if isinstance(target, ast.Name):
            self.assigned[target.id] = TENSOR if guess.is_tensor else guess
        elif isinstance(target, ast.Tuple | ast.List):
            for element in target.elts:
                self._bind(element, guesses.item(guess))
        return guess

    def _writes_tensor(self, target: ast.expr) -> bool:
        return isinstance(target, ast.Subscript) and self.read(target.value)[0].is_tensor

    def _subscript(self, container: Guess, index: Guess) -> tuple[Guess, Purpose | None]:
        if container.kind is not Kind.TENSOR:
            return guesses.item(container, index), None
        fetches_batch = self.in_loop and not index.is_tensor
        return TENSOR, None if fetches_batch or isinstance(index.value, str) else Purpose.OPERATION

    def _call(self, node: ast.Call) -> tuple[Guess, Purpose | None]:
        start = len(self._parts)
        receiver, name = UNKNOWN, ""
        if isinstance(node.func, ast.Attribute):
            receiver, name = self._visit(node.func.value), node.func.attr
            callee = guesses.attribute(receiver, name)
        else:
            callee = self._visit(node.func)
        computed = any(part.computes for part in every(self._parts[start:]))
        arguments = [self._visit(argument) for argument in (*node.args, *node.keywords)]
        if receiver.is_tensor:
            purpose = calls.method_purpose(receiver, name, arguments)
        elif receiver.kind is Kind.BUILT and name != "forward":
            purpose = Purpose.SET_UP
        elif receiver.kind is Kind.DATA:
            purpose = Purpose.READ
        else:
            purpose = calls.purpose(callee, arguments)
        if purpose is Purpose.USERS:
            keywords = [str(keyword.arg) for keyword in node.keywords]
            purpose = _purpose_by_body(calls.unwrapped(callee.value), arguments, keywords, self.depth)
        if purpose is Purpose.MOVE:
            return receiver, None if computed else purpose
        if purpose in (Purpose.CONTAINER, Purpose.NEUTRAL, Purpose.READ):
            from_tensors = purpose is Purpose.READ or guesses.joined(arguments) is not UNKNOWN
            passed_on = guesses.joined([receiver, *arguments])
            return passed_on if purpose is Purpose.CONTAINER else DATA if from_tensors else UNKNOWN, None
        return _RESULTS.get(purpose, UNKNOWN), purpose

    @contextmanager
    def _uncertain(self) -> Iterator[None]:
        before, self._certain = self._certain, False
        yield
        self._certain = before

    @contextmanager
    def _own_scope(self) -> Iterator[None]:
        before = dict(self.assigned)
        yield
        self.assigned = before


def purpose_of_call(callee: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Purpose:
    """Of a call that is about to be made with these real arguments."""
    arguments = [guesses.known(value) for value in (*args, *kwargs.values())]
    purpose = calls.purpose(guesses.known(callee), arguments)
    return _purpose_by_body(calls.unwrapped(callee), arguments, list(kwargs)) if purpose is Purpose.USERS else purpose


def _purpose_by_body(function: Any, arguments: list[Guess], keywords: list[str], depth: int = 0) -> Purpose:
    """`make_batch()` sets up, `step(x)` computes, and `main()` does both. The keywords name the last arguments."""
    arguments = [TENSOR if argument is BUILT else argument for argument in arguments]  # `next(loader)`, most likely.
    given_tensors = any(argument.has_tensors for argument in arguments)
    body = _body(function) if depth < _DEEPEST_CALL else []
    reader = Reader(ChainMap(_closure(function), function.__globals__), depth=depth + 1)
    names, count = function.__code__.co_varnames, len(arguments) - len(keywords)
    receiver = [guesses.known(function.__self__)] if isinstance(function, MethodType) else []
    reader.assigned = dict.fromkeys(names, UNKNOWN)
    reader.assigned |= zip(names, [*receiver, *arguments[:count]], strict=False)
    reader.assigned |= zip(keywords, arguments[count:], strict=True)
    parts = [part for statement in body for part in reader.read(statement)[1]]
    found = {part.purpose for part in exposed(parts)}
    if any(part.purpose in (Purpose.MODEL, Purpose.DRIVER) for part in every(parts)):
        loops = any(isinstance(node, ast.For | ast.While) for statement in body for node in ast.walk(statement))
        trains = loops and Purpose.TRAINING in found  # Capture would unroll every epoch.
        return Purpose.DRIVER if trains or (found.intersection(_SETS_UP) and not given_tensors) else Purpose.MODEL
    if found.intersection(_COMPUTES) and (given_tensors or Purpose.SET_UP not in found):
        return Purpose.MODEL
    if found - {Purpose.OUTPUT}:
        return Purpose.SET_UP
    reads_tensors = not body and any(reader.look_up(name).is_tensor for name in function.__code__.co_names)
    return Purpose.MODEL if given_tensors or reads_tensors else Purpose.SET_UP


def _body(function: Any) -> list[ast.stmt]:
    """Empty where there is no source, and for a lambda, whose source cannot be told from its line's."""
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(function.__code__))).body[0]
    except (OSError, SyntaxError, IndexError):
        return []
    return definition.body if isinstance(definition, ast.FunctionDef) else []


def _closure(function: Any) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            values[name] = cell.cell_contents
        except ValueError:  # It has not been assigned yet.
            continue
    return values
