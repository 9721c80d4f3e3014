"""Guards that keep a symbolic int within what an operator can take.

    x.clamp(max=n)    # for an int32 tensor: -2147483648 <= n <= 2147483647

PyTorch refuses a number that the result's dtype cannot hold, where a kernel would wrap it. It checks most constants
even for proxies, but has no value to check for a symbol.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from compiler_lab.capture.breaks import Unsupported
from compiler_lab.internals import OpOverload
from compiler_lab.ir.sizes import Size, hint, symbols_of
from compiler_lab.ir.symbolic import size_of
from compiler_lab.proxy.tensor import tensors_in

if TYPE_CHECKING:
    from compiler_lab.capture.recording.sizes import Sizes

aten = torch.ops.aten

_INT64, _FITS_EVERY_DTYPE = torch.iinfo(torch.int64), 127
_FILL = {aten.scalar_tensor: 0, aten.full: 1, aten.full_like: 1, aten.new_full: 2}  # With the number's position.


def guard_numbers(sizes: Sizes, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
    if op.overloadpacket in _FILL:
        _check_constant(op, args[_FILL[op.overloadpacket]], result)
    if torch.SymInt not in map(type, (*args, *kwargs.values())) or not (results := tensors_in(result)):
        return
    for position, argument in enumerate(op._schema.arguments):
        number = args[position] if position < len(args) else kwargs.get(argument.name)
        kind, dtype = str(argument.type), results[0].dtype
        if type(number) is not torch.SymInt or not ("number" in kind or "Tensor" in kind):
            continue
        # The other operand of arithmetic is treated as an int64 tensor of no dimensions, and may wrap.
        low, high = _range_of(dtype if "number" in kind and argument.name != "other" else torch.int64)
        if argument.name == "exponent" and not (dtype.is_floating_point or dtype.is_complex):
            low = 0
        fits_int64 = _surely_fits_int64(sizes, size_of(number))
        tests = (number >= low, low == _INT64.min), (number <= high, high == _INT64.max)
        if not all((is_widest and fits_int64) or holds for holds, is_widest in tests):
            raise Unsupported(f"{op.overloadpacket.__name__} is given an int that is out of its range.", "", "fails")


def _check_constant(op: OpOverload, number: Any, result: torch.Tensor) -> None:
    """These operators do not check even a constant on proxies, so they are asked for a real tensor."""
    if type(number) in (int, float) and not -_FITS_EVERY_DTYPE <= number <= _FITS_EVERY_DTYPE:
        if op is aten.scalar_tensor.default:
            op(number, dtype=result.dtype, device=result.device)
        else:
            count = min(hint(size_of(result.numel())), 2)  # One element takes another path.
            torch.full((count,), number, dtype=result.dtype, device=result.device)


def _surely_fits_int64(sizes: Sizes, size: Size) -> bool:
    """Each symbol does, and so does what is made from the sizes of tensors alone."""
    return not symbols_of(size) & sizes.numbers or any(size == atom.expr for atom in symbols_of(size))


def _range_of(dtype: torch.dtype) -> tuple[int, int]:
    if dtype is torch.bool:
        return _INT64.min, _INT64.max
    most = min(
        int((torch.finfo if dtype.is_floating_point or dtype.is_complex else torch.iinfo)(dtype).max), _INT64.max
    )
    has_one_more = dtype.is_signed and (most == _INT64.max or not dtype.is_floating_point)
    return -most - has_one_more, most  # An unsigned dtype takes a negative number as its complement.
