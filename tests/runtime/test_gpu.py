"""What only a GPU has: CUDA graphs, streams and host scalars."""

import copy
import gc
import threading
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import compiler_lab as lab
from compiler_lab.api import history_of
from compiler_lab.pipeline.driver import _Driver
from tests.operators.compare import assert_agrees
from tests.runtime.test_thread_safety import wait_to_be_joined
from tests.support.engine import assert_same, rules_fired

gpu = pytest.mark.gpu


def large_results(x, w):
    hidden = (x @ w).tanh()
    wide = hidden.repeat(1, 32).cumsum(1)
    return hidden.sum(), wide, wide[1:], x, hidden @ w.repeat(1, 256), x.shape[0] + 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_two_halves_of_a_plan_make_the_whole(cpp, dynamic):
    x, w = randn(512, 64), randn(64, 64)
    with mock.patch.object(_Driver, "_is_recorded", return_value=True):
        compiled = cpp.check(large_results, x, w, dynamic=dynamic, tolerance=1e-3)
    recorded, rest, results = compiled.executable.halves
    inputs = [{"x": x, "w": w}.get(node.name, 512) for node in compiled.executable.plan.fused.graph.inputs]
    passed = recorded(*inputs)
    first, second = rest(*passed), rest(*passed)
    assert_same((first, second), (compiled.executable.run(*inputs),) * 2)
    assert "results-last" in rules_fired(compiled) and [y.numel() for y in passed[:results]] == [1]
    large = [
        y.data_ptr() for y in (*first, *second) if isinstance(y, torch.Tensor) and y.shape[:1] == (512,) and y is not x
    ]
    assert len(set(large)) == 4


@gpu
@pytest.mark.parametrize("mode", ["default", "max-autotune", "reduce-overhead"])
def test_one_long_kernel_is_recorded_only_on_request(mode):
    fast, x = lab.compile(lambda x: x.cos().sin(), mode=mode), randn(1 << 24, device="cuda")
    assert_same(fast(x), x.cos().sin())
    (segment,) = history_of(fast).segments
    assert segment.compiled.kernels and not lab.report_of(fast).errors
    assert ("cuda-graphs" in rules_fired(segment.compiled)) == (mode == "reduce-overhead")


@gpu
@pytest.mark.parametrize("dynamic", [False, True])
@torch.no_grad()
def test_large_results_of_a_cuda_graph_are_written_to_new_memory(dynamic):
    fast, w = lab.compile(large_results, mode="reduce-overhead", dynamic=dynamic), randn(64, 64, device="cuda")
    inputs = [randn(512, 64, device="cuda") for _ in range(6)]
    assert_same([fast(x, w) for x in inputs], [large_results(x, w) for x in inputs], 1e-2)
    assert recorder(fast).replays == 4 and recorder(fast).halves.rest


@gpu
def test_large_gradients_of_a_cuda_graph_are_written_to_new_memory():
    model = nn.Sequential(nn.Linear(1024, 1024), nn.GELU(), nn.Linear(1024, 1024), nn.Tanh()).cuda()
    fast, inputs = lab.compile(model, mode="reduce-overhead"), [randn(1024, 1024, device="cuda") for _ in range(8)]

    def step(net, x):
        with torch.autocast("cuda", torch.bfloat16):
            y = net(x)
        return y.detach(), torch.autograd.grad(y.float().square().mean() * 1e3, [*model.parameters()])

    assert_same([step(fast, x) for x in inputs], [step(model, x) for x in inputs], 0.05)
    (shape,) = recorder(fast).forward.shapes.values()
    (backward,) = shape.recording.backwards.values()
    assert recorder(fast).forward.halves.rest and backward.halves.rest and backward.replays == 6


def small_network():
    torch.manual_seed(0)
    return nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(32, 32), nn.GELU()))).cuda()


def recorder(fast):
    (segment,) = history_of(fast).segments
    assert not segment.compiled.errors and not segment.compiled.notes and "cuda-graphs" in rules_fired(segment.compiled)
    return segment.compiled.executable.whole if segment.compiled.executable else segment.compiled.run


@gpu
@pytest.mark.parametrize("backend", ["lab", "cudagraphs"])
@torch.no_grad()
def test_a_cuda_graph_overwrites_no_result_and_follows_its_weights(backend):
    model = small_network()
    fast, inputs = lab.compile(model, backend=backend), [randn(4, 32, device="cuda") for _ in range(6)]
    for change in (lambda: None, lambda: model[0].weight.data.mul_(2), lambda: model.cpu().cuda().apply(move)):
        change()
        assert_same([fast(x) for x in inputs], [model(x) for x in inputs])
    assert recorder(fast).replays >= 12


