"""What a step of decoding is made of: products of one row or a few, and attention of a few queries."""

import math
import re

import pytest
import torch
import torch.nn.functional as F

import compiler_lab as lab
from compiler_lab.runtime import triton_build
from tests.operators.compare import assert_agrees, with_gradients
from tests.support.engine import Engine, launches, rules_fired
from tests.support.products import planned, randn


def gated(x, gate, up, down):
    return x + F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def in_four_bits(x, packed, scales):
    halves = torch.stack([packed & 15, packed >> 4], -1).flatten(-2)
    return F.linear(x, (halves.to(x.dtype) - 8) * scales)


def in_eight_bits(x, weights, scales):
    return F.linear(x, weights.to(x.dtype) * scales)


@pytest.mark.parametrize("rows", [1, 3, 16])
@pytest.mark.parametrize("name", ["gated", "by columns", "four bits", "eight bits"])
def test_a_layer_of_few_rows_calls_no_library(triton, name, rows):
    x, scales = randn((rows, 264), (272, 1))
    fn, others, kernels = {
        "gated": (gated, randn((272, 264), (272, 264), (264, 272)), 2),
        "by columns": (lambda x, w, b: torch.addmm(b, x, w).relu(), randn((264, 300), (300,)), 1),
        "four bits": (in_four_bits, [torch.randint(256, (272, 132), dtype=torch.uint8), scales], 1),
        "eight bits": (in_eight_bits, [torch.randint(-128, 128, (272, 264), dtype=torch.int8), scales], 1),
    }[name]
    compiled = triton.check(fn, x, *others)
    assert not compiled.library_calls and launches(compiled) == kernels
    assert ("one-row" in rules_fired(compiled)) == (rows == 1)


@pytest.mark.parametrize("rows", [2, 13])
@pytest.mark.parametrize("name", ["siblings", "by columns", "four bits", "eight bits"])
def test_a_deep_layer_of_few_rows_and_columns_is_shared_among_programs(triton, name, rows):
    x, scales = randn((rows, 1024), (72, 1))
    fn, others = {
        "siblings": (lambda x, k, v: F.linear(x, k) * F.linear(x, v).sigmoid(), randn((72, 1024), (72, 1024))),
        "by columns": (lambda x, w, b: torch.addmm(b, x, w).softmax(-1), randn((1024, 75), (75,))),
        "four bits": (in_four_bits, [torch.randint(256, (72, 512), dtype=torch.uint8), scales]),
        "eight bits": (in_eight_bits, [torch.randint(-128, 128, (72, 1024), dtype=torch.int8), scales]),
    }[name]
    compiled = triton.check(fn, x / 32, *others)
    assert not compiled.library_calls and launches(compiled) == 2 and "split-few-rows" in rules_fired(compiled)


@pytest.mark.parametrize("by_columns", [False, True])
@pytest.mark.parametrize("counts", [[0, 1, 0, 0, 2, 1], [2, 0], [1] * 12, [0] * 11 + [3], [5, 0, 1]], ids=str)
def test_a_few_rows_look_up_their_experts(triton, counts, by_columns):
    x, w = randn((sum(counts), 64), (len(counts), 64, 40))
    ends = torch.tensor(counts).cumsum(0).int()
    fast = lab.compile(lambda x, w, ends: torch._grouped_mm(x, w if by_columns else w.mT, ends).relu())
    got = fast(*(t.to(triton.device) for t in (x, w if by_columns else w.mT.contiguous(), ends)))
    want = torch.cat([rows.double() @ own.double() for rows, own in zip(x.split(counts), w, strict=True)]).relu()
    torch.testing.assert_close(got.cpu().double(), want, atol=1e-4, rtol=2**-8)
    assert bool(triton.graphs(fast)[0].library_calls) == (sum(counts) > len(counts))


@pytest.mark.parametrize(("columns", "dtype"), [(72, torch.float16), (150, torch.bfloat16)])
def test_a_deep_product_trains_on_weights_that_are_not_aligned(triton, columns, dtype):
    """Left to save registers, ptxas 12.8 reads past the end of shared memory here."""

    def fn(x, w):
        return x.relu() / 16 @ w.mT

    x, w = (torch.randn(1 + rows * 512).to(dtype)[1:].view(rows, 512) for rows in (5, columns))
    x, w = (t.requires_grad_() for t in triton.place((x, w)))
    with torch.enable_grad():
        assert_agrees(with_gradients([x, w], x, w), fast := lab.compile(fn), fn)
    (compiled,) = triton.graphs(fast)
    product = next(kernel for kernel in compiled.kernels if "tl.dot" in kernel.body)
    assert ".minnctapersm" in triton_build.compile_kernel(product, aligned=False).assembly["ptx"]


def test_only_what_is_an_input_in_every_use_of_a_kernel_is_loaded_early():
    def layers(x, *weights):
        for w in weights:
            x = F.linear(x, w)
        return x

    plan, decisions = planned(layers, [(1, 2048), *[(2048, 2048)] * 3], dtype=torch.float32)
    (kernel,) = plan.kernels
    early, later = kernel.body.split("gdc_wait")
    assert [re.findall(r"load\((x|weights)", part) for part in (early, later)] == [["weights"], ["x"]]
    assert [decision.rule for decision in decisions].count("early-loads") == 1


