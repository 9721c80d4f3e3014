"""The methods of lists, tuples, deques, dictionaries and sets.

Most only move items about, so the real method is run: on the container if the captured code made it, and
on its shadow if it is an outside one. A method that compares items is interpreted instead, unless the
items are plain data. The commonest uses of an outside container need no shadow, and so guard far less.
"""

from __future__ import annotations

import math
import operator
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import torch

from compiler_lab.capture.breaks import Unsupported
from compiler_lab.capture.guarding.sources import Source
from compiler_lab.capture.interpreting import polyfills
from compiler_lab.capture.interpreting.outside import container_base
from compiler_lab.capture.interpreting.values import MISSING, UNHANDLED, Raised, Varying, words
from compiler_lab.capture.recording.sizes import settled
from compiler_lab.capture.semantics import attributes, data, functions, iteration
from compiler_lab.capture.semantics.registry import handles

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter

_EMPTY: tuple[Any, ...] = ({}, OrderedDict())
SAMPLE_VIEWS = [view for mapping in _EMPTY for view in (mapping.keys(), mapping.values(), mapping.items())]
VIEWS: tuple[type, ...] = tuple(map(type, SAMPLE_VIEWS))
SEQUENCES: tuple[type, ...] = (list, tuple, deque, torch.Size)
MAPPINGS: tuple[type, ...] = (dict, OrderedDict, defaultdict, MappingProxyType)
SETS: tuple[type, ...] = (set, frozenset)


def _table(**groups: str) -> dict[str, str]:
    return {name: letters.strip("_") for letters, names in groups.items() for name in names.split()}


# A letter says how to prepare each argument, and the last one repeats: any value, a number or slice, a key,
# the items of an iterable, those as keys, or another container of the same family.
_PREPARE: dict[str, Callable[[Interpreter, Any], Any]] = {
    "v": lambda vm, value: value,
    "n": lambda vm, value: data.as_index(vm, value),
    "k": lambda vm, value: data.as_key(vm, value),
    "i": lambda vm, value: iteration.items(vm, value),
    "K": lambda vm, value: [data.as_key(vm, item) for item in iteration.items(vm, value)],
    "c": lambda vm, value: _other_container(vm, value),
}
_SEQUENCE_METHODS = _table(
    v="append appendleft popleft clear copy reverse __iter__ __reversed__",
    n="pop rotate __getitem__ __delitem__ __mul__ __rmul__ __imul__",
    nv="insert __setitem__",
    i="extend extendleft __iadd__ __init__",
    c="__add__ __radd__",
)
_MAPPING_METHODS = _table(v="keys values items copy clear popitem __iter__ __reversed__", kn="move_to_end")
_SET_METHODS = _table(
    v="clear copy __iter__",
    k="add discard remove __contains__",
    K="union intersection difference symmetric_difference issubset issuperset isdisjoint __init__ "
    "update intersection_update difference_update symmetric_difference_update",
    c="__or__ __and__ __sub__ __xor__ __ror__ __rand__ __rsub__ __rxor__ __ior__ __iand__ __isub__ __ixor__ "
    "__eq__ __ne__ __le__ __lt__ __ge__ __gt__",
)
_MUTATORS = words(
    "append appendleft extend extendleft insert pop popleft popitem clear reverse rotate add discard remove "
    "update intersection_update difference_update symmetric_difference_update move_to_end __init__ __setitem__ "
    "__delitem__ __iadd__ __imul__ __ior__ __iand__ __isub__ __ixor__"
)
_COMPARISONS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")


def call_method(vm: Interpreter, method: Any, container: Any, /, *args: Any, **kwargs: Any) -> Any:
    home, name = method.__objclass__, method.__name__
    if not issubclass(type(container), home):
        return UNHANDLED
    if home in VIEWS:
        return _call_on_view(vm, method, container, args)
    if name == "__len__":
        return vm.outside.size(container) if home not in (tuple, frozenset) else method(container)
    if name in ("__repr__", "__hash__"):
        return data.compute(vm, method, container)
    if home in SEQUENCES:
        return _call_on_sequence(vm, method, container, args, kwargs)
    if home in MAPPINGS and name in _ON_MAPPINGS:
        return _ON_MAPPINGS[name](vm, method, container, *args, **kwargs)
    if home is defaultdict:
        return UNHANDLED
    if home in SETS and name == "__iter__" and (record := vm.outside.record(container)):
        vm.outside.contents(container)
        return UNHANDLED if record.written else vm.native(iter, record.order)  # A copy may have another order.
    return _run(vm, method, container, args, kwargs, _SET_METHODS if home in SETS else _MAPPING_METHODS)