def move(module):
    for parameter in module.parameters(recurse=False):
        parameter.data = parameter.data.clone()


@gpu
@torch.no_grad()
def test_a_cuda_graph_keeps_writes_aliases_and_random_numbers():
    def fn(state, x):
        state.add_(x)
        y = state.sin()
        return y, y[1:], x[::2], state, torch.rand_like(x)

    fast, state, noises = lab.compile(fn, mode="reduce-overhead"), torch.zeros(8, device="cuda"), []
    inputs = [torch.ones(8, device="cuda") for _ in range(6)]
    for step, x in enumerate(inputs, 1):
        version = state._version
        y, tail, view, same, noise = fast(state, x)
        assert_same(y, torch.full_like(y, step).sin())
        assert same is state and state._version > version
        assert (view.data_ptr(), tail.data_ptr()) == (x.data_ptr(), y.data_ptr() + 4)
        noises.append(tuple(noise.tolist()))
    assert len(set(noises)) == 6 and recorder(fast).replays == 4


@gpu
@torch.no_grad()
def test_recordings_for_many_sizes_share_memory_and_overwrite_nothing():
    model = small_network()
    fast, inputs = lab.compile(model, dynamic=True), [randn(rows, 32, device="cuda") for rows in range(40, 60)]
    for order in (inputs, inputs[::-1], inputs, inputs[::-1], inputs):
        assert_same([fast(x) for x in order], [model(x) for x in order])
    pools = {shape.recording.graph.pool() for shape in recorder(fast).shapes.values()}
    assert (recorder(fast).recordings, len(pools)) == (20, 1)


@gpu
@torch.no_grad()
def test_a_graph_is_recorded_again_for_each_new_state_for_as_long_as_that_pays():
    fast, x = lab.compile(lambda state, x: state.add_(x).sin(), mode="reduce-overhead"), torch.ones(8, device="cuda")
    states = [torch.zeros(8, device="cuda") for _ in range(70)]
    for state in states:
        assert_same([fast(state, x) for _ in range(20)][-1], (x * 20).sin())
    assert recorder(fast).replays == 70 * 20 - 2


@gpu
@pytest.mark.parametrize("other", ["torch.compile", "ours, destroyed"])
@torch.no_grad()
def test_a_recording_survives_another_that_frees_the_libraries_workspaces(other):
    def fn(x, w):
        return F.linear(F.linear(x, w, w[:, 0].contiguous()).tanh(), w.T).tanh()

    x, w = (randn(shape, device="cuda", dtype=torch.bfloat16) / 20 for shape in ((6304, 768), (3072, 768)))
    fast = lab.compile(fn, mode="reduce-overhead")
    second = (torch.compile if other == "torch.compile" else lab.compile)(fn, mode="reduce-overhead")
    for each in [fast] * 4 + [second] * 4:
        each(x, w)
    del second, each
    gc.collect()
    torch.cuda.empty_cache()
    bystanders = [torch.ones(1 << size, dtype=torch.uint8, device="cuda") for size in (20, 25) * 8]
    assert_same(fast(x, w), fn(x, w), 0.02)
    assert all(bystander.all() for bystander in bystanders) and recorder(fast).replays == 3


@gpu
def test_other_streams_and_threads():
    model, results, caller = small_network(), [], threading.get_ident()
    fast, x = lab.compile(model), randn(4, 32, device="cuda")

    @torch.no_grad()
    def work():
        wait_to_be_joined(caller)
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            outputs = [fast(x) for _ in range(8)]
        stream.synchronize()
        results.extend(outputs)

    torch.cuda.synchronize()
    for _ in range(2):
        (thread := threading.Thread(target=work)).start()
        thread.join()
    assert_same(results, [model(x).detach()] * 16)
    assert recorder(fast).replays


@gpu
def test_a_cpu_scalar_joins_a_gpu_kernel():
    fast, x = lab.compile(lambda x, scale: (x * scale).sin() + scale), randn(100, device="cuda")
    for scale in (torch.tensor(2.0), torch.tensor(3.0)):
        assert_same(fast(x, scale), (x * scale).sin() + scale)
    report = lab.report_of(fast)
    assert len(report.kernels) == 1 and not report.fallbacks and not report.errors


