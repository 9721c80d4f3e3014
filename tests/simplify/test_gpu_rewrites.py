"""The rewrites that suit a GPU's libraries."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import compiler_lab as lab
from compiler_lab.simplify import few_channel_convolution
from tests.operators.compare import assert_agrees, with_gradients
from tests.support.engine import listing, rules_fired


@pytest.mark.parametrize("hides", ["nothing", "the future", "the past"])
def test_a_mask_made_from_sizes_is_dropped_where_it_can_be(engine, hides):
    def fn(q):
        at = torch.arange(q.shape[2], device=q.device)
        if hides != "the past" and not torch.compiler.is_compiling():  # As libraries do.
            return F.scaled_dot_product_attention(q * 2, q, q, is_causal=hides == "the future")
        mask = {"nothing": at[:, None] + at >= 0, "the future": at[:, None] >= at, "the past": at[:, None] <= at}[hides]
        return F.scaled_dot_product_attention(q * 2, q, q, mask)

    assert ("known-mask" in rules_fired(engine.check(fn, randn(2, 2, 16, 8)))) == (hides != "the past")


@pytest.mark.parametrize("spoiled", [1, 2], ids=["key", "value"])
def test_a_nan_behind_a_causal_mask_spreads_as_in_eager(cpp, spoiled):
    def fn(q, k, v):
        return F.scaled_dot_product_attention(q * 2, k, v, torch.ones(600, 600, dtype=torch.bool).tril())

    operands = randn(3, 1, 1, 600, 8)
    operands[spoiled, 0, 0, -1, 0] = torch.nan
    cpp.check(fn, *(x.clone() for x in operands))


def test_a_misaligned_product_is_padded(engine):
    inputs = [(randn(shape) / 20).bfloat16() for shape in ((384, 387), (389, 387), (389,))]
    compiled = engine.check(lambda x, w, b: F.linear(x, w, b) * 2, *inputs)
    assert ("bf16[384, 392] = aten.addmm" in listing(compiled, "simplify")) == (engine.language == "triton")


def test_the_last_columns_of_a_wide_layer_are_split_off(engine):
    inputs = [(randn(shape) / 20).bfloat16() for shape in ((24, 8192), (515, 8192), (515,))]
    text = listing(engine.check(lambda *x: F.linear(*x) * 2, *inputs), "simplify")
    assert all(f"bf16[24, {n}] = aten.addmm" in text for n in (512, 3)) == (engine.language == "triton")


@pytest.mark.parametrize("size", [(16, 24), (17, 24)])
def test_a_convolution_that_cuts_patches_is_a_product(engine, size):
    layer = nn.Conv2d(3, 16, (4, 8), (4, 8)).to(engine.device, torch.bfloat16)
    model = nn.Sequential(layer, nn.Tanh())
    fast, x = lab.compile(model), randn(2, 3, *size).to(layer.weight)
    assert_agrees(with_gradients([*layer.parameters()], x), fast, model)
    (compiled,) = engine.graphs(fast)
    assert (set(compiled.library_calls) <= {"aten.mm"}) == (engine.language == "triton" and size == (16, 24))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("settings", [{"stride": 2, "padding": 3, "bias": False}, {"stride": (1, 3), "dilation": 2}])
def test_the_rows_of_a_wide_window_become_channels(engine, settings, dynamic):
    model = nn.Sequential(nn.Conv2d(3, 8, (5, 7), **settings), nn.Tanh()).to(engine.device, torch.bfloat16)
    fast, x = lab.compile(model, dynamic=dynamic), randn(2, 3, 15, 22).to(model[0].weight)
    with mock.patch.object(few_channel_convolution, "_FEWEST_PIXELS", 1):
        assert_agrees(with_gradients([*model.parameters()], x), fast, model)
    (compiled,) = engine.graphs(fast)
    assert sum(decision.rule == few_channel_convolution.RULE for decision in compiled.decisions) == 2 * (
        engine.language == "triton"
    )
