"""A notebook that is executed and converted with no browser."""

import pytest

from compiler_lab.report.report import MIME_TYPE


def test_an_executed_notebook_has_one_view_with_times_and_converts_without_scripts():
    nbclient, nbconvert, nbformat = map(pytest.importorskip, ("nbclient", "nbconvert", "nbformat"))
    sources = ["%load_ext compiler_lab\nimport torch", "%%compile -o report\ny = torch.randn(64).cos().sin()", "report"]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources])
    nbclient.NotebookClient(notebook).execute()
    for cell in notebook.cells[1:]:
        [output] = cell.outputs
        assert 'cos_sin","kind":"kernel"' in output.data[MIME_TYPE]["progress"]
    page, _ = nbconvert.HTMLExporter(template_name="basic").from_notebook_node(notebook)
    assert page.count("Compiler Lab: 1 graph, 1 kernel") == page.count("The first kernel") == 2
    assert "<script" not in page
    whole_page, _ = nbconvert.HTMLExporter().from_notebook_node(notebook)
    assert whole_page.count("Compiler Lab: 1 graph, 1 kernel") == 2
    assert "jupyter.widget-view" not in whole_page
