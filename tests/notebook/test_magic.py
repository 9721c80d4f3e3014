"""`%%compile` leaves what the cell would leave without it, and says what it did."""

import linecache
import re

import pytest
import torch
from IPython.core.error import UsageError

from compiler_lab.report.report import MIME_TYPE

BRANCH = """
def step(x):
    x = x * 2
    if x.sum() > 0:
        return x.sin()
    return x.cos()

y = step(torch.ones(4))
"""


def plain_lines(report):
    return [line.number for line in report._document.files[0].lines if line.plain and line.text.strip()]


def test_a_cell_is_compiled_and_shown_once(notebook):
    report = notebook.compile("x = torch.randn(64)\ny = torch.sin(torch.cos(x))", flags="")
    x, y = notebook.names["x"], notebook.names["y"]
    torch.testing.assert_close(y, torch.sin(torch.cos(x)))
    assert (len(report.graphs), report.breaks, report.fallbacks) == (1, [], [])
    assert [kernel.language for kernel in report.kernels if kernel.runs] == ["cpp"]
    assert {linecache.getline(*line) for line in report.kernels[0].lines} == {"y = torch.sin(torch.cos(x))\n"}
    assert plain_lines(report) == [1, 2]
    assert {timing.kind for timing in report.timings} == {"kernel", "graph"}
    assert [MIME_TYPE in bundle for bundle in notebook.last.bundles] == [True]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the default target is for machines without a GPU")
def test_without_a_gpu_triton_shows_as_not_run(notebook):
    report = notebook.compile("y = torch.randn(64).sin()", flags="--no-timing")
    assert [(kernel.language, kernel.runs) for kernel in report.kernels] == [("cpp", True), ("triton", False)]
    assert ".target sm_90" in report.kernels[1].assembly["ptx"]
    assert report.timings == []


@pytest.mark.gpu
def test_on_a_gpu_triton_runs_and_is_timed(notebook):
    report = notebook.compile("x = torch.randn(1 << 20).to('cuda')\ny = x.cos().sin()", flags="")
    torch.testing.assert_close(notebook.names["y"], notebook.names["x"].cos().sin())
    assert [(kernel.language, kernel.runs) for kernel in report.kernels] == [("triton", True)]
    assert all(timing.median_us > 0 for timing in report.measure(30))
    assert torch.cuda.get_device_name() in report._document.timing.device


def test_names_prints_effects_and_value_are_those_of_plain_python(notebook):
    cell = """
log = []
x = torch.arange(4.0)
x += 1
print("between", x.tolist())
a, b = x.sin(), (c := x * 2) + 1
log.append(b.shape)
d: torch.Tensor = a + c
del a
if d.sum() > 0:
    e = d.cos()
e * 2
"""
    plain = notebook.run(cell)
    expected = {name: notebook.names.pop(name) for name in ("log", "x", "b", "c", "d", "e")}
    before = set(notebook.names)
    report = notebook.compile(cell)
    assert report.graphs
    assert {name for name in set(notebook.names) - before if not name.startswith("_")} == set(expected)
    assert notebook.names["log"] == expected.pop("log")
    torch.testing.assert_close({name: notebook.names[name] for name in expected}, expected)
    torch.testing.assert_close(notebook.last.value, plain.value)
    assert report.result is notebook.last.value
    assert notebook.last.stdout.count("between [1.0, 2.0, 3.0, 4.0]") == 1


def test_set_up_is_no_break(notebook):
    report = notebook.compile("""
        import time
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = nn.Linear(4, 4)
            def forward(self, x):
                return self.layer(x).relu()
        batches = iter([torch.ones(2, 4)])
        with torch.no_grad():
            start = time.time()
            y = Net().eval()(next(batches))
        print(y.shape, y.mean())
    """)
    assert (len(report.graphs), report.breaks) == (1, [])
    assert plain_lines(report) == [1, 2, 3, 4, 5, 6, 9, 10, 11, 13]
    assert notebook.names["y"].shape == (2, 4)


def test_a_main_function_is_plain_and_what_it_calls_is_compiled(notebook):
    report = notebook.compile("""
        def score(y):
            return y.softmax(-1)

        @torch.no_grad()
        def evaluate(model, loader):
            model.eval()
            return [score(model(x)) for (x,) in loader]

        def main():
            torch.manual_seed(0)
            model = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
            data = torch.utils.data.TensorDataset(torch.randn(6, 4))
            return evaluate(model, torch.utils.data.DataLoader(data, batch_size=2))

        main()
    """)
    assert ([graph.calls for graph in report.graphs], report.breaks) == ([3, 3], [])
    assert {kernel.runs for kernel in report.kernels} == {True}
    assert "main() sets things up" in report.notes[0]
    torch.testing.assert_close(report.result, notebook.names["main"]())


