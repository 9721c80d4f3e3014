"""Compiling a program, and checking both its results and that generated kernels made them."""

from dataclasses import dataclass

import torch
from torch.utils import _pytree as pytree

import compiler_lab as lab
from compiler_lab.api import history_of


@dataclass
class Engine:
    name: str

    @property
    def device(self):
        return "cuda" if self.name == "gpu" else "cpu"

    @property
    def language(self):
        return "cpp" if self.name == "cpp" else "triton"

    def place(self, value):
        """Copies on this engine's device, with the same strides."""
        return pytree.tree_map_only(torch.Tensor, lambda x: copy_to(x, self.device), value)

    def check(self, fn, *args, fallbacks=(), tolerance=None, **options):
        """Returns the compiled graph, once its results and its writes to `args` have matched eager's."""
        fast = lab.compile(fn, fullgraph=True, **options)
        self.agree(fast, fn, *args, tolerance=tolerance)
        (compiled,) = self.graphs(fast, fallbacks)
        return compiled

    def agree(self, fast, fn, *args, tolerance=None):
        ours, theirs = self.place(args), self.place(args)
        assert_same((fast(*ours), ours), (fn(*theirs), theirs), tolerance)

    def graphs(self, fast, fallbacks=()):
        history = history_of(fast)
        graphs = [segment.compiled for segment in history.segments if segment.compiled]
        assert not history.errors
        for compiled in graphs:
            assert not compiled.errors and not compiled.notes and compiled.executable
            assert set(compiled.fallbacks) == set(fallbacks)
            assert all(kernel.language == self.language for kernel in compiled.kernels if kernel.runs)
        assert any(compiled.kernels for compiled in graphs)
        return graphs


def copy_to(x, device):
    storage = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage()).to(device, copy=True)
    return storage.as_strided(x.shape, x.stride(), x.storage_offset())


def assert_same(actual, expected, tolerance=None):
    actual, expected = pytree.tree_leaves(actual), pytree.tree_leaves(expected)
    limits = {} if tolerance is None else {"rtol": tolerance, "atol": tolerance}
    for got, want in zip(actual, expected, strict=True):
        torch.testing.assert_close(got, want, equal_nan=True, **limits)
        if isinstance(want, torch.Tensor) and want.numel():
            assert steps(got) == steps(want)


def steps(x):
    return [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]


def launches(compiled):
    return sum(len(kernel.groups) for kernel in compiled.kernels if kernel.runs)


def rules_fired(compiled):
    return {decision.rule for decision in compiled.decisions if decision.outcome == "rewritten"}


def listing(compiled, stage):
    return str(next(found for found in compiled.stages if found.name == stage).artifact.listing())
