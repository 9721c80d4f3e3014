"""A schedule says how a loop nest runs. It is a small value that rules propose, a search changes and the cache stores.

To add a knob, give it a field here, and a place in `neighbours` if the search should turn it. Then read it in
`gpu.py` or `cpu.py`.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, fields, replace
from typing import Literal

from compiler_lab.fuse.access import ordered_axes
from compiler_lab.fuse.contractions import Contractions, depth_of
from compiler_lab.ir.loops import Loop, Scalar, Store, dot, extent, volume
from compiler_lab.ir.sizes import Atom, Size, ceil_divide, hint, symbols_of
from compiler_lab.ir.strides import ALIGNMENT, row_major
from compiler_lab.ir.target import Target
from compiler_lab.prims.products import WIDEST, is_cheap

SHORTEST_DOT = 16  # The tensor cores take no shorter side.
_LONGEST_WHOLE = 128
_MOST_IN_A_BLOCK = 1 << 20  # Triton's limit.
MOST_ON_THE_STACK = 1 << 17  # Elements of one array of a C++ kernel.


@dataclass(frozen=True)
class Schedule:
    blocks: tuple[int, ...]  # For each side of the tile. On a CPU, 0 leaves a side whole.
    cut: int = 0  # If not 0, the outer axes make two sides, of which the second starts at this one.
    loads: Literal["plain", "aligned", "transposed", "tma"] = "plain"
    # On a GPU.
    warps: int = 0
    depth: int = 0  # How far a matrix product goes along its contracted axis in one step.
    band: int = 1  # Its tiles are taken a column at a time, through this many rows of them, which share operands.
    programs: int = 0  # If not 0, the grid is persistent: only so many programs run, and take its tiles in turn.
    skips: bool = True  # Whether its loop leaves out the steps that a mask makes pointless.
    stages: int = 1  # With more than one, a loop fetches its next tiles while it works on this one.
    unrolled: int = 1  # The same aim, for loads too narrow to be fetched ahead.
    wide_indices: bool = False  # 64 bits rather than 32.
    # On a CPU.
    threads_from: int = 0  # The number of points from which threads share the work.
    flipped: bool = False  # Whether the two sides change places, so that vector lanes share the first.
    lanes: int = 0  # If not 0, the innermost loop takes this many at a time, and masks those past its end.
    peels: bool = False  # Whether its borders and its last vector have loops of their own.
    staged: bool = False  # Whether each function in a chain of costly ones has a loop of its own.
    remembered: int = 0  # How many costly values of a row may be kept from one sweep to the next.
    sums: Literal["float", "parts", "double"] = "float"  # With "parts", only the innermost loop adds in float.

    @property
    def elements(self) -> int:
        return math.prod(block or 1 for block in self.blocks)

    def __str__(self) -> str:
        changed = (x.name for x in fields(self) if getattr(self, x.name) != x.default)
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in changed)


@dataclass(frozen=True)
class Side:
    """One dimension of a GPU's tile. It runs over its axes as if they were one."""

    axes: tuple[Atom, ...]
    block: int
    chunk: int = 0  # If not zero, a program takes this many rows, a block at a time.
    slack: int = 0  # If not zero, its first tile starts up to this many elements early.

    @property
    def size(self) -> Size:
        return volume(self.axes)

    @property
    def tiles(self) -> Size:
        return ceil_divide(self.size + self.slack, self.chunk or self.block)

    @property
    def is_ragged(self) -> bool:
        return bool(self.slack) or (self.chunk or self.size) % self.block != 0


def sides_of(loop: Loop, schedule: Schedule) -> list[Side]:
    """The outer axes as one side or two, and then the reduced ones if any. Or a product's rows and columns."""
    families = [loop.outer[: schedule.cut], loop.outer[schedule.cut :]] if schedule.cut else [loop.outer]
    families += [loop.reduced] * bool(loop.reduced)
    if loop.contractions() and (placement := Contractions(loop).placement()):
        families = [list(placement.rows), list(placement.columns)]
    sides = [Side(tuple(axes), block) for axes, block in zip(families, schedule.blocks, strict=True)]
    if chunk_axes := loop.chunk_axes():
        sides[0] = replace(sides[0], chunk=hint(volume(chunk_axes)))
    if schedule.loads == "aligned":  # Each row's tiles start at the aligned place before it.
        sides[-1] = replace(sides[-1], slack=ALIGNMENT - 1)
    return sides


