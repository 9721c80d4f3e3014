"""Compiling a program, and checking both its results and that generated kernels made them."""

from dataclasses import dataclass

import torch
from torch.utils import _pytree as pytree

import compiler_lab as lab
from compiler_lab.api import history_of
from tests.operators.compare import assert_agrees, assert_matches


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
        """Returns the compiled graph, once its results and its writes to `args` have matched eager's.

        `tolerance` takes the place of the usual floor. A test that gives one says why.
        """
        fast = lab.compile(fn, fullgraph=True, **options)
        self.agree(fast, fn, *args, tolerance=tolerance)
        (compiled,) = self.graphs(fast, fallbacks)
        return compiled

    def agree(self, fast, fn, *args, tolerance=None):
        def observe(each):
            return each(*(given := next(copies))), given

        copies = iter([self.place(args) for _ in range(3)])
        assert_agrees(observe, fast, fn, floor=tolerance)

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
    storage = x.new_empty(0).set_(x.untyped_storage()).to(device, copy=True)
    return storage.as_strided(x.shape, x.stride(), x.storage_offset())


def assert_same(actual, expected, tolerance=None):
    """For results with no float64 run behind them, so that `expected` counts as exact."""
    assert_matches(actual, expected, floor=tolerance)


def launches(compiled):
    return sum(len(kernel.groups) for kernel in compiled.kernels if kernel.runs)


def rules_fired(compiled):
    return {decision.rule for decision in compiled.decisions if decision.outcome == "rewritten"}


def artifact(compiled, stage):
    return next(found.artifact for found in compiled.stages if found.name == stage)


def listing(compiled, stage):
    return str(artifact(compiled, stage).listing())
