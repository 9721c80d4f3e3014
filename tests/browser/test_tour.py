"""The tour, run from top to bottom in real JupyterLab."""

import json
import shutil

from playwright.sync_api import expect

from tests.browser.jupyter import ROOT, Notebook, marked, pane, press, screenshot

TRIG, BRANCH, RESNET, BERT = 3, 5, 7, 9


def test_the_tour(page, server):
    shutil.copy(ROOT / "notebooks" / "tour.ipynb", server.folder)
    notebook = Notebook(page, server, "tour.ipynb")
    notebook.run(1)

    explorer = notebook.run(TRIG)
    expect(explorer.locator(".cl-headline")).to_contain_text("1 graph, 1 kernel, no graph breaks")
    expect(explorer.locator(".cl-heading .cl-heat")).to_contain_text("s")
    expect(pane(explorer, "source").locator(".cl-plain", has_text="torch.randn")).to_be_visible()
    assert 440 < explorer.bounding_box()["height"] < 560
    screenshot(explorer, "first-screen")
    press(explorer, "Side by side")
    pane(explorer, "source").get_by_text("cos").click()
    for name, text in {"bytecode": "cos", "fx": "torch.cos", "prims": "cos", "fuse": "cos", "triton": "cos"}.items():
        expect(marked(explorer, name).filter(has_text=text).first).to_be_visible()
    screenshot(explorer, "side-by-side")

    explorer = notebook.run(BRANCH)
    card = pane(explorer, "breaks").locator(".cl-card")
    expect(card).to_contain_text("Break 1 of 1, at line 4")
    expect(pane(explorer, "source").locator("[aria-selected=true]")).to_contain_text("if x.sum() > 0:")
    screenshot(explorer, "break")
    press(explorer, "Step forward")
    expect(card).to_contain_text("After break 1, capture resumes")
    expect(marked(explorer, "source").filter(has_text="return x.")).to_have_count(1)
    press(explorer, "Previous break")
    expect(card).to_contain_text("Break 1 of 1")

    for index, name in ((RESNET, "resnet"), (BERT, "bert")):
        explorer = notebook.run(index)
        expect(explorer.locator(".cl-headline")).to_contain_text("no graph breaks")
        expect(explorer.locator(".cl-headline")).to_contain_text("1 graph,")
        press(explorer, "Timing")
        expect(pane(explorer, "timing").get_by_role("row").nth(1)).to_contain_text("%")
        screenshot(explorer, name)
    for index in (10, 12):
        notebook.run(index)

    cells = notebook.save().cells
    outputs = [output for cell in cells for output in cell.get("outputs", ())]
    assert [output for output in outputs if output.output_type == "error"] == []
    assert cells[10].outputs[0].data["text/plain"].startswith("(1, 0, ")
    assert cells[12].outputs[0].text == "True\n"
    assert "fault" not in json.dumps(
        [output.data["text/html"] for output in outputs if "text/html" in output.get("data", ())]
    )
    assert len(json.dumps(cells[BERT].outputs, indent=1)) < 2_000_000
    expect(page.locator(".cl-explorer")).to_have_count(4)
    assert notebook.errors == []
    notebook.shut_down()
