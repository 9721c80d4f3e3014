"""Compiling one segment: interpret from a point until the function returns or must break, then write its code."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from compiler_lab import internals, progress
from compiler_lab.aten.modes import without_saved_tensor_hooks
from compiler_lab.capture import breaks
from compiler_lab.capture.breaks import Again, Passed, Unsupported
from compiler_lab.capture.bytecode.liveness import is_live
from compiler_lab.capture.bytecode.rewrite import Rewriter
from compiler_lab.capture.guarding import guard_machine
from compiler_lab.capture.guarding.guards import Guards
from compiler_lab.capture.guarding.sources import Source, spell
from compiler_lab.capture.history import Segment
from compiler_lab.capture.interpreting.interpreter import Interpreter
from compiler_lab.capture.interpreting.values import NULL, Later, Unread, Varying
from compiler_lab.capture.points import Entry, Point
from compiler_lab.capture.recording.marks import has_marks
from compiler_lab.capture.recording.transaction import Transaction
from compiler_lab.capture.semantics.caches import forget_promises
from compiler_lab.capture.semantics.subclass_calls import notice_imports
from compiler_lab.ir.printer import dtype_text
from compiler_lab.ir.sizes import hint
from compiler_lab.ir.symbolic import sizes_of
from compiler_lab.pipeline.backends import compile_graph
from compiler_lab.runtime.garbage import without_collections

if TYPE_CHECKING:
    from compiler_lab.capture.program import Program


def compile_segment(program: Program, point: Point, state: Sequence[Any]) -> Entry:
    """Raises `Unsupported` if not even a part can be captured."""
    guard_machine.start_loading()
    notice_imports()
    with without_collections(), progress.compiling(point.places[0].decoded.code.co_qualname):
        try:
            return _compile(program, point, state)
        except BaseException:
            forget_promises()
            raise


def _compile(program: Program, point: Point, state: Sequence[Any]) -> Entry:
    started = time.perf_counter()
    inputs = [Source.input(label) for label in point.labels()]
    guards, stop = Guards(), None
    while True:
        vm = Interpreter(point, program.options, guards, stop)
        try:
            try:
                with without_saved_tensor_hooks():
                    rewriter = _interpret(vm, program, state, inputs)
            finally:
                vm.ambient.restore()
            return _finish(vm, rewriter, program, state, inputs, started)
        except Unsupported as why:
            why.__traceback__ = why.__context__ = None
            _check_stop(why, stop, program)
            forget_promises()
            guards, stop = Guards(), why
            if why.keeps_guards:
                vm.sizes.guard_all()
                guards = vm.guards
        except Again:
            forget_promises()
            guards, stop = Guards(), None
        finally:
            vm.release()


def _check_stop(why: Unsupported, earlier: Unsupported | None, program: Program) -> None:
    if program.options.fullgraph and why.kind in ("break", "eager", "abandon"):
        raise Passed(breaks.error_for(why))
    if why.kind == "abandon":
        raise why
    if earlier is not None and (why.step or 0) >= (earlier.step or 0):
        raise RuntimeError(f"capture did not repeat itself: {why.reason}")


def _interpret(vm: Interpreter, program: Program, state: Sequence[Any], inputs: list[Source]) -> Rewriter:
    vm.thrown = vm.point.load(vm, state, inputs)
    left, rewriter = vm.run(), Rewriter(vm, program)
    if left is not None:
        vm.stop = None
        rewriter.end_by_returning(left.value)
    elif vm.stop is not None:
        rewriter.end_at_break(vm.stop)
    return rewriter


def _finish(
    vm: Interpreter, rewriter: Rewriter, program: Program, state: Sequence[Any], inputs: list[Source], started: float
) -> Entry:
    point, history, transaction = vm.point, program.history, None
    code = point.places[0].decoded.code
    segment = Segment(_name(point), code, code, [], resumes=point.resumes, inlined=list(vm.inlined.values()))
    if vm.graph.count:
        segment.user_kernels = vm.user_kernels
        segment.fx = vm.graph.finish(list(rewriter.build.outputs.values()))
        if program.options.freeze:
            vm.inputs.freeze_weights(rewriter.build.outputs.values())
        before = time.perf_counter()
        # A trace that fails leaves the graph's modes as they then are. Leaving an inference mode that the tracer
        # entered brings back the tracer's dispatch keys, so those are put right last.
        with internals.PreserveDispatchKeyGuard():
            try:
                examples = [given.value for given in vm.graph.placeholders]
                segment.compiled = compile_graph(segment.fx, examples, program.options)
            except Exception as error:
                raise Passed(error) from None
            finally:
                vm.ambient.restore()
        started += time.perf_counter() - before
        transaction = Transaction(vm, segment, history)
    vm.sizes.guard_all()
    vm.outside.guard_distinct()
    function = rewriter.assemble(transaction.runner() if transaction else None)
    check = guard_machine.executor(vm.guards, inputs, rewriter.build.parameters)
    if check(*state) is None:
        raise RuntimeError(
            f"a guard fails in the very call that it was made for: {vm.guards.first_failure(inputs, state)}"
        )
    segment.stops_at = breaks.users_span(vm.stop.stack) if vm.stop is not None and vm.stop.stack else None
    if vm.stop is not None and vm.stop.kind == "noted":
        vm.notes.insert(0, vm.stop.reason)
    elif vm.stop is not None and vm.stop.kind in ("break", "fails", "eager"):
        segment.ends_in = program.record_break(vm.stop, _next_instruction(vm), _live_values(vm))
    rewriter.link(segment.ends_in)
    segment.rewritten = function.__code__
    vm.guards.record(segment)
    segment.seconds = time.perf_counter() - started
    history.segments.append(segment)
    program.note(*vm.notes)
    if reason := guard_machine.why_slow():
        program.note(f"Guards are checked in Python, which takes several times as long: {reason}")
    entry = Entry(check, function, segment, vm.guards, inputs, [following for following, _ in rewriter.exits])
    entry.is_provisional = vm.stop is not None and vm.stop.kind == "once"
    if vm.locks:
        return _under_locks(entry, point, list(vm.locks))
    entry.wanted, entry.transaction, entry.notes = list(rewriter.build.parameters), transaction, vm.notes
    entry.is_marked = any(map(has_marks, state))
    return entry


def _under_locks(entry: Entry, point: Point, locks: list[Any]) -> Entry:
    """What the program read under a lock must be checked under it, so the guards run a second time."""

    def run(*state: Any) -> tuple[Point | None, Any]:
        with contextlib.ExitStack() as held:
            for lock in locks:
                held.enter_context(lock)
            arguments = entry.check(*state)
            return (point, state) if arguments is None else entry.run(*arguments)

    return replace(entry, check=lambda *state: None if entry.check(*state) is None else state, run=run)


def _name(point: Point) -> str:
    code = point.places[0].decoded.code
    if point.is_start:
        return code.co_qualname
    span = breaks.users_span(point.spans())
    return f"{code.co_qualname}, resumed in {span.function} at line {span.line}"


def _next_instruction(vm: Interpreter) -> str:
    frame = vm.frames[-1]
    return frame.decoded.instructions[frame.index - (not vm.stop or not vm.stop.step)].opname


def _live_values(vm: Interpreter) -> dict[str, str]:
    """The variables that the user's own frame, and any beneath it, will still read."""
    frames = [frame for frame in vm.frames if not frame.hidden]
    own = [depth for depth, frame in enumerate(frames) if not breaks.is_library(frame.decoded.code.co_filename)]
    live = {}
    for frame in frames[own[-1] if own else -1 :]:
        index = frame.index - (frame is not vm.frames[-1])
        for slot, (name, value) in enumerate(zip(frame.decoded.names, frame.slots, strict=True)):
            value = value.value if type(value) in (Unread, Varying) else value
            if value is not NULL and name.isidentifier() and is_live(frame.decoded, index, slot):
                live[name] = describe(value)
    return live


def describe(value: Any) -> str:
    """Such as "f32[8, 4]". A string's text is left out, as reports are shared."""
    if type(value) is Later:
        return type(value.sample).__name__
    if type(value).__name__ == "cell":
        try:
            value = value.cell_contents
        except ValueError:
            return "unbound"
    if issubclass(type(value), torch.Tensor) and not value.is_nested:
        return f"{dtype_text(value.dtype)}[{', '.join(str(hint(size)) for size in sizes_of(value.shape))}]"
    if type(value) in (list, tuple, dict, str):
        return f"{type(value).__name__} of {len(value)}"
    return "int" if type(value) is torch.SymInt else "float" if type(value) is float else spell(value).strip("<>")
