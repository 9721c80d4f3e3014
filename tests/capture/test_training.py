"""Whole training steps, and the parts of autograd that capture must not disturb."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from compiler_lab.api import history_of
from tests.capture.support import compiled, graphs, ramp, reasons, recompiles
from tests.programs.cases import same


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 2))


def step(model, optimizer, x):
    optimizer.zero_grad()
    loss = model(x).square().mean()
    loss.backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    return loss, norm


def train(step, make_optimizer, steps=6):
    model = network()
    optimizer = make_optimizer(
        [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.02}], lr=0.1
    )
    schedule, results = optim.lr_scheduler.CosineAnnealingLR(optimizer, steps), []
    for turn in range(steps):
        results.append(step(model, optimizer, ramp(2, 4) / (turn + 2)))
        schedule.step()
    return results, dict(model.state_dict()), optimizer.state_dict()["state"]


OPTIMIZERS = [
    optim.SGD,
    partial(optim.SGD, momentum=0.9, dampening=0.2, weight_decay=0.1),
    partial(optim.SGD, momentum=0.9, nesterov=True, maximize=True),
    optim.AdamW,
    partial(optim.Adam, weight_decay=0.1, amsgrad=True, maximize=True),
]


@pytest.mark.parametrize(
    ("make_optimizer", "backend"),
    [*((each, "eager") for each in OPTIMIZERS), (OPTIMIZERS[1], "lab"), (optim.AdamW, "lab")],
)
def test_a_step_is_graphs_with_no_break_and_no_recompile(make_optimizer, backend):
    fast = compiled(step, fullgraph=True, backend=backend)
    assert same(train(fast, make_optimizer), train(step, make_optimizer)) is None
    assert [segment.calls for segment in graphs(fast)] == [6, 6, 6]  # Forward, clipping and update.
    assert (reasons(fast), recompiles(fast), history_of(fast).notes) == ([], [], [])


def test_accumulating_in_a_loop_with_a_scaler_and_a_schedule():
    def epoch(model, optimizer, scaler, schedule, batches):
        for x in batches:
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(x).float().square().mean()
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        model.zero_grad()

    seen = []
    for function in (epoch, fast := compiled(epoch)):
        model = network()
        optimizer = optim.SGD(model.parameters(), 0.1)
        scaler, schedule = torch.amp.GradScaler("cpu"), optim.lr_scheduler.StepLR(optimizer, 2)
        for _ in range(12):
            function(model, optimizer, scaler, schedule, [ramp(2, 4) / 8, ramp(2, 4) / 4])
        seen.append((dict(model.state_dict()), schedule.get_last_lr()))
    assert same(*seen) is None
    assert graphs(fast)
    assert history_of(fast).notes == []


def hooked(model, x, log):
    hidden = model[0](x)
    hidden.register_hook(lambda grad: log.append(grad.shape) or grad * 2)
    return model[1:](hidden)


class Spy(torch.autograd.Function):
    log = None

    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        Spy.log.append(grad.shape)
        return grad


def spied(model, x, log):
    Spy.log = log
    return Spy.apply(model(x))


def penalised(model, x, log):
    (slope,) = torch.autograd.grad(model(x).sum(), model[0].weight, create_graph=True)
    return model(x) + slope.square().sum()


def dual(model, x, log):
    x = x + 1
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x))).tangent + model(x)


@pytest.mark.parametrize("backend", ["eager", "lab"])
@pytest.mark.parametrize(
    "forward",
    [
        hooked,
        spied,
        penalised,
        dual,
        lambda model, x, log: checkpoint(model, x + 1, use_reentrant=False) * 2,
        lambda model, x, log: checkpoint(model[1:], model[0](x), use_reentrant=True) * 2,
        lambda model, x, log: torch.func.vmap(torch.func.grad(lambda row: model(row).sum()))(x + 1) * 2,
    ],
)
def test_gradients_are_eagers(forward, backend):
    seen = []
    for function in (forward, fast := compiled(forward, backend=backend)):
        model, log = network(), []
        for _ in range(2):
            function(model, ramp(2, 4) / 8, log).square().sum().backward()
        seen.append(([p.grad for p in model.parameters()], log))
    assert same(*seen) is None
    assert graphs(fast)


@pytest.fixture
def process_group(tmp_path):
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("outside", [True, False])
def test_distributed_data_parallel(outside, process_group):
    model = network()
    reference, wrap = copy.deepcopy(model), nn.parallel.DistributedDataParallel
    fast = compiled(model if outside else wrap(model))
    for each in (wrap(fast) if outside else fast, reference):
        with getattr(each, "no_sync", torch.enable_grad)():
            each(ramp(2, 4)).sum().backward()
        for _ in range(3):
            each(ramp(2, 4)).sum().backward()
    assert same([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()]) is None
    assert sum(segment.calls for segment in graphs(fast) if "linear" in segment.fx.code) == 4


@pytest.mark.parametrize("backend", ["eager", "lab"])
def test_fully_sharded_data_parallel(backend, process_group):
    from torch.distributed.fsdp import fully_shard

    model, reference, mesh = network(), network(), dist.init_device_mesh("cpu", (1,))
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=mesh)
    fast = compiled(model, backend=backend)
    for each in (fast, reference):
        optimizer = optim.SGD(each.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            each(ramp(2, 4) / 8).square().sum().backward()
            optimizer.step()
    assert (
        same([p.full_tensor().detach() for p in model.parameters()], [p.detach() for p in reference.parameters()])
        is None
    )
    assert sum(segment.calls for segment in graphs(fast) if "linear" in segment.fx.code) == 6
