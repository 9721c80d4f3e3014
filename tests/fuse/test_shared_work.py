"""Work that several results share is done once, in one kernel."""

import pytest
import torch
from torch import randn

from tests.support.engine import Engine, launches, listing


def test_scatters_of_one_gather_share_a_kernel_that_walks_memory(engine):
    def exchange(x, source, target):
        flow = (x[source] - x[target]).relu()
        return x.index_add(0, target, flow), x.index_add(0, source, -flow)

    compiled = engine.check(exchange, randn(9, 24), *torch.randint(9, (2, 50)))
    (both,) = [part for part in listing(compiled, "fuse").split("\ngroup") if "= scatter(" in part]
    assert both.count("= scatter(") == 2 and "loops [50 x 24]" in both


@pytest.mark.parametrize("dynamic", [False, True])
def test_on_a_gpu_a_scatter_joins_a_sum_along_the_rows_that_it_adds(triton, dynamic):
    def exchange(x, source, target):
        flow = (x[source] - x[target]).relu()
        return flow.sum(1), x.index_add(0, target, flow / flow.amax(1, keepdim=True).clamp(min=1))

    compiled = triton.check(exchange, randn(9, 75), *torch.randint(9, (2, 50)), dynamic=dynamic)
    assert any("atomic_add" in x.body and "tl.sum" in x.body for x in compiled.kernels)


def test_a_scatter_that_adds_a_whole_row_to_one_place_adds_every_element(triton):
    def totals(x, at):
        return x.amax(1), x.new_zeros(7).index_put((at[:, None].expand(x.shape),), x[:, :1], accumulate=True)

    triton.check(totals, randn(50, 24), torch.randint(7, (50,)))


def test_a_value_whose_uses_meet_again_is_not_stored_before_a_pool(engine):
    def fn(x):
        x = x.tanh().exp().erf()
        return torch.max_pool2d(torch.where(x > 0.5, x, x.sin()), 2)

    assert launches(engine.check(fn, randn(2, 3, 16, 16))) == 1


def test_a_weight_for_each_pair_of_points_is_never_stored(engine):
    def pull(position, mass):
        apart = position[None] - position[:, None]
        return (apart * (mass * (apart.square().sum(-1) + 0.01) ** -1.5)[..., None]).sum(1)

    compiled = engine.check(pull, randn(96, 3), torch.rand(96))  # A ragged end may get a loop of its own.
    assert sum(kernel.body.count("sqrt") for kernel in compiled.kernels) == 1
    assert "[96, 96]" not in "".join(x for x in listing(compiled, "fuse").splitlines() if x.endswith("# stored"))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dim", [0, 1])
def test_a_cpu_computes_only_the_part_of_a_large_concat_that_it_writes(dim, dynamic):
    def fn(x):
        joined = torch.cat([x.sin(), x.cos(), x], dim)
        return joined, joined.amax(1)

    compiled = Engine("cpp").check(fn, randn(200, 70), dynamic=dynamic)
    assert not any("inside" in kernel.body for kernel in compiled.kernels)
