"""The panes of a step's profile, in a live notebook. The planted causes are so large that no timing decides a test."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.browser.jupyter import marked, more, open_panes, pane, press, running_notebook, screenshot

SET_UP = """%load_ext compiler_lab
import time, torch
from torch import nn
torch.set_num_threads(1)
"""
SLOW = """%%compile --target none
model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.GELU()) for _ in range(2)))
def batches():
    for _ in range(6):
        time.sleep(0.1)
        yield torch.randn(512, 256)

for x in batches():
    hidden = model(x).double()
    loss = (hidden @ hidden.T).logsumexp(-1).mean()
    loss.backward()
"""


@pytest.fixture(scope="module")
def notebook(browser, server):
    with running_notebook(browser, server, "advice.ipynb", SET_UP) as notebook:
        yield notebook


@pytest.fixture(scope="module")
def slow(notebook):
    return notebook.run(notebook.add(SLOW))


def chip(explorer, name):
    explorer.locator(f".cl-chip[data-chip={name}]").click()
    return pane(explorer, name)


def test_the_first_screen_leads_with_the_advice_beside_its_evidence(slow):
    first = slow.locator(".cl-advice").first
    expect(first).to_contain_text(re.compile(r"line 5: The loop waits.*saves about \d+"))
    expect(pane(slow, "timeline")).to_be_visible()
    assert open_panes(slow) == ["source", "timeline"] and slow.locator(".cl-advice").count() <= 3
    first.click()
    expect(marked(slow, "source")).to_contain_text(["time.sleep"])


def test_the_timeline_links_zooms_and_exports(notebook, slow):
    timeline = chip(slow, "timeline")
    expect(timeline.get_by_role("row").nth(1)).to_contain_text(re.compile(r"line 5 time.sleep.*data loading"))
    expect(timeline.get_by_role("group", name="Idle").locator("button").first).to_contain_text("data loading, line 5")
    timeline.locator("[data-kind=kernel][title*='line 10']").first.dispatch_event("click")
    expect(marked(slow, "source").filter(has_text="logsumexp")).to_be_visible()
    lane = timeline.get_by_role("group", name="Host")
    width = lane.bounding_box()["width"]
    press(timeline, "Zoom in")
    assert lane.bounding_box()["width"] == pytest.approx(2 * width, abs=2)
    press(timeline, "Zoom out")
    timeline.get_by_role("checkbox").check()
    expect(timeline.locator(".cl-key")).to_contain_text("explorer's own work")
    timeline.get_by_role("checkbox").uncheck()
    with notebook.page.expect_download() as download:
        press(timeline, "Chrome trace")
    assert "data, line 5" in [event["name"] for event in json.loads(download.value.path().read_text())["traceEvents"]]


def test_the_limits_and_the_tree_of_modules(slow):
    more(slow, "Limits")
    limits = pane(slow, "limits")
    expect(limits.get_by_role("table", name="Kernels")).to_contain_text("arithmetic")
    tree = limits.get_by_role("table", name="Modules")
    expect(tree.get_by_role("row")).to_have_count(2)
    tree.locator("[aria-expanded]").click()
    expect(tree.get_by_role("row")).to_have_count(4)
    tree.get_by_role("button", name="1", exact=True).click()
    expect(marked(slow, "source").filter(has_text="model(x)")).to_be_visible()


def test_memory_by_line_and_what_recomputing_would_save(slow):
    more(slow, "Memory")
    memory = pane(slow, "memory")
    expect(memory.get_by_role("table")).to_contain_text("saved for the backward")
    trial = memory.locator("[data-change='memory_budget=0']")
    press(trial, "Try it")
    expect(trial).to_contain_text(re.compile(r"The graphs take .* At the peak they hold .*B in place of"))


@pytest.mark.parametrize("width", [900, 1280])
@pytest.mark.parametrize("theme", ["Dark", "Light"])
def test_each_pane_fits(notebook, slow, theme, width):
    notebook.page.set_viewport_size({"width": width, "height": 1000})
    notebook.command("apputils:change-theme", theme=f"JupyterLab {theme}")
    expect(slow).to_have_css("background-color", {"Dark": "rgb(17, 17, 17)", "Light": "rgb(255, 255, 255)"}[theme])
    expect(notebook.page.locator("#jupyterlab-splash")).to_have_count(0)
    for name in ("advice", "timeline", "limits", "memory"):
        chip(slow, name) if name in ("advice", "timeline") else more(slow, name.title())
        scrollers = pane(slow, name).locator(".cl-page, .cl-rows")
        assert scrollers.evaluate_all("all => all.every((each) => each.scrollWidth <= each.clientWidth + 1)")
        screenshot(slow, f"{name}-{theme.lower()}-{width}")


def test_try_it_then_apply(notebook):
    source = "%%compile --target none\nx = torch.randn(512, 512)\nwide = x.double()\ny = (wide @ wide).sin()"
    explorer = notebook.run(index := notebook.add(source))
    expect(explorer.locator(".cl-advice").first).to_contain_text("line 3: float64")
    explorer.locator(".cl-advice").first.click()
    trial = pane(explorer, "advice").locator("[data-change=float32]")
    expect(trial).to_contain_text(re.compile(r"The graphs take .* Results move by up to \d\.\de-\d"))
    assert notebook.sources()[index] == source
    press(trial, "Apply")
    expect(trial.get_by_role("status")).to_contain_text("Applied")
    assert notebook.sources()[index] == source.replace("double", "float")
    screenshot(explorer, "advice-applied")
    press(trial, "Apply")
    expect(trial.get_by_role("status")).to_contain_text("has changed")
    expect(notebook.run(index).locator(".cl-advice").first).to_contain_text("Nothing to gain")
