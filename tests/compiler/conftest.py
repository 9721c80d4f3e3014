from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from tests.compiler.engine import Engine


@pytest.fixture(params=["cpp", "interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def engine(request):
    """Each way to run generated code: C++, Triton in its interpreter, and Triton on a GPU."""
    context = nullcontext()
    if request.param == "interpreter":
        pytest.importorskip("triton")
        from tests.compiler.interpreter import interpreted_triton

        context = interpreted_triton()
    torch.manual_seed(0)
    with context, torch.no_grad():
        yield Engine(request.param)


@pytest.fixture
def cpp():
    torch.manual_seed(0)
    with torch.no_grad():
        yield Engine("cpp")


@pytest.fixture
def golden(request):
    def check(name, text):
        path = Path(__file__).parent / "golden" / name
        if request.config.getoption("--update-golden"):
            path.parent.mkdir(exist_ok=True)
            path.write_text(text)
        assert text == path.read_text()

    return check
