"""A sum down columns runs inside the kernel that reduces along rows."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import randn

import compiler_lab as lab
from compiler_lab.ir.target import Target
from compiler_lab.simplify import reductions
from tests.operators.compare import assert_agrees, with_gradients
from tests.support.engine import launches


@pytest.fixture(autouse=True)
def small_machine(engine):
    """So that small tensors are cut into chunks as large ones are."""
    of = Target.of
    with (
        mock.patch.object(Target, "of", lambda device: replace(of(device), processors=2)),
        mock.patch.object(reductions, "_column_chunk", lambda target, rows, length: 32 if length >= 64 else None),
    ):
        yield


def joins(compiled):
    return [x for x in compiled.decisions if (x.rule, x.outcome) == ("rows-and-columns", "fused")]


def both_sums(x):
    return x.sum(-1), x.sum(list(range(x.ndim - 1)))


PROGRAMS = {
    "both sums": (both_sums, lambda: [randn(128, 64)]),
    "odd sizes": (both_sums, lambda: [randn(125, 50)]),
    "chunks across a batch": (both_sums, lambda: [randn(32, 7, 40)]),
    "rows with gaps": (both_sums, lambda: [randn(4, 40, 50)[:, 3:35, 1:]]),
    "rows out of order": (both_sums, lambda: [randn(32, 5, 24).transpose(0, 1)]),
    "float64": (both_sums, lambda: [randn(96, 20, dtype=torch.float64)]),
    "a sum for each sample": (lambda x: (x.amax(-1), x.sum(1)), lambda: [randn(3, 64, 48)]),
    "of a softmax": (lambda x: x.softmax(1).sum(0), lambda: [randn(125, 50)]),
    "of looked-up rows": (lambda x, at: x[at].softmax(1).sum(0), lambda: [randn(9, 50), torch.arange(128) % 9]),
    "in place": (lambda x: (x.sum(0), x.sub_(x.mean(1, keepdim=True))), lambda: [randn(128, 48)]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_matches_eager(engine, name):
    program, arguments = PROGRAMS[name]
    assert joins(engine.check(program, *arguments()))


def test_it_saves_a_kernel_and_can_be_switched_off(engine):
    on, off = (engine.check(both_sums, randn(128, 64), options={"off": off}) for off in ([], ["rows-and-columns"]))
    assert (launches(on), launches(off), joins(off)) == (2, 3, [])


def test_a_kernel_that_needs_the_sums_stays_apart(engine):
    engine.check(lambda x: (x - x.sum(0)).sum(1) + x.amax(1), randn(128, 64))


def test_a_length_that_varies(engine):
    fast, x = lab.compile(both_sums), randn(32, 5, 40)
    for length in (5, 7, 3, 12):
        engine.agree(fast, both_sums, x[:, :1].repeat(1, length, 1) + randn(32, length, 40))
    assert [bool(joins(compiled)) for compiled in engine.graphs(fast)] == [True, True]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("norm", [F.layer_norm, F.rms_norm], ids=lambda norm: norm.__name__)
def test_a_norms_backward_takes_one_pass(engine, norm, dtype):
    def program(x, weight, bias):
        return norm(x + bias, (72,), weight).tanh()

    leaves = [x.to(dtype).requires_grad_() for x in engine.place((randn(4, 48, 72), randn(72), randn(72)))]
    fast = lab.compile(program)
    assert_agrees(with_gradients(leaves, *leaves), fast, program)
    (compiled,) = engine.graphs(fast)
    assert sum(len(kernel.groups) for kernel in compiled.kernels if kernel.phase == "backward") == 2
