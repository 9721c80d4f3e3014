"""Whether other threads are at work with PyTorch.

While one thread records a CUDA graph, another that draws random numbers on the GPU, or waits for all of it, gets an
error. So nothing is recorded in such company.
"""

from __future__ import annotations

import sys
import threading
import traceback
from types import FrameType

# A thread whose innermost frame is in one of these is waiting for something else.
_WAITING = ("threading", "queue", "selectors", "socket", "subprocess", "multiprocessing", "concurrent", "asyncio")
_WAITING_FOR_A_BACKWARD = "_engine_run_backward"


def others_at_work() -> bool:
    frames = sys._current_frames()
    del frames[threading.get_ident()]  # That would be a cycle, and keep our callers' tensors alive.
    return any(map(_is_at_work, frames.values()))


def _is_at_work(innermost: FrameType) -> bool:
    if _package(innermost) in _WAITING or innermost.f_code.co_name == _WAITING_FOR_A_BACKWARD:
        return False
    # PyTorch's own threads, which pin memory or wait for its compiler's workers, do no harm.
    frames = (frame for frame, _ in traceback.walk_stack(innermost))
    return any("torch" in frame.f_globals and _package(frame) != "torch" for frame in frames)


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
