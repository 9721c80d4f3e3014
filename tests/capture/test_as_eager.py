"""Python runs when the program says, and in the program's own arithmetic."""

import functools
import math

import numpy as np
import pytest
import torch
from torch import nn

from compiler_lab.api import history_of
from tests.capture import numbers_programs, timing_programs
from tests.capture.support import agrees, compiled, graphs, ramp, reasons
from tests.programs import cases

PROGRAMS = numbers_programs.CASES | timing_programs.CASES
# What these check is the kernels' arithmetic or the traced backward. The others are about capture alone.
NEED_KERNELS = ("item", "large", "size", "clamp", "backward", "forward", "function_is", "nested")


def run(name, backend):
    made = []

    def compile(target, *, dynamic=None):
        made.append(compiled(target, dynamic=dynamic, backend=backend))
        return made[-1]

    assert cases.run(PROGRAMS[name], compile) is None
    ran = [graphs(fast) for fast in made]
    assert any(ran) or PROGRAMS[name].fallback_ok
    return made


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name",
    [
        name if any(word in name for word in NEED_KERNELS) else pytest.param(name, marks=pytest.mark.slow)
        for name in PROGRAMS
    ],
)
def test_with_kernels(name):
    run(name, "lab")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [name for name in PROGRAMS if not any(word in name for word in NEED_KERNELS)])
def test_with_capture_alone(name):
    run(name, "eager")


@pytest.mark.parametrize("way", ["by_break", "by_return", "by_exception", "by_deletion", "through_another_generator"])
def test_an_abandoned_generator_is_no_break(way):
    (fast,) = run(f"clean_up_{way}_in_one_piece", "eager")
    assert (len(graphs(fast)), reasons(fast)) == (1, [])


def squared(x):
    return x * x


class Bell(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, width):
        ctx.save_for_backward(x)
        ctx.width = width * timing_programs.GAIN
        return (x > 0).to(x.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return nn.functional.relu(gradient) / (1 + squared(math.pi * ctx.width * x.to(torch.float32))), None


def test_a_backward_that_reads_only_its_context_and_constants_stays_in_the_graph():
    fast = agrees(lambda x: Bell.apply(x * 2, 0.5) * 3, ramp(4).requires_grad_(), backend="lab", dynamic=True)
    assert history_of(fast).notes == []


def test_a_first_call_of_a_pure_cached_function_is_no_boundary():
    table, log = functools.cache(lambda n: torch.arange(n) * 2), []
    fast = compiled(lambda x: (log.append(x + 1), x * table(3))[1])
    assert fast(ramp(3)).tolist() == [0, 4, 12] and len(graphs(fast)) == 1


@pytest.mark.parametrize("make", [int, torch.arange])
def test_nor_is_it_behind_an_operator_that_may_fail(make):
    table = functools.cache(lambda n: make(n))
    fast = compiled(lambda x, index: (x[index], table(3)))
    results = [fast(ramp(3), torch.tensor([1]))[1] for _ in range(2)]
    assert table.cache_info()[:2] == (1, 1) and results[0] is results[1] is table(3)
    assert [graph.calls for graph in graphs(fast)] == [2]


def test_a_cached_function_of_a_size_does_not_fix_it():
    @functools.lru_cache
    def halves(shape):
        return shape[0] // 2, 2

    scale = {"by": 1}
    stale, positions = functools.cache(lambda n: n * scale["by"]), functools.cache(torch.arange)
    pure = compiled(lambda x: x.view(halves(x.shape)) * 2, dynamic=True)
    others = compiled(lambda x: x.neg() * stale(len(x)) + positions(len(x)), dynamic=True, fullgraph=True)
    for n in [*range(4, 28, 2), 4]:
        assert pure(ramp(n)).shape == (n // 2, 2)
        assert torch.equal(others(ramp(n)), torch.arange(n) - ramp(n) * n * (n - 2) // 2)
        scale["by"] += 1
    assert [graph.calls for graph in graphs(pure)] == [13] and halves.cache_info()[:2] == (1, 12)
    assert len(graphs(others)) <= 5 and "keeps changing" in history_of(others).notes[0]


def test_a_numpy_number_on_the_left_is_no_break():
    agrees(lambda x: np.sqrt(2) * x + np.float32(1) / x, ramp(3))


def test_a_trace_that_fails_in_inference_mode_leaves_the_dispatcher_as_it_was():
    @torch.inference_mode()
    def overlapping_write(x):
        y = x + 1
        y.unfold(0, 2, 1).mul_(1)
        return y

    before, fast = torch._C._dispatch_tls_local_include_set(), compiled(overlapping_write, backend="lab")
    assert fast(ramp(3)).tolist() == [2, 3, 4] and graphs(fast)[0].compiled.notes
    assert torch._C._dispatch_tls_local_include_set() == before and not torch.is_inference_mode_enabled()


@pytest.mark.gpu
def test_flatten_parameters_packs_the_weights_once():
    rnn = nn.GRU(4, 4).cuda()
    rnn.weight_hh_l0.data = rnn.weight_hh_l0.data.clone()
    fast, x = compiled(lambda x: (rnn.flatten_parameters(), rnn(x * 2)[0])[1]), torch.ones(3, 4, device="cuda")
    results = [fast(x) for _ in range(3)]
    assert len({weight.untyped_storage().data_ptr() for weight in rnn.parameters()}) == 1
    torch.testing.assert_close(results, [rnn(x * 2)[0]] * 3)
    assert graphs(fast)[-1].calls == 2
