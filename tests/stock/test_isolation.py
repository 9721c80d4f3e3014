"""Exploring `torch.compile` leaves the process as it found it, and `watch` changes nothing that it sees."""

import logging

import pytest
import torch
from torch import nn

import compiler_lab as lab

FLAGS = "--engine torch --backend aot_eager --no-timing"
HELPERS = """
def scale(x):
    return x.sin() * x.max().item()
def looping(x):
    for _ in range(2):
        x = x.tolist() and x + 1
    return x
"""


class Counting:
    def __init__(self):
        self.graphs = 0

    def __call__(self, graph, inputs):
        self.graphs += 1
        return graph.forward


def branch(x):
    return x.sin() if x.sum() > 0 else x.cos()


def settings():
    import torch._functorch.config
    import torch._inductor.config
    from torch._dynamo import convert_frame
    from torch._inductor.graph import GraphLowering

    configs = (torch._dynamo.config, torch._inductor.config, torch._functorch.config, torch.compiler.config)
    loggers = [logging.getLogger(name) for name in ("torch.__trace", "torch", "torch._dynamo")]
    ours = [(h, *h.filters) for log in loggers for h in log.handlers if h.filters or "lab" in type(h).__module__]
    return [c.get_config_copy() for c in configs], ours, convert_frame._compile, dict(vars(GraphLowering))


def shown(report):
    stages = [list(graph.stages) for graph in report.graphs]
    return stages, [(stop.line, stop.reason, stop.count) for stop in report.breaks], report.recompiles, report.notes


def test_the_twentieth_run_of_a_cell_shows_as_much_as_the_first_and_leaves_nothing_behind(notebook):
    notebook.run(HELPERS + "x = torch.ones(4)")
    names, before = set(notebook.names), settings()
    first = notebook.compile("y = looping(scale(x.cos()) + 1)", FLAGS)
    assert len(first.graphs) >= 3 and len(first.breaks) == 2 and notebook.last.stderr == ""
    for _ in range(19):
        assert shown(notebook.compile("y = looping(scale(x.cos()) + 1)", FLAGS)) == shown(first)
    assert {name for name in set(notebook.names) - names if not name.startswith("_i")} == {"y"}
    assert settings() == before
    torch.testing.assert_close(notebook.names["y"], torch.full((4,), 3 + 0.5143953 * 0.5403023))


@pytest.mark.parametrize("target", [branch, nn.Sequential(nn.Linear(4, 4), nn.ReLU())], ids=["function", "module"])
def test_the_users_own_compiled_code_neither_recompiles_nor_comes_nearer_its_limit(target):
    backend, x = Counting(), torch.ones(2, 4)
    fast = torch.compile(target, backend=backend)
    fast(x)
    compiled = backend.graphs
    for rows in range(3, 14):
        report = lab.explain(target, engine="torch", backend="eager")(torch.ones(rows, 4))
        assert len(report.graphs) == compiled and report.recompiles == report.errors == []
        assert f"f32[{rows}, 4]" in report.graphs[0].stages["fx"]
    fast(x)
    assert backend.graphs == compiled
    fast(x.double()) if target is branch else fast(x.requires_grad_())
    assert backend.graphs == 2 * compiled


def test_a_function_that_was_explored_first_compiles_as_if_it_had_not_been():
    before = set(globals())
    for size in (3, 5):
        lab.explain(branch, engine="torch", backend="eager")(torch.ones(size))
    assert set(globals()) <= before
    with lab.watch() as report:
        torch.compile(branch, backend="eager")(torch.ones(7))
    assert report.recompiles == [] and ["f32[7]" in graph.stages["fx"] for graph in report.graphs] == [True, True]


def test_an_unchanged_cell_shows_a_new_shape_as_a_recompile_and_an_edit_as_none(notebook):
    notebook.run("def f(x): return x.sin()\nx = torch.ones(4)")
    notebook.compile("y = f(x)", FLAGS)
    notebook.run("x = torch.ones(6)")
    report = notebook.compile("y = f(x)", FLAGS)
    assert [graph.calls for graph in report.graphs] == [0, 1]
    assert "expected 4, actual 6" in report.recompiles[0].reason and "shape" in report.recompiles[0].cause
    notebook.run("def f(x): return x.cos()")
    report = notebook.compile("y = f(x)", FLAGS)
    assert report.recompiles == [] and ["cos" in graph.stages["fx"] for graph in report.graphs] == [True]
    torch._dynamo.reset()
    assert [graph.calls for graph in notebook.compile("y = f(x)", FLAGS).graphs] == [1]
    torch.testing.assert_close(notebook.names["y"], torch.ones(6).cos())


def test_a_loop_compiles_its_body_once_and_an_exception_still_tidies_up(notebook):
    before = settings()
    report = notebook.compile("y = torch.ones(4)\nfor i in range(2, 14):\n    y = y + i", FLAGS)
    assert [graph.calls for graph in report.graphs] == [12] and notebook.names["y"][0] == 91
    ran = notebook.run(f"%%compile -o report {FLAGS}\nz = y.sin()\nimport os\n1 / 0")
    assert isinstance(ran.error, ZeroDivisionError) and len(notebook.names["report"].graphs) == 1
    assert settings() == before


def test_a_wrapper_that_the_cell_calls_keeps_its_own_arguments_and_is_recorded(notebook):
    backend = notebook.names["backend"] = Counting()
    notebook.run("fast = torch.compile(lambda x: x.sin(), backend=backend)\nx = torch.ones(4)")
    for _ in range(3):
        report = notebook.compile("y = fast(x)", FLAGS)
        assert len(report.graphs) == 1 and "calls torch.compile itself" in report.notes[0]
    compiled = backend.graphs
    assert notebook.run("y = fast(x)").error is None and backend.graphs == compiled > 0


def test_watch_records_the_codes_own_calls_and_leaves_them_compiled():
    backend, before = Counting(), settings()
    with pytest.raises(KeyError), lab.watch() as report:
        fast = torch.compile(branch, backend=backend)
        for size in (4, 4, 6):
            fast(torch.ones(size))
        assert "Still watching" in repr(report)
        raise KeyError
    assert [graph.calls for graph in report.graphs] == [2, 2, 1, 1] and backend.graphs == 4
    assert [stop.count for stop in report.breaks] == [3] and len(report.recompiles) == 2 and report.errors == []
    assert settings() == before
    with lab.watch() as again:
        fast(torch.ones(8))
    assert backend.graphs == 4 and "compiled beforehand" in repr(again)
    assert all(segment.inputs is None for segment in report._segments)
