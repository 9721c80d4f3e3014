"""The memory in which a recorded forward leaves values for its backward.

Autograd gets tensors that point to that memory and do not own it. So while the backward is recorded, it can free each
value after its last use and put something else there, as it does when it runs unrecorded.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from compiler_lab import internals


class Lent:
    def __init__(self, graph: torch.cuda.CUDAGraph, values: Sequence[Any], staying: Iterable[Tensor]) -> None:
        """`staying` are the inputs that the forward reads in place."""
        self.pool: Any = graph.pool()  # None, once it has been given up.
        self._owners = {start: x.untyped_storage() for x in values if (start := _start_of(x))}
        self._steady = {*self._owners, *map(_start_of, staying)}
        pointers = {start: _pointer_to(owner, graph) for start, owner in self._owners.items()}
        self.values = _moved_to(pointers, values)

    def stays(self, x: Tensor) -> bool:
        """Whether this input of a backward will lie in the same place after each replay of the forward."""
        return _start_of(x) in self._steady

    def give_up(self, inputs: Sequence[Any]) -> list[Any]:
        """The inputs of a backward, as the only owners of their memory.

        The pool then takes it all for free, so whatever else were recorded into it could overwrite the saved values.
        """
        owners, self._owners, self.pool = self._owners, {}, None
        return _moved_to(owners, inputs)


def _start_of(value: Any) -> int:
    return value.untyped_storage().data_ptr() if isinstance(value, Tensor) and value.is_cuda else 0


def _pointer_to(owner: UntypedStorage, graph: torch.cuda.CUDAGraph) -> UntypedStorage:
    pointer: Any = internals.construct_storage_from_data_pointer(owner.data_ptr(), owner.device, owner.nbytes())
    pointer.graph = graph  # Its pool lasts as long as it does.
    return pointer  # type: ignore[no-any-return]


def _moved_to(storages: dict[int, UntypedStorage], values: Sequence[Any]) -> list[Any]:
    def moved(x: Tensor, storage: UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=x.dtype, device=x.device).set_(storage, x.storage_offset(), x.shape, x.stride())

    return [moved(x, storages[start]) if (start := _start_of(x)) in storages else x for x in values]
