"""The Verify button: with a suggested fix made in the text, are there fewer graph breaks, and eager's results?

Each recorded call of the code that broke is made twice more, on copies: eagerly as it was written, and captured with
the fix. The two must leave the same values, writes and gradients.
"""

from __future__ import annotations

import linecache
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import torch

from compiler_lab.api import compile_with
from compiler_lab.capture.history import Break, History, Segment
from compiler_lab.checking.results import Results, first_difference, leaves
from compiler_lab.checking.rounding import ShakingOperands
from compiler_lab.notebook.outcomes import outcome
from compiler_lab.notebook.patching import compiled_from, running_as
from compiler_lab.notebook.pieces import Piece, function_of
from compiler_lab.notebook.regions import Region, regions
from compiler_lab.options import Options
from compiler_lab.report import Report
from compiler_lab.report.copies import functions_in, refuse_outside_effects
from compiler_lab.report.document import Fix
from compiler_lab.report.fixes import applied, parse_cell
from compiler_lab.report.journal import Call
from compiler_lab.report.trail import Trail
from compiler_lab.report.verdict import plural

TIME_LIMIT = 20.0  # Seconds, after which a route that has been tried is not tried on more inputs.


def verify(report: Report, pieces: Sequence[Piece], index: int) -> str:
    stop, journal = report.breaks[index], report._journal
    ends = (
        segment.ends_in
        for segment, shown in zip(report._segments, report._document.segments, strict=False)
        if shown.ends_in == index
    )
    filenames = {end.filename for end in ends if end}
    if stop.fix is None or journal is None or not journal.calls:
        raise ValueError("This report no longer holds its inputs. Run its cell again.")
    trial = _Trial(stop.fix, _source(report, stop.filename), filenames | {stop.filename}, pieces)
    calls = sorted((call for call in journal.calls if trial.concerns(call.history)), key=lambda call: not call.times)
    if not calls:
        raise ValueError("This run did not reach that line, so there are no inputs to try the fix on.")
    before = [own for call in calls for own in call.history.breaks if own.count]
    try:
        refuse_outside_effects(before)
    except ValueError as why:
        raise ValueError(f"Nothing was run. {why}") from None

    deadline, done = time.perf_counter() + TIME_LIMIT, 0
    for call in calls:
        if call.times or time.perf_counter() < deadline:
            with warnings.catch_warnings(action="ignore"):
                if failure := trial.failure(call):
                    return failure
            done += 1
    old, new = _distinct(before), _distinct(trial.breaks)
    if len(new) >= len(old):
        moved = next((own for own in new if own.filename in trial.filenames and own.line >= stop.fix.line), new[0])
        filename = stop.filename if moved.filename in trial.filenames else moved.filename
        where = report._document.label(filename, moved.line)
        return f"The fix leaves {plural(len(new), 'graph break')}, and so no fewer. One is at {where}: {moved.reason}"
    if trial.doubt:
        return f"Not verified. {trial.doubt}"
    total = sum(call.times for call in calls)
    share = f"{done} of" if done < total else "all"
    sample = f"{share} the run's {plural(total, 'call')}" if total > 1 else "the run's one call"
    left = f"the graph breaks go from {len(old)} to {len(new)}" if new else "no graph break is left"
    return f"Verified on copies, for {sample}: {left}, and the results and gradients match eager."


