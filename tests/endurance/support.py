import torch
from torch import nn

from compiler_lab.api import history_of
from compiler_lab.runtime.cuda_graphs.recorder import IN_COMPANY


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 4)

    def forward(self, x):
        return self.last(self.norm(self.first(x)).tanh())


def graphs_that_ran(fast):
    """Each must have run as generated kernels, with no fault anywhere."""
    history = history_of(fast)
    segments = [segment for segment in history.segments if segment.compiled]
    assert not history.errors and not history.notes
    for segment in segments:
        compiled = segment.compiled
        assert not compiled.errors and set(compiled.notes) <= {IN_COMPANY}
        assert any(kernel.runs for kernel in compiled.kernels)
    assert any(segment.calls for segment in segments)
    return segments


def activation(x):
    return torch.tanh(x * 2).softmax(-1)
