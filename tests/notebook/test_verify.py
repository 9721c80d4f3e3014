"""Suggested fixes, and the Verify button that tries them on copies."""

import random
from textwrap import dedent, indent

import pytest
import torch

from compiler_lab.report.fixes import applied, suggest_fix

FLAGS = "--no-timing --target none --backend eager"


@pytest.mark.parametrize(
    ("body", "fixed"),
    [
        ("if x.sum() > 0:\n    y = x.sin()\nelse:\n    y = x.cos()", "y = torch.where(x.sum() > 0, x.sin(), x.cos())"),
        ("y = x ** x.max().item()", "y = x ** x.max()"),
        ("n = np.tanh(x.cos().numpy())\ny = torch.from_numpy(n) * 2", "n = torch.tanh(x.cos())\ny = n * 2"),
    ],
)
def test_a_fix_in_a_function_is_verified(notebook, body, fixed):
    indented = body.replace("\n", "\n    ")
    cell = f"import numpy as np\ndef f(x):\n    {indented}\n    return y\nout = f(torch.arange(1.0, 5.0))"
    report = notebook.compile(cell, flags="--backend eager")
    assert report.breaks[0].fix.after.strip().replace("\n    ", "\n") == fixed
    code = notebook.names["f"].__code__
    assert notebook.ask("verify", index=0).startswith("Verified")
    assert notebook.names["f"].__code__ is code


def test_verifying_leaves_variables_and_generators_alone(notebook, capsys):
    cell = "log = []\nx = torch.ones(4)\nx += torch.rand(4)\nlog.append(1)\nprint('hi')\ny = x ** x.sum().item()"
    report = notebook.compile(cell, flags="--backend eager")
    x, y, before, state = notebook.names["x"], notebook.names["y"], notebook.names["x"].clone(), torch.get_rng_state()
    assert notebook.ask("verify", index=len(report.breaks) - 1).startswith("Verified")
    assert notebook.names["x"] is x and notebook.names["y"] is y and torch.equal(x, before)
    assert notebook.names["log"] == [1]
    assert torch.equal(torch.get_rng_state(), state)
    assert capsys.readouterr().out == ""


def test_a_fix_that_changes_the_result_is_not_verified(notebook):
    notebook.compile("x = torch.ones(4)\nif x.sum() > 0:\n  y = x.sum()\nelse:\n  y = x * 2", flags="--backend eager")
    assert "differs from eager" in notebook.ask("verify", index=0)


def test_numpy_may_compute_again_but_not_save(notebook, tmp_path):
    notebook.names["path"] = path = tmp_path / "saved.npy"
    notebook.run("import numpy as np")
    cell = "def f(x):\n  np.save(path, x.numpy())\n  return x if x.sum() > 0 else -x\ny = f(torch.ones(2))"
    index = len(notebook.compile(cell, FLAGS).breaks) - 1
    path.unlink()
    with pytest.raises(ValueError, match="Nothing was run"):
        notebook.ask("verify", index=index)
    assert not path.exists()


def test_code_with_an_outside_effect_is_not_run_again(notebook, tmp_path):
    notebook.names["path"] = path = tmp_path / "log"
    cell = "def f(x):\n  y = x ** x.max().item()\n  with open(path, 'a') as file: file.write('.')\n  return y\n"
    notebook.compile(cell + "y = f(torch.ones(2))", flags="--backend eager")
    with pytest.raises(ValueError, match="Nothing was run"):
        notebook.ask("verify", index=0)
    assert path.read_text() == "."


def with_fix(cell, fix):
    """The cell as it is once the edit has been made by hand. Line 1 is the magic."""
    return "\n".join(applied(["", *dedent(cell).lstrip("\n").split("\n")], fix)[1:])


def test_the_fix_for_an_elif_leaves_the_branches_before_it_alone(notebook):
    cell = """
        def f(x):
            if x.sum() > 100:
                y = x + 1
            elif x.sum() > 0:  # Small.
                y = x + 3
            else:
                y = -x
            return y
        out = [f(torch.tensor(v)) for v in (200.0, 5.0, -7.0)]
    """
    report = notebook.compile(cell, FLAGS)
    for index, stop in enumerate(report.breaks):
        notebook.compile(cell, FLAGS)
        assert notebook.ask("verify", index=index).startswith("Verified")
        assert "# Small." in stop.fix.after
        assert len(notebook.compile(with_fix(cell, stop.fix), FLAGS).breaks) == index
        assert notebook.names["out"] == [201, 8, 7]


