"""The tiles that only large tensors get, on a GPU, against float64."""

import pytest
import torch
import torch.nn.functional as F

import compiler_lab as lab
from tests.support.engine import Engine


def normed(x, w):
    return (F.layer_norm(x, x.shape[-1:], w, w * 2) * x.detach().cos()).sin()


def cross_entropy(x, w):
    return F.cross_entropy(x, torch.arange(len(x), device=x.device) * 17, reduction="none") * w[: len(x)]


def batch_norm(x, w):
    x = x.permute(0, 3, 1, 2)
    return F.batch_norm(x, None, None, w, w, training=True).tanh() * x.detach()


PROGRAMS = {
    "columns": (lambda x, w: (x * w).var(0) + x.amax(0), (30011, 1000)),
    "few rows": (lambda x, w: (x * w).sin().sum(1), (601, 13, 192)),
    "batch norm": (batch_norm, (31, 28, 27, 136)),
    "narrow norm": (normed, (16384, 40)),
    "norm": (normed, (7, 1008, 776)),
    "wide norm": (normed, (2048, 2560)),
    "long softmax": (lambda x, w: (x * 3).softmax(-1) * w, (1100, 20001)),
    "cross-entropy": (cross_entropy, (1100, 20001)),
    "pointwise": (lambda x, w: F.gelu(x + w), (4099, 2056)),
    "three channels": (lambda x, w: (x * w).permute(0, 2, 3, 1).contiguous(), (5, 3, 101, 299)),
}


def observed(fn, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    y = fn(*inputs)
    weights = torch.arange(y.numel(), device=y.device).view(y.shape) % 7 - 2
    return y, *torch.autograd.grad(y, inputs, weights.to(y.dtype))


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.bfloat16, False), (torch.float32, False), (torch.float16, True)])
@pytest.mark.parametrize("name", PROGRAMS)
def test_values_and_gradients_are_as_accurate_as_eagers(name, dtype, dynamic):
    fn, shape = PROGRAMS[name]
    inputs = [torch.randn(size, device="cuda", dtype=dtype) for size in (shape, shape[-1:])]
    fast = lab.compile(fn, fullgraph=True, dynamic=dynamic)
    exact = observed(fn, *(x.double() for x in inputs))
    for ours, eagers, want in zip(observed(fast, *inputs), observed(fn, *inputs), exact, strict=True):
        assert (ours - want).norm() <= 2 * (eagers - want).norm() + 1e-6 * want.norm()
    Engine("gpu").graphs(fast)
