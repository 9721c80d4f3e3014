"""Any schedule that is not refused computes the same, and the verifiers of loops and tiles catch what they should."""

import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import randn

from compiler_lab.fuse.loops import verify_loops
from compiler_lab.ir.target import Target
from compiler_lab.ir.tiles import For, Store, Update, Value
from compiler_lab.ir.verify import VerifierError
from compiler_lab.tile import proposals
from compiler_lab.tile.schedule import refusal
from compiler_lab.tile.verify import verify_tiles
from tests.support.engine import artifact, listing, rules_fired

PROGRAMS = {
    "pointwise": lambda x: x.sin() * x[:1] + x[:, :1],
    "transposed": lambda x: x[:, :24] + x[:, :24].t(),
    "softmax": lambda x: x.softmax(-1),
    "columns": lambda x: x.softmax(0) * x.amin(0),
    "scan": lambda x: x.cumsum(1) + x.sum(1, keepdim=True),
    "borders": lambda x: F.pad(x.roll(2, 1), (1, 3), value=2.0).sin().exp(),
    "borders of a sum": lambda x: (F.pad(x, (3, 1)).tanh().exp() * F.pad(x, (0, 4))).sum(1),
    "gather": lambda x: x[x[:, 0].argsort()].t()[x[0].argsort()].sum(0),
}


def varied(rng, loop, schedule, target):
    """Any other schedule that can be run."""
    while True:
        if target.language == "triton":
            changes = {
                "blocks": tuple(rng.choice([1, 4, 32, 256]) for _ in schedule.blocks),
                "warps": rng.choice([1, 4]),
            }
            changes |= {"loads": rng.choice(["plain", "aligned"]), "wide_indices": rng.random() < 0.3}
            changes |= {"stages": rng.choice([1, 2])}
        else:
            blocks = tuple(rng.choice([0, 5, 8, 16]) if loop.outer else 0 for _ in schedule.blocks)
            changes = {"blocks": blocks, "threads_from": 0, "remembered": rng.choice([0, 2])}
            changes |= {"sums": rng.choice(["float", "parts", "double"]), "lanes": rng.choice([0, 4, 16])}
            changes |= {"flipped": rng.random() < 0.5, "peels": rng.random() < 0.5, "staged": rng.random() < 0.5}
        if not refusal(loop, candidate := replace(schedule, **changes), target):
            return candidate


def proposing(monkeypatch, change):
    original = proposals.proposed

    def proposed(loop, target, *rest):
        yield change(loop, next(original(loop, target, *rest)), target)
        yield from original(loop, target, *rest)

    monkeypatch.setattr(proposals, "proposed", proposed)


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 12))])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_schedule_changes_no_result(engine, monkeypatch, name, seed):
    rng = random.Random(f"{name} {seed}")
    proposing(monkeypatch, lambda *given: varied(rng, *given))
    assert "fit-tiles" not in rules_fired(engine.check(PROGRAMS[name], randn(24, 75)))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"blocks": (3, 64)}, "powers of two"),
        ({"blocks": (1 << 12, 1 << 12)}, "at most"),
        ({"blocks": (64,)}, "2 sides"),
        ({"blocks": (2, 16), "loads": "aligned"}, "one row at a time"),
        ({"blocks": (1, 4), "loads": "aligned"}, "at least 8 elements"),
    ],
)
@pytest.mark.parametrize("engine", ["interpreter"], indirect=True)
def test_a_schedule_that_cannot_run_is_refused_and_the_next_is_used(engine, monkeypatch, change, words):
    proposing(monkeypatch, lambda loop, schedule, target: replace(schedule, **change))
    compiled = engine.check(PROGRAMS["softmax"], randn(24, 75))
    assert [words in decision.reason for decision in compiled.decisions if decision.rule == "fit-tiles"] == [True]


