"""The tensors of zeros that have no memory, which forward-mode differentiation uses for a tangent that is absent.

Eager skips the arithmetic on one, so that its product with an infinity is zero and not NaN.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from compiler_lab import internals
from compiler_lab.proxy.tensor import Meta

aten = internals.aten

MAKE = aten._efficientzerotensor.default

_PRODUCTS = (aten.mul.Tensor, aten.mul.Scalar, aten.dot.default, aten.vdot.default, aten.linalg_cross.default)
_SUMS = (aten.add.Tensor, aten.sub.Tensor)


class NoMemory:
    """The `Proxy.memory` of such a tensor, and of its views."""


def shortcut(call: Callable[..., Any], op: Any, args: Any, kwargs: Any, meta: Callable[[], Meta]) -> Any:
    """What eager gives in place of running `op`, if anything. `call` runs an operator, and `meta` describes `op`."""
    zero = [type(getattr(x, "memory", None)) is NoMemory for x in args[:2]]
    if not any(zero):
        return None
    if op in _PRODUCTS or (op is aten.div.Tensor and not zero[1]) or (op in _SUMS and all(zero)):
        return call(MAKE, list(meta().shape), dtype=meta().dtype, device=meta().device)
    if op not in _SUMS or not isinstance(other := args[zero[0]], torch.Tensor) or other.device != meta().device:
        return None
    copy = call(aten._to_copy.default, call(aten.expand.default, other, list(meta().shape)), dtype=meta().dtype)
    scale = kwargs.get("alpha", 1) * (-1 if op is aten.sub.Tensor else 1)
    return call(aten.mul.Tensor, copy, scale) if zero[0] and scale != 1 else copy
