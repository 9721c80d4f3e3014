"""Seeing a kernel's schedule and turning it: the picture is of the code, and what is kept is what runs."""

import dataclasses
import math
from collections import Counter

import pytest
import torch

import compiler_lab as lab
from compiler_lab.notebook.workbench import editing, knobs, trial
from compiler_lab.notebook.workbench.turning import Turning
from compiler_lab.tile.schedule import Schedule


@pytest.fixture(autouse=True)
def trials_in_this_process(monkeypatch):
    run = lambda folder: trial.trial(*torch.load(folder / "trial.pt", weights_only=False))  # noqa: E731
    monkeypatch.setattr(editing, "_in_another_process", run)
    monkeypatch.setattr(trial, "_MOST_ROUNDS", 1)


def turning(function, *inputs, language, **arguments):
    report = lab.explain(function, target="sm_90" if language == "triton" else None, **arguments)(*inputs)
    compiled = report._segments[0].compiled
    assert report.errors == []
    return Turning(compiled, [kernel for kernel in compiled.kernels if kernel.language == language][-1], {})


def parts(picture):
    return {(each["name"], each["writes"]): each["ranges"] for each in picture["operands"]}


def which(report, index=-1):
    return {
        "segment": len(report.graphs) - 1,
        "name": report.kernels[index].name,
        "language": report.kernels[index].language,
    }


def test_a_program_reads_its_rows_and_all_of_a_weight():
    def f(x, w):
        y = (x * w).sum(1)
        return y

    found = turning(f, torch.ones(30, 100), torch.ones(100), language="triton")
    picture = found.picture({"blocks": "4, 32"}, 2)
    assert picture["programs"] == 8 and not picture["partial"]
    assert parts(picture) == {("x", False): [(8, 12), (0, 100)], ("w", False): [(0, 100)], ("y", True): [(8, 12)]}
    assert picture["operands"][0]["boxes"] == [(8, 0, 4, 100)]
    assert parts(found.picture({"blocks": "4, 32"}, 7))["x", False] == [(28, 30), (0, 100)]


def attention(hides):
    def f(q, k, v, *given):
        at = torch.arange(1024)
        scores = (q @ k.mT).tanh().masked_fill(hides(at[:, None] - at, *given), -math.inf)
        return scores.softmax(-1) @ v

    return f


