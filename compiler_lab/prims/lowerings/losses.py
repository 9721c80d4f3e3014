"""Loss functions."""

from __future__ import annotations

from typing import Any

import torch

from compiler_lab.ir.graph import TensorType
from compiler_lab.ir.sizes import Size
from compiler_lab.prims import elementwise as e
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Value
from compiler_lab.prims.lowerings.activations import log_sigmoid, sigmoid
from compiler_lab.prims.lowerings.helpers import (
    NoLowering,
    aten,
    flat,
    lowers,
    mean,
    positions,
    reduced,
    to,
    truth,
    wide,
    with_window,
)
from compiler_lab.prims.lowerings.indexing import at_least_1d, checked

NONE, MEAN, SUM = range(3)  # ATen's codes for `reduction`.


def _reduce(losses: Value, reduction: int) -> Value:
    dims = range(losses.ndim)
    return losses if reduction == NONE else mean(losses, dims) if reduction == MEAN else reduced(losses, "sum", dims)


def _difference(out: TensorType, x: Value, target: Value) -> Value:
    return wide(x, out.dtype) - wide(target, out.dtype)


@lowers(aten.mse_loss)
def mse_loss(out: TensorType, x: Value, target: Value, reduction: int = MEAN) -> Value:
    difference = _difference(out, x, target)
    return _reduce(difference * difference, reduction)


@lowers(aten.smooth_l1_loss)
def smooth_l1_loss(out: TensorType, x: Value, target: Value, reduction: int = MEAN, beta: float = 1.0) -> Value:
    distance = e.abs_(_difference(out, x, target))
    return _reduce(e.where(distance < beta, 0.5 * distance * distance / beta, distance - 0.5 * beta), reduction)


@lowers(aten.huber_loss)
def huber_loss(out: TensorType, x: Value, target: Value, reduction: int = MEAN, delta: float = 1.0) -> Value:
    distance = e.abs_(_difference(out, x, target))
    return _reduce(e.where(distance < delta, 0.5 * distance * distance, delta * (distance - 0.5 * delta)), reduction)


def _spread(out: TensorType, grad: Value, slope: Value | int, reduction: int) -> Value:
    """The gradient of a loss whose terms have this slope."""
    return slope * (wide(grad, out.dtype) / out.numel if reduction == MEAN else wide(grad, out.dtype))


def _clamped(x: Value, limit: float) -> Value:
    return e.minimum(e.maximum(x, -limit), limit)


@lowers(aten.mse_loss_backward)
def mse_loss_backward(out: TensorType, grad: Value, x: Value, target: Value, reduction: int) -> Value:
    return _difference(out, x, target) * _spread(out, grad, 2, reduction)  # Twice the difference may overflow.


@lowers(aten.smooth_l1_loss_backward)
def smooth_l1_loss_backward(out: TensorType, grad: Value, x: Value, y: Value, reduction: int, beta: float) -> Value:
    if beta == 0:
        raise NoLowering
    return _spread(out, grad, _clamped(_difference(out, x, y) / beta, 1), reduction)


@lowers(aten.huber_loss_backward)
def huber_loss_backward(out: TensorType, grad: Value, x: Value, y: Value, reduction: int, delta: float) -> Value:
    return _spread(out, grad, _clamped(_difference(out, x, y), delta), reduction)


@lowers(aten.soft_margin_loss_backward)
def soft_margin_loss_backward(out: TensorType, grad: Value, x: Value, target: Value, reduction: int) -> Value:
    x, target = wide(x, out.dtype), wide(target, out.dtype)
    return _spread(out, grad, -target * sigmoid(out, -target * x), reduction)


def _hinge(shortfall: Value) -> Value:
    """Eager's margin losses take only the terms that are above 0, which a NaN is not."""
    return e.where(shortfall > 0, shortfall, 0)


def _as_rows(x: Value) -> Value:
    if x.type.numel == 0:
        raise NoLowering
    return x if x.ndim == 2 else s.reshape_to(x, (1, x.type.numel))


