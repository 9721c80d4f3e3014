"""`target=` shows what that GPU would run, from its own rules, groups and schedules."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import compiler_lab as lab
from compiler_lab.api import compile_with, history_of
from compiler_lab.pipeline.backends import parse_options
from compiler_lab.runtime import triton_build
from tests.notebook.conftest import notebook  # noqa: F401


@pytest.fixture(autouse=True)
def without_ptx(monkeypatch):
    build = triton_build.compile_all
    monkeypatch.setattr("compiler_lab.runtime.triton_build.compile_all", lambda ks: build([k for k in ks if k.runs]))


def explained(function, *inputs, target="sm_90", **options):
    report = lab.explain(function, target=target, **options)(*inputs)
    assert report.errors == [] and {kernel.runs for kernel in report.kernels} == {True, False}
    return report


def triton_of(report):
    return [kernel for kernel in report.kernels if not kernel.runs]


def test_its_lowerings_are_the_gpus():
    """On a CPU a deviation is accumulated in float64, as eager does there."""
    report = explained(lambda x: x.std(-1), torch.randn(8, 64))
    stages = report.graphs[0].stages
    assert "f64" in stages["prims"] and "f64" not in stages["gpu_prims"]
    assert not any("float64" in kernel.source for kernel in triton_of(report))


def test_its_rules_follow_the_card():
    """128 rows keep a CPU or a T4 busy. For the 132 processors of an H200, each row is split."""
    groups = {}
    for target in ("sm_75", "sm_90"):
        stages = explained(lambda x: x.sin().amax(1), torch.zeros(128, 1 << 16), target=target).graphs[0].stages
        groups |= {"cpu": stages["fuse"].count("# loops"), target: stages["gpu_fuse"].count("# loops")}
    assert groups == {"cpu": 1, "sm_75": 1, "sm_90": 2}


def test_a_decomposition_that_makes_tensors_needs_no_gpu():
    report = explained(lambda x: x.diag_embed().sin(), torch.randn(4, 4))
    assert "diag_embed(" not in report.graphs[0].stages["gpu_fuse"] and len(triton_of(report)) == 1


def test_training_has_every_stage_and_every_link_holds():
    report = explained(nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8)), torch.randn(4, 8))
    [graph] = report._document.graphs
    shown = [stage.name for stage in graph.stages if stage.target]
    each = ["fuse", "loops", "tiles", "plan"]
    whole = [f"gpu_{name}" for name in ("prims", "simplify", "partition", *each)]
    assert shown == whole + [f"backward_gpu_{name}" for name in each]
    ids = {line.id for stage in graph.stages for line in stage.lines}
    for kernel in graph.kernels:
        named = {*kernel.groups, *(parent for line in kernel.text for parent in line.parents)}
        assert named <= ids and {"gpu_" in id_.partition(":")[0] for id_ in named} == {not kernel.runs}
    assert {kernel.phase for kernel in triton_of(report)} == {"forward", "backward"}


def test_what_runs_and_its_figures_are_the_same_with_and_without():
    def f(x):
        return F.gelu(x).sum(0).softmax(-1)

    x = torch.randn(64, 64)
    without, with_it = lab.explain(f)(x), explained(f, x)
    assert not lab.diff(without, with_it) and repr(without).split("\n")[0] == repr(with_it).split("\n")[0]
    assert [step.id for step in without.measure(60)] == [step.id for step in with_it.measure(60)]


def test_it_adds_no_guard():
    guards = []
    for target in (None, "sm_90"):
        fast = compile_with(lambda x: x.sin().sum() + x.softmax(-1), parse_options(target=target, dynamic=True))
        fast(torch.randn(300, 700))
        [segment] = history_of(fast).segments
        assert bool(segment.compiled.preview) == bool(target) and segment.compiled.errors == []
        guards.append(segment.guards)
    assert guards[0] == guards[1]


def test_a_fault_in_it_costs_the_graph_nothing(monkeypatch):
    monkeypatch.setattr("compiler_lab.pipeline.driver.preview", lambda *args: 1 / 0)
    with pytest.warns(UserWarning, match="no kernels for sm_90"):
        report = lab.explain(lambda x: x.sin(), target="sm_90")(torch.ones(4))
    assert [kernel.runs for kernel in report.kernels] == [True] and "ZeroDivisionError" in report.errors[0]


def test_why_not_fused_answers_for_the_gpu_too():
    report = explained(lambda x, w: (x.sin() @ w).cos(), *torch.ones(2, 8, 8, dtype=torch.float64))
    first, second = (kernel.groups[0] for kernel in report._document.kernels if not kernel.runs)
    assert "has to run between them" in report.why_not_fused(first, second)
    assert "Pick both in one" in report.why_not_fused(first, "fuse:group0")


def test_a_kernels_script_has_the_gpus_own_buffers_and_its_panes_can_be_shown(notebook):  # noqa: F811
    notebook.run("x = torch.randn(1 << 22)")
    report = notebook.compile("y = x.sin().sum()", "--no-timing --target sm_90 --show gpu_tiles,backward_loops")
    parts = re.search(r"loops \[(\d+)\]", report.graphs[0].stages["gpu_fuse"])[1]
    script = notebook.ask("kernel script", segment=0, name=triton_of(report)[0].name, language="triton")
    assert f"tensor(({parts},)" in script
