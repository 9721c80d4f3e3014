"""The dispatch mode under which every ATen operator gives proxies instead of computing."""

from __future__ import annotations

from collections.abc import Collection
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch

from compiler_lab import internals
from compiler_lab.internals import OpOverload, TorchDispatchMode
from compiler_lab.ir.devices import CPU
from compiler_lab.ir.graph import map_arguments
from compiler_lab.ir.sizes import Atom
from compiler_lab.ir.symbolic import SizeEnv, size_of, sizes_of
from compiler_lab.proxy import data_dependent, zeros
from compiler_lab.proxy.infer import infer
from compiler_lab.proxy.rules import CONJUGATE, NEGATE
from compiler_lab.proxy.tensor import DataDependent, Meta, Proxy, tensors_in

# A graph is traced twice, by capture and again to ATen, and its layers repeat. A remembered answer
# is valid for as long as the guards that it left in the environment are, so each has its own memo.
_memos: WeakKeyDictionary[SizeEnv, dict[Any, Any]] = WeakKeyDictionary()

# C++ that takes no symbolic sizes asks these of a tensor that has any. Only what it asks for needs to be fixed.
_AS_INTEGERS: dict[Any, Any] = {
    torch.ops.aten.size.default: torch.Tensor.size,
    torch.ops.aten.stride.default: torch.Tensor.stride,
    torch.ops.aten.storage_offset.default: torch.Tensor.storage_offset,
}
_OURS = (Proxy,)
_WIDEST = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
_WIDEST |= {torch.SymInt: torch.int64, torch.SymFloat: torch.float64}
_SCALING = {torch.ops.aten.mul.Tensor, torch.ops.aten.div.Tensor}


