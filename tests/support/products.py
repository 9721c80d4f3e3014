"""What the tests of generated matrix products and attention share."""

from contextlib import suppress
from unittest import mock

import torch

import compiler_lab as lab
from compiler_lab.ir.target import Target
from compiler_lab.pipeline import driver

# Traits of a card on which the library never wins, and any kernel has work for every processor.
WITHOUT_A_RIVAL = {"library_products": 1e-9, "processors": 1}


def randn(*shapes, dtype=torch.bfloat16):
    return [(torch.randn(shape) * max(shape) ** -0.25).to(dtype) for shape in shapes]


class _Planned(BaseException):
    pass


def planned(fn, shapes, card="sm_90", dtype=torch.bfloat16):
    """The plan and the decisions that a card would have for large operands. Nothing is built or run."""
    found = []

    def stop(self, graph, compiled, build=driver._Driver._build):
        with mock.patch.object(driver, "Executable", side_effect=_Planned) as executable, suppress(_Planned):
            build(self, graph, compiled)
        found.extend([executable.call_args.args[0], compiled.decisions])
        raise _Planned

    with (
        mock.patch.object(Target, "of", lambda device: Target.gpu(card)),
        mock.patch.object(driver._Driver, "_build", stop),
        suppress(_Planned),
    ):
        lab.compile(fn)(*(torch.empty(x, dtype=dtype) for x in shapes))
    return found
