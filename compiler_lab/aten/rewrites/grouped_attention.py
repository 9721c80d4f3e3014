"""Attention whose keys and values were repeated for each group of query heads, run without those copies.

k[:, :, None].expand(b, h, 4, n, d).reshape(b, 4 * h, n, d)   ->   k, with enable_gqa=True
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from compiler_lab.aten.rewrites.attention import draws_alike
from compiler_lab.aten.tape import Tape

RULE = "grouped-attention"
REASON = "Its keys and values only repeat their heads, so the kernel is given each head once."


def repeated(node: Any) -> Any:
    """What `node` repeats each head of. It has either four dimensions, or five with a one in the middle. Or None."""
    if not _is_method(node, "reshape", "view", "flatten", "repeat_interleave"):
        return None
    source = node.args[0]
    if node.target == "repeat_interleave":
        repeats, dim = (*node.args[1:], node.kwargs.get("dim"), None)[:2]
        return source if type(repeats) is int and dim in (1, -3) else None
    if not _is_method(source, "expand"):
        return None
    once, expanded, merged = (x.meta["example_value"].shape for x in (source.args[0], source, node))
    if len(once) != 5 or len(merged) != 4 or once != (*expanded[:2], 1, *expanded[3:]):
        return None
    return source.args[0] if (merged[0], *merged[2:]) == (once[0], *once[3:]) else None


def _is_method(node: Any, *names: str) -> bool:
    return isinstance(node, fx.Node) and node.op == "call_method" and node.target in names and len(node.users) == 1


def ungrouped(named: dict[str, Any], copies: list[fx.Node], tape: Tape) -> dict[str, Any] | None:
    """The arguments with the keys and values as they were before those copies, if a fast kernel takes them so."""
    sources, values = list(map(repeated, copies)), tape.values
    if tape.was_written((*sources, *copies), since=min(copies)):
        return None
    if any(values[a].requires_grad != values[b].requires_grad for a, b in zip(sources, copies, strict=True)):
        return None  # The grad mode has changed on the way.
    key, value = (x.squeeze(2) if x.ndim == 5 else x for x in map(values.__getitem__, sources))
    query = named["query"]
    if not query.ndim == key.ndim == value.ndim == 4 or key.shape[1] != value.shape[1]:
        return None
    if query.shape[1] != named["key"].shape[1] or query.shape[1] != named["value"].shape[1]:
        return None
    simpler = named | {"key": key, "value": value, "enable_gqa": True}
    return simpler if _has_fast_kernel(simpler) and draws_alike(named, simpler, tape) else None


def _has_fast_kernel(named: dict[str, Any]) -> bool:
    query, dropout = named["query"], named.get("dropout_p", 0.0)
    if query.device.type != "cuda":
        return query.is_cpu and not dropout and all(named[x].stride(-1) == 1 for x in ("key", "value"))
    cuda, mask, is_causal = torch.backends.cuda, named.get("attn_mask"), named.get("is_causal", False)
    operands = cuda.SDPAParams(query, named["key"], named["value"], mask, dropout, is_causal, True)
    return bool(cuda.flash_sdp_enabled() and cuda.can_use_flash_attention(operands))
