"""The one check on tensors that reach a kernel past the guards: gradients, saved values and the results of calls.

A kernel reads memory, at the strides that it was generated for. Addresses that are not aligned are the launcher's care.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from compiler_lab import internals
from compiler_lab.ir.boundary import copy_with_strides, with_strides

_PLAIN = (Tensor, torch.nn.Parameter)


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> Layout:
        return cls(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)


def is_plain(tensor: Tensor) -> bool:
    """A sparse tensor is not, nor one of a subclass, nor one that `vmap` has batched. No kernel can read those."""
    return type(tensor) in _PLAIN and internals.has_storage(tensor)


def in_memory(tensor: Tensor) -> Tensor:
    """`tensor`, or a copy of it if its memory does not hold its values as they are."""
    if tensor.data_ptr() or not tensor.numel() or tensor.is_meta:
        return tensor.resolve_conj().resolve_neg() if tensor.is_neg() or tensor.is_conj() else tensor
    if not tensor._is_zerotensor():
        raise RuntimeError(f"A tensor of shape {list(tensor.shape)} is needed, but its memory has been freed.")
    return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def conform(tensor: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """`tensor` as kernels expect it. Another shape or dtype is an error."""
    if tensor.shape != shape or tensor.dtype != dtype:
        raise RuntimeError(f"Expected {dtype} {list(shape)}, but got {tensor.dtype} {list(tensor.shape)}.")
    tensor = in_memory(tensor)
    return tensor if tensor.stride() == strides else with_strides(tensor, strides)


def aligned(tensor: Tensor) -> Tensor:
    """For the library's attention, where it runs in the place of a kernel that takes any address."""
    return copy_with_strides(tensor, tensor.stride()) if tensor.data_ptr() % 16 else tensor


def restore(saved: Tensor | None, layout: Layout | None) -> Tensor | None:
    """A saved value as the forward left it. The program's hooks may have moved it, or have taken a mask for numbers."""
    if saved is None or layout is None:
        return saved
    shape, strides, dtype, device = layout
    if saved.dtype is not dtype or saved.device != device:
        saved = saved.to(device, dtype)
    return conform(saved, shape, strides, dtype)
