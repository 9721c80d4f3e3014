"""The gradient of a resize, which each pixel looks up unless a CPU's vectors run along the rows."""

import pytest
import torch
import torch.nn.functional as F

import compiler_lab as lab
from tests.operators.compare import assert_agrees, gradients

RESIZES = {
    "nearest, down": {"mode": "nearest", "scale_factor": (0.75, 0.3)},
    "nearest, up": {"mode": "nearest-exact", "scale_factor": (1.5, 3.3)},
    "doubled": {"mode": "bilinear", "scale_factor": 2},
    "wide windows": {"mode": "bilinear", "size": (31, 4)},
    "windows that need a loop": {"mode": "bilinear", "size": (8, 300), "align_corners": True},
    "cubic": {"mode": "bicubic", "scale_factor": (1.7, 0.6)},
}


@pytest.mark.parametrize("name", RESIZES)
def test_each_pixel_finds_all_that_read_it(engine, name):
    def fn(x):
        return F.interpolate(x, **RESIZES[name])

    def with_nans(seed):
        seed[0, 0, 0, 0] = seed[0, 1, -1, -1] = seed[1, 2, 1, 1] = torch.nan
        return seed.contiguous(memory_format=torch.channels_last)

    x = torch.randn(2, 3, 7, 11, device=engine.device).contiguous(memory_format=torch.channels_last).requires_grad_()
    with torch.enable_grad():
        assert_agrees(lambda each: gradients(each(x), x, with_nans), fast := lab.compile(fn, fullgraph=True), fn)
    (compiled,) = engine.graphs(fast)
    assert not any("atomic" in kernel.source for kernel in compiled.kernels)
