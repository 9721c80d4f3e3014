"""The calls of compiled code that one run made, each with what it needs to be made again on copies.

Verify repeats them with a fix in place, and the second engine repeats them under `torch.compile`. A call's route is
the segments that it went through. The first call on each route is always kept, and later ones while there is room.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from compiler_lab.aten.modes import Modes
from compiler_lab.capture.history import History, Segment
from compiler_lab.report import graph_calls
from compiler_lab.report.graph_calls import GraphCall, GraphCalls
from compiler_lab.report.trail import Trail

MOST_CALLS = 64
UNBOUND = object()


@dataclass(eq=False)
class Call:
    history: History
    target: Callable[..., Any]
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    namespace: dict[str, Any] | None = None  # A cell's,
    bound: dict[str, Any] = field(default_factory=dict)  # and what its names were bound to. Some may be `UNBOUND`.
    modes: Modes = field(default_factory=Modes.current)
    graphs: list[GraphCall] = field(default_factory=list)  # They hold the values that its tensors had.
    route: dict[int, None] = field(default_factory=dict)  # The addresses of segments, as an ordered set.
    varying: Collection[str] = ()  # The counters of the loops around it.
    times: int = 0  # For the first call on a route: how many took it.


class Journal:
    """Calls are kept only from code that has a break, unless `keeps_all`."""

    def __init__(self, keeps_all: bool) -> None:
        self.graphs, self.calls, self._keeps_all = GraphCalls(), list[Call](), keeps_all
        self._routes: dict[tuple[int, ...], Call] = {}
        self._bytes = 0

    @contextmanager
    def recording(self, call: Call) -> Iterator[None]:
        """The block in which the call is made."""
        trail = call.history.trail
        if not isinstance(trail, JournalTrail):  # Another engine's.
            yield
            return
        before = dict(call.namespace or ())
        outer, trail.open = trail.open, (self, call)
        try:
            yield
        finally:
            trail.open = outer
        if self._keeps_all or call.history.breaks:
            self._keep(call, before)

    def release(self) -> None:
        self.graphs.release()
        self.calls, self._routes = [], {}

    def _keep(self, call: Call, before: dict[str, Any]) -> None:
        first = self._routes.setdefault((id(call.history), *call.route), call)
        first.times += 1
        has_room = len(self.calls) < MOST_CALLS and self._bytes <= graph_calls.MOST_BYTES
        if first is not call and not (call.history.breaks and has_room):
            return
        codes = (code for segment in call.history.segments for code in (segment.original, *segment.inlined))
        names = {name for code in codes for name in code.co_names} if call.namespace is not None else ()
        call.bound = {name: before.get(name, UNBOUND) for name in names}
        self._bytes += sum(graph.bytes for graph in call.graphs)
        given = (*call.args, *call.kwargs.values(), *call.bound.values())
        self._bytes += sum(x.numel() * x.element_size() for x in given if issubclass(type(x), Tensor))
        self.calls.append(call)


class JournalTrail(Trail):
    """It tells the journal that is recording a call of the history's code what that call does."""

    open: tuple[Journal, Call] | None = None
    _segment: Segment | None = None

    def run(self, segment: Segment, run: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        if self.open:
            self.open[1].route[id(segment)], self._segment = None, segment
        try:
            return super().run(segment, run, arguments)
        finally:
            self._segment = None

    def around_graph(self, run: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*inputs: Any) -> Any:
            if self.open is None or self._segment is None:
                return run(*inputs)
            journal, call = self.open
            del call.graphs[MOST_CALLS:]  # A loop with a break in it calls graphs without end.
            return journal.graphs.run(self._segment, run, inputs, call.graphs)

        return super().around_graph(watched)
