"""Generated kernels give eager's values, dtypes and strides, in both languages."""

import math
import platform
import shutil

import pytest
import torch
import torch.nn.functional as F
from torch import randn

import compiler_lab as lab
from compiler_lab.runtime import cpp_build
from tests.support.engine import launches

NAN, INF = math.nan, math.inf


def ids(limit, *shape):
    return torch.randint(limit, shape)


def rope(q, cos, sin):
    q = q.transpose(1, 2)
    return q * cos + torch.cat((-q[..., 8:], q[..., :8]), -1) * sin


def written_softmax(x):
    e = (x - x.amax(-1, keepdim=True)).exp()
    return e / e.sum(-1, keepdim=True)


# Name -> a program, its inputs, and the launches that it should take.
PROGRAMS = {
    "ragged": (lambda x: torch.sin(torch.cos(x)), lambda: [randn(5003)], 1),
    "no dimensions": (lambda x, y: x * y + 1, lambda: [randn(()), randn(())], 1),
    "broadcast": (lambda x, y, z: x * y + z, lambda: [randn(3, 1, 7), randn(5, 1), randn(())], 1),
    "transposed": (lambda a, b: (a + b.t()).relu(), lambda: [randn(70, 130), randn(130, 70)], 1),
    "permuted": (lambda x: x.permute(0, 3, 1, 2).contiguous() + 1, lambda: [randn(2, 9, 11, 70)], 1),
    "reshape of a transpose": (lambda x: x.t().reshape(4, 15).exp(), lambda: [randn(6, 10)], 1),
    "strided input": (lambda x: x * 2, lambda: [randn(9, 21)[1:, 1::3]], 1),
    "misaligned input": (lambda x: x * 2, lambda: [randn(2049)[1:]], 1),
    "flip and pad": (lambda x: F.pad(x.flip(0, 1), (2, -1, 1, 3), value=0.5).reshape(-1)[::3] * 2,
                     lambda: [randn(5, 7)], 1),
    "rope": (rope, lambda: [randn(2, 12, 3, 16), randn(12, 16), randn(12, 16)], 1),
    "concat of many": (lambda x: torch.cat([x[:, :n] * n for n in range(1, 7)], 1) + 1, lambda: [randn(4, 8)], 7),
    "softmax": (lambda x: x.softmax(-1), lambda: [randn(7, 300)], 1),
    "written softmax": (written_softmax, lambda: [randn(3, 5, 64)], 1),
    "softmax of columns": (lambda x: x.softmax(0), lambda: [randn(50, 70)], 1),
    "long rows": (lambda x: x.log_softmax(-1), lambda: [randn(3, 20011)], None),
    "layer norm": (lambda x, r, w, b: F.layer_norm(x + r, (96,), w, b),
                   lambda: [randn(2, 5, 96), randn(2, 5, 96), randn(96), randn(96)], 1),
    "group norm": (lambda x, w: F.silu(F.group_norm(x, 2, w)), lambda: [randn(3, 6, 5, 5), randn(6)], 1),
    "siblings": (lambda x: (x.sum(1), x.amax(1), x.sin()), lambda: [randn(20, 50)], 1),
    "rows and columns": (lambda x: (x.sum(0), x.sum(1)), lambda: [randn(20, 50)], 2),
    "whole sum": (lambda x: x.abs().mean(), lambda: [randn(70001)], 2),
    "column statistics": (lambda x: x.var(0) + x.mean(0), lambda: [randn(8192, 136) + 5], 2),
    "ragged variance": (lambda x: x.std(0), lambda: [randn(8209, 136)], None),
    "apart dimensions": (lambda x: x.sum((0, 2)), lambda: [randn(6, 5, 7)], 1),
    "reduced broadcast": (lambda x: x.expand(40, 30).sum(0), lambda: [randn(1, 30)], 1),
    "product": (lambda x: (1 + x / 9).prod(1), lambda: [randn(4, 30)], 1),
    "any and all": (lambda x: ((x > 2).any(1), (x > -2).all(1)), lambda: [randn(9, 40)], 1),
    "running sums": (lambda x: (x.cumsum(1), (x > 0).cumsum(0)), lambda: [randn(12, 37)], 2),
    "long running sum": (lambda x: x.cumsum(1), lambda: [ids(9, 2, 17000)], None),
    "embedding": (lambda t, i: F.layer_norm(F.embedding(i, t), (24,)), lambda: [randn(11, 24), ids(11, 3, 5)], None),
    "subscripts": (lambda x, i, j: x[i, :, j] + x[:, i % 3, j].sum(),
                   lambda: [randn(5, 3, 7), ids(5, 4, 1) - 5, ids(7, 2)], None),
    "gather": (lambda x, i: x.gather(1, i), lambda: [randn(5, 9), ids(9, 4, 12)], None),
    "index add": (lambda x, i, y: x.index_add(0, i, y) * 2, lambda: [randn(5, 9), ids(5, 40), randn(40, 9)], None),
    "scatter": (lambda x, i: x.scatter(1, i, 2.0), lambda: [randn(5, 9), ids(9, 5, 1)], None),
    "max pool": (lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True), lambda: [randn(2, 3, 9, 10)], None),
    "average pool": (lambda x: F.avg_pool2d(x, 4, 3, 1, True, False), lambda: [randn(2, 3, 11, 10)], 1),
    "adaptive pool": (lambda x: F.adaptive_avg_pool2d(x, (3, 4)), lambda: [randn(2, 3, 7, 9)], None),
    "nearest": (lambda x: F.interpolate(x, (7, 10)), lambda: [randn(2, 3, 4, 5)], 1),
    "reflection": (lambda x: F.pad(x, (2, 1, 1, 3), "reflect"), lambda: [randn(2, 3, 4, 5)], 1),
    "causal mask": (lambda x: x + torch.full((9, 9), -INF, device=x.device).triu(1), lambda: [randn(2, 9, 9)], 1),
    "counters": (lambda x: x + torch.arange(600, device=x.device) * 9_000_000, lambda: [ids(9, 600)], 1),
    "empty": (lambda x, y: (x * 2, x.sum(0) + y), lambda: [randn(0, 3), randn(3)], 1),
    "products": (lambda a, b: (a.sin() @ b.t()).relu() @ b, lambda: [randn(2, 5, 8).double(), randn(6, 8).double()], 2),
}  # fmt: skip


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(engine, name):
    fn, inputs, expected = PROGRAMS[name]
    compiled = engine.check(fn, *inputs())
    assert expected is None or launches(compiled) == expected


