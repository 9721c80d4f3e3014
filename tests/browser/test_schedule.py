"""The Schedule pane: the picture, the knobs, the search and the rules."""

import pytest
from playwright.sync_api import expect

from tests.browser.jupyter import open_panes, pane, press, running_notebook, screenshot

SET_UP = "%load_ext compiler_lab\nimport torch\na, b = torch.randn(512, 384), torch.randn(384, 512)"


@pytest.fixture(scope="module")
def notebook(browser, server):
    with running_notebook(browser, server, "schedule.ipynb", SET_UP) as notebook:
        yield notebook


def turn(schedule, knob, value):
    schedule.locator(f"[name={knob}]").fill(value)
    schedule.locator(f"[name={knob}]").press("Enter")
    return schedule.locator(".cl-toolbar").get_by_role("status")


def test_a_tile_is_drawn_turned_run_and_kept(notebook):
    explorer = notebook.run(notebook.add("%%compile --no-timing --target none\nd = (a - b.T).abs()"))
    press(pane(explorer, "cpp"), "See this kernel's schedule")
    schedule = pane(explorer, "schedule")
    expect(schedule.locator("[name=blocks]")).not_to_have_value("")
    proposed = schedule.locator("[name=blocks]").input_value()  # It depends on the processor.
    expect(turn(schedule, "blocks", "many")).to_contain_text("whole number")
    status = turn(schedule, "blocks", "64, 128")
    expect(schedule).to_contain_text("Turn 1 of 24")
    expect(schedule.locator(".cl-added").first).to_be_visible()
    schedule.get_by_label("Program").fill("5")
    expect(schedule.get_by_role("img", name="b: Reads 8,192 elements at [256:384, 64:128]")).to_be_visible()
    for action, text in (("Keep", "Run this edit first"), ("Search", "The fastest of"), ("Keep", "Kept")):
        press(schedule, action)
        expect(status).to_contain_text(text)
    press(schedule.get_by_role("list"), "blocks 32 by 128")
    expect(schedule.locator("[name=blocks]")).to_have_value("32, 128")
    press(explorer, "Kernels")
    expect(pane(explorer, "cpp")).to_contain_text("+= 128")
    press(pane(explorer, "cpp"), "See this kernel's schedule")
    press(schedule, "Revert")
    expect(schedule.locator("[name=blocks]")).to_have_value(proposed)


def test_a_rule_is_tried_and_applied(notebook):
    index = notebook.add("%%compile --no-timing --target none --show schedule\nd = (a * 2).abs()")
    schedule = pane(notebook.run(index), "schedule")
    schedule.get_by_label("fusion").uncheck()
    expect(schedule).to_contain_text("in 2 kernels, against 1")
    expect(schedule).to_contain_text("The graph matches eager")
    press(schedule, "Apply")
    expect(schedule).to_contain_text("Applied")
    expect(notebook.run(index)).to_contain_text("1 graph, 2 kernels")
    schedule.get_by_label("fusion").check()
    press(schedule, "Apply")
    expect(schedule).to_contain_text("Applied")
    assert notebook.sources()[index].startswith("%%compile --no-timing")


def test_an_absent_gpus_schedule_has_estimates_and_fits(notebook):
    explorer = notebook.run(notebook.add("%%compile --no-timing --target sm_90\nd = (a - b.T).abs()"))
    press(pane(explorer, "triton"), "See this kernel's schedule")
    schedule = pane(explorer, "schedule")
    expect(turn(schedule, "warps", "3")).to_contain_text("powers of two")
    turn(schedule, "warps", "8")
    expect(turn(schedule, "blocks", "128, 64")).to_contain_text("does not run here")
    expect(schedule).to_contain_text("Program 1 of 24")
    expect(schedule).to_contain_text("the cost model's estimates")
    expect(schedule.get_by_role("button", name="Run")).to_be_hidden()
    assert open_panes(explorer) == ["schedule"]
    for width in (900, 1280):
        notebook.page.set_viewport_size({"width": width, "height": 900})
        screenshot(explorer, f"schedule-{width}")
        parts = schedule.locator(".cl-toolbar, .cl-page")
        assert parts.evaluate_all("parts => parts.every((part) => part.scrollWidth <= part.clientWidth)")


def test_attentions_skipped_blocks_are_drawn(notebook):
    cell = """%%compile --no-timing --target sm_90 --show schedule
def attention(q, k, v):
    at = torch.arange(1024)
    scores = (q @ k.mT).tanh().masked_fill(at > at[:, None], -torch.inf)
    return scores.softmax(-1) @ v
q = torch.randn(8, 1024, 64).bfloat16()
y = attention(q, q.neg(), q.abs())"""
    schedule = pane(notebook.run(notebook.add(cell)), "schedule")
    chooser = schedule.get_by_label("Kernel")
    chooser.select_option(chooser.locator("option", has_text="Triton").last.get_attribute("value"))
    turn(schedule, "blocks", "128, 64")
    turn(schedule, "depth", "128")
    expect(schedule.locator(".cl-blocks")).to_contain_text("It skips 28 of 64 blocks.")
    screenshot(schedule, "schedule-attention")
    schedule.locator("[name=skips]").select_option("False")
    expect(schedule.locator(".cl-blocks")).to_have_count(0)


def test_a_decision_says_what_it_is_about(notebook):
    explorer = notebook.run(
        notebook.add("%%compile --no-timing --target sm_90 --show why\nz = (a[:, None] - a).abs().sum(-1)")
    )
    expect(explorer.locator(".cl-decision", has_text="estimate-tiles").first).to_contain_text("sum at line 2")
