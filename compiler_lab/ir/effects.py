"""What an operator does beside computing its result.

This one record tells every stage what it may do with a node: drop it, repeat it, move it, give its operands' memory to
another, or record it in a CUDA graph.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Effects:
    writes: bool = False  # To memory or other state that is seen outside the graph.
    draws: bool = False  # Random numbers, so it moves a generator on.
    communicates: bool = False  # With other processes, which must all do so in one order.
    may_fail: bool = False  # On the values of its operands.
    waits: bool = False  # For the device, or may do. A CUDA graph cannot hold it.
    shares_memory: bool = False  # A result may be a view of an operand, so neither's memory can be reused.

    @property
    def is_pure(self) -> bool:
        """Whether it may be dropped, repeated, merged with its equal, or moved past any other."""
        return not (self.writes or self.draws or self.communicates or self.may_fail)


NONE = Effects()
UNKNOWN = Effects(writes=True, draws=True, communicates=True, may_fail=True, waits=True, shares_memory=True)