def _run(vm: Interpreter, method: Any, container: Any, args: Any, kwargs: dict[str, Any], table: dict[str, str]) -> Any:
    name = method.__name__
    if name not in table or not kwargs.keys() <= {"last"}:
        return UNHANDLED
    letters = table[name]
    args = [
        _PREPARE[letters[min(position, len(letters) - 1)]](vm, arg)
        for position, arg in enumerate((*args, *kwargs.values()))
    ]
    return _run_prepared(vm, method, container, args)


def _other_container(vm: Interpreter, value: Any) -> Any:
    """A copy, since an effect must see it as it is now."""
    base = container_base(type(value))
    return base(base.__iter__(vm.outside.contents(value))) if base in (list, set, deque) else value


def _run_prepared(vm: Interpreter, method: Any, container: Any, args: list[Any]) -> Any:
    name, record = method.__name__, vm.outside.records.get(id(container))
    if record and record.shadow is None and type(container) is list and name in ("append", "extend") and len(args) == 1:
        return vm.outside.log_write(container, method, *args)
    contents = vm.outside.contents(container)
    if type(contents) is not method.__objclass__ and isinstance(contents, OrderedDict) and name in ("copy", "popitem"):
        return UNHANDLED  # On a subclass these call the subclass's own methods.
    if not isinstance(contents, method.__objclass__):
        method = getattr(dict, name)  # A read-only view of a dictionary has a dictionary for its shadow.
    elif record and name == "copy" and type(container) is not type(contents) and method.__objclass__ is not list:
        return UNHANDLED
    result = vm.native(method, contents, *args)
    if name in _MUTATORS and result is not NotImplemented:
        vm.outside.log_write(container, method, *args)
    return container if result is contents else settled(result)


def _call_on_view(vm: Interpreter, method: Any, view: Any, args: tuple[Any, ...]) -> Any:
    name, has_keys = method.__name__, "keys" in type(view).__name__
    if vm.outside.record(view):
        return UNHANDLED
    if name in ("__iter__", "__reversed__", "__len__"):
        return vm.native(method, view)
    if name == "__contains__":
        return data.as_key(vm, *args) in view if has_keys else vm.dispatch(polyfills.contains, view, *args)
    if has_keys and name in _SET_METHODS:
        keys = _PREPARE["K"](vm, *args)
        return vm.native(method, view, set(keys) if isinstance(args[0], (*SETS, *VIEWS)) else keys)
    return UNHANDLED


# Sequences.


