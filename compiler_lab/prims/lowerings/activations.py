"""Activation functions. Those of several steps work in float32, as eager's kernels do."""

from __future__ import annotations

import math
from typing import Any

from compiler_lab.ir.graph import TensorType
from compiler_lab.prims import elementwise as e
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Value
from compiler_lab.prims.lowerings.helpers import aten, held_below, lowers, wide
from compiler_lab.prims.quick import QUICK

_over = QUICK[e.div]  # Within two units in the last place, which is as good as the exponential that it divides by.


@lowers(aten.relu)
def relu(out: TensorType, x: Value) -> Value:
    return e.maximum(x, 0)


@lowers(aten.sigmoid)
def sigmoid(out: TensorType, x: Value) -> Value:
    return _over(1, 1 + e.exp(-wide(x, out.dtype)))


@lowers(aten.silu)
def silu(out: TensorType, x: Value) -> Value:
    x = wide(x)
    return _over(x, 1 + e.exp(-x))


@lowers(aten.gelu)
def gelu(out: TensorType, x: Value, approximate: str = "none") -> Value:
    x = wide(x)
    if approximate == "tanh":
        return 0.5 * x * (1 + e.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))
    return 0.5 * x * (1 + e.erf(x * math.sqrt(0.5)))


@lowers(aten.hardtanh)
def hardtanh(out: TensorType, x: Value, min_val: Any = -1, max_val: Any = 1) -> Value:
    return e.minimum(e.maximum(x, min_val), max_val)


@lowers(aten.hardsigmoid)
def hardsigmoid(out: TensorType, x: Value) -> Value:
    return hardtanh(out, wide(x) + 3, 0, 6) / 6


@lowers(aten.hardswish)
def hardswish(out: TensorType, x: Value) -> Value:
    x = wide(x)
    return x * hardtanh(out, x + 3, 0, 6) / 6


@lowers(aten.leaky_relu)
def leaky_relu(out: TensorType, x: Value, negative_slope: Any = 0.01) -> Value:
    return e.where(x > 0, x, x * negative_slope)


@lowers(aten._prelu_kernel)
def prelu(out: TensorType, x: Value, weight: Value) -> Value:
    return e.where(x > 0, x, x * weight)


@lowers(aten.elu)
def elu(out: TensorType, x: Value, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Value:
    x = wide(x)
    return e.where(x > 0, x * scale, e.expm1(x * input_scale) * (alpha * scale))


@lowers(aten.softplus)
def softplus(out: TensorType, x: Value, beta: Any = 1, threshold: Any = 20) -> Value:
    x = wide(x)
    if beta == 1:
        return e.where(x > threshold, x, e.log1p(e.exp(x)))
    return e.where(x * beta > threshold, x, e.log1p(e.exp(x * beta)) / beta)


def _mish_gate(x: Value) -> tuple[Value, Value]:
    """`tanh(softplus(x))` and its derivative, both from one exponential. Past 20 the gate is 1, even in float64."""
    grown = e.exp(e.minimum(x, 20))
    above = grown * (grown + 2)
    share = _over(1, above + 2)
    return e.where(x > 20, 1, above * share), e.where(x > 20, 0, 4 * (grown * share) * ((grown + 1) * share))


@lowers(aten.mish)
def mish(out: TensorType, x: Value) -> Value:
    return wide(x) * _mish_gate(wide(x))[0]  # type: ignore[no-any-return]


@lowers(aten.mish_backward)
def mish_backward(out: TensorType, grad: Value, x: Value) -> Value:
    gate, slope = _mish_gate(wide(x))
    return wide(grad) * (gate + wide(x) * slope)  # type: ignore[no-any-return]


def log_sigmoid(x: Value) -> Value:
    return e.minimum(x, 0) - e.log1p(e.exp(-e.abs_(x)))


@lowers(aten.log_sigmoid_forward)
def log_sigmoid_forward(out: Any, x: Value) -> tuple[Value, Value]:
    """The CPU's backward kernel reads the second result."""
    return log_sigmoid(wide(x)), e.exp(-e.abs_(wide(x)))


lowers(aten.celu)(lambda out, x, alpha=1.0: elu(out, x, alpha, 1, 1 / alpha))


@lowers(aten.glu)
def glu(out: TensorType, x: Value, dim: int = -1) -> Value:
    half = out.shape[dim]
    value, gate = (s.slice_of(wide(x), dim % x.ndim, start, half) for start in (0, half))
    return value * sigmoid(out, gate)


@lowers(aten.threshold)
def threshold(out: TensorType, x: Value, threshold: Any, value: Any) -> Value:
    return e.where(is_under(x, threshold), value, x)


def is_under(x: Value, threshold: Any) -> Value:
    """Eager rounds a threshold to 16 bits on a GPU, and not on the CPU."""
    return x <= (held_below(threshold, x.dtype) if x.device.type == "cpu" else threshold)


@lowers(aten.softshrink_backward, aten.hardshrink_backward)
def shrink_backward(out: TensorType, grad: Value, x: Value, lambd: Any) -> Value:
    return e.where(e.abs_(x) <= lambd, 0, grad)
