"""The launch plan: all that one call of a compiled graph does, as a list of instructions.

    Allocate(y); Launch(fused_cos_sin, [x, y]); Release(...); return y

Buffers are planned here. A kernel writes over an operand that it is the last to read, or else takes the
memory of a dead buffer of the same size, as long as holding on to that does not raise the peak.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import Any, TypeAlias

import torch

from compiler_lab.codegen.generate import KernelTable
from compiler_lab.codegen.kernel import Kernel
from compiler_lab.fuse.phases import Phases
from compiler_lab.fuse.steps import Call, FusedGraph, Group, View
from compiler_lab.fuse.storage import LONGEST_ON_THE_STACK
from compiler_lab.ir.graph import Node
from compiler_lab.ir.listing import Listing
from compiler_lab.ir.loops import Buffer, Loop, Scalar, volume
from compiler_lab.ir.sizes import Atom, Size, substitute, symbols_of
from compiler_lab.ir.strides import same_layout
from compiler_lab.tile.tile import Tiles

aten = torch.ops.aten

RULES = ("reuse-buffers",)
# These write into memory that we give them.
TAKE_OUT = {
    aten.mm.default: "mm",
    aten.bmm.default: "bmm",
    aten.addmm.default: "addmm",
    aten.baddbmm.default: "baddbmm",
}


@dataclass
class Allocate:
    buffer: Buffer
    reusing: Buffer | None = None


@dataclass
class Launch:
    group: Group
    kernel: Kernel
    buffers: list[Buffer]
    offsets: dict[Atom, Size]

    @property
    def numbers(self) -> list[Size]:
        """The kernel's arguments after the pointers. A GPU's ends with the number of programs."""
        kernel = self.kernel
        return [
            *(substitute(x, self.offsets) for x in kernel.sizes),
            *[kernel.programs] * (kernel.language == "triton"),
        ]


@dataclass
class Batch:
    """Launches that reach the driver together. The buffers in `offsets` lie in a block of scratch memory."""

    launches: list[Launch]
    offsets: dict[Buffer, int]
    scratch_bytes: int
    is_first: bool  # Of the batches that share that block.
    is_last: bool

    @cached_property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(x for launch in self.launches for x in launch.buffers if x not in self.offsets))

    @cached_property
    def sizes(self) -> list[Size]:
        """Those that differ from call to call."""
        every = (x for launch in self.launches for x in launch.numbers)
        return list(dict.fromkeys(x for x in every if not isinstance(x, int)))


@dataclass
class Release:
    buffers: list[Buffer]


@dataclass
class WriteBack:
    target: Buffer
    value: View | None  # None if a kernel has written straight into the target.
    node: Node


@dataclass
class HandOver:
    """A backward pauses to give autograd the gradients at these positions among its outputs."""

    positions: list[int]


@dataclass
class EndRecording:
    """What follows is launched after each replay of a CUDA graph."""


Instruction: TypeAlias = Allocate | Launch | Batch | Call | Release | WriteBack | HandOver | EndRecording


@dataclass
class Plan:
    fused: FusedGraph
    table: KernelTable
    instructions: list[Instruction] = field(default_factory=list)

    @property
    def kernels(self) -> list[Kernel]:
        return list(self.table.kernels.values())

    def listing(self) -> Listing:
        from compiler_lab.plan.calling_code import print_plan

        return print_plan(self).listing


def make_plan(tiles: Tiles, off: Collection[str], stages: Sequence[list[int]] = ()) -> Plan:
    """A backward hands over its outputs in `stages`."""
    fused, loops = tiles.loops.fused, tiles.loops.of_group
    memory = _Memory(fused, loops, reuse="reuse-buffers" not in off)
    table = KernelTable(fused.graph)
    plan = Plan(fused, table)
    waiting = list(stages)

    def launches(group: Group) -> list[Launch]:
        loop, tiled = loops[group], tiles.of_group(group)
        shared = {buffer: memory.donors[buffer] for buffer in group.stored if buffer in memory.overwrites}
        shared = {buffer: donor for buffer, donor in shared.items() if donor in loop.buffers()}
        if all(x.value.kind == "load" and x.buffer and shared.get(x.buffer) is x.value.detail for x in loop.stores):
            return []  # It would copy memory onto itself, as before a scatter that works in place.
        kernel = table.kernel_for(group, loop, shared, tiled)
        buffers = [buffer for buffer in loop.buffers() if buffer not in shared]
        return [Launch(group, kernel, buffers, tiles.loops.offsets[group])]

    for position, step in enumerate(fused.steps):
        plan.instructions += [EndRecording()] * (position == memory.recorded)
        plan.instructions += [Allocate(buffer, memory.donors.get(buffer)) for buffer in memory.born[position]]
        plan.instructions += launches(step) if isinstance(step, Group) else [step]
        if dead := [buffer for buffer in memory.dying[position] if buffer not in memory.donated]:
            plan.instructions.append(Release(dead))
        while len(waiting) > 1 and all(memory.last_use(fused.outputs[n]) <= position for n in waiting[0]):
            plan.instructions.append(HandOver(waiting.pop(0)))
    plan.instructions += map(HandOver, waiting)
    for buffer in memory.never_written:  # As early as its sizes are known.
        symbol = fused.graph.env.last_data_dependent(sum(buffer.type.shape))
        finders = (n + 1 for n, x in enumerate(plan.instructions) if isinstance(x, Call) and x.finds(symbol))
        plan.instructions.insert(next(finders, 0), Allocate(buffer))
    for target_buffer, value, node in fused.write_backs:
        in_place = memory.donors.get(value.buffer) is target_buffer
        plan.instructions.append(WriteBack(target_buffer, None if in_place else value, node))
    return plan


def writes_to_our_memory(call: Call) -> bool:
    return call.node.op.target in TAKE_OUT


class _Memory:
    """When each buffer is born and dies, and whose memory it takes."""

    def __init__(self, fused: FusedGraph, loops: dict[Group, Loop], reuse: bool) -> None:
        self.fused, self.loops = fused, loops
        self.recorded = len(fused.steps) - fused.deferred  # Later steps must write to new memory.
        self.born: dict[int, list[Buffer]] = defaultdict(list)
        self.dying: dict[int, list[Buffer]] = defaultdict(list)
        self.donors: dict[Buffer, Buffer] = {}
        self.donated: set[Buffer] = set()
        self.overwrites: set[Buffer] = set()  # Those whose donor is still being read when they are written.
        self.pinned: set[Buffer] = set()  # Those that a fallback, or autograd, may still have a view of.

        self.first: dict[Buffer, int] = {}
        self.last: dict[Buffer, int] = {}
        for position, step in enumerate(fused.steps):
            for buffer in step.stored if isinstance(step, Group) else step.writes:
                if self.first.setdefault(buffer, position) == position:
                    self.born[position] += [buffer] * (isinstance(step, Group) or writes_to_our_memory(step))
                self.last[buffer] = position
            self.last.update(dict.fromkeys(step.reads, position))
            if isinstance(step, Call) and step.node.op.effects.shares_memory:
                self.pinned.update(step.reads, step.writes)
        self.pinned.update(buffer for buffer in self.last if buffer.role == "input" and fused.graph.phase == "backward")
        self.kept = fused.kept_to_the_end()
        # Buffers with no elements have no kernel.
        self.never_written = [
            b for b in (*self.last, *self.kept) if b not in self.first and b.role in ("scratch", "escaping", "saved")
        ]
        self.never_written = sorted(set(self.never_written), key=lambda buffer: buffer.node.name)
        for buffer, position in self.last.items():
            is_ours = buffer in self.first or (buffer.role == "input" and fused.graph.phase == "backward")
            if is_ours and buffer not in self.kept:
                self.dying[position].append(buffer)
        if reuse:
            self._write_inputs_in_place()
            self._overwrite_operands()
            self._add_products_in_place()
            self._reuse_dead()

    def last_use(self, output: Buffer | View | None) -> int:
        return self.last.get(output.buffer if isinstance(output, View) else output, 0)  # type: ignore[arg-type]

    def _donate(self, donor: Buffer, buffer: Buffer, overwrites: bool) -> None:
        self.donors[buffer] = donor
        self.donated.add(donor)
        if overwrites:
            self.overwrites.add(buffer)

    def _write_inputs_in_place(self) -> None:
        """An input's new value goes straight to it once nothing needs the old one and nothing can still fail."""
        steps = self.fused.steps
        safe_from = max((position + 1 for position, step in enumerate(steps) if _may_fail(step)), default=0)
        for target, value, _ in self.fused.write_backs:
            buffer, position = value.buffer, self.first.get(value.buffer, -1)
            if position < safe_from or self.last.get(target, 0) > position or {target, buffer} & self.pinned:
                continue
            loop = self.loops.get(steps[position])  # type: ignore[arg-type]
            is_whole = buffer.role == "scratch" and buffer not in self.donors and value == View.whole(buffer)
            if loop and is_whole and _can_overwrite(loop, target, buffer):
                self._donate(target, buffer, overwrites=True)

    def _overwrite_operands(self) -> None:
        """Only floats, since timing runs a kernel on its own results, and an index must stay in range."""
        for position, step in enumerate(self.fused.steps[: self.recorded]):
            if not isinstance(step, Group):
                continue
            spent = [x for x in self.dying[position] if x not in self.pinned and self.first[x] < position]
            for buffer, operand in product(self.born[position], spent):
                is_free = operand not in self.donated and buffer not in self.donors
                if (
                    is_free
                    and operand.type.dtype.is_floating_point
                    and _can_overwrite(self.loops[step], operand, buffer)
                ):
                    self._donate(operand, buffer, overwrites=True)

    def _add_products_in_place(self) -> None:
        """The library would first copy what is added into its result."""
        for position, step in enumerate(self.fused.steps[: self.recorded]):
            if isinstance(step, Call) and writes_to_our_memory(step) and len(step.args) == 3:
                (added, *factors), result = step.args, step.results[()]
                is_spent = added.buffer in self.dying[position] and added.buffer not in self.pinned | self.donated
                is_alike = added == View.whole(added.buffer) and added.buffer.type == result.type
                if is_spent and is_alike and all(x.buffer is not added.buffer for x in factors):
                    self._donate(added.buffer, result, overwrites=True)

    def _reuse_dead(self) -> None:
        live = [0] * len(self.fused.steps)
        for buffer, first in self.first.items():
            size, end = buffer.type.bytes, len(live) if buffer in self.kept else self.last[buffer] + 1
            for position in range(first + (buffer in self.overwrites), end):
                live[position] += size
        peak = max(live, default=0)
        dead: dict[Any, list[tuple[int, Buffer]]] = defaultdict(list)
        for position in range(self.recorded):
            for buffer in self.born[position]:
                # What the caller keeps must not be a view of something else.
                candidates = dead[_footprint(buffer)] if buffer not in self.donors else []
                if candidates and (buffer.role != "escaping" or candidates[-1][1].type == buffer.type):
                    (died, donor), size = candidates.pop(), buffer.type.bytes
                    if max(live[died + 1 : position], default=0) + size <= peak:
                        self._donate(donor, buffer, overwrites=False)
                        for waiting in range(died + 1, position):
                            live[waiting] += size
            for buffer in self.dying[position]:
                if buffer not in self.donated and buffer not in self.pinned:
                    dead[_footprint(buffer)].append((position, buffer))


