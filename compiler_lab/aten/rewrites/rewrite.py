"""The pass that rewrites a forward before it is differentiated, so that the backward is that of the new operators.

Autograd's history cannot be edited. So where a rule matches, the FX graph is traced again, with an override.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, fx

from compiler_lab.aten.derivatives import is_transformed
from compiler_lab.aten.rewrites import (
    attention,
    dropped_weights,
    grouped_attention,
    masked_attention,
    running_product,
    varying_attention,
    written_attention,
)
from compiler_lab.aten.tape import Override, Tape
from compiler_lab.aten.trace import Forward, record
from compiler_lab.ir.decisions import Decision
from compiler_lab.ir.graph import Graph, Node
from compiler_lab.ir.target import Target

_MODULES = (attention, grouped_attention, running_product, varying_attention, written_attention)
FOR_GENERATED_PRODUCTS = (*masked_attention.REASONS, dropped_weights.RULE)
RULES = (*(module.RULE for module in _MODULES), *FOR_GENERATED_PRODUCTS)

# How an override says that it has fired. It may decline, by modes that hold only while its node runs.
Announce = Callable[[fx.Node, str, str], None]


def rewrite(forward: Forward, off: Collection[str], decisions: list[Decision]) -> Forward:
    """`forward` itself if no rule fires."""
    assert forward.tape is not None
    # The kernels of attention have no second derivative, and few batching rules.
    if is_transformed(forward.tape.module):
        return forward
    fired: dict[tuple[str, str], str] = {}

    def announce(node: fx.Node, rule: str, reason: str) -> None:
        fired[f"fx:{node.name}", rule] = reason

    module, masks = forward.tape.module, attention.KnownMasks(forward.tape)
    overrides = {node: found for node in module.graph.nodes if (found := _match(node, masks, off, announce))}
    overrides = {node: found for node, found in overrides.items() if not _needs_eagers_derivative(node, masks.tape)}
    tape = record(module, overrides) if overrides else None
    if tape is None or not fired:
        return forward
    decisions += [Decision("rewritten", rule, (node,), reason) for (node, rule), reason in fired.items()]
    forward.take()
    rewritten = Forward.of(tape, "rewrite")
    _link_the_unchanged(rewritten.graph, forward.graph)
    return rewritten


def _match(node: fx.Node, masks: attention.KnownMasks, off: Collection[str], announce: Announce) -> Override | None:
    if not isinstance(result := node.meta.get("example_value"), Tensor):
        return None
    if node.target is F.scaled_dot_product_attention:
        named = attention.by_name(node.args, node.kwargs)
        mask = None if attention.RULE in off else masks.kind(node)
        copies = [named["key"], named["value"]]
        is_grouped = grouped_attention.RULE not in off and all(map(grouped_attention.repeated, copies))
        varies = varying_attention.RULE not in off and varying_attention.applies(node)
        writing = masked_attention.rule_for(result, named.get("attn_mask") is not None and not mask)
        writing = None if writing in off else writing
        simpler = partial(_simpler_call, mask, writing, copies * is_grouped, varies, announce)
        return simpler if mask or writing or is_grouped or varies else None
    if running_product.RULE not in off and running_product.applies(node) and not masks.tape.was_written([node], node):
        return partial(_replaced, running_product.cumprod, running_product.RULE, running_product.REASON, announce)
    if dropped_weights.RULE not in off and dropped_weights.applies(node) and Target.of(result.device).our_products:
        return partial(_replaced, dropped_weights.dropout, dropped_weights.RULE, dropped_weights.REASON, announce)
    written = None if written_attention.RULE in off else written_attention.find(node)
    return partial(_one_call, written, masked_attention.RULE not in off, announce) if written else None


def _needs_eagers_derivative(node: fx.Node, tape: Tape) -> bool:
    """If an operand is later written through `.data`, another formula would take other harm than eager's."""
    return bool(node.meta["example_value"].requires_grad) and tape.was_written(node.all_input_nodes, since=node)


def _simpler_call(
    mask: str | None,
    writing: str | None,
    copies: list[fx.Node],
    varies: bool,
    announce: Announce,
    tape: Tape,
    node: fx.Node,
) -> Any:
    """`mask` is its kind, if that is known, and `writing` the rule that may write the call out."""
    named, other = attention.by_name(*tape.arguments(node)), None
    with tape.tracer:
        if mask and (simpler := attention.without_mask(named, mask, tape)):
            named = simpler
            announce(node, attention.RULE, attention.REASONS[mask])
        if writing and (other := masked_attention.attend(**named)) is not None:
            announce(node, writing, masked_attention.REASONS[writing])
        if other is None and copies and (simpler := grouped_attention.ungrouped(named, copies, tape)):
            named = simpler
            announce(node, grouped_attention.RULE, grouped_attention.REASON)
        if other is None and varies and (other := varying_attention.attend(named)) is not None:
            announce(node, varying_attention.RULE, varying_attention.REASON)
    return tape.run(node, (), named) if other is None else _in_place_of(other, tape, node)


def _replaced(by: Callable[..., Any], rule: str, reason: str, announce: Announce, tape: Tape, node: fx.Node) -> Any:
    """`by` takes the node's arguments, and may give None."""
    args, kwargs = tape.arguments(node)
    with tape.tracer:
        result = by(*args, **kwargs)
    if result is None:
        return tape.run(node, args, kwargs)
    announce(node, rule, reason)
    return result


def _in_place_of(result: Any, tape: Tape, node: fx.Node) -> Any:
    like = tape.run(node, *tape.arguments(node))  # For the strides that the library gives.
    tape.superseded.add(f"fx:{node.name}")
    with tape.tracer:
        return result.new_empty_strided(like.shape, like.stride()).copy_(result)


def _one_call(
    written: written_attention.Written, generates: bool, announce: Announce, tape: Tape, node: fx.Node
) -> Any:
    result = tape.run(node, *tape.arguments(node))
    if tape.was_written(written.read_early, since=written.scores):
        return result
    with tape.tracer:
        fused = written_attention.attend(written, lambda arg: tape.values.get(arg, arg), result, generates)
    if fused is None:
        return result
    tape.superseded.update(f"fx:{step.name}" for step in written.steps(node))
    announce(node, written_attention.RULE, written_attention.REASON)
    return fused


def _link_the_unchanged(after: Graph, before: Graph) -> None:
    """A node's second parent is the one that the same FX node made with the same operator in the first trace."""
    earlier: dict[tuple[str, Any], deque[Node]] = defaultdict(deque)
    for node in before.nodes:
        earlier[node.parents[0], node.op].append(node)
    for node in after.nodes:
        if same := earlier[node.parents[0], node.op]:
            node.parents += (same.popleft().id,)
