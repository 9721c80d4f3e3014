"""`torch.compile(model, backend="compiler_lab")`: Dynamo's graphs through our stages."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

import compiler_lab as lab
from compiler_lab import api


@pytest.fixture
def reports(monkeypatch):
    """Those of all that the back end has compiled so far."""
    made, compile_ = [], api.compile_with
    monkeypatch.setattr(api, "compile_with", lambda *args, **kwargs: made.append(compile_(*args, **kwargs)) or made[-1])
    return lambda: [lab.report_of(fast) for fast in made]


def test_it_needs_no_import():
    script = """
import sys, torch
x = torch.randn(64)
torch.testing.assert_close(torch.compile(lambda x: x.cos().sin(), backend="compiler_lab")(x), x.cos().sin())
assert "compiler_lab.runtime.executor" in sys.modules and "compiler_lab" in torch.compiler.list_backends()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0 and "Compiler Lab" not in done.stderr, done.stderr


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dynamic", [None, True])
def test_training_on_many_batch_sizes_matches_eager_in_a_few_graphs(reports, dynamic, device):
    model = nn.Sequential(nn.Linear(6, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 2)).to(device)
    twin = copy.deepcopy(model)
    fast = torch.compile(model, backend="compiler_lab", dynamic=dynamic)
    runs = [(net, torch.optim.SGD(net.parameters(), lr=0.1)) for net in (fast, twin)]
    for rows in range(3, 15):
        x = torch.randn(rows, 6, device=device)
        for net, optimizer in runs:
            optimizer.zero_grad()
            net(x).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-3, atol=1e-4)
    graphs = [graph for report in reports() for graph in report.graphs]
    assert sum(graph.calls for graph in graphs) == 12 and len(graphs) <= 3
    for report in reports():
        assert report.errors == report.breaks == []
        assert {kernel.phase for kernel in report.kernels} == {"forward", "backward"}


def test_sizes_and_numbers_as_values_a_break_and_a_write(reports):
    def f(x, scale):
        x.mul_(scale)
        y = x.reshape(x.shape[0] * 2, -1).sum(1) / x.shape[0]
        return y.sin() if y.sum() > 0 else y.cos()

    fast = torch.compile(f, backend="compiler_lab", dynamic=True, mode="max-autotune-no-cudagraphs")
    for rows in range(2, 14):
        x, expected = torch.ones(rows, 6), torch.ones(rows, 6)
        torch.testing.assert_close([fast(x, rows / 4), x], [f(expected, rows / 4), expected])
    for report in reports():
        assert report.kernels and report.errors == report.breaks == []
        assert sum(graph.calls for graph in report.graphs) == 12 and len(report.graphs) <= 3
