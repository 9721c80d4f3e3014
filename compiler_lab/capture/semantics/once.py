"""Work that a process does once: importing a module, and the first call of a cached function.

Capture uses what is already there, and guards that it still is. What is not there yet it does on the spot, ahead of
the rest of the segment, where the order cannot matter. Otherwise CPython does it between two graphs, and the next
call finds it done.
"""

from __future__ import annotations

import builtins
import functools
import gc
import importlib
import importlib.util
import sys
import weakref
from collections import Counter
from typing import TYPE_CHECKING, Any

from compiler_lab.capture.breaks import Unsupported, is_library
from compiler_lab.capture.guarding.sources import Source, spell
from compiler_lab.capture.interpreting.values import MISSING, Raised, is_constant
from compiler_lab.capture.semantics import data
from compiler_lab.capture.semantics.registry import calls, handles

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter

Args = tuple[Any, ...]


def _in_its_turn() -> Unsupported:
    return Unsupported("This runs for the first time.", "", "once")


def _may_enter_a_library(vm: Interpreter) -> bool:
    """Where we cannot see what a library's code reads, we take it to depend on no other library's pending writes."""
    tables = (vm.outside.records.get(id(table)) for table in (sys.path, sys.modules))
    return not (vm.is_aside or vm.outside.user_wrote or any(record and record.written for record in tables))


def _wrote_inputs(vm: Interpreter) -> bool:
    return not vm.graph.mode.writes.keys().isdisjoint(vm.graph.mode.by_memory)


# Caches.

_called_early: weakref.WeakKeyDictionary[Any, Counter[int]] = weakref.WeakKeyDictionary()


@calls(functools._lru_cache_wrapper)
def _call_cached(vm: Interpreter, cached: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    """The program gets the very object that the cache holds. The cache hears of the call after the graph."""
    values = [data.plain(vm, arg) if data.is_plain(vm, arg) else arg for arg in (*args, *kwargs.values())]
    if not all(
        is_constant(value) or (vm.outside.record(value) and vm.type_of(value) is type(value)) for value in values
    ):
        raise Unsupported("This calls a cached function with an argument that is new in every call.")
    keywords = tuple(kwargs)
    question = (cached, cached.cache_parameters()["typed"], keywords, *values)
    if vm.native(held_by, *question) is MISSING and _may_call_early(vm, cached, keywords, values):
        try:
            vm.native(_call, cached, keywords, *values)
            _called_early.setdefault(cached, Counter())[hash(tuple(values))] += 1
        except Raised:
            pass
    label = f"the cache of {getattr(cached, '__name__', 'a function')}({', '.join(map(spell, values))})"
    if (result := vm.outside.query(held_by, *question, label=label)) is MISSING:
        raise _in_its_turn()
    vm.outside.cache_hits.append((cached, keywords, *values))
    return result


def _may_call_early(vm: Interpreter, cached: Any, keywords: tuple[str, ...], values: list[Any]) -> bool:
    """Interpreting it on the side shows what it reads and writes."""
    info, function = cached.cache_info(), cached.__wrapped__
    if info.currsize == info.maxsize or vm.is_aside:  # It would evict what the segment may already have used.
        return False
    with vm.aside() as side:
        try:
            given = [side.outside.read(value, Source.constant(value)) for value in (function, *values)]
            side.call(_call, given[0], keywords, *given[1:])
        except (Unsupported, Raised):
            code = getattr(function, "__code__", None)
            if not (code and is_library(code.co_filename) and is_constant(tuple(values)) and _may_enter_a_library(vm)):
                return False
        may_log = not any(effect.site for effect in vm.outside.effects)  # As `warning_once` does.
        if any(not (may_log and effect.site) for effect in side.outside.effects) or _wrote_inputs(side):
            return False
        reads_too_soon = vm.outside.is_seen_by(side.outside) or (side.graph.tensors and _wrote_inputs(vm))
        return not reads_too_soon and not side.graph.mode.random_on


def held_by(cached: Any, typed: bool, keywords: tuple[str, ...], *values: Any) -> Any:
    """What the cache holds for a call, or MISSING. Only the garbage collector is shown that without a call."""
    parts, positional = gc.get_referents(cached), len(values) - len(keywords)
    key: Any = values[:positional]
    if keywords:
        key += (parts[_MARK_AT], *(part for pair in zip(keywords, values[positional:], strict=True) for part in pair))
    if typed:
        key += tuple(map(type, values))
    elif len(key) == 1 and type(key[0]) in (int, str):
        key = key[0]
    found = parts[_MARK_AT - 2].get(key, MISSING)
    if type(found) is not parts[_MARK_AT + 1]:
        return found
    links = range(len(parts) + _MARK_AT - 5, 0, -3)
    return next(parts[n + 1] for n in links if hash(parts[n]) == hash(key) and parts[n] == key)


# The parts are the class; a key, a result and a class for each link of a bounded cache; the dictionary of results or
# of links; the function; the mark that precedes keywords in a key; the class of links; and a few more.
_PARTS = [type(part) for part in gc.get_referents(functools.lru_cache(len))]
_MARK_AT = _PARTS.index(object) - len(_PARTS)


def _call(function: Any, keywords: tuple[str, ...], *values: Any) -> Any:
    positional = len(values) - len(keywords)
    return function(*values[:positional], **dict(zip(keywords, values[positional:], strict=True)))


def consult_caches(*hits: Args) -> None:
    """As the program does, for their statistics and their order of eviction. A call that capture made counts."""
    for hit in hits:
        if (owed := _called_early.get(hit[0])) and owed[key := hash(hit[2:])]:
            owed -= Counter([key])
        else:
            _call(*hit)


# Imports.


@handles(builtins.__import__)
def _import(vm: Interpreter, name: Any, namespace: Any = None, _: Any = None, names: Any = (), level: int = 0) -> Any:
    name = _absolute(vm, "." * level + vm.sizes.fix(name), namespace.get("__package__") if level else None)
    module = _module(vm, name)
    if not names:
        return _module(vm, name.partition(".")[0])
    for part in names if "__path__" in getattr(module, "__dict__", ()) else ():
        whole = f"{name}.{part}"
        if part not in vars(module) and whole not in sys.modules and importlib.util.find_spec(whole):
            _module(vm, whole)
    return module


handles(importlib.import_module)(lambda vm, name, package=None: _module(vm, _absolute(vm, name, package)))


def _absolute(vm: Interpreter, name: Any, package: Any) -> str:
    return vm.native(importlib.util.resolve_name, vm.sizes.fix(name), vm.sizes.fix(package))  # type: ignore[no-any-return]


def _module(vm: Interpreter, name: str) -> Any:
    modules, failure = vm.outside.adopt(sys.modules, "sys.modules"), None
    if name not in modules and _may_enter_a_library(vm) and not _is_the_users(name):
        try:
            vm.native(importlib.import_module, name)
        except Raised as raised:
            failure = raised
    if (module := vm.outside.entry(modules, name)) is MISSING or module is None:
        raise failure or _in_its_turn()
    return module


def _is_the_users(name: str) -> bool:
    """Its import may well write to what the segment has already read."""
    top = name.partition(".")[0]
    spec = getattr(sys.modules[top], "__spec__", None) if top in sys.modules else importlib.util.find_spec(top)
    return spec is not None and spec.has_location and not is_library(spec.origin or "")
