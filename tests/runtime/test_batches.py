"""Runs of kernels that are launched together, as a CUDA graph that is patched for each call."""

import ctypes
import struct
import threading

import pytest
import torch
from torch import randn

import compiler_lab as lab
from compiler_lab.plan import batches
from compiler_lab.plan.calling_code import print_plan
from compiler_lab.runtime import cuda
from compiler_lab.runtime.cuda_graphs import kernel_graph
from tests.support.engine import Engine, assert_same, rules_fired


def chain(x):
    for turn in range(3):
        x = x.softmax(turn % 2) * x.sum(1 - turn % 2, keepdim=True).tanh() + x.flip(0)
    return x, x.amax()


def kernel_graphs(engine, fast):
    (compiled,) = engine.graphs(fast)
    assert "cuda-graphs" in rules_fired(compiled)
    return compiled.executable.kernel_graphs


@pytest.mark.parametrize("dynamic", [False, True])
def test_each_call_brings_its_own_tensors_and_sizes(triton, dynamic):
    fast = lab.compile(chain, dynamic=dynamic)
    shapes = [(40, 30), (40, 30), (41, 30), (90, 77), (40, 30)] if dynamic else [(40, 30)] * 5
    inputs = [randn(shape, device=triton.device) for shape in shapes]
    assert_same([fast(x) for x in inputs], [chain(x) for x in inputs], 1e-4)
    (graph,) = kernel_graphs(triton, fast)
    assert graph.replays == (4 if triton.name == "gpu" else 0)
    assert dynamic or 1 < len(set(graph.batch.offsets.values())) < len(graph.batch.offsets)


def test_a_batch_ends_before_it_holds_too_much(triton, monkeypatch):
    monkeypatch.setattr(batches, "_MOST_HELD", 20_000)
    fast, x = lab.compile(lambda x: chain(chain(x.repeat(2, 1))[0][:40])), randn(40, 30, device=triton.device)
    assert_same(fast(x), chain(chain(x.repeat(2, 1))[0][:40]), 1e-4)
    graphs = kernel_graphs(triton, fast)
    assert all(graph.batch.scratch_bytes <= 20_000 for graph in graphs)
    assert len(graphs[0].batch.launches) < len(triton.graphs(fast)[0].executable.plan.fused.steps)


def test_a_long_run_allocates_only_its_results_and_one_block(triton):
    def fn(x):
        kept = []
        for turn in range(16):
            x = x.softmax(turn % 2) + x.flip(0).sum(1 - turn % 2, keepdim=True).tanh()
            kept.append(x[:3] * 2)
        return kept

    fast, x = lab.compile(fn), randn(40, 30, device=triton.device)
    for _ in range(3):
        assert_same(fast(x), fn(x), 1e-4)
    graphs = kernel_graphs(triton, fast)
    code = "".join(x.text for x in print_plan(batches.in_batches(triton.graphs(fast)[0].executable.plan)).lines)
    assert len(graphs) > 1 and code.count("empty(") == 16 + 1 and "as_strided" not in code


def test_only_the_nodes_whose_arguments_have_changed_are_patched():
    told, capturing = [], [0]
    call = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)
    entries = [
        call(lambda graph, handle, node: told.append(handle) or 0),
        call(lambda graph, stream, _: told.append("launch") or 0),
        call(lambda stream, status, _: ctypes.memmove(status, struct.pack("i", *capturing), 4) * 0),
    ]
    values, nodes = (ctypes.c_int64 * 4)(), (kernel_graph._Node * 2)()
    pointers = (ctypes.c_void_p * 4)(*range(ctypes.addressof(values), ctypes.addressof(values) + 32, 8))
    for n, node in enumerate(nodes):
        node.parameters, node.handle, node.pointers, node.arguments = ctypes.addressof(pointers) + 16 * n, n + 1, 1, 2
    header = struct.pack("6Q", *(ctypes.cast(x, ctypes.c_void_p).value for x in entries), 1, ctypes.addressof(nodes), 2)
    sources = struct.pack("12q", *(0, 256, 3, 7, 3, 5), *(1, 0, 2, 0, 2, 0))  # The second node takes the size.

    def replay(*given):
        told.clear()
        return cuda.start_loading()().replay(header, sources, struct.pack("4q", *given, 0), 0), told

    assert replay(16, 32, 9) == (True, [1, 2, "launch"]) and [*values, nodes[1].grid[0]] == [272, 7, 32, 9, 9]
    assert replay(16, 32, 9) == (True, ["launch"])
    assert replay(16, 32, 10) == (True, [2, "launch"])
    assert replay(16, 34, 10) == replay(16, 34, 10) == replay(16, 32, 0) == (False, [])
    assert replay(16, 32, 10) == (True, [2, "launch"])
    capturing[0] = 1
    assert replay(48, 32, 10) == (False, [])


@pytest.mark.gpu
@torch.no_grad()
def test_odd_addresses_and_the_programs_own_capture_get_single_launches():
    fast, memory = lab.compile(chain), randn(1300, device="cuda")
    for start in (0, 0, 1, 1, 4, 0):
        x = memory[start : start + 1200].view(40, 30)
        assert_same(fast(x), chain(x), 1e-4)
    with torch.cuda.graph(own := torch.cuda.CUDAGraph()):
        found = fast(x)
    x.mul_(2)
    own.replay()
    assert_same(found, chain(x), 1e-4)
    assert kernel_graphs(Engine("gpu"), fast)[0].replays == 3


@pytest.mark.gpu
def test_threads_that_draw_and_wait_share_one_graph():
    def work():
        with torch.cuda.stream(torch.cuda.Stream()):
            for rows in range(50, 150):
                x = randn(rows, 30, device="cuda")
                pairs.append((fast(x), chain(x)))
                torch.cuda.synchronize()

    fast, pairs = lab.compile(chain, dynamic=True), []
    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_same(*zip(*pairs, strict=True), 1e-4)
    assert len(pairs) == 400 and kernel_graphs(Engine("gpu"), fast)[0].replays > 100
