"""Weights are folded into the code only when that is asked for."""

import pytest
import torch
from torch import nn

import compiler_lab as lab
from compiler_lab.api import history_of
from tests.operators.compare import assert_agrees

FREEZE = {"options": {"freeze": True}}


def network(device="cpu"):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8))
    model(torch.randn(4, 3, 9, 9))
    return model.to(device).eval(), torch.randn(2, 3, 9, 9, device=device)


def test_what_depends_on_weights_alone_leaves_the_kernels(engine, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # cuDNN uses it in some layouts and not in others.
    model, x = network(engine.device)
    plain, frozen = lab.compile(model), lab.compile(model, **FREEZE)
    for fast in (plain, frozen):
        assert_agrees(lambda fn: fn(x), fast, model)
    (before,), (after,) = engine.graphs(plain), engine.graphs(frozen)
    assert [any("sqrt" in kernel.source for kernel in each.kernels) for each in (before, after)] == [True, False]
    assert len(after.kernels) == 3 < len(before.kernels)  # The input's layout, and each normalisation.
    assert "Frozen prims" in lab.report_of(frozen).to_json()


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.load_state_dict(network()[0].state_dict()),
        lambda model: model[1].running_var.mul_(3),
        lambda model: setattr(model[0], "weight", nn.Parameter(model[0].weight * 2)),
    ],
)
def test_a_weight_that_changes_is_folded_again(cpp, change):
    model, x = network()
    fast = lab.compile(model, **FREEZE)
    fast(x), change(model)
    assert_agrees(lambda fn: fn(x), fast, model)
    assert len(cpp.graphs(fast)) == 2


def test_without_the_option_a_write_through_data_is_seen(cpp):
    model, x = network()
    fast = lab.compile(model)
    fast(x), model[1].weight.data.mul_(2)
    assert_agrees(lambda fn: fn(x), fast, model)
    assert len(cpp.graphs(fast)) == 1


def test_training_and_returned_weights_are_left_alone():
    model, x = network()
    fast = lab.compile(model.train(), **FREEZE)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        fast(x).square().sum().backward(), optimizer.step()
    assert len(history_of(fast).segments) == 1
    weight = model[0].weight
    with torch.no_grad():
        fast = lab.compile(lambda x: (x + weight.sum(), weight[0], weight * 2), **FREEZE)
        for _ in range(2):
            _, view, doubled = fast(x)
            assert view.data_ptr() == weight.data_ptr() and torch.equal(doubled, weight * 2)
            doubled.zero_()
    assert not lab.report_of(fast).errors
