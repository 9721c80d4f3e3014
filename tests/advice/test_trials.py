"""Try it: a change is made on copies, its figures are right, and its edit gives the program that was measured."""

import itertools

import pytest
import torch

import compiler_lab as lab
from compiler_lab.advice import trials
from compiler_lab.advice.changes import CHANGES, Variant
from compiler_lab.report.fixes import applied

MODEL = "model = nn.Sequential(nn.Linear(16, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 16))"


@pytest.fixture(autouse=True)
def times(monkeypatch):
    """As it is, a graph takes 1 ms. With the change it takes a quarter of that."""
    turns = itertools.cycle([1000.0, 250.0])
    monkeypatch.setattr(trials, "sample", lambda action, *args, **kwargs: (action(), (next(turns), 0.0))[1])
    monkeypatch.setattr(trials, "_was_kept_waiting", lambda *_: False)


def edited(cell, trial):
    lines = ["%%compile", *cell.split("\n")]
    for fix in reversed(trial.fixes):
        lines = applied(lines, fix)
    return "\n".join(lines[1:])


def test_a_trial_takes_the_place_of_the_estimate_unless_the_machine_is_busy(notebook, clock, monkeypatch):
    clock.graph = 2e-3
    report = notebook.compile("z = x.double()\ny = (z @ z).sin()")
    [estimate] = report.profile.advice
    trial = report.try_it(estimate)
    assert (trial.state, trial.before, trial.after, estimate.measured) == ("done", 1e-3, 2.5e-4, False)
    assert 0 < trial.distance < 1e-4 and trial.peak_after < trial.peak_before
    assert (report.profile.advice[0].saves, report.profile.advice[0].measured) == (pytest.approx(7.5e-4), True)
    assert "saves 750 µs a step, measured" in repr(report)
    monkeypatch.setattr(trials, "_was_kept_waiting", lambda *_: True)
    assert not report.try_it("float32").measured and not report.profile.advice[0].measured
    assert "saves an estimated 1.5 ms" in repr(report)


def test_advice_that_a_trial_refutes_is_dropped(notebook, clock, monkeypatch):
    monkeypatch.setattr(trials, "sample", lambda *args, **kwargs: (1000.0, 0.0))
    report = notebook.compile("z = x.double()\ny = (z @ z).sin()")
    assert report.profile.advice and report.advice == [] and "Nothing to gain" in repr(report)


def test_a_busy_machine_refutes_no_saving_that_is_below_its_noise(notebook, clock, monkeypatch):
    monkeypatch.setattr(trials, "sample", lambda *args, **kwargs: (1000.0, 0.0))
    monkeypatch.setattr(trials, "_was_kept_waiting", lambda *_: True)
    report = notebook.compile("y = (x @ x @ x @ x @ x).double().sin()")
    [advice] = report.advice
    assert report.profile.trials[0].state == "done" and (advice.cause, advice.measured) == ("float64", False)


@pytest.mark.parametrize(
    ("change", "cell", "after"),
    [
        ("float32", "a = torch.from_numpy(np.eye(16))\ny = x.double() @ a", "(np.eye(16)).float()\ny = x.float() @"),
        (
            "solve",
            "a = x + 9 * torch.eye(16)\ny = torch.linalg.inv(a) @ x[0]  # é",
            "y = torch.linalg.solve(a, x[0])  #",
        ),
        (
            "no_grad",
            "for _ in range(2):\n  h = model(x)\n  y = h.sin()",
            "  with torch.no_grad():\n      h = model(x)\n",
        ),
        ("autocast", "with torch.no_grad():\n    y = model(x)", '    with torch.autocast("cpu", torch.bfloat16):\n'),
    ],
)
def test_the_edit_gives_the_result_that_the_trial_foretold(notebook, clock, change, cell, after):
    notebook.run(MODEL)
    trial = notebook.compile(cell).try_it(change)
    before = notebook.names["y"].detach().double()
    assert trial.state == "done" and after in edited(cell, trial)
    again = notebook.compile(edited(cell, trial))
    assert change not in [each.change for each in again.profile.trials]
    distance = float((notebook.names["y"] - before).abs().max() / before.abs().max())
    assert distance == pytest.approx(trial.distance, rel=0.5, abs=1e-6)


