"""What the interpreter holds for a tensor that wraps proxies: one inside a transform, or one of a subclass.

A shell is a proxy with the wrapper's shape. The wrapper is swapped in for it while an operation runs.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from compiler_lab.aten.subclasses import Form, is_wrapper
from compiler_lab.capture.breaks import Unsupported
from compiler_lab.internals import functorch
from compiler_lab.proxy import Proxy
from compiler_lab.proxy.tensor import Meta, tensors_in

if TYPE_CHECKING:
    from compiler_lab.proxy import ProxyMode


class Filling(NamedTuple):
    wrapper: Tensor
    otherwise: Unsupported  # The break to take if it is needed after the graph, and cannot leave it.


class Shells:
    def __init__(self, mode: ProxyMode) -> None:
        self.mode = mode
        self.fillings: dict[int, Filling] = {}  # By the shell's id.
        self._by_wrapper: dict[int, Proxy] = {}

    def wrapper(self, value: Any) -> Any:
        """What PyTorch is given for a value that the interpreter holds."""
        return self.fillings[id(value)].wrapper if id(value) in self.fillings else value

    def around(self, value: Any, otherwise: Any) -> Any:
        """A result, with a shell in place of each wrapper. `otherwise()` gives the break for a new one."""
        if isinstance(value, tuple | list) and tensors_in(value):
            items = [self.around(item, otherwise) for item in value]
            return type(value)(*items) if hasattr(value, "_make") else type(value)(items)
        if not isinstance(value, Tensor) or not (is_wrapper(value) or functorch.is_functorch_wrapped_tensor(value)):
            return value
        if (shell := self._by_wrapper.get(id(value))) is None:
            *_, inner = layers_of(value)
            shell = self._by_wrapper[id(value)] = Proxy(Meta.of(value), self.mode, getattr(inner, "memory", None))
            shell.kind, self.fillings[id(shell)] = type(value), Filling(value, otherwise())
        elif (shell.shape, shell.stride()) != (value.shape, value.stride()):
            shell.set_geometry(Meta.of(value))
        return shell if shell.requires_grad == value.requires_grad else shell.requires_grad_(value.requires_grad)


def layers_of(tensor: Any) -> Iterator[Tensor]:
    """Itself, and what it wraps, down to a proxy. Of a subclass's parts, it follows the first."""
    while isinstance(tensor, Tensor):
        yield tensor
        if functorch.is_functorch_wrapped_tensor(tensor):
            tensor = functorch.get_unwrapped(tensor)
        else:
            tensor = next(iter(Form.of(tensor).parts(tensor)), None) if is_wrapper(tensor) else None
