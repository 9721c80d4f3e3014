"""The pass from fusion groups to loop nests, with their printer and verifier.

Groups whose loops differ only in their buffers, as repeated layers' do, or in `offsets`, share one nest and one kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from compiler_lab.fuse import offsets, online_softmax
from compiler_lab.fuse.body import build_loop
from compiler_lab.fuse.naming import kernel_name
from compiler_lab.fuse.steps import FusedGraph, Group
from compiler_lab.ir import sizes
from compiler_lab.ir.decisions import Decision
from compiler_lab.ir.listing import Line, Listing
from compiler_lab.ir.loops import Buffer, Loop, Scalar, Store, extent
from compiler_lab.ir.names import Names, short_label
from compiler_lab.ir.origin import Origin
from compiler_lab.ir.printer import dtype_text
from compiler_lab.ir.target import Target
from compiler_lab.ir.verify import VerifierError
from compiler_lab.prims.elementwise import computed_in, misuse, where

Twins = dict[str, dict[str, Origin]]


@dataclass(eq=False)
class Nest:
    name: str
    structure: Any
    uses: dict[Group, Loop] = field(default_factory=dict)

    @property
    def loop(self) -> Loop:
        """That of its first use, which its text is written from."""
        return next(iter(self.uses.values()))

    @property
    def device(self) -> torch.device:
        return next(iter(self.uses)).device

    def lines(self, stage: str, header: str, body: Iterable[Line]) -> list[Line]:
        """A listing of it that leads back to every use."""
        twins, id_ = twins_of(self.loop, self.uses.values()), f"{stage}:{self.name}"
        first = Line(f"{self.name}:  # {header}", id_, (), tuple(group.id for group in self.uses))
        named = (Line(x.text, f"{id_}.{n}" if x.parents else "", (), x.parents, x.origins) for n, x in enumerate(body))
        return [first, *(line.for_every_use(twins) for line in named)]


@dataclass
class Loops:
    fused: FusedGraph
    of_group: dict[Group, Loop]
    nest_of: dict[Group, Nest]
    offsets: dict[Group, dict[sizes.Atom, sizes.Size]] = field(default_factory=dict)

    @property
    def nests(self) -> list[Nest]:
        return list(dict.fromkeys(self.nest_of.values()))

    def listing(self) -> Listing:
        stage = self.fused.graph.stage_name("loops")
        return Listing(
            "python", tuple(x for nest in self.nests for x in nest.lines(stage, _uses(nest), _text(nest.loop)))
        )


def make_loops(
    fused: FusedGraph, target_of: Callable[[Any], Target], off: Collection[str], log: list[Decision]
) -> Loops:
    made, names, nests = Loops(fused, {}, {}), Names(), dict[Any, Nest]()
    alike: dict[Any, list[Group]] = {}
    for group in (step for step in fused.steps if isinstance(step, Group)):
        loop = made.of_group[group] = build_loop(group, fused.homes, target_of(group.device))
        for total in online_softmax.rewrite(loop, target_of(group.device)) if online_softmax.RULE not in off else ():
            log.append(Decision("rewritten", online_softmax.RULE, (total.node.id,), online_softmax.REASON))
        alike.setdefault((group.device, structure_of(loop, with_starts=False)), []).append(group)
    for groups in alike.values():
        made.offsets.update(zip(groups, offsets.share([made.of_group[group] for group in groups]), strict=True))
    for group, loop in made.of_group.items():
        if (key := (group.device, structure_of(loop))) not in nests:
            nests[key] = Nest(names.fresh(fused.graph.stage_name(kernel_name(loop))), key[1])
        made.nest_of[group] = nests[key]
        nests[key].uses[group] = loop
    return made


def twins_of(first: Loop, others: Iterable[Loop]) -> Twins:
    """For each prim of `first`, those that take its place in the others: their ids, with their origins."""
    twins: Twins = {}
    for loop in others:
        for item, twin in zip(first.indexed(), loop.indexed(), strict=True):
            if twin.node is not item.node:
                twins.setdefault(item.node.id, {})[twin.node.id] = twin.node.origin
    return twins


def structure_of(loop: Loop, with_starts: bool = True) -> Any:
    """All of a loop that shows in its code, but for names."""
    buffers = {buffer: number for number, buffer in enumerate(loop.buffers())}
    numbers: dict[Scalar | None, int] = {scalar: number for number, scalar in enumerate(loop.scalars)}

    def detail(value: Any) -> Any:
        return buffers[value] if isinstance(value, Buffer) else repr(value)

    def index(item: Scalar | Store) -> sizes.Size:
        return item.index if with_starts else item.index - offsets.start_of(item)

    return (
        tuple((x, extent(x)) for x in loop.outer),
        tuple((x, extent(x)) for x in loop.reduced),
        tuple(buffer.type.dtype for buffer in buffers),
        tuple(
            (x.kind, x.dtype, detail(x.detail), index(x), *map(numbers.get, (x.mask, *x.operands)))
            for x in loop.scalars
        ),
        tuple(
            (detail(x.buffer or x.node.args[1]), index(x), x.combine, *map(numbers.get, x.uses)) for x in loop.stores
        ),
    )


def _uses(nest: Nest) -> str:
    groups = [group.id.partition(":")[2] for group in nest.uses]
    return ", ".join(groups[:3]) + (f" and {len(groups) - 3} more" if len(groups) > 3 else "")


def _text(loop: Loop) -> list[Line]:
    names = Names(x.name for x in (*loop.outer, *loop.reduced))
    buffers = {buffer: names.fresh(f"{short_label(buffer.node)}_ptr") for buffer in loop.buffers()}
    texts: dict[Scalar | None, str] = {}

    def axes(family: list[sizes.Atom]) -> str:
        return ", ".join(f"{x.name} < {sizes.to_text(extent(x))}" for x in family)

    def code(item: Scalar | Store) -> str:
        operands, index = [texts[x] for x in item.uses], sizes.to_text(item.index)
        if isinstance(item, Store):
            how = f", {item.combine!r}" if item.combine else ""
            return (
                f"store({buffers[item.buffer]}, {index}, {operands[0]}{how})"
                if item.buffer
                else f"check({operands[0]})"
            )
        arguments = {
            "index": [index],
            "test": [f"{index} >= 0"],
            "load": [buffers.get(item.detail, ""), index, *operands[-1:] * bool(item.mask)],
            "round": [*operands, dtype_text(item.detail) if item.kind == "round" else ""],
            "result": [*operands, repr(item.detail)],
        }.get(item.kind, [repr(item.detail)] * (item.kind in ("reduce", "scan", "inner")) + operands)
        arguments += [f"over {axes([item.contracted])}"] if item.is_a_nest else []
        texts[item] = index if item.kind == "position" else names.fresh(item.label() or short_label(item.node))
        called = item.detail.name if item.kind == "apply" else item.kind
        return f"{texts[item]}: {dtype_text(item.dtype)} = {called}({', '.join(arguments)})"

    texts |= {x: repr(x.detail) for x in loop.scalars if x.kind == "constant"}
    heads = [f"for {axes(loop.outer)}"] * bool(loop.outer) + [f"reducing {axes(loop.reduced)}"] * bool(loop.reduced)
    body = [item for item in loop.indexed() if item not in texts]
    lines = (Line(f"        {code(item)}", "", (), (item.node.id,), (item.node.origin,)) for item in body)
    return [Line(f"    {', '.join(heads) or 'once'}:"), *lines]


def verify_loops(loops: Loops) -> None:
    """Each scalar follows its operands and has the dtype that they give. Indices use axes, positions and sizes."""
    for nest in loops.nests:
        defined: set[Scalar | Store] = set()
        known = {*nest.loop.outer, *nest.loop.reduced, *(x.contracted for x in nest.loop.scalars if x.is_a_nest)}
        for item in nest.loop.indexed():
            known |= sizes.symbols_of(item.index) if getattr(item, "kind", "") == "position" else set()
            if not defined.issuperset(item.uses):
                problem: str | None = "uses a value before it is defined"
            elif any(x.high is not None and x not in known for x in sizes.symbols_of(item.index)):
                problem = "has an index that is not of its loops"
            else:
                problem = _wrong_type(item)
            if problem:
                raise VerifierError("loops", f"{item.node} in {nest.name}", problem)
            defined.add(item)


def _wrong_type(item: Scalar | Store) -> str | None:
    if isinstance(item, Store):
        expected, found = computed_in(item.buffer.type.dtype) if item.buffer else torch.bool, item.value.dtype
    elif item.kind == "apply":
        return misuse(item.detail, [x.dtype for x in item.operands], item.dtype)
    elif item.kind == "load":
        expected, found = computed_in(item.detail.type.dtype), item.dtype
    elif item.kind == "result" and not (
        item.operands[0].kind == "reduce" and item.detail < len(item.operands[0].detail.state)
    ):
        return "is a result that no reduction has"
    elif item.kind in ("reduce", "result", "scan", "round", "contract", "inner", "running"):
        expected, found = item.operands[0].dtype, item.dtype
    elif item.kind == "rarely":
        return misuse(where, [x.dtype for x in item.operands], item.dtype)
    else:
        return None
    return None if found == expected else f"has a {found} where a {expected} belongs"
