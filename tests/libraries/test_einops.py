"""einops works out each pattern in cached functions, and finds its back end on first use."""

import subprocess
import sys

import pytest
import torch

import compiler_lab as lab

einops = pytest.importorskip("einops")


def attend(x, w):
    q, k = einops.rearrange(x @ w, "b n (two h d) -> two b h n d", two=2, h=2)
    scores = einops.einsum(q, k, "b h i d, b h j d -> b h i j").softmax(-1)
    token = einops.repeat(einops.reduce(scores, "b h i j -> b j", "max"), "b j -> b j d", d=x.shape[-1])
    packed, shapes = einops.pack([x, token], "b * d")
    first, second = einops.unpack(packed.sin(), shapes, "b * d")
    return einops.rearrange(first + second, "b n d -> (b n) d") / einops.parse_shape(x, "_ n _")["n"]


@pytest.mark.parametrize(("dynamic", "graphs"), [(True, 1), pytest.param(None, 2, marks=pytest.mark.slow)])
def test_sizes_stay_free(dynamic, graphs):
    fast, w = lab.compile(attend, dynamic=dynamic, fullgraph=True), torch.randn(6, 12, requires_grad=True)
    for n in range(12):
        x = torch.randn(2 + n, 15 + n, 6, requires_grad=True)
        results = [fn(x, w) for fn in (attend, fast)]  # Eager's first call fills a table that the guards read.
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(y.mean(), (x, w)) for y in results))
    report = lab.report_of(fast)
    assert report.kernels and not report.errors and len(report.graphs) == graphs, report


def test_a_size_that_does_not_divide_raises_its_own_error():
    fast = lab.compile(lambda x: einops.rearrange(x + 1, "(a b) -> a b", b=2), dynamic=True, backend="eager")
    assert fast(torch.ones(6)).shape == (3, 2)
    with pytest.raises(einops.EinopsError, match="can't divide axis of length 7"):
        fast(torch.ones(7))


@pytest.mark.slow
def test_its_first_use_may_be_in_compiled_code():
    script = """
import torch, compiler_lab as lab
from einops.layers.torch import Rearrange
from einops import rearrange
layer = Rearrange("a b -> b a")
fast = lab.compile(lambda x: layer(rearrange(x + 1, "a b -> b a")), fullgraph=True, dynamic=True, backend="eager")
assert [fast(torch.ones(n, 3)).shape[0] for n in (2, 4, 5)] == [2, 4, 5]
report = lab.report_of(fast)
assert len(report.graphs) == 1 and not report.errors, report
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
