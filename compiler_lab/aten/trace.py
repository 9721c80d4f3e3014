"""The pass that runs a captured FX graph on proxies, and so finds the ATen operators of its forward.

y = torch.nn.functional.linear(x, w).relu_()   ->   t = aten.t(w); mm = aten.mm(x, t); y = aten.relu(mm)
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import fx

from compiler_lab.aten.tape import Override, Tape
from compiler_lab.ir.graph import Graph, Node
from compiler_lab.ir.listing import Listing
from compiler_lab.ir.symbolic import SizeEnv
from compiler_lab.proxy import Proxy


@dataclass
class Forward:
    graph: Graph  # A copy of what the tape has recorded, which later passes leave as it is.
    copies: dict[Node, Node]  # From the tape's nodes to the graph's.
    tape: Tape | None  # Until a later pass takes it. A report then keeps only the graph alive.

    @classmethod
    def of(cls, tape: Tape, stage: str) -> Forward:
        outputs = [tape.tracer.value_of(value) for value in tape.outputs]
        graph = replace(tape.tracer.graph, outputs=outputs).copy(stage)
        copies = dict(zip(tape.tracer.graph.nodes, graph.nodes, strict=True))
        return cls(graph.finish(tape.may_drop), copies, tape)

    def take(self) -> tuple[Tape, dict[Node, Node]]:
        assert self.tape is not None
        taken, self.tape, self.copies = (self.tape, self.copies), None, {}
        return taken

    def listing(self) -> Listing:
        return self.graph.listing()


def trace(module: fx.GraphModule) -> Forward:
    return Forward.of(record(module, {}), "trace")


def record(module: fx.GraphModule, overrides: Mapping[fx.Node, Override]) -> Tape:
    env = size_env_of(module)
    while (tape := Tape(module, env, overrides)).is_stale:
        pass
    return tape


def size_env_of(module: fx.GraphModule) -> SizeEnv:
    for node in module.graph.nodes:
        example = node.meta.get("example_value")
        if isinstance(example, Proxy):
            return example.mode.env
        if isinstance(example, torch.SymInt):
            return example.node.env  # type: ignore[attr-defined, no-any-return]
    return SizeEnv()
