"""The parts of the standard library, and of NumPy, that are written in C or that look inside functions."""

from __future__ import annotations

import collections
import contextvars
import copy
import functools
import inspect
import operator
import os
import re
import sys
import threading
import weakref
from collections import OrderedDict
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any

from compiler_lab.capture.breaks import Unsupported
from compiler_lab.capture.interpreting import polyfills
from compiler_lab.capture.interpreting.outside import Effect
from compiler_lab.capture.interpreting.values import (
    CALLABLE_ALIAS,
    MISSING,
    NUMPY_SCALARS,
    SYMBOLIC,
    UNHANDLED,
    is_constant,
)
from compiler_lab.capture.semantics import attributes, classes, data, natives
from compiler_lab.capture.semantics.registry import calls, handles, means

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


@handles(functools.partial.__call__)
def _call_partial(vm: Interpreter, partial: Any, /, *args: Any, **kwargs: Any) -> Any:
    function, earlier, keywords = classes.partial_parts(vm, partial)
    if any(arg is getattr(functools, "Placeholder", MISSING) for arg in earlier):
        return UNHANDLED
    return vm.dispatch(function, *earlier, *args, **keywords | kwargs)


def find_implementation(vm: Interpreter, function: FunctionType, args: Args, kwargs: Kwargs) -> Any:
    """The look-up inside `functools.singledispatch`, which keeps a cache of its own."""
    if (
        function.__globals__ is not vars(functools)
        or function.__code__.co_qualname != "singledispatch.<locals>.dispatch"
    ):
        return UNHANDLED
    registry = vm.outside.records.get(id(inspect.getclosurevars(function).nonlocals["registry"]))
    if registry and registry.written:
        raise Unsupported("An implementation has just been registered.", "", "quiet")
    return vm.outside.query(function, *args)


def _getter(cls: type, polyfill: Any) -> None:
    handles(cls)(lambda vm, *keys: data.compute(vm, cls, *keys))

    @calls(cls)
    def get(vm: Interpreter, getter: Any, args: Args, kwargs: Kwargs) -> Any:
        keys = vm.outside.query(_keys_of, getter) if vm.outside.record(getter) else _keys_of(getter)
        return vm.dispatch(polyfill, keys, *args)


def _keys_of(getter: Any) -> Any:
    return getter.__reduce__()[1]


_getter(operator.attrgetter, polyfills.get_attributes)
_getter(operator.itemgetter, polyfills.get_items)


@handles(weakref.ref)
def _refer_to(vm: Interpreter, target: Any, *callback: Any) -> Any:
    record = vm.outside.record(target)
    if record is None or callback:
        return UNHANDLED
    reference = weakref.ref(record.value)  # A new one in each call, unless someone keeps the last.
    return vm.outside.read(reference, record.source.passed_to(weakref.ref, f"ref({record.source})"))


@calls(weakref.ref)
def _follow(vm: Interpreter, reference: Any, args: Args, kwargs: Kwargs) -> Any:
    return vm.outside.query(operator.call, reference)


means(collections._count_elements, polyfills.count_into)  # type: ignore[attr-defined]

handles(CALLABLE_ALIAS)(lambda vm, *args: data.compute(vm, CALLABLE_ALIAS, *args))

# Regular expressions, and NumPy on plain numbers.

for _function in (re.compile, re.match, re.fullmatch, re.search, re.sub, re.split, re.findall, re.escape, os.fspath):
    handles(_function)(lambda vm, *args, _function=_function, **kwargs: data.compute(vm, _function, *args, **kwargs))


