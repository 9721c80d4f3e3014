"""What it means to match eager, and what became of a compiled function."""

import functools

import torch
from torch.utils import _pytree as pytree

from compiler_lab.api import history_of
from tests.operators.accuracy import inaccuracy
from tests.operators.float64 import in_float64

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
        is_float = isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex())
        return copy_of(x, torch.promote_types(x.dtype, torch.float64) if precise and is_float else None)

    return pytree.tree_map(copy, tree)


def assert_matches(actual, expected, precise=None, *, floor=None, scale=1.0):
    """Types, shapes, dtypes and strides are eager's, and values are as accurate, by the rule in `accuracy.py`.

    `precise()` gives float64's answer, and is called only if it is needed. Without it, eager's counts as exact.
    Either result may be an exception, whose type must then be the other's.
    """
    if isinstance(expected, Exception) or isinstance(actual, Exception):
        assert type(actual) is type(expected), f"it gives {brief(actual)}, and eager {brief(expected)}"
        return
    ours, eagers = pytree.tree_leaves(actual), pytree.tree_leaves(expected)
    assert len(ours) == len(eagers), f"it gives {len(ours)} values, and eager {len(eagers)}"
    truths = functools.cache(lambda: pytree.tree_leaves(precise()))
    for position, (got, want) in enumerate(zip(ours, eagers, strict=True)):
        truth = (lambda n=position: truths()[n]) if precise else None
        fault = _difference(got, want, truth, floor, scale)
        assert fault is None, f"value {position} {fault}"


def assert_agrees(observe, fast, fn, **limits):
    """`observe(fast)` matches `observe(fn)`. It may take gradients, and is also run in float64."""
    assert_matches(observe(fast), observe(fn), lambda: in_float64(observe, fn), **limits)


def _difference(got, want, truth, floor, scale):
    if not isinstance(want, torch.Tensor):
        is_same = type(got) is type(want) and (got == want or (got != got and want != want))
        return None if is_same else f"is {got!r}, not {want!r}"
    if not isinstance(got, torch.Tensor):
        return f"is {got!r}, not a tensor"
    for name in ("shape", "dtype", "device", "layout"):
        if getattr(got, name) != getattr(want, name):
            return f"has the {name} {getattr(got, name)}, not {getattr(want, name)}"
    if want.layout == torch.strided and want.numel() and _steps(got) != _steps(want):
        return f"has the strides {got.stride()}, not {want.stride()}"
    return inaccuracy(got, want, truth, floor, scale)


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


def gradients(returned, given, change=None):
    """Of the leaves in `given`, for fixed gradients of what is `returned`, which `change` may alter."""
    outputs, inputs = ([x for x in tensors_in(tree) if x.requires_grad] for tree in (returned, given))
    generator = torch.Generator().manual_seed(0)
    seeds = [torch.randint(-8, 9, x.shape, generator=generator).to(x) / 4 for x in outputs]
    seeds = [*map(change, seeds)] if change else seeds
    found = torch.autograd.grad(outputs, inputs, seeds, allow_unused=True) if outputs else ()
    return [x if x is None or x.layout != torch.strided else x.contiguous() for x in found]


def with_gradients(leaves, *args):
    """An observer for `assert_agrees`: what a function returns for `args`, and the gradients of `leaves`."""

    def observe(fn):
        with torch.enable_grad():
            returned = fn(*args)
            return returned, gradients(returned, leaves)

    return observe
