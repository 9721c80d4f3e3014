from textwrap import dedent

import pytest


@pytest.fixture
def define(tmp_path):
    """Run source as a file of its own, and return its namespace."""

    def define(source, **given):
        path = tmp_path / f"model{len(list(tmp_path.glob('*.py')))}.py"
        path.write_text("import os, torch\nfrom torch import nn\nimport torch.nn.functional as F\n" + dedent(source))
        namespace = {"__name__": path.stem, **given}
        exec(compile(path.read_text(), str(path), "exec"), namespace)
        return namespace

    return define
