"""Why the scores of what looks like attention are stored: a batch of products, a reduction, and another product."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from compiler_lab.ir import boundary
from compiler_lab.ir.decisions import Decision
from compiler_lab.ir.graph import Graph, Node
from compiler_lab.ir.sizes import hint
from compiler_lab.ir.target import Target
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Prim
from compiler_lab.prims.calls import MATRIX_PRODUCTS
from compiler_lab.prims.halves import is_split
from compiler_lab.prims.products import RULE, WIDEST, is_cheap, keeps_its_elements, multiplied_as, transient


def explain(graph: Graph, target_of: Callable[[Any], Target], products: set[Node]) -> Iterator[Decision]:
    """`products` are those that kernels may compute."""
    batches = [x for x in graph.nodes if _is_a_product(x) and len(x.type.shape) == 3 and not x.origin.backward]
    if len(batches) < 2 or not target_of(batches[0].type.device).our_products:
        return
    users, passing = graph.users(), transient(graph, products)
    for scores in (x for x in batches if x not in passing):
        made, pending = {scores}, [scores]
        while pending:
            later = [x for x in users[pending.pop()] if x not in made and hint(_numel(x)) >= hint(_numel(scores))]
            pending += (later := [x for x in later if isinstance(x.op, Prim)])
            made.update(later)
        readers = [x for node in graph.nodes if node in made for x in users[node] if not keeps_its_elements(x)]
        is_normalised = any(x.op is s.reduce for x in readers)
        if is_normalised and any(map(_is_a_product, readers)) and (why := _obstacle(scores, readers, products)):
            yield Decision("stored", RULE, (scores.id,), f"`{scores.name}` looks like attention's scores, but {why}.")


def _obstacle(scores: Any, readers: list[Node], products: set[Node]) -> str | None:
    if scores.dtype == torch.float64:
        return "the tensor cores take no float64"
    if scores not in products and multiplied_as(*scores.args[-2:]):
        return "its product has a single term, or a factor that is zero or not a plain number"
    if not is_cheap(scores):
        return f"its heads are wider than {WIDEST} or than a sequence is long, so that storing it costs less"
    for node in readers:
        if node.op in (boundary.RESULT, boundary.SAVE):
            return "the program, or a backward that needs it whole, keeps it"
        if not (node.op is s.reduce or _is_a_product(node)):
            return f"`{node.name}` ({node.origin.operation}) needs it in memory"
    if not multiplied_as(*scores.args[-2:]):
        return "float32 needs heads of up to 128, TF32 off, and an A100, H100 or H200. Autocast would lift those limits"
    return None


def _is_a_product(node: Node) -> bool:
    return getattr(node.op, "target", None) in MATRIX_PRODUCTS or is_split(node)


def _numel(node: Node) -> Any:
    return getattr(node.type, "numel", 0)
