"""A generated kernel: its source, and what each line of it came from."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

import torch

from compiler_lab.ir.listing import Line, Listing
from compiler_lab.ir.origin import Origin
from compiler_lab.ir.sizes import Size
from compiler_lab.tile.schedule import Schedule


@dataclass(eq=False)
class Kernel:
    """One distinct piece of generated code. Repeated layers launch the same kernel many times."""

    name: str
    language: Literal["triton", "cpp"]
    text: tuple[Line, ...]
    groups: list[str] = field(default_factory=list)  # Ids of the fusion groups that launch it.
    origins: list[Origin] = field(default_factory=list)  # Of every operation in any of those groups.
    phase: Literal["forward", "backward"] = "forward"
    runs: bool = True  # False for Triton made for an absent GPU, and for what could not be built.
    target: str = "cpu"  # Or a GPU architecture such as "sm_90".
    assembly: dict[str, str] = field(default_factory=dict)  # "ttir", "ttgir" and "ptx", once Triton is built.
    structure: str = ""  # A hash of the loops that it was generated from, in which no name plays a part.
    # For each prim in its text, those that take its place in the later groups: their ids, with their origins.
    twins: dict[str, dict[str, Origin]] = field(default_factory=dict)

    # What the runtime needs. Its parameters are the pointers, then the sizes.
    helpers: tuple[str, ...] = ()  # With `body`, the source in pieces, so that kernels can be built together.
    body: str = ""
    pointers: tuple[torch.dtype, ...] = ()
    sizes: tuple[Size, ...] = ()
    programs: Size = 1
    warps: int = 0
    schedule: Schedule | None = None
    without_tma: str = ""  # If it loads by TMA: the source that runs instead where an address is not aligned.
    problems: tuple[str, ...] = ()  # What it checks for.

    def become(self, other: Kernel) -> None:
        """Take the code of the same kernel under another schedule."""
        for name in ("text", "helpers", "body", "sizes", "programs", "warps", "schedule", "without_tma"):
            setattr(self, name, getattr(other, name))

    @property
    def source(self) -> str:
        return "".join(f"{line.text}\n" for line in self.text)

    @property
    def lines(self) -> set[tuple[str, int]]:
        return {line for origin in self.origins for line in origin.lines}

    def listing(self) -> Listing:
        lines = tuple(line.for_every_use(self.twins) for line in self.text)
        return Listing("python" if self.language == "triton" else "cpp", lines)
