"""Keeps a live report's `profile` up to date as times come in, and runs the trials that are asked for."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from compiler_lab.advice import limits, memory, timeline, trials, words
from compiler_lab.advice.changes import CHANGES
from compiler_lab.advice.edits import fixes_for
from compiler_lab.advice.facts import Cause, Facts, Finding
from compiler_lab.advice.following import Following
from compiler_lab.advice.operations import Graph
from compiler_lab.advice.rules import LAST_RESORTS, RULES, Rule
from compiler_lab.advice.steps import steps_of
from compiler_lab.advice.syntax import Syntax
from compiler_lab.capture.breaks import is_library
from compiler_lab.capture.history import History
from compiler_lab.ir.origin import Span
from compiler_lab.options import require_known
from compiler_lab.report import Report
from compiler_lab.report.collect import compile_seconds
from compiler_lab.report.document import Advice, Document, Profile, Trial
from compiler_lab.report.sources import Program
from compiler_lab.report.stopwatch import Stopwatch
from compiler_lab.report.verdict import NOISE, TOO_NOISY, judge

_LEAST_SECONDS = 5e-5  # A smaller saving is not worth an edit.
_STANDS_OUT = 4  # Times the saving.
_QUICK_COMPILE = 2.0  # Seconds. A graph that took longer is compiled again only when that is asked for.
_MOST_TRIED = 3
_EVIDENCE: dict[Cause, str] = {"recompile": "recompiles", "loader": "timeline", "python": "timeline"}


class Adviser:
    """It is made in two steps, since a report takes the recorded inputs away from the segments."""

    def __init__(
        self, run: Following, document: Document, histories: Sequence[History], program: Program | None
    ) -> None:
        self._document, self._trials, self._work = document, dict[str, Trial](), dict[str, Iterator[None]]()
        self._stopwatch: Stopwatch | None = None
        self._next_refresh = 0.0
        self._facts: Facts | None = None
        try:
            self._facts = _facts_of(run, document, histories, program)
        except Exception as error:
            self._fail(error)

    def serve(self, report: Report, compiler: trials.Compiler) -> None:
        self._stopwatch, self._compiler, report._adviser = report._stopwatch, compiler, self
        self.refresh(now=True)

    def refresh(self, now: bool = False) -> None:
        """While the graphs are being replayed, this takes at most a tenth of the time."""
        started = time.perf_counter()
        if self._facts and (now or started >= self._next_refresh):
            try:
                self._document.profile = self._profile(self._facts)
            except Exception as error:
                self._fail(error)
            self._next_refresh = started + 10 * (time.perf_counter() - started)
        self._document.verdict = judge(self._document)

    def _fail(self, error: Exception) -> None:
        """Advice is an extra. Its failure must not cost the user the report."""
        self._facts = None
        self._document.errors.append(f"Finding advice failed: {type(error).__name__}: {error}")

    def _profile(self, facts: Facts) -> Profile:
        facts.take_times()
        whole, kernels, modules = limits.limits(facts)
        alive = memory.at_the_peak(facts, self._recorded(facts.graphs), modules)
        for name, change in CHANGES.items():
            if name not in self._trials and (graphs := [graph for graph in facts.graphs if change.applies(graph)]):
                self._trials[name] = Trial(name, change.title, *fixes_for(name, facts, graphs))
        device = timeline.device_lane(facts)
        earlier = self._document.profile
        return Profile(
            seconds=facts.seconds,
            steps=facts.steps.steady,
            host=timeline.host_lane(facts),
            device=device,
            idle=timeline.idle_lane(facts, device),
            is_traced=bool(facts.steps.device),
            lines=timeline.by_line(facts),
            limit=whole,
            kernels=kernels,
            modules=modules,
            alive=alive or (earlier.alive if earlier else []),
            advice=self._advice(facts),
            trials=[self._trials[name] for name in CHANGES if name in self._trials],
        )

    def _advice(self, facts: Facts) -> list[Advice]:
        """A last resort must stand out from the plain faults. Unused gradients seldom explain a slow program."""
        advice = self._found_by(RULES, facts)
        to_beat = _STANDS_OUT * max((each.saves for each in advice if each.cause != "unused-gradients"), default=0.0)
        advice += (each for each in self._found_by(LAST_RESORTS, facts) if each.saves > to_beat)
        advice.sort(key=lambda each: -each.saves)
        return [replace(each, index=at) if each.evidence == "advice" else each for at, each in enumerate(advice)]

    def _found_by(self, rules: Sequence[Rule], facts: Facts) -> list[Advice]:
        findings = [finding for rule in rules for finding in rule(facts)]
        return [advice for finding in findings if (advice := self._weighed(facts, finding, findings))]

    def _weighed(self, facts: Facts, finding: Finding, findings: list[Finding]) -> Advice | None:
        trial, span = self._trials.get(finding.change), finding.span or facts.caller
        saves, step, is_measured = _saving(facts, finding, findings, trial)
        least = _LEAST_SECONDS / (5 if facts.on_gpu else 1)
        at_stake = saves if finding.least_share else finding.spent * max(finding.count, 1)
        if span is None or is_library(span.filename) or saves < finding.least_share * step or at_stake < least:
            return None
        return Advice(
            words.sentence(finding, self._document),
            "breaks" if finding.detail == "break" else _EVIDENCE.get(finding.cause, "advice"),
            finding.index,
            finding.cause,
            *facts.syntax.place(span),
            finding.module,
            saves,
            is_measured,
            finding.change if trial else "",
        )

    # Trials.

    @property
    def is_trying(self) -> bool:
        return bool(self._work)

    def ask(self, name: str) -> Trial:
        """Put a trial in the queue. `advance` runs it."""
        if not self._trials:
            raise ValueError("There is no change to try on this report's graphs.")
        require_known("change", name, self._trials)
        if name not in self._work:
            trial = self._trials[name]
            self._trials[name] = Trial(name, trial.title, trial.filename, trial.fixes, "running")
            self._work[name] = self._run(name, self._trials[name])
            self.refresh(now=True)
        return self._trials[name]

    def ask_for_the_advice(self, only_quick: bool) -> None:
        profile, graphs = self._document.profile, self._facts.graphs if self._facts else []
        if profile and not (only_quick and sum(compile_seconds(each.segment) for each in graphs) > _QUICK_COMPILE):
            for advice in profile.advice[:_MOST_TRIED]:
                if advice.change and not self._trials[advice.change].state:
                    self.ask(advice.change)

    def advance(self, seconds: float) -> None:
        deadline = time.perf_counter() + seconds
        while self._work and time.perf_counter() < deadline:
            name, work = next(iter(self._work.items()))
            try:
                next(work)
            except StopIteration:
                self._end(name, "done")
            except torch.OutOfMemoryError:
                self._end(name, "failed", "It ran out of memory.")
            except Exception as error:
                known = str(error) if type(error) is ValueError else f"It raised {type(error).__name__}: {error}"
                self._end(name, "failed", known.strip().partition("\n")[0])
            except KeyboardInterrupt:
                self.stop()
                raise

    def stop(self) -> None:
        for name in list(self._work):
            self._end(name, "stopped", "It was stopped.")

    def _end(self, name: str, state: str, problem: str = "") -> None:
        del self._work[name]
        self._trials[name].state, self._trials[name].problem = state, problem and f"{problem} Nothing was changed."
        self.refresh(now=True)

    def _run(self, name: str, trial: Trial) -> Iterator[None]:
        assert self._facts is not None
        wanted = [graph for graph in self._facts.graphs if CHANGES[name].applies(graph)]
        work = trials.run(trial, CHANGES[name], self._recorded(wanted), self._compiler)
        while len(self._recorded(wanted)) == len(wanted) > 0:  # A cell may have changed an input in between.
            if next(work, StopIteration):
                return
            yield
        raise ValueError("This report does not hold the inputs of those graphs. Run its cell again.")

    def _recorded(self, graphs: list[Graph]) -> dict[Graph, Sequence[Any]]:
        if self._stopwatch is None:
            return {}
        self._stopwatch.check_inputs()
        held = self._stopwatch.replayable
        return {graph: held[graph.index][1] for graph in graphs if graph.index in held}


def _saving(facts: Facts, finding: Finding, findings: list[Finding], trial: Trial | None) -> tuple[float, float, bool]:
    """With the step that it is of, and whether it is measured. Findings that one trial stands for share its saving."""
    if not (trial and trial.state == "done" and trial.before):
        return finding.saves, facts.seconds, False
    estimated = sum(each.saves for each in findings if each.change == finding.change)
    real = sum(graph.seconds for graph in facts.graphs if CHANGES[trial.change].applies(graph))
    gain, share = max(1 - trial.after / trial.before, 0.0), finding.saves / estimated if estimated else 1.0
    resolution = NOISE if trial.measured else TOO_NOISY
    if gain < resolution and estimated < resolution * real:  # The trial could not have seen so small a saving.
        return finding.saves, facts.seconds, False
    if trial.measured:
        return gain * trial.before * share, facts.seconds + trial.before - real, True
    return gain * real * share, facts.seconds, False  # The machine ran at another speed, so only the ratio holds.


def _facts_of(run: Following, document: Document, histories: Sequence[History], program: Program | None) -> Facts:
    segments, syntax = [segment for history in histories for segment in history.segments], Syntax(document, program)
    steps, graphs = steps_of(run, syntax), []
    for index, segment in enumerate(segments):
        if segment.fx and (calls := steps.calls.get(id(segment))):
            if (seen := run.inputs.get(id(segment))) and segment.inputs:
                # After a single call, only a change to a weight tells anything: an optimizer has stepped it.
                seen.look(segment.inputs, only=object if segment.calls > 1 else torch.nn.Parameter)
            graphs.append(Graph(index, segment, calls, seen))
    caller = statistics.mode([span for _, span in run.calls if isinstance(span, Span)] or [None])
    recompiles = [recompile for history in histories for recompile in history.recompiles]
    return Facts(document, segments, recompiles, graphs, steps, syntax, caller)
