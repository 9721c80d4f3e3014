"""The private names of PyTorch that the compiler uses, outside `stock/`. Any release may rename or remove one.

    internals.DisableAutocast    # torch._C._DisableAutocast

One that is not there becomes an `Absent`, so that every module still imports. If it is needed, it is also listed in
`missing`, and then compiled code runs eagerly and says why.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch

T = TypeVar("T")

missing: list[str] = []  # PyTorch's own words on each.


class Absent(type):
    """It can be subclassed, looked into and entered in a table, but not called."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return cls

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"PyTorch {torch.__version__} lacks a private name: {cls.__doc__}")


def _optional(get: Callable[[], T]) -> T:
    try:
        return get()
    except AttributeError as error:
        return Absent("Absent", (), {"__doc__": str(error)})  # type: ignore[return-value]


def _needed(get: Callable[[], T], applies: bool = True) -> T:
    if type(found := _optional(get)) is Absent and applies:
        missing.append(str(found.__doc__))
    return found


class _Operators:
    """A namespace of `torch.ops`, for its private operators. One that is absent is never met in a program."""

    def __init__(self, namespace: str) -> None:
        self.__namespace = namespace

    def __getattr__(self, name: str) -> Any:
        return vars(self).setdefault(name, _optional(lambda: getattr(getattr(torch.ops, self.__namespace), name)))


aten, mkldnn = _Operators("aten"), _Operators("mkldnn")
COLLECTIVES, FUNCTIONAL_COLLECTIVES = "_c10d_functional", "torch.distributed._functional_collectives"
collectives = _Operators(COLLECTIVES)

if TYPE_CHECKING:
    from torch._ops import OpOverload as OpOverload
    from torch._ops import OpOverloadPacket as OpOverloadPacket
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
else:
    OpOverload = _needed(lambda: torch._ops.OpOverload)
    OpOverloadPacket = _needed(lambda: torch._ops.OpOverloadPacket)
    TorchDispatchMode = _needed(lambda: torch.utils._python_dispatch.TorchDispatchMode)

