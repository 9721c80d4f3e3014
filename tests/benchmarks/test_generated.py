"""The programs that are written from a seed."""

import pytest
import torch

import compiler_lab as lab
from benchmarks import generated
from tests.operators.compare import assert_agrees, with_gradients


def test_a_name_always_gives_the_same_program_and_others_differ():
    sources = [generated.write(f"seed1/{number % 30}", "cuda")[0].source for number in range(60)]
    assert sources[:30] == sources[30:] and len(set(sources)) == 30


@pytest.mark.parametrize("number", range(12))
def test_small_ones_compile_and_agree_with_eager(monkeypatch, number):
    monkeypatch.setitem(generated.ELEMENTS, "cpu", (1 << 10, 1 << 13))
    workload = generated.workload(f"seed0/{number}", "cpu")
    fast = lab.compile(workload.fn, fullgraph=True)
    with torch.set_grad_enabled(bool(workload.leaves)):
        observe = with_gradients(workload.leaves, *workload.args) if workload.leaves else lambda fn: fn(*workload.args)
        assert_agrees(observe, fast, workload.fn)
    report = lab.report_of(fast)
    assert report.kernels and not report.errors and not report.fallbacks
