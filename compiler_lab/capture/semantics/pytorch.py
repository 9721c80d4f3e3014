"""The parts of PyTorch that are not operators: modules, modes, and the questions that libraries ask of a compiler."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.modules import module as modules

from compiler_lab import internals
from compiler_lab.capture.breaks import Unsupported, users_span
from compiler_lab.capture.guarding.guards import EMPTY
from compiler_lab.capture.history import AsideAt
from compiler_lab.capture.interpreting.frames import Frame
from compiler_lab.capture.interpreting.outside import Effect
from compiler_lab.capture.interpreting.values import MISSING, UNHANDLED, is_constant
from compiler_lab.capture.recording import ambient, assertions
from compiler_lab.capture.recording.ambient import Setting
from compiler_lab.capture.semantics import attributes, data, iteration
from compiler_lab.capture.semantics.registry import always, handles
from compiler_lab.internals import OpNamespace, OpOverloadPacket
from compiler_lab.proxy import Proxy

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter

# Modules. These two handlers only save time and guards: interpreting PyTorch's own code gives the same.

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_HOOKS = tuple(f"_global{name}" for name in HOOKS)


@handles(nn.Module.__call__)
def _call_module(vm: Interpreter, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    outside = vm.outside
    if not (_all_empty(vm, module, HOOKS) and _all_empty(vm, modules, GLOBAL_HOOKS)):
        result = vm.dispatch(vm.call(getattr, module, "_call_impl"), *args, **kwargs)
    elif attributes.lookup(vm, type(module), "_call_impl") is internals.call_impl:
        result = vm.dispatch(vm.call(getattr, module, "forward"), *args, **kwargs)
    else:
        return UNHANDLED
    if type(result) is Frame and (record := outside.record(module)):
        result.module = record.source.label
    return result


def _all_empty(vm: Interpreter, owner: Any, names: tuple[str, ...]) -> bool:
    """Whether these tables of hooks are empty. Until the program has written to some dictionary, one guard says so."""
    namespace = vm.outside.namespace(owner)
    record = vm.outside.record(namespace)
    if record and not vm.outside.wrote_entries and not any(namespace.get(name, True) for name in names):
        code = " or ".join(f"{{0}}[{name!r}]" for name in names)
        label = f"{(record.source.prefix or '').rstrip('.')}'s hooks"
        vm.guards.add(EMPTY, record.source.within(code, label), names)
        return True
    tables = [vm.outside.entry(namespace, name) for name in names]
    return not any(table is MISSING or vm.outside.length(table) for table in tables)


@handles(nn.Module.__getattr__)
def _module_attribute(vm: Interpreter, module: nn.Module, name: Any) -> Any:
    own = vm.outside.namespace(module)
    for table_name in ("_parameters", "_buffers", "_modules"):
        if not isinstance(table := vm.outside.entry(own, table_name), dict):
            break
        if (value := vm.outside.entry(table, vm.sizes.fix(name))) is not MISSING:
            return value
    return UNHANDLED


@handles(nn.Module.to)
def _move_module(vm: Interpreter, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Some models move a layer in every call, to where it already is."""
    why = vm.break_here("This changes the device or the type of a module.", "Do it once, before the compiled call.")
    if not data.is_plain(vm, (args, kwargs)) or "memory_format" in kwargs:
        raise why
    device, dtype, *_ = vm.native(internals.parse_to, *data.plain(vm, args), **data.plain(vm, kwargs))
    for members in (nn.Module.parameters, nn.Module.buffers):
        for tensor in iteration.items(vm, vm.call(members, module)):
            if device not in (None, tensor.device) or (
                tensor.is_floating_point() and dtype not in (None, tensor.dtype)
            ):
                raise why
    return module


# A recurrent module keeps weak references to its weights, to notice when one has been replaced.
@handles(internals.update_flat_weights)
def _refresh_weights(vm: Interpreter, module: nn.Module) -> Any:
    names = iteration.items(vm, vm.call(getattr, module, "_flat_weights_names"))
    weights = [vm.call(getattr, module, name, None) for name in names]
    known = iteration.items(vm, vm.call(getattr, module, "_flat_weights"))
    if len(known) != len(weights) or any(old is not new for old, new in zip(known, weights, strict=False)):
        vm.call(setattr, module, "_flat_weights", weights)


