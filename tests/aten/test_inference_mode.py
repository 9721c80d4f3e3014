"""`torch.inference_mode`, outside, inside or as a decorator, compiles what `no_grad` does."""

import pytest
import torch
from torch import nn, randn

import compiler_lab as lab
from tests.autograd.test_training import like_eager
from tests.programs import cases, zoo
from tests.support.engine import assert_same


def inside(fn):
    def wrapped(*args, **kwargs):
        with torch.inference_mode():
            return fn(*args, **kwargs)

    return wrapped


WAYS = {
    "outside": lambda compile, fn: torch.inference_mode()(compile(fn)),
    "inside": lambda compile, fn: compile(inside(fn)),
    "decorator": lambda compile, fn: compile(torch.inference_mode()(fn)),
}


def views_and_writes(x, state):
    state[1:].mul_(2)
    y = (x.view(-1, 4).t() + 1).contiguous()
    y[0] += state.sum()
    first, second = y.chunk(2)
    return y, first.unsqueeze(0), second.reshape(-1).detach() * 2, x[1:].flatten(), x.data.sum(), state.expand(2, -1)


@pytest.mark.parametrize("made_inside", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_views_writes_and_what_kind_of_tensor_comes_out(engine, way, made_inside):
    made, seen = [], []

    def compile(fn):
        made.append(lab.compile(fn, fullgraph=True))
        return made[-1]

    given = randn(2, 8), randn(3)
    for fn in (WAYS[way](compile, views_and_writes), inside(views_and_writes)):
        with torch.inference_mode(made_inside):
            x, state = (tensor.to(engine.device, copy=True) for tensor in given)
        outputs = [fn(x, state) for _ in range(5)][-1]
        assert not torch.is_inference_mode_enabled() and outputs[0].data_ptr() == outputs[1].data_ptr()
        seen.append((outputs, state, [y.is_inference() for y in outputs]))
    assert_same(*seen)
    engine.graphs(made[0])


def test_a_teacher_in_inference_mode_beside_a_student_that_trains():
    teacher, student = nn.Linear(4, 3), nn.Linear(4, 3)

    def fn(x):
        with torch.inference_mode():
            target = teacher(x).view(-1).tanh()
        return (student(x).view(-1) - target).square().sum(), target

    def scenario(fn):
        loss, target = fn(randn(2, 5, 4))
        return target.is_inference(), loss.is_inference(), target.clone(), torch.autograd.grad(loss, student.weight)

    like_eager(scenario, fn)


def test_saving_an_inference_tensor_is_refused_as_in_eager():
    def fn(x, w):
        with torch.inference_mode():
            y = x * 2
        return (y * w).sum()

    assert cases.outcome(lab.compile(fn), randn(3), randn(3, requires_grad=True)) == "RuntimeError"
    assert not torch.is_inference_mode_enabled()


QUICK = {"hf/BertForMaskedLM", "hf/GPT2LMHeadModel", *list(zoo.ZOO)[5::40]}


@pytest.mark.parametrize("name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in zoo.ZOO])
def test_the_zoo(name):
    """Through the prims, which is as far as the mode can matter."""
    try:
        model, args, kwargs = zoo.ZOO[name]()
    except ModuleNotFoundError as error:
        pytest.skip(f"needs {error.name}")
    seen = []
    for mode in (torch.no_grad, torch.inference_mode):
        fast = lab.compile(model, backend="prims")
        with mode():
            results = zoo.tensors(fast(*args, **kwargs))
        report = lab.report_of(fast)
        assert report.graphs and not report.errors
        seen.append((results, len(report.graphs), len(report.breaks), len(report.notes), len(report.fallbacks)))
    torch.testing.assert_close(*seen, rtol=1e-4, atol=1e-4)
