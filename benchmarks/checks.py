"""Whether a compiled workload is right: its error against a float64 run is at most twice eager's, plus a floor.

An error is a share of the norm: of the result, or in training of all the gradients together. In the float64 run
the inputs and weights are float64, and a `.float()` that the program itself calls still gives float32.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from benchmarks.workloads import Workload

FLOOR = 1e-6
# One number's error is too much a matter of luck to be held to twice eager's, so a loss gets the wider of these.
LOSS_TOLERANCE, LOSS_FACTOR = 0.02, 10


class WrongResult(Exception):
    pass


def captured(workload: Workload) -> list[Any]:
    """What the workload's function refers to, beside its arguments."""
    return pytree.tree_leaves([cell.cell_contents for cell in workload.fn.__closure__ or ()])


def model_of(workload: Workload) -> nn.Module:
    return nn.ModuleList(value for value in captured(workload) if isinstance(value, nn.Module))


@contextmanager
def without_dropout(workload: Workload) -> Iterator[bool]:
    """Yields whether there was any."""
    rates = {m: m.p for m in model_of(workload).modules() if isinstance(m, nn.Dropout) and m.training and m.p}
    for module in rates:
        module.p = 0.0
    try:
        yield bool(rates)
    finally:
        for module, rate in rates.items():
            module.p = rate


def observe(workload: Workload, fn: Callable[..., Any]) -> list[Tensor]:
    """The result of one step, and its gradients, always from the same seed."""
    torch.manual_seed(0)
    return [workload.step(fn), *(leaf.grad for leaf in workload.leaves if leaf.grad is not None)]


def grouped_product(rows: Tensor, matrices: Tensor, offs: Tensor, **unused: None) -> Tensor:
    """The product that mixtures of experts call, which PyTorch does not have in float64."""
    groups = rows.tensor_split(offs[:-1].tolist())
    return torch.cat([group @ matrix for group, matrix in zip(groups, matrices, strict=True)])


def in_float64(workload: Workload) -> list[Tensor]:
    model = model_of(workload)
    values = (*workload.args, *captured(workload), *model.parameters(), *model.buffers())
    values += tuple(x for module in model.modules() for x in vars(module).values())  # Some keep a table of their own.
    originals = {x: x.data for x in values if isinstance(x, Tensor) and x.is_floating_point()}
    for tensor in originals:
        tensor.grad, tensor.data = None, tensor.data.double()
    try:
        with mock.patch.object(torch, "_grouped_mm", grouped_product):
            return observe(replace(workload, autocast=False), workload.fn)
    finally:
        for tensor, original in originals.items():
            tensor.grad, tensor.data = None, original


def distance(found: list[Tensor], wanted: list[Tensor]) -> float:
    if [x.shape for x in found] != [y.shape for y in wanted]:
        raise WrongResult("its results or gradients are not of eager's number and shapes")
    pairs = zip(found, (y.double() for y in wanted), strict=True)
    squares = [(float((x - y).norm()) ** 2, float(y.norm()) ** 2) for x, y in pairs]
    return (sum(error for error, _ in squares) / (sum(size for _, size in squares) or 1)) ** 0.5


def is_right(error: float, eager: float) -> bool:
    return error <= 2 * eager + FLOOR


def require_kernels(report: Any) -> None:
    """Falling back to eager would pass any check of values."""
    if report.errors or not report.kernels:
        raise RuntimeError(f"Compiler Lab ran it eagerly: {report.errors}")


def check(workload: Workload, fn: Callable[..., Any]) -> tuple[float, float]:
    """The error of `fn` and of eager. Raises `WrongResult` if the first is too large."""
    judged = slice(1, None) if workload.leaves else slice(None)
    with without_dropout(workload) as has_dropout:
        wanted, eager = in_float64(workload), observe(workload, workload.fn)
    eager_error, eager_loss_error = distance(eager[judged], wanted[judged]), distance(eager[:1], wanted[:1])
    if has_dropout:
        # A GPU draws other masks in float64, so eager stands in for it, and its own error is allowed once more.
        wanted = observe(workload, workload.fn)
    found = observe(workload, fn)
    error = distance(found[judged], wanted[judged])
    if not is_right(error - has_dropout * eager_error, eager_error):
        raise WrongResult(f"its error is {error:.2g}, and eager's is {eager_error:.2g}")
    if workload.leaves and not distance(found[:1], wanted[:1]) <= max(LOSS_TOLERANCE, LOSS_FACTOR * eager_loss_error):
        raise WrongResult(f"its loss is {float(found[0])}, not {float(wanted[0])}")
    return error, eager_error
