"""Products whose operands TMA fetches, and grids whose programs each take several tiles."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import compiler_lab as lab
from compiler_lab.runtime import triton_build
from compiler_lab.tile import product_cost
from tests.support.products import planned, randn


@pytest.fixture
def by_tma(monkeypatch):
    def ranked(loop, target, plain=product_cost.ranked):
        tiles = {"blocks": (32, 32), "depth": 32, "warps": 4, "loads": "tma", "programs": 3}
        return {replace(schedule, **tiles): time for schedule, time in plain(loop, target).items()}

    monkeypatch.setattr(product_cost, "ranked", ranked)


PROGRAMS = {
    "ragged": (lambda x, w: F.linear(x, w).relu(), [(70, 104), (90, 104)], 2),
    "transposed": (lambda x, w: (x.T @ w) * 2, [(100, 72), (100, 40)], 2),
    "a batch of slices": (lambda x, w: (x[1:, :, 8:] @ w).abs(), [(3, 50, 80), (2, 72, 48)], 2),
    "rows that are not aligned": (lambda x, w: (x @ w).relu(), [(70, 75), (75, 40)], 1),
    "a computed operand": (lambda x, w: (x.relu() @ w).relu(), [(70, 104), (104, 24)], 1),
    "a reduction": (lambda x, w: (x @ w).amax(1), [(70, 104), (104, 304)], 2),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_what_lies_in_aligned_rows_is_fetched(generating, by_tma, name):
    fn, shapes, descriptors = PROGRAMS[name]
    (kernel,) = (x for x in generating.check(fn, *randn(*shapes)).kernels if x.schedule.depth)
    assert kernel.body.count("make_tensor_descriptor") == descriptors and kernel.programs <= 3


def test_halves_of_float32_are_fetched(generating, by_tma):
    compiled = generating.check(lambda x, w: x @ w, torch.randn(70, 300), torch.randn(300, 50))
    assert any(kernel.body.count("make_tensor_descriptor") == 4 for kernel in compiled.kernels)


def test_an_address_that_is_not_aligned_gets_ordinary_loads(generating, by_tma):
    fn, (x, w) = PROGRAMS["ragged"][0], randn((70, 104), (90, 104))
    generating.agree(fast := lab.compile(fn), fn, x, w)
    (kernel,) = generating.graphs(fast)[0].kernels
    assert [triton_build.compile_kernel(kernel, x).workspace_bytes > 0 for x in (True, False)] == [True, False]
    if generating.name == "gpu":
        generating.agree(fast, fn, torch.cat([x[0, :1], x.flatten()])[1:].view_as(x), w)
        assert len(generating.graphs(fast)) == 1


@pytest.mark.parametrize("card, loads", [("sm_90", "tma"), ("sm_80", "plain"), ("sm_120", "plain")])
def test_only_the_card_that_was_timed_is_given_it(card, loads):
    plan, _ = planned(F.linear, [(8192, 2048), (4096, 2048)], card, torch.float32)
    assert {kernel.schedule.loads for kernel in plan.kernels if kernel.schedule.depth} <= {loads}
    assert any(kernel.without_tma for kernel in plan.kernels) == (loads == "tma")
