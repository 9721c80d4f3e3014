"""A dropout of attention's weights, whose mask is drawn apart from them, so that they need no memory.

    dropout(weights, p) @ v   ->   (weights * coins(p, weights.shape) / (1 - p)) @ v

PyTorch's own kernel still draws the mask, so it is eager's. It takes a byte for each weight.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from compiler_lab.aten import random
from compiler_lab.aten.rewrites.written_attention import CASTS, name_of
from compiler_lab.ir.sizes import hint
from compiler_lab.ir.symbolic import size_of

RULE = "dropped-weights"
REASON = "Its mask is drawn apart, so that the weights can stay in the registers of attention's kernels."

_LEAST_LENGTH = 64
_BETWEEN = (*CASTS, "view", "reshape", "flatten", "unflatten")


def applies(node: fx.Node) -> bool:
    if node.target is not F.dropout or len(node.users) != 1:
        return False
    while name_of(user := next(iter(node.users))) in _BETWEEN and len(user.users) == 1:
        node = user
    return name_of(user) in ("matmul", "bmm", "einsum") and user.all_input_nodes[0] is node


def dropout(input: Tensor, p: Any = 0.5, training: bool = True, inplace: bool = False) -> Tensor | None:
    """None unless it is a batch of large matrices, which lie as a new tensor does."""
    if not training or inplace or not 0 < p < 1 or input.ndim < 3 or input.dtype == torch.float64:
        return None
    is_plain = input.is_contiguous() and size_of(input.storage_offset()) == 0 and input.numel() > 0
    if not is_plain or min(hint(size_of(x)) for x in input.shape[-2:]) < _LEAST_LENGTH:
        return None
    kept = random.fixed_coins(p, input.shape, input.stride(), input.dtype, True, device=input.device)
    return input * kept * (1 / (1 - p))  # type: ignore[no-any-return]
