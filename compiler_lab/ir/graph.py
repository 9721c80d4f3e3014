"""The graph that holds ATen operators and, later, prims: a list of nodes, each defined before it is used.

    x: f32[8] = input()
    cos: f32[8] = cos(x)
    result: f32[8] = result(cos, (1,))
    return result

Nodes are values: none is ever written to. What the caller sees of memory is said at the edges, by the
operations in `boundary`.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import filterfalse
from typing import Any, Literal

import torch

from compiler_lab.ir import sizes
from compiler_lab.ir.effects import NONE, Effects
from compiler_lab.ir.listing import Listing
from compiler_lab.ir.names import Names
from compiler_lab.ir.origin import Origin
from compiler_lab.ir.sizes import Size
from compiler_lab.ir.strides import is_dense, reach
from compiler_lab.ir.symbolic import SizeEnv

_NESTED = (list, tuple, dict)


class Unsupported(Exception):
    """The graph is valid, but has to run eagerly. The message tells the user why."""


@dataclass(frozen=True, slots=True)
class TensorType:
    shape: tuple[Size, ...]
    dtype: torch.dtype
    device: torch.device
    strides: tuple[Size, ...] | None = None  # Eager's. None for a prim's result, whose layout is still free.

    @property
    def numel(self) -> Size:
        return sizes.product(self.shape)

    @property
    def reach(self) -> Size:
        """The number of elements of memory from its first element to its last."""
        if self.strides is None or self.numel == 0:
            return self.numel
        return reach(self.shape, self.strides)  # type: ignore[no-any-return]

    @property
    def is_dense(self) -> bool:
        return self.strides is None or is_dense(self.shape, self.strides)

    @property
    def bytes(self) -> int:
        """In the call that was compiled."""
        return sizes.hint(self.numel) * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class Op:
    """An operation of our own. ATen nodes hold an `OpOverload` instead."""

    name: str
    reference: Callable[..., Any]
    effects: Effects = field(default=NONE, kw_only=True)

    def __repr__(self) -> str:
        return self.name


@dataclass(eq=False, repr=False)
class Node:
    """Arguments may be nodes, sizes, other constants, and lists of those. One may be a graph: see `boundary.CALL`."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    type: Any  # A `TensorType`, a tuple of them, a `Size` for an integer input, or None.
    origin: Origin
    parents: tuple[str, ...]  # Ids of the nodes in the previous stage that it was made from.
    label: str  # What a person would call it: the user's variable, or else the operation.
    name: str = ""  # The label, made unique in the graph.
    id: str = ""

    def __repr__(self) -> str:
        return self.name or self.label

    @cached_property
    def inputs(self) -> list[Node]:
        return list(nodes_in((*self.args, *self.kwargs.values())))

    @property
    def subgraphs(self) -> list[Graph]:
        return [argument for argument in self.args if isinstance(argument, Graph)]


@dataclass(eq=False, repr=False)
class Graph:
    stage: str
    env: SizeEnv
    nodes: list[Node] = field(default_factory=list)
    inputs: list[Node] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)  # Nodes, sizes and constants.
    phase: Literal["forward", "backward"] = "forward"
    inference_outputs: list[int] = field(default_factory=list)  # Among the FX graph's. Only the ATen graph knows.

    def stage_name(self, stage: str) -> str:
        """What a later stage of this graph is called, in ids and in reports."""
        return stage if self.phase == "forward" else f"backward_{stage}"

    def finish(self, may_drop: Callable[[Node], bool]) -> Graph:
        """Drop those of the nodes that nothing uses, and name the rest."""
        live = ancestry(self.nodes, [*self.inputs, *nodes_in(self.outputs), *filterfalse(may_drop, self.nodes)])
        self.nodes = [node for node in self.nodes if node in live]
        names = Names(atom.name for atom in self.env.names)
        for node in self.nodes:
            node.name = names.fresh(node.label)
            node.id = f"{self.stage}:{node.name}"
        return self

    def copy(self, stage: str) -> Graph:
        """The same graph in nodes of its own, which are yet to be named."""
        copies: dict[Node, Node] = {}

        def copied(value: Any) -> Any:
            return map_arguments(lambda x: copies[x] if isinstance(x, Node) else x, value)

        for node in self.nodes:
            copies[node] = replace(node, args=copied(node.args), kwargs=copied(node.kwargs))
        ends = {"inputs": copied(self.inputs), "outputs": copied(self.outputs)}
        return replace(self, stage=stage, nodes=list(copies.values()), **ends)

    def users(self) -> dict[Node, list[Node]]:
        users: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for operand in dict.fromkeys(node.inputs):
                users[operand].append(node)
        return users

    def listing(self) -> Listing:
        from compiler_lab.ir.printer import print_graph

        return print_graph(self)


def ancestry(nodes: Sequence[Node], wanted: Iterable[Node], stop: Container[Node] = ()) -> set[Node]:
    """`wanted`, and all of `nodes` that they are computed from, going no further back than those in `stop`."""
    found = set(wanted)
    for node in reversed(nodes):
        if node in found and node not in stop:
            found.update(node.inputs)
    return found


def nodes_in(value: Any) -> Iterator[Node]:
    for item in value:
        if isinstance(item, Node):
            yield item
        elif isinstance(item, list | tuple):
            yield from nodes_in(item)


def map_arguments(convert: Callable[[Any], Any], value: Any) -> Any:
    """Apply `convert` to everything in `value` that is not a list, tuple or dict."""
    if not isinstance(value, _NESTED):
        return convert(value)
    if isinstance(value, dict):
        return {key: map_arguments(convert, item) for key, item in value.items()}
    items = [map_arguments(convert, item) if isinstance(item, _NESTED) else convert(item) for item in value]
    return items if isinstance(value, list) else tuple(items)
