"""Running the user's Python again without touching their state: on deep copies, muted, with generators restored."""

from __future__ import annotations

import copy
import gc
import io
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy
import torch
from torch.overrides import TorchFunctionMode

from compiler_lab.report.stopwatch import INPUT_CAP


def functions_with(codes: Sequence[CodeType]) -> list[FunctionType]:
    wanted = set(codes)
    return [found for found in gc.get_objects() if type(found) is FunctionType and found.__code__ in wanted]


@contextmanager
def on_copies(functions: Sequence[FunctionType], inputs: Sequence[Any]) -> Iterator[list[Any]]:
    """Swap what these functions can reach by name or closure for copies, and give copies of `inputs`."""
    names = [(f.__globals__, name) for f in functions for name in _names(f.__code__) if name in f.__globals__]
    names = [(scope, name) for scope, name in names if not isinstance(scope[name], ModuleType)]
    cells = [cell for function in functions for cell in function.__closure__ or () if _is_filled(cell)]
    originals = ([scope[name] for scope, name in names], [cell.cell_contents for cell in cells], list(inputs))
    try:
        with _CopyingTensors():
            values, contents, copied_inputs = copy.deepcopy(originals)
    except Exception as error:
        raise ValueError(f"Nothing was run, because what this code uses could not be copied: {error}") from None
    scopes = [(scope, dict(scope)) for scope in {id(f.__globals__): f.__globals__ for f in functions}.values()]
    try:
        for (scope, name), value in zip(names, values, strict=True):
            scope[name] = value
        for cell, content in zip(cells, contents, strict=True):
            cell.cell_contents = content
        with _generators_restored(), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield copied_inputs
    finally:
        for scope, before in scopes:
            for name in scope.keys() - before.keys():
                del scope[name]
            scope.update(before)
        for cell, content in zip(cells, originals[1], strict=True):
            cell.cell_contents = content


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
