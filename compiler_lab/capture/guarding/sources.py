"""Where a value came from: an expression over a segment's inputs that fetches it again in a later call.

    weight = Source.input("self").namespace().item("_parameters").item("weight")
    weight.kind, weight.label    # 'item', 'self.weight'

Guards test sources, the graph's inputs are sources, and rewritten code refers to outside objects by them.
"""

from __future__ import annotations

import re
import reprlib
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache, lru_cache
from types import CodeType, FunctionType
from typing import Any, Literal

import torch

from compiler_lab.capture.interpreting.values import is_constant

# A string as `repr` spells it. One that has lost its closing quotation mark runs to the end of the line.
QUOTED = re.compile(r"""(?<![\w\])`>])b?(['"])((?:\\.|(?!\1)[^\\\n])*)\1?""")

# nn.Module keeps these in dictionaries of its own, but its users know them as attributes.
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_SHORT = reprlib.Repr()
_ENDS_SPELLED = 28  # Characters at each end of a long string.
_MOST_ITEMS_SPELLED = 12
_KEY = re.compile(rf"{QUOTED.pattern}|(?<=\.)\w+")


# How a value is had. The guard machine has an instruction for each but the last, which it calls as a function.
Kind = Literal["input", "constant", "attribute", "method", "item", "call", "formula"]


class CellLabel(str):
    """The label of a closure's cell. What the cell holds goes by the name of its `variable`."""

    variable: str

    @classmethod
    def of(cls, variable: str) -> CellLabel:
        label = cls(f"{variable}.cell")
        label.variable = variable
        return label


class Source:
    """One step from its operands, each of which is another source or a constant.

    `name` is the attribute's or the method's. For a formula it is Python, with a hole for each operand.
    `label` is the whole in the user's words. `prefix` is set on a namespace, and starts its items' labels.
    Asking a source twice for the same part gives the same object, so that it is fetched and guarded once.
    """

    __slots__ = ("_parts", "kind", "label", "name", "operands", "prefix")

    def __init__(
        self, kind: Kind, operands: tuple[Any, ...], label: str, name: str = "", prefix: str | None = None
    ) -> None:
        self.kind, self.operands, self.label, self.name, self.prefix = kind, operands, label, name, prefix
        self._parts: dict[Any, Source] = {}

    def __repr__(self) -> str:
        return self.label

    @property
    def is_constant(self) -> bool:
        return self.kind == "constant"

    @property
    def key(self) -> str:
        """The name by which it is fetched: a variable's, an attribute's, or one that is looked up."""
        if self.kind == "input" or self.name == "cell_contents":
            return self.label
        if self.kind == "attribute":
            return self.name
        return next((operand for operand in reversed(self.operands) if type(operand) is str), "")

    @property
    def code(self) -> str:
        """As Python, with a hole for each operand."""
        if self.kind == "call":
            return f"{{0}}({', '.join(f'{{{position}}}' for position in range(1, len(self.operands)))})"
        return _CODES[self.kind].replace("name", self.name)

    def arguments_of(self, function: Any) -> tuple[Any, ...]:
        """What it passes, if it is a call of `function`."""
        return self.operands[1:] if self.kind == "call" and self.operands[0] is function else ()

    @classmethod
    def input(cls, label: str) -> Source:
        return cls("input", (), label)

    @classmethod
    def constant(cls, value: Any, label: str | None = None, prefix: str | None = None) -> Source:
        return cls("constant", (value,), spell(value) if label is None else label, prefix=prefix)

    @classmethod
    def call(cls, function: Callable[..., Any], *args: Any, label: str | None = None) -> Source:
        return cls("call", (function, *args), label or f"{spell(function)}({', '.join(map(spell, args))})")

    @classmethod
    def formula(cls, code: str, operands: tuple[Any, ...], label: str) -> Source:
        return cls("formula", operands, label, code)

    def _part(
        self, kind: Kind, operands: tuple[Any, ...], label: str, name: str = "", prefix: str | None = None
    ) -> Source:
        key = (kind, name, label, *operands)
        if key not in self._parts:
            self._parts[key] = Source(kind, operands, label, name, prefix)
        return self._parts[key]

    def attribute(self, name: str, label: str | None = None) -> Source:
        """For identifiers alone, which are safe to put into code."""
        return self._part("attribute", (self,), label or f"{self.label}.{name}", name)

    def method(self, name: str) -> Source:
        return self._part("method", (self,), f"{self.label}.{name}()", name)

    def called(self, label: str, *args: Any) -> Source:
        return self._part("call", (self, *args), label)

    def passed_to(self, function: Any, label: str, *args: Any) -> Source:
        """`function(self, *args)`"""
        return self._part("call", (function, self, *args), label)

    def within(self, code: str, label: str, *constants: Any) -> Source:
        """A formula whose first operand is this."""
        return self._part("formula", (self, *constants), label, code)

    def namespace(self, plain: bool = True) -> Source:
        """The object's `__dict__`. Unless `plain`, its class intercepts attribute reads, and we go around that."""
        label, prefix = f"vars({self.label})", f"{self.label}."
        if plain:
            return self._part("attribute", (self,), label, "__dict__", prefix)
        return self._part("call", (object.__getattribute__, self, "__dict__"), label, prefix=prefix)

    def item(self, key: Any, getter: Any = None) -> Source:
        """`getter` is the built-in `__getitem__` to use on an instance of a subclass."""
        named = self.prefix is not None and type(key) is str and f"_{key}".isidentifier()
        label = f"{self.prefix}{key}" if named else f"{self.label}[{spell(key)}]"
        prefix = self.prefix if named and key in _MODULE_TABLES else None
        if getter is None:
            return self._part("item", (self, key), label, prefix=prefix)
        return self._part("formula", (self, key, getter), label, _BY_A_GETTER, prefix)

    @property
    def is_item(self) -> bool:
        """Its first two operands are then the container and the key."""
        return self.kind == "item" or self.name is _BY_A_GETTER


