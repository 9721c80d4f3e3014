"""The machine that a graph is compiled for: its own rates and sizes, from which costs are estimated."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

import torch

from compiler_lab import internals

_ACHIEVED = 0.89  # The share of a card's nominal bandwidth that a large copy reaches.


@dataclass(frozen=True)
class Target:
    """Rates are for one microsecond."""

    name: str
    architecture: str  # "cpu", or a GPU's, such as "sm_90".
    processors: int
    bytes_rate: float
    operations_rate: float  # Of plain float32 instructions, on all processors.
    product_rate: float = 0  # Of the floating-point operations of a 16-bit matrix product.
    shared_bytes: int = 0  # The most shared memory that one program may have.
    launch_time: float = 1.4  # What one more kernel costs, however little it does.
    library_products: float = 0.72  # The share of `product_rate` that the library's kernels reach,
    our_products: float = 0  # and that generated ones are counted on for. At 0, none is generated.
    huge_bytes: int = 1 << 30  # A value between products that is this large is made in chunks.
    masked_lanes: int = 0  # The floats in a CPU's vector, if it can load and store only some of them.
    has_slow_blas: bool = False  # MKL, which multiplies PyTorch's matrices, leaves AVX-512 unused on AMD's processors.
    has_intel_blas: bool = False  # On Intel's it has other kernels, which suit other shapes.

    @property
    def language(self) -> Literal["triton", "cpp"]:
        return "cpp" if self.architecture == "cpu" else "triton"

    @property
    def operations_per_byte(self) -> int:
        """The arithmetic that takes as long as moving one byte."""
        return round(self.operations_rate / self.bytes_rate)

    @property
    def launch_bytes(self) -> int:
        """The traffic that takes as long as one more launch."""
        return int(float(f"{self.launch_time * self.bytes_rate:.2g}"))

    @property
    def longest_in_registers(self) -> int:
        """Elements of a row: a quarter of a multiprocessor's registers. A longer row is read again for each sweep."""
        return 1 << 14

    @property
    def has_bfloat16(self) -> bool:
        return capability_of(self.architecture) >= 80

    @property
    def overlaps_kernels(self) -> bool:
        """Whether a kernel can start while the one before still runs, by programmatic dependent launch."""
        return capability_of(self.architecture) >= 90

    @property
    def has_tma(self) -> bool:
        """Later cards have it too, but none of them has been timed."""
        return capability_of(self.architecture) == 90

    @property
    def can_split_floats(self) -> bool:
        """Not where two products with one total have gone wrong: triton-lang/triton#10821."""
        return bool(self.our_products) and capability_of(self.architecture) not in range(100, 120)

    @property
    def gains_by_thirds(self) -> bool:
        """Whether six products of bfloat16 numbers are faster than one in plain float32."""
        return self.can_split_floats and self.our_products * self.product_rate / 6 > 2 * self.operations_rate

    @classmethod
    def gpu(cls, architecture: str) -> Target:
        """A common card of that architecture, or else of the nearest older one."""
        older = [x for x in _CARDS if capability_of(x.architecture) <= capability_of(architecture)] or _CARDS[:1]
        return replace(older[-1], architecture=architecture)

    @classmethod
    def of(cls, device: torch.device) -> Target:
        if device.type == "cuda":
            return _attached(device)
        return cls(
            "CPU",
            "cpu",
            torch.get_num_threads(),
            bytes_rate=2e4,
            operations_rate=2e4,
            launch_time=1,
            masked_lanes={"AVX2": 8, "AVX512": 16}.get(torch.backends.cpu.get_cpu_capability(), 0),
            has_slow_blas=_is_mkl_on("AMD") and torch.backends.cpu.get_cpu_capability() == "AVX512",
            has_intel_blas=_is_mkl_on("Intel"),
        )


# From the makers' data sheets.
_CARDS = [
    Target("T4", "sm_75", 40, 0.32e6 * _ACHIEVED, 4.1e6, 65e6, 64 << 10),
    Target("A100", "sm_80", 108, 2.04e6 * _ACHIEVED, 9.7e6, 312e6, 163 << 10, our_products=0.5),
    Target("A10", "sm_86", 72, 0.6e6 * _ACHIEVED, 15.6e6, 125e6, 99 << 10, our_products=0.35),
    Target("L40S", "sm_89", 142, 0.86e6 * _ACHIEVED, 45.8e6, 362e6, 99 << 10, our_products=0.35),
    Target("H200", "sm_90", 132, 4.8e6 * _ACHIEVED, 33.5e6, 989e6, 227 << 10, our_products=0.6),
    Target("B200", "sm_100", 148, 7.7e6 * _ACHIEVED, 37.2e6, 2250e6, 227 << 10, our_products=0.25),
    Target("RTX 5090", "sm_120", 170, 1.79e6 * _ACHIEVED, 52.4e6, 210e6, 99 << 10, our_products=0.35),
]


@cache  # Asking for the clock takes milliseconds.
def _attached(device: torch.device) -> Target:
    """Its rates follow from the clock and the widths that it reports. Timing it would make kernels vary by the day."""
    card = torch.cuda.get_device_properties(device)
    like = Target.gpu(f"{'gfx' if torch.version.hip else 'sm_'}{card.major}{card.minor}")
    if torch.version.hip:
        return like
    share = card.multi_processor_count / like.processors
    return replace(
        like,
        name=card.name,
        processors=card.multi_processor_count,
        bytes_rate=2 * card.memory_clock_rate / 1e3 * card.memory_bus_width / 8 * _ACHIEVED or like.bytes_rate,
        operations_rate=like.operations_rate * share,
        product_rate=like.product_rate * share,
    )


def multiplies_in_tf32() -> bool:
    """Whether the library may round the operands of a float32 matrix product."""
    return bool(internals.get_fp32_precision_getter("cuda", "matmul") == "tf32")


def capability_of(architecture: str) -> int:
    """90 for "sm_90", and 0 for whatever is not NVIDIA's."""
    return int(architecture.removeprefix("sm_")) if architecture.startswith("sm_") else 0


@cache
def _is_mkl_on(maker: str) -> bool:
    return maker in torch.cpu.get_capabilities().get("cpu_name", "") and torch.backends.mkl.is_available()
