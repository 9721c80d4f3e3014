"""Scans, stencils and products whose shape would leave most of a GPU idle, or to a slow kernel of the library."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import randn

import compiler_lab as lab
from compiler_lab.fuse.steps import Group
from tests.operators.compare import assert_agrees, with_gradients
from tests.support.engine import launches, rules_fired
from tests.support.products import planned


def trained(engine, fn, *operands):
    given, fast = [x.requires_grad_() for x in engine.place(operands)], lab.compile(fn, fullgraph=True)
    assert_agrees(with_gradients(given, *given), fast, fn)
    (compiled,) = engine.graphs(fast)
    return compiled


@pytest.mark.parametrize("shape, dim", [((1031, 3), 0), ((2, 20_001), 1), ((2, 1280, 5), 1)])
def test_a_long_scan_is_split(engine, shape, dim):
    compiled = engine.check(lambda x: ((x * 2).cumsum(dim), x.cummax(dim)), randn(shape))
    assert ("split-scan" in rules_fired(compiled)) == (engine.language == "triton")


@pytest.mark.parametrize("shape, dim", [((1_000_000, 13), 0), ((3, 5_000_000), 1)])
def test_a_long_scan_has_work_for_every_processor(shape, dim):
    plan, _ = planned(lambda x: x.cumsum(dim), [shape], dtype=torch.float32)
    assert max(kernel.programs for kernel in plan.kernels) > 1000


@pytest.mark.parametrize("shape, dim", [((20_000, 3), 0), ((2, 40_000), 1)])
def test_a_long_product_of_factors_near_one_keeps_its_digits(engine, shape, dim):
    trained(engine, lambda x: x.cumprod(dim), 1 + torch.rand(shape) / shape[dim])


def test_the_gradient_of_a_running_product_is_exact_at_zeros(engine):
    x = torch.rand(4, 70) + 0.5
    x[1, 0] = x[2, 9] = x[3, 5] = x[3, 40] = 0
    compiled = trained(engine, lambda x: x.cumprod(1), x)
    assert "cumprod-gradient" in rules_fired(compiled) and launches(compiled) < 9


DEPTHWISE = {
    "padded": ((2, 8, 9, 10), (3, 3), {"padding": 1}),
    "strided": ((2, 8, 9, 10), (3, 2), {"stride": 2, "padding": (2, 0)}),
    "dilated": ((1, 4, 12, 11), (3, 3), {"padding": 2, "dilation": (2, 1)}),
    "more padding than window": ((1, 4, 6, 6), (1, 2), {"padding": 2}),
    "a sequence": ((2, 8, 30), (4,), {"padding": 3}),
    "a volume": ((1, 4, 5, 6, 7), (1, 3, 3), {"padding": 1}),
}


@pytest.mark.parametrize("name", DEPTHWISE)
def test_a_depthwise_convolution_is_generated(engine, name):
    shape, window, settings = DEPTHWISE[name]

    def fn(x, w, b):
        return getattr(F, f"conv{len(window)}d")(x, w, b, groups=shape[1], **settings).tanh()

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        compiled = trained(engine, fn, randn(shape), randn(shape[1], 1, *window) / 4, randn(shape[1]))
    assert ("aten.convolution" not in compiled.library_calls) == (engine.language == "triton")


def test_a_channels_last_stencil_reads_its_weights_along_the_channels():
    def fn(x, w):
        return F.silu(F.conv2d(x.permute(0, 3, 1, 2), w, None, 1, 1, 1, 64))

    plan, _ = planned(fn, [(8, 56, 56, 64), (64, 1, 3, 3)])
    copy, stencil = plan.fused.steps
    assert isinstance(stencil, Group) and copy.stored[0].strides[0] == 1 and len(stencil.stored) == 1


@pytest.mark.parametrize("rank, settings", [(3, (3, 1, 1)), (2, (4,)), (2, (5, 2, 2, True, False)), (3, (2, 3, 1))])
def test_an_average_over_a_box_needs_no_scatter(engine, rank, settings):
    compiled = trained(engine, lambda x: getattr(F, f"avg_pool{rank}d")(x, *settings), randn(2, 2, *[9] * rank))
    assert not any("atomic" in kernel.body for kernel in compiled.kernels)


def test_the_gradient_of_a_maximum_with_its_position_is_one_kernel_and_a_check(engine):
    x = randn(6, 20)
    x[0, 3] = math.inf
    compiled = trained(engine, lambda x: (x * 2).max(1).values, x)
    assert sum(kernel.phase == "backward" for kernel in compiled.kernels) <= 2


@pytest.mark.parametrize(
    "shapes, calls",
    [([(2, 32, 150_000), (2, 150_000, 400)], ["aten.mm"] * 2), ([(64, 512, 4096), (64, 4096, 512)], ["aten.bmm"])],
)
def test_a_batch_with_few_tiles_is_multiplied_pair_by_pair(shapes, calls):
    plan, _ = planned(torch.bmm, shapes, dtype=torch.float64)
    assert [step.node.op.name for step in plan.fused.steps if not isinstance(step, Group)] == calls


def test_a_misaligned_batch_is_padded_where_that_repays_the_copy():
    def is_padded(*shapes):
        return any(decision.rule == "pad-products" for decision in planned(torch.bmm, shapes)[1])

    assert is_padded((16, 3839, 317), (16, 317, 1024)) and not is_padded((4, 50, 117), (4, 117, 64))


def test_many_long_rows_are_read_twice_for_a_norm():
    plan, _ = planned(lambda x: F.group_norm(x, 8), [(64, 64, 128, 128)], dtype=torch.float32)
    assert not any("for start" in kernel.body for kernel in plan.kernels)


CONVOLUTIONS = {
    "strided and padded": lambda x, w: F.conv2d(x, w, w[:, 0, 0, 0], 2, 1),
    "in groups": lambda x, w: F.conv2d(x, w[:, :4], None, 1, (2, 0), (2, 1), 2),
    "a grouped 1 x 1, channels-last": lambda x, w: F.conv2d(
        torch.cat([x, x], 1).permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2), w[..., :1, :1], groups=2
    ),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_small_convolution_is_a_generated_product(generating, name, dtype):
    x, w = randn(2, 8, 9, 10, dtype=dtype), randn(12, 8, 3, 3, dtype=dtype) / 8
    compiled = generating.check(lambda x, w: CONVOLUTIONS[name](x, w).relu(), x, w)
    assert not compiled.library_calls and "windowed-products" in rules_fired(compiled)


def test_an_infinite_weight_of_a_transposed_convolution_spares_the_border(generating):
    x, w = randn(1, 4, 12, 7), randn(4, 4, 5, 5)
    w[0, 0, 0, 0] = torch.inf
    compiled = generating.check(lambda x, w: F.conv_transpose2d(x, w, None, 1, 1) * 2, x, w)
    assert compiled.kernels and "windowed-products" not in rules_fired(compiled)


def test_in_a_network_only_the_first_convolution_is_generated_and_it_writes_channels_last():
    def fn(x, first, w):
        x = F.conv2d(x, first, None, 2, 1).relu()
        for _ in range(3):
            x = F.conv2d(x, w, None, 1, 1).relu()
        return x

    first, *others = planned(fn, [(64, 3, 224, 224), (32, 3, 3, 3), (32, 32, 3, 3)])[0].fused.steps
    assert first.products and first.stored[0].strides[1] == 1 and sum(not isinstance(x, Group) for x in others) == 3


@pytest.mark.gpu
@pytest.mark.parametrize("shapes", [[(13, 8, 256, 256), (32, 8, 5, 5)], [(50, 8, 19, 19, 19), (32, 8, 3, 3, 3)]])
def test_a_convolution_that_eager_computes_without_tf32_stays_as_accurate(shapes):
    def fn(x, w):
        return getattr(F, f"conv{x.ndim - 2}d")(x, w, None, 2, 1).tanh()

    x, w = (randn(shape, device="cuda") / 4 for shape in shapes)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        assert_agrees(lambda each: each(x, w), fast := lab.compile(fn), fn)
    assert lab.report_of(fast).kernels and not lab.report_of(fast).errors
