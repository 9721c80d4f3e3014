"""A whole training step: forward, backward, clipping and the optimizer's update.

CPython runs `backward()` and `zero_grad()` between graphs. Those are boundaries and not breaks: nothing the
user could change would remove them. The updates of SGD, Adam and AdamW are written out here, one parameter
at a time, with their hyperparameters in a tensor. So they fuse, and a schedule causes no recompile.
"""

from __future__ import annotations

import inspect
import sys
from collections import defaultdict
from types import FunctionType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, Optimizer

from compiler_lab import internals
from compiler_lab.capture.breaks import Unsupported, is_plumbing
from compiler_lab.capture.interpreting.values import UNHANDLED
from compiler_lab.capture.semantics.registry import handles

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter

Batch = dict[str, Any]  # Parameters that share their hyperparameters, with their gradients and state.


def _prepare(optimizer: Any) -> list[Batch]:
    """The part of a step that is no tensor work: it makes any missing state, counts the step and reads the schedule."""
    describe = _describe_adam if isinstance(optimizer, Adam) else _describe_sgd
    batches = []
    for group in optimizer.param_groups:
        alike: dict[Any, list[tuple[Tensor, ...]]] = defaultdict(list)
        for param, state, numbers in describe(optimizer, group):
            alike[param.device, torch.promote_types(param.dtype, torch.float32), numbers].append(
                (param, param.grad, *state)
            )
        flags = {
            name: bool(group.get(name)) for name in ("weight_decay", "decoupled_weight_decay", "maximize", "nesterov")
        }
        for (device, dtype, numbers), tensors in alike.items():
            held = torch.tensor(numbers, dtype=dtype, device="cpu").to(device, non_blocking=True)
            batches.append({"tensors": tensors, "numbers": held, **flags})
    return batches


def _describe_adam(optimizer: Any, group: dict[str, Any]) -> Any:
    params, _, means, squares, peaks, steps = lists = [[] for _ in range(6)]  # type: ignore[var-annotated]
    optimizer._init_group(group, *lists)
    if steps:
        internals.foreach_add_(steps, 1)
    lr, decay, (beta1, beta2) = float(group["lr"]), float(group["weight_decay"]), map(float, group["betas"])
    for position, param in enumerate(params):
        step = steps[position].item()
        numbers = (
            decay,
            1 - lr * decay,
            1 - beta1,
            beta2,
            1 - beta2,
            (1 - beta2**step) ** 0.5,
            group["eps"],
            lr / (1 - beta1**step),
        )
        yield param, (means[position], squares[position], *peaks[position : position + 1]), numbers


def _update_adam(batch: Batch) -> None:
    decay, shrink, rate1, beta2, rate2, correction, eps, size = batch["numbers"]
    for param, grad, mean, square, *peak in batch["tensors"]:
        grad = -grad if batch["maximize"] else grad
        if batch["weight_decay"] and batch["decoupled_weight_decay"]:
            param.mul_(shrink)
        elif batch["weight_decay"]:
            grad = grad + decay * param
        mean.add_((grad - mean) * rate1)
        square.mul_(beta2).add_(grad * grad * rate2)
        spread = peak[0].copy_(torch.maximum(peak[0], square)) if peak else square
        param.sub_(size * mean / (spread.sqrt() / correction + eps))


def _describe_sgd(optimizer: Any, group: dict[str, Any]) -> Any:
    for param in group["params"]:
        if param.grad is not None:
            state, share = [], 1 - group["dampening"]
            if group["momentum"]:
                if optimizer.state[param].get("momentum_buffer") is None:  # The first step takes the whole gradient.
                    optimizer.state[param]["momentum_buffer"], share = torch.zeros_like(param.grad), 1
                state.append(optimizer.state[param]["momentum_buffer"])
            yield param, state, (float(group["weight_decay"]), group["momentum"], share, float(group["lr"]))


def _update_sgd(batch: Batch) -> None:
    decay, momentum, share, lr = batch["numbers"]
    for param, grad, *velocity in batch["tensors"]:
        grad = -grad if batch["maximize"] else grad
        grad = grad + decay * param if batch["weight_decay"] else grad
        if velocity:
            velocity[0].mul_(momentum).add_(grad * share)
            grad = grad + momentum * velocity[0] if batch["nesterov"] else velocity[0]
        param.sub_(lr * grad)


