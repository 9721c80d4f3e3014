"""Arithmetic that is wider than it needs to be."""

from __future__ import annotations

import re
from collections.abc import Iterator

import torch

from compiler_lab.advice.facts import Facts, Finding
from compiler_lab.advice.operations import PRODUCTS, Graph, Operation, costliest, module_of, seconds_of
from compiler_lab.advice.origins import where_made
from compiler_lab.ir.origin import Span
from compiler_lab.ir.target import Target

_TAKES_A_DTYPE = re.compile(r"\.dtype\b|\.type_as\(")
_LEAST_ON_A_CPU = 1e10  # Operations in a step's products. Below that, float32 is simply what a CPU runs.


def float64(facts: Facts) -> Iterator[Finding]:
    """The line is the one that let it in. Inside a library, that can be mended only for the weights and the inputs."""
    sources = {x: ops for x, ops in float64_sources(facts).items() if x.shape or any(map(is_wide, ops))}
    costs = {x: seconds_of(ops) for x, ops in sources.items() if x.position is not None or x.is_own}
    ranked, spent = sorted(costs, key=lambda source: -costs[source]), sum(costs.values())
    made = ((source, span) for source in ranked if (span := where_made(facts, source)))
    if ranked:
        source, span = next(made, (ranked[0], ranked[0].span))
        module = source.origin.module * (source.position is None)
        yield Finding("float64", span, spent, spent / 2, module, "float32", least_share=0.03)


def is_wide(op: Operation) -> bool:
    return bool(op.shape) and op.dtype == torch.float64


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


def float32_products(facts: Facts) -> Iterator[Finding]:
    graphs = [(graph, found) for graph in facts.graphs if (found := products_in_float32(graph))]
    products = [op for _, found in graphs for op in found]
    if not products:
        return
    device, spent = graphs[0][0].device, seconds_of(products)
    span, module = outermost(costliest(products)), module_of(products)
    flops = sum(graph.calls * op.flops for graph, found in graphs for op in found)
    if device.type == "cuda":
        yield Finding("autocast", span, spent, 0.7 * spent, module, "autocast", detail=autocast_type(device))
        if has_tf32(device):
            yield Finding("tf32", span, spent, 0.5 * spent, module, "tf32")
    elif _has_bfloat16_instructions() and flops >= _LEAST_ON_A_CPU:
        yield Finding("autocast", span, spent, 0.4 * spent, module, "autocast", detail="bfloat16")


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