def test_a_checkpoint_is_computation(notebook):
    notebook.run("from torch.utils.checkpoint import checkpoint\nx = torch.ones(4)")
    report = notebook.compile("y = checkpoint(torch.sin, x, use_reentrant=False)", "--engine torch --backend aot_eager")
    assert "sin" in report.graphs[0].stages["aten"]


def test_a_name_that_costs_a_store_is_pointed_out(notebook):
    notebook.run("x = torch.ones(16, 16)")
    [note] = notebook.compile("h = x + 1\ny = h.relu()").notes
    assert note.startswith("`h` is a top-level name, which costs a store")
    assert notebook.compile("h = x + 1\ny = h @ x").notes == []  # The product needs it in memory anyway.
    assert notebook.compile("mean = x.mean(1, keepdim=True)\ny = x - mean").notes == []


@pytest.mark.parametrize(
    "line",
    [
        "model(x).sum().backward()\ntorch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)",
        "loss = model(x).sum() + sum(p.abs().sum() for p in model.parameters())",
        "loss = model(x).sum()\nloss = loss + sum(p.abs().sum() for _, p in model.named_parameters())",
    ],
)
def test_a_models_parameters_are_listed_inside_the_graph(notebook, line):
    notebook.run("model, x = torch.nn.Linear(4, 4), torch.ones(2, 4)")
    report = notebook.compile(line)
    assert not report.breaks and any(name in graph.stages["fx"] for graph in report.graphs for name in ("norm", "abs"))


@pytest.mark.parametrize(
    "cell",
    [
        "for i in range(3):\n    h = h - 1\n    y = h.relu()",
        "h = x + 1\ny = h.relu()\nprint(h.shape)",
        "h = x + 1\ny = h.relu()\nz = h * len(y.tolist())",
        "y = (w * 2).relu()",  # Its kernel goes on to make a mask of it, for the backward.
    ],
)
def test_but_not_one_that_a_function_would_store_too(notebook, cell):
    notebook.run("x = h = torch.ones(16, 16)\nw = torch.ones(16, requires_grad=True)")
    report = notebook.compile(cell)
    assert report.kernels and report.notes == []


def test_a_compile_comment_overrides_the_guess(notebook):
    assert not notebook.compile("x = torch.ones(4)").graphs
    assert len(notebook.compile("n = 4\n# compile\nx = torch.ones(n)").graphs) == 1


def test_a_break_points_at_the_line_in_the_editor(notebook):
    report = notebook.compile(BRANCH)
    [stop] = report.breaks
    assert (stop.line, linecache.getline(stop.filename, stop.line).strip()) == (4, "if x.sum() > 0:")
    assert len(report.graphs) == 2
    assert stop.fix.after == "    return torch.where(x.sum() > 0, x.sin(), x.cos())"


def test_a_loop_compiles_its_body_once(notebook):
    report = notebook.compile("""
        x = torch.zeros(4)
        for i in range(20):
            if i == 15:
                break
            x = x * 0.5 + i
    """)
    expected = torch.zeros(4)
    for i in range(15):
        expected = expected * 0.5 + i
    torch.testing.assert_close(notebook.names["x"], expected)
    assert ([graph.calls for graph in report.graphs], report.recompiles) == ([15], [])
    assert report._document.run.iterations == 15


@pytest.mark.parametrize(("error", "outcome"), [("KeyboardInterrupt", "Interrupted"), ("ValueError", "exception")])
def test_the_report_survives_a_loop_that_is_cut_short(notebook, error, outcome):
    cell = f"%%compile -o report\nx = torch.ones(4)\nfor i in range(9):\n  x = x.sin()\n  if i == 2: raise {error}"
    assert type(notebook.run(cell).error).__name__ == error
    assert [graph.calls for graph in notebook.names["report"].graphs] == [3]
    assert outcome in repr(notebook.names["report"])


def test_an_unchanged_cell_keeps_its_guards(notebook):
    notebook.run("x = torch.ones(4)")
    notebook.compile("y = x.sin()")
    again = notebook.compile("y = x.sin()")
    assert ([graph.calls for graph in again.graphs], again.recompiles, len(again.kernels)) == ([1], [], 1)
    notebook.run("x = torch.ones(7)")
    [recompile] = notebook.compile("y = x.sin()").recompiles
    assert "7" in recompile.reason
    assert recompile.cause == "A tensor's shape changed"


