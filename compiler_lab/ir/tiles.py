"""The tile IR: a kernel's loops combined with its schedule. It says all that the kernel does, in order.

    i: i32[1024] = 1024 * program + lanes(1024)
    x: f32[1024] = load(x, i, i < 5000)
    store(out, i, sin(x), i < 5000)

On a GPU, a grid of programs each works on blocks of values. On a CPU, values are single numbers, inside loops that
threads and vector lanes share. A value in a body is computed there, once. One that is only an operand is computed
wherever it is used.

    constant    `detail`, a number, in every element
    index       the integer expression `index`, over sizes and over the atoms that values and loops bind
    test        whether `index >= 0`
    program     which of the grid's programs this is
    lanes       0, 1, 2 and so on along the dimension `detail`
    clamp       its operand, brought between 0 and `index`
    load        from the buffer `detail` at its first operand, where the second, if any, holds. Elsewhere it gives the
                third, or else anything. 16-bit floats are widened, unless its dtype is theirs. With `index`, nothing
                reads the same memory soon again.
    descriptor  of the `Tensor` in `detail`, for tiles of `shape`
    fetch       the tile of its first operand, a descriptor, whose corner the others give. Transposed if `detail`.
    read        the variable `detail`, at the subscripts that are its operands
    apply       the elementwise prim `detail`
    fma         the product of its first two operands plus the third, rounded once
    dot         the matrix product of its first two operands, plus the third if there is one
    cast        to `dtype`. With the `detail` "by bits", a byte becomes a float32 by integer arithmetic.
    round       its float32 operand, rounded to the 16-bit float `detail` and still held as float32
    broadcast   its operand, repeated to `shape`
    repeat      each element of its operand, `detail` times in a row along the dimension `index`
    reduce      its operand, combined by the kind `detail` along the dimension `index`, which is kept
    scan        likewise, but running
    across      on a CPU, all the elements of the array that its operand reads, combined by the kind `detail`
    extreme     the "min" or the "max", by `detail`, of all the elements of its operand, an integer
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, Literal, NamedTuple, TypeAlias

import torch

from compiler_lab.ir import sizes
from compiler_lab.ir.graph import Node
from compiler_lab.ir.loops import Buffer
from compiler_lab.ir.sizes import Atom, Size

Shape: TypeAlias = tuple[int, ...]  # Empty for a single number.


class Tensor(NamedTuple):
    """Part of a buffer, in elements."""

    buffer: Buffer
    start: int
    shape: Shape
    strides: Shape


@dataclass(eq=False)
class Value:
    op: str
    dtype: torch.dtype
    shape: Shape
    operands: tuple[Value, ...] = ()
    detail: Any = None
    index: Size = 0
    node: Node | None = None  # The prim that it stands for, which gives it a name and a source line.
    label: str = ""  # A name, if the prim's will not do.
    binds: Atom | None = None  # Index expressions that follow may use this for it.


@dataclass(eq=False)
class Variable:
    """What a loop carries from one turn to the next. With `lengths` it is an array on the stack."""

    label: str
    dtype: torch.dtype
    shape: Shape
    node: Node | None
    initial: Value | None = None
    lengths: tuple[int, ...] = ()


@dataclass(eq=False)
class Update:
    variable: Variable
    value: Value
    at: tuple[Value, ...] = ()
    combine: Literal["", "sum", "prod", "any"] = ""  # With what is there. Empty to overwrite it.


@dataclass(eq=False)
class Store:
    buffer: Buffer
    address: Value
    value: Value
    node: Node
    mask: Value | None = None
    combine: str = ""  # "sum", "max" or "min" with what is there, atomically on a GPU. Empty to overwrite it.


@dataclass(eq=False)
class Check:
    """The kernel fails unless the value is true everywhere."""

    value: Value
    message: str
    node: Node


@dataclass(eq=False)
class Wait:
    """For the end of the kernel before, which may still be running. A kernel with none waits at its start."""


@dataclass(eq=False)
class Transpose:
    """Copies `height` by `width` elements between `variable[i][j]` and the buffer at `corner + i + j * stride`."""

    variable: Variable
    buffer: Buffer
    corner: Size
    stride: Size
    height: Size
    width: Size
    writes: bool = False  # To the buffer.

    @property
    def name(self) -> str:
        return "store_transposed" if self.writes else "load_transposed"


@dataclass(eq=False)
class For:
    counter: Atom
    start: Size
    end: Size
    step: int = 1
    body: list[Statement] = field(default_factory=list)
    shared_by: Literal["", "threads", "lanes"] = ""  # Its turns may then run in any order, or at once.
    is_narrow: bool = False  # It counts a vector's lanes, and 32 bits make its masks cheaper.
    only_if: Value | None = None  # Otherwise one thread takes them all.
    reductions: Sequence[tuple[str, Variable]] = ()  # Each lane has its own copy of these, joined at the end.
    stages: int = 1  # With more than one, it fetches for its next turns while it works on this one.
    unrolled: int = 1
    is_flat: bool = False  # It runs as one with the loop inside, which then fetches across the end of a turn.


@dataclass(eq=False)
class If:
    condition: Value
    body: list[Statement] = field(default_factory=list)
    otherwise: list[Statement] = field(default_factory=list)


Statement: TypeAlias = Value | Variable | Update | Store | Check | Wait | Transpose | For | If


@dataclass
class Program:
    buffers: list[Buffer]
    grid: Size  # How many programs run. It is 1 on a CPU.
    index_dtype: torch.dtype
    body: list[Statement] = field(default_factory=list)

    def statements(self) -> Iterator[Statement]:
        pending = self.body[::-1]
        while pending:
            yield (statement := pending.pop())
            for body in reversed(bodies_of(statement)):
                pending += reversed(body)

    def values(self) -> Iterator[Value]:
        """Those in its bodies and those that are only operands, each once."""
        seen: set[Value] = set()
        for statement in self.statements():
            pending = [statement] if isinstance(statement, Value) else list(operands_of(statement))
            while pending:
                if (value := pending.pop()) not in seen:
                    seen.add(value)
                    pending += value.operands
                    yield value

    def size_parameters(self) -> list[Atom]:
        """The atoms that depend only on sizes. The caller works them out, and the kernel takes them as arguments."""
        found: dict[Atom, None] = {}

        def visit(size: Size) -> None:
            for atom in (atom for monomial in sizes.terms_of(size) for atom in monomial):
                if all(symbol.high is None for symbol in atom.symbols):
                    found[atom] = None
                else:
                    for part in atom.args:
                        visit(part)

        for size in (*(x for item in self.statements() for x in sizes_in(item)), *(x.index for x in self.values())):
            visit(size)
        return sorted(found)


def operands_of(statement: Statement) -> tuple[Value, ...]:
    match statement:
        case Value():
            return statement.operands
        case Update():
            return (statement.value, *statement.at)
        case Store():
            return tuple(filter(None, (statement.address, statement.value, statement.mask)))
        case Check():
            return (statement.value,)
        case If():
            return (statement.condition,)
        case Variable(initial=Value() as value) | For(only_if=Value() as value):
            return (value,)
    return ()


def sizes_in(statement: Statement) -> tuple[Size, ...]:
    if isinstance(statement, Transpose):
        return statement.corner, statement.stride, statement.height, statement.width
    return (statement.start, statement.end) if isinstance(statement, For) else ()


def bodies_of(statement: Statement) -> tuple[list[Statement], ...]:
    if isinstance(statement, If):
        return statement.body, statement.otherwise
    return (statement.body,) if isinstance(statement, For) else ()


def common_shape(*shapes: Shape) -> Shape:
    return tuple(map(max, zip_longest(*shapes, fillvalue=1)))
