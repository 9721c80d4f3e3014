"""Building C++ kernels with the system's compiler, and calling them."""

from __future__ import annotations

import ctypes
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import torch

from compiler_lab.codegen.kernel import Kernel
from compiler_lab.ir.graph import Unsupported
from compiler_lab.runtime import cache as disk
from compiler_lab.runtime import openmp

# Nothing here changes a result. In particular a * b + c is never contracted, since two kernels that
# both recompute it must agree to the last bit.
_FLAGS = (
    *("-std=c++17", "-O2", "-shared", "-fPIC", "-fopenmp-simd", "-w"),
    *("-fwrapv", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off"),
    *(f"-fno-builtin-{name}" for name in ("sin", "sinf")),  # It would join a sine and a cosine, which round otherwise.
)
# Tried in order. Each is kept if the compiler and the machine take it.
_EXTRAS = (
    ["-march=native"],
    ["-mprefer-vector-width=512"],
    [openmp.FLAG],
    ["-DHAVE_LIBMVEC", "-lmvec"],
    ["-ftree-vectorize", "-fvect-cost-model=dynamic", "-fsplit-loops", "-funswitch-loops"],
    ["-fno-tree-pre"],  # It copies a choice into the addresses that depend on it, which then do not vectorise.
    ["-fno-tree-sink", "-fno-thread-jumps"],  # They move a call into a branch, where it has no vector form.
    ["-fno-tree-loop-distribute-patterns"],  # A vector that is cleared by `memset` is slow to read straight back.
    ["-fno-tree-slp-vectorize"],  # Outside loops, GCC 12 takes the greater of two bools to be the false one.
)
_PROBE = """\
#ifdef HAVE_LIBMVEC
#if defined(__clang__) || !defined(__x86_64__)
#error Only GCC calls libmvec for functions that we declare ourselves.
#endif
extern "C" void _ZGVbN4v_erff();  // Came with glibc 2.35, the last of those that we use.
extern "C" void needs_libmvec() { _ZGVbN4v_erff(); }
#endif
extern "C" void probe(int* x) {
    #pragma omp parallel for
    for (int i = 0; i < 8; i++) x[i] = i;
}
"""
_INSTALL = "Install g++ or clang++ (Debian and Ubuntu: apt install g++; macOS: xcode-select --install), or set CXX."
_COMMENT = re.compile(r"^ *//(?!.*(\*/|\\)).*", re.MULTILINE)  # But not one that may affect another line.

_loaded: dict[str, Callable[..., int]] = {}  # For good: an OpenMP runtime may keep pointers into a library.


class BuildError(Exception):
    pass


def unavailable_reason() -> str | None:
    if (compiler := _compiler()) is None:
        return f"no C++ compiler was found. {_INSTALL}"
    if _flags(compiler) is None:
        return f"the C++ compiler {Path(compiler[0]).name} does not work. {_INSTALL}"
    return None


def has_openmp() -> bool:
    """Without it, each kernel runs on one thread."""
    return (compiler := _compiler()) is not None and openmp.FLAG in (_flags(compiler) or ())


def build(kernels: Sequence[Kernel]) -> list[Callable[..., None]]:
    """A function for each kernel, which takes its addresses and sizes."""
    if kernels and (reason := unavailable_reason()):
        raise Unsupported(reason)
    codes = [_code([kernel]) for kernel in kernels]
    missing = list({code: kernel for code, kernel in zip(codes, kernels, strict=True) if code not in _loaded}.values())
    count = min(os.cpu_count() or 1, (len(missing) + 2) // 3)  # Starting the compiler costs about three kernels.
    with ThreadPoolExecutor(count or 1) as pool:
        list(pool.map(_build_together, [missing[start::count] for start in range(count)]))
    return [_launcher(kernel, _loaded[code]) for code, kernel in zip(codes, kernels, strict=True)]


def _code(kernels: list[Kernel]) -> str:
    """Without the comments that quote the user's lines, so that editing those builds nothing."""
    helpers = dict.fromkeys(helper for kernel in kernels for helper in kernel.helpers)
    return "\n".join([*helpers, *(_COMMENT.sub("", kernel.body) for kernel in kernels)])


def _launcher(kernel: Kernel, function: Callable[..., int]) -> Callable[..., None]:
    threads = torch.get_num_threads

    def launch(*arguments: int) -> None:
        if function(*arguments, threads()):
            raise RuntimeError(" or ".join(kernel.problems))

    return launch


def _build_together(kernels: list[Kernel]) -> None:
    compiler = _compiler()
    assert compiler is not None
    library = _library(compiler, _flags(compiler) or (), _code(kernels))
    for kernel in kernels:
        function = getattr(library, kernel.name)
        function.argtypes = [ctypes.c_void_p] * len(kernel.pointers) + [ctypes.c_int64] * (len(kernel.sizes) + 1)
        _loaded[_code([kernel])] = function


def _library(compiler: tuple[str, ...], flags: Sequence[str], source: str) -> ctypes.CDLL:
    is_on_trial = source is _PROBE and openmp.FLAG in flags  # It is kept only if it passes, beside this PyTorch.
    beside = [openmp.library_with("omp_get_max_threads")] * is_on_trial
    entry = disk.directory("cpp") / f"{disk.key_of(_identity(compiler), flags, source, *beside)}.so"
    if disk.read(entry) is not None:  # The loader ignores the checksum that follows the library.
        try:
            return ctypes.CDLL(str(entry))
        except OSError:
            pass
    with tempfile.TemporaryDirectory(prefix="compiler-lab-", ignore_cleanup_errors=True) as folder:
        output = Path(folder) / entry.name
        command = [*compiler, "-x", "c++", "-", "-o", str(output), *flags]
        done = subprocess.run(command, input=source.encode(), capture_output=True, check=False)
        if done.returncode:
            raise BuildError(f"the C++ compiler failed:\n{done.stderr.decode(errors='replace')[:2000]}")
        if is_on_trial and not openmp.survives(output):
            raise BuildError("its OpenMP runtime does not run beside PyTorch's")
        disk.write(entry, output.read_bytes())
        try:
            return ctypes.CDLL(str(output))
        except OSError as error:
            raise BuildError(f"a built kernel cannot be loaded: {error}") from error


def _compiler() -> tuple[str, ...] | None:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for name, *arguments in [chosen] if chosen else (["g++"], ["clang++"], ["c++"]):
        if path := shutil.which(name):
            return (path, *arguments)
    return None


@cache
def _identity(compiler: tuple[str, ...]) -> tuple[object, ...]:
    """What besides the source and the flags decides the machine code."""
    status = os.stat(compiler[0])
    try:
        with open("/proc/cpuinfo") as lines:
            features = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    except OSError:
        features = platform.node()
    return compiler, status.st_size, status.st_mtime_ns, platform.machine(), features


@cache
def _flags(compiler: tuple[str, ...]) -> tuple[str, ...] | None:
    def works(flags: Sequence[str]) -> bool:
        try:
            _library(compiler, flags, _PROBE)
        except (BuildError, OSError):
            return False
        return True

    for_gcc = (*_FLAGS, *(flag for extra in _EXTRAS for flag in extra))
    if works(for_gcc):
        return for_gcc
    flags = tuple(_FLAGS)
    if not works(flags):
        return None
    for extra in _EXTRAS:
        choices = openmp.choices() if extra == [openmp.FLAG] else [extra]
        flags = next(filter(works, [(*flags, *choice) for choice in choices]), flags)
    return flags
