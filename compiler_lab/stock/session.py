"""One stretch of recording. While it lasts, every frame that Dynamo compiles is filed in a history."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import ClassVar

from compiler_lab.ir.origin import Origin
from compiler_lab.stock.frames import Frame, Recording

WRAPPERS_NOTE = "The code calls torch.compile itself. Those calls ran with their own arguments, and were recorded."


class Session:
    """An isolated session leaves no trace in Dynamo's caches. Any other only looks on."""

    _open: ClassVar[list[Session]] = []

    def __init__(self, isolated: bool, backward_ahead: bool = False) -> None:
        self.isolated, self.backward_ahead = isolated, backward_ahead
        self.history = Recording(keep_inputs=True)  # Of the user's own calls of `torch.compile`.
        self.frames: list[Frame] = []
        self.by_id: dict[str, Frame] = {}  # By Dynamo's compile id, under which a backward is compiled later.
        self.missing: set[str] = set()  # The taps that this version of PyTorch has no place for.
        self.standing_for: dict[tuple[str, int], Origin] = {}  # Lines of generated Python, and where each came from.
        self.caller = (self.history, False)  # Whose frames are being compiled, and whether at our request.
        self._histories = {id(self.history): self.history}
        self._undo = ExitStack()

    @classmethod
    def current(cls) -> Session | None:
        return cls._open[-1] if cls._open else None

    @property
    def is_open(self) -> bool:
        return self in self._open

    def __enter__(self) -> Session:
        from compiler_lab.stock import isolation, taps

        with ExitStack() as undo:
            self._isolation = isolation.Isolation() if self.isolated else None
            undo.callback(self._end)
            self._open.append(self)
            undo.enter_context(taps.listening(self))
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def _end(self) -> None:
        self._open.remove(self)
        if self._isolation:
            self._isolation.end(self.frames, self._histories.values())
        for history in self._histories.values():
            history.count_breaks()
        self.frames, self.by_id, self._histories, self._isolation = [], {}, {}, None

    @contextmanager
    def calling(self, history: Recording, ours: bool) -> Iterator[None]:
        if id(history) not in self._histories:
            self._histories[id(history)] = history
            self.by_id |= {frame.id: frame for frame in history.frames}
            if self._isolation:
                self._isolation.resume(history)
        before, self.caller = self.caller, (history, ours)
        try:
            yield
        finally:
            self.caller = before

    def add(self, frame: Frame) -> None:
        self.frames.append(frame)
        self.by_id[frame.id] = frame
        frame.history.frames.append(frame)
        frame.history.segments.append(frame.segment)
        if self.isolated and not frame.ours:
            frame.history.note(WRAPPERS_NOTE)
