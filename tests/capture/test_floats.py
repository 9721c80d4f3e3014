"""A float that keeps changing is an input of the graph, wherever a tensor in its place means the same."""

import math

import pytest
import torch
import torch.nn.functional as F

import compiler_lab as lab
from tests.capture.support import compiled, graphs, reasons

USES = {
    "operators": lambda x, y, s: (x * s + s - x / s) * (x > s) + s / y,
    "derived": lambda x, y, s: x * (1 - s) + y / math.sqrt(s),
    "functions": lambda x, y, s: torch.div(torch.mul(x, s), s).sub(s).add(s) * x.le(s),
    "in place": lambda x, y, s: x.mul_(s).add_(y, alpha=1 - s).sub_(y, alpha=s).div_(s),
    "alpha": lambda x, y, s: torch.add(x, y, alpha=s) + x.sub(y, alpha=-s),
    "value": lambda x, y, s: torch.addcmul(x, y, y, value=s) + x.addcdiv_(x, y, value=-s),
    "lerp": lambda x, y, s: torch.lerp(x, y, s) + x.lerp_(y, weight=s),
    "power": lambda x, y, s: y**s + y.pow(s),
    "bounds": lambda x, y, s: x.clamp(0, s) + torch.clamp(x, min=-s) + F.relu(x).clamp_max(s) + y.clamp_(-s, s),
    "masks": lambda x, y, s: x.masked_fill(y > 1, s) + torch.where(y > 1, x, s),
    "slope": lambda x, y, s: F.leaky_relu(x, s) + torch.nn.LeakyReLU(s)(x),
    "lists": lambda x, y, s: (torch._foreach_lerp_([x], [y], s), torch._foreach_mul([x, y], s)),
    "filled": lambda x, y, s: x * torch.tensor(s) + torch.full((6,), s) + torch.full_like(x, s) + x.new_full((6,), s),
}
VALUES = (0.3, 0.7, 1.25, 0.11, 2.0, 1.0, 0.9)


def operands(dtype, grad=False):
    torch.manual_seed(1)
    leaves = [torch.randn(4, 6).to(dtype), (torch.rand(4, 6) + 0.5).to(dtype)]
    return [leaf.requires_grad_(grad) for leaf in leaves]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("use", USES)
def test_a_changing_float_costs_one_recompile(use, dtype):
    fast, loose = compiled(USES[use]), {"atol": 0.1, "rtol": 0.05} if dtype == torch.bfloat16 else {}
    for value in VALUES:
        mine, theirs = operands(dtype), operands(dtype)
        torch.testing.assert_close((fast(*mine, value), mine), (USES[use](*theirs, value), theirs), **loose)
    assert len(graphs(fast)) == 2 and not reasons(fast)


@pytest.mark.parametrize("use", sorted(set(USES) - {"value", "lists"}))
def test_kernels_and_gradients_with_a_changing_float(use):
    def step(fn, value):
        leaves = operands(torch.float32, grad=True)
        result = fn(*(leaf * 1 for leaf in leaves), value)
        return result, torch.autograd.grad(result.sum(), leaves, allow_unused=True)

    fast = lab.compile(USES[use], dynamic=True)
    for value in VALUES:
        torch.testing.assert_close(step(fast, value), step(USES[use], value))
    assert len(graphs(fast)) == 1 and lab.report_of(fast).kernels and not lab.report_of(fast).notes


def test_integers_are_promoted_as_by_a_number():
    def fn(ids, s):
        return ids * s, ids > s, ids.sum() / s

    fast = compiled(fn)
    for value in VALUES:
        torch.testing.assert_close(fast(torch.arange(4), value), fn(torch.arange(4), value))
    assert len(graphs(fast)) == 2


@pytest.mark.parametrize("value", [1e300, -1e5, math.inf, math.nan, 0.5, 0.0, -0.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x, s: x * s,
        lambda x, s: x**s,
        lambda x, s: x.clamp(max=s),
        lambda x, s: x.masked_fill(x > 1, s),
        lambda x, s: x.add(x, alpha=s),
        lambda x, s: x + torch.tensor(s),
    ],
)
def test_an_extreme_value_gives_what_eager_gives_or_raises(fn, dtype, value):
    def outcome(fn):
        try:
            return fn(x, value)
        except RuntimeError:
            return None

    x, fast = torch.tensor([-math.inf, -0.0, 0.5, 3.0], dtype=dtype), compiled(fn)
    fast(x, 1.5), fast(x, 2.5)
    torch.testing.assert_close(outcome(fast), outcome(fn), equal_nan=True)
    assert graphs(fast)


def test_a_setting_that_takes_no_tensor_is_fixed():
    fast, x = compiled(lambda x, eps: F.layer_norm(x, (6,), eps=eps)), torch.randn(4, 6)
    for value in VALUES[:3]:
        torch.testing.assert_close(fast(x, value), F.layer_norm(x, (6,), eps=value))
    assert len(graphs(fast)) == 3


def test_a_custom_operator_keeps_its_float_whatever_its_name():
    @torch.library.custom_op("floats::mul", mutates_args=())
    def mul(x: torch.Tensor, s: float) -> torch.Tensor:
        return x * 2 + s

    mul.register_fake(lambda x, s: torch.empty_like(x))
    fast, x = compiled(lambda x, s: torch.ops.floats.mul(x, s)), torch.ones(3, dtype=torch.bfloat16)
    assert [fast(x, value)[0].item() for value in (1.0, 2.0, 3.0)] == [3, 4, 5]
    assert len(graphs(fast)) == 3


def test_a_float_from_a_tensor_takes_the_same_forms():
    def fn(x, y):
        rate = y.mean().item()
        return x.add(y, alpha=-rate).lerp(y, rate).clamp(0, rate) + torch.full_like(x, rate)

    fast = compiled(fn, fullgraph=True)
    torch.testing.assert_close(fast(*operands(torch.float32)), fn(*operands(torch.float32)))
    assert len(graphs(fast)) == 1
