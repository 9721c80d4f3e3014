"""Python's own operations, written in Python.

Each has two uses. Capture interprets it like any other function, so that it works on proxies and on the
user's classes. And where it stands for an instruction at which capture breaks, CPython calls it.
Frames of this file are left out of origins and of breaks.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from compiler_lab.capture.interpreting.values import MISSING

# Instructions.


def is_in(item: Any, container: Any) -> bool:
    return item in container


def not_in(item: Any, container: Any) -> bool:
    return item not in container


def compare_and_test(compare: Callable[[Any, Any], Any], left: Any, right: Any) -> bool:
    return bool(compare(left, right))


def make_set(*items: Any) -> set[Any]:
    return set(items)


def make_dict(*keys_and_values: Any) -> dict[Any, Any]:
    return dict(zip(keys_and_values[::2], keys_and_values[1::2], strict=True))


def concatenate(*parts: str) -> str:
    return "".join(parts)


def convert_and_format(convert: Callable[[Any], str], value: Any, spec: str) -> str:
    return format(convert(value), spec)


def spread(target: dict[Any, Any], mapping: Any) -> None:
    """`{**mapping}`"""
    if not hasattr(mapping, "keys"):
        raise TypeError(f"{type(mapping).__name__!r} object is not a mapping")
    target.update(mapping)


def spread_keywords(target: dict[str, Any], mapping: Any) -> None:
    """`f(**mapping)`"""
    if not hasattr(mapping, "keys"):
        raise TypeError(f"argument after ** must be a mapping, not {type(mapping).__name__}")
    for key, value in dict(mapping).items():
        if key in target:
            raise TypeError(f"got multiple values for keyword argument {key!r}")
        target[key] = value


def unpack(iterable: Any, before: int, after: int | None) -> tuple[Any, ...]:
    """The values for `a, b = iterable`, or with `after`, for `a, *rest, z = iterable`."""
    if not hasattr(type(iterable), "__iter__") and not hasattr(type(iterable), "__getitem__"):
        raise TypeError(f"cannot unpack non-iterable {type(iterable).__name__} object")
    items: list[Any] = []
    for item in iterable:
        if after is None and len(items) == before:
            known = sys.version_info >= (3, 14) and type(iterable) in (list, tuple, dict)
            raise ValueError(
                f"too many values to unpack (expected {before}{f', got {len(iterable)}' if known else ''})"
            )
        items.append(item)
    if len(items) < before + (after or 0):
        wanted = before if after is None else f"at least {before + after}"
        raise ValueError(f"not enough values to unpack (expected {wanted}, got {len(items)})")
    if after is None:
        return tuple(items)
    return (*items[:before], items[before : len(items) - after], *items[len(items) - after :])


def call_unpacked(function: Any, args: Iterable[Any], kwargs: dict[str, Any]) -> Any:
    return function(*tuple(args), **kwargs)


def super_attribute(make_super: Any, cls: type, instance: Any, name: str) -> Any:
    return getattr(make_super(cls, instance), name)


def import_from(module: Any, name: str) -> Any:
    found = getattr(module, name, MISSING)
    if found is MISSING:
        found = sys.modules.get(f"{module.__name__}.{name}", MISSING)
    if found is MISSING:
        where = getattr(module, "__file__", None) or "unknown location"
        raise ImportError(f"cannot import name {name!r} from {module.__name__!r} ({where})")
    return found


def has_type_flag(value: Any, flag: int) -> bool:
    return bool(type(value).__flags__ & flag)


def match_keys(mapping: Any, keys: tuple[Any, ...]) -> tuple[Any, ...] | None:
    values = []
    for key in keys:
        values.append(mapping.get(key, MISSING))
        if values[-1] is MISSING:
            return None
    return tuple(values)


def match_class(subject: Any, cls: type, keywords: tuple[str, ...], positional: int) -> tuple[Any, ...] | None:
    if not isinstance(subject, cls):
        return None
    names = getattr(cls, "__match_args__", ())
    matches_itself = not names and bool(cls.__flags__ & (1 << 22))  # As in `case int(n)`.
    allowed = 1 if matches_itself else len(names)
    if positional > allowed:
        raise TypeError(
            f"{cls.__name__}() accepts {allowed} positional sub-pattern{'s' * (allowed != 1)} ({positional} given)"
        )
    values = [subject] if matches_itself and positional else []
    for name in (*names[:positional], *keywords):
        values.append(getattr(subject, name, MISSING))
        if values[-1] is MISSING:
            return None
    return tuple(values)


# Protocols.


def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def initialise(initialiser: Any, instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    initialiser(*args, **kwargs)
    return instance


def iterate_by_index(sequence: Any) -> Iterator[Any]:
    index = 0
    while True:
        try:
            item = sequence[index]
        except IndexError:
            return
        yield item
        index += 1


def iterate_backwards(sequence: Any, length: int) -> Iterator[Any]:
    for index in range(length - 1, -1, -1):
        yield sequence[index]


def flatten(groups: Iterable[Iterable[Any]]) -> Iterator[Any]:
    for group in groups:
        for item in group:  # noqa: UP028
            yield item


def starmap(function: Callable[..., Any], groups: Iterable[Any]) -> Iterator[Any]:
    return (function(*group) for group in groups)


def compress(items: Iterable[Any], selectors: Iterable[Any]) -> Iterator[Any]:
    return (item for item, selected in zip(items, selectors, strict=False) if selected)


def call_until(function: Callable[[], Any], sentinel: Any) -> Iterator[Any]:
    while not equal(value := function(), sentinel):
        yield value


# Containers whose items have an equality or an order of their own.


def equal(a: Any, b: Any) -> bool:
    return a is b or bool(a == b)


def contains(items: Iterable[Any], wanted: Any) -> bool:
    return any(equal(item, wanted) for item in items)


def count(items: Iterable[Any], wanted: Any) -> int:
    return sum(equal(item, wanted) for item in items)


def index(items: Iterable[Any], wanted: Any) -> int:
    for position, item in enumerate(items):
        if equal(item, wanted):
            return position
    return -1


def compare_sequences(compare: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    for a, b in zip(left, right, strict=False):
        if not equal(a, b):
            return compare(a, b)
    return compare(len(left), len(right))


def sequences_equal(left: Any, right: Any) -> bool:
    return len(left) == len(right) and all(map(equal, left, right))


def dicts_equal(left: dict[Any, Any], right: dict[Any, Any]) -> bool:
    return len(left) == len(right) and all(key in right and equal(value, right[key]) for key, value in left.items())


def count_into(counts: Any, items: Iterable[Any]) -> None:
    for item in items:
        counts[item] = counts.get(item, 0) + 1


def fill_default(mapping: Any, key: Any) -> Any:
    if mapping.default_factory is None:
        raise KeyError(key)
    mapping[key] = value = mapping.default_factory()
    return value


# Built-in functions.


def any_of(items: Iterable[Any], /) -> bool:
    for item in items:  # noqa: SIM110
        if item:
            return True
    return False


def all_of(items: Iterable[Any], /) -> bool:
    for item in items:  # noqa: SIM110
        if not item:
            return False
    return True


def reduce(function: Callable[[Any, Any], Any], items: Iterable[Any], initial: Any = MISSING) -> Any:
    total = initial
    for item in items:
        total = item if total is MISSING else function(total, item)
    if total is MISSING:
        raise TypeError("reduce() of empty iterable with no initial value")
    return total


def get_attributes(names: tuple[str, ...], target: Any) -> Any:
    values = tuple(reduce(getattr, name.split("."), target) for name in names)
    return values if len(names) > 1 else values[0]


def get_items(keys: tuple[Any, ...], target: Any) -> Any:
    return tuple(target[key] for key in keys) if len(keys) > 1 else target[keys[0]]


def itself(value: Any) -> Any:
    return value
