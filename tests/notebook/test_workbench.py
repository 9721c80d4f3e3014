"""Editing a kernel, disassembling it, and downloading it as a script."""

import subprocess
import sys

import pytest
import torch

from compiler_lab.notebook.workbench import editing, trial
from compiler_lab.notebook.workbench.kept import as_generated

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
    compiled = report._segments[0].compiled
    compiled.run = lambda x: [output + 1 for output in compiled.executable.eager(x)]
    assert "differs from eager" in notebook.ask("agreement")


@pytest.fixture
def in_this_process(monkeypatch):
    """For edits that cannot crash, since a new process takes seconds."""
    run = lambda folder: trial.trial(*torch.load(folder / "trial.pt", weights_only=False))  # noqa: E731
    monkeypatch.setattr(editing, "_in_another_process", run)


def edit_of(report, old, new, phase="forward"):
    kernel = next(kernel for kernel in report.kernels if old in kernel.source and kernel.phase == phase)
    return {
        "edit": {"source": kernel.source.replace(old, new)},
        "segment": next(
            n
            for n, s in enumerate(report._document.segments)
            if s.graph and kernel.name in [k.name for k in s.graph.kernels]
        ),
        "name": kernel.name,
        "language": kernel.language,
    }


@pytest.mark.parametrize("share", [0.3, 0.99])
def test_a_large_mask_hides_no_wrong_value(notebook, in_this_process, share):
    notebook.run(f"s, mask = torch.randn(64, 64), torch.rand(64, 64) < {share}")
    report = notebook.compile("scores = (s * 0.125).masked_fill(mask, -1e9)")
    wrong = edit_of(report, "0.125f", "77.0f")
    count = int((~notebook.names["mask"]).sum())
    assert f"`scores` differs in {count:,} of its 4,096" in notebook.ask("try", **wrong).result()["message"]

    compiled = report._segments[0].compiled
    [kernel] = compiled.kernels
    report._options.on_built.keep(compiled, kernel, trial.Edit(**wrong["edit"]))
    assert "differs from eager" in notebook.ask("agreement")
    assert f"The kernel {kernel.name} is the first to disagree" in notebook.ask("first fault")["text"]
    assert "0.125f" in as_generated(kernel).source


def test_an_edit_that_only_rounds_differently_is_right(notebook, in_this_process):
    notebook.run("a = torch.randn(1 << 16) * 100\nb = a * 3 + torch.randn(1 << 16) / 1000")
    report = notebook.compile("y = a * 3 - b")
    assert notebook.ask("try", **edit_of(report, "a * 3.0f", "(a * 3.5f - a * 0.5f)")).result()["right"]


def test_an_edit_is_tried_on_the_values_from_before_a_write(notebook, in_this_process):
    report = notebook.compile("x = torch.full((64,), 3.0)\nx.sub_(2.5).sqrt_()")
    assert not notebook.ask("try", **edit_of(report, "2.5f", "2.25f")).result()["right"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("int NAME(", "int renamed(", "must keep its name"),
        ('extern "C" int NAME(', "int NAME(", "must keep its name"),
        ("return 0;", "float helper(float); return helper(1);", "`helper` is declared but has no body"),
        ("return 0;", "return 1;", "returned a value other than 0"),
    ],
)
def test_what_is_wrong_with_an_edit_is_said_plainly(notebook, in_this_process, old, new, message):
    report, _, which = compile_cell(notebook)
    old, new = (text.replace("NAME", which["name"]) for text in (old, new))
    assert message in notebook.ask("try", **edit_of(report, old, new)).result()["message"]


