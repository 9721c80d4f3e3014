"""Pools whose windows are large, overlap or are uneven, and the gradient of padding."""

import pytest
import torch
import torch.nn.functional as F

import compiler_lab as lab
from tests.operators.compare import assert_agrees, with_gradients
from tests.support.engine import Engine, launches

CPP = Engine("cpp")

WINDOWS = {
    "a pyramid's level": ((2, 3, 9, 20), (5, 1, 2)),
    "sides too long to unroll": ((3, 15, 14), ((13, 11), (1, 2), (6, 3))),
    "gaps": ((1, 2, 17, 19), (4, 3, 2, 2)),
    "a volume": ((2, 2, 7, 6, 9), (3, 2, 1)),
    "a volume with a flat side": ((1, 2, 5, 8, 9), ((1, 4, 3), (1, 2, 3), 0)),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", WINDOWS)
def test_a_maximum_finds_the_first_of_equals_and_the_last_nan(name, dynamic):
    shape, settings = WINDOWS[name]
    pool = F.max_pool3d if len(shape) == 5 else F.max_pool2d
    x = torch.randint(-40, 3, shape).float().clamp(max=0)
    x.view(-1)[::53], x.view(-1)[: x.numel() // 4] = torch.nan, -torch.inf
    CPP.check(lambda x: pool(x, *settings, ceil_mode=True, return_indices=True), x, dynamic=dynamic)


@pytest.mark.parametrize("pool", [F.max_pool2d, F.avg_pool2d])
@pytest.mark.parametrize("size", [5, 13])
def test_no_loop_visits_a_whole_box(pool, size):
    def fn(x):
        return pool(x, size, 1, size // 2).tanh()

    x, fast = torch.randn(2, 3, 20, 21, requires_grad=True), lab.compile(fn, fullgraph=True)
    assert_agrees(with_gradients([x], x), fast, fn)
    assert all("r1" not in kernel.body for kernel in CPP.check(fn, x.detach()).kernels)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("sizes", [(5, 4), (13, 7), (20, 31), (1, 6)], ids=str)
def test_uneven_windows_choose_and_share_as_eagers_do(engine, layout, sizes):
    def fn(x):
        return *F.adaptive_max_pool2d(x, sizes, return_indices=True), F.adaptive_avg_pool2d(x, sizes)

    x = torch.randint(3, (2, 3, 13, 14), device=engine.device).float().contiguous(memory_format=layout)
    with torch.enable_grad():
        assert_agrees(with_gradients([x.requires_grad_()], x), fast := lab.compile(fn, fullgraph=True), fn)
    engine.graphs(fast)
    engine.agree(fast, fn, x.detach().masked_fill(torch.rand_like(x) < 0.1, torch.nan))


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
@pytest.mark.parametrize("pad", [(4, 4, 0, 3), (1, 0, 3, 3)], ids=str)
def test_the_gradient_of_padding_is_folded_back_in_one_kernel(engine, mode, pad):
    """The margins are as wide as a reflection allows, so they meet."""
    backward = getattr(torch.ops.aten, f"{'reflection' if mode == 'reflect' else 'replication'}_pad2d_backward")
    x = torch.randn(2, 3, 4, 5)
    compiled = engine.check(lambda grad, x: backward(grad, x, pad), torch.randn_like(F.pad(x, pad)), x)
    assert launches(compiled) == 1
