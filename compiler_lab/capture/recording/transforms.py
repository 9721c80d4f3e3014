"""The `torch.func` transforms that captured code has entered, and the derivatives that it has taken.

Inside a transform PyTorch wraps each tensor, and so each proxy. The interpreter holds a shell in the wrapper's place: a
proxy with its shape, for which the wrapper is swapped in while an operation runs. Only then are the transforms really
entered, so capture's own work is never transformed.

A graph cannot end inside a transform. Any break there is moved out to the call that entered it.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from compiler_lab import internals
from compiler_lab.aten import derivatives
from compiler_lab.capture.breaks import Unsupported
from compiler_lab.capture.recording.ambient import Setting
from compiler_lab.internals import functorch
from compiler_lab.ir.graph import map_arguments
from compiler_lab.proxy import Proxy
from compiler_lab.proxy.tensor import Meta, tensors_in

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter

_KEEP_THEIR_KIND = ("break", "fails", "eager", "raises", "abandon", "once")


class _DualLevels(threading.local):
    entered = 0


_dual_levels = _DualLevels()


def dual_levels() -> int:
    """How many levels of forward-mode differentiation captured code has entered."""
    return _dual_levels.entered


def set_dual_levels(count: int) -> None:
    while _dual_levels.entered < count:
        internals.enter_dual_level()
        _dual_levels.entered += 1
    while _dual_levels.entered > count:
        _dual_levels.entered -= 1
        internals.exit_dual_level(level=_dual_levels.entered)


DUAL_LEVELS = Setting(dual_levels, set_dual_levels)
FORWARD_GRAD = Setting(internals.is_fwd_grad_enabled, internals.set_fwd_grad_enabled)
_ENTERED = Setting(derivatives.transforms_entered, derivatives.leave_transforms)


class Transforms:
    def __init__(self, vm: Interpreter) -> None:
        self.vm = vm
        self.layers: list[Any] = []  # PyTorch's record of each transform, outermost first.
        self.entered_at: list[Unsupported] = []  # For each of those and each dual level, the break that leaves it out.
        self.leaves: dict[int, Unsupported] = {}  # By a proxy's id: where it was told to need a gradient.
        self.freed: dict[Any, Unsupported] = {}  # Autograd's nodes that a derivative has used up, and where.
        self.is_used = False  # Not only for `requires_grad_`.
        self._shells: dict[int, Proxy] = {}  # By the wrapper's id.
        self._wrappers: dict[int, tuple[Tensor, Unsupported | None]] = {}  # By the shell's id, with its transform.
        vm.ambient.guard_operators()
        vm.ambient.get(_ENTERED)  # So that a graph which fails inside a transform leaves it.

    @classmethod
    def of(cls, vm: Interpreter) -> Transforms:
        if vm.graph.mode.transforms is None:
            vm.graph.mode.transforms = cls(vm)
        return vm.graph.mode.transforms

    def enter(self, otherwise: Unsupported) -> None:
        self.entered_at.append(otherwise)
        self.is_used = True

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        args, kwargs = map_arguments(self.wrapper, (args, kwargs))
        for layer in self.layers:
            functorch.push_dynamic_layer_stack(layer)
        try:
            result = function(*args, **kwargs)
        finally:
            self.layers = [functorch.pop_dynamic_layer_stack() for _ in range(derivatives.transforms_entered())][::-1]
        self._as_shells(tensors_in(args[:1]))  # It may have been changed in place.
        return self._as_shells(result)

    def wrapper(self, value: Any) -> Any:
        """What PyTorch is given for a value that the interpreter holds."""
        return self._wrappers[id(value)][0] if id(value) in self._wrappers else value

    def is_batched(self, value: Any) -> bool:
        return any(map(functorch.is_batchedtensor, _unwrapping(self.wrapper(value))))

    def _as_shells(self, value: Any) -> Any:
        if isinstance(value, tuple | list) and tensors_in(value):
            items = [self._as_shells(item) for item in value]
            return type(value)(*items) if hasattr(value, "_make") else type(value)(items)
        if not isinstance(value, Tensor) or not functorch.is_functorch_wrapped_tensor(value):
            return value
        if (shell := self._shells.get(id(value))) is None:
            *_, inner = _unwrapping(value)
            shell = self._shells[id(value)] = Proxy(Meta.of(value), self.vm.graph.mode, getattr(inner, "memory", None))
            self._wrappers[id(shell)] = value, self.entered_at[-1] if self.entered_at else None
        elif (shell.shape, shell.stride()) != (value.shape, value.stride()):
            shell.set_geometry(Meta.of(value))
        return shell if shell.requires_grad == value.requires_grad else shell.requires_grad_(value.requires_grad)

    def refuse_to_stop(self, why: Unsupported | None) -> None:
        """Inside a transform. The break keeps its cause and its line."""
        if not self.entered_at:
            return
        entry = self.entered_at[0]
        if why is None:
            raise entry
        kind = why.kind if why.kind in _KEEP_THEIR_KIND else "break"
        hint = why.hint if kind == why.kind else entry.hint
        moved = Unsupported(f"{why.reason.rstrip('.')}. {entry.reason}", hint, kind, entry.step)
        moved.stack = why.stack
        raise moved

    def check_outputs(self, outputs: Iterable[Any]) -> None:
        """The program must not be left holding what only exists inside this graph."""
        tensors = [output for output in outputs if type(output) is Proxy]
        for tensor in tensors:
            if id(tensor) in self._wrappers:
                entry = self._wrappers[id(tensor)][1] or next(filter(None, (x for _, x in self._wrappers.values())))
                entry.reason = "A tensor from inside this transform is still needed after the graph."
                entry.hint = "Return it from the function that is transformed, and use up the result of vjp at once."
                raise entry
            if tensor.requires_grad and tensor.grad_fn is None and id(tensor) in self.leaves:
                raise self.leaves[id(tensor)]
        for node in history_of(tensors) if self.freed else ():
            if node in self.freed:
                raise self.freed[node]

    def release(self) -> None:
        for layer in self.layers:
            functorch.push_dynamic_layer_stack(layer)
        for _ in self.layers:
            derivatives.leave_transform()
        vars(self).clear()


def is_inside(vm: Interpreter) -> bool:
    """Whether a transform, or forward-mode differentiation, has been entered."""
    transforms = vm.graph.mode.transforms
    return transforms is not None and bool(transforms.entered_at)


def is_batched(vm: Interpreter, value: Any) -> bool:
    return vm.graph.mode.transforms is not None and vm.graph.mode.transforms.is_batched(value)


def history_of(tensors: Iterable[Tensor]) -> set[Any]:
    """The nodes of autograd's graph that they lead to."""
    found: set[Any] = set()
    pending = [tensor.grad_fn for tensor in tensors]
    while pending:
        if (node := pending.pop()) is not None and node not in found:
            found.add(node)
            pending += [following for following, _ in node.next_functions]
    return found


def _unwrapping(tensor: Any) -> Iterator[Any]:
    while isinstance(tensor, torch.Tensor):
        yield tensor
        tensor = functorch.get_unwrapped(tensor) if functorch.is_functorch_wrapped_tensor(tensor) else None
