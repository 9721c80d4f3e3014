"""Large windows that overlap, which a CPU takes a side at a time."""

import pytest
import torch
import torch.nn.functional as F

import compiler_lab as lab
from tests.operators.compare import assert_agrees, with_gradients
from tests.support.engine import Engine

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
