"""What an ATen operator returns, as `Meta`s, found without its values.

Four ways are tried in order: a rule of our own, the real kernel on miniatures of the arguments, the real kernel on
zeros, and PyTorch's meta kernel. The first three are exact about strides and errors, and import nothing heavy.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from compiler_lab import internals
from compiler_lab.internals import OpOverload
from compiler_lab.ir.graph import map_arguments
from compiler_lab.ir.strides import reach
from compiler_lab.proxy import extra_rules, library, miniature, rehearsal, rules
from compiler_lab.proxy.faults import is_our_bug
from compiler_lab.proxy.tensor import DataDependent, Meta, NoMetadata, tensors_in

if TYPE_CHECKING:
    from compiler_lab.proxy.mode import ProxyMode

aten = internals.aten

_RULES = rules.RULES | extra_rules.RULES | library.RULES
_CROSS_DEVICE = (aten.copy_, aten.copy, aten._to_copy, aten.index, aten.index_put, aten.index_put_)


def infer(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], mode: ProxyMode) -> Any:
    if _needs_values(op, args, kwargs):
        raise DataDependent(str(op))
    device = _result_device(op, args, kwargs)
    if (rule := _RULES.get(op)) and (result := rule(*args, **kwargs)) is not NotImplemented:
        return result
    if miniature.applies(op, args):
        return miniature.infer(op, args, kwargs, device)
    if rehearsal.applies(op, args, kwargs, device):
        return rehearsal.infer(op, args, kwargs, lambda: _by_meta_kernel(op, args, kwargs, device, mode))
    return _by_meta_kernel(op, args, kwargs, device, mode)


def _by_meta_kernel(
    op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device, mode: ProxyMode
) -> Any:
    if not mode.env.names:
        return _run_meta_kernel(op, args, kwargs, device, specialise=False)
    try:
        with internals.EnablePythonDispatcher():  # Its forms of the factories and views take symbolic sizes.
            return _run_meta_kernel(op, args, kwargs, device, specialise=False)
    except Exception as error:
        if is_our_bug(error):
            raise
        return _run_meta_kernel(op, args, kwargs, device, specialise=True)  # Not all take symbolic sizes.


def _needs_values(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if op is aten.index.Tensor:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    if op is aten.repeat_interleave.Tensor:
        return kwargs.get("output_size") is None
    if op is aten._pack_padded_sequence.default:
        return True
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


def _result_device(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.device:
    if kwargs.get("device") is not None:
        device = torch.device(kwargs["device"])
        if device.type == "cuda" and device.index is None:
            return torch.device("cuda", torch.cuda.current_device())
        return device
    tensors = tensors_in((args, kwargs))
    if op.overloadpacket in _CROSS_DEVICE:
        return tensors[0].device
    devices = {t.device for t in tensors if t.ndim or t.device.type != "cpu"}  # A CPU scalar goes anywhere.
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {sorted(map(str, devices))}")
    return devices.pop() if devices else torch.device("cpu")


def _run_meta_kernel(
    op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device, specialise: bool
) -> Any:
    def number(value: Any) -> Any:
        if isinstance(value, torch.SymInt):
            return int(value) if specialise else value
        node: Any = value.node if isinstance(value, torch.SymFloat | torch.SymBool) else None
        return value if node is None else node.value()

    def to_meta(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return number(value)
        shape, strides, offset = map_arguments(number, (tuple(value.shape), value.stride(), value.storage_offset()))
        if offset == 0:
            return torch.empty_strided(shape, strides, dtype=value.dtype, device="meta")
        extent = offset + reach(shape, strides)
        extent = torch.sym_max(extent, 0)  # The sum may be anything for a tensor with no elements.
        return torch.empty(extent, dtype=value.dtype, device="meta").as_strided(shape, strides, offset)

    def from_meta(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if value.layout != torch.strided or value.is_conj() or value.is_neg() or value.is_quantized:
            raise NoMetadata(str(op))
        return Meta.of(value, device if value.is_meta else None)

    if any(argument.name == "device" and argument.kwarg_only for argument in op._schema.arguments):
        kwargs = {key: value for key, value in kwargs.items() if key != "pin_memory"} | {"device": torch.device("meta")}
    try:
        return map_arguments(from_meta, op(*map_arguments(to_meta, args), **map_arguments(to_meta, kwargs)))
    except (NotImplementedError, ZeroDivisionError) as error:  # Some divide by the number of elements.
        raise NoMetadata(str(op)) from error
    except RuntimeError as error:  # How a custom operator's description says that it has none, or cannot have one.
        if "data-dependent" in str(error):
            raise DataDependent(str(op)) from error
        if "no fake impl" in str(error).lower():
            raise NoMetadata(str(op)) from error
        raise
