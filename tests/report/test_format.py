"""The saved format: it round-trips, keeps secrets out, and trusts nothing as it loads."""

import json
import os
import runpy
from pathlib import Path

import pytest
import torch

import compiler_lab as lab
from compiler_lab.report import codec, packing
from compiler_lab.report.codec import ReportError
from compiler_lab.report.report import MIME_TYPE

VERSION_1 = Path(__file__).parent / "version-1.json"
MARKUP = "</script><img src=x onerror=alert(1)>"
VALUE = -0.123412  # Negative, so that no measured time can spell it.


def branch(x):
    y = x.tanh() @ x
    if y.sum() > 0:  # </script><img src=x onerror=alert(1)>
        return y.sin()
    return y.cos()


@pytest.fixture(scope="module")
def report():
    return lab.explain(branch)(torch.full((4, 4), VALUE))


@pytest.mark.parametrize("name", ["report.json", "report.html"])
def test_a_saved_report_loads_whole(report, tmp_path, name):
    report.save(tmp_path / name)
    loaded = lab.load(tmp_path / name)
    assert loaded.to_json() == report.to_json()
    assert [kernel.source for kernel in loaded.kernels] == [kernel.source for kernel in report.kernels] != []
    assert (loaded.breaks[0].reason, loaded.library_calls) == (report.breaks[0].reason, report.library_calls)
    assert loaded.result is None and loaded.graphs[0].fx is None


def test_a_report_from_the_first_release_opens_with_nothing_lost():
    loaded = lab.load(VERSION_1)
    assert json.loads(loaded.to_json()) == json.loads(VERSION_1.read_text())
    assert (len(loaded.graphs), len(loaded.breaks), len(loaded.recompiles)) == (4, 1, 2)
    assert {kernel.language for kernel in loaded.kernels} == {"cpp", "triton"}


def test_an_unknown_suffix_is_refused_and_nothing_is_written(report, tmp_path):
    with pytest.raises(ValueError, match=r"\.json or \.html"):
        report.save(tmp_path / "report.txt")
    assert list(tmp_path.iterdir()) == []


def test_markup_stays_text_in_html(report, tmp_path):
    assert MARKUP in report.to_json()
    report.save(tmp_path / "report.html")
    assert "<img src=x" not in (tmp_path / "report.html").read_text()
    report = lab.load(tmp_path / "report.html")
    report._document.breaks[0].reason = report._document.kernels[0].text[0].text = MARKUP
    static = report._repr_mimebundle_()["text/html"]
    assert static.count("&lt;img") == 2 and "<img" not in static and "<script" not in static


def test_tensor_values_home_paths_and_the_environment_stay_out(report, tmp_path, monkeypatch):
    assert f"{VALUE:.4f}" not in report.to_json()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("API_TOKEN", "hunter2-hunter2")
    script = tmp_path / "models" / "net.py"
    script.parent.mkdir()
    script.write_text(
        "import os\nTOKEN = os.environ['API_TOKEN']\n"
        f"def f(x):\n    path = {str(tmp_path / 'data')!r}\n    return x + len(TOKEN)\n"
    )
    secretive = lab.explain(runpy.run_path(str(script))["f"], backend="eager")(torch.ones(2))
    assert "hunter2" in str(secretive._document.segments[0].guards)
    saved = secretive.to_json() + str(secretive._repr_mimebundle_())
    assert "net.py" in saved and f"~{os.sep}data" in saved
    assert str(tmp_path) not in saved and "hunter2" not in saved


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not valid JSON"),
        (b"\x80\x04pickle", "not valid JSON"),
        (b"[" * 100_000, "nested more deeply .* 32 levels"),
        (b'{"cells": []}', "not a Compiler Lab report"),
        (b'{"format": "compiler-lab-report"}', "damaged: version"),
        (b'{"format": "compiler-lab-report", "version": 2}', "Upgrade Compiler Lab"),
        (b'{"format": "compiler-lab-report", "version": 1, "breaks": [{"line": 1}]}', r"breaks\[0\] has no filename"),
        (b'{"format": "compiler-lab-report", "version": 1, "origins": [{"stack": [3]}]}', r"places\[3\]"),
        (b'<script type="text/plain" id="report">AAAA</script>', "cannot be decompressed"),
    ],
    ids=range(9),
)
def test_a_damaged_or_newer_file_gets_a_clear_message(tmp_path, content, message):
    (tmp_path / "report.json").write_bytes(content)
    with pytest.raises(ReportError, match=message):
        lab.load(tmp_path / "report.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_again_loads(tmp_path, encoding):
    fields = json.loads(VERSION_1.read_text()) | {"a_later_addition": 1}
    (tmp_path / "report.json").write_text(json.dumps(fields, indent=2), encoding=encoding, newline="\r\n")
    assert lab.load(tmp_path / "report.json").to_json() == lab.load(VERSION_1).to_json()


def test_a_notebook_from_the_first_release_holds_reports_that_open():
    cells = json.loads(VERSION_1.with_suffix(".ipynb").read_text(encoding="utf-8"))["cells"]
    outputs = [out["data"][MIME_TYPE] for cell in cells for out in cell["outputs"] if MIME_TYPE in out.get("data", {})]
    ours, both = (lab.Report(codec.loads(packing.unpack(output["packed"].encode()))) for output in outputs)
    assert [stop.line for stop in ours.breaks] == [4] and {kernel.language for kernel in ours.kernels} == {
        "cpp",
        "triton",
    }
    assert both.other.kernels[0].name.startswith("cpp_fused") and both._document.comparison.kind == "engines"
    for report, output in zip((ours, both), outputs, strict=True):
        assert json.loads(report.to_json()) == json.loads(packing.unpack(output["packed"].encode()))


def test_the_viewers_copy_of_the_format_is_up_to_date():
    generator = runpy.run_path(str(Path(__file__).parents[2] / "extension" / "generate_document.py"))
    written = generator["TARGET"].read_text(encoding="utf-8")
    assert written == generator["typescript"](), "Run `python extension/generate_document.py`."
    assert 'tone: text("plain")' in written and "count: numeric(1)" in written and "runs: flag(true)" in written


def test_a_report_from_the_first_release_can_be_compared_and_asked():
    old, new = lab.load(VERSION_1), lab.explain(branch)(torch.ones(4, 4))
    assert not lab.diff(old, old) and lab.diff(old, new).kernels_added
    kernel = old.kernels[0].name
    assert old.why_not_fused(kernel, kernel).startswith("They are fused")
