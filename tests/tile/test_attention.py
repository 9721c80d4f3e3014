"""Attention, however it is written, as one loop with an online softmax that skips what is hidden."""

import math
import os
import random
import re

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import compiler_lab as lab
from compiler_lab.aten.rewrites import masked_attention
from compiler_lab.fuse.steps import Group
from compiler_lab.runtime import triton_build
from tests.operators.compare import assert_agrees, assert_matches, with_gradients
from tests.support.engine import launches, listing, rules_fired
from tests.support.products import planned, randn

VARIANTS = int(os.environ.get("ATTENTION_VARIANTS", 40))
OPTIONS = {"options": {"off": ["written-attention"]}}

PRODUCTS = (
    "q @ k.mT",
    "torch.einsum('bhid,bhjd->bhij', q, k)",
    "torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).unflatten(0, q.shape[:2])",
)
SCORES = (
    "s * 0.25",
    "(s / 8).tanh() * 2",
    "s / 4 + (j - i) * torch.arange(1, s.shape[1] + 1, device=s.device)[:, None, None] / 64",
    "s.float() / 4 + bias",
)
SEEN = (
    None,
    "j <= i",
    "(j <= i + 9) & (i - j < 70)",
    "(part[i] == part[j]) | (j == 0)",
    "j < lengths[:, None, None, None]",
)
HIDING = ("s.masked_fill(~seen, -inf)", "torch.where(seen, s, -inf)", "s + torch.where(seen, 0, -inf).to(s.dtype)")
HIDING += ("s.masked_fill(~seen, torch.finfo(s.dtype).min)",)
WEIGHTS = ("s.softmax(-1)", "s.float().softmax(-1)", "s.softmax(-1) * (j % 3 > 0)", "s.sigmoid() / 8")


def variant(scores=SCORES[0], seen=None, hiding=HIDING[0], weights=WEIGHTS[0], product=PRODUCTS[0]):
    lines = [
        "i, j = torch.arange(q.shape[2], device=q.device)[:, None], torch.arange(k.shape[2], device=q.device)",
        f"s = {product}",
        f"s = {scores}",
        *([f"seen = {seen}", f"s = {hiding}"] if seen else []),
        f"return ({weights}).to(v.dtype) @ v",
    ]
    source = "\n    ".join(["def attention(q, k, v, bias, part, lengths):", *lines])
    exec(source, names := {"torch": torch, "inf": math.inf})
    return names["attention"]


def operands(queries=150, keys=200, width=16, dtype=torch.bfloat16, heads=2):
    q, k, v = (torch.randn(1, heads, length, width).to(dtype) for length in (queries, keys, keys))
    return q, k, v, torch.randn(queries, keys), torch.arange(max(queries, keys)) // 90, torch.tensor([keys // 3])


def agrees(engine, fn, given, trains):
    """Returns the kernels that have products, once no buffer is found to hold a score for each head."""
    given, fast = engine.place(given), lab.compile(fn, fullgraph=True, **OPTIONS)
    assert_agrees(with_gradients([x.requires_grad_(trains) for x in given[:3]], *given), fast, fn)
    (compiled,) = engine.graphs(fast)
    groups = [step for x in compiled.executables for step in x.plan.fused.steps if isinstance(step, Group)]
    scores = math.prod(given[0].shape[:3]) * given[1].shape[2]
    assert not compiled.library_calls and all(x.type.numel < scores for group in groups for x in group.stored)
    return [kernel for kernel in compiled.kernels if kernel.schedule.depth]


def skips(kernel):
    return bool(re.search(r"for start in .*(first|end)", kernel.body))


@pytest.mark.parametrize(
    "seen", [SEEN[2], SEEN[3], *(pytest.param(x, marks=pytest.mark.slow) for x in (SEEN[1], SEEN[4]))]
)
def test_a_forward_is_one_loop_that_skips_what_is_hidden(generating, seen):
    (kernel,) = agrees(generating, variant(SCORES[1], seen), operands(), trains=False)
    assert kernel.body.count("tl.dot(") == 2 and skips(kernel)


