"""Why not fused? says "fused" exactly when one kernel holds both, and otherwise names the obstacle."""

from itertools import combinations

import pytest
import torch
from torch import nn

import compiler_lab as lab
from compiler_lab.fuse.steps import Call
from compiler_lab.prims.structure import VIEWS, full
from tests.report import programs


def ask(report, a, b):
    """About the lines that hold these pieces of code."""
    assert report.errors == [] and report.kernels
    file = report._document.files[0]
    lines = [next(line.number for line in file.lines if code in line.text) for code in (a, b)]
    return report.why_not_fused(*(f"{file.label}:{line}" for line in lines))


@pytest.mark.parametrize("seeds", [range(8), pytest.param(range(8, 150), marks=pytest.mark.slow)], ids=str)
def test_fused_exactly_when_one_kernel_holds_both(define, seeds):
    answers = set()
    for seed in seeds:
        text = programs.source(seed)
        report = lab.explain(define(text)["f"])(*programs.inputs())
        [schedule], label = programs.schedules(report), report._document.files[0].label
        assert report.errors == []
        held, called = [], set()
        for step in schedule.steps:
            lines = {node.origin.stack[0].line for node in programs.nodes_of(step) if node.op not in (*VIEWS, full)}
            called.update(lines) if isinstance(step, Call) else held.append(lines)
        for a, b in combinations(sorted(called.union(*held)), 2):
            answer = report.why_not_fused(f"{label}:{a}", f"{label}:{b}")
            fused = any({a, b} <= lines for lines in held) and not {a, b} & called
            assert answer.startswith("They are fused") == fused, f"{text}\n{a} and {b}: {answer}"
            assert "library call" in answer or not {a, b} & called
            assert "too far apart" not in answer, f"{text}\n{a} and {b}"  # Which is what the fuser would have taken.
            answers.add(fused)
    assert answers == {True, False}


BLOCK = """
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.conv, self.bn = nn.Linear(8, 8), nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4)
    def forward(self, x):
        x = self.fc(x)
        x = F.gelu(x)
        convolved = self.conv(x)
        normal = self.bn(convolved)
        flat = normal.flatten(1)
        return flat.relu()
"""


@pytest.mark.parametrize("engine", ["lab", pytest.param("torch", marks=pytest.mark.slow)])
@pytest.mark.parametrize("training", [False, True])
def test_a_line_stands_for_its_work_and_not_for_its_last_view(define, engine, training):
    model = define(BLOCK)["Block"]().eval()
    with torch.set_grad_enabled(training):
        report = lab.explain(model, engine=engine)(torch.randn(2, 4, 8, 8))
    answer = ask(report, "= self.fc(x)", "F.gelu")
    assert "are fused" not in answer and "`linear` runs as a library call" in answer and "`gelu`" in answer
    answer = ask(report, "= self.conv(x)", "= self.bn(convolved)")
    assert "are fused" not in answer and "`conv2d` runs as a library call" in answer and "`batch_norm`" in answer
    assert report.why_not_fused("convolved", "normal") == answer
    answer = ask(report, "normal.flatten", "flat.relu")
    assert answer.startswith("They are fused") and "no work of its own, so this is about `batch_norm`" in answer


def test_each_run_of_a_line_is_set_against_the_nearest_run_of_the_other(define):
    source = """
    def f(x, w):
        for turn in range(3):
            x = x.sin()
            x = x @ w if turn == 1 else x
            x = x.exp()
        return x
    """
    answer = ask(lab.explain(define(source)["f"])(torch.ones(8, 8), torch.ones(8, 8)), "sin", "exp")
    assert answer.startswith("They meet 3 times, and share a kernel in 2.") and "matmul, a library call" in answer


def test_a_small_kernel_that_two_operations_share_does_not_make_them_fused(define):
    source = "def f(x, a, conv, b):\n    x = a(x)\n    x = conv(x)\n    return b(x)"
    layers = nn.BatchNorm2d(4).eval(), nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4).eval()
    with torch.no_grad():
        report = lab.explain(define(source)["f"])(torch.randn(8, 4, 32, 32), *layers)
    assert "do not share a kernel" in ask(report, "a(x)", "b(x)")


def test_the_answer_is_the_fusers_own(define):
    f = define("def f(x):\n    rows = x.softmax(1)\n    columns = x.sum(0)\n    return rows, columns")["f"]
    report = lab.explain(f)(torch.randn(64, 64))
    [refusal] = [made.reason for made in report._document.graphs[0].decisions if made.outcome == "not fused"]
    assert refusal.partition("stay apart: ")[2][1:] in report.why_not_fused("rows", "columns")
    apart = lab.explain(f, options={"off": ["fusion"]})(torch.randn(64, 64))
    assert "Fusion is switched off" in apart.why_not_fused("rows", "columns")


def test_an_operation_that_came_to_nothing_lends_no_work_to_its_line(define):
    source = """
    def f(x, w):
        a = x.sin()
        b = a.reshape(-1).reshape(8, 8) @ w
        c = a.float()
        unused = a.cos()
        again = x.sin()
        return b, c.exp() + again
    """
    report = lab.explain(define(source)["f"])(torch.ones(8, 8), torch.ones(8, 8))
    assert "`matmul` runs as a library call, so" in ask(report, "a = x", "b = a").replace(" (`mm`)", "")
    for line in ("c = a.float", "again = x"):
        answer = ask(report, line, "a = x")
        assert answer.startswith("They are fused") and "no work of its own, so this is about `sin`" in answer
    assert report.why_not_fused("b", "fx:matmul").startswith("Both come down to one step")
    assert "is in no kernel" in ask(report, "a = x", "unused")


def test_a_view_in_training_is_not_taken_for_its_backward(define):
    f = define("def f(x):\n    a = x.sin()\n    b = a[1:, ::2]\n    return b.cos().sum()")["f"]
    report = lab.explain(f)(torch.ones(8, 8, requires_grad=True))
    answer = ask(report, "b = a", "b.cos")
    assert answer.startswith("They are fused") and "so this is about `sin`" in answer and "backward" not in answer
    forward, backward = (next(k.name for k in report.kernels if k.phase == phase) for phase in ("forward", "backward"))
    assert report.why_not_fused(forward, backward) == "One runs in the forward and the other in the backward."


def test_inputs_and_lines_without_tensor_work_are_said_to_be_that(define):
    report = lab.explain(define("def f(x):\n    n = 2\n    y = x * n\n    return y")["f"])(torch.ones(4))
    assert "is an input" in report.why_not_fused("x", "y")
    with pytest.raises(ValueError, match="No tensor operation was captured"):
        ask(report, "n = 2", "y = x")