@pytest.mark.parametrize(("block", "depth"), [(32, 128), (128, 64)])
@pytest.mark.parametrize("hides", [lambda behind: behind < 0, lambda behind: (behind < 0) | (behind > 200)])
def test_the_blocks_that_attention_skips_are_those_that_its_mask_hides(hides, block, depth):
    inputs = torch.ones(3, 8, 1024, 64, dtype=torch.bfloat16).unbind()
    found = turning(attention(hides), *inputs, language="triton")
    form, at = {"blocks": f"{block}, 64", "depth": str(depth)}, torch.arange(1024)
    visible = (~hides(at[:, None] - at)).view(-1, block, 1024 // depth, depth).any(3).any(1)
    picture, drawn = found.picture(form, len(visible) + 5), torch.zeros_like(visible)
    for top, left, height, width in picture["blocks"]["boxes"]:
        drawn[top : top + height, left : left + width] = True
    assert torch.equal(drawn, visible) and picture["blocks"]["computed"] == visible.sum()
    first, count = int(visible[5].int().argmax()), int(visible[5].sum())
    assert picture["blocks"]["chosen"] == [(5, first, 1, count)]
    assert parts(picture)["k", False] == [(1, 2), (first * depth, (first + count) * depth), (0, 64)]
    assert found.picture(form | {"skips": "False"}, 0)["blocks"] is None


def test_blocks_that_a_masks_values_decide_are_not_drawn():
    inputs = *torch.ones(3, 8, 1024, 64, dtype=torch.bfloat16), torch.eye(1024) == 0
    found = turning(attention(lambda _, mask: mask), *inputs, language="triton")
    assert not found.picture({}, 0)["blocks"]["known"]


def test_every_knob_has_a_tooltip():
    assert knobs.ABOUT.keys() == knobs.TYPES.keys()


@pytest.mark.parametrize("language", ["cpp", "triton"])
def test_a_transposed_operand_is_read_the_other_way_round(language):
    def f(a, b):
        y = a + b.t()
        return y

    found = turning(f, torch.ones(96, 160), torch.ones(160, 96), language=language)
    assert parts(found.picture({"blocks": "32, 64", "threads_from": "0"}, 5)) == {
        ("a", False): [(32, 64), (128, 160)],
        ("b", False): [(128, 160), (32, 64)],
        ("y", True): [(32, 64), (128, 160)],
    }


@pytest.mark.parametrize("language", ["cpp", "triton"])
def test_a_lookup_is_not_drawn_as_if_it_were_known(language):
    picture = turning(lambda x, at: x[at] + 1, torch.ones(9, 8), torch.tensor([3, 1]), language=language).picture({}, 0)
    assert {each["name"] for each in picture["operands"] if not each["known"]} == {"x"}


PROGRAMS = {
    "softmax": (lambda x: x.softmax(-1), (6, 70)),
    "columns": (lambda x: x.sum(0), (9, 70)),
    "padded": (lambda x: torch.nn.functional.pad(x, (2, 3)).exp(), (5, 33)),
    "permuted": (lambda x: x.permute(2, 0, 1).contiguous(), (3, 20, 24)),
    "scan": (lambda x: x.cumsum(-1), (4, 50)),
    "odd rows": (lambda x: x.logsumexp(-1), (8, 17001)),
}


@pytest.mark.parametrize("language", ["cpp", "triton"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_under_any_schedule_the_programs_write_each_element_once(name, language):
    function, shape = PROGRAMS[name]
    found = turning(function, torch.ones(shape), language=language)
    for schedule in found.nearby(found.schedule({"threads_from": "0"}))[:5]:
        form, written, sizes = knobs.spelled(schedule), Counter(), {}
        for number in range(found.picture(form, 0)["programs"]):
            for each in (each for each in found.picture(form, number)["operands"] if each["writes"]):
                written[each["name"]] += each["elements"]
                sizes[each["name"]] = math.prod(each["shape"])
        assert written == sizes != {}, schedule


def test_the_knobs_are_those_that_change_this_kernel():
    def names(language):
        shown = turning(lambda x: x.softmax(-1), torch.ones(64, 128), language=language).describe(None)
        assert shown["form"].keys() == {field.name for field in dataclasses.fields(Schedule)}
        return {knob["name"] for knob in shown["knobs"]}

    on_a_cpu, on_a_gpu = names("cpp"), names("triton")
    assert {"remembered", "sums", "threads_from"} <= on_a_cpu - on_a_gpu and {"warps"} <= on_a_gpu - on_a_cpu


def test_a_cut_gives_the_tile_a_second_side():
    found = turning(lambda x, b: x + b, torch.ones(64, 128), torch.ones(128), language="triton")
    assert found.describe({"cut": "1"}, "cut")["form"]["blocks"].count(",") == 1


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({"blocks": "3, 128"}, "powers of two"),
        ({"blocks": "4"}, "2 sides"),
        ({"blocks": "4, -1"}, "whole number for each side"),
        ({"warps": ""}, "whole number"),
        ({"warps": "9" * 5000}, "whole number"),
        ({"loads": "sideways"}, "one of plain"),
    ],
)
def test_a_schedule_that_cannot_run_says_why(form, message):
    with pytest.raises(ValueError, match=message):
        turning(lambda x: x.sum(1), torch.ones(8, 128), language="triton").describe(form)


def test_candidates_are_estimated_until_a_search_has_timed_them():
    found = turning(lambda x: x.softmax(-1), torch.ones(64, 1024), language="triton")
    first, *others = found.describe(None)["candidates"]
    assert (first["label"], first["share"]) == ("as generated", 1) and others and "median_us" not in others[0]
    found._tiled.times = {found.schedule(None): 10.0, found.schedule(others[0]["form"]): 15.0}
    assert [(x["share"], x["median_us"]) for x in found.describe(None)["candidates"]] == [(1, 10), (1.5, 15)]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_schedule_is_checked_timed_kept_and_reverted(notebook, device):
    notebook.names.update(x=torch.randn(96, 160, device=device), z=torch.randn(160, 96, device=device))
    report = notebook.compile("y = x + z.t()")
    kernel, source, form = which(report), report.kernels[0].source, {"blocks": "16, 32"}
    shown = notebook.ask("schedule", form=form, **kernel)
    assert {"added", "removed", ""} == {line["mark"] for line in shown["lines"]}
    with pytest.raises(ValueError, match="Run this edit first"):
        notebook.ask("keep schedule", form=form, **kernel)
    [result] = notebook.ask("try schedule", form=form, **kernel).result()
    assert result["right"] and result["share"] == result["median_us"] / result["original_us"] > 0
    notebook.ask("keep schedule", form=form, **kernel)

    lab.reset()
    report = notebook.compile("y = x + z.t()")
    assert all(line["text"] in report.kernels[0].source for line in shown["lines"] if line["mark"] == "added")
    assert "your schedule" in report.notes[0] and notebook.ask("schedule", **kernel)["label"] == "blocks 16 by 32"
    assert torch.equal(notebook.names["y"], notebook.names["x"] + notebook.names["z"].t())
    notebook.ask("keep", edit=None, **kernel)
    assert report.kernels[0].source == source and notebook.ask("schedule", **kernel)["label"] == "as generated"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_search_checks_every_neighbour_at_the_latest_sizes(notebook, device):
    for rows in (4, 6, 40):
        notebook.names["x"] = torch.randn(rows, 64, device=device)
        kernel = which(notebook.compile("y = x.softmax(-1)"))
    results = notebook.ask("try schedule", form={}, nearby=True, **kernel).result()
    assert len({result["label"] for result in results}) == len(results) > 2 and all(x["right"] for x in results)
    assert notebook.ask("tiles", form={}, number=0, **kernel)["operands"][0]["shape"] == [40, 64]


def test_a_knob_that_needs_another_moved_moves_it():
    found = turning(lambda x: x.softmax(-1), torch.ones(256, 4096), language="cpp")
    assert found.describe(None)["form"]["remembered"] != "0"
    assert found.describe({"blocks": "64, 0"}, "blocks")["form"]["remembered"] == "0"


@pytest.mark.parametrize("trains", [False, True])
def test_without_fusion_the_same_operations_are_more_kernels(notebook, trains):
    notebook.run(f"x, z = torch.ones(64, requires_grad={trains}), torch.ones(6, 6)")
    report = notebook.compile("y = (x * 3).sin() + 1\nu = (z @ z).exp()" + "\ny.sum().backward()" * trains)
    kernel = {"segment": 0, "name": next(x.name for x in report.kernels if "sin" in x.name), "language": "cpp"}
    before = notebook.names["x"].grad.clone() if trains else None
    assert [(rule["name"], rule["on"]) for rule in notebook.ask("rules", **kernel)][:1] == [("fusion", True)]
    answer = notebook.ask("try rules", off=["fusion"], **kernel)
    assert answer["right"] and answer["median_us"] > 0 and answer["kernels"][0] == 1 and answer["kernels"][1] >= 3
    text = "\n".join(line["text"] for line in answer["lines"] if line["mark"] != "removed")
    assert "// y = (x * 3).sin() + 1" in text and "exp" not in text
    assert torch.equal(notebook.names["x"].grad, before) if trains else notebook.names["x"].grad is None
    with pytest.raises(ValueError, match="valid rules"):
        notebook.ask("try rules", off=["fusoin"], **kernel)


def test_a_split_can_be_undone_for_an_absent_gpu(notebook):
    notebook.run("x = torch.ones(2, 1 << 19)")
    kernel = which(notebook.compile("y = x.sum(1)", "--no-timing --target sm_90"))
    assert "split-reduction" in [rule["name"] for rule in notebook.ask("rules", **kernel)]
    answer = notebook.ask("try rules", off=["split-reduction"], **kernel)
    assert answer["kernels"] == [2, 1] and "median_us" not in answer
