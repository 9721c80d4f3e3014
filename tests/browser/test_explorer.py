"""The explorer's features, in one JupyterLab notebook with a live kernel."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser.jupyter import marked, more, open_panes, pane, press, running_notebook, screenshot

LAYERS = """%%compile
model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.LayerNorm(64)) for _ in range(12)))
x = torch.randn(256, 64)
with torch.no_grad():
    hidden = model(x)
    scores = hidden.softmax(-1)
"""
BREAKS = """%%compile
def scale(x):
    return x ** x.abs().max().item()

def step(x):
    y = scale(x.sin())
    if y.sum() > 0:
        return y.exp()
    return y.cos()

out = step(torch.ones(8))
"""
AROUND_A_PRODUCT = """%%compile
x = torch.randn(64, 64)
before = x.relu()
product = before @ x
after = product.tanh()
"""


@pytest.fixture(scope="module")
def notebook(browser, server):
    with running_notebook(
        browser, server, "explorer.ipynb", "%load_ext compiler_lab\nimport time, torch\nfrom torch import nn"
    ) as notebook:
        yield notebook


@pytest.fixture(scope="module")
def layers(notebook):
    return notebook.run(notebook.add(LAYERS))


def side_by_side(explorer):
    toggle = explorer.get_by_role("button", name="Side by side")
    if toggle.get_attribute("aria-pressed") == "true":
        toggle.click()
    toggle.click()


def test_the_first_screen_gives_a_verdict_and_links_to_its_evidence(layers):
    expect(layers.locator(".cl-headline")).to_contain_text("eager (graphs only)")
    expect(layers.locator(".cl-detail")).to_contain_text(re.compile("compiling, .* in compiled code, .* other Python"))
    assert 1 <= layers.locator(".cl-advice").count() <= 3
    layers.locator(".cl-advice", has_text=re.compile("takes .* of the graphs' time")).click()
    assert open_panes(layers) == ["source", "timing"]
    expect(marked(layers, "source").first).to_be_visible()
    more(layers, "Details")
    for heading in ("Compile time by stage", "Before fusion", "hidden, scores = fast(x)"):
        expect(pane(layers, "details")).to_contain_text(heading)
    press(layers, "Check")
    expect(pane(layers, "details").get_by_role("status").first).to_contain_text("matches eager")
    screenshot(layers, "details")


def test_times_show_per_kernel_on_source_lines_and_in_charts(layers):
    press(layers, "Timing")
    timing = pane(layers, "timing")
    expect(timing).to_contain_text("measured peak")
    expect(timing).to_contain_text("the speed of a large float32 product")
    assert "H" in timing.locator(".cl-roof").get_attribute("d")
    screenshot(timing.locator(".cl-charts"), "charts")
    row = timing.get_by_role("row").filter(has_text="layer_norm").first
    expect(row).to_contain_text(re.compile(r"%.*s± .*B/s.*gelu"))
    expect(timing.get_by_role("img", name="Roofline").locator("circle").first).to_be_attached()
    expect(timing.get_by_role("img", name="Memory over the run")).to_be_attached()
    expect(pane(layers, "source").locator(".cl-row", has_text="hidden = model(x)")).to_contain_text("%")
    screenshot(layers, "timing")


def test_a_selection_marks_its_relatives_in_both_directions(layers):
    side_by_side(layers)
    pane(layers, "source").get_by_text("softmax").first.click()
    expect(marked(layers, "fx").first).to_contain_text("softmax")
    expect(marked(layers, "cpp").filter(has_text="largest").first).to_be_attached()
    layers.page.keyboard.press("Escape")
    expect(layers.locator(".cl-marked")).to_have_count(0)
    press(pane(layers, "cpp"), "Find")
    layers.page.keyboard.type("exp(")
    expect(pane(layers, "cpp").locator(".cl-match")).to_have_count(1)  # Those of "ex" may still be showing.
    pane(layers, "cpp").locator(".cl-match").click()
    press(pane(layers, "cpp"), "Find")
    expect(marked(layers, "source")).to_have_text([re.compile("scores = hidden.softmax")])
    expect(marked(layers, "prims").last).to_contain_text("exp")
    expect(marked(layers, "fuse").filter(has_text="exp").first).to_be_attached()


def test_the_keyboard_selects_and_resizes(layers):
    side_by_side(layers)
    keyboard = layers.page.keyboard
    pane(layers, "prims").get_by_role("listbox").focus()
    keyboard.press("End")
    keyboard.press("ArrowUp")
    expect(marked(layers, "source").first).to_contain_text("softmax")
    width = pane(layers, "source").bounding_box()["width"]
    layers.get_by_role("separator").first.press("ArrowRight")
    assert pane(layers, "source").bounding_box()["width"] > width + 10


def test_the_selected_row_stays_in_view_when_its_pane_shrinks(layers):
    side_by_side(layers)
    rows = pane(layers, "prims").get_by_role("listbox")
    rows.press("End")
    selected = rows.get_by_role("option", selected=True)
    expect(selected).to_be_in_viewport()
    rows.evaluate("""(rows) => new Promise((done) => {
        rows.style.maxHeight = "100px";
        requestAnimationFrame(() => requestAnimationFrame(done));
    })""")
    expect(selected).to_be_in_viewport()
    rows.evaluate("(rows) => rows.style.removeProperty('max-height')")


def test_panes_hide_show_and_maximise(layers):
    side_by_side(layers)
    assert open_panes(layers) == ["source", "bytecode", "fx", "prims", "fuse", "cpp", "triton"]
    press(layers, "Close Bytecode")
    more(layers, "Guards")
    assert open_panes(layers)[:3] == ["source", "guards", "fx"]
    press(layers, "Maximise or restore Guards")
    assert open_panes(layers) == ["guards"]
    press(layers, "Maximise or restore Guards")


def test_triton_shows_down_to_sass(layers):
    side_by_side(layers)
    triton = pane(layers, "triton")
    expect(triton).to_contain_text("not run")
    for level, text in (("TTIR", "tt.func"), ("PTX", "sm_90"), ("SASS", "registers"), ("Source", "@triton.jit")):
        triton.get_by_label("Level").select_option(label=level)
        expect(triton.get_by_role("listbox")).to_contain_text(text)


def test_a_picture_folds_opens_searches_and_exports(layers):
    side_by_side(layers)
    fx = pane(layers, "fx")
    press(fx, "Maximise")
    press(fx, "Show as a picture")
    fold = fx.locator(".cl-closed", has_text=" alike)")
    expect(fold).to_be_attached()
    screenshot(layers, "picture")
    fold.press("Enter")
    expect(fold).to_have_count(0)
    press(fx, "Find")
    layers.page.keyboard.type("gelu_7")
    expect(fx.locator(".cl-node.cl-marked", has_text="gelu_7")).to_be_in_viewport()
    with layers.page.expect_download() as download:
        press(fx, "Save as SVG")
    assert "gelu_7" in download.value.path().read_text()
    press(fx, "Show as a picture")
    press(fx, "Find")


def test_the_slider_steps_through_the_passes(layers):
    side_by_side(layers)
    more(layers, "Passes")
    passes = pane(layers, "passes")
    press(passes, "Maximise")
    first = passes.locator(".cl-card-title").inner_text()
    passes.get_by_role("slider").press("ArrowRight")
    expect(passes.locator(".cl-card-title")).to_contain_text(first.split(" → ")[1] + " → ")
    expect(passes.locator(".cl-added").first).to_be_visible()
    expect(passes.locator(".cl-removed").first).to_be_visible()


def test_the_stepper_the_gutter_and_verify(notebook):
    index = notebook.add(BREAKS)
    explorer = notebook.run(index)
    card = pane(explorer, "breaks").locator(".cl-card")
    for text in ("Break 1 of 2, at line 3", "in step", "+ return x ** x.abs().max()"):
        expect(card).to_contain_text(text)
    press(card, "Verify")
    expect(card.get_by_role("status")).to_contain_text("Verified")
    screenshot(explorer, "stepper")
    for key, text in (("ArrowRight", "After break 1"), ("]", "Break 2 of 2"), ("[", "Break 1 of 2")):
        pane(explorer, "breaks").locator(".cl-page").press(key)
        expect(card).to_contain_text(text)
    marks = notebook.cell(index).locator(".cl-gutter-break")
    expect(marks).to_have_count(2)
    marks.last.click()
    expect(card).to_contain_text(re.compile(r"Break 2 of 2.*Live valuesyf32\[8\]"))
    notebook.activate(index)
    notebook.command("compiler-lab:next-break")
    expect(card).to_contain_text("Break 1 of 2")


def test_the_stepper_follows_the_run_and_gives_a_breaks_time(notebook):
    cell = "%%compile\nfor x in torch.tensor([[1.0], [2.0], [-1.0]]):\n    y = x.sin() if x.sum() > 0 else x.cos()"
    breaks = pane(notebook.run(notebook.add(cell)), "breaks")
    ways = ["Graph 1", "Break 1", "Resume: graph 2", "Graph 1", "Break 1", "Resume: graph 3"]
    expect(breaks.locator(".cl-stop")).to_have_text(ways)
    expect(breaks).to_contain_text(re.compile(r"reached 3 times.*That took [\d.]+ .?s a time, and [\d.]+ .?s in all"))


def test_the_first_nan_is_found_and_marked(notebook):
    explorer = notebook.run(notebook.add("%%compile\nx = torch.ones(8)\ny = x - 2\nz = y.log()\nw = z.sin()"))
    more(explorer, "Details")
    press(explorer, "Find the first fault")
    expect(pane(explorer, "details")).to_contain_text(re.compile("At line 4. The first NaN is in the forward"))
    expect(marked(explorer, "source")).to_have_text([re.compile(r"z = y\.log")])
    with notebook.page.expect_download() as download:
        press(explorer, "Download a script")
    assert "log" in download.value.path().read_text()
    screenshot(explorer, "first-fault")


def test_recompiles_are_grouped_by_cause(notebook):
    cell = (
        "%%compile --show recompiles\nfor x in (torch.ones(4), torch.ones(9), torch.ones(4).double()):\n    y = x.sin()"
    )
    explorer = notebook.run(notebook.add(cell))
    expect(pane(explorer, "recompiles").locator(".cl-card-title")).to_have_text(
        ["A tensor's shape changed: 1 recompile", "A tensor's dtype or device changed: 1 recompile"]
    )
    expect(pane(explorer, "recompiles")).to_contain_text("dynamic=True")


def test_hidden_strings_come_from_the_kernel_and_stay_out_of_the_notebook(notebook):
    notebook.run(notebook.add("token = 'tok-' + 'abcd' * 3"))
    guards = pane(notebook.run(notebook.add("%%compile --show guards\ny = torch.ones(4).sin() * len(token)")), "guards")
    press(guards, "Find")
    guards.get_by_role("searchbox").fill("token ==")
    expect(guards).to_contain_text("token == <string 1>")
    press(guards, "Show the hidden strings")
    expect(guards).to_contain_text('token == "tok-abcdabcdabcd"')
    assert "abcdabcd" not in str(notebook.save())


def test_why_not_fused(notebook):
    explorer = notebook.run(notebook.add(AROUND_A_PRODUCT))
    more(explorer, "Why not fused?")
    for operation in ("relu", "tanh"):
        pane(explorer, "source").get_by_text(operation).click()
    expect(explorer.locator(".cl-answer")).to_contain_text("has to run between them")
    screenshot(explorer, "why")


def test_a_training_step_links_a_line_to_its_backward(notebook):
    cell = "%%compile --show source,partition,kernels\nw = torch.ones(64, requires_grad=True)\n"
    explorer = notebook.run(notebook.add(cell + "loss = (w * 3).sin().sum()\nloss.backward()"))
    pane(explorer, "source").get_by_text("sin").click()
    expect(marked(explorer, "partition").first).to_be_visible()
    expect(marked(explorer, "triton").filter(has_text="backward_")).to_contain_text("backward")
    screenshot(explorer, "training")


def test_timing_waits_to_be_asked_and_can_be_stopped(notebook):
    cell = "%%compile --no-timing --show timing\nx = torch.randn(1536, 1536)\ny = x" + ".sin().matmul(x)" * 30
    timing = pane(notebook.run(notebook.add(cell)), "timing")
    expect(timing).to_contain_text("0 of 62 measured")
    press(timing, "Measure")
    expect(timing.get_by_role("row").nth(1)).to_be_visible()
    press(timing, "Stop")
    expect(timing.get_by_role("button", name="Measure more")).to_be_visible()


def test_a_loop_shows_its_report_while_it_runs_and_after_an_interrupt(notebook):
    index = notebook.add("%%compile\nx = torch.ones(4)\nwhile True:\n    x = x.sin()\n    time.sleep(0.05)")
    explorer = notebook.start(index)
    expect(explorer.locator(".cl-detail")).to_contain_text(re.compile(r"Still running .* \d\d+ iterations"))
    notebook.command("notebook:interrupt-kernel")
    expect(explorer.locator(".cl-detail")).to_contain_text("Interrupted")
    expect(explorer).to_have_count(1)


def test_the_panel_follows_the_active_cell(notebook, layers):
    notebook.activate(1)
    more(layers, "Open in a panel")
    panel = notebook.page.locator("#compiler-lab-panel")
    expect(panel.locator(".cl-headline")).to_contain_text("12 library calls")
    notebook.run(notebook.add("%%compile\ny = torch.ones(4).sin()"))
    expect(panel.locator(".cl-headline")).to_contain_text("1 graph, 1 kernel,")
    notebook.activate(1)
    expect(panel.locator(".cl-headline")).to_contain_text("12 library calls")
    screenshot(notebook.page, "panel")
    notebook.page.locator(".lm-TabBar-tab", has_text="Compiler Lab").locator(".lm-TabBar-tabCloseIcon").click()
    expect(panel).to_have_count(0)


@pytest.mark.parametrize("theme", ["Dark", "Light"])
def test_it_fits_and_follows_the_theme(notebook, layers, theme):
    notebook.command("apputils:change-theme", theme=f"JupyterLab {theme}")
    expect(layers).to_have_css("background-color", {"Dark": "rgb(17, 17, 17)", "Light": "rgb(255, 255, 255)"}[theme])
    expect(notebook.page.locator("#jupyterlab-splash")).to_have_count(0)
    side_by_side(layers)
    pane(layers, "fuse").get_by_role("listbox").press("End")
    for width in (900, 1920, 1280):
        notebook.page.set_viewport_size({"width": width, "height": 1200})
        screenshot(layers, f"{theme.lower()}-{width}")
        assert layers.evaluate("(element) => element.scrollWidth <= element.clientWidth")
