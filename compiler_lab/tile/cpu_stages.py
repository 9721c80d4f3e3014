"""What a CPU kernel computes apart from the rest, and passes on in an array on the stack.

One statement that has no vector form makes the C++ compiler take a whole loop an element at a time. A scan is such a
statement, and so may be a load that does not walk memory. Those get loops of their own, as do the links of a
chain of costly functions.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

import torch

from compiler_lab.fuse.phases import Phase, Phases, used_by
from compiler_lab.ir.loops import Buffer, Loop, Scalar, Store, stride_along
from compiler_lab.ir.sizes import Atom, hint, symbols_of
from compiler_lab.prims.elementwise import HEAVY
from compiler_lab.tile.cpu_borders import Middle

MOST_TRANSPOSED = 4  # Tiles on the stack at once.
_INSTRUCTIONS = ("div", "quick_div", "sqrt", "rsqrt")  # Costly, but only one or two each.
_SHUFFLED = (-1, 1, 2, 3, 4)  # Steps between the lanes.


def is_heavy(scalar: Scalar) -> bool:
    return scalar.kind == "apply" and scalar.detail.cost >= HEAVY


def buffer_of(access: Scalar | Store) -> Buffer:
    buffer = access.buffer if isinstance(access, Store) else access.detail
    assert buffer is not None
    return buffer


def positions_of(access: Scalar | Store) -> tuple[Scalar, ...]:
    return access.positions if isinstance(access, Store) else access.operands


def can_transpose(access: Scalar | Store, down: Atom, across: Atom) -> bool:
    """Whether a tile of it is a plain block of memory that runs down."""
    if isinstance(access, Store):
        is_plain = access.buffer is not None and not access.combine and not access.positions
        is_a_copy = is_plain and buffer_of(access).type.dtype == access.value.dtype
    else:
        is_a_copy = access.kind == "load" and not access.uses
    return is_a_copy and stride_along(access.index, down) == 1 and hint(stride_along(access.index, across) or 0) > 2


def changing(loop: Loop, along: Atom) -> set[Scalar]:
    """The scalars that differ from one lane to the next, in a loop along that axis."""
    found: set[Scalar] = set()
    for x in loop.scalars:
        is_finished = x.kind == "reduce" and along in loop.reduced
        if not is_finished and (along in symbols_of(x.index) or x.kind == "scan" or not found.isdisjoint(x.uses)):
            found.add(x)
    return found


def irregular(loop: Loop, along: Atom, middle: Middle | None = None) -> set[Scalar | Store]:
    """The loads and stores that are not one whole vector, or one number for all lanes.

    Narrow numbers count too. To fill a vector with them, the compiler would take several of everything else.
    """
    varying, found = changing(loop, along), set[Scalar | Store]()
    for item in loop.indexed():
        if item.buffer if isinstance(item, Store) else item.kind == "load":
            step = stride_along(middle.simplified(item.index) if middle else item.index, along)
            is_narrow = step != 0 and buffer_of(item).type.dtype.itemsize < 4
            is_masked_alone = step == 0 and getattr(item, "mask", None) in varying
            if step not in (0, 1) or is_narrow or is_masked_alone or not varying.isdisjoint(positions_of(item)):
                found.add(item)
    return found


def is_hard(loads: Iterable[Scalar | Store], along: Atom) -> bool:
    """Whether one of these irregular loads is beyond what the C++ compiler shuffles into vectors by itself."""
    return any(x.uses or stride_along(x.index, along) not in _SHUFFLED for x in loads)


def needed(scalars: Sequence[Scalar], results: Iterable[Scalar], known: Collection[Scalar] = ()) -> list[Scalar]:
    wanted = set(results)
    for scalar in reversed(scalars):
        if scalar in wanted and scalar not in known:
            wanted.update(scalar.uses)
    return [x for x in scalars if x in wanted and x not in known]


def fetched_first(
    scalars: Sequence[Scalar], results: Iterable[Scalar], loads: Collection[Scalar | Store], along: Atom
) -> list[Scalar]:
    """What is made cheaply of those loads, and is then needed by costly work or as a result.

    Narrow numbers that walk memory are only widened, since what is made of them can take whole vectors.
    """
    early, late = set[Scalar](), set[Scalar]()
    walking = {x for x in scalars if x in loads and not x.uses and stride_along(x.index, along) == 1}
    for x in scalars:
        if is_heavy(x) or x.kind == "scan" or any(y in late or y in walking for y in x.uses):
            late.add(x)
        elif x in loads or not early.isdisjoint(x.uses):
            early.add(x)
    passed = early & {*results, *used_by(late)}
    remade = {x for x in passed if x.kind == "apply" and passed.issuperset(early.intersection(x.uses))}
    return [x for x in scalars if x in passed - remade and x.kind != "position"]


def depths(scalars: Sequence[Scalar]) -> dict[Scalar, int]:
    """For each, the longest chain of transcendental functions that ends there. A scan counts as being in one."""
    found: dict[Scalar, int] = {}
    for x in scalars:
        before = max((found.get(y, 0) for y in x.uses), default=0)
        found[x] = max(before + (is_heavy(x) and x.detail.name not in _INSTRUCTIONS), x.kind == "scan")
    return found


def links(scalars: Sequence[Scalar], results: Collection[Scalar], fetched: Iterable[Scalar]) -> list[list[Scalar]]:
    """What each link of such a chain, but for the last, passes on.

    A processor overlaps the turns of a loop only as far as it can look ahead, which is less than two such functions.
    """
    depth, known, found = depths(scalars), set(fetched), []
    if any(depth[x] and x.kind == "position" for x in scalars):
        return []
    for number in range(1, max(depth.values(), default=0)):
        work = needed(scalars, [x for x in scalars if depth[x] == number], known)
        made = {x for x in work if depth[x] or (x.kind == "apply" and x.dtype.is_floating_point)}
        later = {*results, *used_by(needed(scalars, results, known | made))}
        found.append([x for x in work if x in made and x in later])
        known.update(found[-1])
    return found


def costly_values(scalars: Sequence[Scalar], stores: Iterable[Store]) -> list[Scalar]:
    values = dict.fromkeys(x.value for x in stores if x.value.kind == "apply")
    return [x for x in values if any(map(is_heavy, needed(scalars, [x])))]


def around_scans(body: list[Scalar]) -> list[list[Scalar]]:
    """The sweeps for a row that is scanned. Costly work before or after a scan has its own."""
    if not any(map(is_heavy, body)) or any(x.kind == "position" for x in body):
        return [body]
    numbers: dict[Scalar, int] = {}  # Odd for scans.
    for x in body:
        latest = max((numbers.get(y, 0) for y in x.uses), default=0)
        numbers[x] = latest + (latest % 2 != (x.kind == "scan"))
    return [[x for x in body if numbers[x] == number] for number in sorted(set(numbers.values()))]


def worth_keeping(
    phases: Phases,
    body: list[Scalar],
    kept: list[Scalar],
    later: list[Phase],
    along: Atom,
    awkward: Collection[Scalar | Store],
) -> list[Scalar]:
    """The costly values of this sweep that a later one would compute again."""
    varying, costly = changing(phases.loop, along), list[Scalar]()
    for x in body:
        is_dear = (
            is_heavy(x) or (x in awkward and x.detail.type.dtype.itemsize >= 4) or any(y in costly for y in x.uses)
        )
        if is_dear and x in varying and x.kind != "position" and x.dtype != torch.bool:
            costly.append(x)
    again = set[Scalar]()
    for phase in later:
        again.update(used_by([*phases.sweep(phase, kept + costly), *phase.reductions, *phase.stores]))
    return [x for x in costly if x in again]
