import pytest
import torch._dynamo

from tests.notebook.conftest import notebook  # noqa: F401


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()
    yield
    torch._dynamo.reset()
