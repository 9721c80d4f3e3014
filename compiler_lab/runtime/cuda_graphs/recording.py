"""One CUDA graph, with the copies into it and out of it.

An input that moves is copied to a fixed place. Results are copied out, or if large are made by steps that run after
the replay, so nothing that the user holds is overwritten by a later call.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compiler_lab import internals
from compiler_lab.ir.boundary import memory_of, view_of
from compiler_lab.runtime.calling import Run
from compiler_lab.runtime.cuda_graphs.capture import capture

# Empties the list of its inputs, so that it can free each. It yields the gradients of one stage at a time.
BackwardRun = Callable[[list[Any]], Iterator[list[Tensor | None]]]


class Halves(NamedTuple):
    """A run in two parts. `rest` takes what `recorded` returns, of which the first `results` are for the caller."""

    recorded: Run  # A backward's takes a list.
    rest: Run | None
    results: int | None  # None if all are.


class Recording:
    def __init__(self, halves: Halves, inputs: Sequence[Any], moving: list[int], written: list[int], pool: Any) -> None:
        self.written, self.rest, self.replays = written, halves.rest, 0
        given = list(inputs)
        with torch.inference_mode(False):
            for n in moving:
                given[n] = view_of(memory_of(inputs[n]).clone(), inputs[n].shape, inputs[n].stride(), 0)
        self.contiguous = {n: given[n] for n in moving if given[n].is_contiguous()}
        self.strided = {n: memory_of(given[n]) for n in moving if n not in self.contiguous}

        self.graph, outputs = capture(lambda: halves.recorded(*given), pool)
        self.outputs = _Outputs(given, outputs, len(outputs) if halves.results is None else halves.results)

    def replay(self, inputs: Sequence[Any]) -> Sequence[Any]:
        self.replays += 1
        if self.contiguous:
            internals.foreach_copy_(
                list(self.contiguous.values()), [inputs[position].detach() for position in self.contiguous]
            )
        for position, memory in self.strided.items():
            memory.copy_(memory_of(inputs[position]))
        self.graph.replay()
        if self.written:
            torch.autograd.graph.increment_version([inputs[position] for position in self.written])
        outputs = self.outputs.made_from(inputs)
        return self.rest(*outputs) if self.rest else outputs


class _Outputs:
    """How each replay's outputs are made: as an input or an earlier output, a view of one, or a copy."""

    def __init__(self, inputs: Sequence[Any], outputs: Sequence[Any], lent: int) -> None:
        self.fixed: list[Any] = [None] * len(outputs)  # Numbers, and what is leased.
        self.copied: dict[int, Tensor] = {}
        self.derived: list[tuple[int, int, Any]] = []  # An output, its base among inputs and outputs, its geometry.
        known = [*inputs, *outputs]
        twins: dict[int, int] = {}
        owners: dict[int, int] = {}
        for place, y in enumerate(known):
            position = place - len(inputs)
            if not isinstance(y, Tensor):
                if position >= 0:
                    self.fixed[position] = y
                continue
            twin, owner = twins.setdefault(id(y), place), owners.setdefault(y.untyped_storage()._cdata, place)
            if position < 0:
                continue
            if twin != place:
                self.derived.append((position, twin, None))
            elif position >= lent and (owner == place or owner - len(inputs) >= lent):
                self.fixed[position] = y
            elif owner != place:
                offset = y.storage_offset() - known[owner].storage_offset()
                self.derived.append((position, owner, (y.shape, y.stride(), offset)))
            elif y.nbytes == y.untyped_storage().nbytes() and 0 not in y.stride():
                self.copied[position] = y
            else:
                self.copied[position] = y.as_strided((y.untyped_storage().nbytes() // y.element_size(),), (1,), 0)
                self.derived.append((position, place, (y.shape, y.stride(), y.storage_offset())))
        self.is_batch = len(self.copied) > 3 and all(y.is_floating_point() for y in self.copied.values())

    def made_from(self, inputs: Sequence[Any]) -> list[Any]:
        known, originals = [*inputs, *self.fixed], list(self.copied.values())
        copies = internals.foreach_mul(originals, 1) if self.is_batch else [y.clone() for y in originals]
        for position, copy in zip(self.copied, copies, strict=True):
            known[len(inputs) + position] = copy
        for position, base, geometry in self.derived:
            known[len(inputs) + position] = view_of(known[base], *geometry) if geometry else known[base]
        return known[len(inputs) :]
