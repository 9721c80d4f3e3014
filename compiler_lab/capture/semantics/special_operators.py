"""Tensor functions that are recorded in another form, because they would behave differently on proxies."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

import torch

from compiler_lab.capture import assertions
from compiler_lab.capture.breaks import Unsupported
from compiler_lab.capture.semantics.registry import calls, handles
from compiler_lab.capture.semantics.tensors import Args, Kwargs, call_operator
from compiler_lab.capture.values import UNHANDLED
from compiler_lab.proxy import Proxy, composites

if TYPE_CHECKING:
    from compiler_lab.capture.interpreter import Interpreter


def _are_classes(tensor: torch.Tensor, count: int) -> torch.Tensor:
    return ((tensor >= 0) & (tensor < count)).all()


@handles(torch.nn.functional.one_hot)
def _one_hot(vm: Interpreter, tensor: Any, num_classes: Any = -1) -> Any:
    """On anything but a real tensor, PyTorch does not check the classes."""
    if type(tensor) is not Proxy or not vm.truth(vm.call(operator.gt, num_classes, 0)):
        raise Unsupported("The shape that one_hot gives depends on tensor values.", "Pass num_classes.")
    if tensor.device.type == "cpu":
        assertions.check(vm, vm.call(_are_classes, tensor, num_classes), True)
    return call_operator(vm, torch.nn.functional.one_hot, (vm.call(torch.Tensor.contiguous, tensor), num_classes), {})


@handles(torch.nn.functional.interpolate)
def _interpolate(vm: Interpreter, /, *args: Any, **kwargs: Any) -> Any:
    """PyTorch's own would turn symbolic sizes into constants."""
    return call_operator(vm, composites.interpolate, args, kwargs) if vm.sizes.env.names else UNHANDLED


@handles(torch.max_pool1d, torch.nn.functional.max_pool1d)
def _max_pool1d(vm: Interpreter, input: Any, kernel_size: Any, stride: Any = None, *args: Any, **kwargs: Any) -> Any:
    """PyTorch's own would give the result other strides than it does for a real tensor."""
    if len(args) > 3 or kwargs.pop("return_indices", False) is not False:
        return UNHANDLED
    return call_operator(
        vm, composites.max_pool1d, (input, kernel_size, () if stride is None else stride, *args), kwargs
    )


@handles(torch.from_numpy)
def _from_numpy(vm: Interpreter, array: Any) -> Any:
    """It shares the array's memory, so it can be an input of the graph."""
    return vm.outside.query(torch.from_numpy, array) if vm.outside.record(array) else UNHANDLED


@calls(type(torch.FloatTensor))
def _call_legacy_type(vm: Interpreter, cls: Any, args: Args, kwargs: Kwargs) -> Any:
    """`torch.LongTensor([1, 2])` or `torch.FloatTensor(2, 3)`."""
    dtype = vm.outside.query(torch.get_default_dtype) if cls is torch.Tensor else cls.dtype
    if not kwargs and (cls is torch.Tensor or not (cls.is_cuda or cls.is_sparse)):
        if len(args) == 1 and type(args[0]) in (list, tuple, range):
            return call_operator(vm, torch.tensor, args, {"dtype": dtype, "device": "cpu"})
        if all(vm.type_of(arg) is int for arg in args):
            return call_operator(vm, torch.empty, (args or (0,),), {"dtype": dtype, "device": "cpu"})
    raise Unsupported(f"This form of torch.{cls.__name__}(...) is not captured.", "Use torch.tensor.")


handles(torch.Tensor)(lambda vm, /, *args, **kwargs: _call_legacy_type(vm, torch.Tensor, args, kwargs))


@handles(type(torch.FloatTensor).__instancecheck__)
def _has_legacy_type(vm: Interpreter, cls: Any, value: Any) -> Any:
    return (
        isinstance(value, cls) if type(value) is Proxy or not issubclass(vm.type_of(value), torch.Tensor) else UNHANDLED
    )
