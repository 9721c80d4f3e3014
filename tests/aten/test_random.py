"""Compiled code draws the very numbers that eager draws, and leaves the generator where eager does."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import compiler_lab as lab
from tests.support.engine import launches, listing

PROGRAMS = {
    "dropout": lambda x: F.dropout(x * 2, 0.25) * 3,
    "dropout of a transpose": lambda x: F.dropout((x * 2).t(), 0.25) * 3,
    "dropout in 16 bits": lambda x: F.dropout(x.bfloat16(), 0.5).float() * 3,
    "dropout in place": lambda x: F.dropout(x * 2, 0.25, inplace=True) + 1,
    "dropout of channels": lambda x: F.dropout1d(x, 0.5) + F.alpha_dropout(x, 0.5, training=True),
    "like": lambda x: torch.rand_like(x.t()).t() * x + torch.randn_like(x) + torch.randint_like(x, 3, 9),
    "new": lambda x: x * torch.rand(x.shape[1], device=x.device) + torch.randn(x.shape, device=x.device),
    "integers": lambda x: x * torch.randint(5, x.shape, device=x.device) + torch.randint_like(x, 7),
    "coins": lambda x: x * torch.bernoulli(x.detach().sigmoid()) + torch.bernoulli(x.detach().t(), 0.3).t(),
    "fills": lambda x: x * torch.empty_like(x).exponential_(2).log() + torch.empty_like(x).uniform_(-1, 3),
    "fill of a part": lambda x: ((y := x.detach() * 2)[:, ::2].normal_(1, 2), y * x)[1],
    "unused": lambda x: (torch.rand_like(x), torch.randn(3, device=x.device), x * torch.rand_like(x))[2],
    "gumbel": lambda x: F.gumbel_softmax(x, tau=2.0),
}


def observe(fn, x, create_graph=False):
    torch.manual_seed(5)
    seen = []
    for _ in range(5):  # Enough for a GPU to record and replay.
        y = fn(x)
        seen += [y, *torch.autograd.grad(y.square().sum(), x, create_graph=create_graph)]
    return seen, torch.rand(4, device=x.device)


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_numbers_are_eagers(engine, name):
    fn, x = PROGRAMS[name], torch.randn(6, 40, device=engine.device, requires_grad=True)
    fast = lab.compile(fn, fullgraph=True)
    with torch.enable_grad():
        torch.testing.assert_close(observe(fast, x), observe(fn, x), rtol=1e-2 if "16" in name else 1e-4, atol=1e-5)
    engine.graphs(fast)


@pytest.mark.parametrize("options", [{"dynamic": True}, {"backend": "aot_eager"}, {"backend": "prims"}])
def test_in_every_setting_and_for_a_second_derivative(options):
    fn, x = PROGRAMS["dropout of a transpose"], torch.randn(6, 40, requires_grad=True)
    fast = lab.compile(fn, fullgraph=True, **options)
    for create_graph in (False, True):
        torch.testing.assert_close(observe(fast, x, create_graph), observe(fn, x, create_graph))
    assert not lab.report_of(fast).errors


def test_a_tensor_that_only_gives_its_layout_is_not_computed(cpp):
    torch.manual_seed(0)
    fast = lab.compile(lambda x: torch.randn_like(x.exp().sin()) * 2)
    fast(torch.ones(5, 3))
    (compiled,) = cpp.graphs(fast)
    assert launches(compiled) == 1 and "exp" not in listing(compiled, "prims")


def test_a_dropout_saves_a_byte_for_each_element():
    fast = lab.compile(lambda x: F.dropout(x, 0.5))
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
        fast(torch.ones(100, requires_grad=True))
    assert sizes == [100] and lab.report_of(fast).kernels


@pytest.mark.parametrize("compiled_pass", [0, 1])
def test_a_checkpoint_whose_passes_are_not_both_compiled(engine, compiled_pass):
    block = nn.Sequential(nn.Dropout(0.5), nn.Dropout(0.25))
    fast = lab.compile(block)
    passes = [fast, block] if compiled_pass else [block, fast]
    x = torch.ones(1000, device=engine.device, requires_grad=True)
    with torch.enable_grad():
        y = checkpoint(lambda x: passes.pop()(x) * 1, x, use_reentrant=True)
        y.sum().backward()
    torch.testing.assert_close(x.grad, y)
    assert lab.report_of(fast).library_calls
