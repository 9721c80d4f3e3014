"""How large a report is in a notebook, and how soon the explorer paints it and answers a click.

    python benchmarks/explorer.py

It needs the built viewer, Playwright and Chromium, all of which `make test` sets up.
"""

from __future__ import annotations

import json
import math
import os
import shutil
import statistics
import time
from typing import Any

import torch
from playwright.sync_api import Page, sync_playwright
from transformers import BertConfig, BertForMaskedLM

import compiler_lab as lab
from compiler_lab.report import packing, pages

REPEATS = 5

# Each time runs until the frame after the change has been drawn.
MEASURE = """async (viewer) => {
    const drawn = () => new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
    async function timed(act) {
        const start = performance.now();
        await act();
        await drawn();
        return performance.now() - start;
    }
    const find = (selector, text) => [...document.querySelectorAll(selector)].find((e) => e.textContent.includes(text));
    const click = (selector, text = "") => timed(() => find(selector, text).click());
    async function open() {
        eval(viewer);
        while (!document.querySelector(".cl-row")) await drawn();
    }
    return {
        "first paint": await timed(open),
        "side by side": await click("button", "Side by side"),
        "a click on the model's call": await click("[data-pane=source] .cl-row", "model(tokens,"),
        "a click on a node": await click("[data-pane=fx] .cl-row", "="),
        "opening a picture": await click("[data-pane=fx] [title='Show as a picture']"),
    };
}"""


def bert_report() -> lab.Report:
    """Of a training step: forward, backward and the optimizer's update."""
    model = BertForMaskedLM(BertConfig())
    optimizer = torch.optim.AdamW(model.parameters())

    def step(tokens: torch.Tensor) -> None:
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()

    report = lab.explain(step, target="sm_90")(torch.randint(1000, 20000, (2, 32)))
    assert any(kernel.phase == "backward" for kernel in report.kernels) and not report.errors
    report.measure(60)
    return report


def with_more_nodes(fields: dict[str, Any], nodes: int) -> dict[str, Any]:
    """The same report with its graphs repeated, until the prims alone are this many."""
    stages = [stage for segment in fields["segments"] for stage in segment.get("graph", {}).get("stages", ())]
    prims = sum(len(stage["lines"]) for stage in stages if stage["name"] == "prims")
    return fields | {"segments": fields["segments"] * math.ceil(nodes / prims)}


def measure(page: Page, fields: dict[str, Any]) -> dict[str, float]:
    packed, samples = packing.pack(json.dumps(fields)), []
    for _ in range(REPEATS):
        page.goto("about:blank")
        page.set_content(f'<main style="height: 100vh"></main><script type="text/plain" id="report">{packed}</script>')
        samples.append(page.evaluate(MEASURE, pages.bundle("page.js")))
    return {name: statistics.median(sample[name] for sample in samples) for name in samples[0]}


def main() -> None:
    report = bert_report()
    start = time.perf_counter()
    bundle = report._repr_mimebundle_()
    print(f"BERT-base: {len(json.dumps(bundle, indent=1)) / 1e6:.2f} MB in a notebook, ", end="")
    print(f"packed in {time.perf_counter() - start:.2f} s; {len(report.to_json()) / 1e6:.2f} MB as JSON")
    fields = json.loads(report.to_json())
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=os.environ.get("CHROMIUM") or shutil.which("chromium"),
            args=["--disable-gpu", "--disable-background-networking", "--disable-component-update"],
        )
        page = browser.new_page(viewport={"width": 1920, "height": 1080})
        for name, shown in (("BERT-base", fields), ("20,000 prims", with_more_nodes(fields, 20_000))):
            print(f"{name}:", ", ".join(f"{what} {ms:.0f} ms" for what, ms in measure(page, shown).items()))


if __name__ == "__main__":
    main()
