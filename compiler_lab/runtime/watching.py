"""Whether the program can see the gradient of a tensor that compiled code returned, and also computed others from.

If it cannot, that gradient need never be stored, and the backward runs through it as if it had not been returned.
"""

from __future__ import annotations

import sys
import weakref
from collections import OrderedDict
from collections.abc import Iterable
from types import FrameType
from typing import Any

from torch import Tensor

from compiler_lab import internals
from compiler_lab.autograd.regions import Edge


class Watch:
    """It keeps the tensor's history, and not its memory."""

    __slots__ = ("__weakref__", "handle", "hooks", "tensor")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = weakref.ref(tensor)
        if tensor._backward_hooks is None:  # `register_hook` adds to this table, and its hooks outlive the tensor.
            tensor._backward_hooks = OrderedDict()
            tensor.grad_fn._register_hook_dict(tensor)  # type: ignore[union-attr]
        self.hooks = tensor._backward_hooks
        self.handle = _same_without_being_a_view(tensor, tensor.shape)  # A gradient for it is one for the tensor.
        self.handle.data = tensor.new_empty(0)

    @property
    def edge(self) -> Edge:
        return self.handle.grad_fn.next_functions[0]  # type: ignore[no-any-return]

    def is_hooked(self) -> bool:
        tensor = self.tensor()
        return bool(self.hooks or (tensor is not None and tensor.retains_grad) or getattr(self.edge[0], "is_hooked", 0))


_same_without_being_a_view = internals.aten._unsafe_view.default


def watched(watches: dict[int, weakref.ref[Watch]]) -> frozenset[int]:
    """Those whose gradient the running backward must hand to autograd."""
    alive = {number: watch for number, reference in watches.items() if (watch := reference())}
    named = _named_edges() if alive and not internals.is_checkpoint_valid() else ()
    return frozenset(n for n, watch in alive.items() if named is None or watch.is_hooked() or watch.edge in named)


def _named_edges() -> set[Edge] | None:
    """The `inputs` of `autograd.grad`, which the engine does not tell its nodes. None if they cannot be found.

    On a GPU the caller waits in another thread. Taking those of every such caller can only cost time.
    """
    calls = [frame.f_locals["args"] for frame in _frames() if frame.f_code is _run_backward.__code__]
    inputs = [x for _, _, _, given, *_ in calls for x in given or ()]
    return {(x.grad_fn if isinstance(x, Tensor) else x.node, x.output_nr) for x in inputs} or None


_run_backward: Any = internals.engine_run_backward


def _frames() -> Iterable[FrameType]:
    tops: list[Any] = list(sys._current_frames().values())
    while tops:  # It is emptied, since this frame is among them.
        if frame := tops.pop():
            tops.append(frame.f_back)
            yield frame
