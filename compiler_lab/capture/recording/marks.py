"""What the user has said of a tensor's sizes, with our `mark_dynamic` or with PyTorch's functions for that."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

MARKED_DIMS = "_compiler_lab_dynamic_dims"  # The attribute that `mark_dynamic` puts on a tensor: bounds, by dimension.
_FIRM = (MARKED_DIMS, "_dynamo_dynamic_indices")
_WEAK = ("_dynamo_weak_dynamic_indices", "_dynamo_unbacked_indices")
_STATIC = ("_dynamo_static_indices",)

Bounds = tuple[int | None, int | None]


class Marks(NamedTuple):
    firm: list[int]  # If the program fixes one of these, the report says so.
    dynamic: list[int]
    static: list[int]
    bounds: dict[int, Bounds]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Marks:
        if not (own := vars(tensor)) or not (rank := tensor.ndim):
            return _NONE

        def dims(names: tuple[str, ...]) -> list[int]:
            return [dim % rank for name in names for dim in own.get(name, ()) if -rank <= dim < rank]

        theirs = {each.dim: (each.min, each.max) for each in own.get("_dynamo_dynamic_range", ())}
        bounds = {dim % rank: pair for dim, pair in (theirs | own.get(MARKED_DIMS, {})).items() if -rank <= dim < rank}
        return cls(dims(_FIRM), dims(_FIRM + _WEAK), dims(_STATIC), bounds)


_NONE = Marks([], [], [], {})


def has_marks(value: Any) -> bool:
    return issubclass(type(value), torch.Tensor) and any(Marks.of(value))


def is_within(size: Any, bounds: Bounds) -> bool:
    """For a symbolic size, the answer is guarded."""
    return (bounds[0] is None or bool(size >= bounds[0])) and (bounds[1] is None or bool(size <= bounds[1]))


def outside_of(name: str, size: int, bounds: Bounds) -> str:
    return f"{name} is {size}, but mark_dynamic was given min={bounds[0]} and max={bounds[1]}."
