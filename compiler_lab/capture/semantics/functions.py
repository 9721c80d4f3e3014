"""Python's built-in functions."""

from __future__ import annotations

import builtins
import functools
import itertools
import math
import operator
import sys
from typing import TYPE_CHECKING, Any

import torch

from compiler_lab.capture.breaks import Unsupported, is_plumbing
from compiler_lab.capture.guarding.sources import Source
from compiler_lab.capture.interpreting import polyfills
from compiler_lab.capture.interpreting.values import MISSING, SYMBOLIC, UNHANDLED, Later, Raised, Varying, is_literal
from compiler_lab.capture.semantics import attributes, data, deferred, iteration
from compiler_lab.capture.semantics.registry import handles, means
from compiler_lab.proxy import Proxy

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter

means(any, polyfills.any_of)
means(all, polyfills.all_of)
means(functools.reduce, polyfills.reduce)
means(itertools.starmap, polyfills.starmap)
means(itertools.compress, polyfills.compress)
means(operator.call, polyfills.call)

# Computed on plain data. On anything else, the first of these methods that its class has is called.
_CONVERSIONS: dict[Any, tuple[str, ...]] = {
    int: ("__int__", "__index__"),
    float: ("__float__",),
    complex: ("__complex__",),
    str: ("__str__",),
    repr: ("__repr__",),
    format: ("__format__",),
    round: ("__round__",),
    hash: ("__hash__",),
    divmod: ("__divmod__",),
    pow: ("__pow__",),
    math.floor: ("__floor__", "__float__"),
    math.ceil: ("__ceil__", "__float__"),
    **dict.fromkeys((ascii, bin, bytes, chr, hex, oct, ord), ()),
}


def _conversion(function: Any, methods: tuple[str, ...]) -> None:
    @handles(function)
    def convert(vm: Interpreter, /, *args: Any, **kwargs: Any) -> Any:
        if function in (str, repr, format) and args and (text := deferred.later(vm, function, *args)):
            return text
        if function in (int, float) and len(args) == 1 and type(args[0]) is Proxy and not args[0].is_complex():
            args = (deferred.later(vm, torch.Tensor.item, args[0]),)
        has_metaclass = args and issubclass(type(args[0]), type) and type(args[0]) is not type
        if not has_metaclass and (result := data.compute(vm, function, *args, **kwargs)) is not UNHANDLED:
            return result
        for name in methods if args and not kwargs else ():
            if (method := attributes.special(vm, args[0], name)) not in (MISSING, None):
                return vm.dispatch(method, *args[1:] or ([""] if function is format else []))
        return UNHANDLED


for _function, _methods in _CONVERSIONS.items():
    _conversion(_function, _methods)

handles(object.__str__)(lambda vm, value: vm.dispatch(repr, value))
handles(object.__format__)(lambda vm, value, spec: UNHANDLED if spec != "" else vm.dispatch(str, value))


@handles(range)
def _range(vm: Interpreter, *bounds: Any) -> Any:
    return vm.native(range, *(data.as_index(vm, bound) for bound in bounds))


@handles(polyfills.concatenate)
def _concatenate(vm: Interpreter, *parts: Any) -> Any:
    if unknown := [part for part in parts if type(part) is Later]:
        return Later(polyfills.concatenate, parts, "", unknown[0].otherwise)
    return data.compute(vm, polyfills.concatenate, *parts)


@handles(str.join)
def _join(vm: Interpreter, separator: Any, parts: Any) -> Any:
    return data.compute(vm, str.join, separator, iteration.items(vm, parts))


def _fold(vm: Interpreter, builtin: Any, function: Any, values: Any, start: Any) -> Any:
    items = iteration.items(vm, values)
    if is_literal(start) and all(map(is_literal, items)):
        return vm.native(builtin, items, start=start)  # From Python 3.12 `sum` rounds better than a loop would.
    numbers = all(is_literal(item) or type(item) in SYMBOLIC for item in (start, *items))
    if builtin is sum and (unknown := [item for item in items if type(item) is Later and type(item.sample) is float]):
        if not all(map(data.is_scalar, (start, *items))):
            raise unknown[-1].otherwise
        return Later(_sum_of, (start, *items), 1.0, unknown[-1].otherwise)
    if builtin is sum and numbers and any(vm.type_of(item) is float for item in items):
        return data.compute(vm, _sum_of, start, *items)
    for item in items:
        start = vm.call(function, start, item)
    return start


