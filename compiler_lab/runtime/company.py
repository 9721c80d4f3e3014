"""Whether another thread might use PyTorch during a recording.

While one thread records a CUDA graph, another that draws random numbers on the GPU, or waits for all of it, gets an
error. So nothing is recorded in such company. A thread that waits may wake at any moment, so it counts too, unless
it waits for ours.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from types import BuiltinFunctionType, FrameType, FunctionType, ModuleType
from typing import Any

import torch

# PyTorch's own threads, which pin memory or wait for its compiler's workers, do no harm.
_HARMLESS = {"torch", *sys.stdlib_module_names}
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
    if torch._C._current_graph_task_id() == -1 or threading.get_ident() == threading.main_thread().ident:
        return False
    return list(_stack(sys._getframe(1)))[-1].f_globals is not vars(threading)


def _joined_by(innermost: FrameType) -> int | None:
    """The thread that must end before this one goes on."""
    for frame in _stack(innermost):
        if frame.f_code is threading.Thread.join.__code__ and frame.f_locals["timeout"] is None:
            return frame.f_locals["self"].ident  # type: ignore[no-any-return]
    return None


def _uses_torch(innermost: FrameType) -> bool:
    modules = {id(frame.f_globals): frame.f_globals for frame in _stack(innermost)}.values()
    programs = (names for names in modules if _package(names.get("__name__")) not in _HARMLESS)
    return any("torch" in names or any(map(_is_from_torch, list(names.values()))) for names in programs)


def _is_from_torch(value: Any) -> bool:
    """Other kinds of value are not asked, since a proxy runs code to answer."""
    if type(value) is ModuleType:
        return _package(vars(value).get("__name__")) == "torch"
    is_plain = type(value) is type or type(value) is FunctionType or type(value) is BuiltinFunctionType
    return is_plain and _package(getattr(value, "__module__", None)) == "torch"


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _package(module: object) -> str:
    return str(module).partition(".")[0]
