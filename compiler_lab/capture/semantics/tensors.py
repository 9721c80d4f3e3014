"""Tensor operations. One that gives tensors becomes a node. One that asks about metadata is answered at once,
since the guards fix that. One that needs values is a break.
"""

from __future__ import annotations

import contextlib
import sys
import warnings
from enum import Enum
from functools import cache
from types import FunctionType
from typing import TYPE_CHECKING, Any

import torch

from compiler_lab import internals
from compiler_lab.capture.breaks import KEEP_A_TENSOR, MOVE_IT, USE_A_MASK, USE_WHERE, Again, Unsupported
from compiler_lab.capture.guarding.guards import IS, MATCHES
from compiler_lab.capture.guarding.sources import quoting
from compiler_lab.capture.interpreting import calls
from compiler_lab.capture.interpreting.values import (
    NUMPY_SCALARS,
    SYMBOLIC,
    UNHANDLED,
    Later,
    Varying,
    as_builtin,
    is_literal,
    words,
)
from compiler_lab.capture.recording import ambient, assertions, transforms
from compiler_lab.capture.recording.inputs import Opaque, why_opaque
from compiler_lab.capture.recording.sizes import settled
from compiler_lab.capture.semantics import floats, numbers, settings
from compiler_lab.ir.graph import map_arguments
from compiler_lab.proxy import DataDependent, NoMetadata, Proxy, composites
from compiler_lab.proxy.tensor import Meta, tensors_in

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_METADATA_FIELDS = words(
    "shape dtype device ndim layout requires_grad itemsize nbytes names is_cuda is_cpu is_meta is_mps is_xpu "
    "is_xla is_sparse is_sparse_csr is_quantized is_nested is_mkldnn"
)
_VIEW_FIELDS = words("T mT H mH real imag data")
_METADATA = words(
    "size dim ndimension numel nelement stride is_contiguous is_floating_point is_complex is_signed element_size "
    "get_device type is_same_size is_conj is_neg result_type promote_types can_cast broadcast_shapes has_names "
    "_is_zerotensor _use_cudnn_ctc_loss cudnn_is_acceptable _use_cudnn_rnn_flatten_weight"
)
_REFUSALS = {  # What a method does and what to do about it, for those that cannot be nodes.
    ("needs the tensor's values", KEEP_A_TENSOR): (
        "item tolist __int__ __float__ __index__ __complex__ __contains__ __repr__ __str__ __format__"
    ),
    ("hands the tensor's memory to another library", "Stay in torch, which has most of NumPy's functions."): (
        "numpy __array__ __array_wrap__ __dlpack__"
    ),
    ("changes the autograd graph", MOVE_IT): "register_hook retain_grad register_post_accumulate_grad_hook detach_",
    ("depends on the tensor's memory", MOVE_IT): (
        "data_ptr storage untyped_storage storage_offset is_set_to is_pinned pin_memory is_shared share_memory_ "
        "set_ resize_ resize_as_ record_stream is_inference _is_view"
    ),
    ("works outside the dispatcher", MOVE_IT): "apply_ map_ map2_ __deepcopy__ __reduce_ex__ as_subclass",
}
_REFUSED = {name: refusal for refusal, names in _REFUSALS.items() for name in words(names)}
_MOST_BATCHED_ONE_BY_ONE = 2000  # Operators beneath one node.
_OPERATOR_MODULES = ("torch._C._nn", "torch._C._fft", "torch._C._linalg", "torch._C._special")
_PYTHON_OPERATOR_MODULES = ("torch.nn.functional", "torch.functional", "torch._lowrank", "torch.masked._ops")
_PYTHON_METHODS = {
    id(method): name
    for name, method in vars(torch.Tensor).items()
    if type(method) is FunctionType and method.__globals__["__name__"] == "torch._tensor"
}


class _NotAnOperand(Exception):
    pass


# Which calls are tensor operations.