def _step(optimizer: Any, update: Any, closure: Any = None) -> Any:
    with torch.enable_grad():
        loss = None if closure is None else closure()
    with torch.no_grad():
        batches = _prepare(optimizer)
        for batch in batches:
            update(batch)
    return loss


def _is_ordinary(optimizer: Any) -> bool:
    """Whether the updates above cover it."""
    name = "adam" if isinstance(optimizer, Adam) else "sgd"
    home = sys.modules[f"torch.optim.{name}"]
    if getattr(vars(home)[name], "__module__", None) != home.__name__:  # Someone has replaced PyTorch's update.
        return False
    groups = optimizer.param_groups
    if any(group.get(option) for group in groups for option in ("fused", "capturable", "differentiable")):
        return False
    chooses = inspect.getattr_static(optimizer, "_init_group", None)  # It picks the parameters and makes their state.
    if isinstance(optimizer, SGD) and chooses is not vars(SGD).get("_init_group"):
        return False
    params = [param for group in groups for param in group["params"]]
    return all(
        type(p) in (nn.Parameter, Tensor) and p.is_floating_point() and not (p.grad is not None and p.grad.is_sparse)
        for p in params
    )


def is_step(function: FunctionType) -> bool:
    return (function.__globals__.get("__name__"), function.__code__.co_qualname) == _DECORATED


def call_step(vm: Interpreter, function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """One decorator is on the `step` of each of PyTorch's optimizers, and a user may put it on their own."""
    if not is_step(function) or not args:
        return UNHANDLED
    vm.outside.fix_identity(function)
    optimizer, step = args[0], inspect.getclosurevars(function).nonlocals["func"]
    if not is_plumbing(step.__code__, step.__globals__):
        return vm.dispatch(_in_its_grad_mode, vm.outside.adopt(step), *args, **kwargs)
    update = _UPDATES.get(step)
    if update and vm.outside.record(optimizer) and vm.outside.query(_is_ordinary, optimizer):
        return vm.dispatch(_step, optimizer, update, *args[1:], **kwargs)
    reason = f"{type(optimizer).__name__}.step ran eagerly. Only the plain forms of SGD, Adam and AdamW are compiled."
    raise Unsupported(reason, "", "noted")


def _in_its_grad_mode(step: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    with torch.set_grad_enabled(optimizer.defaults["differentiable"]):
        return step(optimizer, *args, **kwargs)


_DECORATED = "torch.optim.optimizer", "_use_grad_for_differentiable.<locals>._use_grad"
_UPDATES = {inspect.unwrap(Adam.step): _update_adam, inspect.unwrap(SGD.step): _update_sgd}


@handles(_prepare)
def _inside_step(vm: Interpreter, optimizer: Any) -> Any:
    raise Unsupported("The optimizer reads its schedule.", "", "quiet", vm.step)


@handles(Tensor.backward, torch.autograd.backward, Optimizer.zero_grad, nn.Module.zero_grad)
def _boundary(vm: Interpreter, /, *args: Any, **kwargs: Any) -> Any:
    raise Unsupported("Autograd runs between graphs.", "", "quiet")


@handles(*[("torch.amp.grad_scaler", f"GradScaler.{name}") for name in ("unscale_", "step", "update")])
def _scaler(vm: Interpreter, /, *args: Any, **kwargs: Any) -> Any:
    raise Unsupported("The gradient scaler looks for infinities.", "", "quiet")


def _clip_norm(parameters: Any, max_norm: float, norm_type: float = 2.0) -> Tensor:
    grads = [p.grad for p in ([parameters] if isinstance(parameters, Tensor) else parameters) if p.grad is not None]
    if not grads:
        return torch.tensor(0.0)
    with torch.no_grad():
        norms = [torch.linalg.vector_norm(grad, float(norm_type)).to(grads[0].device) for grad in grads]
        total = torch.linalg.vector_norm(torch.stack(norms), float(norm_type))
        factor = torch.clamp(float(max_norm) / (total + 1e-6), max=1.0)
        for grad in grads:
            grad.mul_(factor.to(grad.device))
    return total  # type: ignore[no-any-return]


@handles(nn.utils.clip_grad_norm_)
def _clip(vm: Interpreter, /, *args: Any, foreach: Any = None, error_if_nonfinite: Any = False, **kwargs: Any) -> Any:
    return UNHANDLED if error_if_nonfinite or len(args) > 3 else vm.dispatch(_clip_norm, *args, **kwargs)
