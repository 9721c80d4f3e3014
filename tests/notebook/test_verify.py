"""Suggested fixes, and the Verify button that tries them on copies."""

import pytest
import torch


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


def test_code_with_an_outside_effect_is_not_run_again(notebook, tmp_path):
    notebook.names["path"] = path = tmp_path / "log"
    cell = "def f(x):\n  y = x ** x.max().item()\n  with open(path, 'a') as file: file.write('.')\n  return y\n"
    notebook.compile(cell + "y = f(torch.ones(2))", flags="--backend eager")
    with pytest.raises(ValueError, match="Nothing was run"):
        notebook.ask("verify", index=0)
    assert path.read_text() == "."
