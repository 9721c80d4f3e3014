"""A call of an `autograd.Function` that can be made again without running the Python of its forward.

A second derivative runs a graph's forward again, later, when a setting that the user's forward reads may have changed.
So the operators that were traced take its place, and `ctx` is filled in as the trace left it.
"""

from __future__ import annotations

import io
import pickle
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from compiler_lab.aten.tracer import Tracer
from compiler_lab.ir.evaluate import evaluate_with
from compiler_lab.ir.graph import Graph, Node
from compiler_lab.ir.sizes import Atom, Size
from compiler_lab.proxy.tensor import tensors_in


@dataclass(frozen=True)
class TracedFunction:
    apply: Any  # The FX node's target, which knows the class.
    body: Graph  # From the tensors among the arguments to what fills the holes, after the arguments themselves.
    state: bytes  # The result, the saved tensors and the attributes of `ctx`, with holes.

    def __call__(self, symbols: dict[Atom, Size], *args: Any) -> Any:
        def forward(context: Any, *given: Any) -> Any:
            made = evaluate_with(self.body, dict(symbols), *tensors_in(given))
            unpacker = pickle.Unpickler(io.BytesIO(self.state))
            holes = [*given, *(x.detach() if isinstance(x, Tensor) else x for x in made)]
            unpacker.persistent_load = holes.__getitem__  # type: ignore[method-assign]
            result, saved, attributes = unpacker.load()
            context.save_for_backward(*saved)
            context.set_materialize_grads(self.apply.materialises)
            vars(context).update(attributes)
            return result

        original = self.apply.function
        methods = {"forward": staticmethod(forward), "setup_context": torch.autograd.Function.setup_context}
        return type(original.__name__, (original,), methods).apply(*args)  # type: ignore[attr-defined]


def traced_function(tracer: Tracer, apply: Any, args: Any, first: int, result: Any) -> TracedFunction | None:
    """Of a call that has just added the graph's nodes from `first` on. None if it cannot be told apart."""
    results, holes = tensors_in(result), [*args]
    context: Any = next((x.grad_fn for x in results if x.grad_fn), None)
    if context is None:
        return None

    def hole_for(value: Any) -> int | None:
        if not (isinstance(value, Tensor | torch.SymInt | ModuleType) or callable(value)):
            return None
        holes.extend([value] * all(value is not x for x in holes))
        return next(position for position, x in enumerate(holes) if x is value)

    with tracer:  # A result that was saved comes back as another object.
        saved = [results[x.output_nr] if x is not None and x.grad_fn is context else x for x in context.saved_tensors]
    packer = pickle.Pickler(state := io.BytesIO())
    packer.persistent_id = hole_for  # type: ignore[method-assign, assignment]
    try:
        packer.dump((result, saved, vars(context)))
    except (TypeError, pickle.PicklingError):
        return None
    operands, made = ([tracer.value_of(x) for x in each] for each in (tensors_in(args), holes[len(args) :]))
    nodes = [node for node in tracer.graph.nodes[first:] if node not in operands]
    used = {*(x for node in nodes for x in node.inputs), *(x for x in made if isinstance(x, Node))}
    if not used <= {*operands, *nodes}:
        return None
    return TracedFunction(apply, Graph("aten", tracer.env, nodes, operands, made), state.getvalue())