def _footprint(buffer: Buffer) -> Any:
    return buffer.type.reach, buffer.type.dtype, buffer.type.device


def _may_fail(step: Group | Call) -> bool:
    if isinstance(step, Call):
        return bool(step.node.op.effects.may_fail)
    return step.device.type == "cpu" and any(member.role == "check" for member in step.members)


def _picked_early(loop: Loop, address: Size) -> set[Scalar]:
    """The single elements that it loads from the row at `address` ahead of a whole sweep, which all lanes wait for."""
    length = volume(loop.reduced)
    if len(loop.reduced) != 1 or loop.contractions() or not isinstance(length, int) or length <= LONGEST_ON_THE_STACK:
        return set()
    gathers = (
        x for phase in Phases(loop).phases[:-1] for x in phase.before if x.kind == "load" and len(x.operands) == 1
    )
    return {x for x in gathers if x.index == substitute(address, {loop.reduced[0]: x.operands[0].index})}


def _can_overwrite(loop: Loop, old: Buffer, new: Buffer) -> bool:
    """Whether each element of `old` is read only where the same element of `new` is written, and before that."""
    a, b = old.type, new.type
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device) or not same_layout(
        a.shape, old.strides, new.strides
    ):
        return False
    stores = [store for store in loop.stores if store.buffer is new]
    picked = _picked_early(loop, stores[0].index) if stores else set()
    loads = {x.index for x in loop.scalars if x.kind == "load" and x.detail is old and x not in picked}
    if len(stores) != 1 or stores[0].combine or not loads <= {stores[0].index} or new.type.reach != new.type.numel:
        return False
    if loop.contractions() and not symbols_of(stores[0].index).issuperset(loop.outer):
        return False  # Each tile along a row of a product would read it and write it.
    return not (loop.reduced and (loads or picked)) or stores[0] in Phases(loop).phases[-1].stores
