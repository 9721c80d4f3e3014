"""Settings that keep changing, such as a dropout's `p` or a norm's `eps`. PyTorch takes no tensor for those.

    torch.layer_norm(x, shape, eps=eps)   ->   (x - mean) * (variance + eps).rsqrt()

Capture interprets the same operation written in arithmetic, where `floats` can make an input of the number. PyTorch's
own runs first on the proxies, to check the arguments and to give the result's dtype and strides. A form returns None
for values that it does not cover.
"""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional as F

from compiler_lab import internals
from compiler_lab.aten import random
from compiler_lab.capture.interpreting.values import UNHANDLED, Later, Varying
from compiler_lab.capture.semantics.registry import handles
from compiler_lab.proxy import Proxy

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter

_SMALL, _LARGE = 1e-4, 1e4  # Between these, scaling by a setting and back neither overflows nor underflows in practice.


def call(vm: Interpreter, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = (*args, *kwargs.values())
    if (form := _FORMS.get(target)) is None or Later in map(type, given) or not args or type(args[0]) is not Proxy:
        return UNHANDLED
    try:
        inspect.signature(form).bind(*args, **kwargs)
    except TypeError:
        return UNHANDLED
    if not args[0].is_floating_point() or args[0].device.type not in ("cpu", "cuda"):
        return UNHANDLED
    if form in _RANDOM:
        result = vm.call(form, *args, **kwargs)
        return UNHANDLED if result is None else result
    examples = [value.value if type(value) is Varying and type(value.value) is float else value for value in given]
    vm.ambient.before_operator()
    with vm.graph.muted():
        eagers = vm.call(target, *examples[: len(args)], **dict(zip(kwargs, examples[len(args) :], strict=True)))
    if (result := vm.call(form, *args, **kwargs)) is None:
        return UNHANDLED
    return vm.call(_laid_out, result, eagers.stride(), eagers.dtype)


def _laid_out(x: Tensor, strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if x.stride() == strides:
        return x.to(dtype)
    return torch.empty_strided(x.shape, strides, dtype=dtype, device=x.device).copy_(x)


def _wide(x: Tensor) -> Tensor:
    return x.float() if x.element_size() < 4 else x


# Norms.


def _standardised(x: Tensor, dims: list[int], eps: float) -> Tensor:
    centred = x - x.mean(dims, keepdim=True)
    return centred * (centred.square().mean(dims, keepdim=True) + eps).rsqrt()


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: list[int]) -> Tensor:
    x = x if weight is None else x * weight.reshape(shape)
    return x if bias is None else x + bias.reshape(shape)


def _along_channels(x: Tensor) -> list[int]:
    return [-1] + [1] * (x.ndim - 2)


def _layer_norm(x: Tensor, shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5, cudnn: Any = True) -> Any:
    return _affine(_standardised(_wide(x), list(range(-len(shape), 0)), eps), weight, bias, list(shape))


def _rms_norm(x: Tensor, shape: Any, weight: Any = None, eps: Any = None) -> Any:
    x = _wide(x)
    return _affine(x * (x.square().mean(list(range(-len(shape), 0)), True) + eps).rsqrt(), weight, None, list(shape))


def _group_norm(
    x: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: Any = 1e-5, cudnn: Any = True
) -> Any:
    if not x.numel():
        return None
    grouped = _standardised(_wide(x).reshape(x.shape[0], groups, -1), [2], eps)
    return _affine(grouped.reshape(x.shape), weight, bias, _along_channels(x))


def _batch_norm(
    x: Tensor, weight: Any, bias: Any, means: Any, variances: Any, training: bool, momentum: Any, eps: Any, cudnn: Any
) -> Any:
    x, dims, shape = _wide(x), [0, *range(2, x.ndim)], _along_channels(x)
    if not training:
        return _affine(
            (x - means.reshape(shape)) * (_wide(variances) + eps).rsqrt().reshape(shape), weight, bias, shape
        )
    if x.numel() <= x.shape[1]:
        return None
    if means is not None:
        with torch.no_grad():  # PyTorch's own does not count these writes either.
            means.data.copy_(_wide(means) * (1 - momentum) + x.mean(dims) * momentum)
            variances.data.copy_(_wide(variances) * (1 - momentum) + x.var(dims) * momentum)
    return _affine(_standardised(x, dims, eps), weight, bias, shape)


# Activations and losses.


def _elu(x: Tensor, alpha: Any) -> Any:
    return torch.where(x > 0, _wide(x), F.elu(_wide(x)) * alpha)


def _softplus(x: Tensor, beta: Any = 1.0, threshold: Any = 20.0) -> Any:
    x = _wide(x)
    return (
        torch.where(x * beta > threshold, x, F.softplus(x * beta, 1, 80) / beta) if _is_usual(beta, threshold) else None
    )


def _is_usual(scale: Any, limit: Any = 0) -> bool:
    return bool(_SMALL < scale < _LARGE and limit <= 80)


def _huber_loss(x: Tensor, target: Tensor, reduction: int = 1, delta: Any = 1.0) -> Any:
    distance = (_wide(x) - target).abs()
    within = distance.clamp(max=delta) if _is_usual(delta) else None
    return None if within is None else _reduced(within * (distance - 0.5 * within), reduction)


def _smooth_l1_loss(x: Tensor, target: Tensor, reduction: int = 1, beta: Any = 1.0) -> Any:
    return _huber_loss(x, target, reduction, beta) / beta if _is_usual(beta) else None


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses.mean() if reduction == 1 else losses.sum() if reduction else losses


def _cross_entropy(x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int, smoothing: Any) -> Any:
    """It is linear in the smoothing."""
    if not 0 < smoothing < 1:
        return None
    settings: dict[str, Any] = {"ignore_index": ignored, "reduction": ("none", "mean", "sum")[reduction]}
    sharp = F.cross_entropy(x, target, weight, **settings)
    even = F.cross_entropy(x, target, weight, **settings, label_smoothing=1.0)
    return _wide(sharp) * (1 - smoothing) + _wide(even) * smoothing


# Random numbers, which stay eager's own.


def _on_the_host(number: float) -> Tensor:
    return torch.scalar_tensor(number, dtype=torch.float64, device="cpu")


@handles(_on_the_host)
def _as_input(vm: Interpreter, number: Any) -> Any:
    return vm.inputs.scalar(number, torch.device("cpu")) if type(number) is Varying else UNHANDLED


def _coins(x: Tensor, shape: Any, strides: Any, p: float, is_dropout: bool) -> Tensor:
    return random.coins(_on_the_host(p), shape, strides, x.dtype, is_dropout, device=x.device)  # type: ignore[no-any-return]


def _dropout(x: Tensor, p: Any, train: bool) -> Any:
    if not 0 < p < 1 or not x.numel():
        return x if p == 0 else None
    return (
        (_wide(x) * (_coins(x, x.shape, x.stride(), p, True).to(_wide(x).dtype) / (1 - p))).to(x.dtype) if train else x
    )


def _dropout_(x: Tensor, p: Any, train: bool) -> Any:
    if not 0 < p < 1 or not x.numel():
        return x if p == 0 else None
    return x.mul_(_coins(x, x.shape, x.stride(), 1 - p, False).to(x.dtype) / (1 - p)) if train else x


def _feature_dropout(x: Tensor, p: Any, train: bool) -> Any:
    if not 0 < p < 1 or not x.numel() or x.ndim < 2:
        return x if p == 0 else None
    ones = [1] * (x.ndim - 2)
    kept = _coins(x, [*x.shape[:2], *ones], [x.shape[1], 1, *ones], 1 - p, False) if train else None
    return x if kept is None else x * (kept.to(x.dtype) / (1 - p))


def _bernoulli_(x: Tensor, p: Any) -> Any:
    return x.copy_(_coins(x, x.shape, x.stride(), p, False)) if 0 <= p <= 1 and x.is_contiguous() else None


_RANDOM = (_dropout, _dropout_, _feature_dropout, _bernoulli_)
_FORMS: dict[Any, Any] = {
    torch.layer_norm: _layer_norm,
    torch.rms_norm: _rms_norm,
    torch.group_norm: _group_norm,
    torch.batch_norm: _batch_norm,
    F.softplus: _softplus,
    internals.nn_functions.elu: _elu,
    internals.nn_functions.huber_loss: _huber_loss,
    internals.nn_functions.smooth_l1_loss: _smooth_l1_loss,
    internals.nn_functions.cross_entropy_loss: _cross_entropy,
    torch.dropout: _dropout,
    torch.dropout_: _dropout_,
    torch.feature_dropout: _feature_dropout,
    "bernoulli_": _bernoulli_,
}
