"""Each rule finds its cause at the user's own line, and leaves the nearest healthy program alone.

The graphs are not replayed, so an operation's time is its modelled share of the graph's.
"""

import textwrap

import numpy as np
import pytest
import torch

import compiler_lab as lab
from benchmarks import planted
from benchmarks.advice import outcome_of
from tests.advice.conftest import ranked

EAGER = "--no-timing --target none --backend eager"
SET_UP = """
w, v = torch.randn(64, 64), torch.randn(64)
batches = [torch.randn(64, 64) for _ in range(3)]
layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(6)).requires_grad_(False)
"""

# The body of `f(x)`, with the cause at the end of its line.
BODIES = [
    "y = x.sin()\nz = y.double()  # float64\nreturn z @ z",
    "n = torch.arange(64, dtype=torch.float64)  # float64\nreturn (x * n).sin()",
    "return (x @ x).sin() + x.sum().double()",
    "rows = []\nfor i in range(64):  # loop\n    rows.append(x[i] @ w)\nreturn torch.stack(rows)",
    "h = v\nfor i in range(64):\n    y = x[i] @ w  # loop\n    h = (y + h @ w).tanh()\nreturn h",
    "y = x.sin()\nreturn torch.cat([layer(y) for layer in layers])  # loop",
    "for layer in layers:\n    x = layer(x)\nreturn x",
    "h = x\nfor _ in range(8):\n    h = (h @ w).tanh()\nreturn h",
    "y = x.sin()\nu = w @ w  # repeated-work\nreturn y @ u",
    "u = torch.zeros(64, 64)\nu[0] = x[0]\nreturn x + u @ u",
    "return x + torch.rand(64, 64) @ w",
    "y = x + w\nreturn y.inverse() @ v  # costly-call",
    "return torch.linalg.solve(x, w)",
    "return torch.linalg.inv(x)",
    "y = x.sort(-1).values  # costly-call\nreturn y[:, :3]",
    "return x.sort(-1).values.cumsum(-1)",
    "return w @ torch.diag(x[0])  # costly-call",
    "return (x @ w) @ v  # costly-call",
    "return x @ (w @ x[0])",
    "return torch.trace(x @ w)  # costly-call",
    "return torch.linalg.svd(x)[1]  # costly-call",
    "y = x\nfor _ in range(9):\n    y = torch.cat([y, y[-1:].sin()])  # costly-call\nreturn y",
    "return (x[:, None] - w[None]).square().sum(-1)  # costly-call",
    "y = x[:, :, None] * w\nreturn y.sum(1)  # costly-call",
    "return (x * v).sum(-1)",
    "total = 0.0\nfor i in range(32):\n    total += x[i].sum().item()  # wait\nreturn total",
    "y = x[x > 0]  # mask\nreturn y.sum()",
]


@pytest.mark.parametrize("body", BODIES, ids=lambda body: body.splitlines()[-1][:40])
def test_a_graphs_cause(notebook, clock, body):
    notebook.run(SET_UP)
    lines = ["def f(x):", *(f"    {line}" for line in body.split("\n")), "for x in batches:", "    y = f(x)"]
    expected = [(line.partition("# ")[2], number) for number, line in enumerate(lines, start=2) if "# " in line]
    report = notebook.compile("\n".join(lines), EAGER)
    assert len(report.graphs) == 1
    assert [found for found in ranked(report) if found[0] != "small-batch"][:1] == expected


def test_a_loop_that_repeats_one_call_to_time_it_has_no_repeated_work(notebook, clock):
    notebook.run(SET_UP)
    assert ranked(notebook.compile("for turn in range(4):\n    y = (w @ w).sin() + x.sum()", EAGER)) == []


def test_a_write_that_pytorch_does_not_count_is_a_change(notebook, clock):
    notebook.run(f"{SET_UP}\nmemory = w.numpy()\ndef f(x):\n    return x + w @ w")
    cell = "for x in batches:\n    y = f(x)\n    import math\n    memory.fill({})"
    assert [cause for cause, _ in ranked(notebook.compile(cell.format("float(x[0, 0])"), EAGER))] == []
    assert [cause for cause, _ in ranked(notebook.compile(cell.format("memory[0, 0]"), EAGER))] == ["repeated-work"]


