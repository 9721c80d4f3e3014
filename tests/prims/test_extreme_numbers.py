"""Each rule, at sizes that make it fire, under every fill of `tests/operators/extremes.py`."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import randn

import compiler_lab as lab
from compiler_lab.simplify import reductions
from tests.operators import extremes
from tests.operators.exceptions import is_excused
from tests.support.engine import rules_fired


def one_hot(x):
    at = torch.arange(x.shape[1], device=x.device)
    return torch.where(at == at[: len(x), None] * 3, x, 0).sum(1)


def labels(x):
    return torch.arange(len(x), device=x.device) * 7


# Name -> a program, the shapes of its inputs, and a rule that it must reach in one language at least.
PROGRAMS = {
    "softmax": (lambda x: x.softmax(-1), [(5, 100)], None),
    "softmax of columns": (lambda x: x.softmax(0), [(100, 70)], None),
    "long softmax": (lambda x: x.log_softmax(-1), [(2, 16388)], "odd-rows"),
    "logsumexp": (lambda x: x.logsumexp(-1), [(2, 17000)], None),
    "cross entropy": (lambda x: F.cross_entropy(x, labels(x), reduction="none"), [(6, 100)], None),
    "one hot": (one_hot, [(6, 100)], "one-hot-sum"),
    "extremes of rows": (lambda x: (x.amax(-1), *x.min(-1)), [(1, 70000)], "split-reduction"),
    "variance of rows": (lambda x: x.var(-1), [(7, 300)], "two-pass-variance"),
    "variance of columns": (lambda x: x.var(0), [(256, 70)], "split-reduction"),
    "ragged variance": (lambda x: x.var(0), [(257, 70)], "split-reduction"),
    "deviation": (lambda x: x.std(-1), [(1, 70000)], "split-reduction"),
    "layer norm": (lambda x: F.layer_norm(x, (100,)), [(7, 100)], "two-pass-variance"),
    "rms norm": (lambda x, w: F.rms_norm(x, (100,), w), [(7, 100), (100,)], None),
    "product": (lambda x: x.prod(-1), [(9, 12)], None),
    "running sum": (lambda x: x.abs().cumsum(-1), [(3, 100)], None),
    "activations": (lambda x: (F.gelu(x), F.silu(x), x.tanh(), F.gelu(x, approximate="tanh")), [(9, 64)], None),
    "quotient": (lambda x, y: x / y, [(9, 64), (64,)], None),
    "hoisted": (lambda x, y: x * y.expand(9, 64).exp(), [(9, 64), (64,)], "hoist-from-broadcast"),
    "pooling": (lambda x: (F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x.abs(), 3, 2, 1)), [(2, 3, 9, 9)], None),
}  # fmt: skip


QUICK = ["softmax", "cross entropy", "variance of rows", "variance of columns", "layer norm", "product"]
OPERATORS = {"variance": "var", "layer norm": "nn.functional.layer_norm", "product": "prod", "deviation": "std"}


def check(engine, name, dtype, differentiated):
    fn, shapes, rule = PROGRAMS[name]
    given = [x.to(engine.device, dtype).requires_grad_(differentiated) for x in map(randn, shapes)]
    fast = lab.compile(fn, options={"off": ["split-reduction"] * (rule == "odd-rows")})
    with (
        torch.set_grad_enabled(differentiated),
        mock.patch.object(reductions, "_column_chunk", lambda target, rows, length: 32 if length >= 256 else None),
    ):
        found = extremes.faults(fast, fn, given, dtype, differentiated)
    operator = next((operator for word, operator in OPERATORS.items() if word in name), "")
    assert not {fill: how for fill, how in found.items() if not is_excused(operator, fill, differentiated)}
    (compiled,) = engine.graphs(fast)
    assert rule in (None, *rules_fired(compiled)) or (rule == "odd-rows" and engine.language == "cpp")


@pytest.mark.parametrize("name", QUICK)
def test_a_sample(cpp, name):
    check(cpp, name, torch.float32, differentiated=False)


@pytest.mark.slow
@pytest.mark.parametrize("differentiated", [False, True], ids=["values", "gradients"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", PROGRAMS)
def test_every_program(engine, name, dtype, differentiated):
    check(engine, name, dtype, differentiated)


@pytest.mark.parametrize("number", [0.7, 1000.1, -1e9])
def test_a_row_of_equal_numbers_has_no_spread(engine, number):
    def fn(x, tall):
        return F.layer_norm(x, (777,)), x.var(-1), x.std(-1), tall.var(0)

    fast = lab.compile(fn)
    assert not any(y.any() for y in fast(*engine.place([torch.full(x, number) for x in ((4, 777), (700, 5))])))
    engine.graphs(fast)


@pytest.mark.parametrize("spoiled", [torch.finfo(torch.float32).min, torch.inf, torch.nan])
def test_a_long_variance_overflows_as_eagers_does(cpp, spoiled):
    x = randn(4096, 256)
    x[1::2, ::2] = spoiled
    assert "split-reduction" in rules_fired(cpp.check(lambda x: x.var(0), x))


def test_a_quantile_checks_a_fraction_that_is_a_tensor(cpp):
    fast, x = lab.compile(lambda x, q: (x * 2).quantile(q)), torch.arange(5.0)
    assert fast(x, torch.tensor([0.5])) == 4
    with pytest.raises(RuntimeError, match="must be in the range"):
        fast(x, torch.tensor([1.5]))
    assert lab.report_of(fast).kernels and not lab.report_of(fast).errors


def test_zeros_keep_eagers_signs(cpp):
    def fn(x):
        return x.relu(), x.clamp(0, 1), x.clamp(max=0), x.fmax(-x), x.view(-1, 2).sum(1), torch.special.i1(x)

    fast, x = lab.compile(fn), torch.tensor([0.0, 0.0, -0.0, -0.0] * 8)
    assert [y.signbit().tolist() for y in fast(x)] == [y.signbit().tolist() for y in fn(x)]
    cpp.graphs(fast)


@pytest.mark.parametrize("select", [torch.max, torch.min, torch.median])
def test_an_infinite_gradient_reaches_only_the_selected_element(cpp, select):
    fast, x = lab.compile(lambda x: select(x * 2)), torch.arange(5.0, requires_grad=True)
    with torch.enable_grad():
        got, want = (torch.autograd.grad(y, x, torch.tensor(torch.inf))[0] for y in (fast(x), select(x * 2)))
    assert torch.equal(got, want) and cpp.graphs(fast)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("shape", [(), (1,), (3, 1), (0, 4), (4, 0)])
def test_the_spread_of_one_number_or_none(cpp, shape):
    def fn(x):
        return x + 1, [f(x, -1, correction=n) for f in (torch.var, torch.std_mean) for n in (0, 1)], x.sum(), x.prod()

    cpp.check(fn, randn(shape))
