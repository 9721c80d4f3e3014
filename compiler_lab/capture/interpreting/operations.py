"""The instructions that are calls. Each takes operands from the stack, and finishes with the call's result.

    a[b]    ->    operands: operator.getitem, (a, b)    finish: push

That is what lets capture break at any of them in the same way: CPython makes the call, and the frame goes
on from the result.
"""

from __future__ import annotations

import builtins
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from compiler_lab.capture.breaks import Unsupported
from compiler_lab.capture.bytecode.decode import NULL_ABOVE_CALLABLE, Instruction
from compiler_lab.capture.interpreting import polyfills
from compiler_lab.capture.interpreting.frames import Frame, Laps
from compiler_lab.capture.interpreting.values import DONE, MISSING, NULL
from compiler_lab.capture.semantics import attributes

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter


Call = tuple[Any, tuple[Any, ...], dict[str, Any]]
Finish = Callable[[Frame, Instruction, Any], None]
Operands = Callable[["Interpreter", Frame, Instruction], Call]


class Operation(NamedTuple):
    operands: Operands
    finish: Finish

    def __call__(self, vm: Interpreter, frame: Frame, i: Instruction) -> None:
        function, args, kwargs = frame.operands = self.operands(vm, frame, i)
        result = vm.dispatch(function, *args, **kwargs)
        if vm.sizes.env.replacements:
            vm.inputs.note_forced_sizes()
        if type(result) is Frame and self.finish in (push, discard):
            vm.enter(result)
        else:
            self.finish(frame, i, vm.finish(result))
        frame.operands = None


OPERATIONS: dict[str, Operation] = {}


def operation(**finishes: Finish) -> Callable[[Operands], Operands]:
    def register(operands: Operands) -> Operands:
        for name, finish in finishes.items():
            OPERATIONS[name.strip("_")] = Operation(operands, finish)
        return operands

    return register


# The ways to finish an operation.


def push(frame: Frame, i: Instruction, result: Any) -> None:
    frame.stack.append(result)


def discard(frame: Frame, i: Instruction, result: Any) -> None:
    pass


def push_method(frame: Frame, i: Instruction, method: Any) -> None:
    frame.stack += [method, NULL] if NULL_ABOVE_CALLABLE else [NULL, method]


def push_each(frame: Frame, i: Instruction, values: Any) -> None:
    frame.stack += reversed(values)


def jump_if(frame: Frame, i: Instruction, truth: Any) -> None:
    when, keeps_operand = i.arg
    if truth is when:
        frame.index = i.target or 0
    elif keeps_operand:
        frame.stack.pop()


def loop(frame: Frame, i: Instruction, item: Any) -> None:
    if item is DONE:
        frame.stack.pop()
        frame.index = i.target or 0
    else:
        frame.stack.append(item)


# Operations.


@operation(apply=push)
def _apply(vm: Interpreter, frame: Frame, i: Instruction) -> Call:
    function, count, *constants = i.arg
    return function, (*frame.pop(count), *constants), {}


@operation(peek=push)
def _peek(vm: Interpreter, frame: Frame, i: Instruction) -> Call:
    function, count, *constants = i.arg
    return function, (*frame.stack[-count:], *constants), {}


@operation(call=push)
def _call(vm: Interpreter, frame: Frame, i: Instruction) -> Call:
    count, keywords = i.arg
    keywords = frame.stack.pop() if keywords is None else keywords
    function, *args = [value for value in frame.pop(count + 2) if value is not NULL]
    positional = len(args) - len(keywords)
    return function, tuple(args[:positional]), dict(zip(keywords, args[positional:], strict=True))


@operation(call_unpacked=push)
def _call_unpacked(vm: Interpreter, frame: Frame, i: Instruction) -> Call:
    function, args, *rest = [value for value in frame.pop(4 if i.arg else 3) if value is not NULL]
    kwargs = vm.outside.contents(rest[0]) if rest else {}
    if not all(type(key) is str for key in kwargs):
        raise Unsupported("The keywords of this call are not plain strings.")
    return (function, args, kwargs) if type(args) is tuple else (polyfills.call_unpacked, (function, args, kwargs), {})


@operation(load_attribute=push, load_method=push_method)
def _load_attribute(vm: Interpreter, frame: Frame, i: Instruction) -> Call:
    return getattr, (frame.stack.pop(), i.arg), {}


