"""Rewrites of the prims graph, each a small named rule that can be switched off.

A rule takes a node's type and arguments, already rewritten, and returns what replaces it, or None. For a call with
several results, that is a tuple.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from compiler_lab import internals
from compiler_lab.ir import boundary
from compiler_lab.ir.decisions import Decision
from compiler_lab.ir.evaluate import known_value
from compiler_lab.ir.graph import Graph, Node, map_arguments
from compiler_lab.ir.target import Target
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import PRIMS, Builder, Prim, Value, current
from compiler_lab.prims.calls import MATRIX_PRODUCTS
from compiler_lab.prims.elementwise import Elementwise, div, exp, rem, where
from compiler_lab.prims.lowerings.helpers import positions
from compiler_lab.prims.lowerings.indexing import replacing
from compiler_lab.prims.products import RULE as GENERATE_PRODUCTS
from compiler_lab.prims.products import chained_in_full
from compiler_lab.prims.quick import QUICK
from compiler_lab.prims.spelling import DTYPES
from compiler_lab.simplify import (
    blind_rows,
    column_sums,
    convolution_calls,
    convolutions,
    depthwise,
    few_channel_convolution,
    few_rows,
    joined_scores,
    mask_limits,
    one_hot,
    one_row,
    products,
    quick_functions,
    reductions,
    scans,
    selection,
    short_axes,
    short_products,
    split_keys,
    split_products,
    transposed_convolution,
    windowed_products,
)
from compiler_lab.simplify.convolution_calls import BIAS, CHANNELS_LAST

TargetOf = Callable[[Any], Target]


@dataclass(frozen=True)
class Rule:
    name: str
    ops: Sequence[Any]
    rewrite: Callable[..., Any]
    reason: str
    optional: bool = True
    only_in: Callable[[Graph], Collection[Node]] | None = None  # The nodes that it may rewrite, if not all.
    given: Callable[[Graph], Any] | None = None  # What it must know of the whole graph, as its first argument.
    language: str | None = None  # That of the kernels which it is for, if not both.
    needs: str = ""  # Another rule, without which it is off too.
    takes_keywords: bool = False


def _before_broadcast(op: Elementwise, target: Target, *operands: Any) -> Value | None:
    tensors = [x for x in operands if isinstance(x, Value)]
    if (
        not all(x.op is s.broadcast for x in tensors)
        or s.common_shape(x.args[0].shape for x in tensors) == tensors[0].shape
    ):
        return None
    return s.broadcast_to(op(*(x.args[0] if isinstance(x, Value) else x for x in operands)), tensors[0].shape)


def _cast_before_broadcast(op: Prim, target: Target, x: Value, dtype: Any) -> Value | None:
    return s.broadcast_to(op(x.args[0], dtype), x.shape) if x.op is s.broadcast else None


def _rolled(op: Prim, target: Target, parts: Sequence[Value], dim: int) -> Value | None:
    if len(parts) != 2 or any(x.op is not s.slice_ for x in parts):
        return None
    (x, _, start, *_), (last, first) = parts[0].args, parts
    if (last.args[1:], first.args) != ((dim, start, x.shape[dim] - start, 1), (x, dim, 0, start, 1)):
        return None
    at = rem(positions(x.shape, dim, x.device) + start, x.shape[dim])
    return s.gather(x, replacing(x, dim, s.broadcast_to(at, x.shape)))


def _known(op: Any, target: Target, number: Value, device: torch.device) -> Value | None:
    value = known_value(current().graph, number) if number.dtype in DTYPES else None
    return None if value is None else s.full(value.item(), (), number.dtype, device)


def _quickly(op: Elementwise, target: Target, *operands: Any) -> Value | None:
    return QUICK[op](*operands)


_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
_CONVOLUTION, _CONVOLUTION_BACKWARD = (convolution_calls.FORWARD,), (convolution_calls.BACKWARD,)
_HOISTED = "Its operands only repeat smaller ones, so it is computed on those and its result is repeated."
_AS_IMAGE = "As an image that is one pixel high, it can run channels-last."
_BIAS = "The library would take a kernel for the bias alone. One of ours can deal with it in passing."
_AS_PRODUCT = "As a matrix product it reads the weights where they lie, which the library's convolution cannot."

# The first that applies to a node is used. So a reduction that need not be done is not split.
RULES = (
    Rule(
        selection.RULE,
        [s.narrow, *(p for p in PRIMS.values() if isinstance(p, Elementwise))],
        selection.rounded,
        selection.REASON,
        optional=False,
        only_in=selection.selected_and_shared,
    ),
    Rule(
        joined_scores.RULE,
        [s.cast, s.narrow, s.reduce, s.slice_, *(p for p in PRIMS.values() if isinstance(p, Elementwise))],
        joined_scores.by_parts,
        joined_scores.REASON,
        only_in=joined_scores.after_joins,
        language="triton",
        needs=GENERATE_PRODUCTS,
    ),
    Rule(
        "wrapped-index",
        (s.concat,),
        _rolled,
        "Its two parts are the ends of one tensor, so one load at an index that wraps round does for both.",
        optional=False,
        language="triton",
    ),
    Rule(
        "known-number",
        (boundary.SEND.reference,),
        _known,
        "It is the same in every call, so the GPU's kernels hold it, and nothing is computed on the CPU.",
        optional=False,
    ),
    Rule(one_hot.RULE, (s.reduce,), one_hot.look_up, one_hot.REASON),
    Rule(
        mask_limits.RULE,
        (where,),
        mask_limits.limited,
        mask_limits.REASON,
        only_in=mask_limits.masks_of_transients,
        given=mask_limits.has_a_backward,
        needs=GENERATE_PRODUCTS,
    ),
    Rule(
        mask_limits.RULE,
        MATRIX_PRODUCTS,
        blind_rows.with_their_nan,
        blind_rows.REASON,
        only_in=blind_rows.gradients_behind_masks,
        language="triton",
        needs=GENERATE_PRODUCTS,
    ),
    Rule(short_axes.RULE, (s.reduce,), short_axes.split, short_axes.REASON),
    Rule(column_sums.RULE, (s.reduce,), column_sums.in_chunks, column_sums.CHUNKED, given=column_sums.reduced_rows),
    Rule(
        "hoist-from-broadcast", [p for p in PRIMS.values() if isinstance(p, Elementwise)], _before_broadcast, _HOISTED
    ),
    Rule("hoist-from-broadcast", (s.cast, s.narrow), _cast_before_broadcast, _HOISTED),
    Rule(
        "two-pass-variance",
        (div,),
        reductions.exact_mean,
        "This is the mean that the variance is taken about. It is found so that equal numbers give it exactly.",
        optional=False,
        only_in=reductions.means_of_variances,
    ),
    Rule(
        quick_functions.RULE,
        tuple(QUICK),
        _quickly,
        quick_functions.REASON,
        only_in=quick_functions.soon_rounded,
        language="triton",
    ),
    Rule(
        quick_functions.RULE,
        (exp, div),
        _quickly,
        "Its operand comes from a product, whose own rounding is as coarse.",
        only_in=quick_functions.after_products,
        language="triton",
        needs=GENERATE_PRODUCTS,
    ),
    Rule(
        one_row.RULE,
        MATRIX_PRODUCTS,
        one_row.as_a_sum,
        one_row.REASON,
        given=mask_limits.has_a_backward,
        language="triton",
        needs=GENERATE_PRODUCTS,
        takes_keywords=True,
    ),
    Rule(
        one_row.RULE,
        (internals.aten._grouped_mm.default,),
        one_row.by_experts,
        one_row.BY_EXPERTS,
        given=mask_limits.has_a_backward,
        language="triton",
        needs=GENERATE_PRODUCTS,
    ),
    Rule(
        short_products.RULE,
        MATRIX_PRODUCTS,
        short_products.written_out,
        short_products.REASON,
        language="triton",
        needs=GENERATE_PRODUCTS,
        takes_keywords=True,
    ),
    Rule(
        few_rows.RULE,
        _PRODUCTS,
        few_rows.split,
        few_rows.REASON,
        only_in=few_rows.products,
        language="triton",
        needs=GENERATE_PRODUCTS,
    ),
    Rule(
        split_keys.RULE,
        split_keys.KERNELS,
        split_keys.split,
        split_keys.REASON,
        only_in=split_keys.only_for_their_results,
        needs=GENERATE_PRODUCTS,
        takes_keywords=True,
    ),
    Rule(
        "unbatch-products",
        (torch.ops.aten.bmm.default,),
        products.one_by_one,
        "It has few tiles and a long contracted axis, which the library shares among programs only for a lone matrix.",
        only_in=products.apart_from_transients,
        language="triton",
    ),
    Rule(
        split_products.RULE,
        MATRIX_PRODUCTS,
        split_products.split,
        split_products.REASON,
        only_in=lambda graph: set(graph.nodes) - chained_in_full(graph),
        needs=GENERATE_PRODUCTS,
    ),
    Rule(
        "pad-products",
        _PRODUCTS,
        products.split_off,
        "Its last columns are a product of their own, since the fast tensor-core kernels need a multiple of 8.",
    ),
    Rule(
        "pad-products",
        MATRIX_PRODUCTS,
        products.pad,
        "Its operands are padded with zeros to a multiple of 8, which the fast tensor-core kernels need.",
        only_in=products.apart_from_transients,
    ),
    Rule(
        products.ONEDNN,
        _PRODUCTS,
        products.by_onednn,
        "oneDNN computes it, since PyTorch's usual library leaves this processor's widest vectors unused.",
    ),
    Rule(
        "weights-first",
        _PRODUCTS,
        products.weights_first,
        "It has few rows, so its transpose is computed: the library is quicker with the larger operand first.",
        language="cpp",
    ),
    Rule(
        BIAS,
        (torch.ops.aten.addmm.default,),
        products.bias_afterwards,
        "The library would first fill its result with the bias. The kernel that reads it can add that in passing.",
        only_in=products.read_by_kernels,
        language="cpp",
    ),
    Rule(depthwise.RULE, _CONVOLUTION, depthwise.forward, depthwise.REASON, language="triton"),
    Rule(depthwise.RULE, _CONVOLUTION_BACKWARD, depthwise.backward, depthwise.REASON, language="triton"),
    Rule(convolutions.RULE, _CONVOLUTION, convolutions.forward, _AS_PRODUCT, needs=CHANNELS_LAST),
    Rule(convolutions.RULE, _CONVOLUTION_BACKWARD, convolutions.backward, _AS_PRODUCT, needs=CHANNELS_LAST),
    Rule(
        convolutions.RULE,
        _CONVOLUTION,
        convolutions.pointwise,
        "As a matrix product, a kernel may compute it together with its neighbours.",
        given=mask_limits.has_a_backward,
        needs=GENERATE_PRODUCTS,
    ),
    Rule(
        transposed_convolution.RULE,
        _CONVOLUTION,
        transposed_convolution.by_phases,
        transposed_convolution.REASON,
        language="cpp",
    ),
    Rule(
        few_channel_convolution.RULE,
        _CONVOLUTION,
        few_channel_convolution.patches_forward,
        few_channel_convolution.PATCHES,
    ),
    Rule(
        few_channel_convolution.RULE,
        _CONVOLUTION_BACKWARD,
        few_channel_convolution.patches_backward,
        few_channel_convolution.PATCHES,
    ),
    Rule(
        few_channel_convolution.RULE,
        _CONVOLUTION,
        few_channel_convolution.folded_forward,
        few_channel_convolution.FOLDED,
    ),
    Rule(
        few_channel_convolution.RULE,
        _CONVOLUTION_BACKWARD,
        few_channel_convolution.folded_backward,
        few_channel_convolution.FOLDED,
    ),
    Rule(
        windowed_products.RULE,
        _CONVOLUTION,
        windowed_products.forward,
        windowed_products.REASON,
        given=lambda graph: graph,
        needs=GENERATE_PRODUCTS,
    ),
    Rule(CHANNELS_LAST, _CONVOLUTION, convolution_calls.forward_as_image, _AS_IMAGE),
    Rule(CHANNELS_LAST, _CONVOLUTION_BACKWARD, convolution_calls.backward_as_image, _AS_IMAGE),
    Rule(
        "pad-products",
        _CONVOLUTION,
        convolution_calls.with_aligned_channels,
        "Its channels are padded with zeros to a multiple of 8, which the fast tensor-core kernels need.",
        given=mask_limits.has_a_backward,
        language="triton",
    ),
    Rule(
        BIAS,
        _CONVOLUTION,
        convolution_calls.forward_without_bias,
        _BIAS,
        given=convolution_calls.is_a_network,
        language="triton",
    ),
    Rule(BIAS, _CONVOLUTION_BACKWARD, convolution_calls.backward_without_bias, _BIAS, language="triton"),
    Rule(scans.RULE, (s.scan,), scans.split, scans.REASON, language="triton"),
    Rule(
        "split-reduction",
        (s.reduce, s.deviation),
        reductions.split_however_many,
        "Its rows are too long for the cache, and in chunks their mean and variance take one trip to memory.",
        only_in=reductions.of_variances,
        language="triton",
    ),
    Rule(
        "split-reduction",
        (s.reduce, s.deviation),
        reductions.split,
        "Too few rows to keep every processor busy, so each is reduced in chunks and the chunks are combined.",
    ),
    Rule(
        "two-pass-variance",
        (s.deviation,),
        reductions.two_pass,
        "The mean is found first and the squared distances from it second, which loses no precision.",
        optional=False,
    ),
)


def simplify(prims: Graph, target_of: TargetOf, off: Collection[str], decisions: list[Decision]) -> Graph:
    values: dict[Node, Value] = {}
    rules: dict[Any, list[Rule]] = {}
    survey = cache(lambda find: find(prims))
    for rule in RULES:
        for op in rule.ops if rule.name not in off and rule.needs not in off else ():
            rules.setdefault(op, []).append(rule)

    def rewritten(arguments: Any) -> Any:
        return map_arguments(lambda item: values[item] if isinstance(item, Node) else item, arguments)

    with Builder("simplify", prims.env) as builder:
        for node in prims.nodes:
            builder.at(node)
            args, kwargs = rewritten(node.args), rewritten(node.kwargs)
            if node.op is boundary.GETITEM and isinstance(args[0], tuple):  # A rule has replaced each result.
                builder.adopt(values.setdefault(node, args[0][args[1]]), node.label)
                continue
            for rule in rules.get(getattr(node.op, "target", node.op), ()):
                if kwargs and not rule.takes_keywords:
                    continue
                target = target_of(node.inputs[0].type.device)
                if rule.language not in (None, target.language) or (rule.only_in and node not in survey(rule.only_in)):
                    continue
                known = [survey(rule.given)] if rule.given else []
                if (value := rule.rewrite(*known, node.op, target, *args, **kwargs)) is not None:
                    decisions.append(Decision("rewritten", rule.name, (node.id,), rule.reason))
                    break
            else:
                value = builder.emit(node.op, args, kwargs, node.type, share=node.op is not boundary.INPUT)
            builder.adopt(value, node.label)
            values[node] = value
    builder.graph.inputs = [values[node] for node in prims.inputs]
    builder.graph.outputs = rewritten(prims.outputs)
    return builder.finish()
