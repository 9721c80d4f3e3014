"""Printing, logging and warning. The program reads nothing back from these, so they are effects and not breaks.

They are replayed after the graph has run, in order, each with its arguments as they were at the time.
"""

from __future__ import annotations

import logging
import sys
import warnings
from typing import TYPE_CHECKING, Any

import torch

from compiler_lab.capture.breaks import KEEP_A_TENSOR, Unsupported
from compiler_lab.capture.interpreting.outside import Effect
from compiler_lab.capture.interpreting.values import (
    SYMBOLIC,
    UNHANDLED,
    Later,
    is_immutable_type,
    is_literal,
    is_static,
)
from compiler_lab.capture.recording import transforms
from compiler_lab.capture.semantics.registry import handles
from compiler_lab.proxy import Proxy

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter

_LEVEL_SETTINGS = ("level", "disabled", "_disable")  # The attributes of loggers that decide what is logged.
_HINT = "Pass it numbers, strings and tensors, or move it out of the compiled function."


def _snapshot(vm: Interpreter, value: Any, name: str) -> Any:
    kind = type(value)
    if kind is Proxy:
        why = vm.break_here(f"{name} shows a tensor that is overwritten later.", f"Give {name} a clone.", "print")
        vm.graph.keep_unchanged(value, why)
    elif kind in (tuple, list):
        return kind(_snapshot(vm, item, name) for item in vm.outside.contents(value))
    elif kind is dict:
        return {_snapshot(vm, key, name): _snapshot(vm, item, name) for key, item in vm.outside.contents(value).items()}
    elif not (
        is_literal(value) or is_static(value) or kind in (*SYMBOLIC, Later, torch.Size) or isinstance(value, Warning)
    ):
        raise Unsupported(
            f"{name} is given a {vm.type_of(value).__name__}, whose text may depend on when it is made.",
            _HINT,
            cause="print",
        )
    return value


def later(vm: Interpreter, function: Any, value: Any, *rest: Any) -> Later | None:
    """`function(value, *rest)`, put off until the graph has run. None unless `value` is a tensor or a `Later`."""
    if type(value) is Later:
        why, sample = value.otherwise, value.sample
    elif type(value) is Proxy:
        if function is torch.Tensor.item and transforms.is_batched(vm, value):
            raise Unsupported("This needs one value of a tensor, which vmap forbids.", KEEP_A_TENSOR, "fails")
        why = vm.break_here(
            f"{function.__name__}() needs the tensor's values, which are unknown during capture.",
            KEEP_A_TENSOR,
            "value",
        )
        if value.device.type == "meta" or (function is torch.Tensor.item and value.numel() != 1):
            raise why
        vm.graph.keep_unchanged(value, why)
        sample = torch.ones((1,) * value.ndim, dtype=value.dtype, device="cpu")
    else:
        return None
    rest = tuple(map(vm.sizes.fix, rest))
    try:
        return Later(function, (value, *rest), function(sample, *rest), why)
    except Exception:  # It would fail later too, and so out of order.
        raise why from None


@handles(torch.Tensor.item)
def _item(vm: Interpreter, tensor: Any) -> Any:
    if (number := vm.counters.read(tensor)) is not UNHANDLED:
        return number
    return later(vm, torch.Tensor.item, tensor) or UNHANDLED


def _defer(
    vm: Interpreter, function: Any, receiver: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    name = function.__name__
    kwargs = {key: value if key == "file" else _snapshot(vm, value, name) for key, value in kwargs.items()}
    vm.outside.effects.append(Effect(function, (*receiver, *_snapshot(vm, args, name)), kwargs, vm.site()))


@handles(print)
def _print(vm: Interpreter, /, *args: Any, **kwargs: Any) -> None:
    file = kwargs.get("file")
    if not (file is None or file is sys.stdout or file is sys.stderr or is_immutable_type(type(file))):
        raise Unsupported(f"This prints to a {type(file).__name__}, which the program might read back.")
    _defer(vm, print, (), args, kwargs)


def warnings_may_raise() -> bool:
    return any(rule[0] == "error" for rule in warnings.filters)


@handles(warnings.warn)
def _warn(vm: Interpreter, /, *args: Any, **kwargs: Any) -> None:
    if vm.outside.query(warnings_may_raise):
        raise Unsupported(
            "A filter may turn this warning into an error, so it cannot wait.",
            "Remove the 'error' filter.",
            cause="print",
        )
    _defer(vm, warnings.warn, (), args, kwargs)


def _logs(function: Any, receivers: int) -> None:
    @handles(function)
    def log(vm: Interpreter, /, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("exc_info") or kwargs.get("stack_info"):
            raise Unsupported("This logs the stack or the current exception.", cause="print")
        _defer(vm, function, args[:receivers], args[receivers:], kwargs)


for _level in ("debug", "info", "warning", "error", "critical", "log"):
    _logs(getattr(logging, _level), receivers=0)
    _logs(getattr(logging.Logger, _level), receivers=1)


@handles(logging.Logger.isEnabledFor)
def _is_enabled(vm: Interpreter, logger: Any, level: Any) -> Any:
    written = (record for record in vm.outside.records.values() if record.written) if vm.outside.wrote_entries else ()
    if any(not record.entries.keys().isdisjoint(_LEVEL_SETTINGS) for record in written):
        return UNHANDLED
    return vm.outside.query(logging.Logger.isEnabledFor, logger, vm.sizes.fix(level))


handles(logging.getLogger)(lambda vm, name=None: vm.outside.query(logging.getLogger, vm.sizes.fix(name)))
