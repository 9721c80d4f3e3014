"""Attention on a GPU as one call of a library, with the values and gradients of the program that writes it out.

The libraries' kernels go wrong in a row whose mask is huge throughout, as a padded token's is: see `cpu_attention`.
Looking for such rows would wait for the device, so the operands are put in a form that has none.

    a row of the mask            the kernel is given
    near 0 somewhere             the row as it is
    -1e4 throughout              the row less its maximum, which a softmax does not notice
    finfo.min throughout         the same, and scores of 0, since in eager the mask has rounded them away
    -inf throughout              a NaN, where the kernel would give zeros

Scores beyond about 1e7 spoil a backward in the same way, and nothing shows them beforehand. Only float16 cannot hold
such a score, so in any other dtype training keeps the program's own products.
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from compiler_lab.aten.rewrites.attention import chosen_kernel, row_maxima
from compiler_lab.aten.rewrites.cpu_attention import ORDINARY

_SWAMPS = 2.0**24  # A float32 this large has no bits left for a score.
_SAFE_TO_TRAIN = torch.float16
_WIDEST = 128  # With wider heads the kernels' backward is slower, where there is one.
_CUDNN_TILE = 128  # Keys.


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float) -> Tensor | None:
    """None where no kernel is both right and faster."""
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
    if trains and (torch.are_deterministic_algorithms_enabled() or q.dtype != _SAFE_TO_TRAIN):
        return None
    if bias is not None:
        if (maxima := row_maxima(bias)) is None or any(abs(top) >= _SWAMPS for top in maxima):
            q, k = _without_swamped_scores(q, k, bias)
        bias = _levelled(bias)
    if (trains and q.shape[-1] > max(_WIDEST, v.shape[-1])) or (backend := _backend(q, k, v, bias, trains)) is None:
        return None
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(q, k, v, bias, scale=scale)


def _levelled(bias: Tensor) -> Tensor:
    top = bias.amax(-1, keepdim=True)
    level = bias - torch.where(top.abs() > ORDINARY, top, 0)
    level = torch.where(level <= -_SWAMPS, -math.inf, level)  # The kernels multiply by log2(e), which may overflow.
    return torch.where((top == -math.inf) & (torch.arange(bias.shape[-1], device=bias.device) > 0), 0, level)


def _without_swamped_scores(q: Tensor, k: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Scores that are rounded away still pass gradients. So in training, more columns subtract them from themselves."""
    if torch.finfo(bias.dtype).max < _SWAMPS:
        return q, k
    is_swamped = bias.amax(-1, keepdim=True).abs() >= _SWAMPS
    if not (torch.is_grad_enabled() and (q.requires_grad or k.requires_grad)):
        return q * ~is_swamped, k
    return torch.cat([q, torch.where(is_swamped, -q.detach(), 0)], -1), torch.cat([k, k.detach().nan_to_num()], -1)


def _backend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, trains: bool) -> SDPBackend | None:
    """PyTorch's own choice, unless it is the memory-efficient kernel, which is slower than the products."""
    able = _able(q, k, v, bias)
    if not able or (chosen := chosen_kernel(q, k, v, bias)) not in able:
        return None
    keys = k.shape[-2]
    if chosen == SDPBackend.CUDNN_ATTENTION and trains and (q.shape[-2] == 1 or not _fills_tiles(keys)):
        # Its backward scores the unused part of a tile as 0, which overflows beside scores below -88 (pytorch#196678).
        return SDPBackend.FLASH_ATTENTION if SDPBackend.FLASH_ATTENTION in able else None
    return chosen


def _fills_tiles(keys: int | torch.SymInt) -> bool:
    """A length that varies is taken not to, which saves a recompile."""
    return isinstance(keys, int) and keys % _CUDNN_TILE == 0


def _able(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> list[SDPBackend]:
    """Each of these tests also fails for a kernel that is switched off."""
    cuda = torch.backends.cuda
    operands = cuda.SDPAParams(q, k, v, bias, 0.0, False, False)
    tests = {
        SDPBackend.CUDNN_ATTENTION: cuda.can_use_cudnn_attention,
        SDPBackend.FLASH_ATTENTION: cuda.can_use_flash_attention,
    }
    return [backend for backend, test in tests.items() if test(operands)]
