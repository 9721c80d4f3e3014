"""All of a step's time is found, at the right lines."""

import dis
import json
import sys
import threading
from collections import Counter

import pytest
import torch
from torch.autograd import DeviceType

import compiler_lab as lab
from compiler_lab import activity
from compiler_lab.activity import Activity
from compiler_lab.advice import following, kinds
from compiler_lab.advice.syntax import Syntax
from compiler_lab.ir.origin import Span
from compiler_lab.report.document import Document
from compiler_lab.timing.sampler import _stack_of
from tests.advice.conftest import TICK, ranked

EAGER = "--no-timing --target none --backend eager"
LOOP = """
def batches():
    for _ in range(6):
        yield clock.work(0.004, x)
for batch in batches():
    y = batch.sin()
    import math
    clock.work(0.002)
"""


def by_line(report):
    return {(line.kind, line.line): line.seconds for line in report.profile.lines if line.seconds > 1e-4}


def test_a_step_is_all_there_by_kind_and_line(notebook, clock):
    report = notebook.compile(LOOP, EAGER)
    assert by_line(report) == pytest.approx({("data", 5): 4e-3, ("graph", 6): 1e-3, ("python", 8): 2e-3}, rel=0.01)
    profile = report.profile
    assert profile.steps == 5 and profile.seconds == pytest.approx(7e-3, rel=0.01)
    assert [each.kind for each in profile.host if each.seconds > 1e-4] == ["data", "graph", "python"]
    assert [each.start for each in profile.host[1:]] == pytest.approx([each.end for each in profile.host[:-1]])
    assert ranked(report) == [("loader", 5), ("python", 8)]
    assert "advice    line 5: The loop waits 4.0 ms" in repr(report).splitlines()[2]
    assert report._document.verdict.advice[:2] == report.profile.advice


def test_a_loop_inside_a_function_has_steps_too(notebook, clock):
    cell = """
    def main():
        model = nn.Linear(16, 16).requires_grad_(False)
        clock.work(5)
        for _ in range(6):
            model(x)
        clock.work(5)
    main()
    """
    profile = notebook.compile(cell, EAGER).profile
    assert profile.steps == 4 and profile.seconds == pytest.approx(1e-3, rel=0.05) and profile.advice == []


@pytest.mark.parametrize(("outer", "inner", "steps", "seconds"), [(0.05, 0, 4, 0.054), (0, 0.05, 19, 0.051)])
def test_a_step_is_a_turn_of_the_innermost_loop_that_has_the_time(notebook, clock, outer, inner, steps, seconds):
    cell = f"""
    for epoch in range(5):
        clock.work({outer})
        for batch in range(4):
            clock.work({inner})
            y = x.sin()
    """
    report = notebook.compile(cell, EAGER)
    assert (report.profile.steps, report.profile.seconds) == (steps, pytest.approx(seconds, rel=0.01))
    assert report._document.run.iterations == 20


def test_a_loop_that_can_meet_no_tensor_runs_as_it_was_written(notebook, clock):
    cell = "y = x.sin()\nfor i in range(1000):\n    {} += i % 3"
    notebook.run("total, tensor = 0, torch.zeros(())")
    before = clock.now
    notebook.compile(cell.format("total"), EAGER)
    assert notebook.names["total"] == 999 and clock.now - before < clock.graph + 100 * TICK
    assert notebook.compile(cell.format("tensor"), EAGER).graphs[-1].calls >= 999 == notebook.names["tensor"]


def test_a_backward_that_is_not_replayed_keeps_its_time(notebook, clock):
    notebook.run("w = torch.ones(16, 16, requires_grad=True)\nw.register_hook(lambda g: clock.work(0.01))")
    cell = """
    for turn in range(4):
        h = x @ w
        y = h.sin().sum()
        h.retain_grad()
        import math
        y.backward()
    """
    report = notebook.compile(cell)
    report.measure(60)
    assert not any(step.id.startswith("backward") for step in report.timings)
    assert sum(x.seconds for x in report.profile.lines if x.kind == "backward") == pytest.approx(0.01, rel=0.05)


def test_set_up_is_no_part_of_a_single_call(notebook, clock):
    report = notebook.compile("clock.work(3)\nimport math\ny = x.sin()", EAGER)
    assert report.profile.seconds == pytest.approx(1e-3, rel=0.05) and ranked(report) == []
    assert max(report.profile.host, key=lambda each: each.seconds).kind == "setup"


def test_what_only_some_steps_do_counts_but_a_busy_machine_does_not(notebook, clock):
    cell = "for turn in range(13):\n    y = x.sin()\n    if turn % 6 == 5:\n        import math\n        clock.{}(0.03)"
    assert by_line(notebook.compile(cell.format("work"), EAGER))["python", 6] == pytest.approx(5e-3, rel=0.01)
    assert ranked(notebook.compile(cell.format("preempted"), EAGER)) == []


def test_a_slow_break_is_charged_to_its_python_and_a_backward_is_not_blamed(notebook, clock):
    cell = """
    class Slow(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, g: clock.work(0.05, g))
    w = Slow.apply(torch.ones(16, requires_grad=True))
    @compiler_lab.disable
    def log():
        clock.work(0.04)
    def step(x):
        y = x * w
        log()
        y.sum().backward(retain_graph=True)
    """
    notebook.run(cell)
    report = notebook.compile("for turn in range(5):\n    step(x)", EAGER)
    assert ranked(report) == [("python", 10)]
    assert by_line(report)["backward", 11] == pytest.approx(0.05, rel=0.01)


