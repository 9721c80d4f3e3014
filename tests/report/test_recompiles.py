"""A recompile's causes are what really changed, all of them, and each remedy can work."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import compiler_lab as lab

X = torch.ones(4, 6)


def last_recompile(f, *calls, engine="lab", **options):
    torch._dynamo.reset()
    with lab.watch() as watched:
        fast = (lab if engine == "lab" else torch).compile(f, backend="eager", **options)
        for arguments in calls:
            fast(*arguments)
    report = lab.report_of(fast) if engine == "lab" else watched
    assert report.errors == [] and len(report.graphs) == len(calls)
    return report.recompiles[-1]


def kinds(recompile):
    return [change.kind for change in recompile.changes]


@pytest.mark.parametrize("engine", ["lab", "torch"])
@pytest.mark.parametrize(
    ("name", "old", "new", "kind"),
    [
        ("mode", "inference", "train", "value"),
        ("op", "resize", "crop", "value"),
        ("dtype", "requires_grad", "stride", "value"),
        ("training", True, False, "value"),
        ("kernel_size", 2, 3, "number"),
        ("length", 2, 3, "number"),
    ],
)
def test_a_name_or_a_value_does_not_decide_the_cause(define, engine, name, old, new, kind):
    use = f"F.max_pool1d(x, {name})" if kind == "number" else f"x + ({name} == {old!r})"
    recompile = last_recompile(define(f"def f(x, {name}): return {use}")["f"], (X, old), (X, new), engine=engine)
    assert kinds(recompile) == [kind] and recompile.cause.startswith("A Python")
    assert "dynamic" not in recompile.remedy
    assert "as a tensor" not in recompile.remedy or (engine, kind) == ("torch", "number")


@pytest.mark.parametrize("seed", range(12))
def test_every_change_is_listed_and_no_other(seed):
    module = nn.Dropout(0.0)
    first = {"x": X, "y": X + 1, "z": X + 2, "w": X + 3, "tag": "a", "items": [1], "k": 2, "extra": None}
    edits = {
        "size": ("x", torch.ones(5, 7)),
        "dtype": ("y", X.double()),
        "layout": ("z", torch.ones(6, 4).t()),
        "gradient": ("w", X.clone().requires_grad_()),
        "value": ("tag", "b"),
        "container": ("items", [1, 2]),
        "number": ("k", 3),
        "type": ("extra", X + 4),
    }

    def f(x, y, z, w, tag, items, k, extra):
        return module(x), y + len(items), F.max_pool1d(z, k), w * (tag == "a") + (extra is None)

    chosen = random.Random(seed).sample([*edits, "training", "mode"], 1 + seed % 4)
    fast = lab.compile(f, backend="eager")
    fast(**first)
    module.train("training" not in chosen)
    with torch.set_grad_enabled("mode" not in chosen):
        fast(**first | dict(edits[kind] for kind in chosen if kind in edits))
    [recompile] = lab.report_of(fast).recompiles
    assert sorted(kinds(recompile)) == sorted(chosen)
    assert all(change.reason in recompile.reason and change.remedy in recompile.remedy for change in recompile.changes)


SIZED = {
    "any size": lambda x: x * 2,
    "a branch": lambda x: x * 2 if x.shape[0] > 5 else x * 3,
    "a loop": lambda x: sum(x[n] for n in range(x.shape[0])),
}


@pytest.mark.parametrize("name", SIZED)
@pytest.mark.parametrize("dynamic", [None, True, False])
@pytest.mark.parametrize("rows", [(4, 8), (1, 8), (8, 1)])
def test_dynamic_is_advised_exactly_when_it_would_have_saved_the_compile(name, dynamic, rows):
    def recompiles(dynamic):
        fast = lab.compile(SIZED[name], backend="eager", dynamic=dynamic)
        for count in rows:
            fast(torch.ones(count, 3))
        return lab.report_of(fast).recompiles

    advised = any("dynamic=True" in recompile.remedy for recompile in recompiles(dynamic))
    assert advised == (dynamic is None and not recompiles(True))


def test_torch_compile_is_not_told_to_use_dynamic_when_it_does():
    calls = (torch.ones(4, 3),), (torch.ones(8, 3),)
    assert "dynamic=True" in last_recompile(SIZED["any size"], *calls, engine="torch").remedy
    recompile = last_recompile(SIZED["a branch"], *calls, engine="torch", dynamic=True)
    assert kinds(recompile) == ["size"] and "dynamic" not in recompile.remedy


def test_a_number_that_has_become_a_variable_is_said_to_need_no_more_compiles():
    assert "will reuse it" in last_recompile(lambda x, scale: x * scale, (X, 0.5), (X, 0.25)).remedy
    assert "will reuse it" not in last_recompile(lambda x, k: F.max_pool1d(x, k), (X, 2), (X, 3)).remedy


def test_a_change_to_every_weight_is_summed_up():
    model = nn.Sequential(*(nn.Linear(6, 6) for _ in range(8)))
    fast = lab.compile(model, backend="eager")
    fast(X), model.double(), fast(X.double())
    [recompile] = lab.report_of(fast).recompiles
    assert kinds(recompile) == ["dtype"] * 3 and recompile.reason.endswith("and 14 more of the same kinds")


@pytest.mark.parametrize(
    ("kind", "changed"),
    [
        ("size", {"x": torch.ones(5, 6)}),
        ("rank", {"x": torch.ones(4, 6, 1)}),
        ("layout", {"x": torch.ones(6, 4).t()}),
        ("dtype", {"x": X.double()}),
        ("gradient", {"x": X.clone().requires_grad_()}),
        ("container", {"items": [1, 2]}),
        ("type", {"extra": 1}),
    ],
)
def test_dynamo_still_words_a_failed_guard_as_we_read_it(kind, changed):
    first = {"x": X, "items": [1], "extra": None}
    calls = first.values(), (first | changed).values()
    assert kinds(last_recompile(lambda x, items, extra: x + len(items) + (extra is None), *calls, engine="torch")) == [
        kind
    ]
