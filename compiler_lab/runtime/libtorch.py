"""What our C needs in order to ask PyTorch's own libraries about a tensor, without a Python call."""

from __future__ import annotations

import ctypes
import sys
from functools import cache

import torch

from compiler_lab import internals


@cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL(
        sys.modules["torch._C"].__file__
    )  # A symbol is also looked for in the libraries that this one needs.


def address_of(name: str) -> int:
    """Of a function. It raises `AttributeError` if there is none."""
    return ctypes.cast(getattr(library(), name), ctypes.c_void_p).value or 0


def handle_offset() -> int:
    """Where a tensor's Python object keeps the pointer to its implementation. It differs between versions."""
    sample, word = torch.empty(0, device="cpu"), ctypes.sizeof(ctypes.c_void_p)
    words = (ctypes.c_void_p * (internals.TensorBase.__basicsize__ // word)).from_address(id(sample))
    return list(words).index(sample._cdata) * word
