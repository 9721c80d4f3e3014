"""The one prim for random numbers. It is a pure function of a seed and a counter, so it fuses and can be recomputed.

The generator is Philox 2x32 with ten rounds (Salmon and others, "Parallel random numbers: as easy as 1, 2, 3").
"""

from __future__ import annotations

import torch
from torch import Tensor

from compiler_lab.prims.elementwise import INT, elementwise
from compiler_lab.prims.spelling import Call

_MULTIPLIER, _KEY_STEP, _ROUNDS, _LOW = 0xD256D193, 0x9E3779B9, 10, 0xFFFFFFFF

CPP = f"""\
inline float philox(int64 seed, int64 counter) {{  // Uniform in [0, 1).
    unsigned key = seed, left = counter, right = (seed ^ counter) >> 32;
    #pragma GCC unroll {_ROUNDS}
    for (int round = 0; round < {_ROUNDS}; round++) {{
        const unsigned high = (unsigned long long)left * {_MULTIPLIER:#x}u >> 32, low = left * {_MULTIPLIER:#x}u;
        left = high ^ key ^ right;
        right = low;
        key += {_KEY_STEP:#x}u;
    }}
    return int(left >> 8) * 0x1p-24f;
}}"""

TRITON = f"""\
@triton.jit
def philox(seed, counter):  # Uniform in [0, 1).
    key, left, right = seed.to(tl.uint32), counter.to(tl.uint32), ((seed ^ counter) >> 32).to(tl.uint32)
    for _ in tl.static_range({_ROUNDS}):
        product = left.to(tl.uint64) * {_MULTIPLIER:#x}
        left, right = (product >> 32).to(tl.uint32) ^ key ^ right, product.to(tl.uint32)
        key += {_KEY_STEP:#x}
    return (left >> 8).to(tl.float32) * {2.0**-24!r}"""


def philox(seed: Tensor, counter: Tensor) -> Tensor:
    key, left, right = seed & _LOW, counter & _LOW, (seed ^ counter) >> 32 & _LOW
    for _ in range(_ROUNDS):
        product = left * _MULTIPLIER
        left, right = (product >> 32 & _LOW) ^ key ^ right, product & _LOW
        key = key + _KEY_STEP & _LOW
    return (left >> 8).float() * 2.0**-24


random = elementwise(
    "random",
    INT,
    philox,
    Call("philox"),
    gives=torch.float32,
    cost=30,
    summary="A float32 that is uniform in [0, 1), from an int64 seed and an int64 counter.",
)
