"""A call on the CPU finds the memory that the last one freed."""

import platform
import subprocess
import sys

import pytest

# A process of its own, since `malloc` remembers the blocks that other tests freed.
PROGRAM = """
import ctypes, torch, compiler_lab as lab
sbrk = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_long)(("sbrk", ctypes.CDLL(None)))
before = torch.empty(30 << 20, dtype=torch.uint8)
(fast := lab.compile(lambda x: x.sin() + 1))(torch.randn(8))
after = torch.empty_like(before)
assert lab.report_of(fast).kernels and not lab.report_of(fast).errors
print(*("heap" if x.data_ptr() < sbrk(0) else "mapped" for x in (before, after)))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators have other habits")
def test_once_a_graph_is_built_large_blocks_come_from_the_heap():
    ran = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=True)
    assert ran.stdout.split() == ["mapped", "heap"]
