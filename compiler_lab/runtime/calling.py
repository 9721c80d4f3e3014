"""How a compiled graph is called, and whose fault it is if it raises."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

Run = Callable[..., Sequence[Any]]  # Takes a graph's inputs in order, and returns its outputs.


def mark_as_the_programs(error: Exception) -> None:
    """The graph ran to its end, and then the program's own code, such as a saved-tensor hook, raised `error`."""
    error.__dict__["_after_the_graph"] = True


def is_the_programs(error: Exception) -> bool:
    return "_after_the_graph" in error.__dict__


def atomically(eager: Run, inputs: Sequence[Any], written: Iterable[int]) -> Sequence[Any]:
    """Run a graph eagerly in place of compiled code, whose caller relies on a failed call having written nothing."""
    before = {position: inputs[position].detach().clone() for position in written}
    try:
        return eager(*inputs)
    except Exception:
        for position, old in before.items():
            inputs[position].data.copy_(old)
        raise
