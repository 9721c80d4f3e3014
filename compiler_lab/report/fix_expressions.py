"""An expression rewritten so that its values stay tensors, where that plainly keeps its meaning.

    np.maximum(x.numpy(), 0)      --->      torch.clamp(x, min=0)
    s > 0 and not done.all()      --->      (s > 0) & ~done.all()

It goes by the syntax alone. A value that has become a tensor is followed to its uses, and any use that may need the
number or the array that it was raises `NoFix`.
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterable
from enum import IntEnum
from functools import reduce
from typing import Any

import torch

from compiler_lab.capture.interpreting.values import words

_NUMPY = ("np", "numpy")
_UNARY = words("abs ceil cos exp floor log log1p log2 sign sin sqrt square tan tanh")  # The same in math and NumPy.
_REDUCTIONS = words("sum mean")  # PyTorch takes NumPy's `axis` and `keepdims`.
_TAKE_EITHER = words("add sub mul div pow clamp clip masked_fill where gt ge lt le")  # A number, or a tensor.
_GIVE_BOOLS = words("any all isnan isinf isfinite gt ge lt le eq ne")
_GIVE_NO_TENSOR = words("item tolist numpy size dim numel nelement stride allclose equal type split values data_ptr")


class NoFix(Exception):
    pass


class Kind(IntEnum):
    """Arithmetic gives the greatest of its operands' kinds."""

    CONSTANT = 0
    UNKNOWN = 1
    NUMBER = 2  # It was a Python number, and the fix makes it a tensor.
    EITHER = 3  # It is a tensor now, and may or may not have been one.
    TENSOR = 4
    ARRAY = 5  # It was a NumPy array.


CONVERTED = (Kind.NUMBER, Kind.ARRAY)
Typed = tuple[Any, Kind]


