"""Large programs compile, and one that passes a limit still gives eager's answer and is told which limit."""

import pytest
import torch
from torch import nn

import compiler_lab as lab
from compiler_lab.api import history_of
from compiler_lab.capture import limits
from tests.endurance.support import graphs_that_ran


def chain(x, length):
    for _ in range(length):
        x = x.sin()
    return x


def tree(x, depth):
    return tree(x, depth - 1) + tree(x, depth - 1) if depth else x.sin()


def countdown(x, depth):
    return countdown(x + 1, depth - 1) if depth else x


class Nested(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.layer, self.inner = nn.Linear(4, 4), inner

    def forward(self, x):
        return self.inner(self.layer(x).tanh())


def test_a_chain_of_10_000_operations():
    fast, x = lab.compile(chain, fullgraph=True), torch.randn(16)
    torch.testing.assert_close(fast(x, 10_000), chain(x, 10_000), rtol=1e-3, atol=1e-4)
    assert len(graphs_that_ran(fast)) == 1


def test_200_modules_that_each_call_the_next():
    model, x = nn.Identity(), torch.randn(4)
    for _ in range(200):
        model = Nested(model)
    with torch.no_grad():
        torch.testing.assert_close((fast := lab.compile(model, fullgraph=True))(x), model(x))
    assert len(graphs_that_ran(fast)) == 1


@pytest.mark.slow
def test_a_transformer_of_300_layers_trains():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, norm_first=True)
    model, x = nn.TransformerEncoder(layer, 300, enable_nested_tensor=False).double(), torch.randn(5, 2, 8).double()
    fast = lab.compile(model, fullgraph=True)
    got, want = (torch.autograd.grad(f(x).square().mean(), model.layers[0].linear1.weight) for f in (fast, model))
    torch.testing.assert_close(got, want)
    assert len(graphs_that_ran(fast)) == 1


@pytest.mark.parametrize(
    ("limit", "program", "size", "words"),
    [
        ("MOST_TURNS", chain, 101, "limit of 100 iterations"),
        ("MOST_NODES", chain, 102, "limit of 100 tensor operations"),
        ("MOST_NODES", tree, 7, "limit of 100 tensor operations"),
        ("MOST_INSTRUCTIONS", chain, 100, "limit of 100 interpreted instructions"),
        ("MOST_INSTRUCTIONS", tree, 7, "limit of 100 interpreted instructions"),
        ("MOST_FRAMES", countdown, 100, "limit of 100 deep"),
    ],
)
def test_past_a_limit_capture_stops_at_once_and_names_it(monkeypatch, limit, program, size, words):
    monkeypatch.setattr(limits, limit, 100)
    fast, x = lab.compile(program, backend="eager"), torch.randn(4)
    for _ in range(2):
        torch.testing.assert_close(fast(x, size), program(x, size))
    (found,) = history_of(fast).breaks
    assert words in found.reason and found.filename == __file__
    assert len(history_of(fast).segments) <= 1  # The second call did not try again.
    with pytest.raises(lab.GraphBreakError, match=words):
        lab.compile(program, fullgraph=True)(x, size)
