"""A report in a cell's output: shown at once, then updated as a loop goes on and as times come in.

Timing starts inside the cell, so that a notebook run from top to bottom has times in it. What is left is
done in short slices on the kernel's event loop, between cells.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from IPython.display import DisplayHandle, display

from compiler_lab.report import Report
from compiler_lab.report.document import Document
from compiler_lab.report.report import MIME_TYPE

if TYPE_CHECKING:
    from compiler_lab.notebook.pieces import Piece
    from compiler_lab.notebook.widget import Channel

TIMING_BUDGET = 5.0  # Seconds, after which the explorer offers more.
_IN_THE_CELL = 1.5  # How much of that the cell itself waits for.
_SLICE = 0.1
_MOST_LIVE = 8  # Reports that keep their inputs.


class Outputs:
    """The live outputs of one shell."""

    def __init__(self, shell: Any) -> None:
        self.has_kernel = getattr(shell, "kernel", None) is not None
        self.paused = False  # While a cell runs.
        self._shell = shell
        self._by_cell: dict[object, Output] = {}
        if self.has_kernel:
            shell.display_formatter.ipython_display_formatter.for_type(Report, self._show_report)

    @property
    def has_user(self) -> bool:
        """A notebook that a program runs, as nbconvert does, cannot be asked for input."""
        return self.has_kernel and bool(self._shell.kernel.get_parent().get("content", {}).get("allow_stdin"))

    def new(self, cell: object, timing: bool) -> Output:
        output = Output(self, timing)
        if earlier := self._by_cell.pop(cell, None):
            output.previous = earlier.latest_run
            earlier.close()
        self._by_cell[cell] = output
        for old in list(self._by_cell.values())[:-_MOST_LIVE]:
            old.release()
        return output

    def _show_report(self, report: Report) -> None:
        self.new(object(), timing=True).show(report, time_now=True)


class Output:
    def __init__(self, outputs: Outputs, timing: bool) -> None:
        self.report: Report | None = None
        self.pieces: Sequence[Piece] = ()
        self.previous: Document | None = None  # The cell's run before this one, to compare with.
        self._outputs = outputs
        self._times = timing
        self._budget = TIMING_BUDGET if timing else 0.0
        self._handle: DisplayHandle | None = None
        self._channel: Channel | None = None
        self._live = outputs.has_user  # nbconvert would show a widget in place of the summary, and fetch its code.
        self._next_progress = 0.0
        self._timer: asyncio.TimerHandle | None = None
        try:
            self.loop: asyncio.AbstractEventLoop | None = asyncio.get_running_loop()
        except RuntimeError:
            self.loop = None

    def show_progress(self, make_report: Callable[[], Report]) -> None:
        """Called after each iteration of a loop. It takes at most a twentieth of the loop's time."""
        start = time.perf_counter()
        if self._outputs.has_kernel and start >= self._next_progress:
            self.report = make_report()
            self._publish()
            self._next_progress = start + max(1.0, 20 * (time.perf_counter() - start))

    def show_stage(self, text: str) -> None:
        """How far a long compile has got, in the place that the report will take."""
        if self.report is None:
            self._send({"text/plain": text})

    def show(self, report: Report, time_now: bool, pieces: Sequence[Piece] = ()) -> None:
        self.report, self.pieces = report, pieces
        if self.previous and report._document.graphs and not report.other:
            report._compare_with(self.previous)
        if not time_now:
            self._budget = 0.0
        if self._outputs.has_kernel or self.timing_state != "running":
            self._publish()
        if self.timing_state == "running":
            until = self._budget - _IN_THE_CELL
            while self.timing_state == "running" and self._budget > until:
                self._time_a_slice()
            self._publish()
            self._schedule()

    @property
    def latest_run(self) -> Document | None:
        """A run that compiled nothing, as after a typing error, is passed over."""
        document = self.report and self.report._document
        return replace(document, other=None, comparison=None) if document and document.graphs else self.previous

    @property
    def timing_state(self) -> str:
        stopwatch = self.report and self.report._stopwatch
        if not stopwatch or stopwatch.finished:
            return "finished"
        return "running" if self._budget > 0 else "paused"

    def time_more(self) -> None:
        self._budget = TIMING_BUDGET
        self._send_progress()
        self._schedule()

    def stop_timing(self) -> None:
        self._budget = 0.0
        self._publish()

    def try_change(self, change: str) -> None:
        """It runs in slices, as timing does, so that it can be stopped."""
        if not (self.report and self.report._adviser):
            raise ValueError("This report is no longer in the kernel. Run its cell again.")
        self.report._adviser.ask(change)
        self._send_progress()
        self._schedule()

    def stop_trying(self) -> None:
        if self.report and self.report._adviser:
            self.report._adviser.stop()
            self._publish()

    @property
    def _is_working(self) -> bool:
        return self.timing_state == "running" or bool(
            self.report and self.report._adviser and self.report._adviser.is_trying
        )

    def show_kept(self) -> None:
        """A kernel has been kept or reverted, so the listing and the times are of code that no longer runs."""
        assert self.report is not None
        self.report._reread()
        self._budget = TIMING_BUDGET if self._times else 0.0
        self._publish()
        self._schedule()

    def release(self) -> None:
        if self.report and self.report._adviser:
            self.report._adviser.stop()
        if self.report and self.report._stopwatch:
            self.report._stopwatch.release()
            self._send_progress()
        if self.report and self.report._journal:
            self.report._journal.release()
        self.pieces = ()

    def close(self) -> None:
        self.release()
        if self._channel:
            self._channel.close()
        self.report = self._channel = None

    def _schedule(self) -> None:
        if self.loop and self._outputs.has_kernel and self._timer is None and self._is_working:
            self._timer = self.loop.call_later(0.25 if self._outputs.paused else 0.02, self._in_the_background)

    def _in_the_background(self) -> None:
        self._timer = None
        if self._is_working and not self._outputs.paused:
            if self.timing_state == "running":
                self._time_a_slice()
            elif self.report and self.report._adviser:
                self.report._adviser.advance(_SLICE)
                self._send_progress()
            if not self._is_working:
                self._publish()  # So that the saved notebook has the times.
        self._schedule()

    def _time_a_slice(self) -> None:
        assert self.report is not None
        start = time.perf_counter()
        self.report.measure(_SLICE)
        self._budget -= time.perf_counter() - start
        if self.report._adviser and self.timing_state != "running":
            self.report._adviser.refresh(now=True)
            if self._live:  # Somebody is there to see the figures.
                self.report._adviser.ask_for_the_advice(only_quick=True)
        self._send_progress()

    def _send_progress(self) -> None:
        if self._channel:
            self._channel.send_progress()

    def _publish(self) -> None:
        if self.report is None:
            return
        bundle = self.report._repr_mimebundle_()
        if self._live:
            self._channel = self._channel or _open_channel(self)
        if self._channel:
            bundle |= self._channel.publish(bundle[MIME_TYPE])
        self._send(bundle)

    def _send(self, bundle: dict[str, Any]) -> None:
        if self._handle:
            self._handle.update(bundle, raw=True)
        else:
            self._handle = display(bundle, raw=True, display_id=self._outputs.has_kernel or None)


def _open_channel(output: Output) -> Channel | None:
    """Without anywidget or the built viewer, the report still shows. It is only not live."""
    try:
        from compiler_lab.notebook.widget import Channel
    except ImportError:
        return None
    return Channel(output) if Channel._esm else None