def is_builtin_operator(function: Any) -> bool:
    if function.__module__ in _OPERATOR_MODULES:
        return not function.__name__.startswith("_parse")
    return getattr(internals.VariableFunctions, function.__name__, None) is function


def is_python_operator(function: FunctionType) -> bool:
    name, home = function.__name__, function.__module__
    if (
        home not in _PYTHON_OPERATOR_MODULES
        or name.startswith("_")
        or getattr(sys.modules[home], name, None) is not function
    ):
        return id(function) in _PYTHON_METHODS
    return function.__globals__.get("__name__", "").startswith("torch.")  # type: ignore[no-any-return]  # Not someone's patch.


def call_python_operator(vm: Interpreter, function: FunctionType, args: Args, kwargs: Kwargs) -> Any:
    """PyTorch's operators that are written in Python, such as `F.relu`, are nodes as well."""
    if id(function) in _PYTHON_METHODS and args:
        return call_method(vm, function, _PYTHON_METHODS[id(function)], args, kwargs)
    if not is_python_operator(function) or any(map(callable, (*args, *kwargs.values()))):
        return UNHANDLED
    vm.outside.fix_identity(function)
    return call_operator(vm, function, args, kwargs)


def is_arithmetic(vm: Interpreter, left: Any, right: Any) -> bool:
    """Whether one is a tensor, and the other is a tensor or a number."""
    other = right if type(left) is Proxy else left if type(right) is Proxy else None
    return type(other) is Proxy or numbers.is_number(other) or (vm.type_of(other) in (int, float, bool, complex))


def call_method(vm: Interpreter, method: Any, name: str, args: Args, kwargs: Kwargs) -> Any:
    tensor = args[0]
    if name in _REFUSED:
        what, hint = _REFUSED[name]
        raise Unsupported(f"Tensor.{name} {what}.", hint, cause="other" if hint is MOVE_IT else "value")
    if type(tensor) is not Proxy:
        raise cannot_take(vm, f"Tensor.{name}", tensor)
    if getattr(tensor.kind, name, None) is not method:
        raise Unsupported(f"Tensor.{name} has been replaced, and this calls the original.")
    if name in _SPECIAL_METHODS:
        return _SPECIAL_METHODS[name](vm, *args, **kwargs)
    if name.startswith("__") and len(args) == 2 and _is_foreign(vm, args[1]):
        return NotImplemented
    return call_operator(vm, name, args, kwargs)


def _is_foreign(vm: Interpreter, value: Any) -> bool:
    """Whether a tensor's operators would leave the matter to `value`."""
    cls = float if numbers.is_number(value) else vm.type_of(value)
    known = hasattr(cls, "__torch_function__") or hasattr(cls, "__array__")
    return not known and not issubclass(cls, int | float | complex | list | tuple | slice) and not is_literal(value)


def _length(vm: Interpreter, tensor: Proxy) -> Any:
    return settled(tensor.shape[0]) if tensor.ndim else vm.native(len, tensor)


def _iterate(vm: Interpreter, tensor: Proxy) -> Any:
    return vm.native(iter, call_operator(vm, "unbind", (tensor, 0), {}) if tensor.ndim else tensor)


def truth(vm: Interpreter, tensor: Proxy) -> bool:
    if transforms.is_batched(vm, tensor):
        raise Unsupported("This branch depends on tensor values, which vmap forbids.", "Use torch.where.", "fails")
    if (assumed := assertions.assume(vm, tensor)) is not None:
        return assumed
    raise Unsupported(
        "This branch depends on tensor values, which are unknown during capture.", USE_WHERE, cause="branch"
    )


_SPECIAL_METHODS: dict[str, Any] = {
    "__len__": _length,
    "__iter__": _iterate,
    "__bool__": truth,
    "__hash__": lambda vm, tensor: vm.dispatch(id, tensor),
    # `Proxy.mode` hides this method.
    "mode": lambda vm, /, *args, **kwargs: call_operator(vm, torch.mode, args, kwargs),
}


