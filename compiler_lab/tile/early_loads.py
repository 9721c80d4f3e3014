"""The loads that a kernel makes while the one before it still runs.

In a batch, a kernel starts early and waits for its turn. An input is read before anything overwrites it, so weights
can be on their way into registers meanwhile. That keeps memory busy during the short kernels between products.
"""

from __future__ import annotations

from compiler_lab.fuse.loops import Nest
from compiler_lab.ir.loops import volume
from compiler_lab.ir.sizes import hint
from compiler_lab.ir.target import Target
from compiler_lab.tile.proposals import multiplied

RULE = "early-loads"
REASON = "It loads the graph's inputs before it waits for the kernel before it, and so while that still runs."

_FROM_PLACES = ("constant", "index", "test", "apply")
_MOST = 6  # Loads. All are held in registers at once.
_AT_ONCE = 4096  # Points that a processor surely works on at once. Only the first programs can start early.


def mark(nest: Nest, target: Target) -> None:
    """All its uses share one kernel, so a load must be of an input in each. A row that is swept loads none early."""
    loop, uses = nest.loop, list(nest.uses.values())
    is_short = hint(volume((*loop.outer, *loop.reduced))) <= _AT_ONCE * target.processors
    if not target.overlaps_kernels or loop.contractions() or not (is_short or multiplied(loop, target)):
        return
    loads = [n for n, x in enumerate(loop.scalars) if x.kind == "load"]
    steady = [n for n in loads if all(use.scalars[n].detail.role == "input" for use in uses)]
    early = [n for n in steady if all(x.kind in _FROM_PLACES for x in loop.needed_for([loop.scalars[n]]))]
    if len(steady) < len(loads) and len(early) <= _MOST:
        for use in uses:
            use.early = tuple(early)
