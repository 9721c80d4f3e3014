"""The verdict claims only what the measurements show."""

import time

import pytest
import torch

from compiler_lab.report.document import Document, Graph, Measurement, Segment, Timing
from compiler_lab.report.verdict import judge
from compiler_lab.runtime.clock import sample


def verdict(compiled, eager, spread=0.0):
    segment = Segment("f", "f.py", 1, calls=1, seconds=0.5, graph=Graph(generated=True))
    times = {"compiled": compiled, "eager": eager}
    measured = [Measurement(0, name, name, "graph", time, spread) for name, time in times.items() if time]
    return judge(Document(segments=[segment], timing=Timing(measurements=measured), keep_with="fast = compile(f)"))


@pytest.mark.parametrize(
    ("times", "comparison", "outlook"),
    [
        ((100, 300), "3.0\N{MULTIPLICATION SIGN} as fast as eager (graphs only)", "repaid after 2,500 calls"),
        ((100, 103), "no faster than eager", "will not help"),
        ((100, 50), "only 0.5", "will not help"),
        ((100, 150, 80), "too noisy", "busy"),
        ((100, 20, 40), "too noisy", "busy"),
    ],
)
def test_speed(times, comparison, outlook):
    found = verdict(*times)
    assert comparison in found.headline and outlook in found.detail
    assert any("Keep the speed-up" in advice.text for advice in found.advice) == ("repaid" in outlook)


def test_nothing_is_said_of_speed_until_both_sides_are_measured():
    assert "eager" not in verdict(100, None).headline


@pytest.mark.parametrize("spread", [0, 80])
def test_noisy_times_are_marked_as_such(spread):
    segment = Segment("f", "f.py", 1, calls=1, graph=Graph(generated=True))
    steps = [Measurement(0, name, name, "kernel", 6) for name in ("a", "b")]
    graphs = [Measurement(0, name, name, "graph", 100, spread) for name in ("compiled", "eager")]
    found = judge(Document(segments=[segment], timing=Timing(measurements=steps + graphs)))
    assert found.noisy == ("too noisy" in found.headline) == bool(spread)


def test_a_run_that_is_always_kept_waiting_is_not_taken_for_a_steady_one(monkeypatch):
    monkeypatch.setattr("compiler_lab.runtime.clock._on_cpu", lambda action: 5000.0)
    monkeypatch.setattr(time, "process_time", lambda: 0.0)
    assert sample(lambda: time.sleep(0), torch.device("cpu")) == (5000, 5000)
