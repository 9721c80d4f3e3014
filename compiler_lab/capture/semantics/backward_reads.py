"""Finding what a user's backward reads that may be different by the time autograd calls it.

A graph's backward is traced together with its forward, and guards are checked only before the forward. That is right
for a backward that depends on its gradients, on what its forward gave it and on the program's text. It is wrong for

    def backward(ctx, gradient):
        return -settings["gain"] * gradient

So capture interprets each backward under a `Watch`, and leaves any that reads more to autograd.
"""

from __future__ import annotations

import functools
import gc
import inspect
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from types import MethodType, ModuleType
from typing import TYPE_CHECKING, Any

from compiler_lab.capture.breaks import is_library, is_plumbing
from compiler_lab.capture.interpreting import polyfills
from compiler_lab.capture.interpreting.values import NULL, Varying, is_literal, is_static, words
from compiler_lab.proxy import Proxy

if TYPE_CHECKING:
    from compiler_lab.capture.bytecode.decode import Instruction
    from compiler_lab.capture.interpreting.frames import Frame
    from compiler_lab.capture.interpreting.interpreter import Interpreter

_LOOK_UP_A_NAME = words("load_global load_cell load_attribute load_method")
_LOOK_UP_ANY_NAME = (getattr, hasattr, vars, globals)
_DEEPEST = 4  # Containers within containers that are looked into.
_WITH_CONSTANTS = sys.stdlib_module_names | words("torch numpy triton")


class Changeable(BaseException):
    """The code that is being watched has read this."""


@contextmanager
def watching(vm: Interpreter, is_changeable: Callable[[Any, bool], bool], context: Any = NULL) -> Iterator[None]:
    """`is_changeable` is asked of each value that the user's code gets, and told if it was found by name outside."""

    def watched(step: Any, vm: Interpreter, frame: Frame, i: Instruction) -> Any:
        if is_plumbing(frame.decoded.code, frame.globals):
            return step(vm, frame, i)
        by_name = i.op in _LOOK_UP_A_NAME and _is_shared(vm, _owner(vm, frame, i))
        if i.op == "peek" and i.arg[0] is polyfills.import_from and _is_shared(vm, frame.stack[-1]):
            imported = vm.call(polyfills.import_from, frame.stack[-1], name := i.arg[2])
            if is_changeable(imported, not _is_text(imported, name)):
                raise Changeable(name)
        if i.op == "store_attribute" and frame.stack[-1] is context:  # A second backward would see it.
            raise Changeable(i.arg)
        left = step(vm, frame, i)
        for value in frame.stack[-2:][::-1] if left is None else ():
            if value is not NULL:
                if is_changeable(value, by_name and not _is_text(value, _name(frame, i))):
                    raise Changeable(_name(frame, i))
                break
        return left

    outer = vm.steps
    vm.steps = {op: partial(watched, step) for op, step in outer.items()}
    try:
        yield
    finally:
        vm.steps = outer


def in_a_forward(vm: Interpreter, given: Collection[Any]) -> Callable[[Any, bool], bool]:
    """Its node runs the real forward, which is traced once: guards must fix every number, and no tensor may join in."""
    known = set(map(id, given))

    def is_changeable(value: Any, by_name: bool) -> bool:
        if type(value) is Proxy:
            return id(value) not in known and vm.graph.knows(value)
        return type(value) is Varying and not vm.sizes.is_of_sizes(value.source)

    return is_changeable


def in_a_backward(vm: Interpreter, given: Collection[Any], saved: Collection[Any]) -> Callable[[Any, bool], bool]:
    """Autograd checks that a saved tensor is not overwritten. One merely kept on `ctx` is read as it then is."""
    containers = {id(value) for value in given if type(value) in (list, dict, set)}
    checked = {value.memory for value in saved if type(value) is Proxy}

    def is_changeable(value: Any, by_name: bool, depth: int = 0) -> bool:
        if by_name or id(value) in containers:
            return True
        if type(value) is Proxy:
            return value.memory in vm.graph.mode.by_memory and value.memory not in checked
        if type(value) is functools._lru_cache_wrapper:  # It may be cleared.
            return not is_library(inspect.getfile(inspect.unwrap(value)))
        if id(value) in vm.outside.records and type(value) is not tuple:
            return not is_static(value) and not _is_text(value, None)
        is_holder = type(value) in (tuple, list, dict, MethodType, partial) and depth < _DEEPEST
        return is_holder and any(is_changeable(part, False, depth + 1) for part in gc.get_referents(value))

    return is_changeable


def _owner(vm: Interpreter, frame: Frame, i: Instruction) -> Any:
    if i.op == "load_global":
        return vm.outside.globals(frame.globals)
    return vm.seen(frame.slots[i.arg]) if i.op == "load_cell" else frame.stack[-1]


def _is_shared(vm: Interpreter, owner: Any) -> bool:
    """Whether the program may assign to it at any time. Nobody assigns to `math.pi` or `torch.float32`."""
    if issubclass(type(owner), ModuleType):
        return vars(owner).get("__name__", "").partition(".")[0] not in _WITH_CONSTANTS
    return type(owner) is not Proxy and not is_literal(owner) and vm.outside.record(owner) is not None


def _name(frame: Frame, i: Instruction) -> str:
    if i.op in ("load", "load_cell"):
        return frame.decoded.names[i.arg]
    return i.arg if i.op in _LOOK_UP_A_NAME else f"an item on line {i.span.line}"


def _is_text(value: Any, name: str | None) -> bool:
    """Whether it is a module, or a function, class or operator under the name that it was defined with, or any name."""
    if issubclass(type(value), ModuleType):
        return True
    if any(value is function for function in _LOOK_UP_ANY_NAME) or not callable(value):
        return False
    own = getattr(value, "__name__", None) or getattr(value, "_name", None)  # The second is a custom operator's.
    is_operator = type(value).__module__.startswith(("torch._ops", "torch._library"))
    return is_operator or (type(own) is str and name in (None, own, "__class__"))
