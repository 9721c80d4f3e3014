"""Cells as people write them: each does under `%%compile` what it does without it."""

import importlib
import os
import re
import sys

import pytest
import torch

CELLS = {
    "windows line ends": "x = torch.ones(4)\r\ntext = '''a\r\nb'''\r\ny = x.sin()\r\ny\r\n",
    "a byte-order mark": "\ufeff@MAGIC\ny = torch.ones(4).sin()",
    "comments and blank lines first": "\n\n# One.\n@MAGIC  # Two.\n\n# Three.\nx = torch.ones(4); y = x.sin()",
    "tabs": "def f(x):\n\tif x.dim():\n\t\treturn x.sin()\ny = f(torch.ones(4))",
    "all indented": "    @MAGIC\n    x = torch.ones(4)\n    y = x.sin()",
    "the body indented": "    x = torch.ones(4)\n    y = x.sin()",
    "pasted prompts": ">>> x = torch.ones(4)\n>>> if True:\n...     y = x.sin()\n>>> y",
    "names that are not ASCII": "größe, 重み, ﬁ = torch.ones(4), 2, 3\nθ = größe * 重み + fi  # naïve 🙂\ny = θ.sin()",
    "characters that only look like line ends": "s = 'a\u2028b\x85c'  # \x0c\n\x0c\ny = torch.ones(4).sin()",
    "continued lines": "x = torch.ones(4)\ny = x \\\n    .sin() + (\n    1\n)",
    "line magics and commands": "%time x = torch.ones(4)\nfiles = !echo a\n!echo b\ny = x.sin()\n%time z = y + 1",
    "a magic in a loop": "x = torch.ones(4)\nfor i in range(2):\n    y = x.sin()\n    %time z = i\n    !echo {i}",
    "a trailing semicolon": "y = torch.ones(4).sin()\ny + 1;",
    "a semicolon and a comment": "y = torch.ones(4).sin()\ny + 1;  # Quiet.\n\n",
    "a last value": "y = torch.ones(4).sin()\ny + 1\n# Shown.",
    "await": "from asyncio import sleep\nx = await sleep(0, torch.ones(4))\ny = x.sin()\n(await sleep(0, y)).cos()",
    "async for": "async def batches():\n    yield torch.ones(4)\nasync for x in batches():\n    y = x.sin()",
    "a star import": "from math import *\nfrom torch.nn.functional import *\ny = relu(torch.ones(4)) * cos(0)",
    "a future import": "from __future__ import annotations\ndef f(x: Missing): return x.sin()\ny = f(torch.ones(4))",
    "no source file": "exec('def f(x): return x.sin() if x.sum() > 0 else x')\ny = f(torch.ones(4))",
    "a built-in's name": "sum = torch.ones(4).sin()\ny = sum + 1",
    "a docstring": "'''About this cell.'''\ny = torch.ones(4).sin()",
    "a string that holds the magic": "s = '''\n%%compile\n# compile\n'''\ny = torch.ones(4).sin()",
    "a walrus and del": "x = torch.ones(4)\nys = [(z := x * k).sin() for k in range(2)]\ndel x\ny = ys[1]",
    "a comprehension's own name": "k = 'mine'\nx = torch.ones(4)\ny = sum([x * k for k in range(3)])",
    "try": "try:\n    y = torch.ones(4).sin()\n    1 / 0\nexcept ZeroDivisionError:\n    print('no')",
    "match": "x = torch.ones(4)\nmatch x.dim():\n    case 1 as rank:\n        y = x.sin() * rank",
    "under another magic": "%%capture\n@MAGIC\nx = torch.ones(4)\ny = x.sin()",
    "under %%time": "%%time\n@MAGIC\nx = torch.ones(4)\ny = x.sin()\ny",
    "over %%time": "%%time\nx = torch.ones(4)\ny = x.sin()\ny",
}


def outcome(notebook, cell):
    """The names that it binds, its value and what it prints."""
    before = dict(notebook.names)
    ran = notebook.run_verbatim(cell)
    assert ran.error is None, ran.stdout
    bound = {name: notebook.names.pop(name) for name in set(notebook.names) - set(before) if name[0] != "_"}
    report = bound.pop("report", None)
    shown = {name: "callable" if callable(value) else repr(value) for name, value in bound.items()}
    return (shown, repr(ran.value), re.sub(r"(CPU times|Wall time|Out\[\d+\]).*", "", ran.stdout)), report


@pytest.mark.parametrize("engine", ["lab", "torch"])
@pytest.mark.parametrize("name", CELLS)
@pytest.mark.filterwarnings("ignore:`make_tokens_by_line`")  # IPython's own, on a form feed.
def test_a_cell_does_what_it_does_without_the_magic(notebook, name, engine):
    cell = CELLS[name] if "@MAGIC" in CELLS[name] else f"@MAGIC\n{CELLS[name]}"
    expected, _ = outcome(notebook, re.sub(r"\ufeff| *@MAGIC.*\n", "", cell))
    magic = f"%%compile -o report --no-timing --backend eager --engine {engine}"
    got, report = outcome(notebook, cell.replace("@MAGIC", magic))
    assert got == expected and "y" in got[0]
    assert report.errors == [] and sum(graph.calls for graph in report.graphs) > 0
    if name != "no source file":
        assert [stop.instruction for stop in report.breaks] == ["DELETE_GLOBAL"] * (
            "del " in cell and engine == "torch"
        )
        document = report._document
        text = {(file.name, line.number): line.text for file in document.files for line in file.lines}
        lines = [line for line in document.graphs[0].stages[0].lines if line.inputs]
        places = [document.places[document.origins[line.origins[0]].stack[0]] for line in lines]
        assert any(re.search(r"ys? = |θ = ", text[place.filename, place.line]) for place in places)


@pytest.mark.parametrize(("engine", "how"), [("lab", ""), ("lab", "--full"), ("torch", "")])
def test_autoreload_takes_effect_at_once_and_is_never_a_recompile(notebook, tmp_path, monkeypatch, engine, how):
    path = tmp_path / "edited_layers.py"

    def edit(number):
        path.write_text(
            f"import torch\nSHIFT = {number}\ndef scale(x):\n    return x * {number}\n"
            f"class Net(torch.nn.Module):\n    def forward(self, x):\n        return scale(x) + SHIFT + {number}\n"
        )
        os.utime(path, (1e9 + 10 * number,) * 2)
        importlib.invalidate_caches()

    monkeypatch.syspath_prepend(tmp_path)
    edit(1)
    notebook.run(f"%load_ext autoreload\n%autoreload 2 {how}")
    notebook.run("from edited_layers import Net, scale\nmodel, x = Net(), torch.ones(2)")
    try:
        for number in range(1, 12):
            edit(number)
            report = notebook.compile("y = model(x) + scale(x)", f"--no-timing --backend eager --engine {engine}")
            torch.testing.assert_close(notebook.names["y"], torch.full((2,), 4.0 * number))
            assert [graph.calls for graph in report.graphs] == [1] and report.recompiles == []
            source = [line.text for file in report._document.files for line in file.lines]
            assert f"    return x * {number}" in source or not how  # IPython's patching in place renumbers the lines.
    finally:
        notebook.run("%autoreload 0")
        del sys.modules["edited_layers"]