def test_reset_starts_an_unchanged_cell_afresh(notebook):
    for _ in range(2):
        assert len(notebook.compile("y = torch.ones(4).sin()").graphs) == 1
        notebook.run("import compiler_lab; compiler_lab.reset()")


def test_a_redefinition_takes_effect_and_is_no_recompile(notebook):
    notebook.run("x = torch.ones(4)\ndef outer(x): return inner(x) + 1")
    for factor in range(2, 14):
        notebook.run(f"def inner(x): return x * {factor}")
        report = notebook.compile("y = outer(x)", flags="--no-timing --backend eager")
        assert notebook.names["y"][0] == factor + 1
        assert (len(report.graphs), report.recompiles) == (1, [])


def test_a_cell_that_builds_its_model_can_be_run_many_times(notebook):
    for _ in range(12):
        cell = "net = nn.Linear(4, 4)\nwith torch.no_grad():\n    y = net(torch.ones(4))"
        report = notebook.compile(cell, flags="--no-timing --backend eager")
        assert ([graph.calls for graph in report.graphs], report.recompiles) == ([1], [])
        torch.testing.assert_close(notebook.names["y"], notebook.names["net"](torch.ones(4)).detach())


def test_running_a_cell_again_lets_go_of_the_old_inputs(notebook):
    first = notebook.compile("y = torch.ones(4).sin()")
    assert first._stopwatch.replayable
    notebook.compile("y = torch.ones(4).sin()")
    assert not first._stopwatch.replayable


@pytest.mark.parametrize(
    "cell",
    [
        "x = torch.ones(3)\ny = x.sin()\nz = y + torch.ones(4)\nw = z.cos()",
        "def f(x):\n    return x.sin()[10]\ny = f(torch.ones(3))",
        "x = torch.ones(3)\ny = x.sin()\nimport missing_module",
        "x = torch.ones(3)\ny = x.sin() + missing_name",
        "for i in range(3):\n    y = torch.ones(2).sin()[i]",
        "def main():\n    net = nn.ReLU()\n    return net(torch.ones(3))[10]\ny = main()",
        "x = torch.ones(3)\ny = x.sin(\n",
        "x = torch.ones(3)\nreturn x.sin()",
    ],
)
def test_an_error_has_the_traceback_of_plain_python(notebook, cell):
    def frames(ran):
        text = ran.stdout.partition("Compiler Lab:")[0]
        return re.findall(r"^\s*(?:Cell In\[\d+\](, line \d+[^(\n]*).*|(File .*))$|^(-+> .*)$", text, re.MULTILINE)

    plain = notebook.run("pass\n" + cell)
    bound = {name for name in "xyzw" if notebook.names.pop(name, None) is not None}
    compiled = notebook.run("%%compile --no-timing --target none\n" + cell)
    assert (type(compiled.error), compiled.error.args[0]) == (type(plain.error), plain.error.args[0])
    assert frames(compiled) == frames(plain) != []
    assert {name for name in "xyzw" if name in notebook.names} == bound


@pytest.mark.parametrize(
    ("flags", "valid"),
    [
        ("--fast", "--fullgraph"),
        ("--mode quick", "max-autotune"),
        ("--backend tvm", "aot_eager"),
        ("--target sm_1", "sm_90"),
        ("--off everything", "fusion"),
        ("--show kernel", "kernels"),
        ("--engine jax", "lab"),
        ("--engine torch --backend lab", "inductor"),
        ("--engine torch --off fusion", "engine 'lab'"),
        ("--engine torch --target sm_90", "takes no target"),
        ("--backend nvfuser", "removed nvFuser"),
        ("-o 3x", "name of a variable"),
        ("--mode 'default", "quotation"),
    ],
)
def test_a_bad_flag_names_the_valid_ones_and_runs_nothing(notebook, flags, valid):
    ran = notebook.run(f"%%compile {flags}\nran = True")
    assert isinstance(ran.error, UsageError)
    assert valid in str(ran.error)
    assert "ran" not in notebook.names
    assert notebook.compile("y = torch.ones(4).sin()", flags="--backend eager").graphs


@pytest.mark.parametrize(
    ("cell", "advice"),
    [
        ("def f(x, scale, bias=0):\n    return x * scale", "defines `f`, but code is compiled when it is called"),
        ("def f(x, scale, bias=0):\n    return x * scale", "Add `f(x, scale)`"),
        ("class Net(nn.Module):\n  def __init__(self, n): pass\n  def forward(self, ids): pass", "`Net(n)(ids)`"),
        ("total = sum(range(5))", "does no tensor work"),
        ("", "does no tensor work"),
    ],
)
def test_a_cell_with_nothing_to_compile_says_why(notebook, cell, advice):
    assert advice in repr(notebook.compile(cell))


