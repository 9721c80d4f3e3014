import os
import tempfile
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

from compiler_lab.ir.target import Target
from tests.support.engine import Engine
from tests.support.products import WITHOUT_A_RIVAL


def pytest_configure(config):
    # Tests neither read nor fill the user's own cache.
    if "COMPILER_LAB_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="compiler-lab-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["COMPILER_LAB_CACHE_DIR"] = folder.name


@pytest.fixture(autouse=True)
def seeded():
    """No test's outcome is left to chance."""
    torch.manual_seed(0)


def pytest_addoption(parser):
    parser.addoption("--update-golden", action="store_true", help="rewrite the files that golden tests compare with")


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(params=["cpp", "interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def engine(request):
    """Each way to run generated code: C++, Triton in its interpreter, and Triton on a GPU."""
    context = nullcontext()
    if request.param == "interpreter":
        pytest.importorskip("triton")
        from tests.support.interpreter import interpreted_triton

        context = interpreted_triton()
    torch.manual_seed(0)
    with context, torch.no_grad():
        yield Engine(request.param)


@pytest.fixture(params=["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def triton(request):
    pytest.importorskip("triton")
    from tests.support.interpreter import interpreted_triton

    with interpreted_triton() if request.param == "interpreter" else nullcontext(), torch.no_grad():
        yield Engine(request.param)


@pytest.fixture
def generating(triton):
    """An engine that runs Triton, on a card where every product that can be generated is."""
    with mock.patch.object(Target, "of", lambda device, of=Target.of: replace(of(device), **WITHOUT_A_RIVAL)):
        yield triton


@pytest.fixture
def cpp():
    torch.manual_seed(0)
    with torch.no_grad():
        yield Engine("cpp")


@pytest.fixture
def one_machine(monkeypatch):
    """For a test of listings, which depend on the width of a vector and on the number of threads."""
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def golden(request):
    def check(name, text):
        path = Path(__file__).parent / "golden" / name
        if request.config.getoption("--update-golden"):
            path.parent.mkdir(exist_ok=True)
            path.write_text(text)
        assert text == path.read_text()

    return check
