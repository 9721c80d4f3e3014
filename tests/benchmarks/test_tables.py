"""The manual's tables are those that the results files give."""

import re
from dataclasses import replace

import pytest

from benchmarks import results, tables
from benchmarks.results import Figure, Run

OLD = Run("cuda", "aaaaaaa", "2026-01-01", "Card A", "torch 2")
NEW = Run("cuda", "bbbbbbb", "2026-02-02", "Card B", "torch 3")


def step(name, rival, ours, theirs, run=OLD, measure="milliseconds"):
    return Figure(name, measure, rival, ours, theirs, run)


def table(name, *figures):
    return tables.TABLES[name]({"cuda": results.merged([], figures), "cpu": []})[1:]


@pytest.mark.parametrize("page", tables.PAGES, ids=lambda page: page.name)
def test_no_table_is_stale(page):
    text = page.read_text(encoding="utf-8")
    assert tables.TABLE.search(text)
    assert text == tables.filled(text, tables.read_all()), "Run: python -m benchmarks.tables"


def test_every_table_is_shown_once_and_follows_the_results():
    text = "".join(page.read_text(encoding="utf-8") for page in tables.PAGES)
    assert sorted(found[2] for found in tables.TABLE.finditer(text)) == sorted(tables.TABLES)
    everything = tables.read_all()
    slower = {
        device: [replace(f, ours=f.ours * 2, run=NEW) for f in figures if not isinstance(f.ours, str)]
        for device, figures in everything.items()
    }
    assert [name for name, rows in tables.TABLES.items() if rows(slower) == rows(everything)] == []


def test_the_page_is_short():
    text = (results.ROOT / "docs" / "performance.md").read_text(encoding="utf-8")
    assert len(re.sub(r"^(\||<!--).*", "", text, flags=re.MULTILINE).split()) <= 900


def test_each_speed_up_uses_our_time_from_its_own_run():
    figures = [
        step("k/a", "eager", 2.0, 8.0),
        step("k/a", "torch default", 2.0, 3.0),
        step("k/a", "eager", 1.0, 5.0, NEW),
    ]
    assert table("GPU steps", *figures) == [["`k/a`", "1", "5.00", "1.50", "", ""]]
    assert [(row[0], row[-1]) for row in table("runs", *figures)] == [
        ("bbbbbbb", "`k/*` beside eager"),
        ("aaaaaaa", "`k/*` beside their `default`"),
    ]


def test_a_mean_takes_their_faster_mode_and_says_what_it_lacks():
    figures = [step(f"k/{name}", "eager", 1.0, 4.0) for name in "abc"]
    figures += [step("k/a", "torch default", 1.0, 2.0), step("k/a", "torch reduce-overhead", 1.0, 3.0)]
    figures += [step("k/b", "torch default", 1.0, "crashed"), step("k/b", "torch reduce-overhead", 1.0, 8.0)]
    figures += [step("k/c", "torch default", 1.0, "timed out")]
    assert table("GPU means", *figures)[0][:3] == ["`k/*`", "4.00", "4.00 (2 of 3)"]
    assert table("GPU steps", *figures)[2][3] == "timed out"


def test_the_headline_is_the_untuned_programs_and_their_worst():
    figures = [step("kernel/a", "eager", 1.0, 9.0), step("seed1/0", "eager", 1.0, 7.0)]
    figures += [step("seed3/0", "eager", 2.0, 1.0), step("seed3/1", "eager", 1.0, 8.0)]
    assert [row[1] for row in table("headline", *figures)[:3]] == ["2.00", "0.50", "9.00"]


def test_a_workload_that_we_left_to_eager_is_marked():
    assert table("GPU steps", replace(step("k/a", "eager", 1.0, 1.0), kernels=0))[0][1] == "1 (no kernel generated)"


def test_a_groups_own_figure_stands_until_each_member_has_one():
    def cold(name, rival, ours, theirs):
        return step(name, rival, ours, theirs, measure="compile_seconds")

    figures = [step("k/a", "eager", 1.0, 1.0), step("k/b", "eager", 1.0, 1.0), cold("k/*", "torch default", 2.0, 10.0)]
    figures += [cold("k/a", "eager", 1.0, 0.0), cold("k/a", "torch default", 1.0, 3.0)]
    assert table("compiling", *figures)[0][2:4] == ["2", "5.00"]
    figures += [cold("k/b", "eager", 9.0, 0.0)]
    assert table("compiling", *figures)[0][2:4] == ["3", "5.00"]
    figures += [cold("k/b", "torch default", 9.0, 27.0)]
    assert table("compiling", *figures)[0][2:4] == ["3", "3.00"]


def test_only_the_last_earlier_commit_is_kept():
    last = step("k/a", "commit 222", 1.0, 3.0)
    assert results.merged([step("k/a", "commit 111", 1.0, 2.0)], [last]) == [last]


def test_a_name_cannot_break_out_of_its_cell():
    assert tables.markdown([["Name"], ["a|b\n<!-- end -->"]]).splitlines()[2] == r"| a\|b \<!-- end --> |"


def test_a_damaged_file_is_named_and_left_alone(tmp_path):
    path = tmp_path / "results.jsonl"
    results.save(path, [step("k/a", "eager", 1.0, 2.0)])
    path.write_text(damaged := path.read_text() + "<<<<<<< HEAD\n")
    with pytest.raises(SystemExit, match=r"results\.jsonl:2: this line is not a figure"):
        results.save(path, [step("k/b", "eager", 1.0, 2.0)])
    assert path.read_text() == damaged


def test_a_seed_that_two_runs_shared_is_named_in_ranges():
    figures = [step(f"seed1/{n}", "eager", 1.0, 2.0, NEW if n in (3, 5, 6) else OLD) for n in range(7)]
    assert sorted(row[-1] for row in table("runs", *figures)) == [
        "`seed1/0` to `seed1/2`, `seed1/4` beside eager",
        "`seed1/3`, `seed1/5` to `seed1/6` beside eager",
    ]
