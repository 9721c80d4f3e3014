"""Nothing loses the user's work or place: not a key, a running loop, a restart, the side panel or a narrow window."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser.jupyter import Notebook, marked, more, open_panes, pane, press, running_notebook, screenshot

SET_UP = "%load_ext compiler_lab\nimport os, time, torch\nimport compiler_lab as lab\nx = torch.ones(4096)"
TRIPLE = "%%compile --show source,kernels\ny = x * 3 + 1"
TWO_ON_A_LINE = "%%compile\ny = x.sin()\nz = y * len(y.tolist()) if y.sum() > 0 else y\nw = z.cos()"
LOOP = """%%compile
y = x
while True:
    y = y.to(torch.float64 if os.path.exists("widen") else torch.float32)
    time.sleep(0.02)
    y = y.sin() + 1 if y.sum() > 0 else y.cos()
"""


@pytest.fixture(scope="module")
def notebook(browser, server):
    with running_notebook(browser, server, "places.ipynb", SET_UP) as notebook:
        yield notebook


def open_editor(explorer):
    cpp = pane(explorer, "cpp")
    press(cpp, "Edit this kernel")
    editor = cpp.get_by_label("Kernel source")
    expect(editor).to_be_focused()
    return editor, cpp.locator(".cl-footer").get_by_role("status")


def type_at_the_top(editor, text):
    editor.press("Control+Home")
    editor.page.keyboard.insert_text(text)


def test_the_editor_keeps_its_keys_and_its_text(notebook):
    index = notebook.add("")
    notebook.cell(index).get_by_role("textbox").fill(TRIPLE.replace("3", "5"))
    explorer = notebook.run(index)
    sources, keyboard = notebook.sources(), notebook.page.keyboard
    editor, status = open_editor(explorer)
    type_at_the_top(editor, "oops;\n")
    keyboard.press("Control+z")
    expect(editor).not_to_contain_text("oops")
    keyboard.press("Control+Shift+Z")
    keyboard.press("Shift+Enter")
    expect(status).to_contain_text("Line 1")
    expect(editor).to_contain_text("oops")
    assert notebook.sources() == sources
    screenshot(explorer, "editor")

    editor, status = open_editor(notebook.run(index))
    expect(status).to_contain_text("your earlier edit")
    editor.press("Control+Home")
    expect(editor).to_contain_text("oops")


def test_the_listing_shows_the_kernel_that_runs(notebook):
    explorer = notebook.run(notebook.add(TRIPLE))
    cpp = pane(explorer, "cpp")
    with notebook.page.expect_download() as download:
        press(cpp, "Download")
    assert "import torch" in download.value.path().read_text()
    editor, status = open_editor(explorer)
    editor.press("Control+End")
    notebook.page.keyboard.insert_text("\n// The same.")
    for action, text in (("Keep", "Run this edit first"), ("Run", "before."), ("Keep", "Kept")):
        press(cpp, action)
        expect(status).to_contain_text(text)
    press(cpp.locator(".cl-footer"), "Close")
    cpp.get_by_role("listbox").press("End")
    expect(cpp.get_by_role("listbox")).to_contain_text("// The same.")
    pane(explorer, "source").get_by_text("y = x").click()
    expect(marked(explorer, "cpp").filter(has_text="3.0")).to_be_visible()

    editor, status = open_editor(explorer)
    press(cpp, "Revert")
    expect(status).to_contain_text("generated kernel")
    expect(editor).not_to_contain_text("// The same.")
    press(cpp.locator(".cl-footer"), "Close")
    expect(cpp.get_by_role("listbox")).to_contain_text("3.0")
    expect(cpp.get_by_role("listbox")).not_to_contain_text("// The same.")


@pytest.fixture(scope="module")
def two_breaks(notebook):
    index = notebook.add(TWO_ON_A_LINE)
    notebook.run(index)
    return index


def test_the_full_window_has_the_palette_and_keeps_keys_from_the_notebook(notebook, two_breaks):
    page, sources = notebook.page, notebook.sources()
    press(notebook.explorer(two_breaks), "Previous break")
    press(notebook.explorer(two_breaks), "Fill the window")
    full = page.locator(".cl-full-window .cl-explorer")
    assert full.bounding_box() == {"x": 0, "y": 0, "width": 1280, "height": 900}
    full.locator(".cl-headline").click()
    for key in ("x", "d", "d", "Shift+M", "Control+z", "Shift+Tab", "x"):
        page.keyboard.press(key)
    title = full.locator(".cl-card-title")
    before = title.inner_text()
    page.keyboard.press("Control+Shift+C")
    page.keyboard.type("Go to the Next Graph")
    expect(page.locator(".lm-CommandPalette-item")).to_have_count(1)
    screenshot(page, "full-window")
    page.locator(".lm-CommandPalette-item").click()  # A click must reach it, so nothing covers it.
    expect(title).not_to_have_text(before)
    expect(page.locator(".lm-CommandPalette-input")).not_to_be_focused()  # It keeps the keys for a frame.
    page.keyboard.press("Escape")
    expect(full).to_have_count(0)
    assert notebook.explorer(two_breaks).bounding_box()["width"] < 1280
    assert notebook.sources() == sources


def test_the_steppers_keys_work_after_any_click(notebook, two_breaks):
    explorer, keyboard = notebook.explorer(two_breaks), notebook.page.keyboard
    breaks = pane(explorer, "breaks")
    current = breaks.locator("[aria-current=step]")
    for target in (
        breaks.get_by_role("button", name="Step back"),
        breaks.get_by_role("button", name="Break 1"),
        breaks.locator(".cl-summary"),
        explorer.get_by_role("button", name="Previous break"),
        explorer.locator(".cl-advice", has_text="break").first,
        explorer.locator(".cl-headline"),
        pane(explorer, "source").get_by_text("w = z"),
    ):
        breaks.get_by_role("button", name="Break 1").click()
        notebook.cell(two_breaks).get_by_role("textbox").first.click()
        target.click()
        before = current.inner_text()
        keyboard.press("ArrowRight")
        expect(current).not_to_have_text(before)
        keyboard.press("ArrowLeft")
        expect(current).to_have_text(before)


def expect_one_mark_beside(cell, text):
    mark = cell.locator(".cl-gutter-break")
    expect(mark).to_have_count(1)
    box, line = mark.bounding_box(), cell.locator(".cm-line", has_text=text).bounding_box()
    assert line["y"] < box["y"] + box["height"] / 2 < line["y"] + line["height"]
    return mark


def test_the_breaks_of_one_line_share_a_mark(notebook, two_breaks):
    mark = expect_one_mark_beside(notebook.cell(two_breaks), "z = y")
    for number in (1, 2):
        mark.click()
        expect(pane(notebook.explorer(two_breaks), "breaks")).to_contain_text(f"Break {number} of 2")
    screenshot(notebook.cell(two_breaks), "gutter")


@pytest.mark.parametrize("head", ["%%time\n%%compile", "%%compile\n%%time", "\n\n%%compile"])
def test_the_gutter_is_marked_under_other_first_lines_until_the_output_goes(notebook, head):
    index = notebook.add("")
    notebook.edit(index, TWO_ON_A_LINE.replace("%%compile", head))
    notebook.run(index)
    mark = expect_one_mark_beside(notebook.cell(index), "z = y")
    notebook.command("notebook:clear-cell-output")
    expect(mark).to_have_count(0)


def test_the_gutter_is_marked_in_a_reopened_notebook(notebook, two_breaks, page):
    notebook.save()
    (notebook.server.folder / "again.ipynb").write_bytes((notebook.server.folder / notebook.name).read_bytes())
    settings = next(notebook.server.folder.glob("settings/*/notebook-extension/tracker.*"))
    hidden = settings.rename(settings.with_name("hidden"))  # By default, JupyterLab builds a cell only when it is due.
    try:
        reopened = Notebook(page, notebook.server, "again.ipynb")
    finally:
        hidden.rename(settings)
    page.evaluate("""async () => {
        panel.dispose();
        window.panel = await jupyterapp.commands.execute("docmanager:open", { path: "again.ipynb" });
        await panel.sessionContext.ready;
    }""")
    reopened.cell(two_breaks).scroll_into_view_if_needed()
    expect_one_mark_beside(reopened.cell(two_breaks), "z = y")
    page.evaluate("() => panel.sessionContext.shutdown()")


@pytest.fixture
def panel(notebook):
    yield notebook.page.locator("#compiler-lab-panel")
    notebook.page.locator(".lm-TabBar-tab", has_text="Compiler Lab").locator(".lm-TabBar-tabCloseIcon").click()


def test_the_panel_names_its_cell_and_shows_only_what_that_has(notebook, panel):
    _, index, _ = map(notebook.add, ("# Plain.", TRIPLE, "# Plain."))  # Deleting a cell activates its neighbours.
    more(notebook.run(index), "Open in a panel")
    headline = panel.locator(".cl-headline")
    expect(headline).to_contain_text("1 graph")
    expect(panel).to_contain_text(f"{notebook.name}, cell {index + 1}")
    assert panel.evaluate("(panel) => panel.contains(document.activeElement)")
    screenshot(notebook.page, "panel-named")
    notebook.page.evaluate("jupyterapp.shell.activateById(panel.id)")
    notebook.command("notebook:clear-cell-output")
    expect(panel).to_contain_text("This cell has no report")
    expect(headline).to_be_hidden()
    notebook.edit(index, "%%compile\ny = undefined_name + 1")
    notebook.start(index)
    expect(panel).to_contain_text("This cell failed")
    expect(headline).to_be_hidden()
    notebook.edit(index, TRIPLE)
    notebook.run(index)
    expect(headline).to_be_visible()
    notebook.command("notebook:delete-cell")
    expect(panel).to_contain_text("That cell is gone")
    expect(headline).to_be_hidden()


def test_the_panel_opens_the_report_that_asked_and_tabbing_leaves_it(notebook, panel):
    index = notebook.add("display(lab.explain(lambda x: x.sin())(x))\nlab.explain(lambda x: x.cos())(x)")
    later = notebook.add(TRIPLE)
    notebook.run(later)
    more(notebook.run(index).first, "Open in a panel")
    expect(pane(panel, "cpp").locator(".cl-window .cl-heading")).to_contain_text("sin")
    press(panel, "Report 2")
    expect(pane(panel, "cpp").locator(".cl-window .cl-heading")).to_contain_text("cos")
    notebook.explorer(index).last.get_by_role("listbox").last.focus()
    while notebook.page.evaluate("panel.content.activeCellIndex") == index:
        notebook.page.keyboard.press("Tab")
    assert notebook.page.evaluate("panel.content.activeCellIndex") == later
    expect(panel).to_contain_text(f"cell {index + 1}")


def test_an_answer_that_fails_is_told_in_words(notebook):
    explorer = notebook.run(notebook.add(TRIPLE))
    fail = "from compiler_lab.notebook import widget\nanswer, widget.answer = widget.answer, lambda *_, **__: [][0]"
    notebook.run(notebook.add(fail))
    press(pane(explorer, "cpp"), "Download")
    expect(pane(explorer, "cpp").locator(".cl-problem")).to_contain_text("Compiler Lab could not do this")
    notebook.run(notebook.add("widget.answer = answer"))


def test_a_running_loop_leaves_the_user_in_place_and_a_restart_is_told(notebook):
    explorer = notebook.start(notebook.add(LOOP))
    detail, breaks = explorer.locator(".cl-detail"), pane(explorer, "breaks")
    expect(detail).to_contain_text("Still running")
    press(explorer, "Side by side")
    press(explorer, "Breaks")
    press(breaks, "Step forward")
    step = breaks.locator("[aria-current=step]").inner_text()
    editor, _ = open_editor(explorer)
    type_at_the_top(editor, "// Mine.\n")
    explorer.get_by_role("button", name="More", exact=True).click()
    editor.focus()
    panes, graphs = open_panes(explorer), explorer.locator(".cl-headline").inner_text()

    expect(detail).not_to_have_text(detail.inner_text())
    (notebook.server.folder / "widen").touch()  # Now the loop compiles more graphs.
    expect(explorer.locator(".cl-headline")).not_to_have_text(graphs)
    expect(explorer.locator(".cl-menu")).to_be_visible()
    expect(editor).to_be_focused()
    expect(editor).to_contain_text("// Mine.")
    expect(breaks.locator("[aria-current=step]")).to_have_text(step)
    expect(marked(explorer, "source").first).to_be_visible()
    assert open_panes(explorer) == panes
    screenshot(explorer, "running")

    notebook.page.evaluate("() => panel.sessionContext.restartKernel()")
    expect(detail).to_contain_text(re.compile(r"Disconnected from the kernel before the run ended.* \d+ iterations"))
    assert "Still running" not in notebook.save().cells[-1].outputs[0].data["text/html"]


def test_a_kernel_that_was_shut_down_is_told_in_words(notebook):
    notebook.run(0)
    explorer = notebook.run(notebook.add(TRIPLE))
    notebook.page.evaluate("() => panel.sessionContext.shutdown()")
    press(pane(explorer, "cpp"), "Download")
    expect(pane(explorer, "cpp").locator(".cl-problem")).to_contain_text("Disconnected from the kernel")
