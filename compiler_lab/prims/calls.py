"""Operators that stay whole: library calls, which we choose, and fallbacks, for want of a lowering."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from itertools import count
from typing import Any

import torch

from compiler_lab import internals
from compiler_lab.aten.libraries import COLLECTIVE, Library, effects_of, library_of
from compiler_lab.internals import OpOverload
from compiler_lab.ir.boundary import SEND, with_strides
from compiler_lab.ir.graph import Op, map_arguments
from compiler_lab.ir.printer import op_name
from compiler_lab.ir.sizes import Size
from compiler_lab.proxy import data_dependent

aten = torch.ops.aten

# Their last two operands are multiplied, and any before those is added.
MATRIX_PRODUCTS = (aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default)
# These prepare a kernel's operands. They are neither library calls nor fallbacks.
_OUR_OWN = (SEND, data_dependent.ITEM)


@dataclass(frozen=True, eq=False, repr=False)
class Extern(Op):
    target: Callable[..., Any]
    library: Library | None  # None for a fallback.
    operand_strides: tuple[tuple[Size, ...], ...]  # Eager's, for each tensor argument in order.
    is_listed: bool = True  # In the report, as one or the other.

    @property
    def starts_a_collective(self) -> bool:
        """Nothing but the wait for it may read its result, or even copy it."""
        return self.library is COLLECTIVE and not _is_a_wait(self.target)

    @property
    def awaits_a_collective(self) -> bool:
        return self.library is COLLECTIVE and _is_a_wait(self.target)

    def is_private(self, result: int) -> bool:
        """Whether a result is only for the library's own backward. Its meta kernel may not describe it truly."""
        first = self.library.public_results if self.library else None
        return first is not None and result >= first and not self.name.endswith(("backward", "backward_impl"))


def _is_a_wait(op: Any) -> bool:
    return op is internals.collectives.wait_tensor.default


@lru_cache(maxsize=4096)
def extern(op: OpOverload | Op, operand_strides: tuple[tuple[Size, ...], ...]) -> Extern:
    target = op if isinstance(op, OpOverload) else op.reference

    def reference(*args: Any, **kwargs: Any) -> Any:
        position = count()

        def laid_out(value: Any) -> Any:
            if not isinstance(value, torch.Tensor) or _is_a_wait(op):
                return value
            strides = operand_strides[next(position)]
            static = all(isinstance(stride, int) for stride in strides)
            if value.ndim != len(strides):  # A library's private result, which it gets back as it made it.
                return value
            return with_strides(value, strides) if static else value.contiguous()  # type: ignore[arg-type]

        return target(*map_arguments(laid_out, args), **map_arguments(laid_out, kwargs))

    effects = effects_of(op)
    if library_of(op) is None:  # Nothing is assumed of a fallback, so it runs in its turn even if it is unused.
        effects = replace(effects, may_fail=True, waits=True, shares_memory=True)
    return Extern(op_name(op), reference, target, library_of(op), operand_strides, op not in _OUR_OWN, effects=effects)


@cache
def preparation(op: Op) -> Extern:
    """As a call that no report lists, since it only prepares memory."""
    return Extern(op.name, op.reference, op.reference, None, (), is_listed=False, effects=op.effects)
