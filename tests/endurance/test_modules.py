"""A compiled module is copied, saved, moved and loaded as any other is."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

import compiler_lab as lab
from tests.endurance.support import Net, graphs_that_ran


def through_a_file(value):
    torch.save(value, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=isinstance(value, dict))


def assert_trains_alike(fast, model, **kind):
    x = torch.randn(6, 8, **kind)
    for each in (fast, model):
        each.zero_grad()
        each(x).square().sum().backward()
    states = [(each.state_dict(), [p.grad for p in each.parameters()]) for each in (fast, model)]
    torch.testing.assert_close(*states, rtol=1e-3, atol=1e-4)


@pytest.fixture
def pair():
    """A compiled module that has run, and an eager one with the same state."""
    model = Net()
    fast = lab.compile(copy.deepcopy(model))
    assert_trains_alike(fast, model)
    return fast, model


COPIES = {"deepcopy": copy.deepcopy, "pickle": lambda x: pickle.loads(pickle.dumps(x)), "torch.save": through_a_file}


@pytest.mark.parametrize("how", COPIES)
def test_a_copy_is_compiled_and_has_state_of_its_own(pair, how):
    fast, model = pair
    twin, reference = COPIES[how](fast), copy.deepcopy(model)
    assert_trains_alike(twin, reference)
    assert_trains_alike(fast, model)
    assert graphs_that_ran(twin)[0].calls == 1 and graphs_that_ran(fast)[0].calls == 2


@pytest.mark.parametrize("how", COPIES)
def test_a_copy_of_what_holds_one_keeps_its_ties(pair, how):
    fast, _ = pair
    holder = nn.Sequential(fast, nn.ReLU())
    fast.owner = [holder, fast]
    twin, optimizer = COPIES[how]((holder, torch.optim.SGD(holder.parameters(), 0.1)))
    assert twin[0].owner[0] is twin and twin[0].owner[1] is twin[0]
    assert optimizer.param_groups[0]["params"][0] is twin[0].first.weight
    assert twin[0].first.weight is not fast.first.weight
    twin(torch.randn(6, 8))
    graphs_that_ran(twin[0])


def test_a_shallow_copy_shares_weights_but_not_attributes(pair):
    fast, _ = pair
    twin = copy.copy(fast)
    twin.label = "twin"
    assert twin.first is fast.first and not hasattr(fast, "label")
    twin(torch.randn(6, 8))
    graphs_that_ran(twin)


def test_a_module_with_a_deepcopy_of_its_own():
    model = nn.utils.parametrizations.weight_norm(nn.Linear(8, 4))
    twin = copy.deepcopy(lab.compile(model))
    assert_trains_alike(twin, model)
    graphs_that_ran(twin)


def test_a_new_instance_of_its_class_is_a_plain_module(pair):
    fresh = type(pair[0])()
    assert_trains_alike(copy.deepcopy(fresh), fresh)
    assert copy.copy(fresh).first is fresh.first


@pytest.mark.parametrize("assign", [False, True])
def test_state_dicts_go_both_ways_with_no_recompile(pair, assign):
    fast, _ = pair
    other = Net()
    fast.load_state_dict(through_a_file(other.state_dict()), assign=assign)
    assert_trains_alike(fast, other)
    assert len(graphs_that_ran(fast)) == 1
    assert not any(Net().load_state_dict(through_a_file(fast.state_dict())))


@pytest.mark.parametrize("kind", [{"dtype": torch.float64}, pytest.param({"device": "cuda"}, marks=pytest.mark.gpu)])
def test_to_and_back(pair, kind):
    fast, model = pair
    assert fast.to(**kind) is fast
    assert_trains_alike(fast, model.to(**kind), **kind)
    assert_trains_alike(fast.to("cpu", torch.float32), model.to("cpu", torch.float32))
    assert [segment.calls for segment in graphs_that_ran(fast)] == [2, 1]


def test_a_module_that_was_built_on_the_meta_device():
    model = Net()
    with torch.device("meta"):
        fast = lab.compile(Net())
    fast.to_empty(device="cpu").load_state_dict(model.state_dict())
    assert_trains_alike(fast, model)
    graphs_that_ran(fast)
