"""Modules that are compiled one by one share their compiles, as the identical blocks of a transformer should.

Guards ask about a module's class and contents, and not which one it is. So a segment of one block may fit the next.
That block then borrows its guards, its bytecode and its kernels, and keeps its own points, limits and record.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from types import FunctionType
from typing import TYPE_CHECKING, Any

from compiler_lab.capture.bytecode.rewrite import GRAPH
from compiler_lab.capture.guarding import guard_machine
from compiler_lab.capture.history import History, Segment
from compiler_lab.capture.points import Entry, Point
from compiler_lab.capture.recording.marks import has_marks

if TYPE_CHECKING:
    from compiler_lab.capture.program import Program


def borrow(program: Program, others: Iterable[Program], point: Point, state: Sequence[Any]) -> Entry | None:
    """Only the segment that another compiled in this very turn is taken. A later one may be more general, so slower."""
    if (owner := program.owner()) is None or not program.options.steered:
        return None
    key, turn, is_marked = point.key(), len(point.entries), any(map(has_marks, state))
    for lender in others:
        theirs, other = lender.points.get(key), lender.owner()
        if theirs is None or other is None or vars(other) is vars(owner) or lender.options != program.options:
            continue
        for entry in theirs.entries[::-1][turn : turn + 1]:
            is_sound = entry.wanted is not None and not (entry.segment.compiled and entry.segment.compiled.errors)
            if is_sound and entry.is_marked >= is_marked and entry.check(*state) is not None:
                point.seen = theirs.seen | point.seen if not turn else point.seen | theirs.seen
                return _copy(entry, lender, program, point)
    return None


def _copy(entry: Entry, lender: Program, program: Program, point: Point) -> Entry:
    theirs = entry.segment
    ends_in = theirs.ends_in and program.known_break(replace(theirs.ends_in, count=0))
    segment = replace(theirs, calls=0, seconds=0.0, ends_in=ends_in, resumes=point.resumes, backward_callers=set())
    if theirs.compiled and theirs.compiled.for_other_weights:
        segment.compiled = replace(theirs.compiled, run=theirs.compiled.for_other_weights())
    leads_to = {}
    for known in entry.leads_to:
        own = replace(known, entries=[], resumes=None, redefinition=None, closed=False, varied_sizes=set())
        own.seen = dict(known.seen)
        leads_to[known] = own = program.point(own)
        own.resumes = own.resumes or ends_in or point.resumes

    def own_for(value: Any) -> Any:
        if type(value) is partial and value.func == lender.catcher.call:
            return partial(program.catcher.call, *value.args)
        return leads_to[value] if type(value) is Point else value

    transaction = entry.transaction and entry.transaction.copy_for(segment, program.history, point)
    scope = {name: own_for(value) for name, value in entry.run.__globals__.items()}
    run = FunctionType(theirs.rewritten, scope | {GRAPH: transaction and transaction.runner()})
    program.history.segments.append(segment)
    program.note(*entry.notes)
    # A check remembers the dictionaries that it has seen, so each module has its own.
    check = guard_machine.executor(entry.guards, entry.inputs, entry.wanted or ())
    return replace(entry, check=check, run=run, segment=segment, leads_to=[*leads_to.values()], transaction=transaction)


def merged(histories: Sequence[History]) -> History:
    """One record of them all, which has a shared segment once."""
    segments: dict[int, Segment] = {}
    for segment in (segment for history in histories for segment in history.segments):
        first = segments.setdefault(id(segment.rewritten), segment)
        if first is not segment:
            seconds = first.seconds + segment.seconds
            segments[id(segment.rewritten)] = replace(first, calls=first.calls + segment.calls, seconds=seconds)
    lists = {name: [x for history in histories for x in getattr(history, name)] for name in _LISTS}
    return replace(histories[0], segments=list(segments.values()), **lists)  # type: ignore[arg-type]


_LISTS = ("breaks", "recompiles", "notes", "errors")