def test_options_rules_and_shapes_can_be_tried(notebook, clock):
    notebook.run(f"{MODEL}.requires_grad_(False)\ndef f(x):\n    return model(x @ model[4].bias.outer(model[4].bias))")
    report = notebook.compile("y = f(x[:1]).sin().cos()")
    for change in ("hoist", "freeze", "batch", "off=fusion"):
        trial = report.try_it(change)
        assert (trial.state, trial.problem) == ("done", "") and trial.distance < 1e-5
    assert report.try_it("batch").after == pytest.approx(2.5e-4 / 32)
    assert trial.fixes[0].after.startswith("%%compile --off fusion -o report")
    with pytest.raises(ValueError, match="The valid changes are: autocast"):
        report.try_it("faster")


def test_what_is_computed_once_is_gone_from_the_graph_that_is_tried(notebook, clock):
    notebook.run("w = torch.randn(16, 16)\ndef f(x):\n    return x @ torch.linalg.qr(w).Q")
    [graph] = notebook.compile("y = f(x)")._adviser._facts.graphs
    inputs = [notebook.names[op.origin.variable] for op in graph.inputs]
    variant = CHANGES["hoist"].make(graph, Variant(graph.segment.fx, inputs))
    assert "qr" not in variant.module.code and torch.equal(
        variant.module(*variant.inputs)[0], graph.segment.fx(*inputs)[0]
    )


def test_training_its_memory_and_its_modules(notebook, clock):
    notebook.run(f"{MODEL}\nmodel.insert(2, nn.Dropout())\nx = torch.randn(512, 16)")
    report = notebook.compile("loss = model(x).square().mean()\nloss.backward()")
    model, seed = notebook.names["model"], torch.get_rng_state()
    before = [p.grad.clone() for p in model.parameters()]
    report.measure(60)
    trial, profile = report.try_it("memory_budget=0"), report.profile
    assert trial.state == "done" and trial.distance == 0 and trial.peak_after != trial.peak_before
    assert all(map(torch.equal, before, (p.grad for p in model.parameters()))) and torch.equal(
        seed, torch.get_rng_state()
    )

    alive = {role: sum(x.bytes for x in profile.alive if x.role == role) for role in ("weight", "input", "saved")}
    assert alive["weight"] == sum(p.nbytes for p in model.parameters()) and alive["input"] == 512 * 16 * 4
    assert sum(x.bytes for x in profile.alive if x.line == 2) == trial.peak_before > alive["saved"] >= 512 * 256 * 4

    modules = {cost.module: cost for cost in profile.modules}
    assert [*modules] == ["model", *(f"model.{at}" for at in range(6))]
    assert modules["model.3"].forward.flops == pytest.approx(2 * 512 * 256 * 256, rel=0.05)  # With a share of a kernel.
    assert modules["model.3"].backward.flops == pytest.approx(4 * 512 * 256 * 256, rel=0.02)
    assert modules["model"].forward.seconds == pytest.approx(
        sum(modules[f"model.{at}"].forward.seconds for at in range(6))
    )
    spare = [kernel.seconds - kernel.least for kernel in profile.kernels]
    assert spare == sorted(spare, reverse=True) and min(spare) >= -1e-12
    assert profile.limit.least == pytest.approx(sum(kernel.least for kernel in profile.kernels))


def test_the_limit_is_set_by_bytes_or_by_arithmetic(notebook, clock):
    report = notebook.compile("z = x @ x\ny = z.sin()")
    report.measure(60)
    sine, product = report.profile.kernels
    assert (sine.line, sine.for_memory, sine.for_arithmetic) == (3, pytest.approx(2 * 16**2 * 4 / 1e9), 0)
    assert (product.line, product.for_memory, product.for_arithmetic) == (2, 0, pytest.approx(2 * 16**3 / 1e9))


