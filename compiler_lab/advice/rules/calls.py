"""Single calls that cost far more than another way to the same result."""

from __future__ import annotations

import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import torch

from compiler_lab.advice.facts import Facts, Finding
from compiler_lab.advice.operations import MATMULS, PRODUCTS, Operation, costliest, seconds_of
from compiler_lab.capture.interpreting.values import words
from compiler_lab.ir.origin import Span

# Calls that are slow by nature, and are themselves the remedy for something slower.
_AS_GOOD_AS_IT_GETS = re.compile(
    r"\w*(solve|lstsq|cholesky|topk|kthvalue|cdist|svdvals|eigvalsh|fft|embedding|attention|lstm|gru|rnn|pool|norm)\w*"
    r"|\w*(dropout|rand|normal|bernoulli|uniform|loss|entropy|index|cat|stack|interpolate|grid_sample|scatter|gather)\w*"
)
_SCALES_OR_MASKS = words(
    "softmax mul div add masked_fill where float to type_as"
)  # All that the library's call can do.
_LAYERS = os.path.dirname(torch.nn.__file__)
_LEAST_SHARE, _LEAST_SECONDS = 0.5, 5e-4  # Of a call that has no known remedy.
_LEAST_BROADCAST = 32  # Times as many elements as the operands and the result have.

Match = tuple[list[Operation], float]  # What the better spelling replaces, and the share of its time that it saves.


def _readers(op: Operation) -> list[Operation]:
    """Through views and casts."""
    passes = [user for user in op.users if user.is_view or user.name in ("float", "to", "type_as", "contiguous")]
    return [*(user for user in op.users if user not in passes), *(found for user in passes for found in _readers(user))]


def _only_multiplied(op: Operation) -> list[Operation]:
    readers = _readers(op)
    is_returned = any(user.op == "output" for user in op.node.users)
    return readers if all(reader.name in MATMULS for reader in readers) and not is_returned else []


def _inverse(op: Operation) -> Match | None:
    readers = _readers(op)
    return ([op], 0.6) if readers and all(reader.name in MATMULS for reader in readers) else None


def _multiplied(op: Operation) -> Match | None:
    """A matrix that is nearly all zeros."""
    products, is_spread_out = _only_multiplied(op), op.inputs and len(op.shape) > len(op.inputs[0].shape)
    return ([op, *products], 0.9) if products and is_spread_out else None


def _sorted_then_cut(op: Operation) -> Match | None:
    results = [user for user in op.users if user.users] if isinstance(op.value, tuple) else [op]
    kept = [(math.prod(user.shape), math.prod(each.shape)) for each in results for user in each.users if user.is_view]
    is_cut = kept and len(kept) == sum(len(each.users) for each in results)
    return ([op], 0.8) if is_cut and all(4 * part <= whole for part, whole in kept) else None


def _values_alone(op: Operation) -> Match | None:
    used = [user for user in op.users if user.node.users]
    is_values = used and op.inputs and all(len(user.shape) < len(op.inputs[0].shape) for user in used)
    return ([op], 0.5) if is_values and isinstance(op.value, tuple) else None


def _diagonal_of_product(op: Operation) -> Match | None:
    product = op.inputs[0] if op.inputs else op
    return ([product, op], 0.9) if product.name in MATMULS and len(product.node.users) == 1 else None


def _worse_order(op: Operation) -> Match | None:
    """`(a @ b) @ c`, where `a @ (b @ c)` is far less work."""
    left, right = op.operand(0), op.operand(1)
    if not (left and right and left.name in ("matmul", "mm", "bmm")) or len(left.node.users) > 1 or len(left.shape) < 2:
        return None
    (rows, columns), first = left.shape[-2:], left.operand(0)
    inner, last = first.shape[-1] if first and first.shape else columns, right.shape[-1] if len(right.shape) > 1 else 1
    ratio = inner * last * (columns + rows) / (rows * columns * (inner + last))
    return ([left, op], 1 - ratio) if ratio < 0.4 and left.varies else None


def _grown(op: Operation) -> Match | None:
    """Each turn of a loop copies all that the earlier ones made."""
    chain = [op]
    while earlier := next(
        (x for x in chain[-1].inputs if x.origin.stack == op.origin.stack and x.name == op.name), None
    ):
        chain.append(earlier)
    is_last = not any(user.origin.stack == op.origin.stack for user in op.users)
    return (chain, 0.8) if is_last and len(chain) >= 8 else None


def _written_product(op: Operation) -> Match | None:
    """A sum over the products or the squared differences of every pair of rows, which broadcasting has spelled out."""
    chain = [op, *op.inputs[:1]]
    is_squared = "norm" in op.name or chain[-1].name in ("square", "pow")
    chain += chain[-1].inputs[:1] if chain[-1].name in ("square", "pow") else []
    pairs = chain[-1]
    if pairs.name != ("sub" if is_squared else "mul") or len(pairs.inputs) != 2:
        return None
    largest = max(math.prod(each.shape) for each in (op, *pairs.inputs))
    return (chain, 0.6) if math.prod(pairs.shape) >= _LEAST_BROADCAST * largest else None


