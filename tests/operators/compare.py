"""What it means to match eager, and what became of a compiled function."""

import torch
from torch.utils import _pytree as pytree

from compiler_lab.api import history_of

OUTCOMES = ("generated", "library", "fallback", "eager", "failed")  # From best to worst.


def outcome_of(fast):
    """The worst of `OUTCOMES` that any part of `fast` met, and a few words on why."""
    history = history_of(fast)
    graphs = [segment.compiled for segment in history.segments if segment.compiled]
    reasons = {
        "failed": [*history.errors, *(error for graph in graphs for error in graph.errors)],
        "eager": [*(found.reason for found in history.breaks), *(note for graph in graphs for note in graph.notes)],
        "fallback": [name for graph in graphs for name in graph.fallbacks],
        "library": [name for graph in graphs for name in graph.library_calls],
    }
    return next(((outcome, found[0]) for outcome, found in reasons.items() if found), ("generated", ""))


def copy_of(x, dtype=None):
    """A tensor with the same values, strides and offset, in memory of its own."""
    if not isinstance(x, torch.Tensor) or x.layout != torch.strided or x.is_conj():
        return x
    memory = torch.empty(0, dtype=x.dtype, device=x.device).set_(x.untyped_storage()).to(dtype or x.dtype, copy=True)
    return memory.as_strided(x.shape, x.stride(), x.storage_offset()).requires_grad_(x.requires_grad)


def copies(tree, precise=False):
    """If `precise`, floats become float64."""

    def copy(x):
        if precise and isinstance(x, torch.dtype) and x.is_floating_point:
            return torch.float64
        is_float = isinstance(x, torch.Tensor) and x.is_floating_point()
        return copy_of(x, torch.float64 if precise and is_float else None)

    return pytree.tree_map(copy, tree)


def assert_matches(actual, expected, precise):
    """As close to eager as `assert_close` asks, or else no further from float64's answer than twice eager's error.

    `precise()` gives that answer. Shapes, dtypes and strides must be eager's, and so must an exception's type.
    """
    if isinstance(expected, Exception) or isinstance(actual, Exception):
        assert type(actual) is type(expected), f"it gives {brief(actual)}, and eager {brief(expected)}"
        return
    for position, (got, want) in enumerate(zip(*map(pytree.tree_leaves, (actual, expected)), strict=True)):
        if not isinstance(want, torch.Tensor):
            assert type(got) is type(want) and (got == want or got != got), f"{got} is not {want}"
            continue
        assert isinstance(got, torch.Tensor), f"{got} is not a tensor"
        try:
            torch.testing.assert_close(got, want, equal_nan=True)
        except AssertionError:
            comparable = want.is_floating_point() and (got.shape, got.dtype) == (want.shape, want.dtype)
            if not comparable or not _is_as_accurate(got, want, pytree.tree_leaves(precise())[position]):
                raise
        if want.layout == torch.strided and want.numel():
            assert _steps(got) == _steps(want), f"strides are {got.stride()}, not {want.stride()}"


def _is_as_accurate(got, want, truth):
    def same(a, b):
        return (a == b) | (a.isnan() & b.isnan())

    finite = truth.isfinite() & want.isfinite() & got.isfinite()
    ours, eagers = ((x.double() - truth)[finite].norm() for x in (got, want))
    rounded = truth.to(want.dtype)
    agrees = same(got, want) | same(got, rounded) | torch.isclose(got, rounded)
    return ours <= 2 * eagers and agrees[~finite].all()


def _steps(x):
    return [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]


def attempt(function, *args):
    try:
        return function(*args)
    except Exception as error:
        return error


def brief(result):
    return f"{type(result).__name__}: {result}"[:240] if isinstance(result, Exception) else "a result"


def tensors_in(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def gradients(returned, given):
    outputs, inputs = ([x for x in tensors_in(tree) if x.requires_grad] for tree in (returned, given))
    generator = torch.Generator().manual_seed(0)
    seeds = [torch.randint(-8, 9, x.shape, generator=generator).to(x) / 4 for x in outputs]
    found = torch.autograd.grad(outputs, inputs, seeds, allow_unused=True) if outputs else ()
    return [x if x is None or x.layout != torch.strided else x.contiguous() for x in found]
