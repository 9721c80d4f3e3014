"""Where a value came from: an expression over a segment's inputs that fetches it again in a later call.

    weight = Source.input("self").namespace().item("_parameters").item("weight")
    weight.code, weight.label    # '{0}[{1}]', 'self.weight'

Guards test sources, the graph's inputs are sources, and rewritten code refers to outside objects by them.
"""

from __future__ import annotations

import re
import reprlib
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache, lru_cache
from types import CodeType, FunctionType
from typing import Any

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


class Source:
    """`code` is Python with a hole for each operand. An operand is another source, or a constant.

    `label` is the same in the user's words. `prefix` is set on a namespace, and starts its items' labels.
    Asking a source twice for the same part gives the same object, so that it is fetched and guarded once.
    """

    __slots__ = ("_parts", "code", "label", "operands", "prefix")

    def __init__(self, code: str, operands: tuple[Any, ...], label: str, prefix: str | None = None) -> None:
        self.code, self.operands, self.label, self.prefix = code, operands, label, prefix
        self._parts: dict[Any, Source] = {}

    def __repr__(self) -> str:
        return self.label

    @classmethod
    def input(cls, label: str) -> Source:
        return cls("", (), label)

    @classmethod
    def constant(cls, value: Any, label: str | None = None, prefix: str | None = None) -> Source:
        return cls("{0}", (value,), spell(value) if label is None else label, prefix)

    @classmethod
    def call(cls, function: Callable[..., Any], *args: Any, label: str | None = None) -> Source:
        holes = ", ".join(f"{{{position}}}" for position in range(1, len(args) + 1))
        return cls(f"{{0}}({holes})", (function, *args), label or f"{spell(function)}({', '.join(map(spell, args))})")

    def part(self, code: str, label: str, *constants: Any, prefix: str | None = None) -> Source:
        key = (code, label, *constants)
        if (found := self._parts.get(key)) is None:
            found = self._parts[key] = Source(code, (self, *constants), label, prefix)
        return found

    def attribute(self, name: str) -> Source:
        """For names of our own choosing, which are safe to put into code."""
        return self.part(f"{{0}}.{name}", f"{self.label}.{name}")

    def namespace(self, plain: bool = True) -> Source:
        """The object's `__dict__`. Unless `plain`, its class intercepts attribute reads, and we go around that."""
        code = "{0}.__dict__" if plain else "object.__getattribute__({0}, '__dict__')"
        return self.part(code, f"vars({self.label})", prefix=f"{self.label}.")

    def item(self, key: Any, getter: Any = None) -> Source:
        """`getter` is the built-in `__getitem__` to use on an instance of a subclass."""
        named = self.prefix is not None and type(key) is str and f"_{key}".isidentifier()
        label = f"{self.prefix}{key}" if named else f"{self.label}[{spell(key)}]"
        prefix = self.prefix if named and key in _MODULE_TABLES else None
        if getter is None:
            return self.part("{0}[{1}]", label, key, prefix=prefix)
        return self.part("{2}({0}, {1})", label, key, getter, prefix=prefix)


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


def strings_in(value: Any) -> Iterator[str]:
    if issubclass(type(value), tuple | list | frozenset):
        for item in value:
            yield from strings_in(item)
    elif issubclass(type(value), dict):
        yield from strings_in([*dict.items(value)])
    elif issubclass(type(value), str):
        yield str.__str__(value)


def quoting(message: str, arguments: Any) -> str:
    """The first line of what a call raised, with its string arguments in quotation marks, where reports find them."""
    for text in filter(None, strings_in(arguments)):
        message = re.sub(rf"(?<![\w'\"]){re.escape(text)}(?!\w)", spell(text).replace("\\", "\\\\"), message)
    return message.strip().partition("\n")[0]


@lru_cache(maxsize=1024)
def identifiers_of(code: CodeType) -> frozenset[str]:
    return frozenset((*code.co_names, *code.co_varnames, *code.co_freevars, *code.co_cellvars))


def without_data(label: str, codes: Collection[CodeType]) -> str:
    """`label` without the keys that `codes` do not spell out. Generated names are made from it, and get shared."""

    def kept(found: re.Match[str]) -> str:
        if found[1]:
            return found[0] if any(found[2] in strings_in(code.co_consts) for code in codes) else ""
        name = found[0]
        is_ours = (name.isdigit() and len(name) <= 3) or name == "cell" or hasattr(torch.Tensor, name)
        is_written = is_ours or any(name in identifiers_of(c) or name in strings_in(c.co_consts) for c in codes)
        return name if is_written else ""

    return _KEY.sub(kept, label)