def _written_attention(op: Operation) -> Match | None:
    """The scores of every pair go to memory, unless the compiler has found the pattern."""
    between, scores = [op], op
    while scores.inputs and (scores.name in _SCALES_OR_MASKS or scores.is_view):
        between.append(scores := max(scores.inputs, key=lambda each: math.prod(each.shape)))
    is_large = len(op.shape) > 2 and min(op.shape[-2:]) >= 256
    readers = [found for each in _readers(op) for found in (_readers(each) if "dropout" in each.name else [each])]
    if is_large and scores.name in PRODUCTS and readers and all(each.name in PRODUCTS for each in readers):
        return [*between, *readers], 0.4
    return None


# By an operation's name: the remedy's name, and the test of whether it applies.
_SPELLINGS: dict[str, tuple[str, Callable[[Operation], Match | None]]] = {
    name: (remedy, test)
    for names, remedy, test in (
        ("inverse linalg_inv", "solve", _inverse),
        ("pinverse linalg_pinv", "lstsq", _inverse),
        ("diag diag_embed", "scale", _multiplied),
        ("one_hot", "lookup", _multiplied),
        ("sort argsort", "topk", _sorted_then_cut),
        ("svd linalg_svd linalg_eigh linalg_eig", "values", _values_alone),
        ("trace diagonal", "diagonal", _diagonal_of_product),
        ("matmul mm mv bmm", "order", _worse_order),
        ("cat concat", "list", _grown),
        ("sum mean norm linalg_norm linalg_vector_norm", "product", _written_product),
        ("softmax", "attention", _written_attention),
    )
    for name in names.split()
}


def better_spellings(facts: Facts) -> Iterator[Finding]:
    groups: dict[tuple[str, Span], list[tuple[Operation, Match]]] = defaultdict(list)
    for graph in facts.graphs:
        has_attention = any("attention" in step.name for step, _ in graph.steps) or not graph.steps
        for op in (op for op in graph.operations if op.name in _SPELLINGS and op.is_own):
            remedy, test = _SPELLINGS["diagonal" if op.name == "diag" and len(op.shape) == 1 else op.name]
            if op.span and (match := test(op)) and not (remedy == "attention" and has_attention):
                groups[remedy, op.span].append((op, match))
    for (remedy, span), found in groups.items():
        spent = sum(seconds_of(ops) for _, (ops, _) in found)
        saves = sum(seconds_of(ops) * share for _, (ops, share) in found)
        op = found[0][0]
        change = "solve" if remedy == "solve" and solvable(op) else ""
        yield Finding("costly-call", span, spent, saves, op.origin.module, change, detail=remedy, operation=op.name)


def solvable(op: Operation) -> bool:
    """An inverse that only ever stands on the left of a product."""
    is_left = all(user.name in ("matmul", "mm", "mv", "bmm") and user.operand(0) is op for user in op.users)
    return op.name in ("inverse", "linalg_inv") and 0 < len(op.users) == len(op.node.users) and is_left


def masks(facts: Facts) -> Iterator[Finding]:
    """Selecting by a mask makes a size that depends on data: a GPU must be waited for, and nothing fuses across it."""
    for span, ops in _by_line(op for op in facts.operations if _selects(op)).items():
        spent = seconds_of(ops)
        saves = max(0.7 * spent, facts.seconds - facts.in_graphs) if facts.on_gpu else 0.7 * spent
        yield Finding("mask", span, spent, saves, ops[0].origin.module)


def _selects(op: Operation) -> bool:
    by_mask = op.name == "index" and any(each.dtype == torch.bool and each.shape for each in op.inputs[1:])
    return by_mask or op.name in ("masked_select", "nonzero", "argwhere")


def dominant_call(facts: Facts) -> Iterator[Finding]:
    """One call that no kernel of ours stands in for takes most of the step, far above its limit."""
    steps = (pair for graph in facts.graphs for pair in graph.steps)
    called = {op: None for step, ops in steps if step.kind != "kernel" for op in ops}
    for span, ops in _by_line(op for op in called if not _is_ordinary(op)).items():
        spent, op = seconds_of(ops), costliest(ops)
        least = sum(facts.least(each.bytes, each.flops) for each in ops)
        if spent >= max(_LEAST_SHARE * facts.seconds, _LEAST_SECONDS, 4 * least):
            yield Finding("costly-call", span, spent, (spent - least) / 2, op.origin.module, operation=op.name)


def _is_ordinary(op: Operation) -> bool:
    """The work of a layer of `torch.nn` is what the model is for."""
    is_a_layer = any(span.filename.startswith(_LAYERS) for span in op.origin.stack[-1:])
    return is_a_layer or op.name in PRODUCTS or bool(_AS_GOOD_AS_IT_GETS.fullmatch(op.name))


def _by_line(operations: Iterable[Operation]) -> dict[Span, list[Operation]]:
    lines: dict[Span, list[Operation]] = defaultdict(list)
    for op in operations:
        if op.span and op.is_own:
            lines[Span(op.span.filename, op.span.line)].append(op)
    return lines
