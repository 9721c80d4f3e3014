"""`torch.compile` in the explorer, the two engines side by side, and one run against the one before."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser.jupyter import marked, pane, press, running_notebook, screenshot

BOTH = """%%compile --engine both
def block(x, w):
    h = (x @ w).relu()
    scores = h.softmax(-1)
    return scores * scores.max().item()

y = block(x, w)
"""
BRANCH = """%%compile
def step(x):
    y = x.sin()
    if y.sum() > 0:
        y = y * 2
    return (y @ w).exp()

out = step(x.abs())
"""
WHERE = BRANCH.replace("if y.sum() > 0:\n        y = y * 2", "y = torch.where(y.sum() > 0, y * 2, y)")


@pytest.fixture(scope="module")
def notebook(browser, server):
    with running_notebook(
        browser,
        server,
        "comparing.ipynb",
        "%load_ext compiler_lab\nimport torch\nx, w = torch.randn(2, 256, 256)",
        1100,
        1000,
    ) as notebook:
        yield notebook


def in_both_themes(notebook, explorer, name):
    for theme, paper in (("Dark", "rgb(17, 17, 17)"), ("Light", "rgb(255, 255, 255)")):
        notebook.command("apputils:change-theme", theme=f"JupyterLab {theme}")
        expect(explorer).to_have_css("background-color", paper)
        expect(notebook.page.locator("#jupyterlab-splash")).to_have_count(0)
        screenshot(explorer, f"{name}-{theme.lower()}")
    assert explorer.evaluate("(element) => element.scrollWidth <= element.clientWidth")


@pytest.fixture(scope="module")
def both(notebook):
    return notebook.run(notebook.add(BOTH))


def cut_off(explorer, selector):
    """The text of whatever lies partly outside the explorer or its pane, or is narrower than its content."""
    assert explorer.locator(selector).count() > 0
    return explorer.locator(selector).evaluate_all("""(all) => all.filter((part) => {
        const edge = part.closest(".cl-pane, .cl-explorer").getBoundingClientRect().right;
        return part.getBoundingClientRect().right > edge || part.scrollWidth > part.clientWidth;
    }).map((part) => part.textContent)""")


@pytest.mark.parametrize("width", [1280, 900, 820])
def test_nothing_is_cut_off_beside_the_file_browser(notebook, both, width):
    page = notebook.page
    page.set_viewport_size({"width": width, "height": 1000})
    page.evaluate("jupyterapp.shell.expandLeft()")
    try:
        expect(pane(both, "compare").get_by_role("status")).to_contain_text("graphs")
        screenshot(both, f"compare-{width}")
        assert cut_off(both, ".cl-comparing button, [role=cell], [role=columnheader]") == []
        press(both, "Timing")
        screenshot(both, f"timing-{width}")
        assert cut_off(both, ".cl-table [role=cell]:not(:last-child), .cl-table .cl-link") == []
    finally:
        both.get_by_role("switch").set_checked(True)
        page.evaluate("jupyterapp.shell.collapseLeft()")
        page.set_viewport_size({"width": 1100, "height": 1000})


def test_both_engines_are_aligned_by_line_and_each_can_be_explored(notebook, both):
    explorer = both
    compare = pane(explorer, "compare")
    expect(compare.get_by_role("status")).to_contain_text(re.compile("graphs (run|take) .* torch.compile's. It"))
    totals = compare.get_by_role("table", name="Totals").get_by_role("row")
    expect(totals.nth(2).get_by_role("cell")).to_have_text(["torch.compile", "2", "1", *[re.compile(r"^\d")] * 7])
    _, ours, theirs = compare.get_by_role("row").filter(has_text="h.softmax").get_by_role("cell").all()
    expect(ours).to_contain_text(re.compile(r"softmax.*\d .?s$"))
    expect(theirs).to_contain_text(re.compile(r"^cpp_fused.*softmax.*\d .?s$"))
    expect(compare.get_by_role("row").filter(has_text="scores.max()")).to_contain_text("Break: Tensor.item()")
    expect(compare).to_contain_text("on deep copies")
    in_both_themes(notebook, explorer, "both")

    explorer.get_by_role("group", name="Engine").get_by_role("button", name="torch.compile").click()
    expect(explorer.locator(".cl-headline")).to_contain_text("torch.compile made 2 graphs")
    expect(pane(explorer, "breaks")).to_contain_text("capture_scalar_outputs")
    screenshot(explorer, "torch-break")
    press(explorer, "Side by side")
    pane(explorer, "source").get_by_text("softmax").click()
    for name, text in (("bytecode", "softmax"), ("fx", "softmax"), ("prims", "aten.exp"), ("fuse", "aten.amax")):
        expect(marked(explorer, name).filter(has_text=text).first).to_be_attached()
    expect(marked(explorer, "cpp").filter(has_text="cpp_fused").first).to_contain_text(re.compile(r"\d .?s"))
    in_both_themes(notebook, explorer, "torch")
    expect(marked(explorer, "bytecode").first).to_be_in_viewport()
    press(explorer, "Side by side")
    explorer.get_by_role("button", name="More", exact=True).click()
    press(explorer.locator(".cl-menu"), "Why not fused?")
    for operation in ("aten.mm(", "aten.exp("):
        pane(explorer, "fuse").locator(".cl-row", has_text=operation).locator(".cl-gutter").click()
    expect(pane(explorer, "why").get_by_role("status")).to_contain_text("runs as a library call")

    explorer.get_by_role("group", name="Engine").get_by_role("button", name="Compiler Lab").press("Enter")
    expect(explorer.locator(".cl-headline")).to_have_text(re.compile("^1 graph"))


def test_an_edit_is_compared_with_the_previous_run(notebook):
    index = notebook.add(BRANCH)
    explorer = notebook.run(index)
    expect(explorer.locator(".cl-headline")).to_contain_text("eager (graphs only)")
    expect(explorer.get_by_role("switch")).to_have_count(0)
    notebook.edit(index, WHERE)
    switch = notebook.run(index).get_by_role("switch", name="Compare with the previous run")
    expect(explorer.locator(".cl-brief")).to_contain_text("1 graph break went")
    screenshot(explorer, "previous-off")
    switch.press("Enter")
    expect(switch).to_be_checked()
    compare = pane(explorer, "compare")
    edited = compare.get_by_role("row").filter(has_text="torch.where")
    expect(edited.locator(".cl-removed").first).to_contain_text("Break: This branch")
    expect(edited.locator(".cl-added").first).to_contain_text("+ ")
    expect(compare.get_by_role("row").filter(has_text="exp()").locator(".cl-added, .cl-removed")).to_have_count(0)
    in_both_themes(notebook, explorer, "previous")
    switch.click()
    expect(compare).to_have_count(0)

    notebook.run(index)
    expect(explorer.locator(".cl-brief")).to_contain_text(re.compile("The same graph breaks and kernels.*noise"))


def test_a_diff_shows_in_the_explorer(notebook):
    cell = "import compiler_lab as lab\nlab.diff(*(lab.explain(f)(x) for f in (lambda x: x.sin(), lambda x: x.cos())))"
    compare = pane(notebook.run(notebook.add(cell)), "compare")
    expect(compare.get_by_role("status")).to_have_text("1 kernel went, 1 kernel came.")
