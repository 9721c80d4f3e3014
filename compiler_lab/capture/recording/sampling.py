"""Real values for proxies, worked out during capture by running the operators that led to them.

They serve only as the first guess at a size that depends on values, so they need not be exact. But working
them out must change nothing: inputs that are written to are copied, generators are put back, and an operator
that is not ATen's own is never run.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Container, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from compiler_lab import internals
from compiler_lab.internals import OpOverload
from compiler_lab.ir.graph import map_arguments
from compiler_lab.ir.symbolic import IntNode
from compiler_lab.proxy import Proxy
from compiler_lab.proxy.tensor import tensors_in
from compiler_lab.runtime.replay import generators_kept

if TYPE_CHECKING:
    from compiler_lab.capture.recording.graph import Input

_MOST_KEPT = 1 << 29  # Bytes of values that nothing is waiting for. A later question may save work by them.


class Ran(NamedTuple):
    op: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[torch.Tensor]
    written: list[Proxy]


def _may_depend_on_values(number: Any) -> bool:
    node = number.node
    return not isinstance(node, IntNode) or bool(node.env.last_data_dependent(node.expr))


class Sampler:
    def __init__(self, inputs: Mapping[int, Input], written: Container[object]) -> None:
        """`inputs` go by their proxy's id, and `written` holds each memory that has been written to."""
        self.inputs, self.written = inputs, written
        self.log: list[Ran] = []
        self.has_false_guess = False  # A size that was really 0 or 1 has been taken for 2.
        self._values: dict[int, torch.Tensor] = {}
        self._touching: dict[object, list[int]] = defaultdict(list)  # The log's positions, by result and by memory.
        self._indexed = 0

    def result_of(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What `op` really returns for these proxies. It raises whatever the operators on the way raise."""
        steps = self._steps_to(tensors_in((args, kwargs)))
        last_use = {id(x): n for n in steps for x in tensors_in(self.log[n][1:3])}
        last_use |= dict.fromkeys(map(id, tensors_in((args, kwargs))), len(self.log))
        with torch.no_grad(), internals.DisableAutocast(), generators_kept():
            for position in steps:
                ran = self.log[position]
                if ran.op.namespace != "aten":
                    raise NotImplementedError(str(ran.op))
                results = tensors_in(self._run(ran.op, ran.args, ran.kwargs))
                self._values.update(zip(map(id, ran.results), results, strict=True))
                if position % 16 == 0:
                    self._forget([key for key in self._values if last_use.get(key, 0) <= position])
            return self._run(op, args, kwargs)

    def _steps_to(self, wanted: list[Any]) -> list[int]:
        for position, ran in enumerate(self.log[self._indexed :], self._indexed):
            for key in (*map(id, ran.results), *(x.memory for x in ran.written)):
                self._touching[key].append(position)
            if ran.written:
                self._values.clear()  # They may be stale, or be the very inputs that are about to be written to.
        self._indexed = len(self.log)
        latest: list[int] = []  # A heap of the positions still to visit, negated.
        asked: set[object] = set()

        def ask_for(x: Any, before: int) -> None:
            for key in {id(x), getattr(x, "memory", None)} - asked:
                asked.add(key)
                for position in self._touching[key]:
                    if position < before:
                        heapq.heappush(latest, -position)

        for x in wanted:
            if id(x) not in self._values:
                ask_for(x, len(self.log))
        steps: dict[int, None] = {}
        while latest:
            steps[position := -heapq.heappop(latest)] = None
            for x in tensors_in(self.log[position][1:3]):
                if id(x) not in self._values or getattr(x, "memory", None) in self.written:
                    self._values.pop(id(x), None)
                    ask_for(x, position)
        return list(steps)[::-1]

    def _run(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return op(*map_arguments(self._real, args), **map_arguments(self._real, kwargs))

    def _real(self, value: Any) -> Any:
        if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            if self.has_false_guess and _may_depend_on_values(value):
                raise NotImplementedError("An index made from it may be out of range, which ends a GPU's context.")
            return value.node.hint
        if type(value) is not Proxy:
            return value.clone() if isinstance(value, torch.Tensor) else value
        if id(value) not in self._values:
            real = self.inputs[id(value)].value.detach()
            self._values[id(value)] = real.clone() if value.memory in self.written else real
        return self._values[id(value)]

    def _forget(self, idle: list[int]) -> None:
        held = 0
        for key in reversed(idle):
            held += self._values[key].nbytes
            if held > _MOST_KEPT:
                del self._values[key]
