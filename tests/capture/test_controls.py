"""The controls that users of torch.compile already have."""

import copy

import pytest
import torch
from torch import nn
from torch._dynamo import config, exc

import compiler_lab as lab
from compiler_lab.api import graph_break, history_of
from tests.capture.support import compiled, graphs, ramp, recompiles


def calls(fast):
    return [graph.calls for graph in graphs(fast)]


def doubled(x):
    return x * 2


def test_force_eager_bypasses_compiled_code_but_not_explain():
    fast = compiled(doubled)
    fast(ramp(2))
    with torch.compiler.set_stance("force_eager"):
        assert fast(ramp(2)).tolist() == [2, 4] and fast(ramp(1)).tolist() == [2]
        assert lab.explain(doubled, backend="eager")(ramp(2)).graphs
    fast(ramp(2))
    assert calls(fast) == [2] and "force_eager" in history_of(fast).notes[0]


def test_stances_about_recompiles():
    fast = compiled(doubled)
    fast(ramp(2))
    with torch.compiler.set_stance("eager_on_recompile"):
        assert fast(ramp(3)).tolist() == [2, 4, 6] and fast(ramp(2)).tolist() == [2, 4]
    with torch.compiler.set_stance("fail_on_recompile"):
        fast(ramp(2))
        with pytest.raises(RuntimeError, match=r"fail_on_recompile.*x\.shape\[0\] == 2"):
            fast(ramp(3))
    fast(ramp(3))
    assert calls(fast) == [3, 1]


def test_an_error_after_a_break_leaves_the_programs_blocks():
    def fn(x, log):
        with torch.no_grad():
            try:
                graph_break()
                return x * 2
            except Exception:
                log.append("caught")
            finally:
                log.append("left")

    fast, log = compiled(fn), []
    fast(ramp(2), [])
    with torch.compiler.set_stance("fail_on_recompile"), pytest.raises(RuntimeError, match="fail_on_recompile"):
        fast(ramp(3), log)
    assert torch.is_grad_enabled() and log == ["left"]


def test_eager_then_compile_learns_what_varies():
    fast = compiled(doubled)
    with torch.compiler.set_stance("eager_then_compile"):
        assert [fast(ramp(n)).sum().item() for n in (2, 3, 4)] == [6, 12, 20]
    assert calls(fast) == [2]


def test_a_forced_back_end():
    seen, fast = [], compiled(doubled)
    fast(ramp(2))
    with torch.compiler.set_stance(force_backend=lambda graph, inputs: seen.append(graph) or graph.forward):
        fast(ramp(2)), fast(ramp(2))
    fast(ramp(2))
    assert len(seen) == 1 and calls(fast) == [2, 2]


def test_error_on_recompile():
    fast = compiled(doubled)
    with config.patch(error_on_recompile=True):
        fast(ramp(2))
        with pytest.raises(exc.RecompileError, match="dtype"):
            fast(ramp(2).double())
    assert fast(ramp(2).double()).tolist() == [2, 4] and calls(fast) == [1, 1]


@pytest.mark.parametrize(("given", "set_", "count"), [(2, 8, 2), (None, 3, 3), (10, 3, 10), (None, 11, 11)])
def test_the_limit_on_recompiles(given, set_, count):
    fast = compiled(doubled, dynamic=False, recompile_limit=given)
    with config.patch(recompile_limit=set_), pytest.warns(UserWarning, match=f"limit of {count} compiles"):
        assert [fast(ramp(n)).numel() for n in range(1, 13)] == list(range(1, 13))
    assert len(graphs(fast)) == count


def test_failing_at_the_limit_and_a_bad_limit():
    fast = compiled(doubled, recompile_limit=1)
    fast(ramp(2))
    with config.patch(fail_on_recompile_limit_hit=True), pytest.raises(exc.FailOnRecompileLimitHit):
        fast(ramp(3))
    with pytest.raises(ValueError, match="recompile_limit"):
        lab.compile(doubled, recompile_limit=0)


