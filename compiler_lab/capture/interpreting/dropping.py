"""Clean-up that runs when the program drops its last reference to something.

    for batch in batches():    # The generator's `finally` runs at the break,
        break
    return x * state["scale"]  # and this sees what it did.

CPython counts references. Capture instead follows the few values that have clean-up, and looks after each instruction
whether a frame still leads to them. A generator that it made, it closes. Anything else is really dropped only when
the segment's code returns, so the segment ends there.
"""

from __future__ import annotations

import gc
import weakref
from collections import deque
from collections.abc import Iterable
from types import FrameType, FunctionType, GeneratorType, TracebackType
from typing import TYPE_CHECKING, Any

import torch

from compiler_lab.capture.breaks import Unsupported
from compiler_lab.capture.bytecode.decode import decode
from compiler_lab.capture.interpreting.frames import Frame
from compiler_lab.capture.interpreting.generators import Generator
from compiler_lab.capture.interpreting.outside import Record
from compiler_lab.capture.interpreting.values import Raised, Unread, is_literal, is_static, words
from compiler_lab.capture.semantics.iteration import Adapter

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter

KEEP_EVERYTHING = words("const load load_global load_cell copy swap jump build make_cell make_function load_method")
_MOST_LOOKED_AT = 64  # Of what one value from outside holds.
_NEVER_CLEAN_UP = (torch.Tensor, torch.nn.Module, torch.optim.Optimizer, FunctionType, FrameType, TracebackType)


def has_clean_up(value: Any) -> bool:
    """Whether dropping this real object, and with it what it holds, may run code."""
    pending = [value]
    for item in pending:
        kind = type(item)
        if is_literal(item) or is_static(item) or issubclass(kind, _NEVER_CLEAN_UP):
            continue
        if kind is GeneratorType:
            if item.gi_suspended and _has_handlers(item.gi_code):
                return True
        elif hasattr(kind, "__del__") or any(_calls_back(reference) for reference in weakref.getweakrefs(item)):
            return True
        if len(pending) < _MOST_LOOKED_AT:
            pending += gc.get_referents(item)[:_MOST_LOOKED_AT]
    return False


def _has_handlers(code: Any) -> bool:
    return any(instruction.op == "begin_handler" for instruction in decode(code).instructions)


def _calls_back(reference: Any) -> bool:
    """A weak container's own callback only tidies up after what has gone."""
    callback = reference.__callback__ if isinstance(reference, weakref.ref) else None
    return callback is not None and getattr(callback, "__name__", "") not in ("remove", "_remove")


class Dropping:
    def __init__(self, vm: Interpreter) -> None:
        self.vm = vm
        self.followed: dict[int, list[Any]] = {}  # By the value's id: how a frame last led to it, from the frame on.
        self.must_pause = False  # Something from outside has been dropped.
        self._unwound: dict[int, list[Any]] = {}  # By an exception's id: itself, and the frames that it has left.

    def follow(self, value: Any) -> None:
        self.followed.setdefault(id(value), [value])

    def follow_if_needed(self, values: Iterable[Any]) -> None:
        """For real objects that a frame or an outside object holds, or has just stopped holding."""
        for value in values:
            if has_clean_up(value):
                self.follow(value)

    def keep_with(self, exception: BaseException, frame: Frame) -> None:
        """A traceback keeps the variables of its frames."""
        if self.followed:
            self._unwound.setdefault(id(exception), [exception]).append(frame)

    def check(self) -> None:
        doubtful = [key for key, path in self.followed.items() if not self._still_leads(path)]
        if not doubtful:
            return
        vm = self.vm
        written = [record for record in dict.fromkeys(vm.outside.records.values()) if record.written]
        keys = self._search(doubtful, [*reversed(vm.frames), vm.handling, *written])
        lost = [self.followed.pop(key)[-1] for key in keys]
        if not any(type(value) is Generator and value.needs_closing for value in lost):
            self.must_pause |= any(type(value) is not Generator for value in lost)
            return
        # One that another holds is dropped while that one closes, so it is followed until then.
        held = {id(value): value for value in lost if type(value) is not Generator or value.needs_closing}
        outermost = self._search(list(held), [part for value in held.values() for part in self._parts(value)])
        if len(outermost) != 1:  # Their order depends on what held them.
            raise next(generator for generator in vm.generators if id(generator) in held).left_to_python()
        self._close(held[outermost[0]])
        self.check()

    def _close(self, generator: Generator) -> None:
        try:
            self.vm.call(GeneratorType.close, generator)
        except (Raised, Unsupported):  # CPython would report an exception, and go on.
            raise generator.left_to_python() from None
        generator.is_dropped = True

    def _still_leads(self, path: list[Any]) -> bool:
        if type(path[0]) is not Record and not any(path[0] is frame for frame in self.vm.frames):
            return False
        return all(id(path[n + 1]) in map(id, self._parts(path[n])) for n in range(len(path) - 1))

    def _search(self, keys: list[int], roots: list[Any]) -> list[int]:
        """Follow by their new paths those that the roots lead to, and return the rest."""
        wanted, pending = dict.fromkeys(keys), deque(roots)
        parents: dict[int, Any] = dict.fromkeys(map(id, pending))
        while pending and wanted:
            value = pending.popleft()
            if id(value) in wanted:
                del wanted[id(value)]
                path = [value]
                while (parent := parents[id(path[0])]) is not None:
                    path.insert(0, parent)
                self.followed[id(value)] = path
            for part in self._parts(value):
                if id(part) not in parents and not is_literal(part):
                    parents[id(part)] = value
                    pending.append(part)
        return list(wanted)

    def _parts(self, value: Any) -> Iterable[Any]:
        """What the program can reach from a value in one step. An outside object counts only for its overlay."""
        kind = type(value)
        if kind is Frame:
            return (*value.stack, *value.slots, value.operands)
        if kind is Record:
            contents = value.entries.values() if value.shadow is None else gc.get_referents(value.shadow)
            return (*contents, *value.fields.values(), *(value.appended() if type(value.value) is list else ()))
        if kind is Generator:
            return () if value.finished and not value.running else (value.frame, value.handling)
        if kind is Unread or kind is Adapter:
            return (value.value,)
        if kind is tuple:
            return value
        if id(value) in self.vm.outside.records or is_static(value) or issubclass(kind, torch.Tensor):
            return ()
        if kind is FunctionType:
            return value.__closure__, value.__defaults__, value.__kwdefaults__, value.__dict__
        if kind.__module__.startswith("compiler_lab.") or kind in (FrameType, TracebackType):
            return ()
        return (*gc.get_referents(value), *self._unwound.get(id(value), ()))
