"""Calls that make a tensor of a subclass, or take one apart: its constructor, and the methods of `DTensor`.

    DTensor.from_local(x, mesh, [Shard(0)])    ->    from_local(x), which holds the mesh and the placements

Each is one node, whose own code runs on proxies. Any argument but a tensor is guarded, and becomes part of the node.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch

from compiler_lab.aten.subclasses import DISTRIBUTED
from compiler_lab.capture.breaks import Unsupported
from compiler_lab.capture.interpreting import values
from compiler_lab.capture.recording.graph import identifier
from compiler_lab.capture.recording.transforms import Transforms
from compiler_lab.capture.semantics import data, tensors
from compiler_lab.capture.semantics.registry import handles
from compiler_lab.proxy import Proxy

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter


def construct(vm: Interpreter, cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    made = _as_one_node(cls, vm, *args, **kwargs)
    if made.requires_grad:  # It is a new leaf, and the program may ask for its gradient.
        raise Unsupported(f"This makes a {cls.__name__} that needs a gradient.")
    return made


def _as_one_node(function: Callable[..., Any], vm: Interpreter, /, *args: Any, **kwargs: Any) -> Any:
    name, given, state = function.__name__, dict(enumerate(args)) | kwargs, Transforms.of(vm)
    operands = {key: value for key, value in given.items() if type(value) is Proxy}
    settings = {key: _setting(vm, name, value) for key, value in given.items() if key not in operands}
    if not all(values.is_constant(x.shape) for x in operands.values()):
        raise state.with_fixed_sizes(Unsupported(f"{name} is given a tensor whose size depends on values."))
    keys, count = tuple(operands), len(args)

    def node(*found: torch.Tensor) -> Any:
        named: Any = settings | dict(zip(keys, found, strict=True))
        return function(*[named.pop(position) for position in range(count)], **named)

    node.__name__ = node.__qualname__ = identifier(name)
    node.__module__ = "subclass"
    return tensors.call_operator(vm, node, tuple(operands.values()), {})


def _setting(vm: Interpreter, name: str, value: Any) -> Any:
    if data.is_plain(vm, value):
        return data.plain(vm, value)
    if not (torch.distributed.is_available() and isinstance(value, torch.distributed.DeviceMesh)):
        raise tensors.cannot_take(vm, name, value)
    vm.outside.fix_identity(value)
    return value


def notice_imports() -> None:
    """`DTensor` takes seconds to import, so its handlers wait until the program has imported it."""
    if hasattr(sys.modules.get(DISTRIBUTED), "DTensor"):
        _handle_distributed_tensors()


@cache
def _handle_distributed_tensors() -> None:
    home = sys.modules[DISTRIBUTED]
    for name in ("from_local", "to_local", "redistribute", "full_tensor"):
        handles(getattr(home.DTensor, name))(partial(_as_one_node, getattr(home.DTensor, name)))
    for kind in (home.Shard, home.Replicate, home.Partial):  # They are written in C++, and never change.
        values.LITERALS.add(kind)
        for member in (kind, *(found for base in kind.__mro__[1:-2] for found in vars(base).values())):
            if callable(function := getattr(member, "fget", member)):
                handles(function)(partial(_on_placements, function))


def _on_placements(function: Callable[..., Any], vm: Interpreter, /, *args: Any, **kwargs: Any) -> Any:
    return data.compute(vm, function, *args, **kwargs)
