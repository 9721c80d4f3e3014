"""A loss over a large vocabulary, whose logits are never whole."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import compiler_lab as lab
from compiler_lab.ir.target import Target
from compiler_lab.plan.instructions import Launch
from tests.operators.compare import assert_agrees, with_gradients
from tests.support.engine import rules_fired

ROWS, WIDTH, WORDS = 42, 8, 300


def plain(x, w, b, labels):
    return F.cross_entropy(F.linear(x, w, b).float().flatten(0, 1), labels)


def weighted(x, w, b, labels):
    logits = 30 * (x.flatten(0, 1) @ w.T / 30).tanh()
    each = F.cross_entropy(logits, labels, reduction="none", label_smoothing=0.1)
    return (each * (labels % 3) + 1e-2 * logits.logsumexp(-1).square()).sum().sqrt()


def looked_up(x, w, b, labels):
    return -F.linear(x, w, b).log_softmax(-1).gather(-1, labels.clamp(min=0).view(2, -1, 1)).mean()


def of_several_terms(x, w, b, labels):
    logits = F.linear(x.flatten(0, 1), w, b)
    return F.cross_entropy(logits, labels, label_smoothing=0.1) + 1e-2 * logits.logsumexp(-1).square().mean()


def over_all_elements(x, w, b, labels):
    return F.softplus(F.linear(x, w) * b[0].exp()).mean()


def also_returned(x, w, b, labels):
    return F.cross_entropy(logits := F.linear(x.flatten(0, 1), w), labels), logits


def for_each_row(x, w, b, labels):
    return F.cross_entropy(F.linear(x.flatten(0, 1), w), labels, reduction="none")


def down_the_columns(x, w, b, labels):
    return F.linear(x.flatten(0, 1), w).softmax(0).square().sum()


class Clipped(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: gradient.clamp(-1e-3, 1e-3))


def clipped(x, w, b, labels):
    return F.cross_entropy(Clipped.apply(F.linear(x.flatten(0, 1), w)), labels)


def run(engine, fn, dtype=torch.float32, ignored=5, lengths=(ROWS // 2,), words=WORDS):
    fast = lab.compile(fn, dynamic=len(lengths) > 1)
    for length in lengths:
        shapes = (2, length, WIDTH), (words, WIDTH), (words,)
        leaves = [torch.randn(shape).to(engine.device, dtype).requires_grad_() for shape in shapes]
        labels = torch.randint(words, (2 * length,), device=engine.device)
        labels[:ignored] = -100
        with mock.patch.object(Target, "of", lambda device, of=Target.of: replace(of(device), huge_bytes=1)):
            assert_agrees(with_gradients(leaves, *leaves, labels), fast, fn)
    (compiled,) = engine.graphs(fast)
    return compiled


@pytest.mark.parametrize(
    ("fn", "dtype"),
    [(plain, torch.bfloat16)]
    + [(fn, torch.float32) for fn in (plain, weighted, looked_up, of_several_terms, over_all_elements)],
)
def test_the_logits_are_never_whole(engine, fn, dtype):
    compiled = run(engine, fn, dtype)
    buffers = (x for each in compiled.executables for step in each.plan.fused.steps for x in step.writes)
    assert "row-chunks" in rules_fired(compiled) and max(x.type.numel for x in buffers) < ROWS * WORDS / 3


def test_long_rows_are_overwritten_by_their_gradients(engine):
    def fn(x, w, b, labels):
        return F.cross_entropy(F.linear(x.flatten(0, 1), w), labels)

    plan = run(engine, fn, lengths=(21,), words=33_000).executable.plan
    launches = [x for x in plan.instructions if isinstance(x, Launch)]
    assert max(sum(x.type.shape[1:] == (33_000,) for x in launch.buffers) for launch in launches) == 1


@pytest.mark.parametrize("fn", [plain, of_several_terms])
def test_rows_that_vary_or_are_all_ignored(cpp, fn):
    assert "row-chunks" in rules_fired(run(cpp, fn, lengths=(21, 32, 9)))
    assert "row-chunks" in rules_fired(run(cpp, fn, ignored=ROWS))


@pytest.mark.parametrize("fn", [also_returned, for_each_row, down_the_columns, clipped])
def test_what_needs_them_whole_keeps_them(cpp, fn):
    assert "row-chunks" not in rules_fired(run(cpp, fn))
