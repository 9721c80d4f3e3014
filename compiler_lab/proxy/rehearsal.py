"""Metadata from the CPU's real kernel, run once on zeros that are laid out like the arguments.

PyTorch's meta kernels describe CUDA's kernels. The CPU's lay some results out differently (`svd`, `rfft2`, a
channels-last `group_norm`) and refuse other arguments. A rehearsal gets both right for the price of one eager
call, which is also less than the import of Dynamo that a meta kernel written in Python sets off.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from compiler_lab import internals
from compiler_lab.internals import OpOverload
from compiler_lab.ir.graph import map_arguments
from compiler_lab.ir.sizes import hint
from compiler_lab.ir.symbolic import size_of
from compiler_lab.proxy.tensor import Meta, NoMetadata, dense_strides, tensors_in

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_MOST_ELEMENTS = 1 << 26  # In all the arguments together.
# Zeros are not valid arguments of these, or else decide the shape of the result.
_READ_THEIR_VALUES = (
    *("_assert", "_functional_assert", "_linalg_check_errors", "cholesky", "lu_unpack", "linalg_lu_solve"),
    *("linalg_ldl_solve", "linalg_matrix_sqrth", "segment_reduce", "_segment_reduce", "repeat_interleave"),
    *(
        "_unsafe",
        "_foreach_div",
        "_nested",
        "_ctc_loss",
        "fake_quantize",
        "_fake_quantize",
        "_fused_moving",
        "quantize",
    ),
)
# Code that all devices share lays the result out, and the meta kernel gets that wrong.
_ALIKE_ON_EVERY_DEVICE = (torch.ops.aten.index.Tensor,)
# Tagged as random for the sake of a dropout that this kernel refuses.
_DRAW_NOTHING_ON_THE_CPU = (internals.aten._scaled_dot_product_flash_attention_for_cpu,)


def applies(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device) -> bool:
    if op.namespace != "aten" or op.is_view or op.__name__.startswith(_READ_THEIR_VALUES):
        return False
    if torch.Tag.nondeterministic_seeded in op.tags and op.overloadpacket not in _DRAW_NOTHING_ON_THE_CPU:
        return False
    if torch.Tag.inplace_view in op.tags or kwargs.get("pin_memory"):
        return False
    if "index_put" in op.__name__ and any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1])):
        return False  # How many values a mask takes depends on its own.
    tensors = tensors_in((args, kwargs))
    on_the_cpu = device.type == "cpu" and all(tensor.device.type == "cpu" for tensor in tensors)
    if not tensors or not (on_the_cpu or op in _ALIKE_ON_EVERY_DEVICE):
        return False
    return sum(max(_now(tensor.numel()), _extent(tensor)) for tensor in tensors) <= _MOST_ELEMENTS


def infer(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], by_meta_kernel: Callable[[], Any]) -> Any:
    """With symbolic sizes, the meta kernel still gives the shapes, and the rehearsal the order of the strides."""
    symbolic: list[Any] = []

    def stand_in(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            symbolic.extend([value] * isinstance(value, _SYMBOLIC))
            return value.node.hint if isinstance(value, _SYMBOLIC) else value
        shape, strides, offset = map_arguments(stand_in, (tuple(value.shape), value.stride(), value.storage_offset()))
        return torch.zeros(_extent(value), dtype=value.dtype, device="cpu").as_strided(shape, strides, offset)

    def described(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if value.layout != torch.strided or value.is_conj() or value.is_neg() or value.is_quantized or value.is_nested:
            raise NoMetadata(str(op))
        return Meta.of(value, tensors_in((args, kwargs))[0].device)

    given = map_arguments(stand_in, args)
    if op is torch.ops.aten.index.Tensor and args[0].is_cuda:
        given = (given[0], _as_cuda_lays_them_out(given[1]))
    real = map_arguments(described, op(*given, **map_arguments(stand_in, kwargs)))
    return _laid_out_as(by_meta_kernel(), real) if symbolic else real


def _as_cuda_lays_them_out(indices: list[Any]) -> list[Any]:
    """It makes indices contiguous unless they all have the same strides, and its result follows them."""
    whole = torch.broadcast_tensors(*tensors_in(indices))
    if len({index.stride() for index in whole}) == 1:
        return indices
    return [None if index is None else index.expand(whole[0].shape).contiguous() for index in indices]


def _now(number: Any) -> int:
    return hint(size_of(number))


def _extent(tensor: torch.Tensor) -> int:
    """The elements of storage that it needs."""
    steps = zip(map(_now, tensor.shape), map(_now, tensor.stride()), strict=True)
    return _now(tensor.storage_offset()) + 1 + sum(max(size - 1, 0) * stride for size, stride in steps)


def _laid_out_as(meta: Any, real: Any) -> Any:
    if isinstance(meta, list | tuple):
        return type(meta)(map(_laid_out_as, meta, real))
    if not isinstance(meta, Meta) or not isinstance(real, Meta):
        return real
    if tuple(map(_now, meta.shape)) != real.shape:
        if 0 not in real.shape:
            raise NoMetadata("an operator whose meta kernel disagrees with its kernel")
        return real  # An extra result that the CPU leaves empty.
    if tuple(map(_now, meta.strides)) != real.strides:
        order = sorted(range(len(real.shape)), key=lambda dim: (real.strides[dim], real.shape[dim] > 1))
        meta = replace(meta, strides=dense_strides(meta.shape, order))
    return replace(meta, dtype=real.dtype)
