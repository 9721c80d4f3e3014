"""`explain`, `report_of`, and what a report holds."""

import dis
import inspect
import json
import re
import subprocess
import sys
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import compiler_lab as lab
from compiler_lab.capture import hook
from compiler_lab.explaining import engines
from compiler_lab.report.collect import collect
from compiler_lab.runtime import extensions
from tests.operators import fuzz


def trig(x):
    return torch.sin(torch.cos(x))


def branch(x):
    y = x * 2
    if y.sum() > 0:
        return y.sin()
    return y.cos()


def around_a_product(x, w):
    before = x.relu()
    product = before @ w
    after = product.tanh()
    return after


def line_of(function, offset):
    return (__file__, function.__code__.co_firstlineno + offset)


def test_explain_runs_once_and_reports_every_member():
    calls = []

    def counted(x):
        calls.append(1)
        return trig(x)

    x = torch.randn(32)
    report = lab.explain(counted, target="sm_80")(x)
    torch.testing.assert_close(report.result, trig(x))
    assert calls == [1]
    [graph] = report.graphs
    assert isinstance(graph.fx, torch.fx.GraphModule)
    assert "torch.cos(x)" in graph.stages["fx"]
    assert [(k.language, k.phase, k.runs) for k in report.kernels] == [
        ("cpp", "forward", True),
        ("triton", "forward", False),
    ]
    assert all(line_of(trig, 1) in kernel.lines and kernel.name in kernel.source for kernel in report.kernels)
    assert report.breaks == report.recompiles == report.library_calls == report.fallbacks == report.errors == []


def test_a_break_has_its_line_reason_and_hint():
    report = lab.explain(branch)(torch.ones(4))
    [stop] = report.breaks
    assert (stop.filename, stop.line) == line_of(branch, 2)
    assert stop.reason in repr(report) and stop.hint
    assert [(s.resumes, s.ends_in) for s in report._document.segments] == [(None, 0), (0, None)]


def test_the_bytecode_diff_is_of_the_code_that_runs():
    report = lab.explain(lambda x: trig(x) + 1, backend="eager")(torch.ones(4))
    lines = report._document.segments[0].bytecode
    kept = [line.text.split()[0] for line in lines if line.mark in ("", "added")]
    assert kept == [instruction.opname for instruction in dis.get_instructions(report._segments[0].rewritten)]
    assert any(line.mark == "removed" and "trig" in line.text for line in lines)
    assert any(line.mark == "absorbed" and "cos" in line.text for line in lines)


def test_report_of_runs_nothing_and_holds_no_inputs():
    fast = lab.compile(trig)
    assert lab.report_of(fast).graphs == []
    fast(torch.ones(4)), fast(torch.ones(4)), fast(torch.ones(4, dtype=torch.float64))
    report = lab.report_of(fast)
    assert [graph.calls for graph in report.graphs] == [2, 1]
    assert report.recompiles[0].cause == "A tensor's dtype or device changed"
    with pytest.raises(ValueError, match="holds no inputs"):
        report.measure()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lab.explain(trig, engine="torch", options={"fast": 1}), "option fast"),
        (lambda: lab.explain(trig, engine="jax"), "valid engines are: lab"),
        (lambda: lab.explain(trig, target="sm_1"), "sm_90"),
        (lambda: lab.explain(trig, fast=True), "fullgraph"),
        (lambda: lab.explain(torch.ones(2)), "function or a module"),
        (lambda: lab.report_of(trig), "compile"),
    ],
)
def test_bad_arguments_name_the_valid_ones(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_why_not_fused_names_what_stands_between():
    report = lab.explain(around_a_product)(torch.randn(8, 8), torch.randn(8, 8))
    first, second = report.kernels
    assert "product" in report.why_not_fused("before", "after")
    assert "product" in report.why_not_fused(first.name, second.name)
    with pytest.raises(ValueError, match=r"Some that exist: .*after"):
        report.why_not_fused("before", "aftr")


def test_timing_covers_every_launch_and_changes_nothing():
    x, w = torch.randn(64, 64), torch.randn(64, 64)
    report = lab.explain(around_a_product)(x, w)
    before, state = x.clone(), torch.get_rng_state()
    timings = report.measure(60)
    assert sorted(timing.kind for timing in timings) == ["graph", "graph", "kernel", "kernel", "library"]
    assert all(timing.median_us > 0 for timing in timings)
    assert "(graphs only)" in repr(report)
    assert torch.equal(x, before) and torch.equal(torch.get_rng_state(), state)


def test_inputs_that_were_changed_in_place_are_not_replayed():
    x = torch.randn(1024)
    report = lab.explain(trig)(x)
    x.data = x.data[:2].clone()
    assert report.measure() == []


def test_inputs_over_the_cap_are_not_held(monkeypatch):
    monkeypatch.setattr("compiler_lab.report.stopwatch.INPUT_CAP", 100)
    report = lab.explain(trig)(torch.randn(1024))
    assert report.measure() == []
    assert "not timed" in report.notes[0]


PROGRAMS = {
    "convolutions": lambda: (
        nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()).eval(),
        torch.randn(2, 3, 8, 8),
    ),
    "layers": lambda: (nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8), nn.Softmax(-1)), torch.randn(4, 8)),
    "views": lambda: (lambda x: torch.cat([x.t()[1:], x[:, :1].t() * 2]).cumsum(0).mean(1), torch.randn(4, 4)),
    "mutation": lambda: (lambda x: x.add_(1)[0].mul_(2).sum(), torch.randn(4, 4)),
    "break": lambda: (branch, torch.ones(4)),
}


