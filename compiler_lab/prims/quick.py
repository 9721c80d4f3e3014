"""Quicker forms of four functions, for results that are about to be rounded to 16 bits.

Each is within 1 part in 2^15, and `quick_tanh` and `quick_erf` also within 4e-7, so that `1 + erf(x)` keeps its tail.
With the exact forms, a GPU spends longer on the arithmetic of a GELU than on its memory.
"""

from __future__ import annotations

from dataclasses import replace

from compiler_lab.prims import elementwise as e
from compiler_lab.prims.spelling import Call, Infix, Spelling, Template

TRITON = {
    # One instruction each. Triton's own spend three more on subnormal numbers, which cannot matter here.
    "bare_exp2": """\
@triton.jit
def bare_exp2(x):
    return tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)""",
    "bare_reciprocal": """\
@triton.jit
def bare_reciprocal(x):
    return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)""",
    "quick_tanh": """\
@triton.jit
def quick_tanh(x):
    far = tl.fma(bare_reciprocal(bare_exp2(x * 2.88539008) + 1.0), -2.0, 1.0)
    return tl.where(tl.abs(x) >= 0.008, far, x)""",
    # The polynomial is a weighted minimax fit of log2(erfc(x)) / x up to 4.2, from where erf rounds to 1.
    "quick_erf": """\
@triton.jit
def quick_erf(x):
    a = tl.minimum(tl.abs(x), 4.2)
    p = tl.fma(tl.fma(a, 0.00019012674, -0.0038723509), a, 0.031213815)
    p = tl.fma(tl.fma(tl.fma(p, a, -0.14990695), a, -0.91811008), a, -1.6279295)
    return tl.where(tl.abs(x) >= 0.008, libdevice.copysign(1.0 - bare_exp2(a * p), x), x * 1.1283792)""",
}


def _quick(exact: e.Elementwise, triton: Spelling) -> e.Elementwise:
    return replace(exact, name=f"quick_{exact.name}", triton=triton, summary="On a GPU, within 1 part in 2^15.")


QUICK = {
    e.div: _quick(e.div, Infix("/")),
    e.exp: _quick(e.exp, Call("tl.exp")),
    e.tanh: _quick(e.tanh, Call("quick_tanh")),
    e.erf: _quick(e.erf, Call("quick_erf")),
}
flushed_exp = replace(
    QUICK[e.exp],
    name="flushed_exp",
    triton=Template("bare_exp2({} * 1.44269504)"),
    summary="As `quick_exp`, but 0 for a subnormal number. It is for the terms of a softmax between two products.",
)