@pytest.mark.parametrize(
    "name", ["transposed", "rope", "softmax", "softmax of columns", "column statistics", "max pool"]
)
def test_program_with_symbolic_sizes(engine, name):
    fn, inputs, _ = PROGRAMS[name]
    assert engine.check(fn, *inputs(), dynamic=True).kernels[0].sizes


SPECIAL = torch.tensor([0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.5, 20.0, -100.0, 88.0, 1e-40, -1e30, INF, -INF, NAN])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_functions_of_special_values(engine, dtype):
    def functions(x):
        exact = (x.neg(), x.abs(), x.floor(), x.ceil(), x.trunc(), x.round(), x.sign(), x.isnan(), x.isinf(), x.relu())
        roots = (x.sqrt(), x.rsqrt(), x.reciprocal(), x.neg().reciprocal(), x**3, x.clamp(-1, 2), x.nan_to_num())
        return exact, roots, x.exp(), x.expm1(), x.log(), x.log1p(), x.tanh(), x.sigmoid(), x.erf(), x.atan(), x.cos()

    engine.check(functions, SPECIAL.to(dtype))


def test_pairs_of_special_values(engine):
    def functions(a, b):
        return (
            a / b,
            a.maximum(b),
            a.minimum(b),
            a.fmax(b),
            a < b,
            a != b,
            a.copysign(b),
            a.atan2(b),
            a.where(a > 0, -0.0),
        )

    engine.check(functions, SPECIAL[:, None], SPECIAL)


@pytest.mark.parametrize(("fn", "low", "high"), [(torch.exp, -103, 88.7), (torch.tanh, -9, 9), (torch.erf, -5, 5)])
def test_our_own_functions_are_within_two_units(cpp, fn, low, high):
    x = torch.cat([torch.linspace(low, high, 200_001), 10.0 ** torch.linspace(-30, 0, 1000)])
    compiled = cpp.check(lambda x: fn(x), x)
    exact = fn(x.double())
    unit = torch.nextafter(exact.float(), torch.tensor(INF)).double() - exact.float().double()
    assert ((compiled.run(x)[0] - exact).abs() / unit).max() <= 2


@pytest.mark.parametrize(("fn", "low", "high"), [(torch.tanh, 4, 8), (torch.erf, 2, 3.5)])
def test_differences_of_results_near_one_are_as_accurate_as_eagers(cpp, fn, low, high):
    x = torch.linspace(low, high, 10_000)
    compiled = cpp.check(lambda x: 1 - fn(x), x)
    ours, eagers = ((y - (1 - fn(x.double()))).norm() for y in (compiled.run(x)[0], 1 - fn(x)))
    assert ours <= 1.1 * eagers