@lowers(aten.multi_margin_loss)
def multi_margin_loss(
    out: TensorType, x: Value, target: Value, p: Any = 1, margin: Any = 1, weight: Any = None, reduction: int = MEAN
) -> Value:
    x = _as_rows(wide(x))
    label = s.reshape_to(checked(target, x.shape[1]), (x.shape[0], 1))
    terms = _hinge(margin - s.gather(x, [0, label]) + x)
    terms = e.where(e.eq(positions(x.shape, 1, x.device), label), 0, terms if p == 1 else terms * terms)
    if weight is not None:
        terms = e.where(terms > 0, terms * wide(s.gather(flat(weight), [label])), 0)
    return _reduce(mean(terms, [1]), reduction)


@lowers(aten.multilabel_margin_loss_forward)
def multilabel_margin_loss(out: Any, x: Value, target: Value, reduction: int) -> tuple[Value, Value]:
    """The loss, and which classes are targets. A row of targets ends at its first -1."""
    x, target = _as_rows(wide(x)), _as_rows(target)
    rows, classes = x.shape
    s.check((target >= -1) & (target < classes), "index out of range")
    counts = e.eq(s.scan_of(to(target < 0, torch.int64), "sum", 1), 0)
    label, counts, own = (with_window(each) for each in (target, counts, s.gather(x, [0, target])))
    is_target = truth(reduced(counts & e.eq(label, s.iota(classes, x.device)), "max", [1]))
    terms = e.where(counts & ~is_target, _hinge(1 - own + s.reshape_to(x, (rows, 1, classes))), 0)
    losses = s.reshape_to(reduced(terms, "sum", [1, 2]), (rows,)) / classes
    return _reduce(losses, reduction), s.reshape_to(is_target, x.shape)


@lowers(aten.binary_cross_entropy)
def binary_cross_entropy(out: TensorType, p: Value, target: Value, weight: Any = None, reduction: int = MEAN) -> Value:
    p, target = wide(p), wide(s.reshape_to(target, p.shape))
    if p.type.numel != 0:
        s.check((p >= 0) & (p <= 1) & (target >= 0) & (target <= 1), "a probability is not between 0 and 1")
    losses = (target - 1) * e.maximum(e.log1p(-p), -100) - target * e.maximum(e.log(p), -100)
    return _reduce(losses if weight is None else losses * to(weight, p.dtype), reduction)


@lowers(aten.binary_cross_entropy_with_logits)
def binary_cross_entropy_with_logits(
    out: TensorType, x: Value, target: Value, weight: Any = None, pos_weight: Any = None, reduction: int = MEAN
) -> Value:
    x, target = wide(x, out.dtype), wide(target, out.dtype)
    log_p = log_sigmoid(x) if pos_weight is None else log_sigmoid(x) * ((to(pos_weight, x.dtype) - 1) * target + 1)
    losses = (1 - target) * x - log_p
    return _reduce(losses if weight is None else losses * to(weight, x.dtype), reduction)


@lowers(aten.nll_loss_forward, aten.nll_loss2d_forward)
def nll_loss(
    out: Any, x: Value, target: Value, weight: Value | None, reduction: int, ignore_index: Size
) -> tuple[Value, Value | None]:
    """The loss, and the total weight of the targets that count."""
    if x.type.numel == 0:
        raise NoLowering
    is_batch = x.ndim > 1
    x = x if is_batch else s.reshape_to(x, (1, *x.shape))
    target = to(at_least_1d(target), torch.int64)
    counts = e.ne(target, ignore_index)
    label = checked(e.where(counts, target, 0), x.shape[1])
    losses = -wide(s.gather(x, [0, label, *range(1, target.ndim)]))
    weights = to(counts, losses.dtype)
    if weight is not None:
        weights = e.where(counts, wide(s.gather(flat(weight), [label])), 0)
        losses = losses * weights
    losses = e.where(counts, losses, 0)
    if reduction == NONE and is_batch:
        return losses, None
    loss, total = _reduce(losses, SUM), _reduce(weights, SUM)
    return loss / total if reduction == MEAN else loss, total
