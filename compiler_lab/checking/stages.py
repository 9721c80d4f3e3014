"""Each stage of one compiled graph as something that runs, forward and backward, on copies of one call's inputs.

Every stage gives the same `Outcome`, so any two can be compared: its outputs, the inputs that it wrote, and gradients.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, fx

from compiler_lab.aten.modes import Modes
from compiler_lab.autograd.partition import Partition
from compiler_lab.autograd.pieces import Piece, specialise
from compiler_lab.ir.boundary import ALIAS, INPUT, WRITE_BACK, copy_with_strides, view_of
from compiler_lab.ir.evaluate import evaluate
from compiler_lab.ir.graph import Graph, Node
from compiler_lab.pipeline.compiled import CompiledGraph
from compiler_lab.runtime.aliasing import base_of
from compiler_lab.runtime.replay import computed_from, copy_of, replaying, safe_inputs


class Result(NamedTuple):
    kind: Literal["output", "write", "gradient"]
    position: int  # Among the outputs, or else among the inputs.
    name: str  # The user's, where there is one.

    def __str__(self) -> str:
        if self.kind == "output":
            return self.name or f"output {self.position}"
        return f"the {'gradient' if self.kind == 'gradient' else 'new value'} of {self.name}"


Outcome = dict[Result, Any]
Visit = Callable[[Node, Any], Any]  # Is shown a node's value, and returns the one to go on with.


def unchanged(node: Node, value: Any) -> Any:
    return value


@dataclass(frozen=True, eq=False)
class Stage:
    name: str
    nodes: Sequence[Node]  # Those that `run` shows to its visitor.
    run: Callable[[Visit], Outcome]


class Call:
    """One call of one graph. Running a stage leaves no trace on the inputs, their gradients or the generators."""

    def __init__(self, module: fx.GraphModule, compiled: CompiledGraph, inputs: Sequence[Any]) -> None:
        self.module, self.compiled, self.inputs, self.modes = module, compiled, inputs, Modes.current()
        self.names = [node.name for node in module.graph.nodes if node.op == "placeholder"]
        shown = [] if compiled.run == module.forward else compiled.stages
        self.artifacts: dict[str, Any] = {stage.name: stage.artifact for stage in shown}
        self.parts: Partition | None = self.artifacts.get("partition")
        self.joint = self.parts and self.parts.joint
        self.captured = _as_nodes(module)
        # Gradients start where they do in the backward that was compiled.
        tracked = self.joint.tracked if self.joint else []
        self.present = tuple(not compiled.backward or position in compiled.backward.tangents for position in tracked)
        # Known once the first stage has run: the inputs that it writes to, and the outputs that may have a tangent.
        self.written: set[int] | None = None
        self._tracked: dict[int, Tensor] = {}
        self.tangents: Mapping[int, Tensor] = {}  # Those that the real call's outputs were given, if any are known.

    def stages(self) -> list[Stage]:
        stages = [Stage("capture", list(self.captured.values()), self._run_captured)]
        for name, artifact in self.artifacts.items():
            if isinstance(artifact, Graph):
                stages.append(Stage(name, artifact.nodes, partial(self._run_graph, artifact)))
        if self.parts and self.joint:
            backward = specialise(self.parts, Piece.whole(self.joint, self.present))
            nodes = [*self.parts.forward.nodes, *backward.nodes]
            stages.append(Stage("partition", nodes, partial(self._run_parts, self.parts, backward)))
        if self.compiled.run != self.module.forward:
            last = "plan" if self.compiled.executable else "backend"
            stages.append(Stage(last, (), lambda visit: self._run_under_autograd(self.compiled.run)))
        return stages

    def _copies(self) -> list[Any]:
        """Until it is known which inputs are written, all are copied."""
        return safe_inputs([x.detach() if isinstance(x, Tensor) else x for x in self.inputs], self.written)

    # The stages that autograd differentiates.

    def _run_captured(self, visit: Visit) -> Outcome:
        def run(*inputs: Any) -> Sequence[Any]:
            values: dict[fx.Node, Any] = dict(zip(self.captured, inputs, strict=False))
            for node, shown in self.captured.items():
                if node not in values:
                    args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
                    is_method = node.op == "call_method"
                    function: Any = getattr(args[0], str(node.target)) if is_method else node.target
                    values[node] = function(*args[is_method:], **kwargs)
                visit(shown, values[node])
            returned: Any = self.module.graph.output_node().args[0]
            return list(fx.node.map_arg(returned, values.__getitem__))

        return self._run_under_autograd(run)

    def _run_under_autograd(self, run: Callable[..., Sequence[Any]]) -> Outcome:
        with replaying(self.modes):
            given = self._copies()
            leaves = {n: given[n].requires_grad_() for n, x in enumerate(self.inputs) if getattr(x, "requires_grad", 0)}
            for position, leaf in leaves.items():
                if not self.inputs[position].is_leaf:  # It may be written to, which a leaf may not.
                    given[position] = computed_from(leaf)
            outputs = list(run(*given))
            if self.written is None:
                # Batch norm writes its statistics without counting a version, so values are compared too.
                pairs = enumerate(zip(given, self.inputs, strict=True))
                self.written = {n for n, (x, old) in pairs if isinstance(x, Tensor) and _has_changed(x, old)}
            seeded = [(y, self._tangent(y, position)) for position, y in self._differentiated(outputs, given).items()]
            gradients: Any = [None] * len(leaves)
            if seeded and leaves:
                ends, tangents = zip(*seeded, strict=True)
                gradients = torch.autograd.grad(ends, list(leaves.values()), tangents, allow_unused=True)
            return self._outcome(outputs, given, dict(zip(leaves, gradients, strict=True)))

    def _differentiated(self, outputs: list[Any], given: list[Any]) -> dict[int, Tensor]:
        """The tensors that get a tangent, by their position among the joint graph's outputs if there is one."""
        if not self.joint:
            return {n: y for n, y in enumerate(outputs) if isinstance(y, Tensor) and y.grad_fn and not self.artifacts}
        values = {output: given[position] for position, output in self.joint.updates.items()}
        for how, value in zip(self.joint.returns, outputs, strict=True):
            if how.source == "output":
                values.setdefault(how.position, base_of(value) if how.geometry else value)
        self._tracked = {n: values[n].detach() for n in self.joint.tracked}
        return {n: values[n] for n, is_present in zip(self.joint.tracked, self.present, strict=True) if is_present}

    # The stages that hold their own backward.

    def _run_graph(self, graph: Graph, visit: Visit) -> Outcome:
        tangents = graph.inputs[len(self.inputs) :]
        flows = dict(zip(tangents, self.present, strict=True))  # As in `specialise`.
        for node in graph.nodes:
            if known := [flows[operand] for operand in node.inputs if operand in flows]:
                flows[node] = any(known)

        def visit_present(node: Node, value: Any) -> Any:
            return (
                visit(node, value)
                if flows.get(node, True) or not isinstance(value, Tensor)
                else value.new_zeros(()).expand_as(value)
            )

        with replaying(self.modes):
            given = self._copies()
            results = _evaluate(graph, [*given, *self._tangents()], visit_present)
            count = self.joint.outputs if self.joint else len(results)
            return self._outcome_of_results(results[:count], given, results[count:])

    def _run_parts(self, parts: Partition, backward: Graph, visit: Visit) -> Outcome:
        with replaying(self.modes):
            given, count = self._copies(), parts.joint.outputs
            results = _evaluate(parts.forward, given, visit)
            tangents = [x for x, is_present in zip(self._tangents(), self.present, strict=True) if is_present]
            gradients = evaluate(backward, *results[count:], *tangents, visit=visit)
            return self._outcome_of_results(results[:count], given, gradients)

    def _tangents(self) -> list[Tensor]:
        tracked = self.joint.tracked if self.joint else []
        return [self._tangent(self._tracked[position], position) for position in tracked]

    def _tangent(self, like: Tensor, position: int) -> Tensor:
        """The real one. Failing that 1 for a loss, or else random, so that a gradient sent to a wrong element shows."""
        returns = enumerate(self.joint.returns) if self.joint else ()
        same = (n for n, how in returns if (how.source, how.position) == ("output", position) and not how.geometry)
        if (real := self.tangents.get(next(same, -1) if self.joint else position)) is not None:
            return real.clone()
        if like.numel() == 1:
            return torch.ones_like(like)
        generator = torch.Generator().manual_seed(position)
        return torch.randn(like.shape, generator=generator, device="cpu").to(like.detach())

    def _outcome_of_results(self, results: Sequence[Any], given: list[Any], gradients: Sequence[Any]) -> Outcome:
        if not self.joint:
            return self._outcome(results, given, {})
        for position, output in self.joint.updates.items():
            given[position].copy_(results[output])
        outputs = []
        for how in self.joint.returns:
            outputs.append((given if how.source == "input" else results)[how.position])
            if how.geometry:
                *numbers, offset = (results[position] for position in how.geometry)
                outputs[-1] = view_of(outputs[-1], numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :], offset)
        return self._outcome(outputs, given, dict(zip(self.joint.gradients, gradients, strict=True)))

    def _variable(self, position: int) -> str:
        returned: Any = self.module.graph.output_node().args[0]
        return str(returned[position].meta["origin"].variable) if isinstance(returned[position], fx.Node) else ""

    def _outcome(self, outputs: Sequence[Any], given: list[Any], gradients: dict[int, Any]) -> Outcome:
        outcome = {Result("output", n, self._variable(n)): value for n, value in enumerate(outputs)}
        outcome |= {Result("write", n, self.names[n]): given[n] for n in sorted(self.written or ())}
        for position, x in enumerate(self.inputs):
            if getattr(x, "requires_grad", False):
                found = gradients.get(position)
                found = x.new_zeros(()).expand_as(x) if found is None else found
                outcome[Result("gradient", position, self.names[position])] = found
        return {name: value.detach() if isinstance(value, Tensor) else value for name, value in outcome.items()}


