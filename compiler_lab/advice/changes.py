"""The changes that can be tried on a captured graph. Each makes a variant of it, and leaves the original alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from compiler_lab.advice.operations import Graph, Operation
from compiler_lab.advice.rules import calls, precision, repetition, waste
from compiler_lab.options import MODES
from compiler_lab.pipeline.backends import rule_names

BATCH = 32  # Times as many rows.


@dataclass(frozen=True)
class Variant:
    module: fx.GraphModule
    inputs: list[Any]
    arguments: dict[str, Any] = field(default_factory=dict)  # For `compile`, on top of the run's own.
    context: Callable[[], AbstractContextManager[Any]] = nullcontext
    calls: int = 1  # Of the original, that one call of this stands for.


@dataclass(frozen=True)
class Change:
    title: str
    applies: Callable[[Graph], Any]
    make: Callable[[Graph, Variant], Variant]


def _edited(graph: Graph) -> tuple[fx.Graph, dict[Operation, fx.Node]]:
    copy, nodes = fx.Graph(), dict[fx.Node, fx.Node]()
    assert graph.segment.fx is not None
    copy.output(copy.graph_copy(graph.segment.fx.graph, nodes))
    return copy, {op: nodes[op.node] for op in graph.operations}


def _in_float32(graph: Graph, original: Variant) -> Variant:
    def narrowed(value: Any) -> Any:
        if isinstance(value, Tensor) and value.dtype == torch.float64:
            return value.detach().float().requires_grad_(value.requires_grad)
        return torch.float32 if value is torch.float64 else value

    copy, _ = _edited(graph)
    for node in copy.nodes:
        node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), narrowed)  # type: ignore[assignment]
        node.target = "float" if node.op == "call_method" and node.target == "double" else node.target
    return Variant(fx.GraphModule(original.module, copy), [*map(narrowed, original.inputs)])


def _under_autocast(graph: Graph, original: Variant) -> Variant:
    dtype = getattr(torch, precision.autocast_type(graph.device))
    return replace(original, context=partial(torch.autocast, graph.device.type, dtype))


@contextmanager
def _tf32() -> Iterator[None]:
    products = torch.backends.cuda.matmul
    before, products.fp32_precision = products.fp32_precision, "tf32"
    try:
        yield
    finally:
        products.fp32_precision = before


def _detached(graph: Graph, original: Variant) -> Variant:
    idle = {op.position for op in waste.never_updated(graph)}
    return replace(original, inputs=[x.detach() if at in idle else x for at, x in enumerate(original.inputs)])


def _with_more_rows(graph: Graph, original: Variant) -> Variant:
    inputs = list(original.inputs)
    for at in (op.position for op in graph.data() if op.position is not None and op.shape):
        x = inputs[at].detach()
        inputs[at] = torch.cat([x if x.ndim > 1 else x[None]] * BATCH).requires_grad_(inputs[at].requires_grad)
    return replace(original, inputs=inputs, calls=BATCH)


def _hoisted(graph: Graph, original: Variant) -> Variant:
    """What is the same in every call is computed once, and passed in."""
    same = [op for op in graph.operations if op.position is None and not op.varies]
    ends = [op for op in same if isinstance(op.value, Tensor) and any(user.varies for user in op.users)]
    once = fx.Interpreter(original.module, garbage_collect_values=False)
    once.run(*original.inputs)
    copy, nodes = _edited(graph)
    last, pure = nodes[graph.inputs[-1]], {nodes[op] for op in same}
    for number, op in enumerate(ends):
        with copy.inserting_after(last):
            last = copy.placeholder(f"computed_once_{number}")
        nodes[op].replace_all_uses_with(last)
    copy.eliminate_dead_code(lambda node: node not in pure)  # The compiler would keep a call that may fail on data.
    computed = [once.env[op.node].detach() for op in ends]
    return Variant(fx.GraphModule(original.module, copy), [*original.inputs, *computed])


def _with_solve(graph: Graph, original: Variant) -> Variant:
    copy, nodes = _edited(graph)
    for op in filter(calls.solvable, graph.operations):
        for product in (nodes[user] for user in op.users):
            product.op, product.target = "call_function", torch.linalg.solve
            product.args = (nodes[op.inputs[0]], product.args[1])
        copy.erase_node(nodes[op])
    return replace(original, module=fx.GraphModule(original.module, copy))


def _compiled_with(title: str, applies: Callable[[Graph], Any], **arguments: Any) -> Change:
    return Change(title, applies, lambda _, original: replace(original, arguments=arguments))


def _is_ours(graph: Graph) -> bool:
    return bool(graph.segment.compiled and graph.segment.compiled.executable)


def _can_freeze(graph: Graph) -> bool:
    is_inference = not graph.needs_gradients and not any(op.writes for op in graph.operations)
    return _is_ours(graph) and any(graph.is_weight) and is_inference


def _rules_that_fired(graph: Graph) -> set[str]:
    decisions = graph.segment.compiled.decisions if graph.segment.compiled and _is_ours(graph) else None
    return set() if decisions is None else {"fusion", *(each.rule for each in decisions if each.outcome == "rewritten")}


CHANGES: dict[str, Change] = {
    "float32": Change("float32 for float64", lambda g: any(map(precision.is_wide, g.operations)), _in_float32),
    "autocast": Change("Autocast to 16 bits", precision.products_in_float32, _under_autocast),
    "tf32": Change(
        "TF32 for float32 matrix multiplications",
        lambda graph: precision.has_tf32(graph.device) and precision.products_in_float32(graph),
        lambda _, original: replace(original, context=_tf32),
    ),
    "no_grad": Change("No gradients", waste.recorded_for_autograd, lambda _, x: replace(x, context=torch.no_grad)),
    "detach": Change("No gradients for weights that are never updated", waste.never_updated, _detached),
    "hoist": Change("Compute once what is the same in every call", waste.same_in_every_call, _hoisted),
    "solve": Change("A solve for an inverse", lambda graph: any(map(calls.solvable, graph.operations)), _with_solve),
    "batch": Change(f"{BATCH} times the batch", lambda graph: any(repetition.thin_products(graph)), _with_more_rows),
    "freeze": _compiled_with("Frozen weights", _can_freeze, options={"freeze": True}),
    **{
        f"memory_budget={budget}": _compiled_with(
            f"Recompute {what} in the backward",
            lambda graph: _is_ours(graph) and graph.backwards,
            options={"memory_budget": budget},
        )
        for budget, what in ((0.5, "more"), (0, "all that can be"))
    },
    **{
        f"mode={mode}": _compiled_with(f"The mode {mode}", lambda graph: graph.device.type == "cuda", mode=mode)
        for mode in MODES[1:]
    },
    **{
        f"off={rule}": _compiled_with(
            f"Without the rule {rule}",
            lambda graph, rule=rule: rule in _rules_that_fired(graph),  # type: ignore[misc]
            options={"off": [rule]},
        )
        for rule in rule_names()
    },
}