@gpu
def test_a_number_that_the_cpu_works_out_from_constants_needs_no_cpu():
    def fn(x):
        scale = (torch.tensor(x.shape[-1], dtype=torch.float) * 3).sqrt()
        return (x / scale.to(x.dtype)) @ x.T / scale

    fast, x = lab.compile(fn, mode="reduce-overhead"), randn(40, 24, device="cuda").bfloat16()
    for _ in range(4):
        assert_agrees(lambda each: each(x), fast, fn)
    report = lab.report_of(fast)
    assert not report.errors and {kernel.language for kernel in report.kernels} == {"triton"}


@gpu
def test_kernels_for_the_cpu_and_the_gpu_in_one_graph_have_their_own_names():
    def fn(x, y):
        return x.sin(), y.sin()

    fast, inputs = lab.compile(fn), (randn(5), randn(7, device="cuda"))
    assert_same(fast(*inputs), fn(*inputs))
    report = lab.report_of(fast)
    assert len({kernel.name for kernel in report.kernels}) == 2 and not report.errors


@gpu
def test_training_as_cuda_graphs_overwrites_no_gradient_and_no_saved_value():
    model = small_network().append(nn.BatchNorm1d(32).cuda())
    twin, inputs = copy.deepcopy(model), [randn(16, 32, device="cuda") for _ in range(10)]
    fast, observed = lab.compile(model), []
    for net, owner in ((fast, model), (twin, twin)):
        weights = list(owner.parameters())
        seen = [torch.autograd.grad(net(x).sin().sum(), weights) for x in inputs]
        waiting = [net(x).sin().sum() for x in inputs[:3]]  # Three forwards, and only then their backwards.
        seen += [torch.autograd.grad(loss, weights, retain_graph=True) for loss in waiting]
        seen += [torch.autograd.grad(net(inputs[5]).sin().sum(), weights), torch.autograd.grad(waiting[0], weights)]
        observed.append((seen, list(owner.buffers())))
    torch.testing.assert_close(*observed, rtol=1e-3, atol=1e-3)
    forward = recorder(fast).forward
    (shape,) = forward.shapes.values()
    assert forward.replays == 9 and sum(backward.replays for backward in shape.recording.backwards.values()) >= 6


@gpu
def test_a_recorded_backward_takes_the_memory_of_saved_values_only_after_their_last_use():
    model = nn.Sequential(*(layer for _ in range(12) for layer in (nn.Linear(256, 256), nn.Tanh()))).cuda()
    fast, weights = lab.compile(model, mode="reduce-overhead"), [*model.parameters()]
    x, tangent = randn(2, 16384, 256, device="cuda")

    def step(net, tangent, times=1):
        y = net(x)
        return [torch.autograd.grad(y, weights, tangent, retain_graph=n < times - 1) for n in range(times)]

    for tangent_, times in [(tangent, 1)] * 4 + [(tangent.T.contiguous().T, 1), (tangent, 2), (tangent * 2, 1)] * 2:
        assert_same(step(fast, tangent_, times), step(model, tangent_, times), 2e-3)
    (shape,) = recorder(fast).forward.shapes.values()
    assert [backward.replays for backward in shape.recording.backwards.values()] == [8, 2]
    pool = [part for part in torch.cuda.memory_snapshot() if part["segment_pool_id"] == shape.recording.graph.pool()]
    saved = 12 * x.nbytes
    assert sum(part["allocated_size"] for part in pool) < saved / 2 < sum(part["total_size"] for part in pool)


@gpu
def test_a_recorded_dropout_draws_anew_and_its_backward_agrees():
    fast, masks = lab.compile(lambda x: F.dropout(x, 0.5) * 3, mode="reduce-overhead"), set()
    x = torch.ones(256, device="cuda", requires_grad=True)
    for _ in range(9):
        y = fast(x)
        assert_same(torch.autograd.grad(y.sum(), x)[0], y.detach())
        masks.add(tuple(y.tolist()))
    assert len(masks) == 9 and recorder(fast).forward.replays == 7


@gpu
@pytest.mark.parametrize("strides", [(8240, 8240, 8, 1), (1, 1, 8, 1)])
@torch.no_grad()
def test_attention_of_varying_length_takes_any_address(strides):
    q = randn(8241, device="cuda", dtype=torch.bfloat16).as_strided((1, 1, 1030, 8), strides, 1)
    seen = torch.ones(1030, 1030, dtype=torch.bool, device="cuda").triu(-40)
    fast = lab.compile(torch.nn.functional.scaled_dot_product_attention, dynamic=True)
    plain = q.flatten().clone().view(q.shape)
    assert_same(fast(q, q, q, seen), torch.nn.functional.scaled_dot_product_attention(plain, plain, plain, seen), 0.02)
    report = lab.report_of(fast)
    assert report.graphs and not report.errors
