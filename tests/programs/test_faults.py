"""Each program of `faults.py` gives what eager gives, from generated kernels."""

import pytest
import torch

import compiler_lab as lab
from tests.programs import cases, faults

ONLY_ON_THE_CPU = {
    "storages_that_overlap",  # They are NumPy's.
    "own_checkpoint_repeats_its_dropout",  # It keeps the CPU's generator.
    "foreach_with_one_tensor_twice",  # On a GPU eager's two writes race.
    "running_product_through_underflow",  # On a GPU eager multiplies in another order, and gets NaN.
}


def run_case(case, **options):
    made = []

    def compile(target, *, dynamic=None):
        made.append(lab.compile(target, dynamic=dynamic, **options))
        return made[-1]

    assert cases.run(case, compile) is None
    reports = [lab.report_of(fast) for fast in made]
    assert [error for report in reports for error in report.errors] == []
    assert case.fallback_ok or all(report.kernels for report in reports)


@pytest.mark.parametrize("name", faults.CASES)
def test_fault(name):
    run_case(faults.CASES[name])


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("name", [name for name in faults.CASES if name not in ONLY_ON_THE_CPU])
def test_fault_on_a_gpu(name, mode):
    with torch.device("cuda"):
        run_case(faults.CASES[name], mode=mode)
