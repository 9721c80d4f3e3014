"""Merging loop nests into kernels, by the bytes that each merge saves.

A nest is offered to those that write what it reads (vertical fusion), those that read the same elements
(horizontal fusion) and, if it is tiny, to others of its shape, to save a launch. Each answer is recorded.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

from compiler_lab.fuse import absorbing, axes, column_sums, contractions, products
from compiler_lab.fuse.inline import Member
from compiler_lab.fuse.layout import cross
from compiler_lab.fuse.order import Dependences
from compiler_lab.fuse.steps import Group, Step
from compiler_lab.fuse.storage import is_serial
from compiler_lab.ir.decisions import Decision
from compiler_lab.ir.loops import Buffer, Loop, dot, extent, stride_along, volume
from compiler_lab.ir.printer import bytes_text
from compiler_lab.ir.sizes import Size, hint, symbols_of
from compiler_lab.ir.strides import row_major
from compiler_lab.ir.target import Target
from compiler_lab.prims import structure as s
from compiler_lab.prims.elementwise import HEAVY
from compiler_lab.simplify.column_sums import RULE as ROWS_AND_COLUMNS

_MOST_MEMBERS = 48
_MOST_BUFFERS = 64
_LONG_CHAIN = 16  # Stored values that a kernel makes and reads itself.
_FURTHEST_SIBLING = 32  # In steps. Pulling a large nest further forward keeps its result in memory too long.
_MOST_SIBLINGS_TRIED = 8
_MOST_LOADS_INTO_COLUMNS = 8


class Joined(NamedTuple):
    group: Group
    reason: str
    bytes_saved: int
    rule: str = "fusion"


@dataclass(frozen=True)
class Fuser:
    target_of: Callable[[Any], Target]
    sums_columns: bool  # Whether a sum down columns may join a reduction along rows.
    loop_of: Callable[[Group], Loop]
    estimate: products.Estimate

    def join(self, order: Dependences, first: int, second: int) -> Joined | str:
        """The two groups as one, or else why they cannot be. This is the only test, and "Why not fused?" uses it."""
        a, b = order.steps[first], order.steps[second]
        assert isinstance(a, Group) and isinstance(b, Group)
        if between := order.between(first, second) or order.between(second, first):
            return f"{name_of(between)} has to run between them"
        for rows, other in ((a, b), (b, a)):
            if (inside := absorbing.absorbed(rows, other)) and not contractions.obstacle(self._loop(inside)):
                shared = set(rows.reads).intersection(other.reads)
                return Joined(inside, absorbing.REASON, sum(buffer.type.bytes for buffer in shared))
            if (scatter := self._by_rows(other, rows)) and not isinstance(both := merge(rows, scatter), str):
                return Joined(*both)
        outcome = _too_heavy(a, b, self.target_of) or merge(a, b)
        if a.products or b.products:
            return outcome if isinstance(outcome, str) else self._misfit(outcome[0], a, b) or Joined(*outcome)
        if not isinstance(outcome, str) and _transposes_without_tiles(a, b, outcome[0]):
            return (
                "they walk memory in different directions, and a CPU transposes quickly only in a kernel that has tiles"
            )
        if (
            isinstance(outcome, str)
            and self.sums_columns
            and (transposed := _with_column_sums(a, b, self.target_of(a.device)))
        ):
            return Joined(*transposed, ROWS_AND_COLUMNS)
        return outcome if isinstance(outcome, str) else Joined(*outcome)

    def _by_rows(self, scatter: Group, rows: Group) -> Group | None:
        """On a GPU, scatters that add whole rows, on the axes of a reduction along such rows."""
        every = [*rows.outer, *rows.reduced]
        if len(rows.reduced) != 1 or not all(map(_adds, scatter.members)) or rows.products or scatter.reduced:
            return None
        is_alike = list(map(extent, scatter.outer)) == list(map(extent, every))
        if self.target_of(rows.device).language != "triton" or not is_alike:
            return None
        values = {old: new.expr for old, new in zip(scatter.outer, every, strict=True)}
        moved = scatter.renumbered(rows.outer, rows.reduced, values)
        loop = self._loop(moved)
        return moved if all(stride_along(x.index, loop.reduced[0]) == 1 for x in loop.stores) else None

    def _misfit(self, joined: Group, a: Group, b: Group) -> str | None:
        """Why a group with a matrix product cannot, or should not, be one kernel."""
        target = self.target_of(joined.device)
        return contractions.obstacle(self._loop(joined)) or products.too_slow(
            joined, (a, b), target, lambda x: self.estimate(self._loop(x), target)
        )

    def _loop(self, group: Group) -> Loop:
        return self.loop_of(replace(group, stored=group.writes))


def fuse_nests(steps: list[Step], fuser: Fuser, log: list[Decision]) -> list[Step]:
    """By gain, a recurrence fills a kernel by itself. In the program's order, each step's readers join it too."""
    tries = [(_fuse(steps, fuser, own := list[Decision](), by_gain=True), own)]
    if any(isinstance(step, Group) and _is_a_long_chain(step) for step in tries[0][0]):
        tries.append((_fuse(steps, fuser, own := list[Decision](), by_gain=False), own))
    fused, decisions = min(tries, key=lambda each: len(each[0]))
    log += decisions
    return fused


def _is_a_long_chain(group: Group) -> bool:
    return len(group.elements.keys() & group.writes) >= _LONG_CHAIN


def _fuse(steps: list[Step], fuser: Fuser, log: list[Decision], by_gain: bool) -> list[Step]:
    order = Dependences(steps)
    refusals: dict[frozenset[Step], Decision] = {}

    def accept_any(offers: list[tuple[int, int]]) -> bool:
        before = len(order.steps)
        for offer in offers:
            first, second = sorted(map(order.owner, offer))
            pair = frozenset((order.steps[first], order.steps[second]))
            if first != second and pair not in refusals:
                merged, decision = _try(order, first, second, fuser)
                if merged:
                    order.merge(first, second, merged)
                    log.append(decision)
                else:
                    refusals[pair] = decision
        return len(order.steps) < before

    offers = _sharing_buffers(steps, order)
    if not by_gain:  # Those that pass a value on come first.
        offers.sort(key=lambda pair: (set(steps[pair[0]].writes).isdisjoint(steps[pair[1]].reads), pair))
    while accept_any(offers):  # One merge can clear the way for another that was refused.
        pass
    while accept_any(_tiny_and_alike(order, fuser.target_of)):
        pass
    final = set(order.steps.values())
    log += [decision for pair, decision in refusals.items() if pair <= final]
    return order.in_order()


def _sharing_buffers(steps: list[Step], order: Dependences) -> list[tuple[int, int]]:
    """Pairs of nests with a buffer in common, those with the most to gain first."""
    readers: dict[Buffer, list[int]] = defaultdict(list)
    gains: dict[tuple[int, int], int] = defaultdict(int)
    for position, step in enumerate(steps):
        for buffer in step.reads if isinstance(step, Group) else ():
            for writer in order.writers[buffer]:
                if writer < position and isinstance(steps[writer], Group):
                    gains[writer, position] += 2 * buffer.type.bytes  # The write may go too.
            for sibling in readers[buffer][-_MOST_SIBLINGS_TRIED:]:
                if position - sibling <= _FURTHEST_SIBLING:
                    gains[sibling, position] += buffer.type.bytes
            readers[buffer].append(position)
    return sorted(gains, key=lambda pair: -gains[pair])


def _tiny_and_alike(order: Dependences, target_of: Callable[[Any], Target]) -> list[tuple[int, int]]:
    """Only groups that wait for the same step, or that follow each other, so that batching never delays anything."""
    shapes = {position: _shape_if_tiny(step, target_of) for position, step in order.steps.items()}
    alike: dict[Any, list[int]] = defaultdict(list)
    for position, step in order.steps.items():
        if isinstance(step, Group) and shapes[position]:
            batch = step.members[0].buffer if _is_one_element(step) else order.waits_for(position)
            alike[shapes[position], batch].append(position)
    neighbours = [(a, b) for a, b in pairwise(shapes) if shapes[a] == shapes[b] and shapes[a] and shapes[a][1] != 1]
    return [*(pair for positions in alike.values() for pair in pairwise(positions)), *neighbours]


def _shape_if_tiny(step: Step, target_of: Callable[[Any], Target]) -> Any:
    if not isinstance(step, Group) or step.products:
        return None
    outer, reduced = volume(step.outer), volume(step.reduced)
    return (step.device, outer, reduced) if hint(outer * reduced) * 4 < target_of(step.device).launch_bytes else None


def _try(order: Dependences, first: int, second: int, fuser: Fuser) -> tuple[Group | None, Decision]:
    a, b = order.steps[first], order.steps[second]
    assert isinstance(a, Group) and isinstance(b, Group)
    nodes = (a.members[-1].node.id, b.members[-1].node.id)
    if isinstance(outcome := fuser.join(order, first, second), str):
        return None, Decision("not fused", "fusion", nodes, f"{name_of(a)} and {name_of(b)} stay apart: {outcome}.")
    reason = f"{name_of(b)} joins {name_of(a)}: {outcome.reason}."
    return outcome.group, Decision("fused", outcome.rule, nodes, reason, outcome.bytes_saved)


def _with_column_sums(a: Group, b: Group, target: Target) -> tuple[Group, str, int] | None:
    for rows, columns in ((a, b), (b, a)):
        if (transposed := column_sums.transposed(columns, rows, target)) and not isinstance(
            outcome := merge(rows, transposed), str
        ):
            return outcome
    return None


def _transposes_without_tiles(a: Group, b: Group, merged: Group) -> bool:
    def is_crossed(group: Group) -> bool:
        return cross(group.walks, (*group.outer, *group.reduced))

    untiled = [x for x in (a, b) if x.reduced or any(member.copies for member in x.members)]
    return bool(untiled) and is_crossed(merged) and not any(map(is_crossed, untiled))


def _too_heavy(a: Group, b: Group, target_of: Callable[[Any], Target]) -> str | None:
    for other, scan in ((a, b), (b, a)):
        is_costly = any(getattr(node.op, "cost", 0) >= HEAVY for node in other.nodes)
        if is_costly and any(is_serial(member.node, target_of) for member in scan.members):
            return "a CPU takes so long a scan an element at a time, and would then take the costly work that way too"
    for other, columns in ((a, b), (b, a)) if target_of(a.device).language == "triton" else ():
        loads = sum(map(len, other.elements.values()))
        if not other.reduced and loads > _MOST_LOADS_INTO_COLUMNS and column_sums.is_column_sum(columns):
            return f"a sum down columns runs too few threads to hide {loads} loads for each element"
        most_of_one = max(map(len, other.elements.values()), default=0)
        if not other.reduced and columns.reduced and most_of_one > _MOST_LOADS_INTO_COLUMNS:
            return f"a reduction has too few registers for {loads} loads of each element"
    return None


def name_of(step: Step) -> str:
    """As in the listings, and in the user's words, such as "`scores` (matmul, a library call)"."""
    node = step.members[-1].node if isinstance(step, Group) else step.node
    call = "" if isinstance(step, Group) else "a library call" if node.op.library else "a fallback"
    about = ", ".join(filter(None, [node.origin.operation * (node.origin.operation != node.label), call]))
    return f"`{node.name}` ({about})" if about else f"`{node.name}`"