assert_async = _needed(lambda: torch._assert_async)
are_functorch_transforms_active = _needed(lambda: torch._C._are_functorch_transforms_active)
AutoDispatchBelowADInplaceOrView = _needed(lambda: torch._C._AutoDispatchBelowADInplaceOrView)
AutoDispatchBelowAutograd = _needed(lambda: torch._C._AutoDispatchBelowAutograd)
pop_saved_tensors_default_hooks = _needed(lambda: torch._C._autograd._pop_saved_tensors_default_hooks)
push_saved_tensors_default_hooks = _needed(lambda: torch._C._autograd._push_saved_tensors_default_hooks)
top_saved_tensors_default_hooks = _needed(lambda: torch._C._autograd._top_saved_tensors_default_hooks)
conv_determine_backend_memory_format = _needed(lambda: torch._C._conv_determine_backend_memory_format)
current_autograd_node = _needed(lambda: torch._C._current_autograd_node)
current_graph_task_id = _needed(lambda: torch._C._current_graph_task_id)
DisableAutocast = _needed(lambda: torch._C._DisableAutocast)
disabled_torch_function_impl = _needed(lambda: torch._C._disabled_torch_function_impl)
DisableTorchDispatch = _needed(lambda: torch._C._DisableTorchDispatch)
dispatch_has_kernel = _needed(lambda: torch._C._dispatch_has_kernel)
dispatch_has_kernel_for_dispatch_key = _needed(lambda: torch._C._dispatch_has_kernel_for_dispatch_key)
EnablePythonDispatcher = _needed(lambda: torch._C._EnablePythonDispatcher)
FunctionBase = _needed(lambda: torch._C._FunctionBase)
get_deterministic_algorithms = _needed(lambda: torch._C._get_deterministic_algorithms)
get_dispatch_stack_at = _needed(lambda: torch._C._get_dispatch_stack_at)
get_fp32_precision_getter = _needed(lambda: torch._C._get_fp32_precision_getter)
get_function_stack_at = _needed(lambda: torch._C._get_function_stack_at)
get_math_sdp_allow_fp16_bf16_reduction = _needed(lambda: torch._C._get_math_sdp_allow_fp16_bf16_reduction)
get_sdp_priority_order = _needed(lambda: torch._C._get_sdp_priority_order)
has_storage = _needed(lambda: torch._C._has_storage)
InferenceMode = _needed(lambda: torch._C._InferenceMode)
is_any_autocast_enabled = _needed(lambda: torch._C._is_any_autocast_enabled)
is_torch_function_enabled = _needed(lambda: torch._C._is_torch_function_enabled)
is_torch_function_mode_enabled = _needed(lambda: torch._C._is_torch_function_mode_enabled)
is_tracing = _needed(lambda: torch._C._is_tracing)
len_torch_dispatch_stack = _needed(lambda: torch._C._len_torch_dispatch_stack)
len_torch_function_stack = _needed(lambda: torch._C._len_torch_function_stack)
nn_functions = _needed(lambda: torch._C._nn)
parse_to = _needed(lambda: torch._C._nn._parse_to)
pop_torch_dispatch_stack = _needed(lambda: torch._C._pop_torch_dispatch_stack)
PreserveDispatchKeyGuard = _needed(lambda: torch._C._PreserveDispatchKeyGuard)
pop_torch_function_stack = _needed(lambda: torch._C._pop_torch_function_stack)
push_on_torch_function_stack = _needed(lambda: torch._C._push_on_torch_function_stack)
push_on_torch_dispatch_stack = _needed(lambda: torch._C._push_on_torch_dispatch_stack)
select_conv_backend = _needed(lambda: torch._C._select_conv_backend)
set_conj = _needed(lambda: torch._C._set_conj)
set_neg = _needed(lambda: torch._C._set_neg)
set_grad_enabled = _needed(lambda: torch._C._set_grad_enabled)
set_math_sdp_allow_fp16_bf16_reduction = _needed(lambda: torch._C._set_math_sdp_allow_fp16_bf16_reduction)
set_meta_in_tls_dispatch_include = _needed(lambda: torch._C._set_meta_in_tls_dispatch_include)
set_sdp_priority_order = _needed(lambda: torch._C._set_sdp_priority_order)
VariableFunctions = _needed(lambda: torch._C._VariableFunctions)
DispatchKey = _needed(lambda: torch._C.DispatchKey)
TensorBase = _needed(lambda: torch._C.TensorBase)
decomposition_table = _needed(lambda: torch._decomp.decomposition_table)
foreach_add_ = _needed(lambda: torch._foreach_add_)
foreach_copy_ = _needed(lambda: torch._foreach_copy_)
foreach_mul = _needed(lambda: torch._foreach_mul)
fused_sdp_choice = _needed(lambda: torch._fused_sdp_choice)
CustomOpDef = _needed(lambda: torch._library.custom_ops.CustomOpDef)
fill_defaults = _needed(lambda: torch._library.utils.fill_defaults)
OpNamespace = _needed(lambda: torch._ops._OpNamespace)
suggest_memory_format = _needed(lambda: torch._prims_common.suggest_memory_format)
softmax_backward_data = _needed(lambda: torch._softmax_backward_data)
get_sequence_nr = _needed(lambda: torch.autograd._get_sequence_nr)
is_checkpoint_valid = _needed(lambda: torch.autograd._is_checkpoint_valid)
engine_run_backward = _needed(lambda: torch.autograd.graph._engine_run_backward)
call_impl = _needed(lambda: torch.nn.Module._call_impl)
update_flat_weights = _needed(lambda: torch.nn.RNNBase._update_flat_weights)
disable_current_modes = _needed(lambda: torch.utils._python_dispatch._disable_current_modes)
tree_flatten = _needed(lambda: torch.utils._pytree.tree_flatten)
tree_unflatten = _needed(lambda: torch.utils._pytree.tree_unflatten)
tree_map = _needed(lambda: torch.utils._pytree.tree_map)
execution_engine = _needed(lambda: torch.autograd.Variable._execution_engine)
make_wrapper_subclass = _needed(lambda: torch.Tensor._make_wrapper_subclass)
view_again = _needed(lambda: torch.Tensor._view_func)  # type: ignore[attr-defined]
RecordFunctionFast = _needed(lambda: torch._C._profiler._RecordFunctionFast)
profiler, IS_PROFILING = torch.autograd.profiler, "_is_profiler_enabled"  # A flag, which generated code reads itself.
_needed(lambda: torch.autograd.profiler._is_profiler_enabled)
profiler_enabled = _needed(lambda: torch.autograd._profiler_enabled)
is_profiling = partial(getattr, profiler, IS_PROFILING)
functorch = _needed(lambda: torch._C._functorch)  # The steps of torch.func's transforms.
enter_dual_level = _needed(lambda: torch._C._enter_dual_level)
exit_dual_level = _needed(lambda: torch._C._exit_dual_level)
is_fwd_grad_enabled = _needed(lambda: torch._C._is_fwd_grad_enabled)
set_fwd_grad_enabled = _needed(lambda: torch._C._set_fwd_grad_enabled)
make_dual = _needed(lambda: torch._make_dual)
unpack_dual = _needed(lambda: torch._unpack_dual)
load_vmap_decompositions = _needed(lambda: torch._functorch.vmap.lazy_load_decompositions)
# For each kernel of attention, the functions that get and set whether it may be used.
attention_switches = [
    (
        _needed(partial(getattr, torch._C, f"_get_{x}_sdp_enabled")),
        _needed(partial(getattr, torch._C, f"_set_sdp_use_{x}")),
    )
    for x in ("flash", "mem_efficient", "math", "cudnn", "overrideable")
]

