"""Large programs compile, and one that passes a limit still gives eager's answer and is told which limit."""

import linecache

import pytest
import torch
from torch import nn

import compiler_lab as lab
from compiler_lab.api import history_of
from compiler_lab.capture import limits
from tests.endurance.support import graphs_that_ran
from tests.operators.compare import assert_agrees, with_gradients


def chain(x, length):
    for _ in range(length):
        x = x.sin()
    return x


def tree(x, depth):
    return tree(x, depth - 1) + tree(x, depth - 1) if depth else x.sin()


def countdown(x, depth):
    return countdown(x + 1, depth - 1) if depth else x


class Nested(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.layer, self.inner = nn.Linear(4, 4), inner

    def forward(self, x):
        return self.inner(self.layer(x).tanh())


def test_a_chain_of_10_000_operations():
    fast, x = lab.compile(chain, fullgraph=True), torch.randn(16)
    torch.testing.assert_close(fast(x, 10_000), chain(x, 10_000), rtol=1e-3, atol=1e-4)
    assert len(graphs_that_ran(fast)) == 1


def test_200_modules_that_each_call_the_next():
    model, x = nn.Identity(), torch.randn(4)
    for _ in range(200):
        model = Nested(model)
    with torch.no_grad():
        torch.testing.assert_close((fast := lab.compile(model, fullgraph=True))(x), model(x))
    assert len(graphs_that_ran(fast)) == 1


@pytest.mark.slow
def test_a_transformer_of_300_layers_trains():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, norm_first=True)
    model, x = nn.TransformerEncoder(layer, 300, enable_nested_tensor=False).double(), torch.randn(5, 2, 8).double()
    fast = lab.compile(model, fullgraph=True)
    got, want = (torch.autograd.grad(f(x).square().mean(), model.layers[0].linear1.weight) for f in (fast, model))
    torch.testing.assert_close(got, want)
    assert len(graphs_that_ran(fast)) == 1


@pytest.mark.parametrize(
    ("limit", "program", "size", "words"),
    [
        ("MOST_TURNS", chain, 101, "limit of 100 iterations"),
        ("MOST_NODES", chain, 102, "limit of 100 tensor operations"),
        ("MOST_NODES", tree, 7, "limit of 100 tensor operations"),
        ("MOST_INSTRUCTIONS", chain, 100, "limit of 100 interpreted instructions"),
        ("MOST_INSTRUCTIONS", tree, 7, "limit of 100 interpreted instructions"),
        ("MOST_FRAMES", countdown, 100, "limit of 100 deep"),
    ],
)
def test_past_a_limit_capture_stops_at_once_and_names_it(monkeypatch, limit, program, size, words):
    monkeypatch.setattr(limits, limit, 100)
    fast, x = lab.compile(program, backend="eager"), torch.randn(4)
    for _ in range(2):
        torch.testing.assert_close(fast(x, size), program(x, size))
    (found,) = history_of(fast).breaks
    assert words in found.reason and found.filename == __file__
    assert len(history_of(fast).segments) <= 1  # The second call did not try again.
    with pytest.raises(lab.GraphBreakError, match=words):
        lab.compile(program, fullgraph=True)(x, size)


def cell(x, h):
    return (x.sin() * h + 0.5).tanh() - h / 2


def by_index(x):
    h, states = x[0], []
    for t in range(len(x)):
        states.append(h := cell(x[t], h))
    return torch.stack(states)


def by_rows(x):
    h, out = x[0], torch.zeros_like(x)
    for t, (row, other) in enumerate(zip(x[:30].unbind(), x[1:31], strict=True)):
        out[t] = h = cell(row, h) * other
        if t == 27:
            break
    return out


def from_a_list(x):
    h, rows = x[0], list(x[:50])
    for t in reversed(range(50)):
        h = cell(rows[t], h)
    return h


def in_layers(x):
    for layer in range(8):
        x = by_index(x[:5]) + layer
    return x


