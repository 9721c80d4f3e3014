"""How a compiled graph is called, and whose fault it is if it raises."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

Run = Callable[..., Sequence[Any]]  # Takes a graph's inputs in order, and returns its outputs.


def mark_as_the_programs(error: Exception) -> None:
    """The graph ran to its end, and then the program's own code, such as a saved-tensor hook, raised `error`."""
    error.__dict__["_after_the_graph"] = True


def is_the_programs(error: Exception) -> bool:
    return "_after_the_graph" in error.__dict__
