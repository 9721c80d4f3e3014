"""Whether a contender's result is right: its error against a float64 run is at most twice eager's, plus a floor."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from benchmarks.workloads import Workload

FLOOR = 1e-6  # As a share of the result's norm.
LOSS_TOLERANCE = 0.02  # One number's error is too much a matter of luck to be held to twice eager's.


def model_of(workload: Workload) -> nn.Module:
    captured = (cell.cell_contents for cell in workload.fn.__closure__ or ())
    return next((value for value in captured if isinstance(value, nn.Module)), nn.Module())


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
    """The result of one step, and its gradients."""
    return [workload.step(fn), *(leaf.grad for leaf in workload.leaves if leaf.grad is not None)]


def in_float64(workload: Workload) -> list[Tensor]:
    model = model_of(workload)
    tensors = [x for x in (*workload.args, *model.parameters(), *model.buffers()) if x.is_floating_point()]
    originals = [x.data for x in tensors]
    for tensor in tensors:
        tensor.grad, tensor.data = None, tensor.data.double()
    try:
        return observe(replace(workload, autocast=False), workload.fn)
    finally:
        for tensor, original in zip(tensors, originals, strict=True):
            tensor.grad, tensor.data = None, original


def errors(workload: Workload, contenders: dict[str, Callable[..., Any]]) -> dict[str, float]:
    """Each contender's relative error: in its result, or in training in all its gradients together."""
    exact = in_float64(workload)

    def distance(found: list[Tensor], wanted: list[Tensor]) -> float:
        squares = [(float((x - y).norm()) ** 2, float(y.norm()) ** 2) for x, y in zip(found, wanted, strict=True)]
        return (sum(error for error, _ in squares) / sum(size for _, size in squares)) ** 0.5

    measured = {}
    for name, fn in contenders.items():
        found = observe(workload, fn)
        measured[name] = distance(found[1:], exact[1:]) if workload.leaves else distance(found, exact)
        if workload.leaves and not distance(found[:1], exact[:1]) < LOSS_TOLERANCE:
            raise RuntimeError(f"the loss of {name} is {float(found[0])}, not {float(exact[0])}")
    return measured


def is_right(error: float, eager: float) -> bool:
    return error <= 2 * eager + FLOOR
