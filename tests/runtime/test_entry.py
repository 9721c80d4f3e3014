"""Whatever reaches a kernel from outside is first made into what the kernel was generated for."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.autograd import grad
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks

import compiler_lab as lab
from tests.autograd.test_regions import device, repeated  # noqa: F401
from tests.autograd.test_training import leaf, like_eager


def shifted(x):
    return torch.empty(x.numel() + 1, dtype=x.dtype, device=x.device)[1:].view(x.shape).copy_(x)


def reverse(x):
    return x.permute(list(range(x.ndim))[::-1])


def negated(x):
    return torch._neg_view(-x) if x.is_floating_point() else x


HOOKS = {
    "contiguous": lambda: saved_tensors_hooks(torch.Tensor.contiguous, lambda x: x),
    "reversed": lambda: saved_tensors_hooks(lambda x: reverse(x).contiguous(), reverse),
    "not aligned": lambda: saved_tensors_hooks(shifted, lambda x: x),
    "lazily negated": lambda: saved_tensors_hooks(lambda x: x, negated),
    "all as floats": lambda: saved_tensors_hooks(torch.Tensor.double, torch.Tensor.float),
    "on the CPU": lambda: save_on_cpu(pin_memory=torch.cuda.is_available()),
}


@pytest.mark.parametrize("name", HOOKS)
def test_saved_values_come_back_in_another_form(name):
    def fn(x, a, b):
        y = F.conv2d(F.conv2d(x, a).relu(), b).transpose(1, 3)
        return (y.softmax(-1) @ y.mT).tanh()

    def scenario(fn):
        leaves = leaf(2, 3, 6, 7), leaf(4, 3, 1, 1), leaf(5, 4, 2, 2)
        with HOOKS[name](), torch.device("cpu"):
            y = fn(leaves[0] / 4, *leaves[1:])
        return grad(y.square().sum(), leaves)

    like_eager(repeated(scenario), fn, tolerance=1e-4)


def test_a_hook_on_one_saved_value():
    x = leaf(3, 4)
    y = lab.compile(lambda x: (x @ x.t() @ x).sin().sum())(x)
    for saved in y.grad_fn._raw_saved_tensors:
        saved.register_hooks(lambda x: reverse(x).contiguous(), reverse)
    torch.testing.assert_close(grad(y, x), grad((x @ x.t() @ x).sin().sum(), x), rtol=1e-4, atol=1e-4)


def test_a_weight_is_moved_between_the_forward_and_the_backward():
    def scenario(fn):
        x, w = leaf(3, 4), nn.Parameter(randn(3, 4))
        y = fn(x, w)
        w.data = w.data.t().contiguous().t()
        return grad(y, x)

    like_eager(repeated(scenario), lambda x, w: (x * w).sum())


def test_a_saved_value_whose_memory_was_freed_is_an_error():
    x, w = leaf(5), randn(5)
    y = lab.compile(lambda x, w: (x * w).sum())(x, w)
    w.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        y.backward()


ODD = {
    "zeros without memory": lambda x: torch._efficientzerotensor(x.shape, device=x.device),
    "lazily negated": negated,
    "not aligned": shifted,
    "expanded": lambda x: x[:1].expand_as(x),
}


@pytest.mark.parametrize("name", ODD)
def test_an_odd_gradient(name):
    def scenario(fn):
        x = leaf(4, 8)
        return [grad(fn(x), x, change(randn(4, 8)))[0] + 0 for change in [torch.clone] * 4 + [ODD[name]] * 3]

    like_eager(scenario, lambda x: x.sin() * 2)


@pytest.mark.parametrize("name", ODD)
def test_an_odd_input(name):
    fn, x = lambda x: x.cos() * 2, randn(4, 8)
    fast = lab.compile(fn)
    for given in [x] * 4 + [ODD[name](x)] * 3:
        torch.testing.assert_close(fast(given), fn(given))
    assert (report := lab.report_of(fast)).kernels and not report.errors


@torch.library.custom_op("entry::odd", mutates_args=())
def odd(x: torch.Tensor, name: str) -> torch.Tensor:
    return ODD[name](x.clone())


odd.register_fake(lambda x, name: torch.empty_like(x))


@pytest.mark.parametrize("name", ODD)
def test_an_odd_result_of_a_call(name):
    fn, x = lambda x: odd(x, name).cos() + x, randn(4, 8)
    fast = lab.compile(fn, fullgraph=True)
    torch.testing.assert_close(fast(x), fn(x))
    assert (report := lab.report_of(fast)).kernels and not report.errors


def test_gradients_that_no_kernel_can_read():
    def scenario(fn):
        x = leaf(4, 3)
        sparse = F.embedding(torch.tensor([1, 1, 3]), fn(x), sparse=True).sum()
        return grad(sparse, x)[0].to_dense(), torch.autograd.functional.jacobian(fn, x, vectorize=True)

    fn = lambda x: x.sin() * 2  # noqa: E731
    fast = lab.compile(fn)
    torch.testing.assert_close(*[(torch.manual_seed(0), scenario(each))[1] for each in (fast, fn)])
    report = lab.report_of(fast)
    assert report.kernels and not report.errors and any("backward ran eagerly" in note for note in report.notes)