def test_a_float64_input_is_blamed_on_the_line_that_made_it(notebook, clock):
    cell = "a = np.ones((16, 16))\nb = torch.from_numpy(a)\ny = (x.to(b.dtype) @ b).sin()"
    assert ranked(notebook.compile(cell, EAGER)) == [("float64", 3)]


def test_so_it_is_under_explain_where_the_report_does_not_hold_that_line(clock):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("angles", torch.tensor(np.ones(64)))
            self.unused = torch.ones(1).double()

        def forward(self, x):
            return (x * self.angles).sin()

    [advice] = lab.explain(Model(), backend="eager")(torch.ones(64, 64)).profile.advice
    assert (advice.cause, advice.line) == ("float64", Model.__init__.__code__.co_firstlineno + 2)


def test_a_mask_that_a_kernel_works_out_as_it_goes_is_no_repeated_work(notebook, clock):
    notebook.run(f"{SET_UP}\nat = torch.arange(64)")
    for term, expected in (("(at[:, None] - at > 0)", []), ("(at[:, None] - at).sin()", [("repeated-work", 3)])):
        report = notebook.compile(f"for x in batches:\n    y = x * {term}")
        report.measure(60)
        assert ranked(report) == expected


@pytest.mark.parametrize(("scores", "expected"), [("/ 8", [("costly-call", 2)]), (".tanh()", [])])
def test_attention_is_advised_only_where_the_librarys_call_can_do_it(notebook, clock, scores, expected):
    notebook.run("q = torch.randn(2, 256, 8)")
    report = notebook.compile(f"y = ((q @ q.mT){scores}).softmax(-1) @ q", "--no-timing --off written-attention")
    report.measure(60)
    assert ranked(report) == expected


def test_a_list_that_every_call_checks(notebook, clock):
    notebook.run("rows = np.ones((128, 128)).tolist()\ndef f(x):\n    return torch.tensor(rows) * x.sum()")
    assert ranked(notebook.compile("y = f(x)", EAGER))[0] == ("copy", 3)


def test_a_layer_of_torchs_own_is_no_costly_call_but_a_bare_one_is(notebook, clock):
    notebook.run("layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True).eval().requires_grad_(False)")
    for call, expected in (("layer(x[None].expand(4, 16, 16))", []), ("torch.matrix_exp(x)", [("costly-call", 2)])):
        report = notebook.compile(f"y = {call}")
        report.measure(60)
        assert ranked(report) == expected


def test_a_validation_that_records_for_a_backward_beside_training(notebook, clock):
    notebook.run("model = nn.Linear(16, 16)")
    cell = "for turn in range(4):\n    model(x).sum().backward()\n    import math\n    with {}:\n        y = model(x)"
    assert ("unused-gradients", 6) in ranked(notebook.compile(cell.format("torch.enable_grad()")))
    assert "unused-gradients" not in dict(ranked(notebook.compile(cell.format("torch.no_grad()"))))


def test_gradients_that_nobody_uses(notebook, clock):
    notebook.run("body, head = nn.Linear(16, 256), nn.Linear(256, 1)")
    assert ranked(notebook.compile("z = x.sin()\ny = head(body(z))", EAGER)) == [("unused-gradients", 3)]
    step = "for turn in range(4):\n    h = body(x)\n    head(h).sum().backward()\n    optimizer.step()"
    notebook.run("body.weight.register_hook(lambda g: clock.work(0.002))")
    for trained, expected in (
        ("head.parameters()", [("unused-weight-gradients", 3)]),
        ("[*head.parameters(), *body.parameters()]", []),
    ):
        notebook.run(f"optimizer = torch.optim.SGD({trained}, 1e-6)")
        assert ranked(notebook.compile(step)) == expected
        once = textwrap.dedent(step.partition("\n")[2])
        assert ranked(notebook.compile(f"pass\n{once}"))[:1] == expected