def test_fullgraph_raises_at_the_first_break(notebook):
    assert type(notebook.run("%%compile --fullgraph" + BRANCH).error).__name__ == "GraphBreakError"
    ran = notebook.run("%%compile --fullgraph\nu = torch.ones(2).sin()\nv = u * 2\nif v.sum() > 0:\n    v = u")
    assert "----> 4 if v.sum() > 0:" in ran.stdout


def test_a_fault_in_planning_costs_no_result(notebook, monkeypatch):
    monkeypatch.setattr("compiler_lab.notebook.roles.plan", lambda *_, **__: 1 / 0)
    with pytest.warns(UserWarning, match="ran eagerly"):
        ran = notebook.run("%%compile -o report\nx = torch.zeros(2)\nx += 1\nx")
    assert ran.value.tolist() == [1, 1]
    assert "ZeroDivisionError" in notebook.names["report"].errors[0]


def test_run_cell_magic_returns_the_value_and_raises_the_error(notebook):
    value = notebook.shell.run_cell_magic("compile", "-o report --no-timing --target none", "torch.ones(4).sin()")
    torch.testing.assert_close(value, torch.ones(4).sin())
    assert len(notebook.names["report"].graphs) == 1
    with pytest.raises(ZeroDivisionError):
        notebook.shell.run_cell_magic("compile", "", "1 / 0")


def test_reloading_the_extension_does_not_compile_twice(notebook):
    notebook.run("%reload_ext compiler_lab")
    assert len(notebook.compile("y = torch.ones(4).sin()").graphs) == 1
    assert len(notebook.last.bundles) == 1


def test_a_long_compile_says_how_far_it_is_where_the_report_will_be(notebook, monkeypatch):
    sent = []
    monkeypatch.setattr("compiler_lab.progress.QUIET_SECONDS", 0)
    monkeypatch.setattr("compiler_lab.notebook.display._open_channel", lambda output: None)
    monkeypatch.setattr("compiler_lab.notebook.display.Output._send", lambda self, bundle: sent.append(bundle))
    outputs = notebook.shell.magics_manager.registry["CompileMagic"]._outputs
    outputs.has_kernel = True
    monkeypatch.setattr(type(outputs), "has_user", True)
    notebook.compile("y = torch.ones(4).sin()")
    *stages, cleared, report = sent
    assert len(stages) > 3 and all(bundle["text/plain"].startswith("Compiling ") for bundle in stages)
    assert cleared == {"text/plain": ""} and MIME_TYPE in report and notebook.last.stdout == notebook.last.stderr == ""


def test_a_definition_is_new_where_that_could_be_noticed(notebook):
    notebook.run("""
        registry, scale = [], 1
        class Base(nn.Module):
            def __init_subclass__(cls): registry.append(cls)
    """)
    cell = """
        class Net(Base):
            def forward(self, x): return x * 2
        class Counting:
            calls = 0
        def f(x, k=scale, seen=[]):
            seen.append(1)
            return x * k * len(seen)
        def g(x, k=scale): return x * k
        Counting.calls += 1
        y = g(f(Net()(torch.ones(1))))
    """
    for scale in (1, 3):
        notebook.names["scale"] = scale
        report = notebook.compile(cell, "--no-timing --backend eager")
        assert report.graphs and report.recompiles == [] and notebook.names["y"] == 2 * scale * scale
        assert notebook.names["Net"] is notebook.names["registry"][-1] and notebook.names["Counting"].calls == 1


def test_a_cell_that_defines_its_model_shows_a_new_shape_as_a_recompile(notebook):
    cell = "class Net(nn.Module):\n  def forward(self, x): return x.sin()\nnet = Net()\ny = net(x)"
    for size, recompiles in ((4, 0), (4, 0), (7, 1)):
        notebook.names["x"] = torch.ones(size)
        assert len(notebook.compile(cell, "--no-timing --backend eager").recompiles) == recompiles


def test_a_note_names_its_line_as_the_editor_does(notebook):
    notebook.run("x = torch.ones(4)")
    for _ in range(2):  # A terminal gives the cell another filename in each run.
        report = notebook.compile("y = x.sin()\nz = y + torch.compiler.is_compiling()")
        assert any(note.startswith("line 3: torch.compiler.is_compiling()") for note in report.notes)
