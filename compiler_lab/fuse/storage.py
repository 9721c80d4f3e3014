"""Which values get memory of their own. All others are recomputed wherever they are needed.

Reductions and what leaves the graph must be stored. For a value that is needed more than once we weigh
the bytes that storing it moves against the work of recomputing it. Storing is not final: a buffer whose
readers all end up in the kernel that writes it is dropped again.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from compiler_lab.fuse.product_storage import AroundProducts
from compiler_lab.ir import boundary
from compiler_lab.ir.decisions import Decision
from compiler_lab.ir.graph import Graph, Node
from compiler_lab.ir.printer import bytes_text
from compiler_lab.ir.sizes import Size, hint, product
from compiler_lab.ir.target import Target
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Prim
from compiler_lab.prims.calls import Extern
from compiler_lab.prims.elementwise import HEAVY, Elementwise
from compiler_lab.prims.halves import is_split
from compiler_lab.prims.layouts import innermost
from compiler_lab.prims.products import is_pointwise, is_read_once, widened
from compiler_lab.prims.reductions import is_unrolled

_MOST_INLINED = 100  # Prims in one expression. This also bounds the inliner's recursion.
_MOST_SOURCES = 12  # Buffers that one expression reads.
_MOST_INLINED_PARTS = 4  # Of a concat. Each element of an inlined one pays for every part.
_LEAST_IN_PARTS, _SHORTEST_RUN = 1 << 15, 32  # Elements of a CPU's concat, and of a part that lie together.
LONGEST_ON_THE_STACK = 1 << 15  # Elements of a row that a CPU keeps between sweeps. They should stay in the cache.
_STENCIL = 16  # Operations.
_SLIVER, _THINNEST, _LEAST_JOINED = 1, 16, 1 << 19  # Its operations, the concat's size over its own, and that size.
_DISPLACING = (s.slice_, s.concat, s.gather)
_DISPLACED_LOAD = 8  # In operations. It has an address and a mask of its own, and is seldom aligned.


@dataclass
class _Demand:
    consumers: int = 0
    elements: int = 0  # Evaluations, over all consumers.
    from_memory: bool = False  # A consumer is not a kernel, so it needs memory.
    spread: bool = False  # Through a broadcast, or over several tiles of a product.
    is_gathered: bool = False
    joined: float = 0  # The elements of the largest concat that it is a part of. Infinite for one that may grow.
    is_multiplied: bool = False  # Its latest consumer is a generated product, or pointwise work for one alone.

    @property
    def is_chained(self) -> bool:
        return self.is_multiplied and self.consumers == 1


@dataclass
class _Cost:
    """Of computing one element from what is stored."""

    operations: int = 0
    prims: int = 0
    sources: dict[Node, None] = field(default_factory=dict)
    displaced: frozenset[Any] = frozenset()  # Its loads from other places than its own: a source, and the way there.
    is_counting: bool = False  # It is made from positions alone, and with no floats on the way.


def choose_stored(
    graph: Graph,
    target_of: Callable[[Any], Target],
    fusion: bool,
    log: list[Decision],
    products: set[Node],
    unchained: set[Node],
) -> set[Node]:
    """`products` are the library calls that kernels are to compute."""
    demands, around = _demands(graph, products), AroundProducts(graph, products, unchained)
    scanned = {s.viewed(x.args[0]) for x in graph.nodes if is_serial(x, target_of)}
    costs: dict[Node, _Cost] = {}
    stored: set[Node] = set()
    users, after_stencils = graph.users(), set[Node]()
    rejoined = _rejoined(graph, users)
    for node in graph.nodes:
        if (isinstance(node.op, Prim) and node.op is not s.check) or node in products:
            cost = costs[node] = _cost(node, costs)
            if node in around.never and cost.prims <= 4 * _MOST_INLINED:
                continue
            is_held_up = node in scanned and cost.operations >= HEAVY
            is_needed = around.needs(node, cost.sources, is_trivial=cost.operations <= 1 and not cost.displaced)
            is_needed |= _lets_go_of_much(node, cost, target_of) or node in after_stencils
            is_needed |= _is_a_sliver(node, demands[node], cost, target_of)
            is_needed |= demands[node].from_memory and is_written_in_parts(node, target_of)
            if _is_a_stencil(node, cost, target_of):
                is_needed = True
                after_stencils.add(_end_of_its_chain(node, users))
            if not (is_held_up or is_needed or _must_store(node, demands[node], cost, fusion)) and (
                node.op in s.VIEWS or node in rejoined or not _pays_to_store(node, demands[node], cost, target_of, log)
            ):
                continue
            if fusion and _widens_a_computed_value(node) and not demands[node].from_memory:
                stored.add(node.args[0])  # That is fewer bytes, and eager stores it too.
                costs[node.args[0]] = _Cost(sources={node.args[0]: None})
                costs[node] = _cost(node, costs)
                continue
            stored.add(node)
        costs[node] = _Cost(sources={node: None})
    return stored


def _rejoined(graph: Graph, users: dict[Node, list[Node]]) -> set[Node]:
    """The values whose uses all meet again in pointwise work, as in `x * sigmoid(x)`. That computes them once."""
    order, meeting = {node: n for n, node in enumerate(graph.nodes)}, dict[Node, Node]()
    for node in reversed(graph.nodes):
        ends = set(users[node]) if all(map(is_pointwise, users[node])) else set()
        while len(ends) > 1 and (first := min(ends, key=order.__getitem__)) in meeting:
            ends = ends - {first} | {meeting[first]}
        if len(ends) == 1:
            meeting[node] = ends.pop()
    return {node for node in meeting if len(set(users[node])) > 1}


def is_serial(node: Any, target_of: Callable[[Any], Target]) -> bool:
    """Whether it is a scan that a CPU takes an element at a time, and with it all else in its loop."""
    if node.op is not s.scan or target_of(node.device).language != "cpp":
        return False
    length = node.shape[node.args[2]]
    return not (isinstance(length, int) and length <= LONGEST_ON_THE_STACK) and innermost(node.args[0]) == node.args[2]


def is_written_in_parts(node: Any, target_of: Callable[[Any], Target]) -> bool:
    """Whether it is a concat that gets a loop for each part if it is stored. A CPU's launches cost next to nothing."""
    if node.op is not s.concat:
        return False
    parts, dim = node.args
    if len(parts) > _MOST_INLINED_PARTS:
        return True
    if target_of(node.device).language != "cpp" or hint(node.type.numel) < _LEAST_IN_PARTS:
        return False
    is_padding = any(s.viewed(x).op is s.full for x in parts)
    return not is_padding and all(hint(product(x.shape[dim:])) >= _SHORTEST_RUN for x in parts)