NET = "class Net(nn.Module):\n    def forward(self, x):\n        return (x * 3).sin()\n"
DEFINING = {
    "a function": "def f(x):\n    return (x * 3).sin()\ny = f(x)",
    "a lambda": "f = lambda x: (x * 3).sin()\ny = f(x)",
    "a class": NET + "net = Net()\ny = net(x)",
    "a list of models": NET + "nets = [Net()]\ny = nets[0](x)",
    "a model of PyTorch's": "net = nn.Sequential(nn.Tanh())\ny = net(x * 3)",
    "a function with a break": "def f(x):\n    y = (x * 3).sin()\n    return y if y.sum() > 0 else -y\ny = f(x)",
    "a class with a break": NET.replace("(x * 3).sin()", "(x * 3).sin() if x.sum() > 0 else x") + "y = Net()(x)",
    "main": NET + "def main():\n    return Net()(torch.linspace(0, 1, 64))\ny = main()",
}


@pytest.mark.parametrize("cell", DEFINING.values(), ids=DEFINING)
def test_a_cell_that_defines_its_code_keeps_its_edit(notebook, in_this_process, cell):
    notebook.run("x = torch.linspace(0, 1, 64)")
    edit = edit_of(notebook.compile(cell), "3.0f", "3.000002f")
    generated = notebook.names["y"]
    assert notebook.ask("try", **edit).result()["right"]
    notebook.ask("keep", **edit)
    for _ in range(2):
        report = notebook.compile(cell)
        assert report.recompiles == [] and not torch.equal(notebook.names["y"], generated)
        assert "3.000002f" in str([kernel.source for kernel in report.kernels]) and "edited by hand" in str(
            report.notes
        )
    notebook.ask("keep", **{**edit, "edit": None})
    assert "edited by hand" not in str(notebook.compile(cell).notes) and torch.equal(notebook.names["y"], generated)


@pytest.mark.parametrize(
    "name",
    [
        "a function",
        "a class",
        "a class with a break",
        "a list of models",
        "a model of PyTorch's",
        "a function with a break",
    ],
)
def test_a_cell_that_defines_its_code_keeps_it(notebook, name):
    notebook.run("x = torch.linspace(0, 1, 64)")
    first, second = (notebook.compile(DEFINING[name]) for _ in range(2))
    assert [id(segment) for segment in second._segments] == [id(segment) for segment in first._segments]


def test_a_backward_that_is_compiled_late_keeps_its_edit(notebook, in_this_process):
    cell = NET + "w = torch.ones(64, requires_grad=True)\nh = Net()(w)\nk = h.sum()\nimport math\nh.backward(w)"
    edit = edit_of(notebook.compile(cell), "3.0f", "3.000002f", phase="backward")
    generated = notebook.names["w"].grad
    assert notebook.ask("try", **edit).result()["right"] and notebook.ask("keep", **edit)
    notebook.compile(cell)
    assert not torch.equal(notebook.names["w"].grad, generated)


def test_the_listing_shows_the_kernel_that_runs_and_an_idle_edit_is_pointed_out(notebook, in_this_process):
    report, source, _ = compile_cell(notebook)
    edit = edit_of(report, "3.0f", "3.000002f")
    assert notebook.ask("try", **edit).result()["right"]
    for kept, shown in ((edit, "3.000002f"), ({**edit, "edit": None}, source), (edit, "3.000002f")):
        notebook.ask("keep", **kept)
        assert shown in report.kernels[0].source and bool(report.notes) == bool(kept["edit"])
    notebook.run("x = x.double()")
    assert "did not run" in notebook.compile(CELL).notes[-1]


@pytest.mark.gpu
def test_a_kept_edit_replaces_the_kernel_in_a_cuda_graph(notebook):
    notebook.run("x = torch.linspace(0, 1, 64, device='cuda')")
    cell, flags = "for _ in range(6):\n    y = (x * 3).sin()", "--no-timing --mode reduce-overhead"
    edit = edit_of(notebook.compile(cell, flags), "3.0", "3.000002")
    generated = notebook.names["y"].clone()
    assert notebook.ask("try", **edit).result()["right"] and notebook.ask("keep", **edit)
    notebook.compile(cell, flags)
    assert not torch.equal(notebook.names["y"], generated)
