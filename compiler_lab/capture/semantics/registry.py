"""The tables of handlers.

    @handles(len)
    def length(vm, value): ...

A handler takes the interpreter and the call's own arguments. It returns the result, or a frame that will
return it, or UNHANDLED to let the call be treated like any other.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

Handler = Callable[..., Any]
H = TypeVar("H", bound=Handler)


class Entry(NamedTuple):
    function: Any  # Keeps the id in use.
    handler: Handler


BY_FUNCTION: dict[int, Entry] = {}
BY_NAME: dict[tuple[Any, str], Handler] = {}  # For functions in modules that are too costly to import.
BY_TYPE: dict[type, Handler] = {}  # These take (vm, function, args, kwargs).


def handles(*functions: Any) -> Callable[[H], H]:
    """Each is a function, or a module's name and a function's qualified name."""

    def register(handler: H) -> H:
        for function in functions:
            if type(function) is tuple:
                BY_NAME[function] = handler
            else:
                BY_FUNCTION[id(function)] = Entry(function, handler)
        return handler

    return register


def calls(*kinds: type) -> Callable[[H], H]:
    def register(rule: H) -> H:
        BY_TYPE.update(dict.fromkeys(kinds, rule))
        return rule

    return register


def means(function: Any, polyfill: Any) -> None:
    """Interpret `polyfill` in place of `function`."""
    handles(function)(lambda vm, /, *args, **kwargs: vm.dispatch(polyfill, *args, **kwargs))


def always(value: Any, *functions: Any) -> None:
    """During capture these return `value`, and do nothing else."""
    handles(*functions)(lambda vm, /, *args, **kwargs: value)
