"""Large buffers on the CPU.

Fresh memory costs a page fault for each 4 kB that is first written, which takes longer than most kernels do.
So on Linux we ask for pages of 2 MB, as NumPy does for its arrays.
"""

from __future__ import annotations

import ctypes
import mmap
from typing import Any

import torch

_HUGE_PAGE = 2 << 20
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)
if _ADVICE is not None:
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def empty_large(shape: Any, strides: Any, **options: Any) -> torch.Tensor:
    tensor = torch.empty_strided(shape, strides, **options)
    start = -(-tensor.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
    end = (tensor.data_ptr() + tensor.untyped_storage().nbytes()) // _HUGE_PAGE * _HUGE_PAGE
    if _ADVICE is not None and start < end:
        _madvise(start, end - start, _ADVICE)  # It is only advice, so it does not matter if it is refused.
    return tensor