def test_a_break_that_is_brief_is_blamed_for_itself(notebook, clock):
    notebook.run("log = compiler_lab.disable(lambda: clock.work(0.001))")
    report = notebook.compile("def f(x):\n    y = x.sin()\n    log()\n    return y.cos()\nfor _ in range(5):\n    f(x)")
    assert ranked(report) == [("break", 4)] and report.profile.advice[0].evidence == "breaks"


def test_kernels_fill_their_graph_and_each_gap_names_its_line(notebook, clock):
    report = notebook.compile(LOOP.replace("batch.sin()", "(batch @ batch).sin()"))
    report.measure(60)
    profile = report.profile
    [graph] = [each for each in profile.host if each.kind == "graph"]
    assert [(each.name, each.line) for each in profile.device] == [(step.name, 6) for step in report.timings[:2]]
    assert (profile.device[0].start, profile.device[1].end) == pytest.approx((graph.start, graph.end))
    assert [(gap.kind, gap.line) for gap in profile.idle] == [("data", 5), ("python", 8)]

    events = json.loads(report.chrome_trace())["traceEvents"]
    lanes = Counter(event["tid"] for event in events if event["ph"] == "X")
    assert [lanes[at] for at in range(3)] == [len(profile.host), 2, 2]
    assert max(events, key=lambda event: event.get("dur", 0))["name"] == "data, line 5"


def test_a_traced_step_has_the_profilers_events(notebook, monkeypatch):
    """The CPU stands in for a device."""
    monkeypatch.setattr(following, "device_to_trace", lambda: DeviceType.CPU)
    cell = "x = torch.ones(64, 64)\nfor turn in range(7):\n    y = (x @ x).sin()"
    report = notebook.compile(cell, "--target none")
    profile = report.profile
    assert profile.is_traced and not torch.autograd._profiler_enabled() and not report.recompiles
    [kernel] = [each for each in profile.device if each.name == report.kernels[0].name]
    assert kernel.line == 4 and "aten::mm" in [each.name for each in profile.device]
    assert not notebook.compile(cell).profile.is_traced
    assert not notebook.compile(f"{cell}  # profiler", "--target none").profile.is_traced


@pytest.mark.gpu
def test_a_gpus_step_is_traced_and_a_wait_is_found(notebook):
    cell = """
    x = torch.randn(4096, 4096, device="cuda", dtype=torch.float16)
    for turn in range(12):
        y = (x @ x).sin()
        total = y.sum().item()
        import time
        time.sleep(0.002)
    """
    report = notebook.compile(cell, "")
    assert report.profile.is_traced and {kernel.name for kernel in report.kernels} & {
        x.name for x in report.profile.device
    }
    assert 7 in [gap.line for gap in report.profile.idle] and report.advice[0].line in (5, 7)


@pytest.mark.parametrize("ending", ["pass", "raise KeyboardInterrupt", "1 / 0"])
def test_nothing_is_left_running_or_changed(notebook, ending):
    before = sys.getswitchinterval(), threading.active_count()
    notebook.run(f"%%compile {EAGER}\nfor turn in range(3):\n    y = torch.ones(4).sin()\n{ending}")
    assert (sys.getswitchinterval(), threading.active_count()) == before and activity.logs == []


def test_a_report_without_a_run_says_so():
    report = lab.report_of(lab.compile(torch.sin))
    assert report.advice == [] and report.profile is None
    for ask in (report.chrome_trace, lambda: report.try_it("autocast")):
        with pytest.raises(ValueError, match="Reports from explain"):
            ask()


def _program(x, rows):
    a = x @ x
    b = torch.relu(a)
    c = b.sum(0).tolist()
    d = torch.tensor(rows)
    return sorted(c), d


@pytest.mark.parametrize(
    ("offset", "opname", "kind"),
    [(1, "BINARY_OP", "eager"), (2, "CALL", "eager"), (3, "CALL", "wait"), (4, "CALL", "copy"), (5, "CALL", "python")],
)
def test_a_sample_is_judged_by_the_instruction_that_was_running(offset, opname, kind):
    code, line = _program.__code__, _program.__code__.co_firstlineno + offset
    *_, at = (x.offset for x in dis.get_instructions(code) if (x.opname, x.positions.lineno) == (opname, line))
    found = kinds.by_sample(Activity("statement"), ((code, at, line),), Syntax(Document(), None), is_loop=True)
    assert (found.kind, found.span.line) == (kind, line)


def test_a_sample_inside_a_loader_names_the_data_sets_line():
    class Data(torch.utils.data.Dataset):
        def __getitem__(self, index):
            stacks.append(_stack_of(threading.get_ident())[1:])
            return 0

    stacks = []
    next(iter(torch.utils.data.DataLoader(Data(), sampler=[0])))
    found = kinds.by_sample(Activity("statement", Span("cell", 1)), stacks[0], Syntax(Document(), None), is_loop=True)
    assert (found.kind, found.span.function) == ("data", "__getitem__")