def _lets_go_of_much(node: Node, cost: _Cost, target_of: Callable[[Any], Target]) -> bool:
    """A few elements that are picked from a huge value are stored at once, so that it can be freed."""
    least = max(target_of(node.type.device).huge_bytes // 8, 16 * node.type.bytes) if node.op is s.gather else math.inf
    return any(x.op is not boundary.INPUT and x.type.bytes >= least for x in cost.sources)


def _is_a_sliver(node: Node, demand: _Demand, cost: _Cost, target_of: Callable[[Any], Target]) -> bool:
    """Of a concat, as a cache's newest keys are. On a GPU, each of the other elements would compute it too."""
    is_thin = demand.joined > max(_THINNEST * _at_most(node.type.numel), _LEAST_JOINED) and node.op not in s.VIEWS
    return is_thin and cost.operations >= _SLIVER and target_of(node.type.device).language == "triton"


def _at_most(size: Size) -> float:
    return size if isinstance(size, int) else math.inf


def _is_a_stencil(node: Node, cost: _Cost, target_of: Callable[[Any], Target]) -> bool:
    """Its many loads would not fit in a GPU's registers inside a reduction. Pointwise work joins it later."""
    has_windows = node.op is s.reduce and is_unrolled(node) and node.args[0].ndim > 4
    return has_windows and cost.operations >= _STENCIL and target_of(node.type.device).language == "triton"


def _end_of_its_chain(node: Node, users: dict[Node, list[Node]]) -> Node:
    """The last 16-bit value of the pointwise work that alone reads it. Storing that takes half the bytes."""
    end = node
    while len(users[node]) == 1 and (is_pointwise(node := users[node][0]) or node.op is s.reshape):
        end = node if node.type.dtype.itemsize == 2 and node.op is not s.reshape else end
    return end


def _widens_a_computed_value(node: Node) -> bool:
    if node.op is not s.cast or not (node.args[0].op is s.narrow or isinstance(node.args[0].op, Elementwise)):
        return False
    return bool(node.args[0].type.dtype.itemsize < node.type.dtype.itemsize)


def _demands(graph: Graph, products: Collection[Node]) -> dict[Node, _Demand]:
    seen_through = widened(products)
    demands = {node: _Demand() for node in graph.nodes}
    for user in reversed(graph.nodes):
        for operand in dict.fromkeys(user.inputs):
            demand, through = demands[operand], demands[user]
            if user.op in s.VIEWS or user in seen_through:
                demand.consumers += through.consumers
                demand.elements += through.elements
                demand.from_memory |= through.from_memory
                demand.joined = max(demand.joined, through.joined)
                demand.spread |= through.from_memory and (through.spread or user.op is s.broadcast)
                demand.is_multiplied = through.is_multiplied and user.op in (s.reshape, s.permute)
            elif user in products:
                _demand_of_a_product(user, operand, demand)
            elif user.op is not boundary.GETITEM and hasattr(operand.type, "numel"):
                demand.consumers += 1
                demand.elements += hint((user if user.op is s.gather else operand).type.numel)
                demand.from_memory |= not isinstance(user.op, Prim)
                demand.joined = max(demand.joined, _at_most(user.type.numel) if user.op is s.concat else 0)
                demand.is_gathered |= user.op is s.gather and operand is user.args[0]
                demand.is_multiplied = through.is_chained and is_pointwise(user)
    return demands


def _demand_of_a_product(product: Any, operand: Node, demand: _Demand) -> None:
    """An operand is computed on its way in only if one tile reads it. Otherwise each would compute it again."""
    demand.consumers += product.args.count(operand)
    if is_split(product):  # It seldom reads more than the halves.
        demand.is_multiplied = False
        if operand in product.args[:-2]:
            demand.from_memory = demand.spread = True
        return
    demand.elements += product.args.count(operand) * hint(operand.type.numel)
    demand.is_multiplied = operand in product.args[-2:]
    if not is_read_once(product, operand):
        demand.from_memory = demand.spread = True


def _cost(node: Node, costs: dict[Node, _Cost]) -> _Cost:
    operands = [costs[operand] for operand in dict.fromkeys(node.inputs)]
    times = max(hint(node.args[0].type.numel) // max(hint(node.type.numel), 1), 1) if node.op is s.reduce else 1
    is_free = node.op in (*s.VIEWS, s.full, s.iota, s.narrow)
    own = node.op.cost if isinstance(node.op, Elementwise) else 0 if is_free else 1
    is_counting = not node.type.dtype.is_floating_point and all(cost.is_counting for cost in operands)
    if is_counting:  # Most of it folds away, so only its depth is counted.
        deepest = max((cost.prims for cost in operands), default=0)
        return _Cost(own, times * (deepest + 1), is_counting=True)
    return _Cost(
        times * (own + sum(cost.operations for cost in operands)),
        times * (1 + sum(1 if cost.is_counting else cost.prims for cost in operands)),
        {source: None for cost in operands for source in cost.sources},
        _displaced(node, operands),
    )


def _displaced(node: Node, operands: list[_Cost]) -> frozenset[Any]:
    if node.op in _DISPLACING:
        return frozenset((x, node) for cost in operands for x in cost.displaced or _large(node, cost.sources))
    return frozenset().union(*(cost.displaced for cost in operands))


def _large(node: Node, sources: Collection[Node]) -> list[Node]:
    """Those that are likely to differ from one element to its neighbour."""
    return [source for source in sources if 32 * hint(source.type.numel) >= hint(node.type.numel)]


def _must_store(node: Node, demand: _Demand, cost: _Cost, fusion: bool) -> bool:
    if node.op in (s.scan, s.scatter) or (node.op is s.reduce and not is_unrolled(node)):
        return True
    if isinstance(node.op, Extern) and (is_split(node) or not demand.is_chained):
        return True
    if node.op in s.VIEWS:
        return cost.prims > 2 * _MOST_INLINED and not demand.spread
    if node.op is s.concat and len(node.args[0]) > _MOST_INLINED_PARTS:
        return True
    if demand.spread or (demand.from_memory and demand.consumers > 1 and bool(cost.sources)):
        return True
    if not fusion:
        return node.op not in (s.full, s.iota)
    return cost.prims > _MOST_INLINED or len(cost.sources) > _MOST_SOURCES


def _pays_to_store(
    node: Node, demand: _Demand, cost: _Cost, target_of: Callable[[Any], Target], log: list[Decision]
) -> bool:
    numel = hint(node.type.numel)
    if demand.elements <= numel or not cost.operations:
        return False
    if cost.is_counting:  # Arithmetic on counters folds into addresses.
        return False
    target = target_of(node.type.device)
    passes = min(demand.elements / numel, demand.consumers)  # A broadcast is served by the cache.
    read = sum(min(hint(source.type.numel), numel) * source.type.dtype.itemsize for source in cost.sources)
    loads = max(len(_large(node, cost.sources)) * demand.is_gathered, len(cost.displaced))
    operations = cost.operations - 1 + _DISPLACED_LOAD * max(loads - 1, 0)
    recomputing = (passes - 1) * read + (demand.elements - numel) * operations / target.operations_per_byte
    storing = (1 + passes) * node.type.bytes + (target.launch_bytes if demand.consumers == 1 else 0)
    reason = (
        f"Each element of {node.name} is needed {demand.elements / numel:.3g} times. Storing it costs as much as "
        f"moving {bytes_text(storing)}, and recomputing it as much as {bytes_text(recomputing)}."
    )
    outcome: Any = "stored" if storing < recomputing else "recomputed"
    log.append(Decision(outcome, "store-or-recompute", (node.id,), reason, int(abs(storing - recomputing))))
    return storing < recomputing
