"""Eager's autograd graph for one compiled graph, with its nodes merged as far as no program could tell.

    hidden = layer(x); a = f(hidden); b = g(hidden); return a, b   ->   three regions: {a}, {b}, and {a, b} beneath both

A region holds the nodes that the same outputs lead to. Whichever outputs a backward starts from, eager runs all of a
region or none of it, so each region can be one node. With a single output there is a single region.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from compiler_lab import internals

Edge = tuple[Any, int]  # One of eager's autograd nodes, and which of its results.


@dataclass
class Region:
    """A tensor is exposed if the program gets it. They are numbered: the tracked outputs, then views of any tensor."""

    tangents: list[int] = field(default_factory=list)  # The tracked outputs that are made here.
    feeds: list[int] = field(default_factory=list)  # The exposed tensors that it uses, and so has gradients for.
    next_down: list[int] = field(default_factory=list)  # The regions that it passes gradients to,
    follows: list[int] = field(default_factory=list)  # and those of them of which it uses no tracked output.
    reach: int = 0  # A bit for itself, and for each region beneath it.
    inputs: list[int] = field(default_factory=list)  # Those whose gradients are complete once it has run.
    holds_tensors: bool = False  # If not, eager can run it again without `retain_graph`.
    # What eager would keep for it, and so complain of if it were overwritten.
    saved_inputs: list[int] = field(default_factory=list)
    saved_outputs: list[int] = field(default_factory=list)


class Crossing(NamedTuple):
    """An edge on which a gradient leaves a region, or reaches an exposed view. A backward can stop there, and go on."""

    source: int
    target: int
    exposed: int | None  # The tensor whose gradient it is part of.


class Survey:
    """Regions are numbered from the bottom up. `inputs` gives the position of each input by its node."""

    def __init__(self, tracked: Sequence[Edge], views: Mapping[Edge, int], inputs: Mapping[Any, int]) -> None:
        self._inputs = inputs
        reached_from = self._outputs_above(tracked)
        kinds = sorted(dict.fromkeys(reached_from.values()), key=lambda bits: -bits.bit_count())
        numbers = {bits: number for number, bits in enumerate(kinds)}
        self.region_of = {node: numbers[bits] for node, bits in reached_from.items()}
        self.regions = [Region(reach=1 << number) for number in range(len(kinds))]
        self.crossings: dict[Any, dict[int, Crossing]] = {}  # By a node, and the position among its next edges.
        for number, (node, _) in enumerate(tracked):
            self.regions[self.region_of[node]].tangents.append(number)
        exposed = {edge: number for number, edge in enumerate(tracked)} | dict(views)
        for node, source in self.region_of.items():
            self.regions[source].holds_tensors |= node not in inputs and _holds_tensors(node)
            for position, edge in self._edges(node):
                if (target := self.region_of[edge[0]]) != source or edge in views:
                    self.crossings.setdefault(node, {})[position] = Crossing(source, target, exposed.get(edge))
        self._connect(len(tracked))

    def _edges(self, node: Any) -> Iterator[tuple[int, Edge]]:
        edges = () if node in self._inputs else node.next_functions
        return ((position, edge) for position, edge in enumerate(edges) if edge[0] is not None)

    def _outputs_above(self, tracked: Sequence[Edge]) -> dict[Any, int]:
        """For each node, a bit for each output's node that leads to it."""
        bits = {node: 1 << number for number, node in enumerate(dict(tracked))}
        children: dict[Any, list[Any]] = {}
        pending = list(bits)
        while pending:
            if (node := pending.pop()) not in children:
                children[node] = [child for _, (child, _) in self._edges(node)]
                pending += children[node]
        waiting = Counter(child for found in children.values() for child in found)
        ready = [node for node in bits if not waiting[node]]
        while ready:
            for child in children[node := ready.pop()]:
                bits[child] = bits.get(child, 0) | bits[node]
                waiting[child] -= 1
                ready += [child] * (not waiting[child])
        return bits

    def _connect(self, tracked: int) -> None:
        crossings = sorted({x for found in self.crossings.values() for x in found.values()}, key=_by_source)
        by_output = {(x.source, x.target) for x in crossings if x.exposed is not None and x.exposed < tracked}
        for source, target, exposed in crossings:
            region = self.regions[source]
            region.reach |= self.regions[target].reach
            if exposed is not None and exposed not in region.feeds:
                region.feeds.append(exposed)
            if source != target and target not in region.next_down:
                region.next_down.append(target)
                region.follows += [target] * ((source, target) not in by_output)


def members(bits: int) -> Iterator[int]:
    """The numbers of the bits that are set."""
    while bits:
        yield (bits & -bits).bit_length() - 1
        bits &= bits - 1


def _by_source(crossing: Crossing) -> tuple[int, int, int]:
    return crossing.source, crossing.target, -1 if crossing.exposed is None else crossing.exposed


def _holds_tensors(node: Any) -> bool:
    """A node saves only what its wanted gradients need. A write to a view lets go of the node that it wraps."""
    if isinstance(node, internals.FunctionBase):
        return bool(node._raw_saved_tensors)
    names = _places_to_save(node.__class__)
    try:
        return type(node).__name__ == "CopySlices" or any("result" in x or getattr(node, x) is not None for x in names)
    except RuntimeError:  # It has been overwritten.
        return True


@lru_cache(maxsize=1024)
def _places_to_save(kind: Any) -> list[str]:
    return [name.removeprefix("_raw") for name in dir(kind) if name.startswith("_raw_saved_")]
