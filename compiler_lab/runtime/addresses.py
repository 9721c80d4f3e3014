"""Where a call's tensors lie in memory. A model has hundreds and is asked on every call, so for many this is C."""

from __future__ import annotations

from array import array
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from compiler_lab.runtime import extensions, libtorch

_FEWEST_FOR_C = 32
_FUNCTIONS = ("get_data_ptr", "get_storage_offset", "get_dtype", "dtype_element_size", "get_storage_size")


def expect(values: int) -> None:
    """Calls with this many values are coming. The first time, the C compiler can work in the meantime."""
    if values >= _FEWEST_FOR_C:
        _start_loading()


def of(values: tuple[Any, ...], positions: list[int]) -> bytes:
    """The addresses of the tensors at these positions, as 64-bit integers."""
    if len(values) >= _FEWEST_FOR_C and (in_c := _load()):
        return in_c.of(values, positions)  # type: ignore[no-any-return]
    return array("Q", [values[n].data_ptr() for n in positions]).tobytes()


def changed(positions: list[int], old: bytes, new: bytes) -> set[int]:
    return {n for n, a, b in zip(positions, array("Q", old), array("Q", new), strict=True) if a != b}


def may_share_memory(values: tuple[Any, ...]) -> bool:
    """Whether the storages of any two tensors among them overlap. Those that NumPy lends may, from different starts."""
    if len(values) >= _FEWEST_FOR_C and (in_c := _load()):
        return in_c.may_share_memory(values)  # type: ignore[no-any-return]
    storages = (x.untyped_storage() for x in values if isinstance(x, torch.Tensor))
    spans = sorted((storage.data_ptr(), storage.nbytes()) for storage in storages)
    return any(later < start + size for (start, size), (later, _) in pairwise(spans))


@cache
def _start_loading() -> Callable[[], Any]:
    return extensions.load_in_the_background("addresses", Path(__file__).with_suffix(".c"))


@cache
def _load() -> Any:
    if isinstance(module := _start_loading()(), str):
        return None
    try:
        functions = [libtorch.address_of(f"aoti_torch_{name}") for name in _FUNCTIONS]
        module.connect_to_torch((*functions, id(torch.Tensor), libtorch.handle_offset()))
    except (OSError, AttributeError, ValueError):
        return None
    return module
