import sys
from dataclasses import dataclass
from textwrap import dedent
from unittest import mock

import pytest

pytest.importorskip("IPython")

from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from traitlets.config import Config

from compiler_lab.notebook.requests import answer


@dataclass
class Ran:
    value: object
    error: BaseException | None
    stdout: str
    stderr: str
    bundles: list


class Notebook:
    """An IPython shell with the extension loaded and `torch` imported."""

    def __init__(self, shell):
        self.shell, self.names = shell, shell.user_ns

    def run(self, source):
        return self.run_verbatim(dedent(source).lstrip("\n"))

    def run_verbatim(self, source):
        with capture_output() as captured:
            result = self.shell.run_cell(source, store_history=True)
        values = [output.data for output in captured.outputs]
        self.last = Ran(
            result.result, result.error_before_exec or result.error_in_exec, captured.stdout, captured.stderr, values
        )
        return self.last

    def compile(self, source, flags="--no-timing --target none"):
        """Run a cell that must succeed under the magic, and return its report."""
        ran = self.run(f"%%compile -o report {flags}\n" + dedent(source).lstrip("\n"))
        assert ran.error is None, ran.stdout + ran.stderr
        report = self.names.pop("report")
        assert report.errors == []
        return report

    def ask(self, request, **parameters):
        """Ask the latest report something, as its explorer would."""
        *_, output = self.shell.magics_manager.registry["CompileMagic"]._outputs._by_cell.values()
        return answer(output, request, **parameters)


@pytest.fixture
def notebook(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # A shell replaces it.
    config = Config({"HistoryManager": {"enabled": False}, "InteractiveShell": {"colors": "nocolor"}})
    shell = InteractiveShell.instance(config=config, ipython_dir=str(tmp_path))
    notebook = Notebook(shell)
    assert notebook.run("%load_ext compiler_lab\nimport torch\nfrom torch import nn").error is None
    yield notebook
    with mock.patch("gc.collect"):  # Looking through a worker's whole heap takes longer than most tests.
        shell.reset(new_session=False)
    InteractiveShell.clear_instance()
