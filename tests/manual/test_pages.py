"""The manual's examples run, and its links lead somewhere."""

import argparse
import ast
import importlib
import json
import re
import shlex
from pathlib import Path

import pytest

import compiler_lab as lab
from compiler_lab.aten.rewrites import patterns
from tests.notebook.conftest import notebook  # noqa: F401

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

# What an example may take for granted.
PRELUDE = """
from types import SimpleNamespace

import compiler_lab as lab

class Model(nn.Linear):
    def forward(self, x):
        y = super().forward(x).tanh()
        return SimpleNamespace(loss=y.square().mean()) if x.ndim == 3 else y

model, x, batch = Model(8, 8), torch.randn(4, 8), torch.randn(2, 4, 8)
optimizer, fast = torch.optim.SGD(model.parameters(), 0.1), lab.compile(model)
"""


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def waits_for_inductor(page):
    return any(re.search(r"engine.{1,2}(torch|both)|torch\.compile\(", example) for example in examples(page))


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[pytest.mark.slow] * waits_for_inductor(page)) for page in PAGES if examples(page)],
    ids=lambda page: page.name,
)
@pytest.mark.filterwarnings("error:.*Compiler Lab")
def test_examples_run(page, notebook, tmp_path, monkeypatch, request):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    request.addfinalizer(patterns.REGISTERED.clear)
    assert notebook.run(PRELUDE).error is None
    for example in examples(page):
        if "tl.load(" in example:  # An excerpt from a generated kernel.
            ast.parse(example)
            continue
        ran = notebook.run(example)
        assert ran.error is None, example + ran.stdout + ran.stderr
    assert not [error for value in notebook.names.values() if type(value) is lab.Report for error in value.errors]


def prose(path):
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".ipynb":
        return "\n".join("".join(cell["source"]) for cell in json.loads(text)["cells"] if cell["cell_type"] != "code")
    return re.sub(r"^```.*?^```", "", text, flags=re.DOTALL | re.MULTILINE)


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, *sorted(ROOT.glob("notebooks/*.ipynb"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", re.sub(r"`[^`\n]*`", "code", prose(page))):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_the_readme_lists_every_page_and_the_api_page_every_name():
    readme, api = (ROOT / "README.md").read_text(), (ROOT / "docs" / "api.md").read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
    assert [name for name in lab.__all__ if not re.search(rf"`(with )?(lab\.)?{name}\b", api)] == []


def benchmark_commands():
    """Those that have flags. A flag that takes a list swallows the workloads that follow it."""
    text = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)
    found = re.findall(r"python -m (benchmarks\.\w+ [^`\n]*--[^`\n]*)", text)
    assert found
    return found


@pytest.mark.parametrize("command", benchmark_commands())
def test_benchmarks_accept_their_documented_commands(command, monkeypatch):
    class Accepted(Exception):
        pass

    def parse_and_stop(parser, _=None):
        if not parser.parse_known_args(words)[1]:
            raise Accepted
        parser.error("unknown arguments")

    module, *words = shlex.split(command)
    main = importlib.import_module(module).main
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    with pytest.raises(Accepted):
        main()
