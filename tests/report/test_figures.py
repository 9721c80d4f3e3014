"""Counts, bytes and shares are those of what really ran, at the sizes that it ran at."""

import re
from collections import Counter

import pytest
import torch
from torch import nn

import compiler_lab as lab
from compiler_lab.plan.instructions import Launch
from compiler_lab.report.costs import costs
from compiler_lab.runtime.executor import Executable
from tests.notebook.conftest import notebook  # noqa: F401
from tests.report import programs


@pytest.fixture(autouse=True)
def no_clock(monkeypatch):
    """Every step takes 10 µs and every graph 1,000, after running once."""

    def sample(action, device, cold=True):
        action()
        return (10.0 if cold else 1000.0), 0.0

    monkeypatch.setattr("compiler_lab.timing.replay.sample", sample)
    monkeypatch.setattr("compiler_lab.timing.threads_are_late", lambda: False)
    monkeypatch.setattr("compiler_lab.timing.peak_bandwidth", lambda device: 1e9)
    monkeypatch.setattr("compiler_lab.timing.peak_arithmetic", lambda device, dtype: 1e9)


def steps(report):
    found = [step for step in report.measure(60) if step.kind != "graph"]
    assert report.errors == [] and found and len(report.timings) == report._document.timing.expected
    return found


def whole(report):
    return next(found for found in report.measure(60) if found.id == "compiled")


def kernel_bytes(report):
    return sum(step.bytes for step in steps(report) if step.kind == "kernel")


def test_the_bytes_before_fusion_are_those_with_fusion_off():
    def chain(x):
        return ((x.sin() + 1).cos() * 2).exp()

    report = lab.explain(chain)(torch.ones(5000))
    assert (kernel_bytes(report), whole(report).unfused_bytes) == (40_000, 200_000)


@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 60), marks=pytest.mark.slow)], ids=str)
def test_bytes_and_counts_equal_the_plans(notebook, monkeypatch, seeds):  # noqa: F811
    ran, define = Counter(), Executable._define

    def counting(self, lines):
        """The calling code itself counts its launches and calls."""
        for number, (work, _) in self.program.work.items() if len(lines) == len(self.program.lines) + 1 else ():
            lines[number + 1] += f"; ran[{(work.group if isinstance(work, Launch) else work).id!r}] += 1"
        self.program.namespace["ran"] = ran
        return define(self, lines)

    monkeypatch.setattr(Executable, "_define", counting)
    for seed in seeds:
        turns, trains = 1 + seed % 3, seed % 2
        notebook.run(f"import torch.nn.functional as F\n{programs.source(seed)}")
        cell = f"for turn in range({turns}):\n    y = (f(x, w, b) * b).sum()\n" + "    y.backward()\n" * trains
        for batch in (4, 6, 32):  # The last is served by the graph that was compiled for the second.
            notebook.names.update(zip("xwb", programs.inputs(batch, grad=True), strict=True))
            ran.clear()
            report = notebook.compile(f"# {seed}\n{cell}")
        counted = dict(ran)
        assert {step.id: step.calls for step in steps(report)} == counted
        assert any(id_.startswith("backward") for id_ in counted) == trains
        [graph] = [graph for graph in report.graphs if graph.calls]
        assert graph.calls == turns and "[s0, 8, 8]" in graph.stages["fx"]

        f, given = notebook.names["f"], programs.inputs(32, grad=True)
        fixed, apart = (
            lab.explain(lambda x, w, b, f=f: (f(x, w, b) * b).sum(), options={"off": off})(*given)
            for off in ([], ["fusion"])
        )
        for each in (fixed, apart) * trains:
            each.result.backward()
        assert whole(fixed).unfused_bytes == kernel_bytes(apart)
        listed = re.findall(r"moves ([\d.]+) (k?)B", "".join(fixed.graphs[0].stages.get(n, "") for n in STAGES[trains]))
        assert sum(float(n) * (1000 if k else 1) for n, k in listed) == pytest.approx(kernel_bytes(fixed), rel=0.01)
        calls = ([(s.bytes, s.flops) for s in steps(each) if s.kind == "library"] for each in (report, fixed))
        assert Counter(next(calls)) == Counter(next(calls))


STAGES = (("fuse",), ("fuse", "backward_fuse"))


def test_a_backward_that_never_ran_is_not_timed():
    report = lab.explain(nn.Sequential(nn.Linear(8, 8), nn.GELU()))(torch.randn(4, 8))
    assert any(kernel.phase == "backward" for kernel in report.kernels)
    assert [step.id.partition(":")[0] for step in steps(report)] == ["fuse", "fuse"]


@pytest.mark.parametrize("engine", ["torch", "both"])
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.slow
def test_nor_is_it_under_torch_compile(notebook, engine, trains):  # noqa: F811
    notebook.run("w = torch.ones(64, requires_grad=True)")
    cell = "for turn in range(3):\n    loss = w.sin().sum()\n" + "    loss.backward()" * trains
    report = notebook.compile(cell, f"--no-timing --engine {engine}")
    report.measure(60)
    calls = {step.id.startswith("backward"): step.calls for step in steps(report.other or report)}
    assert calls == ({False: 3, True: 3} if trains else {False: 3})


