"""A whole training step: forward, backward, clipping and the optimizer's update.

CPython runs `backward()` and `zero_grad()` between graphs. Those are boundaries and not breaks: nothing the
user could change would remove them. The update itself is in `optimizers`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from compiler_lab.capture.breaks import Unsupported
from compiler_lab.capture.interpreting.values import UNHANDLED
from compiler_lab.capture.semantics.registry import handles

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter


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
