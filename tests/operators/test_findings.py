"""Programs on which the fuzzer or `lab.check` once found a fault."""

import pytest
import torch

import compiler_lab as lab
from tests.operators.compare import outcome_of


def scan_of_one_element(x):
    count = x.count_nonzero()
    return count.masked_scatter(count > 0, count + 1)


def length_alone(x):
    return x * x.long().unique().numel(), x + x.nonzero().shape[0]


@pytest.mark.parametrize("program", [scan_of_one_element, length_alone])
def test_it_matches_eager(program):
    fast, x = lab.compile(program), torch.arange(40.0)
    torch.testing.assert_close(fast(x), program(x))
    assert outcome_of(fast)[0] in ("generated", "library", "fallback")
