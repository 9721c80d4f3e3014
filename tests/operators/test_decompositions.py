"""`decompose` shows a lowering, and `register_decomposition` changes it."""

import pytest
import torch
import torch.nn.functional as F

import compiler_lab as lab
from compiler_lab.extending import decompose, register_decomposition
from compiler_lab.prims.decompose import REGISTERED

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def nothing_stays_registered():
    yield
    REGISTERED.clear()


def sources(fast):
    report = lab.report_of(fast)
    assert not report.errors
    return [kernel.source for kernel in report.kernels]


def test_an_operator_shows_as_aten_and_as_prims():
    lowered = decompose(torch.softmax, torch.ones(4, 8), dim=1)
    assert {"reduce", "exp", "div"} <= set(lowered.prim_names)
    assert "aten._softmax(x, 1, False)" in repr(lowered) and "reduce(x, 'max', (1,))" in repr(lowered)


def test_library_calls_and_fallbacks_are_named_and_the_examples_are_untouched():
    x = torch.ones(3, 3)
    lowered = decompose(lambda x: torch.special.airy_ai(x.mul_(2) @ x), x)
    assert (lowered.library_calls, lowered.fallbacks) == (("aten.mm",), ("aten.special_airy_ai",))
    assert x.eq(1).all()


def test_a_module_can_be_decomposed():
    assert "rsqrt" in decompose(torch.nn.LayerNorm(8), torch.ones(4, 8)).prim_names


def test_what_cannot_be_shown_says_why():
    with pytest.raises(ValueError, match=r"aten\.nonzero.* is unknown until it runs"):
        decompose(torch.nonzero, torch.ones(3))
    with pytest.raises(TypeError, match="takes an operator or a function"):
        decompose("softmax", torch.ones(3))
    with pytest.raises(RuntimeError):
        decompose(torch.add, torch.ones(3), torch.ones(4))


def test_a_registered_decomposition_fires_in_code_that_was_already_compiled_until_it_is_removed():
    x, fast = torch.randn(64), lab.compile(lambda x: F.gelu(x))
    fast(x)

    @register_decomposition(aten.gelu)
    def quick_gelu(x, approximate="none"):
        return x * torch.sigmoid(1.702 * x)

    torch.testing.assert_close(fast(x), quick_gelu(x))
    assert "1.702" in sources(fast)[-1]
    register_decomposition(aten.gelu, None)
    torch.testing.assert_close(fast(x), F.gelu(x))


def test_it_may_replace_a_library_call_decline_and_use_its_own_operator():
    @register_decomposition(aten.mm)
    def small_product(a, b):
        return (a[:, :, None] * b).sum(1) if a.shape[1] <= 4 else NotImplemented

    register_decomposition(aten.exp, lambda x: torch.exp(x / 2) ** 2)
    assert decompose(torch.mm, torch.ones(2, 4), torch.ones(4, 2)).library_calls == ()
    assert decompose(torch.mm, torch.ones(2, 5), torch.ones(5, 2)).library_calls == ("aten.mm",)
    assert decompose(torch.exp, torch.ones(2)).prim_names == ("div", "exp", "mul")


def test_a_custom_operator_stops_being_a_fallback():
    @torch.library.custom_op("decomposed::cube", mutates_args=())
    def cube(x: torch.Tensor) -> torch.Tensor:
        return x**3

    cube.register_fake(lambda x: torch.empty_like(x))
    assert decompose(cube, torch.ones(3)).fallbacks == ("decomposed.cube",)
    register_decomposition(cube, lambda x: x * x * x)
    x, fast = torch.randn(9), lab.compile(lambda x: cube(x) + 1)
    torch.testing.assert_close(fast(x), x**3 + 1)
    assert len(sources(fast)) == 1 and not lab.report_of(fast).fallbacks


@pytest.mark.parametrize(
    ("wrong", "complaint"),
    [(lambda x: x.sum(), r"returns f32\[\(\)\]"), (lambda x: x.mul_(2), "writes"), (lambda: 0, "raised TypeError")],
)
def test_a_decomposition_that_does_not_fit_is_named_and_the_code_still_runs(wrong, complaint):
    register_decomposition(aten.sin, wrong)
    x = torch.randn(5)
    with pytest.raises(ValueError, match=f"registered for aten.sin {complaint}"):
        decompose(torch.sin, x)
    torch.testing.assert_close(lab.compile(lambda x: x.sin())(x), x.sin())


def test_only_operators_that_reach_the_lowering_can_be_registered():
    with pytest.raises(TypeError, match=r"such as torch\.ops\.aten\.gelu"):
        register_decomposition(F.gelu)
    with pytest.raises(ValueError, match="never reaches the lowering"):
        register_decomposition(aten.linear)
