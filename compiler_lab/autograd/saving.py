"""What the forward saves for the backward, and what the backward recomputes: a minimum cut over bytes.

Every value that the backward needs of the forward is on one side of the cut. Saving one costs the bytes
that it adds to the traffic, and recomputing one costs its arithmetic, counted in bytes too. Below a
memory budget of 1, saved bytes are made dearer until few enough of them are chosen.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import torch

from compiler_lab.aten.views import STRIDED
from compiler_lab.autograd.mincut import UNCUTTABLE, Network
from compiler_lab.internals import OpOverload
from compiler_lab.ir import boundary
from compiler_lab.ir.graph import Node, Op, TensorType, ancestry
from compiler_lab.ir.sizes import hint
from compiler_lab.ir.target import Target
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Prim
from compiler_lab.prims.calls import Extern
from compiler_lab.prims.elementwise import Elementwise, computed_in
from compiler_lab.prims.halves import made_for
from compiler_lab.proxy import mode

_HIDDEN = 4  # Arithmetic in a kernel that waits for memory costs about this many times less than on its own.
_LIBRARY_PASSES = 16  # Running a library call again, as a multiple of the bytes of its result.
_DEAREST = 1 << 12
_SMALL = 1 << 20  # Bytes.
_RESHAPE = torch.ops.aten.reshape.default


@dataclass(frozen=True)
class _Prices:
    save: int
    recompute: int
    memory: int  # What saving it keeps alive that would otherwise be freed.


def choose_saved(
    forward: list[Node],
    free: list[Node],
    backward: list[Node],
    by_reference: Collection[Node],
    target_of: Callable[[Any], Target],
    budget: float,
    transient: Collection[Node],
) -> set[Node]:
    """`free` nodes may run in either graph. Those in `by_reference` are kept by the caller anyway."""
    needed = {operand for node in backward for operand in node.inputs}.intersection(free)
    in_forward, in_backward = _in_memory(forward) | _held_across_calls(forward), _in_memory(backward)
    prices = {node: _price(node, by_reference, in_forward, in_backward, target_of) for node in free}
    compared = set(_fragile_comparisons(free)) - made_for(backward)  # Halves need agree only with each other.
    fragile = {node: replace(prices[node], recompute=UNCUTTABLE) for node in compared}
    prices |= dict.fromkeys([*_counters(free), *(x for x in free if x in transient)], _Prices(UNCUTTABLE, 0, 0))
    prices |= fragile
    copied = {node: node for node in by_reference if is_small(node)}  # See `old_values.py`.
    for node in filter(is_view, free):
        copied |= {node: copied[node.args[0]]} if node.args[0] in copied else {}

    def cut(dearness: float) -> set[Node]:
        network = Network()
        for node, price in prices.items():
            keeps_calls = dearness == 0 and isinstance(node.op, Extern) and node not in transient
            network.connect("forward", (node, "made"), UNCUTTABLE if keeps_calls else price.recompute)
            network.connect((node, "made"), (node, "used"), price.save + int(dearness * price.memory))
            for operand in node.inputs:
                network.connect((operand, "used"), (node, "made"))
                if operand in copied and is_computed_forward(node):
                    network.connect((copied[operand], "copied"), (node, "made"))
        for node in dict.fromkeys(copied.values()):
            network.connect("forward", (node, "copied"), 2 * node.type.bytes)
        for node in needed:
            network.connect((node, "used"), "backward")
        recomputed = network.sink_side("forward", "backward")
        stop = {node for node in free if (node, "made") not in recomputed}
        return ancestry(free, needed, stop) & stop

    def memory(saved: set[Node]) -> int:
        return sum(prices[node].memory for node in saved)

    best = cut(0)
    if budget == 1:
        return best
    least = cut(_DEAREST)
    allowed = memory(least) + budget * (memory(best) - memory(least))
    best, low, high = least, 1 / 16, float(_DEAREST)
    for _ in range(8 if budget else 0):
        middle = (low * high) ** 0.5
        if memory(saved := cut(middle)) <= allowed:
            best, high = saved, middle
        else:
            low = middle
    return best


def is_view(node: Node) -> bool:
    return node.op in (*s.VIEWS, STRIDED, boundary.AS_REAL, boundary.AS_COMPLEX) or (
        isinstance(node.op, OpOverload) and (mode.is_view(node.op) or node.op is _RESHAPE)
    )


def is_computed_forward(node: Node) -> bool:
    return not (node.origin.backward or is_view(node))


def is_small(node: Node) -> bool:
    """Whether a copy of it costs next to nothing. One of a large tensor would cost all that recomputing gains."""
    return bool(node.type.bytes <= _SMALL)


def _price(
    node: Node,
    by_reference: Collection[Node],
    in_forward: set[Node],
    in_backward: set[Node],
    target_of: Callable[[Any], Target],
) -> _Prices:
    if is_view(node) or node.op in (boundary.CONSTANT, s.full, s.iota):
        return _Prices(UNCUTTABLE, 0, 0)
    if not isinstance(node.type, TensorType):  # A call's several results. Its parts are saved one by one.
        size = sum(part.bytes for part in node.type or () if isinstance(part, TensorType))
        return _Prices(UNCUTTABLE, _LIBRARY_PASSES * size + 1 if _can_repeat(node) else UNCUTTABLE, 0)
    size = max(node.type.bytes, 1)
    if node.op is boundary.INPUT:
        return _Prices(size, UNCUTTABLE, 0) if node in by_reference else _Prices(2 * size, UNCUTTABLE, size)
    save = size if node in in_forward or not isinstance(node.op, Prim) else 2 * size
    if not _can_repeat(node):
        recompute = UNCUTTABLE
    elif isinstance(node.op, Extern):
        recompute = _LIBRARY_PASSES * size
    elif node.op in (s.reduce, s.scan, s.scatter):
        recompute = 2 * node.args[0].type.bytes
    else:
        work = hint(node.type.numel) * (node.op.cost if isinstance(node.op, Elementwise) else 0)
        recompute = int(work / target_of(node.type.device).operations_per_byte / _HIDDEN)
        recompute += 2 * size if node in in_backward or (node in in_forward and isinstance(node.op, Prim)) else 0
    return _Prices(save, recompute, 0 if node in by_reference else size)


def _counters(nodes: list[Node]) -> set[Node]:
    """Integers and truths made from positions alone. In a kernel they become part of its addresses and masks."""
    found: set[Node] = set()
    for node in nodes:
        is_plain = isinstance(node.op, Elementwise) or node.op in (*s.VIEWS, s.iota, s.full, s.cast)
        if is_plain and not node.type.dtype.is_floating_point and found.issuperset(node.inputs):
            found.add(node)
    return found


def _fragile_comparisons(nodes: list[Node]) -> list[Node]:
    """Those of two floats, such as a value and its maximum, of which one might be recomputed with other last bits.

    Sums may be reordered, and 16-bit values are rounded only where they are stored. All else is the same in any kernel.
    """
    fragile: set[Node] = set()
    found = []
    for node in (x for x in nodes if isinstance(x.op, Prim) and isinstance(x.type, TensorType)):
        floats = {x for x in node.inputs if x.type.dtype.is_floating_point and s.viewed(x).op is not s.full}
        is_tainted = not fragile.isdisjoint(floats)
        if node.type.dtype == torch.bool and len(floats) == 2 and is_tainted:
            found.append(node)
        is_wide = computed_in(node.type.dtype) != node.type.dtype and node.op not in s.VIEWS
        is_sum = node.args[1] in ("sum", "prod") if node.op is s.reduce else node.op in (s.scan, s.scatter, s.deviation)
        if is_tainted or is_wide or is_sum:
            fragile.add(node)
    return found


def _can_repeat(node: Node) -> bool:
    return isinstance(node.op, Op) and node.op.effects.is_pure


def _in_memory(nodes: list[Node]) -> set[Node]:
    """The values that calls and the caller need, which therefore have a buffer."""
    found: set[Node] = set()
    for node in reversed(nodes):
        if not isinstance(node.op, Prim) or (node in found and is_view(node)):
            found.update(node.inputs)
    for node in list(found):
        while is_view(node):
            found.add(node := node.inputs[0])
    return found


def _held_across_calls(forward: list[Node]) -> set[Node]:
    """The values that are used again after a call that depends on them, as a residual stream is.

    They have a buffer too. Recomputing them would chain each layer's backward to every layer before it.
    """
    depths: dict[Node, int] = {}
    held: set[Node] = set()
    for node in forward:
        depths[node] = max((depths[operand] for operand in node.inputs), default=0) + isinstance(node.op, Extern)
        for operand in node.inputs if isinstance(node.op, Elementwise) else ():
            while is_view(operand) and operand.op is not s.broadcast:
                operand = operand.inputs[0]
            if 0 < depths[operand] < depths[node] and operand.type.numel == node.type.numel:
                held.add(operand)
    return held
