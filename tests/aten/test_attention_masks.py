"""Attention that is written out keeps its values and gradients under any mask, on the kernel that PyTorch would use."""

import math
from contextlib import nullcontext

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import compiler_lab as lab
from compiler_lab.api import history_of
from compiler_lab.aten.rewrites import gpu_attention, written_attention
from tests.aten.test_attention import fired
from tests.operators.compare import assert_agrees, assert_matches, with_gradients

CUDNN, FLASH = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION
HIDDEN = {"-1e4": -1e4, "-1e9": -1e9, "-1e30": -1e30, "finfo.min": None, "-inf": -math.inf}


def written(q, k, v, mask):
    return (q @ k.mT / 4 + mask).softmax(-1) @ v


def operands(length=128, device="cpu", dtype=torch.float32):
    return [torch.randn(2, 2, length, 16, device=device, dtype=dtype, requires_grad=True) for _ in range(3)]


def left_padded(like, hidden=None):
    """In the first sample, the first 70 queries see nothing."""
    at = torch.arange(like.shape[2], device=like.device)
    seen = (at[:, None] >= at) & (at >= 70 - 70 * torch.arange(2, device=like.device)[:, None, None, None])
    return torch.where(seen, 0.0, hidden or torch.finfo(like.dtype).min).to(like.dtype)


def observer(trains, *arguments):
    return with_gradients(arguments[:3], *arguments) if trains else torch.no_grad()(lambda fn: fn(*arguments))


@pytest.fixture
def card(monkeypatch):
    """Takes the CPU for a GPU on which PyTorch chooses `card.choice`. `card.asked` has the kernels that we ask for."""

    class Card:
        choice, asked = CUDNN, []

    monkeypatch.setattr(written_attention, "_is_on_a_gpu", lambda x: True)
    monkeypatch.setattr(gpu_attention, "_able", lambda q, k, v, bias: [CUDNN] + [FLASH] * (bias is None))
    monkeypatch.setattr(gpu_attention, "_SAFE_TO_TRAIN", torch.float32)
    monkeypatch.setattr(gpu_attention, "chosen_kernel", lambda *operands: Card.choice)
    monkeypatch.setattr(gpu_attention, "sdpa_kernel", lambda backend: nullcontext(Card.asked.append(backend)))
    return Card


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("hidden", HIDDEN)
def test_rows_that_see_nothing(hidden, trains):
    leaves, fast = operands(), lab.compile(written)
    observe = observer(trains, *leaves, left_padded(leaves[0], HIDDEN[hidden]))
    # Eager's own values are the standard, since in float64 a mask of -1e9 does not round the scores away.
    assert_matches(observe(fast), observe(written), floor=2e-6)
    assert fired(fast)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("hidden", HIDDEN)
def test_rows_that_see_nothing_in_the_form_for_a_gpu(card, hidden, trains):
    leaves, fast = operands(), lab.compile(written)
    observe = observer(trains, *leaves, left_padded(leaves[0], HIDDEN[hidden]))
    assert_agrees(observe, fast, written)
    if hidden != "-1e4":
        assert_matches(observe(fast), observe(written), floor=2e-6)
    assert card.asked == [CUDNN] and not lab.report_of(fast).errors


@pytest.mark.gpu
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("length", [128, 192])
@pytest.mark.parametrize(
    ("dtype", "hidden"), [*((torch.bfloat16, x) for x in HIDDEN), (torch.float16, "-1e4"), (torch.float16, "finfo.min")]
)
def test_rows_that_see_nothing_on_a_gpu(dtype, hidden, length, trains):
    leaves, fast = operands(length, "cuda", dtype), lab.compile(written)
    assert_agrees(observer(trains, *leaves, mask := left_padded(leaves[0], HIDDEN[hidden])), fast, written)
    prefers_cudnn = torch._fused_sdp_choice(*leaves, mask) == CUDNN.value
    assert fired(fast) == (prefers_cudnn and not (trains and (length == 192 or dtype == torch.bfloat16)))


def spoil_the_mask(q, k, v, mask):
    mask[0, 0, 80, 3], mask[1, 0, 5], mask[1, 0, 9, 2] = math.nan, -math.inf, math.inf


SPOILERS = {
    "the mask": spoil_the_mask,
    "two masks added": lambda q, k, v, mask: mask[0, 0, :, 40:50].add_(torch.finfo(mask.dtype).min),
    "a query": lambda q, k, v, mask: (k[0, 0].abs_(), q[0, 0, 90].fill_(-math.inf), q[1, 1, 7, 1].fill_(math.nan)),
    "a hidden key": lambda q, k, v, mask: k[0, 0, 3, 1].fill_(math.nan),
    "a hidden value": lambda q, k, v, mask: v[0, 0, 3, 1].fill_(math.inf),
    "large scores": lambda q, k, v, mask: (q.mul_(1e6), k.mul_(1e6)),
    "large values": lambda q, k, v, mask: (q.zero_(), v.abs_().mul_(1e37)),
}


@pytest.mark.parametrize("name", SPOILERS)
def test_extreme_operands(name):
    leaves, fast = operands(), lab.compile(written)
    with torch.no_grad():
        SPOILERS[name](*leaves, mask := left_padded(leaves[0]))
    assert_agrees(observer(name != "large values", *leaves, mask), fast, written)
    assert fired(fast)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1e4, 1e15])