def test_a_small_batch_and_the_cells_own_loop_over_rows(notebook, clock):
    notebook.run(SET_UP)
    assert ranked(notebook.compile("for x in batches:\n    y = layers[0](x[:1])", EAGER)) == [("small-batch", 3)]
    clock.graph = 1e-5  # One turn is too short to be worth an edit, but the loop is not.
    assert ranked(notebook.compile("for i in range(64):\n    y = w[i].sin()", EAGER)) == [("loop", 2)]
    assert ranked(notebook.compile("for i in range(64):\n    y = w.sin()", EAGER)) == []


@pytest.mark.parametrize("flags", [EAGER, "--no-timing --engine torch --backend eager"])
@pytest.mark.parametrize(("depths", "expected"), [(range(1, 7), [("recompile", 3)]), ([1, 2, 2, 2, 2], [])])
def test_a_recompile_that_keeps_coming(notebook, clock, depths, expected, flags):
    notebook.names["depths"] = depths
    cell = "def f(y, k):\n    for _ in range(k):\n        y = y.cos()\n    return y\nfor n in depths:\n    f(x, n)"
    assert ranked(notebook.compile(cell, flags)) == expected


def test_a_recompile_for_a_size_is_blamed_on_the_line_that_needs_it(notebook, clock):
    cell = "def f(y):\n    y = y.sin()\n    return sum(y.unbind())\nfor n in range(2, 9):\n    f(x[:n])"
    assert ranked(notebook.compile(cell, EAGER))[0] == ("recompile", 4)


def test_recompiles_that_end_after_the_first_steps_are_no_fault(notebook, clock):
    notebook.run("weights = [torch.ones([2] * rank) for rank in range(1, 6)]")
    cell = "for turn in range(9):\n    y = x.sin()\n    clock.work(0.1)\n    for w in weights:\n        w.mul_(2)"
    report = notebook.compile(cell, EAGER)
    assert len(report.recompiles) > 3 and "recompile" not in dict(ranked(report))


def test_no_edit_is_advised_inside_a_library(notebook, clock, monkeypatch, tmp_path):
    source = (
        "import torch\ndef f(x):\n    y = torch.stack([row.double().sin() for row in x])\n    return y.inverse() @ y\n"
    )
    (tmp_path / "someones.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    notebook.run("import someones")
    assert ranked(notebook.compile("y = someones.f(x)", EAGER)) != []
    monkeypatch.setattr("compiler_lab.capture.breaks._INSTALLED", (*lab.capture.breaks._INSTALLED, str(tmp_path)))
    assert ranked(notebook.compile("z = someones.f(x)", EAGER)) == []


def test_explain_names_the_line_that_called_a_librarys_model(clock):
    report = lab.explain(torch.nn.Linear(8, 8), backend="eager")(torch.ones(32, 8))
    [advice] = report.profile.advice
    first = test_explain_names_the_line_that_called_a_librarys_model.__code__.co_firstlineno
    assert (advice.cause, advice.filename, advice.line) == ("unused-gradients", __file__, first + 1)
    assert __file__ not in report.to_json() and "lab.explain(torch.nn" not in report.to_json()


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "least"), [("lab", 0.9), ("torch", 0.8)])
def test_the_planted_causes_come_first(notebook, engine, least):
    cells = planted.FIRST | planted.LATER
    wrong = [name for name, cell in cells.items() if not outcome_of(notebook.shell, cell, engine).is_right]
    assert len(wrong) <= (1 - least) * len(cells), wrong


@pytest.mark.slow
@pytest.mark.parametrize("name", planted.HEALTHY)
def test_a_healthy_program_gets_no_false_alarm(notebook, name):
    report = outcome_of(notebook.shell, planted.HEALTHY[name]).report
    assert report.advice == [] and "Nothing to gain" in repr(report)
