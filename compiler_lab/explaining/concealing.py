"""A run's warnings and its `GraphBreakError` reach a notebook's output too, so their strings go as a report's do."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from compiler_lab import alerts
from compiler_lab.capture.breaks import GraphBreakError
from compiler_lab.report.document import Document
from compiler_lab.report.strings import Concealer


@contextmanager
def strings_hidden(so_far: Callable[[], Document]) -> Iterator[None]:
    """Warnings wait until the block ends, since only then is it known which strings the program has used."""
    token = alerts.held.set(waiting := list[str]())
    try:
        yield
    except GraphBreakError as error:
        hidden = Concealer([so_far()]).message(error.reason)
        error.args, error.reason = (str(error).replace(error.reason, hidden),), hidden
        raise
    finally:
        alerts.held.reset(token)
        for text in map(Concealer([so_far()]).message, waiting) if waiting else ():
            warnings.warn(text, stacklevel=3)
