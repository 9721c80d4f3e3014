"""The record of why the compiler did, or did not, do something."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Decision:
    outcome: Literal["fused", "not fused", "stored", "saved", "recomputed", "rewritten"]
    rule: str  # The name of the rule that decided.
    nodes: tuple[str, ...]  # Ids of the prims that it is about.
    reason: str  # One sentence, with its figures.
    bytes_saved: int = 0
