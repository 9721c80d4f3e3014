"""Quicker ways to the same numbers: functions for 16-bit results, online softmax, and one-hot sums."""

import math

import pytest
import torch
import torch.nn.functional as F

import compiler_lab as lab
from tests.support.engine import listing, rules_fired

FUNCTIONS = {
    "exp": torch.exp,
    "tanh": torch.tanh,
    "erf": torch.erf,
    "sigmoid": torch.sigmoid,
    "gelu": F.gelu,
    "gelu by tanh": lambda x: F.gelu(x, approximate="tanh"),
    "div": lambda x: x / x.roll(1000),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_quick_functions_round_as_exact_ones_do_for_every_number(engine, name, dtype):
    x = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(dtype).to(engine.device)
    x = x.where(x.abs() != math.inf, 0) if "gelu" in name else x  # There PyTorch's own kernels differ.
    fast = lab.compile(FUNCTIONS[name])
    got, want = fast(x), FUNCTIONS[name](x.double()).to(dtype)
    # Eager's GELU loses its tail to `1 + erf` too.
    floor = 4e-7 if "gelu" in name else torch.finfo(dtype).tiny
    torch.testing.assert_close(got, want, equal_nan=True, rtol=torch.finfo(dtype).eps, atol=floor)
    assert ((got - want).abs() > floor).float().mean() < 0.002
    assert ("quick-functions" in rules_fired(*engine.graphs(fast))) == (engine.language == "triton")


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (x.float().tanh() - x.float()).bfloat16(),
        lambda x: x.float().exp(),
        lambda x: x.softmax(-1, dtype=torch.float32),
        lambda x: (x.float() / x.flip(0)).floor().bfloat16(),
        lambda x: (x / x.abs().amax()).acos(),
        lambda x: (1 - x.abs() / x.abs().amax()).sqrt(),
        lambda x: (x / x.amax()).float(),
        lambda x: F.layer_norm(x[:48], (48,)),
    ],
)
def test_float32_results_and_steps_before_a_jump_stay_exact(engine, fn):
    assert "quick_" not in listing(engine.check(fn, torch.randn(64).bfloat16()), "simplify")


def long_rows():
    x = torch.randn(9, 16400) * 4
    x[0], x[1, 5:], x[2, :-1], x[3, 9000], x[4, 77] = -math.inf, -math.inf, -math.inf, math.inf, math.nan
    x[5], x[6], x[7] = torch.finfo().min, x[6].sort().values, 3.0
    return x


def with_a_second_sum(x):
    x = x @ torch.ones(1, 16400, device=x.device)  # So that a result may take its memory.
    shifted = x - x.amax(-1, keepdim=True)
    return shifted.exp() / shifted.exp().sum(-1, keepdim=True), x / shifted.mean(-1, keepdim=True).cos().add(2)


def test_a_long_softmax_finds_its_maximum_and_its_sum_in_one_sweep(engine):
    whole = {"options": {"off": "split-reduction"}}
    (kernel,) = engine.check(lambda x: x.log_softmax(-1), long_rows(), **whole).kernels
    assert engine.language == "cpp" or kernel.source.count("for start") == 2
    engine.check(with_a_second_sum, torch.randn(3, 1), **whole)


ONE_HOT = {
    "labels": lambda at, labels, g: torch.where(at == labels, g, 0),
    "ignoring": lambda at, labels, g: torch.where((labels != 3) & (labels == at), g, 0).bfloat16().float(),
}
NOT_ONE_HOT = {
    "or": lambda at, labels, g: torch.where((at == labels) | (at == 1), g, 0),
    "one elsewhere": lambda at, labels, g: torch.where(at == labels, g, 1),
    "labels along the row": lambda at, labels, g: torch.where(at == labels.T, g, 0),
    "counting down the column": lambda at, labels, g: torch.where(at[:, None] == labels.T, g, 0),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", [*ONE_HOT, *NOT_ONE_HOT])
def test_a_one_hot_sum_is_looked_up(engine, name, dynamic):
    def fn(labels, g):
        return (ONE_HOT | NOT_ONE_HOT)[name](torch.arange(g.shape[1], device=g.device), labels, g).sum(1)

    labels = torch.tensor([0, 11, 3, -1, 12, -100, 5, 5, 8, 2, 10, 1])[:, None]
    compiled = engine.check(fn, labels, torch.randn(12, 12), dynamic=dynamic)
    assert ("one-hot-sum" in rules_fired(compiled)) == (name in ONE_HOT)


@pytest.mark.parametrize("length", [2048, 5001, 8192, 70_001])
def test_a_long_sum_of_equal_terms_is_as_accurate_as_eagers(cpp, length):
    cpp.check(lambda x: (x * 0.1).sum(1), torch.linspace(1, 2, 3)[:, None].repeat(1, length))
