"""The frame hook, which captures the functions that eagerly running code calls.

It is on only while CPython runs the call at a break, or the rest of a function, and only in that thread. For each
new frame it asks `Catcher.choose`, which answers with a verdict or with a function to run in the frame's place.
That function may still give a verdict. The C half is built on first use. Without it, such callees run eagerly.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import torch

from compiler_lab import progress
from compiler_lab.capture.breaks import is_plumbing, is_torchs
from compiler_lab.capture.bytecode import decode
from compiler_lab.capture.interpreting.frames import is_stand_in
from compiler_lab.capture.semantics.wrappers import disabled_alone, stops_the_hook
from compiler_lab.runtime import extensions

AS_IS = object()  # Run the frame itself.
AS_IS_UNHOOKED = object()  # The same, and leave alone all that it calls.

_SOURCE = Path(__file__).with_name("hook.c")


class Catcher:
    def __init__(self, enter: Callable[..., Any], note: Callable[[str], None]) -> None:
        self.enter, self.note = enter, note
        self._verdicts: dict[int, tuple[CodeType, Any]] = {}

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call `function` with the hook on."""
        if isinstance(extension := load(), str):
            self.note(f"Functions that are called from eagerly running code are not captured: {extension}")
            return function(*args, **kwargs)
        return extension.call(self.choose, function, *args, **kwargs)

    def choose(self, function: FunctionType) -> Any:
        code = function.__code__
        if is_stand_in(code):
            return AS_IS
        if (skipped_code := disabled_alone(function)) is not None:
            self._verdicts[id(skipped_code)] = skipped_code, AS_IS
            return AS_IS
        if id(code) not in self._verdicts:
            home = function.__globals__  # The methods of a dataclass have no file of their own.
            skipped = is_plumbing(code, home) or (
                code.co_filename == "<string>" and is_torchs(home.get("__file__") or "")
            )
            self._verdicts[id(code)] = code, AS_IS_UNHOOKED if stops_the_hook(function) else AS_IS if skipped else None
        return self._verdicts[id(code)][1] or self._run

    def _run(self, function: FunctionType, *values: Any) -> Any:
        promising = "torch" in function.__code__.co_names or _has_tensors((*values, *(function.__closure__ or ())), 2)
        return self.enter(function, *values) if promising else AS_IS


def _has_tensors(value: Any, depth: int) -> bool:
    kind = type(value)
    if kind.__name__ == "cell":
        return value != type(value)() and _has_tensors(value.cell_contents, depth)
    if kind is tuple or kind is list or kind is dict:
        items = value.values() if kind is dict else value
        return depth > 0 and any(_has_tensors(item, depth - 1) for item, _ in zip(items, range(16), strict=False))
    if issubclass(kind, torch.Tensor | torch.nn.Module):
        return True
    is_ordinary = kind.__dictoffset__ != 0 and kind.__getattribute__ is object.__getattribute__
    return is_ordinary and _has_tensors(value.__dict__, depth)


def call_with_result(skipped: FunctionType, result: Any, function: Any, /, *args: Any) -> Any:
    """`function(*args)`, during which a call of `skipped` returns `result` without running."""
    return load().call(lambda called: (lambda *_: result) if called is skipped else AS_IS, function, *args)


def unavailable_reason() -> str | None:
    """Why the hook cannot be used here, and what to install. None if it can."""
    return extension if isinstance(extension := load(), str) else None


@cache
def load() -> Any:
    """The C half, or the reason why there is none."""
    if decode.VERSION not in decode.SUPPORTED:
        return "the frame hook does not support this version of Python."
    with progress.compiling("the frame hook"):
        extension = extensions.load("frame_hook", _SOURCE)
    if isinstance(extension, str):
        return f"the frame hook {extension}"
    extension.set_verdicts(AS_IS, AS_IS_UNHOOKED)
    return extension
