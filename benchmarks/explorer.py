"""How large a report is in a notebook, and how soon the explorer paints it and answers a click.

    python -m benchmarks.explorer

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
from benchmarks import results, tables
from compiler_lab.report import packing, pages

REPEATS = 5

# Runs one action, and gives the time until the frame after it has been drawn.
TIMED = """async ([action, viewer]) => {
    const drawn = () => new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
    const click = (selector, text = "") =>
        [...document.querySelectorAll(selector)].find((element) => element.textContent.includes(text)).click();
    const start = performance.now();
    await eval(`(async () => { ${action} })()`);
    await drawn();
    return performance.now() - start;
}"""
ACTIONS = {
    "first paint": "eval(viewer); while (!document.querySelector('.cl-row')) await drawn()",
    "side by side": "click('button', 'Side by side')",
    "a click on the model's call": "click('[data-pane=source] .cl-row', 'model(tokens,')",
    "a click on a node": "click('[data-pane=fx] .cl-row', '=')",
    "opening a picture": """click('[data-pane=fx] [title="Show as a picture"]')""",
}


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
    report.measure(10)
    return report


def with_more_nodes(fields: dict[str, Any], nodes: int) -> dict[str, Any]:
    """The same report with its graphs repeated, until the prims alone are this many."""
    stages = [stage for segment in fields["segments"] for stage in segment.get("graph", {}).get("stages", ())]
    prims = sum(len(stage["lines"]) for stage in stages if stage["name"] == "prims")
    return fields | {"segments": fields["segments"] * math.ceil(nodes / prims)}


def measure(page: Page, fields: dict[str, Any]) -> dict[str, float]:
    """Each action's median time, in milliseconds."""
    packed = packing.pack(json.dumps(fields))
    samples: dict[str, list[float]] = {name: [] for name in ACTIONS}
    for _ in range(REPEATS):
        page.goto("about:blank")
        page.set_content(f'<main style="height: 100vh"></main><script type="text/plain" id="report">{packed}</script>')
        for name, action in ACTIONS.items():
            samples[name].append(page.evaluate(TIMED, [action, pages.bundle("page.js") if "viewer" in action else ""]))
            page.wait_for_timeout(300)
    return {name: statistics.median(times) for name, times in samples.items()}


def main() -> None:
    arguments = (parser := results.parser_for(__doc__, devices=("cpu",))).parse_args()
    run = results.start_run(parser, arguments)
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
        found = {"ours": measure(page, fields), "20,000 prims": measure(page, with_more_nodes(fields, 20_000))}
    for action in ACTIONS:
        times = {name: each[action] for name, each in found.items()}
        tables.publish(results.compared(f"viewer/{action}", "milliseconds", times, run), arguments.results)


if __name__ == "__main__":
    main()
