"""A value that is computed in two places is the same in both, to the last bit wherever the program could tell."""

import pytest
import torch

import compiler_lab as lab
from compiler_lab.codegen.cpp_helpers import VECTOR_BINARY, VECTOR_UNARY


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_function_is_the_same_anywhere_in_a_loop(cpp, dtype):
    def fn(x):
        unary = [getattr(x + (name == "acosh"), name)() for name in VECTOR_UNARY]
        return torch.stack([*unary, *(getattr(x, name)(x + 1) for name in VECTOR_BINARY), x.sin() * x.cos()])

    fast, x = lab.compile(fn, dynamic=True), torch.rand(480, dtype=dtype)
    whole = fast(x)
    for length in (3, 15):  # Too short for the widest vectors.
        assert torch.equal(torch.cat([fast(part) for part in x.split(length)], 1), whole)
    cpp.graphs(fast)


def chain(x, y):
    return ((x * y + x.sin()).tanh() * 3 + y).log1p() * 1.1


SELECTIONS = {
    "columns": lambda x, y: chain(x, y).amax(0),
    "rows": lambda x, y: chain(x, y).amin(1),
    "after sums": lambda x, y: (chain(x, y).softmax(0) * chain(x, y).sum(1, keepdim=True)).amax(0),
    "largest magnitude": lambda x, y: torch.linalg.vector_norm(chain(x, y), float("inf"), dim=0),
    "top one": lambda x, y: ((z := chain(x, y)) * (z >= z.detach().topk(1, 0).values)).sum(0),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", SELECTIONS)
def test_what_is_selected_gets_a_gradient(engine, name, dtype):
    x, y = engine.place([torch.rand(50, 131).to(dtype) + 0.1 for _ in "xy"])
    fast = lab.compile(SELECTIONS[name])
    with torch.enable_grad():
        (gradient,) = torch.autograd.grad(fast(x.requires_grad_(), y).sum(), x)
    assert gradient.isfinite().all() and gradient.ne(0).any(int(name == "rows")).all()
    engine.graphs(fast)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_nothing_lies_beyond_its_own_extreme(engine, dtype):
    def fn(x, y):
        z = chain(x, y)
        return (z - z.amin(0)).sqrt().amin(0), (z / z.amax()).acos().amin(), (z == z.amax(1, keepdim=True)).any(1)

    fast = lab.compile(fn)
    least, angle, found = fast(*engine.place([torch.rand(70, 131).to(dtype) + 0.1 for _ in "xy"]))
    assert least.eq(0).all() and angle == 0 and found.all()
    engine.graphs(fast)