class Expressions:
    """`kinds` has those of the variables. `detaches` keeps gradients out of a value that was a number."""

    def __init__(self, kinds: dict[str, Kind], detaches: bool) -> None:
        self.kinds, self.detaches = kinds, detaches
        self.selects = False  # Whether a branch has become `torch.where`.
        self.converted: set[Kind] = set()
        self.branch: ast.expr | None = None  # A test that is known to be a tensor, since capture broke at it.
        self.selected: ast.expr | None = None  # The test of the `if` statement that is being rewritten.
        self._done: dict[tuple[ast.expr, bool], Typed] = {}

    def value(self, node: ast.expr) -> Typed:
        if (node, self.detaches) not in self._done:
            self._done[node, self.detaches] = self._value(node)
        return self._done[node, self.detaches]

    def _value(self, node: ast.expr) -> Typed:
        match node:
            case ast.Constant(bool() | int() | float()):
                return node, Kind.CONSTANT
            case ast.Name(name):
                return node, self.kinds.get(name, Kind.UNKNOWN)
            case ast.Call():
                return self._call(node)
            case ast.BinOp(left, op, right):
                (left, a), (right, b) = self.value(left), self.value(right)
                return ast.BinOp(left, op, right), joined([a, b])
            case ast.UnaryOp(op, operand) if not isinstance(op, ast.Not):
                operand, kind = self.value(operand)
                return ast.UnaryOp(op, operand), kind
            case ast.Compare(
                left, [ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE() | ast.Eq() | ast.NotEq() as op], [other]
            ):
                (left, a), (other, b) = self.value(left), self.value(other)
                return ast.Compare(left, [op], [other]), joined([a, b])
            case ast.IfExp(test, yes, no) if test in (self.branch, self.selected) or self.is_changed(test):
                return self.select(test, yes, no)
            case ast.Subscript(container, index):
                container, kind = self.value(container)
                return ast.Subscript(container, self.unconverted(index)), kind
            case ast.FormattedValue(value, -1, spec) if self.value(value)[1] is Kind.NUMBER:
                return ast.FormattedValue(value, -1, spec and self.unconverted(spec)), Kind.UNKNOWN  # The same text.
        return self._with_parts_unconverted(node), Kind.UNKNOWN

    def unconverted(self, node: ast.expr) -> Any:
        """For a place where a tensor would not do for a number or an array."""
        node, kind = self.value(node)
        if kind in CONVERTED:
            raise NoFix
        return node

    def is_changed(self, node: ast.AST) -> bool:
        """Whether it reads a value that the fix makes a tensor."""
        names = (inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name))
        return any(self.kinds.get(name) in (*CONVERTED, Kind.EITHER) for name in names)

    def select(self, test: ast.expr, yes: ast.expr, no: ast.expr) -> Typed:
        """Both sides are computed, so neither may write, or be anything but a number or a tensor."""
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            self.branch = test.operand if test is self.branch else self.branch
            return self.select(test.operand, no, yes)
        condition, sides = self.condition(test), [self._side(yes), self._side(no)]
        self.selects, kind = True, max(kind for _, kind in sides)
        kind = {Kind.CONSTANT: Kind.NUMBER, Kind.UNKNOWN: Kind.EITHER}.get(kind, kind)
        return _torch("where", condition, *(side for side, _ in sides)), kind

    def _side(self, node: ast.expr) -> Typed:
        if isinstance(node, ast.IfExp):
            return self.select(node.test, node.body, node.orelse)
        methods = (inner.attr for inner in ast.walk(node) if isinstance(inner, ast.Attribute))
        side, kind = self.value(node)
        is_value = isinstance(side, ast.Name | ast.Call | ast.BinOp | ast.UnaryOp | ast.Subscript | ast.Attribute)
        if any(name.endswith("_") for name in methods) or not (is_value or kind is not Kind.UNKNOWN):
            raise NoFix
        return side, kind

    def condition(self, test: ast.expr) -> ast.expr:
        """A tensor of bools. A Python operand may be guarding the others, so with one there is no fix."""
        match test:
            case ast.UnaryOp(ast.Not(), operand):
                return ast.UnaryOp(ast.Invert(), self.condition(operand))
            case ast.BoolOp(op, operands):
                both = ast.BitAnd() if isinstance(op, ast.And) else ast.BitOr()
                return reduce(lambda a, b: ast.BinOp(a, both, b), map(self.condition, operands))
            case ast.Compare(left, [_, _, *_] as ops, others):
                pairs = zip([left, *others], ops, others, strict=False)
                return self.condition(ast.BoolOp(ast.And(), [ast.Compare(a, [op], [b]) for a, op, b in pairs]))
            case ast.Compare(ops=[ast.Is() | ast.IsNot() | ast.In() | ast.NotIn()]):
                raise NoFix
            case ast.Call(ast.Name("bool"), [inner], []) | ast.Call(ast.Attribute(inner, "item"), [], []):
                self.branch = inner if isinstance(test.func, ast.Attribute) else self.branch
                return self.condition(inner)
            case ast.Compare(ast.Name(name), _, [ast.Constant()]) if test is self.branch:
                self.kinds[name] = max(self.kinds.get(name, Kind.TENSOR), Kind.NUMBER)
        detaches, self.detaches = self.detaches, False
        new, kind = self.value(test)
        self.detaches = detaches
        if kind < Kind.NUMBER and test is not self.branch:
            raise NoFix
        is_bool = isinstance(new, ast.Compare) or (isinstance(new, ast.Call) and _name(new) in _GIVE_BOOLS)
        return new if is_bool else ast.Compare(new, [ast.NotEq()], [ast.Constant(0)])

    def _call(self, node: ast.Call) -> Typed:
        match node:
            case ast.Call(ast.Attribute(tensor, "item"), [], []):
                return self._as_number(self.value(tensor)[0])
            case ast.Call(ast.Name("float"), [argument], []) if self.value(argument)[1] >= Kind.NUMBER:
                return self._as_number(self.value(argument)[0])
            case ast.Call(ast.Attribute(ast.Call(ast.Attribute(tensor, "cpu"), [], []) | tensor, "numpy"), [], []):
                self.converted.add(Kind.ARRAY)
                return self.unconverted(tensor), Kind.ARRAY
        arguments = [self.value(argument) for argument in node.args]
        kinds = [kind for _, kind in arguments] + [self.value(keyword.value)[1] for keyword in node.keywords]
        receiver: Any
        receiver, kind = self.value(node.func.value) if isinstance(node.func, ast.Attribute) else (None, Kind.UNKNOWN)
        module = receiver.id if isinstance(receiver, ast.Name) else ""
        if kind is Kind.ARRAY and (_name(node) in (*_REDUCTIONS, "reshape") or _is_bare(node, "max", "min")):
            return self._with_parts_unconverted(node, func=ast.Attribute(receiver, _name(node))), kind
        if kind in CONVERTED:
            raise NoFix
        if not any(each in CONVERTED for each in kinds):
            return self._with_parts_unconverted(node), Kind.TENSOR if gives_tensor(node) else Kind.UNKNOWN
        if module in (*_NUMPY, "math") or receiver is None:
            return self._in_torch(node, module, arguments)
        if module == "torch" and _name(node) in ("from_numpy", "as_tensor", "tensor") and len(kinds) == 1 and arguments:
            is_copy = _name(node) == "tensor"
            return _method(arguments[0][0], "clone") if is_copy else arguments[0][0], Kind.TENSOR
        if _name(node) in _TAKE_EITHER and Kind.ARRAY not in kinds and len(node.args) + len(node.keywords) <= 3:
            keywords = [ast.keyword(keyword.arg, self.value(keyword.value)[0]) for keyword in node.keywords]
            return ast.Call(ast.Attribute(receiver, _name(node)), [new for new, _ in arguments], keywords), Kind.TENSOR
        raise NoFix

    def _as_number(self, tensor: ast.expr) -> Typed:
        self.converted.add(Kind.NUMBER)
        is_detached = isinstance(tensor, ast.Call) and _name(tensor) == "detach"
        return _method(tensor, "detach") if self.detaches and not is_detached else tensor, Kind.NUMBER

    def _in_torch(self, node: ast.Call, module: str, arguments: list[Typed]) -> Typed:
        """A call of NumPy's, of `math`'s or of a built-in, with a converted argument."""
        name, values = _name(node), [value for value, _ in arguments]
        kind = max((kind for _, kind in arguments if kind in CONVERTED), default=Kind.UNKNOWN)
        tensors = [each >= Kind.NUMBER for _, each in arguments]
        if module in _NUMPY and name in _REDUCTIONS and tensors[:1] == [True] and not any(tensors[1:]):
            keywords = [self._with_parts_unconverted(keyword) for keyword in node.keywords]
            return ast.Call(ast.Attribute(ast.Name("torch"), name), values, keywords), kind
        if node.keywords or (not module and kind is Kind.ARRAY and name != "abs"):
            raise NoFix
        bounds = {"maximum": "min", "minimum": "max"} if module else {"max": "min", "min": "max"}
        if name in bounds and len(values) == 2:  # `torch.maximum` takes no number.
            tensor, other = values if tensors[0] else values[::-1]
            return ast.Call(_torch("clamp").func, [tensor], [ast.keyword(bounds[name], other)]), kind
        same = {("matmul", (True, True)), ("clip", (True, False, False)), ("clip", (True, True, True))}
        is_where = name == "where" and len(values) == 3 and tensors[0]
        is_unary = tensors == [True] and (name in _UNARY if module else name == "abs")
        if is_unary or (module in _NUMPY and (is_where or (name, tuple(tensors)) in same)):
            return _torch(name, *values), kind
        raise NoFix

    def _with_parts_unconverted(self, node: Any, **given: ast.expr) -> Any:
        def part(value: Any) -> Any:
            if isinstance(value, list):
                return [part(each) for each in value]
            if isinstance(value, ast.AST):
                return self.unconverted(value) if isinstance(value, ast.expr) else self._with_parts_unconverted(value)
            return value

        new = copy.copy(node)
        for name, value in ast.iter_fields(node):
            setattr(new, name, given.get(name) or part(value))
        return new


