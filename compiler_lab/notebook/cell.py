"""One run of a cell or script: the object that its rewritten statements call, and the report of what they did."""

from __future__ import annotations

import ast
import builtins
import math
import re
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from types import CodeType, FrameType
from typing import Any

from compiler_lab import activity, alerts, progress
from compiler_lab.activity import Activity
from compiler_lab.advice.adviser import Adviser
from compiler_lab.advice.following import Following, calling
from compiler_lab.capture.breaks import GraphBreakError
from compiler_lab.capture.history import History
from compiler_lab.explaining import second_run
from compiler_lab.explaining.concealing import strings_hidden
from compiler_lab.explaining.engines import LabEngine, compile_varied, options_of
from compiler_lab.ir.origin import Span
from compiler_lab.notebook import roles
from compiler_lab.notebook.absence import why_nothing_compiled
from compiler_lab.notebook.bare_loops import is_bare
from compiler_lab.notebook.definitions import Definitions
from compiler_lab.notebook.drivers import Drivers, judged
from compiler_lab.notebook.flags import Settings
from compiler_lab.notebook.keeping import code_to_keep
from compiler_lab.notebook.pieces import Piece, replaced
from compiler_lab.notebook.rewriting import RUNNER, Site, rewrite
from compiler_lab.notebook.stores import notes_on_stores
from compiler_lab.notebook.tracebacks import at_the_break, without_our_frames
from compiler_lab.notebook.workbench.kept import KeptEdits
from compiler_lab.report import Report
from compiler_lab.report.collect import collect, compile_seconds
from compiler_lab.report.document import Document, Run
from compiler_lab.report.graph_calls import Turn
from compiler_lab.report.journal import Call, Journal
from compiler_lab.report.live import live_report
from compiler_lab.report.sources import Program
from compiler_lab.report.verdict import judge


@dataclass
class Memory:
    """What one run of a cell leaves for the next."""

    pieces: dict[str, Piece] = field(default_factory=dict)  # By the text and position of their stretch.
    filenames: set[str] = field(default_factory=set)  # A terminal names the cell anew each time.
    definitions: Definitions = field(default_factory=Definitions)
    edits: KeptEdits = field(default_factory=KeptEdits)


@dataclass
class _Step:
    code: CodeType | None  # What runs in place of the statements, or None if the statement is plain.
    statements: int = 1
    is_whole: bool = False  # All of it is compiled, so the time around the call is ours.
    is_bare: bool = False  # A loop that runs as it was written.
    doing: Activity = activity.EXPLORER


