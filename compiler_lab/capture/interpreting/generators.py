"""Generators that captured code made: a suspended frame, which runs a little each time it is asked."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from compiler_lab.capture.breaks import Unsupported
from compiler_lab.capture.interpreting.values import Raised, words

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.frames import Frame
    from compiler_lab.capture.interpreting.interpreter import Interpreter

_ONLY_PASSES_IT_ON = words("begin_handler load_global build exception_matches branch copy end_handler leave_generator")


class Generator:
    """It is a real iterator too, so built-ins such as `zip` can draw from it."""

    def __init__(self, vm: Interpreter, frame: Frame) -> None:
        self.vm, self.frame = vm, frame
        self.started = self.running = self.finished = False
        self.is_dropped = False  # Capture has closed it, having found no way to reach it.
        self.handling: Any = None  # A generator has its own current exception.
        self.made_at = vm.spans()[:-1] or vm.spans()
        vm.generators.append(self)

    def __iter__(self) -> Generator:
        return self

    def __next__(self) -> Any:
        try:
            return self.resume(None)
        except Raised as raised:
            if isinstance(raised.exception, StopIteration):
                raise StopIteration from None
            raise

    def resume(self, sent: Any, thrown: Any = None) -> Any:
        if self.is_dropped:
            raise self.left_to_python()
        if self.running:
            raise Raised(ValueError("generator already executing"))
        if self.finished:
            raise Raised(StopIteration() if thrown is None else thrown)
        if not self.started and sent is not None:
            raise Raised(TypeError("can't send non-None value to a just-started generator"))
        vm, outer = self.vm, self.vm.handling
        self.frame.stack.append(sent)
        self.started = self.running = self.finished = True
        vm.handling = self.handling
        try:
            left = vm.run_frame(self.frame, thrown)
        except Raised as raised:
            if isinstance(raised.exception, StopIteration):
                error = RuntimeError("generator raised StopIteration")
                error.__cause__ = raised.exception
                raise Raised(error) from None
            raise
        finally:
            self.running, self.handling, vm.handling = False, vm.handling, outer
        if not left.yields:
            raise Raised(StopIteration() if left.value is None else StopIteration(left.value))
        self.finished = False
        if self.needs_closing:
            vm.dropping.follow(self)
        return left.value

    def left_to_python(self) -> Unsupported:
        reason = "This generator is left unfinished, and its clean-up must run when Python drops it."
        why = Unsupported(reason, "Run it to its end, or close it.", step=self.frame.born)
        why.stack = self.made_at
        return why

    @property
    def delegates(self) -> bool:
        """Whether it is suspended in a `yield from`."""
        return self.started and not self.finished and self.frame.decoded.instructions[self.frame.index - 2].op == "send"

    @property
    def needs_closing(self) -> bool:
        """Whether dropping it now would run a `finally`, an `except` or the end of a `with`."""
        if not self.started or self.finished:
            return False
        decoded, handler = self.frame.decoded, self.frame.current.handler
        while handler is not None:  # Follow a GeneratorExit past each `except` that names some other exception.
            index = decoded.index_at[handler.offset]
            while (instruction := decoded.instructions[index]).op not in ("reraise", "end_delegation"):
                if instruction.op not in _ONLY_PASSES_IT_ON or instruction.arg in ("GeneratorExit", "BaseException"):
                    return True
                index = instruction.target or index + 1
            handler = instruction.handler
        return False
