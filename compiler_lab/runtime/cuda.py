"""Launching machine code through the CUDA driver, without Triton's dispatcher or its launcher's C build."""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Callable
from functools import cache, partial, reduce
from operator import or_
from pathlib import Path
from typing import Any, NamedTuple

import torch

from compiler_lab import internals
from compiler_lab.codegen.kernel import Kernel
from compiler_lab.runtime import extensions
from compiler_lab.runtime.triton_build import Binary, compile_kernel

_MAX_DYNAMIC_SHARED_BYTES = 8  # An attribute of a function, in the driver's numbering.
_ALWAYS_ALLOWED_SHARED_BYTES = 48 * 1024


@cache
def driver() -> ctypes.CDLL:
    library = ctypes.CDLL("libcuda.so.1")
    library.cuLaunchKernel.argtypes = [ctypes.c_void_p, *[ctypes.c_uint] * 7, *[ctypes.c_void_p] * 3]
    return library


def check(status: int) -> None:
    if status:
        message = ctypes.c_char_p()
        driver().cuGetErrorString(status, ctypes.byref(message))
        raise RuntimeError(f"CUDA error: {(message.value or b'unknown').decode()}")


@cache
def _function(name: str, cubin: bytes, shared_bytes: int, device: int) -> int | None:
    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    with torch.cuda.device(device):
        bind_context(device)
        check(driver().cuModuleLoadData(ctypes.byref(module), cubin))
        check(driver().cuModuleGetFunction(ctypes.byref(function), module, name.encode()))
        if shared_bytes > _ALWAYS_ALLOWED_SHARED_BYTES:
            check(driver().cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes))
    return function.value


def bind_context(device: int) -> None:
    """A thread has no CUDA context until it first calls the runtime, which a cached allocation does not do."""
    context = ctypes.c_void_p()
    check(driver().cuCtxGetCurrent(ctypes.byref(context)))
    if not context.value:
        check(driver().cuDevicePrimaryCtxRetain(ctypes.byref(context), device))
        check(driver().cuCtxSetCurrent(context))


class _Arguments(threading.local):
    """Room for a kernel's arguments, and the array of pointers to them that the driver wants."""

    def __init__(self, count: int, device: int) -> None:
        bind_context(device)
        self.values = (ctypes.c_int64 * count)()
        self._pointers = (ctypes.c_void_p * count)(*(ctypes.addressof(self.values) + 8 * n for n in range(count)))
        self.address = ctypes.addressof(self._pointers)


@cache
def start_loading() -> Callable[[], Any]:
    """The first time, the C compiler can work while Triton's does."""
    return extensions.load_in_the_background("launcher", Path(__file__).with_name("launcher.c"))


class Facts(NamedTuple):
    """As `launcher.c` reads them."""

    launch_kernel: Any
    function: Any
    threads: int
    shared_bytes: int
    pointers: int
    parameters: int


def facts_of(launch: Callable[..., None]) -> Facts | None:
    """Of what `launcher` has made in C."""
    return Facts(*struct.unpack("6Q", launch.args[0])) if isinstance(launch, partial) else None


def launcher(kernel: Kernel, binary: Binary, device: int) -> Callable[..., None]:
    """A function of the kernel's addresses, its sizes and the number of programs.

    It is C where that can be built. The C leaves to Python an address that is not aligned, an empty grid, and
    a launch that fails, as a thread's first does. A kernel that needs a workspace is long, and is launched from Python.
    """
    in_python = _in_python(kernel, binary, device)
    if binary.workspace_bytes or isinstance(extension := start_loading()(), str):
        return in_python
    function = _function(kernel.name, binary.cubin, binary.shared_bytes, device)
    entry = ctypes.cast(driver().cuLaunchKernel, ctypes.c_void_p).value
    facts = Facts(entry, function, 32 * kernel.warps, binary.shared_bytes, len(kernel.pointers), binary.parameters)
    stream = partial(internals.cuda_getCurrentRawStream, device)
    return partial(extension.launch, struct.pack("6Q", *facts), stream, in_python)


def _in_python(kernel: Kernel, binary: Binary, device: int, aligned: bool = True) -> Callable[..., None]:
    function = _function(kernel.name, binary.cubin, binary.shared_bytes, device)
    pointers, threads, shared = len(kernel.pointers), 32 * kernel.warps, binary.shared_bytes
    room = _Arguments(binary.parameters, device)
    pack = struct.Struct(f"{pointers}Q{len(kernel.sizes)}q").pack_into
    stream, launch_kernel = internals.cuda_getCurrentRawStream, driver().cuLaunchKernel

    @cache
    def unaligned() -> Callable[..., None]:
        return _in_python(kernel, compile_kernel(kernel, aligned=False), device, aligned=False)

    def launch(*arguments: int) -> None:
        if aligned and reduce(or_, arguments[:pointers], 0) & 15:
            unaligned()(*arguments)
        elif programs := arguments[-1]:
            pack(room.values, 0, *arguments[:-1])
            if binary.workspace_bytes:  # The allocator lends it to nothing else before the kernel is done.
                workspace = torch.empty(programs * binary.workspace_bytes, dtype=torch.uint8, device=device)
                room.values[len(arguments) - 1] = workspace.data_ptr()
            check(launch_kernel(function, programs, 1, 1, threads, 1, 1, shared, stream(device), room.address, None))

    return launch
