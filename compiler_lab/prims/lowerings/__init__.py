"""Lowerings: for each ATen operator, a function that builds it from prims.

One takes the type of the operator's result, then the operator's own arguments. It may leave its result
in float32 or unbroadcast, and raises `NoLowering` for arguments that it does not cover.
"""

from compiler_lab.prims.lowerings import (  # noqa: F401 (importing them fills the table)
    activations,
    arithmetic,
    backward,
    creation,
    distances,
    foreach,
    indexing,
    losses,
    normalisation,
    padding,
    pooling,
    products,
    reductions,
    resizing,
    scattering,
    special,
    statistics,
    views,
)
from compiler_lab.prims.lowerings.helpers import find

__all__ = ["find"]