def test_the_newest_keys_of_a_cache_are_computed_once():
    def append(cache, k, cos):
        return torch.cat([cache, k * cos + k.flip(-1)], 2)

    plan, _ = planned(append, [(1, 32, 400, 64), (1, 32, 1, 64), (64,)])
    assert [kernel.body.count("tl.load") for kernel in plan.kernels] == [3, 2]


def test_rows_that_vary_are_few_only_under_a_guard(triton):
    fast, (w,) = lab.compile(F.linear, dynamic=True), randn((272, 256))
    w = torch.nn.Parameter(w.to(triton.device))
    for rows in (2, 16, 700):
        x = randn((rows, 256))[0].to(triton.device)
        torch.testing.assert_close(fast(x, w), F.linear(x, w), atol=0.02, rtol=0.02)
    assert [bool(compiled.library_calls) for compiled in triton.graphs(fast)] == [False, True]


@pytest.mark.parametrize(("card", "overlaps"), [("sm_75", False), ("sm_89", False), ("sm_90", True), ("sm_100", True)])
@pytest.mark.parametrize("rows", [1, 8])
def test_a_kernel_touches_no_memory_before_the_one_before_it_has_ended(card, overlaps, rows):
    pytest.importorskip("triton")
    plan, _ = planned(lambda x, w: F.linear(x, w).relu(), [(rows, 2048), (4096, 2048)], card, torch.float16)
    for binary in triton_build.compile_all(plan.kernels):
        before, wait, _ = binary.assembly["ptx"].partition(".entry")[2].partition("griddepcontrol.wait")
        assert bool(wait) == overlaps and (not overlaps or not re.search(r"(ld|st|shared)\.global", before))


MASKS = {
    "none": lambda batch, queries, keys: None,
    "padding": lambda batch, queries, keys: (torch.arange(keys) >= torch.arange(batch)[:, None] * 3)[:, None, None],
    "bias": lambda batch, queries, keys: randn((1, 4, queries, keys))[0],
    "blind": lambda batch, queries, keys: (
        torch.tensor([0, -math.inf]).bfloat16().view(2, 1, 1, 1).repeat(1, 1, 1, keys)
    ),
}


def step(q, k, v, old_k, old_v, mask, repeats):
    k, v = torch.cat([old_k, k], 2), torch.cat([old_v, v], 2)
    whole = (x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) if repeats else x for x in (k, v))
    return F.scaled_dot_product_attention(q, *whole, mask, enable_gqa=not repeats), k, v


@pytest.mark.parametrize(
    ("mask", "queries", "repeats"),
    [("none", 1, False), ("padding", 1, True), ("bias", 3, True), ("blind", 1, True)],
)
def test_one_compile_attends_at_every_length(triton, mask, queries, repeats):
    def fn(*operands):
        return step(*operands, repeats)

    def marked(*operands):
        for x, dim in zip(operands[3:], (2, 2, 3), strict=True):
            x is None or lab.mark_dynamic(x, dim)
        return fast(*operands)

    fast = lab.compile(fn, fullgraph=True)
    for length in (9, 63, 64, 700, 2100):
        shapes = [(2, 4, queries, 16), *[(2, 2, queries, 16)] * 2, *[(2, 2, length, 16)] * 2]
        operands = [torch.randn(shape).bfloat16() for shape in shapes]
        triton.agree(marked, fn, *operands, MASKS[mask](2, queries, length + queries))
    (compiled,) = triton.graphs(fast)
    assert "split-keys" in rules_fired(compiled) and not compiled.library_calls and launches(compiled) == 3


def test_attention_that_trains_or_is_causal_keeps_the_library(triton):
    q, k = (x.to(triton.device) for x in randn((1, 2, 1, 16), (1, 2, 64, 16)))
    for trains in (False, True):
        fast = lab.compile(
            lambda q, k, causal=not trains: F.scaled_dot_product_attention(q * 2, k, k, is_causal=causal)
        )
        with torch.set_grad_enabled(trains):
            fast(q.requires_grad_(trains), k)
        (compiled,) = triton.graphs(fast)
        assert compiled.library_calls and "split-keys" not in rules_fired(compiled)


@pytest.mark.gpu
@pytest.mark.parametrize("masked", [False, True])
@torch.no_grad()
def test_lengths_that_vary_keep_away_from_cudnn(masked):
    def fn(x, mask):
        return F.scaled_dot_product_attention(x * 2, x, x, mask, is_causal=mask is None)

    def marked(x, mask):
        lab.mark_dynamic(x, 2)
        mask is None or lab.mark_dynamic(mask, [0, 1])
        return fast(x, mask)

    engine, fast = Engine("gpu"), lab.compile(fn)
    for length in (21, 32, 48, 77):
        engine.agree(
            marked, fn, *randn((2, 4, length, 64)), torch.ones(length, length).tril().bool() if masked else None
        )
    graphs = engine.graphs(fast)
    assert not any("cudnn" in name for compiled in graphs for name in compiled.library_calls)
    assert len(graphs) == 1 or torch.cuda.get_device_capability() < (9, 0)
