"""What `compile` accepts and returns, and how it gets along with torch.compile."""

import copy
import inspect
import pickle
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn

import compiler_lab as lab
from compiler_lab.api import compile_with, history_of
from compiler_lab.capture.bytecode import decode
from compiler_lab.capture.history import History
from compiler_lab.options import Options
from tests.capture.support import agrees, compiled, graphs, ramp, reasons
from tests.programs.cases import same


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.gain = nn.Linear(2, 2), 2

    def forward(self, x, shift=0):
        return self.layer(x) * self.gain + shift

    def generate(self, x):
        return self(self.forward(x))


def test_a_compiled_module_is_another_face_of_the_original():
    model = Model()
    fast = compiled(model)
    assert isinstance(fast, Model)
    assert list(fast.state_dict()) == list(model.state_dict())
    assert list(inspect.signature(fast.forward).parameters) == ["x", "shift"]
    fast.eval().gain = 3
    assert (model.training, model.gain) == (False, 3)
    want = model.generate(ramp(2))
    assert graphs(fast) == []
    assert same(fast.generate(ramp(2)), want) is None
    assert sum(segment.calls for segment in graphs(fast)) == 2
    assert graphs(fast)[0].original is Model.forward.__code__
    assert same(type(fast)()(ramp(2)).shape, torch.Size([2])) is None


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_compiled_module_is_compiled_and_independent(duplicate):
    fast = compiled(Model())
    twin = duplicate(fast)
    assert same(twin(ramp(2)), fast(ramp(2))) is None
    assert twin.layer.weight is not fast.layer.weight
    assert len(graphs(twin)) == 1


def test_a_wrapped_forward_does_not_recurse():
    fast = compiled(Model())
    inner = fast.forward
    fast.forward = lambda x: inner(x) + 1
    assert same(fast(ramp(2)), inner(ramp(2)) + 1) is None
    assert graphs(fast)


def test_decorators_methods_and_other_callables():
    class Scaler:
        @lab.compile(backend="eager")
        def scale(self, x, by=2):
            """Scales."""
            return x * by

    assert Scaler().scale(ramp(1), by=3).item() == 3
    assert (Scaler.scale.__name__, Scaler.scale.__doc__) == ("scale", "Scales.")
    assert len(graphs(Scaler().scale)) == 1
    for target in (
        torch.sin,
        torch.nn.functional.relu,
        partial(torch.add, other=2),
        Model().generate,
        compiled(torch.cos),
    ):
        agrees(target, ramp(2))


def test_a_compiled_callee_is_inlined():
    inner, model = compiled(lambda x: x + 1), compiled(Model())
    fast = compiled(lambda x: model(inner(x)), fullgraph=True)
    fast(ramp(2))
    assert (len(graphs(fast)), graphs(inner), graphs(model)) == (1, [], [])


def test_bad_input():
    with pytest.raises(TypeError, match=r"function or a torch\.nn\.Module"):
        lab.compile(3)
    with pytest.raises(TypeError, match=r"compiler_lab\.compile returned"):
        history_of(Model())
    with pytest.raises(TypeError, match=r"Model\.forward\(\) missing 1 required positional argument: 'x'"):
        compiled(Model())()


def test_a_shared_history_keeps_inputs_only_when_asked():
    history, x = History(keep_inputs=True), ramp(2)
    for function in (torch.sin, torch.cos):
        compile_with(function, Options(backend="eager"), history)(x)
    assert [segment.inputs[0] is x for segment in history.segments] == [True, True]
    assert graphs(agrees(torch.sin, x))[0].inputs is None


def test_reset_and_custom_back_ends():
    seen = []

    def backend(graph, example_inputs):
        seen.append(example_inputs[0].tolist())
        return graph.forward

    lab.register_backend("capture_tests", backend)
    fast = compiled(torch.sin, backend="capture_tests")
    fast(ramp(1)), fast(ramp(1) + 1)
    lab.reset()
    fast(ramp(1) + 2)
    assert seen == [[1], [3]]
    with pytest.raises(ZeroDivisionError):
        compiled(torch.sin, backend=lambda graph, inputs: 1 / 0)(ramp(1))


