"""Giving C++ kernels threads without ending the process.

LLVM's OpenMP runtime aborts when it finds a second copy of itself, and PyTorch for macOS has loaded one. So kernels
link that very copy where they can, and any way of asking for OpenMP is first tried in a child process.
"""

from __future__ import annotations

import ctypes
import subprocess
import sys
from pathlib import Path

from compiler_lab.runtime import libtorch

FLAG = "-fopenmp"

# Starts PyTorch's runtime, as PyTorch would, and then runs a parallel loop. Importing torch would take seconds.
_TRIAL = """
import ctypes, sys
if sys.argv[2]:
    ctypes.CDLL(sys.argv[2], ctypes.RTLD_GLOBAL).omp_get_max_threads()
numbers = (ctypes.c_int * 8)()
ctypes.CDLL(sys.argv[1]).probe(numbers)
sys.exit(list(numbers) != list(range(8)))
"""
_SECONDS = 60


def choices() -> list[list[str]]:
    """Sets of flags, the best first. Apple's clang refuses the plain flag, but passes it on when told to."""
    if not (runtime := library_with("__kmpc_fork_call")):
        return [[FLAG]]
    return [["-Xclang", FLAG, "-Xlinker", runtime, "-Xlinker", "-rpath", "-Xlinker", str(Path(runtime).parent)], [FLAG]]


def survives(probe: Path) -> bool:
    command = [sys.executable, "-I", "-S", "-c", _TRIAL, str(probe), library_with("omp_get_max_threads")]
    try:
        return subprocess.run(command, capture_output=True, timeout=_SECONDS, check=False).returncode == 0
    except subprocess.TimeoutExpired:
        return False


def library_with(symbol: str) -> str:
    """The file from which PyTorch gets this function, or "" if it gets none."""
    if sys.platform == "win32" or not hasattr(libtorch.library(), symbol):
        return ""
    found = (ctypes.c_char_p * 4)()  # A `Dl_info`, which begins with the file's name.
    ctypes.CDLL(None).dladdr(ctypes.c_void_p(libtorch.address_of(symbol)), found)
    return (found[0] or b"").decode()
