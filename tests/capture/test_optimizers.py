"""Each optimizer of torch.optim is one graph of its own code, whatever the schedule."""

import copy
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn, optim

import compiler_lab as lab
from compiler_lab.api import history_of
from tests.capture.support import compiled, graphs, reasons, recompiles
from tests.support.engine import launches

STEPS = 8
DECAY = {"weight_decay": 0.1}
OPTIMIZERS = {
    "Adadelta": partial(optim.Adadelta, **DECAY),
    "Adafactor": partial(optim.Adafactor, **DECAY),
    "Adagrad": partial(optim.Adagrad, lr_decay=0.1, **DECAY),
    "Adagrad, fused": partial(optim.Adagrad, fused=True),
    "Adam": partial(optim.Adam, amsgrad=True, foreach=True, **DECAY),
    "Adam, tensors": lambda groups, lr: optim.Adam(groups, torch.tensor(lr), (torch.tensor(0.8), torch.tensor(0.9))),
    "AdamW, fused": partial(optim.AdamW, fused=True),
    "Adamax": partial(optim.Adamax, maximize=True, **DECAY),
    "ASGD": partial(optim.ASGD, **DECAY),
    "Muon": lambda groups, lr: optim.Muon(groups, lr),
    "NAdam": partial(optim.NAdam, decoupled_weight_decay=True, **DECAY),
    "RAdam": partial(optim.RAdam, **DECAY),
    "RMSprop": partial(optim.RMSprop, momentum=0.5, centered=True, **DECAY),
    "Rprop": optim.Rprop,
    "SGD": partial(optim.SGD, momentum=0.9, dampening=0.3, maximize=True, **DECAY),
    "SGD, fused": partial(optim.SGD, momentum=0.9, fused=True),
}


def step(optimizer):
    optimizer.step()


def train(step, make, device="cpu", dtype=torch.float32, idle=()):
    torch.manual_seed(0)
    params = [nn.Parameter(torch.randn(shape).to(device, dtype)) for shape in ((4, 6), (4, 6), (5, 3))]
    optimizer = make([{"params": params[:2]}, {"params": params[2:], "lr": 0.02}], lr=0.1)
    has_momentum = isinstance(optimizer.defaults.get("betas", [None])[0], float) or "momentum" in optimizer.defaults
    schedule = optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.02], STEPS + 1, cycle_momentum=has_momentum)
    for turn in range(STEPS):
        for n, param in enumerate(params):
            param.grad = None if n == 1 and turn in idle else torch.randn(param.shape).to(param)
        step(optimizer)
        schedule.step()
    return params, optimizer.state_dict()["state"]


def agree(fast, name, **settings):
    # Muon iterates on bfloat16, where fused arithmetic rounds less often than eager's.
    loose = {"atol": 5e-3, "rtol": 0} if name == "Muon" else {}
    torch.testing.assert_close(*(train(each, OPTIMIZERS[name], **settings) for each in (fast, step)), **loose)


def test_none_is_left_out():
    known = {name for name, cls in vars(optim).items() if isinstance(cls, type) and issubclass(cls, optim.Optimizer)}
    assert known - {name.partition(",")[0] for name in OPTIMIZERS} == {"Optimizer", "LBFGS", "SparseAdam"}


@pytest.mark.parametrize("backend", ["eager", pytest.param("lab", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_schedule_compiles_nothing_again(name, backend):
    agree(fast := compiled(step, fullgraph=True, backend=backend, dynamic=False if name == "Adam" else None), name)
    assert [graph.calls for graph in graphs(fast)] == ([5, 3] if name == "RAdam" else [STEPS]), recompiles(fast)
    report = lab.report_of(fast)
    assert not report.notes and not report.breaks and (report.kernels or backend == "eager")


def test_adam_is_one_launch_for_each_shape_in_a_group():
    agree(fast := lab.compile(step, fullgraph=True), "AdamW, fused")
    (graph,) = graphs(fast)
    assert launches(graph.compiled) == 2 and not graph.compiled.fallbacks


@pytest.mark.parametrize("name", ["Adam", "SGD"])
def test_a_parameter_that_sometimes_has_no_gradient(name):
    agree(fast := compiled(step, fullgraph=True), name, dtype=torch.float64, idle=(0, 1, 4))
    assert sum(graph.calls for graph in graphs(fast)) == STEPS


@pytest.mark.parametrize("name", ["ASGD", "Adam"])
def test_counts_on_the_device(name, monkeypatch):
    """The form that a GPU gets, which PyTorch allows on the CPU only like this."""
    monkeypatch.setattr(
        sys.modules[f"torch.optim.{name.lower()}"], "_get_capturable_supported_devices", lambda: ["cpu"]
    )
    monkeypatch.setitem(OPTIMIZERS, name, partial(getattr(optim, name), capturable=True))
    agree(fast := compiled(step, fullgraph=True), name)
    assert [graph.calls for graph in graphs(fast)] == [STEPS] and not history_of(fast).notes


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if "fused" not in name and "tensors" not in name])
def test_on_a_gpu(name):
    agree(fast := lab.compile(step, fullgraph=True), name, device="cuda")
    assert lab.report_of(fast).kernels and sum(graph.calls for graph in graphs(fast)) == STEPS


def test_a_closure_and_a_hook_that_reads_the_count():
    def run(step):
        param, seen = nn.Parameter(torch.ones(3)), []
        optimizer = optim.Adam([param], 0.1)
        optimizer.register_step_post_hook(lambda *_: seen.append(optimizer.state[param]["step"] * param.detach()))

        def closure():
            optimizer.zero_grad()
            (loss := param.square().sum()).backward()
            return loss

        return [step(optimizer, closure) for _ in range(3)], seen

    def with_closure(optimizer, closure):
        return optimizer.step(closure)

    torch.testing.assert_close(run(fast := compiled(with_closure, fullgraph=True)), run(with_closure))
    assert [graph.calls for graph in graphs(fast)] == [3, 3] and not reasons(fast)


def test_what_cannot_be_captured_runs_eagerly_and_spoils_no_other_optimizer():
    fast, table = compiled(step, fullgraph=True), nn.Embedding(4, 2, sparse=True)
    for each, model in ((fast, table), (step, twin := copy.deepcopy(table))):
        optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for _ in range(2):
            model(torch.tensor([1, 2])).sum().backward()
            each(optimizer)
    torch.testing.assert_close(table.weight, twin.weight)
    assert not graphs(fast) and "SGD.step ran between two graphs" in history_of(fast).notes[0]
    agree(fast, "SGD")
    assert [graph.calls for graph in graphs(fast)] == [STEPS]


@pytest.mark.slow
def test_after_dynamo_has_patched_them():
    script = """
import torch
from tests.capture import test_optimizers as tests
torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
for name in tests.OPTIMIZERS:
    tests.test_a_schedule_compiles_nothing_again(name, "eager")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