def test_a_backward_computes_the_scores_again_and_skips_too(generating):
    kernels = agrees(generating, variant(seen=SEEN[1]), operands(), trains=True)
    assert len(kernels) == 3 and all(map(skips, kernels))


def test_what_is_skipped_is_never_read(generating):
    q, k, v, *others = operands(64, 400)
    v[:, :, 300:] = math.nan
    fast = lab.compile(variant(seen=SEEN[1]), **OPTIONS)
    unskipped = lab.compile(variant(seen=SEEN[1]), options={"off": ["skip-hidden-blocks"]})
    given = generating.place((q, k, v, *others))
    assert fast(*given).isfinite().all() and unskipped(*given).isnan().all()


@pytest.mark.parametrize(
    "seen, hiding",
    [
        *(("j < i - 70", hiding) for hiding in (HIDING[0], *HIDING[2:])),
        ("(j <= i) & (j >= lengths[:, None, None, None] * torch.arange(2, device=j.device)[:, None, None])", HIDING[1]),
    ],
)
def test_a_row_that_sees_nothing_is_as_it_was_written(generating, seen, hiding):
    agrees(generating, variant(seen=seen, hiding=hiding), operands(), trains=True)


UNUSUAL = {
    "a mask after the softmax": lambda s, v, i, j: (s.softmax(-1) * (j <= i)) @ v,
    "weights that wait for another sum": lambda s, v, i, j: (
        (s.softmax(-1) * (j <= i) * (s / s.abs().sum(-1, True))) @ v
    ),
    "two softmaxes multiplied": lambda s, v, i, j: (s.softmax(-1) * (s / 2).softmax(-1) * 64) @ v,
    "the values on the left": lambda s, v, i, j: v.mT @ s.softmax(-1).mT,
    "a softmax down columns": lambda s, v, i, j: s.softmax(-2) @ v,
    "zeros for a row that sees nothing": lambda s, v, i, j: (
        s.masked_fill(j >= i, -math.inf).softmax(-1).masked_fill(j >= i, 0) @ v
    ),
    "its log-sum-exp too": lambda s, v, i, j: (s.softmax(-1) @ v, s.float().logsumexp(-1)),
    "some rows only": lambda s, v, i, j: ((s - (top := s.amax(-1, True)))[:, :, :9].exp() @ v, top),
    "its weights too": lambda s, v, i, j: ((weights := s.softmax(-1)) @ v, weights),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", UNUSUAL)
def test_what_is_nearly_attention(generating, name):
    def fn(q, k, v):
        i, j = torch.arange(q.shape[2], device=q.device)[:, None], torch.arange(k.shape[2], device=q.device)
        return UNUSUAL[name](q @ k.mT / 4, v, i, j)

    assert "aten.bmm" not in generating.check(fn, *operands(70, 300)[:3], **OPTIONS).library_calls[1:]


@pytest.mark.parametrize("trains", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_mask_that_is_given_to_the_library_is_skipped_too(generating, monkeypatch, trains):
    def fn(q, k, v, bias, part, lengths):
        seen = (part[: q.shape[2], None] == part) & (bias > -1) & (bias[:, :1] > -1)  # Some rows see nothing.
        return F.scaled_dot_product_attention(q, k[:, :1], v[:, :1], seen, enable_gqa=True)

    monkeypatch.setattr(masked_attention, "_LEAST_LENGTH", 0)
    assert all(map(skips, agrees(generating, fn, operands(), trains)))


def test_float32_goes_to_the_tensor_cores_in_thirds(generating):
    kernels = agrees(generating, variant(seen=SEEN[1]), operands(70, 100, 32, torch.float32), trains=True)
    assert len(kernels) == 3 and all(skips(x) and "tl.bfloat16" in x.body and "ieee" not in x.body for x in kernels)


@pytest.mark.parametrize(
    "settings",
    [
        lambda bias: {"is_causal": True},
        pytest.param(lambda bias: {"scale": 0.1}, marks=pytest.mark.slow),
        pytest.param(lambda bias: {"attn_mask": bias[:1] > 0}, marks=pytest.mark.slow),
        pytest.param(lambda bias: {"attn_mask": bias}, marks=pytest.mark.slow),
    ],
)
def test_the_librarys_float32_attention_is_generated(generating, settings):
    def fn(q, k, v, bias, *others):
        return F.scaled_dot_product_attention(q, k, v, **settings(bias))

    assert len(agrees(generating, fn, operands(70, 100, 32, torch.float32), trains=True)) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("queries", "values"), [(1e-30, 1e30), (1e30, 1e-30), (1e7, 1), (1, torch.finfo(torch.float32).max / 1e3)]
)
def test_float32_attention_holds_at_any_magnitude(generating, queries, values):
    q, k, v, *others = operands(70, 100, 32, torch.float32)
    agrees(generating, variant(), (q * queries, k, v * values, *others), trains=values < 1e31)


def test_where_tf32_is_allowed_only_huge_float32_scores_are_left_unstored(request):
    def has_thirds(length):
        plan, _ = planned(lambda q, k, v: (q @ k.mT).tanh() @ v, [(8, length, 64)] * 3, dtype=torch.float32)
        return any("middle" in kernel.body for kernel in plan.kernels)

    matmul = torch.backends.cuda.matmul
    request.addfinalizer(lambda before=matmul.fp32_precision: setattr(matmul, "fp32_precision", before))
    matmul.fp32_precision = "tf32"
    assert has_thirds(8192) and not has_thirds(1024)


@pytest.mark.parametrize("card", ["sm_80", "sm_89", "sm_100"])
def test_float32_scores_are_stored_on_cards_that_gain_nothing_by_thirds(card):
    plan, decisions = planned(
        lambda q, k, v: (q @ k.mT).tanh().softmax(-1) @ v, [(8, 512, 64)] * 3, card, torch.float32
    )
    has_thirds = any("middle" in kernel.body for kernel in plan.kernels)
    assert has_thirds == (card == "sm_80") != any("float32 needs" in x.reason for x in decisions)


def test_thirds_keep_the_largest_numbers_and_infinities(generating):
    q, k, v, *others = operands(70, 100, 32, torch.float32)
    v[0, 0, 3, :3] = torch.tensor([torch.finfo(v.dtype).max, math.inf, -math.inf])
    agrees(generating, variant(weights=WEIGHTS[3]), (q, k, v, *others), trains=False)


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float32, marks=pytest.mark.slow)])
def test_a_dropout_of_the_weights_stores_only_eagers_mask(generating, dtype):
    def fn(q, k, v):
        weights = F.dropout((q @ k.mT / 4).softmax(-1), 0.25).to(v.dtype)
        return weights @ v if dtype.itemsize == 2 else torch.einsum("bhij,bhjd->bhid", weights, v)

    def observe(each):
        torch.manual_seed(0)
        return with_gradients(leaves, *leaves)(each), torch.rand(1, device=leaves[0].device)

    leaves = [x.requires_grad_() for x in generating.place(operands(70, 100, dtype=dtype)[:3])]
    assert_matches(observe(fast := lab.compile(fn)), observe(fn), floor=4e-2 if dtype.itemsize == 2 else 1e-5)
    (compiled,) = generating.graphs(fast)
    saved = [x for x in listing(compiled, "partition").splitlines() if x.startswith("saved") and "70, 100]" in x]
    assert len(saved) == 1 and "bool[" in saved[0] and "dropped-weights" in rules_fired(compiled)


