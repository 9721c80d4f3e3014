"""The stages as a whole: what they print, what they report, and what happens when they cannot do their job."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import compiler_lab as lab
from compiler_lab import timing
from compiler_lab.api import history_of
from compiler_lab.pipeline import passes
from compiler_lab.prims.builder import PRIMS
from compiler_lab.report.why import why_not_fused
from compiler_lab.runtime import triton_build
from tests.support.engine import assert_same, launches, listing


def softmax(x):
    e = (x - x.amax(-1, keepdim=True)).exp()
    return e / e.sum(-1, keepdim=True)


def only_graph(fast):
    (segment,) = history_of(fast).segments
    return segment.compiled


def test_sin_of_cos_is_one_load_and_one_store_in_both_languages():
    x = randn(4096)
    report = lab.explain(lambda x: torch.sin(torch.cos(x)), target="sm_90")(x)
    assert_same(report.result, x.cos().sin())
    source = {kernel.language: kernel.source for kernel in report.kernels}
    assert len(report.kernels) == 2 and not report.errors
    assert source["triton"].count("tl.load(") == source["triton"].count("tl.store(") == 1
    assert len(re.findall(r"= \w+_ptr\[", source["cpp"])) == len(re.findall(r"_ptr\[.*\] = ", source["cpp"])) == 1


def test_triton_for_an_absent_gpu_is_compiled_to_ptx():
    from compiler_lab.api import compile_with
    from compiler_lab.pipeline.backends import parse_options

    fast = compile_with(softmax, parse_options(target="sm_80"))
    fast(randn(4, 64))
    (shown,) = (kernel for kernel in only_graph(fast).kernels if kernel.language == "triton")
    assert not shown.runs and ".target sm_80" in shown.assembly["ptx"] and "tt.reduce" in shown.assembly["ttir"]


@pytest.mark.parametrize(("backend", "last"), [("aot_eager", "aten"), ("prims", "prims")])
def test_a_back_end_stops_after_its_stage(backend, last):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2), nn.Softmax(1)).eval()
    fast, x = lab.compile(model, backend=backend), randn(2, 3, 9, 9)
    with torch.no_grad():
        assert_same(fast(x), model(x))
    compiled = only_graph(fast)
    assert compiled.stages[-1].name == last and compiled.atomic and not compiled.kernels


def test_one_compile_serves_three_sizes(engine):
    convolution = nn.Conv2d(3, 8, 3).to(engine.device)

    def fn(x):
        return convolution(x).reshape(x.shape[0], 8, -1).softmax(-1)

    fast = lab.compile(fn, dynamic=True)
    for shape in [(2, 3, 10, 12), (5, 3, 17, 9), (3, 3, 32, 32)]:
        engine.agree(fast, fn, randn(shape))
    assert len(engine.graphs(fast)) == 1


def test_autocast_is_traced_into_casts(engine):
    def fn(x, w):
        with torch.autocast(x.device.type, torch.bfloat16):
            return F.linear(x, w).relu(), x.sum()

    assert "cast(x, bf16)" in listing(engine.check(fn, randn(4, 8), randn(5, 8)), "prims")


def test_library_calls_and_fallbacks_are_listed(cpp):
    compiled = cpp.check(
        lambda x: torch.special.zeta(x @ x + 20, 2.0) * 2, randn(3, 3), fallbacks=["aten.special_zeta.other_scalar"]
    )
    assert compiled.library_calls == ["aten.mm"]


def test_every_decision_has_a_reason(cpp):
    compiled = cpp.check(lambda x: (x.softmax(1), x.sum(0)), randn(64, 64))
    reasons = {decision.outcome: decision.reason for decision in compiled.decisions}
    assert "saves" in reasons["fused"] and "different axes" in reasons["not fused"]
    first, second = (kernel.groups[0] for kernel in compiled.kernels)
    assert "different axes" in why_not_fused(compiled, first, second)
    assert "fused" in why_not_fused(compiled, "prims:exp", "prims:sub")


def test_fusion_can_be_switched_off(engine):
    assert launches(engine.check(softmax, randn(4, 64), options={"off": ["fusion"]})) == 5


def test_repeated_layers_share_a_kernel(cpp):
    model = nn.Sequential(*(layer for _ in range(5) for layer in (nn.Linear(16, 16), nn.LayerNorm(16))))
    compiled = cpp.check(model, randn(8, 16))
    assert len(compiled.kernels) == 1 and launches(compiled) == 5


def test_every_line_of_every_stage_leads_back_to_the_source(cpp):
    compiled = cpp.check(nn.TransformerEncoderLayer(16, 2, 32).eval(), randn(5, 2, 16))
    known = set()
    for stage in compiled.stages:
        lines = [line for line in stage.artifact.listing().lines if line.parents]
        assert lines and all(origin.stack for line in lines for origin in line.origins)
        assert all(parent in known or parent.startswith("fx:") for line in lines for parent in line.parents)
        known |= {line.id for line in stage.artifact.listing().lines}
    assert all(kernel.lines for kernel in compiled.kernels)


def test_a_long_chain_compiles(cpp):
    def chain(x):
        for _ in range(400):
            x = x.flip(0) * 0.5 + 1
        return x

    cpp.check(chain, randn(16))


def test_with_no_compiler_the_stages_still_show(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    fast, x = lab.compile(softmax), randn(4, 64)
    assert_same(fast(x), softmax(x))
    compiled = only_graph(fast)
    assert "Install g++" in compiled.notes[0] and not compiled.errors
    assert compiled.stages[-1].name == "plan" and [kernel.runs for kernel in compiled.kernels] == [False]


def test_a_fault_in_a_pass_costs_only_speed(monkeypatch):
    monkeypatch.setattr(passes, "lower", lambda *args: 1 / 0)
    x = torch.zeros(3)
    with pytest.warns(UserWarning, match="ZeroDivisionError"):
        report = lab.explain(lambda x: x.add_(1) * 2)(x)
    assert report.result.tolist() == [2, 2, 2] and x.tolist() == [1, 1, 1] and len(report.errors) == 1


def test_names_and_comments_cannot_break_a_kernel(engine, tmp_path):
    path = tmp_path / "odd.py"
    source = (
        "def fn(int, größe, tl):\n"
        "    double = int * größe  # */ ??/ \\\n"
        "    i = double.sum(1, keepdim=True)  # ''' \\ \n"
        "    threads = maximum = (i + tl).relu()\n"
        "    return threads, maximum, double\n"
    )
    path.write_text(source, encoding="utf-8")
    exec(compile(source, str(path), "exec"), namespace := {})
    assert "größe" in engine.check(namespace["fn"], randn(3, 20), randn(3, 20), randn(3, 20)).kernels[0].source


def test_timing_leaves_inputs_and_generators_alone(engine):
    def fn(x, w):
        x.add_(1)
        return (x @ w).sin() + torch.rand_like(x)

    fast, inputs = lab.compile(fn), engine.place((randn(8, 8), randn(8, 8)))
    fast(*inputs)
    before, state = inputs[0].clone(), torch.get_rng_state()
    timings = list(timing.measure(only_graph(fast), inputs))
    assert {timed.kind for timed in timings} >= {"kernel", "library", "graph"}
    assert all(timed.median_us > 0 for timed in timings if timed.kind == "graph")
    assert torch.equal(inputs[0], before) and torch.equal(torch.get_rng_state(), state)


def test_the_prims_are_a_small_set():
    assert 50 < len(PRIMS) <= 100 and all(callable(prim.reference) for prim in PRIMS.values())


def test_without_triton_its_source_still_shows_and_the_cpp_runs(monkeypatch):
    monkeypatch.setattr(triton_build, "unavailable_reason", lambda: "Triton is not installed")
    report = lab.explain(softmax, target="sm_90")(randn(4, 64))
    assert {(kernel.language, kernel.runs) for kernel in report.kernels} == {("cpp", True), ("triton", False)}
    assert report.notes == ["The Triton kernels have no PTX, because Triton is not installed."] and not report.errors