def read_field(vm: Interpreter, tensor: Proxy, field: Any) -> Any:
    name, is_input = field.__name__, vm.outside.record(tensor) is not None
    if name in _METADATA_FIELDS:
        return settled(field.__get__(tensor))
    if name in _VIEW_FIELDS:
        return call_operator(vm, getattr, (tensor, name), {})
    if name in ("grad_fn", "is_leaf") and not tensor.requires_grad:
        return field.__get__(tensor)
    if is_input and name == "__dict__":
        return vm.outside.namespace(tensor)
    if is_input and name in ("grad", "is_leaf"):
        return vm.outside.field(tensor, field)
    raise Unsupported(f"Tensor.{name} is known only when the tensor really exists.")


# Running an operation on proxies.


def call_operator(vm: Interpreter, target: Any, args: Args, kwargs: Kwargs) -> Any:
    """`target` is a function, or the name of a method."""
    name = target if isinstance(target, str) else target.__name__
    is_counting = vm.counters.in_a_step or vm.counters.written
    if is_counting and (result := vm.counters.call(target, args, kwargs)) is not UNHANDLED:
        return result
    if Varying in map(type, (*args, *kwargs.values())):
        args = tuple(floats.from_numpy(vm, value) for value in args)
        kwargs = {key: floats.from_numpy(vm, value) for key, value in kwargs.items()}
    unfixed = [value for value in (*args, *kwargs.values()) if floats.is_unfixed(vm, value)]
    if unfixed and (result := _with_floats(vm, target, name, args, kwargs, unfixed)) is not UNHANDLED:
        return result
    try:
        args, kwargs = operand(vm, args), {key: operand(vm, value) for key, value in kwargs.items()}
    except _NotAnOperand as error:
        raise cannot_take(vm, name, error.args[0]) from None
    if vm.graph.gate is not None:
        args, kwargs = map_arguments(vm.graph.gate, (args, kwargs))
    if name in _PRECAUTIONS:
        _PRECAUTIONS[name](vm, name, args, kwargs)
    if name not in _METADATA or name == "type":
        vm.ambient.before_operator()
    dispatched = vm.graph.mode.dispatched
    try:
        result = run(vm, getattr(torch.Tensor, target) if isinstance(target, str) else target, name, args, kwargs)
    finally:
        if vm.sizes.env.forced:
            raise vm.sizes.breaks[vm.sizes.env.forced[0]]
    found = tensors_in(result)
    if not found and name in _METADATA:
        return bool(result) if type(result) is torch.SymBool else settled(result)
    if result is NotImplemented or (not found and result in ((), [])):
        return result
    did_work = found or (result is None and (vm.graph.mode.dispatched > dispatched or name == "setitem"))
    if transforms.is_inside(vm) and vm.graph.mode.dispatched - dispatched > _MOST_BATCHED_ONE_BY_ONE:
        reason = f"vmap has no rule for {name}, and runs it on one item after another."
        raise Unsupported(reason, "Give it the whole batch, outside vmap.")
    if not did_work or any(type(tensor) is not Proxy for tensor in found):
        raise Unsupported(f"{name} gives a result that a graph cannot hold.")
    vm.graph.count += len(found) or 1
    vm.graph.add(target, args, kwargs, result)
    return list(result) if type(result) is list else result


def _with_floats(vm: Interpreter, target: Any, name: str, args: Args, kwargs: Kwargs, unfixed: list[Any]) -> Any:
    """A call with floats that keep changing. UNHANDLED has guards fix them, which is done for a few values only."""
    if (result := floats.call(vm, target, name, args, kwargs)) is not UNHANDLED:
        return result
    if (result := settings.call(vm, target, args, kwargs)) is not UNHANDLED:
        return result
    if type(target) is FunctionType and target.__module__ == "torch.nn.functional":  # It may only pass them on.
        return vm.finish(calls.inline(vm, target, args, kwargs))
    if changing := [number for number in unfixed if type(number) is Varying and vm.sizes.keeps_changing(number)]:
        cause = f"it takes no tensor for {changing[0].source.label}, which keeps changing"
        raise vm.between_graphs(name, f"{cause}. Keep that to a few values")
    return UNHANDLED