# It compares the mask with a causal one, only to pass on a hint. The mask applies with or without that.
handles(internals.detect_is_causal_mask)(lambda vm, mask, is_causal=None, size=None: is_causal is True)


@handles(nn.RNNBase.flatten_parameters)
def _pack_weights(vm: Interpreter, module: nn.Module) -> None:
    if vm.outside.record(module) is None or vm.outside.query(_needs_packing, module):
        raise Unsupported("This moves a recurrent module's weights into one buffer.", "", "once")


def _needs_packing(module: Any) -> bool:
    weights = module._flat_weights
    if not all(isinstance(each, torch.Tensor) and each.is_cuda for each in weights):
        return False
    is_apart = len({each.untyped_storage().data_ptr() for each in weights}) > 1
    return is_apart and all(map(torch.backends.cudnn.is_acceptable, weights))


# Grad mode, inference mode and autocast.


def _setting(setting: Setting) -> None:
    handles(setting.get)(lambda vm: vm.ambient.get(setting))
    handles(setting.set)(lambda vm, value: vm.ambient.set(setting, value) if is_constant(value) else UNHANDLED)


def _device_setting(make: Any) -> None:
    sample = make("cpu")
    handles(sample.get)(lambda vm, device="cuda": vm.ambient.get(make(vm.sizes.fix(device))))
    handles(sample.set)(lambda vm, *args: vm.ambient.set(make(*map(vm.sizes.fix, args[:-1] or ["cuda"])), args[-1]))


for _each in (ambient.GRAD, ambient.INFERENCE, ambient.AUTOCAST_CACHE, *ambient.ATTENTION_KERNELS):
    _setting(_each)
handles(internals.get_sdp_priority_order)(lambda vm: list(vm.ambient.get(ambient.ATTENTION_ORDER)))
handles(internals.set_sdp_priority_order)(
    lambda vm, order: vm.ambient.set(ambient.ATTENTION_ORDER, tuple(data.plain(vm, order)))
)
_device_setting(ambient.autocast_enabled)
_device_setting(ambient.autocast_dtype)


def _nest(vm: Interpreter, change: int) -> int:
    depth: int = vm.ambient.get(ambient.AUTOCAST_NESTING) + change
    vm.ambient.set(ambient.AUTOCAST_NESTING, depth)
    return depth


handles(torch.autocast_increment_nesting)(lambda vm: _nest(vm, 1))
handles(torch.autocast_decrement_nesting)(lambda vm: _nest(vm, -1))


@handles(torch.clear_autocast_cache)
def _clear_casts(vm: Interpreter) -> None:
    torch.clear_autocast_cache()
    if vm.graph.count:
        vm.graph.add(torch.clear_autocast_cache, (), {})
    vm.outside.effects.append(Effect(torch.clear_autocast_cache, ()))


def _ask_current_state(question: Any) -> None:
    @handles(question)
    def ask(vm: Interpreter) -> Any:
        vm.ambient.guard_operators()  # The answer follows from the state on entry and the changes since.
        return question()


for _question in (
    torch.is_inference_mode_enabled,
    internals.is_any_autocast_enabled,
    torch.is_autocast_cpu_enabled,
    torch.get_autocast_cpu_dtype,
    torch.get_autocast_gpu_dtype,
):
    _ask_current_state(_question)


class InferenceMode:
    """Stands for PyTorch's C++ guard, whose state could not be carried across a break."""

    def __init__(self, mode: bool) -> None:
        self.mode = mode

    def __enter__(self) -> None:
        self.grad = torch.is_grad_enabled()
        self.casting = [torch.is_autocast_enabled(device) for device in ambient.AUTOCAST_DEVICES]
        ambient.set_inference_modes((*ambient.inference_modes(), self.mode))

    def __exit__(self, *error: Any) -> None:
        ambient.set_inference_modes(ambient.inference_modes()[:-1])
        internals.set_grad_enabled(self.grad)
        for device, enabled in zip(ambient.AUTOCAST_DEVICES, self.casting, strict=True):
            torch.set_autocast_enabled(device, enabled)