class ProxyMode(TorchDispatchMode):
    def __init__(self, env: SizeEnv) -> None:
        super().__init__()
        self.env = env
        self._memo = _memos.setdefault(env, {})
        self._has_zeros = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise PyTorch imports Dynamo, which takes seconds, only to switch it off.

    def from_real(
        self, tensor: torch.Tensor, name: str, dynamic_dims: Collection[int] = (), like: Proxy | None = None
    ) -> Proxy:
        """A proxy for `tensor`. The sizes in `dynamic_dims` become symbols, unless they are 0 or 1.

        A stride that is the extent of the dimensions inside it is written in terms of their sizes.
        Any other becomes a symbol too. A caller must guard each stride to equal the proxy's. The
        storage offset is always 0: nothing traced may depend on where in its storage an input starts.
        With `like`, it has that one's sizes and strides.
        """
        if like is not None:
            meta = Meta(tuple(like.shape), like.stride(), tensor.dtype, tensor.device)
            return Proxy(meta, self).requires_grad_(tensor.requires_grad)  # type: ignore[return-value]
        shape = [
            self.env.symbol(f"{name}.shape[{dim}]", size) if dim in dynamic_dims and size > 1 else size
            for dim, size in enumerate(tensor.shape)
        ]
        strides: list[Any] = list(tensor.stride())
        if any(isinstance(size, torch.SymInt) for size in shape):
            extents: dict[int, Any] = {0: 0, 1: 1}
            for dim in sorted(range(tensor.ndim), key=lambda dim: (tensor.stride(dim), -dim)):
                step = tensor.stride(dim)
                if step not in extents:
                    extents[step] = self.env.symbol(f"{name}.stride({dim})", step)
                strides[dim] = extents[step]
                extents.setdefault(step * tensor.shape[dim], strides[dim] * shape[dim])
        proxy = Proxy(Meta(tuple(shape), tuple(strides), tensor.dtype, tensor.device), self)
        return proxy.requires_grad_() if tensor.requires_grad else proxy  # type: ignore[return-value]

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and types != _OURS and any(hasattr(kind, "__tensor_flatten__") for kind in types):
            self.before_subclass(op, args)
            return NotImplemented  # The subclass goes first, and we see what it does with its parts.
        kwargs = kwargs or {}
        if op in _AS_INTEGERS:
            return map_arguments(int, _AS_INTEGERS[op](args[0]))
        if op is CONJUGATE and isinstance(args[0], complex):  # The derivative of `x * 1j` conjugates the number.
            number = args[0].conjugate()
            result = self._run(torch.ops.aten.scalar_tensor.default, number, dtype=torch.complex128, device=CPU)
            result.number = number  # PyTorch must be given a tensor, but a kernel on any device can hold a number.
            return result
        if op is internals.aten._to_copy.default and not isinstance(args[0], torch.Tensor):  # A vmap within a vmap.
            dtype = _WIDEST[type(args[0])]
            args = (self._run(torch.ops.aten.scalar_tensor.default, args[0], dtype=dtype, device=CPU),)
        if op in _SCALING and hasattr(args[1], "number"):
            args = args[0], args[1].number
        if op.namespace == internals.COLLECTIVES and op.name().endswith("_wrap_tensor_autograd"):
            op = internals.collectives.wait_tensor.default  # It would wait on first use, and so will the plan.
        if is_composite(op):  # Reached in inference mode, which skips the layer that would have expanded it.
            with self:
                return op._op_dk(internals.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if data_dependent.selects_by_mask(op, args):
            return data_dependent.select(lambda op, *args: self.dispatch(op, args, {}), *args)
        if self._has_zeros:
            result = zeros.shortcut(self._run, op, args, kwargs, lambda: self._metas(op, args, kwargs))
            if result is not None:
                return result
        result = self.dispatch(op, args, kwargs)
        if op is zeros.MAKE:
            result.memory, self._has_zeros = zeros.NoMemory(), True
        if op._schema.is_mutable and op._schema.name.startswith("aten::_foreach_") and "out" not in kwargs:
            torch.autograd.graph.increment_version(args[0])  # These count their writes in the kernel, not above it.
        return result

    def before_subclass(self, op: OpOverload, args: tuple[Any, ...]) -> None:
        """`op` is about to be handed to a tensor subclass among its arguments."""

    def _run(self, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
        return self.__torch_dispatch__(op, (), args, kwargs)

    def find(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Atom:
        """The symbol for the size that `op` finds in its arguments' values."""
        raise DataDependent(str(op))

    def dispatch(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The proxies that `op` returns."""
        metas, returns = self._metas(op, args, kwargs), op._schema.returns
        if len(returns) == 1:
            return self._result(op, returns[0], metas, args, kwargs)
        return tuple(self._result(op, r, m, args, kwargs) for r, m in zip(returns, metas or (), strict=True)) or None

    def _metas(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if data_dependent.finds_a_size(op, args, kwargs):
            return data_dependent.RULES[op](self.env.wrap(self.find(op, args, kwargs).expr), *args, **kwargs)
        key = (op, _signature(args), _signature(kwargs), torch.get_default_dtype())
        if key not in self._memo:
            with internals.DisableAutocast():
                self._memo[key] = infer(op, args, kwargs, self)
        return self._memo[key]

    def _result(self, op: OpOverload, declared: Any, metas: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if declared.alias_info and declared.alias_info.is_write:
            written = _argument_with_alias(op, declared.alias_info.before_set, args, kwargs)
            if isinstance(written, Proxy) and _signature(written) != _signature(metas):
                written.set_geometry(metas)
            return written
        if not is_view(op):
            return self._proxies(metas, None)
        memory = getattr(args[0], "memory", None)
        if not op.is_view or args[0].is_inference() == torch.is_inference_mode_enabled():
            views = self._proxies(metas, memory)
        else:
            with internals.InferenceMode(args[0].is_inference()):  # A view is an inference tensor if its base is.
                views = self._proxies(metas, memory)
        is_conj, is_neg = args[0].is_conj() != (op is CONJUGATE), args[0].is_neg() != (op is NEGATE)
        for view in tensors_in(views) if is_conj or is_neg else ():
            if view.dtype != args[0].dtype and (is_conj or op is torch.ops.aten.view.dtype):
                raise RuntimeError("a lazy conjugate or negation cannot be viewed as another dtype")
            internals.set_conj(view, is_conj)
            internals.set_neg(view, is_neg)
        return views

    def _proxies(self, metas: Any, memory: object | None) -> Any:
        return map_arguments(lambda meta: Proxy(meta, self, memory) if isinstance(meta, Meta) else meta, metas)


@cache
def is_view(op: OpOverload) -> bool:
    """Whether the results of `op` share memory with its first argument."""
    undeclared = (internals.aten._unsafe_view, torch.ops.aten.unsafe_split, torch.ops.aten.unsafe_split_with_sizes)
    return bool(op.is_view) or op.overloadpacket in undeclared


@cache
def is_composite(op: OpOverload) -> bool:
    has_kernel = internals.dispatch_has_kernel_for_dispatch_key
    return has_kernel(op.name(), "CompositeImplicitAutograd") and not has_kernel(op.name(), "CPU")  # type: ignore[no-any-return]


def _argument_with_alias(op: OpOverload, alias: set[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    for position, argument in enumerate(op._schema.arguments):
        if argument.alias_info and argument.alias_info.before_set == alias:
            return args[position] if position < len(args) else kwargs[argument.name]
    return args[0]


def _signature(value: Any) -> Any:
    """Something hashable that tells apart any two arguments for which an operator's metadata may differ."""
    if isinstance(value, torch.Tensor):
        value = Meta.of(value)
    if isinstance(value, Meta):
        return (sizes_of(value.shape), sizes_of(value.strides), size_of(value.offset), value.dtype, value.device)
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    if isinstance(value, dict):
        return tuple((key, _signature(item)) for key, item in value.items())
    if isinstance(value, torch.SymInt):
        return int, size_of(value)
    if isinstance(value, torch.SymFloat | torch.SymBool):
        return type(value), repr(value)
    return type(value), value
