"""An int that keeps changing is an input of the graph."""

import pytest
import torch

import compiler_lab as lab
from tests.capture.support import compiled, graphs, ramp, reasons


def written(x, n):
    y = x.clone()
    y[n], y[:, n - 1] = 1, x[:, 0]
    y[n, n] += 1
    return y


def outcome(fn, *args):
    try:
        return fn(*args)
    except (IndexError, OverflowError, RuntimeError) as error:
        return type(error)


USES = {
    "subscripts": lambda x, n: x[n] + x[:, n] * x[-n],
    "after an ellipsis": lambda x, n: x[n, ..., None, n - 1] * 2,
    "beside a tensor": lambda x, n: x[x[0].long() % 3, n] * 2,
    "written": written,
    "tensors": lambda x, n: x[0, :2] * torch.tensor(n) + torch.tensor([n, n + 1], dtype=torch.float32),
    "other constructors": lambda x, n: x + torch.as_tensor([[n] * 10]) + torch.LongTensor([n]),
}


@pytest.mark.parametrize("use", USES)
def test_a_changing_int_costs_one_recompile(use):
    fast, x = lab.compile(USES[use]), ramp(10, 10)
    for n in range(2, 9):
        torch.testing.assert_close(fast(x, n), USES[use](x, n))
    assert len(graphs(fast)) == 2 and not reasons(fast) and lab.report_of(fast).kernels


def test_a_subscript_out_of_range_raises():
    fast, x = lab.compile(lambda x, n: x[n] * 2), ramp(6)
    assert [outcome(fast, x, n) for n in (1, 2, 5, 6, -1, -6, -7)] == [4, 6, 12, IndexError, 12, 2, IndexError]
    assert graphs(fast)


def test_an_int_beyond_64_bits_is_not_cut_short():
    fast, x = lab.compile(lambda x, n: x * n), torch.tensor(1)
    assert [outcome(fast, x, n) for n in (2, 3, 2**40, -(2**62))] == [2, 3, 2**40, -(2**62)]
    assert outcome(fast, x, 2**70) is outcome(torch.Tensor.__mul__, x, 2**70) is OverflowError
    assert graphs(fast)


def test_a_subscript_from_a_tensor_stays_in_the_graph():
    fast, x = compiled(lambda x: x[:, x[0].argmax().item()] * 2, fullgraph=True), ramp(2, 3)
    assert fast(x).tolist() == [6, 12] and fast(-x).tolist() == [-2, -8]
    assert len(graphs(fast)) == 1
