"""Which way a loop's loads and stores run through memory."""

from __future__ import annotations

from compiler_lab.fuse.phases import varying_along
from compiler_lab.ir import sizes
from compiler_lab.ir.loops import Loop, Scalar, average_step, extent, stride_along, volume
from compiler_lab.ir.sizes import Atom, Size
from compiler_lab.prims.elementwise import mul

LONGEST_COLUMN = 512  # That a GPU's tile holds whole.


def weighted_accesses(loop: Loop) -> list[tuple[Size, int]]:
    """Each address, with roughly the bytes that it touches."""
    weighted = []
    for buffer, address in loop.accesses():
        points = sizes.hint(volume(atom for atom in sizes.symbols_of(address) if atom.high is not None))
        weighted.append((address, min(points * buffer.type.dtype.itemsize, buffer.type.bytes)))
    return weighted


def transposed_axis(loop: Loop, least_share: float = 1 / 8) -> Atom | None:
    """Another outer axis that this share of the traffic would like innermost. The loop is then tiled."""
    if loop.reduced or len(loop.outer) < 2:
        return None
    total = sum(weight for _, weight in weighted_accesses(loop))
    jumping = [(a, weight) for a, weight in weighted_accesses(loop) if average_step(a, loop.outer[-1]) > 2]
    gain = {x: sum(weight for a, weight in jumping if average_step(a, x) == 1) for x in loop.outer[:-1]}
    best = max(gain, key=gain.__getitem__)
    return best if gain[best] > least_share * total and all(not store.positions for store in loop.stores) else None


def short_axis(loop: Loop) -> Atom | None:
    """One that runs along memory and is far too short for a vector, as an image's three channels are."""
    if loop.reduced or len(loop.outer) < 2 or ordered_axes(loop):
        return None
    candidates = (loop.outer[-1], transposed_axis(loop))
    return next((x for x in candidates if x and is_tiny(x)), None)


def is_tiny(along: Atom) -> bool:
    return isinstance(length := extent(along), int) and length <= 4


def reduces_columns(loop: Loop) -> bool:
    """Whether memory runs along an outer axis rather than along what is reduced.

    What is touched once for each row does not count, however large, as the result of all pairwise distances is.
    """
    if not (loop.outer and loop.reduced) or loop.chunk_axes():
        return False
    picked = (x.index for x in varying_along(loop, loop.reduced) if x.kind == "position")  # As rows of a table are.
    moving = set(loop.reduced).union(*map(sizes.symbols_of, picked))
    swept = [(a, weight) for a, weight in weighted_accesses(loop) if not sizes.symbols_of(a).isdisjoint(moving)]
    across, along = (
        sum(weight for address, weight in swept if 0 < average_step(address, innermost) <= 2)
        for innermost in (loop.outer[-1], loop.reduced[-1])
    )
    return across > along or (not along and any(average_step(address, loop.reduced[-1]) > 2 for address, _ in swept))


def ordered_axes(loop: Loop) -> set[Atom]:
    """Those along which two points of a scatter may write to one address, and so must take turns."""

    def keeps_apart(address: Size, along: Atom) -> bool:
        if not (stride := stride_along(address, along)) or not sizes.surely_nonnegative(stride):
            return False
        _, inner = sizes.split(address - stride * along.expr, stride * extent(along))
        return sizes.surely_within(inner, stride)

    scatters = [store.index for store in loop.stores if store.positions or store.combine]
    return {x for x in loop.outer if not all(keeps_apart(address, x) for address in scatters)}


def is_wide(load: Scalar) -> bool:
    """Whether it can go 16 bytes at a time."""
    unit = 16 // load.detail.type.dtype.itemsize
    along = [x for x in sizes.symbols_of(load.index) if x.high is not None and stride_along(load.index, x) == 1]
    return any(extent(x) % unit == 0 and sizes.substitute(load.index, {x: 0}) % unit == 0 for x in along)


def has_packed_weights(loop: Loop) -> bool:
    """Whether most of what a product reads is integers, which it has to unpack."""
    largest = max((x.detail.type for x in loop.scalars if x.kind == "load"), key=lambda x: x.bytes, default=None)
    multiplies = any(x.kind == "contract" or (x.kind == "reduce" and x.operands[0].detail is mul) for x in loop.scalars)
    return multiplies and largest is not None and not largest.dtype.is_floating_point