@operation(load_super_attribute=push, load_super_method=push_method)
def _load_super_attribute(vm: Interpreter, frame: Frame, i: Instruction) -> Call:
    return polyfills.super_attribute, (*frame.pop(3), i.arg), {}


@operation(store_attribute=discard)
def _store_attribute(vm: Interpreter, frame: Frame, i: Instruction) -> Call:
    value, owner = frame.pop(2)
    return setattr, (owner, i.arg, value), {}


@operation(delete_attribute=discard)
def _delete_attribute(vm: Interpreter, frame: Frame, i: Instruction) -> Call:
    return delattr, (frame.stack.pop(), i.arg), {}


@operation(load_slice=push)
def _load_slice(vm: Interpreter, frame: Frame, i: Instruction) -> Call:
    container, start, stop = frame.pop(3)
    return operator.getitem, (container, slice(start, stop)), {}


@operation(store_item=discard)
def _store_item(vm: Interpreter, frame: Frame, i: Instruction) -> Call:
    key = slice(*frame.pop(2)) if i.arg else frame.stack.pop()
    value, container = frame.pop(2)
    return operator.setitem, (container, key, value), {}


@operation(delete_item=discard)
def _delete_item(vm: Interpreter, frame: Frame, i: Instruction) -> Call:
    return operator.delitem, frame.pop(2), {}


@operation(compare_and_test=push)
def _compare_and_test(vm: Interpreter, frame: Frame, i: Instruction) -> Call:
    return polyfills.compare_and_test, (i.arg, *frame.pop(2)), {}


@operation(add_to=discard)
def _add_to(vm: Interpreter, frame: Frame, i: Instruction) -> Call:
    method, depth, count = i.arg
    items = frame.pop(count)
    return method, (frame.stack[-depth], *items), {}


@operation(format=push)
def _format(vm: Interpreter, frame: Frame, i: Instruction) -> Call:
    convert, has_spec = i.arg
    args = frame.pop(2) if has_spec else (frame.stack.pop(), "")
    return (polyfills.convert_and_format, (convert, *args), {}) if convert else (format, args, {})


@operation(unpack=push_each)
def _unpack(vm: Interpreter, frame: Frame, i: Instruction) -> Call:
    return polyfills.unpack, (frame.stack.pop(), *i.arg), {}


@operation(branch=jump_if)
def _branch(vm: Interpreter, frame: Frame, i: Instruction) -> Call:
    if (i.target or 0) < frame.index and frame.decoded.instructions[i.target or 0].op != "next":
        vm.turn(frame)
    return bool, (frame.stack[-1] if i.arg[1] else frame.stack.pop(),), {}


@operation(next=loop)
def _next(vm: Interpreter, frame: Frame, i: Instruction) -> Call:
    if (laps := frame.loops.get(frame.index)) is None:
        laps = frame.loops[frame.index] = Laps(vm.step, vm.graph.count)
    laps.latest, laps.count = vm.graph.count, laps.count + 1
    vm.turn(frame)
    return next, (frame.stack[-1], DONE), {}


@operation(import_=push)
def _import(vm: Interpreter, frame: Frame, i: Instruction) -> Call:
    level, names = frame.pop(2)
    return builtins.__import__, (i.arg, vm.outside.globals(frame.globals), None, names, level), {}


@operation(enter=push)
def _enter(vm: Interpreter, frame: Frame, i: Instruction) -> Call:
    manager = frame.stack.pop()
    enter = context_method(vm, manager, "__enter__")
    frame.stack.append(context_method(vm, manager, "__exit__"))
    return enter, (), {}


@operation(exit_with_error=push)
def _exit_with_error(vm: Interpreter, frame: Frame, i: Instruction) -> Call:
    exit_method, error = frame.stack[-i.arg], frame.stack[-1]
    bound_to = [value for value in frame.stack[-i.arg + 1 : -3] if value is not NULL]
    return exit_method, (*bound_to, type(error), error, vm.call(getattr, error, "__traceback__")), {}


def context_method(vm: Interpreter, manager: Any, name: str) -> Any:
    if (method := attributes.special(vm, manager, name)) is MISSING:
        raise Unsupported(f"This {vm.type_of(manager).__name__} is not a context manager.", "", "raises")
    return method
