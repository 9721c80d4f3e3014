"""What tiling for a GPU and for a CPU share: making values and statements, and the scalars that need no schedule."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from compiler_lab.ir import sizes
from compiler_lab.ir.graph import Node
from compiler_lab.ir.loops import Loop, Scalar, extent
from compiler_lab.ir.sizes import Atom, Size
from compiler_lab.ir.tiles import For, Program, Shape, Statement, Update, Value, Variable, common_shape
from compiler_lab.prims import elementwise as e
from compiler_lab.tile.schedule import Schedule


class Builder:
    reducing: Scalar  # The reduction whose arithmetic is being written.

    def __init__(self, loop: Loop, schedule: Schedule, grid: Size, index_dtype: torch.dtype) -> None:
        self.loop, self.schedule = loop, schedule
        self.program = Program(loop.buffers(), grid, index_dtype)
        self.body = self.program.body
        self.values: dict[Scalar, Value] = {}  # As of the latest place that computed each.
        self.results: dict[Scalar, Sequence[Value]] = {}  # Of each reduction that has finished.
        self.axes: dict[Atom, Size] = {}  # Those of the loop's axes that are given in terms of other counters.
        self._shapes: dict[Atom, Shape] = {}

    # Statements.

    def let(self, value: Value, label: str = "", node: Node | None = None, binds: Atom | None = None) -> Value:
        """Compute it here, once."""
        self.body.append(listed := replace(value, label=label, node=node, binds=binds))
        if binds:
            self._shapes[binds] = value.shape
        return listed

    def declare(self, variable: Variable) -> Variable:
        self.body.append(variable)
        return variable

    def update_all(self, variables: Sequence[Variable], values: Sequence[Value], at: tuple[Value, ...] = ()) -> None:
        """Each new value is of the old ones."""
        early = [self.let(value, f"next_{x.label}", x.node) for x, value in zip(variables[:-1], values, strict=False)]
        for variable, value in reversed([*zip(variables, [*early, values[-1]], strict=True)]):
            self.body.append(Update(variable, value, at))

    @contextmanager
    def inside(self, body: list[Statement]) -> Iterator[None]:
        outside, self.body = self.body, body
        yield
        self.body = outside

    def looping(self, statement: For) -> Any:
        self.body.append(statement)
        return self.inside(statement.body)

    # Values.

    def constant(self, number: Any, dtype: torch.dtype, shape: Shape = ()) -> Value:
        return Value("constant", dtype, shape, detail=e.as_dtype(number, dtype))

    def index(self, size: Size) -> Value:
        if isinstance(size := sizes.substitute(size, self.axes), int):
            return self.constant(size, self.program.index_dtype)
        return Value("index", self.program.index_dtype, self._shape_of(size), index=size)

    def test(self, size: Size) -> Value:
        """Whether `size >= 0`."""
        if isinstance(size := sizes.substitute(size, self.axes), int):
            return self.constant(size >= 0, torch.bool)
        return Value("test", torch.bool, self._shape_of(size), index=size)

    def _shape_of(self, size: Size) -> Shape:
        return common_shape(*(self._shapes.get(symbol, ()) for symbol in sizes.symbols_of(size)))

    def apply(self, prim: e.Elementwise, *operands: Any) -> Value:
        """Numbers among the operands take the dtype of the last that is a value."""
        given = self._as_values(operands)
        return Value("apply", prim.gives or given[-1].dtype, common_shape(*(x.shape for x in given)), given, prim)

    def fma(self, *operands: Any) -> Value:
        given = self._as_values(operands)
        return Value("fma", given[0].dtype, common_shape(*(x.shape for x in given)), given)

    def _as_values(self, operands: Sequence[Any]) -> tuple[Value, ...]:
        dtype = [x for x in operands if isinstance(x, Value)][-1].dtype
        return tuple(x if isinstance(x, Value) else self.constant(x, dtype) for x in operands)

    def all_of(self, conditions: Iterable[Value | None]) -> Value | None:
        found = None
        for condition in filter(None, conditions):
            found = self.apply(e.and_, found, condition) if found else condition
        return found

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        if x.op == "constant":
            return self.constant(x.detail, dtype, x.shape)
        return x if x.dtype == dtype else Value("cast", dtype, x.shape, (x,))

    def read(self, variable: Variable, *at: Value) -> Value:
        return Value("read", e.computed_in(variable.dtype), variable.shape, at, variable)

    def load(self, scalar: Scalar, address: Value, mask: Value | None) -> Value:
        return Value("load", scalar.dtype, address.shape, (address, mask) if mask else (address,), scalar.detail)

    # The loop's scalars.

    def define(self, scalars: Iterable[Scalar]) -> None:
        for scalar in scalars:
            value = self._value_of(scalar)
            if value.op == "constant" or scalar.kind in ("reduce", "result", "running"):
                self.values[scalar] = replace(value, node=scalar.node) if value.op == "constant" else value
            else:
                (symbol,) = sizes.symbols_of(scalar.index) if scalar.kind == "position" else (None,)
                self.values[scalar] = self.let(value, scalar.label(), scalar.node, symbol)

    def _value_of(self, scalar: Scalar) -> Value:
        if scalar.kind == "result":
            return self.results[scalar.operands[0]][scalar.detail]
        operands = tuple(self.values[x] for x in scalar.operands)
        match scalar.kind:
            case "constant":
                return Value("constant", scalar.dtype, (), detail=scalar.detail)
            case "index":
                return self.cast(self.index(scalar.index), scalar.dtype)
            case "test":
                return self.test(scalar.index)
            case "position":
                (symbol,) = sizes.symbols_of(scalar.index)
                return Value("clamp", self.program.index_dtype, operands[0].shape, operands, index=extent(symbol) - 1)
            case "apply":
                return self.apply(scalar.detail, *operands)
            case "cast" | "round":
                return Value(scalar.kind, scalar.dtype, operands[0].shape, operands, scalar.detail)
        return self.scheduled(scalar)

    # Reductions. Their `combine` and `finish` are written in terms of `apply`, `fma`, `named` and `across`.

    def combine(self, scalar: Scalar, state: Sequence[Value], term: Value) -> Sequence[Value]:
        self.reducing = scalar
        return scalar.detail.combine(self, state, term)  # type: ignore[no-any-return]

    def finish(self, scalar: Scalar, state: Sequence[Value]) -> Value:
        self.reducing = scalar
        self.results[scalar] = scalar.detail.finish(self, state)
        self.values[scalar] = self.results[scalar][0]
        return self.values[scalar]

    def named(self, value: Value, label: str) -> Value:
        return self.let(value, label, self.reducing.node)

    def across(self, kind: str, x: Value, result: int) -> Value:
        """The lanes of `x` joined by this kind, as that result of the reduction."""
        raise NotImplementedError

    def scheduled(self, scalar: Scalar) -> Value:
        """A load, a reduction, a scan or a running maximum."""
        raise NotImplementedError
