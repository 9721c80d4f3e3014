"""Memory stays flat over many calls, many compiles and many runs of a cell."""

import ctypes
import gc
import sys
import weakref

import psutil
import pytest
import torch
from IPython.utils.capture import capture_output

import compiler_lab as lab
from compiler_lab.notebook import magic as magics
from tests.endurance.support import Net, activation, graphs_that_ran
from tests.notebook.conftest import notebook  # noqa: F401

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine, waiting for a second thread costs a hundred times as much as these small operations."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def no_full_collections():
    """As in a process with millions of objects, where Python waits for a quarter as many again."""
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], 1 << 30)
    yield
    gc.set_threshold(*thresholds)


def growth(action, warm_up, count):
    """In Python's allocations, in the process's resident bytes, and in the GPU's bytes."""

    def after(times):
        for _ in range(times):
            action()
        sys._clear_type_cache()  # It holds up to 4,096 attribute names, which look like a leak while it fills.
        while gc.collect():  # Freeing one cycle can leave another.
            pass
        # Memory that earlier tests have freed would hold a leak unseen. Only glibc has this function.
        getattr(ctypes.CDLL(None), "malloc_trim", lambda keep: None)(0)
        on_gpu = torch.cuda.memory_allocated() if torch.cuda.is_initialized() else 0
        return sys.getallocatedblocks(), psutil.Process().memory_info().rss, on_gpu

    before = after(warm_up)
    found = [now - then for now, then in zip(after(count), before, strict=True)]
    print(f"After {count:,} more: {found[0]:+,} allocations, {found[1]:+,} resident bytes, {found[2]:+,} on the GPU")
    return found


def test_a_leak_is_seen():
    kept = []
    blocks, resident, _ = growth(lambda: kept.append([torch.ones(1 << 16), {}, set()]), 10, 1000)
    assert blocks > 500 and resident > 64 << 20


def with_a_break(x, log):
    y = x.sin()
    log[:] = [y]
    return activation(y) if y.sum() > 0 else y.cos()


@pytest.mark.parametrize("device", DEVICES)
def test_100_000_calls(device):
    fast, x, log = lab.compile(with_a_break), torch.rand(8, 8, device=device), [None]
    blocks, resident, on_gpu = growth(lambda: fast(x, log), 1000, 100_000)
    assert blocks < 200 and resident < 4 << 20 and on_gpu == 0
    assert sum(segment.calls for segment in graphs_that_ran(fast)) == 2 * 101_000


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("steps", [1000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_training_steps_free_their_memory_without_the_collector(device, steps):
    fast, x = lab.compile(Net().to(device)), torch.randn(32, 8, device=device)

    def step():
        fast(x).sum().backward()
        fast(x)  # Its backward never comes.

    blocks, resident, on_gpu = growth(step, 200, steps)
    assert blocks < 500 and resident < 4 << 20 and on_gpu < 1 << 12  # A leak would be 1,000 objects, or 512 kB.
    gc.collect()  # Asking for the GPU's memory leaves cycles.
    gc.disable()
    try:
        for _ in range(100):
            step()
        assert gc.collect() < 100
    finally:
        gc.enable()
    assert len(graphs_that_ran(fast)) == 1


def test_calls_that_raise():
    fast, x, index = lab.compile(lambda x, index: x.exp()[index]), torch.ones(4), torch.tensor([7])

    def fail():
        with pytest.raises(IndexError):
            fast(x, index)

    blocks, _, _ = growth(fail, 100, 2000)
    assert blocks < 200


def test_compiled_models_that_are_dropped():
    def use_once():
        fast = lab.compile(Net())
        fast(torch.randn(4, 8)).sum().backward()
        graphs_that_ran(fast)

    blocks, _, _ = growth(use_once, 10, 30)
    assert blocks < 30 * 10  # FX keeps the source of each graph, in seven allocations.


def test_the_graphs_of_forgotten_cells_are_freed(notebook, no_full_collections, monkeypatch):  # noqa: F811
    def graphs():
        return [x for x in gc.get_objects() if type(x) is torch.fx.Graph]

    def run(number):
        with capture_output():
            source = f"%%compile -o report --no-timing --target none\ny = x.cos()  # {number}"
            notebook.shell.run_cell(source, store_history=True, cell_id="the only cell").raise_error()

    monkeypatch.setattr(magics, "_MOST_CELLS", 2)
    notebook.run("x = torch.randn(256)")
    earlier = weakref.WeakSet(graphs())
    run(0)
    first = weakref.WeakSet(graph for graph in graphs() if graph not in earlier)
    gc.collect()  # What survives this is old.
    assert first and notebook.names["report"].kernels and not notebook.names["report"].errors
    for number in range(1, 20):
        run(number)
    assert not first


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("runs", [12, pytest.param(500, marks=pytest.mark.slow)])
@pytest.mark.parametrize("change", ["nothing", "a definition", "the cell"])
def test_runs_of_a_cell(notebook, no_full_collections, change, runs, device):  # noqa: F811
    """IPython itself keeps each cell's text, so its own growth over the same cells is taken off."""
    notebook.run(f"x = torch.randn(256, device={device!r})")
    definition, numbers = "def f(x):\n    y = x.sin()\n    print(y.tolist()[0])\n    return y * 2\n", iter(range(10**6))
    notebook.run(definition)

    def run(magic):
        if change == "a definition":
            notebook.run(definition)
        source = f"{magic}\ny = f(x).cos()  # {next(numbers) if change == 'the cell' else ''}"
        with capture_output():
            notebook.shell.run_cell(source, store_history=True, cell_id="the only cell").raise_error()

    plain, _, _ = growth(lambda: run(""), 2, runs)
    # The compiled code of the latest 32 distinct cells is kept.
    magic, warm_up = "%%compile -o report --no-timing --target none", 34 if change == "the cell" else 4
    blocks, resident, on_gpu = growth(lambda: run(magic), warm_up, runs)
    report = notebook.names["report"]
    assert len(report.graphs) == 2 and report.kernels and not report.errors and len(report.recompiles) <= 1
    assert blocks - plain < 200 * runs and resident < (8 << 20) + runs * (48 << 10) and on_gpu == 0
