"""`lab.check` finds a fault that is planted in each stage, and finds none where there is none."""

import inspect
import runpy
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import compiler_lab as lab
from compiler_lab.api import compile_with
from compiler_lab.capture.history import History
from compiler_lab.checking import check_graph, entry, stages
from compiler_lab.codegen import cpp
from compiler_lab.options import Options
from compiler_lab.pipeline import passes
from compiler_lab.plan import instructions
from compiler_lab.prims.builder import PRIMS
from compiler_lab.simplify import simplify
from tests.operators import fuzz

aten = torch.ops.aten


def model(x, w, scale):
    hidden = (x @ w).relu()
    wave = hidden.sin()
    scaled = wave * scale.expand_as(wave).exp()
    total = scaled.sum(-1)
    return total + 1


def inputs(requires_grad=False, device="cpu"):
    return [torch.randn(shape, device=device, requires_grad=requires_grad) for shape in ((6, 5), (5, 40), (40,))]


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(n for n, line in enumerate(lines) if text in line)


@contextmanager
def after_pass(name, spoil):
    """`spoil` is given what the pass has made."""

    def planted(pass_):
        def run(artifact, job):
            spoil(made := pass_.run(artifact, job))
            return made

        return replace(pass_, run=run) if pass_.name == name else pass_

    with mock.patch.object(passes, "PASSES", tuple(map(planted, passes.PASSES))):
        yield


def swap(old, new, part=None):
    def spoil(made):
        for node in (getattr(made, part) if part else made).nodes:
            node.op = new if node.op is old else node.op

    return spoil


def cos_for_sin(values):
    for value in values:
        if getattr(value, "detail", None) is PRIMS["sin"]:
            value.detail = PRIMS["cos"]


def wrong_scalars(loops):
    cos_for_sin(scalar for loop in loops.of_group.values() for scalar in loop.scalars)


def wrong_tiles(tiles):
    cos_for_sin(statement for tiled in tiles.of_nest.values() for statement in tiled.program.statements())


def wrong_hoist():
    def rewrite(op, target, *operands):
        return simplify._before_broadcast(PRIMS["tanh"] if op is PRIMS["exp"] else op, target, *operands)

    rules = [replace(x, rewrite=rewrite) if x.rewrite is simplify._before_broadcast else x for x in simplify.RULES]
    return mock.patch.object(simplify, "RULES", rules)


def wrong_spelling(old, new):
    def print_cpp(*arguments):
        helpers, lines = cpp.print_cpp(*arguments)
        return helpers, [replace(line, text=line.text.replace(old, new)) for line in lines]

    return mock.patch("compiler_lab.codegen.generate.print_cpp", print_cpp)


# The fault, then the stage, the phase and the line that must be named.
FAULTS = {
    "aten": (lambda: after_pass("aten", swap(aten.sin.default, aten.cos.default)), "aten", "forward", "wave ="),
    "prims": (lambda: after_pass("prims", swap(PRIMS["sin"], PRIMS["tanh"])), "prims", "forward", "wave ="),
    "prims backward": (lambda: after_pass("prims", swap(PRIMS["cos"], PRIMS["sin"])), "prims", "backward", "wave ="),
    "simplify": (wrong_hoist, "simplify", "forward", "scaled ="),
    "partition": (
        lambda: after_pass("partition", swap(PRIMS["cos"], PRIMS["sin"], "backward")),
        "partition",
        "backward",
        "wave =",
    ),
    "loops": (lambda: after_pass("loops", wrong_scalars), "kernel", "forward", "wave ="),
    "tiles": (lambda: after_pass("tiles", wrong_tiles), "kernel", "forward", "wave ="),
    "kernel": (lambda: wrong_spelling("] += ", "] -= "), "kernel", "forward", "total ="),
    "kernel backward": (lambda: wrong_spelling("* cosf(", "* -cosf("), "kernel", "backward", "wave ="),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_named_and_reproduced(fault, tmp_path):
    plant, stage, phase, text = FAULTS[fault]
    arguments = inputs(requires_grad=phase == "backward")
    with plant():
        found = lab.check(model)(*arguments)
        assert (found.kind, found.stage, found.phase) == ("disagreement", stage, phase), found
        assert (found.filename, found.line) == (__file__, line_of(model, text)), found
        assert bool(found.kernel) == (stage == "kernel")
        torch.testing.assert_close(found.result, model(*arguments))
        found.save(tmp_path / "script.py")
        assert "matmul" not in found.script and "relu" not in found.script and "values=[" not in found.script
        with pytest.raises(SystemExit, match="1"):
            runpy.run_path(str(tmp_path / "script.py"))
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(tmp_path / "script.py"))


def test_a_fault_between_kernels_is_the_plans():
    def forgetful(self, position_of=instructions._Memory._write_inputs_in_place):
        self.fused.write_backs.clear()

    def update(x):
        x += x.sum()
        return x * 2

    with mock.patch.object(instructions._Memory, "_write_inputs_in_place", forgetful):
        found = lab.check(update)(torch.randn(8))
    assert (found.stage, found.kernel) == ("plan", None) and "the new value of x" in found.reason


def test_a_users_decomposition_and_back_end_are_checked():
    lab.register_decomposition(aten.sin.default, lambda x: x - x**3 / 6)
    try:
        found = lab.check(model)(*inputs())
    finally:
        lab.register_decomposition(aten.sin.default, None)
    assert (found.stage, found.line) == ("prims", line_of(model, "wave ="))
    found = lab.check(model, backend=lambda graph, _: lambda *xs: [y + 1 for y in graph(*xs)])(*inputs())
    assert (found.stage, found.script) == ("backend", None) and "register_backend" in found.reason