class _Trial:
    def __init__(self, fix: Fix, lines: list[str], filenames: set[str], pieces: Sequence[Piece]) -> None:
        self.fix, self.filenames, self.pieces = fix, filenames, pieces
        self.old, self.new = parse_cell(lines), parse_cell(applied(lines, fix))
        self.breaks: list[Break] = []  # With the fix.
        self.doubt = ""  # What the fix changes for code that is not run again.
        self._functions: dict[int, list[FunctionType]] = {}

    def concerns(self, history: History) -> bool:
        return any(self._holds(code) for segment in history.segments for code in (segment.original, *segment.inlined))

    def _holds(self, code: CodeType) -> bool:
        lines = [line for _, _, line in code.co_lines() if line]
        return code.co_filename in self.filenames and self.fix.line in lines

    def failure(self, call: Call) -> str | None:
        piece = next((piece for piece in self.pieces if piece.function is call.target), None)
        if id(call.history) not in self._functions:  # Finding them takes a walk through all objects.
            self._functions[id(call.history)] = functions_in(call.history)
        functions, history = list(self._functions[id(call.history)]), History()
        history.trail = _Refusing(history)
        original, edited, region = call, call, Region(piece.stretch, self.old) if piece else None
        patch: AbstractContextManager[None] = nullcontext()
        if piece and self._holds(piece.function.__code__):
            region, new = regions(piece, self.old, self.new, self.fix)
            place = piece.function.__code__.co_filename, piece.function.__globals__
            original, edited = (replace(call, target=function_of(each.stretch, *place)) for each in (region, new))
            functions += [original.target, edited.target]  # type: ignore[list-item]
        else:
            patch = self._patched(functions)

        branches: list[bool] = []

        def shaken(generator: torch.Generator) -> Results:
            if not branches:
                outcome(original, functions, around=partial(ShakingOperands, None, branches))
            return outcome(original, functions, around=partial(ShakingOperands, generator, branches))

        try:
            expected = outcome(original, functions)
        except RuntimeError as error:
            raise ValueError(f"The code cannot be run again as it is. {error}") from None
        try:
            with patch:
                got = outcome(edited, functions, lambda target: compile_with(target, Options(backend="eager"), history))
        except RuntimeError as error:
            return f"The fix does not work here. {error}"
        except _Outside as why:
            return f"Not verified. {why}"
        if history.errors:
            return f"Not verified. {history.errors[0]}"
        self.breaks += history.breaks
        self.doubt = self.doubt or _doubt(got, expected, region)
        mismatch = first_difference(got, expected, shaken)
        return mismatch and f"With the fix, the result differs from eager: {mismatch}"

    @contextmanager
    def _patched(self, functions: list[FunctionType]) -> Iterator[None]:
        holders = [function for function in functions if self._holds(function.__code__)]
        if not holders:
            raise ValueError("The function that broke no longer exists. Run the cell again.")
        code = holders[0].__code__
        with running_as([f for f in holders if f.__code__ == code], compiled_from(self.new, code)):
            yield


class _Outside(BaseException):
    """It passes through the user's own handlers."""


class _Refusing(Trail):
    """A fix computes both sides of a branch, and the side that the real run never took may have an effect."""

    def run(self, segment: Segment, run: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        try:
            refuse_outside_effects(filter(None, [segment.ends_in]))
        except ValueError as why:
            raise _Outside(why) from None
        return run(*arguments)


def _doubt(got: Results, expected: Results, region: Region | None) -> str:
    """A number or an array that has become a tensor matters to whatever reads it afterwards."""
    for name in got.keys() & expected.keys():
        kinds = ([isinstance(leaf, torch.Tensor) for _, leaf in leaves({name: each[name]})] for each in (got, expected))
        if next(kinds) != next(kinds):
            if region is None or not name.isidentifier():
                return f"With the fix, {name} is a tensor, and the code that uses it was not run again."
            if line := region.line_that_reads(name):
                return f"With the fix, `{name}` is a tensor. Line {line} reads it, and may then fail or break."
    return ""


def _distinct(stops: list[Break]) -> list[Break]:
    return list({(stop.stack[-1:], stop.line, stop.cause): stop for stop in stops}.values())


def _source(report: Report, filename: str) -> list[str]:
    """The lines that the report shows, with the rest of their file around them."""
    shown = {line.number: line.text for file in report._document.files if file.name == filename for line in file.lines}
    lines = dict(enumerate((line.rstrip("\r\n") for line in linecache.getlines(filename)), start=1)) | shown
    return [lines.get(number, "") for number in range(1, max(lines, default=0) + 1)]
