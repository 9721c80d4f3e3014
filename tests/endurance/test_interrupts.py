"""An interrupt, wherever in the compiler it lands, reaches the user and leaves nothing behind."""

import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch.utils import _python_dispatch

import compiler_lab as lab
from tests.endurance.support import graphs_that_ran

PACKAGE = Path(lab.__file__).parent
STAGES = (
    "capture",
    "proxy",
    "aten",
    "autograd",
    "prims",
    "simplify",
    "fuse",
    "tile",
    "codegen",
    "plan",
    "runtime",
    "ir",
)


def step(x, w):
    with torch.no_grad():
        scale = x.abs().amax()
    with torch.autocast("cpu"):
        hidden = x @ w
    lab.graph_break()
    return (hidden.float() * scale).softmax(-1).square().sum()


def use(function, x, w):
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
        loss = function(x, w)
    return loss, torch.autograd.grad(loss, w)


def ambient_state():
    torch.autocast_increment_nesting()
    return (
        torch.autocast_decrement_nesting(),
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.is_inference_mode_enabled(),
        torch._C._is_multithreading_enabled(),
        torch._C._len_torch_dispatch_stack(),
        torch._C._len_torch_function_stack(),
        torch._C._dispatch_tls_local_include_set().raw_repr(),
        torch._C._dispatch_tls_local_exclude_set().raw_repr(),
        torch._C._autograd._top_saved_tensors_default_hooks(True),
        _python_dispatch.is_in_torch_dispatch_mode(),
    )


def watched(action, on_call):
    """Tells `on_call` the stage of each of our functions that is entered. Python checks for signals just there."""

    def trace(frame, event, argument):
        folder, is_resumed = Path(frame.f_code.co_filename).parent, frame.f_code.co_flags & 0x20
        if folder.is_relative_to(PACKAGE) and folder != PACKAGE and not is_resumed:
            on_call(folder.relative_to(PACKAGE).parts[0])

    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(None)


@pytest.mark.parametrize("places", [2, pytest.param(30, marks=pytest.mark.slow)])
@pytest.mark.parametrize("stage", STAGES)
def test_an_interrupt_in_each_stage(stage, places):
    x, w, calls = torch.randn(4, 8), torch.randn(8, 40, requires_grad=True), Counter()
    want, before = use(step, x, w), ambient_state()
    use(lab.compile(step), x, w)  # Imports and caches come first, so that the count holds.
    watched(lambda: use(lab.compile(step), x, w), lambda name: calls.update([name]))
    for place in range(places):
        fast, countdown = lab.compile(step), iter(range(calls[stage] * (2 * place + 1) // (2 * places), -1, -1))

        def interrupt(name, countdown=countdown):
            if name == stage and next(countdown) == 0:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            watched(lambda fast=fast: use(fast, x, w), interrupt)
        assert ambient_state() == before
        torch.testing.assert_close(use(fast, x, w), want, rtol=0.02, atol=0.02)
        assert len(graphs_that_ran(fast)) == 2
