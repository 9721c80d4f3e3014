"""A CUDA graph is recorded only when no other thread could fail by it."""

import queue
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest
import torch

import compiler_lab as lab
from compiler_lab.api import history_of
from compiler_lab.runtime.cuda_graphs.recorder import IN_COMPANY
from compiler_lab.runtime.cuda_graphs.thread_safety import others_at_work
from tests.support.engine import assert_same


@contextmanager
def beside(work, innermost):
    """Another thread runs `work(gate)`, and is in the function `innermost` until the block ends."""
    gate = queue.SimpleQueue()
    (thread := threading.Thread(target=work, args=[gate], daemon=True)).start()
    try:
        for _ in range(30_000):
            if sys._current_frames()[thread.ident].f_code.co_name == innermost:
                break
            time.sleep(0.001)
        else:
            pytest.fail(f"The thread never reached {innermost}.")
        yield
    finally:
        gate.put(None)
        thread.join()


def compute(gate):
    while gate.empty():
        torch.ones(1)


def wait_on_a_lock(gate):
    while gate.empty():
        threading.Event().wait(0.05)


def wait_in_a_backward(gate):
    x = torch.ones(1, requires_grad=True)
    x.register_hook(partial(next, iter(gate.get, None)))  # It blocks with no frame, as a GPU's backward does.
    x.sum().backward()


def wait_for_a_third_thread(gate):
    (third := threading.Thread(target=gate.get)).start()
    third.join()


JOINING = "join" if sys.version_info >= (3, 13) else "_wait_for_tstate_lock"
OTHER_THREADS = {
    compute: "compute",
    wait_on_a_lock: "wait",
    wait_in_a_backward: "_engine_run_backward",
    wait_for_a_third_thread: JOINING,
}


def wait_to_be_joined(caller):
    """Until then the thread that started this one counts as at work."""
    while sys._current_frames()[caller].f_code.co_name != JOINING:
        time.sleep(0.001)


@pytest.mark.parametrize("work", OTHER_THREADS)
def test_a_thread_is_company_whether_it_works_or_waits(work):
    with beside(work, OTHER_THREADS[work]):
        assert others_at_work()
    assert not others_at_work()


@pytest.mark.parametrize(
    ("line", "is_company"),
    [
        ("import torch", True),
        ("import torch as th", True),
        ("import torch.nn.functional as F", True),
        ("from torch import randn", True),
        ("from torch.nn import Dropout", True),
        ("from torch.cuda import synchronize", True),
        ("import json", False),
    ],
)
def test_a_thread_is_known_by_what_its_code_imports(line, is_company):
    exec(f"{line}\ndef work(gate): gate.get()", program := {"__name__": "program"})
    with beside(program["work"], "work"):
        assert others_at_work() == is_company


class Blocking(torch.nn.Module):
    forward = staticmethod(queue.SimpleQueue.get)


def test_a_thread_that_runs_only_pytorchs_own_frames_is_company():
    with beside(torch.nn.Sequential(Blocking()), "_call_impl"):
        assert others_at_work()


def test_a_thread_in_a_function_of_pytorchs_that_has_no_frame_is_company():
    gate = queue.SimpleQueue()
    (thread := threading.Thread(target=torch.ones(1).apply_, args=[partial(next, iter(gate.get, None))])).start()
    try:
        while sys._current_frames()[thread.ident].f_code.co_name != "run":
            time.sleep(0.001)
        assert others_at_work()
    finally:
        gate.put(1.0)
        thread.join()


@pytest.mark.parametrize(("timeout", "is_company"), [(None, False), (60, True)])
def test_a_thread_that_cannot_go_on_until_ours_ends_is_no_company(timeout, is_company):
    caller, seen = threading.get_ident(), []

    def work():
        wait_to_be_joined(caller)
        seen.append(others_at_work())

    (thread := threading.Thread(target=work, daemon=True)).start()
    thread.join(timeout)
    assert seen == [is_company]


def test_an_idle_pool_is_no_company():
    with ThreadPoolExecutor(2) as pool:
        pool.submit(torch.ones, 1).result()
        assert not others_at_work()


def test_the_threads_that_torch_compile_leaves_behind_are_no_company():
    from torch._inductor.compile_worker.subproc_pool import SubprocPool

    pool = SubprocPool(1)
    try:
        assert pool.read_thread.is_alive() and not others_at_work()
    finally:
        pool.shutdown()


def asked_in_a_backward(device):
    x, seen = torch.ones(1, device=device, requires_grad=True), []
    x.register_hook(lambda _: seen.append(others_at_work()))
    x.sum().backward()
    return seen


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_caller_of_our_backward_is_no_company_but_the_caller_of_another_is(device):
    assert asked_in_a_backward(device) == [False]
    with beside(wait_in_a_backward, "_engine_run_backward"):
        assert asked_in_a_backward(device) == [True]


@pytest.mark.gpu
def test_a_recording_waits_for_company_to_leave_and_is_then_replayed_in_any():
    model = torch.nn.Sequential(*(layer for _ in range(6) for layer in (torch.nn.Linear(32, 32), torch.nn.GELU())))
    fast, x = lab.compile(model.cuda()), torch.randn(4, 32, device="cuda")

    @torch.no_grad()
    def after_five_calls():
        assert_same([fast(x) for _ in range(5)], [model(x)] * 5)
        (segment,) = history_of(fast).segments
        assert not segment.compiled.errors and segment.compiled.notes == [IN_COMPANY]
        return segment.compiled.executable.whole.replays

    with beside(wait_on_a_lock, "wait"):
        assert after_five_calls() == 0
    assert after_five_calls() == 5
    with beside(wait_on_a_lock, "wait"):
        assert after_five_calls() == 10