def marked(mark, rows, *args, **kwargs):
    mark(x := ramp(rows, 3), *args, **kwargs)
    return x


def test_mark_static_and_maybe_mark_dynamic():
    static, weak = compiled(doubled, dynamic=True), compiled(doubled)
    inside = compiled(lambda x: (torch._dynamo.mark_static(x, 0), x * 2)[1], dynamic=True, fullgraph=True)
    for rows in (2, 4, 5):
        static(marked(torch._dynamo.mark_static, rows, 0))
        weak(marked(torch._dynamo.maybe_mark_dynamic, rows, 0))
        inside(ramp(rows, 3))
    assert (calls(static), calls(weak), calls(inside)) == ([1, 1, 1], [3], [1, 1, 1])


@pytest.mark.parametrize("mark", [lab.mark_dynamic, torch._dynamo.mark_dynamic])
def test_a_size_with_bounds(mark):
    fast = compiled(doubled)
    fast(marked(mark, 5, 0, min=4, max=8)), fast(ramp(4, 3)), fast(ramp(8, 3))
    with pytest.raises((ValueError, RuntimeError), match="is 9, but mark_dynamic was given min=4 and max=8"):
        fast(marked(mark, 9, 0, min=4, max=8))
    assert fast(ramp(3, 3)).shape == (3, 3) and calls(fast) == [3, 1]
    assert "x.shape[0] >= 4" in recompiles(fast)[-1]


def test_orig_mod():
    model = nn.Linear(2, 2)
    fast = compiled(model)
    assert fast._orig_mod is model and not hasattr(model, "_orig_mod") and list(fast.state_dict()) == ["weight", "bias"]


class Block(nn.Module):
    def __init__(self, width=4, pauses=False):
        super().__init__()
        self.layer, self.pauses = nn.Linear(4, width), pauses

    def forward(self, x):
        x = x + self.layer(x).tanh().sum(-1, keepdim=True)
        if self.pauses:
            graph_break()
        return x * 0.5


@pytest.mark.parametrize("pauses", [False, True])
@pytest.mark.parametrize("whole", [True, False])
def test_identical_blocks_share_one_compile(pauses, whole):
    seen = []

    def backend(graph, inputs):
        seen.append(graph)
        return graph.forward

    eager = nn.Sequential(*[Block(pauses=pauses) for _ in range(12)])
    model = copy.deepcopy(eager)
    for n, block in enumerate(model):
        if whole:
            model[n] = lab.compile(block, backend=backend)
        else:
            block.forward = lab.compile(block.forward, backend=backend)
    for rows in (2, 3, 4):
        x = ramp(rows, 4).requires_grad_()
        torch.testing.assert_close(model(x), eager(x))
    parent, child = lab.report_of(model), lab.report_of(model[7])
    assert len(seen) == len(parent.graphs) == len(child.graphs) == 2 * (1 + pauses)
    assert len(parent.breaks) == len(child.breaks) == pauses and not parent.errors
    assert sum(graph.calls for graph in parent._document.segments) == 36 * (1 + pauses)


@torch.enable_grad()
def test_shared_kernels_use_each_blocks_own_weights_and_unlike_blocks_have_their_own_limits(engine):
    eager = nn.Sequential(*[Block() for _ in range(3)]).to(engine.device)
    model = nn.Sequential(*[lab.compile(block) for block in copy.deepcopy(eager)])
    for _ in range(4):
        for each in (eager, model):
            each(ramp(2, 4).to(engine.device).requires_grad_()).sum().backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in eager.parameters()])
    report = lab.report_of(model)
    assert len(report.graphs) == 1 and report.kernels and not report.errors
    unlike = [compiled(Block(width)) for width in range(1, 12)]
    assert all(fast(ramp(2, 4)) is not None and calls(fast) == [1] for fast in unlike)
