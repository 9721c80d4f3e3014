"""Whether two results are the same, up to the rounding that compiling may change."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Number
from typing import Any

import numpy
import torch

# Relative to the largest value in the tensor, since a reordered sum errs by its terms and not by its result.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}


def difference(got: Any, expected: Any, where: str = "the result") -> str | None:
    """The first difference in words, or None. Objects other than tensors, numbers and containers are not compared."""
    if isinstance(expected, Mapping) and isinstance(got, Mapping) and list(got) == list(expected):
        found = (difference(got[key], expected[key], str(key)) for key in expected)
    elif isinstance(expected, list | tuple) and isinstance(got, list | tuple) and len(got) == len(expected):
        found = (difference(a, b, f"{where}[{i}]") for i, (a, b) in enumerate(zip(got, expected, strict=True)))
    elif all(isinstance(value, torch.Tensor | numpy.ndarray | Number) for value in (got, expected)):
        return _tensor_difference(torch.as_tensor(got).detach(), torch.as_tensor(expected).detach(), where)
    elif isinstance(expected, Mapping | list | tuple) or type(got) is not type(expected):
        return f"{where} has another type or structure."
    else:
        return None
    return next(filter(None, found), None)


def _tensor_difference(got: torch.Tensor, expected: torch.Tensor, where: str) -> str | None:
    if got.shape != expected.shape or (got.dim() and got.dtype != expected.dtype):
        return f"{where} is {got.dtype} {list(got.shape)}, not {expected.dtype} {list(expected.shape)}."
    got = got.to(expected)
    tolerance = _TOLERANCES.get(expected.dtype, 1e-4 if expected.is_complex() else 0.0)
    scale = float(expected.nan_to_num(0, 0, 0).abs().max()) if tolerance and expected.numel() else 0.0
    wrong = ~torch.isclose(got, expected, rtol=0, atol=tolerance * scale, equal_nan=True)
    if not wrong.any():
        return None
    return f"{int(wrong.sum()):,} of the {expected.numel():,} values in {where} differ by more than rounding."
