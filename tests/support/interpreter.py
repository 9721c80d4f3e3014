"""Runs generated Triton on CPU tensors, through Triton's interpreter, so that it is checked without a GPU."""

import ctypes
import types
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from compiler_lab.ir.target import Target
from compiler_lab.runtime import executor, triton_build, triton_compiler


@contextmanager
def interpreted_triton():
    """Inside, graphs on CPU tensors are compiled as for a GPU. Each kernel must also compile for real."""
    with (
        mock.patch.object(Target, "of", lambda device: Target.gpu("sm_90")),
        mock.patch.object(executor, "build_triton", _build),
    ):
        yield


def _build(kernels, devices):
    triton_build.compile_all(kernels)
    return [_launcher(kernel) for kernel in kernels]


def _launcher(kernel):
    namespace = {}
    function = interpreter.InterpretedFunction(triton_compiler.load(kernel.name, kernel.source, namespace).fn)
    namespace["libdevice"] = _Libdevice()

    def launch(*arguments):
        *arguments, programs = arguments
        tensors = [_tensor_at(address, dtype) for address, dtype in zip(arguments, kernel.pointers, strict=False)]
        with _interpreting(), np.errstate(all="ignore"):
            function[(programs,)](*tensors, *arguments[len(tensors) :])

    return launch


def _tensor_at(address, dtype):
    memory = (ctypes.c_char * dtype.itemsize).from_address(address or ctypes.addressof(_NOWHERE))
    return torch.frombuffer(memory, dtype=torch.uint8 if dtype == torch.bool else dtype)


_NOWHERE = ctypes.c_int64()


def _exact_fmod(a, b):
    """As libdevice's. PyTorch's gives NaN where the quotient overflows."""
    with np.errstate(invalid="ignore"):
        return torch.as_tensor(np.fmod(a.numpy(), b.numpy()))


class _Libdevice:
    """The interpreter has none, so PyTorch's functions stand in."""

    def __getattr__(self, name):
        function = {"rint": torch.round, "fmod": _exact_fmod}.get(name) or getattr(torch, name)

        def call(*operands):
            result = function(*(torch.from_numpy(np.array(x.handle.data)) for x in operands)).numpy()
            dtype = operands[0].dtype
            is_block = any(x.type.is_block() for x in operands)
            type_ = tl.block_type(dtype, list(result.shape)) if is_block else dtype
            return tl.tensor(interpreter.TensorHandle(result, dtype), type_)

        return call


def _convert(data, source, target, rounding):
    """The interpreter truncates to bfloat16, where a GPU rounds."""
    if target == tl.bfloat16:
        return torch.from_numpy(np.array(data)).bfloat16().view(torch.uint16).numpy()
    if source == tl.bfloat16:
        return torch.from_numpy(np.array(data)).view(torch.bfloat16).float().numpy().view(np.uint32)
    return _original_convert(data, source, target, rounding)


_original_convert = interpreter._convert_float
_original_reduce = interpreter.ReduceOps.generic_reduce
_QUICK = {"maximum": np.max, "minimum": np.min, "multiply": np.prod}


def _reduce(self, operands):
    """The interpreter would call the combining function once for each element."""
    if quick := _QUICK.get(self.combine_fn.fn.__name__):
        data = operands[0].handle.data
        return self.to_tensor(
            quick(data, axis=self.axis, keepdims=self.keep_dims).astype(data.dtype), operands[0].dtype
        )
    return _original_reduce(self, operands)


_original_patch_tensor = interpreter._patch_lang_tensor


def _patch_tensor(tensor, scope):
    """Triton 3.6 converts a loop's bound in a way that NumPy 2.4 refuses."""
    _original_patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


_original_binary = interpreter.InterpreterBuilder.binary_op


def _binary(self, a, b, op):
    """The interpreter gives a comparison of two scalars their dtype."""
    data = op(a.data, b.data)
    return interpreter.TensorHandle(data, tl.int1) if data.dtype == bool else _original_binary(self, a, b, op)


def _assembly(self, text, constraints, values, dtypes, is_pure, pack):
    def rounded(x):
        return torch.from_numpy(np.array(x)).bfloat16().float().numpy()

    function = {"ex2": np.exp2, "rcp": np.reciprocal, "cvt": rounded}[text.partition(".")[0]]
    result = interpreter.TensorHandle(function(values[0].data), tl.float32)
    return types.SimpleNamespace(get_result=lambda n: result)


_original_dot = interpreter.InterpreterBuilder.create_dot


def _dot(self, a, b, added, *rest):
    """The interpreter would multiply the bits of bfloat16 as integers, and round by the shape of the tile."""

    def widened(x):
        data = _convert(x.data, tl.bfloat16, tl.float32, None).view(np.float32) if x.dtype == tl.bfloat16 else x.data
        return interpreter.TensorHandle(data.astype(np.float64), tl.float64)

    total = _original_dot(self, widened(a), widened(b), widened(added), *rest)
    return interpreter.TensorHandle(total.data.astype(np.float32), tl.float32)


def _assert(self, condition, message):
    if not np.all(condition.data):
        raise RuntimeError(message)


@contextmanager
def _interpreting():
    patches = [
        (JITFunction, "__call__", lambda self, *args, **kwargs: _rewritten(self.fn)(*args, **kwargs)),
        (interpreter, "_convert_float", _convert),
        (tl.extra.cuda, "gdc_wait", lambda: None),
        (interpreter.InterpreterBuilder, "binary_op", _binary),
        (interpreter, "_patch_lang_tensor", _patch_tensor),
        (interpreter.ReduceOps, "generic_reduce", _reduce),
        (interpreter.InterpreterBuilder, "create_dot", _dot),
        (interpreter.InterpreterBuilder, "create_assert", _assert),
        (interpreter.InterpreterBuilder, "create_inline_asm", _assembly),
        (interpreter.interpreter_builder, "options", types.SimpleNamespace(**_options())),
    ]
    with ExitStack() as stack:
        for owner, name, replacement in patches:
            stack.enter_context(mock.patch.object(owner, name, replacement))
        for module in (
            tl,
            tl.core,
            tl.math,
            tl.tensor,
            tl.dtype,
        ):  # The interpreter patches these, and may not undo it.
            stack.callback(_restore, module, dict(vars(module)))
        yield


def _options():
    options = interpreter.interpreter_builder.options
    return {name: getattr(options, name) for name in dir(options) if not name.startswith("_")} | {
        "debug": True,
        "sanitize_overflow": False,
    }


def _rewritten(fn, known={}):  # noqa: B006
    if fn not in known:
        known[fn] = interpreter.InterpretedFunction(fn)
    return known[fn]


def _restore(owner, attributes):
    for name, value in list(vars(owner).items()):
        if name not in attributes:
            delattr(owner, name)
        elif value is not attributes[name]:
            setattr(owner, name, attributes[name])