@pytest.mark.parametrize("dim", [0, 1])
def test_nan_wins_and_ties_go_to_the_first(engine, dim):
    x = torch.arange(40.0 * 35).reshape(40, 35) % 7
    x[0, 0] = x[1, 18] = x[39, 34] = NAN
    x[2, 3], x[2, 30] = INF, -INF
    engine.check(lambda x: (x.amax(dim), x.amin(dim), x.argmax(dim), x.min(dim)), x)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8])
def test_integers_round_and_wrap_as_eager(engine, dtype):
    def arithmetic(a, b):
        divided = (a // b, a % b, torch.div(a, b, rounding_mode="trunc"), a.fmod(b), a / b)
        return divided, a * a * b * 77, -a, ~a ^ b, a << b, a >> b, a.abs().sum(0), a.amax(0), a**3, a.float() > 2.5

    limits = torch.iinfo(dtype)
    a = torch.tensor([limits.max, limits.min + 1, *range(-9, 10)]).to(dtype)[:, None]
    engine.check(arithmetic, a, torch.tensor([-5, -3, -1, 1, 2, 7]).to(dtype))


def test_booleans(engine):
    engine.check(
        lambda a, b: (a + b, a * b, a < b, ~a, a ^ b, a.sum(), a.where(b, False), a * 2.5), randn(40) > 0, randn(40) > 0
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_cast_that_is_asked_for_rounds_exactly(engine, dtype):
    x = torch.cat(
        [randn(4000) * 10.0 ** torch.randint(-9, 6, (4000,)), torch.tensor([257.0, 2049.0, 65519.9, 65520.0])]
    )
    engine.check(
        lambda x: (x.to(dtype), x.to(dtype).float(), x.to(dtype).long().clamp(-9999, 9999) * (x.abs() < 6e4)),
        x,
        tolerance=0,
    )


def test_fused_intermediates_keep_float32(engine):
    x = engine.place(torch.full((64,), 300.0, dtype=torch.float16))
    compiled = engine.check(lambda x: (x * x).sqrt(), x.cpu() / 100)
    assert compiled.run(x)[0].eq(300).all()  # 300 * 300 overflows float16.


def test_a_narrow_value_equals_its_own_maximum(engine):
    def is_largest(a, b):
        y = a * b
        return y == y.amax(0).t().contiguous().t()

    engine.check(is_largest, randn(30, 4, 5).bfloat16(), randn(30, 4, 5).bfloat16())


def test_long_sums_are_within_a_millionth_of_eagers_accuracy(cpp):
    x = torch.rand(3_000_000) + 100
    for fn in (lambda x: x.sum(), lambda x: x.view(-1, 30).sum(0), lambda x: x.view(-1, 30).var(0)):
        exact = fn(x.double())
        ours, eager = cpp.check(fn, x).run(x)[0], fn(x)
        assert (ours - exact).abs().max() <= 2 * (eager - exact).abs().max() + 1e-6 * exact.abs().max()


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("runs", "length"), [(10, 20), (8, 8), (1000, 7), (8, 196), (8, 784), (2, 4096)])
def test_a_sum_over_several_axes_is_within_twice_eagers_error(cpp, runs, length, dynamic):
    def fn(x):
        return x.sum((0, 2))

    x = randn(runs, 256, length)
    fast, exact = lab.compile(fn, dynamic=dynamic), fn(x.double())
    assert (fast(x) - exact).norm() <= 2 * (fn(x) - exact).norm()
    assert cpp.graphs(fast)


@pytest.mark.gpu
def test_more_elements_than_32_bits_count():
    x = torch.zeros(2**31 + 4096, dtype=torch.int8, device="cuda")
    x[-1] = 5
    fast = lab.compile(lambda x: x.flip(0) + 1)
    y = fast(x)
    assert lab.report_of(fast).kernels and y[0] == 6 and y[1:].eq(1).all()


def test_a_cpu_kernel_counts_past_32_bits():
    """It is not compared with eager, which widens all the elements first and so needs 17 GB."""
    fast = lab.compile(lambda x: x.expand(2**16 + 1, 2**15).sum())
    assert fast(torch.ones(2**15, dtype=torch.int8)) == 2**31 + 2**15
    assert lab.report_of(fast).kernels and not lab.report_of(fast).errors


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_special_functions_over_their_whole_range(engine, dtype):
    def functions(x, p):
        bessel = (x.i0(), torch.special.i1(x), torch.special.i0e(x), torch.special.i1e(x))
        tails = (torch.special.erfcx(x), torch.special.log_ndtr(x), torch.special.ndtri(p), (2 * p - 1).erfinv())
        return bessel, tails, x.digamma(), p.erfinv()

    x = torch.cat([torch.linspace(-30.1, 30.1, 200), 10.0 ** torch.linspace(-20, 20, 30), SPECIAL])
    p = torch.cat([torch.rand(200), 10.0 ** -torch.linspace(0, 30, 30), SPECIAL])
    engine.check(functions, x.to(dtype), p.to(dtype))


@pytest.mark.parametrize("reduce", ["amax", "amin", "sum", "mean"])
def test_scattered_and_running_reductions_keep_nan(engine, reduce):
    def functions(x, index, source):
        scattered = [x.scatter_reduce(0, index, source, reduce, include_self=own) for own in (False, True)]
        return scattered, source.cummax(0), source.cummin(1)

    source = randn(40, 9).round()
    source[3, 4], source[30, 0], source[7, 7] = NAN, -NAN, -INF
    engine.check(functions, randn(12, 9), ids(11, 40, 9), source)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_resizing_a_large_image(engine, mode):
    def resize(x):
        return [F.interpolate(x, mode=mode, **how) for how in ({"size": (5, 1777)}, {"scale_factor": 0.7})]

    engine.check(resize, randn(1, 2, 6, 1000))


def test_lists_of_tensors_as_an_optimizer_updates_them(engine):
    def update(weights, gradients, moments):
        torch._foreach_lerp_(moments, gradients, 0.1)
        roots = torch._foreach_sqrt(torch._foreach_addcmul(torch._foreach_abs(moments), gradients, gradients, 0.5))
        torch._foreach_addcdiv_(weights, moments, roots, [-0.1, -0.2, -0.3])
        torch._foreach_mul_(gradients, torch.stack(torch._foreach_norm(gradients)).sum())

    engine.check(update, *([randn(5, 7), randn(()), randn(33)] for _ in range(3)))


def test_a_scale_of_no_dimensions_is_not_rounded_to_half(cpp):
    cpp.check(lambda x, scale: x * scale, randn(9).half() / 100, torch.tensor(65536.0))


def test_a_mask_takes_values_in_turn_and_refuses_too_few(cpp):
    def fill(x, mask, values):
        x[:, mask] = values

    mask = torch.tensor([True, False, True, True])
    run = cpp.check(fill, randn(2, 4, 5), mask, randn(3, 5)).run
    with pytest.raises(RuntimeError, match="do not fit the mask"):
        run(randn(2, 4, 5), ~mask, randn(3, 5))


@pytest.mark.parametrize("compiler", ["clang++", "g++ -mno-avx512f", "g++ -mno-avx"])
def test_other_compilers_and_older_processors(cpp, compiler, monkeypatch):
    if not shutil.which(compiler.split()[0]) or ("-mno" in compiler and platform.machine() != "x86_64"):
        pytest.skip(f"needs {compiler}")
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setattr(cpp_build, "_loaded", {})

    def functions(x, y):
        return F.gelu(x + y.t()).softmax(1), x.tanh().sum(0), x.sin().half(), x.bfloat16().t().contiguous()

    cpp.check(functions, randn(70, 300), randn(300, 70))


def test_index_arithmetic_that_the_assembler_gets_wrong_in_pairs(engine):
    x = torch.randint(-2, 3, (1 + 5 * 70 * 7,), dtype=torch.int8)[1:].view(5, 70, 7)
    compiled = engine.check(lambda x: x.unfold(-2, 2, 1).count_nonzero(), x)
    assert not any("16x2" in kernel.assembly.get("ptx", "") for kernel in compiled.kernels)


def test_indices_with_different_strides_give_eagers_layout(engine):
    rows, columns = torch.randint(6, (2, 4)).T, torch.randint(4, (1, 1))
    engine.check(lambda x, rows, columns: x[rows, columns], torch.randn(6, 4), rows, columns)
    engine.check(lambda x, rows: x[rows, rows], torch.randn(6, 6), rows)


def test_a_choice_by_data_in_a_scalar_loop_has_no_branch_and_keeps_every_bit(cpp):
    def fn(x, y, at):
        return torch.zeros(300).index_copy(0, at, torch.where(x > 0, x, y)), torch.where(x > 0, y * 2, x)

    x, y = randn(2, 200)
    x[::7], y[::3], y[1::3] = NAN, -0.0, -INF
    scatter, pointwise = (cpp.check(lambda *given, n=n: fn(*given)[n], x, y, torch.randperm(200)) for n in (0, 1))
    assert any("choose(" in kernel.body for kernel in scatter.kernels)
    assert not any("choose(" in kernel.body for kernel in pointwise.kernels)
    fast, at = lab.compile(fn), torch.arange(200)
    assert torch.equal(fast(x, y, at)[0].view(torch.int32), fn(x, y, at)[0].view(torch.int32))
    cpp.graphs(fast)