def test_a_learned_mask_gets_its_gradient(generating):
    def fn(q, k, v, bias):
        return F.scaled_dot_product_attention(q, k, v, bias.masked_fill(bias[:, :1] > 1, -math.inf))

    q, k, v, bias, *_ = operands(70, 100)
    leaves, fast = [x.requires_grad_() for x in generating.place((q, k, v, bias.bfloat16()))], lab.compile(fn)
    assert_agrees(with_gradients(leaves, *leaves), fast, fn)
    (compiled,) = generating.graphs(fast)
    saved = [line for line in listing(compiled, "partition").splitlines() if line.startswith("saved")]
    assert saved and not compiled.library_calls and not any("2, 70, 100]" in line for line in saved)


def test_a_bias_that_is_looked_up_is_stored_once_in_rows(generating):
    def fn(q, k, v, table, places):
        return F.scaled_dot_product_attention(q, k, v, table[places].permute(2, 0, 1))

    compiled = generating.check(fn, *randn(*[(3, 2, 25, 16)] * 3, (9, 2)), torch.randint(9, (25, 25)))
    (kernel,) = (x for x in compiled.kernels if x.schedule.depth)
    assert not compiled.library_calls and torch.int64 not in kernel.pointers and "25 * j + k" in kernel.body


def test_a_bias_that_is_looked_up_for_one_sequence_is_stored_once_for_all_layers(generating):
    def fn(q, k, v, table, places):
        for _ in range(2):
            q = F.scaled_dot_product_attention(q, k, v, table[places].permute(2, 0, 1))
        return q

    compiled = generating.check(fn, *randn(*[(1, 2, 70, 16)] * 3, (9, 2)), torch.randint(9, (70, 70)))
    assert not compiled.library_calls
    assert torch.int64 not in compiled.kernels[-1].pointers and compiled.kernels[-1].schedule.depth


