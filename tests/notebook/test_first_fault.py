"""Find the first fault names the turn and the line that made a NaN, or says what it did not check."""

import re

import pytest
import torch

from compiler_lab.report import graph_calls

SGD = """
torch.manual_seed(0)
model, x, y = nn.Linear(4, 1), torch.randn(16, 4) * 10, torch.randn(16, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=10)
for step in range(40):
    optimizer.zero_grad()
    out = model(x)
    loss = (out - y).square().mean()
    loss.backward()
    {update}
"""
BY_HAND = "with torch.no_grad():\n        for p in model.parameters(): p -= 10 * p.grad"


def first_fault(notebook, cell):
    report = notebook.compile(cell)
    assert any(kernel.runs for kernel in report.kernels)
    return notebook.ask("first fault")["text"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_nan_in_a_middle_turn(notebook, device):
    notebook.run(f"x = torch.ones(4, device={device!r})")
    text = first_fault(
        notebook, "for i in range(300):\n    a = x * abs(i - 170) - 0.5\n    b = a.sqrt()\n    c = b * 2"
    )
    assert text.startswith("At line 4, in turn 171 of the loop on line 2 (i = 170).") and "makes NaN" in text


def test_nested_loops_count_their_turns_afresh(notebook):
    cell = "x = torch.ones(4)\nfor e in range(3):\n  for i in range(4):\n    y = (x * (2.5 - e * i)).log()"
    assert "turn 2 of the loop on line 3 (e = 1), turn 4 of the loop on line 4 (i = 3)" in first_fault(notebook, cell)


@pytest.mark.parametrize("lines", ["x.sub_(2)\nx.sqrt_()", "x.sub_(2)\nx.sqrt_()\nimport math\nx.nan_to_num_()"])
def test_a_nan_that_is_made_in_place(notebook, lines):
    text = first_fault(notebook, "x = torch.ones(4)\n" + lines)
    assert text.startswith("At line 4. ") and "sqrt" in text and "makes NaN" in text


@pytest.mark.parametrize("update", ["optimizer.step()", BY_HAND], ids=["an optimizer", "by hand"])
def test_a_loop_that_diverges(notebook, update):
    watch = "    seen.append(any(t.isnan().any() for p in model.parameters() for t in (out, loss, p, p.grad)))"
    notebook.run("seen = []" + SGD.format(update=update) + watch)
    text = first_fault(notebook, SGD.format(update=update))
    assert f"(step = {notebook.names['seen'].index(True)})" in text and "makes NaN" in text and "infinit" in text


def test_a_nan_that_only_a_gradient_has(notebook):
    cell = """
        w = torch.ones(3, requires_grad=True)
        for i in range(9):
            w.grad = None
            d = (w * (i - 4)).square().sum()
            d.sqrt().backward()
    """
    text = first_fault(notebook, cell)
    assert "(i = 4)" in text and "in the backward" in text


def test_a_nan_that_needs_the_same_random_numbers(notebook):
    text = first_fault(
        notebook, "x = torch.ones(1)\nfor i in range(500):\n    y = (x * torch.rand_like(x) - 0.02).log()"
    )
    assert re.match(r"At line 4, in turn \d+", text)


def test_a_nan_in_the_data_is_not_the_lines_doing(notebook):
    notebook.run("data = [torch.ones(2), torch.tensor([1, torch.nan]), torch.ones(2)]")
    text = first_fault(notebook, "for x in data:\n    y = x.sin()")
    assert "turn 2" in text and "x already holds NaN" in text and "from your data" in text


def test_a_sound_loop_says_how_much_was_checked(notebook):
    text = first_fault(notebook, "x = torch.ones(4)\nfor i in range(20):\n    x = x.sin()")
    assert "in 2 calls" in text and "any of the 20 calls" in text and "Not checked" not in text


def test_turns_that_were_not_watched_are_named(notebook, monkeypatch):
    monkeypatch.setattr(graph_calls.GraphCalls, "_may_watch", lambda self: self.count <= 2)
    text = first_fault(notebook, "x = torch.ones(4)\nfor i in range(9):\n    y = (x * abs(i - 5) - 0.5).log()")
    assert "Not checked: 7 calls from turn 3 of the loop on line 3 (i = 2) to turn 9" in text


def test_inputs_that_are_too_large_to_copy_are_not_passed_off_as_checked(notebook, monkeypatch):
    monkeypatch.setattr(graph_calls, "MOST_BYTES", 8)
    assert "could not be replayed" in first_fault(notebook, "x = torch.ones(4)\nx.sub_(2)\nx.sqrt_()")
    assert first_fault(notebook, "x = torch.ones(4)\ny = (x - 2).sqrt()").startswith("At line 3.")
    notebook.names["x"].data = torch.ones(4).half()
    assert "could not be replayed" in notebook.ask("first fault")["text"]


def test_a_cell_without_a_graph_has_nothing_to_check(notebook):
    notebook.compile("k = 1")
    with pytest.raises(ValueError, match="No graph ran"):
        notebook.ask("first fault")


def test_a_backward_is_replayed_from_the_gradients_that_it_was_given(notebook):
    cell = """
        w = torch.zeros(2, requires_grad=True)
        for scale in (1.0, 3e38, 1.0):
            w.grad = None
            y = w.square() * 1e4
            for _ in [0]:
                y.backward(torch.full((2,), scale))
    """
    text = first_fault(notebook, cell)
    assert text.startswith("At line 5, in turn 2 of the loop on line 3.") and "in the backward" in text
