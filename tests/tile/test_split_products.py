"""Float32 products from float16 halves. Each element is judged against the sum of its terms' magnitudes."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import compiler_lab as lab
from compiler_lab.codegen import triton
from compiler_lab.simplify import split_products
from tests.operators.compare import assert_agrees, with_gradients
from tests.support.engine import listing, rules_fired
from tests.support.products import planned, randn

ROWS, DEPTH, COLUMNS = 40, 200, 24
EPSILON = torch.finfo(torch.float32).eps


@pytest.fixture
def multiply(generating):
    fast = lab.compile(lambda a, b: a @ b)

    def run(a, b):
        result = fast(*generating.place((a, b))).cpu()
        assert all(x.kernels and not x.library_calls for x in generating.graphs(fast))
        return result

    return run


def normal():
    generator = torch.Generator().manual_seed(0)
    return torch.randn(ROWS, DEPTH, generator=generator), torch.randn(DEPTH, COLUMNS, generator=generator)


def ramp(binades):
    return torch.logspace(-binades, binades, DEPTH, base=2)


def hidden_behind(large):
    def change(a, b):
        a[:, 0], b[0] = large, 0
        return a, b

    return change


HARD = {
    "normal": lambda a, b: (a, b),
    "positive": lambda a, b: (a.abs(), b.abs()),
    "rows of every scale": lambda a, b: (a * torch.logspace(-35, 30, ROWS)[:, None], b),
    "ranges that cancel": lambda a, b: (a * ramp(60), b / ramp(60)[:, None]),
    "narrower ranges that cancel": lambda a, b: (a * ramp(15), b / ramp(15)[:, None]),
    "ranges that agree": lambda a, b: (a * ramp(30), b * ramp(30)[:, None]),
    **{f"2^{n} times zero": hidden_behind(2.0**n) for n in (20, 27, 31, 36, 45, 100)},
    "subnormal": lambda a, b: (a * 1e-41, b * 1e12),
    "huge": lambda a, b: (a * 5e37, b * 1e-30),
    "sparse": lambda a, b: (a * (a > 2), b * (b > 2)),
    "zero rows": lambda a, b: (a * (a[:, :1] > 0), b * (b[:1] > 0)),
}


def test_no_element_is_less_accurate_than_float32(multiply):
    for name, change in HARD.items():
        a, b = change(*normal())
        truth, terms = a.double() @ b.double(), (a.double().abs() @ b.double().abs()).clamp(min=1e-300)
        in_order = sum(a[:, k, None] * b[k] for k in range(DEPTH))  # As a GPU's library adds.
        ours, plain = (float(((x - truth).abs() / terms).max()) / EPSILON for x in (multiply(a, b), in_order))
        assert ours <= max(plain * 1.5, 4), name


def test_what_eager_computes_exactly_is_exact(multiply):
    (a, b), chosen = normal(), torch.randperm(DEPTH)
    for x in (a, a * ramp(110) * 1e-6):
        assert torch.equal(multiply(x, torch.eye(DEPTH)[:, chosen[:COLUMNS]].contiguous()), x[:, chosen[:COLUMNS]])
    assert torch.equal(multiply(torch.eye(DEPTH)[chosen[:ROWS]], b), b[chosen[:ROWS]])
    for left, right in (
        (torch.randint(-250, 250, a.shape), torch.randint(-250, 250, b.shape)),
        (torch.randint(80_000, a.shape), torch.randint(2, b.shape)),
        (torch.randint(2049, 4000, a.shape) * torch.eye(ROWS, DEPTH).long(), torch.randint(2049, 4000, b.shape)),
    ):
        assert torch.equal(multiply(left.float(), right.float()), (left @ right).float())


def test_infinities_and_nan_go_where_eagers_do(multiply):
    a, b = normal()
    a[1, 3], a[2, 4], a[5, 5], a[6], a[7, 9], b[3, 0], b[7, 7], b[9, 9] = (
        torch.inf,
        torch.nan,
        -torch.inf,
        0,
        1e30,
        0,
        torch.inf,
        1e30,
    )
    torch.testing.assert_close(multiply(a, b), a @ b, rtol=1e-4, atol=1e-4, equal_nan=True)


def test_ordinary_numbers_never_take_the_plain_path(generating):
    """With operands that the plain path alone would read as zeros."""

    def spoiled(self, value, expression=triton._Printer.expression):
        text = expression(self, value)
        return triton.Text(f"{text.code} * 0") if "ieee" in text.code else text

    a, b = generating.place(normal())
    a[3], a[4, 7], b[:, 5] = 0, 1e-20, 1
    with mock.patch.object(triton._Printer, "expression", spoiled):
        fast = lab.compile(lambda a, b: a @ b)
        torch.testing.assert_close(fast(a, b), a @ b, rtol=1e-4, atol=1e-4)
        a[0, 0] = torch.inf
        assert not fast(a, b)[1].any()


def layer(x, w, b):
    return F.gelu(F.linear(F.layer_norm(x, x.shape[-1:]), w, b))


@pytest.mark.parametrize("chunks", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_a_layer_trains_at_odd_sizes(generating, monkeypatch, chunks):
    monkeypatch.setattr(split_products, "_chunks", lambda *given: chunks)
    leaves = [x.requires_grad_() for x in generating.place(randn((2, 35, 21), (43, 21), (43,), dtype=torch.float32))]
    fast = lab.compile(layer)
    assert_agrees(with_gradients(leaves, *leaves), fast, layer)
    (compiled,) = generating.graphs(fast)
    assert not compiled.library_calls and "f16" not in listing(compiled, "partition")


@pytest.mark.slow
@pytest.mark.parametrize("chunks", [1, 2])
def test_sizes_that_vary_share_their_kernels(generating, monkeypatch, chunks):
    def fn(x, w):
        return (x.T @ w).relu()

    monkeypatch.setattr(split_products, "_chunks", lambda *given: chunks)
    fast = lab.compile(fn, dynamic=True)
    for rows, depth, columns in ((20, 30, 40), (70, 150, 9), (2, 3, 70)):
        generating.agree(fast, fn, *randn((depth, rows), (depth, columns), dtype=torch.float32))
    (compiled,) = generating.graphs(fast)
    assert not compiled.library_calls


@pytest.mark.slow
def test_batches_and_a_reduction(generating):
    operands = randn((3, 20, 70), (3, 70, 300), (1, 300), dtype=torch.float32)
    compiled = generating.check(lambda a, b, c: torch.baddbmm(c, a, b).amin(-1), *operands)
    assert not compiled.library_calls and split_products.RULE in rules_fired(compiled)


@pytest.mark.parametrize(
    ("shapes", "card", "precision", "is_split"),
    [
        (((8192, 768), (768, 768)), "sm_90", "none", True),
        (((384, 12608), (1152, 12608)), "sm_90", "none", True),
        (((8192, 768), (768, 768)), "sm_90", "tf32", False),
        (((8192, 768), (768, 768)), "sm_89", "none", False),
        (((8192, 768), (768, 768)), "sm_100", "none", False),
        (((64, 768), (768, 768)), "sm_90", "none", False),
    ],
)
def test_it_is_split_where_that_pays(request, shapes, card, precision, is_split):
    flags = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, flags, "fp32_precision", flags.fp32_precision))
    flags.fp32_precision = precision
    _, decisions = planned(F.linear, shapes, card=card, dtype=torch.float32)
    assert any(x.rule == split_products.RULE for x in decisions) == is_split
