"""Running the user's Python again without touching their state: on deep copies, muted, with generators restored."""

from __future__ import annotations

import copy
import gc
import io
import logging
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy
import torch
from torch.overrides import TorchFunctionMode

from compiler_lab.aten.modes import Modes
from compiler_lab.aten.random import generators_at
from compiler_lab.capture.breaks import is_library
from compiler_lab.capture.history import Break, History
from compiler_lab.ir.boundary import memory_of
from compiler_lab.report.journal import UNBOUND, Call
from compiler_lab.report.stopwatch import INPUT_CAP
from compiler_lab.runtime.replay import replaying

# Anything that reaches outside the process is a call that capture broke at. Calls with these causes do not.
_HARMLESS = ("branch", "value", "print", "asked")


@dataclass
class Copies:
    """A call's own parts, and everything else that was copied for it."""

    target: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    named: dict[str, Any]  # Globals and closures' variables.
    tensors: list[torch.Tensor]  # In the same order each time. One that autograd had made comes with a leaf behind it.


def functions_with(codes: Sequence[CodeType]) -> list[FunctionType]:
    wanted, names = set(codes), {code.co_name for code in codes}  # A name is much quicker to hash.
    functions = [found for found in gc.get_objects() if type(found) is FunctionType]
    return [found for found in functions if found.__code__.co_name in names and found.__code__ in wanted]


def functions_in(history: History) -> list[FunctionType]:
    """The user's own functions that capture went through."""
    codes = (code for segment in history.segments for code in (segment.original, *segment.inlined))
    return functions_with([code for code in codes if not is_library(code.co_filename)])


def refuse_outside_effects(stops: Iterable[Break]) -> None:
    for stop in stops:
        if stop.instruction.startswith("CALL") and stop.cause not in _HARMLESS:
            raise ValueError(f"The call on line {stop.line} may have an effect that is not copied.")


@contextmanager
def on_copies(call: Call, functions: Sequence[FunctionType]) -> Iterator[Copies]:
    """The world as it was at `call`: its modes, and copies in place of what `functions` reach by name or closure."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        raise ValueError("There is a process group, and a second run could repeat a collective.")
    scopes = {id(f.__globals__): (f.__globals__, dict(f.__globals__)) for f in functions}
    names = [
        (f.__globals__, name, value)
        for f in functions
        for name in sorted(_names(f.__code__))
        if not isinstance(value := _bound_at(call, f.__globals__, name), ModuleType)
    ]
    bound = [entry for entry in names if entry[2] is not UNBOUND]
    closures = (zip(f.__code__.co_freevars, f.__closure__ or (), strict=True) for f in functions)
    cells = [(name, cell) for closure in closures for name, cell in closure if _is_filled(cell)]
    held = [cell.cell_contents for _, cell in cells]
    try:
        parts = ([value for _, _, value in bound], held, (call.target, call.args, dict(call.kwargs)))
        (values, contents, own), tensors = _deep_copy(parts, call)
    except Exception as error:
        why = f"it holds more than {INPUT_CAP >> 30} GiB" if isinstance(error, MemoryError) else type(error).__name__
        raise ValueError(f"What this code uses could not be copied: {why}.") from None
    named: dict[str, Any] = {}
    try:
        for scope, name, _ in names:
            scope.pop(name, None)
        for (scope, name, _), value in zip(bound, values, strict=True):
            scope[name] = named[name] = value
        for (name, cell), content in zip(cells, contents, strict=True):
            cell.cell_contents = named[name] = content
        with unnoticed(call.modes), generators_at(call.graphs[0].generators if call.graphs else {}):
            yield Copies(own[0], own[1], own[2], named, tensors)
    finally:
        for scope, before in scopes.values():
            for name in scope.keys() - before.keys():
                if not name.startswith("__"):  # Those are Dynamo's, which needs them until its session ends.
                    del scope[name]
            scope.update(before)
        for (_, cell), content in zip(cells, held, strict=True):
            cell.cell_contents = content


def _bound_at(call: Call, scope: dict[str, Any], name: str) -> Any:
    return call.bound[name] if scope is call.namespace and name in call.bound else scope.get(name, UNBOUND)


def _deep_copy(value: Any, call: Call) -> tuple[Any, list[torch.Tensor]]:
    """The copy, and the tensors in it. Those that a graph was given get the values that they had then."""
    memo: dict[int, Any] = {}
    with _CopyingTensors() as mode, torch.inference_mode(False), torch.enable_grad():
        copied = copy.deepcopy(value, memo)
        originals = [x for x in memo.get(id(memo), ()) if isinstance(x, torch.Tensor)]
        for original in originals:  # A parameter's own `__deepcopy__` leaves its gradient behind.
            if isinstance(original, torch.nn.Parameter) and original.grad is not None:
                memo[id(original)].grad = copy.deepcopy(original.grad, memo)
    for held in (held for graph in reversed(call.graphs) for held in graph.held):
        ours, earlier = memo.get(id(held.original())), held.copy
        is_alike = isinstance(ours, torch.Tensor) and earlier is not None and _layout(ours) == _layout(earlier)
        if is_alike:
            memory_of(ours.data).copy_(memory_of(earlier))  # type: ignore[union-attr, arg-type]
    return copied, [*(memo[id(original)] for original in originals if original.is_leaf), *mode.leaves]


def _layout(x: torch.Tensor) -> object:
    return x.shape, x.stride(), x.dtype


class _CopyingTensors(TorchFunctionMode):
    """`deepcopy` refuses a tensor that autograd made, and would copy any amount."""

    def __init__(self) -> None:
        super().__init__()
        self.leaves: list[torch.Tensor] = []  # One behind each copy of a tensor that autograd made.
        self._bytes = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.__deepcopy__ or function is torch.Tensor.clone:
            self._bytes += args[0].numel() * args[0].element_size()
            if self._bytes > INPUT_CAP:
                raise MemoryError
        if function is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            self.leaves.append(args[0].detach().clone().requires_grad_())
            return self.leaves[-1].clone()
        return function(*args, **(kwargs or {}))


@contextmanager
def _muted() -> Iterator[None]:
    """A logger's handler holds its own stream. PyTorch's loggers are left on, since a recording listens to one."""
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    with ExitStack() as undo, redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        for logger in loggers:
            if isinstance(logger, logging.Logger) and logger.name.partition(".")[0] != "torch":
                for handler in logger.handlers:
                    handler.addFilter(nothing := lambda record: False)
                    undo.callback(handler.removeFilter, nothing)
        yield


@contextmanager
def unnoticed(modes: Modes) -> Iterator[None]:
    """A replay of the user's Python, which may also print, log, and draw from Python's and NumPy's generators."""
    python, legacy = random.getstate(), numpy.random.get_state()
    try:
        with replaying(modes), _muted():
            yield
    finally:
        random.setstate(python)
        numpy.random.set_state(legacy)


def _names(code: CodeType) -> set[str]:
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)


def _is_filled(cell: CellType) -> bool:
    with suppress(ValueError):
        return not isinstance(cell.cell_contents, ModuleType)
    return False