def _call_on_sequence(
    vm: Interpreter, method: Any, sequence: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    home, name = method.__objclass__, method.__name__
    if name == "__getitem__" and (item := _read_one(vm, sequence, *args)) is not MISSING:
        return item
    if name in _COMPARISONS or name in ("__contains__", "count", "index", "remove"):
        return _compare_items(vm, method, sequence, *args)
    if name in ("__add__", "__radd__") and not isinstance(args[0], tuple if home is torch.Size else home):
        return NotImplemented
    if (
        name in ("__mul__", "__rmul__", "__imul__")
        and attributes.lookup(vm, vm.type_of(args[0]), "__index__") is MISSING
    ):
        return NotImplemented
    if home is torch.Size and name in ("__add__", "__radd__"):
        args = (tuple(map(vm.sizes.as_size, args[0])),)
    if name == "__setitem__" and type(args[0]) is slice:
        args = (args[0], iteration.items(vm, args[1]))
    return _run(vm, method, sequence, args, kwargs, _SEQUENCE_METHODS)


def _read_one(vm: Interpreter, container: Any, key: Any) -> Any:
    """One item of an outside list or dictionary that is as it was found, guarding no other. Otherwise MISSING.

    A key that changes between calls stays free, so one compile of `layers[i]` serves every `i`.
    """
    record = vm.outside.records.get(id(container))
    if record and type(container) is list and type(key) is int and -len(recent := record.appended()) <= key < 0:
        return recent[key]
    if record is None or record.written or type(container) not in (list, dict, OrderedDict):
        return MISSING
    changing = type(key) is Varying
    if not changing and (type(container) is not list or type(key) is not int or record.shadow is not None):
        return MISSING
    try:
        item = container[key.value if changing else key]
    except (LookupError, TypeError):
        return MISSING
    record.entries.setdefault(MISSING, MISSING)
    if changing:
        return vm.outside.read(item, Source("item", (record.source, key.source), f"{record.source}[{key.source}]"))
    return vm.outside.read(item, record.source.item(key))


def _compare_items(vm: Interpreter, method: Any, sequence: Any, other: Any, *bounds: Any) -> Any:
    home, name = method.__objclass__, method.__name__
    mine = vm.outside.contents(sequence)
    mine = tuple(home.__iter__(mine))
    if name in _COMPARISONS:
        if not isinstance(other, home):
            return NotImplemented
        other = tuple(home.__iter__(vm.outside.contents(other)))
    if name != "remove" and data.is_plain(vm, (mine, other, bounds), symbolic=False):
        return data.compute(vm, getattr(tuple, name), mine, other, *bounds)
    if name in ("__eq__", "__ne__"):
        return vm.call(polyfills.sequences_equal, mine, other) is (name == "__eq__")
    if name in _COMPARISONS:
        return vm.dispatch(polyfills.compare_sequences, getattr(operator, name), mine, other)
    if name in ("__contains__", "count"):
        return vm.dispatch(polyfills.count if name == "count" else polyfills.contains, mine, other)
    if bounds or (position := vm.call(polyfills.index, mine, other)) < 0:
        raise Unsupported(f"{name}() does not find the item.", "", "fails")
    return position if name == "index" else vm.call(home.__delitem__, sequence, position)


@handles(list.sort)
def _sort(vm: Interpreter, values: Any, /, **options: Any) -> None:
    vm.call(list.__setitem__, values, slice(None), functions.sort(vm, list(vm.outside.contents(values)), **options))


@handles(deque.__init__)
def _initialise_deque(vm: Interpreter, queue: Any, iterable: Any = (), maxlen: Any = None) -> Any:
    if vm.outside.record(queue):
        return UNHANDLED
    return vm.native(deque.__init__, queue, iteration.items(vm, iterable), vm.sizes.fix(maxlen))


@handles(torch.Size.numel)
def _numel(vm: Interpreter, size: torch.Size) -> Any:
    return settled(math.prod(size))


# Dictionaries. Everything that names a key goes through `Outside.entry` and `Outside.set_entry`.


def _get_item(vm: Interpreter, method: Any, mapping: Any, key: Any) -> Any:
    if (value := _read_one(vm, mapping, key)) is not MISSING:
        return value
    if (value := vm.outside.entry(mapping, key := data.as_key(vm, key))) is not MISSING:
        return value
    if (fallback := attributes.special(vm, mapping, "__missing__")) is MISSING:
        raise Raised(KeyError(key))
    return vm.dispatch(fallback, key)


def _get(vm: Interpreter, method: Any, mapping: Any, key: Any, default: Any = None) -> Any:
    return default if (value := vm.outside.entry(mapping, data.as_key(vm, key))) is MISSING else value


def _contains(vm: Interpreter, method: Any, mapping: Any, key: Any) -> bool:
    return vm.outside.has_entry(mapping, data.as_key(vm, key))


def _set_item(vm: Interpreter, method: Any, mapping: Any, key: Any, value: Any) -> None:
    vm.outside.set_entry(mapping, data.as_key(vm, key), value)


def _pop(vm: Interpreter, method: Any, mapping: Any, key: Any, default: Any = MISSING) -> Any:
    if (value := vm.outside.entry(mapping, key := data.as_key(vm, key))) is not MISSING:
        vm.outside.set_entry(mapping, key, MISSING)
    elif default is MISSING:
        raise Raised(KeyError(key))
    return None if method.__name__ == "__delitem__" else default if value is MISSING else value


def _set_default(vm: Interpreter, method: Any, mapping: Any, key: Any, default: Any = None) -> Any:
    if not _contains(vm, method, mapping, key):
        vm.call(_setter(method), mapping, key, default)
    return _get(vm, method, mapping, key)


def _setter(method: Any) -> Any:
    """An OrderedDict's methods go through a subclass's `__setitem__`. A dict's do not."""
    return operator.setitem if method.__objclass__ is OrderedDict else dict.__setitem__


def _update(vm: Interpreter, method: Any, mapping: Any, /, *args: Any, **kwargs: Any) -> Any:
    if method is defaultdict.__init__:
        if vm.outside.record(mapping):
            return UNHANDLED
        vm.native(method, mapping, *args[:1])
        args = args[1:]
    if len(args) > 1:
        return UNHANDLED
    for key, value in [*(pairs_of(vm, *args) if args else ()), *kwargs.items()]:
        vm.call(_setter(method), mapping, key, value)
    return mapping if method.__name__ == "__ior__" else None


def pairs_of(vm: Interpreter, source: Any) -> list[Any]:
    if type(source) is dict:
        return list(vm.outside.contents(source).items())
    if not vm.call(hasattr, source, "keys"):
        return [vm.call(polyfills.unpack, pair, 2, None) for pair in iteration.items(vm, source)]
    keys = iteration.items(vm, vm.call(vm.call(getattr, source, "keys")))
    return [(key, vm.call(operator.getitem, source, key)) for key in keys]


def _merge(vm: Interpreter, method: Any, left: Any, right: Any) -> Any:
    if not isinstance(right, dict):
        return NotImplemented
    return dict(pairs_of(vm, left) + pairs_of(vm, right)) if method is dict.__or__ else UNHANDLED


def _equal(vm: Interpreter, method: Any, left: Any, right: Any) -> Any:
    if not isinstance(right, dict):
        return NotImplemented
    left, right = (dict(dict.items(vm.outside.contents(side))) for side in (left, right))
    if method.__objclass__ is not dict and list(left) != list(right):
        return UNHANDLED
    return vm.call(polyfills.dicts_equal, left, right) is (method.__name__ == "__eq__")


_ON_MAPPINGS: dict[str, Callable[..., Any]] = {
    "__getitem__": _get_item,
    "get": _get,
    "__contains__": _contains,
    "__setitem__": _set_item,
    "setdefault": _set_default,
    "__missing__": lambda vm, method, mapping, key: vm.dispatch(polyfills.fill_default, mapping, key),
    "__or__": _merge,
    **dict.fromkeys(("pop", "__delitem__"), _pop),
    **dict.fromkeys(("update", "__init__", "__ior__"), _update),
    **dict.fromkeys(("__eq__", "__ne__"), _equal),
}


# The instructions that build containers.


@handles(polyfills.make_dict)
def _make_dict(vm: Interpreter, *parts: Any) -> dict[Any, Any]:
    return {data.as_key(vm, key): value for key, value in zip(parts[::2], parts[1::2], strict=True)}


@handles(polyfills.spread, polyfills.spread_keywords)
def _spread(vm: Interpreter, target: dict[Any, Any], mapping: Any) -> Any:
    if type(mapping) is not dict or not target.keys().isdisjoint(pairs := vm.outside.contents(mapping)):
        return UNHANDLED
    return UNHANDLED if vm.outside.record(target) else target.update(pairs)


@handles(polyfills.unpack)
def _unpack(vm: Interpreter, values: Any, before: int, after: int | None) -> Any:
    if (
        type(values) in (tuple, list, torch.Size)
        and after is None
        and len(found := vm.outside.contents(values)) == before
    ):
        return tuple(map(settled, found))
    return UNHANDLED


@handles(tuple)
def _tuple(vm: Interpreter, values: Any = ()) -> tuple[Any, ...]:
    return values if type(values) is tuple else tuple(iteration.items(vm, values))


@handles(frozenset)
def _frozenset(vm: Interpreter, values: Any = ()) -> frozenset[Any]:
    return frozenset(_PREPARE["K"](vm, values))


@handles(torch.Size)
def _size(vm: Interpreter, values: Any = ()) -> Any:
    sizes = [vm.sizes.as_size(item) for item in iteration.items(vm, values)]
    return torch.Size(sizes) if all(vm.type_of(size) is int for size in sizes) else UNHANDLED


@handles(slice)
def _slice(vm: Interpreter, *parts: Any) -> Any:
    return vm.native(slice, *parts)
