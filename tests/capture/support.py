"""What the capture tests share."""

import copy

import torch

import compiler_lab as lab
from compiler_lab.api import history_of
from tests.programs.cases import same


def compiled(target, **options):
    return lab.compile(target, **{"backend": "eager", **options})


def graphs(fast):
    """The segments whose graphs have really run. A fault of capture or of a back end fails the test."""
    history = history_of(fast)
    errors = [error for segment in history.segments if segment.compiled for error in segment.compiled.errors]
    assert not history.errors + errors, history.errors + errors
    return [segment for segment in history.segments if segment.fx is not None and segment.calls]


def reasons(fast):
    return [each.reason for each in history_of(fast).breaks]


def recompiles(fast):
    return [each.reason for each in history_of(fast).recompiles]


def agrees(function, *args, breaks=0, **options):
    """Twice over, `function` must give eager's result and change its arguments as eager does, with that many breaks."""
    fast = compiled(function, **options)
    for _ in range(2):
        mine, theirs = copy.deepcopy(args), copy.deepcopy(args)
        torch.manual_seed(0)
        want = function(*theirs)
        torch.manual_seed(0)
        assert same(fast(*mine), want) is None
        assert same(plain(mine), plain(theirs)) is None
    assert len(reasons(fast)) == breaks, reasons(fast)
    assert len(graphs(fast)) == 1 if breaks == 0 else graphs(fast)
    return fast


def plain(value):
    """Objects as their attributes, so that two copies compare equal."""
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return plain(vars(value)) if hasattr(value, "__dict__") and not isinstance(value, torch.Tensor) else value


def ramp(*shape):
    return torch.arange(1.0, torch.Size(shape).numel() + 1).reshape(shape).clone()
