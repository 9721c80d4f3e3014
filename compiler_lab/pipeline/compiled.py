"""What a back end makes of one captured graph: something to call, and the record of how it was made."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from compiler_lab.ir.listing import Listing
from compiler_lab.runtime.calling import Run

if TYPE_CHECKING:
    from compiler_lab.codegen.kernel import Kernel
    from compiler_lab.ir.decisions import Decision
    from compiler_lab.runtime.executor import Executable


class Artifact(Protocol):
    def listing(self) -> Listing: ...


@dataclass
class Stage:
    """The result of one row of the table of passes."""

    name: str
    title: str
    summary: str
    artifact: Artifact
    seconds: float


@dataclass
class Preview:
    """What a GPU that is not here would run."""

    target: str
    stages: list[Stage] = field(default_factory=list)  # From the ATen graph on, which it shares with what runs.
    kernels: list[Kernel] = field(default_factory=list)  # They are among the graph's own, too.
    decisions: list[Decision] = field(default_factory=list)


@dataclass
class Backward:
    executable: Executable
    passed: slice  # The forward's results that are its first inputs.
    tangents: list[int]  # The forward's results whose gradients are the rest.
    calls: int = 0  # How often autograd has run this graph's backward, whole or in pieces.


@dataclass
class CompiledGraph:
    """Where `atomic` is true, a call that raises has written to none of its inputs, unless `is_the_programs`."""

    run: Run
    atomic: bool = False
    stages: list[Stage] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)
    library_calls: list[str] = field(default_factory=list)
    fallbacks: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # Why it runs eagerly, when that is no fault of ours.
    errors: list[str] = field(default_factory=list)  # Faults of ours, after which it runs eagerly.
    executable: Executable | None = None  # Present when generated code is what runs.
    backward: Backward | None = None  # Likewise, for the whole backward that was compiled last.
    preview: Preview | None = None
    has_pieces: bool = False  # Its backward has run in pieces, which are not the kernels that are shown.
    # Makes another `run`, if this one records CUDA graphs. Those hold the addresses of one module's weights.
    for_other_weights: Callable[[], Run] | None = None

    @property
    def all_stages(self) -> list[Stage]:
        return [*self.stages, *(self.preview.stages if self.preview else ())]

    @property
    def executables(self) -> list[Executable]:
        """The forward's, then the backward's, as far as they were built."""
        return [found for found in (self.executable, self.backward and self.backward.executable) if found]
