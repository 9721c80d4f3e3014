"""pip must not choose a JupyterLab that is older than the extension asks for."""

import json
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_package_and_the_extension_ask_for_the_same_jupyterlab():
    wanted = json.loads((ROOT / "extension/package.json").read_text())["dependencies"]["@jupyterlab/application"]
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert f"jupyterlab>={wanted.removeprefix('^')}" in extras["tour"]
