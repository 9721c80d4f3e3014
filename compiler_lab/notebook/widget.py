"""The live channel between a report in the kernel and its explorer in the browser, as an ipywidget.

Where the JupyterLab extension is installed, it draws the explorer and only borrows this channel. Elsewhere,
as in VS Code and Colab, the widget draws the same explorer itself.

    browser -> kernel   {"id": "k3", "ask": "why", "with": {"a": "0/prims:sin", "b": "0/prims:sum"}}
    kernel -> browser   {"id": "k3", "answer": "..."}  or  {"id": "k3", "error": "..."}
"""

from __future__ import annotations

import traceback
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any

import anywidget
import traitlets

from compiler_lab.notebook.requests import answer
from compiler_lab.report import pages
from compiler_lab.report.report import MIME_TYPE

if TYPE_CHECKING:
    from compiler_lab.notebook.display import Output


class Channel(anywidget.AnyWidget):
    _esm = pages.bundle("widget.js") or ""
    channel = traitlets.Unicode().tag(sync=True)  # The name by which an output finds this widget.
    report = traitlets.Dict().tag(sync=True)
    progress = traitlets.Unicode().tag(sync=True)

    def __init__(self, output: Output) -> None:
        super().__init__(channel=uuid.uuid4().hex)
        self._output = output
        self.on_msg(self._receive)

    def publish(self, output: dict[str, Any]) -> dict[str, Any]:
        """What to add to the output's MIME bundle."""
        self.report = {"version": output["version"], "packed": output["packed"]}  # Sent again only if it changed.
        self.send_progress()
        view = {"version_major": 2, "version_minor": 0, "model_id": self.model_id}
        return {MIME_TYPE: {**output, "channel": self.channel}, "application/vnd.jupyter.widget-view+json": view}

    def send_progress(self) -> None:
        if report := self._output.report:
            self.progress = report._progress(self._output.timing_state)

    def _receive(self, _: object, message: dict[str, Any], buffers: object) -> None:
        if message["ask"] == "script":  # It touches nothing of the run's, so it need not wait for a cell to end.
            self._reply(message["id"], partial(_script, **message["with"]))
        else:
            request = partial(answer, self._output, message["ask"], **message["with"])
            self._between_cells(self._reply, message["id"], request)

    def _reply(self, name: str, request: Callable[[], Any]) -> None:
        try:
            result = request()
        except Exception as error:
            self.send({"id": name, "error": str(error) if isinstance(error, ValueError) else _own_fault(error)})
            return
        if isinstance(result, Future):
            result.add_done_callback(lambda done: self._between_cells(self._reply, name, done.result))
        else:
            self.send({"id": name, "answer": result})

    def _between_cells(self, function: Callable[..., None], *arguments: object) -> None:
        """Messages may arrive on another thread while a cell runs. They wait for the cells' own event loop."""
        if self._output.loop:
            self._output.loop.call_soon_threadsafe(function, *arguments)
        else:
            function(*arguments)


def _script(name: str) -> str:
    """One of the viewer's large parts, which the widget fetches when it first needs it."""
    text = pages.bundle(name) if name in ("layout.js", "editor.js") else None
    if text is None:
        raise ValueError("This part of the viewer has not been built. Run `make extension`.")
    return text


def _own_fault(error: Exception) -> str:
    cause = "".join(traceback.format_exception_only(error)).strip()
    return f"Compiler Lab could not do this. Run the cell again, and try once more. The cause was:\n`{cause}`"
