"""The matrix products that kernels can compute, and the large values that then need no memory.

    scores = bmm(q, k);  weights = exp(scores - max(scores));  out = bmm(weights, v)

`scores` is far larger than `q` and `k`, and is quicker to compute again than to store. All that is made of it ends in a
reduction or in a narrow product. So it is transient: each kernel that needs it, forward or backward, computes its own
tiles of it. Attention is the usual case, and nothing here asks whether it is attention.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from compiler_lab.ir.boundary import SAVE
from compiler_lab.ir.graph import Graph, Node, TensorType
from compiler_lab.ir.sizes import hint
from compiler_lab.ir.strides import row_major
from compiler_lab.ir.symbolic import Condition
from compiler_lab.ir.target import Target, multiplies_in_tf32
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Value, current
from compiler_lab.prims.calls import MATRIX_PRODUCTS, Extern, extern
from compiler_lab.prims.elementwise import Elementwise, implied
from compiler_lab.prims.halves import is_split, made_for
from compiler_lab.prims.reductions import is_unrolled

RULE = "generate-products"
WIDEST = 256  # The most columns in a tile of a product.
FEW_ROWS = 16  # They fit in the shortest tile, so that the other operand is read once, at the speed of memory.
STREAMED_COLUMNS = 64  # Of such a tile, for each of four warps to have its own.

_LAYER = 1 << 14  # The fewest weights.
_SHALLOW = 16  # Terms. A float32 product with no more takes as long as its memory does.
_SHORT_GRAPH, _FEW_CALLS, _BRIEF = 400, 3, 4  # Nodes, library calls, and launches for a pass over the largest value.
_SPARED = 16  # Microseconds.
_NARROW = (torch.float16, torch.bfloat16)


def unwidened(x: Node) -> Node:
    """What it is a view of, before any cast to float32."""
    x = s.viewed(x)
    return s.viewed(x.args[0]) if x.op is s.cast and x.type.dtype == torch.float32 else x  # type: ignore[no-any-return]


def multiplied_as(a: Node, b: Node) -> torch.dtype | None:
    """The 16-bit float that holds both operands exactly. They may have been widened since."""
    first, second = (unwidened(x).type.dtype for x in (a, b))
    return first if first == second and first in _NARROW else None


def is_in_full(product: Node) -> bool:
    """Whether its kernel takes float32 operands as they are."""
    return product.type.dtype == torch.float32 and not is_split(product) and not multiplied_as(*product.args[-2:])


def is_in_thirds(product: Any) -> bool:
    """Whether its kernel splits them for the tensor cores. See `tile/thirds.py`."""
    return is_in_full(product) and product.op is not of_windows() and hint(product.args[-1].shape[-2]) > _SHALLOW


def widened(products: Collection[Node]) -> set[Node]:
    """The casts of their operands, which the kernels never make."""
    operands = (x for node in products if not (is_split(node) or is_in_full(node)) for x in node.args[-2:])
    return {s.viewed(x) for x in operands if x.type.dtype == torch.float32}


def _plain(graph: Graph) -> Iterator[Node]:
    def is_fit(node: Any) -> bool:
        has_terms = hint(node.type.numel) > 0 and hint(node.args[-1].shape[-2]) > 1
        return has_terms and all(isinstance(factor, int | float) and factor != 0 for factor in node.kwargs.values())

    return filter(is_fit, (x for x in graph.nodes if getattr(x.op, "target", None) in MATRIX_PRODUCTS))


def generable(graph: Graph) -> set[Node]:
    """Those that the tensor cores take in 16 bits."""
    narrow = (x for x in _plain(graph) if multiplied_as(*x.args[-2:]))
    return {*narrow, *filter(is_split, graph.nodes), *chained_in_full(graph)}


def chained_in_full(graph: Graph) -> set[Node]:
    """The float32 products on both sides of a transient value that is a batch, or is long both ways.

    With no side of 128 or less, a product's thirds would not fit in a processor. TF32 is faster than thirds, so where
    that is allowed, they are only for a value that would take too much memory.
    """
    in_full = {x for x in _plain(graph) if is_in_full(x) and x.op is not of_windows()}
    in_full = {x for x in in_full if min(map(hint, (*x.type.shape[-2:], x.args[-1].shape[-2]))) <= WIDEST // 2}
    stored = {x for x in in_full if len(x.type.shape) == 2 and min(map(hint, x.type.shape)) <= WIDEST}
    stored |= {x for x in in_full if x.type.bytes < Target.huge_bytes} if multiplies_in_tf32() else set()
    passing = _transient(graph, in_full, stored) if len(in_full) > 1 else set()
    found = {x for x in in_full if not passing.isdisjoint(x.inputs)}
    for node in reversed(graph.nodes) if found else ():
        found.update(passing.intersection(node.inputs) if node in found else ())
    return found & in_full


def generated_on(graph: Graph, target_of: Callable[[Any], Target]) -> set[Node]:
    """A lone float32 product is tried only where it takes little time. A large one has been split by now."""

    def is_slight(x: Any) -> bool:
        is_shallow = hint(x.args[-1].shape[-2]) <= _SHALLOW
        return x.op is of_windows() or is_shallow or spare_time(graph, target_of(x.device)) > 0

    def suits(x: Any) -> bool:
        return target_of(x.device).gains_by_thirds if is_in_thirds(x) else bool(target_of(x.device).our_products)

    slight = (x for x in _plain(graph) if is_in_full(x) and is_slight(x))
    return set(filter(suits, (*generable(graph), *slight)))


def spare_time(graph: Graph, target: Target) -> float:
    """Microseconds that a kernel may take longer than a library's, in a graph so short that the host sets its time.

    With no call of a library the host is done much sooner.
    """
    if len(graph.nodes) > _SHORT_GRAPH or graph.phase == "backward":
        return 0
    calls = [x for x in graph.nodes if isinstance(x.op, Extern)]
    types = [x.type for x in graph.nodes if isinstance(x.type, TensorType) and x.op not in s.VIEWS]
    largest = max(x.bytes if isinstance(x.numel, int) else math.inf for x in types)  # A size that varies may grow.
    trains = any(x.op is SAVE or x.origin.backward for x in graph.nodes)
    is_brief = len(calls) <= _FEW_CALLS and largest < _BRIEF * target.launch_bytes
    return _SPARED / max(len(calls), 1) if is_brief and not trains else 0


@cache
def of_windows() -> Extern:
    """The product that `simplify/windowed_products.py` makes. Float32 takes three passes of TF32 there."""
    return replace(extern(torch.ops.aten.bmm.default, ((), ())))


@cache
def of_split_keys() -> tuple[Extern, ...]:
    """The two products that `simplify/split_keys.py` makes. They are shaped for kernels, and suit no library."""
    return tuple(replace(extern(torch.ops.aten.bmm.default, ((), ()))) for _ in range(2))


@cache
def of_shares() -> Extern:
    """The product that `simplify/few_rows.py` makes."""
    return replace(extern(torch.ops.aten.bmm.default, ((), ())))


def in_float32(op: Extern, a: Value, b: Value) -> Value:
    """One of those, of batches of 16-bit matrices, with a result that is not rounded."""
    shape = (*a.shape[:2], b.shape[2])
    type_ = TensorType(shape, torch.float32, a.device, row_major(shape))
    return current().emit(op, (s.cast(a, torch.float32), s.cast(b, torch.float32)), {}, type_)


def with_few_rows(graph: Graph) -> set[Node]:
    """In inference. Where the number varies, a guard keeps it small."""
    if any(node.op is SAVE or node.origin.backward for node in graph.nodes) or graph.phase == "backward":
        return set()
    few = (x for x in generable(graph) if has_few_rows(x) and not graph.env.last_data_dependent(x.type.shape[-2]))
    return {x for x in few if graph.env.decide(Condition(x.type.shape[-2] - FEW_ROWS - 1, "<"))}


def has_few_rows(product: Any) -> bool:
    """Then the library has nothing to add to reading the weights, and calling it takes longer than that."""
    is_a_layer = product.op is of_shares() or (product.ndim == 2 and hint(product.args[-1].type.numel) >= _LAYER)
    return is_a_layer and not (is_split(product) or is_in_full(product)) and hint(product.shape[-2]) <= FEW_ROWS


def is_read_once(product: Any, operand: Node) -> bool:
    """Whether one tile of the product takes all that it needs of each element. Otherwise several do."""
    sides = zip(product.args[::-1], product.shape[-2:], strict=False)
    return all(hint(other_side) <= WIDEST for x, other_side in sides if x is operand)


def is_pointwise(node: Node) -> bool:
    return isinstance(node.op, Elementwise) or node.op in (s.cast, s.narrow)


def reduces_a_batch(node: Any) -> bool:
    return bool(node.op is s.reduce and min(node.args[2]) < node.args[0].ndim - 2)


def transient(graph: Graph, products: Collection[Node], stored: Collection[Node] = ()) -> set[Node]:
    """Of those that are made from `products`, but for those that are to be stored."""
    in_full = set(filter(is_in_full, products))
    apart = in_full and in_full - chained_in_full(graph)
    products = {x for x in products if not (is_split(x) or x in apart or x.op is of_windows())}
    return _transient(graph, products, stored) if products else set()


def _transient(graph: Graph, products: Collection[Node], stored: Collection[Node]) -> set[Node]:
    users, dissolving, found = graph.users(), set[Node](), set[Node]()

    def takes_it_in(user: Node, node: Node) -> bool:
        if user in products:
            return node not in user.args[:-2] and is_read_once(user, node)
        if user.op is s.reduce:
            return not is_unrolled(user) or reduces_a_batch(user)
        return user in dissolving and keeps_its_elements(user)

    for node in reversed(graph.nodes):
        if users[node] and all(takes_it_in(user, node) for user in users[node]):
            dissolving.add(node)
    for node in (x for x in graph.nodes if x in dissolving and x not in stored):
        if is_cheap(node) if node in products else keeps_its_elements(node) and not found.isdisjoint(node.inputs):
            found.add(node)
    return found


def feeding(graph: Graph, values: Collection[Node]) -> set[Node]:
    """Those, and all that goes into them element by element."""
    found = set(values)
    for node in reversed(graph.nodes) if found else ():
        if node in found and (is_pointwise(node) or node.op in s.VIEWS):
            found.update(node.inputs)
    return found


def scattered_biases(graph: Graph, passing: Collection[Node]) -> set[Node]:
    """Matrices that are looked up or transposed, and serve a batch of transient values, or several. Tiles want rows."""
    fed, scattered = feeding(graph, passing).difference(passing), set[Node]()
    for node in filter(fed.__contains__, graph.nodes):
        is_transposed = node.op is s.permute and node.args[1][-1] != len(node.args[1]) - 1
        if node.op is s.gather or is_transposed or (keeps_its_elements(node) and scattered.intersection(node.inputs)):
            scattered.add(node)
    repeated = [x.args[0] for x in fed if x.op is s.broadcast and x.args[0] in scattered]
    uses = Counter(x for node in passing if is_pointwise(node) and not node.origin.backward for x in set(node.inputs))
    repeated += (x for x in scattered if uses[x] > 1)
    return {x for x in repeated if x.dtype.is_floating_point and x.ndim > 1 and 1 not in x.shape[-2:]}


def never_saved(graph: Graph, products: Collection[Node]) -> set[Node]:
    """What a backward has to compute for itself. A saved mask would no longer show its limits."""
    passing, limited = transient(graph, products), set[Node]()
    for node in filter(feeding(graph, passing).__contains__, graph.nodes):
        if node.op is implied or ((is_pointwise(node) or node.op in s.VIEWS) and not limited.isdisjoint(node.inputs)):
            limited.add(node)
    return passing | limited | widened(products) | made_for(products)


def keeps_its_elements(node: Node) -> bool:
    return is_pointwise(node) or node.op in (s.reshape, s.permute)


def is_cheap(product: Any) -> bool:
    """The library would also want a copy of each operand of a batch, as of attention's heads."""
    depth, shorter = hint(product.args[-1].shape[-2]), min(map(hint, product.shape[-2:]))
    return product.op is of_split_keys()[0] or (depth <= WIDEST and depth * (1 if product.ndim > 2 else 2) <= shorter)
