"""A kernel's name, its comments and its links are those of the user's code."""

import math

import pytest
import torch
import torch.nn.functional as F

import compiler_lab as lab
from tests.report import programs

NORM = """
def f(x, w, b):
    mean = x.mean(-1, keepdim=True)
    var = ((x - mean) ** 2).mean(-1, keepdim=True)
    y = (x - mean) / torch.sqrt(var + 1e-5)
    return y * b
"""


def assert_comments_stand_over_their_code(report):
    document, checked = report._document, 0
    source = {line.number: line.text.strip() for line in document.files[0].lines}
    assert report.errors == []
    for kernel in document.kernels:
        quoted = None
        for line in kernel.text:
            text = line.text.strip()
            if text.startswith(("// ", "# ")):
                quoted = text.partition(" ")[2]
            elif line.origins and (origin := document.origins[line.origins[0]]).operation:
                assert quoted == source[document.places[origin.stack[0]].line], f"{kernel.name}: {text}"
                checked += 1
    assert checked


@pytest.mark.parametrize("width", [8, 20_000])
def test_each_comment_stands_over_the_code_of_its_line(define, width, monkeypatch):
    monkeypatch.setattr("compiler_lab.runtime.triton_build.compile_all", lambda kernels: [])  # Only the text matters.
    report = lab.explain(define(NORM)["f"], target="sm_90")(torch.randn(64, width), None, torch.randn(width))
    assert {kernel.language for kernel in report.kernels} == {"cpp", "triton"}
    assert_comments_stand_over_their_code(report)


@pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 100), marks=pytest.mark.slow)], ids=str)
def test_so_it_does_in_a_random_program(define, seeds):
    for seed in seeds:
        report = lab.explain(define(programs.source(seed))["f"])(*programs.inputs(grad=seed % 2 == 1))
        assert_comments_stand_over_their_code(report)


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (lambda x: F.relu(F.batch_norm(x, x[0], x[1])), ["batch_norm_relu"]),
        (lambda x: F.silu(x) * x, ["silu_mul"]),
        (lambda x: x.exp(), ["exp_kernel"]),  # C has an `exp`,
        (lambda x: x.floor() / 3, ["floor_div_1"]),  # kernels have a `floor_div`,
        (lambda x: ((x > 0) & (x < 1)) == (x > 2), ["gt_lt_and_eq"]),
        (lambda x: x.clone().add_(1).softmax(1), ["add_softmax"]),
        (lambda x: x * x.sum().item(), ["sum_item_mul"]),  # Capture spells a number out in several nodes.
        (lambda x: (x.half() / max(x.sum().item(), 1.0)).relu(), ["sum_max_div_relu"]),
        (lambda x: x * math.sqrt(x.sum().item()), ["sum_item_sqrt_mul"]),
    ],
)
def test_a_kernel_is_named_after_the_users_operations(function, names):
    x = torch.rand(32, 32)
    report = lab.explain(function)(x)
    assert report.errors == [] and [kernel.name for kernel in report.kernels][-1:] == names
    torch.testing.assert_close(report.result, function(x))


def test_a_kernel_that_is_used_twice_links_to_both_uses(define):
    f = define("def f(x, w):\n    a = (x @ w).tanh()\n    b = (a @ w).tanh()\n    return b @ w")["f"]
    document = lab.explain(f)(torch.ones(8, 8), torch.ones(8, 8))._document
    [kernel] = document.kernels
    [line] = [line for line in kernel.text if line.origins and "tanh" in line.text]
    assert {document.origins[origin].variable for origin in line.origins} == {"a", "b"}
    assert len(kernel.groups) == len(line.parents) == 2
