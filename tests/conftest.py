import os
import tempfile

import pytest
import torch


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