def call_numpy(vm: Interpreter, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """A function such as `np.sqrt` or `np.prod` that turns plain numbers into one number."""
    vm.outside.fix_identity(function)
    result = data.compute(vm, function, *args, **kwargs)
    if result is UNHANDLED or not data.is_scalar(result):
        hint = "Use the torch function of the same name, so that the values stay in the graph."
        reason = f"numpy.{function.__name__} works on arrays, which a graph cannot hold."
        raise Unsupported(reason, hint, cause=natives.cause_in_numpy(function))
    return result


if (_numpy := sys.modules.get("numpy")) is not None:  # PyTorch imports it if it is installed.
    for _scalar in NUMPY_SCALARS:
        handles(_scalar)(lambda vm, *args, _scalar=_scalar: call_numpy(vm, _scalar, args, {}))
    calls(*{_numpy.ufunc, type(_numpy.prod)} - {FunctionType})(call_numpy)

# Copies.

_COPY_METHODS = ("__copy__", "__deepcopy__", "__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__slots__")


def _copy(vm: Interpreter, value: Any, copy_part: Any, memo: dict[int, Any]) -> Any:
    """A copy of a built-in container, or of an object that is no more than its `__dict__`."""
    cls = vm.type_of(value)
    if is_constant(value) or type(value) in SYMBOLIC or cls is FunctionType:
        return value
    if id(value) in memo:
        return memo[id(value)]
    vm.outside.compared.add(cls)
    if cls is tuple:
        return tuple(map(copy_part, value))
    if cls in (list, set):
        twin: Any = memo.setdefault(id(value), cls())
        twin.__init__([copy_part(item) for item in vm.outside.contents(value)])
        return twin
    if cls in (dict, OrderedDict):
        twin = target = memo[id(value)] = cls()
    elif classes.builtin_base(cls) is object and all(
        attributes.lookup(vm, cls, name) is getattr(object, name, MISSING) for name in _COPY_METHODS
    ):
        twin = memo[id(value)] = vm.call(vm.call(getattr, cls, "__new__"), cls)
        value, target = vm.outside.namespace(value), vm.outside.namespace(twin)
    else:
        raise Unsupported(
            f"This copies a {cls.__name__}, which has its own way of being copied.", "For a tensor, use clone()."
        )
    target.update((copy_part(key), copy_part(item)) for key, item in vm.outside.contents(value).items())
    return twin


@handles(copy.deepcopy)
def _deep_copy(vm: Interpreter, value: Any, *memo: Any) -> Any:
    copies: dict[int, Any] = {}

    def copy_part(part: Any) -> Any:
        return _copy(vm, part, copy_part, copies)

    return UNHANDLED if memo else copy_part(value)


handles(copy.copy)(lambda vm, value: _copy(vm, value, lambda part: part, {}))

# Signatures.


@handles(inspect.signature)
def _signature(vm: Interpreter, function: Any, **options: Any) -> Any:
    """Guard what a signature is made from, and then treat the signature itself as a constant."""
    inner = function.__func__ if type(function) is MethodType else function
    while type(inner) is FunctionType and not options:
        if vm.outside.record(inner) is None and (inner.__defaults__ or inner.__kwdefaults__):
            break
        namespace = vm.outside.namespace(inner)
        if vm.outside.entry(namespace, "__signature__") is not MISSING:
            vm.outside.fix_identity(vm.outside.entry(namespace, "__signature__"))
        elif (wrapped := vm.outside.entry(namespace, "__wrapped__")) is not MISSING:
            inner = wrapped.__func__ if type(wrapped) is MethodType else wrapped
            continue
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            data.is_plain(vm, vm.call(getattr, inner, name))
        return vm.outside.adopt(inspect.signature(function), f"signature({inner.__name__})")
    return UNHANDLED


# Locks. A segment that takes a lock holds it throughout, from its guards to its last effect.

for _lock in (type(threading.Lock()), type(threading.RLock())):

    @handles(_lock.__enter__)
    def _acquire(vm: Interpreter, lock: Any) -> bool:
        vm.outside.fix_identity(lock)
        why = vm.break_here("This lock is still held at a graph break.", "Release it before the break.")
        vm.locks.setdefault(lock, []).append(why)
        return True

    @handles(_lock.__exit__)
    def _release(vm: Interpreter, lock: Any, *error: Any) -> Any:
        return vm.locks[lock].pop() and None if vm.locks.get(lock) else UNHANDLED


# Context variables.


@dataclass(eq=False)
class Token:
    """What `ContextVar.set` gives during capture. A real token cannot be forged, so this one cannot cross a break."""

    variable: Any
    old_value: Any
    effect: Effect


def _context_value(vm: Interpreter, variable: Any) -> Any:
    record = vm.outside.record(variable)
    if record is None:
        raise Unsupported("This context variable was made inside the captured code.")
    return record.fields


@handles(contextvars.ContextVar.get)
def _get_context(vm: Interpreter, variable: Any, *default: Any) -> Any:
    if (value := _context_value(vm, variable).get("value", MISSING)) is not MISSING:
        return value
    value = (
        vm.outside.query(contextvars.ContextVar.get, variable, MISSING)
        if default
        else vm.outside.query(contextvars.ContextVar.get, variable)
    )
    return default[0] if value is MISSING else value


@handles(contextvars.ContextVar.set)
def _set_context(vm: Interpreter, variable: Any, value: Any) -> Token:
    overlay, effect = _context_value(vm, variable), Effect(contextvars.ContextVar.set, (variable, value))
    token = vm.native(Token, variable, overlay.get("value", MISSING), effect)
    overlay["value"] = value
    vm.outside.effects.append(effect)
    vm.outside.compared.add(contextvars.ContextVar)
    return token  # type: ignore[no-any-return]


@handles(contextvars.ContextVar.reset)
def _reset_context(vm: Interpreter, variable: Any, token: Any) -> Any:
    effects = vm.outside.effects
    start = next((i for i, effect in enumerate(effects) if type(token) is Token and effect is token.effect), None)
    if start is None or token.variable is not variable or any(effect.site for effect in effects[start:]):
        return UNHANDLED
    effects[start:] = [
        e for e in effects[start:] if e.function is not token.effect.function or e.args[0] is not variable
    ]
    _context_value(vm, variable)["value"] = token.old_value
    return None
