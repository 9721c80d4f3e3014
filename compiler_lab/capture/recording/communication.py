"""Keeping a collective from running twice, which would put the processes out of step.

A graph that fails is undone and runs again eagerly, and a collective cannot be undone. So no graph has both a
collective and an operator that may fail on data: the segment ends between the two, which is no break.

A second derivative also runs a graph again. A collective that autograd does not follow is therefore kept apart from
operators that it does follow, in the same way. A graph with any other refuses a second derivative.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from compiler_lab.capture.breaks import Unsupported
from compiler_lab.ir.names import operation_name
from compiler_lab.proxy.tensor import tensors_in

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter


class Communication:
    def __init__(self, vm: Interpreter) -> None:
        self.vm = vm
        self.count = 0
        self.since: int | None = None  # The step of the first collective.
        self.risk_since: int | None = None
        self.excludes_gradients = False
        self.may_be_in_the_backward = False
        self.results: set[int] = set()  # The ids of the proxies for which eager has an `AsyncCollectiveTensor`.

    def note_collective(self) -> None:
        self._end_after(self.risk_since)
        self.count += 1
        self.since = self.since or self.vm.step

    def note_risk(self) -> None:
        self._end_after(self.since)
        self.risk_since = self.risk_since or self.vm.step

    def note_distributed(self, op: Any, operands: list[Any]) -> None:
        """For some operators a `DTensor` keeps state in Python, which would be left holding a proxy, or out of date."""
        is_sharded = any(not placement.is_replicate() for x in operands[:1] for placement in x.placements)
        if operands and torch.Tag.nondeterministic_seeded in op.tags:
            raise self.vm.between_graphs(operation_name(op), "a DTensor sets the generator for each shard")
        if is_sharded and op in (torch.ops.aten.embedding.default, torch.ops.aten.gather.default):
            raise self.vm.between_graphs(operation_name(op), "a sharded DTensor keeps the mask of a look-up")

    def keep_from_gradients(self) -> None:
        examples = (node.meta.get("example_value") for node in self.vm.graph.fx.nodes if node.op != "placeholder")
        if any(x.requires_grad for x in tensors_in(list(examples))):
            self._end_after(self.vm.step - 1)
        self.excludes_gradients = True

    def note_operands(self, args: Any) -> None:
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in(args)):
            self._end_after(self.since)

    def _end_after(self, earlier: int | None) -> None:
        """If both are in one step, CPython takes that step."""
        if earlier is not None:
            step = self.vm.step
            if 0 < earlier < step:
                raise Unsupported("A collective is kept apart.", "", "pause", step)
            raise self.vm.between_graphs("An operation", "it both communicates and may fail or need gradients")
