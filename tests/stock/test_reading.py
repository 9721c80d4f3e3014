"""What is read from a run of `torch.compile`, against what PyTorch itself says of the same run."""

import copy
import gc
import inspect
import re
from collections import Counter
from unittest import mock

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import metrics
from torch._inductor.codegen.cpp import CppScheduling
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.utils import run_and_get_code

import compiler_lab as lab
from compiler_lab.stock import taps

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def trig(x):
    return torch.sin(torch.cos(x))


def three_breaks(x):
    y = x.sin()
    print("half-way")
    y = y * y.max().item()
    if y.sum() > 0:
        y = y.cos()
    return y


def training_step(model, optimizer, x):
    loss = model(x).softmax(-1).square().sum()
    loss.backward()
    optimizer.step()
    return loss


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(index for index, line in enumerate(lines) if text in line)


def groups(report):
    """Inductor counts each fusion group as a kernel, though on a CPU it puts neighbours in one C++ function."""
    lines = [line for graph in report._document.graphs for s in graph.stages if "fuse" in s.name for line in s.lines]
    return sum(
        int(found[1] or 1) for line in lines if (found := re.search(r"# (?:(\d+) unfused groups, )?moves", line.text))
    )


def read(target, *args):
    """The report, having checked its counts against PyTorch's counters and the code that Inductor wrote."""
    counters.clear()
    metrics.reset()
    generate, inside = CppScheduling.codegen_outer_loop_node, []

    def counting(*arguments):
        """For a group that shares only its outer loop, the counter also has the inner loops, and discarded attempts."""
        before = metrics.generated_kernel_count
        generate(*arguments)
        inside.append(metrics.generated_kernel_count - before - 1)

    with mock.patch.object(CppScheduling, generate.__name__, counting):
        report, files = run_and_get_code(lab.explain(target, engine="torch"), *args)
    assert report.errors == []
    assert len(report.graphs) == counters["stats"]["unique_graphs"] > 0
    defined = [name for text in files for name in re.findall(r"^(\w+) = async_compile\.", text, re.MULTILINE)]
    assert Counter(kernel.name for kernel in report.kernels) == Counter(defined) != {}
    assert groups(report) == metrics.generated_kernel_count - sum(inside)
    assert all(kernel.lines for kernel in report.kernels)
    return report


def breaks_by_pytorch(target, *args):
    """The distinct places at which `torch._dynamo.explain` says that a graph ended."""
    reasons = torch._dynamo.explain(target)(*args).break_reasons
    return {(reason.user_stack[-1].filename, reason.user_stack[-1].lineno) for reason in reasons}


@pytest.mark.parametrize("device", DEVICES)
def test_the_trigonometric_example_goes_through_every_stage(device):
    x = torch.randn(4096, device=device)
    report = read(trig, x)
    torch.testing.assert_close(report.result, trig(x))
    (graph,), (kernel,) = report.graphs, report.kernels
    assert list(graph.stages) == ["fx", "aten", "prims", "fuse", "plan"]
    assert all("cos" in text and "sin" in text for text in graph.stages.values())
    torch.testing.assert_close(graph.fx(x)[0], trig(x))
    assert (kernel.language, kernel.phase) == ("cpp" if device == "cpu" else "triton", "forward")
    assert kernel.lines == {(__file__, line_of(trig, "torch.sin"))} and "cos" in kernel.source
    assert report.breaks == [] and report.why_not_fused("cos", "sin").startswith("They are fused")
    segment = report._document.segments[0]
    assert any("TENSOR_MATCH" in guard and "size=[4096]" in guard for guard in segment.guards)
    assert any(line.mark == "added" and "__compiled_fn" in line.text for line in segment.bytecode)
    assert any(line.mark == "removed" and "cos" in line.text for line in segment.bytecode)
    times = {timing.name: timing for timing in report.measure(60)}
    assert set(times) == {kernel.name, "compiled", "eager"} and report.errors == []
    assert times[kernel.name].median_us > 0 and times[kernel.name].bytes == 2 * x.nbytes


@pytest.mark.parametrize("device", DEVICES)
def test_three_breaks_have_their_lines_and_plain_reasons(device, capsys):
    x = torch.ones(8, device=device)
    report = read(three_breaks, x)
    assert capsys.readouterr().out == "half-way\n"
    torch.testing.assert_close(report.result, three_breaks(x))
    assert [stop.line for stop in report.breaks] == [line_of(three_breaks, s) for s in ("print", "item", "if y")]
    assert {(stop.filename, stop.line) for stop in report.breaks} == breaks_by_pytorch(three_breaks, x)
    for stop, word in zip(report.breaks, ("print has an effect", "item() reads", "branch depends"), strict=True):
        assert word in stop.reason and stop.hint and stop.count == 1 and stop.live["y"] == "f32[8]"
    assert [(s.resumes, s.ends_in) for s in report._document.segments] == [(None, 0), (0, 1), (1, 2), (2, None)]


