"""The steps of a Python loop over time share their kernels, and keep their state in registers."""

import pytest
import torch
from torch import randn

import compiler_lab as lab
from tests.operators.compare import assert_agrees, with_gradients
from tests.support.engine import launches


def selective_scan(x, step, a, c):
    state, outputs = x.new_zeros(x.shape[0], *a.shape), []
    for t in range(x.shape[1]):
        state = (step[:, t, :, None] * a).exp() * state + x[:, t, :, None]
        outputs.append((state * c[:, t, None]).sum(-1))
    return torch.stack(outputs, 1)


def recurrent(x, w):
    h, outputs = x[:, -1], []
    for t in reversed(range(x.shape[1] - 1)):
        outputs.append(h := (h @ w + x[:, t] * x[:, t + 1]).tanh())
    return torch.stack(outputs, 1)


def test_a_scan_takes_a_launch_for_many_steps(engine):
    inputs = randn(2, 30, 24), torch.rand(2, 30, 24), -torch.rand(24, 16), randn(2, 30, 16)
    assert launches(engine.check(selective_scan, *inputs)) <= 5


@pytest.mark.parametrize("dynamic", [False, True])
def test_steps_between_library_calls_share_a_kernel(engine, dynamic):
    x, w = (each.requires_grad_() for each in engine.place((randn(3, 24, 20), randn(20, 20) / 8)))
    torch._dynamo.maybe_mark_dynamic(x, 0) if dynamic else None
    fast = lab.compile(recurrent, fullgraph=True)
    assert_agrees(with_gradients([x, w], x, w), fast, recurrent)
    (compiled,) = engine.graphs(fast)
    assert sum(kernel.phase == "forward" for kernel in compiled.kernels) <= 5 < launches(compiled)


def test_the_checker_gives_each_launch_its_own_offsets(cpp):
    assert lab.check(recurrent)(randn(3, 12, 20), randn(20, 20) / 8).ok