def comprehended(x):
    return torch.stack([cell(x[t], x[0]) for t in range(len(x))])


@pytest.mark.parametrize("program", [by_index, by_rows, from_a_list, in_layers, comprehended])
def test_a_loop_that_passes_the_limit_repeats_its_compiled_body(monkeypatch, program):
    monkeypatch.setattr(limits, "MOST_NODES", 150)
    fast, x = lab.compile(program), torch.randn(60, 4, requires_grad=True)
    for _ in range(2):
        assert_agrees(with_gradients([x], x), fast, program)
    (found,) = history_of(fast).breaks
    assert "Its body is compiled" in found.reason and "for " in linecache.getline(found.filename, found.line)
    busiest = max((each for each in history_of(fast).segments if each.compiled), key=lambda each: each.calls)
    assert busiest.calls >= 14 and busiest.compiled.kernels and not lab.report_of(fast).errors
    assert len(history_of(fast).segments) < 12


CUTS = {
    "split": lambda x: x.split(2, -1),
    "split with sizes": lambda x: x.split([2] * (x.shape[1] // 2), 1),
    "chunk": lambda x: x.chunk(x.shape[1], 1),
    "tensor_split": lambda x: x.tensor_split(x.shape[1], 1),
    "unbind": lambda x: x.unbind(dim=1),
    "iteration": lambda x: list(x.T),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("cut", CUTS.values(), ids=CUTS)
def test_each_piece_of_a_tensor_counts_towards_the_limit(monkeypatch, cut, dynamic):
    def program(x):
        return cut(x.sin())[1].cos()

    monkeypatch.setattr(limits, "MOST_NODES", 100)
    for width, breaks in ((20, 0), (300, 1)):
        fast, x = lab.compile(program, dynamic=dynamic), torch.randn(3, width)
        torch.testing.assert_close(fast(x), program(x))
        report = lab.report_of(fast)
        assert report.kernels and not report.errors
        assert ["limit of 100 tensor operations" in found.reason for found in history_of(fast).breaks] == [
            True
        ] * breaks


def test_the_work_of_a_split_grows_with_its_pieces_and_no_faster(monkeypatch):
    def program(x):
        return x.sin().split(x.shape[1])[1].cos()

    sums, add = [], torch.SymInt.__add__
    monkeypatch.setattr(torch.SymInt, "__add__", lambda a, b: sums.append(b) or add(a, b))
    fast, x = lab.compile(program, dynamic=True, fullgraph=True), torch.randn(600, 3)
    torch.testing.assert_close(fast(x), program(x))
    assert len(graphs_that_ran(fast)) == 1 and 200 <= len(sums) < 200 * 40


def second_piece(pieces):
    return pieces[1].cos()


def test_a_long_tuple_is_not_read():
    fast, x = lab.compile(second_piece), torch.randn(limits.MOST_ITEMS + 1)
    torch.testing.assert_close(fast(x[:9].unbind()), x[1].cos())
    torch.testing.assert_close(fast(x.unbind()), x[1].cos())
    (found,) = history_of(fast).breaks
    assert "limit of 10,000 items" in found.reason and len(graphs_that_ran(fast)) == 1
    with pytest.raises(lab.GraphBreakError, match="limit of 10,000 items"):
        lab.compile(second_piece, fullgraph=True)(x.unbind())


def test_a_long_tuple_is_not_read_after_a_break(monkeypatch):
    def program(x):
        return second_piece(x[x.sin() > 0].split(1))

    monkeypatch.setattr(limits, "MOST_NODES", 100)
    monkeypatch.setattr(limits, "MOST_ITEMS", 100)
    fast = lab.compile(program, dynamic=True)
    for x in (torch.rand(9) + 1, torch.rand(300) + 1, torch.rand(9) + 1):
        torch.testing.assert_close(fast(x), program(x))
    report = lab.report_of(fast)
    assert report.kernels and not report.errors
    assert "limit of 100 items" in history_of(fast).breaks[-1].reason
