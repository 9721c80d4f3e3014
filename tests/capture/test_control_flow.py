"""`cond`, `while_loop`, the scans and TorchScript. Eager's own forms would call Dynamo, so plain Python stands in."""

import itertools

import pytest
import torch
from torch import nn, randn
from torch._higher_order_ops.associative_scan import associative_scan
from torch._higher_order_ops.scan import scan

import compiler_lab as lab
from compiler_lab.api import history_of
from tests.capture.support import graphs, reasons
from tests.operators.compare import gradients

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")


def compiled(fn, **options):
    return lab.compile(fn, **{"backend": "prims", "fullgraph": True, **options})


def assert_alike(ours, plain, leaves):
    torch.testing.assert_close((ours, gradients(ours, leaves)), (plain, gradients(plain, leaves)))


def calls(fast, op):
    """How often graphs with that library call have run."""
    return sum(segment.calls for segment in graphs(fast) if op in segment.compiled.library_calls)


def test_cond_runs_one_branch():
    a, b = nn.Linear(4, 4), nn.Linear(4, 4, bias=False)
    fast = compiled(lambda x: torch.cond(x.sum() > 0, a, b, (x * 2,)) + 1)
    x = torch.rand(3, 4)
    torch.testing.assert_close(y := fast(x), a(x * 2) + 1)
    assert (calls(fast, "aten.addmm"), len(graphs(fast))) == (1, 2)
    taken, other = gradients(y, [a.weight, b.weight])
    torch.testing.assert_close([taken, other], [*gradients(a(x * 2), a.weight), torch.zeros(4, 4)])
    torch.testing.assert_close(fast(-x), b(-x * 2) + 1)
    assert (calls(fast, "aten.addmm"), len(graphs(fast))) == (1, 3) and not history_of(fast).recompiles


def test_a_branch_that_would_fail_or_has_another_shape():
    fast = compiled(lambda x, at: torch.cond(at < 3, lambda x: x.index_select(0, at[None]), lambda x: x * 2, (x,)))
    x = randn(3)
    torch.testing.assert_close([fast(x, torch.tensor(7)), fast(x, torch.tensor(1))], [x * 2, x[1:2]])
    assert graphs(fast) and not history_of(fast).notes


def test_cond_under_vmap_selects():
    fast = compiled(torch.vmap(lambda row: torch.cond(row.sum() > 0, torch.sin, torch.cos, (row,))))
    x = randn(6, 3)
    torch.testing.assert_close(fast(x), torch.where(x.sum(1, True) > 0, x.sin(), x.cos()))
    assert len(graphs(fast)) == 1


def test_while_loop_reuses_its_body():
    layer = nn.Linear(4, 4)

    def repeated(x, count):
        return torch.while_loop(lambda n, x: n < count, lambda n, x: (n + 1, layer(x).tanh()), (torch.tensor(0), x))

    fast, x = compiled(repeated), randn(3, 4, requires_grad=True)
    for count in (1, 20):
        *_, plain = itertools.accumulate(range(count), lambda x, _: layer(x).tanh(), initial=x)
        assert_alike(fast(x, torch.tensor(count)), (torch.tensor(count), plain), [x, layer.weight])
    assert calls(fast, "aten.addmm") == 21 and len(graphs(fast)) <= 3
    _, copy = fast(x, torch.tensor(0))
    assert copy.equal(x) and copy.data_ptr() != x.data_ptr()


@pytest.mark.parametrize(("lengths", "most_graphs"), [([6], 1), ([43, 75, 50], 7)])
def test_scan(lengths, most_graphs):
    layer = nn.Linear(4, 4)

    def step(state, x):
        state = (layer(state) + x).tanh()
        return state, {"y": state * 2}

    fast = compiled(lambda xs: scan(step, torch.zeros(4), xs, reverse=True))
    for xs in (randn(length, 4, requires_grad=True) for length in lengths):
        _, *states = itertools.accumulate(xs.flip(0), lambda state, x: step(state, x)[0], initial=torch.zeros(4))
        assert_alike(fast(xs), (states[-1], {"y": torch.stack(states[::-1]) * 2}), [xs, layer.weight])
    assert 0 < len(graphs(fast)) <= most_graphs


@pytest.mark.parametrize("mode", ["generic", *["pointwise"] * (torch.__version__ >= "2.14")])
def test_associative_scan(mode):
    def then(first, second):
        return {"a": first["a"] * second["a"], "b": first["b"] * second["a"] + second["b"]}

    fast = compiled(lambda x: associative_scan(then, {"a": x.sigmoid(), "b": x}, 1, combine_mode=mode)["b"])
    x = randn(2, 11, requires_grad=True)
    steps = itertools.accumulate(({"a": column.sigmoid(), "b": column} for column in x.T), then)
    assert_alike(fast(x), torch.stack([step["b"] for step in steps], 1), x)
    assert len(graphs(fast)) == 1


def scripted_with_a_helper():
    def helper(x, times: int):
        return x * times

    @torch.jit.script
    def scaled(x, scale: float, dims: list[int]):
        if torch.jit.is_scripting():
            x = x + 1
        return helper(x, x.size(0)).sum(dims), torch.tensor(scale)

    def replace_helper():
        nonlocal helper

        def helper(x, times: int):
            return x

    return scaled, replace_helper


def test_a_scripted_function_is_inlined_at_any_size():
    scaled, _ = scripted_with_a_helper()
    fast = compiled(fn := lambda x: scaled(x.sin(), 2, (0,)), dynamic=True)
    for x in (randn(3, 4), randn(5, 4)):
        torch.testing.assert_close(fast(x), fn(x))
    assert len(graphs(fast)) == 1


def test_a_scripted_function_keeps_the_helper_that_it_was_compiled_with():
    scaled, replace_helper = scripted_with_a_helper()
    fast, x = compiled(fn := lambda x: scaled(x.sin(), 2.0, [0]), fullgraph=False), randn(3, 4)
    fast(x)
    replace_helper()
    torch.testing.assert_close(fast(x), fn(x))
    assert reasons(fast) == [
        "The TorchScript function scaled was compiled with another helper than its Python now calls."
    ]
