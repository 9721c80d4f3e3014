"""`flex_attention` and `create_block_mask` are captured with their score and mask functions."""

import pytest
import torch
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import AuxRequest, and_masks, create_block_mask, flex_attention

import compiler_lab as lab
from compiler_lab.capture.semantics import flex_attention as captured
from compiler_lab.fuse.steps import Group
from tests.operators.compare import assert_agrees, with_gradients
from tests.support.engine import Engine

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
CPP = Engine("cpp")


@pytest.fixture(autouse=True)
def without_dynamo(monkeypatch):
    monkeypatch.setattr(flex, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)


def heads(queries=40, keys=56, batch=2, counts=(4, 4), dtype=torch.float32):
    shapes = [(queries, counts[0]), (keys, counts[1]), (keys, counts[1])]
    return [torch.randn(batch, *shape, 16).to(dtype).transpose(1, 2) for shape in shapes]


def causal(b, h, i, j):
    return i >= j


def stored(compiled):
    steps = (step for each in compiled.executables for step in each.plan.fused.steps)
    return [x.type.numel for step in steps for x in (step.stored if isinstance(step, Group) else step.writes)]


SLOPES, TABLE, PART = torch.rand(4), torch.randn(4, 96), torch.arange(56) // 20
SCORES = {
    "none": None,
    "slopes": lambda score, b, h, i, j: score + SLOPES[h] * (j - i),
    "capped": lambda score, b, h, i, j: (score / 3).tanh() * 3,
    "a table": lambda score, b, h, i, j: score + TABLE[h, i - j + 55] + TABLE[h][j] * TABLE[0, i],
    "a whole row": lambda score, b, h, i, j: score * TABLE[h].abs().mean(),
}
MASKS = {
    "causal": causal,
    "parts": and_masks(causal, lambda b, h, i, j: PART[i] == PART[j]),
    "rows that see nothing": lambda b, h, i, j: i - 5 > j + h + b,
}


@pytest.mark.parametrize("name", SCORES)
def test_a_score_function(name):
    CPP.check(lambda q, k, v: flex_attention(q, k, v, SCORES[name], scale=0.3), *heads())


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_with_grouped_heads_and_the_statistics(name):
    def attend(q, k, v):
        out, extra = flex_attention(q, k, v, block_mask=mask, enable_gqa=True, return_aux=AuxRequest(lse=True))
        return out, extra.lse

    mask = create_block_mask(MASKS[name], 2, 4, 40, 56, device="cpu")
    CPP.check(attend, *heads(counts=(4, 2)))


def test_the_mask_may_be_made_inside_at_any_length():
    def attend(q, k, v):
        return flex_attention(q, k, v, block_mask=create_block_mask(causal, None, None, q.shape[2], k.shape[2], "cpu"))

    fast = lab.compile(attend, fullgraph=True)
    for lengths in ((40, 56), (33, 20), (70, 90)):
        CPP.agree(fast, attend, *heads(*lengths))
    assert CPP.graphs(fast)


def test_a_cpu_never_holds_all_the_scores(monkeypatch):
    monkeypatch.setattr(captured, "_MOST_SCORES", 0)
    compiled = CPP.check(lambda q, k, v: flex_attention(q, k, v, SCORES["capped"]), *heads(300, 200))
    assert max(stored(compiled)) < 2 * 4 * 300 * 200 / 8


def test_an_index_out_of_range_raises_as_in_eager():
    fast = lab.compile(lambda q, k, v: flex_attention(q, k, v, lambda score, b, h, i, j: score + SLOPES[i]))
    with pytest.raises(IndexError):
        fast(*heads())


def test_a_break_in_a_score_function_is_reported_at_its_line():
    def noisy(score, b, h, i, j):
        lab.graph_break()
        return score + SLOPES[h]

    fast, given = lab.compile(attend := lambda q, k, v: flex_attention(q, k, v, noisy)), heads()
    torch.testing.assert_close(fast(*given), attend(*given))
    report = lab.report_of(fast)
    assert not report.errors and report.breaks[0].line == noisy.__code__.co_firstlineno + 1


@pytest.mark.parametrize("trains", [False, True])
def test_generated_kernels_store_no_scores(generating, monkeypatch, trains):
    def attend(q, k, v):
        return flex_attention(q, k, v, lambda score, b, h, i, j: score + slopes[h] * (j - i), mask)

    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)  # It refuses a backward on a CPU.
    monkeypatch.setattr(captured, "_MOST_SCORES", 1 << 30)
    slopes, mask = SLOPES.to(generating.device) / 50, create_block_mask(causal, None, None, 150, 200, generating.device)
    given = [x.requires_grad_(trains) for x in generating.place(heads(150, 200, 1, (2, 2), torch.bfloat16))]
    assert_agrees(with_gradients(given, *given), fast := lab.compile(attend, fullgraph=True), attend)
    (compiled,) = generating.graphs(fast)
    assert not compiled.library_calls and max(stored(compiled)) < 2 * 150 * 200
