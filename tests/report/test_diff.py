"""What changed between two runs."""

import copy
import re
import runpy

import pytest
import torch

import compiler_lab as lab
from compiler_lab.cli import main
from compiler_lab.report.digest import fingerprint
from compiler_lab.report.document import Measurement

BRANCH = "def f(x):\n    y = x.sin()\n    if y.sum() > 0:\n        y = y * 2\n    return (y @ y).exp()\n"
WHERE = "def f(x):\n    y = x.sin()\n    y = torch.where(y.sum() > 0, y * 2, y)\n    return (y @ y).exp()\n"


@pytest.fixture
def explained(tmp_path):
    def explain(source, size=4, **options):
        path = tmp_path / f"model{len(list(tmp_path.iterdir()))}.py"
        path.write_text(f"import torch\n{source}")
        report = lab.explain(runpy.run_path(str(path))["f"], **options)(torch.ones(size, size))
        assert report.errors == [] and report.kernels
        return report

    return explain


def with_time(report, median_us, spread_us):
    timed = lab.Report(copy.deepcopy(report._document))
    indices = [index for index, segment in enumerate(timed._document.segments) if segment.graph]
    timed._document.timing.measurements = [
        Measurement(i, "compiled", "", "graph", median_us, spread_us) for i in indices
    ]
    return timed


def test_an_edit_shows_the_break_and_the_kernels_that_went_and_came(explained):
    before, after = explained(BRANCH), explained(WHERE)
    changes = lab.diff(before, after)
    assert changes and changes.breaks_removed == before.breaks and changes.breaks_added == []
    assert changes.kernels_added == after.kernels[:1] and changes.kernels_removed == before.kernels[:2]
    assert (changes.figures["Graphs"].first, changes.figures["Graphs"].second) == (2, 1)
    assert changes.figures["Run time"].change == "unmeasured"
    lines = {line.text: line for line in changes._comparison.lines}
    assert lines["y = torch.where(y.sum() > 0, y * 2, y)"].was == "if y.sum() > 0:" and lines["y = y * 2"].removed
    assert not any(item.change for side in lines["return (y @ y).exp()"].sides for item in side.items)
    assert "1 graph break went" in repr(changes) and lab.diff(after, before).breaks_added == before.breaks


@pytest.mark.parametrize("target", [None, "sm_90"])
def test_new_names_comments_and_line_numbers_are_no_difference(explained, target):
    moved = "# A comment.\n\n" + BRANCH.replace("(x)", "(data)").replace("x.sin()", "data.sin()  # Here too.")
    renamed = moved.replace("return (y @ y).exp()", "product = y @ y\n    return product.exp()")
    before, after = explained(BRANCH, 16, target=target), explained(renamed, 16, target=target)
    assert [kernel.source for kernel in before.kernels] != [kernel.source for kernel in after.kernels]
    assert not lab.diff(before, after) and "The same graph breaks and kernels" in repr(lab.diff(before, after))
    prints = [[fingerprint(kernel) for kernel in report._document.kernels] for report in (before, after)]
    assert prints[0] == prints[1] and len(set(prints[0])) == len(prints[0])


@pytest.mark.parametrize(("old", "new"), [("* 2", "* 3"), ("* 2", "+ 2"), ("sin", "cos"), ("> 0", "> -1")])
def test_another_constant_or_operation_is_a_difference(explained, old, new):
    changes = lab.diff(explained(WHERE), explained(WHERE.replace(old, new)))
    assert len(changes.kernels_added) == len(changes.kernels_removed) == 1


def test_a_new_shape_changes_the_bytes(explained):
    before, after = explained(WHERE, 4), explained(WHERE, 8)
    for report in (before, after):
        report.measure(60)
    moved = lab.diff(before, after).figures["Bytes moved"]
    assert moved.change == "more" and moved.second > 3 * moved.first


@pytest.mark.parametrize(
    ("median", "spread", "change", "words"),
    [
        (103, 0, "noise", "noise"),
        (130, 80, "noise", "noise"),
        (50, 2, "less", "2.0. as fast"),
        (300, 2, "more", "3.0. as long"),
    ],
)
def test_a_change_within_the_noise_is_called_that(explained, median, spread, change, words):
    changes = lab.diff(with_time(explained(WHERE), 100, 2), with_time(explained(WHERE, 8), median, spread))
    assert changes.figures["Run time"].change == change and re.search(words, changes._comparison.headline)


@pytest.mark.parametrize(("ours", "words"), [(50, "run 2.0. as fast as"), (200, "take 2.0. as long as")])
def test_a_loss_to_the_other_engine_is_said_as_plainly_as_a_win(explained, ours, words):
    report = explained(WHERE)
    theirs = with_time(report, 100, 1)
    theirs._document.engine = "torch"
    headline = lab.diff(with_time(report, ours, 1), theirs)._comparison.headline
    assert re.match(f"Compiler Lab's graphs {words} torch.compile's", headline)


def test_the_command_compares_saved_reports(explained, tmp_path, capsys):
    a, b, page = (str(tmp_path / name) for name in ("a.json", "b.html", "changes.html"))
    explained(BRANCH).save(a)
    explained(WHERE, mode="reduce-overhead").save(b)
    assert main(["diff", a, b, "-o", page]) == 0
    printed = capsys.readouterr().out
    assert "went  break This branch" in printed and "`mode` was default, and is reduce-overhead" in printed
    assert lab.load(page)._document.comparison.headline in printed
    (tmp_path / "broken.json").write_text("{")
    for name, message in (("broken.json", "not valid JSON"), ("absent.json", "No such file")):
        with pytest.raises(SystemExit) as leaving:
            main(["diff", a, str(tmp_path / name)])
        assert leaving.value.code == 2 and message in capsys.readouterr().err
    with pytest.raises(TypeError, match="two reports"):
        lab.diff(a, 3)


def test_a_reason_that_quotes_the_environment_is_censored_wherever_it_is_repeated(explained, monkeypatch, tmp_path):
    monkeypatch.setenv("API_TOKEN", "hunter2-hunter2")
    before = explained(BRANCH)
    before.breaks[0].reason = "It was hunter2-hunter2."
    before.measure(0)
    assert "hunter2" in before._document.verdict.advice[0].text
    lab.diff(before, explained(WHERE)).save(tmp_path / "changes.json")
    for saved in (before.to_json(), (tmp_path / "changes.json").read_text()):
        assert "It was <string 1>" in saved and "hunter2" not in saved


def test_no_speed_is_claimed_where_threads_are_kept_waiting(explained, monkeypatch):
    monkeypatch.setattr("torch.get_num_threads", lambda: 2)
    monkeypatch.setattr("compiler_lab.timing.replay.sample", lambda *args, **kwargs: (8000.0, 0.0))
    late = explained(WHERE)
    late.measure(60)
    assert "too noisy to compare" in repr(late) and "kept waiting" in repr(late)
    assert lab.diff(with_time(explained(WHERE, 8), 10, 0), late).figures["Run time"].change == "noise"
