"""Long rows that do not start on the boundaries of wide accesses."""

import re
from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import randn

import compiler_lab as lab
from compiler_lab.ir.target import Target
from tests.operators.compare import assert_agrees, with_gradients
from tests.support.engine import rules_fired

ONE_PROCESSOR = replace(Target.gpu("sm_90"), processors=1)
PROGRAMS = {
    "softmax": lambda x, b: (x + b).softmax(-1) * 1e4,
    "reductions": lambda x, b: (x.argmax(-1), x.amin(-1), (x > 2).sum(-1), x.float().var(-1)),
    "scan": lambda x, b: (x > 0).cumsum(-1),
    "by row and column": lambda x, b: (x * x[..., :1] + b, x > torch.arange(x.shape[-1], device=x.device) / 9e3),
    "in place": lambda x, b: x.mul_(b).sum(-1),
}


@pytest.mark.parametrize("shape", [(8, 16385), (2, 4, 18431), (2, 20476)])
@pytest.mark.parametrize("name", PROGRAMS)
def test_no_row_takes_or_changes_a_neighbours_elements(engine, name, shape):
    x = randn(shape)
    x[..., 0], x[..., -1] = torch.arange(2 * x[..., 0].numel()).view(2, *shape[:-1]) + 5
    compiled = engine.check(PROGRAMS[name], x, randn(shape[-1]), options={"off": "split-reduction"})
    assert ("odd-rows" in rules_fired(compiled)) == (engine.language == "triton")


@pytest.mark.parametrize(("rows", "off"), [(8, []), (8, ["odd-rows"]), (7, [])])
def test_a_cross_entropy_and_its_gradient(engine, rows, off):
    x, labels = engine.place((randn(rows, 16387).bfloat16(), torch.randint(16387, (rows,))))
    labels[:3] = torch.tensor([0, 16386, -100])

    def fn(x):
        return F.cross_entropy(x.float(), labels)

    fast = lab.compile(fn, options={"off": off})
    assert_agrees(with_gradients([x.requires_grad_()], x), fast, fn)
    (compiled,) = engine.graphs(fast)
    assert ("odd-rows" in rules_fired(compiled)) == (engine.language == "triton" and rows == 8 and not off)


@pytest.mark.parametrize("stores", [False, True])
def test_many_rows_are_fetched_ahead(engine, stores):
    def fn(x):
        return x.softmax(-1) * 1e4 if stores else x.logsumexp(-1)

    rows = 1200 if engine.device == "cuda" else 8
    with mock.patch.object(Target, "gpu", lambda name: ONE_PROCESSOR) if rows == 8 else nullcontext():
        (kernel,) = engine.check(fn, randn(rows, 16387)).kernels
    assert ("num_stages=3" in kernel.source) == (engine.language == "triton")


def test_its_loads_and_stores_are_wide():
    report = lab.explain(lambda x: x.softmax(-1), target="sm_90")(randn(2048, 16387).bfloat16())
    (kernel,) = [kernel for kernel in report.kernels if kernel.language == "triton"]
    assert not report.errors and "st.global.v4" in kernel.assembly["ptx"]
    loads = re.findall(r"ld\.global.*|cp\.async\.c[ag]\..*", kernel.assembly["ptx"])
    assert loads and all(".v4.b32" in load or "], 0x10" in load for load in loads)
