"""The operations that every graph shares: how values come in, and how they are handed back as memory."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from compiler_lab import internals
from compiler_lab.ir.effects import UNKNOWN, Effects
from compiler_lab.ir.graph import Op
from compiler_lab.ir.strides import of_pairs, reach


def copy_with_strides(x: Tensor, strides: Sequence[int]) -> Tensor:
    copy = torch.empty_strided(x.shape, strides, dtype=x.dtype, device=x.device)
    distinct = tuple(slice(1 if stride == 0 else None) for stride in strides)
    copy[distinct].copy_(x[distinct])
    return copy


def with_strides(x: Tensor, strides: Sequence[int]) -> Tensor:
    """`x` laid out with these strides. It is copied only if its elements have to move."""
    if x.stride() == tuple(strides):
        return x
    if all(size == 1 or old == new for size, old, new in zip(x.shape, x.stride(), strides, strict=True)):
        return x.as_strided(x.shape, strides)
    return copy_with_strides(x, strides)


def view_of(base: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    """As `as_strided`, with the offset counted from where `base` starts."""
    base = base.detach() if base.requires_grad else base
    return base.as_strided(shape, strides, base.storage_offset() + offset)


def reach_of(x: Tensor) -> int:
    return reach(x.shape, x.stride()) if x.numel() else 0


def memory_of(x: Tensor) -> Tensor:
    """The elements of memory from its first to its last, as a vector."""
    return view_of(x, (reach_of(x),), (1,), 0)


def seen_as(
    base: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int, dtype: torch.dtype, conj: bool, neg: bool
) -> Tensor:
    """A view that takes complex numbers for pairs of reals or the reverse, or that conjugates or negates them."""
    if dtype.is_complex and not base.is_complex():
        pairs = base.as_strided((*shape, 2), of_pairs(strides), base.storage_offset() + 2 * offset)
        view = torch.view_as_complex(pairs)
    else:
        base = base if base.dtype == dtype else torch.view_as_real(base)
        view = base.as_strided(shape, strides, base.storage_offset() + offset)
    view = view.conj() if conj else view
    return internals.aten._neg_view(view) if neg else view  # type: ignore[no-any-return]


def as_complex(pairs: Tensor, strides: Sequence[int]) -> Tensor:
    lay_out = copy_with_strides if pairs.storage_offset() % 2 else with_strides
    return torch.view_as_complex(lay_out(pairs, of_pairs(strides)))


def alias_of(base: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int, *kind: Any) -> Tensor:
    """A view for the caller. Had it been made with the grad mode off, autograd would refuse later writes to it."""
    with torch.enable_grad():
        if kind:
            return seen_as(base.detach() if base.requires_grad else base, shape, strides, offset, *kind)
        return view_of(base, shape, strides, offset)


def same_memory(x: Tensor) -> Tensor:
    """Another tensor in the memory of `x`, which is an inference tensor if that mode is on, whatever `x` is."""
    return x.new_empty(0).set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())  # type: ignore[no-any-return, call-overload]


def overwrite(target: Tensor, value: Tensor, counted: bool = True) -> None:
    """A write that is not `counted` leaves the version as it was, as one through `.data` does."""
    _writable(target, counted).copy_(value)


def overwrite_all(targets: Sequence[Tensor], values: list[Tensor], counted: bool = True) -> None:
    """On a GPU, in one launch where it can."""
    internals.foreach_copy_([_writable(target, counted) for target in targets], values)


def _writable(target: Tensor, counted: bool) -> Tensor:
    if target.is_inference() and not torch.is_inference_mode_enabled():
        return same_memory(target)  # Capture has seen to it that the program wrote to it in inference mode.
    return target.data if not counted else target.detach() if target.requires_grad else target


_SEEN_OUTSIDE = Effects(writes=True)

INPUT = Op("input", lambda: None)
CONSTANT = Op("constant", lambda tensor: tensor)
GETITEM = Op("getitem", operator.getitem)
# send(number, device): a CPU tensor of no dimensions on a GPU. It travels as an argument, so nothing waits.
SEND = Op("send", lambda number, device: torch.full((), number.item(), dtype=number.dtype, device=device))
# call(body, *operands): the one output of the graph `body`, given those inputs. `evaluate` passes it as a function.
CALL = Op("call", lambda body, *operands: body(*operands)[0], effects=UNKNOWN)
# as_real(z) and as_complex(pairs, strides): complex numbers as pairs of reals in a last dimension, and back.
AS_REAL = Op("as_real", lambda z: torch.view_as_real(z.resolve_conj()), effects=Effects(shares_memory=True))
AS_COMPLEX = Op("as_complex", as_complex, effects=Effects(shares_memory=True))

# result(value, strides): new memory that holds the value, for the caller to keep.
RESULT = Op("result", copy_with_strides, effects=_SEEN_OUTSIDE)
# save(value): the value in any layout, for the backward. Nothing that the caller holds shares its memory.
SAVE = Op("save", lambda value: value, effects=_SEEN_OUTSIDE)
# alias(input or result, shape, strides, offset): an output that shares memory with its base.
# It may go on with the last three arguments of `seen_as`.
ALIAS = Op("alias", alias_of)
# crossing(gradient, number, strides): a place where a backward may be cut in two. `specialise` removes it.
CROSSING = Op("crossing", lambda gradient, number, strides: with_strides(gradient, strides), effects=_SEEN_OUTSIDE)
# write_back(input, value): the graph's only effect on what the caller holds. These come last.
WRITE_BACK = Op("write_back", overwrite, effects=_SEEN_OUTSIDE)