def risky(x):
    hidden = torch.where(x > 0, x.log(), 0)  # Its NaN goes no further.
    lab.graph_break()
    roots = (hidden - 0.25).sqrt()
    return (roots * 2).sum()


@pytest.mark.parametrize("backend", ["lab", "eager"])
def test_the_first_nan_that_gets_out(backend, tmp_path):
    found = lab.check(risky, backend=backend)(torch.tensor([-1.0, 2.0, 3.0]))
    assert (found.kind, found.phase, found.line) == ("nan", "forward", line_of(risky, "roots ="))
    assert ("sqrt" in (found.kernel or "")) == (backend == "lab") and found.result.isnan()
    assert "roots = (hidden" in str(found) and "sum" not in found.script.split("def tensor")[0]


def test_a_nan_in_the_backward_needs_the_values(tmp_path):
    def length(x):
        squares = (x * x).sum(-1)
        return squares.sqrt().mean()

    x = torch.randn(40, 3).index_fill(0, torch.tensor(17), 0).requires_grad_()
    found = lab.check(length)(x)
    assert (found.kind, found.phase, found.line) == ("nan", "backward", line_of(length, "squares ="))
    assert found.kernel.startswith("backward_") and x.grad is None
    found.save(tmp_path / "script.py")
    with pytest.raises(SystemExit, match="1"):
        runpy.run_path(str(tmp_path / "script.py"))


def test_a_nan_that_was_handed_in():
    found = lab.check(lambda x, y: x + y)(torch.ones(2), torch.tensor([1, torch.nan]))
    assert found.kind == "nan" and found.reason.startswith("y already holds NaN")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_rounding_is_no_fault_and_the_program_runs_once(dtype, device):
    """The bias before a batch norm has a gradient of pure rounding error."""
    net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.3), nn.Flatten()).to(device)
    x, target, calls = torch.randn(4, 3, 8, 8, device=device), torch.randint(10, (4,), device=device), []

    def loss(x):
        calls.append(1)
        with torch.autocast(device, torch.bfloat16, enabled=dtype == torch.bfloat16):
            logits = net(x)
        return F.cross_entropy(logits.float(), target), logits

    torch.manual_seed(1)
    found = lab.check(loss)(x)
    assert found.ok and "1 call of a graph" in str(found), found
    assert calls == [1] and net[1].num_batches_tracked == 1 and net[0].weight.grad is None
    torch.manual_seed(1)
    torch.testing.assert_close(found.result, lab.compile(loss)(x))
    with pytest.raises(ValueError, match="found nothing"):
        found.save("unused.py")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seeds", [range(25), pytest.param(range(25, 600), marks=pytest.mark.slow)], ids=str)
def test_random_programs_show_no_disagreement(seeds):
    for program in map(fuzz.generate, seeds):
        found = lab.check(program.function(), dynamic=program.dynamic)(*program.inputs(program.sizes[0]))
        assert found.kind in (None, "nan"), f"{program.seed}: {found}"


@pytest.mark.filterwarnings("ignore")
def test_sound_kernels_are_never_blamed():
    """Whatever a program does with memory, a fault that lies after its kernels is not laid at their door."""
    real, blamed = stages.Call._run_under_autograd, []

    def spoiled(call, run):
        outcome = real(call, run)
        return dict.fromkeys(outcome) if run == call.compiled.run and call.compiled.executable else outcome

    with mock.patch.object(stages.Call, "_run_under_autograd", spoiled):
        for program in map(fuzz.generate, range(25)):
            settings = {"dynamic": program.dynamic}
            found = entry._examine(program.function(), settings, program.inputs(program.sizes[0]))
            blamed += [found.stage] if found and found.kind != "nan" else []
    assert set(blamed) == {"plan"} and len(blamed) > 15


@pytest.mark.filterwarnings("ignore:A backward ran eagerly")  # The planted fault also spoils its count of the mask.
def test_sizes_that_depend_on_data():
    def selected(x):
        rows = x[x[:, 0] > 0]
        return rows.sin().sum(-1) * (x > 0).sum().item()

    x = torch.randn(30, 40, requires_grad=True)
    assert lab.check(selected)(x).ok and lab.check(selected)(-x.abs()).ok
    with FAULTS["kernel"][0]():
        found = lab.check(selected)(x)
    assert found.stage == "kernel" and found.script, found


def test_the_programs_own_error_is_raised():
    with pytest.raises(IndexError):
        lab.check(lambda x, i: x[i] * 2)(torch.ones(3), torch.tensor([5]))
    with pytest.raises(TypeError, match=r"check\(model\)\(x\)"):
        lab.check(torch.ones(3))
    assert "nothing was checked" in str(lab.check(lambda: 1)())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_recorded_graph_is_checked_in_its_own_modes(device):
    history = History(keep_inputs=True)
    with after_pass("prims", swap(PRIMS["sin"], PRIMS["tanh"])):
        with torch.no_grad():
            compile_with(model, Options(), history)(*inputs(True, device))
        (segment,) = history.segments
        found = check_graph(segment.fx, segment.compiled, segment.inputs, Options(), may_hold_values=False)
    assert found.stage == "prims" and "fx:sin" in found.ids and "no_grad" in found.script


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_large_mask_hides_no_fault(dtype):
    def scores(s, mask):
        return (s * 0.125).masked_fill(mask, torch.finfo(dtype).min)

    arguments = torch.randn(32, 32, dtype=dtype), torch.rand(32, 32) < 0.9
    assert lab.check(scores)(*arguments).ok
    with wrong_spelling("0.125f", "0.15f"):
        assert lab.check(scores)(*arguments).stage == "kernel"
