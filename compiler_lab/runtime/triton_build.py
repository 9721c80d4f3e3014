"""Triton kernels as PTX and machine code, from the disk cache or from Triton. It needs no GPU."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from compiler_lab.codegen.kernel import Kernel
from compiler_lab.ir.graph import Unsupported
from compiler_lab.ir.target import capability_of
from compiler_lab.runtime import cache as disk
from compiler_lab.runtime import triton_compiler
from compiler_lab.runtime.triton_compiler import Order, build_all

# A comment quotes the user's line. An edit that leaves the code as it was must not build and load it again.
_COMMENT = re.compile(r"^ *#.*", re.MULTILINE)
_POINTERS = {
    torch.bool: "*u8",
    torch.uint8: "*u8",
    torch.int8: "*i8",
    torch.int16: "*i16",
    torch.int32: "*i32",
    torch.int64: "*i64",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
}


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    shared_bytes: int
    parameters: int  # Triton adds some of its own after ours. The first is for a workspace,
    workspace_bytes: int  # in which each program makes its descriptors.
    assembly: dict[str, str]


def unavailable_reason() -> str | None:
    return None if importlib.util.find_spec("triton") else "Triton is not installed. It comes with PyTorch for Linux."


def compile_all(kernels: Sequence[Kernel]) -> list[Binary]:
    if kernels and (reason := unavailable_reason()):
        raise Unsupported(reason)
    binaries = _binaries([_order(kernel, aligned=True) for kernel in kernels])
    for kernel, binary in zip(kernels, binaries, strict=True):
        kernel.assembly = binary.assembly
    return binaries


def compile_kernel(kernel: Kernel, aligned: bool = True) -> Binary:
    """If `aligned`, the result may be launched only on addresses that are multiples of 16."""
    return _binaries([_order(kernel, aligned)])[0]


@cache
def version() -> str:
    try:
        return importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        return str(importlib.import_module("triton").__version__)


@cache
def _recipe() -> str:
    """A change to how we drive Triton may change the code that it makes."""
    return disk.key_of(Path(triton_compiler.__file__).read_bytes())


def _order(kernel: Kernel, aligned: bool) -> Order:
    if capability_of(kernel.target) < 70:  # LLVM would not raise, but end the process.
        raise Unsupported(f"kernels are built for NVIDIA's GPUs from sm_70 on, and this one is {kernel.target}")
    # Contraction is off, since two kernels that both recompute a * b + c must agree to the last bit.
    options = {"num_warps": kernel.warps, "num_stages": 1, "debug": bool(kernel.problems), "sanitize_overflow": False}
    return {
        "name": kernel.name,
        "source": _COMMENT.sub("", kernel.source if aligned else kernel.without_tma or kernel.source),
        "signature": (*(_POINTERS[dtype] for dtype in kernel.pointers), *["i64"] * len(kernel.sizes)),
        "options": options | {"enable_fp_fusion": False, "enable_reflect_ftz": False},
        "target": kernel.target,
        "aligned": aligned,
    }


def _binaries(orders: list[Order]) -> list[Binary]:
    entries = [disk.directory("triton") / disk.key_of(version(), _recipe(), order) for order in orders]
    stored = {entry: found for entry in entries if (found := disk.read(entry)) is not None}
    missing = {entry: order for entry, order in zip(entries, orders, strict=True) if entry not in stored}
    for entry, (cubin, facts) in zip(missing, build_all(list(missing.values())), strict=True):
        stored[entry] = json.dumps(facts).encode() + b"\0" + cubin
        disk.write(entry, stored[entry])
    parts = (stored[entry].partition(b"\0") for entry in entries)
    return [Binary(cubin, **json.loads(header)) for header, _, cubin in parts]
