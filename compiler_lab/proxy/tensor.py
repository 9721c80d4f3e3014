"""The proxy tensor, and the plain description of a tensor that it is made from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from compiler_lab import internals

if TYPE_CHECKING:
    from compiler_lab.proxy.mode import ProxyMode


class DataDependent(Exception):
    """The result of an operator, or its shape, depends on the values in a tensor."""


class NoMetadata(Exception):
    """We cannot tell what an operator returns without running it."""


@dataclass(frozen=True, slots=True, eq=False)
class Meta:
    """All there is to a tensor but its values. Each number is an `int` or a `torch.SymInt`."""

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device
    offset: Any = 0

    @classmethod
    def of(cls, tensor: torch.Tensor, device: torch.device | None = None) -> Meta:
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, device or tensor.device, tensor.storage_offset())


def dense_strides(shape: Sequence[Any], innermost_first: Sequence[int] | None = None) -> tuple[Any, ...]:
    """The strides of a tensor with no gaps. By default the last dimension is innermost."""
    strides, step = [1] * len(shape), 1
    for dim in reversed(range(len(shape))) if innermost_first is None else innermost_first:
        strides[dim] = step
        step = step * (max(shape[dim], 1) if isinstance(shape[dim], int) else shape[dim])
    return tuple(strides)


class Proxy(torch.Tensor):
    """Proxies that would share memory have the same `memory` object."""

    mode: ProxyMode  # type: ignore[assignment]
    memory: object
    kind: type = torch.Tensor  # The class of the tensor that it stands for, if that wraps other proxies.

    __torch_function__ = internals.disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: type[Proxy], meta: Meta, mode: ProxyMode, memory: object | None = None) -> Proxy:
        proxy: Proxy = internals.make_wrapper_subclass(  # type: ignore[assignment]
            cls, meta.shape, strides=meta.strides, storage_offset=meta.offset, dtype=meta.dtype, device=meta.device
        )
        proxy.mode, proxy.memory = mode, memory or object()
        return proxy

    def __init__(self, meta: Meta, mode: ProxyMode, memory: object | None = None) -> None:
        pass

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Proxy({list(self.shape)}, {self.dtype}, {self.device})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached only when the proxy is used outside its mode."""
        mode = next(t.mode for t in tensors_in((args, kwargs)) if isinstance(t, Proxy))
        return mode.__torch_dispatch__(op, types, args, kwargs)

    def set_geometry(self, meta: Meta) -> None:
        """Change the shape and strides in place, as `unsqueeze_` does."""
        with internals.DisableTorchDispatch(), internals.PreserveDispatchKeyGuard(), torch.no_grad():
            internals.set_meta_in_tls_dispatch_include(True)
            with internals.AutoDispatchBelowADInplaceOrView():
                torch.ops.aten.set_.source_Storage_storage_offset(
                    self, self.untyped_storage(), meta.offset, meta.shape, meta.strides
                )


def tensors_in(value: Any) -> list[torch.Tensor]:
    """The tensors among an operator's arguments or results, in order."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    return [tensor for item in value for tensor in tensors_in(item)] if isinstance(value, list | tuple) else []
