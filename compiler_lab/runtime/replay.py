"""Running a graph again without a trace on the user's tensors or random generators.

    with replaying(executable.modes):
        executable.run(*safe_inputs(inputs, executable.written))

Timing, checking, the kernel editor, the second engine and a failed transaction all replay in this way.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

from compiler_lab.aten.modes import Modes, without_saved_tensor_hooks
from compiler_lab.aten.random import States, generator_of, generators_at
from compiler_lab.ir.boundary import memory_of


def generator_states(devices: Iterable[torch.device] | None = None) -> States:
    """By default, those of the CPU and of every GPU that is in use."""
    everywhere = (torch.default_generator, *torch.cuda.default_generators)
    return {each: each.get_state() for each in (everywhere if devices is None else map(generator_of, devices))}


def generators_kept(devices: Iterable[torch.device] | None = None) -> AbstractContextManager[None]:
    return generators_at(generator_states(devices))


@contextmanager
def replaying(modes: Modes) -> Iterator[None]:
    with generators_kept(), modes.restored(), without_saved_tensor_hooks():
        yield


def safe_inputs(inputs: Sequence[Any], written: Container[int] | None, history: bool = False) -> list[Any]:
    """The inputs, with a copy of each that the graph writes to, or of all where `written` is not known.

    With `history`, a copy needs a gradient if its original does, and is a leaf only if that is.
    """
    safe = list(inputs)
    for position, x in enumerate(inputs):
        if isinstance(x, Tensor) and (written is None or position in written):
            safe[position] = with_history(copy_of(x), x.requires_grad, x.is_leaf) if history else copy_of(x)
    return safe


def copy_of(x: Tensor) -> Tensor:
    """A copy with the same strides and no history. What a broadcast repeats is stored once."""
    with torch.inference_mode(False):
        if x.layout != torch.strided or x.is_nested:
            return x.detach().clone()
        return memory_of(x.detach()).clone().as_strided(x.shape, x.stride()).detach()


def with_history(x: Tensor, requires_grad: bool, is_leaf: bool) -> Tensor:
    """`x` as a leaf of our own, or as computed from one. Autograd lets a program write only to the second kind."""
    leaf = x.detach().requires_grad_(requires_grad)
    return leaf if is_leaf else computed_from(leaf)


def computed_from(leaf: Tensor) -> Tensor:
    with torch.enable_grad():
        return _Computed.apply(leaf)  # type: ignore[no-any-return]


class _Computed(torch.autograd.Function):
    """A copy with a history. Unlike `clone`, it keeps any strides."""

    @staticmethod
    def forward(context: Any, leaf: Tensor) -> Tensor:
        return copy_of(leaf)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        return gradients[0]
