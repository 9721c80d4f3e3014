"""Where a node came from in the user's program."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Span:
    """A stretch of source in one function. Lines count from 1 and columns from 0, as in `co_positions`."""

    filename: str
    line: int
    function: str = ""
    end_line: int | None = None
    column: int | None = None
    end_column: int | None = None


@dataclass(eq=False, slots=True)
class Scope:
    """One `with record_function(name)`. If the name changes between calls, each call sets it."""

    name: str
    order: int  # Among those of its graph, as they were entered.


@dataclass(frozen=True, slots=True)
class Origin:
    """The inlined calls that led to an operation, outermost first, and the module that was running."""

    stack: tuple[Span, ...]
    module: str = ""  # A path such as "model.layer1.0.conv1", or "" outside any module.
    variable: str = ""  # The name that the program gave the result, if it gave one.
    backward: bool = False  # The node belongs to the derivative of what the program does there.
    operation: str = ""  # What the program calls the operation, such as "batch_norm" or "add".
    checkpoint: int = 0  # Which call of `torch.utils.checkpoint` in its graph it is inside, counting from 1.
    scopes: tuple[Scope, ...] = ()  # The profiler's, outermost first.

    @property
    def lines(self) -> frozenset[tuple[str, int]]:
        return frozenset((span.filename, span.line) for span in self.stack)
