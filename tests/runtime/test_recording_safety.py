"""A CUDA graph never touches memory that is not its own, never outlives a setting, and leaves no trace if it fails."""

import gc
import os
import subprocess
import sys
import threading
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.nn.attention import SDPBackend, sdpa_kernel

import compiler_lab as lab
from compiler_lab.runtime.cuda_graphs import capture
from compiler_lab.runtime.cuda_graphs import recorder as recording
from tests.runtime.test_gpu import recorder, small_network
from tests.support.engine import assert_same

pytestmark = pytest.mark.gpu


@torch.no_grad()
def test_streams_that_the_program_has_multiplied_on_lend_no_workspace():
    def fn(x, w):
        return F.linear(F.linear(x, w, w[:, 0].contiguous()).tanh(), w.T).tanh()

    x, w = (randn(shape, device="cuda", dtype=torch.bfloat16) / 20 for shape in ((6304, 768), (3072, 768)))
    torch.cuda.synchronize()
    for _ in range(40):  # All that PyTorch hands round.
        with torch.cuda.stream(torch.cuda.Stream()):
            fn(x, w)
    torch.cuda.synchronize()
    capture._side_stream.cache_clear()
    fast = lab.compile(fn, mode="reduce-overhead")
    for _ in range(4):
        fast(x, w)
    torch.cuda.synchronize()
    torch._C._cuda_clearCublasWorkspaces()
    bystanders = []
    for _ in range(32):  # Freed memory is given out again on the stream that had it.
        with torch.cuda.stream(torch.cuda.Stream()):
            bystanders += [torch.ones(1 << size, dtype=torch.uint8, device="cuda") for size in (20, 25)]
    torch.cuda.synchronize()
    assert_same(fast(x, w), fn(x, w), 0.02)
    assert all(bystander.all() for bystander in bystanders) and recorder(fast).replays == 3


@pytest.mark.parametrize("fault", [lambda x: x.sum().item(), lambda x: torch.empty(1 << 40, device="cuda")])
def test_a_failed_capture_leaves_no_trace(fault):
    x = randn(8, device="cuda")
    capture.capture(x.sin, None)
    gc.collect(), torch.cuda.empty_cache(), torch.manual_seed(0)
    reserved = torch.cuda.memory_reserved()
    with pytest.raises(RuntimeError):
        capture.capture(lambda: fault(torch.rand(1 << 26, device="cuda")), None)
    drawn = randn(4, device="cuda")
    gc.collect(), torch.cuda.empty_cache(), torch.manual_seed(0)
    assert torch.equal(drawn, randn(4, device="cuda")) and torch.cuda.memory_reserved() < reserved + (1 << 26)
    graph, result = capture.capture(x.cos, None)
    graph.replay()
    assert_same(result, x.cos())


@pytest.mark.parametrize("fn", [lambda x: x[x > 0] * 2, lambda x: torch.linalg.inv(x.diag()) * 2])
def test_eagers_kernels_that_wait_for_the_device(fn):
    fast, x = lab.compile(fn, backend="cudagraphs"), randn(8, device="cuda")
    assert_same([fast(x) for _ in range(6)], [fn(x)] * 6)
    assert randn(4, device="cuda").isfinite().all() and not lab.report_of(fast).errors


TRAINING = """
import torch, compiler_lab as lab
model = torch.nn.Sequential(*(x for _ in range(6) for x in (torch.nn.Linear(32, 32), torch.nn.GELU()))).cuda()
fast = lab.compile(model)
for _ in range(8):
    x = torch.randn(4, 32, device="cuda")
    torch.testing.assert_close(*(torch.autograd.grad(net(x).sum(), [*model.parameters()]) for net in (fast, model)))
report = lab.report_of(fast)
assert report.kernels and not report.errors
"""


