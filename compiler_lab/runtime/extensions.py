"""The few parts of Compiler Lab that are written in C. Each is built on first use, and has a slower stand-in."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any

from compiler_lab.runtime import cache as disk

_modules: dict[str, Any] = {}


def load(name: str, source: Path) -> Any:
    """The module, or the reason why there is none, as the end of a sentence about it."""
    if sys.platform == "win32" or sysconfig.get_config_var("Py_GIL_DISABLED"):
        return "does not support this build of Python."
    path = disk.directory("extensions") / f"{disk.key_of(source.read_bytes(), sys.version, sys.abiflags)}.so"
    try:
        if disk.read(path) is not None:
            return _imported(name, path)
        with tempfile.TemporaryDirectory(prefix="compiler-lab-", ignore_cleanup_errors=True) as folder:
            built = Path(folder, path.name)
            if problem := _build(source, built):
                return problem
            disk.write(path, built.read_bytes())
            return _imported(name, built)
    except (ImportError, OSError) as error:
        return f"could not be loaded ({error})."


def load_in_the_background(name: str, source: Path) -> Callable[[], Any]:
    """A function that waits for what `load` returns."""
    loaded: list[Any] = []
    thread = threading.Thread(target=lambda: loaded.append(load(name, source)), daemon=True)
    thread.start()

    def result() -> Any:
        thread.join()
        return loaded[0] if loaded else load(name, source)  # A forked process has lost the thread.

    return result


def _imported(name: str, path: Path) -> Any:
    """Threads that build at once must get one copy. Two frame hooks would pass each frame to each other for ever."""
    spec = ModuleSpec(name, ExtensionFileLoader(name, str(path)), origin=str(path))
    return _modules.setdefault(path.name, module_from_spec(spec))


def _build(source: Path, output: Path) -> str | None:
    compiler = shlex.split(os.environ.get("CC", "")) or [next(filter(shutil.which, ("cc", "gcc", "clang")), "cc")]
    headers = sysconfig.get_path("include")
    if shutil.which(compiler[0]) is None:
        return "needs a C compiler. Install gcc or clang, or set CC."
    if not os.path.exists(os.path.join(headers, "Python.h")):
        return "needs Python's C headers. Install python3-dev, or its like on your system."
    flags = ["-O1", "-shared", "-fPIC", "-DNDEBUG", *["-undefined", "dynamic_lookup"] * (sys.platform == "darwin")]
    command = [*compiler, *flags, "-I", headers, str(source), "-o", str(output)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return f"failed to build: {done.stderr.strip()[-300:]}" if done.returncode else None