@pytest.mark.parametrize("engine", ["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("whole", [False, True])
def test_a_reduction_with_a_pair_of_state(engine, monkeypatch, whole):
    proposing(monkeypatch, lambda loop, schedule, target: replace(schedule, blocks=(2, 1024 if whole else 32)))
    x = randn(600, 3) * 30
    x[:40, 1] = x[:, 2] = -torch.inf
    compiled = engine.check(lambda x: F.log_softmax(x, 0), x)
    assert "online-softmax" in rules_fired(compiled) and "reduce(max_and_sum_exp" in listing(compiled, "loops")
    assert listing(compiled, "tiles").count("for start") == (0 if whole else 2)


@pytest.mark.parametrize("engine", ["interpreter"], indirect=True)
def test_the_cost_model_takes_more_rows_where_they_share_their_loads(engine, monkeypatch):
    card = replace(Target.gpu("sm_90"), processors=1, operations_rate=2.5e5)
    monkeypatch.setattr(Target, "of", lambda device: card)

    def rows(fn, **options):
        compiled = engine.check(fn, randn(16, 256), options=options)
        (tiled,) = artifact(compiled, "tiles").of_nest.values()
        assert ("estimate-tiles" in rules_fired(compiled)) == (not options)
        return tiled.schedule.blocks[0]

    def distances(x):
        return (x[:, None] - x).abs().sum(-1)

    assert rows(distances) > rows(distances, off="estimate-tiles")


def test_each_card_has_its_own_rates():
    t4, h200 = Target.gpu("sm_75"), Target.gpu("sm_90")
    assert t4.operations_per_byte > h200.operations_per_byte and t4.launch_bytes < h200.launch_bytes / 10
    assert Target.gpu("sm_121").shared_bytes < h200.shared_bytes


def first(items, **wanted):
    return next(x for x in items if all(getattr(x, name, None) == value for name, value in wanted.items()))


LOOP_FAULTS = {
    "applies": lambda loop: setattr(first(loop.scalars, kind="apply"), "dtype", torch.int8),
    "belongs": lambda loop: setattr(first(loop.scalars, kind="load"), "dtype", torch.float64),
    "before it is defined": lambda loop: loop.scalars.reverse(),
    "not of its loops": lambda loop: loop.outer.clear(),
}


@pytest.mark.parametrize("words", LOOP_FAULTS)
def test_the_verifier_of_loops(cpp, words):
    loops = artifact(cpp.check(PROGRAMS["softmax"], randn(24, 75)), "loops")
    LOOP_FAULTS[words](loops.nests[0].loop)
    with pytest.raises(VerifierError, match=words):
        verify_loops(loops)


def of_kind(program, kind):
    return next(x for x in program.statements() if isinstance(x, kind))


TILE_FAULTS = {
    "applies": lambda program: setattr(first(program.values(), op="apply", dtype=torch.float32), "dtype", torch.int8),
    "powers of two": lambda program: setattr(first(program.values(), op="lanes"), "shape", (3, 5)),
    "reduces": lambda program: setattr(first(program.values(), op="reduce"), "index", 0),
    "not defined there": lambda program: program.body.append(of_kind(program, For).body.pop()),
    "nothing binds": lambda program: setattr(first(program.values(), label="program"), "binds", None),
    "another type": lambda program: setattr(
        of_kind(program, Update), "value", Value("constant", torch.int32, (), detail=0)
    ),
    "does not fit": lambda program: setattr(of_kind(program, Store), "mask", of_kind(program, Store).value),
}


@pytest.mark.parametrize("engine", ["interpreter"], indirect=True)
@pytest.mark.parametrize("words", TILE_FAULTS)
def test_the_verifier_of_tiles(engine, monkeypatch, words):
    proposing(monkeypatch, lambda loop, schedule, target: replace(schedule, blocks=(2, 16)))
    tiles = artifact(engine.check(PROGRAMS["softmax"], randn(24, 75)), "tiles")
    TILE_FAULTS[words](next(iter(tiles.of_nest.values())).program)
    with pytest.raises(VerifierError, match=words):
        verify_tiles(tiles)
