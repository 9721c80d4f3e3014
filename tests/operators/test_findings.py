"""Programs on which the fuzzer or `lab.check` once found a fault."""

import pytest
import torch

import compiler_lab as lab
from tests.operators.compare import outcome_of


def scan_of_one_element(x):
    count = x.count_nonzero()
    return count.masked_scatter(count > 0, count + 1)


@pytest.mark.parametrize(("program", "arguments"), [(scan_of_one_element, [torch.arange(40.0)])])
def test_it_matches_eager(program, arguments):
    fast = lab.compile(program)
    torch.testing.assert_close(fast(*arguments), program(*arguments))
    assert outcome_of(fast)[0] == "generated"
