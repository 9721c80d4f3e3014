"""The instructions that work on the frame alone, and the table of all instructions."""

from __future__ import annotations

import builtins
from types import CellType, FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple

from compiler_lab.capture.breaks import Unsupported
from compiler_lab.capture.bytecode.decode import Instruction
from compiler_lab.capture.interpreting.frames import Frame
from compiler_lab.capture.interpreting.generators import Generator
from compiler_lab.capture.interpreting.operations import OPERATIONS, context_method, push_method
from compiler_lab.capture.interpreting.values import MISSING, NULL, Raised, Unread

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter


class Leave(NamedTuple):
    """What a step returns when its frame returns or yields."""

    value: Any
    yields: bool = False


STEPS: dict[str, Any] = dict(OPERATIONS)


def step(function: Any) -> Any:
    STEPS[function.__name__.strip("_")] = function
    return function


# The stack and variables.


@step
def const(vm: Interpreter, frame: Frame, i: Instruction) -> None:
    frame.stack.append(i.arg)


@step
def pop(vm: Interpreter, frame: Frame, i: Instruction) -> None:
    frame.stack.pop()


@step
def copy(vm: Interpreter, frame: Frame, i: Instruction) -> None:
    frame.stack.append(frame.stack[-i.arg])


@step
def swap(vm: Interpreter, frame: Frame, i: Instruction) -> None:
    frame.stack[-1], frame.stack[-i.arg] = frame.stack[-i.arg], frame.stack[-1]


@step
def load(vm: Interpreter, frame: Frame, i: Instruction) -> None:
    value = frame.slots[i.arg]
    if type(value) is Unread:
        value = frame.slots[i.arg] = vm.seen(value)
    if value is NULL:
        raise _unbound(frame, i.arg)
    frame.stack.append(value)


@step
def take(vm: Interpreter, frame: Frame, i: Instruction) -> None:
    frame.stack.append(frame.slots[i.arg])  # It is only ever stored back, so it may stay unread.
    frame.slots[i.arg] = NULL


@step
def store(vm: Interpreter, frame: Frame, i: Instruction) -> None:
    frame.slots[i.arg] = value = frame.stack.pop()
    vm.graph.name(value, frame, frame.decoded.names[i.arg])


@step
def delete(vm: Interpreter, frame: Frame, i: Instruction) -> None:
    load(vm, frame, i)
    frame.stack.pop()
    frame.slots[i.arg] = NULL


def _unbound(frame: Frame, slot: int) -> Raised:
    name = frame.decoded.names[slot]
    if name in frame.decoded.code.co_freevars:
        message = f"cannot access free variable {name!r} where it is not associated with a value in enclosing scope"
        return Raised(NameError(message))
    return Raised(UnboundLocalError(f"cannot access local variable {name!r} where it is not associated with a value"))


_CONTENTS = CellType.__dict__["cell_contents"]


@step
def make_cell(vm: Interpreter, frame: Frame, i: Instruction) -> None:
    value = vm.seen(frame.slots[i.arg])
    frame.slots[i.arg] = CellType() if value is NULL else CellType(value)


@step
def load_cell(vm: Interpreter, frame: Frame, i: Instruction) -> None:
    if (value := vm.outside.field(vm.seen(frame.slots[i.arg]), _CONTENTS)) is MISSING:
        raise _unbound(frame, i.arg)
    frame.stack.append(value)


@step
def store_cell(vm: Interpreter, frame: Frame, i: Instruction) -> None:
    vm.graph.name(frame.stack[-1], frame, frame.decoded.names[i.arg])
    vm.outside.set_field(vm.seen(frame.slots[i.arg]), _CONTENTS, frame.stack.pop())


@step
def delete_cell(vm: Interpreter, frame: Frame, i: Instruction) -> None:
    load_cell(vm, frame, i)
    frame.stack.pop()
    vm.outside.set_field(vm.seen(frame.slots[i.arg]), _CONTENTS, MISSING)


@step
def load_global(vm: Interpreter, frame: Frame, i: Instruction) -> None:
    if frame.hidden:  # Our own polyfills' globals never change.
        value = frame.globals[i.arg] if i.arg in frame.globals else getattr(builtins, i.arg)
    elif (value := vm.outside.entry(vm.outside.globals(frame.globals), i.arg)) is MISSING:
        fallback = frame.globals.get("__builtins__", builtins)
        fallback = fallback if isinstance(fallback, dict) else vars(fallback)
        if (value := vm.outside.entry(vm.outside.globals(fallback), i.arg)) is MISSING:
            raise Raised(NameError(f"name {i.arg!r} is not defined", name=i.arg))
    frame.stack.append(value)


@step
def store_global(vm: Interpreter, frame: Frame, i: Instruction) -> None:
    vm.graph.name(frame.stack[-1], frame, i.arg)
    vm.outside.set_entry(vm.outside.globals(frame.globals), i.arg, frame.stack.pop())


@step
def delete_global(vm: Interpreter, frame: Frame, i: Instruction) -> None:
    if vm.outside.entry(vm.outside.globals(frame.globals), i.arg) is MISSING:
        raise Raised(NameError(f"name {i.arg!r} is not defined", name=i.arg))
    vm.outside.set_entry(frame.globals, i.arg, MISSING)


