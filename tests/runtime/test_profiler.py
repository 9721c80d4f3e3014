"""torch.profiler shows generated kernels by name, inside the program's scopes."""

import pytest
import torch
from torch.profiler import profile, record_function

import compiler_lab as lab


def paths_in(run):
    """For each event, the names from the outermost down to its own."""
    with profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        run()

    def path(event):
        return (*path(event.cpu_parent), event.name) if event else ()

    return [path(event) for event in profiler.events()]


def sound(fast):
    report = lab.report_of(fast)
    assert report.kernels and not report.errors
    return report


@record_function("decorated")
def decorated(x):
    return x.tanh()


def test_kernels_are_inside_their_scopes_and_a_backward_in_none():
    def fn(x, w):
        with record_function("outer"):
            with record_function("first"):
                x = x.sin()
            x = x @ w
        with record_function("second"):
            x = x.exp()
        return (decorated(x) @ w).cos()

    fast, x, w = lab.compile(fn, fullgraph=True), torch.rand(4, 4, requires_grad=True), torch.rand(4, 4)
    fast(x, w).sum().backward()
    x.grad = None
    paths = paths_in(lambda: fast(x, w).sum().backward())
    assert {("outer", "first", "sin_kernel"), ("second", "decorated", "exp_tanh"), ("cos_kernel",)} <= set(paths)
    assert ("outer", "aten::mm") in paths and paths.count(("outer",)) == 1
    report = sound(fast)
    backward = {kernel.name for kernel in report.kernels if kernel.phase == "backward"}
    seen = [path for path in paths if path[-1] in backward and "Backward" in path[0]]
    assert {path[-1] for path in seen} == backward and not any("outer" in path for path in seen)
    assert not report.recompiles
    torch.testing.assert_close(x.grad, torch.autograd.grad(fn(x, w).sum(), x)[0])


def test_a_scope_holds_what_runs_at_a_break_and_nothing_after_its_end():
    def fn(x, w):
        with record_function("scope"):
            x = lab.disable(torch.erf)(x.sin()).exp() @ w
        return x.cos()

    fast, x = lab.compile(fn), torch.rand(4, 4)
    fast(x, x)
    paths = paths_in(lambda: (fast(x, x), x.neg()))
    inside = {("scope", name) for name in ("sin_kernel", "aten::erf", "exp_kernel")}
    assert inside | {("cos_kernel",), ("aten::neg",)} <= set(paths)
    sound(fast)


def test_a_name_that_changes_does_not_recompile():
    def fn(x, step):
        with record_function(f"step {step}"):
            return x.sin()

    fast, x = lab.compile(fn, fullgraph=True), torch.rand(4)
    paths = paths_in(lambda: [fast(x, step) for step in range(12)])
    assert all((f"step {step}", "sin_kernel") in paths for step in range(12))
    assert len(sound(fast).recompiles) == 1


def test_a_graph_that_fails_leaves_no_scope_open():
    def fn(x, index):
        with record_function("scope"):
            lab.graph_break()
            return x[index].sin()

    fast, x = lab.compile(fn), torch.rand(4)
    fast(x, torch.tensor([1]))

    def run():
        with pytest.raises(IndexError):
            fast(x, torch.tensor([9]))
        x.neg()

    assert ("aten::neg",) in paths_in(run)
    sound(fast)


@pytest.mark.gpu
@pytest.mark.parametrize("names", [("a", "b"), ("a",)])
def test_scopes_outlast_the_recording_of_a_cuda_graph(names):
    def fn(x):
        for name in names:
            with record_function(name):
                x = x.sin() @ x
        return x

    fast, x = lab.compile(fn, mode="reduce-overhead"), torch.rand(8, 8, device="cuda")
    for _ in range(4):
        fast(x)
    assert {(name,) for name in names} <= set(paths_in(lambda: fast(x)))
    torch.testing.assert_close(fast(x), fn(x))
