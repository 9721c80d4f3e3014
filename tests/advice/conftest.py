"""A clock that only the program moves, so that no test here depends on how long anything really takes."""

import pytest

from compiler_lab import activity
from tests.notebook.conftest import notebook  # noqa: F401

TICK = 1e-6  # For each reading.


class Clock:
    def __init__(self):
        self.now = self.waited = -1e6  # Before any real sample of the stack, so those all fall outside the run.

    def read(self):
        self.now += TICK
        return self.now

    def work(self, seconds, result=None):
        self.now += seconds
        return result

    def preempted(self, seconds):
        self.now, self.waited = self.now + seconds, self.waited + seconds


@pytest.fixture
def clock(monkeypatch, notebook):  # noqa: F811
    """In a cell it is `clock`. Each graph takes `clock.graph` seconds, and whatever is replayed takes 1 ms."""
    from compiler_lab.advice import following

    clock = notebook.names["clock"] = Clock()
    clock.graph, run_graph = 1e-3, following.run_graph
    monkeypatch.setattr(activity, "perf_counter", clock.read)
    monkeypatch.setattr(activity, "thread_time", lambda: clock.now - clock.waited)
    monkeypatch.setattr(
        following,
        "run_graph",
        lambda segment, run, x: run_graph(segment, lambda *x: clock.work(clock.graph, run(*x)), x),
    )
    monkeypatch.setattr("compiler_lab.timing.replay.sample", lambda *args, **kwargs: (1000.0, 0.0))
    monkeypatch.setattr("compiler_lab.timing.peak_bandwidth", lambda device: 1e9)
    monkeypatch.setattr("compiler_lab.timing.peak_arithmetic", lambda device, dtype: 1e9)
    monkeypatch.setattr("compiler_lab.timing.threads_are_late", lambda: False)
    notebook.run("import numpy as np, compiler_lab\nimport torch.nn.functional as F\nx = torch.randn(16, 16)")
    return clock


def ranked(report):
    """Before any replay."""
    return [(advice.cause, advice.line) for advice in report.profile.advice]