def snapshot(x: Tensor, strides: Sequence[int] | None = None) -> Tensor:
    """A copy of the values that `x` has now. What a broadcast repeats is stored once."""
    x = x.detach()
    if strides is None:
        return x[tuple(slice(1 if stride == 0 else None) for stride in x.stride())].clone().expand_as(x)
    return copy_of(x) if tuple(strides) == x.stride() else copy_with_strides(x, strides)


def _evaluate(graph: Graph, inputs: list[Any], visit: Visit) -> Sequence[Any]:
    """Writes are put off to the very end, since in a joint graph the backward reads the inputs' old values."""
    writes = [node for node in graph.nodes if node.op is WRITE_BACK]
    nodes = [node for node in graph.nodes if node.op is not WRITE_BACK]
    results = evaluate(
        replace(graph, nodes=nodes, outputs=[*graph.outputs, *(x.args[1] for x in writes)]), *inputs, visit=visit
    )
    outputs = [
        snapshot(y) if writes and isinstance(y, Tensor) and getattr(node, "op", INPUT) not in (INPUT, ALIAS) else y
        for node, y in zip(graph.outputs, results, strict=False)
    ]
    for write, value in zip(writes, [snapshot(value) for value in results[len(outputs) :]], strict=True):
        inputs[graph.inputs.index(write.args[0])].copy_(value)
    return outputs


def _has_changed(copy: Tensor, old: Tensor) -> bool:
    return copy._version > 0 or bool(((copy != old) & (old == old)).any())


def _as_nodes(module: fx.GraphModule) -> dict[fx.Node, Node]:
    """The captured graph in the terms of the later ones, so that one search serves them all."""
    nodes: dict[fx.Node, Node] = {}
    for node in module.graph.nodes:
        if node.op != "output":
            op, origin = INPUT if node.op == "placeholder" else node.target, node.meta["origin"]
            operands = tuple(map(nodes.__getitem__, node.all_input_nodes))
            nodes[node] = Node(op, operands, {}, None, origin, (), node.name, node.name, f"fx:{node.name}")
    return nodes
