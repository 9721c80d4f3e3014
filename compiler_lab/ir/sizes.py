"""Integer expressions, for sizes that vary and for the index arithmetic of loops.

A `Size` is a plain `int` or an `Expr`: a polynomial over atoms, where an atom is a symbol, a floor
division, a modulo, a minimum or a maximum. Expressions are kept in one normal form, so `==` compares
their meaning as far as we know it, and one that turns out constant is an `int` again.

    >>> i, j = symbol("i", 0, 7), symbol("j", 0, 3)
    >>> (4 * i + j) // 4, (4 * i + j) % 4, 2 * i - i - i
    (i, j, 0)

Division and modulo round as Python's do.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from math import gcd
from typing import Literal, TypeAlias

Size: TypeAlias = "int | Expr"
Monomial: TypeAlias = "tuple[Atom, ...]"  # A product. A square names its atom twice, and () is the number one.
Kind = Literal["symbol", "//", "%", "min", "max"]

memoised = lru_cache(maxsize=1 << 16)


class Atom:
    """A factor that cannot be multiplied out. `low` and `high` are inclusive bounds, where known."""

    __slots__ = ("args", "high", "hint", "key", "kind", "low", "mentions", "name", "symbols")

    def __init__(
        self, kind: Kind, args: tuple[Size, ...], low: int | None, high: Size | None, hint: int, name: str = ""
    ) -> None:
        self.kind, self.args, self.low, self.high, self.hint, self.name = kind, args, low, high, hint, name
        if kind == "symbol":
            self.key = f"{name}[{low},{_key(high)},{hint}]"
            self.symbols = frozenset([self])
            self.mentions = int(high is not None)
        else:
            self.key = f"~{kind}({_key(args[0])},{_key(args[1])})"
            self.symbols = symbols_of(args[0]) | symbols_of(args[1])
            self.mentions = axis_mentions(args[0]) + axis_mentions(args[1])

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __lt__(self, other: Atom) -> bool:
        return self.key < other.key

    def __repr__(self) -> str:
        return repr(self.expr)

    @property
    @memoised
    def expr(self) -> Expr:
        return Expr({(self,): 1})


class Expr:
    """A sum of monomials with integer coefficients. It is never a constant, and never changes."""

    __slots__ = ("key", "symbols", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = dict(sorted(terms.items()))
        self.key = "+".join("*".join([str(c), *(atom.key for atom in m)]) for m, c in self.terms.items())
        self.symbols: frozenset[Atom] = frozenset().union(*(atom.symbols for m in terms for atom in m))

    @property
    def atom(self) -> Atom | None:
        """The atom that this expression consists of, if it is nothing more."""
        if len(self.terms) == 1:
            ((monomial, coefficient),) = self.terms.items()
            if coefficient == 1 and len(monomial) == 1:
                return monomial[0]
        return None

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.key == other.key

    def __repr__(self) -> str:
        return to_text(self)

    # With an operand of another kind, such as a tensor, the operation is that operand's to do.

    def __add__(self, other: Size) -> Size:
        return _add(self, other) if isinstance(other, int | Expr) else NotImplemented

    def __mul__(self, other: Size) -> Size:
        return _multiply(self, other) if isinstance(other, int | Expr) else NotImplemented

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return _multiply(self, -1)

    def __sub__(self, other: Size) -> Size:
        return _add(self, -other) if isinstance(other, int | Expr) else NotImplemented

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _floor_divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return _modulo(self, other)

    def __rmod__(self, other: Size) -> Size:
        return _modulo(other, self)


@memoised
def symbol(name: str, low: int | None = None, high: Size | None = None, hint: int = 0) -> Expr:
    """An unknown integer. `hint` is the value that it had when first seen, and guides only heuristics."""
    return Atom("symbol", (), low, high, hint, name).expr


def terms_of(size: Size) -> dict[Monomial, int]:
    if isinstance(size, Expr):
        return size.terms
    return {(): size} if size else {}


def from_terms(terms: Mapping[Monomial, int]) -> Size:
    kept = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
    return Expr(kept) if any(kept) else kept.get((), 0)


def symbols_of(size: Size) -> frozenset[Atom]:
    return size.symbols if isinstance(size, Expr) else frozenset()


def axis_mentions(size: Size) -> int:
    """How often its text names a symbol that has an upper bound, as the axis of a loop does."""
    return sum(atom.mentions for monomial in size.terms for atom in monomial) if isinstance(size, Expr) else 0


def atoms_in(size: Size) -> list[Atom]:
    """Its atoms, and theirs."""
    atoms = [atom for monomial in terms_of(size) for atom in monomial]
    return atoms + [inner for atom in atoms for argument in atom.args for inner in atoms_in(argument)]


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def ceil_divide(a: Size, b: Size) -> Size:
    return (a + b - 1) // b


def hint(size: Size) -> int:
    """The value of `size` in the call that was compiled."""
    if isinstance(size, int):
        return size
    total = 0
    for monomial, coefficient in size.terms.items():
        for atom in monomial:
            coefficient *= atom.hint
        total += coefficient
    return total


def substitute(size: Size, values: Mapping[Atom, Size]) -> Size:
    """Replace symbols, all at once, and simplify."""
    if isinstance(size, int):
        return size
    relevant = tuple((name, values[name]) for name in size.symbols if name in values)
    return _substitute(size, relevant) if relevant else size


@memoised
def _substitute(size: Expr, pairs: tuple[tuple[Atom, Size], ...]) -> Size:
    values = dict(pairs)

    def replaced(atom: Atom) -> Size:
        if atom.kind == "symbol":
            return values.get(atom, atom.expr)
        return _BUILDERS[atom.kind](substitute(atom.args[0], values), substitute(atom.args[1], values))

    return recombine(sum(c * product(map(replaced, monomial)) for monomial, c in size.terms.items()))


# Bounds.


def upper_bound(size: Size) -> Size:
    """A value that `size` never exceeds, without the atoms whose own bounds allow that. At worst, `size`."""
    if isinstance(size, int):
        return size
    total: Size = 0
    for monomial, coefficient in size.terms.items():
        if len(monomial) > 1 and any(atom.low is None or atom.low < 0 for atom in monomial):
            total = total + from_terms({monomial: coefficient})
        else:
            total = total + coefficient * product(_extreme(atom, coefficient > 0) for atom in monomial)
    return total


def _extreme(atom: Atom, highest: bool) -> Size:
    if atom.high is None:  # A size. It stays, since it may cancel against another term.
        return atom.expr
    if highest:
        return atom.high
    return atom.expr if atom.low is None else atom.low


@memoised
def lower_bound(size: Size) -> int | None:
    """A number that `size` is never below, if we can find one."""
    # Write each remaining atom as its least value plus an excess. If no product of excesses is
    # subtracted, the constant term is the minimum.
    shifted: Size = 0
    for monomial, coefficient in terms_of(-upper_bound(-size)).items():
        if any(atom.low is None for atom in monomial):
            return None
        shifted = shifted + coefficient * product(atom.expr + (atom.low or 0) for atom in monomial)
    terms = terms_of(shifted)
    return terms.get((), 0) if all(c > 0 for monomial, c in terms.items() if monomial) else None


def surely_nonnegative(size: Size) -> bool:
    low = size if isinstance(size, int) else lower_bound(size)
    return low is not None and low >= 0


def surely_within(size: Size, limit: Size) -> bool:
    """Whether `0 <= size < limit`, whatever the symbols are."""
    return surely_nonnegative(size) and surely_nonnegative(limit - 1 - size)


# Arithmetic.


def _key(size: Size | None) -> str:
    return size.key if isinstance(size, Expr) else str(size)


@memoised
def _add(a: Expr, b: Size) -> Size:
    terms = dict(a.terms)
    for monomial, coefficient in terms_of(b).items():
        terms[monomial] = terms.get(monomial, 0) + coefficient
    return from_terms(terms)


@memoised
def _multiply(a: Expr, b: Size) -> Size:
    terms: dict[Monomial, int] = {}
    for left, p in a.terms.items():
        for right, q in terms_of(b).items():
            monomial = tuple(sorted(left + right))
            terms[monomial] = terms.get(monomial, 0) + p * q
    return from_terms(terms)


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for factor in factors:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)


def split(a: Size, b: Size) -> tuple[Size, Size]:
    """`q` and `r` with `a == q * b + r`, where `q` takes every term that `b` evidently divides."""
    if isinstance(b, int) and b == 1:
        return a, 0
    lead, scale = max(terms_of(b).items(), key=lambda term: len(term[0]))
    quotient: dict[Monomial, int] = {}
    for monomial, coefficient in terms_of(a).items():
        rest = _without(monomial, lead)
        if rest is not None and (coefficient % scale == 0 or not monomial):
            quotient[rest] = coefficient // scale
    q = from_terms(quotient)
    return q, a - q * b


def exact_quotient(a: Size, b: Size) -> Size | None:
    if b == 0:
        return None
    q, r = split(a, b)
    return q if r == 0 else None


def _common_factor(a: Size, b: Size) -> tuple[Size, Size, Size] | None:
    """A factor `g` of `b`, with `high` and `low` such that `a == g * high + low` and `0 <= low < g`."""
    candidates: set[Size] = set()
    for monomial, coefficient in terms_of(a).items():
        if isinstance(b, int):
            candidates.add(gcd(coefficient, b))
        else:
            shared = tuple(atom for atom in monomial if atom.symbols <= b.symbols)
            candidates.add(from_terms({shared: gcd(coefficient, *b.terms.values())}))
    for factor in sorted(candidates - {1}, key=lambda size: (-hint(size), _key(size))):
        if factor != b and exact_quotient(b, factor) is not None:
            high, low = split(a, factor)
            if surely_within(low, factor):
                return factor, high, low
    return None


def _lone(size: Size, kind: Kind) -> Atom | None:
    atom = size.atom if isinstance(size, Expr) else None
    return atom if atom and atom.kind == kind and surely_nonnegative(atom.args[1] - 1) else None


@memoised
def _floor_divide(a: Size, b: Size) -> Size:
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    guess = hint(a) // (hint(b) or 1)
    if not surely_nonnegative(b - 1):
        exact = exact_quotient(a, b)
        return Atom("//", (a, b), None, None, guess).expr if exact is None else exact
    q, r = split(a, b)
    if surely_within(r, b):
        return q
    if isinstance(r, int) and isinstance(b, int):
        return q + r // b
    if surely_nonnegative(a) and not surely_nonnegative(r):
        q, r = 0, a
    if found := _common_factor(r, b):
        return q + found[1] // (b // found[0])
    constant = terms_of(r).get((), 0)
    if inner := _lone(r - constant, "//"):
        return q + (inner.args[0] + constant * inner.args[1]) // (inner.args[1] * b)
    if (inner := _lone(r, "%")) and (period := exact_quotient(inner.args[1], b)) is not None:
        return q + inner.args[0] // b % period
    low, top = lower_bound(r), upper_bound(r)
    least = None if low is None else low // b if isinstance(b, int) else 0 if low >= 0 else None
    return q + Atom("//", (r, b), least, None if top == r else top // b, guess - hint(q)).expr


@memoised
def _modulo(a: Size, b: Size) -> Size:
    if isinstance(a, int) and isinstance(b, int):
        return a % b
    guess = hint(a) % (hint(b) or 1)
    if not surely_nonnegative(b - 1):
        return Atom("%", (a, b), None, None, guess).expr if exact_quotient(a, b) is None else 0
    _, r = split(a, b)
    if surely_within(r, b):
        return r
    if surely_nonnegative(a) and not surely_nonnegative(r):
        r = a
    if found := _common_factor(r, b):
        factor, high, low = found
        return factor * (high % (b // factor)) + low
    if (inner := _lone(r, "%")) and exact_quotient(inner.args[1], b) is not None:
        return inner.args[0] % b
    return Atom("%", (r, b), 0, b - 1, guess).expr


def minimum(a: Size, b: Size) -> Size:
    if surely_nonnegative(b - a):
        return a
    if surely_nonnegative(a - b):
        return b
    lows = [low for low in map(lower_bound, (a, b)) if low is not None]
    low = min(lows) if len(lows) == 2 else None
    high = min((top for top in map(upper_bound, (a, b)) if isinstance(top, int)), default=None)
    return Atom("min", tuple(sorted((a, b), key=_key)), low, high, min(hint(a), hint(b))).expr


def maximum(a: Size, b: Size) -> Size:
    if surely_nonnegative(b - a):
        return b
    if surely_nonnegative(a - b):
        return a
    low = max((low for low in map(lower_bound, (a, b)) if low is not None), default=None)
    tops = [top for top in map(upper_bound, (a, b)) if isinstance(top, int)]
    high = max(tops) if len(tops) == 2 else None
    return Atom("max", tuple(sorted((a, b), key=_key)), low, high, max(hint(a), hint(b))).expr


_BUILDERS: dict[Kind, Callable[[Size, Size], Size]] = {
    "//": _floor_divide,
    "%": _modulo,
    "min": minimum,
    "max": maximum,
}


@memoised
def recombine(size: Size) -> Size:
    """Put digits back together: `b * (x // b) + x % b` is `x`, and `b * (x // b % m) + x % b` is `x % (b * m)`."""
    terms = terms_of(size)
    for monomial, coefficient in terms.items():
        for position, atom in enumerate(monomial):
            if atom.kind != "%":
                continue
            x, b = atom.args
            scale = from_terms({monomial[:position] + monomial[position + 1 :]: coefficient})
            periods = [other.args[1] for m in terms for other in m if other.kind == "%" and other != atom]
            for digit, whole in [(x // b, x), *((x // b % m, x % (b * m)) for m in periods)]:
                parts = scale * (b * digit + atom.expr)
                if isinstance(digit, Expr) and terms_of(parts).items() <= terms.items() and parts != scale * whole:
                    return recombine(size - parts + scale * whole)
    return size


# Text.


def to_text(size: Size, spell: Callable[[Atom], str | None] = lambda atom: None) -> str:
    """`size` as Python source. `spell` may give an atom other text, which must bind as tightly as a name."""
    terms = sorted(terms_of(size).items(), key=lambda term: (not term[0], term[1] < 0, -len(term[0]), -abs(term[1])))
    text = ""
    for monomial, coefficient in terms:
        alone = len(monomial) == 1 and coefficient == 1
        factors = [_atom_text(atom, spell, alone) for atom in monomial]
        if abs(coefficient) != 1 or not factors:
            factors.insert(0, str(abs(coefficient)))
        sign = (" - " if text else "-") if coefficient < 0 else (" + " if text else "")
        text += sign + " * ".join(factors)
    return text or "0"


def operand_text(size: Size, spell: Callable[[Atom], str | None] = lambda atom: None) -> str:
    """As `to_text`, in parentheses unless it is a plain name, number or call."""
    if isinstance(size, Expr) and size.atom:
        return _atom_text(size.atom, spell, alone=False)
    return str(size) if isinstance(size, int) and size >= 0 else f"({to_text(size, spell)})"


def _atom_text(atom: Atom, spell: Callable[[Atom], str | None], alone: bool) -> str:
    if (text := spell(atom)) is not None:
        return text
    if atom.kind == "symbol":
        return atom.name
    if atom.kind in ("min", "max"):
        return f"{atom.kind}({to_text(atom.args[0], spell)}, {to_text(atom.args[1], spell)})"
    text = f"{operand_text(atom.args[0], spell)} {atom.kind} {operand_text(atom.args[1], spell)}"
    return text if alone else f"({text})"
