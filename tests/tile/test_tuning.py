"""Tiles that are searched for or made to fit, and the launcher that takes a kernel to the driver."""

import ctypes
import struct
from dataclasses import replace
from unittest import mock

import pytest
import torch

import compiler_lab as lab
from compiler_lab.ir.target import Target
from compiler_lab.runtime import clock, cuda, tuning
from compiler_lab.tile import search
from compiler_lab.tile.schedule import neighbours
from tests.support.engine import listing

PROGRAMS = {
    "pointwise": lambda x: x.sin() * 2,
    "rows": lambda x: x.softmax(-1),
    "columns": lambda x: x.sum(0),
    "transposed": lambda x: x[:, :40] + x[:, :40].t(),
}


@pytest.fixture
def triton(engine, tmp_path, monkeypatch):
    if engine.language != "triton":
        pytest.skip("only Triton has tiles")
    monkeypatch.setenv("COMPILER_LAB_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "_LEAST_TRAFFIC", 0)
    return engine


def reasons(compiled, rule):
    return [decision.reason for decision in compiled.decisions if decision.rule == rule]


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_fastest_candidate_runs_and_is_remembered(triton, monkeypatch, name):
    fn, x, samples = PROGRAMS[name], torch.randn(40, 300), []
    (default,) = triton.check(fn, x).kernels

    def sample(action, device):
        action()
        samples.append(action)
        return 1.0 if len(samples) == 2 else 5.0, 0.0

    monkeypatch.setattr(clock, "sample", sample)
    monkeypatch.setattr(search, "_MOST_ROUNDS", 1)
    tuned = triton.check(fn, x, mode="max-autotune-no-cudagraphs")
    tiled = tuned.executable.plan.table.tiled(tuned.kernels[0])
    assert tuned.kernels[0].schedule == neighbours(tiled.nest.loop, default.schedule, tiled.target)[0]
    assert str(tuned.kernels[0].schedule) in listing(tuned, "tiles")
    assert reasons(tuned, "tune-tiles")[0].count("µs") == len(samples) > 1
    samples.clear()
    assert triton.check(fn, x, mode="max-autotune-no-cudagraphs").kernels[0].source == tuned.kernels[0].source
    assert not samples


@pytest.mark.gpu
def test_tuning_on_the_card_leaves_the_inputs_alone():
    def fn(x):
        return x.mul_(2).softmax(-1)

    ours, theirs = (torch.linspace(0, 1, 1 << 22, device="cuda").view(-1, 1024) for _ in range(2))
    report = lab.explain(fn, mode="max-autotune")(ours)
    torch.testing.assert_close((report.result, ours), (fn(theirs), theirs))
    assert not report.errors and "The candidates were" in report.to_json()


def test_too_little_memory_to_tune_is_noted(triton, monkeypatch):
    def out_of_memory(*args):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(search, "climb", out_of_memory)
    x = triton.place(torch.randn(40, 300))
    report = lab.explain(PROGRAMS["rows"], mode="max-autotune-no-cudagraphs")(x)
    torch.testing.assert_close(report.result, x.softmax(-1))
    assert not report.errors and "too little memory to tune" in report.to_json()


def test_a_tile_too_large_for_the_card_is_built_smaller(triton, monkeypatch):
    fn, x = (lambda x: x + x.t()), torch.randn(64, 64)
    (default,) = triton.check(fn, x).kernels
    small = replace(Target.of(torch.device(triton.device)), shared_bytes=1024)
    with mock.patch.object(Target, "of", lambda device: small):
        fitted = triton.check(fn, x)
    assert fitted.kernels[0].schedule.elements < default.schedule.elements
    assert "shared memory" in reasons(fitted, "fit-tiles")[0]


def test_the_launcher_passes_what_the_driver_expects_and_leaves_the_rest_to_python():
    launched, left, statuses = [], [], [0, 201]

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, *[ctypes.c_uint] * 7, *[ctypes.c_void_p] * 3)
    def driver(*arguments):
        pointers = ctypes.cast(arguments[9], ctypes.POINTER(ctypes.POINTER(ctypes.c_int64)))
        launched.append((*arguments[:9], [pointers[n][0] for n in range(5)], arguments[10]))
        return statuses.pop(0)

    kernel = struct.pack("6Q", ctypes.cast(driver, ctypes.c_void_p).value, 1234, 128, 512, 2, 5)
    calls = [(1 << 47, 32, -7, 3), (16, 34, 7, 3), (16, 32, 7, 0), (16, 32, 7, 3)]
    for call in calls:
        cuda.start_loading()().launch(kernel, lambda: 99, lambda *arguments: left.append(arguments), *call)
    assert launched[0] == (1234, 3, 1, 1, 128, 1, 1, 512, 99, [1 << 47, 32, -7, 0, 0], None)
    assert len(launched) == 2 and left == calls[1:]
