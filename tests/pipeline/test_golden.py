"""Three programs as every stage prints them, for a CPU and for a GPU. Read a difference as you would read code."""

import pytest
import torch
import torch.nn.functional as F

import compiler_lab as lab


def softmax(x):
    e = (x - x.amax(-1, keepdim=True)).exp()
    return e / e.sum(-1, keepdim=True)


def norm(x, weight):
    return F.layer_norm(x, (96,), weight)


def scatter(total, where, x):
    return total.index_add(0, where, x * 2)


PROGRAMS = {
    "softmax": (softmax, lambda: [torch.randn(4, 64)]),
    "norm_backward": (norm, lambda: [torch.randn(40, 96, requires_grad=True), torch.randn(96, requires_grad=True)]),
    "scatter": (scatter, lambda: [torch.randn(5, 24), torch.randint(5, (30,)), torch.randn(30, 24)]),
}


@pytest.mark.parametrize("engine", ["cpp", "interpreter"], indirect=True)
@pytest.mark.parametrize("name", PROGRAMS)
def test_every_stage(engine, golden, one_machine, name):
    fn, inputs = PROGRAMS[name]
    fast = lab.compile(fn)
    with torch.enable_grad():
        fast(*inputs())
    (compiled,) = engine.graphs(fast)
    parts = [(stage.name, stage.artifact.listing()) for stage in compiled.stages]
    parts += [(kernel.name, kernel.body) for kernel in compiled.kernels]
    golden(f"{name}.{engine.language}.txt", "\n".join(f"==== {title} ====\n{text}" for title, text in parts))
