"""Any method of a compiled module reaches compiled code for the submodules that it calls."""

import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch
import torch.utils.checkpoint
from torch import nn
from torch.utils.checkpoint import checkpoint

import compiler_lab as lab
from compiler_lab.api import history_of
from tests.capture.support import compiled, graphs, ramp


class Counting(nn.Linear):
    calls = 0

    def __call__(self, x):
        self.calls += 1
        return super().__call__(x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
        self.heads = nn.ModuleList(nn.Linear(3, width) for width in range(1, 11))
        self.counting = Counting(3, 3)

    def forward(self, x):
        return self.net(x)

    def encode(self, x, twice=False):
        """Encodes."""
        return self.net(self.net.forward(x)) if twice else self.net(x)

    def step(self, x):
        return nn.MSELoss()(self.encode(x) * 2, x)

    @torch.no_grad()
    def all_heads(self, x):
        return [head(x) for head in self.heads]

    def count(self, x):
        return self.counting(x)

    def checkpointed(self, x):
        return checkpoint(self.net, self.net(x), use_reentrant=False)

    def fail(self, x):
        raise KeyError(self.net(x * 2).shape)


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Model()

    def __getattr__(self, name):
        return super().__getattr__(name) if name == "inner" else getattr(self.inner, name)


def calls(fast):
    return sum(graph.calls for graph in graphs(fast))


@pytest.mark.parametrize("cls", [Model, Wrapper])
def test_a_method_compiles_what_it_calls_and_the_original_stays_eager(cls):
    model, x = cls(), ramp(2, 3)
    fast, want = compiled(model), model.encode(x, twice=True)
    assert graphs(fast) == []
    for _ in range(3):
        torch.testing.assert_close(fast.encode(x, twice=True), want)
    assert calls(fast) == 6 and history_of(fast).notes == [] and fast.net is model.net
    fast.net(x), model.encode(x)
    assert calls(fast) == 6


def test_results_gradients_and_the_note_on_what_stays_eager():
    model, x = Model(), ramp(2, 3)
    fast = lab.compile(copy.deepcopy(model))
    for _ in range(3):
        model.step(x).backward(), fast.step(x).backward()
    torch.testing.assert_close(fast.net[0].weight.grad, model.net[0].weight.grad)
    report, line = lab.report_of(fast), Model.step.__code__.co_firstlineno + 1
    assert report.kernels and not report.errors and not report.breaks and calls(fast) == 3
    (note,) = report.notes
    assert "Model.step ran 2 tensor operations eagerly" in note and f"mul, mse_loss at test_methods.py:{line}" in note


def test_each_submodule_has_its_own_limit_and_its_own_call_runs_once():
    fast = compiled(Model())
    assert [y.shape[1] for y in fast.all_heads(ramp(2, 3))] == list(range(1, 11)) and calls(fast) == 10
    fast.count(ramp(2, 3)), fast.count(ramp(2, 3))
    assert fast.counting.calls == 2 and calls(fast) == 12


def test_a_checkpoint_and_an_exception_inside_a_method():
    model, x = Model(), ramp(2, 3).requires_grad_()
    fast = lab.compile(model)
    for _ in range(3):
        torch.testing.assert_close(*(torch.autograd.grad(each.checkpointed(x).sum(), x) for each in (fast, model)))
    with pytest.raises(KeyError):
        fast.fail(x)
    assert calls(fast) == 4 and not history_of(fast).breaks and not torch._C._len_torch_function_stack()


def test_a_method_passes_for_the_original():
    fast = compiled(Model())
    assert type(fast).encode is Model.encode and fast.encode == fast.encode and fast.encode.__doc__ == "Encodes."
    assert fast.encode.__code__ is Model.encode.__code__ and inspect.ismethod(fast.encode)
    assert inspect.signature(fast.all_heads) == inspect.signature(Model().all_heads)
    torch.testing.assert_close(pickle.loads(pickle.dumps(fast.encode))(ramp(3)), fast.encode(ramp(3)))


def test_compiled_code_inlines_a_method():
    fast, x = compiled(Wrapper()), ramp(2, 3)
    inner, method = compiled(Model()), fast.encode
    for target in (lambda x: fast.encode(x) + 1, lambda x: inner.step(x), lambda x: method(x), inner.step):
        outer = compiled(target, fullgraph=True)
        outer(x), outer(x)
        assert [graph.calls for graph in graphs(outer)] == [2]
    assert graphs(fast) == graphs(inner) == []


def test_a_dropped_module_is_freed_at_once():
    fast = compiled(Model())
    for _ in range(3):
        fast.encode(ramp(2, 3))
    gc.collect()
    weight = weakref.ref(fast.net[0].weight)
    del fast
    assert weight() is None


def test_a_checkpoint_or_a_transform_in_a_method_is_reported_as_eager():
    class Network(nn.Linear):
        def features(self, x):
            return torch.vmap(self)(torch.utils.checkpoint.checkpoint(self, x, use_reentrant=False))

    fast = lab.compile(Network(2, 2), backend="eager")
    fast.features(torch.ones(3, 2))
    assert any("features ran 2 tensor operations eagerly" in note for note in lab.report_of(fast).notes)
