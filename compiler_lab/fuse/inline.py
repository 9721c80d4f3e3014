"""One element of a prim, as scalars of the loop IR. This is where views become index arithmetic.

    relu(permute(x, (1, 0))) at (i, j)   ->   maximum(load(x, 8 * j + i), 0)

Whatever has no buffer of its own is computed on the spot, so inlining is the first kind of fusion.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import torch

from compiler_lab.ir import sizes
from compiler_lab.ir.graph import Node, Unsupported
from compiler_lab.ir.loops import COLUMNS, Buffer, Factors, Kind, Scalar, Store, axis, dot, unflatten
from compiler_lab.ir.sizes import Atom, Expr, Size, surely_nonnegative
from compiler_lab.ir.strides import row_major
from compiler_lab.prims import elementwise as e
from compiler_lab.prims import structure as s
from compiler_lab.prims.calls import Extern
from compiler_lab.prims.halves import LOW_SCALE, halves_of, is_split
from compiler_lab.prims.products import WIDEST, is_in_thirds, multiplied_as, of_windows
from compiler_lab.prims.reductions import COMBINE, PLAIN, is_unrolled
from compiler_lab.prims.spelling import DTYPES

Index: TypeAlias = tuple[Size, ...]

# Of axes, in one coordinate. A reshape of a transpose names each coordinate several times, so a chain of them would
# double the text at each link. A longer coordinate gets a variable, and the rest of the chain names that.
MOST_MENTIONS = 32
CONTRACTED = "k"  # With how many products it lies inside, this names the axis that a product contracts.


@dataclass(frozen=True)
class Member:
    """One thing that a kernel does at each point of its loops.

    "compute" and "copy" fill a buffer with a node's value; the first computes the node itself, and the
    second reads it like any operand. "part" fills a stretch of a `concat`, and "columns" is a sum over outer
    axes. "inner" is a reduction over an axis that a product contracts.
    `index` is where the node is taken, or its operand for a reduction, and `at` is where the result goes.
    """

    role: Literal["compute", "copy", "part", "columns", "inner", "scatter", "check"]
    node: Any
    index: Index
    buffer: Buffer | None
    at: Index
    copies: tuple[tuple[Buffer, Buffer], ...] = ()  # Operands that it reads from copies in another layout.


@dataclass(frozen=True)
class Read:
    buffer: Buffer
    element: Size  # Counted in row-major order, so that it does not depend on the layout.
    address: Size
    leaps: frozenset[Atom] | None  # If its address depends on data: the axes along which that changes.


def viewed_index(node: Any, at: Index) -> Index:
    """The element of its operand that a view shows at `at`."""
    x, *how = node.args
    if node.op is s.broadcast:
        return tuple(0 if size == 1 else i for size, i in zip(x.shape, at[len(at) - x.ndim :], strict=True))
    if node.op is s.reshape:
        return _reshaped(at, node.shape, x.shape)
    if node.op is s.permute:
        return tuple(at[how[0].index(dim)] for dim in range(x.ndim))
    if node.op is s.strided:
        return (dot(at, how[1]) + how[2],)
    if node.op is s.slice_:
        dim, start, _, step = how
        return _replaced(at, dim, start + at[dim] * step)
    dim, _, step, _, gap = how
    return _replaced(at[:-1], dim, at[dim] * step + at[-1] * gap)


def _replaced(at: Index, dim: int, value: Size) -> Index:
    return (*at[:dim], value, *at[dim + 1 :])


def _reshaped(at: Index, shape: Sequence[Size], original: Sequence[Size]) -> Index:
    """Dimensions that both shapes begin or end with keep their coordinate, and only the rest is renumbered."""
    new = [(i, size) for i, size in zip(at, shape, strict=True) if size != 1]
    old = [dim for dim, size in enumerate(original) if size != 1]
    found: dict[int, Size] = {}
    for end in (0, -1):
        while new and old and new[end][1] == original[old[end]]:
            found[old.pop(end)] = new.pop(end)[0]
    flat = dot([i for i, _ in new], row_major([size for _, size in new]))
    found.update(zip(old, unflatten(flat, [original[dim] for dim in old]), strict=True))
    return tuple(found.get(dim, 0) for dim in range(len(original)))


class Inliner:
    """Builds the body of one kernel. Equal scalars are made once."""

    def __init__(self, homes: Mapping[Node, Buffer]) -> None:
        self.homes = homes
        self.scalars: list[Scalar] = []
        self.reads: list[Read] = []
        self.nodes: dict[Node, None] = {}  # Every prim that went into it, in order.
        self.held: dict[Buffer, Scalar] = {}  # What the kernel computes itself, and so need not load.
        self._known: dict[Any, Scalar] = {}
        self._positions: dict[Atom, Scalar] = {}
        self._copies: dict[Buffer, Buffer] = {}
        self._contracting = 0  # How many products it is inside.

    def perform(self, member: Member) -> Store:
        node, buffer, self._copies = member.node, member.buffer, dict(member.copies)
        if member.role == "check":
            store = Store(None, 0, self.value(node.args[0], member.index), node)
        elif member.role == "scatter":
            assert buffer is not None
            _, coordinates, values, combine = node.args
            address = buffer.address(self._coordinates(node, coordinates, buffer.type.shape, member.index, None))
            value = self.value(values, member.index)
            store = Store(buffer, address, value, node, self._positions_in(address), combine)
        elif member.role == "columns":
            assert buffer is not None
            store = Store(buffer, buffer.address(member.at), self.value(node.args[0], member.index), node, (), COLUMNS)
        elif member.role == "inner":
            assert buffer is not None
            store = Store(buffer, buffer.address(member.at), self._inner(node, member.index), node)
        else:
            assert buffer is not None
            value = (self._compute if member.role == "compute" else self.value)(node, member.index, None)
            store = Store(buffer, buffer.address(member.at), value, node)
        if member.role not in ("copy", "part"):
            self.nodes[node] = None
        return store

    def value(self, node: Any, at: Index, mask: Scalar | None = None) -> Scalar:
        """`node` at `at`. Where `mask` is false, `at` may be out of range and the value does not matter."""
        at = tuple(0 if size == 1 else i for size, i in zip(node.shape, at, strict=True))
        key = (node, at, mask)
        if key not in self._known:
            at = tuple(self._shortened(i, size, node) for size, i in zip(node.shape, at, strict=True))
            if node in self.homes:
                self._known[key] = self._load(node, self.homes[node], at, mask)
            else:
                self._known[key] = self._compute(node, at, mask)
                self.nodes[node] = None
        return self._known[key]

    def _shortened(self, index: Size, size: Size, node: Node) -> Size:
        is_long = sizes.axis_mentions(index) > MOST_MENTIONS
        return self._variable(self._integer(index, node), size, node) if is_long else index

    def _compute(self, node: Any, at: Index, mask: Scalar | None) -> Scalar:
        if node.op in s.VIEWS:
            return self.value(node.args[0], viewed_index(node, at), mask)
        if isinstance(node.op, Extern):
            return (self._split_product if is_split(node) else self._contract)(node, at, mask)
        rule = Inliner._elementwise if isinstance(node.op, e.Elementwise) else _RULES[node.op]
        return rule(self, node, at, mask)

    def make(
        self,
        kind: Kind,
        dtype: torch.dtype,
        node: Node,
        operands: tuple[Scalar, ...] = (),
        detail: Any = None,
        index: Size = 0,
        mask: Scalar | None = None,
    ) -> Scalar:
        key = (kind, dtype, operands, repr(detail) if kind == "constant" else detail, index, mask)
        if key not in self._known:
            self._known[key] = Scalar(kind, dtype, operands, detail, index, mask, node)
            self.scalars.append(self._known[key])
        return self._known[key]

    def _load(self, node: Node, buffer: Buffer, at: Index, mask: Scalar | None) -> Scalar:
        if buffer in self.held:
            return self.held[buffer]
        if buffer.type.dtype not in DTYPES:
            raise Unsupported(f"it would need a kernel that copies a tensor of {buffer.type.dtype}")
        buffer = self._copies.get(buffer, buffer)
        positions = self._positions_in(address := buffer.address(at))
        self.reads.append(Read(buffer, dot(at, row_major(buffer.type.shape)), address, _axes_behind(positions)))
        if sizes.surely_within(address, buffer.type.reach):
            mask = None  # It is in the buffer, so reading it does no harm.
        return self.make("load", e.computed_in(buffer.type.dtype), node, positions, buffer, address, mask)

    def _positions_in(self, address: Size) -> tuple[Scalar, ...]:
        return tuple(scalar for atom, scalar in self._positions.items() if atom in sizes.symbols_of(address))

    def number(self, value: Any, dtype: torch.dtype, node: Node) -> Scalar:
        if isinstance(value, Expr):
            return self.cast(self.make("index", torch.int64, node, index=value), e.computed_in(dtype), node)
        return self.make("constant", e.computed_in(dtype), node, detail=e.as_dtype(value, dtype))

    def cast(self, x: Scalar, dtype: torch.dtype, node: Node) -> Scalar:
        if x.dtype == dtype:
            return x
        if x.dtype.is_floating_point and dtype in (torch.uint8, torch.int8, torch.int16):
            x = self.cast(x, torch.int64, node)  # So that it wraps round, as in eager.
        return self.make("cast", dtype, node, (x,))

    def rounded(self, x: Scalar, dtype: torch.dtype, node: Node) -> Scalar:
        """`x` as a tensor of `dtype` would hold it."""
        if dtype == x.dtype or (x.kind == "round" and x.detail == dtype):
            return x
        if x.kind == "load" and x.detail.type.dtype == dtype:
            return x
        if x.kind == "cast" and dtype.is_floating_point and _fits_in_a_byte(x.operands[0]):  # It is exact in any float.
            return x
        if x.kind == "constant":
            return self.number(torch.tensor(x.detail, dtype=torch.float64).to(dtype).item(), x.dtype, node)
        return self.make("round", x.dtype, node, (x,), dtype)

    def _test(self, index: Size, node: Node) -> Scalar:
        if surely_nonnegative(index) or surely_nonnegative(-index - 1):
            return self.number(surely_nonnegative(index), torch.bool, node)
        return self.make("test", torch.bool, node, self._positions_in(index), index=index)

    def _integer(self, index: Size, node: Node) -> Scalar:
        if isinstance(index, int):
            return self.number(index, torch.int64, node)
        return self.make("index", torch.int64, node, self._positions_in(index), index=index)

    def apply(self, prim: e.Elementwise, node: Node, *operands: Scalar) -> Scalar:
        """The prim on scalars, with what is known at compile time worked out."""
        first = operands[0]
        if prim is e.where and first.kind == "constant":
            return operands[1] if first.detail else operands[2]
        if prim in (e.and_, e.or_) and first.dtype == torch.bool:
            for known, other in (operands, operands[::-1]):
                if known.kind == "constant":
                    return other if known.detail == (prim is e.and_) else known
        if prim is e.xor and _is(operands[1], False):
            return first
        if prim.gives == torch.bool and all(x.kind == "constant" for x in operands):
            numbers = (torch.tensor(x.detail, dtype=x.dtype, device="cpu") for x in operands)
            return self.number(bool(prim.reference(*numbers)), torch.bool, node)
        indices = [index for x in operands if (index := _as_index(x)) is not None]
        if prim is e.neg and indices:
            return self._integer(-indices[0], node)
        if len(indices) == len(operands) == 2 and (folded := self._fold(prim, node, *indices)):
            return folded
        return self.make("apply", prim.gives or operands[-1].dtype, node, operands, prim)

    def _fold(self, prim: e.Elementwise, node: Node, a: Size, b: Size) -> Scalar | None:
        """Arithmetic on counters stays in index expressions, where ranges are known and addresses stay affine."""
        if prim in (e.lt, e.le):
            return self._test(b - a - (prim is e.lt), node)
        if prim in (e.quotient, e.rem) and not (surely_nonnegative(a) and surely_nonnegative(b - 1)):
            return None
        result = _ON_INDICES[prim](a, b) if prim in _ON_INDICES else None
        if result is None or not _is_small(result) or sizes.axis_mentions(result) > MOST_MENTIONS:
            return None
        return self._integer(result, node)

    def _elementwise(self, node: Any, at: Index, mask: Scalar | None) -> Scalar:
        dtype = node.dtype if node.op is e.where else node.inputs[0].dtype
        operands = [self.value(x, at, mask) if isinstance(x, Node) else self.number(x, dtype, node) for x in node.args]
        if node.op.jumps:
            operands = [self.rounded(x, dtype, node) for x in operands]
        return self.apply(node.op, node, *operands)

    def _full(self, node: Any, at: Index, mask: Scalar | None) -> Scalar:
        return self.number(node.args[0], node.dtype, node)

    def _iota(self, node: Any, at: Index, mask: Scalar | None) -> Scalar:
        return self._integer(at[0], node)

    def _narrow(self, node: Any, at: Index, mask: Scalar | None) -> Scalar:
        return self.value(node.args[0], at, mask)

    def _cast(self, node: Any, at: Index, mask: Scalar | None) -> Scalar:
        x = self.value(node.args[0], at, mask)
        if not node.dtype.is_floating_point:
            x = self.rounded(x, node.args[0].dtype, node)
        return self.rounded(self.cast(x, e.computed_in(node.dtype), node), node.dtype, node)

    def _concat(self, node: Any, at: Index, mask: Scalar | None) -> Scalar:
        parts, dim = node.args
        chosen: list[tuple[Scalar, Scalar]] = []
        start: Size = 0
        for part in parts:
            end = start + part.shape[dim]
            before_end = (
                self._test(end - 1 - at[dim], node) if part is not parts[-1] or end != node.shape[dim] else None
            )
            inside = self._both(self._test(at[dim] - start, node) if start != 0 else None, before_end, node)
            if not _is(inside, False):
                wanted = self._both(mask, None if _is(inside, True) else inside, node)
                value = self.value(part, _replaced(at, dim, at[dim] - start), wanted)
                chosen.append((before_end or self.number(True, torch.bool, node), value))
            start = end
        if len(chosen) == 3 and chosen[0][1] is chosen[2][1] and len(parts) == 3:  # Padding on both sides.
            inside = self.apply(e.and_, node, self._test(at[dim] - parts[0].shape[dim], node), chosen[1][0])
            return self.apply(e.where, node, inside, chosen[1][1], chosen[0][1])
        result = chosen.pop()[1] if chosen else self.number(0, node.dtype, node)
        for condition, value in reversed(chosen):
            result = self.apply(e.where, node, condition, value, result)
        return result

    def _both(self, a: Scalar | None, b: Scalar | None, node: Node) -> Scalar | None:
        return self.apply(e.and_, node, a, b) if a and b else a or b

    def _coordinates(self, node: Node, given: Sequence[Any], shape: Index, at: Index, mask: Scalar | None) -> Index:
        return tuple(
            self._position(self.value(coordinate, at, mask), size, node)
            if isinstance(coordinate, Node)
            else at[coordinate]
            for coordinate, size in zip(given, shape, strict=True)
        )

    def _position(self, x: Scalar, size: Size, node: Node) -> Size:
        if size == 1:
            return 0
        if (index := _as_index(x)) is not None:
            return sizes.minimum(sizes.maximum(index, 0), size - 1)
        return self._variable(x, size, node)

    def _variable(self, x: Scalar, size: Size, node: Node) -> Size:
        if (x, size) not in self._known:
            symbol = axis(f"at{len(self._positions)}", size)
            self._known[x, size] = self._positions[symbol] = self.make(
                "position", x.dtype, node, (x,), index=symbol.expr
            )
        return self._known[x, size].index

    def _gather(self, node: Any, at: Index, mask: Scalar | None) -> Scalar:
        x, coordinates = node.args
        return self.value(x, self._coordinates(node, coordinates, x.shape, at, mask), mask)

    def _reduce(self, node: Any, at: Index, mask: Scalar | None) -> Scalar:
        x, kind, dims = node.args
        if not is_unrolled(node):
            return self.make("reduce", x.dtype, node, (self.value(x, at, mask),), PLAIN[kind])
        result = None
        for inner in itertools.product(*(range(x.shape[dim]) for dim in dims)):
            kept, taken = iter(at), iter(inner)
            term = self.value(x, tuple(next(taken if dim in dims else kept) for dim in range(x.ndim)), mask)
            result = term if result is None else self.apply(COMBINE[kind], node, result, term)
        assert result is not None
        return result

    def _scan(self, node: Any, at: Index, mask: Scalar | None) -> Scalar:
        return self.make("scan", node.dtype, node, (self.value(node.args[0], at, mask),), PLAIN[node.args[1]])

    def _inner(self, node: Any, at: Index) -> Scalar:
        x, kind, dims = node.args
        along = axis(f"{CONTRACTED}0", sizes.product(x.shape[dim] for dim in dims)).expr
        self._contracting += 1
        term = self.value(x, at)
        self._contracting -= 1
        return self.make("inner", x.dtype, node, (term,), PLAIN[kind], along)

    def _contract(self, node: Any, at: Index, mask: Scalar | None) -> Scalar:
        """A library's matrix product. Its result is rounded as the library's is, so either gives the same maximum."""
        *added, a, b = node.args
        along = axis(f"{CONTRACTED}{self._contracting}", a.shape[-1]).expr
        self._contracting += 1
        given = self.value(a, (*at[:-1], along), mask), self.value(b, (*at[:-2], along, at[-1]), mask)
        self._contracting -= 1
        dtype = multiplied_as(a, b) or torch.float32
        operands = tuple(x.operands[0] if x.kind == "round" and x.detail == dtype else x for x in given)
        as_tf32 = dtype == torch.float32 and node.op is of_windows()  # Triton adds its steps up outside by itself.
        is_careful = node.dtype == torch.float32 and sizes.hint(a.shape[-1]) > WIDEST and not as_tf32
        factors = Factors(dtype, is_careful or is_in_thirds(node), as_tf32, is_in_thirds(node))
        total = self.make("contract", torch.float32, node, operands, factors, along)

        def times(x: Scalar, name: str) -> Scalar:
            factor = node.kwargs.get(name, 1)
            return x if factor == 1 else self.apply(e.mul, node, x, self.number(factor, x.dtype, node))

        total = times(total, "alpha")
        for x in added:
            total = self.apply(e.add, node, total, times(self.value(x, at[len(at) - x.ndim :], mask), "beta"))
        return self.rounded(total, node.dtype, node)

    def _split_product(self, node: Any, at: Index, mask: Scalar | None) -> Scalar:
        """See `prims/halves.py`. A total is no more than its terms' magnitudes, so those are seldom summed."""
        (left, right), (a, b), half = halves_of(node.args), node.args[-2:], Factors(torch.float16)
        main, again, plain = (axis(f"{CONTRACTED}0{x}", a.shape[-1]).expr for x in ("", "_again", "_plain"))

        def pair(x: Any, y: Any, along: Size = 0) -> tuple[Scalar, ...]:
            places = ((*at[:-2], free, along)[-x.ndim :] for free in at[-2:])
            return tuple(self.value(each, place, mask) for each, place in zip((x, y), places, strict=True))

        def apply(prim: e.Elementwise, *operands: Scalar) -> Scalar:
            return self.apply(prim, node, *operands)

        def contract(operands: Iterable[Scalar], factors: Factors, along: Size) -> Scalar:
            return self.make("contract", torch.float32, node, tuple(operands), factors, along)

        def falls_short(magnitude: Scalar) -> Scalar:
            of_row, of_column = pair(left.need, right.need)
            return apply(e.not_, apply(e.le, of_row, apply(e.sub, magnitude, of_column)))

        large = contract(pair(left.high, right.high, main), Factors(torch.float16, is_careful=True), main)
        small = (contract(pair(x, y, main), half, main) for x, y in ((left.low, right.high), (left.high, right.low)))
        total = apply(e.add, large, apply(e.mul, apply(e.add, *small), self.number(1 / LOW_SCALE, a.dtype, node)))
        is_in_doubt = falls_short(apply(e.abs_, total))
        for unit in pair(left.unit, right.unit):
            total = apply(e.mul, total, unit)
        magnitudes = contract((apply(e.abs_, x) for x in pair(left.high, right.high, again)), half, again)
        is_wrong = apply(e.or_, falls_short(magnitudes), apply(e.ne, total, total))
        terms = self.value(a, (*at[:-1], plain), mask), self.value(b, (*at[:-2], plain, at[-1]), mask)
        mended = self.make("rarely", a.dtype, node, (is_wrong, contract(terms, Factors(a.dtype), plain), total))
        return self.make("rarely", a.dtype, node, (is_in_doubt, mended, total))


