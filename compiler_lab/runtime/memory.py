"""Large buffers on the CPU.

Fresh memory costs a page fault for each 4 kB that is first written, which takes longer than most kernels do.
So on Linux we ask for pages of 2 MB, as NumPy does for its arrays, and have `malloc` keep what a call frees.
"""

from __future__ import annotations

import ctypes
import mmap
from functools import cache
from typing import Any

import torch

_HUGE_PAGE = 2 << 20
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)
if _ADVICE is not None:
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


@cache
def keep_freed_blocks() -> None:
    """glibc maps a block afresh if it is as large as any freed so far, so the largest of a call faults in every call.

    Freeing one of nearly 32 MB, the most that counts, ends that for smaller ones, which includes a library's results.
    It then keeps up to twice as much. A limit that the user has set stays, and the block is never touched.
    """
    torch.empty((32 << 20) - (64 << 10), dtype=torch.uint8, device="cpu")


def empty_large(shape: Any, strides: Any, **options: Any) -> torch.Tensor:
    tensor = torch.empty_strided(shape, strides, **options)
    start = -(-tensor.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
    end = (tensor.data_ptr() + tensor.untyped_storage().nbytes()) // _HUGE_PAGE * _HUGE_PAGE
    if _ADVICE is not None and start < end:
        _madvise(start, end - start, _ADVICE)  # It is only advice, so it does not matter if it is refused.
    return tensor
