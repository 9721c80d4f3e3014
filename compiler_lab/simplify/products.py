"""Rewrites of matrix products."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from compiler_lab import internals
from compiler_lab.ir.graph import Graph, Node, TensorType
from compiler_lab.ir.sizes import hint
from compiler_lab.ir.strides import ALIGNMENT, row_major
from compiler_lab.ir.target import Target
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Value, current
from compiler_lab.prims.calls import Extern, extern
from compiler_lab.prims.lowerings.helpers import padded
from compiler_lab.prims.products import generable, is_pointwise, transient

ONEDNN = "onednn-products"

_LEAST_SIDE = 384  # From here on, copying the operands always costs less than the faster kernel saves.
_UNALIGNED = 9  # How much slower than the card's full rate the library multiplies rows that are not aligned.
_TILE, _MOST_UNBATCHED = 64, 32
_CALL = 8  # Launches, for the host's time to call the library.
_FEWEST_ROWS, _FEWEST_WEIGHTS = 16, 1 << 22  # For a second call to pay.
_FEWEST_TO_TRANSPOSE = 1 << 19  # Weights.
# With fewer or more, transposing gains little, or takes up to twice as long.
_ROWS_TO_TRANSPOSE_ON_INTEL = range(8, 49)
_LEAST_FOR_ONEDNN = 1 << 25  # Multiplications. It lays the weights out on each call.
_FEWEST_TO_FILL = 1 << 15  # Elements of a result. Fewer stay in the cache.
_FEWEST_TO_COPY = 512  # Columns, for oneDNN to repay a transposed copy of the first operand.


def product_of(op: Extern, *operands: Value) -> Value:
    a, b = operands[-2:]
    shape = (*a.shape[:-1], b.shape[-1])
    return current().emit(op, operands, {}, TensorType(shape, a.dtype, a.device, row_major(shape)))


def _uses_tensor_cores(target: Target, added: Sequence[Value], b: Value) -> bool:
    is_narrow = b.dtype in (torch.float16, torch.bfloat16)
    return target.language == "triton" and is_narrow and all(x.shape == b.shape[-1:] for x in added)


def split_off(op: Extern, target: Target, *operands: Value) -> Value | None:
    """A linear layer's last few columns as a product of their own, so that the others are aligned with no copy."""
    *added, a, b = operands
    inner, columns = b.shape
    if not (_uses_tensor_cores(target, added, b) and isinstance(inner, int) and isinstance(columns, int)):
        return None
    is_a_weight = b.op is s.permute and b.args[0].type.strides == (inner, 1) and op.operand_strides[-2][1] == 1
    is_large = hint(a.shape[0]) >= _FEWEST_ROWS and inner * columns >= _FEWEST_WEIGHTS and columns > ALIGNMENT
    if not (is_a_weight and is_large and (spare := columns % ALIGNMENT)) or inner % ALIGNMENT:
        return None
    parts = [
        product_of(op, *(s.slice_of(x, 0, start, count) for x in added), a, s.slice_of(b, 1, start, count))
        for start, count in ((0, columns - spare), (columns - spare, spare))
    ]
    return s.concat(parts, 1)


def apart_from_transients(graph: Graph) -> set[Node]:
    """All but the products that take a value which is never stored, or make one that padding would have to cut."""
    passing = transient(graph, generable(graph))
    whole = {x for x in passing if isinstance(x.op, Extern) and x.type.shape[-1] % ALIGNMENT == 0}
    return {node for node in graph.nodes if passing.isdisjoint(node.inputs) and (node not in passing or node in whole)}


def pad(op: Extern, target: Target, *operands: Value) -> Value | None:
    """On operands padded with zeros, where a dimension that runs along memory is misaligned."""
    *added, a, b = operands
    (*batch, rows, inner), columns = a.shape, b.shape[-1]
    if not _uses_tensor_cores(target, [x for x in added if x.shape != (*batch, rows, columns)], b):
        return None
    a_by_rows, b_by_rows = (strides[-1] == 1 for strides in op.operand_strides[-2:])
    runs_along_memory = (not a_by_rows, a_by_rows or not b_by_rows, True)
    down, deep, across = (
        -size % ALIGNMENT if matters and isinstance(size, int) else 0
        for size, matters in zip((rows, inner, columns), runs_along_memory, strict=True)
    )
    copied = a.type.bytes * bool(down or deep) + b.type.bytes * bool(deep or across)
    if not copied or not (min(map(hint, (rows, inner, columns))) >= _LEAST_SIDE or _repays(target, a, b, copied)):
        return None
    product = product_of(
        op, *(_grown(x, *(down, across)[-x.ndim :]) for x in added), _grown(a, down, deep), _grown(b, deep, across)
    )
    return s.slice_of(s.slice_of(product, a.ndim - 2, 0, rows), a.ndim - 1, 0, columns)


def _repays(target: Target, a: Value, b: Value, copied: int) -> bool:
    """Whether copying so many bytes takes less time than aligned rows save."""
    multiplying, moving = _microseconds(target, a, b)
    copying = 2 * target.launch_time + 3 * copied / target.bytes_rate
    return max(2 * multiplying, moving) + copying < max(_UNALIGNED * multiplying, 2.5 * moving)


