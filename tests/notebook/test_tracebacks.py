"""In a real kernel, whose cells are not files, IPython finds a frame's lines in another way than in a terminal."""

import re

import pytest

CELLS = [
    "y = x.sin()\nz = y + missing",
    "k = 1\ny = x.sin()\nif y.sum() > 0:\n    z = y.view(7)\nw = y.cos()",
    "for i in range(3):\n    y = x.sin()\n    import missing\n    k = 1",
    "def f(x):\n    return x.sin() + missing\nk = 1\nf(x)",
]
HEADS = ["pass", "%%compile --backend eager --target none", "%%compile --backend eager --engine torch"]


def test_the_arrow_is_on_the_line_that_failed():
    nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))
    sources = ["%load_ext compiler_lab\nimport torch\nx = torch.ones(3)"]
    sources += (f"{head}\n{cell}" for cell in CELLS for head in HEADS)
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources])
    nbclient.NotebookClient(notebook, allow_errors=True).execute()
    errors = (output for cell in notebook.cells for output in cell.outputs if output.output_type == "error")
    arrows = [re.findall(r"-+> .*", re.sub(r"\x1b\[[\d;]*m", "", "\n".join(error.traceback))) for error in errors]
    assert len(arrows) == len(sources) - 1 and arrows[0] == ["----> 3 z = y + missing"]
    assert arrows[0::3] == arrows[1::3] == arrows[2::3]