def test_a_back_end_that_fails_when_run_is_reported():
    fast = compiled(torch.neg, backend=lambda graph, inputs: lambda *inputs: 1 / 0)
    with pytest.warns(UserWarning, match="ZeroDivisionError"):
        assert [fast(ramp(1)).item(), fast(ramp(1)).item()] == [-1, -1]
    assert len(history_of(fast).segments[0].compiled.errors) == 1


@pytest.mark.parametrize("disable", [lab.disable, torch.compiler.disable])
def test_a_disabled_function_and_its_callees_run_eagerly(disable):
    def callee(x):
        return x.exp() + torch.compiler.is_compiling()

    skipped = disable(lambda x: callee(x))
    fast = agrees(lambda x: skipped(x + 1) * 2, ramp(2), breaks=1)
    assert "disabled" in reasons(fast)[0]
    assert ["exp" in segment.fx.code for segment in graphs(fast)] == [False, False]


def test_disabling_a_module_and_disabling_a_function_alone():
    def callee(x):
        return x.exp()

    module = torch.compiler.disable(nn.Tanh())
    alone = torch.compiler.disable(lambda x: callee(x.sin()), recursive=False)
    fast = agrees(lambda x: alone(module(x)), ramp(2), breaks=2)
    assert [node.name for segment in graphs(fast) for node in segment.fx.graph.nodes] == ["x", "exp", "output"]


def test_we_and_torch_compile_call_each_other():
    theirs = []

    def counting(graph, example_inputs):
        theirs.append(graph.code)
        return graph.forward

    ours, model = compiled(lambda x: x.sin() if x.sum() > 0 else x), Model()
    our_model = compiled(model)
    outer = torch.compile(lambda x: our_model(ours(x + 1)) * 2, backend=counting)
    assert same(outer(ramp(2)), model((ramp(2) + 1).sin()) * 2) is None
    assert (len(graphs(ours)), len(graphs(our_model)), len(theirs)) == (2, 1, 2)
    assert not any("sin" in code for code in theirs)

    function, module = torch.compile(lambda x: x.cos(), backend=counting), torch.compile(model, backend=counting)
    for target in (lambda x: module(function(x)), module, function):
        fast = compiled(target, fullgraph=True)
        fast(ramp(2))
        assert len(graphs(fast)) == 1
        assert "unwrapped" in history_of(fast).notes[0]
    assert len(theirs) == 2
    left_to_them = lab.disable(function)
    agrees(lambda x: left_to_them(x) + 1, ramp(2), breaks=1)


def test_an_unknown_python_runs_eagerly_and_says_why(monkeypatch):
    monkeypatch.setattr(decode, "VERSION", (3, 99))
    fast = compiled(lambda x: x + 1)
    with pytest.warns(UserWarning, match="Python 3.99"):
        assert fast(ramp(1)).item() == 2
    assert history_of(fast).segments == []


def test_a_small_program_imports_nothing_heavy():
    script = """
import sys, torch, compiler_lab as lab
from compiler_lab.api import history_of
fast = lab.compile(lambda x: torch.nn.functional.gelu(x @ x).sum() if x.sum() > 0 else x, backend="eager")
fast(torch.ones(2, 2))
assert len(history_of(fast).segments) == 2
print([name for name in ("torch._dynamo", "sympy", "IPython", "ipywidgets") if name in sys.modules])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.stdout.strip() == "[]", done.stderr


def test_a_submodule_that_its_package_imports_on_first_use():
    script = """
import sys, torch, compiler_lab as lab
fast = lab.compile(lambda x: x + len(torch.onnx.__name__), backend="eager", fullgraph=True)
assert "torch.onnx" not in sys.modules and fast(torch.zeros(())) == 10
assert len(lab.report_of(fast).graphs) == 1 and not lab.report_of(fast).errors
"""
    subprocess.run([sys.executable, "-c", script], check=True)
