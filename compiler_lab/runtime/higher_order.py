"""A backward by way of eager, for second derivatives: it runs the forward again, and lets autograd do the rest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from compiler_lab.autograd import draws, mutation
from compiler_lab.autograd.modes import Modes
from compiler_lab.autograd.partition import Partition
from compiler_lab.ir.boundary import WRITE_BACK
from compiler_lab.ir.graph import TensorType
from compiler_lab.proxy.tensor import tensors_in


class Replayer:
    def __init__(self, parts: Partition, eager: Callable[..., Sequence[Any]], own_draws: bool) -> None:
        forward = parts.forward
        self.joint, self.eager, self.own_draws, self.modes = parts.joint, eager, own_draws, Modes.current()
        self.written = {forward.inputs.index(node.args[0]) for node in forward.nodes if node.op is WRITE_BACK}
        self.written |= set(self.joint.updates)
        self.copied = {*parts.overwritten, *self.joint.updates}
        tensors = [n for n, node in enumerate(forward.inputs) if isinstance(node.type, TensorType)]
        self.watched = [position for position in tensors if position not in self.written]
        self.devices = {_first_type(node.type).device for node in forward.nodes if _draws(node)}

    def remember(self, inputs: Sequence[Any]) -> Replay:
        """Called before the forward runs."""
        kept = list(inputs)
        for position in self.copied:
            kept[position] = inputs[position].clone()
        versions = [0 if inputs[n].is_inference() else inputs[n]._version for n in self.watched]
        return Replay(self, kept, versions, {device: _generator(device).get_state() for device in self.devices})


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
        now = {device: _generator(device).get_state() for device in self.generators}
        try:
            for device, state in self.generators.items():
                _generator(device).set_state(state)
            with self.replayer.modes.restored(), SameDraws() if self.replayer.own_draws else nullcontext():
                return self.replayer.eager(*inputs)
        finally:
            for device, state in now.items():
                _generator(device).set_state(state)


class SameDraws(TorchDispatchMode):
    """Gives each random operator the values that the compiled forward drew for it."""

    def __init__(self) -> None:
        super().__init__()
        self.seeds: dict[torch.device, Tensor] = {}
        self.streams = count()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        variant = mutation.functional_variant(op) if op._schema.is_mutable else op
        if variant not in draws.RECIPES:
            return op(*args, **kwargs)
        named = mutation.named_arguments(op, args, kwargs)
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        with torch.random.fork_rng(gpus):  # This is only for the layout, so it must not move the generator.
            result = op(*args, **kwargs)
        like = tensors_in(result)[0]

        def draw() -> Tensor:
            if like.device not in self.seeds:
                self.seeds[like.device] = draws.SEED.reference(like.device)
            return draws.UNIFORM.reference(self.seeds[like.device], next(self.streams), like.shape)  # type: ignore[no-any-return]

        if (values := draws.drawn(variant, named, like, draw)) is None:
            return op(*args, **kwargs)
        for tensor, value in zip(tensors_in(result), tensors_in(values), strict=True):
            tensor.copy_(value)
        return result


def _generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


def _draws(node: Any) -> bool:
    op = getattr(node.op, "target", node.op)
    return (
        op is draws.SEED or op is draws.SEED.reference or torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
    )


def _first_type(type_: Any) -> TensorType:
    return type_ if isinstance(type_, TensorType) else _first_type(type_[0])
