"""The libraries whose kernels we call and do not generate, and the effects of any operator."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache

import torch

from compiler_lab import internals
from compiler_lab.aten.random import Fill
from compiler_lab.internals import OpOverload
from compiler_lab.ir.effects import NONE, UNKNOWN, Effects
from compiler_lab.ir.graph import Node, Op
from compiler_lab.proxy import data_dependent
from compiler_lab.proxy.mode import is_view


@dataclass(frozen=True, eq=False)
class Library:
    name: str
    effects: Effects
    operators: str  # ATen's, but for those that name another namespace.
    public_results: int | None = None  # Any after these are only for its own backward, and may be unlike their types.


_OPAQUE = Effects(waits=True, shares_memory=True)

PRODUCT = Library(
    "product",
    NONE,
    "mm bmm addmm baddbmm addbmm mv addmv dot vdot _addmm_activation _int_mm _scaled_mm _grouped_mm _trilinear "
    "mkldnn::_linear_pointwise",
)
CONVOLUTION = Library("convolution", NONE, "convolution _convolution convolution_backward conv_tbc")
ATTENTION = Library(
    "attention",
    Effects(draws=True),  # For dropout.
    "_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu "
    "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention "
    "_scaled_dot_product_flash_attention_backward _scaled_dot_product_flash_attention_for_cpu_backward "
    "_scaled_dot_product_efficient_attention_backward _scaled_dot_product_cudnn_attention_backward "
    "_native_multi_head_attention _transformer_encoder_layer_fwd compiler_lab::attention "
    "compiler_lab::attention_backward",
    public_results=1,
)
RANDOM = Library(
    "random", Effects(draws=True, shares_memory=True), "bernoulli native_dropout rand randint randn compiler_lab::coins"
)
RNN = Library(
    "rnn",
    replace(_OPAQUE, draws=True),
    "mkldnn_rnn_layer mkldnn_rnn_layer_backward _cudnn_rnn _cudnn_rnn_backward _thnn_fused_lstm_cell "
    "_thnn_fused_gru_cell _thnn_fused_lstm_cell_backward_impl _thnn_fused_gru_cell_backward",
    public_results=3,
)
USERS_KERNEL = Library("user's kernel", UNKNOWN, "compiler_lab::user_kernel")
# The result of any but `wait_tensor` is still being written.
COLLECTIVE = Library(
    "collective",
    replace(_OPAQUE, communicates=True),
    "",  # A whole namespace.
)
LIBRARIES = (
    COLLECTIVE,
    PRODUCT,
    CONVOLUTION,
    ATTENTION,
    Library("sorting", NONE, "sort topk"),
    Library("searching", _OPAQUE, "kthvalue median nanmedian mode searchsorted bucketize _unique2"),
    Library("fft", _OPAQUE, "_fft_c2c _fft_c2r _fft_r2c"),
    Library(
        "linear algebra",
        replace(_OPAQUE, may_fail=True),
        "_linalg_check_errors _linalg_det _linalg_eigh _linalg_slogdet _linalg_solve_ex _linalg_svd cholesky "
        "cholesky_inverse cholesky_solve geqrf linalg_cholesky_ex linalg_eig linalg_householder_product linalg_inv_ex "
        "linalg_ldl_factor_ex linalg_ldl_solve linalg_lu linalg_lu_factor_ex linalg_lu_solve linalg_matrix_exp "
        "linalg_matrix_sqrth linalg_polar linalg_pinv linalg_qr linalg_solve_triangular lu_unpack ormqr "
        "triangular_solve",
    ),
    RANDOM,
    RNN,
    USERS_KERNEL,
)
_BY_OPERATOR = {x if "::" in x else f"aten::{x}": each for each in LIBRARIES for x in each.operators.split()}
_CHECKS_PROBABILITIES = (torch.ops.aten.bernoulli.default, torch.ops.aten.bernoulli.Tensor)


def library_of(op: OpOverload | Op) -> Library | None:
    if isinstance(op, OpOverload):
        return COLLECTIVE if op.namespace == internals.COLLECTIVES else _BY_OPERATOR.get(op._schema.name)
    return RANDOM if isinstance(op, Fill) else getattr(op, "library", _BY_OPERATOR.get(op.name.replace(".", "::")))


def effects_of(op: OpOverload | Op) -> Effects:
    return op.effects if isinstance(op, Op) else _effects_of_overload(op)


@cache
def _effects_of_overload(op: OpOverload) -> Effects:
    """Outside the libraries, only views are known never to fail. Lowering knows more."""
    if is_view(op) or op is torch.ops.aten.reshape.default:
        return Effects(shares_memory=True)
    library, draws = library_of(op), torch.Tag.nondeterministic_seeded in op.tags
    if library is None:
        return replace(_OPAQUE, may_fail=True, draws=draws) if op.namespace == "aten" else UNKNOWN
    if op in data_dependent.RULES or op in _CHECKS_PROBABILITIES:  # A size that is found may not be as was assumed.
        return replace(library.effects, may_fail=True)
    is_replayed = library is ATTENTION and op.overloadpacket.__name__.endswith("attention_backward")
    return NONE if is_replayed else library.effects  # Such a backward is given its forward's seed.


def is_pure(node: Node) -> bool:
    return effects_of(node.op).is_pure
