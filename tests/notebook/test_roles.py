"""Which statements are compiled. Nothing is compiled here: only the plan is checked."""

import ast
import collections
import math
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from tqdm import tqdm

from compiler_lab.notebook import roles


class WordTokenizer:
    def __call__(self, text):
        raise AssertionError("Planning must not run the user's code.")

    decode = __call__


class Holder:
    @property
    def tensor(self):
        raise AssertionError("Planning must not run the user's code.")


def double(x):
    return x * 2


def build():
    net = nn.Linear(4, 4)
    net.weight.data.mul_(2)
    return net.eval()


def make_batch(size):
    return torch.randn(size, 4)


def show(image):
    tqdm.write(str(image.permute(1, 0)))


def step_on_globals():
    return MODEL(X).sum()


def step_without_gradients():
    with torch.no_grad():
        return MODEL(X)


X, MODEL = torch.ones(4, 4), nn.Sequential(nn.Linear(4, 4))
NAMES = {
    **globals(),
    **{module.__name__: module for module in (collections, math, time)},
    "np": np,
    "F": F,
    "x": X,
    "model": MODEL,
    "batch": {"input": X, "size": 4},
    "loader": iter(()),
    "tokenizer": WordTokenizer(),
    "holder": Holder(),
    "optimizer": torch.optim.SGD(MODEL.parameters()),
    "device": "cpu",
    "n": 4,
}


def plan(source, in_loop=False, first=False):
    return roles.plan(ast.parse(source).body, NAMES, in_loop, math.inf, first)


@pytest.mark.parametrize(
    "source",
    [
        "y = torch.randn(8)",
        "y = torch.randn(8, device=device).half().requires_grad_()",
        "y = torch.arange(6).reshape(2, 3)",
        "y = torch.zeros_like(x)",
        "y = x.to(device)",
        "inputs = {name: value.to(device) for name, value in batch.items()}",
        "net = nn.Sequential(nn.Linear(4, 4), nn.ReLU()).to(device).eval()",
        "net = build()",
        "weight = nn.Parameter(torch.randn(4) * 0.1)",
        "model.eval()",
        "model.load_state_dict(torch.load('weights.pt'))",
        "torch.manual_seed(0)",
        "torch.set_grad_enabled(False)",
        "opt = torch.optim.Adam(model.parameters(), lr=1e-3 * n)",
        "a, b = next(loader)",
        "y = make_batch(n)",
        "ids = tokenizer('some text')",
        "words = [tokenizer.decode(row) for row in x.argmax(-1)]",
        "show(x)",
        "bar = tqdm(range(n))",
        "start = time.perf_counter()",
        "fast = torch.compile(model)",
        "print(x.shape, x.mean())",
        "assert (x > 0).all()",
        "total = n * 2 + math.sqrt(n)",
        "x.shape",
        "if n > 2: y = x.sin()",
    ],
)
def test_set_up_is_plain(source):
    assert plan(source).stretches == []


@pytest.mark.parametrize(
    "source",
    [
        "y = torch.randn(8).sin()",
        "y = torch.sin(torch.cos(x))",
        "y = F.gelu(x)",
        "y = x @ x.T",
        "x += 1",
        "(x**2).sum().backward()",
        "optimizer.step()",
        "x[0] = x[1]",
        "y = x.to(torch.float16)",
        "y = x.sin().cpu()",
        "y = model(x)",
        "y = model[0](x)",
        "y = model.forward(batch['input'])",
        "y = model(**batch)",
        "y = double(x)",
        "y = step_on_globals()",
        "y = step_without_gradients()",
        "y = torch.relu(holder.tensor)",
        "ys = [layer(x) for layer in model]",
        "y: torch.Tensor = -x",
        "if x.sum() > 0: y = x.sin()",
    ],
)
def test_computation_is_compiled(source):
    [stretch] = plan(source).stretches
    assert [ast.unparse(node) for node in stretch.nodes] == [ast.unparse(ast.parse(source))]


def test_a_stretch_ends_at_its_last_computation():
    assert plan("y = x.sin()\nk = 2\nz = y * k\nprint(z.shape)").statements == 3
    assert plan("y = x.sin()\nw = torch.randn(4)\nz = y * w").statements == 1


@pytest.mark.parametrize(
    ("source", "hoisted"),
    [
        ("y = model(**tokenizer('text'))", ["tokenizer('text')"]),
        ("y = model(x.to(device))", ["x.to(device)"]),
        ("y = nn.Linear(4, 4).eval()(torch.randn(4))", ["nn.Linear(4, 4).eval()", "torch.randn(4)"]),
        ("y = nn.ReLU()(next(loader))", ["nn.ReLU()", "next(loader)"]),
        ("y = double(next(loader))", ["next(loader)"]),
        ("y = torch.randn(4).sin()", ["torch.randn(4)"]),
        ("y = x + torch.ones(4)", []),
        ("y = double(x) + next(loader)", []),  # Evaluating it first would change the order of effects.
    ],
)
def test_set_up_inside_computation_is_passed_in(source, hoisted):
    [stretch] = plan(source).stretches
    assert [ast.unparse(node) for node in stretch.hoisted] == hoisted


def test_a_model_called_inside_set_up_is_compiled_where_it_stands():
    [stretch] = plan("text = tokenizer.decode(model(x).argmax(-1))").stretches
    assert ast.unparse(stretch.nodes[0]) == "model(x).argmax(-1)"


def test_printed_arithmetic_is_compiled_only_if_nothing_else_was():
    assert len(plan("print(x.sin())", first=True).stretches) == 1
    assert plan("print(x.sin())", first=False).stretches == []


def test_slicing_in_a_loop_fetches_a_batch():
    assert plan("part = x[n : n + 2]", in_loop=True).stretches == []


def test_a_condition_that_stays_plain_is_noted():
    assert "plain Python" in plan("while x.sum() > 0: pass").note