def contracted_side(nest: Scalar, schedule: Schedule) -> Side:
    """Without the tensor cores, a step is written out term by term, so it is short.

    A short product inside another is taken whole, since Triton fetches ahead only in an innermost loop. So is
    one in thirds that several kernels may compute, since they must all round it alike.
    """
    is_plain = nest.kind == "contract" and nest.detail.dtype.itemsize == 4 and not nest.detail.in_thirds
    whole = power_of_two(hint(extent(nest.contracted)))
    is_shared = nest.kind == "contract" and nest.detail.in_thirds and is_cheap(nest.node)
    is_whole = is_shared or (depth_of(nest.contracted) and whole <= _LONGEST_WHOLE)
    depth = whole if is_whole else min(schedule.depth, whole)
    return Side((nest.contracted,), SHORTEST_DOT if is_plain else max(depth, SHORTEST_DOT))


def is_a_stream(item: Scalar | Store, loop: Loop) -> bool:
    """Whether it is a plain load or store that goes through all the rows, which lie end to end."""
    is_plain = not item.combine and item.buffer if isinstance(item, Store) else item.kind == "load" and not item.mask
    axes = (*loop.outer, *loop.reduced)
    return bool(is_plain) and item.index == dot([x.expr for x in axes], row_major([extent(x) for x in axes]))


def refusal(loop: Loop, schedule: Schedule, target: Target) -> str | None:
    """Why the loop cannot run with this schedule. How much shared memory it needs is known only once it is built."""
    expected = 2 if loop.contractions() else 1 + bool(schedule.cut) + bool(loop.reduced)
    if not 0 <= schedule.cut < max(len(loop.outer), 1) or (schedule.cut and loop.reduced):
        return "only the outer axes of a loop that reduces nothing can be cut in two"
    if len(schedule.blocks) != expected:
        return f"its tile has {expected} sides"
    if schedule.programs < 0 or ((schedule.programs or schedule.loads == "tma") and not schedule.depth):
        return "only a matrix product has a persistent grid, of one program or more, or loads by TMA"
    if schedule.loads == "tma" and not target.has_tma:
        return "only sm_90 loads by TMA"
    return (_refusal_on_a_cpu if target.language == "cpp" else _refusal_on_a_gpu)(loop, schedule)


def _refusal_on_a_cpu(loop: Loop, schedule: Schedule) -> str | None:
    length = volume(loop.reduced)
    if min(schedule.blocks) < 0 or schedule.elements > MOST_ON_THE_STACK:
        return f"a block has from 0 to {MOST_ON_THE_STACK} elements, which must fit on the stack"
    if schedule.cut and 0 in schedule.blocks:
        return "a tile with two sides needs both cut into blocks"
    has_short_rows = len(loop.reduced) == 1 and isinstance(length, int) and schedule.blocks[0]
    has_short_rows = has_short_rows and hint(length) * schedule.blocks[0] <= MOST_ON_THE_STACK // 8
    if not schedule.cut and (schedule.flipped or (schedule.loads == "transposed" and not has_short_rows)):
        return "only a tile with two sides, or a block of short rows, can be transposed"
    if loop.reduced and schedule.blocks[-1]:
        return "a row is swept whole"
    if any(schedule.blocks) and (loop.chunk_axes() or ordered_axes(loop)):
        return "points that write to one address must keep their order"
    if schedule.sums == "parts" and (schedule.lanes or (loop.reduced and schedule.blocks[0])):
        return "lanes that each keep a running result have no parts to add"
    if schedule.remembered and not (isinstance(length, int) and length * schedule.elements <= MOST_ON_THE_STACK):
        return "values are remembered only for rows that are known to fit on the stack"
    if schedule.lanes:
        if schedule.lanes.bit_count() != 1 or schedule.lanes > 256 or any(x % schedule.lanes for x in schedule.blocks):
            return "lanes come in powers of two up to 256, and a block is a multiple of them"
        is_along_rows = loop.reduced and not schedule.blocks[0]
        if ordered_axes(loop) - {*loop.chunk_axes()} or (is_along_rows and not all(map(_can_share, loop.scalars))):
            return "what has to be done in order cannot be shared among lanes"
    return None


