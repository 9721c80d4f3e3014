"""Apply makes a suggested edit in the notebook: as one step, in the right cell, and only to the code that ran."""

import pytest
from playwright.sync_api import expect

from tests.browser.jupyter import more, pane, press, running_notebook, screenshot

SET_UP = "%load_ext compiler_lab\nimport torch\nx = torch.ones(64)"
MAGIC = "%%compile --no-timing --target none --backend eager"
BEFORE = ["y = x.sin()  # ± 🙂", "if y.sum() > 0:", "    y = y * 2", "z = y.cos()"]
AFTER = [BEFORE[0], "y = torch.where(y.sum() > 0, y * 2, y)", BEFORE[3]]


@pytest.fixture(scope="module")
def notebook(browser, server):
    with running_notebook(browser, server, "applying.ipynb", SET_UP) as notebook:
        yield notebook


def apply(explorer):
    press(pane(explorer, "breaks"), "Apply")
    return pane(explorer, "breaks").get_by_role("status")


def test_it_is_one_step_that_can_be_undone(notebook):
    index, source = notebook.add(""), "\n".join([MAGIC, *BEFORE])
    editor = notebook.cell(index).get_by_role("textbox")
    editor.fill(source)
    explorer = notebook.run(index)
    expect(apply(explorer)).to_contain_text("Applied")
    assert notebook.sources()[index] == "\n".join([MAGIC, *AFTER])
    screenshot(notebook.cell(index), "apply")
    expect(apply(explorer)).to_contain_text("has changed")
    editor.press("Control+z")
    assert notebook.sources()[index] == source
    expect(apply(explorer)).to_contain_text("Applied")
    expect(notebook.run(index)).to_contain_text("no graph breaks")


def test_it_refuses_a_cell_that_has_changed(notebook):
    source = "\n".join([MAGIC, *BEFORE])
    explorer = notebook.run(index := notebook.add(source))
    for edited in (source.replace("cos", "tan"), f"{source}\nw = z", source.replace("\nz", "\n    z")):
        notebook.edit(index, edited)
        expect(apply(explorer)).to_contain_text("has changed")
        assert notebook.sources()[index] == edited


@pytest.mark.parametrize(("head", "indent"), [(["%%time", MAGIC], ""), ([MAGIC, "%%time"], ""), (["", MAGIC], "  ")])
def test_it_finds_the_lines_that_ipython_moved(notebook, head, indent):
    index = notebook.add("")
    notebook.edit(index, "\n".join([*head, *(indent + line for line in BEFORE), ""]))
    expect(apply(notebook.run(index))).to_contain_text("Applied")
    assert notebook.sources()[index] == "\n".join([*head, *(indent + line for line in AFTER), ""])


def test_it_edits_the_earlier_cell_that_holds_the_function_also_from_the_panel(notebook):
    def defining(lines):
        return "\n".join(["k = 1", "def f(x):", *(f"    {line}" for line in lines), "    return z"])

    earlier = notebook.add(defining(BEFORE))
    notebook.run(earlier)
    explorer = notebook.run(notebook.add(f"{MAGIC}\nf(x);"))
    twin = notebook.add(defining(BEFORE))
    expect(apply(explorer)).to_contain_text("several cells")
    notebook.edit(twin, "")
    more(explorer, "Open in a panel")
    expect(apply(notebook.page.locator(".cl-panel"))).to_contain_text(f"Run cell {earlier + 1},")
    assert notebook.sources()[earlier] == defining(AFTER)