@pytest.mark.parametrize("device", DEVICES)
def test_a_training_step_has_a_backward_and_timing_leaves_its_state_alone(device):
    model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16)).to(device)
    twin, x = copy.deepcopy(model), torch.randn(8, 16, device=device)
    report = read(training_step, model, torch.optim.SGD(model.parameters(), lr=0.1), x)
    training_step(twin, torch.optim.SGD(twin.parameters(), lr=0.1), x)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    stages = report.graphs[0].stages
    assert {"partition", "backward_prims", "backward_fuse", "backward_plan"} <= set(stages)
    assert "# Forward" in stages["partition"] and "# Backward" in stages["partition"]
    backward = [kernel for kernel in report.kernels if kernel.phase == "backward"]
    assert backward and all((__file__, line_of(training_step, "softmax")) in kernel.lines for kernel in backward)
    assert [stop.line for stop in report.breaks] == [line_of(training_step, s) for s in ("backward", ".step")]
    assert (__file__, line_of(training_step, ".step")) in report.kernels[-1].lines
    assert "extern_kernels.mm" in report.library_calls and "library call" in report.why_not_fused("addmm", "amax")
    refusals = [made for made in report._document.graphs[0].decisions if made.outcome == "not fused"]
    assert refusals and refusals[0].reason in report.why_not_fused(refusals[0].nodes[0], refusals[0].nodes[-1])
    for graph in report._document.graphs:
        nodes = (line for stage in graph.stages for line in stage.lines if line.id and "#" not in line.text)
        assert [
            line.text for line in nodes if not line.origins and not re.search(r"input\(\)|return \(\)", line.text)
        ] == []

    state = copy.deepcopy([model.state_dict(), [p.grad for p in model.parameters()], torch.get_rng_state()])
    timed = {timing.name for timing in report.measure(60)}
    assert {kernel.name for kernel in report.kernels} <= timed and report.errors == []
    now = [model.state_dict(), [p.grad for p in model.parameters()], torch.get_rng_state()]
    torch.testing.assert_close(now, state, rtol=0, atol=0)


@pytest.mark.parametrize("engine", ["torch", "both"])
@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_timing_an_optimizers_graph_moves_no_weight_and_no_state(engine, backend):
    """Dynamo does not pass these to the graph. It builds them in."""
    model = nn.Linear(4, 4, bias=False)
    optimizer = torch.optim.AdamW(model.parameters())
    model.weight.grad = torch.ones(4, 4)
    report = lab.explain(lambda: optimizer.step(), engine=engine, backend=backend)()
    theirs, pending = report.other or report, (model.weight * model.weight).sum()
    before, address = copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]]), model.weight.data_ptr()
    gc.collect()
    report.measure(60)
    assert theirs.errors == [] and {"compiled", "eager"} <= {timing.name for timing in theirs.timings}
    torch.testing.assert_close([model.state_dict(), optimizer.state_dict()["state"]], before, rtol=0, atol=0)
    assert model.weight.data_ptr() == address and optimizer.state[model.weight]["step"] == 1
    pending.backward()