def _sum_of(start: Any, *items: Any) -> Any:
    return sum(items, start)


handles(sum)(lambda vm, values, start=0: _fold(vm, sum, operator.add, values, start))
handles(math.prod)(lambda vm, values, start=1: _fold(vm, math.prod, operator.mul, values, start))


def _extreme(builtin: Any, better: Any) -> None:
    @handles(builtin)
    def choose(vm: Interpreter, /, *args: Any, key: Any = None, default: Any = MISSING) -> Any:
        items = iteration.items(vm, args[0]) if len(args) == 1 else list(args)
        if not items:
            return default if default is not MISSING else vm.native(builtin, [])
        if key is None and len(items) > 1 and all(map(data.is_scalar, items)):
            return data.compute(vm, builtin, *items)
        keys = items if key is None else [vm.call(key, item) for item in items]
        best = 0
        for position in range(1, len(items)):
            best = position if vm.truth(vm.call(better, keys[position], keys[best])) else best
        return items[best]


_extreme(min, operator.lt)
_extreme(max, operator.gt)


@handles(sorted)
def sort(vm: Interpreter, values: Any, /, *, key: Any = None, reverse: Any = False) -> list[Any]:
    items = iteration.items(vm, values)
    keys = items if key is None else [vm.call(key, item) for item in items]
    if data.is_plain(vm, keys, symbolic=False):
        rank = data.plain(vm, keys).__getitem__
    else:  # Sorting only ever asks whether one key is less than another.
        rank = functools.cmp_to_key(lambda a, b: -vm.truth(vm.call(operator.lt, keys[a], keys[b])))
    return [items[position] for position in vm.native(sorted, range(len(items)), key=rank, reverse=vm.truth(reverse))]


@handles(id)
def _id(vm: Interpreter, value: Any) -> Any:
    record = vm.outside.record(value)
    return UNHANDLED if record is None else Varying(id(record.value), Source.call(id, record.source))


@handles(globals)
def _globals(vm: Interpreter) -> Any:
    return vm.outside.globals(vm.frames[-1].globals)


@handles(vars)
def _vars(vm: Interpreter, *owner: Any) -> Any:
    if not owner:
        return _needs_real_frame(vm)
    if (namespace := vm.call(getattr, *owner, "__dict__", None)) is None:
        raise Raised(TypeError("vars() argument must have __dict__ attribute"))
    return namespace


@handles(dir)
def _dir(vm: Interpreter, *owner: Any) -> Any:
    return UNHANDLED if owner else _needs_real_frame(vm)


@handles(locals, eval, exec, builtins.breakpoint, sys._getframe)
def _needs_real_frame(vm: Interpreter, /, *args: Any, **kwargs: Any) -> Any:
    frame = vm.frames[-1]
    if is_plumbing(frame.decoded.code, frame.globals) and frame.globals.get("__name__") != "inspect":
        why = Unsupported("This library call looks at the stack.")  # For a message, as a rule.
    else:
        why = Unsupported("This call looks at the frame that makes it, so the rest runs as plain Python.", kind="eager")
    why.sees_frames = True
    raise why


@handles(sys.exc_info)
def _exc_info(vm: Interpreter) -> Any:
    if (error := vm.current_exception()) is None:
        return None, None, None
    return type(error), error, vm.call(getattr, error, "__traceback__")


handles(sys.exception)(lambda vm: vm.current_exception())


@handles(BaseException.with_traceback)
def _with_traceback(vm: Interpreter, error: Any, traceback: Any) -> Any:
    vm.call(setattr, error, "__traceback__", traceback)
    return error
