"""The operators on lists of tensors that optimizers use. Each is its ordinary operator, once for each position."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from compiler_lab.ir.graph import TensorType
from compiler_lab.prims.builder import Value
from compiler_lab.prims.lowerings.helpers import (
    NoLowering,
    aten,
    find,
    lowers,
)

_SAME_NAME = (
    *("abs", "acos", "add", "addcdiv", "addcmul", "asin", "atan", "ceil", "clamp_max", "clamp_min", "clone", "copy"),
    *("cos", "cosh", "div", "erf", "erfc", "exp", "expm1", "floor", "frac", "lerp", "lgamma", "log", "log10", "log1p"),
    *("log2", "maximum", "minimum", "mul", "neg", "pow", "reciprocal", "rsqrt", "sigmoid", "sign", "sin", "sinh"),
    *("sqrt", "sub", "tan", "tanh", "trunc", "zero"),
)
_ORDINARY = {name: getattr(aten, name) for name in _SAME_NAME} | {
    "round": aten.round.default,
    "max": aten.max.default,
    "norm": aten.linalg_vector_norm,
}


def _for_each(op: Any) -> Callable[..., tuple[Value | None, ...]]:
    def lowering(out: Sequence[TensorType], *args: Any, **kwargs: Any) -> tuple[Value | None, ...]:
        ordinary = find(op)
        if ordinary is None or any(isinstance(arg, Value) and arg.ndim for arg in args):  # A tensor of numbers.
            raise NoLowering
        if op is aten.linalg_vector_norm:
            args = args[:2]  # The dtype is the result's.

        def at(position: int) -> list[Any]:
            return [arg[position] if isinstance(arg, list | tuple) else arg for arg in args]

        return tuple(None if type_.numel == 0 else ordinary(type_, *at(n), **kwargs) for n, type_ in enumerate(out))

    return lowering


for _name, _op in _ORDINARY.items():
    if hasattr(aten, f"_foreach_{_name}"):
        lowers(getattr(aten, f"_foreach_{_name}"))(_for_each(_op))