def test_verify_runs_the_text_that_is_shown(notebook):
    cell = "x = torch.ones(1)\nif x.sum() > 0:\n    y = x + 1\nelif x.sum() < -1:\n    y = x + 3\nelse:\n    y = x"
    fix = notebook.compile(cell, FLAGS).breaks[0].fix
    fix.after = "y = torch.where(x.sum() > 0, x + 1, x)\ny = y + 2"
    assert "differs from eager: y" in notebook.ask("verify", index=0)


NORMALISE = "n = x.norm()\nif n > 0:\n    x = x / n\n"


@pytest.mark.parametrize(
    "cell",
    [
        "x = torch.zeros(4, requires_grad=True)\n" + NORMALISE,
        f"def f(x):\n{indent(NORMALISE, '  ')}  return x\ny = f(torch.zeros(4, requires_grad=True))",
        "w = torch.ones(4, requires_grad=True)\nfor i in range(200):\n  x = w * (i - 150)\n" + indent(NORMALISE, "  "),
        "w = torch.zeros(4, requires_grad=True)\nx = w * 2\nimport math\n" + NORMALISE,
        "w = torch.zeros(4, requires_grad=True)\nx = w * 2\n" + NORMALISE + "x.sum().backward()",
    ],
    ids=["in the cell", "in a function", "in one turn of a loop", "computed earlier", "with its backward"],
)
def test_a_fix_that_spoils_a_gradient_is_not_verified(notebook, cell):
    notebook.compile(cell, FLAGS)
    answer = notebook.ask("verify", index=0)
    assert "differs from eager" in answer and "grad" in answer and "NaN" in answer


def test_verify_uses_the_values_that_a_call_had_and_not_those_that_it_left(notebook):
    cell = "x = torch.full((4,), 2.0)\nx.sub_(1.5)\nif x.sum() > 0:\n  y = x.sum()\nelse:\n  y = x * 2"
    notebook.compile(cell, FLAGS)
    assert "differs from eager" in notebook.ask("verify", index=0)


@pytest.mark.parametrize("in_function", [True, False])
def test_a_break_that_only_moves_is_not_gone(notebook, in_function):
    body = "s = z.max().item()\ny = z ** s\nif s > 0.5:\n    y = y * 2\n"
    cell = f"def f(z):\n{indent(body, '    ')}    return y\ny = f(z)" if in_function else body
    notebook.run("z = torch.linspace(0, 1, 4)")
    fix = notebook.compile(cell, FLAGS).breaks[0].fix
    assert "no graph break is left" in notebook.ask("verify", index=0)
    assert notebook.compile(with_fix(cell, fix), FLAGS).breaks == []

    fix = notebook.compile(cell, FLAGS).breaks[0].fix
    fix.before = fix.before.partition("\n")[0]
    fix.after = fix.before.replace(".item()", "")
    assert ("so no fewer. One is at line 5" if in_function else "Line 4 reads it") in notebook.ask("verify", index=0)


def test_a_side_that_never_ran_has_no_effect_either(notebook, tmp_path):
    notebook.names["path"] = path = tmp_path / "log"
    cell = "def log(x):\n  path.write_text('.')\n  return x\n"
    cell += "def f(x):\n  return x.sin() if x.sum() > 0 else log(x)\ny = f(torch.ones(2))"
    notebook.compile(cell, FLAGS)
    assert notebook.ask("verify", index=0).startswith("Not verified") and not path.exists()


def test_a_fix_in_a_model_that_main_calls_is_verified(notebook):
    cell = """
        class Net(nn.Linear):
            def forward(self, x):
                y = super().forward(x)
                return y / 2 if y.mean() > 0 else y
        def main():
            return Net(4, 4)(torch.ones(4))
        %time z = 1
        y = main()
    """
    notebook.compile(cell, FLAGS)
    assert notebook.ask("verify", index=0).startswith("Verified")


