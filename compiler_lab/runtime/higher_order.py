"""A backward by way of eager, for second derivatives: it runs the forward again, and lets autograd do the rest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from compiler_lab.autograd.modes import Modes
from compiler_lab.autograd.partition import Partition
from compiler_lab.autograd.random import draws, generator_of
from compiler_lab.ir.boundary import WRITE_BACK
from compiler_lab.ir.graph import TensorType


class Replayer:
    def __init__(self, parts: Partition, eager: Callable[..., Sequence[Any]]) -> None:
        forward = parts.forward
        self.joint, self.eager, self.modes = parts.joint, eager, Modes.current()
        self.written = {forward.inputs.index(node.args[0]) for node in forward.nodes if node.op is WRITE_BACK}
        self.written |= set(self.joint.updates)
        self.copied = {*parts.overwritten, *self.joint.updates}
        tensors = [n for n, node in enumerate(forward.inputs) if isinstance(node.type, TensorType)]
        self.watched = [position for position in tensors if position not in self.written]
        self.devices = {
            _first_type(node.type).device for node in forward.nodes if getattr(node.op, "draws", draws(node.op))
        }

    def remember(self, inputs: Sequence[Any]) -> Replay:
        """Called before the forward runs."""
        kept = list(inputs)
        for position in self.copied:
            kept[position] = inputs[position].clone()
        versions = [0 if inputs[n].is_inference() else inputs[n]._version for n in self.watched]
        return Replay(self, kept, versions, {device: generator_of(device).get_state() for device in self.devices})


@dataclass
class Replay:
    replayer: Replayer
    inputs: list[Any]
    versions: list[int]
    generators: dict[torch.device, Tensor]

    def gradients(self, tangents: Sequence[Tensor | None]) -> dict[int, Tensor | None]:
        """By the position of the input. They are differentiable if the grad mode is on."""
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            return self._gradients(tangents, create_graph)

    def _gradients(self, tangents: Sequence[Tensor | None], create_graph: bool) -> dict[int, Tensor | None]:
        replayer, joint = self.replayer, self.replayer.joint
        for position, version in zip(replayer.watched, self.versions, strict=True):
            if not self.inputs[position].is_inference() and self.inputs[position]._version != version:
                raise RuntimeError(
                    "A second derivative of compiled code needs its inputs as they were, and one has been modified by "
                    "an inplace operation since the forward ran."
                )
        # Through aliases, so that no gradient reaches one input by way of another that was computed from it.
        aliases = [x.view_as(x) if isinstance(x, Tensor) else x for x in self.inputs]
        given = [x.clone() if n in replayer.written else x for n, x in enumerate(aliases)]
        outputs = {output: given[position] for position, output in joint.updates.items()}
        for how, value in zip(joint.returns, self._run(given), strict=True):
            if how.source == "output":
                outputs.setdefault(how.position, value._base if how.geometry else value)
        pairs = [
            (outputs[n], tangent) for n, tangent in zip(joint.tracked, tangents, strict=True) if tangent is not None
        ]
        if not pairs or not joint.gradients:
            return {}
        wanted = [aliases[position] for position in joint.gradients]
        found = torch.autograd.grad(
            [y for y, _ in pairs], wanted, [t for _, t in pairs], create_graph=create_graph, allow_unused=True
        )
        return dict(zip(joint.gradients, found, strict=True))

    def _run(self, inputs: list[Any]) -> Sequence[Any]:
        now = {device: generator_of(device).get_state() for device in self.generators}
        try:
            for device, state in self.generators.items():
                generator_of(device).set_state(state)
            with self.replayer.modes.restored():
                return self.replayer.eager(*inputs)
        finally:
            for device, state in now.items():
                generator_of(device).set_state(state)


def _first_type(type_: Any) -> TensorType:
    return type_ if isinstance(type_, TensorType) else _first_type(type_[0])