def test_large_scores_on_a_gpu(size):
    leaves, fast = operands(128, "cuda", torch.bfloat16), lab.compile(written)
    with torch.no_grad():
        leaves[0].mul_(size), leaves[1].mul_(size)
    assert_agrees(observer(True, *leaves, left_padded(leaves[0])), fast, written)
    assert not fired(fast)


@pytest.mark.gpu
def test_a_mask_that_is_not_finite_on_a_gpu():
    leaves = operands(128, "cuda", torch.bfloat16)
    spoil_the_mask(*leaves, mask := left_padded(leaves[0]))
    assert_agrees(observer(False, *leaves, mask), fast := lab.compile(written), written)
    assert fired(fast) == (torch._fused_sdp_choice(*leaves, mask) == CUDNN.value)


@pytest.mark.parametrize(
    ("device", "autocast"), [("cpu", False), pytest.param("cuda", True, marks=pytest.mark.gpu)], ids=["cpu", "cuda"]
)
def test_a_left_padded_llama_trains_on_eagers_gradients(device, autocast):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, attn_implementation="eager", **sizes)
    model = transformers.LlamaForCausalLM(config).to(device, torch.bfloat16 if autocast else None)
    ids, mask = torch.randint(50, (2, 128), device=device), torch.ones(2, 128, dtype=torch.long, device=device)
    mask[0, :30] = 0

    def fn(ids, mask):
        return model(ids, mask, use_cache=False).logits

    assert_agrees(with_gradients([*model.parameters()], ids, mask), fast := lab.compile(fn), fn)
    report = lab.report_of(fast)
    assert report.kernels and not report.errors and not report.fallbacks
    assert device == "cuda" or "compiler_lab.attention_backward" in report.library_calls


@pytest.mark.parametrize(
    ("choice", "length", "masked", "asked"),
    [
        (CUDNN, 128, True, [CUDNN]),
        (CUDNN, 192, True, []),
        (CUDNN, 192, False, [FLASH]),
        (FLASH, 128, False, [FLASH]),
        (SDPBackend.EFFICIENT_ATTENTION, 128, True, []),
        (SDPBackend.MATH, 128, False, []),
    ],
)
def test_the_kernel_is_pytorchs_choice_where_that_is_right_and_fast(card, choice, length, masked, asked):
    def fn(q, k, v, mask):
        return written(q, k, v, mask) if masked else (q @ k.mT / 4).softmax(-1) @ v

    card.choice, leaves, fast = choice, operands(length), lab.compile(fn)
    assert_agrees(observer(True, *leaves, left_padded(leaves[0], -1e4)), fast, fn)
    assert card.asked == asked and lab.report_of(fast).graphs and not lab.report_of(fast).errors


def test_a_mask_that_is_made_of_sizes_needs_no_more_columns(card):
    def fn(q, k, v, hidden):
        return written(q, k, v, torch.full((128, 128), torch.finfo().min).triu(1))

    assert_agrees(observer(True, *operands(), None), fast := lab.compile(fn), fn)
    assert fired(fast)  # The CPU's kernel, which stands in, refuses queries that are wider than the values.


def test_pytorch_is_asked_for_its_choice_with_proxies(monkeypatch):
    monkeypatch.setattr(written_attention, "_is_on_a_gpu", lambda x: True)
    monkeypatch.setattr(gpu_attention, "_able", lambda *operands: [FLASH])
    for backend, dynamic in ((FLASH, False), (FLASH, True), (SDPBackend.MATH, False)):
        leaves, fast = operands(), lab.compile(written, dynamic=dynamic)
        with sdpa_kernel(backend):
            assert_agrees(observer(False, *leaves, left_padded(leaves[0])), fast, written)
        assert fired(fast) == (backend == FLASH)


def test_flash_attention_that_is_switched_off_stays_off():
    def inside(*arguments):
        with sdpa_kernel(SDPBackend.MATH):
            return written(*arguments)

    leaves = operands()
    observe, outside, fast = observer(False, *leaves, left_padded(leaves[0])), lab.compile(written), lab.compile(inside)
    with sdpa_kernel(SDPBackend.MATH):
        assert_agrees(observe, outside, written)
    assert_agrees(observe, fast, inside)
    assert not fired(outside) and not fired(fast)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_known_mask_beside_dropout_keeps_eagers_draws(device, autocast):
    def fn(q, k, v):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            seen = torch.ones(128, 128, dtype=torch.bool, device=device).tril()
            return torch.nn.functional.scaled_dot_product_attention(q * 2, k, v, seen, dropout_p=0.5).float()

    leaves, fast = operands(128, device), lab.compile(fn)
    got, want = ((torch.manual_seed(0), each(*leaves))[1] for each in (fast, fn))
    assert_matches(got, want, floor=2**-6)  # A float64 run would draw other numbers.
    report = lab.report_of(fast)
    assert report.kernels and not report.errors


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bert_trains_without_the_mask_that_it_builds_only_when_compiled(device):
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(hidden_size=128, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64)
    model, ids = transformers.BertModel(config).to(device).train(), torch.randint(50, (2, 128), device=device)
    fast = lab.compile(lambda ids: model(ids, attention_mask=None)[0], backend="prims")
    with torch.autocast(device, torch.bfloat16):
        fast(ids)
    (segment,) = history_of(fast).segments
    assert segment.fx.meta["asked_if_compiling"] and not segment.compiled.errors
    assert device == "cpu" or "aten.bmm" not in segment.compiled.library_calls
