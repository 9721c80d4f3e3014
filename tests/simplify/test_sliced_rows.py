"""Rows that a slice drops are never computed."""

import pytest
import torch.nn.functional as F
from torch import nn, randn

import compiler_lab as lab
from tests.operators.compare import assert_agrees, with_gradients
from tests.support.engine import listing, rules_fired


def operands():
    return randn(3, 50, 64), randn(96, 64) / 8, randn(96)


@pytest.mark.parametrize(
    ("fn", "rows"),
    [
        (lambda x, w, b: F.linear(x, w, b)[:, -1].softmax(-1), 3),
        (lambda x, w, b: F.layer_norm(x + F.gelu(F.linear(x, w, b)) @ w, (64,))[:, 0] * 2, 3),
        (lambda x, w, b: (F.linear(x, w) + x[:1, :, :1]).amax(-1)[:, 1::5].exp(), 30),
        (lambda x, w, b: F.linear(x, w)[1] + b, 50),
        (lambda x, w, b: F.linear(x.view(3, 5, 10, 64), w, b)[:, :2, :, 7:].sin(), 60),
    ],
    ids=["the last token", "a class token", "every fifth", "one sample", "a middle axis"],
)
def test_only_the_rows_that_are_kept_are_computed(engine, fn, rows):
    products = [line for line in listing(engine.check(fn, *operands()), "slices").splitlines() if "= aten." in line]
    assert products and all(f"f32[{rows}, " in line for line in products)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w, b: (y := F.linear(x, w), y[:, -1] * 2),
        lambda x, w, b: F.linear(x, w).softmax(1)[:, -1] * 2,
        lambda x, w, b: F.linear(x, w)[:, 1:] * 2,
        lambda x, w, b: F.linear(x, w)[..., :3] * 2,
    ],
    ids=["returned", "mixed rows", "most rows", "columns"],
)
def test_rows_that_matter_are_kept(cpp, fn):
    assert "sliced-rows" not in rules_fired(cpp.check(fn, *operands()))


def test_dropout_still_draws_for_every_row(cpp):
    assert "sliced-rows" in rules_fired(cpp.check(lambda x, w, b: F.dropout(F.linear(x, w))[:, -1] * 2, *operands()))


def test_gradients_and_lengths_that_vary(engine):
    layers = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 96)).to(engine.device)
    fast = lab.compile(fn := lambda x: layers(x)[:, -1].tanh(), dynamic=True)
    for length in (50, 31, 2):
        x = randn(3, length, 64, device=engine.device, requires_grad=True)
        assert_agrees(with_gradients([x, *layers.parameters()], x), fast, fn)
    (compiled,) = engine.graphs(fast)
    assert "sliced-rows" in rules_fired(compiled)


def test_a_slice_moves_up_through_many_layers(cpp):
    def fn(x, w, b):
        for _ in range(150):
            x = (x @ w[:64] / 4 + b[:64]).tanh()
        return x[:, 0] * 2

    assert "f32[150, 64] = aten.mm" not in listing(cpp.check(fn, *operands()), "slices")
