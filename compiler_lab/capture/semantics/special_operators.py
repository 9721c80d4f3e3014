"""Tensor functions that are recorded in another form, because they would behave differently on proxies."""

from __future__ import annotations

import operator
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from compiler_lab.capture.breaks import Unsupported
from compiler_lab.capture.interpreting.values import NUMPY_SCALARS, SYMBOLIC, UNHANDLED, Later, Varying, is_literal
from compiler_lab.capture.recording import assertions, transforms
from compiler_lab.capture.semantics import data, floats
from compiler_lab.capture.semantics.registry import calls, handles
from compiler_lab.capture.semantics.tensors import Args, Kwargs, call_operator
from compiler_lab.ir.graph import map_arguments
from compiler_lab.proxy import Proxy, composites

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter

_MOST_NUMBERS, _DEEPEST = 256, 8  # In a list that is made into a tensor, a node for each number.


def _are_classes(tensor: torch.Tensor, count: int) -> torch.Tensor:
    return ((tensor >= 0) & (tensor < count)).all()


@handles(torch.nn.functional.one_hot)
def _one_hot(vm: Interpreter, tensor: Any, num_classes: Any = -1) -> Any:
    """On anything but a real tensor, PyTorch does not check the classes."""
    if type(tensor) is not Proxy or not vm.truth(vm.call(operator.gt, num_classes, 0)):
        raise Unsupported("The shape that one_hot gives depends on tensor values.", "Pass num_classes.")
    if tensor.device.type == "cpu" and not transforms.is_batched(vm, tensor):
        assertions.check(vm, vm.call(_are_classes, tensor, num_classes), True)
    return call_operator(vm, torch.nn.functional.one_hot, (vm.call(torch.Tensor.contiguous, tensor), num_classes), {})


def _are_fractions(q: torch.Tensor) -> torch.Tensor:
    return ((q >= 0) & (q <= 1)).all()


def _quantile(function: Any) -> None:
    @handles(function)
    def checked(vm: Interpreter, /, *args: Any, **kwargs: Any) -> Any:
        """PyTorch checks the fractions only if they are a real tensor on the CPU."""
        q = args[1] if len(args) > 1 else kwargs.get("q")
        if type(q) is Proxy and q.is_cpu:
            assertions.check(vm, vm.call(_are_fractions, q), True)
        return UNHANDLED


for _function in (torch.quantile, torch.nanquantile, torch.Tensor.quantile, torch.Tensor.nanquantile):
    _quantile(_function)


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


def _makes_tensors(function: Any) -> None:
    @handles(function)
    def make(vm: Interpreter, /, *args: Any, **kwargs: Any) -> Any:
        """PyTorch's own would fix each number that is not a constant, and would not check that it fits."""
        if not args and "data" in kwargs:
            args = (kwargs.pop("data"),)
        numbers, kind_of = _numbers_in(vm, args[0]) if args else [], partial(_kind_of, vm)
        if len(args) == 1 and kwargs.get("dtype") is None and not NUMPY_SCALARS.isdisjoint(map(kind_of, numbers)):
            kwargs["dtype"] = _dtype_of(vm, numbers)
        if len(args) == 1 and (result := _of_unfixed_numbers(vm, args[0], numbers, kwargs)) is not UNHANDLED:
            return result
        if numbers and all(type(number) in SYMBOLIC or is_literal(number) for number in numbers):
            args = (map_arguments(_as_element, data.plain(vm, args[0])), *args[1:])
        return call_operator(vm, function, args, kwargs)


for _maker in (torch.tensor, torch.as_tensor, torch.asarray):
    _makes_tensors(_maker)


@handles(torch.Tensor.new_tensor)
def _new_tensor(vm: Interpreter, /, *args: Any, **kwargs: Any) -> Any:
    """PyTorch checks that a number fits the dtype only if it is a constant."""
    if len(args) != 2 or type(args[0]) is not Proxy or not data.is_plain(vm, args[1]):
        return UNHANDLED
    return call_operator(vm, "new_tensor", (args[0], map_arguments(_as_element, data.plain(vm, args[1]))), kwargs)


