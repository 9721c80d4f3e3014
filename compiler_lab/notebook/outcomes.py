"""All that a call leaves behind when it is made again on copies: its value, variables, writes and gradients."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from compiler_lab.checking.results import leaves
from compiler_lab.report.copies import Copies, on_copies
from compiler_lab.report.journal import Call


def outcome(
    call: Call,
    functions: list[FunctionType],
    prepare: Callable[[Any], Any] = lambda target: target,
    around: Callable[[], AbstractContextManager[Any]] = nullcontext,
) -> dict[str, Any]:
    """`prepare` makes what is called from the call's target. What the program raises becomes a `RuntimeError`."""
    with on_copies(call, functions) as copies:
        tensors, before = _labelled(copies), dict(call.namespace or ())
        with around():
            try:
                results = {"the value": prepare(copies.target)(*copies.args, **copies.kwargs)}
            except Exception as error:
                raise RuntimeError(f"It raises {type(error).__name__}: {error}") from None
            after = (call.namespace or {}).items()
            results |= {name: value for name, value in after if name not in before or before[name] is not value}
            results = copies.named | results
            gradients = _gradients(results, {label: x for label, x in tensors.items() if x.requires_grad})
        stored = {f"{label}.grad": x.grad for label, x in tensors.items()}
        return results | {f"the memory of {label}": x for label, x in tensors.items()} | stored | gradients


def _labelled(copies: Copies) -> dict[str, Tensor]:
    given = {f"argument {at}": value for at, value in enumerate(copies.args, start=1)}
    labels: dict[int, str] = {}
    for name, value in leaves({**copies.named, **given, **copies.kwargs, "model": copies.target}):
        state = value.state_dict(prefix=f"{name}.", keep_vars=True) if isinstance(value, torch.nn.Module) else {}
        labels = {id(x): label for label, x in (state or {name: value}).items()} | labels
    return {labels.get(id(x), f"input {at}"): x for at, x in enumerate(copies.tensors, start=1)}


def _gradients(results: dict[str, Any], sources: dict[str, Tensor]) -> dict[str, Tensor]:
    """From random gradients of every result. There are none if the code has run the backward itself."""
    ends = {name: y for name, y in leaves(results) if isinstance(y, Tensor) and y.grad_fn}
    with suppress(RuntimeError):
        if ends and sources:
            seeds = (torch.Generator().manual_seed(zlib.crc32(name.encode())) for name in ends)
            tangents = [
                torch.randn(y.shape, generator=g).to(y.detach()) for y, g in zip(ends.values(), seeds, strict=True)
            ]
            found = torch.autograd.grad(list(ends.values()), list(sources.values()), tangents, materialize_grads=True)
            return {f"the gradient of {name}": gradient for name, gradient in zip(sources, found, strict=True)}
    return {f"the gradient of {name}": torch.zeros_like(x) for name, x in sources.items()}
