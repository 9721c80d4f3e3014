"""For each operator that writes to its arguments, one that returns the new values instead."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch

from compiler_lab.internals import OpOverload
from compiler_lab.ir.boundary import copy_with_strides, view_of
from compiler_lab.ir.effects import UNKNOWN
from compiler_lab.ir.graph import Op, map_arguments

aten = torch.ops.aten

PART_OF = "part of"


@cache
def written_arguments(op: OpOverload) -> tuple[str, ...]:
    return tuple(a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write)


def named_arguments(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every argument by name, defaults included."""
    declared = op._schema.arguments
    defaults = {argument.name: argument.default_value for argument in declared}
    return defaults | {argument.name: value for argument, value in zip(declared, args, strict=False)} | kwargs


@cache
def functional_variant(op: OpOverload) -> OpOverload | None:
    """`add.Tensor` for `add_.Tensor` and for `add.out`."""
    declared = op._schema.arguments
    outs = [argument for argument in declared if argument.is_out]
    if op.namespace != "aten" or not (outs or written_arguments(op) == ("self",)):
        return None
    name = op.overloadpacket.__name__
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    wanted = [(argument.name, str(argument.type)) for argument in declared if not argument.is_out]
    for packet in (getattr(aten, f"{name}_functional", None), getattr(aten, name, None)):
        for variant in (getattr(packet, overload) for overload in packet.overloads()) if packet else ():
            schema = variant._schema
            if not schema.is_mutable and [(a.name, str(a.type)) for a in schema.arguments] == wanted:
                return variant if schema.returns and "Tensor" in str(schema.returns[0].type) else None
    return None


@cache
def on_copies(op: OpOverload) -> Op:
    """Runs `op` on copies of what it would write to. It returns those copies, and then its own results."""

    def run(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        copies: list[torch.Tensor] = []

        def copy(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                copies.append(value := copy_with_strides(value, value.stride()))
            return value

        positional, keyword = list(args), dict(kwargs)
        for position, argument in enumerate(op._schema.arguments):
            if argument.name in written_arguments(op) and position < len(args):
                positional[position] = map_arguments(copy, args[position])
            elif argument.name in written_arguments(op) and argument.name in kwargs:
                keyword[argument.name] = map_arguments(copy, kwargs[argument.name])
        results = op(*positional, **keyword)
        return (*copies, *(results if isinstance(results, list | tuple) else [results]))

    return Op(str(op).removesuffix(".default"), run, effects=UNKNOWN)


@cache
def on_shared_copies(op: OpOverload) -> Op:
    """As `on_copies`, for arguments that share memory. It first takes whole memories, and copies those.

    An argument in one of them is given as `{PART_OF: its number, "geometry": (shape, strides, offset)}`.
    """

    def run(memories: list[torch.Tensor], *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        copies = [copy_with_strides(memory, memory.stride()) for memory in memories]

        def real(value: Any) -> Any:
            if isinstance(value, dict):
                return view_of(copies[value[PART_OF]], *value["geometry"])
            return list(map(real, value)) if isinstance(value, list) else value

        results = op(*map(real, args), **{name: real(value) for name, value in kwargs.items()})
        return (*copies, *(results if isinstance(results, list | tuple) else [results]))

    return Op(str(op).removesuffix(".default"), run, effects=UNKNOWN)


def is_for_several(op: OpOverload, args: tuple[Any, ...]) -> bool:
    """Whether it does the same in place to each of several tensors, as `_foreach_mul_` does."""
    return op._schema.is_mutable and op._schema.name.startswith("aten::_foreach_") and len(args[0]) > 1


def one_by_one(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[tuple[Any, Any]]:
    """The arguments of such an operator for each of those tensors alone."""

    def at(position: int, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.ndim:  # A number for each.
            return value[position : position + 1]
        return value[position : position + 1] if isinstance(value, list | tuple) else value

    for position in range(len(args[0])):
        yield tuple(at(position, value) for value in args), {name: at(position, x) for name, x in kwargs.items()}
