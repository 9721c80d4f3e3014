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

from compiler_lab.capture.breaks import Unsupported, is_library
from compiler_lab.capture.interpreting.values import MISSING, Raised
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
    if (module := vm.outside.entry(modules, name)) is MISSING or module is None:
        raise failure or in_its_turn()
    return module


def _is_the_users(name: str) -> bool:
    """Its import may well write to what the segment has already read."""
    top = name.partition(".")[0]
    spec = getattr(sys.modules[top], "__spec__", None) if top in sys.modules else importlib.util.find_spec(top)
    return spec is not None and spec.has_location and not is_library(spec.origin or "")
