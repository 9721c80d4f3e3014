"""Attention that is written out becomes one call, and repeated heads are not copied, where that means the same."""

import math

import pytest
import torch
import torch.nn.functional as F

import compiler_lab as lab
from compiler_lab.api import history_of
from tests.operators.compare import assert_agrees, with_gradients
from tests.support.engine import rules_fired

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def as_libraries_write_it(q, k, v, bias):
    scores = torch.matmul(q, k.transpose(2, 3)) / math.sqrt(q.shape[-1])
    scores += bias
    weights = F.dropout(F.softmax(scores, dim=-1, dtype=torch.float32).to(q.dtype), 0.1, training=False)
    return torch.matmul(weights, v)


def with_a_query_that_changes(q, k, v, bias):
    changed = q.detach().clone()
    scores = changed @ k.detach().mT
    changed.mul_(2)
    return scores.softmax(-1) @ v + q * k + changed


def with_scores_that_need_no_gradient(q, k, v, bias):
    with torch.no_grad():
        scores = q @ k.mT
    return scores.softmax(-1) @ v + q + k


FUSED = {
    "bias": lambda q, k, v, bias: (q @ k.transpose(-2, -1) * 0.125 + bias).softmax(-1) @ v,
    "three dimensions": lambda q, k, v, bias: torch.bmm(torch.softmax(0.5 * torch.bmm(q[0], k[0].mT), 2), v[0]),
    "libraries": as_libraries_write_it,
}
KEPT = {
    "weights returned": lambda q, k, v, bias: (weights := (q @ k.mT).softmax(-1)) @ v + weights[..., :1],
    "other dimension": lambda q, k, v, bias: (q @ k.mT).softmax(-2) @ v,
    "scaled bias": lambda q, k, v, bias: ((q @ k.mT + bias) * 0.5).softmax(-1) @ v,
    "scaled weights": lambda q, k, v, bias: ((q @ k.mT).softmax(-1) * 2) @ v,
    "filled": lambda q, k, v, bias: (q @ k.mT).masked_fill(bias > 1, -1e4).softmax(-1) @ v,
    "query changes": with_a_query_that_changes,
    "no gradient": with_scores_that_need_no_gradient,
}


def operands(device):
    dtype = torch.float16 if device == "cuda" else torch.float32
    shapes = [(2, 4, 128, 16)] * 3 + [(4, 128, 128)]
    return [torch.randn(shape, device=device, dtype=dtype) / 2 for shape in shapes]


def fired(fast):
    (segment,) = history_of(fast).segments
    compiled = segment.compiled
    assert compiled.executable and not compiled.errors and not compiled.notes
    was_fused = any(decision.rule == "written-attention" for decision in compiled.decisions)
    has_products = any("mm" in x for x in compiled.library_calls) or any("tl.dot" in x.source for x in compiled.kernels)
    assert was_fused != has_products
    assert was_fused == any("attention" in name for name in compiled.library_calls)
    return was_fused


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", [*FUSED, *KEPT])
def test_values_and_gradients_are_eagers(name, device):
    fn, (*leaves, bias) = (FUSED | KEPT)[name], operands(device)
    fast, leaves = lab.compile(fn), [x.requires_grad_() for x in leaves]
    assert_agrees(with_gradients(leaves, *leaves, bias), fast, fn)
    assert fired(fast) == (name in FUSED)


def test_repeated_keys_that_no_flash_kernel_takes_as_they_lie():
    def fn(q, k, v):
        return F.scaled_dot_product_attention(
            q * 2, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1), is_causal=True
        )

    q, k, v = torch.randn(1, 4, 16, 8), torch.randn(1, 2, 8, 16).mT, torch.randn(1, 2, 16, 8)
    k[:, :, -1] = math.nan
    assert_agrees(lambda fn: fn(q, k, v), fast := lab.compile(fn), fn)
    assert lab.report_of(fast).kernels and not lab.report_of(fast).errors


def test_the_rule_can_be_switched_off_and_takes_symbolic_sizes():
    fn, (q, k, v, bias) = FUSED["bias"], operands("cpu")
    plain, dynamic = lab.compile(fn, options={"off": "written-attention"}), lab.compile(fn, dynamic=True)
    assert_agrees(lambda each: each(q, k, v, bias), plain, fn)
    for length in (120, 110):
        leaves = [x[:, :, :length].clone().requires_grad_() for x in (q, k, v)]
        assert_agrees(with_gradients(leaves, *leaves, bias[:, :length, :length].clone()), dynamic, fn)
    assert (fired(plain), fired(dynamic)) == (False, True)


def each_twice(x):
    batch, heads, length, width = x.shape
    return x[:, :, None].expand(batch, heads, 2, length, width).reshape(batch, 2 * heads, length, width)


def all_twice(x):
    return x[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2)


def then_overwritten(x):
    copy = each_twice(x := x * 1)
    x.mul_(2)
    return copy


def with_no_gradient(x):
    with torch.no_grad():
        return each_twice(x)


def interleaved(x):
    return x.repeat_interleave(2, dim=1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("repeat", [each_twice, interleaved, all_twice, then_overwritten, with_no_gradient])
def test_repeated_heads(repeat, dynamic, device):
    def fn(q, k, v):
        return F.scaled_dot_product_attention(q, repeat(k), repeat(v), is_causal=True, scale=0.3) + k.sum() * v.mean()

    q, k, v, _ = operands(device)
    leaves = [x.clone().requires_grad_() for x in (q, k[:, :2], v[:, :2])]
    fast = lab.compile(fn, dynamic=dynamic)
    assert_agrees(with_gradients(leaves, *leaves), fast, fn)
    (segment,) = history_of(fast).segments
    assert segment.compiled.executable and not segment.compiled.errors and not segment.compiled.fallbacks
    assert ("grouped-attention" in rules_fired(segment.compiled)) == (repeat in (each_twice, interleaved))
