"""Trains a small model under `torchrun`, eagerly and compiled, and fails unless they end with the same weights.

torchrun --standalone --nproc-per-node 2 -m tests.autograd.ddp_script cpu
"""

import sys
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import compiler_lab as lab
from compiler_lab.api import history_of

DEVICE = sys.argv[1]


def build():
    torch.manual_seed(0)
    return nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU()))).to(
        DEVICE
    )


def train(net, parameters, no_sync=nullcontext):
    optimizer = torch.optim.SGD(parameters, 0.1, momentum=0.9)
    torch.manual_seed(1 + dist.get_rank())
    for _ in range(4):
        optimizer.zero_grad()
        with no_sync():
            net(torch.randn(8, 64, device=DEVICE)).square().mean().backward()
        net(torch.randn(8, 64, device=DEVICE)).square().mean().backward()
        optimizer.step()


def compiled_backwards(fast):
    report = lab.report_of(fast)
    assert not report.errors, report.errors
    backwards = [x.compiled.backward for x in history_of(fast).segments if x.compiled and x.compiled.backward]
    assert backwards
    return backwards


def wrap(model):
    return DistributedDataParallel(model, bucket_cap_mb=0.03)


def check_ddp():
    eager = wrap(expected := build())
    train(eager, expected.parameters(), eager.no_sync)

    fast = lab.compile(inside := build())
    net = wrap(fast)
    train(net, inside.parameters(), net.no_sync)
    compiled_backwards(fast)

    fast = lab.compile(wrap(outside := build()))
    train(fast, outside.parameters(), fast.no_sync)
    compiled_backwards(fast)
    for model in (inside, outside):
        torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=1e-4, atol=1e-5)


def check_overlap():
    """The first bucket's reduction starts while the backward still has kernels to launch."""
    events, fast = [], lab.compile(build())
    net = wrap(fast)
    net.register_comm_hook(None, lambda state, bucket: events.append("reduce") or allreduce_hook(state, bucket))
    for _ in range(2):  # DDP orders its buckets after the first step.
        net(torch.randn(8, 64, device=DEVICE)).sum().backward()
    executable = compiled_backwards(fast)[0].executable
    for name in (kernel.name for kernel in executable.plan.kernels):
        launch = executable.program.namespace[name]
        executable.program.namespace[name] = lambda *args, launch=launch: events.append("kernel") or launch(*args)
    events.clear()
    net(torch.randn(8, 64, device=DEVICE)).sum().backward()
    assert events[events.index("reduce") :].count("kernel") > events.count("kernel") / 2, events


def check_fsdp():
    states = []
    for compile_ in (lambda model: model, lab.compile):
        model, mesh = build(), init_device_mesh(DEVICE, (dist.get_world_size(),))
        for module in (*model[::3], model):
            fully_shard(module, mesh=mesh)
        net = compile_(model)
        train(net, model.parameters())
        states.append({name: value.full_tensor() for name, value in model.state_dict().items()})
    compiled_backwards(net)
    torch.testing.assert_close(*states, rtol=1e-4, atol=1e-5)


if __name__ == "__main__":
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    for check in (check_ddp, check_overlap, check_fsdp):
        check()
        print(f"{check.__name__} passed", flush=True)
    dist.destroy_process_group()