@pytest.mark.parametrize(
    ("error", "why"), [(torch.OutOfMemoryError(), "ran out of memory"), (RuntimeError("no"), "raised RuntimeError: no")]
)
def test_a_trial_that_fails_changes_nothing_and_says_why(notebook, clock, monkeypatch, error, why):
    def fail(*args, **kwargs):
        raise error

    report = notebook.compile("x.mul_(2)\ny = x.double() @ x.double()")
    x, advice = notebook.names["x"].clone(), report.profile.advice
    monkeypatch.setattr(trials, "sample", fail)
    trial = report.try_it("float32")
    assert trial.state == "failed" and why in trial.problem and "Nothing was changed" in trial.problem
    assert torch.equal(x, notebook.names["x"]) and report.profile.advice == advice and report.errors == []
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


def test_a_trial_can_be_stopped_and_needs_its_inputs(notebook, clock):
    report = notebook.compile("y = x.double() @ x.double()")
    notebook.ask("try change", change="float32")
    assert report.profile.trials[0].state == "running"
    notebook.ask("stop trying")
    assert (report.profile.trials[0].state, report.profile.trials[0].after) == ("stopped", 0)
    notebook.names["x"].resize_(4)
    assert "does not hold the inputs" in report.try_it("float32").problem


def test_the_programs_python_never_runs_again_and_its_strings_stay_out(notebook, clock, tmp_path):
    notebook.run("""
    calls, name = [], "".join(["hunter", "2", "secret"])
    parts = nn.ModuleDict({name: nn.Linear(16, 16).double()})
    def f(x):
        calls.append(1)
        for part in parts.values():
            x = part(x.double())
        return x
    """)
    report = notebook.compile("y = f(x)")
    assert report.advice and notebook.names["calls"] == [1]
    assert any("hunter2secret" in cost.module for cost in report.profile.modules)
    assert "hunter2" not in f"{report.to_json()}{report._progress()}{report!r}{report.chrome_trace()}"
    report.save(tmp_path / "report.html")
    loaded = lab.load(tmp_path / "report.html")
    assert [(x.cause, x.line, x.measured) for x in loaded.advice] == [
        (x.cause, x.line, x.measured) for x in report.advice
    ]


def test_torch_compile_gets_the_timeline_the_limits_and_the_advice(notebook, clock):
    report = notebook.compile(
        "for _ in range(4):\n    z = x.double()\n    y = (z @ z).sin()", "--no-timing --engine torch"
    )
    [advice] = report.advice
    assert (advice.cause, advice.line) == ("float64", 3) and report.try_it(advice).state == "done"
    profile = report.profile
    assert profile.steps == 3 and "graph" in [each.kind for each in profile.host] and profile.device
    assert any(kernel.flops == 2 * 16**3 and kernel.line == 4 for kernel in profile.kernels) and report.errors == []


@pytest.mark.gpu
def test_autocast_and_tf32_are_advised_on_a_gpu(notebook):
    report = notebook.compile("x = torch.randn(4096, 4096, device='cuda')\nfor _ in range(6):\n    y = (x @ x).relu()")
    before = torch.backends.cuda.matmul.fp32_precision
    assert report.advice[0].cause in ("autocast", "tf32") and 0 < report.try_it("autocast").distance < 0.05
    assert report.try_it("mode=reduce-overhead").state == "done" and torch.backends.cuda.matmul.fp32_precision == before


@pytest.mark.parametrize(
    "call",
    [
        "torch.vmap(f)(x)",
        "torch.func.grad(lambda x: f(x).sum())(x)",
        "torch.func.jvp(f, (x,), (x,))[1]",
        "torch.autograd.grad(f(y := x.detach().requires_grad_()).sum(), y, create_graph=True)[0].detach()",
    ],
)
def test_a_change_is_tried_on_a_graph_that_has_a_transform(notebook, clock, call):
    notebook.run(f"f = lambda x: x.double().sin()\ng = lambda x: {call}")
    trial = notebook.compile("y = g(x)").try_it("float32")
    assert (trial.state, trial.problem) == ("done", "") and 0 < trial.distance < 1e-5
