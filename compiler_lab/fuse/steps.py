"""A fused graph: the kernels and calls of one graph, in the order that they run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeAlias

import torch

from compiler_lab.fuse.inline import Member
from compiler_lab.ir import sizes
from compiler_lab.ir.data_dependent import FINDS
from compiler_lab.ir.graph import Graph, Node, map_arguments
from compiler_lab.ir.listing import Listing
from compiler_lab.ir.loops import Buffer
from compiler_lab.ir.sizes import Atom, Size
from compiler_lab.prims.calls import Extern

if TYPE_CHECKING:
    from compiler_lab.fuse.fusion import Fuser


@dataclass(frozen=True)
class View:
    """A tensor in a buffer's memory, as a call or the caller gets it."""

    buffer: Buffer
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size = 0

    @classmethod
    def whole(cls, buffer: Buffer) -> View:
        return cls(buffer, buffer.type.shape, buffer.strides)


@dataclass(eq=False)
class Group:
    """Work that shares one loop nest, and so becomes one kernel."""

    outer: list[Atom]
    reduced: list[Atom]
    members: list[Member]
    device: torch.device
    elements: dict[Buffer, set[Size]]  # Those that it reads of each buffer, in row-major order.
    nodes: dict[Node, None]
    walks: frozenset[Size] = frozenset()  # On a CPU, the addresses of its large loads and stores.
    stored: list[Buffer] = field(default_factory=list)  # What other steps, or the caller, need of it.
    id: str = ""

    @property
    def products(self) -> list[Node]:
        """The library's matrix products that it computes itself."""
        return [node for node in self.nodes if isinstance(node.op, Extern)]

    @property
    def writes(self) -> list[Buffer]:
        return list(dict.fromkeys(member.buffer for member in self.members if member.buffer))

    @property
    def reads(self) -> list[Buffer]:
        made = {member.buffer for member in self.members}
        updated = [member.buffer for member in self.members if member.role == "scatter" and member.buffer]
        return [buffer for buffer in self.elements if buffer not in made] + updated

    def followed_by(self, other: Group) -> Group:
        """The work of both, which are on the same axes."""
        mine, theirs = self.elements, other.elements
        elements = {buffer: mine.get(buffer, set()) | theirs.get(buffer, set()) for buffer in mine | theirs}
        members, nodes, walks = self.members + other.members, self.nodes | other.nodes, self.walks | other.walks
        return replace(self, members=members, elements=elements, nodes=nodes, walks=walks)

    def renumbered(self, outer: list[Atom], reduced: list[Atom], values: Mapping[Atom, Size]) -> Group:
        """The same work over other axes. `values` gives the old ones in terms of the new."""
        if all(atom.expr == value for atom, value in values.items()):
            return replace(self, outer=outer, reduced=reduced)

        def moved(index: Any) -> Any:
            return tuple(sizes.substitute(i, values) for i in index)

        members = [replace(member, index=moved(member.index), at=moved(member.at)) for member in self.members]
        elements = {buffer: set(moved(indices)) for buffer, indices in self.elements.items()}
        walks = frozenset(moved(self.walks))
        return replace(self, outer=outer, reduced=reduced, members=members, elements=elements, walks=walks)


@dataclass(eq=False)
class Call:
    """A library call or a fallback. Each result is found by a path of subscripts into what it returns."""

    node: Node
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: dict[tuple[int, ...], Buffer] = field(default_factory=dict)
    id: str = ""

    def finds(self, symbol: Atom | None) -> bool:
        return FINDS in self.kwargs and self.kwargs[FINDS] == symbol

    @property
    def writes(self) -> list[Buffer]:
        return list(self.results.values())

    @property
    def reads(self) -> list[Buffer]:
        return list(dict.fromkeys(view.buffer for view in views_in((self.args, self.kwargs))))


Step: TypeAlias = Group | Call


@dataclass
class FusedGraph:
    graph: Graph
    homes: dict[Node, Buffer]
    steps: list[Step]
    write_backs: list[tuple[Buffer, View, Node]]  # An input, and its new value.
    outputs: list[Any]  # Views, whole buffers, sizes and constants.
    deferred: int = 0  # This many steps at the end are left out of a CUDA graph.
    fuser: Fuser | None = None  # What merged its groups, unless fusion is off.
    unfused: Callable[[], FusedGraph] | None = None  # Makes the fused graph that there would be with fusion off.

    def kept_to_the_end(self) -> set[Buffer]:
        returned = {output for output in self.outputs if isinstance(output, Buffer)}
        return returned | {view.buffer for view in views_in((self.outputs, self.write_backs))}

    def listing(self) -> Listing:
        from compiler_lab.fuse.printer import print_fused

        return print_fused(self)


def views_in(value: Any) -> Iterator[View]:
    found: list[Any] = []
    map_arguments(found.append, value)
    return (item for item in found if isinstance(item, View))
