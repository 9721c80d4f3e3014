"""Running the user's Python again without touching their state: on deep copies, muted, with generators restored."""

from __future__ import annotations

import copy
import gc
import io
import logging
import random
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy
import torch
from torch.overrides import TorchFunctionMode

from compiler_lab.capture.breaks import is_library
from compiler_lab.capture.history import History
from compiler_lab.ir.boundary import copy_with_strides
from compiler_lab.report.stopwatch import INPUT_CAP

Earlier = tuple[dict[str, Any], dict[str, Any]]

# Anything that reaches outside the process is a call that capture broke at. These calls are known not to.
_HARMLESS_CALL = re.compile(r"\b(print|item|tolist|numpy|from_numpy|graph_break|bool|int|float|nonzero)\b", re.I)


def functions_with(codes: Sequence[CodeType]) -> list[FunctionType]:
    wanted = set(codes)
    return [found for found in gc.get_objects() if type(found) is FunctionType and found.__code__ in wanted]


def functions_in(history: History) -> list[FunctionType]:
    """The user's own functions that capture went through."""
    codes = (code for segment in history.segments for code in (segment.original, *segment.inlined))
    return functions_with([code for code in codes if not is_library(code.co_filename)])


def refuse_outside_effects(history: History) -> None:
    for stop in history.breaks:
        if stop.instruction.startswith("CALL") and not _HARMLESS_CALL.search(stop.reason):
            raise ValueError(f"The call on line {stop.line} may have an effect that is not copied.")


@contextmanager
def of_inputs(inputs: Sequence[Any], written: Collection[int] | None) -> Iterator[list[Any]]:
    """A graph's inputs, with a copy of each that it writes to. If it is not known which those are, all are copied."""
    copied = list(inputs)
    for position, value in enumerate(inputs):
        if isinstance(value, torch.Tensor) and (written is None or position in written):
            copy_ = copy_with_strides(value.detach(), value.stride()).requires_grad_(value.requires_grad)
            copied[position] = copy_ if value.is_leaf else copy_.clone()
    with _generators_restored(), _muted():
        yield copied


@contextmanager
def on_copies(
    functions: Sequence[FunctionType], inputs: Sequence[Any], earlier: Earlier | None = None
) -> Iterator[list[Any]]:
    """Swap what these functions can reach by name or closure for copies, and give copies of `inputs`.

    `earlier` is a namespace, and what its names were bound to at the moment that is to be repeated.
    """
    scopes = {id(f.__globals__): (f.__globals__, dict(f.__globals__)) for f in functions}
    bound = {key: earlier[1] if earlier and scope is earlier[0] else now for key, (scope, now) in scopes.items()}
    named = [(f.__globals__, name, bound[id(f.__globals__)]) for f in functions for name in _names(f.__code__)]
    names = [(scope, name, then[name]) for scope, name, then in named if name in then]
    names = [entry for entry in names if not isinstance(entry[2], ModuleType)]
    cells = [cell for function in functions for cell in function.__closure__ or () if _is_filled(cell)]
    originals = ([value for _, _, value in names], [cell.cell_contents for cell in cells], list(inputs))
    try:
        with _CopyingTensors():
            values, contents, copied_inputs = _deep_copy(originals)
    except Exception as error:
        raise ValueError(f"What this code uses could not be copied: {error}") from None
    try:
        for (scope, name, _), value in zip(names, values, strict=True):
            scope[name] = value
        for cell, content in zip(cells, contents, strict=True):
            cell.cell_contents = content
        with _generators_restored(), _muted():
            yield copied_inputs
    finally:
        for scope, before in scopes.values():
            for name in scope.keys() - before.keys():
                del scope[name]
            scope.update(before)
        for cell, content in zip(cells, originals[1], strict=True):
            cell.cell_contents = content


def _deep_copy(value: Any) -> Any:
    """A parameter's own `__deepcopy__` leaves its gradient behind."""
    memo: dict[int, Any] = {}
    copied = copy.deepcopy(value, memo)
    for original in list(memo.get(id(memo), ())):
        if isinstance(original, torch.nn.Parameter) and original.grad is not None:
            memo[id(original)].grad = copy.deepcopy(original.grad, memo)
    return copied


class _CopyingTensors(TorchFunctionMode):
    """`deepcopy` refuses a tensor that autograd made, and would copy any amount."""

    def __init__(self) -> None:
        super().__init__()
        self._bytes = 0
        self._detached: list[torch.Tensor] = []  # Kept alive, since `deepcopy` remembers objects by address.

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.__deepcopy__ or function is torch.Tensor.clone:
            self._bytes += args[0].numel() * args[0].element_size()
            if self._bytes > INPUT_CAP:
                raise MemoryError(f"it holds more than {INPUT_CAP >> 30} GiB of tensors.")
        if function is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            self._detached.append(args[0].detach())
            args = (self._detached[-1], *args[1:])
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
def _generators_restored() -> Iterator[None]:
    python, legacy = random.getstate(), numpy.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)):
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
