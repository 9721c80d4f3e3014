"""What a call means. In order: a handler for that very function, a rule for its type, its class's `__call__`.

A Python function with no handler is inlined. A function written in C with none is a break.
"""

from __future__ import annotations

import inspect
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any

import torch

from compiler_lab.capture.breaks import Unsupported, is_hidden
from compiler_lab.capture.bytecode.decode import decode
from compiler_lab.capture.guarding.guards import IS
from compiler_lab.capture.guarding.sources import CellLabel, Source
from compiler_lab.capture.interpreting.frames import Frame, binder, parameter_count
from compiler_lab.capture.interpreting.values import BUILTINS, MISSING, NULL, UNHANDLED, Raised, Unread
from compiler_lab.capture.semantics import (
    attributes,
    classes,
    extensions,
    natives,
    optimizers,
    stdlib,
    tensors,
    wrappers,
)
from compiler_lab.capture.semantics.registry import BY_FUNCTION, BY_NAME, BY_TYPE, calls

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_ASYNCHRONOUS = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_ITERABLE_COROUTINE
_FIELDS = FunctionType.__dict__


def dispatch(vm: Interpreter, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """The call's result, or a frame that will return it."""
    while type(function) is MethodType:
        function, args = function.__func__, (function.__self__, *args)
    if (entry := BY_FUNCTION.get(id(function))) is not None:
        vm.outside.fix_identity(function)
        if (result := entry.handler(vm, *args, **kwargs)) is not UNHANDLED:
            return result
    if (rule := BY_TYPE.get(type(function))) is not None:
        return rule(vm, function, args, kwargs)
    if (method := attributes.special(vm, function, "__call__")) is MISSING:
        raise Raised(TypeError(f"{vm.type_of(function).__name__!r} object is not callable"))
    return dispatch(vm, method, args, kwargs)


@calls(FunctionType)
def _call_function(vm: Interpreter, function: FunctionType, args: Args, kwargs: Kwargs) -> Any:
    if (handler := BY_NAME.get((function.__globals__.get("__name__"), function.__code__.co_qualname))) is not None:
        vm.outside.fix_identity(function)
        if (result := handler(vm, *args, **kwargs)) is not UNHANDLED:
            return result
    for rule in (optimizers.call_step, wrappers.call_wrapper, stdlib.find_implementation, tensors.call_python_operator):
        if (result := rule(vm, function, args, kwargs)) is not UNHANDLED:
            return result
    return inline(vm, function, args, kwargs)


@calls(*BUILTINS)
def _call_builtin(vm: Interpreter, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if function.__name__ == "__new__" and isinstance(function.__self__, type):
        return classes.allocate(vm, function, args, kwargs)
    if function.__name__ == "apply" and isinstance(function.__self__, type(torch.autograd.Function)):
        return extensions.apply_function(vm, function.__self__, *args, **kwargs)
    if tensors.is_builtin_operator(function):
        return tensors.call_operator(vm, function, args, kwargs)
    return natives.call_builtin(vm, function, args, kwargs)


def inline(vm: Interpreter, function: FunctionType, args: Args, kwargs: Kwargs) -> Frame:
    trusted = is_hidden(function.__code__) and function.__closure__ is None
    record = None if trusted else vm.outside.record(function)
    code = vm.outside.field(function, _FIELDS["__code__"]) if record else function.__code__
    if code.co_flags & _ASYNCHRONOUS:
        raise Unsupported(f"{code.co_qualname} is asynchronous.", "Compile the functions that it calls instead.")
    cells: list[Any] = list(function.__closure__ or ())
    if record:
        if not record.source.is_constant:
            vm.guards.add(
                IS, record.source.attribute("__globals__"), Source.constant(function.__globals__, "its globals")
            )
        cells = [Unread(cell, cell_source(record.source, function, index)) for index, cell in enumerate(cells)]
    decoded = decode(code)
    if kwargs or not len(args) == code.co_argcount == parameter_count(code):
        values = vm.native(binder(code, *_defaults(vm, function, record is not None)), *args, **kwargs)
    else:
        values = args
    slots = [*values, *[NULL] * (len(decoded.names) - len(values) - len(cells)), *cells]
    frame = Frame(decoded, function.__globals__, slots, vm.frames[-1].module)
    frame.born, frame.call = vm.step, (function, args, kwargs)
    if not frame.hidden:
        vm.inlined[id(code)] = code
    return frame


def cell_source(source: Source, function: FunctionType, index: int) -> Source:
    return source.within("{0}.__closure__[{1}]", CellLabel.of(function.__code__.co_freevars[index]), index)


def _defaults(vm: Interpreter, function: FunctionType, is_outside: bool) -> tuple[Any, Any]:
    if not is_outside:
        return function.__defaults__, function.__kwdefaults__ and vm.outside.contents(function.__kwdefaults__)
    positional = vm.outside.field(function, _FIELDS["__defaults__"])
    keyword = vm.outside.field(function, _FIELDS["__kwdefaults__"]) if function.__code__.co_kwonlyargcount else None
    return positional, keyword and vm.outside.contents(keyword)
