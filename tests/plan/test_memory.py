"""Mutation and aliasing are eager's, and buffers are reused without ever being reused too soon."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import compiler_lab as lab
from compiler_lab.api import history_of
from tests.operators.compare import assert_agrees, with_gradients
from tests.support.engine import listing


def write_through_views(x):
    grid = x * 2
    row, column = grid[1], grid[:, 2]
    before = column + 1
    row.neg_()
    grid.view(-1)[::5] += 100
    grid.t()[0].zero_()
    grid.diagonal().mul_(3)
    grid.chunk(2, 1)[1].add_(1)
    return grid, column, before, row * 3


def swap(a, b):
    old = a.clone()
    a.copy_(b)
    b.copy_(old)
    return a + b


def own_permutation(row, square):
    row.copy_(row.flip(0) + 1)
    square.copy_(square.t() * 2)
    return row.sum()


def narrower_target(half, x):
    half += x
    return half.float().unsqueeze_(0)


def masked_assignment(x):
    x[x > 0] = 7
    return torch.add(x, 1, out=x.clone())


@pytest.mark.parametrize(
    ("fn", "inputs"),
    [
        (write_through_views, lambda: [randn(3, 4)]),
        (swap, lambda: [randn(50), randn(50)]),
        (own_permutation, lambda: [randn(3700), randn(90, 90)]),
        (narrower_target, lambda: [torch.ones(8).half(), torch.arange(8.0)]),
        (masked_assignment, lambda: [randn(6, 7)[:, ::2]]),
    ],
)
def test_writes(engine, fn, inputs):
    engine.check(fn, *inputs())


def test_outputs_alias_exactly_as_in_eager(engine):
    def fn(x):
        y = x + 1
        return y, y[1], y, x.t(), x + 0, x.clone(), x + 1

    fast, x = lab.compile(fn), engine.place(randn(3, 4))
    ours, theirs = ([t.untyped_storage().data_ptr() for t in (x, *f(x))] for f in (fast, fn))
    assert [ours.index(p) for p in ours] == [theirs.index(p) for p in theirs]
    assert (outputs := fast(x))[0] is outputs[2]
    engine.graphs(fast)


def test_an_input_is_updated_in_place_and_its_version_moves(engine):
    compiled = engine.check(lambda x, y: x.mul_(2).add_(y), randn(100), randn(100))
    assert "empty(" not in listing(compiled, "plan")
    x = engine.place(randn(100))
    version = x._version
    compiled.run(x, x + 1)
    assert x._version > version


def test_overlapping_inputs_run_eagerly_and_say_so(cpp):
    def step(written, read):
        written.sub_(10)
        return read * 2

    compiled = cpp.check(step, randn(3), randn(3))
    store = torch.arange(6.0)
    assert compiled.run(store[:3], store[3:])[0].tolist() == [6, 8, 10] and not compiled.notes
    assert compiled.run(store[2:5], store[3:])[0].tolist() == [-14, -12, 10] and "shares memory" in compiled.notes[0]


def test_a_failed_graph_has_written_nothing(cpp):
    def step(total, table, ids):
        total.add_(1)
        table[ids]  # Unused, and still checked.

    total, table = torch.zeros(2), randn(4, 3)
    compiled = cpp.check(step, total, table, torch.tensor([0, 3]))
    with pytest.raises(RuntimeError, match="index out of range"):
        compiled.run(total, table, torch.tensor([0, 4]))
    assert total.tolist() == [0, 0]


def test_batch_norm_in_training_updates_its_statistics(engine):
    def fn(x, mean, variance, weight):
        return F.batch_norm(x, mean, variance, weight, weight, training=True)

    engine.check(fn, randn(4, 3, 5, 5), randn(3), torch.rand(3), randn(3))


def test_a_deep_network_needs_few_buffers(cpp):
    model = nn.Sequential(*(layer for _ in range(12) for layer in (nn.Linear(16, 16), nn.Tanh())))
    assert listing(cpp.check(model, randn(8, 16)), "plan").count("empty(") == 2
    assert listing(cpp.check(model, randn(8, 16), options={"off": ["reuse-buffers"]}), "plan").count("empty(") == 24


def test_a_result_survives_later_calls(engine):
    fast, x = lab.compile(lambda x: (x @ x).relu() @ x + 1), engine.place(randn(6, 6))
    first = fast(x)
    kept = first.clone()
    fast(x * 2)
    assert torch.equal(first, kept)
    engine.graphs(fast)


def test_a_fallback_that_returns_a_view_is_copied_when_cloned(cpp):
    compiled = cpp.check(lambda x: x.view(torch.int32).clone(), x := randn(8), fallbacks=["aten.view.dtype"])
    assert compiled.run(x)[0].data_ptr() != x.data_ptr()


def test_a_cache_is_written_where_it_lies(engine):
    def step(cache, at, new):
        cache.index_copy_(1, at.clamp(0, 15), new)
        return cache.sum()

    compiled = engine.check(step, randn(2, 16, 4), torch.tensor([5]), randn(2, 1, 4))
    assert "overwrite(" not in listing(compiled, "plan")
    assert "empty((2, 16, 4)" not in listing(compiled, "plan")


def test_a_variance_of_narrow_floats_survives_an_outlier(engine):
    x = (randn(8192, 136) + 50).bfloat16()
    x[0] = 30_000
    engine.check(lambda x: x.float().var(0), x)


def test_one_transposed_operand_does_not_turn_a_residual_stream(engine):
    def fn(image, weight):
        x = image.flatten(2).transpose(1, 2) + 1
        for _ in range(3):
            x = x + torch.nn.functional.layer_norm(x, (32,)) @ weight
        return x.mean(1)

    fused = engine.check(fn, torch.randn(2, 32, 5, 5), torch.randn(32, 32) / 6).executable.plan.fused
    stream = [
        buffer for step in fused.steps for buffer in getattr(step, "stored", ()) if buffer.type.shape == (2, 25, 32)
    ]
    assert stream and all(buffer.strides[-1] == 1 for buffer in stream)


@pytest.mark.parametrize("affine", [False, True])
def test_group_norm_of_a_channels_last_image_walks_along_channels(engine, affine):
    def fn(x, weight):
        return torch.nn.functional.group_norm(x, 4, weight, weight).contiguous(memory_format=torch.channels_last)

    x = (torch.randn(2, 16, 9, 9) + 3).contiguous(memory_format=torch.channels_last)
    compiled = engine.check(fn, x, torch.randn(16) if affine else None)
    assert any(decision.rule == "split-reduction" for decision in compiled.decisions)


def test_pooling_saves_narrow_positions_and_stores_no_masks():
    x = torch.randn(2, 8, 12, 12).contiguous(memory_format=torch.channels_last).requires_grad_()
    fast = lab.compile(lambda x: torch.nn.functional.max_pool2d(x, 3, 2, 1))
    assert_agrees(with_gradients([x], x), fast, fast.__wrapped__)
    compiled = history_of(fast).segments[0].compiled
    assert len(compiled.kernels) == 2 and torch.int32 in compiled.kernels[1].pointers


def test_many_inputs_are_written_back_at_once(engine):
    def fn(totals, x):
        for n, total in enumerate(totals):
            total.add_((x * n).sum(1))

    totals = [torch.randn(5) for _ in range(6)]
    assert "overwrite_all(" in listing(engine.check(fn, totals, torch.randn(5, 40)), "plan")
    totals, x = engine.place((totals, torch.randn(5, 40)))
    lab.compile(fn)(totals, x)
    assert all(total._version > 0 for total in totals)
