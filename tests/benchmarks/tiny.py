"""Workloads that take no time, and one whose compiled result is wrong."""

import torch

from benchmarks.workloads import Workload


def waves(device):
    return Workload(lambda x: x.cos().sin(), (torch.randn(64, device=device),))


def dropout_train(device):
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Dropout(0.5), torch.nn.Tanh()).to(device)
    return Workload(lambda x: model(x).square().mean(), (torch.randn(8, 16, device=device),), list(model.parameters()))


class Skewed(Workload):
    def step(self, fn):
        return super().step(fn) + 0.01 * (fn is not self.fn)


def wrong(device):
    return Skewed(lambda x: x.cos().sin(), waves(device).args)


WORKLOADS = {f"tiny/{build.__name__}": build for build in (waves, dropout_train, wrong)}
