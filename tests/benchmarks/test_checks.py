"""The check that comes before timing passes what is right, and nothing else."""

import pytest
import torch

import compiler_lab as lab
from benchmarks import checks, field_workloads
from tests.benchmarks.tiny import dropout_train, waves


@pytest.mark.parametrize("build", [waves, dropout_train])
def test_a_compiled_workload_passes_and_is_left_as_it_was(build):
    workload = build("cpu")
    fast, before = lab.compile(workload.fn), checks.observe(workload, workload.fn)
    checks.check(workload, fast)
    checks.require_kernels(lab.report_of(fast))
    torch.testing.assert_close(checks.observe(workload, workload.fn), before, rtol=0, atol=0)


@pytest.mark.parametrize("build", [waves, dropout_train])
@pytest.mark.parametrize(
    "spoil",
    [lambda y: y * 1.0001, lambda y: y * torch.nan, lambda y: y + 1, lambda y: y[None]],
    ids=["scaled", "nan", "shifted", "shape"],
)
def test_a_wrong_result_fails(build, spoil):
    workload = build("cpu")
    with pytest.raises(checks.WrongResult):
        checks.check(workload, lambda x: spoil(workload.fn(x)))


def test_other_dropout_masks_fail():
    workload = dropout_train("cpu")
    with pytest.raises(checks.WrongResult):
        checks.check(workload, lambda x: (torch.rand(1), workload.fn(x))[1])


LEFT_TO_EAGER = ["attention/flex_alibi"]


@pytest.mark.slow
@pytest.mark.parametrize("name", field_workloads.WORKLOADS)
def test_field_workload(name):
    torch.manual_seed(0)
    workload = field_workloads.WORKLOADS[name]("cpu")
    fast = lab.compile(workload.fn)
    checks.check(workload, fast)
    report = lab.report_of(fast)
    assert not report.errors and (report.kernels or name in LEFT_TO_EAGER)