def run(vm: Interpreter, function: Any, name: str, args: Args, kwargs: Kwargs) -> Any:
    try:
        try:
            with composites.keeping_sizes(function, (args, kwargs)):
                return vm.graph.mode.call(function, args, kwargs)
        except (RuntimeError, TypeError, NotImplementedError):
            if not vm.sizes.env.names or vm.graph.finds:
                raise
        return _run_with_fixed_sizes(vm, function, args, kwargs)
    except DataDependent as error:
        if any(word in str(error) for word in ("scalar", "equal", "close")):
            raise _needs_values(name) from None
        raise Unsupported(f"The shape that {name} gives depends on tensor values.", USE_A_MASK, cause="value") from None
    except NoMetadata as error:
        hint = "If it is a custom operator, describe its result with torch.library.register_fake."
        raise Unsupported(f"What {error} returns cannot be told without running it.", hint) from None
    except Exception as error:
        if "data is not allocated" in str(error):  # PyTorch's C++ went straight for a proxy's memory.
            raise _needs_values(name) from None
        reason = f"{name} fails on these shapes and types: {quoting(str(error), (args, [*kwargs.values()]))}"
        raise Unsupported(reason, "If it works when run eagerly, it stays outside the graph.", "fails") from None


def _needs_values(name: str) -> Unsupported:
    return Unsupported(
        f"{name} needs the values of a tensor, which are unknown during capture.", KEEP_A_TENSOR, cause="value"
    )


