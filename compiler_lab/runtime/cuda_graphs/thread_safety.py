"""Whether another thread might use PyTorch during a recording.

While one thread records a CUDA graph, another that draws random numbers on the GPU, or waits for all of it, gets an
error. So nothing is recorded beside such a thread. A thread that waits may wake at any moment, so it counts too, unless
it waits for ours.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from functools import partial
from types import BuiltinFunctionType, FrameType, FunctionType, ModuleType
from typing import Any

import torch

from compiler_lab import internals

# PyTorch's own threads, which pin memory, wait for its compiler's workers or watch other processes, do no harm.
_HARMLESS = ("torch.utils.data.", "torch._inductor.", "torch._dynamo.", "torch.distributed.")
_WAITING_FOR_A_BACKWARD = "_engine_run_backward"


def others_at_work() -> bool:
    frames = sys._current_frames()
    del frames[threading.get_ident()]  # That would be a cycle, and keep our callers' tensors alive.
    held = {threading.get_ident()}
    in_backward = [thread for thread, frame in frames.items() if frame.f_code.co_name == _WAITING_FOR_A_BACKWARD]
    if len(in_backward) == 1 and _is_autograds_thread():
        held.update(in_backward)
    return any(
        thread not in held and _uses_torch(frame) and _joined_by(frame) not in held for thread, frame in frames.items()
    )


def _is_autograds_thread() -> bool:
    """On a GPU, a backward runs in a thread that Python did not start, while its caller waits."""
    if internals.current_graph_task_id() == -1 or threading.get_ident() == threading.main_thread().ident:
        return False
    return list(_stack(sys._getframe(1)))[-1].f_globals is not vars(threading)


def _joined_by(innermost: FrameType) -> int | None:
    """The thread that must end before this one goes on."""
    for frame in _stack(innermost):
        if frame.f_code is threading.Thread.join.__code__ and frame.f_locals["timeout"] is None:
            return frame.f_locals["self"].ident  # type: ignore[no-any-return]
    return None


def _uses_torch(innermost: FrameType) -> bool:
    scopes = (frame.f_globals for frame in _stack(innermost))
    programs = [names for names in scopes if _package(names.get("__name__")) not in sys.stdlib_module_names]
    if not programs:  # The standard library may be calling a function of PyTorch's that is written in C.
        names = innermost.f_locals
        is_plain = type(names.get("self")).__module__ in ("threading", "concurrent.futures.thread")
        return any(map(_is_from_torch, [*names.values(), *(vars(names["self"]).values() if is_plain else ())]))
    if str(programs[-1].get("__name__")).startswith(_HARMLESS):
        programs = [names for names in programs if _package(names.get("__name__")) != "torch"]
    distinct = {id(names): names for names in programs}.values()
    return any("torch" in names or any(map(_is_from_torch, list(names.values()))) for names in distinct)


def _is_from_torch(value: Any) -> bool:
    """Other kinds of value are not asked, since a proxy runs code to answer."""
    if type(value) is ModuleType:
        return _package(vars(value).get("__name__")) == "torch"
    if type(value) is partial:
        return _is_from_torch(value.func)
    if type(value) is BuiltinFunctionType and issubclass(type(value.__self__), torch.Tensor):
        return True
    is_plain = type(value) is type or type(value) is FunctionType or type(value) is BuiltinFunctionType
    return is_plain and _package(getattr(value, "__module__", None)) == "torch"


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _package(module: object) -> str:
    return str(module).partition(".")[0]
