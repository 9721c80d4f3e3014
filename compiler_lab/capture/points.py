"""Points: the places where a segment can begin. Each keeps the segments that were compiled from it.

A function's start is a point, and its state is the function and its arguments. After a break the point is a
whole stack of frames, and its state is all their variables and stacks in one flat tuple.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from compiler_lab.capture.bytecode.decode import Decoded
from compiler_lab.capture.guarding.guards import Guards
from compiler_lab.capture.guarding.sources import CellLabel, Source
from compiler_lab.capture.history import Break, Recompile, Segment
from compiler_lab.capture.interpreting.calls import cell_source
from compiler_lab.capture.interpreting.frames import Frame, parameter_count
from compiler_lab.capture.interpreting.outside import VARIES
from compiler_lab.capture.interpreting.values import NULL, Unread
from compiler_lab.ir.origin import Span

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter
    from compiler_lab.capture.recording.transaction import Transaction


class Place(NamedTuple):
    """A frame without its values."""

    decoded: Decoded
    globals: dict[str, Any]
    position: int  # As `Frame.index`.
    depth: int  # Of its stack.
    module: str

    @classmethod
    def of(cls, frame: Frame) -> Place:
        return cls(frame.decoded, frame.globals, frame.index, len(frame.stack), frame.module)


@dataclass(eq=False, slots=True)
class Entry:
    """A compiled segment. `check(*state)` gives the arguments for `run`, which returns the next point and its state."""

    check: Callable[..., tuple[Any, ...] | None]
    run: Callable[..., tuple[Point | None, Any]]
    segment: Segment
    guards: Guards
    inputs: list[Source]
    leads_to: list[Point]
    is_provisional: bool = False  # It stops for work that is done once, so the next call is expected to compile anew.
    # For another module to borrow it.
    wanted: list[Source] | None = None  # What `check` returns. None if it cannot be borrowed.
    transaction: Transaction | None = None
    notes: Sequence[str] = ()
    is_marked: bool = False  # The user had marked the sizes of an argument.


@dataclass(eq=False)
class Point:
    places: tuple[Place, ...]
    is_start: bool = False
    handling: bool = False  # The state goes on with the exception that an `except` block is dealing with,
    throwing: bool = False  # and ends with one that the innermost frame's last instruction has just raised.
    eager: bool = False  # CPython runs the rest of the call from here.
    resumes: Break | None = None
    entries: list[Entry] = field(default_factory=list)  # Newest first.
    captures_data_dependent: bool = (
        True  # No longer, once what was assumed of sizes that depend on data has often been wrong.
    )
    keeps_histories: bool = False  # A derivative in the graph needs autograd's true history of each proxy.
    has_fixed_sizes: bool = False  # An operation that is transformed or differentiated there takes no symbolic ones.
    branching: set[tuple[Span, ...]] = field(default_factory=set)  # The calls of `torch.cond` that end the graph.
    redefinition: Recompile | None = None  # The latest time that code which it calls was replaced.
    has_waited: bool = False  # One call has run eagerly, under the stance `eager_then_compile`.
    closed: bool = False  # Nothing more is compiled from here.
    # A module that one of its own methods calls, as `generate` does, is about to see sequences of many lengths.
    is_driven: bool = False
    varied_sizes: set[int] = field(default_factory=set)  # The values that those lengths have had.
    seen: dict[str, Any] = field(default_factory=dict)  # By a source's label: its last value or shape, or VARIES.

    def key(self) -> Any:
        places = tuple((id(p.decoded.code), id(p.globals), p.position, p.depth) for p in self.places)
        return places, self.is_start, self.handling, self.throwing, self.eager

    def spans(self) -> tuple[Span, ...]:
        frames = [frame for frame in self.frames([NULL] * len(self.labels())) if not frame.hidden]
        return tuple(frame.current.span for frame in frames or self.frames([NULL] * len(self.labels())))

    def labels(self) -> list[str]:
        """What the user would call each value of the state."""
        if self.is_start:
            code = self.places[0].decoded.code
            return [code.co_name, *code.co_varnames[: parameter_count(code)]]
        labels: list[str] = []
        for place in reversed(self.places):
            code = place.decoded.code
            cells = (*code.co_cellvars, *code.co_freevars)
            names = [CellLabel.of(name) if name in cells else name for name in place.decoded.names]
            names += [f"stack{slot}" for slot in range(place.depth)]
            for below_top, following in enumerate(place.decoded.instructions[place.position :][: place.depth]):
                if following.op != "store" or place is not self.places[-1] or self.throwing:
                    break  # A value that is about to be stored goes by its variable's name.
                names[-1 - below_top], names[following.arg] = place.decoded.names[following.arg], "unused"
            labels[:0] = [_in_function(code.co_name, name) if name in labels else name for name in names]
        return labels + ["handled exception"] * self.handling + ["exception"] * self.throwing

    def frames(self, state: Sequence[Any]) -> list[Frame]:
        values: Iterator[Any] = iter(state[self.is_start :])
        frames = []
        for place in self.places:
            frame = Frame(place.decoded, place.globals, [next(values, NULL) for _ in place.decoded.names], place.module)
            frame.stack, frame.index = [next(values) for _ in range(place.depth)], place.position
            frames.append(frame)
        return frames

    def load(self, vm: Interpreter, state: Sequence[Any], sources: Sequence[Source]) -> Any:
        """Put the machine at this point. Returns the exception to throw, if there is one."""
        unread = [Unread(value, source) for value, source in zip(state, sources, strict=True)]
        vm.frames = self.frames(unread)
        vm.dropping.follow_if_needed(() if self.is_start else state)  # A call's own arguments outlive it.
        if self.is_start:
            self._load_start(vm, state, sources)
        for frame in vm.frames:
            iterators = [*frame.stack, *frame.slots[: frame.decoded.names[:1] == (".0",)]]
            vm.loop_iterators.update(value.source for value in iterators if not self.is_start)
            frame.stack = [vm.seen(value) for value in frame.stack]
        vm.handling = vm.seen(unread[-1 - self.throwing]) if self.handling else None
        return vm.seen(unread[-1]) if self.throwing else None

    def _load_start(self, vm: Interpreter, state: Sequence[Any], sources: Sequence[Source]) -> None:
        function, frame = state[0], vm.frames[0]
        cells = [
            Unread(cell, cell_source(sources[0], function, i)) for i, cell in enumerate(function.__closure__ or ())
        ]
        frame.slots[len(frame.slots) - len(cells) :] = cells
        if vm.options.dynamic:
            given = zip(state, sources, strict=True)
            self.seen.update((source.label, VARIES) for value, source in given if type(value) in (int, float))


def _in_function(function: str, label: str) -> str:
    return CellLabel.of(f"{function}.{label.variable}") if isinstance(label, CellLabel) else f"{function}.{label}"
