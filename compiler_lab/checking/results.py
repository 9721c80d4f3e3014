"""Comparing what two runs gave: tensors and numbers by name, inside any containers.

first_difference({"y": [a, 1.0]}, {"y": [b, 1.0]}, rerun)    # "y[0] differs in 3 of its 8 values."
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy
import torch
from torch import Tensor

from compiler_lab.checking.rounding import Note, Tolerance

Results = Mapping[str, Any]
_DEEPEST = 8  # A container may hold itself.


def first_difference(got: Results, expected: Results, shaken: Callable[[torch.Generator], Results]) -> str | None:
    """`shaken` gives `expected` again, from floats that it shakes with the generator."""
    ours, theirs = dict(leaves(got)), dict(leaves(expected))

    def trial(generator: torch.Generator, note: Note) -> None:
        with suppress(Exception):  # Shaking may put an index or a size out of its range.
            for name, value in leaves(shaken(generator)):
                note(name, _as_tensor(value), _as_tensor(theirs.get(name)))

    tolerance = Tolerance(trial)
    for name in theirs | ours:
        if name not in ours or name not in theirs:
            return f"{name} is {'missing' if name in theirs else 'new'}."
        if words := tolerance.difference(name, *_comparable(ours[name], theirs[name])):
            return f"{name} {words}."
    return None


def leaves(results: Results, depth: int = 0) -> Iterator[tuple[str, Any]]:
    for name, value in results.items():
        if depth == _DEEPEST:
            yield name, value
        elif isinstance(value, Mapping):
            yield from leaves({f"{name}[{key!r}]": item for key, item in value.items()}, depth + 1)
        elif isinstance(value, list | tuple):
            yield from leaves({f"{name}[{index}]": item for index, item in enumerate(value)}, depth + 1)
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = {f"{name}.{field.name}": getattr(value, field.name, None) for field in dataclasses.fields(value)}
            yield from leaves(fields, depth + 1)
        else:
            yield name, value


def _comparable(got: Any, expected: Any) -> tuple[Any, Any]:
    """A number equals a tensor that holds it. Of an object that is no constant, only the type is compared."""
    a, b = _as_tensor(got), _as_tensor(expected)
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return (got, expected) if isinstance(expected, str | bytes | bool | int) else (type(got), type(expected))
    if isinstance(expected, int | float | complex) and a.is_floating_point() == b.is_floating_point():
        if type(got) is type(expected) is float:  # It came out of a tensor, and most likely has no more than 32 bits.
            a = a.float()
        b = b.to(a.dtype)
    return a.to(b.device), b


def _as_tensor(value: Any) -> Any:
    if isinstance(value, numpy.ndarray | numpy.generic | int | float | complex):
        with suppress(TypeError):  # An array of objects, or an integer of more than 64 bits.
            return torch.from_numpy(numpy.array(value))
    return value
