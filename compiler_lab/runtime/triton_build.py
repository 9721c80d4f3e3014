"""Compiling Triton kernels to PTX and machine code. It needs no GPU. All use of Triton's own API is here."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import json
import linecache
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from compiler_lab.codegen.kernel import Kernel
from compiler_lab.ir.graph import Unsupported
from compiler_lab.runtime import cache as disk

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
_STAGES = ("ttir", "ttgir", "ptx")


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    shared_bytes: int
    parameters: int  # Triton adds some of its own after ours, for scratch memory that we never use.
    assembly: dict[str, str]


def unavailable_reason() -> str | None:
    return None if importlib.util.find_spec("triton") else "Triton is not installed. It comes with PyTorch for Linux."


def compile_all(kernels: Sequence[Kernel]) -> list[Binary]:
    if kernels and (reason := unavailable_reason()):
        raise Unsupported(reason)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        binaries = list(pool.map(compile_kernel, kernels[:1])) + list(pool.map(compile_kernel, kernels[1:]))
    for kernel, binary in zip(kernels, binaries, strict=True):
        kernel.assembly = binary.assembly
    return binaries


def compile_kernel(kernel: Kernel, aligned: bool = True) -> Binary:
    """If `aligned`, the result may be launched only on addresses that are multiples of 16."""
    signature = (*(_POINTERS[dtype] for dtype in kernel.pointers), *["i64"] * len(kernel.sizes))
    return _compile(kernel.name, kernel.source, signature, kernel.warps, kernel.target, bool(kernel.problems), aligned)


@cache
def version() -> str:
    try:
        return importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        return str(importlib.import_module("triton").__version__)


def _compile(
    name: str, source: str, signature: tuple[str, ...], warps: int, target: str, checks: bool, aligned: bool
) -> Binary:
    # Contraction is off, since two kernels that both recompute a * b + c must agree to the last bit.
    options = {"num_warps": warps, "num_stages": 1, "debug": checks, "sanitize_overflow": False}
    options |= {"enable_fp_fusion": False, "enable_reflect_ftz": False}
    entry = disk.directory("triton") / disk.key_of(version(), source, signature, options, target, aligned)
    if (stored := disk.read(entry)) is not None:
        header, _, cubin = stored.partition(b"\0")
        return Binary(cubin, **json.loads(header))

    import triton
    from triton.backends.compiler import GPUTarget

    function = load(name, source, {})
    hints = {(n,): [["tt.divisibility", 16]] for n, type_ in enumerate(signature) if aligned and type_.startswith("*")}
    parsed = triton.compiler.ASTSource(function, dict(zip(function.arg_names, signature, strict=True)), attrs=hints)
    compiled = triton.compile(parsed, target=GPUTarget("cuda", int(target.removeprefix("sm_")), 32), options=options)
    declaration = re.search(r"\.entry \w+\((.*?)\)", compiled.asm["ptx"], re.DOTALL)
    assert declaration is not None
    facts = {
        "shared_bytes": compiled.metadata.shared,
        "parameters": declaration[1].count(".param"),
        "assembly": {stage: _without_locations(compiled.asm[stage]) for stage in _STAGES},
    }
    disk.write(entry, json.dumps(facts).encode() + b"\0" + compiled.asm["cubin"])
    return Binary(compiled.asm["cubin"], **facts)


def load(name: str, source: str, namespace: dict[str, Any]) -> Any:
    """Execute a kernel's source. Triton reads the text back through `linecache`."""
    filename = f"<triton {disk.key_of(source)}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace["__name__"] = "generated"
    exec(compile(source, filename, "exec", dont_inherit=True), namespace)
    return namespace[name]


def _without_locations(text: str) -> str:
    """Drop the debugging records. They are half the text, and name folders of this machine."""
    text = re.sub(
        r"^(#loc.*|\s*\.(loc|file)\s.*|\$L__(tmp|func)\w*:)\n", "", text.partition("\t.section\t.debug")[0], flags=re.M
    )
    return re.sub(r" loc\((?:[^()]|\([^()]*\))*\)", "", text)
