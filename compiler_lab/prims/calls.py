"""Operators that stay whole: library calls, which we choose, and fallbacks, for want of a lowering."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from typing import Any

import torch

from compiler_lab.aten.random import Fill, draws
from compiler_lab.internals import OpOverload
from compiler_lab.ir.boundary import SEND, with_strides
from compiler_lab.ir.graph import Op, map_arguments
from compiler_lab.ir.printer import op_name
from compiler_lab.ir.sizes import Size
from compiler_lab.proxy import data_dependent

_FAMILIES = {
    "product": "mm bmm addmm baddbmm addbmm mv addmv dot vdot _addmm_activation _int_mm _scaled_mm _grouped_mm "
    "_trilinear",
    "convolution": "convolution _convolution convolution_backward conv_tbc",
    "attention": "_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu "
    "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention "
    "_scaled_dot_product_flash_attention_backward _scaled_dot_product_flash_attention_for_cpu_backward "
    "_scaled_dot_product_efficient_attention_backward _scaled_dot_product_cudnn_attention_backward "
    "_native_multi_head_attention _transformer_encoder_layer_fwd",
    "sorting": "sort topk kthvalue median nanmedian mode searchsorted bucketize _unique2",
    "fft": "_fft_c2c _fft_c2r _fft_r2c",
    "linear algebra": "_linalg_check_errors _linalg_det _linalg_eigh _linalg_slogdet _linalg_solve_ex _linalg_svd "
    "cholesky cholesky_inverse cholesky_solve geqrf linalg_cholesky_ex linalg_eig linalg_householder_product "
    "linalg_inv_ex linalg_ldl_factor_ex linalg_ldl_solve linalg_lu linalg_lu_factor_ex linalg_lu_solve "
    "linalg_matrix_exp linalg_matrix_sqrth linalg_polar "
    "linalg_pinv linalg_qr linalg_solve_triangular lu_unpack ormqr triangular_solve",
    "random": "bernoulli native_dropout rand randint randn",  # None of these waits for the device.
    "rnn": "mkldnn_rnn_layer mkldnn_rnn_layer_backward _cudnn_rnn _cudnn_rnn_backward _thnn_fused_lstm_cell "
    "_thnn_fused_gru_cell _thnn_fused_lstm_cell_backward_impl _thnn_fused_gru_cell_backward",
}
LIBRARY = {f"aten::{name}": family for family, names in _FAMILIES.items() for name in names.split()}
LIBRARY["mkldnn::_linear_pointwise"] = "product"
LIBRARY["compiler_lab::attention"] = LIBRARY["compiler_lab::attention_backward"] = "attention"
USERS_KERNEL = LIBRARY["compiler_lab::user_kernel"] = "user's kernel"
# These prepare a kernel's operands. They are neither library calls nor fallbacks.
_OUR_OWN: dict[Any, str] = {SEND: "send", data_dependent.ITEM: "item"}


@dataclass(frozen=True, eq=False, repr=False)
class Extern(Op):
    target: Callable[..., Any]
    family: str  # Empty for a fallback.
    operand_strides: tuple[tuple[Size, ...], ...]  # Eager's, for each tensor argument in order.

    def is_private(self, result: int) -> bool:
        """Whether a result is only for the library's own backward. Its meta kernel may not describe it truly."""
        first = {"attention": 1, "rnn": 3}.get(self.family)
        return first is not None and result >= first and not self.name.endswith(("backward", "backward_impl"))

    @property
    def draws(self) -> bool:
        return self.family == "random" or draws(self.target)

    @property
    def is_listed(self) -> bool:
        return self.family not in _OUR_OWN.values()


def family_of(op: OpOverload | Op) -> str:
    """The library that an operator goes to, before or after lowering. Empty if none."""
    if isinstance(op, Extern | Fill):
        return op.family if isinstance(op, Extern) else "random"
    name = op._schema.name if isinstance(op, OpOverload) else op.name.replace(".", "::")
    return _OUR_OWN.get(op) or LIBRARY.get(name, "")


@lru_cache(maxsize=4096)
def extern(op: OpOverload | Op, operand_strides: tuple[tuple[Size, ...], ...]) -> Extern:
    target = op if isinstance(op, OpOverload) else op.reference
    family = family_of(op)

    def reference(*args: Any, **kwargs: Any) -> Any:
        position = count()

        def laid_out(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            strides = operand_strides[next(position)]
            static = all(isinstance(stride, int) for stride in strides)
            if value.ndim != len(strides):  # A library's private result, which it gets back as it made it.
                return value
            return with_strides(value, strides) if static else value.contiguous()  # type: ignore[arg-type]

        return target(*map_arguments(laid_out, args), **map_arguments(laid_out, kwargs))

    # The others may fail on their data or draw random numbers, so they run even if their result is unused.
    pure = family in ("product", "convolution", "sorting", "fft") or op_name(op).endswith("attention_backward")
    pure &= op not in data_dependent.RULES  # Its size may be needed even if its values are not.
    return Extern(op_name(op), reference, target, family, operand_strides, pure=pure)
