"""Complex numbers are pairs of reals in kernels, forward and backward."""

import math

import pytest
import torch
from torch import randn

import compiler_lab as lab
from tests.capture.support import graphs
from tests.operators.compare import gradients, tensors_in
from tests.support.engine import launches


def numbers(*shape):
    return randn(*shape, dtype=torch.complex64)


def rotated(q, turns):
    pairs = torch.view_as_complex(q.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns[:, None]).flatten(-2).to(q.dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_rotary_embedding_is_one_kernel_each_way(engine, dtype):
    q, turns = engine.place((randn(2, 5, 3, 8).to(dtype), numbers(5, 4)))
    fast = lab.compile(rotated, fullgraph=True)
    with torch.enable_grad():
        q.requires_grad_()
        torch.testing.assert_close(*((y := fn(q, turns), gradients(y, q)) for fn in (fast, rotated)))
    (graph,) = engine.graphs(fast)
    assert launches(graph) == 2 and not graph.library_calls


def written(a, b):
    z = a.clone()
    z.real.mul_(2)
    z.conj()[0].add_(1j)
    z.imag[1] = b.real[0]
    return z


def filtered(a, b):
    spectrum = torch.fft.rfft(a.real)
    kept = torch.zeros_like(spectrum)
    kept[:, :2] = torch.einsum("ix,ox->ox", spectrum[:, :2], b[:, :2])
    return torch.fft.irfft(kept)


def copies(a, b):
    return a.clone(), a.t().contiguous(), torch.view_as_complex(torch.view_as_real(b)).clone()


PROGRAMS = {
    "arithmetic": lambda a, b: ((a * b.conj() + 1j) / b - a.exp() * 2).abs().sum(0),
    "numbers": lambda a, b: (torch.exp(1j * a.real) + b / (2 - 1j), (a.sum() * 1j).sigmoid(), 3j / b.tanh()),
    "products": lambda a, b: (a.mH @ torch.polar(b.real, b.imag)).angle(),
    "views": lambda a, b: ((a * 2).conj(), a.conj().imag, b.real, b.mH),
    "parts": lambda a, b: ((z := a * b).real, z.imag, z.sum()),
    **{fn.__name__: fn for fn in (written, filtered, copies)},
}


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_values_layouts_aliasing_and_gradients(name, training):
    def observe(fn):
        found = tensors_in(fn(*given))
        memories = [x.untyped_storage().data_ptr() for x in (*given, *found)]
        layouts = [(x.stride(), x.is_conj(), x.is_neg(), memories.index(x.untyped_storage().data_ptr())) for x in found]
        return found, layouts, gradients(found, given, lambda seed: seed * (1 + 2j) if seed.is_complex() else seed)

    given = [numbers(3, 4).requires_grad_(training) for _ in range(2)]
    fast = lab.compile(PROGRAMS[name], fullgraph=True)
    torch.testing.assert_close(observe(fast), observe(PROGRAMS[name]), rtol=1e-5, atol=1e-4)  # Quotients are large.
    (segment,) = graphs(fast)
    assert segment.compiled.executable and not segment.compiled.notes and not segment.compiled.fallbacks


def test_several_inputs_are_written():
    def update(a, b):
        a.mul_(b)
        b.add_(a)

    given = [numbers(3), numbers(3)]
    twins, fast = [x.clone() for x in given], lab.compile(update)
    fast(*given), update(*twins)
    torch.testing.assert_close(given, twins)
    assert lab.report_of(fast).kernels and not lab.report_of(fast).errors


def test_a_step_size_that_keeps_changing_is_an_input():
    fast, z = lab.compile(lambda z, dt: z + z * dt, backend="prims"), numbers(3)
    for dt in (0.1, 0.2, 0.3, 0.4):
        torch.testing.assert_close(fast(z, dt), z + z * dt)
    assert [segment.calls for segment in graphs(fast)] == [1, 3]


@pytest.mark.parametrize("name", ["exp", "sin", "cosh", "tanh", "log", "abs", "sgn", "reciprocal"])
def test_nothing_overflows_where_the_answer_does_not(name):
    fn = getattr(torch, name)
    parts = torch.tensor([0.0, 1e-30, -1e-30, 1.5707964, 89.0, -89.0, 1e30])
    z = torch.complex(*torch.meshgrid(parts, parts, indexing="ij"))
    found, exact = lab.compile(fn, backend="prims")(z), fn(z.cdouble())
    fits = exact.abs() < torch.finfo().max
    torch.testing.assert_close(found[fits], exact[fits].to(found.dtype), rtol=1e-5, atol=1e-6)
    assert not (found.abs() < math.inf)[~fits & ~exact.isfinite()].any()


def test_an_odd_offset_is_refused_as_in_eager():
    fast, memory = lab.compile(lambda x: torch.view_as_complex(x) * 2, backend="prims"), randn(9)
    fast(memory[:8].view(4, 2))
    with pytest.raises(RuntimeError, match="storage_offset"):
        fast(memory[1:].view(4, 2))
