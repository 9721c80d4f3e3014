"""The loop IR: what one kernel computes at one point of its loops. How it runs is a schedule's to say.

    for i0 < 8, reducing r0 < 128:
        x = load(x, 128 * i0 + r0);  total = reduce(sum, x);  store(out, i0, total)

Every cast, mask and index is decided here. The kinds of scalar are:

    constant   `detail`, a number
    index      the integer expression `index`
    test       whether `index >= 0`
    position   its operand clamped to the range of the symbol `index`, which addresses may then use
    load       from the buffer `detail` at `index`, where `mask` holds; its operands are the positions it uses
    apply      the elementwise prim `detail`
    cast       to `dtype`
    round      its float32 operand, rounded to the 16-bit float `detail` and still held as float32
    reduce     its operand, combined over the reduced axes by the `Reduction` in `detail`; of several results, the first
    result     the result number `detail` of its operand, a reduction
    scan       as a reduction, but running
    contract   the sum of the products of its two operands, as the `Factors` in `detail`, over an axis of its own,
               `index`. It is a nest inside the nest: what varies along that axis is seen only through it.
    inner      another such nest: its operand, combined over the axis `index` by the plain `Reduction` in `detail`
    running    the maximum of its operand so far along the axis `index`, or 0 while that is -inf. A sum of terms that
               have `exp(-running)` as a factor is kept in terms of its latest value, and so ends in terms of the last.
    rarely     its second operand where its first holds. Elsewhere that and the third are both right, so what only the
               second needs is left out of every tile in which the first holds nowhere.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from compiler_lab.ir import sizes
from compiler_lab.ir.graph import Node, TensorType
from compiler_lab.ir.sizes import Atom, Size, hint, memoised
from compiler_lab.ir.strides import row_major

Role = Literal["input", "constant", "scratch", "escaping", "saved", "library"]
Kind = Literal[
    "constant",
    "index",
    "test",
    "position",
    "load",
    "apply",
    "cast",
    "round",
    "reduce",
    "result",
    "scan",
    "contract",
    "inner",
    "running",
    "rarely",
]

COLUMNS = "columns"  # A store of the sum over the outer axes that its address lacks. They run through a chunk of rows.


class Factors(NamedTuple):
    dtype: torch.dtype  # What each is rounded to.
    is_careful: bool = False  # Tensor cores truncate as they add. If that would show, each step is added outside them.
    as_tf32: bool = False  # Float32 goes to the tensor cores, as a TF32 number and its remainder,
    in_thirds: bool = False  # or as three bfloat16 numbers.


@dataclass(eq=False, repr=False)
class Buffer:
    """Memory that holds the value of `node`. The caller keeps an escaping one, and the backward a saved one."""

    node: Node
    type: TensorType
    role: Role
    name: str = ""

    def __repr__(self) -> str:
        return self.name or self.node.name

    @property
    def strides(self) -> tuple[Size, ...]:
        assert self.type.strides is not None
        return self.type.strides

    def address(self, coordinates: Sequence[Size]) -> Size:
        return dot(coordinates, self.strides)


@dataclass(eq=False)
class Scalar:
    kind: Kind
    dtype: torch.dtype
    operands: tuple[Scalar, ...]
    detail: Any
    index: Size
    mask: Scalar | None
    node: Node  # The prim that it stands for, which gives it a name and a source line.

    @property
    def uses(self) -> tuple[Scalar, ...]:
        return (*self.operands, self.mask) if self.mask else self.operands

    @property
    def is_a_nest(self) -> bool:
        return self.kind in ("contract", "inner")

    @property
    def contracted(self) -> Atom:
        (along,) = sizes.symbols_of(self.index)
        return along

    def label(self, result: int = 0) -> str:
        """What to call it, or that result of it. Empty where the name of its prim will do."""
        if self.kind == "result":
            return self.operands[0].label(self.detail)
        if self.kind in ("reduce", "inner") and (result or self.node.label == "reduce"):
            return self.detail.state[result]  # type: ignore[no-any-return]
        return {"test": "inside", "position": "at", "running": "shift"}.get(self.kind, "")


@dataclass(eq=False)
class Store:
    """With no buffer it is a check: the kernel fails unless `value` is true."""

    buffer: Buffer | None
    index: Size
    value: Scalar
    node: Node
    positions: tuple[Scalar, ...] = ()  # Those that `index` uses. With any, two points may hit one address.
    combine: str = ""  # "sum", "max" or "min" with what is there, or `COLUMNS`. Empty to overwrite it.

    @property
    def uses(self) -> tuple[Scalar, ...]:
        return (self.value, *self.positions)


@dataclass
class Loop:
    """Axes are listed outermost first. Scalars come after those that they use."""

    outer: list[Atom]
    reduced: list[Atom]
    scalars: list[Scalar]
    stores: list[Store]
    early: tuple[int, ...] = ()  # The numbers of the loads that need not wait for the kernel before.

    def accesses(self) -> Iterator[tuple[Buffer, Size]]:
        yield from ((scalar.detail, scalar.index) for scalar in self.scalars if scalar.kind == "load")
        yield from ((store.buffer, store.index) for store in self.stores if store.buffer)

    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(buffer for buffer, _ in self.accesses()))

    def chunk_axes(self) -> list[Atom]:
        """Those that its `COLUMNS` stores sum over. They come last among the outer ones."""
        address = next((store.index for store in self.stores if store.combine == COLUMNS), None)
        return [] if address is None else [x for x in self.outer if x not in sizes.symbols_of(address)]

    def contractions(self) -> list[Scalar]:
        return [scalar for scalar in self.scalars if scalar.kind == "contract"]

    def indexed(self) -> list[Scalar | Store]:
        return [*self.scalars, *self.stores]

    def needed_for(self, items: Iterable[Scalar | Store]) -> list[Scalar]:
        """All that they are made from, in order."""
        live = {scalar for item in items for scalar in item.uses}
        for scalar in reversed(self.scalars):
            if scalar in live:
                live.update(scalar.uses)
        return [scalar for scalar in self.scalars if scalar in live]

    def drop_unused(self) -> None:
        self.scalars = self.needed_for(self.stores)

    def substitute(self, values: Mapping[Atom, Size]) -> None:
        for item in self.indexed():
            item.index = sizes.substitute(item.index, values)


@memoised
def axis(name: str, size: Size) -> Atom:
    (atom,) = sizes.symbol(name, 0, size - 1).symbols
    return atom


def extent(atom: Atom) -> Size:
    assert atom.high is not None
    return atom.high + 1


def volume(axes: Iterable[Atom]) -> Size:
    return sizes.product(map(extent, axes))


def dot(coordinates: Sequence[Size], strides: Sequence[Size]) -> Size:
    return _dot(tuple(coordinates), tuple(strides))


@memoised
def _dot(coordinates: tuple[Size, ...], strides: tuple[Size, ...]) -> Size:
    return sizes.recombine(sum(at * stride for at, stride in zip(coordinates, strides, strict=True)))


def unflatten(flat: Size, shape: Sequence[Size]) -> tuple[Size, ...]:
    """The coordinates of the element that comes `flat`-th in row-major order."""
    outermost = next((dim for dim, size in enumerate(shape) if size != 1), None)
    return tuple(
        0 if size == 1 else flat // stride if dim == outermost else flat // stride % size
        for dim, (size, stride) in enumerate(zip(shape, row_major(shape), strict=True))
    )


@memoised
def stride_along(index: Size, along: Atom) -> Size | None:
    """How much `index` grows for each step along an axis, if that is the same everywhere."""
    stride: Size = 0
    for monomial, coefficient in sizes.terms_of(index).items():
        if any(along in atom.symbols for atom in monomial):
            rest = tuple(atom for atom in monomial if atom != along)
            if len(rest) != len(monomial) - 1 or any(s.high is not None for atom in rest for s in atom.symbols):
                return None
            stride = stride + sizes.from_terms({rest: coefficient})
    return stride


@memoised
def average_step(index: Size, along: Atom) -> float:
    """Roughly how far `index` moves for each step along an axis, for heuristics."""
    if (stride := stride_along(index, along)) is not None:
        return abs(hint(stride))
    last = max(hint(extent(along)) - 1, 1)
    return abs(hint(sizes.substitute(index, {along: last})) - hint(index)) / last
