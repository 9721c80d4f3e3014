"""A seeded slice of the fuzzer, and proof that it can fail."""

import random
import re
import shutil
import subprocess
import sys
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

import compiler_lab as lab
from compiler_lab.codegen import cpp
from compiler_lab.fuse import inline
from compiler_lab.pipeline.backends import rule_names
from compiler_lab.prims import elementwise
from compiler_lab.prims.lowerings import views
from tests.operators import fuzz, observers
from tests.operators.motifs import MOTIFS

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(
    ("engine", "seeds"),
    [
        ("cpp", range(60)),
        ("interpreter", range(60, 70)),
        pytest.param("gpu", range(75, 175), marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_random_programs_match_eager(engine, seeds):
    context, outcomes = nullcontext, Counter()
    if engine == "interpreter":
        pytest.importorskip("triton")
        from tests.support.interpreter import interpreted_triton as context
    with context():
        for seed in seeds:
            program = fuzz.generate(seed, "cuda" if engine == "gpu" else "cpu")
            outcome, why = fuzz.run(program)
            assert outcome != "failed", fuzz.describe(program, why)
            outcomes[outcome] += 1
    assert_mostly_compiled(outcomes)


def assert_mostly_compiled(outcomes):
    # "eager" means that some part was, as at a break. `nonzero` is a fallback.
    assert outcomes["generated"] + outcomes["library"] > 0.5 * outcomes.total(), outcomes
    assert outcomes["eager"] + outcomes["untried"] < 0.4 * outcomes.total(), outcomes


ONLY_IN_TRITON = {"odd-rows", "online-softmax", "estimate-tiles", "quick-functions", "pad-products", "few-channels"}
ONLY_IN_TRITON |= {"generate-products", "skip-hidden-blocks", "masked-attention", "bias-in-passing"}
ONLY_IN_TRITON |= {"split-scan", "depthwise-as-sum", "windowed-products", "unbatch-products"}
ONLY_IN_TRITON |= {"split-float32", "joined-scores", "one-row", "split-keys", "float32-attention", "dropped-weights"}
ONLY_IN_TRITON |= {"short-products", "split-few-rows", "early-loads"}
ONLY_ON_A_GPU = {"cuda-graphs", "tune-tiles", "varying-attention"}


@pytest.mark.parametrize(
    "rule", [pytest.param(rule, marks=[pytest.mark.gpu] * (rule in ONLY_ON_A_GPU)) for rule in rule_names()]
)
def test_the_fuzzer_reaches_each_rule(rule):
    """A new rule needs a motif in `motifs.py`."""
    context, device = nullcontext, "cuda" if rule in ONLY_ON_A_GPU else "cpu"
    if rule in ONLY_IN_TRITON:
        pytest.importorskip("triton")
        from tests.support.interpreter import interpreted_triton as context
    programs = (fuzz.generate(seed, device, motif) for seed in range(12) for motif in MOTIFS if motif.rule == rule)
    with context():
        assert any(rule in fuzz.rules_reached(program) for program in programs)


def test_the_fuzzer_draws_every_setting():
    programs = [fuzz.settings(random.Random(seed), seed) for seed in range(6000)]
    assert {program.observer for program in programs} == {*observers.FORWARD_ONLY, *observers.WITH_GRADIENTS}
    assert {program.motif.rule for program in programs if program.motif} == set(rule_names())
    assert {program.overlap for program in programs} == {"", "same", "view", "storage"}
    assert {program.inference for program in programs} == {"", "block", "decorator"}
    assert {program.exponents[0] for program in programs} == {0, *fuzz.EXPONENTS}


@pytest.mark.parametrize("overlap", ["same", "view", "storage"])
def test_overlapping_inputs_share_memory(overlap):
    program = fuzz.Program(1, "cpu", ((4, 4, 4),), overlap=overlap)
    a, b, _ = program.inputs(program.sizes[0])
    assert b.data_ptr() - a.data_ptr() == (overlap != "same") * a.element_size()
    assert (a.untyped_storage() is b.untyped_storage()) == (overlap != "storage")


FAULTS = {
    "slices start at 0": lambda: mock.patch.object(views, "_start", lambda x, dim, start: 0),
    "counters add wrongly": lambda: mock.patch.dict(inline._ON_INDICES, {elementwise.sub: lambda a, b: a + b}),
    "maxima are minima": lambda: mock.patch.dict(cpp.HELPERS, maximum=cpp.HELPERS["maximum"].replace("a < b", "a > b")),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found_and_shrunk(fault):
    with FAULTS[fault]():
        programs = map(fuzz.generate, range(300))
        failing = next(program for program in programs if fuzz.run(program)[0] == "failed")
        assert len(fuzz.shrink(failing).lines) <= 4
    assert fuzz.run(failing)[0] != "failed"


def command(*flags):
    words = [sys.executable, "-m", "tests.operators.fuzz_many", *flags]
    return subprocess.run(words, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--start=1000 --count=3000", "--start=4000 --count=500 --interpret"])
def test_many_programs_match_eager(flags):
    """In workers, since a few of them crash eager."""
    done = command(*flags.split())
    assert done.returncode == 0, done.stdout + done.stderr
    assert_mostly_compiled(Counter({name: int(n) for n, name in re.findall(r"(?m)^ *(\d+) (\w+)$", done.stdout)}))


@pytest.mark.slow
def test_shards_and_jobs_cover_each_seed_once():
    runs = [command("--start=5", "--count=7", f"--shard={n}/2", "--jobs=2", "--verbose") for n in (1, 2)]
    seeds = [int(line.split()[1]) for run in runs for line in run.stdout.splitlines() if line.startswith("seed ")]
    assert sorted(seeds) == list(range(5, 12)) and [run.returncode for run in runs] == [0, 0]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_the_sanitizer_sees_a_read_that_changes_no_result(tmp_path, monkeypatch):
    stray_read = r"s/^\( *\)const .* = \(\w*_ptr\)\[\(.*\)\];$/& { volatile auto stray = \2[\3 + 1]; }/"
    (compiler := tmp_path / "g++").write_text(f"#!/bin/sh\nsed '{stray_read}' | g++ \"$@\"\n")
    compiler.chmod(0o755)
    assert command("--count=3", "--sanitize").returncode == 0
    monkeypatch.setenv("CXX", str(compiler))
    done = command("--count=3", "--sanitize")
    assert done.returncode == 1 and "heap-buffer-overflow" in done.stdout and "def program" in done.stdout


@pytest.mark.parametrize(
    ("line", "exponent", "is_luck"),
    [("v0 = a @ b.mT", 64, True), ("v0 = a @ b.mT", 0, False), ("v0 = a.softmax(-1) * b", 0, False)],
)
def test_only_a_result_that_eager_gets_by_luck_is_excused(line, exponent, is_luck):
    motif = next(motif for motif in MOTIFS if motif.rule == "fusion")
    program = fuzz.Program(
        2, "cpu", ((8, 17, 1),), exponents=(exponent,) * 3, motif=motif, lines=(line,), returned=("v0",)
    )
    program = replace(program, motif=replace(motif, dtypes=("f32",)), rounded=frozenset({"v0"}))
    wrong = lab.compile(lambda *inputs: [torch.ones_like(y) for y in program.function()(*inputs)])
    assert fuzz.run(program, fast=wrong)[0] == ("untried" if is_luck else "failed")
