"""The machine that runs bytecode symbolically.

It keeps one stack of frames. A call to a Python function pushes a frame, so that at a break the whole stack
can be saved, however deep in callees, loops and `with` blocks it is. Only calls that Python makes on its own
account, to a `__bool__` or to a generator for example, run in a nested loop. A break in one of those is a
break at the instruction that made the call.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import FrameType, GeneratorType
from typing import TYPE_CHECKING, Any

import torch

from compiler_lab.aten.modes import has_saved_tensor_hooks
from compiler_lab.capture import limits
from compiler_lab.capture.breaks import Unsupported, is_plumbing
from compiler_lab.capture.bytecode import tracebacks
from compiler_lab.capture.guarding.guards import Guards
from compiler_lab.capture.guarding.sources import Source
from compiler_lab.capture.history import Cause
from compiler_lab.capture.interpreting import calls
from compiler_lab.capture.interpreting.dropping import KEEP_EVERYTHING, Dropping
from compiler_lab.capture.interpreting.frames import Frame, Site
from compiler_lab.capture.interpreting.generators import Generator
from compiler_lab.capture.interpreting.operations import OPERATIONS
from compiler_lab.capture.interpreting.outside import Outside
from compiler_lab.capture.interpreting.steps import STEPS, Leave
from compiler_lab.capture.interpreting.values import Later, Raised, Unread, Varying, is_literal
from compiler_lab.capture.recording.ambient import Ambient
from compiler_lab.capture.recording.counters import Counters
from compiler_lab.capture.recording.graph import Recorder
from compiler_lab.capture.recording.inputs import Inputs
from compiler_lab.capture.recording.sizes import Sizes
from compiler_lab.ir.origin import Span
from compiler_lab.options import Options
from compiler_lab.proxy import Proxy

if TYPE_CHECKING:
    from compiler_lab.capture.points import Point

_EASILY_MADE = frozenset([tuple, list, dict, Proxy, torch.Size, super])
_MAKE_A_FRAME = ("make_cell", "make_generator")  # A frame cannot be handed back to Python before these have run.
SAVED_OFFSET = 3  # Stands for the offset that CPython keeps on the stack while it handles an exception.


class Fault(BaseException):
    """Carries an error of our own past the built-in function, such as `map`, that had called back into us."""


@dataclass(slots=True)
class Made:
    """How an object came out of a built-in function, in case it has to be made again."""

    value: Any
    step: int
    stack: tuple[Span, ...]
    call: tuple[Any, ...]


class Interpreter:
    def __init__(self, point: Point, options: Options, guards: Guards, stop: Unsupported | None) -> None:
        self.point, self.options, self.guards, self.stop = point, options, guards, stop
        guards.locate = self.spans
        self.outside = Outside(self)
        self.sizes = Sizes(self)
        self.graph = Recorder(self)
        self.inputs = Inputs(self)
        self.ambient = Ambient(self)
        self.counters = Counters(self)
        self.dropping = Dropping(self)
        self.steps = STEPS
        self.is_aside = False
        self.is_scripting = False  # Inside a function under `torch.jit.script`.
        self.has_saved_tensor_hooks = has_saved_tensor_hooks()  # Capture itself runs without them.
        self.frames: list[Frame] = []
        self.handling: Any = None  # The exception that an `except` block is dealing with.
        self.thrown: Any = None  # The exception that the segment begins with.
        self.loop_iterators: set[Source] = set()  # Those of the loops that an earlier break interrupted.
        self.step = 0  # Counts the instructions of the outermost loop, the only ones at which capture can stop.
        self.executed = 0
        self.made: dict[int, Made] = {}
        self.traceback_frames: dict[int, tuple[FrameType, Frame, BaseException]] = {}  # Each with what it stands for.
        self.generators: list[Generator] = []
        self.locks: dict[Any, list[Unsupported]] = {}  # With the break to take for each `with` that is still open.
        self.classes: dict[tuple[type, str], Any] = {}  # Attributes already looked up.
        self.tried_caches: dict[int, bool] = {}  # Whether each cached function may be inlined.
        self.inlined: dict[int, Any] = {}
        self.user_kernels: list[Any] = []
        self.notes: list[str] = []
        self._first_raised: dict[int, tuple[BaseException, int, tuple[Span, ...]]] = {}
        self._callers_exception = sys.exception(), Source.call(sys.exception, label="sys.exception()")
        self._saveable = 0  # How many of the frames belong to the outermost loop, while a nested one runs.

    # Running.

    def run(self) -> Leave | None:
        """Interpret until the outermost frame returns. None means that the step to stop at has been reached."""
        try:
            return None if self.stop and not self.stop.step else self._loop(0, self.thrown)
        except Raised as raised:
            _, step, stack = self._first_raised[id(raised.exception)]
            why = Unsupported(f"This raises {type(raised.exception).__name__}.", "", "raises", step)
            why.stack = stack
            raise why from None
        except Unsupported as why:
            why.stack = why.stack or self.spans() or self.point.spans()
            if why.step is None:
                why.step = self._step_to_break_at()
                self._widened(why)
            raise

    def run_frame(self, frame: Frame, thrown: Any = None) -> Leave:
        """Run one frame in a nested loop, until it returns or yields."""
        outer, base = self._saveable, len(self.frames)
        self._saveable = outer or base
        self.enter(frame)
        try:
            left = self._loop(base, thrown)
        except Raised:
            self._saveable = outer
            raise
        except RecursionError:
            raise Unsupported("Calls are nested too deeply to inline.", kind="abandon") from None
        except Exception as error:
            raise Fault from error
        self._saveable = outer
        assert left is not None
        return left

    def _loop(self, base: int, thrown: Any) -> Leave | None:
        frames, stop = self.frames, self.stop.step if self.stop else -1
        steps, dropping = self.steps, self.dropping
        if thrown is not None:
            self._unwind(Raised(thrown), base, is_noted=False)
        while True:
            frame = frames[-1]
            instruction = frame.decoded.instructions[frame.index]
            if not base and instruction.offset is not None:
                self.step += 1
                if self.step == stop:
                    return None
                if dropping.must_pause and instruction.op not in _MAKE_A_FRAME:
                    raise Unsupported("Python drops an object that has clean-up.", "", "pause", self.step)
            frame.index += 1
            self.executed += 1
            try:
                left = steps[instruction.op](self, frame, instruction)
            except Raised as raised:
                raises_again = instruction.op == "reraise" or (instruction.op == "raise" and not instruction.arg)
                self._unwind(raised, base, is_noted=raises_again)
                continue
            if left is not None:
                frames.pop()
                if len(frames) == base:
                    return left  # type: ignore[no-any-return]
                waiting = frames[-1].current
                OPERATIONS[waiting.op].finish(frames[-1], waiting, left.value)
            if dropping.followed and instruction.op not in KEEP_EVERYTHING:
                dropping.check()

    def enter(self, frame: Frame) -> None:
        if len(self.frames) >= limits.MOST_FRAMES:
            hint = "Write the recursion as a loop, or compile the function that does the work at each level."
            raise Unsupported(f"Calls are nested more than the limit of {limits.MOST_FRAMES} deep.", hint, "abandon")
        if limit := limits.passed(0, self.graph.count, self.executed):  # Recursion can pass it with no loop at all.
            raise self._too_long(limit)
        self.frames.append(frame)

    def _unwind(self, raised: Raised, base: int, is_noted: bool) -> None:
        """Go to the nearest handler. If this loop's frames have none, raise `raised` again.

        `is_noted` says that the traceback already has the innermost frame.
        """
        exception = raised.exception
        if id(exception) not in self._first_raised:
            self._first_raised[id(exception)] = exception, self.step, self.spans()
            if not self.outside.record(exception):
                tracebacks.forget_ours(exception)
                if (context := self.current_exception()) is not exception:
                    exception.__context__ = context
        while len(self.frames) > base:
            frame = self.frames[-1]
            if not is_noted:
                tracebacks.extend(self, exception, frame)
            handler, frame.operands, is_noted = frame.current.handler, None, False
            del frame.stack[handler.depth if handler else 0 :]
            if handler:
                frame.stack += [SAVED_OFFSET, exception] if handler.pushes_offset else [exception]
                frame.index = frame.decoded.index_at[handler.offset]
                self.dropping.check()
                return
            self.dropping.keep_with(exception, self.frames.pop())
        raise raised

    def current_exception(self) -> Any:
        """What `sys.exception()` gives: the one that the captured code is handling, or else the one its caller is."""
        return self.outside.read(*self._callers_exception) if self.handling is None else self.handling

    def caught(self, exception: BaseException) -> None:
        """The program is done with `exception`. If it raises it again later, that is a new event."""
        self._first_raised.pop(id(exception), None)

    @contextmanager
    def aside(self) -> Iterator[Interpreter]:
        """Another interpreter, in which to try a call. It sees the world as it is before this one's effects."""
        side = Interpreter(replace(self.point, seen={}, varied_sizes=set()), self.options, Guards(), None)
        caller = self.frames[-1]
        side.frames, side.is_aside = [Frame(caller.decoded, caller.globals, [], index=caller.index)], True
        try:
            yield side
        finally:
            side.ambient.restore()
            side.release()

    def release(self) -> None:
        """Let go of the program's values now. The graph's proxies outlive us, and they lead back here."""
        self.graph.mode.inputs.clear()
        self.graph.mode.by_memory.clear()
        if self.graph.mode.transforms:
            self.graph.mode.transforms.release()
        self.graph.mode.data_dependent = self.graph.mode.transforms = None
        for part in (self.outside, self.graph, self.inputs, self.counters, self.dropping, self):
            vars(part).clear()

    # Stopping.

    @property
    def is_nested(self) -> bool:
        """Whether it runs a call that a handler has made, inside which the segment cannot end."""
        return bool(self._saveable)

    def break_here(self, reason: str, hint: str, cause: Cause = "other") -> Unsupported:
        """A break at the current step, to be raised later if it turns out to be needed."""
        why = Unsupported(reason, hint, step=self._step_to_break_at(), cause=cause)
        why.stack = self.spans() or self.point.spans()
        return self._widened(why)

    def between_graphs(self, name: str, cause: str) -> Unsupported:
        """No break, since what follows is compiled as before. The report gets a note."""
        why = self.break_here(f"{name} ran between two graphs, because {cause}.", "")
        why.kind = "noted"
        return why

    def _widened(self, why: Unsupported) -> Unsupported:
        """If CPython is to run a whole call in which the cause lies, that call may do anything."""
        if why.step != self.step or self._saveable:
            why.cause = "other"
        return why

    def _step_to_break_at(self) -> int:
        """The current step, or the call by which the program entered the library code that it is stuck in."""
        step = self.step
        for frame in reversed(self.frames[: self._saveable or None]):
            if frame.born is None or not is_plumbing(frame.decoded.code, frame.globals):
                break
            step = frame.born
        return step

    def turn(self, frame: Frame) -> None:
        """Count a backward jump. Past the budget, hand the loop that has turned most back to CPython."""
        frame.turns += 1
        frame.first_turn = frame.first_turn or self.step
        if limit := limits.passed(frame.turns, self.graph.count, self.executed):
            raise self._too_long(limit)

    def _too_long(self, limit: str) -> Unsupported:
        if rolled := self._loop_to_roll():
            frame, index = rolled
            reason = f"This loop is too long to unroll: it passes {limit}. Its body is compiled, and Python repeats it."
            why = Unsupported(reason, "Replace the loop by operations on whole tensors.", step=frame.loops[index].step)
            why.stack = (*self.spans(self.frames.index(frame)), frame.decoded.instructions[index - 1].span)
            return why
        busiest = max(self.frames, key=lambda frame: frame.turns)
        if not busiest.turns:
            hint = "Compile the functions that do the work, and leave the one that calls them to Python."
            return Unsupported(f"This call is too long to inline: it passes {limit}.", hint, "abandon")
        reason = f"This loop is too long to unroll: it passes {limit}."
        hint = "Compile the loop's body as a function, or replace the loop by operations on whole tensors."
        why = Unsupported(reason, hint, "break" if busiest.born else "eager", busiest.born or busiest.first_turn)
        why.stack = self.spans(self.frames.index(busiest) + 1)
        return why

    def _loop_to_roll(self) -> tuple[Frame, int] | None:
        """The outermost `for` whose finished turns made most of the graph, if each has work enough to repay its guards.

        After a break at its first item, its iterator comes from outside, so that each turn is a segment.
        """
        for frame in self.frames[: self._saveable or None]:
            is_own = not (frame.hidden or is_plumbing(frame.decoded.code, frame.globals))
            for index, laps in frame.loops.items() if is_own else ():
                made = laps.latest - laps.first
                if laps.count > 2 and made >= max(self.graph.count / 2, limits.FEWEST_IN_A_TURN * laps.count):
                    return frame, index
        return None

    # What handlers ask of the machine.

    def spans(self, depth: int | None = None) -> tuple[Span, ...]:
        return tuple([frame.current.span for frame in self.frames[:depth] if not frame.hidden])

    def site(self, frames: list[Frame] | None = None) -> Site:
        frames = frames or self.frames
        frame = next((frame for frame in reversed(frames) if not frame.hidden), frames[-1])
        return Site(frame.current.span, frame.globals)

    def seen(self, value: Any) -> Any:
        """`value`, now that the program looks at it."""
        return self.outside.read(value.value, value.source) if type(value) is Unread else value

    def dispatch(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The result of a call, or a `Frame` that will return it. Use it where the result is simply passed on."""
        return calls.dispatch(self, function, args, kwargs)

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.finish(calls.dispatch(self, function, args, kwargs))

    def finish(self, result: Any) -> Any:
        return self.run_frame(result).value if type(result) is Frame else result

    def truth(self, value: Any) -> bool:
        return value if type(value) is bool else self.call(bool, value)  # type: ignore[no-any-return]

    def native(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Really call `function`. It must not see inside an outside object, or compute on a stand-in."""
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            raise Raised(error) from None
        if type(result) not in _EASILY_MADE and not is_literal(result) and id(result) not in self.made:
            self.made[id(result)] = Made(result, self._step_to_break_at(), self.spans(), (function, *args))
        return result

    def type_of(self, value: Any) -> type:
        """The class that `value` has when the program really runs."""
        kind = type(value)
        if kind is Proxy:
            record = self.outside.records.get(id(value))
            return type(record.value) if record else value.kind
        if kind is Later:
            raise value.otherwise
        if kind is Varying:
            return type(value.value)
        return int if kind is torch.SymInt else GeneratorType if kind is Generator else kind
