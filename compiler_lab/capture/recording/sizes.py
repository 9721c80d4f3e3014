"""Numbers that change between calls: symbolic sizes, and `Varying` ints, floats and strings.

Either kind turns into the other on demand. `x.shape[0] / 2` is a `Varying` whose source divides the size,
and a `Varying` int that reaches a tensor operation is a size symbol, and an input of the graph.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from compiler_lab.capture.breaks import Unsupported
from compiler_lab.capture.bytecode.decode import OPERATORS
from compiler_lab.capture.guarding.guards import EQUALS, HOLDS, IS, TYPE
from compiler_lab.capture.guarding.sources import Source, spell
from compiler_lab.capture.interpreting.outside import VARIES
from compiler_lab.capture.interpreting.values import NUMPY_REALS, NUMPY_SCALARS, UNHANDLED, Later, Varying, same
from compiler_lab.ir.sizes import Atom, Size, hint, operand_text
from compiler_lab.ir.symbolic import SizeEnv, size_of

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter

_SYMBOLS = {
    function: symbol.rstrip("=") if function.__name__.startswith("i") else symbol
    for symbol, function in OPERATORS.items()
}
del _SYMBOLS[operator.getitem]
# What stays a symbolic size, or becomes a condition on sizes.
_ON_SIZES: dict[Any, Any] = {
    **{
        function: OPERATORS[symbol]
        for function, symbol in _SYMBOLS.items()
        if symbol in ["+", "-", "*", "//", "%", "<", "<=", "==", "!=", ">", ">="]
    },
    **{operator.neg: operator.neg, abs: abs, min: torch.sym_min, max: torch.sym_max, bool: lambda size: size != 0},
    **dict.fromkeys((int, operator.index, operator.pos), lambda size: size),
}
_DEEPEST = 64  # Operations in a source that a loop keeps extending.
_LONGEST_LABEL = 400


class Sizes:
    def __init__(self, vm: Interpreter) -> None:
        self.vm = vm
        self.env = SizeEnv()
        self.sources: dict[Atom, Source] = {}  # Where each symbol's value is found in a later call.
        self.breaks: dict[Atom, Unsupported] = {}  # For each size that depends on data: the break where it is found.
        self.numbers: set[Atom] = set()  # The symbols that may be any int64, and not only a tensor's size.
        self._computed: dict[Any, Source] = {}
        self._depths: dict[Any, int] = {}
        self._symbols: dict[Source, torch.SymInt] = {}

    def is_unknown(self, value: Any) -> bool:
        """Whether it depends on the values in a tensor."""
        return type(value) is Later or (
            type(value) is torch.SymInt and bool(self.env.last_data_dependent(size_of(value)))
        )

    def is_of_sizes(self, source: Source) -> bool:
        """Whether a `Varying` with this source is made from the sizes of tensors alone."""
        sizes = {place for atom, place in self.sources.items() if atom not in self.numbers}
        parts = [operand for operand in source.operands if type(operand) is Source]
        return source in sizes or (bool(parts) and all(map(self.is_of_sizes, parts)))

    def break_for(self, unknown: Any) -> Unsupported:
        """The break to take if Python needs to know it."""
        if type(unknown) is Later:
            return unknown.otherwise
        return self.breaks[self.env.last_data_dependent(size_of(unknown))]  # type: ignore[index]

    def fix(self, value: Any) -> Any:
        """The constant that `value` is in this call, guarded."""
        if type(value) is Varying:
            self.vm.guards.add(EQUALS, value.source, value.value)
            return value.value
        if type(value) is torch.SymInt and self.is_unknown(value):
            raise self.break_for(value)
        return int(value) if type(value) is torch.SymInt else value

    def keeps_changing(self, *numbers: Any) -> bool:
        """For symbolic numbers that guards are about to fix: whether other values of them have been fixed before."""
        places = [self.source_of(size_of(x)) if type(x) is torch.SymInt else x.source for x in numbers]
        now = tuple(hint(size_of(x)) if type(x) is torch.SymInt else x.value for x in numbers)
        return (
            not same(self.vm.point.seen.setdefault(f"fixed {places}", now), now)
            and self.vm.options.dynamic is not False
        )

    def as_size(self, value: Any) -> Any:
        """What a tensor operation can take in place of `value`."""
        if type(value) is not Varying:
            return value
        if type(value.value) is not int or self.vm.options.dynamic is False:
            return self.fix(value)
        if value.source not in self._symbols:
            if not self.compute(operator.lt, (self.compute(abs, (value,)), 1 << 63)):  # Kernels take an int64.
                return self.fix(value)
            symbol = self._symbols[value.source] = self.env.symbol(
                value.source.label, value.value, 0 if value.value >= 0 else None
            )
            atom = next(reversed(self.env.names))
            self.sources[atom] = value.source
            self.numbers.add(atom)
            self.vm.graph.declare_integer(atom, symbol, value)
        return self.env.wrap(size_of(self._symbols[value.source]))

    def source_of(self, size: Size) -> Source:
        return self._formula(lambda spell: operand_text(size, spell))

    def _formula(self, text: Callable[[Callable[[Atom], str | None]], str]) -> Source:
        used: dict[Atom, int] = {}
        code = text(lambda atom: f"{{{used.setdefault(atom, len(used))}}}" if atom.kind == "symbol" else None)
        operands = tuple(self.sources[atom] for atom in used)
        return operands[0] if code == "{0}" else Source.formula(code, operands, text(self.env.describe))

    def guard_all(self) -> None:
        """Add what has been assumed of sizes, here or in a later stage, to the guards."""
        hints = {source: atom.hint for atom, source in self.sources.items()}
        for condition in self.env.guards:
            formula = self._formula(condition.text)
            self.vm.guards.add(HOLDS, formula, tuple(hints[operand] for operand in formula.operands))

    def compute(self, function: Any, args: Sequence[Any]) -> Any:
        """A pure function of literals and changing numbers, without fixing those. UNHANDLED if it cannot be."""
        kinds = set(map(type, args))
        integers = all(self.vm.type_of(arg) is int for arg in args)
        if (
            torch.SymInt in kinds
            and integers
            and function in _ON_SIZES
            and (function not in (min, max) or len(args) == 2)
        ):
            operands = list(map(self.as_size, args))
            result = self.vm.native(_ON_SIZES[function], *operands)
            if type(result) in (bool, torch.SymBool):
                difference = size_of(operands[0]) - sum(map(size_of, operands[1:]))
                if symbol := self.env.last_data_dependent(difference):
                    raise self.breaks[symbol]
            return bool(result) if type(result) is torch.SymBool else settled(result)
        if any(map(self.is_unknown, args)):
            return UNHANDLED
        seen = self.vm.point.seen
        changes = any(type(arg) is Varying and seen.get(arg.source.label) is VARIES for arg in args)
        args = [Varying(hint(size_of(a)), self.source_of(size_of(a))) if type(a) is torch.SymInt else a for a in args]
        operands = [arg.source if type(arg) is Varying else arg for arg in args]
        key = (function, *(each if type(each) is Source else (type(each), repr(each)) for each in operands))
        if (
            source := self._computed.get(key)
        ) is None:  # So the guards work it out once, however often the program does.
            source = self._computed[key] = _source_of_call(function, operands)
            self._depths[source] = 1 + max(self._depths.get(each, 0) for each in key[1:])
        try:
            result = function(*[arg.value if type(arg) is Varying else arg for arg in args])
        except Exception:
            return UNHANDLED
        if type(result) is bool:
            self.vm.guards.add(IS, source, result)
            return result
        if type(result) in NUMPY_SCALARS and result.dtype.kind == "b":
            self.vm.guards.add(EQUALS, source, result)
            return result
        if type(result) not in (int, float, str, *NUMPY_REALS) or self._depths[source] > _DEEPEST:
            return UNHANDLED
        self.vm.guards.add(TYPE, source, type(result))
        if changes:  # What is made from sizes alone, such as a scale, is fixed until it is seen to change.
            seen[source.label] = VARIES
        return Varying(result, source)


def settled(value: Any) -> Any:
    """A size that guards have since fixed is a plain int."""
    return size if type(value) is torch.SymInt and type(size := size_of(value)) is int else value


def _source_of_call(function: Any, operands: list[Any]) -> Source:
    source = Source.call(function, *operands)
    if function in _SYMBOLS and len(operands) == 2:
        left, right = (Source.constant(operand).label for operand in operands)
        source = Source.formula(
            f"{{0}} {_SYMBOLS[function]} {{1}}", tuple(operands), f"({left} {_SYMBOLS[function]} {right})"
        )
    if len(source.label) > _LONGEST_LABEL:
        source.label = f"{spell(function)}(...)"
    return source
