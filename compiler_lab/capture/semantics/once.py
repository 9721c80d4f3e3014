"""Work that a process does once: importing a module. `caches` does the same for a cached function's first call.

Capture uses what is already there, and guards that it still is. What is not there yet it does on the spot, ahead of
the rest of the segment, where the order cannot matter. Otherwise CPython does it between two graphs, and the next
call finds it done.
"""

from __future__ import annotations

import builtins
import importlib
import importlib.util
import sys
from typing import TYPE_CHECKING, Any

from compiler_lab.capture.breaks import Again, Unsupported, is_library, is_plumbing
from compiler_lab.capture.interpreting.outside import Effect
from compiler_lab.capture.interpreting.values import MISSING, Raised, is_constant
from compiler_lab.capture.semantics.registry import handles

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter

Args = tuple[Any, ...]


def in_its_turn() -> Unsupported:
    return Unsupported("This runs for the first time.", "", "once")


def may_enter_a_library(vm: Interpreter) -> bool:
    """Where we cannot see what a library's code reads, we take it to depend on no other library's pending writes."""
    tables = (vm.outside.records.get(id(table)) for table in (sys.path, sys.modules))
    return not (vm.is_aside or vm.outside.user_wrote or any(record and record.written for record in tables))


@handles(type.__subclasses__)
def _find_plug_ins(vm: Interpreter, cls: Any) -> Any:
    """A library asks this once, to pick a back end, and keeps the answer in a table of its own. That is done now."""
    frame, outside, key = vm.frames[-1], vm.outside, f"{vm.site().span} has been tried"
    if (
        frame.call
        and is_plumbing(frame.decoded.code, frame.globals)
        and may_enter_a_library(vm)
        and key not in vm.point.seen
    ):
        tables = [record for value in frame.globals.values() if (record := outside.records.get(id(value)))]
        vm.point.seen[key], start, count = True, len(outside.effects), vm.graph.count
        is_untouched = not any(record.written for record in tables)
        vm.call(frame.call[0], *frame.call[1], **frame.call[2])
        writes = outside.effects[start:]
        if is_untouched and count == vm.graph.count and all(_is_own_entry(each, frame.globals) for each in writes):
            for effect in writes:
                effect.function(*effect.args)
        raise Again
    return list(outside.query(_subclasses_of, cls))


def _subclasses_of(cls: type) -> tuple[type, ...]:
    return tuple(type.__subclasses__(cls))


def _is_own_entry(effect: Effect, namespace: dict[str, Any]) -> bool:
    if effect.function is not dict.__setitem__ or not any(effect.args[0] is table for table in namespace.values()):
        return False
    _, key, value = effect.args
    is_own = type(value).__module__ == namespace.get("__name__") and is_constant(tuple(vars(value).values()))
    return is_constant(key) and (is_own or is_constant(value))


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
    if name not in modules and may_enter_a_library(vm) and not _is_the_users(name):
        try:
            vm.native(importlib.import_module, name)
        except Raised as raised:
            failure = raised
        if name in modules:
            raise Again  # It may have changed what has been read, as it does its own name in its package.
    if (module := vm.outside.entry(modules, name)) is MISSING or module is None:
        raise failure or in_its_turn()
    return module


def _is_the_users(name: str) -> bool:
    """Its import may well write to what the segment has already read."""
    top = name.partition(".")[0]
    spec = getattr(sys.modules[top], "__spec__", None) if top in sys.modules else importlib.util.find_spec(top)
    return spec is not None and spec.has_location and not is_library(spec.origin or "")