@pytest.mark.parametrize(("name", "training"), [*((name, False) for name in PROGRAMS), ("layers", True)])
def test_every_node_and_kernel_leads_back_to_a_source_line(name, training):
    function, x = PROGRAMS[name]()
    with torch.set_grad_enabled(training):
        report = lab.explain(function, target="sm_90")(x)
    assert report.kernels
    assert_all_leads_to_source(report)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seeds", [range(25), pytest.param(range(25, 500), marks=pytest.mark.slow)], ids=str)
def test_so_does_everything_in_a_random_program(seeds, tmp_path):
    kernels = 0
    for seed in seeds:
        program, path = fuzz.generate(seed), tmp_path / f"program_{seed}.py"
        if isinstance(fuzz.attempt(fuzz.observe, program, program.function(), program.sizes[0]), Exception):
            continue  # Eager has no gradient for it.
        path.write_text(program.source())
        namespace = dict(inspect.unwrap(program.function()).__globals__)
        exec(compile(program.source(), path, "exec"), namespace)
        report = lab.explain(namespace["program"], dynamic=program.dynamic)(*program.inputs(program.sizes[0]))
        assert_all_leads_to_source(report)
        kernels += len(report.kernels)
    assert kernels > len(seeds)


def assert_all_leads_to_source(report):
    document = report._document
    source = {(file.name, line.number) for file in document.files for line in file.lines}
    assert not report.errors
    assert all(kernel.lines and kernel.lines <= source for kernel in report.kernels)
    for graph in document.graphs:
        traced = set()
        for stage in graph.stages:
            nodes = [line for line in stage.lines if line.id]
            for line in nodes:
                stacks = [document.origins[origin].stack for origin in line.origins]
                places = {(document.places[at].filename, document.places[at].line) for s in stacks for at in s}
                if (places and places <= source) or traced.intersection(line.parents):
                    traced.add(line.id)
            assert [line.text for line in nodes if line.id not in traced] == [], stage.name


def test_explain_needs_no_jupyter(tmp_path):
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["IPython", "ipywidgets", "anywidget", "traitlets", "jupyterlab", "ipykernel"]))
import torch, compiler_lab as lab
report = lab.explain(lambda x: x.sin())(torch.ones(4))
report.save({str(tmp_path / "report.json")!r})
print(report)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "1 graph, 1 kernel, no graph breaks" in done.stdout, done.stderr
    assert json.loads((tmp_path / "report.json").read_text())["version"] == 1


def test_the_order_of_the_run_and_the_time_at_a_break_are_recorded(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("compiler_lab.report.trail.perf_counter", lambda: now[0])

    @lab.disable
    def wait():
        now[0] += 2.0

    def step(x):
        y = x.sin()
        wait()
        return y.cos() if y.sum() > 0 else y.tan()

    engine, _ = engines.choose("lab", None, backend="eager")
    history = engine.history()
    fast = engine.compile(step, history)
    fast(torch.ones(2)), fast(-torch.ones(2))
    history.restart_counts()
    for sign in (-1, -1, 1):
        fast(sign * torch.ones(2))
    document = collect([history], {}, None)
    last_operations = [document.segments[index].graph.stages[0].lines[-2].text for index in document.order]
    assert [re.findall("sin|cos|tan|>", text)[-1] for text in last_operations] == ["sin", ">", "tan", "sin", ">", "cos"]
    assert [(stop.count, stop.seconds) for stop in document.breaks] == [(3, 6.0), (3, 0.0)]


def test_the_roofline_has_both_roofs():
    report = lab.explain(lambda x: (x @ x).sin())(torch.randn(64, 64))
    report.measure(60)
    timing = report._document.timing
    assert timing.peak_bandwidth > 0 and timing.peak_arithmetic > 0 and timing.arithmetic_type == "float32"


def test_a_build_that_happens_once_is_no_part_of_a_breaks_cost(monkeypatch):
    now, load = [0.0], extensions.load
    monkeypatch.setattr("compiler_lab.report.trail.perf_counter", lambda: now[0])
    monkeypatch.setattr("compiler_lab.progress.time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(hook, "load", cache(hook.load.__wrapped__))

    def build(name, source):
        now[0] += 100.0 * (name == "frame_hook")
        return load(name, source)

    monkeypatch.setattr(extensions, "load", build)
    report = lab.explain(lambda x: sorted(x.sin().unbind(), key=float)[0].cos(), backend="eager")(torch.ones(2))
    assert now == [100.0] and report.breaks and sum(stop.seconds for stop in report.breaks) < 1