@step
def load_special(vm: Interpreter, frame: Frame, i: Instruction) -> None:
    push_method(frame, i, context_method(vm, frame.stack.pop(), i.arg))


# Making things.


@step
def build(vm: Interpreter, frame: Frame, i: Instruction) -> None:
    make, count = i.arg
    frame.stack.append(make(frame.pop(count)))


@step
def build_keyed(vm: Interpreter, frame: Frame, i: Instruction) -> None:
    keys = frame.stack.pop()
    frame.stack.append(dict(zip(keys, frame.pop(i.arg), strict=True)))


@step
def make_function(vm: Interpreter, frame: Frame, i: Instruction) -> None:
    code = frame.stack.pop()
    if "<" not in code.co_qualname:
        raise Unsupported(f"This defines the global function {code.co_name}.")
    empty_cells = tuple(CellType() for _ in code.co_freevars)
    function = FunctionType(code, frame.globals, closure=empty_cells)
    for name in reversed(i.arg):
        function = _with_part(function, name, frame.stack.pop())
    frame.stack.append(function)


@step
def set_function_part(vm: Interpreter, frame: Frame, i: Instruction) -> None:
    value, function = frame.pop(2)
    frame.stack.append(_with_part(function, i.arg, value))


def _with_part(function: Any, name: str, value: Any) -> Any:
    if name == "__closure__":  # It is read-only, and always the first part to be set.
        return FunctionType(function.__code__, function.__globals__, closure=value)
    if name == "__annotations__" and type(value) is tuple:
        value = dict(zip(value[::2], value[1::2], strict=True))
    setattr(function, name, value)
    return function


# Control.


@step
def jump(vm: Interpreter, frame: Frame, i: Instruction) -> None:
    target = i.target or 0
    if target < frame.index and frame.decoded.instructions[target].op != "next":
        vm.turn(frame)
    frame.index = target


@step
def branch_on_none(vm: Interpreter, frame: Frame, i: Instruction) -> None:
    if (frame.stack.pop() is None) is i.arg:
        jump(vm, frame, i)


@step
def return_(vm: Interpreter, frame: Frame, i: Instruction) -> Leave:
    if vm.dropping.followed:
        frame.slots, frame.stack = [], frame.stack[-1:]
        vm.dropping.check()
    return Leave(frame.stack.pop())


@step
def make_generator(vm: Interpreter, frame: Frame, i: Instruction) -> Leave:
    return Leave(Generator(vm, frame))


@step
def yield_(vm: Interpreter, frame: Frame, i: Instruction) -> Leave:
    return Leave(frame.stack.pop(), yields=True)


@step
def send(vm: Interpreter, frame: Frame, i: Instruction) -> None:
    """One turn of a `yield from`."""
    sent, receiver = frame.stack.pop(), frame.stack[-1]
    try:
        item = vm.call(next, receiver) if sent is None else vm.call(vm.call(getattr, receiver, "send"), sent)
    except Raised as raised:
        if not isinstance(raised.exception, StopIteration):
            raise
        item = raised.exception.value
        frame.pop(i.arg)
        frame.index = i.target or 0
    frame.stack.append(item)


@step
def unknown(vm: Interpreter, frame: Frame, i: Instruction) -> None:
    raise Unsupported(f"Capture does not interpret the instruction {i.opname}.")


# Exceptions.


@step
def raise_(vm: Interpreter, frame: Frame, i: Instruction) -> None:
    error, *cause = [_as_exception(vm, value) for value in frame.pop(i.arg)] or [vm.current_exception()]
    if error is None:
        raise Raised(RuntimeError("No active exception to reraise"))
    if cause:
        vm.call(setattr, error, "__cause__", *cause)
    if i.arg:
        vm.caught(error)
    raise Raised(error)


def _as_exception(vm: Interpreter, value: Any) -> Any:
    if issubclass(type(value), type) and issubclass(value, BaseException):
        value = vm.call(value)
    if value is not None and not issubclass(type(value), BaseException):
        raise Raised(TypeError("exceptions must derive from BaseException"))
    return value


@step
def reraise(vm: Interpreter, frame: Frame, i: Instruction) -> None:
    raise Raised(frame.stack.pop())


@step
def end_delegation(vm: Interpreter, frame: Frame, i: Instruction) -> None:
    error = frame.pop(3)[-1]
    if not isinstance(error, StopIteration):
        raise Raised(error)
    frame.stack += [None, error.value]


@step
def leave_generator(vm: Interpreter, frame: Frame, i: Instruction) -> None:
    """Turning an escaping StopIteration into a RuntimeError is left to `Generator`, as in Python 3.11."""


@step
def begin_handler(vm: Interpreter, frame: Frame, i: Instruction) -> None:
    frame.stack.insert(-1, vm.handling)
    vm.handling = frame.stack[-1]


@step
def end_handler(vm: Interpreter, frame: Frame, i: Instruction) -> None:
    vm.handling = frame.stack.pop()


@step
def exception_matches(vm: Interpreter, frame: Frame, i: Instruction) -> None:
    wanted = frame.stack.pop()
    classes = wanted if type(wanted) is tuple else (wanted,)
    if not all(issubclass(type(cls), type) and issubclass(cls, BaseException) for cls in classes):
        raise Raised(TypeError("catching classes that do not inherit from BaseException is not allowed"))
    frame.stack.append(any(cls in type(frame.stack[-1]).__mro__ for cls in classes))
