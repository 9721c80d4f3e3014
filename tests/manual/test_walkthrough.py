"""The walk-through shows what the compiler prints. `--update-golden` rewrites its listings."""

import json
import re
import runpy
import sys

import pytest

from compiler_lab.aten.rewrites import patterns
from compiler_lab.pipeline.passes import PASSES, RULES
from tests.manual.test_pages import ROOT, examples

PAGE = ROOT / "docs" / "walkthrough.md"
BLOCK = re.compile(r"(<!-- (listing|excerpt): (\w+) (\w+) -->\n```text\n)(.*?)(```)", re.DOTALL)


@pytest.fixture
def reports(tmp_path, request, one_machine):
    pytest.importorskip("triton")
    request.addfinalizer(patterns.REGISTERED.clear)
    (tmp_path / "walkthrough.py").write_text("\n".join(examples(PAGE)))
    return runpy.run_path(str(tmp_path / "walkthrough.py"))


def printed(report, stage):
    assert report.kernels or report.library_calls
    assert not report.errors
    if stage in ("cpp", "triton"):
        [kernel] = [kernel for kernel in report.kernels if kernel.language == stage]
        return kernel.source[re.search(rf"^(@triton\.jit\n)?.* {kernel.name}\(", kernel.source, re.M).start() :]
    segment = json.loads(report.to_json())["segments"][0]
    if stage == "guards":
        return "\n".join(segment["guards"])
    if stage == "bytecode":
        return "".join(f"{line['text']}\n" for line in segment["bytecode"] if line.get("mark") != "removed")
    return report.graphs[0].stages[stage]


def test_each_listing_is_what_the_compiler_prints(reports, request):
    def current(block):
        head, kind, name, stage, shown, tail = block.groups()
        text = printed(reports[name], stage)
        if kind == "excerpt":
            assert set(shown.splitlines()) <= set(text.splitlines())
        is_whole = kind == "listing" and (stage != "bytecode" or sys.version_info < (3, 12))
        return head + (text if is_whole else shown) + tail

    page = BLOCK.sub(current, PAGE.read_text(encoding="utf-8"))
    if request.config.getoption("--update-golden"):
        PAGE.write_text(page, encoding="utf-8")
    assert PAGE.read_text(encoding="utf-8") == page


def test_the_manual_shows_every_pass_and_rule():
    names = {row.name for row in PASSES}
    assert names - {block[4] for block in BLOCK.finditer(PAGE.read_text(encoding="utf-8"))} == set()
    architecture = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    assert names - set(re.findall(r"^\| `(\w+)` \|", architecture, re.M)) == set()
    assert set(re.findall(r"^\| `([\w-]+)` \|", architecture.partition("## Rules")[2], re.M)) == set(RULES)
