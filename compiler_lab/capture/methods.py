"""The other ways into a compiled module: its methods, such as `generate` or `training_step`.

A method runs in Python, with the frame hook on. The hook lets every frame through but the call of one of the module's
submodules, which is compiled as if it had been given to `compile` itself. Nothing in the module is replaced.

The method's own tensor work stays eager. In a call that may compile something, that work is counted for the report.
"""

from __future__ import annotations

import inspect
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from compiler_lab.capture import hook
from compiler_lab.capture.breaks import is_library
from compiler_lab.capture.hook import AS_IS, AS_IS_UNHOOKED
from compiler_lab.capture.program import Program, is_within
from compiler_lab.capture.semantics.registry import handles
from compiler_lab.capture.semantics.wrappers import is_compiled, name_of_region, stops_the_hook
from compiler_lab.capture.tally import Tally

_MOST_WATCHED = 5_000  # Calls of PyTorch in one call of a method. Watching one costs a few microseconds.
_CALL_OF_A_MODULE = nn.Module.__call__


class _Running(threading.local):
    ways: Ways | None = None
    tally: Tally | None = None


_running = _Running()


class Ways(dict[FunctionType, Any]):
    """The ways into one compiled module. As a dictionary, it has the frame hook's verdict on each function."""

    def __init__(self, module: nn.Module, program: Program) -> None:
        self.module, self.program = weakref.ref(module), program
        # By the id of a module's `__dict__`, which a compiled module has in common with its original.
        self.programs: dict[int, Program] = {id(vars(module)): program}
        self.closures: dict[int, tuple[CodeType, Any]] = {}  # The verdicts on nested functions, by their code's id.
        self.strangers = Counter[type]()
        self.settled: set[str] = set()  # The methods whose latest watched call compiled nothing, or was long.
        self.notes: dict[str, str] = {}

    def run(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outer, tally = _running.ways, _running.tally
        # A library's method, such as Lightning's `optimizer_step`, may call the user's, which has a count of its own.
        is_counted_apart = tally is not None and tally.of_a_library and not is_library(function.__code__.co_filename)
        if outer is self and not is_counted_apart:
            return function(*args, **kwargs)
        if isinstance(extension := hook.load(), str):
            self.program.note(f"The submodules that {function.__name__} calls run eagerly, because {extension}")
            return function(*args, **kwargs)
        try:
            _running.ways = self
            if tally is None and function.__qualname__ in self.settled:
                return extension.call(self.__getitem__, function, *args, **kwargs)
            if tally is not None and not is_counted_apart:
                return extension.call(self._choose_while_counting, function, *args, **kwargs)
            return _uncounted(self._run_and_count, extension, function, args, kwargs)
        finally:
            _running.ways = outer

    def __missing__(self, function: FunctionType) -> Any:
        code = function.__code__
        if (known := self.closures.get(id(code))) is not None:
            return known[1]
        verdict = AS_IS_UNHOOKED if stops_the_hook(function) else AS_IS
        if function is _CALL_OF_A_MODULE or (verdict is AS_IS and code.co_name == "forward" and code.co_argcount):
            verdict = self._call_submodule
        if "<" in code.co_qualname:  # It may be a new one in each call, with tensors in its cells.
            self.closures[id(code)] = code, verdict
        else:
            self[function] = verdict
        return verdict

    def _call_submodule(self, function: FunctionType, module: Any, *values: Any) -> Any:
        if not issubclass(type(module), nn.Module) or (program := self._program_for(module)) is None:
            return AS_IS
        if function is not _CALL_OF_A_MODULE:
            return _in_compiled_code(program.call_bound, function, module, *values)
        if type(module).__call__ is function:  # If its class has one of its own, that has already run.
            return _in_compiled_code(program.call, module, *values)
        return _in_compiled_code(program.call, MethodType(function, module), *values)

    def _program_for(self, module: nn.Module) -> Program | None:
        """Each has limits and sizes of its own. `fullgraph` was asked only of the module's own call."""
        known = self.programs.get(id(vars(module)))
        if known and (owner := known.owner()) is not None and vars(owner) is vars(module):
            return known
        root = self.module()
        misses = self.strangers[type(module)] = self.strangers[type(module)] + 1
        if root is None or misses.bit_count() > 1 or not is_within(module, root):
            return None  # A loss that is made in each call is searched for ever more rarely.
        del self.strangers[type(module)]
        program = Program(replace(self.program.options, fullgraph=False), self.program.history)
        program.owner, program.module = weakref.ref(module), self.module
        self.programs = {key: kept for key, kept in self.programs.items() if kept.owner() is not None}
        return self.programs.setdefault(id(vars(module)), program)

    # Counting what stays eager.

    def _run_and_count(self, extension: Any, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        segments, tally = len(self.program.history.segments), Tally(is_library(function.__code__.co_filename))
        try:
            _running.tally = tally
            tally.resume()
            result = extension.call(self._choose_while_counting, function, *args, **kwargs)
        finally:
            _running.tally = None
            tally.pause()
        name = function.__qualname__
        if len(self.program.history.segments) == segments or tally.was_cut_short:
            self.settled.add(name)
        is_given_tensors = any(issubclass(type(value), torch.Tensor) for value in (*args, *kwargs.values()))
        if tally.lines and (tally.has_reached_a_module or is_given_tensors):
            notes, earlier = self.program.history.notes, self.notes.get(name)
            self.notes[name] = tally.describe(name)
            notes[:] = [*(note for note in notes if note is not earlier), self.notes[name]]
        return result

    def _choose_while_counting(self, function: FunctionType) -> Any:
        verdict, tally = self[function], _running.tally
        if tally and tally.seen > _MOST_WATCHED:
            tally.was_cut_short |= tally.pause()
        # What runs unhooked may be compiled code, ours or PyTorch's, which would not run under a mode.
        return _call_uncounted if tally and verdict is AS_IS_UNHOOKED else verdict


def _call_uncounted(function: FunctionType, *values: Any) -> Any:
    """`values` are those of its parameters, as the frame hook gives them."""
    if _running.tally and (region := name_of_region(function)):
        _running.tally.count(region)
    code, rest = function.__code__, list(values)
    named = rest.pop() if code.co_flags & inspect.CO_VARKEYWORDS else {}
    more = rest.pop() if code.co_flags & inspect.CO_VARARGS else ()
    named = dict(zip(code.co_varnames[code.co_argcount :], rest[code.co_argcount :], strict=False)) | named
    return (_in_compiled_code if is_compiled(function) else _uncounted)(
        function, *rest[: code.co_argcount], *more, **named
    )


def _in_compiled_code(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if _running.tally is None:
        return function(*args, **kwargs)
    _running.tally.has_reached_a_module = True
    return _uncounted(function, *args, **kwargs)


def _uncounted(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (tally := _running.tally) is None:
        return function(*args, **kwargs)
    was_on = tally.pause()
    try:
        _running.tally = None
        return function(*args, **kwargs)
    finally:
        _running.tally = tally
        if was_on:
            tally.resume()


class Entering:
    """A method's function, which it passes for in every other respect. Libraries look at its code and signature."""

    __slots__ = ("_function", "_ways")

    def __init__(self, ways: Ways, function: FunctionType) -> None:
        self._ways, self._function = ways, function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._ways.run(self._function, args, kwargs)

    def __getattribute__(self, name: str) -> Any:
        if name in ("_function", "_ways", "__call__"):
            return object.__getattribute__(self, name)
        return getattr(object.__getattribute__(self, "_function"), name)

    def __eq__(self, other: object) -> bool:
        return self._function is (other._function if type(other) is Entering else other)

    def __hash__(self) -> int:
        return hash(self._function)


def entering(ways: Ways | None, found: Any) -> Any:
    """`found`, as a way into the compiled module if it is a method of a module."""
    is_method = type(found) is MethodType and type(found.__func__) is FunctionType
    if ways is None or not is_method or not isinstance(found.__self__, nn.Module) or torch.compiler.is_compiling():
        return found
    return MethodType(Entering(ways, found.__func__), found.__self__)


def plain_method(target: Any) -> Any:
    """What `entering` was given."""
    is_ours = type(target) is MethodType and type(target.__func__) is Entering
    return MethodType(target.__func__._function, target.__self__) if is_ours else target


@handles(Entering.__call__)
def _inline(vm: Any, entering: Entering, /, *args: Any, **kwargs: Any) -> Any:
    return vm.dispatch(vm.outside.field(entering, vars(Entering)["_function"]), *args, **kwargs)