def has_symbols(loop: Loop) -> bool:
    lengths = (*map(extent, (*loop.outer, *loop.reduced)), *(x.index for x in loop.indexed()))
    return any(atom.high is None for length in lengths for atom in symbols_of(length)) or any(
        not isinstance(extent(x.contracted), int) for x in loop.contractions()
    )


def _can_share(scalar: Scalar) -> bool:
    return scalar.kind != "scan" and (scalar.kind != "reduce" or bool(scalar.detail.kind))


def _refusal_on_a_gpu(loop: Loop, schedule: Schedule) -> str | None:
    if not all(number > 0 and number.bit_count() == 1 for number in (*schedule.blocks, schedule.warps)):
        return "Triton takes only powers of two, for the sides of a tile and for warps"
    if schedule.elements > _MOST_IN_A_BLOCK or schedule.warps > 32:
        return f"Triton takes at most {_MOST_IN_A_BLOCK} elements in a tile, and 32 warps"
    sides = sides_of(loop, schedule)
    if loop.contractions():
        if min(*schedule.blocks, schedule.depth) < SHORTEST_DOT or schedule.depth.bit_count() != 1:
            return f"the sides and the depth of a matrix product's tile are powers of two, from {SHORTEST_DOT} up"
        if schedule.band < 1:
            return "a band has at least one row of tiles"
        if schedule.cut or schedule.loads not in ("plain", "tma"):
            return "a matrix product has its own rows and columns, and plain loads or TMA"
        if schedule.loads == "tma" and (max(*schedule.blocks, schedule.depth) > WIDEST or has_symbols(loop)):
            return f"TMA needs fixed sizes, and fetches at most {WIDEST} elements along a side"
    if sides[0].chunk and sides[-1].tiles != 1:
        return "a kernel that also sums columns must hold each row whole"
    if schedule.loads == "aligned" and sides[-1].block < ALIGNMENT:
        return f"aligned loads take at least {ALIGNMENT} elements of a row at a time"
    if schedule.loads == "aligned":
        is_regular = isinstance(sides[-1].size, int) and volume((*loop.outer, *loop.reduced)) % ALIGNMENT == 0
        if len(sides) != 2 or sides[0].chunk or sides[0].block != 1 or sides[-1].tiles == 1 or not is_regular:
            return (
                f"aligned loads need one row at a time, in several tiles, and a multiple of {ALIGNMENT} elements in all"
            )
    return None


def halved(schedule: Schedule) -> Schedule:
    longest = schedule.blocks.index(max(schedule.blocks))
    return replace(schedule, blocks=tuple(block >> (n == longest) for n, block in enumerate(schedule.blocks)))


def neighbours(loop: Loop, schedule: Schedule, target: Target) -> list[Schedule]:
    """On a GPU, the sensible schedules that have a side, the warps or both doubled or halved.

    A matrix product also has its depth, its stages, its loads and the persistence of its grid turned.
    """
    found = []
    for side, with_warps in itertools.product((None, *range(len(schedule.blocks))), (False, True)):
        for factor in (2, 0.5) if side is not None or with_warps else ():
            blocks = tuple(int(block * factor) if n == side else block for n, block in enumerate(schedule.blocks))
            found.append(replace(schedule, blocks=blocks, warps=int(schedule.warps * (factor if with_warps else 1))))
    if schedule.depth:
        found += [replace(schedule, depth=depth) for depth in (schedule.depth * 2, schedule.depth // 2)]
        found += [replace(schedule, stages=schedule.stages + more) for more in (1, -1) if schedule.stages > 1]
        found += [replace(schedule, loads="tma" if schedule.loads == "plain" else "plain")]
        found += [replace(schedule, programs=n * target.processors) for n in range(3)]
    return [x for x in found if x != schedule and not refusal(loop, x, target) and _is_sensible(loop, x)]


def _is_sensible(loop: Loop, schedule: Schedule) -> bool:
    sides, least = sides_of(loop, schedule), SHORTEST_DOT if schedule.depth else 1
    fits = all(side.block <= max(power_of_two(side.chunk or hint(side.size)), least) for side in sides)
    fits &= not schedule.depth or any(contracted_side(x, schedule).block == schedule.depth for x in loop.contractions())
    return fits and 32 * schedule.warps <= schedule.elements <= min(4096 * schedule.warps, 1 << 15)


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()
