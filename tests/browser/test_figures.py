"""The figures and answers in Details, Timing, Recompiles and "Why not fused?"."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser.jupyter import marked, pane, press, running_notebook, screenshot

SET_UP = """%load_ext compiler_lab
import torch
from torch import nn
import torch.nn.functional as F
x, batch = torch.randn(5000), torch.randn(4, 16, 64)
fc = nn.Linear(64, 64)
"""


@pytest.fixture(scope="module")
def notebook(browser, server):
    with running_notebook(browser, server, "figures.ipynb", SET_UP) as notebook:
        yield notebook


def show(notebook, panes, code):
    return notebook.run(notebook.add(f"%%compile --target none --show {panes}\n{code}"))


def test_details_has_the_bytes_with_fusion_off(notebook):
    details = pane(show(notebook, "details", "y = ((x.sin() + 1).cos() * 2).exp()"), "details")
    expect(details).to_contain_text(re.compile(r"Before fusion200 kBAfter fusion40\.0 kB"))


def test_details_and_timing_count_what_ran(notebook):
    explorer = show(notebook, "timing,details", "for turn in range(20):\n    y = fc(fc(fc(batch))).sin().sin()")
    expect(pane(explorer, "details")).to_contain_text("aten.addmm ×3")  # noqa: RUF001
    timing = pane(explorer, "timing")
    expect(timing).to_contain_text("compiled,")
    rows = [row.get_by_role("cell").all_inner_texts() for row in timing.get_by_role("row").all()[1:]]
    assert {row[0]: row[4] for row in rows} == {"aten.addmm": "60", "sin_kernel": "20"}
    assert sorted(row[6] for row in rows) == ["linear", "sin ×2"]  # noqa: RUF001
    expect(timing).to_contain_text("never ran is not timed")
    rest = re.search(r"The other (\d+)%", timing.inner_text())
    shares = [int(re.sub(r"\D", "", row[1])) for row in rows] + [int(rest[1]) if rest else 0]
    assert sum(shares) == pytest.approx(100, abs=2)
    screenshot(explorer, "figures")


def test_why_not_fused_takes_a_lines_work(notebook):
    explorer = show(notebook, "source,why", "h = fc(batch)\nh = F.gelu(h)\ny = h * 2")
    for code in ("fc", "gelu"):
        pane(explorer, "source").get_by_text(code).first.click()
    expect(explorer.locator(".cl-answer")).to_contain_text("linear runs as a library call")
    screenshot(explorer, "why-lines")
    pane(explorer, "source").locator(".cl-row", has_text="y = h * 2").click()
    expect(explorer.locator(".cl-answer")).to_contain_text("They are fused")


def test_a_recompile_lists_each_cause_and_fetches_its_strings(notebook):
    notebook.run(notebook.add("mode, z = 'first secret', torch.ones(4)"))
    cell = notebook.add("%%compile --no-timing --target none --show recompiles\ny = z * (mode != '')")
    notebook.run(cell)
    notebook.run(notebook.add("mode, z = 'second secret', torch.ones(8)"))
    recompiles = pane(notebook.run(cell), "recompiles")
    expect(recompiles.locator(".cl-card-title")).to_have_text(
        [re.compile("shape changed"), re.compile("value changed")]
    )
    expect(recompiles).not_to_contain_text("secret")
    press(recompiles, "Show the strings")
    expect(recompiles).to_contain_text("it was 'first secret' and is now 'second secret'")
    screenshot(recompiles, "recompiles")
    assert "secret" not in str(notebook.save().cells[cell].outputs)


def test_an_absent_gpu_has_stages_of_its_own_that_take_marks(notebook):
    cell = "%%compile --no-timing --show source,gpu_fuse,gpu_tiles\nh = x.sin()\ny = h.sum() * 2"
    explorer = notebook.run(notebook.add(cell))
    expect(pane(explorer, "gpu_fuse")).to_contain_text("Fusion groups · sm_90")
    pane(explorer, "source").locator(".cl-row", has_text="x.sin()").click()
    for name in ("gpu_fuse", "gpu_tiles"):
        expect(marked(explorer, name).filter(has_text="sin(").first).to_be_visible()
    screenshot(explorer, "absent-gpu")


def test_a_break_is_not_charged_with_the_graphs_after_a_backward(notebook):
    cell = "%%compile --no-timing --target none --backend eager\np = torch.ones(4, requires_grad=True)\ny = p.sin()\n"
    cell += "y = y * len(y.tolist())\ny.sum().backward()\ng = p.grad * 2"
    explorer = notebook.run(notebook.add(cell))
    expect(explorer).to_contain_text("3 graphs")
    card = pane(explorer, "breaks")
    expect(card).to_contain_text("It adds 1 graph,")
    press(card, "Resume: graph 2")
    expect(card).to_contain_text("which is no graph break")
    press(card, "Resume: graph 3")
    expect(card).to_contain_text("After that step, capture resumes and runs to the end")
