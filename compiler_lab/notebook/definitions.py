"""The functions and classes that a cell defines. When it is run again and defines the same, it gets the old object.

Guards know a function or a class by its identity, so a new one would cost the cell its compiled code. The swap is made
by an innermost decorator, before anything else can hold the new object, and only where the two cannot be told apart.
"""

from __future__ import annotations

from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from compiler_lab.capture.interpreting.values import is_literal
from compiler_lab.notebook.patching import nested

_OWN_TO_EACH_CLASS = ("__dict__", "__weakref__", "__annotations__", "__annotate_func__")


class Definitions:
    def __init__(self) -> None:
        self._by_statement: dict[int, Any] = {}

    def same_as_before(self, statement: int, new: Any) -> Any:
        if statement not in self._by_statement or not _are_alike(self._by_statement[statement], new):
            self._by_statement[statement] = new
        return self._by_statement[statement]

    def codes(self) -> Iterator[CodeType]:
        """All the code in them."""
        for defined in self._by_statement.values():
            members = vars(defined).values() if isinstance(defined, type) else [defined]
            functions = (getattr(member, "__func__", member) for member in members)
            yield from (code for f in functions if isinstance(f, FunctionType) for code in nested(f.__code__))


def _are_alike(old: Any, new: Any) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    if type(new) is FunctionType:
        is_closed = set(new.__code__.co_freevars) <= {"__class__"} and not vars(old) and not vars(new)
        parts = (
            (f.__defaults__, tuple((f.__kwdefaults__ or {}).items()), f.__doc__, f.__qualname__) for f in (old, new)
        )
        return is_closed and old.__code__ == new.__code__ and old.__globals__ is new.__globals__ and _are_alike(*parts)
    if type(new) is type:
        # A base that registers its subclasses has the new class already.
        is_unseen = not any("__init_subclass__" in vars(base) for base in new.__mro__[1:-1])
        members = ({k: v for k, v in vars(cls).items() if k not in _OWN_TO_EACH_CLASS} for cls in (old, new))
        return is_unseen and old.__bases__ == new.__bases__ and _have_alike_items(*members)
    if type(new) in (staticmethod, classmethod):
        return _are_alike(old.__func__, new.__func__)
    if type(new) is tuple:
        return len(old) == len(new) and all(_are_alike(a, b) for a, b in zip(old, new, strict=True))
    return is_literal(new) and repr(old) == repr(new)


def _have_alike_items(old: dict[str, Any], new: dict[str, Any]) -> bool:
    return old.keys() == new.keys() and all(_are_alike(old[name], new[name]) for name in new)
