"""A guess at how a value will lie in memory, for the passes that run before fusion has decided it."""

from __future__ import annotations

from collections import deque
from typing import Any, NamedTuple

from compiler_lab.aten.libraries import CONVOLUTION
from compiler_lab.ir.boundary import GETITEM
from compiler_lab.ir.sizes import hint, product
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Value
from compiler_lab.prims.elementwise import Elementwise

_MOST_VISITED, _DEEPEST = 64, 6  # Operands with the same dimensions, and views one behind another.


class _Guess(NamedTuple):
    dim: int
    is_convolved: bool = False


def innermost(x: Value) -> int:
    """The dimension that runs along memory: that of the nearest operand which has a layout.

    On a CPU a convolution's counts for more than a nearer one, which will be transposed to suit it.
    """
    return (_guess(x, {}, _DEEPEST) or _Guess(_long(x)[-1])).dim


def is_by_rows(x: Value) -> bool:
    """Whether a CPU's vectors run along the image's rows, where each lane is under other windows."""
    return x.device.type == "cpu" and innermost(x) == x.ndim - 1


def _long(x: Value) -> list[int]:
    return [dim for dim, size in enumerate(x.shape) if size != 1] or [0]


def _guess(x: Value, known: dict[Value, _Guess | None], depth: int) -> _Guess | None:
    long, pending, seen, nearest = _long(x), deque([x]), set[Value](), None
    while pending and len(seen) < _MOST_VISITED:
        if (node := pending.popleft()) in seen:
            continue
        seen.add(node)
        if node not in known:
            known[node] = _own(node, long, known, depth)
        if (found := known[node]) is None:
            pending += _with_the_same_dimensions(node)
        elif found.dim in long and (found.is_convolved or x.device.type != "cpu"):
            return found
        elif found.dim in long:
            nearest = nearest or found
    return nearest


def _own(node: Any, long: list[int], known: dict[Value, _Guess | None], depth: int) -> _Guess | None:
    call = node.args[0] if node.op is GETITEM else node
    if getattr(call.op, "library", None) is CONVOLUTION and node.ndim > (2 if node.device.type == "cpu" else 3):
        return _Guess(1, is_convolved=True)
    if node.type.strides is not None:
        return _Guess(min(long, key=lambda dim: (dim < node.ndim and hint(node.type.strides[dim])) or 1 << 62))
    if node.op not in (s.permute, s.reshape, s.reduce) or not depth or len(known) > _DEEPEST * _MOST_VISITED:
        return None
    source = node.args[0]
    if node.op is s.reshape and not (node.shape[:1] == source.shape[:1] and source.ndim > 2):
        return None
    if (found := _guess(source, known, depth - 1)) is None and node.op is not s.permute:
        return None
    dim, is_convolved = found or _Guess(_long(source)[-1])
    if node.op is s.permute:
        return _Guess(node.args[1].index(dim), is_convolved)
    if node.op is s.reduce:
        return None if dim in node.args[2] else _Guess(dim - sum(d < dim for d in node.args[2]), is_convolved)
    # What ran along memory before still does, if the reshape keeps it apart from what follows it.
    after = product(source.shape[dim + 1 :])
    kept = (d for d, size in enumerate(node.shape) if size != 1 and product(node.shape[d + 1 :]) == after)
    return _Guess(next(kept, long[-1]), is_convolved)


def _with_the_same_dimensions(node: Any) -> list[Value]:
    if isinstance(node.op, Elementwise) or node.op in (s.cast, s.narrow, s.concat, s.slice_, s.windows, s.scan):
        return list(node.inputs)
    follows = node.op is s.gather and all(isinstance(at, Value) or at == dim for dim, at in enumerate(node.args[1]))
    return [node.args[0]] if follows and node.args[0].ndim > 2 else []
