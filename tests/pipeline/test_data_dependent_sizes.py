"""Sizes and numbers that depend on the values in tensors stay inside the graph."""

import math

import pytest
import torch
import torch.nn.functional as F

import compiler_lab as lab
from compiler_lab.api import history_of
from compiler_lab.capture.recording.sampling import Sampler
from tests.operators.compare import assert_agrees, with_gradients
from tests.support.engine import assert_same


def written_through_a_mask(x):
    x[x > 0] = x[x > 0].sqrt()
    return x + 1


def counted_after_a_write(x):
    x.sub_(0.3)
    return x[x > 0].exp()


def routed(x):
    out = torch.zeros_like(x)
    for expert in range(2):
        (rows,) = torch.where((x[:, 0] > 0) == expert)
        out.index_add_(0, rows, (x[rows] @ x[:6]).tanh() * expert)
    return out


def both_the_tensor_and_its_length(x):
    kept = x[x > 0] * 2
    return kept, len(kept), kept.numel() / x.numel()


def counted_in_python(x):
    n = (x[:, 0] > 0).sum().item()
    return x[:n].cos().sum(0) * n, torch.arange(n + 1, device=x.device) % 3, n - 1


SIZES = {
    "mask": lambda x: (x[x > 0] * 2).exp(),
    "mean": lambda x: x[x > 0].mean() + x[x < 0].max(),
    "rows": lambda x: F.softmax(x[x[:, 0] > 0] @ x[:6], -1),
    "columns": lambda x: x.t()[:, x[:, 0] > 0].cumsum(1),
    "two masks that agree": lambda x: x[x > 0] + x.sin()[x > 0],
    "two masks that differ": lambda x: torch.cat([x[x > 0], x[x > 0.5]]) * 2,
    "a mask of a selection": lambda x: (y := x[x > -1])[y < 0.5].abs(),
    "written back": lambda x: x.clone().index_put_((x > 0,), x[x > 0].sqrt()),
    "loss": lambda x: F.mse_loss(x[x[:, 0] > 0], x.cos()[x[:, 0] > 0]),
    "masked_select": lambda x: x.masked_select(x > 0).log(),
    "nonzero": lambda x: (x > 0).nonzero() + 1,
    "tuple": lambda x: x[(x > 0).nonzero(as_tuple=True)].view(-1, 1).neg(),
    "unique": lambda x: [each * 2 for each in (x * 2).long().unique(return_inverse=True, return_counts=True)],
    "bincount": lambda x: (x.abs() * 3).long().flatten().bincount() + 1,
    "repeat": lambda x: x.repeat_interleave((x[:, 0] > 0).long() + 1, 0).sin(),
    "size of a new tensor": lambda x: x.new_ones(x[x > 0].shape[0], 2) * x[0, 0],
    "int": lambda x: x.flatten()[: int((x > 0).sum()) // 2].exp(),
    "fraction": lambda x: x.flatten()[: math.ceil((x > 0).sum().item() * 0.3)].exp(),
    "index": lambda x: x[x[:, 0].argmax().item() % 7 + 2] * 2,
    **{
        each.__name__: each
        for each in (written_through_a_mask, counted_after_a_write, routed, both_the_tensor_and_its_length)
    },
    "counted_in_python": counted_in_python,
}
NUMBERS = {
    "scale": lambda x: x * x.sum().item(),
    "standardise": lambda x: (x - x.mean().item()) / (float(x.std()) + 1e-5),
    "reciprocal": lambda x: x * (1 / math.sqrt(x.square().sum().item())),
    "returned too": lambda x: (x + (s := max(x[0, 0].item(), 0.1) ** 2), s),
    "integers": lambda x: (x * 4).long() * x.max().item(),
    "half": lambda x: (x.bfloat16() * (x.abs().sum().item() * 1e3)).float() / 1e5,
    "compared": lambda x: (x > x.mean().item()).sum(),
    "bound": lambda x: x.clamp(min=x[0, 0].item()).masked_fill(x > 1, x.min().item()),
    "count": lambda x: x.sum() / ((x > 0).sum().item() / 3),
    "in place": lambda x: x.div_(x.abs().max().item()) + 1,
}
FINDERS = {"aten.nonzero", "aten.bincount", "aten.repeat_interleave.Tensor"}


def samples(device="cpu"):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(24, 6, generator=generator).to(device) for _ in range(3)]


