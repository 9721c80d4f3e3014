"""Set-ups that the tests cannot have, by way of mocks. Nothing may end the process or count as a fault of ours."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import compiler_lab as lab
from compiler_lab.ir.boundary import INPUT
from compiler_lab.ir.graph import Graph, Node, TensorType
from compiler_lab.ir.origin import Origin
from compiler_lab.ir.symbolic import SizeEnv
from compiler_lab.ir.target import Target, _attached
from compiler_lab.prims.calls import extern
from compiler_lab.runtime.cuda_graphs import choice


def products_on(*devices):
    graph = Graph("prims", SizeEnv())
    for device in devices:
        type_ = TensorType((4, 4), torch.float32, torch.device(device), (4, 1))
        graph.nodes.append(x := Node(INPUT, (), {}, type_, Origin(()), (), "x"))
        graph.nodes.append(Node(extern(torch.ops.aten.mm.default, ()), (x, x), {}, type_, Origin(()), (), "mm"))
    return graph.finish(lambda op: False)


def test_a_library_call_on_a_second_gpu_stops_a_recording(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "native")
    assert choice.obstacle(products_on("cuda:1", "cuda:1")) is None
    assert choice.obstacle(products_on("cuda:0", "cuda:1"))
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "cudaMallocAsync")
    assert choice.obstacle(products_on("cuda:1", "cuda:1"))


def test_a_recording_is_keyed_on_the_settings_of_its_libraries():
    settings = choice.settings_of(products_on("cuda:0"))
    before = [ask() for ask in settings]
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    after = [ask() for ask in settings]
    torch.backends.cuda.matmul.allow_fp16_accumulation = False
    assert after != before


@pytest.mark.parametrize(("hip", "major", "minor"), [("7.0", 9, 4), (None, 6, 1)])
def test_a_gpu_that_triton_cannot_build_for_runs_eagerly(monkeypatch, hip, major, minor):
    card = SimpleNamespace(
        major=major, minor=minor, multi_processor_count=304, name="", memory_clock_rate=0, memory_bus_width=0
    )
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    target = _attached.__wrapped__(torch.device("cuda"))
    monkeypatch.setattr(Target, "of", lambda device: target)
    x = torch.randn(8, 5120)
    report = lab.explain(lambda x: x.softmax(-1))(x)
    assert torch.equal(report.result, x.softmax(-1))
    assert not report.errors and any(target.architecture in note for note in report.notes)


def test_kernels_are_compiled_while_triton_interprets_the_users_own(tmp_path):
    pytest.importorskip("triton")
    program = """
import torch, triton, compiler_lab as lab
report = lab.explain(lambda x: x.softmax(-1), target="sm_90")(torch.randn(8, 64))
assert not report.errors, report.errors
assert ".entry" in report.to_json()
"""
    variables = os.environ | {"TRITON_INTERPRET": "1", "COMPILER_LAB_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", program], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