def test_both_operands_are_normalised_along_the_contracted_axis(generating):
    def fn(x):
        q, k, v = x.permute(2, 0, 3, 4, 1)
        return (F.normalize(q, dim=-1) @ F.normalize(k, dim=-1).mT).softmax(-1) @ v

    generating.check(fn, *randn((1, 196, 3, 2, 32)))


def with_sinks(q, k, v, bias, *others):
    scores = torch.cat([q @ k.mT / 4, bias[: q.shape[1], :1, None].to(q.dtype).expand(*q.shape[:3], 1)], -1)
    return (scores - scores.amax(-1, keepdim=True).detach()).softmax(-1)[..., :-1] @ v


def with_factors(q, k, v, bias, *others):
    return torch.baddbmm(bias[:1].to(q.dtype), q[0], k[0].mT, beta=0.5, alpha=0.25).softmax(-1) @ v[0]


@pytest.mark.parametrize("trains", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("fn", [with_sinks, with_factors])
def test_other_spellings_store_no_scores(generating, fn, trains):
    agrees(generating, fn, operands(70, 100), trains)


NEARLY = {
    "no float64": (lambda s, v: s.softmax(-1) @ v, torch.float64),
    "keeps it": (lambda s, v: (w := s.softmax(-1), w @ v), torch.bfloat16),
    r"\(cumsum\) needs it": (lambda s, v: s.softmax(-1).cumsum(-1) @ v, torch.bfloat16),
}


@pytest.mark.parametrize("reason", NEARLY)
def test_scores_that_are_stored_say_why(reason):
    rest, dtype = NEARLY[reason]
    _, decisions = planned(lambda q, k, v: rest((q @ k.mT).tanh(), v), [(8, 512, 32)] * 3, dtype=dtype)
    (decision,) = (x for x in decisions if "looks like attention" in x.reason)
    assert re.search(reason, decision.reason)


def test_slight_attention_is_generated_and_leaves_rows_that_the_library_reads_quickly():
    def fn(q, k, v, cos, w):
        q, k, v = (x.view(1, 197, 12, 64).transpose(1, 2) for x in (q, k, v))
        out = F.scaled_dot_product_attention(q, k * cos + k.roll(32, -1), v)
        return out.transpose(1, 2).reshape(197, 768) @ w

    plan, _ = planned(fn, [*[(197, 768)] * 3, (197, 64), (768, 8192)])
    groups = [x for x in plan.fused.steps if isinstance(x, Group)]
    assert any(len(x.products) == 2 for x in groups)
    assert all(buffer.strides[-1] == 1 for group in groups for buffer in group.stored)


@pytest.mark.parametrize("settings", [{}, {"is_causal": True}, {"enable_gqa": True, "scale": 0.3}], ids=str)
def test_slight_attention_is_right(generating, settings):
    q, k, v = randn((1, 4, 37, 16), *[(1, 2 if "scale" in settings else 4, 45, 16)] * 2)
    compiled = generating.check(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, **settings), q, k, v)
    assert not compiled.library_calls and launches(compiled) == 1