def only_graph(fast):
    history = history_of(fast)
    (segment,) = history.segments
    assert not (history.notes + history.errors + history.breaks + segment.compiled.errors + segment.compiled.notes)
    return segment.compiled


@pytest.mark.parametrize("fn", [*SIZES.values(), *NUMBERS.values()], ids=[*SIZES, *NUMBERS])
def test_one_graph_serves_any_values(engine, fn):
    fast = lab.compile(fn, fullgraph=True)
    for x in samples():
        engine.agree(fast, fn, x)
    compiled = only_graph(fast)
    to_the_host = {"aten._to_copy"} if engine.name == "gpu" else set()  # To check an assumption about a number.
    assert compiled.executable and compiled.kernels and set(compiled.fallbacks) <= FINDERS | to_the_host


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "prims"])
def test_earlier_stages_find_sizes_too(backend):
    for fn in (SIZES["two masks that agree"], SIZES["unique"], counted_in_python, both_the_tensor_and_its_length):
        fast = lab.compile(fn, backend=backend)
        for x in samples():
            assert_same(fast(x), fn(x))
        only_graph(fast)


@pytest.mark.parametrize(
    "name", ["mask", "mean", "rows", "tuple", "two masks that agree", "int", "routed", "written back", "loss"]
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_gradients_pass_through(name, dynamic):
    fn = SIZES[name]
    fast = lab.compile(fn, fullgraph=True, dynamic=dynamic)
    for rows, x in enumerate(samples()):
        x = x[: 24 - rows * dynamic].clone().requires_grad_()
        assert_agrees(with_gradients([x], x), fast, fn)
    assert only_graph(fast).backward


def test_no_gradient_passes_through_an_item():
    fn, x = NUMBERS["scale"], samples()[0].requires_grad_()
    fast = lab.compile(fn, fullgraph=True)
    assert_same(*(torch.autograd.grad(each(x).sum(), x) for each in (fast, fn)))
    assert only_graph(fast).backward


@pytest.mark.parametrize("backend", ["lab", "eager"])
def test_a_wrong_assumption_costs_only_that_call(backend):
    def fn(x, total):
        total += 1
        return x[x > 0].squeeze().ndim, x[x > 0].sum() + total

    fast = lab.compile(fn, backend=backend)
    for values in ([1.0, 2, -1], [-1.0, -1, -1], [-1.0, 5, -1], [3.0, 4, 5]):
        ours, theirs = torch.zeros(()), torch.zeros(())
        assert_same((fast(torch.tensor(values), ours), ours), (fn(torch.tensor(values), theirs), theirs))
    history = history_of(fast)
    assert len(history.segments) == 1 and not history.segments[0].compiled.errors
    assert ">= 2, which did not hold, so that call ran eagerly" in history.notes[0]


@pytest.mark.parametrize("backend", ["lab", "eager"])
@pytest.mark.parametrize("select", [lambda x: x[x > 100], lambda x: x[torch.arange(7)]])
@pytest.mark.parametrize(("start", "expected"), [(lambda w: w * 2, 7), (lambda w: torch.zeros(6)[:3], 1)])
def test_a_write_that_is_rolled_back_leaves_no_history(backend, select, start, expected):
    def fn(total, w):
        total.mul_(3).add_(w)
        try:
            return select(total)
        except IndexError:
            return total * 1

    fast, w = lab.compile(fn, backend=backend), torch.ones(3, requires_grad=True)
    fast(total := start(w), w)
    assert torch.autograd.grad(total.sum(), w)[0].tolist() == [expected] * 3
    history = history_of(fast)
    assert not history.errors and "so that call ran eagerly" in history.notes[0]


def test_a_slice_beyond_the_end_is_clamped_as_in_eager():
    def fn(x, n):
        return x[: n.item()] * 2

    fast, x = lab.compile(fn, fullgraph=True), torch.arange(6.0)
    for n in (3, 5, 0, 1, 100, -2, 4):
        assert_same(fast(x, torch.tensor(n)), fn(x, torch.tensor(n)))
    assert len(history_of(fast).segments) == 1


def test_assumptions_that_keep_failing_give_way_to_a_break():
    fast = lab.compile(SIZES["mask"])
    for _ in range(12):
        assert fast(-torch.ones(5)).shape == (0,)
    assert len(history_of(fast).breaks) == 1


@pytest.mark.parametrize(
    ("fn", "error"),
    [
        (lambda x: x * (1 / x.sum().item()), ZeroDivisionError),
        (lambda x: x * math.sqrt(x.sum().item() - 1), ValueError),
        (lambda x: x[: int((x.sum() / x.sum()).item() + 1)], ValueError),
        (lambda x: x[x > 0].max(), RuntimeError),
    ],
)
def test_pythons_errors_are_raised(fn, error):
    fast = lab.compile(fn, fullgraph=True)
    assert_same(fast(torch.ones(4)), fn(torch.ones(4)))
    with pytest.raises(error):
        fast(torch.zeros(4))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.sin() if len(x[x > 0]) > 0 else x.cos(),
        lambda x: x.sin() if x.sum().item() * 2 > 0 else x.cos(),
        lambda x: sum(x * 2 for _ in range((x[:, 0] > 1).sum().item() + 1)),
        lambda x: torch.stack([row * 2 for row in x[x[:, 0] > 0]]),
        lambda x: x * [1, 2, 3][len(x[x > 0]) % 3],
    ],
)
def test_python_that_needs_the_number_breaks(fn):
    fast = lab.compile(fn)
    for x in samples():
        assert_same(fast(x), fn(x))
    history = history_of(fast)
    assert len(history.breaks) == 1 and not history.errors and not history.notes


