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


def test_an_unused_empty_output_gives_no_gradient():
    x, empty = torch.ones(3, requires_grad=True), torch.ones(0, requires_grad=True)
    fast = lab.compile(lambda x, empty: (x * 2, empty * 2))
    for used in (0, 1):
        gradients = torch.autograd.grad(fast(x, empty)[used].sum(), (x, empty), allow_unused=True)
        assert [gradient is not None for gradient in gradients] == [used == 0, used == 1]
    assert outcome_of(fast)[0] == "generated"
