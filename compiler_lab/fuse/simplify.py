"""Rewrites of the prims graph, each a small named rule that can be switched off.

A rule takes a node's type and arguments, already rewritten, and returns what replaces it, or None.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from compiler_lab.fuse import reductions
from compiler_lab.fuse.decisions import Decision
from compiler_lab.ir import boundary
from compiler_lab.ir.graph import Graph, Node, map_arguments
from compiler_lab.ir.target import Target
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Builder, Value

TargetOf = Callable[[Any], Target]


@dataclass(frozen=True)
class Rule:
    name: str
    ops: Sequence[Any]
    rewrite: Callable[..., Value | None]
    reason: str
    optional: bool = True


RULES = (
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

    def rewritten(arguments: Any) -> Any:
        return map_arguments(lambda item: values[item] if isinstance(item, Node) else item, arguments)

    with Builder("simplify", prims.env) as builder:
        for node in prims.nodes:
            builder.at(node)
            args, kwargs = rewritten(node.args), rewritten(node.kwargs)
            for rule in RULES:
                if node.op in rule.ops and rule.name not in off:
                    value = rule.rewrite(node.op, target_of(node.type.device), *args)
                    if value is not None:
                        decisions.append(Decision("rewritten", rule.name, (node.id,), rule.reason))
                        break
            else:
                value = builder.emit(node.op, args, kwargs, node.type, share=node.op is not boundary.INPUT)
            builder.adopt(value, node.label)
            values[node] = value
    builder.graph.inputs = [values[node] for node in prims.inputs]
    builder.graph.outputs = rewritten(prims.outputs)
    return builder.finish()
