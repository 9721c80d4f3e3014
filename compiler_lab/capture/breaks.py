"""Why capture stops, in words that the user can act on, and whose line it is."""

from __future__ import annotations

import linecache
import os
import site
import sysconfig
from collections.abc import Sequence
from functools import cache
from types import CodeType, ModuleType
from typing import Any, Literal

import torch

from compiler_lab.capture.history import Break, Cause
from compiler_lab.ir.origin import Span

Kind = Literal[
    "break",  # CPython runs one instruction.
    "quiet",  # The same, but no break to the user: a loop that a break interrupted goes on, or autograd runs.
    "noted",  # As "quiet", with a note in the report.
    "once",  # As "quiet", for work that a later call will find done. The guards say when.
    "pause",  # CPython runs nothing, but lets go of what the program has dropped.
    "fails",  # As "break", and the instruction is expected to raise.
    "eager",  # CPython runs the rest of the call.
    "raises",  # The same, because the program raises an exception that nothing catches.
    "abandon",  # CPython runs the whole call, and the frame hook stays off.
]

MOVE_IT = "Move it out of the compiled function, or put it in a function under compiler_lab.disable."
KEEP_A_TENSOR = "Keep the value as a tensor, or read it after the compiled function has returned."
USE_WHERE = "Use torch.where or torch.cond, or move the branch outside the compiled function."
USE_A_MASK = "Keep the shape fixed: mask with torch.where or masked_fill instead of selecting elements."
_IT_RAISES = "Python itself raises here. If the program expects that, test for the case beforehand."


class Unsupported(BaseException):
    """Raised wherever capture cannot go on. Capture then starts again, and stops just before step `step`.

    Starting again is what undoes the half-finished work: capture changes nothing outside itself.
    """

    def __init__(
        self, reason: str, hint: str = MOVE_IT, kind: Kind = "break", step: int | None = None, cause: Cause = "other"
    ) -> None:
        super().__init__(reason)
        self.reason, self.hint, self.kind, self.step = reason, hint or _IT_RAISES, kind, step
        self.cause = cause
        self.keeps_guards = kind in ("fails", "raises", "once")  # Those that led here, so a better call compiles anew.
        self.sees_frames = False  # Whether what CPython runs looks at the variables of the frames that call it.
        self.stack: tuple[Span, ...] = ()


class Again(BaseException):
    """Capture has changed a setting of its point, or something that it had read, and starts the segment afresh."""


class Passed(BaseException):
    """Carries an exception that is meant for the user past the handler for faults of our own."""


class GraphBreakError(RuntimeError):
    """Raised under `fullgraph=True` where the program cannot be captured as one graph."""

    reason = ""  # The part of its text that may quote the program's data.
    stack: tuple[Span, ...] = ()


def error_for(why: Unsupported | Break) -> GraphBreakError:
    """The user's line, the library's if the cause lies deeper, the cause and a remedy."""
    spans = dict.fromkeys([users_span(why.stack), why.stack[-1]]) if why.stack else ()
    places = [f"{s.filename}:{s.line}: {linecache.getline(s.filename, s.line).strip()}" for s in spans]
    error = GraphBreakError("\n".join([*places, why.reason, why.hint]))
    error.reason, error.stack = why.reason, why.stack
    return error


def _folder(path: str) -> str:
    return os.path.join(path, "")


_TORCH = _folder(os.path.dirname(torch.__file__))
_OURS = _folder(os.path.dirname(os.path.dirname(__file__)))
_STANDARD = (_folder(sysconfig.get_path("stdlib")), "<frozen ")
_INSTALLED = tuple(map(_folder, (*site.getsitepackages(), site.getusersitepackages(), os.path.dirname(_TORCH[:-1]))))
_MODEL_CODE_IN_TORCH = tuple(
    os.path.join(_TORCH, *path.split("/")) for path in ("nn/modules", "nn/utils/parametriz", "distributions")
)


def is_hidden(code: CodeType) -> bool:
    """Whether this is code of our own that capture interprets, such as a polyfill."""
    return code.co_filename.startswith(_OURS)


def is_library(filename: str) -> bool:
    return filename.startswith((*_INSTALLED, *_STANDARD, _OURS))


def is_torchs(filename: str) -> bool:
    return filename.startswith(_TORCH)


def is_standard(filename: str) -> bool:
    return filename.startswith(_STANDARD) and not filename.startswith(_INSTALLED)


def is_framework(filename: str) -> bool:
    """Python's, PyTorch's or ours, as against a library that has models of its own."""
    return filename.startswith((_TORCH, _OURS)) or is_standard(filename)


def users_span(stack: Sequence[Span]) -> Span:
    """The innermost frame that is the user's own. Failing that, the innermost that is not PyTorch's."""
    own = [span for span in stack if not is_library(span.filename)]
    return (own or [span for span in stack if not span.filename.startswith((_TORCH, *_STANDARD))] or stack)[-1]


def is_plumbing(code: CodeType, namespace: dict[str, Any]) -> bool:
    """Whether this is library code with no model in it, such as `random`, tqdm or `torch.save`.

    It is inlined like any other. But if it would break, the call to it breaks instead, and the frame hook skips it.
    """
    filename = code.co_filename
    if filename.startswith(_TORCH):
        return not filename.startswith(_MODEL_CODE_IN_TORCH) or filename == torch.nn.modules.module.__file__
    if filename.startswith(_OURS) or not filename.startswith(_INSTALLED):
        return is_library(filename)
    return not any(type(value) is ModuleType and _is_torch(value.__name__) for value in list(namespace.values()))


@cache
def _is_torch(module: str) -> bool:
    return module.partition(".")[0] == "torch"
