"""The frame hook, which captures the functions that eagerly running code calls.

It is on only while CPython runs the call at a break, or the rest of a function, and only in that thread. For each
new frame it asks `Catcher.choose`, which answers with a verdict or with a function to run in the frame's place.
That function may still give a verdict. The C half is built on first use. Without it, such callees run eagerly.
"""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from functools import cache
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import torch

from compiler_lab.capture import decode
from compiler_lab.capture.breaks import is_plumbing
from compiler_lab.capture.frames import is_stand_in
from compiler_lab.capture.semantics.wrappers import disabled_alone, stops_the_hook
from compiler_lab.runtime import cache as disk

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
            skipped = is_plumbing(code, function.__globals__)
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


def unavailable_reason() -> str | None:
    """Why the hook cannot be used here, and what to install. None if it can."""
    return extension if isinstance(extension := load(), str) else None


@cache
def load() -> Any:
    """The C half, or the reason why there is none."""
    if decode.VERSION not in decode.SUPPORTED or sys.platform == "win32" or sysconfig.get_config_var("Py_GIL_DISABLED"):
        return "the frame hook does not support this build of Python."
    path = disk.directory("hook") / f"{disk.key_of(_SOURCE.read_bytes(), sys.version, sys.abiflags)}.so"
    try:
        if disk.read(path) is None and (problem := _build(path)):
            return problem
        loader = ExtensionFileLoader("frame_hook", str(path))
        extension = module_from_spec(ModuleSpec("frame_hook", loader, origin=str(path)))
    except (ImportError, OSError) as error:
        return f"the frame hook could not be loaded ({error})."
    extension.set_verdicts(AS_IS, AS_IS_UNHOOKED)
    return extension


def _build(path: Path) -> str | None:
    compiler = shlex.split(os.environ.get("CC", "")) or [next(filter(shutil.which, ("cc", "gcc", "clang")), "cc")]
    headers = sysconfig.get_path("include")
    if shutil.which(compiler[0]) is None:
        return "the frame hook needs a C compiler. Install gcc or clang, or set CC."
    if not os.path.exists(os.path.join(headers, "Python.h")):
        return "the frame hook needs Python's C headers. Install python3-dev, or its like on your system."
    flags = [
        "-O2",
        "-shared",
        "-fPIC",
        "-DNDEBUG",
        *(["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []),
    ]
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "hook.so")
        done = subprocess.run(
            [*compiler, *flags, "-I", headers, str(_SOURCE), "-o", str(built)],
            capture_output=True,
            text=True,
            check=False,
        )
        if done.returncode:
            return f"the frame hook failed to build: {done.stderr.strip()[-300:]}"
        disk.write(path, built.read_bytes())
    return None
