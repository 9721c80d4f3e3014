"""The comparison that the other tests rely on fails on planted faults, and passes what rounding explains."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

from tests.operators.compare import assert_agrees, assert_matches, with_gradients
from tests.operators.float64 import in_float64


def changed(x, value):
    return x.flatten().index_fill(0, torch.tensor(7), value).view(x.shape)


def product(x, w):
    return x @ w.T


def attention(q, k):
    return (q @ k.T / 20).softmax(-1) @ k


# Name -> a program, and a faulty version of it.
PLANTED = {
    "3 of 387 terms dropped": (product, lambda x, w: product(x[:, :384], w[:, :384])),
    "one element is zero": (product, lambda x, w: changed(product(x, w), 0)),
    "one element is NaN": (product, lambda x, w: changed(product(x, w), math.nan)),
    "one element overflows": (product, lambda x, w: changed(product(x, w), math.inf)),
    "a NaN is lost": (lambda x, w: x.log(), lambda x, w: x.log().nan_to_num(0)),
    "the other infinity": (lambda x, w: x / 0, lambda x, w: x.abs() / 0),
    "two per cent too large": (product, lambda x, w: product(x, w) * 1.02),
    "one key is not seen": (attention, lambda q, k: attention(q, k[1:])),
    "small numbers underflow": (lambda x, w: x * 1e-25, lambda x, w: (x * 1e-25).float().square().sqrt().to(x.dtype)),
    "small beside large": (lambda x, w: changed(x, 1e30), lambda x, w: changed(-x, 1e30)),
    "other strides": (product, lambda x, w: product(w, x).T),
    "another dtype": (product, lambda x, w: product(x, w).double()),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_found(name, dtype):
    right, wrong = PLANTED[name]
    x, w = randn(384, 387).to(dtype), randn(129, 387).to(dtype)
    with pytest.raises(AssertionError, match="value 0"):
        assert_agrees(lambda fn: fn(x, w), wrong, right)


@pytest.mark.parametrize(
    "wrong",
    [lambda x: x.half().float().sum(1), lambda x: x.cumsum(1).bfloat16().float()[:, -1].clone()],
    ids=["terms", "result"],
)
def test_float32_that_went_through_16_bits_is_found(wrong):
    x = randn(50, 1000)
    with pytest.raises(AssertionError, match="errs by"):
        assert_agrees(lambda fn: fn(x), wrong, lambda x: x.sum(1))


@pytest.mark.parametrize(("got", "want"), [(math.nan, 1.0), (1.0, math.nan), (1, 1.0), (2.0, 1.0), (ValueError(), 1)])
def test_other_values_must_be_equal(got, want):
    assert_matches(want, want)
    with pytest.raises(AssertionError):
        assert_matches(got, want)


def test_a_wrong_gradient_is_found():
    layer, x = nn.Linear(8, 8), randn(4, 8)
    observe = with_gradients([*layer.parameters()], x)
    with pytest.raises(AssertionError, match="value 2"):
        assert_agrees(observe, lambda x: F.linear(x, layer.weight, layer.bias * 1.001 - layer.bias.data / 1000), layer)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_reordered_sums_and_wider_intermediates_pass(dtype):
    x = randn(50, 1000).to(dtype)
    assert_agrees(lambda fn: fn(x), lambda x: x.flip(1).sum(1), lambda x: x.sum(1))
    assert_agrees(lambda fn: fn(x), lambda x: (x.double() * 3).sin().to(dtype), lambda x: (x * 3).sin())
    large = x * torch.finfo(dtype).max ** 0.5
    assert_agrees(lambda fn: fn(large), torch.abs, lambda x: (x * x).sqrt())


def test_the_float64_run_widens_weights_and_casts_and_writes_nothing():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, momentum=0.5)), randn(3, 4)
    result = in_float64(lambda: model(x.half().float()) + torch.ones(4, dtype=torch.bfloat16) / 3)
    assert not model[1].running_mean.any()
    assert torch.equal(result, model.double()(x.double()) + torch.ones(4, dtype=torch.float64) / 3)