_RULES: dict[Any, Callable[[Inliner, Any, Index, Scalar | None], Scalar]] = {
    s.full: Inliner._full,
    s.iota: Inliner._iota,
    s.cast: Inliner._cast,
    s.narrow: Inliner._narrow,
    s.concat: Inliner._concat,
    s.gather: Inliner._gather,
    s.reduce: Inliner._reduce,
    s.scan: Inliner._scan,
}
_ON_INDICES: dict[e.Elementwise, Callable[[Size, Size], Size]] = {
    e.add: lambda a, b: a + b,
    e.sub: lambda a, b: a - b,
    e.mul: lambda a, b: a * b,
    e.quotient: lambda a, b: a // b,
    e.rem: lambda a, b: a % b,
    e.minimum: sizes.minimum,
    e.maximum: sizes.maximum,
}


def _axes_behind(positions: Sequence[Scalar]) -> frozenset[Atom] | None:
    found, pending, seen = set[Atom](), list(positions), set[Scalar]()
    while pending:
        if (scalar := pending.pop()) not in seen:
            seen.add(scalar)
            found |= sizes.symbols_of(scalar.index)
            pending += scalar.uses
    return frozenset(found) if positions else None


def _fits_in_a_byte(x: Scalar) -> bool:
    is_masked = x.detail is e.and_ and any(y.kind == "constant" and 0 <= y.detail < 256 for y in x.operands)
    return x.dtype.itemsize == 1 or is_masked


def _is(x: Scalar | None, truth: bool) -> bool:
    return x is not None and x.kind == "constant" and x.detail == truth


def _as_index(x: Scalar) -> Size | None:
    if x.kind == "constant" and x.dtype == torch.int64 and _is_small(x.detail):
        return x.detail  # type: ignore[no-any-return]
    return x.index if x.kind == "index" else None


def _is_small(index: Size) -> bool:
    """Whether it is far from where int64 wraps round, which an index expression does not do."""
    return all(abs(coefficient) < 1 << 24 and len(m) <= 2 for m, coefficient in sizes.terms_of(index).items())