def _as_element(number: Any) -> Any:
    return number.item() if type(number) in NUMPY_SCALARS else number


def _kind_of(vm: Interpreter, number: Any) -> type:
    return type(number.sample) if type(number) is Later else vm.type_of(number)


def _dtype_of(vm: Interpreter, numbers: list[Any]) -> torch.dtype:
    """NumPy's numbers bring their own dtypes."""
    kinds = dict.fromkeys(_kind_of(vm, number) for number in numbers)
    if not kinds.keys() <= {bool, int, float, complex, *NUMPY_SCALARS}:
        raise Unsupported("This makes a tensor of NumPy's numbers and other things.", "Pass a dtype.")
    vm.ambient.guard_operators()
    return vm.native(torch.tensor, [kind(0) for kind in kinds], device="cpu").dtype  # type: ignore[no-any-return]


def _of_unfixed_numbers(vm: Interpreter, nested: Any, numbers: list[Any], kwargs: Kwargs) -> Any:
    kinds, dtype = {_kind_of(vm, number) for number in numbers}, kwargs.get("dtype")
    is_unfixed = any(type(n) in (torch.SymInt, Later) or floats.is_unfixed(vm, n) or _is_free(vm, n) for n in numbers)
    if not is_unfixed or not kinds <= {int, float} or len(numbers) > _MOST_NUMBERS:
        return UNHANDLED
    if not set(kwargs) <= {"dtype", "device"} or dtype not in (None, torch.int64, torch.float32, torch.float64):
        return UNHANDLED
    dtype = dtype or (vm.outside.query(torch.get_default_dtype) if float in kinds else torch.int64)
    return vm.dispatch(_stacked, nested, dtype, kwargs.get("device"))


def _is_free(vm: Interpreter, number: Any) -> bool:
    return type(number) is Varying and type(number.value) is int and vm.options.dynamic is not False


def _numbers_in(vm: Interpreter, nested: Any, depth: int = 0) -> list[Any]:
    if type(nested) not in (list, tuple, torch.Size) or depth > _DEEPEST or not (items := vm.outside.contents(nested)):
        return [nested]
    return [number for item in items for number in _numbers_in(vm, item, depth + 1)]


def _stacked(nested: Any, dtype: torch.dtype, device: Any) -> torch.Tensor:
    if isinstance(nested, list | tuple):
        return torch.stack([_stacked(item, dtype, device) for item in nested])
    return torch.full((), nested, dtype=dtype, device=device)


@calls(type(torch.FloatTensor))
def _call_legacy_type(vm: Interpreter, cls: Any, args: Args, kwargs: Kwargs) -> Any:
    """`torch.LongTensor([1, 2])` or `torch.FloatTensor(2, 3)`."""
    dtype = vm.outside.query(torch.get_default_dtype) if cls is torch.Tensor else cls.dtype
    if not kwargs and (cls is torch.Tensor or not (cls.is_cuda or cls.is_sparse)):
        if len(args) == 1 and type(args[0]) in (list, tuple, range):
            return vm.dispatch(torch.tensor, *args, dtype=dtype, device="cpu")
        if all(vm.type_of(arg) is int for arg in args):
            return call_operator(vm, torch.empty, (args or (0,),), {"dtype": dtype, "device": "cpu"})
    raise Unsupported(f"This form of torch.{cls.__name__}(...) is not captured.", "Use torch.tensor.")


handles(torch.Tensor)(lambda vm, /, *args, **kwargs: _call_legacy_type(vm, torch.Tensor, args, kwargs))


@handles(type(torch.FloatTensor).__instancecheck__)
def _has_legacy_type(vm: Interpreter, cls: Any, value: Any) -> Any:
    return (
        isinstance(value, cls) if type(value) is Proxy or not issubclass(vm.type_of(value), torch.Tensor) else UNHANDLED
    )
