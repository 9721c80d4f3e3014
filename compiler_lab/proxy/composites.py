"""Stand-ins for functions of PyTorch whose C++ fixes a proxy's sizes, or lays its result out unlike eager's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from compiler_lab import internals
from compiler_lab.proxy.tensor import tensors_in

aten = torch.ops.aten

_MATMUL_FIXES_SIZES = torch.__version__ < "2.14"
_REACH_MATMUL = ("matmul", "__matmul__", "linear", "multi_head_attention_forward", "scaled_dot_product_attention")
_KERNELS = {
    **{("nearest", rank): getattr(aten, f"upsample_nearest{rank}d") for rank in (1, 2, 3)},
    **{("nearest-exact", rank): getattr(aten, f"_upsample_nearest_exact{rank}d") for rank in (1, 2, 3)},
    ("linear", 1): aten.upsample_linear1d,
    ("bilinear", 2): aten.upsample_bilinear2d,
    ("bicubic", 2): aten.upsample_bicubic2d,
    ("trilinear", 3): aten.upsample_trilinear3d,
}


def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """`torch.nn.functional.interpolate`, which also gets every case that is unusual or wrong."""
    rank, is_nearest = input.ndim - 2, mode.startswith("nearest")
    given = scale_factor if size is None else size
    numbers = list(given) if isinstance(given, Sequence) else [given] * rank
    kinds = (int, float) if size is None else (int, torch.SymInt)
    is_usual = (mode, rank) in _KERNELS and not (recompute_scale_factor or antialias) and len(numbers) == rank
    is_usual &= all(type(number) in kinds for number in numbers) and (size is None or scale_factor is None)
    if not is_usual or (is_nearest and align_corners is not None) or torch.are_deterministic_algorithms_enabled():
        settings = (size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)
        return torch.nn.functional.interpolate(input, *settings)
    scales = [float(number) for number in numbers] if size is None else []
    shape = [math.floor(old * scale) for old, scale in zip(input.shape[2:], scales, strict=True)] if scales else numbers
    result: Tensor = _KERNELS[mode, rank].default(input, shape, *([] if is_nearest else [bool(align_corners)]), *scales)
    return result


def max_pool1d(
    input: Tensor, kernel_size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> Tensor:
    """`torch.max_pool1d`. Where no gradient is needed, the CPU has a kernel of its own, with a contiguous result."""
    if isinstance(input.shape[-1], torch.SymInt) and input.ndim in (2, 3):  # Its C++ would fix the length.
        settings = zip((1, 1, 0, 1), (kernel_size, stride or kernel_size, padding, dilation), strict=True)
        pairs = [[down, *(across if isinstance(across, Sequence) else [across])] for down, across in settings]
        pooled = torch.max_pool2d(input.unsqueeze(-2), *pairs, ceil_mode).squeeze(-2)  # type: ignore[call-arg]
    else:
        pooled = torch.max_pool1d(input, kernel_size, stride, padding, dilation, ceil_mode)
    return pooled.contiguous() if pooled.device.type == "cpu" and not pooled.requires_grad else pooled


def keeping_sizes(target: Any, operands: Any) -> AbstractContextManager[Any]:
    """Where to call `target` on proxies. In older versions only the Python form of `matmul` keeps symbols."""
    may_fix = _MATMUL_FIXES_SIZES and getattr(target, "__name__", target) in _REACH_MATMUL
    if may_fix and any(isinstance(size, torch.SymInt) for x in tensors_in(operands) for size in x.shape):
        return internals.EnablePythonDispatcher()  # type: ignore[no-any-return]
    return nullcontext()