# Dynamo's modules, which are looked at only if the program has imported them.
DYNAMO_FRAMES, DYNAMO_CONFIG, DYNAMO_ERRORS = (f"torch._dynamo.{name}" for name in ("eval_frame", "config", "exc"))
STANCE = "_stance"

# Only a build for CUDA needs these.
_CUDA = torch.version.cuda is not None
get_current_graph_task_keep_graph = _needed(lambda: torch._C._autograd._get_current_graph_task_keep_graph, _CUDA)
construct_storage_from_data_pointer = _needed(lambda: torch._C._construct_storage_from_data_pointer, _CUDA)
cuda_beginAllocateCurrentThreadToPool = _needed(lambda: torch._C._cuda_beginAllocateCurrentThreadToPool, _CUDA)
cuda_endAllocateToPool = _needed(lambda: torch._C._cuda_endAllocateToPool, _CUDA)
cuda_getCurrentRawStream = _needed(lambda: torch._C._cuda_getCurrentRawStream, _CUDA)
get_blas_preferred_backend = _needed(lambda: torch._C._get_blas_preferred_backend, _CUDA)
get_cublas_allow_bf16_reduced_precision_reduction = _needed(
    lambda: torch._C._get_cublas_allow_bf16_reduced_precision_reduction, _CUDA
)
get_cublas_allow_fp16_accumulation = _needed(lambda: torch._C._get_cublas_allow_fp16_accumulation, _CUDA)
get_cublas_allow_fp16_reduced_precision_reduction = _needed(
    lambda: torch._C._get_cublas_allow_fp16_reduced_precision_reduction, _CUDA
)
get_cudnn_benchmark = _needed(lambda: torch._C._get_cudnn_benchmark, _CUDA)
get_cudnn_deterministic = _needed(lambda: torch._C._get_cudnn_deterministic, _CUDA)
get_cudnn_enabled = _needed(lambda: torch._C._get_cudnn_enabled, _CUDA)
cuda_sleep = _needed(lambda: torch.cuda._sleep, _CUDA)

# Without one of these, only the calls or the rule that it stands for are gone.
eval_frame = _optional(lambda: torch._C._dynamo.eval_frame)
get_tracing_state = _optional(lambda: torch._C._get_tracing_state)
load_jvp_decompositions = _optional(lambda: torch.autograd.forward_ad._maybe_load_decompositions)
scripted_form_of = _optional(lambda: torch.jit._state._try_get_jit_cached_function)
log_api_usage_once = _optional(lambda: torch._C._log_api_usage_once)
check_tensor_all_with = _optional(lambda: torch._check_tensor_all_with)
detect_is_causal_mask = _optional(lambda: torch.nn.modules.transformer._detect_is_causal_mask)