class CellRun:
    """Execute `statements` between `start()` and `finish()`."""

    def __init__(
        self, statements: list[ast.stmt], lines: list[str], label: str, settings: Settings, memory: Memory
    ) -> None:
        self.statements, self._sites = rewrite(statements)
        self.on_iteration: Callable[[], None] = lambda: None
        self.on_compiling = progress.listener.get()
        if isinstance(settings.engine, LabEngine):
            settings = replace(settings, engine=LabEngine(replace(settings.engine.options, on_built=memory.edits)))
        self._original, self._lines, self._label, self._settings = statements, lines, label, settings
        self._forced_from = _override_line(lines, [site.statement for site in self._sites])
        self._memory = memory
        self.pieces: list[Piece] = []
        self.drivers = Drivers(settings.engine, self._recorded, self.strings_hidden)
        self._journal = Journal(keeps_all=settings.second is not None)
        self._stretches: list[roles.Stretch] = []  # Of each piece, in this run's own statements.
        self._called: dict[int, Piece] = {}
        self._turns: dict[int, int] = {}  # That each loop has made, by its statement's number.
        self._began: dict[int, float] = {}  # When its present turn began to wait for its item.
        self._steps: dict[int, _Step] = {}
        self._covered = range(0)  # The statements that the latest step ran.
        self._value: Any = None
        self._compiled_lines: set[int] = set()
        self._notes: list[str] = []
        self._errors: list[str] = []
        self._filename = f"<{label}>"
        self._run = Run(outcome="running")
        self._started = self._idle_since = self._compiled_before = 0.0
        self._running = ExitStack()
        self._calls = self._calls_counted = 0  # Of compiled code, and those that an iteration has been counted for.

    def start(self) -> None:
        self._session = self._running.enter_context(self._settings.engine.running())
        has_profiler = any("profiler" in line for line in self._lines)
        self._followed = self._running.enter_context(Following(traces=self._settings.timing and not has_profiler))
        self._outer = getattr(builtins, RUNNER, None)
        setattr(builtins, RUNNER, self)
        self._started = time.perf_counter()

    def finish(self, error: BaseException | None, result: Any = None) -> Report:
        if self._outer:
            setattr(builtins, RUNNER, self._outer)
        else:
            delattr(builtins, RUNNER)
        seconds = self._seconds()
        self._running.close()
        outcome = "finished" if error is None else "interrupted" if isinstance(error, KeyboardInterrupt) else "raised"
        self._run.outcome, self._value = outcome, None
        for piece in self._called.values():
            piece.end_run()
        self._journal.graphs.finish()
        document, engine, second = self._document(seconds), self._settings.engine, self._settings.second
        document.notes += self._memory.edits.notes_on_unused(self._histories()) if error is None else []
        if self.pieces and not self.drivers.history.segments:  # What a driver compiled is not in any statement.
            namespace = self.pieces[0].function.__globals__
            document.keep_with = code_to_keep(self._original, self._stretches, namespace, engine)
        other = None
        if second and error is None and document.graphs:
            calls = [call for call in self._journal.calls if call.history is not self.drivers.history]
            other = self._timed(second_run.repeat, self._histories(), calls, second, document, self._program())
        adviser = Adviser(self._followed, document, self._histories(), self._program())
        report = live_report(document, self._histories(), result, options_of(engine), other)
        adviser.serve(report, partial(compile_varied, engine))
        report._journal = self._journal
        return report

    def report_so_far(self) -> Report:
        document = self._document(self._seconds())
        document.verdict = judge(document)
        return Report(document)

    # What the rewritten cell calls.

    def step(self, number: int) -> None:
        if number in self._covered and number != self._covered.start:
            return
        self._covered = range(0)
        frame = sys._getframe(1)
        step = self._steps.get(number) or self._steps.setdefault(number, self._prepare(number, frame))
        self._followed.switch(step.doing)
        if step.code:
            self._value = eval(step.code, frame.f_globals)
            self._covered = range(number, number + step.statements)
        else:
            self._turns.pop(number, None)
            self._idle_since = time.perf_counter()  # If this is a loop, it now waits for its first item.
            self._began[number] = self._followed.marks[-1].time

    def defining(self, number: int) -> Callable[[Any], Any]:
        return partial(self._memory.definitions.same_as_before, number)

    def is_plain(self, number: int) -> bool:
        return number not in self._covered

    def is_bare(self, number: int) -> bool:
        return self._steps[number].is_bare

    def value_of(self, number: int) -> Any:
        if number != self._covered[-1]:
            return None
        value, self._value = self._value, None
        return value

    def call(self, index: int, *inputs: Any) -> Any:
        piece = self.pieces[index]
        if index not in self._called:
            self._called[index] = piece
            piece.begin_run(inputs, self._memory.filenames, self._memory.definitions.codes())
            self._compiled_before += sum(map(compile_seconds, piece.history.segments))
        call = Call(piece.history, piece.function, inputs, namespace=piece.function.__globals__, varying=piece.varying)
        return self._recorded(call, piece.fast)

    def _recorded(self, call: Call, compiled: Callable[..., Any]) -> Any:
        with activity.aside(activity.EXPLORER), self._journal.recording(call), calling(sys._getframe()):
            return self._timed(compiled, *call.args, **call.kwargs)

    def _timed(self, compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._calls += 1
        start, listening = self._seconds(), progress.listener.set(self.on_compiling)
        try:
            with self.strings_hidden():
                return compiled(*args, **kwargs)
        finally:
            progress.listener.reset(listening)
            self._run.compiled += self._seconds() - start

    def strings_hidden(self) -> AbstractContextManager[None]:
        return strings_hidden(lambda: collect(self._histories(), {}, self._program()))

    def tidy(self) -> None:
        """Make the traceback in flight the one that plain Python gives. A bare `raise` adds no frame to it."""
        error = sys.exception()
        assert error is not None
        error.__traceback__ = without_our_frames(error.__traceback__)
        if isinstance(error, GraphBreakError):
            error.__traceback__ = at_the_break(error.__traceback__, error)

    def turn(self, number: int) -> ExitStack:
        """The block of one turn of the loop that is this statement."""
        self._run.waiting += time.perf_counter() - self._idle_since
        loop: Any = self._sites[number].statement
        name = getattr(getattr(loop, "target", None), "id", "")
        counter = sys._getframe(1).f_globals.get(name)
        self._turns[number] = self._turns.get(number, 0) + 1
        turns = self._journal.graphs.turns
        turns.append(Turn(loop.lineno, self._turns[number], f"{name} = {counter}" if type(counter) is int else ""))
        block = ExitStack()
        block.callback(self._end_turn, number, self._calls)
        return block

    def _end_turn(self, number: int, calls_before: int) -> None:
        loop, fetches = self._steps[number].doing, isinstance(self._sites[number].statement, ast.For)
        self._journal.graphs.turns.pop()
        if self._calls > calls_before and loop.span:
            self._run.iterations += self._calls > self._calls_counted
            self._calls_counted = self._calls
            with self._followed.between_turns(loop.span, self._began[number], fetches):
                self._journal.graphs.look_at_gradients()
                start = time.perf_counter()
                self.on_iteration()
                self._started += time.perf_counter() - start  # Showing the report is no part of the run.
        else:
            self._followed.switch(loop)
        self._idle_since, self._began[number] = time.perf_counter(), self._followed.marks[-1].time

    # Planning a statement, the first time that it is reached.

    def _prepare(self, number: int, frame: FrameType) -> _Step:
        site = self._sites[number]
        self._filename = frame.f_code.co_filename
        self._memory.filenames.add(self._filename)
        plain = Activity("statement", Span(self._filename, site.statement.lineno, frame.f_code.co_name))
        self._followed.switch(activity.EXPLORER)
        try:
            step = self._plan(site, frame)
            return step if step.is_whole else replace(step, doing=plain)
        except Exception as error:  # A fault of ours must not cost the user their result.
            self._errors.append(f"Line {site.statement.lineno} ran eagerly, as planning it raised {error!r}.")
            with self.strings_hidden():
                alerts.warn(f"Compiler Lab: {self._errors[-1]}", stacklevel=3)
            return _Step(None, doing=plain)

    def _plan(self, site: Site, frame: FrameType) -> _Step:
        if frame.f_locals is not frame.f_globals:
            self._notes.append("This code has local variables of its own, as under %%timeit, so it was not compiled.")
            return _Step(None)
        if (site.statement.end_lineno or 0) < self._forced_from and is_bare(site.statement, frame.f_globals):
            return _Step(None, is_bare=True)
        block, in_loop = site.block[site.index :], site.counters is not None
        plan = roles.plan(block, frame.f_globals, in_loop, self._forced_from, first=not self.pieces)
        self._notes += filter(None, [plan.note])
        if not plan.stretches and not plan.drivers:
            return _Step(None)
        calls = {s.nodes[0]: self._call_of(s, frame.f_globals, site.counters or frozenset()) for s in plan.stretches}
        calls |= {call.func: judged(call.func) for call in plan.drivers}
        instead = calls[block[0]] if block[0] in calls else replaced(block[0], calls)
        is_whole = block[0] in calls and not plan.stretches[0].hoisted
        return _Step(_compiled(instead, self._filename), plan.statements, is_whole)

    def _call_of(self, stretch: roles.Stretch, namespace: dict[str, Any], counters: frozenset[str]) -> ast.AST:
        key = "".join(ast.dump(node, include_attributes=True) for node in (*stretch.nodes, *stretch.hoisted))
        piece = self._memory.pieces.get(key)
        if piece is None or piece.function.__globals__ is not namespace:
            piece = self._memory.pieces[key] = Piece(
                stretch, self._filename, namespace, self._settings.engine, counters
            )
        self.pieces.append(piece)
        self._stretches.append(stretch)
        self._compiled_lines.update(line for node in stretch.nodes for line in _lines_of(node))
        method = ast.Attribute(ast.Name(RUNNER, ast.Load()), "call", ast.Load())
        arguments: list[Any] = [ast.Constant(len(self.pieces) - 1), *stretch.hoisted]
        return ast.copy_location(ast.Call(method, arguments, []), stretch.nodes[0])

    def _seconds(self) -> float:
        return time.perf_counter() - self._started - self._journal.graphs.seconds

    def _histories(self) -> list[History]:
        watched = [self._session.history] if self._session else []
        return [*(piece.history for piece in self._called.values()), self.drivers.history, *watched]

    def _program(self) -> Program:
        plain = set(range(1, len(self._lines) + 1)) - self._compiled_lines
        return Program(self._filename, self._label, self._lines, plain, self._memory.filenames)

    def _document(self, seconds: float) -> Document:
        histories, engine = self._histories(), self._settings.engine
        document = collect(histories, engine.settings, self._program(), engine.name)
        total = sum(compile_seconds(segment) for history in histories for segment in history.segments)
        compiling = min(max(total - self._compiled_before, 0.0), seconds if self._session else self._run.compiled)
        compiled = max(self._run.compiled - compiling, 0.0)
        document.run = replace(self._run, seconds=seconds, compiling=compiling, compiled=compiled)
        document.title, document.show = self._label, self._settings.show
        document.notes += dict.fromkeys(
            [
                *self._notes,
                *(note for piece in self._called.values() for note in notes_on_stores(piece, self._original)),
            ]
        )
        document.errors += self._errors
        if not document.graphs:
            document.nothing_compiled = why_nothing_compiled(self._original, self._label, self._run.outcome)
        return document


def _compiled(node: Any, filename: str) -> CodeType:
    """Code that `eval` can run, and that gives the statement's value if it has one."""
    node = node.value if isinstance(node, ast.Expr) else node
    tree, mode = (ast.Expression(node), "eval") if isinstance(node, ast.expr) else (ast.Module([node], []), "exec")
    return compile(ast.fix_missing_locations(tree), filename, mode, dont_inherit=True)


def _lines_of(node: Any) -> range:
    return range(node.lineno, node.end_lineno + 1)


def _override_line(lines: list[str], statements: list[ast.stmt]) -> float:
    """The line of the first `# compile` comment that stands between statements."""
    leaves = (s for s in statements if isinstance(s, ast.FunctionDef | ast.ClassDef) or not hasattr(s, "body"))
    inside = {line for statement in leaves for line in _lines_of(statement)}
    comments = (number for number, text in enumerate(lines, start=1) if re.fullmatch(r"\s*#\s*compile\s*", text))
    return next((number for number in comments if number not in inside), math.inf)