def joined(kinds: Iterable[Kind]) -> Kind:
    found = set(kinds)
    return Kind.EITHER if max(found) is Kind.NUMBER and Kind.UNKNOWN in found else max(found)


def gives_tensor(node: ast.AST) -> bool:
    """Whether it is a call of PyTorch's, or arithmetic on one."""
    match node:
        case ast.Call(ast.Attribute(owner, name)) if name not in _GIVE_NO_TENSOR and not name.startswith("is_"):
            module = owner.id if isinstance(owner, ast.Name) else ""
            is_python = isinstance(owner, ast.Call) and _name(owner) in _GIVE_NO_TENSOR
            is_operator = hasattr(torch.Tensor, name) and module not in (*_NUMPY, "math") and not is_python
            return is_operator or module == "F" or (module == "torch" and name.startswith(("rand", "ones", "zeros")))
        case ast.BinOp() | ast.UnaryOp(ast.USub()):
            return any(map(gives_tensor, ast.iter_child_nodes(node)))
    return False


def _name(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _is_bare(call: ast.Call, *names: str) -> bool:
    return _name(call) in names and not (call.args or call.keywords)


def _torch(name: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(ast.Name("torch"), name), list(arguments), [])


def _method(receiver: ast.expr, name: str) -> ast.Call:
    return ast.Call(ast.Attribute(receiver, name), [], [])
