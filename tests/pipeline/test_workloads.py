"""The benchmarks' programs, at their own sizes, each compile to one graph with no fallback and match eager."""

import subprocess
import sys
from pathlib import Path

import pytest

import compiler_lab as lab
from benchmarks.workloads import WORKLOADS
from tests.operators.compare import assert_agrees

FORWARD = [name for name in WORKLOADS if name.startswith("kernel/") and not name.endswith("_train")]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", [*FORWARD, "infer/resnet50", "infer/bert"])
def test_workload(name, device):
    workload = WORKLOADS[name](device)
    fast = lab.compile(workload.fn)
    assert_agrees(workload.step, fast, workload.fn)
    report = lab.report_of(fast)
    assert len(report.graphs) == 1 and report.kernels
    assert not (report.breaks or report.fallbacks or report.errors)


OURS_ALONE = """
import timm, torch, torch._dynamo, torch._dynamo.convert_frame, torch._inductor.compile_fx, torch.export
import torch._functorch.aot_autograd as aot, functorch.compile

def refuse(*args, **kwargs):
    raise SystemExit("PyTorch's own compiler was called")

for owner, names in {
    torch: ["compile"],
    torch.export: ["export"],
    torch._dynamo: ["optimize", "export"],
    torch._dynamo.convert_frame: ["_compile"],
    torch._inductor: ["compile"],
    torch._inductor.compile_fx: ["compile_fx", "compile_fx_inner"],
    aot: ["aot_function", "aot_module", "aot_module_simplified", "aot_export_module"],
    functorch.compile: ["aot_function", "aot_module"],
}.items():
    for name in names:
        assert hasattr(owner, name), name
        setattr(owner, name, refuse)

import compiler_lab as lab

model, x = timm.create_model("resnet50").eval(), torch.randn(1, 3, 64, 64)
with torch.no_grad():
    report = lab.explain(model)(x)
    torch.testing.assert_close(report.result, model(x), rtol=1e-4, atol=1e-4)
assert len(report.graphs) == 1 and report.kernels and not report.errors and not report.fallbacks
"""

LIGHT = """
import sys, torch, compiler_lab as lab
from compiler_lab.api import history_of

fast = lab.compile(lambda x: (x @ x).cos().softmax(-1))
fast(torch.randn(16, 16))
assert history_of(fast).segments[0].compiled.executable

x, F = torch.randn(4096, 8192, requires_grad=True), torch.nn.functional  # Too large to be rehearsed on zeros.
fast = lab.compile(lambda x, y: F.cross_entropy(x, y) + F.mse_loss(x, x.detach() * 2))
fast(x, torch.arange(4096)).backward()
assert history_of(fast).segments[0].compiled.executable
assert not {"torch._dynamo", "sympy", "IPython", "ipywidgets", "triton"} & set(sys.modules)
"""


@pytest.mark.parametrize("script", [OURS_ALONE, LIGHT], ids=["without PyTorch's compiler", "without heavy imports"])
def test_in_a_new_process(script):
    done = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
