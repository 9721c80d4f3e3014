"""Tracing, rewriting and differentiating are three passes, and a bug of ours in one is reported."""

import pytest
import torch

import compiler_lab as lab
from compiler_lab.aten import tracer
from compiler_lab.ir.symbolic import SizeEnv
from compiler_lab.proxy import infer
from compiler_lab.proxy.mode import ProxyMode


def attention(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


def test_each_pass_shows_its_own_work():
    report = lab.explain(attention)(*(torch.randn(1, 4, 128, 16, requires_grad=True) for _ in range(3)))
    stages = report.graphs[0].stages
    assert list(stages)[:5] == ["fx", "trace", "rewrite", "aten", "prims"] and not report.errors
    assert "_softmax(" in stages["trace"] and "attention(" not in stages["trace"]
    assert "attention(" in stages["rewrite"] and not any(x in stages["rewrite"] for x in ("softmax", "bmm", "backward"))
    assert "attention_backward(" in stages["aten"] and "softmax" not in stages["aten"]


def test_a_pass_that_finds_nothing_to_do_is_not_shown():
    report = lab.explain(attention)(*torch.randn(3, 1, 4, 8, 16))
    assert list(report.graphs[0].stages)[:4] == ["fx", "trace", "aten", "prims"] and report.kernels


def test_our_bug_in_tracing_a_decomposition_is_an_error_and_no_fallback(monkeypatch):
    emit = tracer.Tracer.emit

    def spoilt(self, op, args, kwargs, type_):
        return emit(self, None if op is torch.ops.aten.sin.default else op, args, kwargs, type_)

    monkeypatch.setattr(tracer.Tracer, "emit", spoilt)
    fast, x = lab.compile(lambda x: torch.sinc(x) + 1), torch.randn(4)
    with pytest.warns(UserWarning, match="Compiler Lab failed on it"):
        assert torch.equal(fast(x), torch.sinc(x) + 1)
    assert "AttributeError" in lab.report_of(fast).errors[0]


def test_our_bug_in_a_meta_kernels_arguments_does_not_fix_the_sizes(monkeypatch):
    mode = ProxyMode(SizeEnv())
    x = mode.from_real(torch.ones(5, 5), "x", [0])
    monkeypatch.setattr(infer, "map_arguments", None)
    calls, run = [], infer._run_meta_kernel
    monkeypatch.setattr(infer, "_run_meta_kernel", lambda *args, **how: (calls.append(how), run(*args, **how)))
    with pytest.raises(TypeError):
        infer._by_meta_kernel(torch.ops.aten.sin.default, (x,), {}, x.device, mode)
    assert calls == [{"specialise": False}]
