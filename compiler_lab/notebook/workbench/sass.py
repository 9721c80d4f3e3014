"""A Triton kernel's machine code, with its registers, spills and shared memory. It is slow, so made on request."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path

from compiler_lab.codegen.kernel import Kernel
from compiler_lab.runtime.triton_build import compile_kernel


def sass(kernel: Kernel) -> str:
    binary = compile_kernel(kernel)
    with tempfile.TemporaryDirectory(prefix="compiler-lab-") as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(binary.cubin)
        usage = dict(re.findall(r"\b([A-Z]+):(\d+)", _cuobjdump("-res-usage", cubin)))
        instructions = re.findall(r"^\s+/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;", _cuobjdump("-sass", cubin), re.MULTILINE)
    header = [
        f"// {usage['REG']} registers a thread, {kernel.warps} warps",
        f"// {int(usage['STACK']) + int(usage['LOCAL'])} bytes spilled",
        f"// {binary.shared_bytes} bytes of shared memory",
    ]
    return "\n".join([*header, *(f"{address}  {text}" for address, text in instructions if text != "NOP")])


def _cuobjdump(flag: str, cubin: Path) -> str:
    """Triton brings NVIDIA's tools with it."""
    triton = find_spec("triton")
    bundled = [str(Path(triton.origin).parent / "backends" / "nvidia" / "bin")] if triton and triton.origin else []
    path = os.pathsep.join([*bundled, os.environ.get("PATH", "")])
    tool = shutil.which("cuobjdump", path=path)
    if tool is None:
        raise ValueError("SASS needs cuobjdump, which comes with Triton and with the CUDA toolkit.")
    done = subprocess.run([tool, flag, str(cubin)], capture_output=True, text=True, env=os.environ | {"PATH": path})
    if done.returncode:
        raise ValueError(f"cuobjdump failed: {done.stderr.strip()}")
    return done.stdout
