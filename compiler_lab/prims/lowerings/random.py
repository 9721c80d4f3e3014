"""Uniform draws, of which the tracer has made every random operator."""

from __future__ import annotations

from collections.abc import Sequence

from compiler_lab.autograd import draws
from compiler_lab.ir.graph import TensorType
from compiler_lab.ir.sizes import Size
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Value
from compiler_lab.prims.lowerings.helpers import lowers
from compiler_lab.prims.random import random


@lowers(draws.UNIFORM)
def uniform(out: TensorType, seed: Value, stream: int, shape: Sequence[Size]) -> Value:
    key = seed + draws.stream_offset(stream) if stream else seed
    return random(key, s.reshape_to(s.iota(out.numel, out.device), shape))
