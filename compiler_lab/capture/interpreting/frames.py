"""A frame of the interpreter, and how a call's arguments fill one."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from compiler_lab.capture.breaks import is_hidden
from compiler_lab.capture.bytecode.decode import Decoded, Instruction
from compiler_lab.ir.origin import Span


@dataclass(slots=True)
class Laps:
    """How far one `for` loop has come."""

    step: int  # That took its first item.
    first: int  # The graph's operations by then,
    latest: int = 0  # and by the latest item.
    count: int = 0  # Of items.


@dataclass(slots=True, eq=False)
class Frame:
    """`slots` and `stack` are laid out as CPython lays them out."""

    decoded: Decoded
    globals: dict[str, Any]
    slots: list[Any]
    module: str = ""  # The path of the module whose code this is.
    stack: list[Any] = field(default_factory=list)
    index: int = 0  # Of the next instruction.
    born: int | None = None  # The step that called it. None if it was there when the segment began.
    call: tuple[Any, tuple[Any, ...], dict[str, Any]] | None = None  # What that step called.
    operands: Any = None  # Of the call that its instruction is making.
    turns: int = 0  # Backward jumps so far,
    first_turn: int = 0  # and the step that made the first.
    loops: dict[int, Laps] = field(default_factory=dict)  # By the index of their instruction, outermost first.
    hidden: bool = field(init=False)

    def __post_init__(self) -> None:
        self.hidden = is_hidden(self.decoded.code)

    @property
    def current(self) -> Instruction:
        """The instruction that is running, or that is waiting for a callee."""
        return self.decoded.instructions[max(self.index - 1, 0)]

    def pop(self, count: int) -> tuple[Any, ...]:
        if not count:
            return ()
        values = tuple(self.stack[-count:])
        del self.stack[-count:]
        return values

    def copy(self) -> Frame:
        return Frame(self.decoded, self.globals, self.slots, self.module, list(self.stack), self.index)


class Site(NamedTuple):
    """A line of the program from which rewritten code makes a call."""

    span: Span
    globals: dict[str, Any]

    def caller(self, variables: tuple[str, ...] = ()) -> Callable[..., Any]:
        """`caller(function, *args)` calls `function` from a frame that warnings and logging take for this line.

        The values of `variables` come before `function`, for a library that looks them up in its caller's frame.
        """
        span, code = self.span, _calling_code(len(variables))
        code = code.replace(co_filename=span.filename, co_firstlineno=span.line, co_name=span.function)
        names = (*variables, ".function", ".args", ".kwargs")
        return FunctionType(code.replace(co_varnames=names, co_consts=(*code.co_consts, STAND_IN)), self.globals)


STAND_IN = "<compiler_lab>"  # The last constant of code that we made, and that the frame hook must leave alone.


@lru_cache
def _calling_code(count: int) -> CodeType:
    names = "".join(f"v{position}," for position in range(count))
    return eval(f"lambda {names} function, /, *args, **kwargs: function(*args, **kwargs)").__code__  # type: ignore[no-any-return]


def is_stand_in(code: CodeType) -> bool:
    return bool(code.co_consts) and code.co_consts[-1] is STAND_IN


def parameter_count(code: CodeType) -> int:
    packs = bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
    return code.co_argcount + code.co_kwonlyargcount + packs


def binder(code: CodeType, defaults: Any, keyword_defaults: Any) -> Callable[..., tuple[Any, ...]]:
    """A function with the parameters of `code`, which returns their values in the order of the frame's slots.

    CPython does the binding, so its rules and its error messages are exact.
    """
    packs = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    names = code.co_varnames[: parameter_count(code)]
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    function = FunctionType(_binding_code(names, counts, packs, code.co_qualname), {}, None, defaults)
    function.__kwdefaults__ = keyword_defaults
    return function


@lru_cache(maxsize=4096)
def _binding_code(names: tuple[str, ...], counts: tuple[int, int, int], packs: int, qualname: str) -> CodeType:
    code = _tuple_of_variables(len(names))
    return code.replace(
        co_varnames=names,
        co_argcount=counts[0],
        co_posonlyargcount=counts[1],
        co_kwonlyargcount=counts[2],
        co_flags=code.co_flags | packs,
        co_qualname=qualname,
    )


@lru_cache
def _tuple_of_variables(count: int) -> CodeType:
    names = "".join(f"v{position}," for position in range(count))
    return eval(f"lambda {names}: ({names})").__code__  # type: ignore[no-any-return]