handles(internals.InferenceMode)(lambda vm, mode: vm.dispatch(InferenceMode, mode))

# Questions.


@handles(
    torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling, ("torch._dynamo.external_utils", "is_compiling")
)
def _is_compiling(vm: Interpreter) -> bool:
    asker = vm.frames[-1].globals.get("__name__", "")
    if asker.startswith("torch._functorch") or (
        vm.counters.in_a_step and asker.startswith("torch.")
    ):  # To suit Dynamo.
        return False
    if asker == "torch.nn.attention.flex_attention":  # It would otherwise call Dynamo, for the same result.
        return True
    vm.graph.asked_if_compiling = True
    span = users_span(vm.spans() or vm.point.spans())
    vm.notes.append(AsideAt.of(span, "torch.compiler.is_compiling() was true here, and eager code sees false."))
    return True


@handles(torch.overrides.has_torch_function_unary, torch.overrides.has_torch_function_variadic)
def _overrides_operators(vm: Interpreter, *values: Any) -> Any:
    foreign = any(type(value) is not Proxy and hasattr(type(value), "__torch_function__") for value in values)
    kinds: set[Any] = {value.kind for value in values if type(value) is Proxy} - {torch.Tensor}
    overrides = any(kind.__torch_function__ is not internals.disabled_torch_function_impl for kind in kinds)
    return UNHANDLED if foreign else overrides


handles(torch.overrides.has_torch_function)(lambda vm, values: _overrides_operators(vm, *iteration.items(vm, values)))


@handles(
    internals.get_tracing_state,
    internals.is_tracing,
    internals.is_torch_function_mode_enabled,
)
def _is_intercepted(vm: Interpreter) -> bool:
    vm.ambient.guard_operators()
    return False


@handles(internals.check_tensor_all_with)
def _check_all(vm: Interpreter, error_type: Any, condition: Any, message: Any = None) -> Any:
    if type(condition) is not Proxy or condition.dtype is not torch.bool:
        return UNHANDLED
    return assertions.check(vm, vm.call(torch.all, condition), True)


always(None, internals.log_api_usage_once)
always(None, ("torch._dynamo.mutation_guard", "GenerationTracker.tag"))  # Dynamo puts it in every module's __init__.
always(False, torch.cuda.is_current_stream_capturing)

for _class in (torch.device, torch.finfo, torch.iinfo):
    handles(_class)(lambda vm, *args, _class=_class, **kwargs: data.compute(vm, _class, *args, **kwargs))
for _function in (
    torch.cuda.is_available,
    torch.cuda.device_count,
    torch.cuda.current_device,
    torch.get_default_device,
):
    handles(_function)(lambda vm, _function=_function: vm.sizes.fix(vm.outside.query(_function)))
for _about_gpu in (torch.cuda.is_bf16_supported, torch.cuda.get_device_capability, torch.cuda.get_device_name):
    # Each has one parameter, so it may as well be passed by position.
    handles(_about_gpu)(lambda vm, *args, _f=_about_gpu, **named: vm.outside.query(_f, *args, *named.values()))


@handles(OpNamespace.__getattr__, OpOverloadPacket.__getattr__, type(torch.ops).__getattr__)
def _find_operator(vm: Interpreter, namespace: Any, name: str) -> Any:
    """PyTorch makes these on first use, and keeps them."""
    return vm.outside.query(getattr, namespace, name)


@handles(("torch._dynamo.decorators", "graph_break"), ("compiler_lab.api", "graph_break"))
def _graph_break(vm: Interpreter, *args: Any, **kwargs: Any) -> Any:
    raise Unsupported("The program asks for a graph break here.", "Remove the call to graph_break.", cause="asked")


@handles(("torch._dynamo.decorators", "mark_static"))
def _mark_static(vm: Interpreter, t: Any, index: Any = None) -> None:
    dims = range(t.ndim) if index is None and type(t) is Proxy else data.plain(vm, index)
    for dim in ([dims] if type(dims) is int else dims) if type(t) is Proxy else ():
        vm.sizes.fix(vm.native(t.size, dim))


always(None, *[("torch._dynamo.decorators", name) for name in ("mark_static_address", "maybe_mark_dynamic")])
