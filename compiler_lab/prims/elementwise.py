"""The elementwise prims: one record each, with its reference implementation and its two spellings.

All tensor operands have one shape and one dtype, since broadcasting and promotion are explicit. An
operand may also be a number or a size, which takes that dtype. Kernels compute 16-bit floats in float32.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from compiler_lab.ir.graph import TensorType
from compiler_lab.ir.sizes import Expr, hint
from compiler_lab.prims.builder import Prim, Value
from compiler_lab.prims.spelling import Call, Infix, Spellings, Template, kind_of
from compiler_lab.prims.structure import broadcast_to, common_shape

FLOAT, INT, NUMBER, BITS, ANY = ("float",), ("int",), ("float", "int"), ("int", "bool"), ("float", "int", "bool")
HEAVY = 12  # The cost of a transcendental function or a division, where an addition costs 1.


@dataclass(frozen=True, eq=False, repr=False)
class Elementwise(Prim):
    accepts: tuple[str, ...]  # The kinds of dtype.
    triton: Spellings
    cpp: Spellings
    cost: int = 1
    gives: torch.dtype | None = None  # The result's dtype, where it is not the operands'.
    jumps: bool = False  # A tiny change in an operand can flip the result, so 16-bit operands are rounded first.

    def __call__(self, *operands: Any) -> Value:
        tensors = [x for x in operands if isinstance(x, Value)]
        shape, dtype = common_shape(x.shape for x in tensors), tensors[-1].dtype
        return super().__call__(
            *(broadcast_to(x, shape) if isinstance(x, Value) else as_dtype(x, dtype) for x in operands)
        )


def as_dtype(number: Any, dtype: torch.dtype) -> Any:
    """A number as a tensor of `dtype` would hold it, but that floats are not rounded yet."""
    if isinstance(number, Expr):
        return number
    if dtype.is_floating_point:
        return float(number)
    if dtype == torch.bool:
        return bool(number)
    low, bits = torch.iinfo(dtype).min, dtype.itemsize * 8
    return (int(number) - low) % (1 << bits) + low


def _checked_type(name: str, operands: tuple[Any, ...], accepts: tuple[str, ...]) -> TensorType:
    first, *others = (x.type for x in operands if isinstance(x, Value))
    for other in others:
        if (other.dtype, other.device) != (first.dtype, first.device) or not _same_shape(other, first):
            raise TypeError(f"the operands of {name} differ: {first} and {other}")
    if kind_of(first.dtype) not in accepts:
        raise TypeError(f"{name} does not take {first.dtype}")
    return TensorType(first.shape, first.dtype, first.device)


def _same_shape(a: TensorType, b: TensorType) -> bool:
    return a.shape == b.shape or list(map(hint, a.shape)) == list(map(hint, b.shape))


def _on_tensors(function: Callable[..., Any], jumps: bool) -> Callable[..., Any]:
    """`function`, taking numbers as a kernel does."""

    def reference(*operands: Any) -> Any:
        like = [x for x in operands if isinstance(x, torch.Tensor)][-1]
        wide = like.dtype if jumps else computed_in(like.dtype)
        result = function(*(_as_tensor(x, like, wide) for x in operands))
        return result.to(like.dtype) if result.dtype == wide else result

    return reference


def _as_tensor(x: Any, like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if isinstance(x, torch.Tensor):
        return x.to(dtype) if x.dtype == like.dtype else x
    return torch.tensor(x, dtype=torch.float64 if isinstance(x, float) else None, device=like.device).to(dtype)


def computed_in(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def elementwise(
    name: str,
    accepts: tuple[str, ...],
    reference: Callable[..., Any],
    triton: Spellings,
    cpp: Spellings | None = None,
    *,
    gives: torch.dtype | None = None,
    cost: int = 1,
    jumps: bool = False,
    summary: str = "",
) -> Elementwise:
    def infer(*operands: Any) -> TensorType:
        type_ = _checked_type(name, operands, accepts)
        return TensorType(type_.shape, gives, type_.device) if gives else type_

    return Elementwise(
        name, _on_tensors(reference, jumps), infer, accepts, triton, cpp or triton, cost, gives, jumps, summary=summary
    )


def math_function(
    name: str, *, cost: int = HEAVY, jumps: bool = False, c_name: str = "", c_float: str = ""
) -> Elementwise:
    """A function that C's math library and CUDA's both have. `c_float` is our own for float32."""
    c_name = c_name or name
    cpp = {"float32": Call(c_float or f"{c_name}f"), "float64": Call(c_name)}
    return elementwise(name, FLOAT, getattr(torch, name), Call(f"libdevice.{c_name}"), cpp, cost=cost, jumps=jumps)


def comparison(name: str, symbol: str) -> Elementwise:
    return elementwise(name, ANY, getattr(torch, name), Infix(symbol), gives=torch.bool, jumps=True)


add = elementwise("add", NUMBER, torch.add, Infix("+"))
sub = elementwise("sub", NUMBER, torch.sub, Infix("-"))
mul = elementwise("mul", NUMBER, torch.mul, Infix("*"))
# Triton's `/` on float32 may be two units off, which would show in `floor(6.0 / 3.0)`.
div = elementwise("div", FLOAT, torch.div, {"float32": Call("tl.div_rn"), "float": Infix("/")}, Infix("/"), cost=HEAVY)
# Triton's `-x` is `0 - x`, which loses the sign of zero.
neg = elementwise("neg", NUMBER, torch.neg, {"float": Template("{} * -1.0"), "int": Template("-{}")}, Template("-{}"))
abs_ = elementwise("abs", NUMBER, torch.abs, Call("tl.abs"), Call("magnitude"))
maximum = elementwise("maximum", NUMBER, torch.maximum, Call("maximum"), summary="The larger operand. NaN wins.")
minimum = elementwise("minimum", NUMBER, torch.minimum, Call("minimum"), summary="The smaller operand. NaN wins.")
quotient = elementwise(
    "quotient",
    INT,
    lambda a, b: torch.div(a, b.masked_fill(b == 0, 1), rounding_mode="trunc"),
    Infix("//"),
    Call("quotient"),
    cost=HEAVY,
    summary="Integer division that rounds towards zero. Dividing by zero gives any value.",
)
rem = elementwise(
    "rem",
    NUMBER,
    lambda a, b: torch.fmod(a, b if b.is_floating_point() else b.masked_fill(b == 0, 1)),
    {"float": Call("libdevice.fmod"), "int": Infix("%")},
    {"float32": Call("fmodf"), "float64": Call("fmod"), "int": Call("leftover")},
    cost=HEAVY,
    jumps=True,
    summary="The remainder with the sign of the dividend.",
)

eq, ne, lt, le = comparison("eq", "=="), comparison("ne", "!="), comparison("lt", "<"), comparison("le", "<=")

and_ = elementwise("and_", BITS, torch.bitwise_and, Infix("&"))
or_ = elementwise("or_", BITS, torch.bitwise_or, Infix("|"))
xor = elementwise("xor", BITS, torch.bitwise_xor, Infix("^"))
implied = elementwise(
    "implied",
    ("bool",),
    torch.clone,
    Template("({0} | True)"),
    Template("{0}"),
    cost=0,
    summary="A condition that is known to hold wherever it matters. It may limit a loop, and need not be tested.",
)
not_ = elementwise(
    "not_",
    BITS,
    torch.bitwise_not,
    {"uint8": Template("{} ^ 255"), "int": Template("~{}"), "bool": Template("~{}")},
    {"int": Template("~{}"), "bool": Template("!{}")},
)
shift_left = elementwise("shift_left", INT, torch.bitwise_left_shift, Infix("<<"), summary="By less than the width.")
shift_right = elementwise("shift_right", INT, torch.bitwise_right_shift, Infix(">>"), summary="By less than the width.")

floor, ceil, trunc = (math_function(name, cost=1, jumps=True) for name in ("floor", "ceil", "trunc"))
round_ = math_function("round", cost=1, jumps=True, c_name="rint")
copysign, nextafter = math_function("copysign", cost=1), math_function("nextafter", jumps=True)
sqrt = elementwise(
    "sqrt",
    FLOAT,
    torch.sqrt,
    {"float32": Call("tl.sqrt_rn"), "float64": Call("tl.sqrt")},
    {"float32": Call("sqrtf"), "float64": Call("sqrt")},
    cost=HEAVY,
)
rsqrt = elementwise(
    "rsqrt",
    FLOAT,
    torch.rsqrt,
    Call("libdevice.rsqrt"),
    {"float32": Template("1.0f / sqrtf({})"), "float64": Template("1.0 / sqrt({})")},
    cost=HEAVY,
)
exp, tanh, erf = (math_function(name, c_float=f"vector_{name}") for name in ("exp", "tanh", "erf"))
exp2, expm1, log, log2, log10, log1p = map(math_function, ("exp2", "expm1", "log", "log2", "log10", "log1p"))
sin, cos, tan, asin, acos, atan, atan2 = map(math_function, ("sin", "cos", "tan", "asin", "acos", "atan", "atan2"))
sinh, cosh, asinh, acosh, atanh = map(math_function, ("sinh", "cosh", "asinh", "acosh", "atanh"))
erfc, lgamma, hypot, pow_ = map(math_function, ("erfc", "lgamma", "hypot", "pow"))


def _infer_where(condition: Value, a: Any, b: Any) -> TensorType:
    _checked_type("where", (condition,), ("bool",))
    return _checked_type("where", (a, b), ANY)


where = Elementwise(
    "where",
    _on_tensors(torch.where, jumps=True),
    _infer_where,
    ANY,
    Call("tl.where"),
    Template("{} ? {} : {}"),
    summary="The second operand where the first, a bool, holds, and the third elsewhere.",
)


def misuse(prim: Elementwise, operands: Sequence[torch.dtype], result: torch.dtype) -> str | None:
    """What is wrong with these dtypes for it, inside a kernel."""
    *first, last = operands
    wanted = [torch.bool, last] if prim is where else [last] * len(first)
    if first != wanted or kind_of(last) not in prim.accepts or result != (prim.gives or last):
        return f"applies {prim.name} to {', '.join(map(str, operands))} for a {result}"
    return None
