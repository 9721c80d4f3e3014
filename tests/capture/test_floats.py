"""A float that keeps changing is an input of the graph, wherever a tensor in its place means the same."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import compiler_lab as lab
from tests.capture.support import compiled, graphs, reasons
from tests.programs import cases

USES = {
    "operators": lambda x, y, s: (x * s + s - x / s) * (x > s) + s / y,
    "derived": lambda x, y, s: x * (1 - s) + y / math.sqrt(s),
    "functions": lambda x, y, s: torch.div(torch.mul(x, s), s).sub(s).add(s) * x.le(s),
    "in place": lambda x, y, s: x.mul_(s).add_(y, alpha=1 - s).sub_(y, alpha=s).div_(s),
    "alpha": lambda x, y, s: torch.add(x, y, alpha=s) + x.sub(y, alpha=-s),
    "value": lambda x, y, s: torch.addcmul(x, y, y, value=s) + x.addcdiv_(x, y, value=-s),
    "lerp": lambda x, y, s: torch.lerp(x, y, s) + x.lerp_(y, weight=s),
    "power": lambda x, y, s: y**s + y.pow(s),
    "base": lambda x, y, s: s ** x.float() + x.float().add(y.bfloat16(), alpha=s),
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


def batch_norm(x, y, s, training):
    means, variances = torch.zeros_like(y[0]).detach(), y[1].detach().clone()
    return F.batch_norm(x, means, variances, y[2], y[3], training, s, s / 9) + means * variances


SETTINGS = {
    "dropout": lambda x, y, s: F.dropout(x.t(), s) * F.dropout(y.t(), s, training=False) + torch.rand_like(x).t(),
    "in place": lambda x, y, s: F.dropout(x * y, s, inplace=True),
    "channels": lambda x, y, s: F.dropout1d(x.view(2, 4, 3), s) * x.new_empty(2, 1, 1).bernoulli_(1 - s),
    "layer_norm": lambda x, y, s: F.layer_norm(x.t(), (4,), y[:, 0], y[:, 1], s),
    "rms_norm": lambda x, y, s: F.rms_norm(x, (6,), y[0], eps=s) + F.normalize(x, eps=s * 4),
    "group_norm": lambda x, y, s: F.group_norm(x.view(2, 4, 3), 2, y[:, 0], y[:, 1], s),
    "batch_norm": lambda x, y, s: batch_norm(x, y, s, True) + batch_norm(x, y, s, False),
    "activations": lambda x, y, s: F.elu(x, s) + F.softplus(x, s, 0.5) + F.softplus(y, beta=s),
    "distances": lambda x, y, s: F.huber_loss(x, y, "none", s) + F.smooth_l1_loss(x, y, beta=s),
    "smoothing": lambda x, y, s: F.cross_entropy(x, torch.tensor([1, -100, 5, 0]), y[0].detach(), label_smoothing=s),
    "numpy": lambda x, y, s: x * (n := np.cos(s) / 2) + (1 - n) * y.clamp(max=np.float32(n)) * (2 if n > 0 else 3),
}


@pytest.mark.parametrize(
    ("backend", "dtype", "dynamic"),
    [("lab", torch.float32, None), ("eager", torch.float64, True), ("eager", torch.bfloat16, None)],
)
@pytest.mark.parametrize("use", SETTINGS)
def test_a_setting_that_changes_is_an_input(use, backend, dtype, dynamic):
    def step(fn, value):
        leaves = operands(dtype, grad=True)
        result = fn(*leaves, value)
        return result, result.stride(), torch.autograd.grad(result.square().sum(), leaves, allow_unused=True)

    fast = compiled(SETTINGS[use], backend=backend, dynamic=dynamic, fullgraph=True)
    loose = {"atol": 0.2, "rtol": 0.05} if dtype == torch.bfloat16 else {}
    for value in (0.3, 0.7, 0.11, 0.5):
        value = np.float64(value) if use == "numpy" and not dynamic else value
        torch.testing.assert_close(step(fast, value), step(SETTINGS[use], value), **loose)
    report = lab.report_of(fast)
    assert [graph.calls for graph in graphs(fast)] == ([4] if dynamic else [1, 3])
    assert not report.notes and not report.fallbacks and (report.kernels or backend == "eager")


def test_a_batch_norms_buffers_follow_a_changing_momentum():
    eager, model = torch.nn.BatchNorm1d(6, momentum=None), torch.nn.BatchNorm1d(6, momentum=None)
    fast = lab.compile(model, fullgraph=True)
    for n in range(1, 5):
        eager.momentum, eager.eps = model.momentum, model.eps = 1 / (n + 1), 0.1**n
        x = torch.randn(4, 6)
        torch.testing.assert_close((fast(x), fast.state_dict()), (eager(x), eager.state_dict()))
    assert [graph.calls for graph in graphs(fast)] == [1, 3] and graphs(fast)[1].compiled.kernels


@pytest.mark.parametrize("p", [0.0, 1.0, 1.5])
def test_a_dropout_at_its_ends(p):
    fast, x = compiled(lambda x, p: F.dropout(x, p)), torch.ones(5)
    fast(x, 0.2), fast(x, 0.3)
    assert cases.same(cases.outcome(fast, x, p), cases.outcome(F.dropout, x, p)) is None
    assert (fast(x, 0.0) is x) and graphs(fast)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_changing_dropout_draws_eagers_numbers_on_a_gpu(dtype):
    fast, x = lab.compile(lambda x, p: F.dropout(x, p)), torch.ones(64, 64, dtype=dtype, device="cuda")
    for p in (0.1, 0.2, 0.3, 0.4, 0.5):
        torch.testing.assert_close(*((torch.manual_seed(0), fn(x, p))[1] for fn in (fast, F.dropout)))
    assert len(graphs(fast)) == 2


def test_any_other_setting_is_fixed_for_two_values_and_then_runs_between_graphs():
    def fn(x, bound):
        return F.hardshrink(x.sin(), bound).cos()

    fast, x = compiled(fn, fullgraph=True), torch.randn(4, 6)
    for n in range(1, 13):
        torch.testing.assert_close(fast(x, n / 13), fn(x, n / 13))
    assert [graph.calls for graph in graphs(fast)] == [1, 1, 10, 10]
    assert "hardshrink ran between two graphs" in lab.report_of(fast).notes[0]


def test_a_custom_operator_keeps_its_float_whatever_its_name():
    @torch.library.custom_op("floats::mul", mutates_args=())
    def mul(x: torch.Tensor, s: float) -> torch.Tensor:
        return x * 2 + s

    mul.register_fake(lambda x, s: torch.empty_like(x))
    fast, x = compiled(lambda x, s: torch.ops.floats.mul(x, s)), torch.ones(3, dtype=torch.bfloat16)
    assert [fast(x, value)[0].item() for value in (1.0, 2.0, 3.0)] == [3, 4, 5]
    assert len(graphs(fast)) == 2  # The third value runs between graphs.


def test_a_float_from_a_tensor_takes_the_same_forms():
    def fn(x, y):
        rate = y.mean().item()
        return x.add(y, alpha=-rate).lerp(y, rate).clamp(0, rate) + torch.full_like(x, rate)

    fast = compiled(fn, fullgraph=True)
    torch.testing.assert_close(fast(*operands(torch.float32)), fn(*operands(torch.float32)))
    assert len(graphs(fast)) == 1
