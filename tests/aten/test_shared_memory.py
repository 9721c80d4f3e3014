"""A write through one name shows through every other, and counts a version only where eager counts one."""

import numpy as np
import pytest
import torch
from torch import nn, randn

import compiler_lab as lab


@torch.library.custom_op("shared::step", mutates_args=("a", "others"))
def step(a: torch.Tensor, others: list[torch.Tensor], read: torch.Tensor) -> torch.Tensor:
    a.add_(1)
    for other in others:
        other.mul_(read.sum())
    return read * 2


step.register_fake(lambda a, others, read: torch.empty_like(read))

FOR_EACH = {
    "twice": lambda a, b: torch._foreach_mul_([a, b, a], [2.0, 3.0, 5.0]),
    "crossed": lambda a, b: torch._foreach_add_([a, b], [b, a]),
    "views": lambda a, b: torch._foreach_add_([a[:3], a[1:], b], 1.0),
    "copies in a ring": lambda a, b: torch._foreach_copy_([a, b], [b, a]),
    "a shared factor": lambda a, b: torch._foreach_addcmul_([a, b], [b, a], [a, a], 0.5),
    "without operands": lambda a, b: torch._foreach_neg_([a, a, b]),
}


@pytest.mark.parametrize("name", FOR_EACH)
def test_a_list_is_written_in_order(cpp, name):
    cpp.check(lambda a, b: (FOR_EACH[name](a, b), a * b)[1], randn(4, 2), randn(4, 2))


CUSTOM = {
    "written twice": lambda x, y: step(x, [x], y),
    "read after it is written": lambda x, y: step(x, [y], x),
    "parts": lambda x, y: step((z := x + y)[1:], [z[:2], y], z.t()) + z.t(),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", CUSTOM)
def test_a_custom_operator_sees_its_own_writes(engine, name, dynamic):
    engine.check(
        lambda x, y: CUSTOM[name](x, y) + 1, randn(4, 3), randn(4, 3), fallbacks=["shared.step"], dynamic=dynamic
    )


@pytest.mark.parametrize("others", [0, 40])  # Many are checked in C.
def test_storages_that_overlap_from_different_starts(others):
    def fn(a, b, rest):
        return a.add_(1) * b + sum(rest)

    fast, rest = lab.compile(fn), [randn(6) for _ in range(others)]
    for start in (6, 2, 5):
        seen = []
        for each in (fast, fn):
            numbers = np.arange(12, dtype="f")
            seen.append((each(torch.from_numpy(numbers[:6]), torch.from_numpy(numbers[start:][:6]), rest), numbers))
        torch.testing.assert_close(*seen)
        report = lab.report_of(fast)
        assert report.kernels and not report.errors and bool(report.notes) == (start < 6)


@pytest.mark.parametrize("count", [1, 6])
@pytest.mark.parametrize("backend", ["lab", "aot_eager"])
def test_only_what_eager_counts_is_a_new_version(engine, backend, count):
    def fn(silent, counted, both):
        for a, b in zip(silent, counted, strict=True):
            a.data.mul_(3), b.detach()[1:].add_(a.t()[0].sum())
        both.data.neg_(), both.add_(1)

    fast = lab.compile(fn, backend=backend, fullgraph=True)
    tensors = engine.place(([randn(3, 3) for _ in range(count)], [randn(3) for _ in range(count)], randn(2)))
    for _ in range(5):
        watched = [*tensors[0], *tensors[1], tensors[2]]
        before = [x._version for x in watched]
        fast(*tensors)
        assert [x._version > old for x, old in zip(watched, before, strict=True)] == [False] * count + [True] * (
            count + 1
        )
    assert not lab.report_of(fast).errors and not lab.report_of(fast).notes


def test_batch_norm_may_train_between_a_forward_and_its_backward():
    norm, x = nn.BatchNorm1d(3), randn(5, 3, requires_grad=True)
    earlier = norm.eval()(x).sum()
    fast = lab.compile(norm.train())
    fast(x)
    earlier.backward()
    assert x.grad is not None and lab.report_of(fast).kernels


def test_a_write_to_a_list_of_tensors_counts_as_a_new_version():
    def spoil(x):
        y = (h := x * 1).sin()
        torch._foreach_mul_([y, h], 2)
        return y

    fast, x = lab.compile(lambda x: torch._foreach_add_([x], 1)), torch.ones(2)
    fast(x)
    assert x._version > 0 and lab.report_of(fast).kernels
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        lab.compile(spoil)(torch.ones(2, requires_grad=True)).sum().backward()