def test_shares_are_of_the_time_that_the_whole_graphs_take(notebook):  # noqa: F811
    notebook.run("x = torch.ones(8, 8)")
    report = notebook.compile("for turn in range(20):\n    y = ((x @ x).sin() @ x)")
    assert [step.calls for step in steps(report)] == [20] * 3 and report._document.timing.total_us == 20_000
    assert [(cost.name, cost.microseconds) for cost in costs(report._document)] == [
        ("aten.mm", 400),
        ("sin_kernel", 200),
    ]
    assert any("`aten.mm` takes 2% of the graphs' time." in advice.text for advice in report._document.verdict.advice)


def test_the_advice_points_at_the_costliest_call(monkeypatch):
    times = iter([1.0, 2.0, 50.0, 100.0, 100.0])
    monkeypatch.setattr("compiler_lab.timing.replay.sample", lambda *args, **kwargs: (next(times, 1.0), 0.0))
    report = lab.explain(lambda x, w: (x @ x).sin() @ w)(torch.ones(8, 8), torch.ones(8, 64))
    report.measure(60)
    [advice] = [
        advice for advice in report._document.verdict.advice if advice.evidence == "timing" and advice.index >= 0
    ]
    assert "`aten.mm` takes 51%" in advice.text and advice.line and report.timings[advice.index].median_us == 50


def test_a_comparison_uses_the_sizes_of_the_calls_that_were_timed(notebook):  # noqa: F811
    reports = []
    for rows in (64, 128, 4096):
        notebook.run(f"x = torch.ones({rows}, 16)")
        reports.append(notebook.compile("y = x.sin()"))
        whole(reports[-1]).median_us = rows / 20
    comparison = lab.diff(*reports[1:])
    assert (comparison.figures["Bytes moved"].first, comparison.figures["Bytes moved"].second) == (2**14, 2**19)
    assert comparison.figures["Run time"].change == "more" and "f32[4096, 16]" in repr(comparison)
    assert reports[-1]._document.graphs[-1].memory[-1].bytes == 2**18


@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 80), marks=pytest.mark.slow)], ids=str)
def test_other_names_and_comments_give_an_empty_diff(define, seeds):
    for seed in seeds:
        sources = (programs.source(seed, disguised, breaks=True) for disguised in (False, True))
        a, b = (lab.explain(define(text)["f"])(*programs.inputs(grad=seed % 2 == 1)) for text in sources)
        assert steps(a) and steps(b)
        changes = lab.diff(a, b)
        assert not changes, repr(changes)
        assert {figure.change for figure in changes.figures.values()} <= {"same", "noise"}, repr(changes)
        assert not any(line.was or line.removed for line in changes._comparison.lines)


def test_an_edited_kernel_is_read_and_timed_again():
    report = lab.explain(lambda x: x.sin())(torch.ones(8))
    before, [kernel] = steps(report), report._segments[0].compiled.kernels
    packed = report._packed
    kernel.text = kernel.text[:-1]
    report._reread()
    assert report.timings == [] and report._packed != packed and report.kernels[0].source == kernel.source
    assert steps(report) == before


def test_the_headline_counts_only_what_this_run_used(notebook):  # noqa: F811
    cell = "y = x.sin()\ny = y * len(y.tolist()) if x.ndim > 1 else y"
    notebook.run("x = torch.ones(4, 4)")
    assert "1 graph break" in notebook.compile(cell)._document.verdict.headline
    notebook.run("x = torch.ones(4)")
    report = notebook.compile(cell)
    verdict, unused = report._document.verdict, len(report.graphs) - 1
    assert verdict.headline == "1 graph, 1 kernel, no graph breaks" and verdict.tone == "plain"
    assert unused and f"also show {unused} graph" in verdict.detail
    assert not any(advice.evidence == "breaks" for advice in verdict.advice)


def test_the_explorers_own_hooks_leave_a_backward_whole(notebook):  # noqa: F811
    notebook.run("w = torch.ones(8, 8, requires_grad=True)")
    report = notebook.compile("h = (w @ w).sin()\nloss = h.cos().sum()\nloss.backward()")
    assert "backward-in-pieces" not in [made.rule for made in report._document.graphs[0].decisions]
    assert any(step.id.startswith("backward") for step in steps(report))


def test_a_backward_that_ran_in_pieces_is_not_timed_as_if_whole(notebook):  # noqa: F811
    notebook.run("w = torch.ones(8, 8, requires_grad=True)")
    report = notebook.compile("h = (w @ w).sin()\ny = h.cos().sum()\nimport os\ng, = torch.autograd.grad(y, h)")
    assert "backward-in-pieces" in [made.rule for made in report._document.graphs[0].decisions]
    assert not any(step.id.startswith("backward") for step in steps(report))
