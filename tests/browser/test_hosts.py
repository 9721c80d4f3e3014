"""The places that show a report: a reopened notebook, Notebook 7, a bare widget and a saved page. And bad reports."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
import torch
from playwright.sync_api import expect

import compiler_lab as lab
from compiler_lab.report import document, packing, pages
from compiler_lab.report.report import MIME_TYPE
from tests.browser.jupyter import ROOT, Notebook, marked, pane, press, screenshot

CELL = "%%compile\nx = torch.randn(64)\ny = x.cos().sin()"
SET_UP = "%load_ext compiler_lab\nimport torch"
VERSION_1 = Path(__file__).parents[1] / "report" / "version-1.json"
MARKUP = '</script><img src=x onerror="window.attacked = true">'


def open_page(page, tmp_path, fields):
    """A saved page that holds this JSON, whatever it is."""
    (tmp_path / "report.html").write_text(pages.page(document.Document(), packing.pack(json.dumps(fields))), "utf-8")
    page.goto((tmp_path / "report.html").as_uri())
    return page.locator(".cl-explorer")


def test_a_restart_disconnects_and_a_reopened_notebook_still_shows(page, server):
    server.write("reopened.ipynb", SET_UP, CELL)
    notebook = Notebook(page, server, "reopened.ipynb")
    notebook.run(0)
    explorer = notebook.run(1)
    press(explorer, "Timing")
    expect(pane(explorer, "timing")).to_contain_text("measured peak")
    expect(pane(explorer, "timing")).not_to_contain_text("disconnected")
    page.evaluate("() => panel.sessionContext.restartKernel()")
    expect(pane(explorer, "timing")).to_contain_text("disconnected")
    saved = notebook.save()
    notebook.shut_down()

    saved.cells[0].source += "  # An edit from outside makes the notebook untrusted."
    nbformat.write(saved, server.folder / "untrusted.ipynb")
    explorer = Notebook(page, server, "untrusted.ipynb").explorer(1)
    pane(explorer, "source").get_by_text("cos").click()
    expect(marked(explorer, "cpp").filter(has_text="cos").first).to_be_attached()
    expect(explorer.locator(".cl-heading .cl-heat")).to_contain_text("s")
    press(pane(explorer, "cpp"), "Download")
    expect(pane(explorer, "cpp")).to_contain_text("Disconnected from the kernel")
    notebook.shut_down()


def test_a_notebook_from_the_first_release_shows_with_no_kernel_state(page, server):
    shutil.copy(VERSION_1.with_suffix(".ipynb"), server.folder)
    notebook = Notebook(page, server, "version-1.ipynb")
    expect(pane(notebook.explorer(1), "breaks")).to_contain_text("Break 1 of 1, at line 4")
    expect(pane(notebook.explorer(2), "compare")).to_contain_text("cpp_fused_cos_0")
    notebook.shut_down()
    assert notebook.errors == []


def test_a_users_own_triton_kernel_shows_with_its_time(page, tmp_path):
    """In a process of its own, as Triton chooses its interpreter on import."""
    pytest.importorskip("triton")
    script = (
        "import sys, torch, compiler_lab as lab\nfrom tests.capture.triton_programs import scaled\n"
        "report = lab.explain(lambda x: scaled(x + 1, 2.0).cos())(torch.ones(40))\n"
        "report.measure(60)\nassert not report.errors\nreport.save(sys.argv[1])"
    )
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-c", script, tmp_path / "own.html"], env=environment, cwd=ROOT, check=True)
    page.goto((tmp_path / "own.html").as_uri())
    explorer = page.locator(".cl-explorer")
    heading = pane(explorer, "triton").locator(".cl-window .cl-heading", has_text="scale_into")
    expect(heading).to_contain_text(re.compile(r"your own.*\d .?s"))
    expect(pane(explorer, "triton")).to_contain_text("tl.store(destination")
    heading.click()
    expect(marked(explorer, "source").filter(has_text="scale_into[")).to_be_visible()
    screenshot(page, "own-triton")


def test_markup_stays_text_in_a_comparison(page, tmp_path):
    outputs = json.loads(VERSION_1.with_suffix(".ipynb").read_text(encoding="utf-8"))["cells"][2]["outputs"]
    progress = json.loads(outputs[0]["data"][MIME_TYPE]["progress"])
    keys, markup = r'"(text|label|name|headline|operations)": "', json.dumps(MARKUP)[1:-1]
    text = re.sub(keys, lambda found: found[0] + markup, json.dumps(progress["comparison"]))
    explorer = open_page(page, tmp_path, json.loads(VERSION_1.read_text()) | {"comparison": json.loads(text)})
    explorer.get_by_role("switch").click()
    for part in (".cl-card-title", ".cl-figures", ".cl-compared code", ".cl-item"):
        expect(pane(explorer, "compare").locator(part).first).to_contain_text(MARKUP)
    assert page.locator("img").count() == 0


def test_notebook_7(page, server):
    server.write("seven.ipynb", SET_UP, CELL)
    notebook = Notebook(page, server, "seven.ipynb", app="notebooks", query="")
    notebook.run(0)
    explorer = notebook.run(1)
    press(explorer, "Timing")
    expect(pane(explorer, "timing")).to_contain_text("measured peak")
    expect(pane(explorer, "timing")).not_to_contain_text("disconnected")
    screenshot(page, "notebook-7")
    notebook.shut_down()


def test_without_the_extension_the_widget_shows_the_same_explorer(page, server):
    config = server.folder / "config" / "labconfig" / "page_config.json"
    config.parent.mkdir(parents=True)
    config.write_text(json.dumps({"disabledExtensions": {"compiler-lab": True}}))
    server.write("widget.ipynb", SET_UP, CELL)
    try:
        notebook = Notebook(page, server, "widget.ipynb")
    finally:
        config.unlink()
    notebook.run(0)
    explorer = notebook.run(1)
    expect(page.locator(".cl-explorer")).to_have_count(1)
    expect(page.locator(".cl-output")).to_have_count(0)
    expect(explorer.locator(".cl-heading .cl-heat")).to_contain_text("s")
    press(explorer, "FX graph")
    press(explorer, "Show as a picture")
    expect(explorer.locator(".cl-node", has_text="cos()")).to_be_attached()
    press(explorer, "Kernels")
    press(pane(explorer, "cpp"), "Edit this kernel")
    expect(explorer.locator(".cm-editor .cl-token-k").first).to_be_visible()
    notebook.shut_down()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_a_saved_page_works_offline(page, tmp_path, scheme):
    requests = []
    page.on("request", lambda request: requests.append(request.url.partition(":")[0]))
    page.emulate_media(color_scheme=scheme)
    lab.load(VERSION_1).save(tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    explorer = page.locator(".cl-explorer")
    expect(pane(explorer, "breaks")).to_contain_text("Break 1 of 1")
    expect(explorer).to_have_css("background-color", "rgb(17, 17, 17)" if scheme == "dark" else "rgb(255, 255, 255)")
    press(explorer, "Side by side")
    press(pane(explorer, "prims"), "Show as a picture")
    expect(explorer.locator(".cl-node").first).to_be_attached()
    screenshot(page, f"page-{scheme}")
    assert set(requests) <= {"file", "blob"}


def test_markup_stays_text_in_every_pane(page, tmp_path):
    def infected(value, key=""):
        if isinstance(value, dict):
            return {name: infected(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [infected(item, key) for item in value]
        structural = key in ("format", "id", "inputs", "parents", "groups", "nodes", "language", "mark", "kind")
        return value + MARKUP if isinstance(value, str) and not structural else value

    saved = json.loads(VERSION_1.read_text())
    place = {"filename": saved["files"][0]["name"], "line": saved["files"][0]["lines"][0]["number"], "seconds": 1}
    profile = {
        "seconds": 1,
        **{key: [{"kind": "python", **place}] for key in ("host", "idle", "lines")},
        "device": [{"kind": "kernel", "name": "", **place}],
        "kernels": [{"name": "", **place}],
        "modules": [{"module": ""}],
        "alive": [{"role": "", "bytes": 1, **place}],
        "advice": [{"text": "", "module": "", "change": "", **place}],
        "trials": [{"change": "", "title": "", "state": "", "problem": ""}],
    }
    fields = infected(saved | {"notes": [""], "errors": [""], "profile": profile})
    explorer = open_page(page, tmp_path, fields)
    expect(explorer.locator(".cl-headline")).to_contain_text(MARKUP)
    chips = explorer.locator(".cl-chip")
    assert chips.count() > 12
    for index in range(1, chips.count()):
        chips.nth(index).dispatch_event("click")
        shown = explorer.locator(".cl-pane").last
        expect(shown).to_contain_text("<img")
        if shown.get_by_label("Show as a picture").count():
            press(shown, "Show as a picture")
            expect(shown.locator(".cl-node title").first).to_contain_text("<img")
            with page.expect_download() as download:
                press(shown, "Save as SVG")
            assert "<img" not in download.value.path().read_text()
        assert page.locator("img").count() == 0
    assert page.evaluate("window.attacked") is None


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"format": document.FORMAT, "version": 2}, "Upgrade Compiler Lab"),
        ({"format": document.FORMAT, "version": 1, "segments": [{"guards": 3}]}, "damaged: guards is not a list"),
        ({"cells": []}, "not a Compiler Lab report"),
    ],
)
def test_a_damaged_or_newer_report_gets_a_message(page, tmp_path, fields, message):
    expect(open_page(page, tmp_path, fields).get_by_role("alert")).to_contain_text(message)


def test_a_truncated_report_gets_a_message(page, tmp_path):
    packed = packing.pack(VERSION_1.read_text())
    (tmp_path / "report.html").write_text(pages.page(document.Document(), packed[:2000]), "utf-8")
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.get_by_role("alert")).to_contain_text("damaged")


def test_a_python_without_lzma_packs_with_gzip(page, tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "find_spec", lambda name: None)
    expect(open_page(page, tmp_path, json.loads(VERSION_1.read_text()))).to_contain_text("4 graphs")
    assert "H4sI" in (tmp_path / "report.html").read_text()
    assert len(lab.load(tmp_path / "report.html").graphs) == 4


def test_a_huge_graph_is_drawn_a_screen_at_a_time(page, tmp_path):
    report = lab.explain(lambda x: x.sin(), backend="eager")(torch.ones(4))
    fields = json.loads(report.to_json())
    fields["segments"][0]["graph"]["stages"][0]["lines"] = [
        {"text": f"v{n} = sin(v{n - 1})", "id": f"fx:v{n}", "inputs": [f"fx:v{n - 1}"], "origins": [0]}
        for n in range(20_000)
    ]
    fx = pane(open_page(page, tmp_path, fields), "fx")
    fx.get_by_role("listbox").press("End")
    expect(fx.locator("[aria-selected=true]")).to_contain_text("v19999")
    assert fx.get_by_role("option").count() < 100
    press(fx, "Show as a picture")
    expect(fx.locator(".cl-closed")).to_have_count(100)