_BY_A_GETTER = "{2}({0}, {1})"
_CODES = {"constant": "{0}", "attribute": "{0}.name", "method": "{0}.name()", "item": "{0}[{1}]", "formula": "name"}


def evaluate(source: Any, known: dict[Source, Any]) -> Any:
    """The value of one source. `known` starts with the inputs, and remembers what is fetched on the way."""
    if not isinstance(source, Source):
        return source
    if source not in known:
        operands = [evaluate(operand, known) for operand in source.operands]
        known[source] = as_function(source.code, len(operands))(*operands)
    return known[source]


@cache
def as_function(code: str, count: int) -> Any:
    names = [f"operand{position}" for position in range(count)]
    return eval(f"lambda {', '.join(names)}: {code.format(*names)}")


def spell(value: Any) -> str:
    """A short text for a value. It runs none of the user's code, and shows no tensor's contents."""
    if type(value) is Source:
        return value.label
    if issubclass(type(value), type):
        return str(value.__name__)
    if type(value) is FunctionType or type(value) is CodeType:
        return (value.co_qualname if type(value) is CodeType else value.__qualname__).rpartition("<locals>.")[2]
    if type(value) is int:
        return _SHORT.repr(value)
    if type(value) is str or type(value) is bytes:  # It is cut before it is spelled, which keeps its escapes whole.
        gap: Any = "..." if type(value) is str else b"..."
        is_long = len(value) > 2 * _ENDS_SPELLED + len(gap)
        return repr(value[:_ENDS_SPELLED] + gap + value[-_ENDS_SPELLED:] if is_long else value)
    if type(value) is re.Pattern:
        return f"re.compile({spell(value.pattern)})"
    if not is_constant(value):
        return f"<{type(value).__name__}>"
    if type(value) in (tuple, torch.Size, frozenset):
        items = [*map(spell, list(value)[:_MOST_ITEMS_SPELLED]), *["..."] * (len(value) > _MOST_ITEMS_SPELLED)]
        text = ", ".join(items)
        return f"{{{text}}}" if type(value) is frozenset else f"({text}{',' * (len(value) == 1)})"
    return str(getattr(value, "__name__", None) or repr(value))


def beneath(roots: Iterable[Any]) -> Iterator[Source]:
    """The sources among `roots`, and all that those are fetched from, each once and the nearest first."""
    found = list({root: None for root in roots if type(root) is Source})
    known = set(found)
    for source in found:
        yield source
        for operand in source.operands:
            if type(operand) is Source and operand not in known:
                known.add(operand)
                found.append(operand)


def strings_in(value: Any, arguments: bool = False) -> Iterator[str]:
    """A constant's. Lists and dictionaries count only in a call's `arguments`: elsewhere they are whole namespaces."""
    if issubclass(type(value), str):
        yield str.__str__(value)
    elif issubclass(type(value), tuple | frozenset) or (arguments and issubclass(type(value), list | dict)):
        for item in dict.items(value) if issubclass(type(value), dict) else value:
            yield from strings_in(item, arguments)


def quoting(message: str, arguments: Any) -> str:
    """The first line of what a call raised, with its string arguments in quotation marks, where reports find them."""
    for text in filter(None, strings_in(arguments, arguments=True)):
        message = re.sub(rf"(?<![\w'\"]){re.escape(text)}(?!\w)", spell(text).replace("\\", "\\\\"), message)
    return message.strip().partition("\n")[0]


@lru_cache(maxsize=1024)
def identifiers_of(code: CodeType) -> frozenset[str]:
    return frozenset((*code.co_names, *code.co_varnames, *code.co_freevars, *code.co_cellvars))


@lru_cache(maxsize=1024)
def _strings_of(code: CodeType) -> frozenset[str]:
    return frozenset(strings_in(code.co_consts))


def without_data(label: str, codes: Collection[CodeType]) -> str:
    """`label` without the keys that `codes` do not spell out. Generated names are made from it, and get shared."""

    def kept(found: re.Match[str]) -> str:
        if found[1]:
            return found[0] if any(found[2] in _strings_of(code) for code in codes) else ""
        name = found[0]
        is_ours = (name.isdigit() and len(name) <= 3) or name == "cell" or hasattr(torch.Tensor, name)
        is_written = is_ours or any(name in identifiers_of(c) or name in _strings_of(c) for c in codes)
        return name if is_written else ""

    return _KEY.sub(kept, label)