def _microseconds(target: Target, a: Value, b: Value) -> tuple[float, float]:
    """Of its arithmetic and of its traffic, at the card's full rates."""
    rate = target.product_rate if a.dtype.itemsize == 2 else 2 * target.operations_rate
    moved = a.type.bytes + b.type.bytes + current().replaced_type.bytes
    return 2 * hint(a.type.numel * b.shape[-1]) / rate, moved / target.bytes_rate


def one_by_one(op: Extern, target: Target, a: Value, b: Value) -> Value | None:
    batch, rows, columns = a.shape[0], hint(a.shape[1]), hint(b.shape[2])
    if not isinstance(batch, int) or not 1 < batch <= _MOST_UNBATCHED or not rows * columns:
        return None
    tiles, (multiplying, moving) = batch * -(-rows // _TILE) * -(-columns // _TILE), _microseconds(target, a, b)
    together = max(multiplying, moving / 2) * target.processors / tiles
    if 2 * (max(multiplying, moving) + batch * _CALL * target.launch_time) > together:
        return None
    single = extern(torch.ops.aten.mm.default, tuple(strides[1:] for strides in op.operand_strides))
    matrices = ([s.reshape_to(s.slice_(x, 0, n, 1, 1), x.shape[1:]) for x in (a, b)] for n in range(batch))
    return s.concat([s.reshape_to(product_of(single, *pair), (1, a.shape[1], b.shape[2])) for pair in matrices], 0)


def by_onednn(op: Extern, target: Target, *operands: Value) -> Value | None:
    """A large float32 product as oneDNN's linear layer, which uses all of the processor where MKL does not."""
    *added, a, b = operands
    (rows, inner), columns = a.shape, b.shape[1]
    a_by_rows, b_by_rows = (strides[1] == 1 for strides in op.operand_strides[-2:])
    is_quicker = target.has_slow_blas and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    is_large = hint(rows) > 1 and hint(rows * inner * columns) >= _LEAST_FOR_ONEDNN
    has_terms = isinstance(inner, int)  # A size that varies may come to zero, which oneDNN refuses.
    repays = a_by_rows or hint(columns) >= _FEWEST_TO_COPY
    if not (is_quicker and b.dtype == torch.float32 and is_large and has_terms and repays):
        return None
    bias = added.pop() if added and added[0].shape == (columns,) else None
    strides = (row_major(a.shape), (1, columns) if b_by_rows else (inner, 1), *[(1,)] * (bias is not None))
    linear = extern(internals.mkldnn._linear_pointwise.default, strides)
    type_ = TensorType((rows, columns), a.dtype, a.device, row_major((rows, columns)))
    product = current().emit(linear, (a, s.permute_to(b, (1, 0)), bias, "none", [], ""), {}, type_)
    return product + added[0] if added else product


def weights_first(op: Extern, target: Target, *operands: Value) -> Value | None:
    """`x @ w.T` as `(w @ x.T).T`, for few rows. The CPU's library is quickest when the larger operand comes first."""
    *added, a, b = operands
    (rows, inner), columns = map(hint, a.shape), hint(b.shape[1])
    a_by_rows, b_by_rows = (strides[1] == 1 for strides in op.operand_strides[-2:])
    is_large = inner * columns >= _FEWEST_TO_TRANSPOSE and columns >= 2 * rows
    if target.has_intel_blas:
        suits = not b_by_rows and rows in _ROWS_TO_TRANSPOSE_ON_INTEL
    else:  # The rows then run along the vectors, and a last vector that is partly filled takes back much of the gain.
        suits = rows % 16 == 0 or (target.has_slow_blas and not b_by_rows and (rows % 8 == 0 or rows < 128))
    if not (b.dtype == torch.float32 and a_by_rows and is_large and rows > 1 and suits):
        return None
    transposed_op = extern(torch.ops.aten.mm.default, (op.operand_strides[-1][::-1], row_major(a.shape)[::-1]))
    transposed = s.permute_to(product_of(transposed_op, s.permute_to(b, (1, 0)), s.permute_to(a, (1, 0))), (1, 0))
    return transposed + added[0] if added else transposed


def read_by_kernels(graph: Graph) -> set[Node]:
    """The values that only pointwise work and reductions use."""
    users, found = graph.users(), set[Node]()
    for node in reversed(graph.nodes):
        if all(x in found if x.op in s.VIEWS else is_pointwise(x) or x.op is s.reduce for x in users[node]):
            found.add(node)
    return found


def bias_afterwards(op: Extern, target: Target, added: Value, a: Value, b: Value) -> Value | None:
    """The CPU's library first fills the result with the bias, which takes a pass over memory."""
    if b.dtype not in (torch.float32, torch.float64) or hint(a.shape[0] * b.shape[1]) < _FEWEST_TO_FILL:
        return None
    return product_of(extern(torch.ops.aten.mm.default, op.operand_strides[1:]), a, b) + added


def _grown(x: Value, *amounts: int) -> Value:
    """Its last dimensions, by these amounts."""
    if x.op is s.permute and x.args[1][-2:] == (x.ndim - 1, x.ndim - 2):  # A matrix and its transpose share one copy.
        return s.permute_to(_grown(x.args[0], *amounts[::-1]), x.args[1])
    for dim, amount in enumerate(amounts, x.ndim - len(amounts)):
        x = padded(x, dim, 0, amount, 0)
    return x