def test_inductors_triton_is_read_too(monkeypatch):
    """Inductor writes Triton for the CPU if asked. With nothing here to run it, each launch is only counted."""
    pytest.importorskip("triton")
    launches = []
    kernel = mock.Mock(run=lambda *args, **kwargs: launches.append(args))
    monkeypatch.setattr("torch._inductor.async_compile.AsyncCompile.triton", lambda *args, **kwargs: kernel)
    monkeypatch.setattr("torch.utils._triton.triton_hash_with_backend", lambda: "none")
    backends = {"cpu": lambda scheduler: TritonScheduling(scheduler)}
    monkeypatch.setattr("torch._inductor.scheduler.Scheduler.create_backend", lambda s, d: backends[d.type](s))

    def twice(x):
        return ((x.softmax(-1) @ x).softmax(-1) @ x).sin()

    report = lab.explain(twice, engine="torch", options={"cpu_backend": "triton"})(torch.randn(64, 64))
    assert report.errors == [] and {kernel.language for kernel in report.kernels} == {"triton"}
    assert all("@triton.jit" in kernel.source and kernel.lines for kernel in report.kernels)
    assert sum(len(kernel.groups) for kernel in report._document.kernels) == len(launches) == 3
    timed = [timing.kind for timing in report.measure(60)]
    assert timed == ["kernel", "library", "kernel", "library", "kernel", "graph", "graph"]


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["resnet50", "bert"])
def test_a_real_model(name, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # With it, another layout gives other digits.
    if name == "bert":
        from transformers import BertConfig, BertModel

        model, x = BertModel(BertConfig()), torch.randint(1000, (1, 32))
    else:
        from torchvision.models import resnet50

        model, x = resnet50(), torch.randn(1, 3, 64, 64)
    model, x = model.eval().to(device), x.to(device)
    with torch.no_grad():
        report = read(model, x)
        torch.testing.assert_close(report.result[0], model(x)[0], rtol=1e-3, atol=1e-3)
    assert len(report.graphs) == 1 and len(report.breaks) == sum(counters["graph_break"].values()) == 0
    assert all(any(name.rstrip("50") in file for file, _ in kernel.lines) for kernel in report.kernels)
    assert {kernel.name for kernel in report.kernels} <= {timing.name for timing in report.measure(300)}
    assert any("." in origin.module for origin in report._document.origins) and report.errors == []


@pytest.mark.slow
def test_the_kernels_of_a_nested_graph_link_to_their_own_lines():
    def positive(x):
        return x.sin()

    def choose(x):
        return torch.cond(x.sum() > 0, positive, torch.cos, (x,))

    report = read(choose, torch.ones(8))
    assert [(__file__, line_of(positive, "sin")) in k.lines for k in report.kernels if "sin" in k.name] == [True]


def test_a_break_in_a_callee_or_a_loop_is_listed_once():
    def inner(x):
        return x.cos() * x.sum().item()

    def outer(x):
        x = inner(x.sin())
        for _ in range(2):
            lab.graph_break()
            x = x + 1
        return x

    report = lab.explain(outer, engine="torch", backend="eager")(torch.ones(4))
    torch.testing.assert_close(report.result, outer(torch.ones(4)))
    first, second = report.breaks
    assert (first.line, len(first.stack), first.count) == (line_of(inner, "item"), 2, 1)
    assert second.line == line_of(outer, "graph_break") and re.search("asks for a graph break.*loop", second.reason)


@pytest.mark.parametrize(
    ("backend", "available"),
    [("eager", []), ("aot_eager", ["aten"]), ("aot_cudagraphs", ["aten"]), ("compiler_lab", [])],
)
def test_another_back_end_shows_the_stages_that_it_has(backend, available):
    report = lab.explain(trig, engine="torch", backend=backend)(torch.ones(4))
    torch.testing.assert_close(report.result, trig(torch.ones(4)))
    stages = report.graphs[0].stages
    assert [name for name, text in stages.items() if "Unavailable" not in text] == ["fx", *available]
    assert "fuse" in stages and report.errors == report.kernels == []


@pytest.mark.parametrize("engine", ["lab", "torch"])
def test_old_names_of_back_ends(engine):
    report = lab.explain(trig, engine=engine, backend="aot_cudagraphs")(torch.ones(4))
    assert report._document.settings["backend"] == "cudagraphs" and report.graphs
    with pytest.raises(ValueError, match=r"PyTorch has removed nvFuser.*inductor"):
        lab.explain(trig, engine=engine, backend="nvfuser")


def test_when_torch_compile_fails_its_error_and_its_finished_stages_are_shown(monkeypatch):
    def fail(*_):
        raise RuntimeError("no <b>loops</b> today")

    monkeypatch.setattr("torch._inductor.scheduler.Scheduler.codegen", fail)
    report = lab.explain(trig, engine="torch")(torch.ones(4))
    torch.testing.assert_close(report.result, trig(torch.ones(4)))
    (error,), stages = report.errors, report.graphs[0].stages
    assert error.startswith("torch.compile failed on trig") and "no <b>loops</b> today" in error
    assert "aten.cos" in stages["prims"] and "failed before this stage" in stages["plan"]


def test_the_programs_own_error_is_eagers_and_fullgraph_raises():
    with pytest.raises(RuntimeError, match="must match the size"):
        lab.explain(lambda x: x + torch.ones(3), engine="torch", backend="eager")(torch.ones(4))
    with pytest.raises(torch._dynamo.exc.Unsupported):
        lab.explain(three_breaks, engine="torch", backend="eager", fullgraph=True)(torch.ones(4))


@pytest.mark.parametrize("what", ["its fusion groups", "its kernels", "its refusals to fuse", "its graph breaks"])
def test_a_version_that_lacks_an_artifact_says_so_and_shows_the_rest(monkeypatch, what):
    module, _, tap = taps.TAPS[what]
    monkeypatch.setitem(taps.TAPS, what, (module, "a_name_that_has_gone", tap))
    report = lab.explain(trig, engine="torch")(torch.ones(4096))
    stages = report.graphs[0].stages
    assert report.errors == [] and "aten.cos" in stages["aten"]
    assert [note for note in report.notes if f"does not reveal {what}" in note]
    assert ("does not reveal" in stages["fuse"]) == (what in ("its fusion groups", "its kernels"))
    assert len(report.kernels) == (what != "its kernels")
