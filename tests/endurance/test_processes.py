"""Processes that share a cache, and DataLoader workers that run compiled code."""

import multiprocessing
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

import compiler_lab as lab
from tests.endurance.support import Net, activation, graphs_that_ran

WORKER = """
import sys, torch, compiler_lab as lab
from tests.endurance.support import Net, graphs_that_ran

def loss(x):
    y = model(x)
    print(end="", file=open(__import__("os").devnull, "w"))  # A break, so that the frame hook is built too.
    return y.square().mean()

model, x, fast = Net(), torch.randn(6, 8), lab.compile(loss)
print("ready", flush=True)
sys.stdin.read()
got, want = (torch.autograd.grad(f(x), model.first.weight) for f in (fast, loss))
torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4)
graphs_that_ran(fast)
"""


def run_together(count, cache):
    environment = {**os.environ, "COMPILER_LAB_CACHE_DIR": str(cache)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    command, root = [sys.executable, "-c", WORKER], Path(__file__).parents[2]
    workers = [subprocess.Popen(command, cwd=root, env=environment, text=True, **pipes) for _ in range(count)]
    greetings = [worker.stdout.readline() for worker in workers]
    for worker in workers:
        worker.stdin.close()
    for worker, greeting in zip(workers, greetings, strict=True):
        with worker:
            assert (greeting + worker.stdout.read(), worker.wait()) == ("ready\n", 0)


@pytest.mark.slow
def test_four_processes_fill_one_cache_and_a_fifth_survives_its_damage(tmp_path):
    run_together(4, tmp_path / "cache")
    entries = [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]
    assert entries and not [path for path in entries if path.suffix == ".partial"]
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[: entry.stat().st_size // 2])
    run_together(1, tmp_path / "cache")


@lab.compile
def augment(x):
    return x + torch.rand_like(x)


class Samples(Dataset):
    def __init__(self):
        self.model = lab.compile(Net().eval().requires_grad_(False))

    def __len__(self):
        return 4

    def __getitem__(self, index):
        features, noise = self.model(torch.full((3, 8), float(index))), augment(torch.zeros(1 << 17))
        return features, noise[:4], len(graphs_that_ran(self.model)) + len(graphs_that_ran(augment))


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_data_loader_workers(method):
    samples = Samples()
    want = [samples[index][0] for index in range(4)]  # So a forked worker inherits kernels, and OpenMP's threads.
    loader = DataLoader(samples, None, num_workers=2, multiprocessing_context=method, timeout=120)
    features, noise, graphs = zip(*loader, strict=True)
    torch.testing.assert_close(list(features), want)
    assert set(graphs) == {2} and len(torch.cat(noise).unique()) == 16


def compile_in_the_child():
    torch.set_num_threads(1)
    fast, x = lab.compile(activation), torch.randn(3, 5)
    torch.testing.assert_close(fast(x), activation(x))
    graphs_that_ran(fast)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_fork_while_another_thread_compiles():
    inside, release = threading.Event(), threading.Event()

    def slow_backend(graph, inputs):
        inside.set()
        release.wait()
        return graph.forward

    thread = threading.Thread(target=lab.compile(activation, backend=slow_backend), args=(torch.ones(2),))
    thread.start()
    inside.wait()
    child = multiprocessing.get_context("fork").Process(target=compile_in_the_child)
    child.start()
    release.set()
    thread.join()
    child.join(30)
    code = child.exitcode
    child.kill()
    assert code == 0
