"""What an FX graph calls to take a derivative, or to transform its own operations, as `torch.func` does.

    enter_vmap(8, "error"); row = add_batch_dim(x, 0); y = remove_batch_dim(row.sin(), 8, 0); leave_vmap()

These are the steps of PyTorch's own transforms. They work alike on tensors and on proxies, so the tracer, which sits
beneath them, sees only plain operators. Each acts on the innermost transform, whatever its level may be.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from compiler_lab import internals
from compiler_lab.internals import functorch


def enter_vmap(size: int, randomness: str) -> None:
    internals.load_vmap_decompositions()
    functorch._vmap_increment_nesting(size, randomness)


def enter_grad() -> None:
    functorch._grad_increment_nesting()


def enter_jvp() -> None:
    functorch._jvp_increment_nesting()


def leave_transform() -> None:
    getattr(functorch, f"_{functorch.peek_interpreter_stack().key().name.lower()}_decrement_nesting")()


def transforms_entered() -> int:
    return functorch.maybe_current_level() or 0


def leave_transforms(down_to: int) -> None:
    """After a graph has failed halfway."""
    while transforms_entered() > down_to:
        leave_transform()


def add_batch_dim(x: Tensor, dim: int) -> Tensor:
    return functorch._add_batch_dim(x, dim, transforms_entered())


def remove_batch_dim(x: Tensor, size: int, dim: int) -> Tensor:
    return functorch._remove_batch_dim(x, transforms_entered(), size, dim)


def wrap_for_grad(x: Tensor) -> Tensor:
    return functorch._wrap_for_grad(x, transforms_entered())


def unwrap_for_grad(x: Tensor) -> Tensor:
    return functorch._unwrap_for_grad(x, transforms_entered())


def require_grad(x: Tensor) -> Tensor:
    """Under a transform, PyTorch lets only the transform itself do this."""
    before = functorch.get_inplace_requires_grad_allowed()
    functorch.set_inplace_requires_grad_allowed(True)
    try:
        return x.requires_grad_()
    finally:
        functorch.set_inplace_requires_grad_allowed(before)


def gradients(
    outputs: Sequence[Any],
    inputs: Sequence[Any],
    tangents: Sequence[Any],
    retain_graph: bool = False,
    create_graph: bool = False,
    allow_unused: bool = True,
) -> tuple[Any, ...]:
    """`torch.autograd.grad`, less its check of the tangents, which imports SymPy. A tracer sees only this thread."""
    if not inputs:
        return ()
    arguments = (tuple(outputs), tuple(tangents), retain_graph, create_graph, tuple(inputs), allow_unused)
    with torch.autograd.set_multithreading_enabled(False):
        return internals.engine_run_backward(*arguments, accumulate_grad=False)


def is_transformed(module: torch.nn.Module) -> bool:
    """Whether a captured graph takes a derivative or has a transform."""
    return bool(vars(module).get("meta", {}).get("is_transformed"))
