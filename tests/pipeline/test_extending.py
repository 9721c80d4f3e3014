"""Users' patterns fire, and PyTorch's compiler can hand its graphs to ours."""

import pytest
import torch
import torch.nn.functional as F

import compiler_lab as lab
from compiler_lab import adapter
from compiler_lab.aten.rewrites import patterns


@pytest.fixture(autouse=True)
def nothing_stays_registered():
    yield
    patterns.REGISTERED.clear()


def gate(x):
    return x * torch.sigmoid(x * 1.702)


def test_a_pattern_fires_at_any_size_until_it_is_removed(cpp):
    register, x = lab.register_pattern(gate, torch.ones(4)), torch.randn(5, 6)
    register(lambda x: F.gelu(x))

    def fn(x):
        return gate(x + 1), x * (x * 1.5).sigmoid(), (x + 1) * (x * 1.702).sigmoid()

    fast = lab.compile(fn)
    torch.testing.assert_close(fast(x), (F.gelu(x + 1), *fn(x)[1:]))
    assert [decision.rule for decision in cpp.graphs(fast)[0].decisions].count("registered-pattern") == 1
    register(None)
    torch.testing.assert_close(fast(x), fn(x))


def test_a_replacement_that_does_not_fit_is_reported():
    lab.register_pattern(gate, torch.ones(4))(lambda x: x.sum())
    report = lab.explain(gate)(x := torch.randn(5))
    torch.testing.assert_close(report.result, gate(x))
    assert "another shape or dtype" in report.to_json()


def test_a_bad_pattern_is_refused():
    with pytest.raises(ValueError, match="use each of its inputs"):
        lab.register_pattern(lambda x, y: x.sin(), torch.ones(2), torch.ones(2))
    with pytest.raises(ValueError, match="cannot be traced"):
        lab.register_pattern(lambda x: x if x.sum() > 0 else -x, torch.ones(2))


def test_as_a_back_end_of_torch_compile():
    made = []

    def backend(graph, inputs):
        made.append(adapter.dynamo_backend(graph, inputs))
        return made[-1]

    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU())
    fast = torch.compile(model, backend=backend, dynamic=True)
    for rows in (3, 5, 9):
        x = torch.randn(rows, 4)
        torch.testing.assert_close(*(torch.autograd.grad(net(x).sum(), model[0].weight) for net in (fast, model)))
    report = lab.report_of(made[0])
    assert not report.errors and {kernel.phase for kernel in report.kernels} == {"forward", "backward"}
