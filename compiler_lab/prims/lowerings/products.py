"""The one matrix multiplication that is no library call: an outer product, as a sample's gradient of a weight is."""

from __future__ import annotations

from compiler_lab.ir.graph import Node, TensorType
from compiler_lab.prims.builder import Value
from compiler_lab.prims.lowerings.helpers import aten, lowers, wide
from compiler_lab.prims.spelling import DTYPES

_PRODUCTS = (aten.mm.default, aten.bmm.default)


def is_outer_product(node: Node) -> bool:
    """It sums nothing, so it can fuse with whatever reads it, and need never be in memory."""
    if node.op not in _PRODUCTS or node.args[0].type.shape[-1] != 1:
        return False
    return node.type.dtype in DTYPES and node.type.dtype.is_floating_point and node.type.device.type in ("cpu", "cuda")


@lowers(*_PRODUCTS)
def outer_product(out: TensorType, a: Value, b: Value) -> Value:
    return wide(a) * wide(b)  # type: ignore[no-any-return]
