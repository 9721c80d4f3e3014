"""`engine="both"`: the code runs for real once, and under `torch.compile` on copies."""

import logging

import pytest
import torch
from torch import nn

import compiler_lab as lab
from compiler_lab.report.digest import Digest
from compiler_lab.report.eager_work import left_eager
from compiler_lab.stock.session import Session

FLAGS = "--engine both --backend aot_eager --no-timing"


def test_the_engines_are_compared_line_by_line_and_saved_together(tmp_path):
    def trig(x):
        y = torch.cos(x)
        return torch.sin(y)

    report = lab.explain(trig, engine="both")(torch.randn(4096))
    report.measure(60)
    report.save(tmp_path / "both.json")
    for each in (report, lab.load(tmp_path / "both.json")):
        assert each.errors == each.other.errors == []
        comparison, first = each._document.comparison, trig.__code__.co_firstlineno
        assert comparison.labels == ("Compiler Lab", "torch.compile") and "have not been" not in comparison.headline
        assert all(figure.first is not None and figure.second is not None for figure in comparison.figures)
        assert [line.line for line in comparison.lines] == [first + 1, first + 2]
        for line in comparison.lines:
            assert [side.items[0].text for side in line.sides] == [each.kernels[0].name, each.other.kernels[0].name]
            assert all(side.microseconds > 0 for side in line.sides)


def test_a_cell_has_its_effects_once(notebook, caplog):
    notebook.run("""
        import logging
        seen, model = [], nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
        def step(x):
            seen.append(1)
            print("stepping")
            return model(x).flatten()
    """)
    cell = "torch.manual_seed(0)\nx = torch.ones(3, 4)\nx = step(x.add_(1))"
    notebook.compile(cell, FLAGS.replace("both", "lab"))
    expected, generator = notebook.names["x"], torch.get_rng_state()
    report = notebook.compile(cell, FLAGS)
    names = notebook.names
    assert notebook.last.stdout.count("stepping") == 1 and names["seen"] == [1, 1]
    assert names["model"][1].num_batches_tracked == 2 and torch.equal(torch.get_rng_state(), generator)
    torch.testing.assert_close(names["x"], expected)
    assert "on deep copies" in report.notes[-1] and report.other.errors == []
    assert [stop.line for stop in report.other.breaks] == [5] and "f32[3, 4]" in report.other.graphs[0].stages["fx"]
    assert not [name for name in names if name.startswith(("__compiled_fn", "__import_"))]


def test_logging_is_muted_in_the_second_run(caplog):
    def noisy(x):
        logging.getLogger("user").warning("once")
        return x.sin()

    report = lab.explain(noisy, engine="both", backend="aot_eager")(torch.ones(2))
    assert caplog.messages.count("once") == 1 and report.other.graphs


@pytest.mark.parametrize(
    ("cell", "why"),
    [
        ("def f(x):\n  with open(path, 'a') as file: file.write('.')\n  return x.sin()\ny = f(x)", "an effect"),
        (
            "def main():\n  path.write_text('.')\n  return nn.Tanh()(x).sin()\ny = main()",
            "not run twice",
        ),
    ],
    ids=["an effect", "a driver"],
)
def test_what_cannot_be_repeated_is_compared_by_its_graphs_alone(notebook, tmp_path, cell, why):
    notebook.names.update(path=tmp_path / "log", x=torch.ones(4))
    report = notebook.compile(cell, FLAGS)
    assert (tmp_path / "log").read_text() == "."
    assert [note for note in report.notes if "graphs alone" in note and why in note]
    assert len(report.other.graphs) == len(report.graphs) > 0 and report.other.errors == []
    ours, theirs = (set(document.places) for document in (report._document, report.other._document))
    assert ours & theirs


def test_a_training_loop_moves_the_weights_as_without_the_second_engine(notebook):
    cell = """
        torch.manual_seed(0)
        model, x = nn.Linear(4, 1), torch.ones(2, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            model(x).square().sum().backward()
            optimizer.step()
    """
    notebook.run(cell)
    expected = notebook.names["model"].state_dict()
    report = notebook.compile(cell, FLAGS)
    torch.testing.assert_close(notebook.names["model"].state_dict(), expected)
    assert "# Backward" in report.other.graphs[0].stages["partition"] and report.other.graphs[0].calls == 3
    assert report.other.errors == []


def test_a_module_that_does_not_fit_is_not_copied(monkeypatch):
    monkeypatch.setattr("compiler_lab.report.copies.INPUT_CAP", 8)
    report = lab.explain(nn.Linear(4, 4), engine="both", backend="aot_eager")(torch.ones(2, 4))
    assert "could not be copied" in report.notes[-1] and len(report.other.graphs) == 1


def test_an_interrupt_in_the_second_run_costs_only_the_comparison(monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("torch._dynamo.output_graph.OutputGraph.compile_subgraph", interrupt)
    report = lab.explain(lambda x: x + 1, engine="both", backend="eager")(torch.ones(2))
    assert report.result.tolist() == [2, 2] and report.other is None and "interrupted" in report.notes[-1]
    assert Session.current() is None


BRANCH = "a = x.sin() + 1\nif a.sum() > 0: a = a * 2\nb = a.cos()"


@pytest.mark.parametrize("engine", ["both", "torch"])
def test_torch_compile_goes_on_after_a_break_in_the_cell(notebook, engine):
    notebook.names["x"] = torch.ones(8)
    report = notebook.compile(BRANCH, FLAGS.replace("both", engine))
    for each in filter(None, [report, report.other]):
        assert (len(each.graphs), len(each.breaks), each.errors) == (2, 1, []) and "cos" in each.graphs[1].stages["fx"]
    torch.testing.assert_close(notebook.names["b"], ((torch.ones(8).sin() + 1) * 2).cos())
    assert not [name for name in notebook.names if name.startswith("__compile")]


def test_each_way_through_a_loop_is_repeated_on_the_values_that_it_had(notebook):
    cell = "x = torch.full((8,), 2.5)\nfor _ in range(5):\n  x.sub_(1)\n  y = x.sin() if x.sum() > 0 else x.exp()"
    report = notebook.compile(cell, FLAGS)
    assert [graph.calls for graph in report.graphs] == [graph.calls for graph in report.other.graphs] == [5, 2, 3]


def test_what_an_engine_ran_eagerly_is_counted(notebook):
    cell = """
        def f(x):
            for _ in range(2):
                x = x.sin()
                if x.sum() > 0:
                    x = x * 2
            return x
        y = f(torch.ones(8).cos()).exp()
    """
    report = notebook.compile(cell, FLAGS)
    ours, theirs = Digest(report._document), Digest(report.other._document)
    assert left_eager(ours, theirs) == {} and sorted(line for _, line in left_eager(theirs, ours)) == [4, 5, 6]
    comparison = report._document.comparison
    figures = {figure.name: (figure.first, figure.second) for figure in comparison.figures}
    assert figures["Operations run eagerly"] == (0, 8) and "speeds are not compared" in comparison.headline
    assert [line.line for line in comparison.lines if any(item.kind == "eager" for item in line.sides[1].items)] == [
        4,
        5,
        6,
    ]
