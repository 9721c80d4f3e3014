"""The machine that a graph is compiled for, as the few figures that the heuristics need."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Literal

import torch


@dataclass(frozen=True)
class Target:
    language: Literal["triton", "cpp"]
    architecture: str  # "cpu", or a GPU's, such as "sm_90".
    processors: int
    operations_per_byte: float  # The arithmetic that takes as long as moving one byte.
    launch_bytes: int  # The traffic that takes as long as one more launch.
    has_slow_blas: bool = False  # MKL, which multiplies PyTorch's matrices, leaves AVX-512 unused on AMD's processors.
    has_intel_blas: bool = False  # On Intel's it has other kernels, which suit other shapes.

    @property
    def has_bfloat16(self) -> bool:
        return capability_of(self.architecture) >= 80

    @classmethod
    def gpu(cls, architecture: str, processors: int = 132) -> Target:
        return cls("triton", architecture, processors, operations_per_byte=8, launch_bytes=6_000_000)

    @classmethod
    def of(cls, device: torch.device) -> Target:
        if device.type == "cuda":
            card = torch.cuda.get_device_properties(device)
            architecture = f"{'gfx' if torch.version.hip else 'sm_'}{card.major}{card.minor}"
            return cls.gpu(architecture, card.multi_processor_count)
        return cls(
            "cpp",
            "cpu",
            torch.get_num_threads(),
            operations_per_byte=1,
            launch_bytes=20_000,
            has_slow_blas=_is_mkl_on("AMD") and torch.backends.cpu.get_cpu_capability() == "AVX512",
            has_intel_blas=_is_mkl_on("Intel"),
        )


def capability_of(architecture: str) -> int:
    """90 for "sm_90", and 0 for whatever is not NVIDIA's."""
    return int(architecture.removeprefix("sm_")) if architecture.startswith("sm_") else 0


@cache
def _is_mkl_on(maker: str) -> bool:
    return maker in torch.cpu.get_capabilities().get("cpu_name", "") and torch.backends.mkl.is_available()
