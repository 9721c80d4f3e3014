"""The table of differences from `torch.compile` is true of both compilers."""

import pytest
import torch
from torch import nn

import compiler_lab as lab

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(params=[lab.compile, torch.compile], ids=["lab", "torch"])
def compiler(request):
    yield request.param
    torch.compiler.reset()


def counting(graphs):
    return lambda graph, inputs: graphs.append(graph) or graph.forward


class Model(nn.Linear):
    def generate(self, x):
        return self(x)


def test_a_compiled_module(compiler):
    is_ours, graphs = compiler is lab.compile, []
    fast = compiler(Model(2, 2), backend=counting(graphs))
    assert next(iter(fast.state_dict())) == ("weight" if is_ours else "_orig_mod.weight")
    assert type(fast).__name__ == ("Model" if is_ours else "OptimizedModule")
    fast.generate(torch.ones(2))
    assert len(graphs) == is_ours


def chatty(x):
    y = x.sin()
    print("half way")
    return y.cos()


def looping(x):
    for _ in range(3):
        x = x.sin()
        if x.sum() > 0:
            x = x + 1
    return x


@pytest.mark.parametrize(("program", "ours", "theirs"), [(chatty, {1}, {2}), (looping, {2, 3, 4}, {0})])
def test_breaks(compiler, program, ours, theirs):
    graphs = []
    compiler(program, backend=counting(graphs))(torch.ones(2))
    assert len(graphs) in (ours if compiler is lab.compile else theirs)


def test_a_second_derivative(compiler):
    x = torch.ones(2, requires_grad=True)
    (slope,) = torch.autograd.grad(compiler(torch.sin, backend="aot_eager")(x).sum(), x, create_graph=True)
    if compiler is lab.compile:
        torch.testing.assert_close(torch.autograd.grad(slope.sum(), x)[0], -x.sin())
    else:
        with pytest.raises(RuntimeError, match="double backward"):
            slope.sum().backward()
