"""The verifier checks types, and a node may hold a graph."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import compiler_lab as lab
from compiler_lab.aten.libraries import effects_of
from compiler_lab.ir.boundary import CALL, RESULT
from compiler_lab.ir.evaluate import evaluate
from compiler_lab.ir.verify import VerifierError, verify_graph
from compiler_lab.prims.elementwise import neg, sin
from tests.support.engine import artifact, listing

aten = torch.ops.aten


@pytest.mark.parametrize("op", [sin, RESULT], ids=str)
@pytest.mark.parametrize("wrong", [{"shape": (3, 5)}, {"dtype": torch.int8}, {"device": torch.device("meta")}], ids=str)
def test_a_wrong_type_is_named(cpp, op, wrong):
    graph = artifact(cpp.check(lambda x: x.sin(), torch.ones(8)), "prims")
    node = next(node for node in graph.nodes if node.op is op)
    node.type = replace(node.type, **wrong)
    with pytest.raises(VerifierError, match=rf"'prims', {node.name} is typed .*, but gives f32\[8\]"):
        verify_graph(graph)


def test_operands_of_the_wrong_kind_are_named(cpp):
    graph = artifact(cpp.check(lambda x: -x, torch.arange(8)), "prims")
    next(node for node in graph.nodes if node.op is neg).op = sin
    with pytest.raises(VerifierError, match=r"sin does not take torch\.int64"):
        verify_graph(graph)


@pytest.fixture
def silu():
    register = lab.register_pattern(lambda x: x * torch.sigmoid(x), torch.ones(4))
    register(lambda x: F.silu(x.flatten()).view(x.shape) + torch.special.airy_ai(x) * 0)
    yield
    register(None)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_pattern_becomes_a_call_that_prints_runs_and_is_verified(cpp, silu, dynamic):
    def fn(x):
        return (x * torch.sigmoid(x)).cos()

    x = torch.randn(5, 7)
    compiled = cpp.check(fn, x, dynamic=dynamic, fallbacks=["aten.special_airy_ai"])
    graph, text = artifact(compiled, "patterns"), listing(compiled, "patterns")
    assert "def mul_body(x: f32[" in text and "\n    silu: f32[" in text and "= call(mul_body, x)" in text
    assert "sigmoid" not in text
    torch.testing.assert_close(evaluate(graph, x)[0], fn(x))
    (body,) = next(node for node in graph.nodes if node.op is CALL).subgraphs
    body.nodes.reverse()
    with pytest.raises(VerifierError, match="before it is defined"):
        verify_graph(graph)


def test_effects():
    assert effects_of(aten.mm.default).is_pure and not effects_of(aten.mm.default).waits
    assert effects_of(aten.view.default).is_pure and effects_of(aten.view.default).shares_memory
    assert effects_of(aten.rand.default).draws and not effects_of(aten.rand.default).waits
    assert effects_of(aten.linalg_cholesky_ex.default).may_fail and effects_of(aten.nonzero.default).waits
    assert effects_of(torch.ops._c10d_functional.all_reduce.default).communicates
