"""C++ kernels that spell their vector lanes out, go through transposed tiles, or fetch awkward loads first."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn

import compiler_lab as lab
from tests.support.engine import Engine, artifact, launches, listing

CPP = Engine("cpp")


@pytest.fixture(autouse=True, params=["AVX2", "AVX512"])
def with_masks(monkeypatch, request):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: request.param)


def source(compiled):
    return "\n".join(kernel.body for kernel in compiled.kernels)


SHORT = {
    "pointwise": lambda x: (x.abs() + x[:, :1].abs()).log(),
    "softmax of rows": lambda x: x.softmax(2),
    "softmax of a middle axis": lambda x: x.softmax(1),
    "product": lambda x: x.tanh().prod(2),
    "greatest of negatives": lambda x: (-x.abs() - 2).amax(2),
    "least of positives": lambda x: (x.abs() + 2).amin(2),
    "sum over two axes": lambda x: x.exp().sum((0, 2)),
}


@pytest.mark.parametrize("length", [13, 19, 47])
@pytest.mark.parametrize("name", SHORT)
def test_lanes_past_the_end_of_a_short_loop_change_nothing(name, length):
    assert "live" in source(CPP.check(SHORT[name], randn(3, 21, length)))


@pytest.mark.parametrize("place", [0, 7, 18])
def test_a_nan_in_any_lane_wins(place):
    x = randn(4, 19)
    x[1, place] = torch.nan
    assert "max_of_lanes" in source(CPP.check(lambda x: x.amax(1), x))


def test_a_lane_past_the_end_fails_no_check():
    table, at = randn(1, 5), torch.zeros(4, 19, dtype=torch.int64)  # Such a lane reads 1, which is out of range.
    CPP.check(lambda table, at: table[:, 0][at].sin(), table, at)


@pytest.mark.parametrize("shape", [(2, 24, 9, 31), (1, 130, 8, 17), (3, 9, 15, 15)])
def test_a_result_that_lies_across_its_operands_is_written_by_tiles(shape):
    x, y = (randn(shape).contiguous(memory_format=torch.channels_last) for _ in range(2))
    compiled = CPP.check(lambda x, y: F.max_pool2d(x * y, 2).tanh().contiguous(), x, y)
    assert "store_transposed" in source(compiled) and launches(compiled) == 1


def test_gathered_elements_are_fetched_before_costly_work():
    compiled = CPP.check(lambda x, at: x.gather(1, at).tanh(), randn(6, 37), torch.randint(37, (6, 37)))
    assert "_fetched" in source(compiled)


SCATTERS = {
    "sum": lambda x, at: x.new_zeros(4, 9).scatter_add(1, at, x.exp()),
    "of gathered": lambda x, at: x.new_zeros(4, 9).scatter_add(1, at, x.gather(1, at).tanh() * x),
    "into its own operand": lambda x, at: x.clone().scatter_add_(1, at, x.sigmoid()),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("length", [37, 300])
@pytest.mark.parametrize("name", SCATTERS)
def test_a_scatters_costly_values_are_made_first(name, length, dynamic):
    compiled = CPP.check(SCATTERS[name], randn(4, length), torch.randint(9, (4, length)), dynamic=dynamic)
    assert "_fetched" in source(compiled)


def test_masks_that_a_column_keeps_are_as_wide_as_its_numbers():
    kernels = source(CPP.check(lambda x: F.avg_pool2d(x, 3, 1, 1).mean(1), randn(2, 56, 16, 16)))
    assert "int inside_lanes" in kernels and "uint8" not in kernels


def test_costly_work_around_a_scan_has_loops_of_its_own():
    compiled = CPP.check(lambda x: x.tanh().cumsum(1).sin(), randn(5, 300))
    assert launches(compiled) == 1 and source(compiled).count("#pragma omp simd") == 2


def test_a_short_last_axis_is_unrolled():
    compiled = CPP.check(lambda x, scale: (x * scale).sin(), randn(500, 3), randn(3))
    assert "#pragma GCC unroll 3" in source(compiled)


def test_without_masks_the_compiler_ends_the_loop(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    assert "lanes=" not in listing(CPP.check(SHORT["softmax of rows"], randn(3, 21, 19)), "tiles")


@pytest.mark.parametrize("width", [2, 3, 4])
@pytest.mark.parametrize("rows", [3, 36])
def test_neighbouring_loads_under_a_mask_keep_their_order(rows, width):
    CPP.check(lambda x: (F.pad(x * 2, (0, 0, 1, 0)), F.pad(x.roll(1, 1), (0, 0, 0, 2)) * 2), randn(rows, width))


TOGETHER = {
    "softmax": lambda x, w: x.softmax(-1) * w,
    "a scan among reductions": lambda x, w: (x * w).cumsum(-1).log_softmax(-1).amin(-1),
    "two operands": lambda x, w: F.layer_norm(x + x.flip(0), w.shape, w),
}


@pytest.mark.parametrize("shape", [(64, 16), (101, 10), (2, 37, 21)])
@pytest.mark.parametrize("name", TOGETHER)
def test_short_rows_take_a_lane_each(name, shape):
    x = randn(shape)
    compiled = CPP.check(TOGETHER[name], x, randn(shape[-1]))
    assert ("load_transposed" in source(compiled)) == (name != "two operands" or x.ndim == 3)


def test_a_mask_that_all_lanes_share_moves_the_address_instead():
    compiled = CPP.check(lambda x: F.pad(x, (0, 0, 1, 2, 2, 1)).tanh(), randn(3, 4, 32))
    assert "? x_ptr" not in source(compiled)


def test_costly_work_stays_out_of_a_scan_that_is_too_long_for_the_stack():
    compiled = CPP.check(lambda x: x.tanh().cumsum(0).atan(), torch.rand(40_000))
    assert launches(compiled) == 3 and source(compiled).count("#pragma omp simd") == 2


def schedules(compiled):
    return [tiled.schedule for tiled in artifact(compiled, "tiles").of_nest.values()]


BORDERED = {
    "zeros": lambda x: F.pad(x, (3, 2)).exp(),
    "a reflection": lambda x: F.pad(x, (2, 1), mode="reflect").sin(),
    "a roll": lambda x: x + x.roll(3, 2) * x.roll(-2, 2),
    "a pool": lambda x: F.avg_pool2d(x, 3, 1, 1).tanh(),
    "a reduction": lambda x: F.pad(x, (1, 4), value=-1.0).exp().sum(2),
    "a concatenation": lambda x: torch.cat([x[..., -2:], x], 2).sin().amax(2),
}


@pytest.mark.parametrize("length", [32, 45, 4099])
@pytest.mark.parametrize("name", BORDERED)
def test_borders_get_loops_of_their_own(name, length):
    assert any(x.peels for x in schedules(CPP.check(BORDERED[name], randn(2, 3, length))))


CHAINS = {
    "pointwise": lambda x: F.mish(x.tanh()) * x,
    "a sum": lambda x: F.silu(x.sin()).sum(1),
    "a softmax": lambda x: F.gelu(x).softmax(1),
    "columns": lambda x: x.exp().log1p().amax(0),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("length", [37, 1300])
@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_of_costly_functions_goes_by_stages(name, length, dynamic):
    assert any(x.staged for x in schedules(CPP.check(CHAINS[name], randn(9, length), dynamic=dynamic)))


@pytest.mark.parametrize("groups", [4, 12, 24])
def test_the_few_channels_of_a_group_share_vectors_with_their_neighbours(groups):
    x = randn(2, 24, 9, 13).contiguous(memory_format=torch.channels_last)
    compiled = CPP.check(lambda x, gain: F.group_norm(x, groups, gain).relu(), x, randn(24))
    assert all(x.blocks[0] >= 16 for x in schedules(compiled) if len(x.blocks) == 2)


def test_exp_is_within_two_units_in_the_last_place():
    ends = torch.tensor([-torch.inf, -1e30, -104.1, -0.0, 88.72, 88.73, 89.1, 1e30, torch.inf, torch.nan])
    x, fast = torch.cat([torch.linspace(-105, 88.7, 1_000_003), ends]), lab.compile(lambda x: x.exp())
    torch.testing.assert_close(fast(x), x.double().exp().float(), rtol=2 * 2**-23, atol=2**-149, equal_nan=True)
    assert "vector_exp" in source(*CPP.graphs(fast))


APART = {
    "pointwise": lambda x: (x[:, 2] - x[:, 0]) * (x[:, 3] - x[:, 1]),
    "a sum": lambda x: (x[:, 0] * x[:, 3]).sum(),
    "backwards": lambda x: (x[:, 0] - x[:, 1]).flip(0).exp(),
    "a pair in each lane": lambda x: x[:, :2].flip(1).t().contiguous(),
}


@pytest.mark.parametrize("name", APART)
def test_a_long_stride_between_lanes_is_hidden_from_the_cpp_compiler(name):
    loads = [line for line in source(CPP.check(APART[name], randn(75, 256))).splitlines() if "x_ptr[" in line]
    assert any(" + zero * " in line for line in loads)


SLIDING = {
    "a mean": lambda x: x - F.avg_pool1d(x, 25, 1, 12),
    "a maximum": lambda x: F.max_pool1d(x, 12, 1, 5),
    "a deviation": lambda x: x.unfold(1, 20, 1).std(2),
    "a filter": lambda x: (x.unfold(1, 11, 1) * x[0, :11].flip(0)).sum(2),
    "a long sum": lambda x: (x + 100).unfold(1, 300, 1).sum(2),
}


@pytest.mark.parametrize("name", SLIDING)
def test_windows_that_slide_get_a_lane_each(name):
    assert schedules(CPP.check(SLIDING[name], randn(3, 723)))[-1].blocks[0]


@pytest.mark.parametrize("length", [81, 140])
def test_only_the_last_vector_of_a_ragged_row_is_masked(length):
    compiled = CPP.check(lambda x, w: (x + w).softmax(1), randn(50, length), randn(length))
    assert any(x.peels and x.lanes for x in schedules(compiled))


ACROSS_ROWS = {
    "a bag of embeddings": lambda table, ids: table[ids].mean(1),
    "weighted neighbours": lambda table, ids: (table[ids] * ids[..., None]).amax(1),
    "a step of a chain": lambda table, ids: (ids[:, :, None] + table[:20]).logsumexp(1),
}


@pytest.mark.parametrize("name", ACROSS_ROWS)
def test_lanes_take_the_columns_of_rows_that_they_would_have_to_gather(name):
    compiled = CPP.check(ACROSS_ROWS[name], randn(30, 37), torch.randint(30, (300, 20)))
    assert any(x.blocks[0] for x in schedules(compiled) if len(x.blocks) == 2)
    assert not any("_fetched" in kernel.body for kernel in compiled.kernels)


def test_a_choice_of_loaded_values_keeps_their_bits():
    x = torch.tensor([torch.nan, -0.0, torch.inf, 1e-42, 3.0]).repeat(20)
    fast = lab.compile(fn := lambda x, mask: x.masked_fill(mask, -0.0))
    mask = torch.arange(100) % 3 == 0
    assert torch.equal(fast(x, mask).view(torch.int32), fn(x, mask).view(torch.int32))
    assert "choose(" in CPP.graphs(fast)[0].kernels[0].body
