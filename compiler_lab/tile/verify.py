"""The invariants of tiles.

1. A value or a variable is used only after it is made, and only within the body that made it.
2. An index uses only sizes, and the atoms that a loop around it or an earlier value has bound.
3. Each value has the dtype and the shape that its operands give it, and each side of a shape is a power of two.
4. A variable keeps its type, and a store's value and mask fit its address.
"""

from __future__ import annotations

from typing import Any

import torch

from compiler_lab.ir.sizes import Size, symbols_of
from compiler_lab.ir.tiles import (
    Check,
    For,
    If,
    Program,
    Statement,
    Store,
    Transpose,
    Update,
    Value,
    Variable,
    bodies_of,
    common_shape,
    operands_of,
    sizes_in,
)
from compiler_lab.ir.verify import VerifierError
from compiler_lab.prims.elementwise import computed_in, misuse
from compiler_lab.tile.tile import Tiles


def verify_tiles(tiles: Tiles) -> None:
    for tiled in tiles.of_nest.values():
        verify_program(tiled.program, tiled.nest.name)


def verify_program(program: Program, name: str) -> None:
    listed = {statement for statement in program.statements() if isinstance(statement, Value)}

    def require(holds: object, problem: str, statement: Any) -> None:
        if not holds:
            raise VerifierError("tiles", f"{getattr(statement, 'node', None) or 'a statement'} in {name}", problem)

    def is_bound(size: Size, scope: set[Any]) -> bool:
        return all(symbol.high is None or symbol in scope for symbol in symbols_of(size))

    def visit(item: Statement, scope: set[Any], statement: Statement) -> None:
        for operand in operands_of(item):
            if operand in listed:
                require(operand in scope, "uses a value that is not defined there", statement)
            else:
                visit(operand, scope, statement)
        variable = item.variable if isinstance(item, Update | Transpose) else getattr(item, "detail", None)
        require(not isinstance(variable, Variable) or variable in scope, "uses a variable outside its body", statement)
        indices = (item.index,) if isinstance(item, Value) else sizes_in(item)
        require(all(is_bound(index, scope) for index in indices), "has an index that nothing binds", statement)
        require(not (problem := _wrong_type(item)), problem or "", statement)

    def walk(body: list[Statement], scope: set[Any]) -> None:
        for statement in body:
            visit(statement, scope, statement)
            for inner in bodies_of(statement):
                walk(inner, scope | {statement.counter} if isinstance(statement, For) else set(scope))
            scope |= {statement, getattr(statement, "binds", None)}

    walk(program.body, set())


def _wrong_type(item: Statement) -> str | None:
    match item:
        case Value():
            return _wrong_value(item)
        case Variable(initial=Value() as value) | Update(value=value):
            variable = item.variable if isinstance(item, Update) else item
            assert isinstance(variable, Variable)
            fits = value.shape == variable.shape or (
                isinstance(item, Update) and item.combine and _fits(value, variable)
            )
            return None if fits and value.dtype == variable.dtype else f"gives {variable.label} another type"
        case Store():
            if item.value.dtype != computed_in(item.buffer.type.dtype):
                return f"stores a {item.value.dtype} in a buffer of {item.buffer.type.dtype}"
            return _wrong_access(item.address, item.mask) or (
                None if _fits(item.value, item.address) else "stores a larger block than its address"
            )
        case Check(value=value) | If(condition=value) if value.dtype != torch.bool:
            return "tests what is not a bool"
    return None


def _wrong_value(value: Value) -> str | None:
    operands = value.operands
    if any(side.bit_count() != 1 for side in value.shape):
        return f"has the shape {value.shape}, whose sides are not all powers of two"
    if value.op in ("apply", "fma", "cast", "round", "clamp", "scan"):
        if value.shape != common_shape(*(x.shape for x in operands)) or not all(_fits(x, value) for x in operands):
            return f"has the shape {value.shape}, and operands of {[x.shape for x in operands]}"
    elif value.op == "reduce":
        if value.shape != tuple(1 if dim == value.index else side for dim, side in enumerate(operands[0].shape)):
            return f"reduces {operands[0].shape} to {value.shape}"
    elif value.op == "dot":
        a, b, *added = operands
        meet = (a.shape[1], a.dtype) == (b.shape[0], b.dtype)
        if not meet or {x.shape for x in (value, *added)} != {(a.shape[0], b.shape[1])}:
            return f"multiplies {a.dtype} {a.shape} by {b.dtype} {b.shape}, and gives {value.shape}"
    elif value.op == "broadcast" and not _fits(operands[0], value):
        return f"broadcasts {operands[0].shape} to {value.shape}"
    if value.op == "apply":
        return misuse(value.detail, [x.dtype for x in operands], value.dtype)
    if value.op == "load":
        stored = value.detail.type.dtype
        is_right = value.dtype in (stored, computed_in(stored)) and value.shape == operands[0].shape
        return _wrong_access(*operands[:2]) if is_right else "has another type than what it loads"
    keeps_dtype = value.op in ("fma", "round", "broadcast", "repeat", "reduce", "scan")
    return "changes the dtype" if keeps_dtype and any(x.dtype != value.dtype for x in operands) else None


def _wrong_access(address: Value, mask: Value | None = None) -> str | None:
    if address.dtype not in (torch.int32, torch.int64):
        return "has an address that is no integer"
    return (
        None if mask is None or (mask.dtype == torch.bool and _fits(mask, address)) else "has a mask that does not fit"
    )


def _fits(part: Value, whole: Value | Variable) -> bool:
    """Whether it broadcasts to that shape."""
    is_alike = len(part.shape) == len(whole.shape)
    return not part.shape or (is_alike and all(a in (1, b) for a, b in zip(part.shape, whole.shape, strict=True)))
