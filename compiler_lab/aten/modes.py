"""The thread's settings that decide which operators a graph turns into."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from compiler_lab import internals

_DEVICES = ("cpu", "cuda")


@dataclass(frozen=True)
class Modes:
    grad: bool
    autocast: tuple[tuple[bool, torch.dtype], ...]

    @classmethod
    def current(cls) -> Modes:
        autocast = tuple((torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in _DEVICES)
        return cls(torch.is_grad_enabled(), autocast)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """These settings, for the length of a block."""
        outside = Modes.current()
        self.restore()
        try:
            yield
        finally:
            outside.restore()

    def restore(self) -> None:
        internals.set_grad_enabled(self.grad)
        for device, (enabled, dtype) in zip(_DEVICES, self.autocast, strict=True):
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)


def has_saved_tensor_hooks() -> bool:
    return internals.top_saved_tensors_default_hooks(True) is not None


@contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """The caller's hooks, a checkpoint's among them, are for the real tensors that the compiled graph saves."""
    hooks = []
    while top := internals.top_saved_tensors_default_hooks(True):
        hooks.append(top)
        internals.pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for pack, unpack in reversed(hooks):
            internals.push_saved_tensors_default_hooks(pack, unpack)