def _run_with_fixed_sizes(vm: Interpreter, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """Some of PyTorch's C++ takes no symbolic sizes. It gets twins of its arguments, whose sizes guards fix."""
    originals: dict[int, Any] = {}

    def twin(value: Any) -> Any:
        if type(value) is not Proxy:
            return vm.sizes.fix(value)
        has_history = vm.point.keeps_histories and value.requires_grad
        if has_history or transforms.is_inside(vm) or transforms.is_shell(vm, value):  # A twin would lose that.
            if vm.point.has_fixed_sizes:
                return value
            vm.point.has_fixed_sizes = True
            raise Again
        shape, strides, offset = map_arguments(int, (tuple(value.shape), value.stride(), value.storage_offset()))
        fixed = Proxy(Meta(shape, strides, value.dtype, value.device, offset), value.mode, value.memory)
        fixed = vm.inputs.differentiable(fixed) if value.requires_grad else fixed
        originals[id(fixed)] = value
        return fixed

    twins = map_arguments(twin, (args, kwargs))
    result = vm.graph.mode.call(function, *twins)
    return originals.get(id(result), result)


# What some operations need first.


def _refuse_nested_tensors(vm: Interpreter, name: str, args: Args, kwargs: Kwargs) -> None:
    if tensors_in([arg for arg in (*args, *kwargs.values()) if type(arg) in (list, tuple)]):
        raise Unsupported(f"{name} reads the values of the tensors in a list.", "Use torch.stack.")


def _guard_offset(vm: Interpreter, name: str, args: Args, kwargs: Kwargs) -> None:
    """A proxy for an input always starts at the start of its storage."""
    for given in vm.graph.tensors.values() if len(args) > 3 or "storage_offset" in kwargs else ():
        if given.example.memory is args[0].memory:
            if given.value.storage_offset():
                raise Unsupported(f"{name} is given an offset into the storage of an input that is itself a view.")
            vm.guards.add(MATCHES, given.source.method("storage_offset"), 0)


def _guard_even_offset(vm: Interpreter, name: str, args: Args, kwargs: Kwargs) -> None:
    """PyTorch refuses to start a complex number at an odd place."""
    for tensor in tensors_in((args, kwargs)):
        if (given := vm.graph.mode.by_memory.get(getattr(tensor, "memory", None))) and not given.value.is_complex():
            vm.guards.add(
                IS, given.source.passed_to(_starts_oddly, f"starts_oddly({given.source})"), _starts_oddly(given.value)
            )
            if _starts_oddly(given.value):
                raise Unsupported(f"{name} is given an input that starts at an odd place in its storage.", "Clone it.")


def _starts_oddly(tensor: torch.Tensor) -> bool:
    return bool(tensor.storage_offset() % 2)


def _guard_attention_kernels(vm: Interpreter, name: str, args: Args, kwargs: Kwargs) -> None:
    tensors = tensors_in((args, kwargs))
    if name == "softmax" and not any(x.ndim > 2 for x in tensors):  # A larger one may be attention, written out.
        return
    if name == "scaled_dot_product_attention" and all(x.ndim > 1 for x in tensors[1:3]) and len(args) > 2:
        bool(tensors[1].shape[-2] == tensors[2].shape[-2])  # The lengths of keys and values become one symbol.
    for setting in ambient.ATTENTION_KERNELS:
        vm.ambient.get(setting)
    if any(x.is_cuda for x in tensors):
        _settle_attention_order()
        vm.ambient.get(ambient.ATTENTION_ORDER)


@cache
def _settle_attention_order() -> None:
    """PyTorch changes its order of preference when it first chooses a kernel for a GPU."""
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(RuntimeError):  # None may be switched on.
        internals.fused_sdp_choice(*torch.empty(3, 1, 1, 8, 8, dtype=torch.float16, device="cuda"))


_PRECAUTIONS = {
    **dict.fromkeys(words("tensor as_tensor asarray new_tensor new"), _refuse_nested_tensors),
    **dict.fromkeys(words("as_strided as_strided_ as_strided_copy"), _guard_offset),
    "view_as_complex": _guard_even_offset,
    **dict.fromkeys(
        words("scaled_dot_product_attention multi_head_attention_forward softmax"), _guard_attention_kernels
    ),
}


def operand(vm: Interpreter, value: Any) -> Any:
    """`value` as a node's argument: a proxy, a size, a literal, or a list, tuple or slice of those."""
    kind = type(value)
    if kind is Proxy or kind is int or value is None:
        return value
    if kind in SYMBOLIC:
        return settled(value if kind is torch.SymInt else vm.sizes.as_size(floats.from_numpy(vm, value)))
    if kind is Later:
        if type(value.sample) is not int:
            raise value.otherwise
        return settled(numbers.as_size(vm, value))
    if issubclass(kind, tuple | list):
        items = [operand(vm, item) for item in vm.outside.contents(value)]
        return items if issubclass(kind, list) else tuple(items)
    if kind is slice:
        return slice(*operand(vm, (value.start, value.stop, value.step)))
    if kind is range:
        return list(value)
    if kind in NUMPY_SCALARS:
        if type(value.item()) is bool:  # PyTorch takes it for a float, a mask or an error, by where it stands.
            raise _NotAnOperand(value)
        return value.item()
    if is_literal(value):
        return value
    if issubclass(kind, int | float) and not hasattr(kind, "__torch_function__"):
        return as_builtin(value)
    if isinstance(value, Enum) and isinstance(value, str):
        return value.value
    if kind is type(torch.FloatTensor):
        return f"{value.__module__}.{value.__name__}"
    if any(value is builtin for builtin in (int, float, bool)):  # As a dtype.
        return {int: torch.int64, float: torch.float64, bool: torch.bool}[value]
    raise _NotAnOperand(value)


def cannot_take(vm: Interpreter, name: str, value: Any) -> Unsupported:
    if issubclass(type(value), torch.Tensor):
        why = why_opaque(value) or Opaque("unknown to capture")
        return Unsupported(f"{name} is given a tensor that is {why.what}.", why.remedy)
    reason = f"{name} is given a {vm.type_of(value).__name__}, which a graph cannot hold."
    if hasattr(type(value), "__array__"):
        return Unsupported(reason, "Convert it to a tensor outside the compiled function.", cause="value")
    return Unsupported(reason)
