"""A Python number that 16 bits cannot hold is rounded where eager's kernel rounds it, and nowhere else."""

import pytest
import torch
import torch.nn.functional as F

import compiler_lab as lab
from tests.operators.compare import attempt

# Here the difference is a whole step, so only eager's value will do. Each takes a tensor and a number.
STEPS = {
    "compare": lambda x, n: (x < n) * 1 + (x >= n) * 2 + (x == n) * 4 + (n != x) * 8,
    "compare with a tensor": lambda x, n: (x <= torch.tensor(n, device=x.device)) * 1,
    "threshold": lambda x, n: F.threshold(x, n, -1.0),
    "hardtanh": lambda x, n: F.hardtanh(x, -n, n),
    "hardshrink": F.hardshrink,
    "clamp": lambda x, n: x.clamp(-n, n),
    "clamp_min": lambda x, n: x.clamp_min(n),
    "floor_divide": lambda x, n: x // n,
    "floor_divide by a tensor": lambda x, n: x // torch.tensor(n, device=x.device),
    "truncating divide": lambda x, n: torch.div(x, n, rounding_mode="trunc"),
    "remainder": lambda x, n: x % n,
    "remainder of a number": lambda x, n: n % x,
    "fmod": torch.fmod,
    "masked_fill": lambda x, n: x.masked_fill(x > 1, n),
    "where": lambda x, n: torch.where(x > 1, x, n),
    "nan_to_num": lambda x, n: x.nan_to_num(n, n, -n),
    "pad": lambda x, n: F.pad(x, (1, 1), value=n),
    "copysign": lambda x, n: x.copysign(-n),
    "isin": lambda x, n: torch.isin(x, n) * 1,
}
# Here float64's value will do too.
SMOOTH = {
    "add": lambda x, n: x + n,
    "subtract from": lambda x, n: n - x,
    "add scaled": lambda x, n: torch.add(x, x.detach(), alpha=n),
    "add a tensor": lambda x, n: x - torch.tensor(n, device=x.device),
    "multiply": lambda x, n: x * n,
    "divide": lambda x, n: x / n,
    "pow": lambda x, n: x ** (n + 1),
    "power of": lambda x, n: n ** x.clamp(-0.5, 0.5),
    "leaky_relu": F.leaky_relu,
    "softshrink": F.softshrink,
    "elu": F.elu,
    "celu": F.celu,
    "softplus": lambda x, n: F.softplus(x, 2, n),
    "addcmul": lambda x, n: torch.addcmul(x, x.detach(), x.detach().sign().abs(), value=n),
    "huber_loss": lambda x, n: F.huber_loss(x, torch.zeros_like(x), reduction="none", delta=n),
    "smooth_l1_loss": lambda x, n: F.smooth_l1_loss(x, torch.zeros_like(x), reduction="none", beta=n),
    "xlogy": lambda x, n: torch.xlogy(x, n),
}
NO_GRADIENT = {"isin", "remainder of a number", *(name for name in STEPS if name.startswith(("compare", "floor")))}
# bfloat16 rounds the first up and float16 down, and the second the other way. float16 cannot hold the last two.
NUMBERS = [0.1, 0.7, 1e-8, 1e5]


def every_number(dtype, device):
    x = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(dtype)
    return x[(x == 0) | ((x.float().abs() > 1e-30) & (x.float().abs() < 1e30))].to(device)


def observe(fn, x, differentiated):
    """For each number, the values and the gradient."""
    with torch.set_grad_enabled(differentiated):
        results = fn(x := x.detach().requires_grad_(differentiated))
        gradients = [torch.autograd.grad(y, x, torch.ones_like(y), retain_graph=True)[0] for y in results if y.grad_fn]
    return [y.detach() for y in (*results, *gradients)]


def check(engine, names, dtype):
    x, limits, programs = every_number(dtype, engine.device), torch.finfo(dtype), STEPS | SMOOTH
    cases = [(name, n) for name in names for n in NUMBERS if torch.is_tensor(attempt(programs[name], x, n))]
    differentiated = set(names).isdisjoint(NO_GRADIENT)

    def fn(x):
        return [programs[name](x, n) for name, n in cases]

    fast, close = lab.compile(fn), {"rtol": limits.eps, "atol": limits.tiny * limits.eps, "equal_nan": True}
    found = (observe(each, given, differentiated) for each, given in ((fast, x), (fn, x), (fn, x.double())))
    for (name, n), got, want, truth in zip(cases * (1 + differentiated), *found, strict=True):
        fits = torch.isclose(got.double(), want.double(), **close)
        if name in SMOOTH:
            fits |= torch.isclose(got, truth.to(got.dtype), **close)
            fits |= (got - truth).abs() <= 2 * (want - truth).abs().nan_to_num(posinf=0)
        assert fits.all(), f"{name} with {n} gives {got[~fits][:3].tolist()}, and eager {want[~fits][:3].tolist()}"
    engine.graphs(fast)


@pytest.mark.parametrize("names", [("threshold", "hardtanh"), ("floor_divide", "truncating divide", "remainder")])
def test_those_with_a_rule_of_their_own(engine, names):
    check(engine, names, torch.bfloat16)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", [*STEPS, *SMOOTH])
def test_every_16_bit_number(engine, name, dtype):
    check(engine, [name], dtype)