def merge(a: Group, b: Group) -> tuple[Group, str, int] | str:
    """One group that does the work of both, why that pays and the bytes it saves. Or else why there is none."""
    if set(b.writes) & set(a.reads):
        a, b = b, a
    if problem := _forbidden(a, b):
        return problem
    passed = [buffer for buffer in a.writes if buffer in b.elements]
    shared = [buffer for buffer in a.reads if buffer in b.elements]
    meetings: list[Any] = sorted(passed or shared, key=lambda buffer: -buffer.type.bytes) or [None]
    if _scatters(a) or _scatters(b):  # Its loops keep their order, so they must be the same already.
        meetings = [None]
    if passed and not b.reduced and len(b.elements[meetings[0]]) == 1:
        b = axes.forwards(b, _element(b, meetings[0]))
    # Two products may read one operand in ways that say nothing of their own axes.
    for meeting in meetings if a.products and b.products else meetings[:1]:
        if not isinstance(aligned := axes.align(a, b, _element(a, meeting), _element(b, meeting)), str):
            break
    if isinstance(aligned, str):
        return aligned
    if any(member.node.op is s.scan for member in (*a.members, *b.members)) and len(aligned[0].reduced) > 1:
        return "a scan has to stay one loop"
    a, b = aligned
    for buffer in passed:
        if b.elements[buffer] != {_element(a, buffer)}:
            return f"an element of {buffer} is read at another point of the loops than the one that makes it"
    shared = [buffer for buffer in shared if a.elements[buffer] & b.elements[buffer]]
    if meeting and not passed and not shared:
        return f"they read different elements of {meeting}, so no traffic is saved"

    merged = a.followed_by(b)
    if len(column_sums.chunk_axes(merged)) > 1:
        return "they sum their columns over different chunks of rows"
    saved = sum(buffer.type.bytes for buffer in passed + shared)
    if passed:
        return merged, f"{_names(passed)} is used where it is made, which saves reading {bytes_text(saved)}", saved
    if shared:
        return merged, f"both read {_names(shared)}, and reading it once saves {bytes_text(saved)}", saved
    return merged, "both are so small that a launch costs more than their work", 0


