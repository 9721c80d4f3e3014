"""Matrix products that kernels compute, with the work before and after them."""

import re
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import compiler_lab as lab
from compiler_lab.ir.target import Target
from compiler_lab.runtime import clock, executor, tuning
from compiler_lab.tile import product_cost, search
from tests.operators.compare import assert_agrees, with_gradients
from tests.support.engine import launches, listing, rules_fired
from tests.support.products import WITHOUT_A_RIVAL, planned, randn


def mlp(x, a, b, c):
    return F.linear(F.linear(F.linear(x, a, a[:, 0]).relu(), b).tanh(), c)


def unpacked(x, packed, scales):
    halves = torch.stack([packed & 15, packed >> 4], -1).flatten(-2)
    return F.linear(x, (halves.to(x.dtype) - 8) * scales)


def packed(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


# Each has its operands and how many launches it takes. Sizes are ragged, and most need several tiles and steps.
PROGRAMS = {
    "activation": (lambda x, w, b: F.gelu(F.linear(x, w, b)), lambda: randn((70, 200), (300, 200), (300,)), 1),
    "transposed": (lambda x, w: (x.T @ w).T.contiguous() * 2, lambda: randn((130, 40), (130, 33)), 1),
    "heads": (
        lambda x, w: F.linear(x, w).view(2, 9, 4, 8).transpose(1, 2).contiguous(),
        lambda: randn((2, 9, 24), (32, 24)),
        1,
    ),
    "batches": (lambda a, b, c: torch.baddbmm(c, a, b).relu(), lambda: randn((3, 20, 70), (3, 70, 18), (1, 18)), 1),
    "one row": (lambda x, w: (x @ w).sigmoid(), lambda: randn((1, 150), (150, 90)), 1),
    "one column": (lambda x, w: (x @ w).sigmoid(), lambda: randn((90, 150), (150, 1)), 1),
    "gated pair": (lambda x, a, b: F.silu(x @ a) * (x @ b), lambda: randn((33, 140), (140, 50), (140, 50)), 1),
    "low rank": (
        lambda x, w, a, b: F.linear(x, w) + F.linear(F.linear(x, a), b) * 2,
        lambda: randn((40, 150), (100, 150), (8, 150), (100, 8)),
        1,
    ),
    "chain": (mlp, lambda: randn((2, 75, 20), (40, 20), (150, 40), (7, 150)), 1),
    "chain on the right": (lambda a, b, c: a @ (b @ c).relu(), lambda: randn((20, 70), (70, 30), (30, 90)), 1),
    "chain of a transpose": (lambda a, b, c: (a @ b).T.abs() @ c, lambda: randn((70, 20), (20, 90), (70, 9)), 1),
    "minimum of long rows": (lambda x, c: (x @ c.T).float().amin(1), lambda: randn((70, 16), (333, 16)), 1),
    "sum down columns": (lambda x, w: (x @ w).relu().float().sum(0), lambda: randn((333, 150), (150, 70)), 1),
    "softmax of short rows": (lambda x, w: (x @ w).softmax(1), lambda: randn((70, 150), (150, 100)), 1),
    "softmax of long rows": (lambda x, w: (x @ w).softmax(1), lambda: randn((70, 150), (150, 300)), 2),
    "norm after": (lambda x, w: F.layer_norm(x + x @ w, (72,)), lambda: randn((70, 72), (72, 72)), 1),
    "norm before": (lambda x, w: F.rms_norm(x, (300,)) @ w, lambda: randn((70, 300), (300, 20)), 1),
    "8 bits": (lambda x, w: F.linear(x, w.to(x.dtype) / 128), lambda: (*randn((3, 144)), packed(300, 144)), 1),
    "4 bits": (unpacked, lambda: (*randn((3, 160)), packed(300, 80), *randn((300, 1))), 1),
    "gathered rows": (lambda x, w, at: x[at % 9] @ w, lambda: (*randn((9, 70), (70, 20)), packed(50).long()), None),
    "joined operand": (lambda a, b, w: torch.cat([a, b], 1) @ w, lambda: randn((20, 9), (20, 70), (79, 20)), 1),
    "one column beside a reduction": (lambda x, w: ((x @ w) * 2, x.sum(1)), lambda: randn((20, 70), (70, 1)), 1),
    "scan after": (lambda x, w: (x @ w).float().cumsum(1), lambda: randn((20, 30), (30, 40)), 2),
}
QUICK = ("activation", "batches", "gated pair", "chain", "minimum of long rows", "softmax of long rows", "4 bits")


@pytest.mark.parametrize("name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in PROGRAMS])
def test_a_product_and_its_neighbours(generating, name):
    fn, operands, count = PROGRAMS[name]
    compiled = generating.check(fn, *operands())
    assert not compiled.library_calls
    assert ("contract(" in listing(compiled, "loops")) != name.startswith("one ")  # A vector needs no tensor cores.
    assert count in (None, launches(compiled))


@pytest.mark.parametrize(("rows", "group", "along"), [(1, 128, 1), (3, 32, 1), (3, 40, 0), (40, 128, 0), (40, 8, 1)])
def test_packed_weights_and_the_scales_of_their_groups_are_each_loaded_once(generating, rows, group, along):
    def fn(x, words, scales):
        shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=x.device)
        weights = ((words.movedim(along, 1)[..., None] >> shifts) & 15).to(x.dtype) - 8
        return F.linear(x, (weights.reshape(300, 5, group) * scales[..., None]).flatten(1))

    words = torch.randint(-(1 << 31), 1 << 31, (300, 5 * group // 8), dtype=torch.int32).movedim(1, along).contiguous()
    x, scales = randn((rows, 5 * group), (300, 5))
    (kernel,) = generating.check(fn, x, words, scales).kernels
    assert kernel.body.count("doubled(") == 2


@pytest.mark.parametrize("rows", [1, 3, 70])
@pytest.mark.parametrize("depth", [16, 32, 64, pytest.param(600, marks=pytest.mark.slow)])
def test_weights_of_four_bits_at_any_depth(generating, rows, depth):
    x, scales = randn((rows, depth), (1100, 1))
    assert not generating.check(unpacked, x, packed(1100, depth // 2), scales).library_calls


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_every_byte_is_widened_exactly_for_one_row(generating, dtype):
    weights, x = torch.arange(1024 * 32).view(1024, 32).div(32, rounding_mode="floor").to(dtype), torch.eye(32)[:1]
    (kernel,) = generating.check(lambda x, w: F.linear(x, w.to(x.dtype)), x, weights).kernels
    assert "from_a_byte(" in kernel.body


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_product_of_a_few_terms_is_pointwise_work(generating, dtype):
    given = randn((500, 3), (3, 3), (3,), dtype=dtype)
    compiled = generating.check(lambda points, turn, shift: F.linear(points.sin(), turn, shift).relu(), *given)
    assert "short-products" in rules_fired(compiled) and not any("tl.dot" in x.body for x in compiled.kernels)


def test_what_lies_past_the_end_of_an_operand_is_never_multiplied(generating):
    x, w = (
        F.pad(each, (0, 9, 0, 9), value=torch.nan)[:-9, :-9] for each in randn((20, 70), (70, 20), dtype=torch.half)
    )
    compiled = generating.check(lambda x, w: ((x.abs() + 1).log() @ w).reciprocal().clamp(-2, 2) @ w[:20], x, w)
    assert not compiled.library_calls


def test_tiles_go_in_bands_when_an_operand_leaves_the_cache(generating, monkeypatch):
    monkeypatch.setattr(product_cost, "_CACHED", 0)
    monkeypatch.setattr(product_cost, "_LEAST_BAND", 3)
    monkeypatch.setattr(product_cost, "_TILES", [(16, 16)])
    (kernel,) = generating.check(lambda x, w: (x @ w).relu(), *randn((2, 90, 20), (2, 20, 40))).kernels
    assert kernel.schedule.band == 3


def test_sizes_that_vary_share_one_kernel(generating):
    def fn(x, w):
        return (x @ w).relu()

    fast = lab.compile(fn, dynamic=True)
    for rows, depth, columns in ((20, 30, 40), (70, 150, 9), (2, 3, 70)):
        generating.agree(fast, fn, *randn((rows, depth), (depth, columns)))
    (compiled,) = generating.graphs(fast)
    assert not compiled.library_calls


def test_a_pointwise_convolution_is_one_of_them(generating):
    def fn(x, first, w, b):
        return (F.conv2d(y := F.conv2d(x, first, padding=1).sign(), w, b) + y).relu()

    off = {"off": ["windowed-products"]}
    compiled = generating.check(fn, *randn((2, 8, 5, 7), (16, 8, 3, 3), (16, 16, 1, 1), (16,)), options=off)
    assert compiled.library_calls == ["aten.convolution"] and "contract(" in listing(compiled, "loops")


def test_a_backward_has_its_products_generated_too(generating):
    leaves = [x.requires_grad_() for x in generating.place(randn((50, 20), (40, 20), (30, 40), (7, 30)))]
    fast = lab.compile(mlp)
    assert_agrees(with_gradients(leaves, *leaves), fast, mlp)
    (compiled,) = generating.graphs(fast)
    assert not compiled.library_calls and "contract(" in listing(compiled, "backward_loops")


def test_a_chain_that_mixes_rows_with_columns_goes_to_the_library(generating):
    def fn(a, b, c):
        return (a @ b).view(10, 48).relu() @ c

    compiled = generating.check(fn, *randn((20, 30), (30, 24), (48, 5)))
    assert any("do not fall into a product's rows" in decision.reason for decision in compiled.decisions)


CHOICES = {
    "a large product alone": (F.linear, ((16384, 768), (2048, 768)), False),
    "a minimum of a narrow one": (lambda x, c: (x @ c.T).amin(1), ((65536, 64), (2048, 64)), True),
    "a narrow chain": (mlp, ((1 << 18, 64), (64, 64), (64, 64), (16, 64)), True),
    "a narrow chain of odd widths": (mlp, ((1 << 18, 63), (63, 63), (63, 63), (16, 63)), None),
}


@pytest.mark.parametrize("name", CHOICES)
def test_the_estimates_choose_and_say_why(name):
    fn, shapes, generated = CHOICES[name]
    plan, decisions = planned(fn, shapes)
    (verdict,) = {x.outcome for x in decisions if x.rule == "generate-products" and x.reason.count("µs") == 2}
    assert (verdict == "rewritten") == any(kernel.schedule.depth for kernel in plan.kernels)
    assert generated in (None, verdict == "rewritten")


def test_on_an_old_card_the_library_keeps_them():
    fn, shapes, _ = CHOICES["a narrow chain"]
    plan, _ = planned(fn, shapes, "sm_75")
    assert not any(kernel.schedule.depth for kernel in plan.kernels)


@pytest.mark.parametrize("card", ["sm_80", *(pytest.param(x, marks=pytest.mark.slow) for x in ("sm_89", "sm_100"))])
def test_a_preview_builds_them_for_other_cards(cpp, card):
    x, centres = randn((16384, 32), (512, 32))
    report = lab.explain(lambda x, c: (x @ c.T).amin(1), target=card)(x, centres)
    assert not report.errors
    assert any("tl.dot" in kernel.source and "mma" in kernel.assembly["ptx"] for kernel in report.kernels)


def test_no_descriptor_of_an_operand_is_a_64_bit_sum():
    """ptxas 12.8 assembles this kernel wrongly if one is. On a GPU, "chain of a transpose" checks its values."""
    with mock.patch.object(Target, "gpu", lambda name, gpu=Target.gpu: replace(gpu(name), **WITHOUT_A_RIVAL)):
        (kernel,) = planned(PROGRAMS["chain of a transpose"][0], ((70, 20), (20, 90), (70, 9)))[0].kernels
    ptx = kernel.assembly["ptx"]
    descriptors = set(re.findall(r"%rd\d+", " ".join(re.findall(r"wgmma\.mma_async.*", ptx))))
    assert len(descriptors) > 8 and descriptors.isdisjoint(re.findall(r"(?:add\.s|or\.b)64\s+(%rd\d+)", ptx))


def test_no_product_is_left_reading_registers_that_the_next_step_fills():
    (kernel,) = planned(lambda x, w: F.linear(x, w * w), ((8, 8192), (14336, 8192)))[0].kernels
    ptx = kernel.assembly["ptx"]
    assert re.search(r"wgmma\.mma_async\S* \{[^}]*\}, \{", ptx) and "for start in" in kernel.source
    assert set(re.findall(r"wgmma\.wait_group\S* (\d+)", ptx)) == {"0"}


@pytest.fixture
def searching(generating, tmp_path, monkeypatch):
    monkeypatch.setenv("COMPILER_LAB_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(search, "_MOST_ROUNDS", 1)
    monkeypatch.setattr(search, "neighbours", lambda loop, schedule, target: [replace(schedule, depth=16)])
    times = iter([5.0, 1.0])
    monkeypatch.setattr(clock, "sample", lambda action, device: (next(times), 0.0))
    return lambda: generating.check(lambda x, w: (x @ w).relu(), *randn((20, 40), (40, 20)), mode="max-autotune")


def test_the_search_turns_the_depth(searching):
    (kernel,) = searching().kernels
    assert kernel.schedule.depth == 16 and "for start in" in kernel.source


def test_a_candidate_that_disagrees_sends_the_product_back_to_the_library(searching, monkeypatch):
    def spoiled(kernels, devices, build=executor.build_triton):
        for kernel in (x for x in kernels if x.schedule.depth == 16):
            kernel.text = tuple(replace(x, text=x.text.replace("range(0, 40", "range(16, 40")) for x in kernel.text)
        return build(kernels, devices)

    monkeypatch.setattr(executor, "build_triton", spoiled)
    compiled = searching()
    assert compiled.library_calls == ["aten.mm"] and any("disagree" in x.reason for x in compiled.decisions)


def test_a_search_that_runs_out_of_memory_does_too(searching):
    with mock.patch.object(tuning, "_measure", side_effect=torch.OutOfMemoryError):
        compiled = searching()
    assert compiled.library_calls == ["aten.mm"] and any("too little memory" in x.reason for x in compiled.decisions)


def test_the_card_decides_how_far_ahead_a_product_fetches():
    def stages(card):
        with mock.patch.object(Target, "gpu", lambda name, gpu=Target.gpu: replace(gpu(name), library_products=1e-6)):
            (kernel,) = planned(lambda x, w: (x @ w).relu(), ((4096, 4096), (4096, 4096)), card=card)[0].kernels
        return kernel.schedule.stages * kernel.schedule.depth * sum(kernel.schedule.blocks) * 2

    assert stages("sm_89") <= 99 << 10 < stages("sm_90") <= 227 << 10
