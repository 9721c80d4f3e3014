"""Our warnings. One may quote a program's data, so whoever shows a run in a notebook can have them held back."""

from __future__ import annotations

import warnings
from contextvars import ContextVar

held: ContextVar[list[str] | None] = ContextVar("held warnings", default=None)


def warn(text: str, stacklevel: int) -> None:
    if (waiting := held.get()) is None:
        warnings.warn(text, stacklevel=stacklevel + 1)
    else:
        waiting.append(text)