def _forbidden(a: Group, b: Group) -> str | None:
    if a.device != b.device:
        return "they run on different devices"
    if _is_one_element(a) != _is_one_element(b):
        return "single elements of a concat are written together, so that the kernels before them stay alike"
    if (_scatters(a) or _scatters(b)) and not _add_to_separate_buffers(a, b):
        return "a scatter writes to places that depend on data, so it joins only others that add, or their rows' sums"
    if any(member.role == "part" and member.buffer in b.elements for member in a.members):
        return "a concat of many parts is written by several kernels"
    if any(member.role == "columns" and member.buffer in b.elements for member in a.members):
        return "a sum down columns is not complete until the last row of its chunk"
    if len(a.members) + len(b.members) > _MOST_MEMBERS or len({*a.elements, *b.elements}) > _MOST_BUFFERS:
        return f"a kernel computes at most {_MOST_MEMBERS} stored values, from at most {_MOST_BUFFERS} buffers"
    return None


def _scatters(group: Group) -> set[Buffer | None]:
    return {x.buffer for x in group.members if x.role == "scatter"}


def _adds(member: Member) -> bool:
    return bool(member.role == "scatter" and member.node.args[-1] == "sum")


def _add_to_separate_buffers(a: Group, b: Group) -> bool:
    are_sums = all(_adds(x) or (a.reduced and x.role in ("compute", "copy", "check")) for x in (*a.members, *b.members))
    are_apart = all(_scatters(x).isdisjoint((*y.reads, *y.writes)) for x, y in ((a, b), (b, a)))
    return are_sums and are_apart and (a.outer, a.reduced) == (b.outer, b.reduced)


def _is_one_element(group: Group) -> bool:
    return group.members[0].role == "part" and not group.outer


def _element(group: Group, buffer: Buffer | None) -> Size:
    """The element of `buffer` that `group` writes, or else one that it reads. With none, the point's own number."""
    if buffer is None:
        return dot([x.expr for x in group.outer], row_major([volume([x]) for x in group.outer]))
    for member in group.members:
        if member.buffer is buffer:
            return dot(member.at, row_major(buffer.type.shape))
    return min(group.elements[buffer], key=lambda element: (-len(symbols_of(element)), repr(element)))


def _names(buffers: list[Buffer]) -> str:
    return " and ".join(map(repr, buffers))