@pytest.mark.parametrize("inside", [False, True])
def test_a_choice_of_attention_kernels_is_obeyed(generating, inside):
    def choosing(allowed, attend, q):
        with sdpa_kernel(allowed):
            return attend(q)

    def attend(q):
        return F.scaled_dot_product_attention(q, q, q) * 2

    (q,), flash, written = randn((1, 4, 37, 16)), SDPBackend.FLASH_ATTENTION, SDPBackend.MATH
    fast = lab.compile(choosing if inside else attend)
    for n, allowed in enumerate(([flash, written], [flash], [written])):
        found = fast(allowed, attend, q) if inside else choosing(allowed, fast, q)
        torch.testing.assert_close(found, choosing(allowed, attend, q), atol=0.04, rtol=0.01)
        compiled = generating.graphs(fast)[n]
        assert ("masked-attention" in rules_fired(compiled)) == (len(allowed) == 2)
        assert any("flash" in call for call in compiled.library_calls) == (allowed == [flash])


def test_written_out_attention_leaves_lengths_free(generating, monkeypatch):
    monkeypatch.setattr(masked_attention, "_LEAST_LENGTH", 64)
    fast = lab.compile(fn := F.scaled_dot_product_attention)
    for length in (70, 83, 91):
        given = [*randn(*[(1, 2, length, 16)] * 3), torch.rand(length, length) < 0.7]
        generating.agree(fast, fn, *given)
    _, compiled = generating.graphs(fast)
    assert "masked-attention" in rules_fired(compiled)


def test_the_library_takes_over_if_triton_cannot_build_a_product(generating, monkeypatch):
    def failing(kernels, build=triton_build.compile_all):
        if any("tl.dot" in kernel.body for kernel in kernels):
            raise RuntimeError("PassManager::run failed")
        return build(kernels)

    monkeypatch.setattr(triton_build, "compile_all", failing)
    fast = lab.compile(fn := lambda q, k, v: F.scaled_dot_product_attention(q, k, v).relu())
    generating.agree(fast, fn, *randn(*[(1, 2, 40, 16)] * 3))
    report = lab.report_of(fast)
    assert report.kernels and not report.errors and "could not build" in " ".join(report.notes)


def test_attention_stays_whole_before_a_narrow_projection(generating):
    def fn(x, w):
        q, k, v = x.permute(2, 0, 3, 1, 4)
        return ((q @ k.mT / 4).softmax(-1) @ v).transpose(1, 2).flatten(2) @ w

    compiled = generating.check(fn, *randn((2, 25, 3, 2, 16), (32, 32)), **OPTIONS)
    assert not compiled.library_calls and launches(compiled) == 2


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, VARIANTS))])
def test_random_variants(generating, seed):
    rng = random.Random(seed)
    fn = variant(*map(rng.choice, (SCORES, SEEN, HIDING, WEIGHTS, PRODUCTS)))
    dtypes = (torch.bfloat16, torch.float16, torch.float32)
    sizes = map(rng.choice, ((65, 128, 150), (97, 128, 300), (8, 16, 24), dtypes))
    agrees(generating, fn, operands(*sizes), trains=rng.random() < 0.5)
