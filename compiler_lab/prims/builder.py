"""Making graphs of prims. A prim is called like a function, and adds a node to the graph being built.

    with Builder("prims", env) as builder:
        builder.at(aten_node)
        y = sin(cos(x)) * 2

The builder gives each new node its origin, so that no lowering or rewrite can forget to, and hands
back an earlier node where one already computes the same thing.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch

from compiler_lab.ir.graph import Graph, Node, Op, TensorType
from compiler_lab.ir.origin import Origin
from compiler_lab.ir.sizes import Size
from compiler_lab.ir.symbolic import SizeEnv

PRIMS: dict[str, Prim] = {}

_current: ContextVar[Builder] = ContextVar("builder")


@dataclass(frozen=True, eq=False, repr=False)
class Prim(Op):
    """`infer` takes the prim's arguments, checks them, and gives the type of its result."""

    infer: Callable[..., TensorType | None]
    summary: str = field(default="", kw_only=True)

    def __post_init__(self) -> None:
        PRIMS[self.name] = self

    def __call__(self, *args: Any) -> Value:
        return current().emit(self, args, {}, self.infer(*args))


class Value(Node):
    """A node of a prims graph. Python's operators on it broadcast, and never change the dtype."""

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.type.shape  # type: ignore[no-any-return]

    @property
    def ndim(self) -> int:
        return len(self.type.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.type.dtype  # type: ignore[no-any-return]

    @property
    def device(self) -> torch.device:
        return self.type.device  # type: ignore[no-any-return]

    def __add__(self, other: Any) -> Value:
        return PRIMS["add"](self, other)

    def __sub__(self, other: Any) -> Value:
        return PRIMS["sub"](self, other)

    def __rsub__(self, other: Any) -> Value:
        return PRIMS["sub"](other, self)

    def __mul__(self, other: Any) -> Value:
        return PRIMS["mul"](self, other)

    def __truediv__(self, other: Any) -> Value:
        return PRIMS["div"](self, other)

    def __rtruediv__(self, other: Any) -> Value:
        return PRIMS["div"](other, self)

    def __neg__(self) -> Value:
        return PRIMS["neg"](self)

    def __and__(self, other: Any) -> Value:
        return PRIMS["and_"](self, other)

    def __or__(self, other: Any) -> Value:
        return PRIMS["or_"](self, other)

    def __invert__(self) -> Value:
        return PRIMS["not_"](self)

    def __lt__(self, other: Any) -> Value:
        return PRIMS["lt"](self, other)

    def __le__(self, other: Any) -> Value:
        return PRIMS["le"](self, other)

    def __gt__(self, other: Any) -> Value:
        return PRIMS["lt"](other, self)

    def __ge__(self, other: Any) -> Value:
        return PRIMS["le"](other, self)

    __radd__, __rmul__ = __add__, __mul__


class Builder:
    def __init__(self, stage: str, env: SizeEnv) -> None:
        self.graph = Graph(stage, env)
        self._origin, self._parent = Origin(()), ""
        self.replaced_type: Any = None  # That of the current parent.
        self._known: dict[Any, Value] = {}
        self._first_new = 0
        self.results_used: set[int] | None = None  # If the operator being lowered has several: which ones matter.

    def __enter__(self) -> Builder:
        self._token = _current.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _current.reset(self._token)

    def at(self, parent: Node) -> None:
        """What is emitted from now on is made from `parent`, a node of the previous stage."""
        self._origin, self._parent, self._first_new = parent.origin, parent.id, len(self.graph.nodes)
        self.replaced_type = parent.type

    def adopt(self, value: Any, label: str | None) -> None:
        """`value` now stands for the current parent. If it was made for it, it takes `label`."""
        if isinstance(value, Value):
            if label and value in self.graph.nodes[self._first_new :]:
                value.label = label
            if self._parent not in value.parents:
                value.parents += (self._parent,)

    def undo(self) -> None:
        """Forget what was emitted for the current parent."""
        dropped = set(self.graph.nodes[self._first_new :])
        del self.graph.nodes[self._first_new :]
        if dropped:
            self._known = {key: value for key, value in self._known.items() if value not in dropped}

    def emit(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], type_: Any, share: bool = True) -> Value:
        key = (op, _key(args), _key(tuple(kwargs.items()))) if share and op.effects.is_pure else None
        if key in self._known:
            return self._known[key]
        node = Value(op, args, kwargs, type_, self._origin, (self._parent,), op.name.rpartition(".")[2])
        self.graph.nodes.append(node)
        if key:
            self._known[key] = node
        return node

    def finish(self) -> Graph:
        return self.graph.finish(lambda node: node.op.effects.is_pure)


def current() -> Builder:
    return _current.get()


def _key(value: Any) -> Any:
    """Tells 1 from 1.0 and True, and 0.0 from -0.0."""
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    if isinstance(value, torch.Tensor):
        return id(value)
    return repr(value) if isinstance(value, float | bool) else value
