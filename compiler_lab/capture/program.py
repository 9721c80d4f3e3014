"""A compiled callable at run time: find the segment whose guards hold, run it, and go on from where it ends."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as modules

from compiler_lab import alerts, internals
from compiler_lab.capture import breaks, hook, sharing
from compiler_lab.capture.breaks import Passed, Unsupported
from compiler_lab.capture.bytecode import decode, eager
from compiler_lab.capture.controls import WAITING, Controls, their_error
from compiler_lab.capture.guarding.guards import IS, Failure
from compiler_lab.capture.guarding.recompiles import Misfit
from compiler_lab.capture.history import Aside, Break, History, NoteAt
from compiler_lab.capture.hook import AS_IS, AS_IS_UNHOOKED
from compiler_lab.capture.interpreting import polyfills
from compiler_lab.capture.interpreting.frames import Site, binder, parameter_count
from compiler_lab.capture.interpreting.interpreter import Fault
from compiler_lab.capture.interpreting.outside import VARIES
from compiler_lab.capture.points import Entry, Place, Point
from compiler_lab.capture.recording import ambient
from compiler_lab.capture.recording.transaction import RolledBack
from compiler_lab.capture.segment import compile_segment
from compiler_lab.capture.semantics import optimizers, pytorch, registry, tensors, wrappers
from compiler_lab.ir.origin import Span
from compiler_lab.options import Options
from compiler_lab.pipeline.backends import parse_options

_NOT_PLAIN = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_modules, _DYNAMO = sys.modules, internals.DYNAMO_FRAMES
_compiling = threading.RLock()
_programs: weakref.WeakKeyDictionary[Program, None] = weakref.WeakKeyDictionary()


def _every_program() -> list[Program]:
    """`keyrefs` copies in one step. Iterating would raise if another thread made a program meanwhile."""
    return [program for reference in _programs.keyrefs() if (program := reference())]


def _unlock_in_child() -> None:
    """A thread that was compiling when the process forked is not there to let go."""
    global _compiling
    _compiling = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_in_child)


def reset() -> None:
    with _compiling:
        for program in _every_program():
            program.starts.clear()
            program.points.clear()


def why_unavailable() -> str | None:
    """Why nothing can be compiled under this Python or this PyTorch, if that is so."""
    if decode.VERSION not in decode.SUPPORTED:
        versions = (decode.VERSION, min(decode.SUPPORTED), max(decode.SUPPORTED))
        ours, oldest, newest = ("{}.{}".format(*each) for each in versions)
        return f"Capture knows Python {oldest} to {newest}. On Python {ours} the code runs eagerly."
    if internals.missing:
        lacks = "; ".join(internals.missing)
        return (
            f"The code runs eagerly, because PyTorch {torch.__version__} lacks a private name that is needed: {lacks}."
        )
    return None


def is_within(module: nn.Module, root: nn.Module) -> bool:
    """Whether it is `root` or a submodule. A compiled module has its `__dict__` in common with its original."""
    return any(vars(x) is vars(module) for x in nn.Module.modules(root))


class Program:
    """`varying` names the variables that are known to change between calls, such as a loop's counter."""

    def __init__(self, options: Options, history: History, varying: Collection[str] = ()) -> None:
        self.options, self.history, self.varying = options, history, varying
        self.starts: dict[tuple[int, int], tuple[Point, int]] = {}
        self.points: dict[Any, Point] = {}
        self.owner: Callable[[], Any] = type(None)  # Gives the module, if that or one of its methods was compiled.
        self.module: Callable[[], Any] = type(None)  # The same, but not for a method. For a submodule, the whole.
        self._usual_stance: Any = None  # The latest of PyTorch's under which calls go on as usual.
        self._forced: dict[Any, Program] = {}  # By the back end that a stance has asked for.
        self.catcher = hook.Catcher(self.enter, self.note)
        _programs[self] = None

    # Running.

    def call(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_steered = (
            _DYNAMO in _modules and getattr(_modules[_DYNAMO], internals.STANCE, None) is not self._usual_stance
        )
        if is_steered and (instead := self._diverted()):
            return instead(target, args, kwargs)
        function, args = (target, args) if type(target) is FunctionType else _function_behind(target, args)
        code = function.__code__
        start = self.starts.get((id(code), id(function.__globals__))) or self._start(function)
        if start is None and why_unavailable():
            return function(*args, **kwargs)
        if start is None:
            return self.call(polyfills.call, (function, *args), kwargs)
        values = args
        if kwargs or len(args) != start[1]:
            values = binder(code, function.__defaults__, function.__kwdefaults__)(*args, **kwargs)
        result = self._run(start[0], (function, *values))
        return function(*args, **kwargs) if result is AS_IS_UNHOOKED else result

    def call_bound(self, function: FunctionType, *values: Any) -> Any:
        """As `enter`, for a call that does not come from compiled code."""
        return AS_IS_UNHOOKED if self._diverted() is _call_eagerly else self.enter(function, *values)

    def _diverted(self) -> Callable[..., Any] | None:
        """What takes the place of `call` under the stance that `torch.compiler.set_stance` has set, if anything."""
        stance = getattr(_modules.get(_DYNAMO), internals.STANCE, None)
        if stance and self.options.steered and stance.stance == "force_eager":
            self.note(Aside("Calls under the stance 'force_eager' ran eagerly."))
            return _call_eagerly
        if stance and self.options.steered and stance.backend is not None:
            if stance.backend not in self._forced:
                options = replace(self.options, backend=parse_options(backend=stance.backend).backend, steered=False)
                self._forced[stance.backend] = Program(options, self.history, self.varying)
            return self._forced[stance.backend].call
        self._usual_stance = stance
        return None

    def enter(self, function: FunctionType, *values: Any) -> Any:
        """A call that the frame hook has caught, with its arguments already bound."""
        if internals.are_functorch_transforms_active():  # The break that led here says that it runs eagerly.
            return AS_IS_UNHOOKED
        start = self.starts.get((id(function.__code__), id(function.__globals__))) or self._start(function)
        return AS_IS if start is None else self._run(start[0], (function, *values))

    def _run(self, point: Point, state: Sequence[Any]) -> Any:
        while True:
            for entry in point.entries:
                if (arguments := entry.check(*state)) is not None:
                    break
            else:
                if point.eager or point.closed or not self._compile(point, state):
                    hooked = point.eager and not point.throwing
                    break
                continue
            segment = entry.segment
            segment.calls += 1
            try:
                trail = self.history.trail
                following, state = trail.run(segment, entry.run, arguments) if trail else entry.run(*arguments)
            except RolledBack as failure:
                self.note(f"A graph of {segment.name} {failure}, so that call ran eagerly.")
                hooked = False
                break
            if following is None:
                return state
            point, arguments = following, None
            if point.throwing:
                eager.release_frame(state[-1], segment.rewritten)
            if segment.ends_in is not None:
                segment.ends_in.count += 1
                if self.options.fullgraph and not point.throwing:  # It was expected to raise, and did not.
                    raise _after_unwinding(point, state, breaks.error_for(segment.ends_in))
        if point.is_start:
            return AS_IS_UNHOOKED
        rest = eager.continuation(point, state)
        del state  # What the rest of the call drops must be freed at once.
        arguments = None
        return self.catcher.call(rest) if hooked else rest()

    def caller(self, site: Site, hooked: bool, variables: tuple[str, ...]) -> Callable[..., Any]:
        """How rewritten code makes the call at a break."""
        return partial(self.catcher.call, site.caller(variables)) if hooked else site.caller(variables)

    # Points.

    def point(self, point: Point) -> Point:
        """The one that is already known at the same place, or else `point`."""
        point.seen.update(dict.fromkeys(self.varying, VARIES))
        return self.points.setdefault(point.key(), point)

    def _start(self, function: FunctionType) -> tuple[Point, int] | None:
        """Its point, and how many positional arguments fill its parameters. None if it must be called from another."""
        code = function.__code__
        if reason := why_unavailable():
            self._warn(reason)
            return None
        if code.co_flags & _NOT_PLAIN or _has_a_meaning(function):
            if code.co_flags & _NOT_PLAIN:
                self.note(f"{code.co_qualname} is a generator or a coroutine, so its body runs eagerly.")
            return None
        module = code.co_varnames[0] if code.co_name == "forward" and code.co_argcount else ""
        point = self.point(Point((Place(decode.decode(code), function.__globals__, 0, 0, module),), is_start=True))
        arity = code.co_argcount if code.co_argcount == parameter_count(code) else -1
        return self.starts.setdefault((id(code), id(function.__globals__)), (point, arity))

    # Compiling.

    def _compile(self, point: Point, state: Sequence[Any]) -> bool:
        """Add a segment that fits `state`. False if this call must run eagerly instead."""
        if point.throwing and not isinstance(state[-1], Exception):
            return False
        try:
            with _compiling:
                if any(entry.check(*state) is not None for entry in point.entries):
                    return True  # Another thread has compiled it while this one waited.
                if point.closed:
                    return False
                if (found := ambient.obstacle()) is not None:
                    reason = f"This runs under {found}, which must see each operator."
                    self._abandon(point, Unsupported(reason, "Call the compiled function outside it."))
                    return False
                if entry := sharing.borrow(self, _every_program(), point, state):
                    point.entries = [entry, *point.entries]
                    return True
                if self._waits(controls := Controls.of(self.options), point, state):
                    return False
                span = breaks.users_span(point.spans())
                misfit = Misfit(point.entries, state, span, self.options.dynamic) if point.entries else None
                _check_allowed(controls, point, span, misfit)
                if misfit is None or self._may_recompile(controls, point, state, misfit):
                    point.is_driven |= point.is_start and self._is_called_by_its_module()
                    # A new list, since other threads may be going through the old one.
                    point.entries = [compile_segment(self, point, state), *point.entries]
                    if misfit:
                        misfit.settle(point.entries[0])
                    return True
        except Passed as passed:
            raise _after_unwinding(point, state, passed.args[0]) from None
        except Unsupported as why:
            point.closed = True
            self._abandon(point, why)
        except RecursionError:
            self.note("A call ran eagerly because Python's stack had no room left for capture.")
        except (Exception, Fault) as fault:
            point.closed = True
            self._report_fault(point, fault)
        return False

    def _waits(self, controls: Controls, point: Point, state: Sequence[Any]) -> bool:
        """Whether the stance has this call run eagerly, where it would have compiled."""
        is_first = controls.stance in WAITING and point.is_start and not (point.has_waited or point.entries)
        if is_first:  # Whatever differs in the next call is then left free.
            point.has_waited = True
            for label, value in zip(point.labels(), state, strict=True):
                if issubclass(type(value), torch.Tensor) and not value.is_nested:
                    point.seen[f"{label}.shape"] = list(value.shape)
                elif type(value) in (int, float):
                    point.seen.setdefault(label, value)
        if is_first or controls.stance == "eager_on_recompile":
            self.note(Aside(f"A call that would have compiled ran eagerly, under the stance {controls.stance!r}."))
            return True
        return False

    def _is_called_by_its_module(self) -> bool:
        """Whether the call comes from a method of the compiled module or a submodule. A part's must not train."""
        frame = next((frame for frame, _ in traceback.walk_stack(None) if not breaks.is_hidden(frame.f_code)), None)
        module = self.module()
        if module is not self.owner() and torch.is_grad_enabled():
            return False
        if module is None or frame is None or not frame.f_code.co_argcount or frame.f_code.co_name == "__call__":
            return False
        caller: Any = frame.f_locals.get(frame.f_code.co_varnames[0])
        return issubclass(type(caller), nn.Module) and is_within(caller, module)

    def _may_recompile(self, controls: Controls, point: Point, state: Sequence[Any], misfit: Misfit) -> bool:
        """Record why the segments so far do not fit, and count that against the limit."""
        entries, recompile = point.entries, misfit.recompile
        failures = [entry.guards.first_failure(entry.inputs, state) for entry in entries]
        if stale := [entry for entry, failure in zip(entries, failures, strict=True) if _is_redefinition(failure)]:
            self._forget(point, stale)
        if len(point.entries) < (limit := controls.limit(point.is_start)):
            if stale:  # Like the segments that they made, earlier redefinitions are past history.
                earlier, point.redefinition = point.redefinition, recompile
                self.history.recompiles[:] = [known for known in self.history.recompiles if known is not earlier]
            self.history.recompiles.append(recompile)
            return True
        reached = f"{recompile.function} has reached the limit of {limit} compiles, most recently because {misfit}."
        if controls.fail_on_recompile_limit_hit:
            raise Passed(their_error("FailOnRecompileLimitHit", reached))
        point.closed = True
        message = (
            f"{reached} Calls that fit none of them run eagerly. "
            "Keep what changes to a few values, or move its use out of the compiled code."
        )
        self._warn(NoteAt.of(Span(recompile.filename, recompile.line, recompile.function), message))
        return False

    def _forget(self, point: Point, stale: list[Entry]) -> None:
        """Drop segments of code that has been redefined, and all that only their breaks lead to."""
        point.entries = [entry for entry in point.entries if entry not in stale]
        reached, pending = set[Point](), [start for start, _ in self.starts.values()] + [point]
        while pending:
            if (found := pending.pop()) not in reached:
                reached.add(found)
                pending += [following for entry in found.entries for following in entry.leads_to]
        stale = stale + [entry for lost in self.points.values() if lost not in reached for entry in lost.entries]
        self.points = {key: known for key, known in self.points.items() if known in reached}
        history, dropped = self.history, {id(entry.segment) for entry in stale}
        history.segments[:] = [segment for segment in history.segments if id(segment) not in dropped]
        ended = {id(entry.segment.ends_in) for entry in stale} - {id(segment.ends_in) for segment in history.segments}
        history.breaks[:] = [known for known in history.breaks if id(known) not in ended]

    # The record.

    def record_break(self, why: Unsupported, instruction: str = "", live: dict[str, str] | None = None) -> Break:
        span = breaks.users_span(why.stack)
        return self.known_break(
            Break(span.filename, span.line, why.reason, why.hint, why.stack, instruction, live or {}, cause=why.cause)
        )

    def known_break(self, new: Break) -> Break:
        """The one on record at the same place and for the same reason, or else `new`, which then is."""
        span = breaks.users_span(new.stack)
        for known in self.history.breaks:
            same_place = breaks.users_span(known.stack) == span and known.stack[-1] == new.stack[-1]
            if same_place and known.reason == new.reason:
                return known
        self.history.breaks.append(new)
        return new

    def _abandon(self, point: Point, why: Unsupported) -> None:
        why.stack = why.stack or point.spans()
        if self.options.fullgraph:
            raise Passed(breaks.error_for(why))
        self.record_break(why).count += 1

    def note(self, *notes: str) -> None:
        self.history.notes += [note for note in dict.fromkeys(notes) if note not in self.history.notes]

    def _warn(self, message: str) -> None:
        if message not in self.history.notes:
            self.note(message)
            alerts.warn(f"Compiler Lab: {message}", stacklevel=5)

    def _report_fault(self, point: Point, fault: BaseException) -> None:
        while isinstance(fault, Fault) and fault.__cause__:
            fault = fault.__cause__
        inner, name = traceback.extract_tb(fault.__traceback__)[-1], point.spans()[0].function
        where = f"{os.path.basename(inner.filename)}:{inner.lineno}"
        message = f"Capture of {name} failed with {type(fault).__name__}: {fault} ({where})."
        self.history.errors.append(message)
        alerts.warn(f"Compiler Lab: {message} The code runs eagerly.", stacklevel=5)


def _after_unwinding(point: Point, state: Sequence[Any], error: BaseException) -> BaseException:
    """An error of ours ends a call that may be inside `with` and `try` blocks, such as that of a `no_grad`."""
    if not point.is_start:
        with contextlib.suppress(Passed, Exception):
            thrown = [*state[: len(state) - point.throwing], Passed()]  # `except Exception` does not catch it.
            eager.continuation(replace(point, throwing=True), thrown)()
    return error


def _call_eagerly(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return target(*args, **kwargs)


def _check_allowed(controls: Controls, point: Point, span: Span, misfit: Misfit | None) -> None:
    """A compile that follows from our own way with first calls is not the program's doing."""
    if any(entry.is_provisional for entry in point.entries[:1]):
        return
    need = f"{span.function} ({span.filename}:{span.line}) must be compiled{f' again, because {misfit}' * bool(misfit)}"
    if controls.stance == "fail_on_recompile":
        raise Passed(RuntimeError(f"Detected recompile when the stance is 'fail_on_recompile': {need}."))
    if controls.error_on_recompile and misfit:
        raise Passed(their_error("RecompileError", f"{need}, and error_on_recompile is set."))


def _function_behind(target: Any, args: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    """The Python function that calling `target` comes down to, so that reports begin at the user's own code."""
    if type(target).__call__ is nn.Module.__call__ and getattr(type(target), "_call_impl", None) is internals.call_impl:
        own, shared = vars(target), vars(modules)
        if not any(map(own.get, pytorch.HOOKS)) and not any(map(shared.get, pytorch.GLOBAL_HOOKS)):
            target = target.forward
    if type(target) is MethodType and type(target.__func__) is FunctionType:
        return target.__func__, (target.__self__, *args)
    return (target, args) if type(target) is FunctionType else (polyfills.call, (target, *args))


def _has_a_meaning(function: FunctionType) -> bool:
    """Whether capture would treat a call to `function` in some other way than by inlining it."""
    by_name = (function.__globals__.get("__name__"), function.__code__.co_qualname) in registry.BY_NAME
    special = id(function) in registry.BY_FUNCTION or by_name or tensors.is_python_operator(function)
    return special or wrappers.is_wrapper(function) or optimizers.is_step(function)


def _is_redefinition(failure: Failure | None) -> bool:
    """Whether a function or a class has been replaced by another of its name, as when a cell is run again."""
    if failure is None or failure.guard.check.observe is None:
        return False
    old, new = failure.guard.expected, failure.guard.check.observe(failure.value)
    names = [getattr(each, "co_qualname", None) or getattr(each, "__qualname__", "<lambda>") for each in (old, new)]
    is_new_code = failure.guard.check is IS and hasattr(old, "co_code")
    return names[0] == names[1] and not names[0].endswith("<lambda>") and (is_new_code or "<locals>" not in names[0])
