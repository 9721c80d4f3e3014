"""The disk cache costs only time when anything goes wrong with it, and stays within its size."""

import os
import threading
import time
from unittest import mock

import pytest
import torch

import compiler_lab as lab
from compiler_lab import progress
from compiler_lab.api import history_of
from compiler_lab.cli import main
from compiler_lab.runtime import cache as disk
from compiler_lab.runtime import cpp_build, triton_build, triton_compiler


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("COMPILER_LAB_CACHE_DIR", str(tmp_path / "un café à côté"))
    return disk.root()


@pytest.fixture
def builds(monkeypatch):
    """Compiles a kernel as a new process would, and says how many times the C++ compiler ran."""
    assert cpp_build.unavailable_reason() is None
    runs, run = [], cpp_build.subprocess.run
    monkeypatch.setattr(cpp_build.subprocess, "run", lambda words, **kwargs: runs.append(words) or run(words, **kwargs))

    def build(scale=3):
        monkeypatch.setattr(cpp_build, "_loaded", {})
        runs.clear()
        report = lab.explain(lambda x: x.sin() * scale)(x := torch.arange(5.0))
        torch.testing.assert_close(report.result, x.sin() * scale)
        assert not report.errors and report.kernels[0].runs and "sin" in report.kernels[0].source
        return sum("c++" in words for words in runs)  # The frame hook, which is C, may be built too.

    return build


def kernel_entries(home):
    return list((home / "cpp").iterdir())


def test_a_kernel_is_built_once(home, builds):
    assert [builds(), builds(), builds(scale=4)] == [1, 0, 1]
    assert all(not path.stat().st_mode & 0o077 for path in (home, home / "cpp", *kernel_entries(home)))


def test_an_edit_that_leaves_a_cpp_kernel_as_it_was_neither_builds_nor_loads_it_again():
    x = torch.randn(77)
    first = lab.explain(lambda x: x.sin() * 5)(x)
    with mock.patch.object(cpp_build, "_library", side_effect=AssertionError):
        second = lab.explain(lambda x: x.sin() * 5)(x)
    old, new = (next(k for k in report.kernels if k.language == "cpp") for report in (first, second))
    assert old.source != new.source and new.runs and not second.errors
    assert torch.equal(first.result, second.result)


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: b"x" + data])
def test_a_damaged_entry_is_rebuilt(home, builds, damage):
    builds()
    (entry,) = kernel_entries(home)
    data = entry.read_bytes()
    entry.unlink()
    entry.write_bytes(damage(data))
    assert [builds(), builds()] == [1, 0]


def test_another_kernels_entry_is_not_loaded(home, builds):
    builds(scale=5)
    (first,) = kernel_entries(home)
    builds(scale=6)
    (second,) = set(kernel_entries(home)) - {first}
    first.replace(second)
    assert builds(scale=6) == 1


def test_a_full_disk_costs_only_time(home, builds, monkeypatch):
    def full(*args):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(disk.Path, "replace", full)
    assert [builds(), builds()] == [1, 1]
    assert not kernel_entries(home)


@pytest.mark.parametrize("folder", ["", "cpp"])
def test_a_folder_that_others_can_write_is_refused(home, builds, folder):
    builds()
    (home / folder).chmod(0o777)
    with pytest.warns(UserWarning, match="other users can write"):
        assert builds() == 1


def test_the_entries_unused_for_longest_are_evicted(home, monkeypatch):
    monkeypatch.setenv("COMPILER_LAB_CACHE_MB", "0.05")
    paths = [disk.directory("triton") / disk.key_of(n) for n in range(12)]
    for age, path in enumerate(paths):
        disk.write(path, bytes(10_000))
        os.utime(path, (0, time.time() - 100 + age))
        assert disk.read(paths[0])
    assert [path.exists() for path in paths] == [True, *[False] * 8, True, True, True]


def test_the_command_shows_and_clears_only_our_entries(home, builds, capsys):
    builds()
    (home / "cpp" / "notes.txt").write_text("mine")
    (home / "cpp" / f"{disk.key_of(1)}.so.{'0' * 12}.partial").write_text("a killed process left this")
    assert main(["cache", "info"]) == 0
    assert "C++ kernels: 2 entries" in capsys.readouterr().out
    assert main(["cache", "clear"]) == 0
    assert [path.name for path in kernel_entries(home)] == ["notes.txt"]


def test_only_a_long_compile_shows_its_stages(monkeypatch):
    lines = []
    token = progress.listener.set(lines.append)
    try:
        for seconds in (1e9, 0):
            monkeypatch.setattr(progress, "QUIET_SECONDS", seconds)
            assert not lines
            lab.compile(lambda x: x.cos())(torch.ones(3))
    finally:
        progress.listener.reset(token)
    assert any("fusion groups" in line for line in lines) and lines[-1] == ""


def test_workers_build_what_this_process_would_and_their_errors_are_raised_here():
    pytest.importorskip("triton")
    from tests.support.interpreter import interpreted_triton

    fast = lab.compile(lambda x: [x[:n].sin().sum() for n in range(10, 50, 10)])
    with interpreted_triton():
        fast(torch.randn(64))
    (segment,) = history_of(fast).segments
    orders = [triton_build._order(kernel, True) for kernel in segment.compiled.kernels]
    here = [triton_compiler.build(**order)[1] for order in orders]
    with mock.patch.multiple(triton_compiler, _cores=lambda: 4, _has_built=threading.Event()):
        with mock.patch.object(triton_compiler, "build", side_effect=AssertionError):
            assert len(orders) == 4 and [facts for _, facts in triton_compiler.build_all(orders)] == here
        with pytest.raises(SyntaxError):
            triton_compiler.build_all([*orders, orders[0] | {"source": "def"}])


@pytest.mark.parametrize("in_a_callee", [False, True])
def test_a_build_that_another_thread_upset_is_made_again_alone(home, in_a_callee):
    triton = pytest.importorskip("triton")
    from tests.support.interpreter import interpreted_triton

    build, caller, upset = triton_compiler.build, threading.current_thread(), []

    def racing(**order):
        if threading.current_thread() is caller:
            return build(**order)
        upset.append(order["name"])
        error = SystemError("AST constructor recursion depth mismatch (before=39, after=34)")
        if in_a_callee:
            raise triton.CompilationError(None, None) from error
        raise error

    x = torch.randn(64, requires_grad=True)
    fast = lab.compile(lambda x: x.sin().sum())
    with interpreted_triton(), mock.patch.object(triton_compiler, "build", racing):
        fast(x).backward()
    report = lab.report_of(fast)
    assert not report.errors and {kernel.phase for kernel in report.kernels} == {"forward", "backward"}
    assert upset == [kernel.name for kernel in report.kernels]
    torch.testing.assert_close(x.grad, x.detach().cos())


def test_an_edit_that_leaves_a_triton_kernel_as_it_was_does_not_build_it_again():
    pytest.importorskip("triton")
    x = torch.randn(77)
    first = lab.explain(lambda x: x.sin() * 5, target="sm_90")(x)
    with mock.patch.object(triton_compiler, "build", side_effect=AssertionError):
        second = lab.explain(lambda x: x.sin() * 5, target="sm_90")(x)
    old, new = (next(k for k in report.kernels if k.language == "triton") for report in (first, second))
    assert old.source != new.source and old.assembly["ptx"] == new.assembly["ptx"] and not second.errors