def test_guessing_a_size_changes_nothing():
    def fn(x):
        x.add_(torch.rand_like(x))
        return x[x > 0]

    ours, theirs = samples()[0], samples()[0]
    torch.manual_seed(0)
    got = lab.compile(fn, backend="eager", fullgraph=True)(ours), torch.rand(1)
    torch.manual_seed(0)
    assert_same((got, ours), ((fn(theirs), torch.rand(1)), theirs))


@pytest.mark.parametrize("wrapped", [lambda at, n: at % n, lambda at, n: (at * 0 + (n - 0.5)).long()])
def test_guessing_a_size_reads_nothing_out_of_range_after_a_selection_of_one(engine, monkeypatch, wrapped):
    """On a GPU that would end the process's context, though the error is caught."""

    def fn(x, at):
        kept = x[x > 0]
        picked = kept[wrapped(at, len(kept))]
        return picked[picked > 1] * 2

    def watched(self, *arguments, run=Sampler._run):
        try:
            return run(self, *arguments)
        except IndexError as error:
            errors.append(error)
            raise

    monkeypatch.setattr(Sampler, "_run", watched)
    fast, errors = lab.compile(fn), []
    for values in ([-1.0, 5, -1], [3.0, 4, -5]):
        engine.agree(fast, fn, torch.tensor(values), torch.arange(4))
    report = lab.report_of(fast)
    assert not errors and report.kernels and not report.errors


def test_a_running_total_needs_no_break():
    def fn(x, totals):
        totals["loss"] += x.square().mean().item() * len(x)
        totals["right"] += (x > 0).sum().item()

    fast, ours, theirs = lab.compile(fn, fullgraph=True), {"loss": 0.0, "right": 0}, {"loss": 0.0, "right": 0}
    for x in samples():
        fast(x, ours), fn(x, theirs)
    assert ours == pytest.approx(theirs) and type(ours["right"]) is int
