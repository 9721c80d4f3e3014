"""The `torch.func` transforms that captured code has entered, and the derivatives that it has taken.

Inside a transform PyTorch wraps each tensor, and so each proxy, and the interpreter holds a shell for it. The
transforms are really entered only while an operation runs, so capture's own work is never transformed.

A graph cannot end inside a transform. Any break there is moved out to the call that entered it.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from compiler_lab import internals
from compiler_lab.aten import derivatives
from compiler_lab.aten.subclasses import Form, is_distributed, is_wrapper
from compiler_lab.capture.breaks import MOVE_IT, Again, Unsupported
from compiler_lab.capture.recording.ambient import Setting
from compiler_lab.capture.recording.shells import Shells, layers_of
from compiler_lab.internals import functorch
from compiler_lab.ir.graph import map_arguments
from compiler_lab.proxy import Proxy
from compiler_lab.proxy.tensor import tensors_in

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
        self.gathering = 0  # If not 0, a subscript of tensors is a gather. See `semantics.flex_attention`.
        self.is_used = False  # For more than `requires_grad_`, or weights of a subclass.
        self.shells: Shells = Shells(vm.graph.mode)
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
        targets: list[Any] = tensors_in((args[:1], kwargs.get("out")))
        given = [x for x in targets if x.kind is not Tensor and x.memory in self.vm.graph.mode.by_memory]
        args, kwargs = map_arguments(self.shells.wrapper, (args, kwargs))
        versions = [_version_of(self.shells.wrapper(x)) for x in given]
        for layer in self.layers:
            functorch.push_dynamic_layer_stack(layer)
        try:
            result = function(*args, **kwargs)
        finally:
            self.layers = [functorch.pop_dynamic_layer_stack() for _ in range(derivatives.transforms_entered())][::-1]
        if versions != [_version_of(self.shells.wrapper(x)) for x in given]:
            raise Unsupported(f"This writes to a {given[0].kind.__name__} that was made before the graph.")
        self.is_used |= any(map(is_wrapper, tensors_in(result)))
        if any(is_distributed(x) and x.requires_grad for x in tensors_in((args, result))):
            self.vm.graph.mode.communication.may_be_in_the_backward = True
        self.shells.around(tensors_in(args[:1]), self._otherwise)  # It may have been changed in place.
        return self.shells.around(result, self._otherwise)

    def call_outside(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """A step of our own, which no transform sees."""
        result = self.vm.graph.mode.call_as_it_is(function, map_arguments(self.shells.wrapper, args), {})
        return self.shells.around(result, self._otherwise)

    def _otherwise(self) -> Unsupported:
        if self.entered_at:
            return self.entered_at[-1]
        return self.vm.break_here("This makes a tensor of a subclass that cannot leave the graph.", MOVE_IT)

    def is_batched(self, value: Any) -> bool:
        return any(map(functorch.is_batchedtensor, layers_of(self.shells.wrapper(value))))

    def with_fixed_sizes(self, otherwise: BaseException) -> BaseException:
        """What to raise where a wrapper or a history has met a size that varies, and cannot take it."""
        had_them, self.vm.point.has_fixed_sizes = self.vm.point.has_fixed_sizes, True
        return otherwise if had_them else Again()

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
            if id(tensor) in self.shells.fillings:
                entry = self.shells.fillings[id(tensor)].otherwise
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


def is_gathering(vm: Interpreter) -> bool:
    return vm.graph.mode.transforms is not None and bool(vm.graph.mode.transforms.gathering)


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


def is_shell(vm: Interpreter, value: Any) -> bool:
    return vm.graph.mode.transforms is not None and id(value) in vm.graph.mode.transforms.shells.fillings


def _version_of(wrapper: Tensor) -> Any:
    return wrapper.is_inference() or wrapper._version, [*map(id, Form.of(wrapper).parts(wrapper))]