@pytest.mark.parametrize(
    ("source", "cause", "fixed"),
    [
        ("if not x.any():\n  x = x + 1", "branch", "x = torch.where(x.any(), x, x + 1)"),
        ("if x.min() > 0 and not x.all():\n  x = -x", "branch", "x = torch.where((x.min() > 0) & ~x.all(), -x, x)"),
        ("if 0 < x.sum() < 1:\n  x = -x", "branch", "x = torch.where((0 < x.sum()) & (x.sum() < 1), -x, x)"),
        ("if x.sum():\n  x /= 2", "branch", "x /= torch.where(x.sum() != 0, 2, 1)"),
        ("if m is not None and m.any():\n  x = -x", "branch", None),
        ("if flag or x.sum() > 0:\n  x = -x", "branch", None),
        ("if x.sum() > 0:\n  label = 'up'\nelse:\n  label = 'down'", "branch", None),
        ("if x.sum() > 0:\n  y = x.add_(1)\nelse:\n  y = x", "branch", None),
        ("if x.sum() > 0:\n  y = x.sin()", "branch", None),
        ("if torch.allclose(x, y):\n  x = -x", "value", None),
        ("a = np.maximum(x.numpy(), 0)", "value", "a = torch.clamp(x, min=0)"),
        ("a = np.minimum(1, x.numpy()) * np.sqrt(2)", "value", "a = torch.clamp(x, max=1) * np.sqrt(2)"),
        ("a = x.numpy()\nb = a.astype(int)", "value", None),
        ("s = x.max().item()\ny = x * math.sqrt(s)", "value", "s = x.max()\ny = x * torch.sqrt(s)"),
        ("s = x.max().item()\ny = x[:s]", "value", None),
        ("s = x.max().item()\nif s > 1:\n  raise ValueError", "value", None),
        ("é = 1; y = x ** x.max().item()  # Why.", "value", "é = 1; y = x ** x.max()  # Why."),
        ("y = save(x ** x.max().item())", "other", None),
    ],
)
def test_what_is_offered(source, cause, fixed):
    fix = suggest_fix(source.split("\n"), 1, cause, detaches=False)
    assert (fix and fix.after) == fixed


def random_cell(seed):
    pick = random.Random(seed).choice

    def test():
        one = lambda: f"{pick(['y.sum()', 'x.mean()', 'y.max()', 'n'])} {pick('<>')} {pick([0, 0.5, 2])}"  # noqa: E731
        return pick([one(), one(), f"not {one()}", f"{one()} {pick(['and', 'or'])} {one()}", "(y > 1).any()"])

    def value():
        return pick(["y + 1", "y * x", "y / n", "y.sin()", "x.abs().sqrt()", "-y", "y.sum()", "0"])

    steps = [
        lambda: f"if {test()}:\n    y = {value()}",
        lambda: f"if {test()}:\n    y = {value()}\nelse:\n    y = {value()}",
        lambda: f"if {test()}:\n    y = {value()}\nelif {test()}:\n    y = {value()}\nelse:\n    y = {value()}",
        lambda: f"if {test()}:\n    y {pick('+*')}= {pick(['x', '2'])}",
        lambda: f"y = {value()} if {test()} else y",
        lambda: f"s = y.max().item()\ny = (x.abs() + 1) ** s\nif s > 0.5:\n    y = {pick(['y * s', '-y'])}",
        lambda: "y = y * (x.abs() + 1) ** x.mean().item()",
        lambda: f"a = y.detach().numpy()\ny = x + torch.from_numpy({pick(['np.maximum(a, 0)', 'np.tanh(a) * 2'])})",
    ]
    body = "\n".join(["n = x.norm()\ny = x * 2", *(f"{pick(steps)()}\ny = y + x" for _ in range(pick([1, 1, 2])))])
    scales = [pick([0.0, 1.0, -1.0, 0.1, 3.0]) for _ in range(3)]
    inputs = (
        f"xs = [(torch.linspace(-0.5, 1, 4) * k).requires_grad_({pick([True, False])}) for k in {scales}]\nys = []\n"
    )
    return inputs + pick(
        [
            f"def f(x):\n{indent(body, '    ')}\n    return y\nys = [f(x) for x in xs]",
            f"def f(x):\n{indent(body, '    ')}\n    return y\nfor x in xs:\n    ys.append(f(x))",
            f"for x in xs:\n{indent(body, '    ')}\n    ys.append(y)",
        ]
    )


def results(notebook):
    xs, ys = notebook.names["xs"], notebook.names["ys"]
    return ys, [torch.autograd.grad(y.square().sum(), x) for x, y in zip(xs, ys, strict=True) if x.requires_grad]


@pytest.mark.parametrize("seeds", [range(20, 40), pytest.param(range(40, 140), marks=pytest.mark.slow)], ids=str)
def test_a_verified_fix_has_fewer_breaks_and_eagers_results(notebook, seeds):
    notebook.run("import numpy as np")
    answers = []
    for cell in map(random_cell, seeds):
        if notebook.run(cell).error:
            continue
        expected, breaks = results(notebook), notebook.compile(cell, FLAGS).breaks
        asked = [(stop.fix, notebook.ask("verify", index=index)) for index, stop in enumerate(breaks) if stop.fix]
        answers += [answer.startswith("Verified") for _, answer in asked]
        for fix in (fix for fix, answer in asked if answer.startswith("Verified")):
            report = notebook.compile(with_fix(cell, fix), FLAGS)
            assert report.graphs and len(report.breaks) < len(breaks), (cell, fix)
            torch.testing.assert_close(results(notebook), expected, equal_nan=True, msg=f"{cell}\n{fix}")
    assert answers.count(True) > len(seeds) / 3 and False in answers
