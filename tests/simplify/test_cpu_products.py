"""Which library multiplies matrices on the CPU, and which way round."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import compiler_lab as lab
from compiler_lab.ir.target import Target
from tests.operators.compare import assert_agrees, with_gradients
from tests.support.engine import rules_fired

ONEDNN = "mkldnn._linear_pointwise"
needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this PyTorch has no oneDNN")


@pytest.fixture
def processor(monkeypatch):
    """Compile as if for another processor. Both libraries run on any."""
    of = Target.of
    return lambda **traits: monkeypatch.setattr(Target, "of", lambda device: replace(of(device), **traits))


@pytest.mark.parametrize(("rows", "transposed"), [(1, False), (3, True), (48, True), (197, False), (1024, False)])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_product_of_few_rows_is_computed_as_its_transpose(cpp, processor, rows, transposed, dynamic):
    processor(has_slow_blas=True, has_intel_blas=False)

    def fn(x, w, b):
        hidden = F.linear(x, w, b).relu()
        return hidden, F.linear(hidden, w), torch.addmm(x, hidden, w)

    compiled = cpp.check(fn, torch.randn(rows, 768), torch.randn(768, 768) / 30, torch.randn(768), dynamic=dynamic)
    assert ("weights-first" in rules_fired(compiled)) == transposed


@pytest.mark.parametrize("rows", [2, 7, 8, 48, 63, 256])
@pytest.mark.parametrize("is_a_linear_layer", [False, True])
def test_on_intel_only_a_linear_layer_of_8_to_48_rows_is_transposed(cpp, processor, rows, is_a_linear_layer):
    processor(has_slow_blas=False, has_intel_blas=True)
    fn = F.linear if is_a_linear_layer else lambda x, w, b: torch.addmm(b, x, w)
    operands = torch.randn(rows, 768), torch.randn(768, 768) / 30, torch.randn(768)
    compiled = cpp.check(lambda *args: fn(*args).relu(), *operands)
    assert ("weights-first" in rules_fired(compiled)) == (is_a_linear_layer and rows in (8, 48))


# Each takes x [130, 512], w [520, 512] and b [520].
LARGE = {
    "linear": F.linear,
    "no bias": lambda x, w, b: F.linear(x, w),
    "weights by rows": lambda x, w, b: x @ w.T.contiguous(),
    "first by columns": lambda x, w, b: x.T.contiguous().T @ w.T,
    "slices": lambda x, w, b: F.linear(x[1:, 1:], w[2:, :-1], b[2:]),
    "every other": lambda x, w, b: F.linear(torch.cat([x, x], 1)[:, ::2], w, b.repeat(2)[::2]),
    "repeated row": lambda x, w, b: F.linear(x[:1].expand(130, -1), w, b[:1].expand(520)),
    "added matrix": lambda x, w, b: torch.addmm(x[:, :1] * b, x, w.T),
    "added column": lambda x, w, b: torch.addmm(x[:, :1], x, w.T),
    "added number": lambda x, w, b: torch.addmm(b[0], x, w.T),
    "not finite": lambda x, w, b: F.linear(torch.where(x > 3.5, torch.inf, x), w, b.log()),
}


def operands(dtype=torch.float32):
    return torch.randn(130, 512, dtype=dtype), torch.randn(520, 512, dtype=dtype) / 20, torch.randn(520, dtype=dtype)


@needs_onednn
@pytest.mark.parametrize("name", LARGE)
def test_onednn_takes_large_products_where_mkl_is_slow(cpp, processor, name):
    processor(has_slow_blas=True)
    compiled = cpp.check(lambda *args: LARGE[name](*args) * 2, *operands())
    assert compiled.library_calls == [ONEDNN] and "onednn-products" in rules_fired(compiled)


@pytest.mark.parametrize("why", ["quick MKL", "small", "float64", "scaled", "rule off", "oneDNN off"])
def test_other_products_stay_with_mkl(cpp, processor, monkeypatch, why):
    def fn(x, w, b):
        return (torch.addmm(b, x, w.T, alpha=2) if why == "scaled" else F.linear(x, w, b)).relu()

    processor(has_slow_blas=why != "quick MKL")
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", why != "oneDNN off")
    x, w, b = operands(torch.float64 if why == "float64" else torch.float32)
    options = {"off": ["bias-in-passing"] + ["onednn-products"] * (why == "rule off")}
    compiled = cpp.check(fn, x[:20] if why == "small" else x, w, b, options=options)
    assert compiled.library_calls == ["aten.addmm"]


@needs_onednn
def test_sizes_found_in_the_data_may_come_to_zero(cpp, processor):
    processor(has_slow_blas=True)
    layer = nn.Linear(2048, 2048)

    def fn(x):
        kept = x[x[:, 0] > 0]
        return layer(kept).relu(), kept.T @ kept

    fast, x = lab.compile(fn, fullgraph=True), torch.rand(130, 2048) / 10
    for rows in (130, 1, 0):
        cpp.agree(fast, fn, torch.cat([x[:rows], -x[rows:]]))
    (compiled,) = cpp.graphs(fast, ["aten.nonzero"])
    assert compiled.library_calls == [ONEDNN, "aten.mm"]


MODELS = {
    "linear": (lambda: nn.Sequential(nn.Linear(512, 520), nn.Tanh(), nn.Linear(520, 512)), (512,), 130),
    "convolution": (lambda: nn.Sequential(nn.Conv2d(512, 520, 1), nn.Tanh(), nn.Conv2d(520, 512, 1)), (512, 5, 7), 4),
}


@needs_onednn
@pytest.mark.parametrize("how", ["static", "dynamic", "rule off"])
@pytest.mark.parametrize("name", MODELS)
def test_gradients_through_onednn_are_eagers(processor, name, how):
    processor(has_slow_blas=True)
    build, shape, batch = MODELS[name]
    model = build()
    fast = lab.compile(model, dynamic=how == "dynamic", options={"off": ["onednn-products"] * (how == "rule off")})
    for size in (batch, 3) if how == "dynamic" else (batch,):
        x = torch.randn(size, *shape, requires_grad=True)
        assert_agrees(with_gradients([x, *model.parameters()], x), fast, model)
    report = lab.report_of(fast)
    assert report.kernels and len(report.graphs) == 1 and not report.errors
    # The gradients of the weights sum over the batch, so they stay with MKL if that varies.
    assert report.library_calls.count(ONEDNN) == {"static": 6, "dynamic": 4, "rule off": 0}[how]


@pytest.mark.parametrize(("after", "call"), [(torch.tanh, "aten.mm"), (lambda y: y.mT @ y.sin(), "aten.addmm")])
def test_a_bias_is_added_by_the_kernel_that_reads_the_product(cpp, after, call):
    given = torch.randn(300, 8), torch.randn(128, 8), torch.randn(128)
    compiled = cpp.check(lambda x, w, b: after(F.linear(x, w, b)), *given)
    assert compiled.library_calls[0] == call
