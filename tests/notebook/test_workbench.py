"""Editing a kernel, disassembling it, and downloading it as a script."""

import subprocess
import sys

import pytest
import torch

from compiler_lab.notebook.workbench import editing

CELL = "y = (x * 3 + 1).softmax(-1)"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def compile_cell(notebook, device="cpu", flags="--no-timing --target none"):
    notebook.names.setdefault("x", torch.linspace(0, 1, 2048, device=device).view(16, 128))
    report = notebook.compile(CELL, flags)
    kernel = report.kernels[-1]
    return report, kernel.source, {"segment": 0, "name": kernel.name, "language": kernel.language}


def run_alone(script, tmp_path):
    (tmp_path / "script.py").write_text(script)
    assert "compiler_lab" not in script
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("device", DEVICES)
def test_only_a_right_edit_can_be_kept_and_then_it_is_what_runs(notebook, device):
    _, source, which = compile_cell(notebook, device)
    expected = notebook.names["y"].clone()
    wrong = {"source": source.replace("3.0", "4.0")}
    assert "wrong" in notebook.ask("try", edit=wrong, **which).result()["message"]
    with pytest.raises(ValueError, match="Run this edit first"):
        notebook.ask("keep", edit=wrong, **which)

    # Too small a change for the check to refuse, and large enough to show in the last bits.
    nudged = {"source": source.replace("3.0", "3.00002"), "warps": 2 * (device == "cuda")}
    result = notebook.ask("try", edit=nudged, **which).result()
    assert result["right"] and result["median_us"] > 0 and result["original_us"] > 0
    assert torch.equal(notebook.names["y"], expected)
    notebook.ask("keep", edit=nudged, **which)
    report, shown, _ = compile_cell(notebook)
    assert "3.00002" in shown and "edited by hand" in report.notes[0]
    assert not torch.equal(notebook.names["y"], expected)

    notebook.ask("keep", edit=None, **which)
    report, shown, _ = compile_cell(notebook)
    assert (shown, report.notes) == (source, [])
    assert torch.equal(notebook.names["y"], expected)


def test_a_backward_kernel_can_be_tried(notebook):
    kernel = notebook.compile("x = torch.ones(64, requires_grad=True)\ny = (x * 3).sin()").kernels[-1]
    assert kernel.phase == "backward"
    edit = {"source": kernel.source.replace("3.0", "4.0")}
    assert "wrong" in notebook.ask("try", edit=edit, segment=0, name=kernel.name, language="cpp").result()["message"]


@pytest.mark.parametrize("device", DEVICES)
def test_an_error_in_an_edit_has_its_line(notebook, device):
    _, source, which = compile_cell(notebook, device)
    line = next(number for number, text in enumerate(source.split("\n"), start=1) if "3.0" in text)
    broken = source.replace("3.0f", "three").replace("3.0", "three")
    result = notebook.ask("try", edit={"source": broken}, **which).result()
    assert result["line"] == line and "three" in result["message"]


@pytest.mark.parametrize(
    ("statement", "message"),
    [("__builtin_trap();", "crashed"), ("return 0;", "wrong"), ("for (volatile int i = 0;; i = 0) {}", "endless loop")],
)
def test_a_bad_edit_costs_nothing(notebook, monkeypatch, statement, message):
    if message == "endless loop":
        monkeypatch.setattr(editing, "TIME_LIMIT", 6)
    _, source, which = compile_cell(notebook)
    edit = {"source": source.replace("\n) {\n", f"\n) {{\n{statement}\n")}
    assert message in notebook.ask("try", edit=edit, **which).result()["message"]


@pytest.mark.parametrize("device", DEVICES)
def test_a_downloaded_kernel_runs_alone(notebook, tmp_path, device):
    _, _, which = compile_cell(notebook, device)
    script = notebook.ask("kernel script", **which) + "print(round(arguments[-1].sum().item()))\n"
    assert run_alone(script, tmp_path).endswith("\n16\n")  # Each of a softmax's rows sums to one.


def test_a_downloaded_graph_runs_alone(notebook, tmp_path):
    cell = "x = torch.ones(3, 4)\nnet = nn.Linear(4, 5)\nwith torch.no_grad():\n"
    notebook.compile(
        cell + "    y = nn.functional.gelu(net(x)).T.clamp(max=float('inf')).softmax(0).sum()", "--dynamic"
    )
    assert "tensor(3." in run_alone(notebook.ask("graph script", segment=0), tmp_path)


def test_triton_for_an_absent_gpu_disassembles_but_does_not_run(notebook):
    _, source, which = compile_cell(notebook, flags="--no-timing --target sm_80")
    sass = notebook.ask("sass", **which)
    assert all(fact in sass for fact in ("registers", "0 bytes spilled", "shared memory", "LDG", "EXIT"))
    with pytest.raises(ValueError, match="does not run on this machine"):
        notebook.ask("try", edit={"source": source}, **which)


def test_the_check_against_eager_can_fail_and_writes_nothing(notebook):
    report = notebook.compile("x = torch.ones(8)\nx += 1\ny = x.sin()")
    assert "matches eager" in notebook.ask("agreement")
    assert notebook.names["x"].tolist() == [2] * 8
    executable = report._segments[0].compiled.executable
    executable.whole = lambda x: [output + 1 for output in executable.eager(x)]
    assert "differs from eager" in notebook.ask("agreement")
