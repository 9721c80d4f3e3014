"""Metadata from the real kernel, run on tiny tensors that are laid out like the arguments.

Many operators only pass their arguments' sizes through. For those, each size is swapped for a small
one and swapped back in the result: a transposed [512, 64] becomes a transposed [3, 2]. The dtype, the
order of the strides and every refusal are then eager's own, for symbolic sizes too.
"""

from __future__ import annotations

from typing import Any

import torch

from compiler_lab.internals import OpOverload
from compiler_lab.ir.graph import map_arguments
from compiler_lab.ir.sizes import Size, hint
from compiler_lab.ir.symbolic import size_of
from compiler_lab.proxy.tensor import Meta, tensors_in

aten = torch.ops.aten


def _packets(names: str) -> frozenset[Any]:
    return frozenset(getattr(aten, name) for name in names.split())


_BROADCASTING = _packets("where masked_fill masked_fill_ copy copy_ floor_divide floor_divide_ rsub gelu hardswish")
_SIZE_KEEPING = _packets(
    "sum mean prod amax amin max min argmax argmin any all var std var_mean std_mean logsumexp linalg_vector_norm "
    "cumsum cumprod clone _to_copy empty_like zeros_like ones_like full_like fill fill_ zero_ flip tril triu "
    "embedding relu_ silu_ hardtanh_ hardswish_ hardsigmoid_ leaky_relu_ gelu_"
)
# What these return, or accept, differs between devices.
_ON_OWN_DEVICE = _packets("_softmax _log_softmax _safe_softmax native_batch_norm cudnn_batch_norm native_layer_norm")


def applies(op: OpOverload, args: tuple[Any, ...]) -> bool:
    if torch.Tag.nondeterministic_seeded in op.tags or any(argument.is_out for argument in op._schema.arguments):
        return False
    if any(map(_has_tied_strides, tensors_in(args))):
        return False
    packet = op.overloadpacket
    return bool(tensors_in(args)) and (_broadcasts(op) or packet in _SIZE_KEEPING or packet in _ON_OWN_DEVICE)


def _has_tied_strides(x: torch.Tensor) -> bool:
    """As overlapping windows may. Eager then orders the result's strides by the real sizes."""
    steps = zip(x.stride(), x.shape, strict=True)
    moving = [step for stride, size in steps if (step := hint(size_of(stride))) and hint(size_of(size)) > 1]
    return len(set(moving)) < len(moving)


def _broadcasts(op: OpOverload) -> bool:
    return (torch.Tag.pointwise in op.tags and op.namespace == "aten") or op.overloadpacket in _BROADCASTING


def infer(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device) -> Any:
    tensors = tensors_in((args, kwargs))
    equal = _equate_sizes(op, tensors)
    sizes: dict[Size, Any] = {size_of(size): size for tensor in tensors for size in tensor.shape if size > 1}
    small = {size: position + 2 for position, size in enumerate(sizes)}
    large = {small[size]: original for size, original in sizes.items()}
    for pair in equal:
        kept, merged = (small[size_of(size)] for size in pair)
        small = {size: kept if number == merged else number for size, number in small.items()}
    fill = 0 if op.overloadpacket is aten.embedding else 1  # A valid index, or a valid divisor.

    def run(where: torch.device) -> Any:
        def shrink(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return _shrink(value, small, fill, where if value.device.type != "cpu" else value.device)
            if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
                return value.node.hint
            return where if isinstance(value, torch.device) else value

        tiny = list(map_arguments(shrink, args))
        if op.overloadpacket is aten.native_layer_norm:
            tiny[1] = [small.get(size_of(size), hint(size_of(size))) for size in args[1]]
        if op.overloadpacket is aten.embedding:
            tiny = tiny[:2]
        return op(*tiny, **map_arguments(shrink, {key: value for key, value in kwargs.items() if key != "pin_memory"}))

    try:
        result = run(device if op.overloadpacket in _ON_OWN_DEVICE else torch.device("cpu"))
    except RuntimeError:
        if device.type == "cpu":
            raise
        result = run(device)
    if op._schema.is_mutable:
        return Meta.of(args[0])
    return map_arguments(lambda value: _enlarge(value, large, device) if value is not None else None, result)


def _equate_sizes(op: OpOverload, tensors: list[torch.Tensor]) -> list[tuple[Any, Any]]:
    """The pairs of sizes that must agree. Comparing makes two symbols one, but leaves `n // 2` and `n - n // 2` two."""
    pairs = []
    aligned = _broadcasts(op) or op.overloadpacket is aten.native_layer_norm
    if aligned or op.overloadpacket in (aten.native_batch_norm, aten.cudnn_batch_norm):
        seen = {} if aligned else {-1: tensors[0].shape[1]}
        for tensor in tensors if aligned else tensors[1:]:
            for dim in range(-tensor.ndim, 0):
                if tensor.shape[dim] != 1 and seen.setdefault(dim, tensor.shape[dim]) != tensor.shape[dim]:
                    raise RuntimeError(f"{op} got sizes {seen[dim]} and {tensor.shape[dim]}, which do not match")
                pairs += [(seen[dim], tensor.shape[dim])] if tensor.shape[dim] > 1 else []
    return pairs


def _shrink(tensor: torch.Tensor, small: dict[Size, int], fill: int, device: torch.device) -> torch.Tensor:
    shape = [small.get(size_of(size)) or int(size) for size in tensor.shape]  # Sizes 0 and 1 stay as they are.
    real, strides = tensor.stride(), [0] * tensor.ndim
    steps: dict[Size, Any] = {0: 0, 1: 1}  # A real stride or extent -> the miniature's.
    extent: Any = 1
    for dim in sorted(range(tensor.ndim), key=real.__getitem__):
        if shape[dim] == 1:
            strides[dim] = steps.get(size_of(real[dim]), extent + 1)
            continue
        strides[dim] = steps.get(size_of(real[dim]), extent + 1)  # Where there is a gap, leave one.
        if 0 < strides[dim] < extent:  # Overlapping windows.
            strides[dim] = extent + 1
        extent = max(extent, strides[dim] * shape[dim])
        steps.setdefault(size_of(real[dim]), strides[dim])
        steps.setdefault(size_of(real[dim] * tensor.shape[dim]), strides[dim] * shape[dim])
    return torch.full((extent,), fill, dtype=tensor.dtype, device=device).as_strided(shape, strides)  # type: ignore[arg-type]


def _enlarge(tiny: torch.Tensor, large: dict[int, Any], device: torch.device) -> Meta:
    shape = tuple(large.get(size, size) for size in tiny.shape)
    strides: list[Any] = [1] * tiny.ndim
    step: Any = 1
    for dim in sorted(range(tiny.ndim), key=lambda dim: (tiny.stride(dim), tiny.shape[dim] > 1)):
        strides[dim] = step
        step = step * shape[dim] if tiny.shape[dim] > 1 else step
    return Meta(shape, tuple(strides), tiny.dtype, device)
