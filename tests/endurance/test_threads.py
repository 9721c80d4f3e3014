"""Eight threads that call and compile at once."""

import copy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import compiler_lab as lab
from compiler_lab.api import history_of
from compiler_lab.capture import hook
from tests.endurance.support import Net, activation, graphs_that_ran

THREADS = 8
pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def together(work):
    barrier, interval = threading.Barrier(THREADS), sys.getswitchinterval()

    def run(number):
        barrier.wait()
        work(number)

    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(run, range(THREADS), timeout=200))
    finally:
        sys.setswitchinterval(interval)


def test_one_function_is_compiled_once(device):
    def branching(x):
        y = x.exp()
        return activation(y) if y.sum() > 0 else y

    fast = lab.compile(branching)

    def work(number):
        for _ in range(100):
            x = torch.randn(16, 16, device=device)
            torch.testing.assert_close(fast(x), branching(x))

    together(work)
    assert len(graphs_that_ran(fast)) == 2 and not history_of(fast).recompiles


def test_each_thread_keeps_its_own_shapes_and_modes(device):
    def scores(x):
        return activation(x @ x.T)

    fast = lab.compile(scores)

    def work(number):
        with torch.set_grad_enabled(number % 2 == 0), torch.autocast(device, torch.bfloat16, enabled=number >= 6):
            for rows in range(2, 30):
                x = torch.randn(rows + number, 4, device=device, requires_grad=True)
                got, want = fast(x), scores(x)
                torch.testing.assert_close(got, want, rtol=0.02, atol=0.02)
                assert got.requires_grad == torch.is_grad_enabled() == (number % 2 == 0)

    together(work)
    assert len(graphs_that_ran(fast)) <= 6


def test_threads_train_models_of_their_own_while_others_compile(device):
    def work(number):
        model = Net().to(device)
        fast = lab.compile(copy.deepcopy(model), dynamic=number % 2 == 0)
        for _ in range(20):
            x = torch.randn(5 + number, 8, device=device)
            for each in (model, fast):
                each.zero_grad()
                each(x).square().mean().backward()
            torch.testing.assert_close(fast.first.weight.grad, model.first.weight.grad, rtol=1e-3, atol=1e-4)
        assert len(graphs_that_ran(fast)) == 1

    together(work)


def test_reset_while_others_make_programs(device):
    made = []

    def work(number):
        for _ in range(200):
            lab.reset() if number == 0 else made.append(lab.compile(activation))

    together(work)
    torch.testing.assert_close(made[0](x := torch.randn(4, 4, device=device)), activation(x))
    graphs_that_ran(made[0])


def test_reset_while_others_call(device):
    fast = lab.compile(activation)

    def work(number):
        x = torch.randn(4, 4, device=device)
        for turn in range(200):
            if number == 0 and turn % 40 == 0:
                lab.reset()
            torch.testing.assert_close(fast(x), activation(x))

    together(work)
    graphs_that_ran(fast)


def test_threads_that_build_the_frame_hook_at_once_get_one(device, monkeypatch, tmp_path):
    monkeypatch.setenv("COMPILER_LAB_CACHE_DIR", str(tmp_path))
    found = []
    together(lambda number: found.append(hook.load.__wrapped__()))
    assert found == [hook.load()] * THREADS
