"""Which line of the program ran a graph's backward, so that the explorer can link `loss.backward()` to its kernels."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable
from traceback import walk_stack
from typing import Any

import torch

from compiler_lab import internals
from compiler_lab.capture.breaks import is_library
from compiler_lab.ir.origin import Span


def watch_backward(results: Iterable[Any], callers: set[Span]) -> None:
    """Add the user's line to `callers` whenever autograd reaches one of a graph's results."""
    forward_thread = threading.get_ident()

    def note(_: Any) -> None:
        # For a GPU, autograd works on a thread of its own while the caller waits.
        stacks = (sys._getframe(), sys._current_frames().get(forward_thread))
        frames = (entry for top in stacks if top for entry in walk_stack(top))
        for frame, line in frames:
            if not is_library(frame.f_code.co_filename):
                callers.add(Span(frame.f_code.co_filename, line, frame.f_code.co_name))
                return

    for node in {result.grad_fn for result in results if isinstance(result, torch.Tensor) and result.grad_fn}:
        look_on(node, note)


def look_on(node: Any, hook: Callable[[Any], None]) -> None:
    """A node of ours takes a hook for the program's wish to see its gradient, and cuts the backward into pieces there.

    The explorer must not change what runs, so its hooks go past that.
    """
    owner = internals.FunctionBase if isinstance(node, internals.FunctionBase) else type(node)
    owner.register_prehook(node, hook)
