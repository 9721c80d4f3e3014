"""Arithmetic that is wider than it needs to be."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator

import torch

from compiler_lab.advice.facts import Facts, Finding
from compiler_lab.advice.operations import PRODUCTS, Graph, Operation, costliest, seconds_of
from compiler_lab.ir.origin import Span
from compiler_lab.ir.target import Target

_MAKES_FLOAT64 = re.compile(r"\.double\(|\b(float64|torch\.double|from_numpy|DoubleTensor)\b|tensor\((np|numpy)\.")
_TAKES_A_DTYPE = re.compile(r"\.dtype\b|\.type_as\(")
_LEAST_ON_A_CPU = 1e10  # Operations in a step's products. Below that, float32 is simply what a CPU runs.


def float64(facts: Facts) -> Iterator[Finding]:
    """The line is the one that let it in. Inside a library, that can be mended only for the weights and the inputs."""
    costs, modules = Counter[Span | None](), dict[Span | None, str]()
    for source, reached in float64_sources(facts).items():
        span = where_made(facts, source)
        if source.position is not None or source.is_own:
            span = span and Span(span.filename, span.line)
            costs[span] += seconds_of(reached)  # type: ignore[assignment]
            modules.setdefault(span, source.origin.module * (source.position is None))
    for span, _ in costs.most_common(1):
        spent = sum(costs.values())
        yield Finding("float64", span, spent, spent / 2, modules[span], "float32")


def float64_sources(facts: Facts) -> dict[Operation, list[Operation]]:
    """Each float64 that comes from no other, with the work that it widens. What several reach goes to the first."""
    sources: dict[Operation, list[Operation]] = {}
    first: dict[Operation, Operation] = {}
    for op in facts.operations:
        wide = [first[each] for each in op.inputs if each in first]
        if op.dtype == torch.float64 and not wide:
            first[op], sources[op] = op, [op]
        elif wide:
            source = min(wide, key=lambda each: (follows_another(facts, each), each.position is not None))
            sources[source].append(op)
            if op.dtype == torch.float64:
                first[op] = source
    return sources


def follows_another(facts: Facts, source: Operation) -> bool:
    """Whether it only takes the dtype that some other tensor has."""
    return source.position is None and bool(source.span and _TAKES_A_DTYPE.search(facts.syntax.text(source.span)))


def where_made(facts: Facts, source: Operation) -> Span | None:
    """For an input, a line that spells out float64: best one that also names it."""
    if source.position is None:
        return source.span
    names = set(re.findall(r"[^\W_]+", source.origin.variable)) - {"self", "weight", "bias", "l", "g"}
    lines = [(span, text) for span, text in facts.syntax.shown() if _MAKES_FLOAT64.search(text.partition("#")[0])]
    named = (span for span, text in lines if names.intersection(re.findall(r"[^\W_]+", text.partition("=")[0])))
    return next(named, None) or (lines[0][0] if lines else source.span)


def float32_products(facts: Facts) -> Iterator[Finding]:
    graphs = [(graph, found) for graph in facts.graphs if (found := products_in_float32(graph))]
    products = [op for _, found in graphs for op in found]
    if not products:
        return
    device, spent, op = graphs[0][0].device, seconds_of(products), costliest(products)
    span = outermost(op)
    if device.type == "cuda":
        yield Finding("autocast", span, spent, 0.7 * spent, op.origin.module, "autocast", detail=autocast_type(device))
        if has_tf32(device):
            yield Finding("tf32", span, spent, 0.5 * spent, op.origin.module, "tf32")
    elif (
        _has_bfloat16_instructions() and sum(g.calls * x.flops for g, found in graphs for x in found) >= _LEAST_ON_A_CPU
    ):
        yield Finding("autocast", span, spent, 0.4 * spent, op.origin.module, "autocast", detail="bfloat16")


def products_in_float32(graph: Graph) -> list[Operation]:
    return [op for op in graph.operations if op.name in PRODUCTS and op.dtype == torch.float32]


def outermost(op: Operation) -> Span | None:
    """The user's line from which a `with` block would reach it."""
    return op.origin.stack[0] if op.span else None


def autocast_type(device: torch.device) -> str:
    return "float16" if device.type == "cuda" and not Target.of(device).has_bfloat16 else "bfloat16"


def has_tf32(device: torch.device) -> bool:
    """Whether the card has it, and the program does not use it yet."""
    is_able = device.type == "cuda" and Target.of(device).has_bfloat16
    return is_able and torch.backends.cuda.matmul.fp32_precision != "tf32"


def _has_bfloat16_instructions() -> bool:
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
