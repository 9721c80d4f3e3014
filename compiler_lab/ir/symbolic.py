"""Our sizes, handed to PyTorch as `torch.SymInt`, and the guards that branching on them leaves behind.

    env = SizeEnv()
    n = env.symbol("x.shape[0]", 8)
    if n % 2 == 0: ...                   # True for 8, and remembered
    env.guards[0].text(env.describe)     # 'x.shape[0] % 2 == 0'

PyTorch asks a node for every operation on a symbolic number, so the three node classes here follow its
protocol by name. A float that is more than a quotient of sizes is not tracked: its sizes become constants.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from compiler_lab import internals
from compiler_lab.ir import sizes
from compiler_lab.ir.sizes import Atom, Expr, Size, hint, surely_nonnegative
from compiler_lab.ir.strides import is_dense

Relation = Literal["==", "!=", ">=", "<"]
TESTS = {"==": operator.eq, "!=": operator.ne, ">=": operator.ge, "<": operator.lt}
_OPPOSITE: dict[Relation, Relation] = {"==": "!=", "!=": "==", ">=": "<", "<": ">="}
_LONGEST = 3000  # Characters in a size's key, for each symbol in it. A symbol takes about fifteen.


@dataclass(frozen=True)
class Condition:
    """`difference <relation> 0`."""

    difference: Size
    relation: Relation

    def negated(self) -> Condition:
        return Condition(self.difference, _OPPOSITE[self.relation])

    def holds_now(self) -> bool:
        return bool(TESTS[self.relation](hint(self.difference), 0))

    def proof(self) -> bool | None:
        """Its truth for all values of the symbols, or None where that varies or we cannot tell."""
        d = self.difference
        if isinstance(d, int):
            return self.holds_now()
        if self.relation in ("==", "!="):
            return self.relation == "!=" if surely_nonnegative(d - 1) or surely_nonnegative(-d - 1) else None
        return self.holds_now() if surely_nonnegative(d) or surely_nonnegative(-d - 1) else None

    def text(self, spell: Callable[[Atom], str | None] = lambda atom: None) -> str:
        """As Python source, with what is subtracted moved to the right."""
        right = sizes.from_terms({m: -c for m, c in sizes.terms_of(self.difference).items() if c < 0})
        return f"{sizes.to_text(self.difference + right, spell)} {self.relation} {sizes.to_text(right, spell)}"


class SizeEnv:
    """The size symbols of one graph, and all that has been assumed of them."""

    def __init__(self) -> None:
        self.names: dict[Atom, str] = {}  # What the user would call each symbol.
        self.guards: list[Condition] = []
        self.replacements: dict[Atom, Size] = {}  # Equalities among the guards, solved for a symbol.
        self.data_dependent: dict[Atom, int] = {}  # Those symbols, numbered in the graph's order.
        self.expected: list[Condition] = []  # What is assumed of those. The graph itself checks it.
        self.forced: list[Atom] = []  # Those of them that something has wanted as a constant.
        self._facts: set[Condition] = set()  # All of `guards` and `expected`.
        self._by_symbol: tuple[int, dict[Atom | None, list[Condition]]] = 0, {}
        self._floors: dict[Atom, int] = {}  # Lower bounds that guards have raised.

    def symbol(self, name: str, value: int, low: int | None = 2) -> torch.SymInt:
        """A new unknown that is `value` now. That it is at least `low` becomes a guard.

        Sizes 0 and 1 should stay constants, as they decide broadcasting and contiguity.
        """
        unknown = sizes.symbol(f"s{len(self.names)}", low, None, value)
        (atom,) = unknown.symbols
        self.names[atom] = name
        if low is not None:
            self._assume(Condition(unknown - low, ">="))
        return torch.SymInt(IntNode(self, unknown))  # type: ignore[arg-type]

    def data_dependent_symbol(self, name: str, guess: int, low: int | None) -> Atom:
        """A new unknown whose value is known only while the graph runs."""
        (atom,) = sizes.symbol(f"u{len(self.data_dependent)}", low, None, guess).symbols
        self.names[atom] = name
        self.data_dependent[atom] = len(self.data_dependent)
        if low is not None:
            self._assume(Condition(atom.expr - low, ">="))
        return atom

    def last_data_dependent(self, size: Size) -> Atom | None:
        """Of the symbols in `size` that depend on data, the one that is found last."""
        order = self.data_dependent
        return max(order.keys() & sizes.symbols_of(size), key=order.__getitem__, default=None)

    def expected_of(self, symbol: Atom) -> list[Condition]:
        """What can be checked once `symbol` is known, and no sooner."""
        if self._by_symbol[0] != len(self._facts):
            given = {atom: value for atom, value in self.replacements.items() if atom not in self.data_dependent}
            conditions = (Condition(sizes.substitute(x.difference, given), x.relation) for x in self.expected)
            self._by_symbol = len(self._facts), {}
            for condition in dict.fromkeys(conditions):
                self._by_symbol[1].setdefault(self.last_data_dependent(condition.difference), []).append(condition)
        return self._by_symbol[1].get(symbol, [])

    def _assume(self, fact: Condition) -> None:
        self._facts.add(fact)
        (self.expected if self.last_data_dependent(fact.difference) else self.guards).append(fact)

    def describe(self, atom: Atom) -> str | None:
        return self.names.get(atom)

    def wrap(self, size: Size) -> Any:
        """`size` as PyTorch wants it: an `int` or a `torch.SymInt`."""
        size = self.resolve(size)
        return size if isinstance(size, int) else torch.SymInt(IntNode(self, size))  # type: ignore[arg-type]

    def resolve(self, size: Size) -> Size:
        return sizes.substitute(size, self.replacements) if self.replacements else size

    def decide(self, condition: Condition) -> bool:
        """Whether `condition` holds in this call. Unless that is so in every call, it becomes a guard."""
        condition = Condition(self.resolve(condition.difference), condition.relation)
        if (proof := Condition(self._narrowed(condition.difference), condition.relation).proof()) is not None:
            return proof
        holds = condition.holds_now()
        fact = condition if holds else condition.negated()
        if fact not in self._facts:
            self._assume(fact)
            if fact.relation == "==":
                self._solve(fact.difference)
            else:
                self._raise_floor(fact)
        return holds

    def specialise(self, size: Size) -> int:
        self.forced += filter(None, [self.last_data_dependent(self.resolve(size))])
        self.decide(Condition(size - hint(size), "=="))
        return hint(size)

    def bounded(self, size: Size) -> Size:
        """`size`, unless it has grown as `n + n // 9` does in a loop. Then guards fix its symbols."""
        if isinstance(size, Expr) and len(size.key) > _LONGEST * len(size.symbols):
            for atom in sorted(size.symbols):
                self.specialise(atom.expr)
            return hint(size)
        return size

    def _narrowed(self, size: Size) -> Size:
        """`size`, with each atom that guards have bounded swapped for an unknown with that bound."""

        def narrowed(atom: Atom) -> Size:
            return sizes.symbol(atom.key, self._floors[atom], None, atom.hint) if atom in self._floors else atom.expr

        return sum(c * sizes.product(map(narrowed, monomial)) for monomial, c in sizes.terms_of(size).items())

    def _raise_floor(self, fact: Condition) -> None:
        terms = dict(sizes.terms_of(-fact.difference - 1 if fact.relation == "<" else fact.difference))
        constant = terms.pop((), 0)
        if len(terms) != 1:
            return
        (((atom, *others), coefficient),) = terms.items()
        floor = self._floors.get(atom, atom.low)
        if others or floor is None:
            return
        if fact.relation == "!=" and coefficient * floor + constant == 0:
            self._floors[atom] = floor + 1
        elif fact.relation != "!=" and coefficient > 0:
            self._floors[atom] = max(floor, -(constant // coefficient))

    def _solve(self, zero: Size) -> None:
        newest_first = sorted(sizes.symbols_of(zero), key=list(self.names).index, reverse=True)
        last = self.last_data_dependent(zero)  # None may stand for one known sooner.
        for atom in [last] if last else newest_first:
            coefficient = sizes.terms_of(zero).get((atom,), 0)
            value = sizes.exact_quotient(coefficient * atom.expr - zero, coefficient)
            if value is not None and atom not in sizes.symbols_of(value):
                solved = {atom: value}
                self.replacements = {a: sizes.substitute(v, solved) for a, v in self.replacements.items()} | solved
                return


def size_of(value: Any) -> Size:
    """Our expression for an `int` or a `torch.SymInt`."""
    if not isinstance(value, torch.SymInt):
        return int(value)
    node: Any = value.node
    return node.expr if isinstance(node, IntNode) else int(value)  # type: ignore[no-any-return]


def sizes_of(values: Sequence[Any]) -> tuple[Size, ...]:
    return tuple(map(size_of, values))


class _Node:
    """What the three kinds of node share."""

    shape_env = None  # Tells PyTorch's helpers to guard through the node rather than through SymPy.
    constant = None
    pytype: type

    def __init__(self, env: SizeEnv) -> None:
        self.env = env

    def is_int(self) -> bool:
        return self.pytype is int

    def is_float(self) -> bool:
        return self.pytype is float

    def is_bool(self) -> bool:
        return self.pytype is bool

    def is_nested_int(self) -> bool:
        return False

    def has_hint(self) -> bool:
        return True

    def is_symbolic(self) -> bool:
        return not self.is_constant()

    def is_constant(self) -> bool:
        raise NotImplementedError

    def value(self, *where: Any) -> Any:
        """What it is in this call, guarded. PyTorch passes the file and line that ask."""
        raise NotImplementedError

    def wrap_int(self, value: int) -> IntNode:
        return IntNode(self.env, value)

    def wrap_float(self, value: float) -> FloatNode:
        return FloatNode(self.env, value)

    def wrap_bool(self, value: bool) -> BoolNode:
        return BoolNode(self.env, Condition(int(value), "!="))

    def clone(self) -> _Node:
        return self

    def _graph_repr(self) -> Any:
        return repr(self)

    str = _graph_repr


def _arithmetic(combine: Callable[[Size, Size], Size]) -> Callable[[IntNode, IntNode], IntNode]:
    return lambda a, b: IntNode(a.env, combine(a.expr, b.expr))


def _comparison(relation: Relation, swap: bool = False) -> Callable[[IntNode, IntNode], BoolNode]:
    return lambda a, b: BoolNode(a.env, Condition(b.expr - a.expr if swap else a.expr - b.expr, relation))


def _on_values(compute: Any) -> Callable[..., Any]:
    """A method that makes its operands constants, by guards, and computes on their values."""

    def method(*nodes: Any) -> Any:
        result = compute(*(node.value() if isinstance(node, _Node) else node for node in nodes))
        return getattr(nodes[0], f"wrap_{type(result).__name__}")(result)

    return method


def _dense_in(order: Callable[[int], Sequence[int] | None]) -> Callable[..., BoolNode]:
    def method(self: IntNode, shape: Sequence[IntNode], strides: Sequence[IntNode]) -> BoolNode:
        dims = order(len(shape))
        return self.wrap_bool(dims is not None and _decided_dense(shape, strides, dims))

    return method


def _decided_dense(shape: Sequence[IntNode], strides: Sequence[IntNode], innermost_first: Sequence[int]) -> bool:
    def differ(a: Any, b: Any) -> bool:
        return shape[0].env.decide(Condition(a - b, "!="))

    return is_dense([size.expr for size in shape], [stride.expr for stride in strides], innermost_first, differ)


def _channels_last(rank: int) -> Callable[[int], Sequence[int] | None]:
    return lambda actual: (1, *range(rank - 1, 1, -1), 0) if actual == rank else None


def _looks_channels_last(rank: int) -> Callable[..., BoolNode]:
    def method(self: IntNode, shape: Sequence[IntNode], strides: Sequence[IntNode]) -> BoolNode:
        if len(shape) != rank:
            return self.wrap_bool(False)
        with internals.DisableTorchDispatch():
            sample = torch.empty_strided([n.hint for n in shape], [n.hint for n in strides], device="meta")
            return self.wrap_bool(internals.suggest_memory_format(sample) != torch.contiguous_format)

    return method


class IntNode(_Node):
    pytype = int

    def __init__(self, env: SizeEnv, expr: Size) -> None:
        super().__init__(env)
        self._expr = env.bounded(expr)

    def __repr__(self) -> str:
        return repr(self.expr)

    @property
    def expr(self) -> Size:
        return self.env.resolve(self._expr)

    @property
    def hint(self) -> int:
        return hint(self._expr)

    _hint = hint

    def is_constant(self) -> bool:
        return isinstance(self.expr, int)

    def maybe_as_int(self) -> int | None:
        return None if isinstance(expr := self.expr, Expr) else expr

    def value(self, *where: Any) -> int:
        return self.env.specialise(self.expr)

    int_ = guard_int = value

    def neg(self) -> IntNode:
        return IntNode(self.env, -self.expr)

    def abs(self) -> IntNode:
        return self.sym_max(self.neg())

    def pos(self) -> IntNode:
        return self

    floor = ceil = trunc = pos

    def sym_sum(self, terms: Sequence[IntNode]) -> IntNode:
        return IntNode(self.env, sum(term.expr for term in terms))

    def pow_by_natural(self, exponent: IntNode) -> IntNode:
        return IntNode(self.env, sizes.product([self.expr] * exponent.value()))

    def _divisor(self) -> Size:
        if self.env.decide(Condition(self.expr, "==")):
            raise ZeroDivisionError("division by zero")
        return self.expr

    def floordiv(self, other: IntNode) -> IntNode:
        return IntNode(self.env, self.expr // other._divisor())

    def mod(self, other: IntNode) -> IntNode:
        return IntNode(self.env, self.expr % other._divisor())

    def truediv(self, other: IntNode) -> FloatNode:
        return FloatNode(self.env, (self.expr, other._divisor()))

    def sym_float(self) -> FloatNode:
        return FloatNode(self.env, (self.expr, 1))

    int_floordiv, int_truediv, pow = floordiv, truediv, pow_by_natural
    add, sub, mul = map(_arithmetic, (operator.add, operator.sub, operator.mul))
    sym_min, sym_max = map(_arithmetic, (sizes.minimum, sizes.maximum))
    eq, ne, ge, lt = _comparison("=="), _comparison("!="), _comparison(">="), _comparison("<")
    le, gt = _comparison(">=", swap=True), _comparison("<", swap=True)
    lshift, rshift = map(_on_values, (operator.lshift, operator.rshift))
    bitwise_and, bitwise_or, bitwise_xor = map(_on_values, (operator.and_, operator.or_, operator.xor))

    is_contiguous = _dense_in(lambda rank: range(rank - 1, -1, -1))
    is_channels_last_contiguous_2d, is_channels_last_contiguous_3d = map(_dense_in, map(_channels_last, (4, 5)))
    is_channels_last_strides_2d, is_channels_last_strides_3d = map(_looks_channels_last, (4, 5))

    def is_non_overlapping_and_dense(self, shape: Sequence[IntNode], strides: Sequence[IntNode]) -> BoolNode:
        return self.wrap_bool(_decided_dense(shape, strides, sorted(range(len(shape)), key=lambda d: strides[d].hint)))


def _on_whole_numbers(symbolic: Callable[[IntNode, IntNode], Any], compute: Any) -> Callable[..., Any]:
    """A method of floats that stays symbolic where both are whole numbers, since it is then as exact as on integers."""

    def method(a: FloatNode, b: FloatNode) -> Any:
        left, right = a.whole(), b.whole()
        if left is None or right is None or (left.is_constant() and right.is_constant()):
            return _on_values(compute)(a, b)
        result = symbolic(left, right)
        return result.sym_float() if isinstance(result, IntNode) else result

    return method


class FloatNode(_Node):
    """A constant, or a quotient of two sizes, so that `math.ceil(n / 2)` stays symbolic."""

    pytype = float

    def __init__(self, env: SizeEnv, number: float | tuple[Size, Size]) -> None:
        super().__init__(env)
        self.number = number

    def __repr__(self) -> str:
        return "({}) / ({})".format(*self.number) if isinstance(self.number, tuple) else repr(self.number)

    @property
    def hint(self) -> float:
        return hint(self.number[0]) / hint(self.number[1]) if isinstance(self.number, tuple) else self.number

    _hint = hint

    def is_constant(self) -> bool:
        return False  # PyTorch cannot unwrap a constant float node.

    def value(self, *where: Any) -> float:
        if isinstance(self.number, tuple):
            return self.env.specialise(self.number[0]) / self.env.specialise(self.number[1])
        return self.number

    guard_float = value

    def bool_(self) -> bool:
        return bool(self.value())

    def sym_float(self) -> FloatNode:
        return self

    def whole(self) -> IntNode | None:
        if isinstance(self.number, tuple):
            return IntNode(self.env, self.number[0]) if self.number[1] == 1 else None
        return self.wrap_int(int(self.number)) if abs(self.number) < 1 << 32 and self.number % 1 == 0 else None

    def floor(self) -> IntNode:
        if isinstance(self.number, tuple):
            return IntNode(self.env, self.number[0] // self.number[1])
        return self.wrap_int(math.floor(self.number))

    def ceil(self) -> IntNode:
        return self.neg().floor().neg()

    def trunc(self) -> IntNode:
        if isinstance(self.number, tuple) and self.env.decide(Condition(self.number[0] * self.number[1], ">=")):
            return self.floor()
        return self.wrap_int(math.trunc(self.value()))

    def neg(self) -> FloatNode:
        number = self.number
        return FloatNode(self.env, (-number[0], number[1]) if isinstance(number, tuple) else -number)

    def mul(self, other: FloatNode) -> FloatNode:
        """A size times a short binary fraction, such as a scale of 2.0 or 0.5, is exact, so it stays symbolic."""
        for size, scale in ((self.number, other.number), (other.number, self.number)):
            if isinstance(size, tuple) and size[1] == 1 and isinstance(scale, float) and abs(scale) < 1024:
                numerator, denominator = scale.as_integer_ratio()
                if denominator <= 1024:
                    return FloatNode(self.env, (size[0] * numerator, denominator))
        return self.wrap_float(self.value() * other.value())

    pos = sym_float
    add, sub = map(_on_whole_numbers, (IntNode.add, IntNode.sub), (operator.add, operator.sub))
    le, gt = map(_on_whole_numbers, (IntNode.le, IntNode.gt), (operator.le, operator.gt))
    truediv = float_truediv = _on_whole_numbers(IntNode.truediv, operator.truediv)
    pow = float_pow = _on_values(operator.pow)
    eq, ne, ge, lt = map(_on_values, (operator.eq, operator.ne, operator.ge, operator.lt))
    mod, sym_min, sym_max = map(_on_values, (operator.mod, min, max))
    abs, round, is_integer, sym_sqrt = map(_on_values, (abs, round, float.is_integer, math.sqrt))


class BoolNode(_Node):
    pytype = bool

    def __init__(self, env: SizeEnv, condition: Condition) -> None:
        super().__init__(env)
        self.expr = condition

    def __repr__(self) -> str:
        return self.expr.text()

    @property
    def hint(self) -> bool:
        return self.expr.holds_now()

    _hint = hint

    def is_constant(self) -> bool:
        return self.expr.proof() is not None

    def statically_known_true(self, *where: Any) -> bool:
        """For `x[:]` PyTorch asks whether a size is at most the largest int64, and if so makes no view."""
        is_unreachable = self.expr.relation == ">=" and sizes.terms_of(self.expr.difference).get((), 0) > 1 << 62
        return self.expr.proof() is True or (is_unreachable and self.expr.holds_now())

    def value(self, *where: Any) -> bool:
        return self.env.decide(self.expr)

    bool_ = guard_bool = expect_true = guard_size_oblivious = guard_or_false = guard_or_true = value

    def sym_not(self) -> BoolNode:
        return BoolNode(self.env, self.expr.negated())

    # One operand that settles the answer is all that needs guarding.

    def sym_and(self, other: BoolNode) -> BoolNode:
        if not self.hint and other.expr.proof() is not False:
            return self
        return other if not other.hint or self.value() else self

    def sym_or(self, other: BoolNode) -> BoolNode:
        return self.sym_not().sym_and(other.sym_not()).sym_not()

    def sym_ite(self, then: _Node, otherwise: _Node) -> _Node:
        return then if self.value() else otherwise

    and_, or_ = sym_and, sym_or
    eq, ne, xor = map(_on_values, (operator.eq, operator.ne, operator.xor))