@pytest.mark.parametrize(
    "setting",
    [
        "PYTORCH_NO_CUDA_MEMORY_CACHING=1",
        "PYTORCH_CUDA_ALLOC_CONF=backend:cudaMallocAsync",
        "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
        "TRITON_INTERPRET=1",
    ],
)
def test_training_under_other_settings_of_the_process(setting, tmp_path):
    variables = os.environ | dict([setting.split("=")]) | {"COMPILER_LAB_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", TRAINING], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@torch.no_grad()
def test_a_thread_of_pytorchs_own_modules_draws_while_we_would_record(monkeypatch):
    failures = []
    monkeypatch.setattr(threading, "excepthook", failures.append)
    model, x = small_network(), randn(4, 32, device="cuda")
    fast = lab.compile(model, dynamic=True)
    fast(x)
    thread = threading.Thread(target=nn.Sequential(*[nn.Dropout(0.001)] * 20_000), args=[x])
    thread.start()
    while thread.is_alive():
        rows = int(torch.randint(2, 40, ()))
        for _ in range(3):
            fast(x[:1].repeat(rows, 1))
    assert not failures and not lab.report_of(fast).errors


@pytest.mark.parametrize("name", ["allow_fp16_accumulation", "enabled"])
@torch.no_grad()
def test_a_recording_follows_the_libraries_settings(name, request):
    if name == "enabled":
        owner, fn = torch.backends.cudnn, lambda x, w: F.conv2d(x, w).neg()
        inputs = randn(4, 64, 16, 16, device="cuda"), randn(64, 64, 3, 3, device="cuda")
        inputs = [x.contiguous(memory_format=torch.channels_last) for x in inputs]  # So that eager's call is ours.
    else:
        owner, fn = torch.backends.cuda.matmul, lambda x, w: (x @ w).neg()
        inputs = randn(2, 2048, 2048, device="cuda", dtype=torch.float16).unbind()
    fast, seen = lab.compile(fn, mode="reduce-overhead", options={"off": ["generate-products"]}), []
    request.addfinalizer(partial(setattr, owner, name, getattr(owner, name)))
    for value in (False, True, False):
        setattr(owner, name, value)
        seen.append(fn(*inputs))
        assert all(torch.equal(fast(*inputs), seen[-1]) for _ in range(5))
    assert not torch.equal(*seen[:2]) and recorder(fast).recordings == 2


@pytest.mark.parametrize("inside", [False, True])
@torch.no_grad()
def test_the_order_of_attention_kernels_is_guarded(inside):
    kernels = {SDPBackend.FLASH_ATTENTION: "flash", SDPBackend.EFFICIENT_ATTENTION: "efficient"}

    def attend(q):
        return F.scaled_dot_product_attention(q, q, q) * 2

    def in_order(order, attend, q):
        with sdpa_kernel(order, set_priority=True):
            return attend(q)

    fast, q = lab.compile(in_order if inside else attend), randn(2, 4, 64, 64, device="cuda", dtype=torch.float16)
    attend(q)
    for order in ([*kernels], [*kernels][::-1]):
        assert_same(fast(order, attend, q) if inside else in_order(order, fast, q), in_order(order, attend, q))
        report = lab.report_of(fast)
        assert kernels[order[0]] in report.library_calls[-1] and not report.errors


@torch.no_grad()
def test_the_recordings_of_all_graphs_share_one_cap(monkeypatch):
    def recorded(width):
        x, w = randn(2048, width, device="cuda"), randn(width, 4096, device="cuda")
        fast = lab.compile(lambda x, w: (x @ w).sort().values[:, 0].clone(), mode="reduce-overhead")
        for _ in range(4):
            assert_same(fast(x, w), (x @ w).amin(1), 1e-3)
        return fast

    monkeypatch.setattr(recording, "_holders", type(recording._holders)())
    monkeypatch.setattr(recording, "room_on", lambda device: 1 << 20)
    first, second = recorded(24), recorded(40)
    assert recorder(first).replays and recording.NO_ROOM in lab.report_of(second).notes
    del first
    gc.collect()
    assert recorder(recorded(56)).replays
